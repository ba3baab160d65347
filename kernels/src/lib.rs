//! What a Blackhole core executes: the lane programs and their lowering, the product kernel, the
//! resident program, and the layouts in which weights are stored.

mod builder;
mod kernel;
pub mod layout;
mod lower;
mod operand;
pub mod ops;
pub mod registry;
mod resident;

pub use builder::{Builder, Cells, Scalar, Vector};
pub use kernel::{Built, Cost, Items, Kernel, PromptStep, Reach, Shape, Timing};
pub use operand::{Mode, Name, Operand, RESULT, Records, Route, RowSet, Rows, STEP, X};
pub use ops::common::cache::CacheLayout;
pub use ops::common::quantise::digits;
pub use resident::{
    ANNOUNCED_BYTES, Call, Code, Layout as L1Layout, RING_SLACK, STREAM_CHUNK, Store as CodeStore, TraceCalls, link,
};
pub use vttc_isa::disassemble;
