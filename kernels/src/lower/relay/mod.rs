//! A product of many tokens on two threads: TRISC0 *feeds* sums into one half of Dst while TRISC1 *scales* the other.
//!
//! Each half belongs to one group of 16 outputs, and its rows are tokens. A tile passes through it in *legs* of four
//! spans. The half's semaphore is raised while a leg is the scaler's.
//!
//! The feeder clears a half with ZEROACC, which must not run beside the scaler's stores, whatever their rows. So it
//! clears a half as soon as it has it back, and the scaler's next leg waits for that before its first store.
//!
//! A relay runs through a whole band if it can. Otherwise it goes tile by tile, and in between TRISC0 has the SFPU for a
//! pre-pass.

pub mod feeder;
pub mod scaler;

use vttc_plan::Product;
use vttc_plan::activations::{Activations, OCTET};
use vttc_plan::tile::{Format, Scales, TILE_COLUMNS};

use crate::builder::Source;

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
/// The handoff's word has 11 bits for them.
const MAX_TILES: u32 = 1 << 11;

#[derive(Clone, Copy, Debug)]
pub struct Relay {
    pub format: &'static Format,
    /// The layout of the activations, of which only the first `octets` are multiplied.
    pub activations: Activations,
    pub octets: u32,
    /// Whether each leg's sum starts from nothing, as where the product has legs of its own.
    pub restarts: bool,
    /// Of its tiles.
    pub columns: usize,
    /// What the unpacker reads. A sheet of 2 bits counts 16 times.
    pub sheets: [Option<Source>; 2],
}

impl Relay {
    /// Dst is cleared 16 rows at a time.
    pub const LEAST_OCTETS: u32 = 2;

    /// `None` unless a span's sheets can go to one sum, and its scales come four to a vector.
    pub fn of(product: &Product, format: &'static Format) -> Option<Relay> {
        let (low, high) = format.sheets.split_first()?;
        let has_one_sum = low.bits == 4
            && [[8, 9], [0, 1], [-8, -7]].contains(low.values.first_chunk()?)
            && high.iter().all(|high| high.bits <= 2 && high.values[..2] == [0, 16]);
        let in_quads = match format.scales {
            Scales::Nested { bits: 6, minimum: true, .. } | Scales::Nested { bits: 8, .. } => format.fuses(1),
            Scales::Halves { minimum: false } | Scales::Exponents => true,
            _ => false,
        };
        let fits = product.tokens >= Self::LEAST_OCTETS * OCTET && product.columns < MAX_TILES * TILE_COLUMNS as u32;
        let sheets = [0, 1].map(|index| {
            let bits = format.sheets.get(index)?.bits;
            Some(Source::Tile { offset: format.sheet_offset(index, TILE_COLUMNS) as u32, bits })
        });
        let (activations, restarts) = (product.activations(), product.legs > 1);
        let legs_agree = !restarts || product.legs as usize * LEG_SPANS * format.span == TILE_COLUMNS;
        let relay =
            Relay { format, activations, octets: activations.octets(), restarts, columns: TILE_COLUMNS, sheets };
        (has_one_sum && in_quads && fits && legs_agree && product.digits == 1).then_some(relay)
    }

    /// Its sheets are then those that a pre-pass gives.
    pub fn goes_by_tile(self) -> bool {
        self.has_float_scales() || self.format.sheets.iter().any(|sheet| sheet.bits == 1)
    }

    /// What the feeder adds to each weight's codes, from a face of its own: 8, 0 or -8.
    pub fn offset(self) -> i8 {
        self.format.sheets[0].values[0]
    }

    fn has_float_scales(self) -> bool {
        !matches!(self.format.scales, Scales::Nested { .. })
    }

    /// The first of the cells in which a group's totals end: for each four tokens, the even outputs and then the odd.
    pub const fn totals_cell(group: usize) -> usize {
        (HALF_ROWS as usize * group + row::TOTALS as usize) / 2
    }

    fn legs(self) -> usize {
        (self.columns / self.format.span).div_ceil(LEG_SPANS)
    }

    /// Only the last leg of a short tile has fewer than all.
    fn spans_in(self, leg: usize) -> u32 {
        (self.columns / self.format.span - leg * LEG_SPANS).min(LEG_SPANS) as u32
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
