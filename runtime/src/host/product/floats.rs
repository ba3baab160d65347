//! The product with [tiles of F16 or BF16](Scales::Floats), straight from its definition.

use vttc_plan::tile::{Format, Scales};

use super::{Band, Multiplier, output_of};
use crate::host::backend::Backend;
use crate::host::vectors::{add, lanes, mul};

const MOST_COLUMNS: usize = 128;

/// A column's rounded weights, in the order of the lanes. `slice` has both groups of 16 columns.
#[inline(always)]
fn weights(backend: impl Backend, format: &Format, slice: &[[u8; 2]], column: usize) -> [i16; 32] {
    let Scales::Floats { fraction_bits, shift } = format.scales else { unreachable!("a format of floats") };
    let halves: [u16; 32] =
        lanes!(32, |lane| u16::from_le_bytes(slice[output_of(lane) / 16 * 256 + 16 * column + output_of(lane) % 16]));
    let floats = match fraction_bits {
        7 => lanes!(32, |lane| f32::from_bits(u32::from(halves[lane]) << 16)),
        _ => backend.floats(&halves),
    };
    // The nudge sends ties upwards, and the rounder leaves the whole number in the low bits.
    let (factor, nudge) = (f32::from_bits((127 - shift) << 23), 1.0 / 8192.0);
    lanes!(32, |lane| (floats[lane] * factor + nudge + vttc_plan::lane::functions::ROUNDER).to_bits() as i16)
}

impl Multiplier {
    /// Sets each token's totals.
    #[inline(always)]
    pub(super) fn floats<B: Backend>(&mut self, backend: B, format: &Format, band: &Band) {
        let (tokens, whole) = (self.tokens, format.tile_columns());
        self.totals[..tokens].fill([0.0; 32]);
        let mut rounded = [[0; 32]; MOST_COLUMNS];
        for (index, tile) in (band.first_tile..).zip(band.stored.chunks(format.tile_bytes(whole))) {
            let Some((stored, scales)) = tile.split_last_chunk() else { continue };
            let (columns, scales) = (stored.len() / 64, backend.by_lane(scales));
            for (column, rounded) in rounded[..columns].iter_mut().enumerate() {
                *rounded = weights(backend, format, &stored.as_chunks().0[column / 16 * 512..][..512], column % 16);
            }
            let (block, first) = (index * whole / self.block_columns, index * whole % self.block_columns);
            let (highs, lows) = self.blocks[2 * tokens * block..][..2 * tokens].split_at(tokens);
            for ((total, high), low) in self.totals.iter_mut().zip(highs).zip(lows) {
                let mut sums = [0i32; 32];
                for (column, weights) in (first..).zip(&rounded[..columns]) {
                    let [high, low] =
                        [high, low].map(|it| i32::from(it.bytes[column]) * i32::from(it.steps[column / 16]));
                    sums = lanes!(32, |i| sums[i].wrapping_add(i32::from(weights[i]).wrapping_mul(high + low)));
                }
                let factors: [f32; 32] =
                    lanes!(32, |i| mul::<B>(f32::from_bits(u32::from(scales[i]) << 16), high.unit));
                *total = lanes!(32, |i| add::<B>(total[i], mul::<B>(factors[i], sums[i] as f32)));
            }
        }
    }
}
