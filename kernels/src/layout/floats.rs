//! F16 and BF16 rows to [tiles of floats](Scales::Floats), and back. Floats are only ever made larger, which loses no bit.

use vttc_ir::Encoding;
use vttc_ir::blocks::decode_row;
use vttc_plan::tile::{Format, Scales};

use super::BadScale;
use super::tiles::scale_offset;

const SIGN: u16 = 0x8000;
const MOST_COLUMNS: usize = 128;

/// A kind of 16-bit float, as far as doubling it goes.
#[derive(Clone, Copy)]
struct Float {
    fraction_bits: u32,
    /// The biased exponent of the scale of a row that is stored as it is.
    plain_scale: u32,
}

impl Float {
    fn of(format: &Format) -> Float {
        let Scales::Floats { fraction_bits, shift } = format.scales else { unreachable!("a format of floats") };
        Float { fraction_bits, plain_scale: 127 + shift }
    }

    fn infinity(self) -> u16 {
        !SIGN >> self.fraction_bits << self.fraction_bits
    }

    /// How often a magnitude doubles by shifting, since it is subnormal.
    fn headroom(self, magnitude: u16) -> u32 {
        (magnitude.leading_zeros() + self.fraction_bits).saturating_sub(15)
    }

    /// How often a row's largest magnitude can be doubled, with a scale that is still a normal number.
    fn doublings(self, largest: u16) -> u32 {
        let shifts = self.headroom(largest);
        let steps = (self.infinity() - 1 - (largest << shifts)) >> self.fraction_bits;
        (shifts + u32::from(steps)).min(self.plain_scale - 1)
    }

    fn raise(self, half: u16, doublings: u32) -> u16 {
        let magnitude = half & !SIGN;
        let shifts = self.headroom(magnitude).min(doublings);
        let steps = if magnitude == 0 { 0 } else { doublings - shifts };
        half & SIGN | ((magnitude << shifts) + ((steps as u16) << self.fraction_bits))
    }

    fn lower(self, half: u16, doublings: u32) -> u16 {
        let magnitude = half & !SIGN;
        let steps = u32::from(magnitude >> self.fraction_bits).saturating_sub(1).min(doublings);
        half & SIGN | (magnitude - ((steps as u16) << self.fraction_bits)).unbounded_shr(doublings - steps)
    }
}

/// Of a weight among a tile's half-words.
fn place(row: usize, column: usize) -> usize {
    ((column / 16 * 2 + row / 16) * 16 + column % 16) * 16 + row % 16
}

pub(super) fn repack(format: &Format, rows: &[&[u8]], band: &mut [u8]) -> Result<(), BadScale> {
    let float = Float::of(format);
    band.fill(0);
    for (row, bytes) in rows.iter().enumerate() {
        let runs = bytes.as_chunks::<2>().0.chunks(format.tile_columns());
        for (run, tile) in runs.zip(band.chunks_mut(format.tile_bytes(format.tile_columns()))) {
            let halves = run.iter().map(|&bytes| u16::from_le_bytes(bytes));
            let largest = halves.clone().fold(0, |largest, half| largest.max(half & !SIGN));
            if largest >= float.infinity() {
                return Err(BadScale { row });
            }
            let (doublings, scale_at) =
                (float.doublings(largest), format.scales_offset(run.len()) + scale_offset(0, row));
            let stored = tile.as_chunks_mut::<2>().0;
            stored[scale_at / 2] = (((float.plain_scale - doublings) << 7) as u16).to_le_bytes();
            for (column, half) in halves.enumerate() {
                stored[place(row, column)] = float.raise(half, doublings).to_le_bytes();
            }
        }
    }
    Ok(())
}

pub(super) fn decode(format: &Format, encoding: Encoding, band: &[u8], row: usize, out: &mut [f32]) {
    let (float, mut halves) = (Float::of(format), [[0; 2]; MOST_COLUMNS]);
    for (out, tile) in out.chunks_mut(format.tile_columns()).zip(band.chunks(format.tile_bytes(format.tile_columns())))
    {
        let half = |index: usize| u16::from_le_bytes(tile.as_chunks().0[index]);
        let scale = half((format.scales_offset(out.len()) + scale_offset(0, row)) / 2);
        let doublings = float.plain_scale.saturating_sub((scale >> 7).into());
        for (column, bytes) in halves[..out.len()].iter_mut().enumerate() {
            *bytes = float.lower(half(place(row, column)), doublings).to_le_bytes();
        }
        decode_row(encoding, halves[..out.len()].as_flattened(), out);
    }
}
