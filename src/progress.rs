//! What goes to standard error.

use std::io::Write;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar that shows only on a terminal, and goes when it is dropped.
pub fn bytes(what: &'static str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}",
    );
    ProgressBar::new(total)
        .with_style(style.expect("a valid template"))
        .with_message(what)
        .with_finish(ProgressFinish::AndClear)
}

/// The same for work that has no unit worth showing.
pub fn share(what: &'static str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {eta}");
    bytes(what, total).with_style(style.expect("a valid template"))
}

/// Unlike `eprintln!`, it does not panic when nobody is listening.
pub fn note(message: std::fmt::Arguments) {
    _ = writeln!(std::io::stderr(), "{message}");
}
