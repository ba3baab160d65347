//! The gated delta rule in f32, a token at a time. An item is some values of one value head, for every row.
//!
//! A head's state is a matrix with an entry for each pair of a key dimension and a value dimension. A vector of it has four
//! value dimensions, one in each row, and eight key dimensions in the lanes. So a sum over the keys runs along the rows.

use vttc_ir::DeltaRule;
use vttc_isa::noc::MAX_BYTES;

use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};
use crate::ops::common::limits;
use crate::ops::common::plane::{self, Plane};
use crate::ops::common::recurrence::Recurrence;
use crate::{Cost, Items, Kernel, Name, Operand, PromptStep, RESULT, Records, RowSet, Rows, Timing};

/// Of the state, for each row of a prompt.
const CLOCKS_PER_ENTRY: f64 = 0.5;
/// The heads of the queries, the keys and the values, one after the other.
pub const JOINED: Name = Name("joined");
pub const ALPHA: Name = Name("alpha");
pub const BETA: Name = Name("beta");
pub const A: Name = Name("a");
pub const DT_BIAS: Name = Name("dt_bias");
/// In the order of the op's operands.
pub const INPUTS: [Name; 5] = [JOINED, ALPHA, BETA, A, DT_BIAS];
/// A record for each version and item.
pub const STATE: Name = Name("state");

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delta(pub DeltaRule);

impl Delta {
    /// The value dimensions of an item. Each is computed by itself, so how they are split changes no bit.
    fn values(&self) -> usize {
        if self.0.head_dim.is_multiple_of(64) { 64 } else { 32 }
    }

    fn item_count(&self) -> usize {
        self.0.value_heads * self.0.head_dim / self.values()
    }

    fn record_bytes(&self) -> usize {
        4 * self.values() * self.0.head_dim
    }

    /// Scales a head's vector to the given Euclidean length, and leaves it in the form of [`plane::spread_rows`].
    fn normalise<'b>(&self, address: u32, length: f32, natural: Cells<'b>, spread: Cells<'b>) {
        plane::fetch_values(natural, address, self.0.head_dim);
        let least = (self.0.epsilon * self.0.epsilon).max(f32::MIN_POSITIVE);
        let factor = plane::sum_of_squares(natural).max(least).reciprocal_root() * length;
        natural.iter().for_each(|values| values.set(values * factor));
        plane::spread_rows(natural, spread);
    }
}

pub(super) fn operands(DeltaRule { key_heads, value_heads, head_dim, .. }: DeltaRule, state: Records) -> Vec<Operand> {
    vec![
        Operand::step(),
        RESULT.written(Records::plane(RowSet::All, value_heads * head_dim)),
        JOINED.read(Records::plane(RowSet::All, (2 * key_heads + value_heads) * head_dim)),
        ALPHA.read(Records::plane(RowSet::All, value_heads)),
        BETA.read(Records::plane(RowSet::All, value_heads)),
        A.read(Records::vector(value_heads)),
        DT_BIAS.read(Records::vector(value_heads)),
        STATE.updated(state).looked_up(),
    ]
}

impl Kernel for Delta {
    fn name(&self) -> String {
        "delta rule".into()
    }

    fn operands(&self) -> Vec<Operand> {
        operands(self.0, Records::new(self.record_bytes(), Rows::Versions, self.item_count()))
    }

    fn items(&self) -> Items {
        Items::per_step(self.item_count())
    }

    fn limits(&self) -> Result<(), String> {
        limits::head_size(self.0.head_dim)
    }

    fn cost(&self, timing: Timing) -> Cost {
        Cost::each_item(3.0 * timing.one_pass() + 3.0 * timing.dram_wait)
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        let entries = self.0.value_heads * self.0.head_dim * self.0.head_dim;
        step.shared(CLOCKS_PER_ENTRY * entries as f64 * f64::from(step.rows), self.items().count)
    }

