//! A tile's integer sums, straight from the definition of its layout.

use vttc_plan::tile::widened_bits;

use super::{Block, SpanSums, Tile, output_of};

pub fn sums(tile: &Tile, blocks: &[Block], sums: &mut SpanSums) {
    sums.0[..blocks.len()].fill([[0; 32]; 16]);
    for column in 0..tile.columns {
        let mut by_row = [0i8; 32];
        for (sheet, codes) in tile.format.sheets.iter().zip(tile.codes) {
            let bits = widened_bits(sheet.bits);
            for (group, weights) in by_row.as_chunks_mut::<16>().0.iter_mut().enumerate() {
                let mut word = [0; 8];
                word[..2 * bits]
                    .copy_from_slice(&codes[2 * bits * (column / 16 * 32 + 16 * group + column % 16)..][..2 * bits]);
                let word = u64::from_le_bytes(word);
                for (row, weight) in weights.iter_mut().enumerate() {
                    *weight = weight.wrapping_add(sheet.values[(word >> (bits * row)) as usize & ((1 << bits) - 1)]);
                }
            }
        }
        let weights: [i16; 32] = std::array::from_fn(|lane| by_row[output_of(lane)].into());
        for (block, sums) in blocks.iter().zip(&mut sums.0) {
            let value = i16::from(block.bytes[column]) * block.steps[column / 16];
            for (sum, weight) in sums[column / tile.format.span].iter_mut().zip(weights) {
                *sum += i32::from(weight) * i32::from(value);
            }
        }
    }
}
