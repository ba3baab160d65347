//! How long work talks to whoever started it.

use std::fmt;

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// The size of a piece of work.
#[derive(Clone, Copy)]
pub enum Amount {
    Bytes(u64),
    /// In a unit that is not worth showing.
    Work(u64),
}

/// Called with each further amount that is done, and dropped at the end.
pub type Progress = Box<dyn Fn(u64) + Send + Sync>;

/// Hears notes and progress, and can ask the work to stop. The defaults do none of that.
pub trait Monitor: Send + Sync {
    /// A line for a person to read.
    fn note(&self, _message: fmt::Arguments) {}

    fn progress(&self, _what: &str, _total: Amount) -> Progress {
        Box::new(|_| {})
    }

    /// From here on the work has something to tidy up, and calls [`Monitor::check`] often. Before this, an interrupt may
    /// simply end the process.
    fn defer_interrupts(&self) {}

    /// Fails once the work should stop.
    fn check(&self) -> Result<(), Interrupted> {
        Ok(())
    }
}

/// The library's monitor.
pub struct Silent;

impl Monitor for Silent {}
