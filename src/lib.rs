//! Compiles a GGUF language model into one plan that a Tenstorrent Blackhole card replays.
//!
//! A [`Plan`] is compiled from a model or opened from a file. It gives a [`Report`] of what it needs of a card, and is
//! loaded on a [`Device`] as a [`Session`], which turns a [`Request`] into a [`Completion`].
//!
//! ```
//! use vttc::{CompileOptions, Context, Device, Plan, Request};
//!
//! # let folder = tempfile::tempdir()?;
//! # std::env::set_current_dir(&folder)?;
//! # vttc_testkit::Config::preset("llama-q4_k_m").gguf().write("model.gguf".as_ref())?;
//! let mut options = CompileOptions::default();
//! options.context = Context::Positions(2048);
//! let plan = Plan::compile("model.gguf", &options)?;
//! assert!(plan.report()?.fits());
//! plan.save("plan.bin")?;
//!
//! let mut session = Plan::open("plan.bin")?.load(Device::default())?;
//! let completion = session.generate(&Request::text("Once upon a time", 8))?;
//! println!("{}", completion.text);
//! # assert_eq!(completion.tokens.len(), 8);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The default feature, `cli`, builds the command. A program that only uses the library can turn it off, and then builds
//! no HTTP stack or terminal code. The feature `hub`, which `cli` includes, adds `hf:` names.
//!
//! The library prints nothing and takes no signal. The crates that it is built from are internal, and may change in any
//! release. The exception is replaying a plan with `vttc-runtime` alone, as that crate's `replay` example does.

#![warn(missing_docs)]

mod api;
#[cfg(feature = "cli")]
mod bench;
#[cfg(feature = "cli")]
mod cli;
mod compile;
mod device;
mod download;
mod drafter;
mod open;
mod output;
mod report;
#[cfg(feature = "cli")]
mod selftest;
mod units;
mod upgrade;

pub use api::{
    Alternative, CompileOptions, Completion, Context, Device, Draft, Error, ErrorKind, Finish, KvType, Plan, Precision,
    Prompt, Request, Sampling, Session, Target, Token,
};
// For `main`, and no part of the API.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::run_command_line;
pub use report::Report;
