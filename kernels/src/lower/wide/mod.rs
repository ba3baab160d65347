//! The machine code of a wide product's tile, on three threads. TRISC0 drives the unpackers, TRISC1 the matrix unit, and
//! TRISC2 the SFPU and the packer.
//!
//! TRISC1 fills one half of Dst while TRISC2 empties the other. Between two turns TRISC1 waits until TRISC2 is idle, and only
//! then clears the next half, since ZEROACC must not run beside the SFPU's stores.

mod fold;
mod multiplier;
mod packer;
mod signals;
mod unpacker;

use vttc_plan::activations::{SUMS_SLICE, UNITS_SLICE};
use vttc_plan::lane::S;

use super::Word;
use super::core::Core;
use super::relay::semaphore;
use crate::builder::Source;
use crate::ops::product::folding::Folding;

/// Raised while a turn is TRISC2's.
const TURN: u32 = semaphore::of(0);
/// Raised by TRISC2 when the faces are in L1, and again when the totals are.
const PACKED: u32 = semaphore::of(1);

/// What a wide product's program asks for that the lane language lacks.
#[derive(Clone, Debug)]
pub enum Step {
    /// Configures the units for tiles, and [`Step::End`] for lane programs again.
    Begin(&'static Folding, Room),
    End,
    /// The operands are the tile's address, that of its totals, its block's offset, its first panel and how many it has.
    Tile(Tile, [S; 5]),
    /// Waits until so many blocks have landed.
    AwaitBlocks(S),
    /// Tells the leader that this core is done with the block in this place.
    Finished(S),
    /// The rest are the leader's. The last multicast must have been acknowledged before the next.
    AwaitFinished {
        place: S,
        times: S,
    },
    Multicast {
        address: S,
        bytes: S,
    },
    Announce(S),
    /// Puts all counts back to zero.
    EndFeeding,
}

/// Addresses of scratch memory.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// Four blocks of eight rows of bf16: 1, -1 and the offsets.
    pub constants: u32,
    /// Rows of f32: what rounds to the first grid and to the last, a half, and from [`Room::TABLE_ROW`] on the multipliers.
    pub table: u32,
    pub faces: u32,
}

impl Room {
    pub const TABLE_ROW: u32 = 4;
}

#[derive(Clone, Debug)]
pub struct Tile {
    pub folding: &'static Folding,
    pub columns: usize,
    pub room: Room,
    /// For each of the format's digits, the sheets that add up to it.
    pub sources: Vec<Vec<Source>>,
}

/// What fills a bank of SrcA and one of SrcB, in a panel's turn.
#[derive(Clone, Copy)]
struct Bank {
    first_face: u32,
    faces: u32,
    slice: u32,
}

impl Tile {
    /// Each makes the faces of two slices.
    fn fold_turns(&self) -> u32 {
        self.columns as u32 / 32
    }

    /// Of the turn whose first group this is.
    fn banks(&self, group: u32) -> Vec<Bank> {
        let (folding, each) = (self.folding, self.folding.faces());
        let of_slice = |slice: u32| Bank {
            first_face: folding.leading_faces() + (2 * slice + group) * each,
            faces: folding.groups * each,
            slice,
        };
        let sums = folding.takes_sums().then_some(Bank {
            first_face: 1 + 2 * group,
            faces: 2 * folding.groups,
            slice: SUMS_SLICE,
        });
        let units = Bank { first_face: 0, faces: 1, slice: UNITS_SLICE };
        (0..self.columns as u32 / 16).map(of_slice).chain(sums).chain([units]).collect()
    }
}

impl Step {
    pub fn scalars(&mut self) -> Vec<&mut S> {
        match self {
            Step::Begin(..) | Step::End | Step::EndFeeding => vec![],
            Step::Tile(_, operands) => operands.iter_mut().collect(),
            Step::AwaitBlocks(a) | Step::Finished(a) | Step::Announce(a) => vec![a],
            Step::AwaitFinished { place: a, times: b } | Step::Multicast { address: a, bytes: b } => vec![a, b],
        }
    }

    pub(super) fn lower(&self, core: &mut Core, word: &dyn Fn(S) -> Word) {
        match *self {
            Step::Begin(folding, room) => unpacker::begin(core, folding, room),
            Step::End => unpacker::end(core),
            Step::Tile(ref tile, operands) => unpacker::tile(core, tile, operands.map(word)),
            Step::AwaitBlocks(count) => signals::await_blocks(core, word(count)),
            Step::Finished(place) => signals::finished(core, word(place)),
            Step::AwaitFinished { place, times } => signals::await_finished(core, word(place), word(times)),
            Step::Multicast { address, bytes } => signals::multicast(core, word(address), word(bytes)),
            Step::Announce(count) => signals::announce(core, word(count)),
            Step::EndFeeding => signals::end_feeding(core),
        }
    }
}
