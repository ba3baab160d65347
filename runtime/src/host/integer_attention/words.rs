//! Keys, values, queries and weights as 16-bit words, and their exact products.
//!
//! Within each 16, a block's positions are kept as the even ones and then the odd ones. That is how they fall into the
//! lanes of a core's vectors.

use vttc_plan::integer_attention::{BLOCK, DIGIT_BASE, RECORD, SLICE, signed};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::host::backend::{Backend, Portable};

/// Two words that follow one another in a sum, the first in the low half.
pub type Pair = i32;

/// 16 columns of a matrix, as pairs or as sums.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(64))]
pub struct Line(pub [i32; 16]);

pub const BLOCK_LINES: usize = BLOCK / 16;
/// The rows of a left matrix.
pub const QUAD: usize = 4;

#[inline(always)]
pub fn pair(first: i16, second: i16) -> Pair {
    i32::from(first as u16) | i32::from(second) << 16
}

/// The position that is kept in a place.
#[inline(always)]
pub const fn position_at(place: usize) -> usize {
    place & !15 | (place & 7) << 1 | place >> 3 & 1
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

    /// Four rows of pairs times a matrix of an even number of lines in each row.
    fn multiply(self, left: &[Pair], right: &[Line], sums: &mut [Line]) {
        let (depth, width) = (left.len() / QUAD, sums.len() / QUAD);
        sums.fill(Line::default());
        for (left, sums) in left.chunks_exact(depth).zip(sums.chunks_exact_mut(width)) {
            for (&a, lines) in left.iter().zip(right.chunks_exact(width)) {
                let product = |b: Pair| (i32::from(a as i16) * i32::from(b as i16)).wrapping_add((a >> 16) * (b >> 16));
                for (sums, line) in sums.iter_mut().zip(lines) {
                    sums.0.iter_mut().zip(line.0).for_each(|(sum, b)| *sum = sum.wrapping_add(product(b)));
                }
            }
        }
    }
}

impl Words for Portable {
    type Backend = Portable;

    fn backend(self) -> Portable {
        self
    }
}
