//! The typed op graph of vttc, its text form and its f32 reference.

mod graph;
mod op;
mod types;

pub use graph::{Graph, Node, ValueId};
pub use op::{Attention, DeltaRule, Heads, Op, Pairing, Part, Precision, Rope, RopeScaling, Rowwise};
pub use types::{CacheType, Encoding, Type};
