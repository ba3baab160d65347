//! The command's monitor: notes and progress bars on standard error, and interrupts from signals.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;
use vttc_engine::{Amount, Interrupted, Monitor, Progress};

/// Turns Ctrl-C and SIGTERM into an error, so that devices are stopped and unfinished files removed on the way out.
pub struct Terminal {
    interrupted: Arc<AtomicBool>,
    handlers: Once,
}

impl Terminal {
    pub fn new() -> Terminal {
        Terminal { interrupted: Arc::default(), handlers: Once::new() }
    }

    /// For a command that has dealt with a signal and goes on. The next is a first one again.
    pub fn forget_interrupt(&self) {
        self.interrupted.store(false, Ordering::Relaxed);
    }
}

impl Monitor for Terminal {
    /// Unlike `eprintln!`, it does not panic when nobody is listening.
    fn note(&self, message: std::fmt::Arguments) {
        _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
    }

    /// The bar shows only on a terminal.
    fn progress(&self, what: &str, total: Amount) -> Progress {
        let (total, template) = match total {
            Amount::Bytes(total) => {
                (total, "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}")
            }
            Amount::Work(total) => (total, "{msg} {wide_bar} {percent}% {eta}"),
        };
        let bar = ProgressBar::new(total)
            .with_style(ProgressStyle::with_template(template).expect("a valid template"))
            .with_message(what.to_owned())
            .with_finish(ProgressFinish::AndClear);
        Box::new(move |done| bar.inc(done))
    }

    /// From now on the first signal only sets a flag, and a second ends the process.
    fn defer_interrupts(&self) {
        // Should this fail, a signal ends the process at once, like `kill -9`.
        self.handlers.call_once(|| {
            for signal in [SIGINT, SIGTERM] {
                _ = flag::register_conditional_shutdown(signal, 1, self.interrupted.clone());
                _ = flag::register(signal, self.interrupted.clone());
            }
            // A limit on file sizes then shows as a failed write.
            _ = flag::register(SIGXFSZ, Arc::default());
        });
    }

    fn check(&self) -> Result<(), Interrupted> {
        if self.interrupted.load(Ordering::Relaxed) { Err(Interrupted) } else { Ok(()) }
    }
}
