//! How far a correct device's output for one op can lie from the reference's, given the same inputs.
//!
//! Each count of roundings here covers both sides. `docs/numerics.md` derives them.

mod chunks;
mod elementwise;
mod experts;
mod integer_attention;
mod sums;

use crate::reference::call::Call;
use crate::reference::rowwise::{before_rope, pairwise, turn_pairs};
use crate::reference::{self, Inputs};
use crate::{CacheType, Error, Graph, Heads, Op, Rowwise, Type, ValueId, Weights, rounding};

/// The relative error of one f32 rounding, 2^-24.
const ROUNDING: f32 = f32::EPSILON / 2.0;
/// 2^-100, for flushed denormals and the ends of exp's range.
const FLOOR: f32 = f32::MIN_POSITIVE * (1 << 26) as f32;

/// In roundings: the device's function and then the reference's.
const EXP: usize = 8 + 2;
const RECIPROCAL: usize = 6 + 1;
const SIGMOID: usize = EXP + 2 + RECIPROCAL;
const SILU: usize = SIGMOID + 2;
/// Finding a unit, dividing by it, and multiplying by it again.
const RESCALING: usize = 16;

/// The relative error after `count` roundings.
fn gamma(count: usize) -> f32 {
    let first_order = count as f32 * ROUNDING;
    first_order / (1.0 - first_order).max(0.0)
}

/// The reference's output, and how far from it each element of a device's may lie.
#[derive(Clone, Debug)]
pub struct Bounded {
    pub expected: Vec<f32>,
    pub bounds: Vec<f32>,
}

impl Bounded {
    /// The largest ratio of an element's error to its bound. Above 1, the op is broken. A NaN counts as infinite.
    ///
    /// # Panics
    /// If `found` is not as long as the output.
    pub fn worst_ratio(&self, found: &[f32]) -> f32 {
        self.worst(found).1
    }

    /// The index of the first element with [`Bounded::worst_ratio`], and that ratio.
    pub fn worst(&self, found: &[f32]) -> (usize, f32) {
        assert_eq!(found.len(), self.expected.len(), "the lengths of the two outputs");
        let ratios = found.iter().zip(&self.expected).zip(&self.bounds).map(|((x, y), bound)| (x - y).abs() / bound);
        let ratios = ratios.map(|ratio| if ratio.is_nan() { f32::INFINITY } else { ratio });
        ratios.enumerate().fold((0, 0.0), |worst, next| if next.1 > worst.1 { next } else { worst })
    }

    /// Widens the bounds for an output that is then rounded to `ty`.
    pub fn allow_rounding(&mut self, ty: Type) {
        let ty = ty.of_one_expert();
        for (expected, bounds) in self.expected.chunks(ty.width()).zip(self.bounds.chunks_mut(ty.width())) {
            add_narrowing(ty, expected, bounds);
        }
    }
}

/// Bounds the lowered op that yields `value`. Quantised and cached inputs are given as the numbers they stand for.
pub fn bound(graph: &Graph, value: ValueId, inputs: Inputs<'_>, weights: &dyn Weights) -> Result<Bounded, Error> {
    let call = Call::new(graph, value, inputs, weights)?;
    let expected = call.evaluate();
    let bounds = match call.op {
        Op::PackedGather => sums::gather(&call, &expected),
        Op::Product => sums::product(&call, &expected),
        Op::Attention(shape) if matches!(call.types[1], Type::Cache { stored: CacheType::Int12 { .. }, .. }) => {
            integer_attention::attention(&call, shape)
        }
        Op::Attention(shape) => sums::attention(&call, shape),
        Op::StateSpace(shape) => sums::state_space(&call, shape),
        Op::Concat => vec![0.0; expected.len()],
        Op::ConvSilu => sums::convolution(&call, &expected),
        Op::DeltaRule(shape) => sums::delta_rule(&call, shape),
        Op::DeltaChunks(shape) => chunks::delta_rule(&call, shape),
        Op::Rowwise { kind: Rowwise::RmsNorm { .. }, .. } => relative(&expected, norm_roundings(call.width)),
        Op::Rowwise { kind: Rowwise::Elementwise(expression), .. } => {
            reference::elementwise::evaluate(&call, expression, |number: elementwise::Uncertain| number.error)
        }
        Op::Heads(op) => heads(&call, op),
        Op::Experts(op) => experts::bounds(&call, op, &expected),
        plain => return Err(Error::Input(format!("no device runs {}; fuse the graph first", plain.mnemonic()))),
    };
    let mut bounded = Bounded { expected, bounds };
    bounded.allow_rounding(graph[value].ty);
    // The bounds are f32 too, and are made from the reference's rounded magnitudes.
    bounded.bounds.iter_mut().for_each(|bound| *bound = *bound * (1.0 + 1.0 / 1024.0) + FLOOR);
    Ok(bounded)
}

fn relative(values: &[f32], roundings: usize) -> Vec<f32> {
    let share = gamma(roundings);
    values.iter().map(|value| value.abs() * share).collect()
}

fn norm_roundings(length: usize) -> usize {
    (length + 3).div_ceil(2) + RECIPROCAL + 4
}

fn heads(call: &Call<'_>, op: &Heads) -> Vec<f32> {
    let roundings = op.norm.map_or(0, |_| norm_roundings(op.head_dim)) + op.rope.map_or(0, |_| 4);
    let mut bounds = relative(&before_rope(call, op), roundings);
    if let Some(rope) = &op.rope {
        turn_pairs(call, op.head_dim, rope, &mut bounds, |(x, y), (cos, sin)| {
            (x * cos.abs() + y * sin.abs(), x * sin.abs() + y * cos.abs())
        });
    }
    bounds
}

/// Widens the bounds of one row by the rounding to its type.
fn add_narrowing(ty: Type, expected: &[f32], bounds: &mut [f32]) {
    if matches!(ty, Type::Quantised { .. }) || matches!(ty, Type::Cache { stored, .. } if stored.run().is_some()) {
        bounds.iter_mut().zip(expected).for_each(|(bound, value)| *bound += gamma(RESCALING) * value.abs());
    }
    let low = pairwise(expected, bounds, |value, bound| (value.abs() - bound).max(0.0));
    let high = pairwise(expected, bounds, |value, bound| value.abs() + bound);
    bounds.iter_mut().zip(rounding::worst_errors(ty, &low, &high)).for_each(|(bound, error)| *bound += error);
}
