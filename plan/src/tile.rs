//! How block-quantised weights are stored.
//!
//! A *band* is 32 rows of a matrix, cut into *tiles* of 256 columns; the last may be shorter, by a multiple of 32. A tile
//! holds its sheets of codes, then its scales. A weight is an integer: the sum of what its codes stand for.
//!
//! In a sheet, code `((2t + g) * 16 + k) * 16 + c` belongs to column `16t + k` and row `16g + c`, low bits first.
//! Sheets of 1 and 3 bits are [`widen`]ed to 2 and 4 before that holds.
//!
//! The scales of a row are a string of bits, cut into half-words. Half-word n of row `16g + c` is half g of word
//! `16n + c`.
//!
//! F16 and BF16 matrices have [tiles of their own](Scales::Floats), of 128 columns.

pub const BAND_ROWS: usize = 32;
pub const TILE_COLUMNS: usize = 256;
/// An f32 plane has a record for each 256 values of each token.
pub const PLANE_RECORD_BYTES: u32 = 1024;

#[derive(Debug, PartialEq)]
pub struct Format {
    /// The id of the ggml type that it holds.
    pub id: u32,
    pub sheets: &'static [Sheet],
    /// Columns that share a scale: 16 or 32, or a whole tile of floats.
    pub span: usize,
    pub scales: Scales,
}

#[derive(Debug, PartialEq)]
pub struct Sheet {
    pub bits: usize,
    /// What each code stands for.
    pub values: [i8; 16],
}

impl Sheet {
    /// The least and the greatest of its values.
    pub const fn range(&self) -> (i8, i8) {
        let (mut least, mut most, mut code) = (i8::MAX, i8::MIN, 0);
        while code < 1 << self.bits {
            least = if self.values[code] < least { self.values[code] } else { least };
            most = if self.values[code] > most { self.values[code] } else { most };
            code += 1;
        }
        (least, most)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scales {
    /// An f16 d for each span, each followed by an f16 m if `minimum`. A weight w means `d * w + m`.
    Halves { minimum: bool },
    /// A byte e for each span. A weight means `2^(e - 128) * w`.
    Exponents,
    /// An f16 d, an f16 dmin if there are minima, and for each span a field f of `bits`, with a field m if `minimum`;
    /// see [`Format::span_fields`]. A weight means `d * unit * (factor * f + bias) * w - dmin * m`.
    Nested { bits: usize, factor: i16, bias: i16, unit: f32, minimum: bool },
    /// There are no sheets, but a 16-bit float in the place of each code, and each row has a bf16 that is a power of two. The
    /// row's floats are its weights, times the power of two that takes the largest to the top of their type's range.
    /// A float f means `scale * (f * 2^-shift)`. A product rounds the second factor to a whole number, with ties upwards.
    Floats { fraction_bits: u32, shift: u32 },
}

/// Some bits of a row's scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub start: usize,
    pub bits: usize,
    /// Where the bits go on that do not fit the first half-word.
    pub rest: usize,
}

impl Field {
    #[inline(always)]
    fn at(start: usize, bits: usize) -> Field {
        Field { start, bits, rest: start / 16 * 16 + 16 }
    }

    /// How many of its bits are in the first half-word.
    #[inline(always)]
    pub fn low_bits(self) -> usize {
        self.bits.min(16 - self.start % 16)
    }
}

impl Format {
    #[inline]
    pub fn by_id(id: u32) -> Option<&'static Format> {
        FORMATS.iter().chain(FLOATS).find(|format| format.id == id)
    }

    #[inline(always)]
    pub fn is_float(&self) -> bool {
        matches!(self.scales, Scales::Floats { .. })
    }

    /// Of a whole tile.
    #[inline(always)]
    pub fn tile_columns(&self) -> usize {
        if self.is_float() { self.span } else { TILE_COLUMNS }
    }

    #[inline]
    pub fn has_minimum(&self) -> bool {
        matches!(self.scales, Scales::Halves { minimum: true } | Scales::Nested { minimum: true, .. })
    }

