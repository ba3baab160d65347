//! Mamba-2. An item is some values of one head, for every row.
//!
//! A vector of the state has four values, one in each row, and eight entries of each in the lanes. So the sum over a
//! value's entries runs along the rows.

use vttc_isa::noc::MAX_BYTES;

use super::delta::softplus;
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};
use crate::ops::common::limits;
use crate::ops::common::plane::{self, Plane};
use crate::ops::common::recurrence::Recurrence;
use crate::{Cost, Items, Kernel, Name, Operand, RESULT, Records, RowSet, Rows, Timing};

/// The heads of the values, and then the groups of B and those of C.
pub const JOINED: Name = Name("joined");
pub const INTERVALS: Name = Name("intervals");
pub const A: Name = Name("a");
pub const DT_BIAS: Name = Name("dt_bias");
pub const D: Name = Name("d");
/// A record for each version and item.
pub const STATE: Name = Name("state");

/// The values whose state is in Dst at a time.
const RUN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateSpace(pub vttc_ir::StateSpace);

impl StateSpace {
    /// Of an item. Each is computed by itself, so how they are split changes no bit.
    fn values(&self) -> usize {
        if self.0.head_dim.is_multiple_of(64) { 64 } else { 32 }
    }

    fn width(&self) -> usize {
        self.0.heads * self.0.head_dim
    }

    fn item_count(&self) -> usize {
        self.width() / self.values()
    }

    fn record_bytes(&self) -> usize {
        4 * self.values() * self.0.state_dim
    }
}

impl Kernel for StateSpace {
    fn name(&self) -> String {
        "state space".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let mut operands = vec![
            Operand::step(),
            RESULT.written(Records::plane(RowSet::All, self.width())),
            JOINED.read(Records::plane(RowSet::All, self.0.joined_width())),
            INTERVALS.read(Records::plane(RowSet::All, self.0.heads)),
            STATE.updated(Records::new(self.record_bytes(), Rows::Versions, self.item_count())).looked_up(),
        ];
        operands.extend([A, DT_BIAS, D].map(|name| name.read(Records::vector(self.0.heads))));
        operands
    }

    fn items(&self) -> Items {
        Items::per_step(self.item_count())
    }

    fn limits(&self) -> Result<(), String> {
        limits::head_size(self.0.head_dim).and(limits::head_size(self.0.state_dim))
    }

    fn cost(&self, timing: Timing) -> Cost {
        Cost::each_item(3.0 * timing.one_pass() + 3.0 * timing.dram_wait)
    }

    fn define(&self, b: &Builder) {
        self.one_item(b);
    }
}

impl StateSpace {
    fn one_item<'b>(&self, b: &'b Builder) {
        let vttc_ir::StateSpace { heads, head_dim, groups, state_dim } = self.0;
        let result = Plane { operand: RESULT, width: self.width() };
        let joined = Plane { operand: JOINED, width: self.0.joined_width() };
        let (head, start) = (b.item() / (head_dim / self.values()), b.item() * self.values());

        let vectors = state_dim / 8;
        let (input, output, natural) = (b.cells(vectors), b.cells(vectors), b.cells(plane::cells_for(state_dim)));
        let (state, gates, outputs) = (b.cells(RUN / 4 * vectors), b.cells(3), b.cells(RUN / 4));
        let (state_at, outputs_at) = (b.scratch(self.record_bytes()), b.scratch(outputs.bytes()));
        let [input_at, output_at] = [(); 2].map(|()| b.scratch(4 * state_dim));
        let [values_at, result_at] = [(); 2].map(|()| b.scratch(4 * self.values()));
        // A head's own number can be read only among sixteen.
        let read_own = |operand: Name, row: Scalar<'b>, at: u32| {
            Plane { operand, width: heads }.read(b, row, head & !15u32, 16, at)
        };
        let own = |at: u32| b.splat(b.load(head % 16u32 * 4u32 + at));
        let [interval_at, a_at, bias_at, d_at] = [(); 4].map(|()| b.scratch(64));
        let each_piece = |version: Scalar<'b>, copy: &dyn Fn(Scalar<'b>, u32, u32)| {
            for done in (0..self.record_bytes() as u32).step_by(MAX_BYTES as usize) {
                copy(version * self.item_count() + b.item(), done, (self.record_bytes() as u32 - done).min(MAX_BYTES));
            }
        };

        [(A, a_at), (DT_BIAS, bias_at), (D, d_at)]
            .into_iter()
            .for_each(|(name, at)| read_own(name, 0u32.scalar(b), at));
        b.await_inputs();
        let recurrence = Recurrence {
            clear: &|| {
                state.fill(0.0);
                b.each(self.values() / RUN, |run| state.flush(run * state.bytes() + state_at));
            },
            read: &|version| {
                each_piece(version, &|record, done, bytes| b.read(STATE, record, done, bytes, state_at + done))
            },
            write: &|version| {
                each_piece(version, &|record, done, bytes| b.write(STATE, record, done, bytes, state_at + done))
            },
            advance: &|row| {
                let unit = 1 << (self.width() | state_dim).trailing_zeros();
                for (first, at) in [(0, input_at), (groups, output_at)] {
                    let column = (head / (heads / groups) + first) * state_dim + self.width();
                    joined.read_from_multiple(b, [row, column], unit, state_dim, at);
                }
                joined.read(b, row, start, self.values(), values_at);
                read_own(INTERVALS, row, interval_at);
                b.wait();
                for (at, spread) in [(input_at, input), (output_at, output)] {
                    plane::fetch_values(natural, at, state_dim);
                    plane::spread_rows(natural, spread);
                }
                gates.at(0).set(softplus(own(interval_at) + own(bias_at)));
                gates.at(1).set((gates.at(0) * own(a_at)).exp());
                gates.at(2).set(own(d_at));
                b.each(self.values() / RUN, |run| {
                    let (at, values_at) = (run * state.bytes() + state_at, run * (4 * RUN) + values_at);
                    state.fetch(at);
                    for quad in 0..RUN / 4 {
                        let values =
                            b.stack(std::array::from_fn(|index| b.splat(b.load(values_at + (16 * quad + 4 * index)))));
                        outputs.at(quad).set(update(
                            state.part(quad * vectors, vectors),
                            values,
                            [input, output, gates],
                        ));
                    }
                    state.flush(at);
                    outputs.flush(outputs_at);
                    for value in 0..RUN as u32 {
                        let from = outputs_at + 256 * (value / 8) + 64 * (value % 4) + 4 * (value / 4 % 2);
                        b.store(run * (4 * RUN) + (result_at + 4 * value), b.load(from));
                    }
                });
                result.write(b, row, start, self.values(), result_at);
            },
        };
        recurrence.define(b);
    }
}

/// Updates the state of four values, one to a row, and returns their outputs likewise. The gates are the interval, the
/// decay and d.
fn update<'b>(state: Cells<'b>, values: Vector<'b>, [input, output, gates]: [Cells<'b>; 3]) -> Vector<'b> {
    let (step, mut sum) = (values * gates.at(0), None);
    for ((state, input), output) in state.iter().zip(input.iter()).zip(output.iter()) {
        let updated = input.mul_add(step, state * gates.at(1));
        state.set(updated);
        sum = updated.times_onto(output, sum);
    }
    values.mul_add(gates.at(2), sum.expect("the state has entries").row_sum())
}
