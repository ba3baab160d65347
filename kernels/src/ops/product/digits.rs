//! Splits a format's weights into sheets that the unpacker can read, with a pre-pass on the SFPU where needed.

use std::sync::LazyLock;

use vttc_plan::tile::{self, FORMATS, Format, RUN_BYTES, Sheet};

use super::logic;
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Source, Vector};
use crate::lower::look_up::{self, LookUp};

/// A weight is `offset` plus each digit times its `factor`.
pub struct Digits {
    pub digits: Vec<Digit>,
    pub offset: i32,
}

pub struct Digit {
    /// Sheets whose codes add up to the digit.
    pub sources: Vec<Source>,
    pub factor: i32,
    /// What its sums must be multiplied by, besides that.
    pub unit: f32,
}

impl Digits {
    pub fn looked_up(LookUp { scratch: address, .. }: LookUp) -> Digits {
        let digit = |factor| Digit { sources: vec![Source::Scratch { address, bits: 4 }], factor, unit: 0.5 };
        Digits { digits: look_up::HALF_FACTORS.map(digit).into(), offset: look_up::OFFSET }
    }
}

/// What the pre-pass makes of a sheet once it is widened.
#[derive(Clone, Copy, PartialEq)]
enum Recipe {
    /// The codes are the digit.
    Linear,
    /// ±8, ±25, ±43 are `17u - 43 + e`.
    Iq2,
    /// ±4, ±12 .. ±52, ±62 are `8l + 4 + e`, with e at ±2 for the two ends.
    Iq3,
    /// ±0, 1, 2, 3, 4, 6, 8, 12 are one digit in two sheets: the code, and what the last three have beyond it.
    Fp4,
    /// Any 16 values from -136 to 119 are `l + 16h`.
    Table,
}

fn recipe(sheet: &Sheet) -> Recipe {
    let value = |code: usize| i32::from(sheet.values[code]);
    let digit = |code: usize| tile::code_value(tile::widened_bits(sheet.bits), code);
    let follows = |formula: &dyn Fn(usize) -> i32| (0..1 << sheet.bits).all(|code| value(code) == formula(code));
    if follows(&|code| value(0) + (value(1) - value(0)) * digit(code)) {
        Recipe::Linear
    } else if sheet.bits == 3 && follows(&|u| 17 * u as i32 - 43 + ((u ^ u >> 1) & 1) as i32) {
        Recipe::Iq2
    } else if follows(&|code| 8 * digit(code) + 4 + 2 * (i32::from(code == 7) - i32::from(code == 8))) {
        Recipe::Iq3
    } else if follows(&|code| [0, 1, 2, 3, 4, 6, 8, 12][code % 8] * digit(code).signum()) {
        Recipe::Fp4
    } else {
        Recipe::Table
    }
}

/// The factors of a sheet's digits, and its share of the offset.
fn factors(sheet: &Sheet) -> (Vec<i32>, i32) {
    match recipe(sheet) {
        Recipe::Linear => (vec![i32::from(sheet.values[1]) - i32::from(sheet.values[0])], sheet.values[0].into()),
        Recipe::Iq2 => (vec![17, 1], -43),
        Recipe::Iq3 => (vec![8, 1], 4),
        Recipe::Fp4 => (vec![1], 0),
        Recipe::Table => (vec![1, 16], 0),
    }
}

/// The factor and the bits of each digit, and the offset.
pub fn shape(format: &Format) -> (Vec<(i32, usize)>, i32) {
    let digits = |sheet: &Sheet| {
        let bits = tile::widened_bits(sheet.bits);
        factors(sheet).0.into_iter().map(move |factor| (factor, bits))
    };
    (format.sheets.iter().flat_map(digits).collect(), format.sheets.iter().map(|sheet| factors(sheet).1).sum())
}

/// Every whole number that a weight can be.
pub fn weights(format: &Format) -> Vec<i32> {
    format.sheets.iter().fold(vec![0], |sums, sheet| {
        // No IQ2 block has the last two codes.
        let values = &sheet.values[..if recipe(sheet) == Recipe::Iq2 { 6 } else { 1 << sheet.bits }];
        sums.iter().flat_map(|sum| values.iter().map(move |&value| sum + i32::from(value))).collect()
    })
}

