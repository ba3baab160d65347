//! Lines for the operator. They are written on a thread of their own, so a log that nobody reads holds no request up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use vttc_engine::Monitor;

const BACKLOG_LINES: usize = 1024;
const MAX_LINE_CHARACTERS: usize = 1000;
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

enum Entry {
    Line(String),
    /// Dropped once all before it are written.
    Marker(SyncSender<()>),
}

#[derive(Clone)]
pub struct Log {
    entries: SyncSender<Entry>,
    lost: Arc<AtomicUsize>,
}

impl Log {
    pub fn start(monitor: Arc<dyn Monitor>) -> std::io::Result<Log> {
        let (entries, backlog) = mpsc::sync_channel(BACKLOG_LINES);
        let log = Log { entries, lost: Arc::default() };
        let lost = log.lost.clone();
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for entry in backlog {
                match entry {
                    Entry::Line(line) => monitor.note(format_args!("{line}")),
                    Entry::Marker(marker) => drop(marker),
                }
                if let count @ 1.. = lost.swap(0, Ordering::Relaxed) {
                    monitor.note(format_args!("{count} lines of this log were lost, as it was read too slowly"));
                }
            }
        })?;
        Ok(log)
    }

    /// Clients choose parts of a line, so it is kept short and free of control characters.
    pub fn line(&self, text: std::fmt::Arguments) {
        let harmless = |character: char| if character.is_control() { ' ' } else { character };
        let line = text.to_string().chars().take(MAX_LINE_CHARACTERS).map(harmless).collect();
        if self.entries.try_send(Entry::Line(line)).is_err() {
            self.lost.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Gives the lines so far a moment to be written.
    pub fn flush(&self) {
        let (marker, written) = mpsc::sync_channel(0);
        _ = self.entries.try_send(Entry::Marker(marker));
        _ = written.recv_timeout(FLUSH_PATIENCE);
    }
}
