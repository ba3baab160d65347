//! Runs requests and conversations on a loaded plan.
//!
//! The [`Dispatcher`] is the only code that gives jobs to a device and polls it for `run`, `chat`, `serve`, `check` and
//! the library. A [`Model`] makes a job of a conversation, and a [`Reply`] makes text and tool calls of its tokens.
//!
//! Nothing here prints, takes a signal, opens a file or knows HTTP. Long work reports to its caller's [`Monitor`].

mod dispatcher;
mod grammar;
mod jobs;
mod model;
mod monitor;
mod reply;

pub use dispatcher::{Dispatcher, Event, Inspector, Rate, Update};
pub use grammar::{GRAMMAR_FAILED, Grammars};
pub use jobs::{random, seed, validate};
pub use model::Model;
pub use monitor::{Amount, Interrupted, Monitor, Progress, Silent};
pub use reply::{Ending, Piece, Reply};
