//! A tile's scales as f32, and what they make of its integer sums.

use vttc_plan::tile::{Field, Format, Scales};

use crate::host::backend::Backend;
use crate::host::vectors::{Vector, add, lanes, mul};

#[derive(Default)]
#[repr(C, align(64))]
pub struct TileScales {
    spans: [[f32; 32]; 16],
    minima: [[f32; 32]; 16],
    /// A nested format's d, with its unit, and its dmin.
    outer: [[f32; 32]; 2],
    /// One more than any format has, for a field that seems to run on.
    half_words: [[u16; 32]; 17],
}

impl TileScales {
    #[inline(always)]
    fn bits(&self, Field { start, bits, rest }: Field) -> Vector {
        let (low, high, shift) = (&self.half_words[start / 16], &self.half_words[rest / 16], start % 16);
        let mask = (1 << bits) - 1;
        if shift + bits <= 16 {
            lanes!(32, |i| u32::from(low[i]) >> shift & mask)
        } else {
            lanes!(32, |i| (u32::from(high[i]) >> (rest % 16) << 16 | u32::from(low[i])) >> shift & mask)
        }
    }

    #[inline(always)]
    pub fn decode(&mut self, backend: impl Backend, format: &Format, stored: &[u8], columns: usize) {
        for (half_words, row) in self.half_words.iter_mut().zip(stored.as_chunks().0) {
            *half_words = backend.by_lane(row);
        }
        for span in 0..(columns / format.span).min(16) {
            let (scale_field, minimum_field) = format.span_fields(span);
            match format.scales {
                Scales::Halves { minimum } => {
                    self.spans[span] = backend.floats(&self.half_words[scale_field.start / 16]);
                    if minimum {
                        self.minima[span] = backend.floats(&self.half_words[minimum_field.start / 16]);
                    }
                }
                Scales::Exponents => {
                    let exponents = self.bits(scale_field);
                    self.spans[span] = lanes!(32, |i| f32::from_bits((exponents[i].max(1) - 1) << 23));
                }
                Scales::Nested { step, bias, minimum, .. } => {
                    let fields = self.bits(scale_field);
                    self.spans[span] = lanes!(32, |i| (fields[i] as i32 * i32::from(step) + i32::from(bias)) as f32);
                    if minimum {
                        let fields = self.bits(minimum_field);
                        self.minima[span] = lanes!(32, |i| fields[i] as i32 as f32);
                    }
                }
            }
        }
        if let Scales::Nested { unit, minimum, .. } = format.scales {
            let scale = backend.floats(&self.half_words[0]);
            self.outer[0] = lanes!(32, |i| scale[i] * unit);
            if minimum {
                self.outer[1] = backend.floats(&self.half_words[1]);
            }
        }
    }

    /// What the tile adds to one token's totals. `ones` are the sums of the activations alone.
    #[inline(always)]
    pub fn term<B: Backend>(
        &self,
        format: &Format,
        sums: &[[i32; 32]; 16],
        ones: &[i32; 16],
        unit: f32,
        (spans, fuses): (usize, bool),
    ) -> [f32; 32] {
        let ones: [f32; 16] = lanes!(16, |i| ones[i] as f32);
        // Adding to -0 changes nothing, so these start as if with their first term.
        let (mut terms, mut minima) = ([-0f32; 32], [-0f32; 32]);
        for span in 0..spans.min(16) {
            let (sums, scale, minimum) = (&sums[span], &self.spans[span], &self.minima[span]);
            let step = |sum: f32, scale: f32, so_far: f32| if fuses { sum.mul_add(scale, so_far) } else { add::<B>(mul::<B>(sum, scale), so_far) };
            terms = lanes!(32, |i| step(sums[i] as f32, scale[i], terms[i]));
            if format.has_minimum() {
                minima = lanes!(32, |i| step(ones[span], minimum[i], minima[i]));
            }
        }
        let [scale, minimum] = &self.outer;
        match format.scales {
            Scales::Nested { minimum: false, .. } => lanes!(32, |i| mul::<B>(mul::<B>(scale[i], unit), terms[i])),
            Scales::Nested { .. } => {
                lanes!(32, |i| mul::<B>(add::<B>(mul::<B>(terms[i], scale[i]), -mul::<B>(minima[i], minimum[i])), unit))
            }
            _ => lanes!(32, |i| mul::<B>(add::<B>(terms[i], minima[i]), unit)),
        }
    }
}
