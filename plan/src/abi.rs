//! The words at the bottom of each core's L1 that the loader and the machine code share.
//!
//! Each word that is polled or sent has 16 bytes to itself, the NoC's unit of alignment.

/// A card's firmware writes here, on every core, whenever the power state or the throttling changes. tt-metal calls it
/// `MEM_L1_ARC_FW_SCRATCH`.
pub const FIRMWARE: std::ops::Range<u32> = 0x10..0x20;
/// How many barriers the leader has released. The machine code has the word after it.
pub const RELEASED: u32 = 0x00;
/// On the leader: how many times a core has arrived at a barrier.
pub const ARRIVED: u32 = 0x20;
/// The index in [`crate::Manifest::commands`] of the command that this core is in.
pub const COMMAND: u32 = 0x30;
/// Set by the host, on every core: put a barrier after each command, and hold it for the host.
pub const EAGER: u32 = 0x40;
/// On the leader: the barrier that it holds.
pub const HELD: u32 = 0x50;
/// Set by the host, on the leader: the last barrier that it may release.
pub const PERMITTED: u32 = 0x60;
/// Set by a core when it has stopped for want of work.
pub const HALTED: u32 = 0x70;
/// The machine code's own words. The loader zeroes them with the rest.
pub const PRIVATE: u32 = 0x80;

/// From here on are the relocations, which the loader fills in for its card. Tiles are `x | y << 6`.
pub const CORE_INDEX: u32 = 0x100;
pub const LEADER_TILE: u32 = 0x104;
/// The corners of a NoC 1 multicast that reaches every core, and how many tiles acknowledge it.
pub const BROADCAST_TILES: u32 = 0x108;
pub const BROADCAST_ACKS: u32 = 0x10C;
/// Host memory as the PCIe tile addresses it: the low word, then the high one.
pub const HOST_ADDRESS: u32 = 0x110;
/// This core's [`crate::Stream`]: its bank's NoC 0 tile.
pub const STREAM_TILE: u32 = 0x120;
/// Only format 1 reads these three: the stream's offset in its bank, and what a step reads without the head and with it.
pub const STREAM_OFFSET: u32 = 0x124;
pub const STREAM_BODY_BYTES: u32 = 0x128;
pub const STREAM_BYTES: u32 = STREAM_BODY_BYTES + 4;
/// A tile for each bank, to read from on NoC 0 and to write to on NoC 1.
pub const BANK_READ_TILES: u32 = 0x140;
pub const BANK_WRITE_TILES: u32 = 0x160;
/// More words of the machine code's own.
pub const MORE_PRIVATE: u32 = 0x180;
/// A tile for each core.
pub const CORE_TILES: u32 = 0x200;
/// For each core, the NoC 0 tile of the bank that holds its stream.
pub const STREAM_TILES: u32 = 0x400;
/// Four words for each trace, about the two ranges of the stream that its body and its head read: the body's offset in the
/// bank, the head's offset less the body's bytes, and what a step reads without the head and with it.
pub const STREAM_RANGES: u32 = 0x600;
pub const MAX_TRACES: usize = 9;
pub const LOADER_END: u32 = courier::START + 0x80;

/// What a core knows of the way to the other chips. The chips form a *ring*, in which each sends to the next.
pub mod courier {
    pub(super) const START: u32 = super::STREAM_RANGES + 16 * super::MAX_TRACES as u32;
    /// Where it leaves its messages, and where it finds the last chip's: a tile, and the upper and the lower word of the first
    /// box's address. There is a box for each chip of the ring, and messages take them in turn.
    pub const OUT: u32 = START;
    pub const IN: u32 = START + 0x10;
    pub const UPPER: u32 = 4;
    pub const BOXES: u32 = 8;
    /// Likewise the tile of the courier whose turn on the link comes next.
    pub const NEXT: u32 = START + 0x20;
    /// The links to the next chip, and the couriers of each. They are the cores of the lowest [`RANK`]s, one link after the
    /// other and then again. Host memory counts as one link with one courier.
    pub const LINKS: u32 = START + 0x30;
    pub const CREW: u32 = LINKS + 4;
    /// 1 if the boxes lie in Ethernet tiles, and 0 if in host memory.
    pub const BY_ETHERNET: u32 = LINKS + 8;
    /// 1 if such a tile counts the writes that have yet to land. ttsim's does not.
    pub const COUNTS_WRITES: u32 = LINKS + 12;
    /// Where the first box of the far end of the link is.
    pub const FAR_BOXES: u32 = START + 0x40;
    /// 1 for the courier that has a link's first turn.
    pub const FIRST_TURN: u32 = FAR_BOXES + 4;
    /// Each core has another, from the leader's 0 on.
    pub const RANK: u32 = FAR_BOXES + 8;
    /// The machine code's own counts: the turns that it has been given, those that it has passed on, and its messages.
    pub const TURNS_GIVEN: u32 = START + 0x50;
    pub const TURNS_PASSED: u32 = START + 0x60;
    pub const SERIAL: u32 = START + 0x70;
}

/// Where a lane program's scratch memory starts.
pub const SCRATCH: u32 = 0x1000;

/// While a wide product runs, the top of L1 holds so many panels of each of two *blocks*, which are 256 columns of its activations.
/// A product of experts that goes by [bunches](crate::experts) keeps its activations there, and wide attention its keys and values.
pub const TOP_PANELS: u32 = 11;
pub const BLOCK_BYTES: u32 = PANEL_BYTES * TOP_PANELS;
pub const PANEL_BYTES: u32 = 17 * crate::activations::PANEL_ROWS;
pub const BLOCKS: u32 = crate::Target::L1_BYTES - 2 * BLOCK_BYTES;

/// In host memory: the first command of the stage that was released last. It survives a fault of the chip.
pub const HOST_STAGE: u32 = 0;
/// Buffers in host memory lie between these.
pub const HOST_BUFFERS: std::ops::Range<u32> = 0x100..1 << 20;
