//! Quantised activations, as the matrix unit takes them. There is a record for each 256 columns of all tokens.
//!
//! A token's value is its unit times the sum of its digits, which are whole numbers stored times 2^-125. A *slice* is 16
//! columns.
//!
//! With one token, each digit is 16 slices of 8 rows of 16 bf16. Slice t is in row `t / 2 % 4`, and the other three of
//! the first four rows are zero. Then comes the f32 unit, 16 times over.
//!
//! More tokens come in *octets*, as rows of BFP8: first an exponent for each row, then each row's 16 bytes. The rows are
//! in *runs* of two slices, eight runs to a digit, and a run has 16 rows for each octet: `8s + 4 * (t % 2) + t / 2` is slice s of
//! token t, an order that a product's last transposition undoes.
//! A lone digit is followed by a run of sums. Where `a + 64b + c` is the sum of a token's 32 columns, its first slice
//! has the eight a, then the eight b, and its second the eight c; these are not scaled. After the rows, each octet has 64
//! f32, and word `16 * (t / 2) + 2n + t % 2` is token t's unit for every n.
//!
//! More than [`MAX_TOKENS`] come in *panels*, with a record for each 256 columns of each panel in turn. It is BFP8 again, but
//! the digits are not scaled, and all rows of a slice lie together, with each octet in the same order. The 17th slice has the
//! sums as eight a and eight b, and the 18th has the unit in every column. With two digits a record has only 128 columns: eight
//! slices of the high digit, and then eight of the low one.

use crate::tile::TILE_COLUMNS;

pub const OCTET: u32 = 8;
/// The most tokens that a product takes from one record, unless they come in panels.
pub const MAX_TOKENS: u32 = 32;
pub const PANEL: u32 = 48;
pub const MAX_PANELS: u32 = 22;
/// The most rows of a step.
pub const MAX_ROWS: u32 = MAX_PANELS * PANEL;
/// The slices that follow a panel's 16.
pub const SUMS_SLICE: u32 = 16;
pub const UNITS_SLICE: u32 = 17;
pub const PANEL_ROWS: u32 = (UNITS_SLICE + 1) * PANEL;
/// In any 64 columns of a lone digit, the magnitudes add up to no more than this. Format 1 has no such bound.
pub const MOST_IN_64: u32 = 4096;
/// The same for two digits that meet F16 or BF16 weights.
pub const MOST_FINE_IN_64: u32 = 1 << 16;
/// Keeps the reciprocal of an all-zero block's maximum finite.
pub const LEAST_MAXIMUM: f32 = 1e-30;
/// Rounding adds up to 4 units to each of 64 values, and a few more cover the arithmetic that finds the unit.
pub const MOST_BEFORE_ROUNDING: f32 = (MOST_IN_64 - 4 * 64 - 8) as f32;
pub const MOST_FINE_BEFORE_ROUNDING: f32 = (MOST_FINE_IN_64 - 136) as f32;
/// Of a lone token.
pub const DIGIT_BYTES: u32 = 4096;
/// The rows that a run has for each octet.
pub const RUN_ROWS: u32 = 16;
pub const OCTET_UNITS_BYTES: u32 = 256;
/// 2^125, which turns a stored digit into a whole number.
pub const FROM_DIGIT: f32 = f32::from_bits((127 + 125) << 23);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activations {
    /// 1, whole octets or whole panels.
    pub tokens: u32,
    pub digits: u32,
}

/// The largest whole number that an activation of this many digits can be.
#[inline]
pub const fn largest(digits: u32) -> u16 {
    if digits == 1 { 127 * 8 } else { 127 * 128 }
}

impl Activations {
    pub fn is_known(self) -> bool {
        let has_panels = self.has_panels() && self.tokens.is_multiple_of(PANEL) && self.tokens <= MAX_ROWS;
        matches!(self.digits, 1 | 2) && (has_panels || matches!(self.tokens, 1 | 8 | 16 | MAX_TOKENS))
    }

    #[inline]
    pub fn has_panels(self) -> bool {
        self.tokens > MAX_TOKENS
    }

    /// The records for each [`Activations::record_columns`].
    #[inline]
    pub fn panels(self) -> u32 {
        self.tokens.div_ceil(PANEL)
    }

