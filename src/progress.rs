//! What goes to standard error.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

static ALLOWED: AtomicBool = AtomicBool::new(false);

/// Until this is called nothing is shown, so the library is silent.
pub fn allow() {
    ALLOWED.store(true, Ordering::Relaxed);
}

/// A bar that shows only on a terminal, and goes when it is dropped.
pub fn bytes(what: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}",
    );
    let bar = if ALLOWED.load(Ordering::Relaxed) { ProgressBar::new(total) } else { ProgressBar::hidden() };
    bar.with_style(style.expect("a valid template")).with_message(what.to_owned()).with_finish(ProgressFinish::AndClear)
}

/// The same for work that has no unit worth showing.
pub fn share(what: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {eta}");
    bytes(what, total).with_style(style.expect("a valid template"))
}

/// Unlike `eprintln!`, it does not panic when nobody is listening.
pub fn note(message: std::fmt::Arguments) {
    if ALLOWED.load(Ordering::Relaxed) {
        _ = writeln!(std::io::stderr(), "{message}");
    }
}
