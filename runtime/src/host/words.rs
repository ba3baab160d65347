//! Matrices of 16-bit words, and their exact products: for attention over the integer cache, and for F16 and BF16 weights.
//!
//! Within each 16, the positions of a block of the cache are kept as the even ones and then the odd ones. That is how they fall into the
//! lanes of a core's vectors.

use vttc_plan::integer_attention::{BLOCK, DIGIT_BASE, RECORD, SLICE, signed};
use vttc_plan::lane::functions::ROUNDER;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute};

use super::backend::{Backend, Portable};
use super::product::Ahead;

/// Two words that follow one another in a sum, the first in the low half.
pub type Pair = i32;

/// 16 columns of a matrix, as pairs or as sums.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(64))]
pub struct Line(pub [i32; 16]);

pub const BLOCK_LINES: usize = BLOCK / 16;
/// The most rows of a left matrix.
pub const QUAD: usize = 4;
/// Of a group's eight pairs of columns in a slice of weights, each so many begin by asking for later weights.
pub const ASK_EVERY: usize = 3;

#[inline(always)]
pub fn pair(first: i16, second: i16) -> Pair {
    i32::from(first as u16) | i32::from(second) << 16
}

/// The position that is kept in a place.
#[inline(always)]
pub const fn position_at(place: usize) -> usize {
    place & !15 | (place & 7) << 1 | place >> 3 & 1
}

/// What turns [a 16-bit weight](vttc_plan::tile::Scales::Floats) into its word.
#[derive(Clone, Copy)]
pub struct Rounding {
    pub is_bf16: bool,
    pub factor: f32,
}

impl Rounding {
    /// Sends ties upwards, and is too small to move any other weight past one.
    pub const NUDGE: f32 = 1.0 / 8192.0;
}

/// The provided methods are the definitions, and the portable path.
pub trait Words: Copy {
    type Backend: Backend;

    fn backend(self) -> Self::Backend;

    /// From a record's digits, fills its half of a matrix with a row for each pair of a key's values.
    fn keys(self, digits: &[u8], half: usize, keys: &mut [Line]) {
        let (low, high) = digits.split_at(digits.len() / 2);
        for (row, lines) in keys.chunks_exact_mut(BLOCK_LINES).enumerate() {
            for place in 0..RECORD {
                let at = (2 * row / SLICE * RECORD + position_at(place)) * SLICE + 2 * row % SLICE;
                let key = |at: usize| DIGIT_BASE as i16 * signed(high[at]) + signed(low[at]);
                lines[(half * RECORD + place) / 16].0[place % 16] = pair(key(at), key(at + 1));
            }
        }
    }

    /// From a record's digits, fills a matrix with a row for each pair of its places.
    fn values(self, digits: &[u8], values: &mut [Line]) {
        let slices = digits.len() / RECORD / SLICE;
        for (index, line) in values.iter_mut().enumerate() {
            let [first, second] = [0, 1].map(|which| {
                let position = position_at(index / slices * 2 + which);
                &digits[((position / 16 * slices + index % slices) * 16 + position % 16) * SLICE..][..SLICE]
            });
            line.0 = std::array::from_fn(|column| pair(signed(first[column]), signed(second[column])));
        }
    }

    /// From a tile's floats, fills a matrix with a row of two lines for each pair of its columns.
    fn weights(self, (floats, _): (&[u8], Ahead), Rounding { is_bf16, factor }: Rounding, weights: &mut [Line]) {
        for (index, line) in weights.iter_mut().enumerate() {
            let both = floats.as_chunks::<64>().0[index / 16 * 16 + index % 2 * 8 + index % 16 / 2];
            let halves: [u16; 32] = transmute!(both);
            let values = match is_bf16 {
                true => halves.map(|half| f32::from_bits(u32::from(half) << 16)),
                false => self.backend().floats(&halves),
            };
            // The rounder leaves the whole number in the low bits.
            let words = values.map(|value| (value * factor + Rounding::NUDGE + ROUNDER).to_bits() as i16);
            line.0 = std::array::from_fn(|row| pair(words[row], words[16 + row]));
        }
    }

    /// A lone row times the matrix that [`Words::weights`] makes, for which there is `room`.
    fn weigh(self, left: &[Pair], floats: (&[u8], Ahead), rounding: Rounding, room: &mut [Line]) -> [Line; 2] {
        let mut sums = [Line::default(); 2];
        self.weights(floats, rounding, room);
        self.multiply::<1>(left, room, &mut sums);
        sums
    }

    /// Some rows of pairs times a matrix, which has its rows in eights and its lines in twos. Any further pairs are left out.
    fn multiply<const ROWS: usize>(self, left: &[Pair], right: &[Line], sums: &mut [Line]) {
        let (stride, width) = (left.len() / ROWS, sums.len() / ROWS);
        sums.fill(Line::default());
        for (left, sums) in left.chunks_exact(stride).zip(sums.chunks_exact_mut(width)) {
            for (&a, lines) in left.iter().zip(right.chunks_exact(width)) {
                let product = |b: Pair| (i32::from(a as i16) * i32::from(b as i16)).wrapping_add((a >> 16) * (b >> 16));
                for (sums, line) in sums.iter_mut().zip(lines) {
                    sums.0.iter_mut().zip(line.0).for_each(|(sum, b)| *sum = sum.wrapping_add(product(b)));
                }
            }
        }
    }

    /// The same for the first `rows` of a [`QUAD`].
    #[inline(always)]
    fn multiply_first(self, rows: usize, left: &[Pair], right: &[Line], sums: &mut [Line]) {
        let (stride, width) = (left.len() / QUAD, sums.len() / QUAD);
        match rows {
            1 => self.multiply::<1>(&left[..stride], right, &mut sums[..width]),
            2 => self.multiply::<2>(&left[..2 * stride], right, &mut sums[..2 * width]),
            3 => self.multiply::<3>(&left[..3 * stride], right, &mut sums[..3 * width]),
            _ => self.multiply::<QUAD>(left, right, sums),
        }
    }
}

impl Words for Portable {
    type Backend = Portable;

    fn backend(self) -> Portable {
        self
    }
}
