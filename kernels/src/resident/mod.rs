//! The program that stays on every core for a whole generation, linked with its kernels and its commands.

mod link;
mod overlays;
mod pump;
mod scaler;
mod streamer;
mod switch;
mod walker;

pub use self::link::{Call, Code, TraceCalls, link};
pub use self::pump::ANNOUNCED_BYTES;
use crate::lower::core::LOW_MEMORY_END;

/// The bytes that the streamer asks for at a time. The ring is a multiple of this.
pub const STREAM_CHUNK: u32 = 4096;
/// After the ring, a second copy of its first bytes keeps a tile that wraps around contiguous.
pub const RING_SLACK: u32 = 12288;

/// The words of a command's descriptor, before its operands.
mod field {
    pub const INDEX: i32 = 0;
    pub const KERNEL: i32 = 4;
    pub const ITEMS: i32 = 8;
    /// The address of the word that multiplies the items, or 0.
    pub const FACTOR: i32 = 12;
    /// Added to a core's index, the lower half is its first item, modulo all the cores. The upper half is how many
    /// cores take part.
    pub const DEAL: i32 = 16;
    /// The descriptor's size, negated if no barrier follows.
    pub const SIZE: i32 = 20;
    /// Added to the size if the next descriptor is not known until the release: after the scheduler, and after an overlay.
    pub const AWAITS: u32 = 1;
    pub const BROADCAST: i32 = 24;
    /// Negated if they follow the release.
    pub const BROADCAST_BYTES: i32 = 28;
}

/// The words that each trace has in the table at the start of the code.
mod table {
    /// The address of its first overlay's list of pieces.
    pub const PIECES: i32 = 0;
    /// The indices of its body's last command, and of its head's. The walker picks one by adding 0 or 4.
    pub const BODY_LAST: i32 = 4;
    pub const LAST: i32 = BODY_LAST + 4;
    pub const RING: i32 = 12;
    /// In the scheduler's place are the addresses of its descriptor and of the window.
    pub const SCHEDULER: i32 = 0;
    pub const WINDOW: i32 = 4;
}

/// A trace's words among the [`vttc_plan::abi::STREAM_RANGES`].
mod ranges {
    pub const BODY_BASE: i32 = 0;
    pub const HEAD_BASE: i32 = 4;
    /// The next word has the head's bytes too.
    pub const BODY_BYTES: i32 = 8;
}

/// Where in DRAM the code is stored.
#[derive(Clone, Copy)]
pub struct Store {
    pub bank: u32,
    pub offset: u32,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub cores: u32,
    pub step: u32,
    /// The index of the last command before a step. The scheduler is command 0.
    pub last_scheduling: u32,
    pub store: Store,
    /// Where every trace's ring ends, but for its slack.
    pub ring_end: u32,
}

impl Layout {
    /// Scratch memory, whatever the unpacker reads, and the ring lie below this, and the code from it on.
    pub const CODE: u32 = LOW_MEMORY_END;
}
