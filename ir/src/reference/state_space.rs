//! Mamba-2.

use rayon::prelude::*;

use super::call::Call;
use super::recurrent::softplus;
use super::rowwise::dot;
use crate::StateSpace;

/// What one token brings to one value of a head, which has a row of the state to itself.
pub(crate) struct Update<'a> {
    pub value: f32,
    /// B and C.
    pub input: &'a [f32],
    pub output: &'a [f32],
    /// The state decays by `exp(rate * interval)`.
    pub rate: f32,
    pub interval: f32,
    /// The share of the value that passes the state by.
    pub skip: f32,
}

impl Update<'_> {
    pub fn decay(&self) -> f32 {
        libm::expf(self.rate * self.interval)
    }

    /// Returns the value's output.
    pub fn advance(&self, row: &mut [f32]) -> f32 {
        let (decay, step) = (self.decay(), self.interval * self.value);
        row.iter_mut().zip(self.input).for_each(|(state, input)| *state = *state * decay + step * input);
        dot(row, self.output) + self.skip * self.value
    }
}

pub(crate) fn evaluate(call: &Call<'_>, shape: &StateSpace) -> Vec<f32> {
    each_row(call, shape, |update, row, _| update.advance(row))
}

/// Fills the result with `advance(update, row, carried)`, token by token for each row of each head's state. `carried` has
/// a number for each entry of the row. Both start as zero.
pub(crate) fn each_row(
    call: &Call<'_>,
    shape: &StateSpace,
    advance: impl Fn(&Update<'_>, &mut [f32], &mut [f32]) -> f32 + Sync,
) -> Vec<f32> {
    let StateSpace { heads, head_dim, groups, state_dim } = *shape;
    let [joined, intervals, rates, biases, skips] = [0, 1, 2, 3, 4].map(|operand| call.operand(operand));
    let update = |token: usize, column: usize| {
        let (head, joined) = (column / head_dim, &joined[token * shape.joined_width()..]);
        let part = |first: usize| &joined[call.width + (first + head / (heads / groups)) * state_dim..][..state_dim];
        let interval = softplus(intervals[token * heads + head] + biases[head]);
        Update {
            value: joined[column],
            input: part(0),
            output: part(groups),
            rate: rates[head],
            interval,
            skip: skips[head],
        }
    };
    let mut out = Vec::new();
    for (first, span) in call.histories() {
        let outputs = |column| -> Vec<f32> {
            let (mut row, mut carried) = (vec![0.0; state_dim], vec![0.0; state_dim]);
            (0..span.end).map(|position| advance(&update(first + position, column), &mut row, &mut carried)).collect()
        };
        let columns: Vec<Vec<f32>> = (0..call.width).into_par_iter().map(outputs).collect();
        out.extend(span.flat_map(|position| columns.iter().map(move |outputs| outputs[position])));
    }
    out
}
