//! The product with F32, F16 or BF16 weights, on the SFPU. An item is eight outputs of up to eight rows.

use vttc_ir::Encoding;
use vttc_plan::Addend;
use vttc_plan::activations::OCTET;
use vttc_plan::lane::{self, Floats, Shortcut};
use vttc_plan::tile::TILE_COLUMNS;

use super::product::{ADDEND, WEIGHTS, addend_operand};
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};
use crate::layout::{GROUP_ROWS, Layout, Role};
use crate::ops::common::limits;
use crate::ops::common::plane::{self, Plane};
use crate::{Cost, Items, Kernel, Operand, RESULT, Records, RowSet, Timing, X};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dense {
    pub encoding: Encoding,
    /// The matrix has a row for each.
    pub outputs: usize,
    pub columns: usize,
    pub tokens: usize,
    pub row_set: RowSet,
    pub addend: Addend,
}

/// The weights in the low halves of words, or in the high halves.
pub(super) fn widen(encoding: Encoding, words: Vector<'_>, high: bool) -> Vector<'_> {
    match (encoding, high) {
        (Encoding::F16, _) => (words >> (16 * usize::from(high))).half_to_float(),
        (Encoding::BF16, false) => words << 16,
        (Encoding::BF16, true) => words & 0xFFFF_0000u32,
        _ => words,
    }
}

impl Kernel for Dense {
    fn name(&self) -> String {
        "dense product".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let layout = Layout::new(self.encoding, self.outputs, self.columns, Role::Matrix).expect("a dense type");
        let result = Records::plane(self.row_set, self.outputs);
        let mut operands = vec![
            Operand::step(),
            RESULT.written(result.clone()),
            X.read(Records::plane(self.row_set, self.columns)),
            WEIGHTS.read(Records::matrix(&layout)),
        ];
        operands.extend(addend_operand(self.addend, result));
        operands
    }

    fn items(&self) -> Items {
        Items::per_step(self.outputs.div_ceil(GROUP_ROWS) * self.tokens.div_ceil(OCTET as usize))
    }

    fn limits(&self) -> Result<(), String> {
        limits::whole_vectors(self.columns)
    }

    fn cost(&self, timing: Timing) -> Cost {
        Cost::each_item(self.columns.div_ceil(TILE_COLUMNS) as f64 * (timing.one_pass() + timing.dram_wait))
    }

    fn define(&self, b: &Builder) {
        self.offer_shortcut(b);
        let (octet, group) = if self.tokens > OCTET as usize {
            b.item().split(self.outputs.div_ceil(GROUP_ROWS))
        } else {
            (0u32.scalar(b), b.item())
        };
        let first_row = octet * OCTET;
        let rows = (b.row_count(self.row_set) - first_row).min(OCTET);
        b.await_inputs();
        b.when(rows.at_least(1u32), || self.group(b, group, [first_row, rows]));
    }
}

impl Dense {
    fn offer_shortcut(&self, b: &Builder) {
        let positions = [RESULT, X, WEIGHTS].map(|name| usize::from(b.position_of(name)));
        assert_eq!(
            (positions, GROUP_ROWS),
            ([lane::Dense::RESULT, lane::Dense::X, lane::Dense::WEIGHTS], lane::Dense::GROUP)
        );
        b.offer(Shortcut::Dense(lane::Dense {
            weights: match self.encoding {
                Encoding::F16 => Floats::F16,
                Encoding::BF16 => Floats::Bf16,
                _ => Floats::F32,
            },
            outputs: self.outputs as u32,
            columns: self.columns as u32,
            tokens: self.tokens as u32,
            row_count: self.row_set.count_offset() as u32,
            addend: self.addend,
        }));
    }

    fn group<'b>(&self, b: &'b Builder, group: Scalar<'b>, [first_row, rows]: [Scalar<'b>; 2]) {
        let (x, tokens) = (Plane { operand: X, width: self.columns }, self.tokens.min(OCTET as usize));
        let (weights, values, sums) = (b.cells(8 * GROUP_ROWS), b.cells(8), b.cells(GROUP_ROWS * tokens));
        let (weights_at, values_at) = (b.scratch(1024 * GROUP_ROWS), b.scratch(1024 * tokens));
        let each_token = |body: &dyn Fn(usize)| {
            body(0);
            (1..tokens).for_each(|token| b.when(rows.at_least(token + 1), || body(token)));
        };
        sums.fill(0.0);

        let one_run = |run: Scalar, width: usize| {
            let bytes = |width: usize| GROUP_ROWS * self.encoding.row_bytes(width);
            b.read(WEIGHTS, group, run * bytes(TILE_COLUMNS), bytes(width), weights_at);
            b.each(rows, |row| x.read(b, first_row + row, run * TILE_COLUMNS, TILE_COLUMNS, row * 1024u32 + values_at));
            b.wait();
            self.fetch_weights(weights, weights_at, width);
            each_token(&|token| {
                plane::fetch_values(values, values_at + 1024 * token as u32, width);
                for first in [0, 4] {
                    let sums = sums.part(GROUP_ROWS * token + first, 4);
                    for index in 0..plane::cells_for(width) {
                        let weight = |row: usize| weights.at(self.cell_of(first + row) + index);
                        (0..4).for_each(|row| sums.at(row).set(weight(row).mul_add(values.at(index), sums.at(row))));
                    }
                }
            });
        };
        b.each(self.columns / TILE_COLUMNS, |run| one_run(run, TILE_COLUMNS));
        if !self.columns.is_multiple_of(TILE_COLUMNS) {
            one_run(b.variable(self.columns / TILE_COLUMNS), self.columns % TILE_COLUMNS);
        }

        let totals = b.cells(2 * tokens);
        each_token(&|token| {
            let turned =
                [0, 4].map(|first| b.transpose(std::array::from_fn(|row| sums.at(GROUP_ROWS * token + first + row))));
            for (half, [w, x, y, z]) in turned.into_iter().enumerate() {
                totals.at(2 * token + half).set(((w + x) + (y + z)).row_sum());
            }
        });
        totals.flush(values_at);
        b.each(rows, |row| self.output(b, [group, first_row + row], row * 256u32 + values_at, values));
    }

    /// Where the weights of a row of the matrix start in Dst. A word of 16-bit weights holds two rows; when it is widened,
    /// the even row stays in place, and the odd one goes to the second half.
    fn cell_of(&self, row: usize) -> usize {
        8 * if self.encoding == Encoding::F32 { row } else { row / 2 + row % 2 * 4 }
    }

    fn fetch_weights(&self, weights: Cells<'_>, address: u32, width: usize) {
        let word_rows = if self.encoding == Encoding::F32 { GROUP_ROWS } else { GROUP_ROWS / 2 };
        if width == TILE_COLUMNS {
            weights.part(0, 8 * word_rows).fetch(address);
        } else {
            (0..word_rows).for_each(|row| {
                plane::fetch_values(weights.part(8 * row, 8), address + (4 * width * row) as u32, width)
            });
        }
        for cell in (0..8 * word_rows).filter(|cell| word_rows < GROUP_ROWS && cell % 8 < plane::cells_for(width)) {
            weights.at(32 + cell).set(widen(self.encoding, weights.at(cell), true));
            weights.at(cell).set(widen(self.encoding, weights.at(cell), false));
        }
    }

    /// Lines up a row's eight totals, which are one to a row of two vectors, and writes them.
    fn output<'b>(&self, b: &'b Builder, [group, row]: [Scalar<'b>; 2], totals_at: Scalar<'b>, work: Cells<'b>) {
        let [result, addend] = [RESULT, ADDEND].map(|operand| Plane { operand, width: self.outputs });
        let (staged, start) = (b.scratch(256), group * GROUP_ROWS);
        // The addend can be read only 16 values at a time. The eight totals go to the matching half of such a row.
        let own = start % 16u32 * 4u32 + staged;
        (0..8u32).for_each(|index| b.store(own + 4 * index, b.load(totals_at + (64 * (index % 4) + 4 * (index / 4)))));
        if self.addend != Addend::None {
            let (sum, extra) = (work.part(0, 2), work.part(2, 2));
            addend.read(b, row * u32::from(self.addend == Addend::Plane), start & !15u32, 16, staged + 64);
            b.wait();
            sum.fetch_rows(staged, 1);
            extra.fetch_rows(staged + 64, 1);
            (0..2).for_each(|parity| sum.at(parity).set(sum.at(parity) + extra.at(parity)));
            sum.flush(staged);
        }
        let (record, column) = start.split(TILE_COLUMNS);
        b.write(result.operand, row * result.records() + record, column * 4u32, 4 * GROUP_ROWS, own);
        b.wait();
    }
}
