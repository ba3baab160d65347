//! A product of many tokens on two threads: TRISC0 *feeds* sums into one half of Dst while TRISC1 *scales* the other.
//!
//! Each half belongs to one group of 16 outputs, and its rows are tokens. A tile passes through it in *legs* of four
//! sums, which are mostly four spans. The half's semaphore is raised while a leg is the scaler's.
//!
//! The feeder clears a half with ZEROACC, which must not run beside the scaler's stores, whatever their rows. So it
//! clears a half as soon as it has it back, and the scaler's next leg waits for that before its first store.
//!
//! A relay runs through a whole band if it can. If its format needs a pre-pass and the band is not all there beforehand, it
//! goes tile by tile, and in between TRISC0 has the SFPU.

pub mod feeder;
pub mod scaler;

use vttc_plan::Product;
use vttc_plan::activations::{Activations, OCTET};
use vttc_plan::tile::{Format, Scales, TILE_COLUMNS, widened_bits};

use crate::builder::Source;

/// Where the parts of a half start. Each has a row for each of 32 tokens.
mod row {
    pub const TOTALS: u32 = 0;
    /// In the first four rows of each octet.
    pub const UNITS: u32 = 32;
    /// One part for each sum of a leg.
    pub const SUMS: u32 = 64;
    /// The scaled sums of the legs so far.
    pub const PARTIAL: u32 = 192;
    /// The scaler leaves a face of minima here, and the feeder replaces it by their sums.
    pub const MINIMA: u32 = 224;
    /// Without minima, what the last addition to the partial sums rounded off.
    pub const ERROR: u32 = MINIMA;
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
const LEG_SUMS: usize = 4;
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
    /// The columns of a shorter tile that follows those, if any.
    pub tail: usize,
    /// What the unpacker reads. A sheet of 2 bits counts 16 times.
    pub sheets: [Option<Source>; 2],
    /// If a pre-pass has gone through the whole band: how far beyond each tile lies the sheet that it made.
    pub made_sheet: Option<u32>,
    /// The address of the activations counts from the end of low memory.
    pub has_high_activations: bool,
}

impl Relay {
    /// `None` unless a span's sheets can go to one or two sums, and its scales come four to a vector.
    pub fn of(product: &Product, format: &'static Format) -> Option<Relay> {
        let (low, high) = format.sheets.split_first()?;
        let has_plain_sums = low.bits == 4
            && [[8, 9], [0, 1], [-8, -7]].contains(low.values.first_chunk()?)
            && high.iter().all(|high| high.values[..2] == [0, 16]);
        let in_quads = match format.scales {
            Scales::Nested { bits: 6, minimum: true, .. } | Scales::Nested { bits: 8, .. } => format.fuses(1),
            Scales::Halves { minimum: false } | Scales::Exponents => true,
            _ => false,
        };
        let fits = product.tokens >= OCTET && product.columns < MAX_TILES * TILE_COLUMNS as u32;
        let (activations, restarts) = (product.activations(), product.legs > 1);
        let relay = Relay {
            format,
            activations,
            octets: activations.octets(),
            restarts,
            columns: TILE_COLUMNS,
            tail: 0,
            sheets: [None; 2],
            made_sheet: None,
            has_high_activations: false,
        };
        let legs_agree = !restarts || product.legs as usize * relay.leg_spans() * format.span == TILE_COLUMNS;
        (has_plain_sums && in_quads && fits && legs_agree && product.digits == 1).then(|| relay.of_tile(TILE_COLUMNS))
    }

    /// For tiles of so many columns.
    pub fn of_tile(self, columns: usize) -> Relay {
        let stored = |index: usize| {
            let bits = self.format.sheets.get(index)?.bits;
            Some(Source::Tile { offset: self.format.sheet_offset(index, columns) as u32, bits })
        };
        let bits = widened_bits(self.format.sheets[self.format.sheets.len() - 1].bits);
        let second = self.made_sheet.map(|offset| Source::Tile { offset, bits }).or_else(|| stored(1));
        Relay { columns, sheets: [stored(0), second], ..self }
    }

    /// Its second sheet is then the one that the pre-pass makes.
    pub fn needs_pre_pass(self) -> bool {
        self.format.sheets.iter().any(|sheet| sheet.bits == 1 || sheet.bits == 4 && sheet.values[7] == 12)
    }

    /// Roughly what a tile takes without its pre-pass: whatever its rows, and for each octet (emulated).
    pub fn tile_clocks(self) -> [u32; 2] {
        match (self.legs(), self.needs_pre_pass(), self.format.sheets.len()) {
            (3.., ..) => [640, 345],
            (_, false, _) => [560, 165],
            (_, true, 1) => [840, 55],
            _ => [1200, 100],
        }
    }

    /// The matrix unit cannot make a sheet of 4 bits count 16 times, so that has sums of its own.
    fn sums_in_span(self) -> usize {
        1 + usize::from(self.format.sheets.get(1).is_some_and(|high| high.bits == 4))
    }

    fn leg_spans(self) -> usize {
        LEG_SUMS / self.sums_in_span()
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
        (self.columns / self.format.span).div_ceil(self.leg_spans())
    }

    /// Only the last leg of a short tile has fewer than all.
    fn spans_in(self, leg: usize) -> u32 {
        (self.columns / self.format.span - leg * self.leg_spans()).min(self.leg_spans()) as u32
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