    /// The fields of a span's scale and of its minimum.
    ///
    /// The scales of Q4_K, Q5_K and Q6_K put four consecutive spans at the same bits of four consecutive half-words,
    /// so that one vector op extracts all four. The other fields follow one another.
    #[inline(always)]
    pub fn span_fields(&self, span: usize) -> (Field, Field) {
        let (quad, place) = (span / 4, span % 4);
        let (start, bits, to_minimum) = match self.scales {
            Scales::Halves { minimum } => (span * if minimum { 32 } else { 16 }, 16, 16),
            Scales::Exponents => (span * 8, 8, 0),
            Scales::Floats { .. } => (0, 16, 0),
            Scales::Nested { bits: 6, minimum: true, .. } => {
                let (own, byte) = (16 * (2 + place), 16 * (6 + place % 2) + 8 * (place / 2));
                let minimum =
                    if quad == 0 { Field { start: own + 12, bits: 6, rest: byte } } else { Field::at(byte + 2, 6) };
                return (Field::at(own + 6 * quad, 6), minimum);
            }
            Scales::Nested { bits: 8, .. } => (16 * (1 + place + quad / 2 * 4) + 8 * (quad % 2), 8, 0),
            Scales::Nested { bits, minimum, .. } => {
                (if minimum { 32 } else { 16 } + span * bits, bits, TILE_COLUMNS / self.span * bits)
            }
        };
        (Field::at(start, bits), Field::at(start + to_minimum, bits))
    }

    /// Whether a span's sum times its scale is added with one rounding, and not two. The chip's multiply-add is IEEE's
    /// for whole numbers whose product is at most 2^26.
    #[inline]
    pub const fn fuses(&self, digits: u32) -> bool {
        let Scales::Nested { bits, factor, bias, .. } = self.scales else { return false };
        let (mut least, mut most, mut index) = (0, 0, 0);
        while index < self.sheets.len() {
            let (low, high) = self.sheets[index].range();
            (least, most, index) = (least + low as i64, most + high as i64, index + 1);
        }
        let (bias, top) = (bias as i64, bias as i64 + factor as i64 * ((1 << bits) - 1));
        let (weight, scale) = (if -least > most { -least } else { most }, if -bias > top { -bias } else { top });
        weight * scale * self.span as i64 * crate::activations::largest(digits) as i64 <= 1 << 26
    }

    #[inline(always)]
    pub fn half_words(&self, columns: usize) -> usize {
        let (scale, minimum) = self.span_fields(columns.div_ceil(self.span) - 1);
        let last = if self.has_minimum() { minimum } else { scale };
        (last.start + last.bits).div_ceil(16)
    }

    /// Where a sheet starts in a tile of this width. The scales follow the last sheet.
    #[inline(always)]
    pub fn sheet_offset(&self, sheet: usize, columns: usize) -> usize {
        self.sheets[..sheet].iter().map(|sheet| sheet_bytes(sheet.bits, columns)).sum()
    }

    #[inline(always)]
    pub fn scales_offset(&self, columns: usize) -> usize {
        if self.is_float() { 2 * BAND_ROWS * columns } else { self.sheet_offset(self.sheets.len(), columns) }
    }

    #[inline(always)]
    pub fn tile_bytes(&self, columns: usize) -> usize {
        self.scales_offset(columns) + 64 * self.half_words(columns)
    }

    pub fn band_bytes(&self, columns: usize) -> usize {
        let (whole, tail) = (self.tile_columns(), columns % self.tile_columns());
        columns / whole * self.tile_bytes(whole) + if tail > 0 { self.tile_bytes(tail) } else { 0 }
    }

    /// Rows must be a multiple of this.
    #[inline]
    pub fn column_multiple(&self) -> usize {
        if matches!(self.scales, Scales::Nested { .. }) { TILE_COLUMNS } else { 32 }
    }
}

/// Sheets are widened in runs of this many bytes, which are two vectors.
pub const RUN_BYTES: usize = 256;

#[inline]
pub fn sheet_bytes(bits: usize, columns: usize) -> usize {
    (BAND_ROWS * columns * bits / 8).next_multiple_of(RUN_BYTES)
}

/// Bits per code once a sheet is widened.
#[inline]
pub fn widened_bits(bits: usize) -> usize {
    bits.next_multiple_of(2)
}

/// Widens a sheet of 1 bit, whose runs hold two wide runs in their even and odd bits, or of 3 bits, where three runs
/// hold a fourth in the top bits of their nibbles.
#[inline(always)]
pub fn widen(bits: usize, stored: &[u8], wide: &mut [u8]) {
    let (stored, wide) = (stored.as_chunks::<RUN_BYTES>().0, wide.as_chunks_mut::<RUN_BYTES>().0);
    if bits == 1 {
        for (run, [even, odd]) in stored.iter().zip(wide.as_chunks_mut().0) {
            for i in 0..RUN_BYTES {
                (even[i], odd[i]) = (run[i] & 0x55, run[i] >> 1 & 0x55);
            }
        }
    } else {
        for ([a, b, c], [first, second, third, fourth]) in stored.as_chunks().0.iter().zip(wide.as_chunks_mut().0) {
            for i in 0..RUN_BYTES {
                (first[i], second[i], third[i]) = (a[i] & 0x77, b[i] & 0x77, c[i] & 0x77);
                fourth[i] = a[i] >> 3 & 0x11 | b[i] >> 2 & 0x22 | c[i] >> 1 & 0x44;
            }
        }
    }
}

