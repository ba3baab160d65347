//! A tile's scales as f32.

use vttc_plan::tile::{Field, Format, Scales};

use super::Ahead;
use crate::host::backend::Backend;
use crate::host::vectors::{Vector, lanes, unrolled};

#[derive(Default)]
#[repr(C, align(64))]
pub struct TileScales {
    pub spans: [[f32; 32]; 16],
    pub minima: [[f32; 32]; 16],
    /// A nested format's d, with its unit, and its dmin.
    pub outer: [[f32; 32]; 2],
}

/// A half-word of each row's scales in each entry.
#[derive(Clone, Copy)]
struct Stored<'a, B>(B, &'a [[u8; 64]]);

impl<B: Backend> Stored<'_, B> {
    #[inline(always)]
    fn bits(self, field: Field) -> Vector {
        let (low, low_bits) = (self.0.shifted_by_lane(&self.1[field.start / 16], field.start % 16), field.low_bits());
        let low: Vector = lanes!(32, |i| low[i] & ((1 << low_bits) - 1));
        if low_bits == field.bits {
            return low;
        }
        let high = self.0.shifted_by_lane(&self.1[field.rest / 16], field.rest % 16);
        lanes!(32, |i| (high[i] & ((1 << (field.bits - low_bits)) - 1)) << low_bits | low[i])
    }

    #[inline(always)]
    fn floats(self, half_word: usize) -> [f32; 32] {
        self.0.floats(&self.0.by_lane(&self.1[half_word]))
    }
}

impl TileScales {
    #[inline(always)]
    pub fn decode(&mut self, backend: impl Backend, format: &Format, stored: &[u8], columns: usize, ahead: &mut Ahead) {
        let stored = Stored(backend, stored[..64 * format.half_words(columns)].as_chunks().0);
        // Unrolled, so that a format's fields are constants.
        unrolled!(16, |span| {
            if span < columns / format.span {
                ahead.ask(backend);
                self.decode_span(stored, format, span);
            }
        });
        if let Scales::Nested { unit, minimum, .. } = format.scales {
            let scale = stored.floats(0);
            self.outer[0] = lanes!(32, |i| scale[i] * unit);
            if minimum {
                self.outer[1] = stored.floats(1);
            }
        }
    }

    #[inline(always)]
    fn decode_span(&mut self, stored: Stored<impl Backend>, format: &Format, span: usize) {
        let (scale_field, minimum_field) = format.span_fields(span);
        match format.scales {
            Scales::Halves { minimum } => {
                self.spans[span] = stored.floats(scale_field.start / 16);
                if minimum {
                    self.minima[span] = stored.floats(minimum_field.start / 16);
                }
            }
            Scales::Floats { .. } => unreachable!("floats have a twin of their own"),
            Scales::Exponents => {
                let exponents = stored.bits(scale_field);
                self.spans[span] = lanes!(32, |i| f32::from_bits((exponents[i].max(1) - 1) << 23));
            }
            Scales::Nested { factor, bias, minimum, .. } => {
                let fields = stored.bits(scale_field);
                self.spans[span] = lanes!(32, |i| (fields[i] as i32 * i32::from(factor) + i32::from(bias)) as f32);
                if minimum {
                    let fields = stored.bits(minimum_field);
                    self.minima[span] = lanes!(32, |i| fields[i] as i32 as f32);
                }
            }
        }
    }
}
