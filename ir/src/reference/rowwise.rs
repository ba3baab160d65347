//! The ops that look at one token alone.

use rayon::prelude::*;

use super::call::Call;
use crate::{Heads, Rope, Slice};

pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-x))
}

pub(crate) fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// Sums in 8 lanes, and then the lanes.
pub(crate) fn dot(x: &[f32], y: &[f32]) -> f32 {
    let mut lanes = [0.0; 8];
    let ((x, x_tail), (y, y_tail)) = (x.as_chunks::<8>(), y.as_chunks::<8>());
    for (x, y) in x.iter().zip(y) {
        lanes = std::array::from_fn(|lane| lanes[lane] + x[lane] * y[lane]);
    }
    for (lane, (x, y)) in lanes.iter_mut().zip(x_tail.iter().zip(y_tail)) {
        *lane += x * y;
    }
    lanes.iter().sum()
}

pub(crate) fn sum_of_squares(x: &[f32]) -> f64 {
    x.iter().map(|&x| f64::from(x) * f64::from(x)).sum()
}

/// `y` is as long as `x`, or a vector that is repeated.
pub(crate) fn pairwise(x: &[f32], y: &[f32], combine: impl Fn(f32, f32) -> f32 + Sync) -> Vec<f32> {
    let mut out = x.to_vec();
    out.par_chunks_mut(y.len().max(1)).for_each(|run| {
        run.par_iter_mut().zip(y).with_min_len(1 << 14).for_each(|(x, &y)| *x = combine(*x, y));
    });
    out
}

pub(crate) fn rms_norm(x: &[f32], weights: &[f32], epsilon: f32) -> Vec<f32> {
    let mut out = x.to_vec();
    out.par_chunks_mut(weights.len()).for_each(|run| {
        let scale = (sum_of_squares(run) / run.len() as f64 + f64::from(epsilon)).sqrt().recip() as f32;
        run.iter_mut().zip(weights).for_each(|(x, weight)| *x = *x * scale * weight);
    });
    out
}

pub(crate) fn slice(x: &[f32], Slice { start, length, stride }: Slice) -> Vec<f32> {
    x.chunks(stride).flat_map(|run| &run[start..start + length]).copied().collect()
}

pub(crate) fn heads(call: &Call<'_>, op: &Heads) -> Vec<f32> {
    let mut out = before_rope(call, op);
    if let Some(rope) = &op.rope {
        turn_pairs(call, op.head_dim, rope, &mut out, |(x, y), (cos, sin)| (x * cos - y * sin, x * sin + y * cos));
    }
    out
}

pub(crate) fn before_rope(call: &Call<'_>, op: &Heads) -> Vec<f32> {
    let x = call.operand(0);
    let x = op.slice.map(|range| slice(&x, range)).unwrap_or_else(|| x.into_owned());
    op.norm.map(|epsilon| rms_norm(&x, &call.operand(1), epsilon)).unwrap_or(x)
}

/// Replaces each pair that RoPE turns by `turn(pair, (cos, sin))`.
pub(crate) fn turn_pairs(
    call: &Call<'_>,
    head_dim: usize,
    rope: &Rope,
    values: &mut [f32],
    turn: impl Fn((f32, f32), (f32, f32)) -> (f32, f32) + Sync,
) {
    let divisors = rope.divided.then(|| call.operand(call.types.len() - 1));
    values.par_chunks_mut(call.width).zip(call.rows()).for_each(|(row, (_, position))| {
        let angles = rope.angles(position, divisors.as_deref());
        for head in row.chunks_mut(head_dim) {
            for (pair, &angle) in angles.iter().enumerate() {
                let (first, second) = rope.places(pair);
                (head[first], head[second]) = turn((head[first], head[second]), angle);
            }
        }
    });
}
