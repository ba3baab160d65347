//! The inner loops of attention over the integer cache, on two or three threads.
//!
//! A *sweep* takes some *bundles* of 16 queries through one block of the cache. TRISC0 *feeds* a bundle's sums into one
//! half of Dst, while TRISC1 *finishes* those of the bundle before in the other half, packs them and clears their rows.
//! Even bundles have the first half. In a wide step TRISC2 may do the packing, while TRISC1 goes on with the next bundle.

pub mod feeder;
mod finisher;
mod packer;

pub const BUNDLE: usize = 16;
/// The faces of sums in a half: 16 positions or 16 values each, with a row for each query.
pub const FACES: usize = 8;
pub const HALF_ROWS: u32 = 256;

mod semaphore {
    /// Counts the halves that are not TRISC0's.
    pub const TAKEN: u32 = 1 << 7;
    /// Where TRISC2 packs, each of these is raised once for each bundle. TRISC2 also raises the last when it has started.
    pub const FED: u32 = 1 << 6;
    pub const FINISHED: u32 = 1 << 5;
    pub const PACKED: u32 = 1 << 4;
}

/// Rows of a half. Before the sums are 16 rows for each face, in which a vector has each position in all its rows.
pub mod row {
    pub const UNITS: u32 = 0;
    pub const LOGARITHMS: u32 = 4;
    pub const SCALES: u32 = 8;
    /// In the first faces' rows, each for four queries: the lift in the even columns, and the total in the odd ones.
    pub const TALLIES: u32 = 12;
    /// What each lane of the first face's even vector adds to a [`super::control::DISTANCE`], and then its complement.
    pub const PATTERN: u32 = 7 * 16 + 12;
    pub const SUMS: u32 = 128;
    /// For weighing, the faces' rows give way to 16 for each bundle of the half, with its shares in the even columns.
    pub const MOST_BUNDLES: usize = 5;
}

/// The words of scratch memory that tell TRISC1 what to do.
pub mod control {
    pub const FIRST_BUNDLE: u32 = 0;
    pub const END_BUNDLE: u32 = 4;
    /// How many queries bundle 0 starts after the first query of the block's first position.
    pub const DISTANCE: u32 = 8;
    pub const BYTES: usize = 12;
}

#[derive(Clone, Copy, Debug)]
pub struct Sweep {
    pub task: Task,
    /// Of a head.
    pub slices: u32,
    /// How many fours of a bundle's queries count: 2 or 4.
    pub quads: u32,
    pub control: u32,
    /// Where in the item's room each bundle's weights are, as f16, in the order of their rows of Dst.
    pub weights: u32,
    /// The buffer's address is then counted from the end of low memory.
    pub is_wide: bool,
}

impl Sweep {
    /// Of sums.
    fn faces(self) -> u32 {
        match self.task {
            Task::Score(_) => FACES as u32,
            Task::Weigh(weighing) => weighing.faces,
        }
    }

    /// If TRISC2 packs: after how many faces of the next bundle TRISC1 waits for that, and gives the half back. With longer heads the
    /// matrix unit sets the pace, and must have the half at once.
    pub fn faces_beside_packing(self) -> Option<u32> {
        let faces = match self.task {
            Task::Score(_) => 5,
            Task::Weigh(weighing) => weighing.faces / 2,
        };
        (self.is_wide && self.slices <= FACES as u32 && faces > 0).then_some(faces)
    }
}

/// The ones and the values are in the block's buffer, which has both records' key digits first. The queries and the sums
/// are in the room, and the tallies in scratch memory.
#[derive(Clone, Copy, Debug)]
pub enum Task {
    Score(Scoring),
    Weigh(Weighing),
}

#[derive(Clone, Copy, Debug)]
pub struct Scoring {
    /// For each bundle, each slice and then one that rounds, as bf16: the high digits and then the low ones.
    pub queries: u32,
    /// The offset of four faces of ones.
    pub ones: u32,
    /// The addresses of the even and the odd bundles' tallies.
    pub tallies: [u32; 2],
    /// The queries of a position, those from one bundle's start to the next one's, and those of a window.
    pub group: u32,
    pub stride: u32,
    pub window: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Weighing {
    /// The offset of the first slice to take, in the first record, and how many there are.
    pub values: u32,
    pub faces: u32,
    /// Where bundle 0's sums go, query by query and padded to four faces, and the bytes from there to the next bundle's.
    pub sums: u32,
    pub stride: u32,
    /// Whether they are added to what is there.
    pub adds: bool,
}

pub const WEIGHT_BYTES: u32 = 2 * 16 * (FACES * BUNDLE) as u32;
pub const TALLY_BYTES: u32 = 64 * BUNDLE as u32;
