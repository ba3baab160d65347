//! Elementwise expressions, a run of values at a time.

use rayon::prelude::*;

use super::call::Call;
use crate::elementwise::{Arithmetic, Binary};
use crate::{Expression, Type};

/// Long enough that walking the expression costs little, and short enough to stay in the CPU's cache.
const RUN: usize = 1024;

/// The primitives on single numbers of some kind, each of which an f32 can stand for.
pub(crate) trait Number: Copy + From<f32> {
    fn binary(op: Binary, left: Self, right: Self) -> Self;
    fn sigmoid(self) -> Self;
}

impl Number for f32 {
    fn binary(op: Binary, left: f32, right: f32) -> f32 {
        match op {
            Binary::Add => left + right,
            Binary::Mul => left * right,
            Binary::Min => left.min(right),
            Binary::Max => left.max(right),
        }
    }

    fn sigmoid(self) -> f32 {
        super::rowwise::sigmoid(self)
    }
}

struct Runs<N> {
    length: usize,
    number: std::marker::PhantomData<N>,
}

impl<N: Number> Arithmetic for Runs<N> {
    type Value = Vec<N>;

    fn constant(&self, value: f32) -> Vec<N> {
        vec![value.into(); self.length]
    }

    fn binary(&self, op: Binary, left: Vec<N>, right: Vec<N>) -> Vec<N> {
        left.into_iter().zip(right).map(|(left, right)| N::binary(op, left, right)).collect()
    }

    fn sigmoid(&self, x: Vec<N>) -> Vec<N> {
        x.into_iter().map(N::sigmoid).collect()
    }
}

/// Computes the expression on numbers of the kind `N`, and gives `result` of each.
pub(crate) fn evaluate<N: Number>(call: &Call<'_>, expression: &Expression, result: fn(N) -> f32) -> Vec<f32> {
    let numbers = (0..call.types.len()).filter(|&operand| !matches!(call.types[operand], Type::Route { .. }));
    let operands: Vec<_> = numbers.map(|operand| call.operand(operand)).collect();
    let mut out = vec![0.0; operands[0].len()];
    out.par_chunks_mut(RUN).enumerate().for_each(|(index, out)| {
        // A vector is shorter than the plane, and repeats.
        let run = |all: &[f32]| (0..out.len()).map(|at| all[(index * RUN + at) % all.len()].into()).collect();
        let runs: Vec<Vec<N>> = operands.iter().map(|all| run(all)).collect();
        let values = expression.evaluate(&Runs { length: out.len(), number: std::marker::PhantomData }, &runs);
        out.iter_mut().zip(values).for_each(|(out, value)| *out = result(value));
    });
    out
}