    fn define(&self, b: &Builder) {
        let DeltaRule { key_heads, value_heads, head_dim, .. } = self.0;
        let result = Plane { operand: RESULT, width: value_heads * head_dim };
        let joined = Plane { operand: JOINED, width: (2 * key_heads + value_heads) * head_dim };
        let [alpha, beta, a, dt_bias] = [ALPHA, BETA, A, DT_BIAS].map(|operand| Plane { operand, width: value_heads });
        let (head, start) = (b.item() / (head_dim / self.values()), b.item() * self.values());

        let vectors = head_dim / 8;
        let (query, key, natural) = (b.cells(vectors), b.cells(vectors), b.cells(plane::cells_for(head_dim)));
        let (state, gates, outputs) = (b.cells(4 * vectors), b.cells(2), b.cells(4));
        let (state_at, outputs_at) = (b.scratch(self.record_bytes()), b.scratch(outputs.bytes()));
        let [query_at, key_at, values_at, result_at] = [(); 4].map(|()| b.scratch(4 * head_dim));
        let gates_at = b.scratch(4 * 64);
        let read_gate =
            |plane: Plane, row: Scalar, index: u32| plane.read(b, row, head & !15u32, 16, gates_at + 64 * index);
        let gate = |index: u32| b.splat(b.load(head % 16u32 * 4u32 + (gates_at + 64 * index)));
        let pieces = || (0..self.record_bytes() as u32).step_by(MAX_BYTES as usize);
        let piece_bytes = |done: u32| (self.record_bytes() as u32 - done).min(MAX_BYTES);

        read_gate(a, 0u32.scalar(b), 2);
        read_gate(dt_bias, 0u32.scalar(b), 3);
        b.await_inputs();
        let recurrence = Recurrence {
            clear: &|| {
                state.fill(0.0);
                b.each(self.values() / 16, |run| state.flush(run * state.bytes() + state_at));
            },
            read: &|version| {
                pieces().for_each(|done| {
                    b.read(STATE, version * self.item_count() + b.item(), done, piece_bytes(done), state_at + done)
                })
            },
            write: &|version| {
                pieces().for_each(|done| {
                    b.write(STATE, version * self.item_count() + b.item(), done, piece_bytes(done), state_at + done)
                })
            },
            advance: &|row| {
                joined.read(b, row, head / self.0.run() % key_heads * head_dim, head_dim, query_at);
                joined.read(b, row, (head / self.0.run() % key_heads + key_heads) * head_dim, head_dim, key_at);
                joined.read(b, row, start + 2 * key_heads * head_dim, self.values(), values_at);
                read_gate(alpha, row, 0);
                read_gate(beta, row, 1);
                b.wait();
                self.normalise(query_at, (head_dim as f32).sqrt().recip(), natural, query);
                self.normalise(key_at, 1.0, natural, key);
                gates.at(0).set((softplus(gate(0) + gate(3)) * gate(2)).exp());
                gates.at(1).set(Vector::sigmoids([gate(1)])[0]);
                b.each(self.values() / 16, |run| {
                    let (at, values_at) = (run * state.bytes() + state_at, run * 64u32 + values_at);
                    state.fetch(at);
                    for quad in 0..4 {
                        let values =
                            b.stack(std::array::from_fn(|index| b.splat(b.load(values_at + (16 * quad + 4 * index)))));
                        outputs.at(quad).set(update(state.part(quad * vectors, vectors), values, [query, key, gates]));
                    }
                    state.flush(at);
                    outputs.flush(outputs_at);
                    for value in 0..16u32 {
                        let from = outputs_at + 256 * (value / 8) + 64 * (value % 4) + 4 * (value / 4 % 2);
                        b.store(run * 64u32 + (result_at + 4 * value), b.load(from));
                    }
                });
                result.write(b, row, start, self.values(), result_at);
            },
        };
        recurrence.define(b);
    }
}

pub(super) fn softplus(x: Vector<'_>) -> Vector<'_> {
    x.softplus()
}

/// Updates the state of four values, one to a row, and returns their outputs likewise.
fn update<'b>(state: Cells<'b>, values: Vector<'b>, [query, key, gates]: [Cells<'b>; 3]) -> Vector<'b> {
    let (mut recalled, mut output) = (None, None);
    for (state, key) in state.iter().zip(key.iter()) {
        state.set(state * gates.at(0));
        recalled = state.times_onto(key, recalled);
    }
    let change = (values - recalled.expect("a key").row_sum()) * gates.at(1);
    for ((state, key), query) in state.iter().zip(key.iter()).zip(query.iter()) {
        state.set(key.mul_add(change, state));
        output = state.times_onto(query, output);
    }
    output.expect("a key").row_sum()
}
