//! Many tokens times a matrix that is decoded a few rows at a time.

use std::ops::Range;
use std::sync::Mutex;

use rayon::prelude::*;

use super::tile::{self, Lanes, ROWS, TOKENS};

/// Columns that are summed before they join the total. They keep a tile's inputs in L1, and rounding errors small.
const CHUNK: usize = 128;
/// Rows that a thread decodes at once.
const PANEL: usize = 8 * ROWS;

/// The most roundings that one term of a sum of `columns` meets.
pub(crate) fn roundings(columns: usize) -> usize {
    columns.min(CHUNK) + columns.div_ceil(CHUNK)
}

/// For each token of `x`, its product with each row of the matrix.
pub(crate) fn multiply(
    x: &[f32],
    rows: usize,
    columns: usize,
    decode: &(dyn Fn(Range<usize>, &mut [f32]) + Sync),
) -> Vec<f32> {
    let tokens = x.len() / columns;
    let groups: Vec<Vec<Lanes>> = x.par_chunks(TOKENS * columns).map(|group| transpose(group, columns)).collect();
    let add_tile = tile::fastest();
    let out = Mutex::new(vec![0.0; tokens * rows]);
    (0..rows.div_ceil(PANEL)).into_par_iter().for_each_init(
        || vec![0.0; PANEL * columns],
        |panel, index| {
            let wanted = index * PANEL..rows.min((index + 1) * PANEL);
            decode(wanted.clone(), &mut panel[..wanted.len() * columns]);
            let mut sums = vec![[Lanes::default(); PANEL]; groups.len()];
            for start in (0..columns).step_by(CHUNK) {
                for (group, sums) in groups.iter().zip(&mut sums) {
                    let chunk = &group[start..columns.min(start + CHUNK)];
                    let tiles = panel.chunks(ROWS * columns).zip(sums.as_chunks_mut().0);
                    for (weights, sums) in tiles.take(wanted.len().div_ceil(ROWS)) {
                        add_tile(std::array::from_fn(|row| &weights[row * columns + start..]), chunk, sums);
                    }
                }
            }
            let mut out = out.lock().expect("nothing panics while holding the result");
            for (token, out) in out.chunks_mut(rows).enumerate() {
                for (out, sum) in out[wanted.clone()].iter_mut().zip(&sums[token / TOKENS]) {
                    *out = sum.0[token % TOKENS];
                }
            }
        },
    );
    out.into_inner().expect("nothing panics while holding the result")
}

fn transpose(tokens: &[f32], columns: usize) -> Vec<Lanes> {
    let lanes = |column| std::array::from_fn(|token| tokens.get(token * columns + column).copied().unwrap_or(0.0));
    (0..columns).map(lanes).map(Lanes).collect()
}