/// What the unpacker makes of a BFP4 or BFP2 code: sign and magnitude, with minus zero for the lowest value.
pub const fn code_value(bits: usize, code: usize) -> i32 {
    let sign = 1 << (bits - 1);
    if code < sign {
        code as i32
    } else if code == sign {
        -(sign as i32)
    } else {
        sign as i32 - code as i32
    }
}

/// A sheet whose codes stand for `factor * value + bias`.
const fn linear(bits: usize, factor: i32, bias: i32) -> Sheet {
    let mut values = [0; 16];
    let mut code = 0;
    while code < 1 << bits {
        values[code] = (factor * code_value(bits + bits % 2, code) + bias) as i8;
        code += 1;
    }
    Sheet { bits, values }
}

const fn nested(bits: usize, factor: i16, bias: i16, unit: f32) -> Scales {
    Scales::Nested { bits, factor, bias, unit, minimum: false }
}

const fn with_minima(bits: usize) -> Scales {
    Scales::Nested { bits, factor: 1, bias: 0, unit: 1.0, minimum: true }
}

const SYMMETRIC: Scales = Scales::Halves { minimum: false };
const SHIFTED: Scales = Scales::Halves { minimum: true };

// The values of ggml's IQ2 and IQ3_XXS grids with both signs, and its `kvalues_iq4nl` and `kvalues_mxfp4`.
const IQ2: Sheet = Sheet { bits: 3, values: [-43, -25, -8, 8, 25, 43, 60, 76, 0, 0, 0, 0, 0, 0, 0, 0] };
const IQ3: Sheet = Sheet { bits: 4, values: [4, 12, 20, 28, 36, 44, 52, 62, -62, -4, -12, -20, -28, -36, -44, -52] };
const IQ4: Sheet =
    Sheet { bits: 4, values: [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113] };
const FP4: Sheet = Sheet { bits: 4, values: [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12] };

const fn format(id: u32, sheets: &'static [Sheet], span: usize, scales: Scales) -> Format {
    Format { id, sheets, span, scales }
}

pub const FORMATS: &[Format] = &[
    format(2, &[linear(4, 1, 0)], 32, SYMMETRIC),                         // Q4_0
    format(3, &[linear(4, 1, 8)], 32, SHIFTED),                           // Q4_1
    format(6, &[linear(4, 1, -8), linear(1, 16, 0)], 32, SYMMETRIC),      // Q5_0
    format(7, &[linear(4, 1, 8), linear(1, 16, 0)], 32, SHIFTED),         // Q5_1
    format(8, &[linear(4, 1, 8), linear(4, 16, 0)], 32, SYMMETRIC),       // Q8_0
    format(10, &[linear(2, 1, 2)], 16, with_minima(4)),                   // Q2_K
    format(11, &[linear(3, 1, -4)], 16, nested(6, 1, -32, 1.0)),          // Q3_K
    format(12, &[linear(4, 1, 8)], 32, with_minima(6)),                   // Q4_K
    format(13, &[linear(4, 1, 8), linear(1, 16, 0)], 32, with_minima(6)), // Q5_K
    format(14, &[linear(4, 1, 8), linear(2, 16, 0)], 16, nested(8, 1, -128, 1.0)), // Q6_K
    format(16, &[IQ2], 32, nested(4, 2, 1, 0.125)),                       // IQ2_XXS
    format(17, &[IQ2], 16, nested(4, 2, 1, 0.125)),                       // IQ2_XS
    format(18, &[IQ3], 32, nested(4, 2, 1, 0.25)),                        // IQ3_XXS
    format(20, &[IQ4], 32, SYMMETRIC),                                    // IQ4_NL
    format(21, &[linear(4, 2, 1)], 32, nested(4, 2, 1, 1.0)),             // IQ3_S
    format(22, &[IQ2], 16, nested(4, 2, 1, 0.125)),                       // IQ2_S
    format(23, &[IQ4], 32, nested(6, 1, -32, 1.0)),                       // IQ4_XS
    format(39, &[FP4], 32, Scales::Exponents),                            // MXFP4
];

/// Their weights have 15 bits once they are rounded, and with fine activations a tile's sum has 32.
pub const FLOATS: &[Format] = &[
    format(1, &[], 128, Scales::Floats { fraction_bits: 10, shift: 2 }), // F16
    format(30, &[], 128, Scales::Floats { fraction_bits: 7, shift: 114 }), // BF16
];
