//! The typed op graph of vttc, its text form and its f32 reference.

pub mod blocks;
pub mod bounds;
mod chips;
pub mod elementwise;
mod error;
mod experts;
mod graph;
mod infer;
mod module;
mod op;
pub mod reference;
mod rope;
pub mod rounding;
mod text;
mod types;
mod verify;
mod weights;

pub use chips::{ChipOp, Cut, Part};
pub use elementwise::Expression;
pub use error::{Error, Violation};
pub use experts::{ExpertOp, Routing, Scoring};
pub use graph::{Graph, Node, ValueId, split_layer};
pub use infer::infer;
pub use module::Module;
pub use op::{
    Attention, AttentionOptions, DeltaRule, Gain, Heads, Op, Pairing, Precision, Rope, RopeScaling, Rowwise, Slice,
    StateSpace,
};
pub use types::{CacheType, Encoding, Type};
pub use verify::{verify, verify_module};
pub use weights::Weights;
