//! Loads and replays plans. It knows no model, graph or kernel.
//!
//! An [`Engine`] holds one plan on one [`Device`]. It takes [`Job`]s and gives back their tokens as [`Update`]s.
//!
//! What `examples/replay.rs` uses stays as it is between releases. The rest is public only for vttc's other crates.

mod cache;
pub mod chip;
mod engine;
mod error;
mod host;
mod job;
mod loaded;
mod machine;
mod steering;

pub use cache::PoolUsage;
pub use engine::{Device, DraftCounts, Engine, Inspector, Pause};
pub use error::Error;
pub use host::HostOptions;
pub use job::{Finish, Job, Token, Update};
pub use loaded::{Ring, Route, try_minus_zero};
pub use steering::{Grammar, Masker};
pub use vttc_plan::mailbox::{Candidate, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, Sampling};
pub use vttc_plan::steering::{Bias, MAX_BIASES};
pub use vttc_plan::{CheckedPlan, Plan, check};