/// Roughly what the pre-pass takes for a tile (emulated).
pub fn pre_pass_clocks(format: &Format) -> u32 {
    // Sharing out the products asks this very often.
    static ALL: LazyLock<Vec<u32>> = LazyLock::new(|| FORMATS.iter().map(clocks_of_recipes).collect());
    ALL[FORMATS.iter().position(|known| known.id == format.id).expect("a registered format")]
}

fn clocks_of_recipes(format: &Format) -> u32 {
    let clocks = |sheet: &Sheet| match (recipe(sheet), sheet.bits) {
        (Recipe::Linear, 2 | 4) => 0,
        (Recipe::Linear, _) => 350,
        (Recipe::Iq2 | Recipe::Iq3, _) => 650,
        (Recipe::Fp4, _) => 600,
        (Recipe::Table, _) => 1800,
    };
    format.sheets.iter().map(clocks).sum()
}

pub fn digit_count(format: &Format) -> usize {
    format.sheets.iter().map(|sheet| factors(sheet).0.len()).sum()
}

/// A pre-pass needs this many cells, and as many bytes of scratch memory as [`SCRATCH_BYTES`].
pub const CELLS: usize = 32 + 4 * 32;
pub const SCRATCH_BYTES: usize = 4 * 4096;

/// What this format's takes of that.
pub fn scratch_bytes(format: &Format, safe: bool) -> usize {
    if format.is_float() || !safe && pre_pass_clocks(format) == 0 { 0 } else { SCRATCH_BYTES }
}

pub struct PrePass<'b> {
    pub builder: &'b Builder,
    pub cells: Cells<'b>,
    pub scratch: u32,
    /// Splits each minus-zero code in two, for a chip that does not unpack it as the simulator does.
    pub safe: bool,
}

impl<'b> PrePass<'b> {
    pub fn define(&self, format: &Format, tile: Scalar<'b>, columns: usize) -> Digits {
        self.define_beyond(0u32.scalar(self.builder), format, tile, columns)
    }

    /// The addresses of the sheets that it makes count from `base`.
    pub fn define_beyond(&self, base: Scalar<'b>, format: &Format, tile: Scalar<'b>, columns: usize) -> Digits {
        let mut all = Digits { digits: Vec::new(), offset: 0 };
        let mut scratch = self.scratch;
        for (index, sheet) in format.sheets.iter().enumerate() {
            let (factors, offset) = factors(sheet);
            all.offset += offset;
            let start = format.sheet_offset(index, columns) as u32;
            let sources = self.sheet(sheet, [tile, base], start, columns, &mut scratch);
            // The sums of a sheet of 2 bits come out four times too large.
            let unit = if tile::widened_bits(sheet.bits) == 2 { 0.25 } else { 1.0 };
            all.digits.extend(sources.into_iter().zip(factors).map(|(sources, factor)| Digit {
                sources,
                factor,
                unit,
            }));
        }
        all
    }

