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

use crate::tile::TILE_COLUMNS;

pub const OCTET: u32 = 8;
/// The most tokens that a product takes.
pub const MAX_TOKENS: u32 = 32;
/// Of a lone token.
pub const DIGIT_BYTES: u32 = 4096;
/// The rows that a run has for each octet.
pub const RUN_ROWS: u32 = 16;
pub const OCTET_UNITS_BYTES: u32 = 256;
/// 2^125, which turns a stored digit into a whole number.
pub const FROM_DIGIT: f32 = f32::from_bits((127 + 125) << 23);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activations {
    /// 1, or whole octets.
    pub tokens: u32,
    pub digits: u32,
}

/// The largest whole number that an activation of this many digits can be.
pub const fn largest(digits: u32) -> u16 {
    if digits == 1 { 127 * 8 } else { 127 * 128 }
}

impl Activations {
    pub fn is_known(self) -> bool {
        matches!((self.tokens, self.digits), (1 | 8 | 16 | MAX_TOKENS, 1 | 2))
    }

    pub fn octets(self) -> u32 {
        self.tokens / OCTET
    }

    pub fn has_sums(self) -> bool {
        self.digits == 1
    }

    pub fn runs(self) -> u32 {
        8 * self.digits + u32::from(self.has_sums())
    }

    /// Also where the rows' bytes start.
    pub fn rows(self) -> u32 {
        self.runs() * self.octets() * RUN_ROWS
    }

    /// The row of BFP8 that holds a slice of a token.
    #[inline]
    pub fn row(self, digit: u32, slice: u32, token: u32) -> u32 {
        ((8 * digit + slice / 2) * self.octets() + token / OCTET) * RUN_ROWS
            + slice % 2 * OCTET
            + token % 2 * 4
            + token % OCTET / 2
    }

    /// Where the bf16 of a lone token's slice are.
    #[inline]
    pub fn lone_slice(digit: u32, slice: u32) -> u32 {
        DIGIT_BYTES * digit + 256 * slice + 32 * (slice / 2 % 4)
    }

    #[inline]
    pub fn unit_offset(self, token: u32) -> u32 {
        match self.tokens {
            1 => DIGIT_BYTES * self.digits,
            _ => 17 * self.rows() + token / OCTET * OCTET_UNITS_BYTES + token % OCTET / 2 * 64 + token % 2 * 4,
        }
    }

    pub fn record_bytes(self) -> u32 {
        let units = if self.tokens == 1 { 64 } else { self.octets() * OCTET_UNITS_BYTES };
        (self.unit_offset(0) + units).next_multiple_of(64)
    }

    /// The numbers that a record holds for a token.
    pub fn decode(self, record: &[u8], token: u32, values: &mut [f32]) {
        let byte = |offset: u32| record[offset as usize];
        let unit = f32::from_le_bytes([0, 1, 2, 3].map(|index| byte(self.unit_offset(token) + index)));
        for (column, value) in (0..TILE_COLUMNS as u32).zip(values) {
            let (slice, within) = (column / 16, column % 16);
            let whole = (0..self.digits).map(|digit| {
                if self.tokens == 1 {
                    let at = Self::lone_slice(digit, slice) + 2 * within;
                    return f32::from_le_bytes([0, 0, byte(at), byte(at + 1)]) * FROM_DIGIT;
                }
                let row = self.row(digit, slice, token);
                let (code, exponent) = (byte(self.rows() + 16 * row + within), i32::from(byte(row)));
                let magnitude = f32::from(code & 0x7F) * 2f32.powi(exponent - 8);
                if code < 0x80 { magnitude } else { -magnitude }
            });
            *value = whole.sum::<f32>() * unit;
        }
    }
}
