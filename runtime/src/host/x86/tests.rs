use vttc_plan::tile::{Scales, TILE_COLUMNS};
use vttc_testkit::not_run_on;

use super::*;
use crate::host::backend::Portable;
use crate::host::product::Block;

#[test]
fn every_finite_f16_widens_as_on_the_portable_path() {
    // Not `detect`, which would take a wrong answer for a missing feature.
    let Some(avx2) = Avx2::by_features() else { return not_run_on("AVX2") };
    let finite: Vec<u16> = (0..=u16::MAX).filter(|half| half & 0x7C00 != 0x7C00).collect();
    for halves in finite.as_chunks().0 {
        let found = flushing(|| black_box(avx2.floats(black_box(halves))));
        assert_eq!(found.map(f32::to_bits), Portable.floats(halves).map(f32::to_bits));
    }
    assert!(Avx2::detect().is_some());
}

struct Random(u32);

impl Random {
    fn byte(&mut self) -> u8 {
        self.0 = self.0.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (self.0 >> 24) as u8
    }

    /// Every third block has only the largest magnitude, which is where 16-bit sums would overflow.
    fn block(&mut self, span: usize, shifts: std::ops::RangeInclusive<u8>) -> Block {
        let (kind, mut block) = (self.byte() % 6, Block { unit: f32::from(self.byte()) / 999.0, ..Block::ZERO });
        block.steps.fill_with(|| 1 << (shifts.start() + self.byte() % shifts.len() as u8));
        block.bytes.fill_with(|| [127, -127].get(usize::from(kind)).copied().unwrap_or((self.byte() as i8).max(-127)));
        for (column, &byte) in block.bytes.iter().enumerate() {
            block.sums[column / span] += i32::from(byte) * i32::from(block.steps[column / 16]);
        }
        block.spread();
        block
    }

    /// Its codes are all the same if `fill` is given. Its f16 are below 2.
    fn tile(&mut self, format: &Format, columns: usize, fill: Option<u8>) -> Vec<u8> {
        let scales = format.scales_offset(columns);
        let floats_end = if matches!(format.scales, Scales::Nested { .. }) { scales + 128 } else { usize::MAX };
        let byte = |at: usize| match fill {
            Some(fill) if at < scales => fill,
            _ => self.byte() & if (scales..floats_end).contains(&at) && at % 2 == 1 { 0xBF } else { 0xFF },
        };
        (0..format.tile_bytes(columns)).map(byte).collect()
    }
}

#[test]
fn every_path_gives_the_portable_products() {
    let Some(widest) = Avx2::detect() else { return not_run_on("AVX2") };
    if widest.avx512.is_none() {
        not_run_on("AVX-512");
    }
    let paths = [None].into_iter().chain(widest.avx512.into_iter().flat_map(Avx512::with_and_without_vnni).map(Some));
    let paths: Vec<Avx2> = paths.map(|avx512| Avx2 { avx512 }).collect();
    let random = &mut Random(1);
    for format in FORMATS {
        let shapes = [(1, 1, 4), (1, 2, 1), (2, 2, 1), (3, 1, 1), (7, 1, 2), (9, 2, 1), (13, 1, 2), (48, 1, 4)];
        for (tokens, digits, legs) in shapes {
            let tail = if format.column_multiple() < TILE_COLUMNS { 96 } else { TILE_COLUMNS };
            let tiles = [Some(0x77), Some(0x88), Some(0xFF), Some(0x55), None].map(|fill| (TILE_COLUMNS, fill));
            let tiles = [&tiles[..], &[(tail, None)]].concat();
            let stored: Vec<u8> =
                tiles.iter().flat_map(|&(columns, fill)| random.tile(format, columns, fill)).collect();
            let shifts = |index: usize| if digits == 1 { 0..=3 } else { [7..=7, 0..=0][index / tokens % 2].clone() };
            let blocks = (0..tiles.len() * tokens * digits).map(|index| random.block(format.span, shifts(index)));
            let mut multiplier = Multiplier::with_blocks(format, blocks.collect(), tokens, digits, legs);
            let band = Band { stored: &stored, columns: tiles.iter().map(|tile| tile.0).sum(), first_tile: 0 };
            Portable.band(&mut multiplier, format, &band);
            let expected = multiplier.total_bits();
            for (index, path) in paths.iter().enumerate() {
                flushing(|| path.band(black_box(&mut multiplier), format, &band));
                assert!(multiplier.total_bits() == expected, "path {index}, format {}, {tokens} tokens", format.id);
            }
        }
    }
}

/// The widths end inside a stretch, a run and a pair of vectors.
#[test]
fn every_path_gives_the_portable_sums_of_unquantised_weights() {
    let Some(widest) = Avx2::detect() else { return not_run_on("AVX2") };
    let random = &mut Random(2);
    for floats in [Floats::F32, Floats::F16, Floats::Bf16] {
        for (rows, columns) in [(1, 32), (1, 608), (2, 256), (4, 1376), (8, 2048usize)] {
            let byte = |at: usize| random.byte() & if at % 2 == 1 { 0xBF } else { 0xFF };
            let stored: Vec<u8> = (0..8 * floats.bytes() * columns).map(byte).collect();
            let mut product = DenseProduct::default();
            product.x.resize(rows * columns.div_ceil(64), Default::default());
            for columns in &mut product.x {
                let values = columns.0.as_flattened_mut().as_flattened_mut().as_flattened_mut();
                values.fill_with(|| f32::from(random.byte() as i8) / 37.0);
            }
            let mut sums = |form: &dyn Fn(&mut DenseProduct)| -> Vec<[u32; 256]> {
                product.sums = vec![crate::host::dense::Sums([[[[7.0; 8]; 2]; 8]; 2]); rows];
                form(&mut product);
                product.sums.iter().map(|sums| transmute!(sums.0)).collect()
            };
            let expected = sums(&|product| Portable.dense_sums(product, floats, &stored));
            for path in [Avx2 { avx512: None }, widest] {
                let found = sums(&|product| flushing(|| path.dense_sums(black_box(product), floats, &stored)));
                assert!(found == expected, "{floats:?}, {rows} rows of {columns}");
            }
        }
    }
}
