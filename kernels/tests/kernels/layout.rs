//! Repacking loses nothing: what a plan stores decodes to ggml's bits.

use vttc_ir::Encoding::{self, *};
use vttc_ir::blocks::{decode_row, random_blocks};
use vttc_kernels::layout::{Layout, Role};
use vttc_kernels::registry::supported;

/// Two bands, the second of them short.
const ROWS: usize = 37;

fn widths(encoding: Encoding) -> Vec<usize> {
    if encoding.block_weights() == 256 { vec![256, 768] } else { (32..=288).step_by(32).chain([576]).collect() }
}

fn repack(layout: &Layout, source: &[u8]) -> Result<Vec<u8>, usize> {
    let mut stored = vec![0xA5; layout.records() * layout.record_bytes()];
    let pieces = source.chunks(layout.piece_rows() * layout.encoding.row_bytes(layout.columns));
    for (rows, piece) in pieces.zip(stored.chunks_mut(layout.piece_bytes())) {
        layout.repack(rows, piece).map_err(|bad| bad.row)?;
    }
    Ok(stored)
}

fn assert_round_trip(encoding: Encoding, columns: usize, role: Role, source: &[u8], what: &str) {
    let rows = source.len() / encoding.row_bytes(columns);
    let layout = Layout::new(encoding, rows, columns, role).unwrap();
    let stored = repack(&layout, source).unwrap_or_else(|row| panic!("{encoding}, {what}: row {row} is refused"));
    let mut expected = vec![0.0; rows * columns];
    decode_row(encoding, source, &mut expected);
    for first in [0, rows / 2] {
        let mut found = vec![f32::NAN; (rows - first) * columns];
        layout.decode_rows(&stored, first..rows, &mut found);
        let wrong = found.iter().zip(&expected[first * columns..]).position(|(a, b)| a.to_bits() != b.to_bits());
        assert_eq!(wrong, None, "{encoding}, {columns} columns, {what}");
    }
}

/// Where a block has its 16-bit floats. F32 counts as its upper half, and MXFP4 has none.
fn float_offsets(encoding: Encoding) -> &'static [usize] {
    match encoding {
        MXFP4 => &[],
        F32 => &[2],
        Q4_1 | Q5_1 | Q4_K | Q5_K => &[0, 2],
        Q2_K => &[80, 82],
        Q3_K => &[108],
        Q6_K => &[208],
        _ => &[0],
    }
}

fn set_floats(encoding: Encoding, blocks: &mut [u8], bits: &[u16]) {
    for (block, bits) in blocks.chunks_mut(encoding.block_bytes()).zip(bits.iter().cycle()) {
        float_offsets(encoding).iter().for_each(|&at| block[at..at + 2].copy_from_slice(&bits.to_le_bytes()));
    }
}

#[test]
fn random_blocks_round_trip() {
    for encoding in supported() {
        for columns in widths(encoding) {
            let source = random_blocks(encoding, columns as u64, ROWS * columns, 0.05);
            assert_round_trip(encoding, columns, Role::Matrix, &source, "a matrix");
            if encoding.is_16_bit() {
                assert_round_trip(encoding, columns, Role::Rounded, &source, "tiles of floats");
            }
            assert_round_trip(encoding, columns, Role::Plane, &source[..encoding.row_bytes(4 * columns)], "taps");
            assert_round_trip(encoding, columns, Role::Plane, &source[..encoding.row_bytes(columns)], "a vector");
        }
    }
}

#[test]
fn extreme_blocks_round_trip() {
    // As f16: both zeros, the least and the greatest subnormal, -1, and the greatest magnitude with both signs.
    const SCALES: [u16; 7] = [0, 0x8000, 0x0001, 0x83FF, 0xBC00, 0x7BFF, 0xFBFF];
    for encoding in supported() {
        let columns = widths(encoding).pop().unwrap();
        let random = random_blocks(encoding, 1, ROWS * columns, 0.05);
        let filled = [0x00, 0xFF, 0x88, 0x80, 0x7F, 0x01].map(|byte| (vec![byte; random.len()], format!("{byte:#x}")));
        for (mut source, what) in filled.into_iter().chain([(random, "random fields".into())]) {
            set_floats(encoding, &mut source, &SCALES);
            assert_round_trip(encoding, columns, Role::Matrix, &source, &what);
        }
    }
}

/// Each row has neighbouring patterns, and so is doubled as often as floats of their size can be.
#[test]
fn every_finite_float_survives_its_tile() {
    for (encoding, infinity) in [(F16, 0x7C00), (BF16, 0x7F80)] {
        let source: Vec<u8> =
            (0..infinity).flat_map(|bits: u16| [bits, bits | 0x8000]).flat_map(u16::to_le_bytes).collect();
        assert_round_trip(encoding, 32, Role::Rounded, &source, "every float");
    }
}

#[test]
fn a_scale_that_is_not_finite_is_refused_with_its_row() {
    for encoding in supported().filter(|&encoding| encoding != MXFP4) {
        let mut source = random_blocks(encoding, 1, 8 * 256, 0.05);
        set_floats(encoding, &mut source[encoding.row_bytes(5 * 256)..][..encoding.block_bytes()], &[0x7FC0]);
        assert_eq!(repack(&Layout::new(encoding, 8, 256, Role::Matrix).unwrap(), &source), Err(5), "{encoding}");
    }
}
