//! Ends a streamed reply at a stop string.

use std::ops::Range;

/// Passes text on up to the first stop string to be completed, holding back whatever might be the start of one.
#[derive(Clone, Debug)]
pub struct StopFilter {
    stops: Vec<String>,
    held: String,
    /// The bytes of `held` that are never passed on.
    hidden: Vec<Range<usize>>,
    /// The index of the stop string that has been met.
    met: Option<usize>,
}

impl StopFilter {
    /// Empty strings are ignored.
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, held: String::new(), hidden: Vec::new(), met: None }
    }

    /// The text that is now sure to lie before any stop string.
    pub fn push(&mut self, text: &str) -> String {
        if self.stopped() {
            return String::new();
        }
        self.held += text;
        // The earliest end wins, since a stream never sees what would have followed it.
        let found = (0..)
            .zip(&self.stops)
            .filter_map(|(index, stop)| self.held.find(stop).map(|start| (start + stop.len(), start, index)));
        if let Some((_, start, index)) = found.min() {
            self.met = Some(index);
            let text = self.release(start);
            self.held.clear();
            return text;
        }
        let undecided = self.stops.iter().map(|stop| possible_start(&self.held, stop)).min();
        self.release(undecided.unwrap_or(self.held.len()))
    }

    /// The same for the text of a control token. It is never passed on, and counts only if a stop string holds all of
    /// it, so that `user` alone does not stop at `<|user|>`.
    pub fn push_control(&mut self, text: &str) -> String {
        if !self.stops.iter().any(|stop| stop.contains(text)) {
            return String::new();
        }
        self.hidden.push(self.held.len()..self.held.len() + text.len());
        self.push(text)
    }

    fn release(&mut self, length: usize) -> String {
        let is_shown = |(at, _): &(usize, char)| !self.hidden.iter().any(|range| range.contains(at));
        let text = self.held[..length].char_indices().filter(is_shown).map(|(_, character)| character).collect();
        self.held.drain(..length);
        self.hidden.retain(|range| range.end > length);
        self.hidden.iter_mut().for_each(|range| *range = range.start.saturating_sub(length)..range.end - length);
        text
    }

    /// Whether a stop string has been met. Later text is dropped.
    pub fn stopped(&self) -> bool {
        self.met.is_some()
    }

    /// Which one that was.
    pub fn met(&self) -> Option<&str> {
        Some(&self.stops[self.met?])
    }

    /// Ends the reply, and releases what was held back.
    pub fn finish(&mut self) -> String {
        self.release(self.held.len())
    }
}

/// Where the longest end of `text` that begins `pattern` starts; the length of `text` if there is none.
pub(crate) fn possible_start(text: &str, pattern: &str) -> usize {
    let earliest = text.len().saturating_sub(pattern.len());
    (earliest..text.len()).find(|&at| pattern.as_bytes().starts_with(&text.as_bytes()[at..])).unwrap_or(text.len())
}
