//! The contract between the compiler and the runtime: the file, its commands, lane programs and the checker.
//!
//! The types here are the *model* of a plan, which the runtime and the checker use. The current format stores them as
//! they are. Each earlier format has a frozen reader, such as [`v1`], which converts to them.

pub mod abi;
pub mod activations;
mod check;
pub mod exchange;
pub mod experts;
mod file;
pub mod integer_attention;
pub mod lane;
pub mod lookup;
pub mod mailbox;
mod model;
pub mod patches;
pub mod steering;
mod target;
pub mod tile;
pub mod v1;

pub use check::{CheckedPlan, Violations, check, violations};
pub use file::{Error, Plan, PlanWriter, Sections, VERSION, is_plan};
pub use model::{
    Access, Addend, Buffer, BufferId, Command, Extent, Home, Image, Kind, Lifetime, Manifest, Members, Mode, Overlays,
    Phase, Place, Product, ProductOperands, RowSet, RowSetId, Segment, Stream, Trace, WideProduct, Word, Work,
};
pub use target::Target;

/// The most commands of a stage, which bounds the checker's time.
pub const MAX_STAGE: usize = 64;
