//! A product of many tokens on two threads: TRISC0 *feeds* sums into one half of Dst while TRISC1 *scales* the other.
//!
//! Each half belongs to one group of 16 outputs, and its rows are tokens. A tile passes through it in *legs* of four
//! spans. The half's semaphore is raised while a leg is the scaler's.
//!
//! The feeder clears a half with ZEROACC, which must not run beside the scaler's stores, whatever their rows. So it
//! clears a half as soon as it has it back, and the scaler's next leg waits for that before its first store.

pub mod feeder;
pub mod scaler;

use vttc_plan::Product;
use vttc_plan::activations::{Activations, OCTET};
use vttc_plan::tile::{Format, Scales, TILE_COLUMNS};

/// Where the parts of a half start. Each has a row for each of 32 tokens.
mod row {
    pub const TOTALS: u32 = 0;
    /// In the first four rows of each octet.
    pub const UNITS: u32 = 32;
    /// One part for each span of a leg.
    pub const SUMS: u32 = 64;
    /// The scaled sums of the legs so far.
    pub const PARTIAL: u32 = 192;
    /// The scaler leaves a face of minima here, and the feeder replaces it by their sums.
    pub const MINIMA: u32 = 224;
    /// The rows between the units take four half-words of the scales each.
    pub const fn words(index: usize) -> u32 {
        UNITS + 4 + 8 * index as u32
    }
    /// With minima, the last of those say how far each row must shift to have its byte of minima on top.
    pub const BYTE_SHIFTS: u32 = words(3);
    /// Without, they are a copy of the ones before, for the second half's last leg.
    pub const LATE_WORDS: usize = 3;
}

const HALF_ROWS: u32 = 256;
const PART_ROWS: u32 = 32;
const LEG_SPANS: usize = 4;
/// What the feeder adds to each weight's codes, from a face of its own.
const OFFSET: i8 = 8;
/// The handoff's word has 11 bits for them.
const MAX_TILES: u32 = 1 << 11;

#[derive(Clone, Copy, Debug)]
pub struct Relay {
    pub format: &'static Format,
    /// The layout of the activations, of which only the first `octets` are multiplied.
    pub activations: Activations,
    pub octets: u32,
    /// Whether each leg's sum starts from nothing, as where the product has four.
    pub restarts: bool,
}

impl Relay {
    /// Dst is cleared 16 rows at a time.
    pub const LEAST_OCTETS: u32 = 2;

    /// `None` unless the sheets need no pre-pass, and the scales come four to a vector.
    pub fn of(product: &Product, format: &'static Format) -> Option<Relay> {
        let is_direct = match format.sheets {
            [low] => low.bits == 4 && low.values[..2] == [OFFSET, OFFSET + 1],
            [low, high] => low.values[..2] == [OFFSET, OFFSET + 1] && high.bits == 2 && high.values[..2] == [0, 16],
            _ => false,
        };
        let in_quads =
            matches!(format.scales, Scales::Nested { bits: 6, minimum: true, .. } | Scales::Nested { bits: 8, .. });
        let fits = product.tokens >= Self::LEAST_OCTETS * OCTET && product.columns < MAX_TILES * TILE_COLUMNS as u32;
        let (activations, fuses) = (product.activations(), product.digits == 1 && format.fuses(1));
        let relay = Relay { format, activations, octets: activations.octets(), restarts: product.legs > 1 };
        (is_direct && in_quads && fits && fuses).then_some(relay)
    }

    /// The first of the cells in which a group's totals end: for each four tokens, the even outputs and then the odd.
    pub const fn totals_cell(group: usize) -> usize {
        (HALF_ROWS as usize * group + row::TOTALS as usize) / 2
    }

    fn legs(self) -> usize {
        TILE_COLUMNS / self.format.span / LEG_SPANS
    }

    /// The half-words that the scaler finds at each of [`row::words`], as runs of a start and a length. The first has
    /// d and dmin.
    fn word_runs(self) -> [&'static [(u32, u32)]; 3] {
        if self.format.has_minimum() {
            [&[(0, 2)], &[(2, 4)], &[(6, 2), (6, 2)]]
        } else {
            [&[(0, 1)], &[(1, 4)], &[(5, 4)]]
        }
    }

    /// The row from which four rows start with the half-word that holds this bit of the scales.
    fn row_of_bit(self, bit: usize) -> u32 {
        let index = self.word_runs().iter().position(|runs| runs[0].0 as usize == bit / 16);
        row::words(index.expect("the fields of a leg start a run"))
    }
}

/// As the semaphore instructions name them.
pub mod semaphore {
    /// Raised each time that the feeder has cleared a half.
    pub const CLEARED: u32 = 1 << 2;

    pub const fn of(group: u32) -> u32 {
        1 << group
    }
}
