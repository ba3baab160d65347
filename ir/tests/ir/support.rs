//! Seeded numbers, and graphs of one op.

use std::collections::HashMap;
use std::ops::Range;

use vttc_ir::blocks::{decode_row, random_blocks};
use vttc_ir::bounds::{Bounded, bound};
use vttc_ir::reference::{Inputs, evaluate};
use vttc_ir::{Encoding, Gain, Graph, Node, Op, Pairing, Rope, RopeScaling, Type, ValueId, Weights};

pub const ROPE: Rope = Rope {
    rotary: 8,
    pairing: Pairing::Adjacent,
    base: 5e4,
    divided: false,
    scaling: RopeScaling::None,
    gain: Gain::None,
};

/// A 64-bit linear congruential generator.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }
}

pub fn decoded(encoding: Encoding, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / encoding.block_bytes() * encoding.block_weights()];
    decode_row(encoding, bytes, &mut values);
    values
}

/// With a standard deviation of 1.
pub fn numbers(seed: u64, count: usize) -> Vec<f32> {
    decoded(Encoding::F32, &random_blocks(Encoding::F32, seed, count, 1.0))
}

#[derive(Default)]
pub struct Tensors(pub HashMap<String, Vec<f32>>);

impl Weights for Tensors {
    fn decode_rows(&self, name: &str, rows: Range<usize>, out: &mut [f32]) {
        let columns = out.len() / rows.len();
        out.copy_from_slice(&self.0[name][rows.start * columns..rows.end * columns]);
    }
}

/// One op on given operands.
pub struct Case {
    graph: Graph,
    tensors: Tensors,
    planes: Vec<Vec<f32>>,
    value: ValueId,
}

impl Case {
    pub fn new(op: Op, operands: &[(Type, &[f32])]) -> Case {
        let (mut graph, mut tensors, mut planes) = (Graph::default(), Tensors::default(), Vec::new());
        let mut ids = Vec::new();
        for (index, &(ty, numbers)) in operands.iter().enumerate() {
            // Only the type and the name of an operand are looked at.
            ids.push(graph.push(Node { op: Op::Token, ty, name: index.to_string() }, &[]));
            match ty {
                Type::Matrix { .. } => tensors.0.extend([(index.to_string(), numbers.to_vec())]),
                _ => planes.push(numbers.to_vec()),
            }
        }
        let value = graph.add(op, "case", &ids).unwrap();
        Case { graph, tensors, planes, value }
    }

    pub fn result_type(&self) -> Type {
        self.graph[self.value].ty
    }

    fn with_inputs<T>(&self, span: Range<usize>, apply: impl Fn(Inputs<'_>) -> T) -> T {
        let planes: Vec<&[f32]> = self.planes.iter().map(Vec::as_slice).collect();
        apply(Inputs { spans: &[span], tokens: &[], planes: &planes })
    }

    pub fn evaluate(&self, span: Range<usize>) -> Vec<f32> {
        self.with_inputs(span, |inputs| evaluate(&self.graph, self.value, inputs, &self.tensors).unwrap())
    }

    pub fn bound(&self, span: Range<usize>) -> Bounded {
        self.with_inputs(span, |inputs| bound(&self.graph, self.value, inputs, &self.tensors).unwrap())
    }
}

pub fn plane(width: usize) -> Type {
    Type::Plane { width }
}

pub fn matrix(rows: usize, columns: usize) -> Type {
    Type::Matrix { encoding: Encoding::F32, rows, columns }
}
