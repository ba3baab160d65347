//! Ends a streamed reply at a stop string.

/// Passes text on up to the first stop string to be completed, holding back whatever might be the start of one.
#[derive(Clone, Debug)]
pub struct StopFilter {
    stops: Vec<String>,
    held: String,
    stopped: bool,
}

impl StopFilter {
    /// Empty strings are ignored.
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, held: String::new(), stopped: false }
    }

    /// The text that is now sure to lie before any stop string.
    pub fn push(&mut self, text: &str) -> String {
        if self.stopped {
            return String::new();
        }
        self.held += text;
        // The earliest end wins, since a stream never sees what would have followed it.
        let found = self.stops.iter().filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((_, start)) = found.min() {
            self.stopped = true;
            self.held.truncate(start);
            return self.finish();
        }
        let undecided = self.stops.iter().map(|stop| possible_start(&self.held, stop)).min();
        self.held.drain(..undecided.unwrap_or(self.held.len())).collect()
    }

    /// Whether a stop string has been met. Later text is dropped.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// Ends the reply, and releases what was held back.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// Where the longest end of `text` that begins `pattern` starts; the length of `text` if there is none.
pub(crate) fn possible_start(text: &str, pattern: &str) -> usize {
    let earliest = text.len().saturating_sub(pattern.len());
    (earliest..text.len()).find(|&at| pattern.as_bytes().starts_with(&text.as_bytes()[at..])).unwrap_or(text.len())
}
