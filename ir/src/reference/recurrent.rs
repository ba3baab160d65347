//! The causal convolution and the gated delta rule.

use rayon::prelude::*;

use super::call::Call;
use super::rowwise::{dot, sigmoid, sum_of_squares};
use crate::DeltaRule;

/// The sum over the taps of `term(tap * input)`, and `term(bias)`.
pub(crate) fn convolve(call: &Call<'_>, term: impl Fn(f32) -> f32 + Sync) -> Vec<f32> {
    let (x, taps, rows) = (call.operand(0), call.operand(1), call.rows());
    let (width, count) = (call.width, call.types[1].width());
    let first_terms = (call.types.len() > 2).then(|| call.operand(2).iter().map(|&bias| term(bias)).collect());
    let mut out = first_terms.unwrap_or_else(|| vec![0.0; width]).repeat(rows.len());
    out.par_chunks_mut(width).zip(rows).for_each(|(out, (first, position))| {
        for age in (0..count.min(position + 1)).rev() {
            let inputs = &x[(first + position - age) * width..][..width];
            for ((out, input), taps) in out.iter_mut().zip(inputs).zip(taps.chunks(count)) {
                *out += term(taps[count - 1 - age] * input);
            }
        }
    });
    out
}

/// What one token brings to one value head.
pub(crate) struct Update<'a> {
    pub query: Vec<f32>,
    pub key: Vec<f32>,
    pub value: &'a [f32],
    pub beta: f32,
    pub decay: f32,
    /// The decay is `exp(rate * interval)`.
    pub rate: f32,
    pub interval: f32,
}

impl Update<'_> {
    /// Updates the column of the state that belongs to entry `entry` of the value, and returns that entry's output.
    pub fn advance(&self, column: &mut [f32], entry: usize) -> f32 {
        column.iter_mut().for_each(|state| *state *= self.decay);
        let delta = self.beta * (self.value[entry] - dot(column, &self.key));
        column.iter_mut().zip(&self.key).for_each(|(state, key)| *state += key * delta);
        dot(column, &self.query)
    }
}

pub(crate) fn delta_rule(call: &Call<'_>, shape: &DeltaRule) -> Vec<f32> {
    each_column(call, shape, |update, column, entry, _| update.advance(column, entry))
}

/// Fills the result with `advance(update, column, entry, carried)`. It is called for each column of each head's state,
/// token by token. `carried` is a number that it may keep for that column. The column and that number start as zero.
pub(crate) fn each_column(
    call: &Call<'_>,
    shape: &DeltaRule,
    advance: impl Fn(&Update<'_>, &mut [f32], usize, &mut f32) -> f32 + Sync,
) -> Vec<f32> {
    each_head(call, shape, |updates| {
        let (mut state, mut carried) = (vec![0.0; shape.head_dim * shape.head_dim], vec![0.0; shape.head_dim]);
        let mut outputs = Vec::new();
        for update in updates {
            let columns = state.chunks_mut(shape.head_dim).zip(&mut carried).enumerate();
            outputs.extend(columns.map(|(entry, (column, carried))| advance(&update, column, entry, carried)));
        }
        outputs
    })
}

/// Fills the result with what `outputs` gives for each head of each sequence, from its updates since position 0.
pub(crate) fn each_head(
    call: &Call<'_>,
    shape: &DeltaRule,
    outputs: impl Fn(&mut dyn Iterator<Item = Update<'_>>) -> Vec<f32> + Sync,
) -> Vec<f32> {
    let DeltaRule { key_heads, value_heads, head_dim, epsilon, .. } = *shape;
    let [joined, alpha, beta, rates, biases] = [0, 1, 2, 3, 4].map(|operand| call.operand(operand));
    let update = |row: usize, head: usize| {
        let part = |index: usize| &joined[row * call.types[0].width() + index * head_dim..][..head_dim];
        let scaled = |x: &[f32], length: f64| -> Vec<f32> {
            let scale = (length / sum_of_squares(x).sqrt().max(f64::from(epsilon))) as f32;
            x.iter().map(|x| x * scale).collect()
        };
        let (rate, interval) = (rates[head], softplus(alpha[row * value_heads + head] + biases[head]));
        Update {
            query: scaled(part(head / shape.run() % key_heads), (head_dim as f64).sqrt().recip()),
            key: scaled(part(key_heads + head / shape.run() % key_heads), 1.0),
            value: part(2 * key_heads + head),
            beta: sigmoid(beta[row * value_heads + head]),
            decay: libm::expf(rate * interval),
            rate,
            interval,
        }
    };
    let mut out = Vec::new();
    for (first, span) in call.histories() {
        let head_outputs = |head| outputs(&mut (0..span.end).map(|position| update(first + position, head)));
        let heads: Vec<Vec<f32>> = (0..value_heads).into_par_iter().map(head_outputs).collect();
        for position in span {
            out.extend(heads.iter().flat_map(|outputs| &outputs[position * head_dim..][..head_dim]));
        }
    }
    out
}

pub(super) fn softplus(x: f32) -> f32 {
    x.max(0.0) + libm::log1pf(libm::expf(-x.abs()))
}
