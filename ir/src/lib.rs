//! The typed op graph of vttc, its text form and its f32 reference.

pub mod blocks;
pub mod bounds;
mod error;
mod graph;
mod infer;
mod op;
pub mod reference;
mod rope;
pub mod rounding;
mod text;
mod types;
mod verify;
mod weights;

pub use error::{Error, Violation};
pub use graph::{Graph, Node, ValueId, split_layer};
pub use op::{Attention, DeltaRule, Heads, Op, Pairing, Part, Precision, Rope, RopeScaling, Rowwise};
pub use types::{CacheType, Encoding, Type};
pub use verify::verify;
pub use weights::Weights;
