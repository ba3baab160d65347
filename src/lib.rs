//! Compiles a GGUF language model into one plan that a Tenstorrent Blackhole card replays.

mod bench;
mod check;
mod cli;
mod compile;
mod device;
mod hub;
mod interrupt;
mod open;
mod output;
mod progress;
mod prompts;
mod report;
mod selftest;
mod serve;
mod units;

#[doc(hidden)]
pub use cli::run_command_line;
#[doc(hidden)]
pub use serve::accepts_request;
