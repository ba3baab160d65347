//! What a Blackhole core executes: an assembler, the lane programs and their lowering, the product kernel, the
//! resident program, and the layouts in which weights are stored.

mod asm;
mod builder;
mod kernel;
pub mod layout;
mod lower;
mod product;
mod programs;
pub mod registry;
mod resident;

pub use asm::disassemble;
pub use kernel::{Built, Kernel, Reach, Shape};
pub use programs::cache::CacheLayout;
pub use programs::{attention, delta, dense, heads, rowwise, sample, scheduler, terms};
pub use resident::{Call, Code, Layout as L1Layout, RING_SLACK, STREAM_CHUNK, TraceCalls, link};
