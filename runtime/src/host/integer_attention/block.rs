//! One block of the cache, and what a query makes of it, in the order of a core's sums.

use vttc_plan::integer_attention::*;
use zerocopy::transmute;

use crate::host::backend::Backend;
use crate::host::vectors::{Arithmetic, Vector, add, lanes, mul, row_sum};
use crate::host::words::{BLOCK_LINES, Line, Pair, Words, pair, position_at};

const PLACES: [i32; BLOCK] = {
    let (mut places, mut place) = ([0; BLOCK], 0);
    while place < BLOCK {
        places[place] = position_at(place) as i32;
        place += 1;
    }
    places
};

/// All is by place. A half that has not been read may hold anything, since no query sees it.
pub struct Block {
    pub keys: Vec<Line>,
    pub values: Vec<Line>,
    units: [f32; BLOCK],
    scales: [f32; BLOCK],
    logarithms: [f32; BLOCK],
}

impl Default for Block {
    fn default() -> Block {
        let ones = [1.0; BLOCK];
        Block { keys: Vec::new(), values: Vec::new(), units: ones, scales: ones, logarithms: ones }
    }
}

/// What a query's softmax over one block leaves besides its weights.
pub struct Tally {
    pub lift: f32,
    pub total: [f32; 8],
}

impl Block {
    #[inline(always)]
    pub fn take<W: Words>(&mut self, words: W, side: Side, half: usize, record: &[u8]) {
        let (digits, factors) = record.split_at(record.len() - Side::FACTOR_BYTES);
        let head_dim = digits.len() / RECORD / side.digits();
        if side == Side::Keys {
            self.keys.resize(head_dim / 2 * BLOCK_LINES, Line::default());
            words.keys(digits, half, &mut self.keys);
        } else {
            let lines = RECORD / 2 * head_dim / 16;
            self.values.resize(2 * lines, Line::default());
            words.values(digits, &mut self.values[half * lines..][..lines]);
        }
        let (backend, unit) = (words.backend(), &mut Arithmetic(words.backend()));
        for (index, [first, second]) in factors.as_chunks::<64>().0.as_chunks::<2>().0.iter().enumerate() {
            let stored: Vector = transmute!([backend.split(first), backend.split(second)]);
            let at = half * RECORD / 32 + index;
            if side == Side::Keys {
                self.units.as_chunks_mut::<32>().0[at] = transmute!(key_unit(unit, stored));
            } else {
                let [scales, logarithms] = value_scale(unit, stored);
                self.scales.as_chunks_mut::<32>().0[at] = transmute!(scales);
                self.logarithms.as_chunks_mut::<32>().0[at] = transmute!(logarithms);
            }
        }
    }

    /// From a query's exact sums with the keys. It sees the positions of the block from `start` up to `end`.
    ///
    /// No result here can be subnormal, so none needs flushing.
    #[inline(always)]
    pub fn softmax(
        &self,
        sums: &[Line; BLOCK_LINES],
        unit: f32,
        [start, end]: [i32; 2],
        weights: &mut [Pair],
    ) -> Tally {
        let (sums, coarse_unit): ([i32; BLOCK], _) = (transmute!(*sums), unit * DIGIT_BASE);
        let mut scores: [f32; BLOCK] = [0.0; BLOCK];
        for ((score, sum), key_unit) in scores.iter_mut().zip(sums).zip(&self.units) {
            *score = (sum.wrapping_add(32) >> 6) as f32 * coarse_unit * key_unit;
        }
        if start > 0 || end < BLOCK as i32 {
            for (score, position) in scores.iter_mut().zip(PLACES) {
                *score = if (start..end).contains(&position) { *score } else { f32::NEG_INFINITY };
            }
        }
        let larger = |a: f32, b: f32| if a > b { a } else { b };
        let mut largest = [NO_SCORE; 16];
        for (scores, logarithms) in scores.as_chunks::<16>().0.iter().zip(self.logarithms.as_chunks::<16>().0) {
            largest = lanes!(16, |i| larger(scores[i] + logarithms[i], largest[i]));
        }
        let largest: [f32; 8] = lanes!(8, |i| larger(largest[i], largest[i + 8]));
        let largest: [f32; 4] = lanes!(4, |i| larger(largest[i], largest[i + 4]));
        let largest = larger(larger(largest[0], largest[2]), larger(largest[1], largest[3]));
        let lift = TOP_LIFTED - (largest + largest.abs() * MARGIN);

        let mut whole = [0i16; BLOCK];
        for ((score, whole), scale) in scores.iter_mut().zip(&mut whole).zip(&self.scales) {
            let fields = larger(*score + lift, LEAST_LIFTED).to_bits() << 10;
            let u = f32::from_bits(fields & 0x007F_FFFF | 1f32.to_bits());
            let curve = (u * u).mul_add(CURVE[0], CURVE[1]);
            *score = f32::from_bits(fields & 0x7F80_0000 | curve.to_bits() & 0x007F_FFFF);
            // The packer rounds to f16, with ties away from zero.
            *whole = (score.mul_add(*scale, WEIGHT_BIAS).to_bits().wrapping_add(0x1000) >> 13 & 0x3FF) as i16;
        }
        weights.iter_mut().zip(whole.as_chunks().0).for_each(|(to, &[first, second])| *to = pair(first, second));
        let mut total = [0.0; 8];
        for row in scores.as_chunks::<8>().0 {
            total = lanes!(8, |i| total[i] + row[i]);
        }
        Tally { lift, total }
    }
}

/// Multiplies a query by its factor, and returns the sum of its squares.
#[inline(always)]
pub fn scale_query<B: Backend>(query: &mut [f32], factor: f32) -> f32 {
    let mut squares = [0.0; 16];
    for slice in query.as_chunks_mut::<16>().0 {
        *slice = lanes!(16, |i| mul::<B>(slice[i], factor));
        squares = lanes!(16, |i| add::<B>(mul::<B>(slice[i], slice[i]), squares[i]));
    }
    row_sum::<B>(lanes!(8, |i| add::<B>(squares[2 * i], squares[2 * i + 1])))
}

#[inline(always)]
pub fn round_query(query: &[f32], unit: f32, pairs: &mut [Pair]) {
    let rounder = unit * vttc_plan::lane::functions::ROUNDER;
    let whole = |x: f32| (x + rounder).to_bits() as i16;
    pairs.iter_mut().zip(query.as_chunks().0).for_each(|(to, &[x, y])| *to = pair(whole(x), whole(y)));
}
