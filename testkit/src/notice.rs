//! Tests that cannot run say so, since they are no evidence. CI counts these lines.

use std::io::Write;

/// Says that the current test cannot run on `what`, past the test harness's capture of its output.
pub fn not_run_on(what: &str) {
    let line = format!("NOT RUN on {what}: {}\n", std::thread::current().name().unwrap_or("a test"));
    _ = std::io::stderr().write_all(line.as_bytes());
}
