//! The product with experts of F32, F16 or BF16, on the SFPU. The work comes in eight outputs for an octet of a group.

use vttc_ir::Encoding;
use vttc_plan::activations::OCTET;
use vttc_plan::experts::Mixture;
use vttc_plan::tile::TILE_COLUMNS;

use super::steering::{Members, Steering};
use super::{BIASES, Layer};
use crate::builder::{Builder, Cells, Scalar};
use crate::layout::{GROUP_ROWS, Layout, Role};
use crate::ops::common::limits;
use crate::ops::common::packed::Packed;
use crate::ops::common::plane::{self, Plane};
use crate::ops::dense::widen;
use crate::ops::product::WEIGHTS;
use crate::{Cost, Items, Kernel, Operand, RESULT, Records, Timing, X};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DenseExperts {
    pub layer: Layer,
    pub encoding: Encoding,
    /// Of one expert.
    pub outputs: usize,
    pub columns: usize,
    pub biased: bool,
}

impl Kernel for DenseExperts {
    fn name(&self) -> String {
        "dense experts".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let (layer, rows) = (self.layer, self.layer.mixture.experts as usize * self.outputs);
        let layout = Layout::new(self.encoding, rows, self.columns, Role::Matrix).expect("a dense type");
        let mut operands = vec![
            Operand::step(),
            WEIGHTS.read(Records::matrix(&layout)).looked_up(),
            X.read(layer.for_each_choice(self.columns)),
            RESULT.written(layer.for_each_choice(self.outputs)),
            layer.groups_operand(),
        ];
        operands.extend(self.biased.then(|| layer.biases(self.outputs)));
        operands
    }

    fn items(&self) -> Items {
        Items::per_step(self.layer.shares as usize)
    }

    fn limits(&self) -> Result<(), String> {
        limits::whole_vectors(self.columns).and(limits::whole_vectors(self.outputs))
    }

    fn cost(&self, timing: Timing) -> Cost {
        let pieces = (self.layer.mixture.chosen * self.records() as u32).div_ceil(self.layer.shares);
        let runs = f64::from(pieces) * self.columns.div_ceil(TILE_COLUMNS) as f64;
        Cost::each_item(runs * timing.one_pass() / if self.columns.is_multiple_of(TILE_COLUMNS) { 1.0 } else { 2.0 })
    }

    fn define(&self, b: &Builder) {
        b.await_inputs();
        let steering = Steering::new(b, self.layer.mixture);
        let (piece, end) = (b.variable(b.item()), steering.octet_count() * self.records());
        let packed = Packed::new(b, 4);
        let one_piece = || {
            let (octet, own) = piece.split(self.records());
            let ([group, _], members) = steering.octet(octet);
            let record = steering.expert(group) * self.records() + own;
            let sums_at = self.multiply(b, steering, members, record);
            self.finish(b, (steering, members), packed, [record, own], sums_at);
            piece.increase(self.layer.shares);
            piece.less(end)
        };
        b.when(piece.less(end), || b.repeat(one_piece));
        b.wait();
    }

    fn reads_experts(&self) -> Option<Mixture> {
        Some(self.layer.mixture)
    }
}

impl DenseExperts {
    /// Of one expert's weights.
    fn records(&self) -> usize {
        self.outputs / GROUP_ROWS
    }

