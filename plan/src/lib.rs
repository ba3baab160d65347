//! The contract between the compiler and the runtime: the file, its commands, lane programs and the checker.
//!
//! Stored plans depend on everything here. Enums are stored by the position of their variants, so add variants
//! only at the end, and never change what an existing one means.

pub mod abi;
pub mod activations;
mod check;
mod file;
pub mod lane;
pub mod mailbox;
mod manifest;
mod target;
pub mod tile;

pub use check::{CheckedPlan, Violations, check, violations};
pub use file::{Error, Plan, PlanWriter, Sections, VERSION, is_plan};
pub use manifest::{
    Access, Addend, Buffer, BufferId, Command, Home, Image, Kind, Lifetime, Manifest, Per, Place, Ports, Product,
    Stream, Trace, Work,
};
pub use target::Target;
