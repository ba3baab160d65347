//! The machine code of a wide product's tile, on three threads. TRISC0 drives the unpackers, TRISC1 the matrix unit, and
//! TRISC2 the SFPU and the packer.
//!
//! TRISC1 fills one half of Dst while TRISC2 empties the other. ZEROACC must not run beside the SFPU's stores, so TRISC1 clears a
//! half as soon as it has it back, and TRISC2 waits for that before its next store. A tile's last turn is in the first half, so that
//! TRISC0 can prepare the next tile in the second while that turn is packed.

mod banks;
pub mod fold;
mod multiplier;
mod packer;
mod scaling;
mod signals;
mod turns;
mod unpacker;

use std::sync::Arc;

use vttc_plan::lane::S;

pub use self::signals::{Feeders, Signal};
use super::Word;
use super::core::Core;
use crate::builder::Source;
use crate::ops::product::folding::Folding;

/// Raised by TRISC2 when all but the last faces are in L1, and when those are too. Then at the start of the last turn, when that is
/// scaled, and when the totals are in L1. The other semaphores are those of a relay.
pub const PACKED: u32 = 1 << 3;

/// What a wide product's program asks for that the lane language lacks.
#[derive(Clone, Debug)]
pub enum Step {
    /// Configures the units for tiles, and [`Step::End`] for lane programs again.
    Begin(Arc<Folding>, Room),
    End,
    /// Tells the other threads of a tile with so many panels. They touch nothing until its [`Step::Tile`].
    HandOff(Tile, S),
    /// The operands are the addresses of the tile, of its totals and of its block's two pieces, then its first panel and how many it has.
    Tile(Tile, [S; 6]),
    /// Waits until the last tile has no more need of the matrix unit and of the second half of Dst.
    AwaitSecondHalf,
    /// Then waits until it has none of the SFPU.
    AwaitScaling,
    /// Then waits until the other threads are done with it.
    AwaitTile,
    /// Stands in for a tile before the first.
    Idle(Arc<Folding>),
    Signal(Feeders, Signal),
}

/// Addresses of scratch memory.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// Eight rows of each of the [`fold::constants`].
    pub constants: u32,
    /// Rows of f32: what rounds to the first grid and to the last, a half, and from [`Room::TABLE_ROW`] on the multipliers.
    pub table: u32,
    pub faces: u32,
}

impl Room {
    pub const TABLE_ROW: u32 = 4;
    pub const CONSTANT_BYTES: usize = 256;
}

#[derive(Clone, Debug)]
pub struct Tile {
    pub folding: Arc<Folding>,
    pub columns: usize,
    pub room: Room,
    /// For each of the format's digits, the sheets that add up to it.
    pub sources: Vec<Vec<Source>>,
}

/// One instruction of the matrix unit: the rows of SrcA, SrcB and Dst that it takes, its fidelity phase, and the banks that it
/// gives back.
#[derive(Clone, Copy)]
struct Product {
    a: u32,
    b: u32,
    dst: u32,
    phase: u32,
    release: u32,
}

impl Tile {
    /// Each makes the faces of two slices.
    fn fold_turns(&self) -> u32 {
        self.columns as u32 / 32
    }
}

impl Step {
    pub fn scalars(&mut self) -> Vec<&mut S> {
        match self {
            Step::Begin(..)
            | Step::End
            | Step::AwaitSecondHalf
            | Step::AwaitScaling
            | Step::AwaitTile
            | Step::Idle(_) => vec![],
            Step::Tile(_, operands) => operands.iter_mut().collect(),
            Step::HandOff(_, panels) => vec![panels],
            Step::Signal(_, signal) => signal.scalars(),
        }
    }

    pub(super) fn lower(&self, core: &mut Core, word: &dyn Fn(S) -> Word) {
        match *self {
            Step::Begin(ref folding, room) => unpacker::begin(core, folding, room),
            Step::End => unpacker::end(core),
            Step::Tile(ref tile, operands) => unpacker::tile(core, tile, operands.map(word)),
            Step::HandOff(ref tile, panels) => unpacker::hand_off(core, tile, word(panels)),
            Step::AwaitSecondHalf | Step::AwaitScaling => unpacker::await_packed(core),
            Step::AwaitTile => unpacker::await_tile(core),
            Step::Idle(ref folding) => unpacker::idle(core, folding),
            Step::Signal(feeders, ref signal) => signal.lower(core, feeders, word),
        }
    }
}
