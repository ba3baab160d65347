//! The norm and RoPE of many rows' heads, to a plane. A piece is a run of heads of one row, which go four at a time: with
//! one in each row of a vector, they share the costly steps. Each sum keeps the order that it has for a lone head.

use std::array::from_fn;
use std::mem::offset_of;

use vttc_plan::mailbox::Row;

use super::{ANGLES, Heads, NORM};
use crate::builder::{Builder, Cells, Vector};
use crate::ops::common::ahead::{self, Ahead};
use crate::ops::common::plane::{self, Plane};
use crate::ops::common::rotation::turn;
use crate::{Items, Kernel, Operand, RESULT, RowSet};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fours {
    heads: Heads,
    items: Items,
}

impl Fours {
    /// If the heads come in fours of whole pairs of cells, and can be read in runs.
    pub fn new(heads: Heads, tokens: u32, cores: u32) -> Option<Fours> {
        let Heads { op, heads: count, .. } = heads;
        let run = (4..=1024 / op.head_dim).rev().find(|run| run.is_multiple_of(4) && count.is_multiple_of(*run))?;
        let fits = heads.run > 1 && heads.cache.is_none() && op.head_dim.is_multiple_of(64);
        fits.then(|| Fours { heads: Heads { run, ..heads }, items: ahead::items(tokens * (count / run) as u32, cores) })
    }

    /// `inputs` and `results` are four heads each. `angles` has spread rows.
    fn four<'b>(
        &self,
        b: &'b Builder,
        [inputs, results]: [[Cells<'b>; 4]; 2],
        [weights, angles, rows]: [Cells<'b>; 3],
    ) {
        let vttc_ir::Heads { head_dim, norm, rope, .. } = self.heads.op;
        if let Some(epsilon) = norm {
            let [first, second, third, fourth] = b.transpose(inputs.map(|head| {
                let mut sums = [None; 2];
                plane::add_squares(&mut sums, head);
                sums.into_iter().flatten().reduce(|a, b| a + b).expect("a value")
            }));
            let factors = plane::norm_factor(((first + second) + (third + fourth)).row_sum(), head_dim, epsilon);
            for ((input, result), factor) in inputs.into_iter().zip(results).zip(factors.spread()) {
                (0..head_dim / 32).for_each(|at| result.at(at).set(input.at(at) * factor * weights.at(at)));
            }
        }
        let (sources, turning) = (if norm.is_some() { results } else { inputs }, plane::cells_for(self.rotary()));
        for at in (turning..head_dim / 32).filter(|_| norm.is_none()) {
            (0..4).for_each(|head| results[head].at(at).set(inputs[head].at(at)));
        }
        let Some(rope) = rope else { return };
        let spread = |at: usize| [0, 1, 2, 3].map(|row| rows.at(at / 2 * 8 + 2 * row + at % 2));
        let natural = |heads: [Cells<'b>; 4], at: usize| heads.map(|head| head.at(at));
        let transpose = |from: [[Vector<'b>; 4]; 2], to: [[Vector<'b>; 4]; 2]| {
            let turned = from.map(|from| b.transpose(from));
            to.as_flattened().iter().zip(turned.as_flattened()).for_each(|(cell, &value)| cell.set(value));
        };
        let pairs = (0..turning).step_by(2).map(|even| [even, even + 1]);
        pairs.clone().for_each(|pair| transpose(pair.map(|at| natural(sources, at)), pair.map(spread)));
        turn(b, &rope, rows, angles);
        pairs.for_each(|pair| transpose(pair.map(spread), pair.map(|at| natural(results, at))));
    }

    fn rotary(&self) -> usize {
        self.heads.op.rope.map_or(0, |rope| rope.rotary)
    }
}

impl Kernel for Fours {
    fn name(&self) -> String {
        "heads in fours".into()
    }

    fn operands(&self) -> Vec<Operand> {
        self.heads.operands()
    }

    fn items(&self) -> Items {
        self.items
    }

    fn limits(&self) -> Result<(), String> {
        self.heads.limits()
    }

    fn define(&self, b: &Builder) {
        let (Heads { op, heads, run, .. }, slice, rotary) = (self.heads, self.heads.slice(), self.rotary());
        let (head_cells, runs) = (op.head_dim / 32, heads / run);
        let [inputs, results] = [slice.stride, op.head_dim].map(|length| b.cells(run * length / 32));
        let [weights, natural_angles, angles, rows] =
            [head_cells, head_cells, rotary / 8, 4 * head_cells].map(|count| b.cells(count));
        let weights_at = b.scratch(weights.bytes());
        let (results_offset, angles_offset) = (inputs.bytes(), inputs.bytes() + results.bytes());
        if op.norm.is_some() {
            Plane { operand: NORM, width: op.head_dim }.read(b, 0u32, 0u32, op.head_dim, weights_at);
        }
        let ahead = Ahead {
            items: self.items,
            pieces: b.row_count(RowSet::All) * runs,
            bytes: angles_offset + natural_angles.bytes(),
            read_constants: &|_, _| {},
            read: &|piece, at| {
                let (row, index) = piece.split(runs);
                if rotary > 0 {
                    b.read(ANGLES, b.row_field(row, offset_of!(Row, position)), 0u32, 4 * rotary, at + angles_offset);
                }
                self.heads.read_heads(b, [row, index * run], at);
            },
            work: &|piece, at| {
                inputs.fetch(at);
                if op.norm.is_some() {
                    weights.fetch(weights_at);
                }
                if rotary > 0 {
                    plane::fetch_values(natural_angles, at + angles_offset, rotary);
                    plane::spread_rows(natural_angles, angles);
                }
                for first in (0..run).step_by(4) {
                    let inputs =
                        from_fn(|head| inputs.part(((first + head) * slice.stride + slice.start) / 32, head_cells));
                    let results = from_fn(|head| results.part((first + head) * head_cells, head_cells));
                    self.four(b, [inputs, results], [weights, angles, rows]);
                }
                results.flush(at + results_offset);
                b.wait();
                let ((row, index), length) = (piece.split(runs), run * op.head_dim);
                let result = Plane { operand: RESULT, width: heads * op.head_dim };
                result.write(b, row, index * length, length, at + results_offset);
            },
        };
        ahead.define(b);
    }
}