    /// Returns the sources of each of a sheet's digits.
    fn sheet(
        &self,
        sheet: &Sheet,
        [tile, base]: [Scalar<'b>; 2],
        start: u32,
        columns: usize,
        scratch: &mut u32,
    ) -> Vec<Vec<Source>> {
        let (recipe, bits) = (recipe(sheet), tile::widened_bits(sheet.bits));
        // Widened codes have no sign, and so no minus zero.
        let split = self.safe && sheet.bits == bits;
        let in_place = !split && sheet.bits == bits && recipe != Recipe::Table;
        let stored = Source::Tile { offset: start, bits };
        if in_place && recipe == Recipe::Linear {
            return vec![vec![stored]];
        }

        let vectors = tile::sheet_bytes(sheet.bits, columns) / RUN_BYTES * 2;
        let wide_vectors = vectors * bits / sheet.bits;
        let input = self.cells.part(0, vectors);
        input.fetch(tile + start);
        if recipe == Recipe::Fp4 {
            // Repacking stores every zero as code 0, so the sheet has no minus zero.
            let output = self.cells.part(32, vectors);
            output.iter().zip(input.iter()).for_each(|(cell, word)| cell.set(fp4_excess(word)));
            output.flush(base + *scratch);
            return vec![vec![stored, Source::Scratch { address: *scratch, bits }]];
        }
        let digits = if recipe == Recipe::Linear { 1 } else { 2 };
        let (made, parts) = (digits - usize::from(in_place), 1 + usize::from(split));
        let output = self.cells.part(32, made * parts * wide_vectors);
        let put = |digit: usize, index: usize, word: Vector<'b>| {
            let words = if split { without_minus_zero(word, bits).to_vec() } else { vec![word] };
            for (part, word) in words.into_iter().enumerate() {
                output.at((digit * parts + part) * wide_vectors + index).set(word);
            }
        };
        let derive = |index: usize, word: Vector<'b>| {
            match recipe {
                Recipe::Iq2 => put(1, index, (word >> 1 ^ word) & 0x1111_1111u32),
                Recipe::Iq3 => put(made - 1, index, ends(word)),
                _ => {}
            }
            if !in_place {
                put(0, index, word);
            }
        };
        match (recipe, sheet.bits) {
            (Recipe::Table, _) => logic::look_up(self.builder, &sheet.values, input, &put),
            (_, 1 | 3) => widen(sheet.bits, input, &derive),
            _ => input.iter().enumerate().for_each(|(index, word)| derive(index, word)),
        }
        output.flush(base + *scratch);

        let mut next = || {
            let address = std::mem::replace(scratch, *scratch + 128 * wide_vectors as u32);
            Source::Scratch { address, bits }
        };
        let made: Vec<Vec<Source>> = (0..made).map(|_| (0..parts).map(|_| next()).collect()).collect();
        in_place.then(|| vec![stored]).into_iter().chain(made).collect()
    }
}

/// [`tile::widen`] on the SFPU. A run is two vectors.
fn widen<'b>(bits: usize, stored: Cells<'b>, put: &dyn Fn(usize, Vector<'b>)) {
    for group in 0..stored.iter().count() / (2 * bits) {
        for parity in 0..2 {
            let word = |run: usize| stored.at(2 * (bits * group + run) + parity);
            let put = |run: usize, word: Vector<'b>| put(2 * ((bits + 1) * group + run) + parity, word);
            if bits == 1 {
                (0..2).for_each(|run| put(run, word(0) >> run & 0x5555_5555u32));
            } else {
                (0..3).for_each(|run| put(run, word(run) & 0x7777_7777u32));
                let top = |run: usize| (word(run) & 0x8888_8888u32) >> (3 - run);
                put(3, top(0) | top(1) | top(2));
            }
        }
    }
}

/// 2 where a code is 7, -2 where it is 8, and 0 elsewhere. Those two have three equal bits below a different one.
fn ends(word: Vector<'_>) -> Vector<'_> {
    let changes = word >> 1 ^ word;
    let twos = !(changes << 1 | changes) & changes >> 1 & 0x2222_2222u32;
    twos << 2 & word | twos
}

/// What each value has beyond its code, and never a minus zero.
fn fp4_excess(word: Vector<'_>) -> Vector<'_> {
    let flipped = (word >> 2 & 0x1111_1111u32).int_add(0x3333_3333u32) & word;
    // Only the sign is left, and what the magnitude has beyond four.
    let signed = word ^ flipped;
    let beyond_four = || signed & 0x3333_3333u32;
    // Adding 7 sets the top bit of all but 0, and the bit that makes 5 of 3.
    (beyond_four().int_add(0x7777_7777u32) & signed).int_add(beyond_four())
}

/// Two sheets that add up to this one. Each has half of the lowest value where this has minus zero.
fn without_minus_zero(word: Vector<'_>, bits: usize) -> [Vector<'_>; 2] {
    let signs: u32 = if bits == 4 { 0x8888_8888 } else { 0xAAAA_AAAA };
    let has_magnitude = (word & !signs).int_add(!signs);
    let lowest = !has_magnitude & word & signs;
    let half = lowest >> 1;
    [word | half, lowest | half]
}
