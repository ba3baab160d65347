//! A tile's scales as f32.

use vttc_plan::tile::{Field, Format, Scales};

use crate::host::backend::Backend;
use crate::host::vectors::{Vector, lanes, unrolled};

#[derive(Default)]
#[repr(C, align(64))]
pub struct TileScales {
    pub spans: [[f32; 32]; 16],
    pub minima: [[f32; 32]; 16],
    /// A nested format's d, with its unit, and its dmin.
    pub outer: [[f32; 32]; 2],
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
        // Unrolled, so that a format's fields are constants.
        unrolled!(16, |span| {
            if span < columns / format.span {
                self.decode_span(backend, format, span);
            }
        });
        if let Scales::Nested { unit, minimum, .. } = format.scales {
            let scale = backend.floats(&self.half_words[0]);
            self.outer[0] = lanes!(32, |i| scale[i] * unit);
            if minimum {
                self.outer[1] = backend.floats(&self.half_words[1]);
            }
        }
    }

    #[inline(always)]
    fn decode_span(&mut self, backend: impl Backend, format: &Format, span: usize) {
        let (scale_field, minimum_field) = format.span_fields(span);
        match format.scales {
            Scales::Halves { minimum } => {
                self.spans[span] = backend.floats(&self.half_words[scale_field.start / 16]);
                if minimum {
                    self.minima[span] = backend.floats(&self.half_words[minimum_field.start / 16]);
                }
            }
            Scales::Floats { .. } => unreachable!("floats have a twin of their own"),
            Scales::Exponents => {
                let exponents = self.bits(scale_field);
                self.spans[span] = lanes!(32, |i| f32::from_bits((exponents[i].max(1) - 1) << 23));
            }
            Scales::Nested { factor, bias, minimum, .. } => {
                let fields = self.bits(scale_field);
                self.spans[span] = lanes!(32, |i| (fields[i] as i32 * i32::from(factor) + i32::from(bias)) as f32);
                if minimum {
                    let fields = self.bits(minimum_field);
                    self.minima[span] = lanes!(32, |i| fields[i] as i32 as f32);
                }
            }
        }
    }
}
