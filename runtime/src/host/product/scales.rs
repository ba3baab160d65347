//! A tile's scales as f32.

use vttc_plan::lane::functions::half_to_float;
use vttc_plan::tile::{Field, Format, Scales};

use crate::host::backend::Backend;
use crate::host::lanes::split_row;
use crate::host::vectors::{Arithmetic, Vector, lanes};

#[derive(Default)]
#[repr(align(64))]
pub struct TileScales {
    pub spans: [[f32; 32]; 16],
    pub minima: [[f32; 32]; 16],
    /// A nested format's d, with its unit, and its dmin.
    pub outer: [[f32; 32]; 2],
    /// One more than any format has, for a field that seems to run on.
    half_words: [Vector; 17],
}

impl TileScales {
    #[inline(always)]
    fn bits(&self, Field { start, bits }: Field) -> Vector {
        let (low, high, shift) = (&self.half_words[start / 16], &self.half_words[start / 16 + 1], start % 16);
        let mask = (1 << bits) - 1;
        if shift + bits <= 16 {
            lanes!(32, |i| low[i] >> shift & mask)
        } else {
            lanes!(32, |i| (high[i] << 16 | low[i]) >> shift & mask)
        }
    }

    #[inline(always)]
    fn half(&self, backend: impl Backend, index: usize) -> [f32; 32] {
        let words = half_to_float(&mut Arithmetic(backend), self.half_words[index]);
        lanes!(32, |i| f32::from_bits(words[i]))
    }

    #[inline(always)]
    pub fn decode(&mut self, backend: impl Backend, format: &Format, stored: &[u8], columns: usize) {
        for (vector, row) in self.half_words.iter_mut().zip(stored.as_chunks().0) {
            for (quarters, words) in vector.as_chunks_mut::<8>().0.chunks_exact_mut(2).zip(split_row(row)) {
                (quarters[0], quarters[1]) = (lanes!(8, |i| words[i] & 0xFFFF), lanes!(8, |i| words[i] >> 16));
            }
        }
        for span in 0..columns / format.span {
            let (scale_field, minimum_field) = format.span_fields(span);
            match format.scales {
                Scales::Halves { minimum } => {
                    self.spans[span] = self.half(backend, scale_field.start / 16);
                    if minimum {
                        self.minima[span] = self.half(backend, minimum_field.start / 16);
                    }
                }
                Scales::Exponents => {
                    let exponents = self.bits(scale_field);
                    self.spans[span] = lanes!(32, |i| f32::from_bits((exponents[i].max(1) - 1) << 23));
                }
                Scales::Nested { step, bias, minimum, .. } => {
                    let fields = self.bits(scale_field);
                    self.spans[span] = lanes!(32, |i| (fields[i] as i32) as f32 * f32::from(step) + f32::from(bias));
                    if minimum {
                        let fields = self.bits(minimum_field);
                        self.minima[span] = lanes!(32, |i| fields[i] as i32 as f32);
                    }
                }
            }
        }
        if let Scales::Nested { unit, minimum, .. } = format.scales {
            let scale = self.half(backend, 0);
            self.outer[0] = lanes!(32, |i| scale[i] * unit);
            if minimum {
                self.outer[1] = self.half(backend, 1);
            }
        }
    }
}
