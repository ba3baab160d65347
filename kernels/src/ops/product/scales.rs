//! Cuts a tile's scales out of their half-words.

use vttc_plan::tile::{Field, Format, Scales};

use crate::builder::{Builder, Cells, Vector};

/// `half_word(n)` has half-word n in the low half of each lane, and anything in the high half.
pub struct ScaleReader<'f, 'b> {
    pub format: &'f Format,
    pub half_word: &'f dyn Fn(usize) -> Vector<'b>,
}

impl<'b> ScaleReader<'_, 'b> {
    fn bits(&self, field: Field) -> Vector<'b> {
        let (Field { start, bits, rest }, here) = (field, field.low_bits());
        let low = (self.half_word)(start / 16) >> (start % 16) & ((1u32 << here) - 1);
        if here == bits {
            return low;
        }
        let top = (self.half_word)(rest / 16) << (32 - (bits - here) - rest % 16);
        // Below a field that starts a half-word, the first shift has left zeros.
        low | if rest % 16 == 0 { top >> (32 - bits) } else { top >> (32 - (bits - here)) << here }
    }

    fn half(&self, index: usize) -> Vector<'b> {
        (self.half_word)(index).half_to_float()
    }

    /// What a span's weights are multiplied by, before any `outer` scale.
    pub fn scale(&self, span: usize) -> Vector<'b> {
        let field = self.format.span_fields(span).0;
        match self.format.scales {
            Scales::Halves { .. } => self.half(field.start / 16),
            // The two smallest scales are subnormal, and so zero to the chip.
            Scales::Exponents => self.bits(field).max(1u32).int_add(u32::MAX) << 23,
            Scales::Floats { .. } => (self.half_word)(0) << 16,
            Scales::Nested { factor: 1, bias: 0, .. } => self.bits(field).to_float(),
            Scales::Nested { factor, bias, .. } => {
                self.bits(field).to_float().exact_mul_add(f32::from(factor), f32::from(bias))
            }
        }
    }

    pub fn minimum(&self, span: usize) -> Vector<'b> {
        let field = self.format.span_fields(span).1;
        if self.is_nested() { self.bits(field).to_float() } else { self.half(field.start / 16) }
    }

    pub fn is_nested(&self) -> bool {
        matches!(self.format.scales, Scales::Nested { .. })
    }

    /// A nested format's d, with its unit.
    pub fn outer_scale(&self) -> Vector<'b> {
        match self.format.scales {
            Scales::Nested { unit, .. } if unit != 1.0 => self.half(0) * unit,
            _ => self.half(0),
        }
    }

    pub fn outer_minimum(&self) -> Vector<'b> {
        self.half(1)
    }
}

/// Gives each half-word of the `stored` scales a vector with a quarter of the outputs in each row.
pub fn split_half_words<'b>(b: &'b Builder, stored: Cells<'b>, half_words: Cells<'b>) {
    let count = half_words.iter().count();
    let quarters = |run: usize| [0, 1].map(|parity| stored.at(2 * run + parity)).map(|both| [both, both >> 16]);
    for first in (0..count.div_ceil(4)).step_by(2) {
        let runs: Vec<_> = (first..count.div_ceil(4).min(first + 2)).map(quarters).collect();
        let split: Vec<Vector> =
            runs.into_iter().flat_map(|run| b.transpose([run[0][0], run[0][1], run[1][0], run[1][1]])).collect();
        (4 * first..count).zip(split).for_each(|(index, vector)| half_words.at(index).set(vector));
    }
}