    #[inline]
    pub fn record_columns(self) -> usize {
        if self.has_panels() { TILE_COLUMNS / self.digits as usize } else { TILE_COLUMNS }
    }

    /// For rows of this width, which are padded to a multiple of 256.
    pub fn records(self, width: usize) -> usize {
        width.next_multiple_of(TILE_COLUMNS) / self.record_columns() * self.panels() as usize
    }

    #[inline]
    pub fn octets(self) -> u32 {
        self.tokens / OCTET
    }

    #[inline]
    pub fn has_sums(self) -> bool {
        self.digits == 1
    }

    #[inline]
    pub fn runs(self) -> u32 {
        8 * self.digits + u32::from(self.has_sums())
    }

    /// Also where the rows' bytes start.
    #[inline]
    pub fn rows(self) -> u32 {
        if self.has_panels() { PANEL_ROWS } else { self.runs() * self.octets() * RUN_ROWS }
    }

    /// The row of BFP8 that holds a slice of a token.
    #[inline]
    pub fn row(self, digit: u32, slice: u32, token: u32) -> u32 {
        let octet = match self.has_panels() {
            true => (8 * digit + slice) * PANEL + token % PANEL / OCTET * OCTET,
            false => ((8 * digit + slice / 2) * self.octets() + token / OCTET) * RUN_ROWS + slice % 2 * OCTET,
        };
        octet + token % 2 * 4 + token % OCTET / 2
    }

    /// A row's exponent as it would be for digits times 2^-125.
    #[inline]
    pub fn exponent(self, record: &[u8], row: u32) -> u8 {
        record[row as usize].saturating_sub(if self.has_panels() { 125 } else { 0 })
    }

    #[inline]
    pub fn unit(self, record: &[u8], token: u32) -> f32 {
        if !self.has_panels() {
            return f32::from_le_bytes(record[self.unit_offset(token) as usize..].as_chunks().0[0]);
        }
        let row = self.row(0, UNITS_SLICE, token) as usize;
        let code = record[PANEL_ROWS as usize + 16 * row];
        f32::from_bits(u32::from(record[row]) << 23 | u32::from(code & 0x3F) << 17)
    }

    /// Where the bf16 of a lone token's slice are.
    #[inline]
    pub fn lone_slice(digit: u32, slice: u32) -> u32 {
        DIGIT_BYTES * digit + 256 * slice + 32 * (slice / 2 % 4)
    }

    /// Not for panels.
    #[inline]
    pub fn unit_offset(self, token: u32) -> u32 {
        match self.tokens {
            1 => DIGIT_BYTES * self.digits,
            _ => 17 * self.rows() + token / OCTET * OCTET_UNITS_BYTES + token % OCTET / 2 * 64 + token % 2 * 4,
        }
    }

    pub fn record_bytes(self) -> u32 {
        if self.has_panels() {
            return (17 * PANEL_ROWS).next_multiple_of(64);
        }
        let units = if self.tokens == 1 { 64 } else { self.octets() * OCTET_UNITS_BYTES };
        (self.unit_offset(0) + units).next_multiple_of(64)
    }

    /// The numbers that a record holds for a token.
    pub fn decode(self, record: &[u8], token: u32, values: &mut [f32]) {
        let byte = |offset: u32| record[offset as usize];
        let unit = self.unit(record, token);
        for (column, value) in (0..self.record_columns() as u32).zip(values) {
            let (slice, within) = (column / 16, column % 16);
            let whole = (0..self.digits).map(|digit| {
                if self.tokens == 1 {
                    let at = Self::lone_slice(digit, slice) + 2 * within;
                    return f32::from_le_bytes([0, 0, byte(at), byte(at + 1)]) * FROM_DIGIT;
                }
                let row = self.row(digit, slice, token);
                let (code, exponent) = (byte(self.rows() + 16 * row + within), i32::from(self.exponent(record, row)));
                let magnitude = f32::from(code & 0x7F) * 2f32.powi(exponent - 8);
                if code < 0x80 { magnitude } else { -magnitude }
            });
            *value = whole.sum::<f32>() * unit;
        }
    }
}