    /// Leaves a vector of running sums for each output in scratch memory, 1 KiB for each member, and returns where.
    fn multiply<'b>(&self, b: &'b Builder, steering: Steering<'b>, members: Members<'b>, record: Scalar<'b>) -> u32 {
        let (weights, values, sums) = (b.cells(8 * GROUP_ROWS), b.cells(8), b.cells(GROUP_ROWS));
        let [weights_at, values_at, sums_at] =
            [GROUP_ROWS, OCTET as usize, OCTET as usize].map(|rows| b.scratch(1024 * rows));
        let (x, bytes) =
            (Plane { operand: X, width: self.columns }, |width| GROUP_ROWS * self.encoding.row_bytes(width));
        sums.fill(0.0);
        b.each(members.count, |row| sums.flush(row * 1024u32 + sums_at));
        let one_run = |run: Scalar<'b>, width: usize| {
            b.read(WEIGHTS, record, run * bytes(TILE_COLUMNS), bytes(width), weights_at);
            b.each(members.count, |row| {
                x.read(
                    b,
                    steering.choice(members.first + row),
                    run * TILE_COLUMNS,
                    TILE_COLUMNS,
                    row * 1024u32 + values_at,
                )
            });
            b.wait();
            self.fetch_weights(weights, weights_at, width);
            b.each(members.count, |row| {
                plane::fetch_values(values, row * 1024u32 + values_at, width);
                sums.fetch(row * 1024u32 + sums_at);
                for outputs in [0..4, 4..8] {
                    for (index, output) in
                        (0..plane::cells_for(width)).flat_map(|at| outputs.clone().map(move |it| (at, it)))
                    {
                        sums.at(output).set(weights.at(8 * output + index).mul_add(values.at(index), sums.at(output)));
                    }
                }
                sums.flush(row * 1024u32 + sums_at);
            });
        };
        b.each(self.columns / TILE_COLUMNS, |run| one_run(run, TILE_COLUMNS));
        if !self.columns.is_multiple_of(TILE_COLUMNS) {
            one_run(b.variable(self.columns / TILE_COLUMNS), self.columns % TILE_COLUMNS);
        }
        sums_at
    }

    /// Gives each output eight cells. A word of 16-bit weights holds two outputs' weights.
    fn fetch_weights(&self, weights: Cells<'_>, address: u32, width: usize) {
        let per_word = 4 / self.encoding.block_bytes();
        for (index, output) in (0..GROUP_ROWS).step_by(per_word).enumerate() {
            plane::fetch_values(weights.part(8 * output, 8), address + (4 * width * index) as u32, width);
        }
        let cells = (0..8 * GROUP_ROWS).filter(|cell| per_word == 2 && cell % 16 < plane::cells_for(width));
        for cell in cells {
            weights.at(cell + 8).set(widen(self.encoding, weights.at(cell), true));
            weights.at(cell).set(widen(self.encoding, weights.at(cell), false));
        }
    }

    /// Adds up each member's running sums, and writes the totals. `own` is the record's index within its expert.
    fn finish<'b>(
        &self,
        b: &'b Builder,
        (steering, members): (Steering<'b>, Members<'b>),
        packed: Packed<'b>,
        [record, own]: [Scalar<'b>; 2],
        sums_at: u32,
    ) {
        let (sums, totals, biases) = (b.cells(GROUP_ROWS), b.cells(2), b.cells(2));
        let (totals_at, biases_at) = (b.scratch(totals.bytes() * OCTET as usize), b.scratch(64));
        // A row of Dst has the totals twice, and their biases in the half that the record's parity picks.
        if self.biased {
            let (row, column) = (record / 2u32 * 16u32).split(TILE_COLUMNS);
            b.read(BIASES, row, column * 4u32, 64u32, biases_at);
            b.wait();
            biases.fetch_rows(biases_at, 1);
        }
        let (block, column) = (own * GROUP_ROWS).split(TILE_COLUMNS);
        b.each(members.count, |row| {
            sums.fetch(row * 1024u32 + sums_at);
            for (parity, total) in totals.iter().enumerate() {
                let sum = packed.row_sums(&|index| sums.at(2 * index + parity)).column_sum();
                total.set(if self.biased { sum + biases.at(parity) } else { sum });
            }
            let staged = row * totals.bytes() + totals_at;
            totals.flush(staged);
            let to = steering.choice(members.first + row) * self.outputs.div_ceil(TILE_COLUMNS) + block;
            b.write(RESULT, to, column * 4u32, 4 * GROUP_ROWS, own % 2u32 * (4 * GROUP_ROWS) + staged);
        });
    }
}
