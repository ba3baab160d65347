//! The product with F32, F16 or BF16 weights, on the SFPU. An item is eight outputs of a share of the rows.
//!
//! It takes those rows in *batches*, whose sums stay in Dst, and the columns in *stretches*, each of which is read while the
//! one before is multiplied.

use std::array::from_fn;

use vttc_ir::Encoding;
use vttc_isa::noc::MAX_BYTES;
use vttc_plan::Addend;
use vttc_plan::activations::MAX_TOKENS;
use vttc_plan::lane::{self, Floats, Shortcut};
use vttc_plan::tile::TILE_COLUMNS;

use super::product::{ADDEND, WEIGHTS, addend_operand};
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Statement, Vector};
use crate::layout::{GROUP_ROWS, Layout, Role};
use crate::lower::dense::Run;
use crate::ops::common::limits;
use crate::ops::common::packed::Packed;
use crate::ops::common::plane::{self, Plane};
use crate::{Cost, Items, Kernel, Operand, PromptStep, RESULT, Records, RowSet, Timing, X};

/// For each row of a prompt.
const CLOCKS_PER_WEIGHT: f64 = 0.14;
const BATCH_ROWS: usize = 16;
/// Reading a batch's weights into Dst takes about as long as multiplying this many rows by them.
const BATCH_COST_IN_ROWS: usize = 2;
/// DRAM takes about as long as one row's multiplying to give this many batches their F32 weights, over the whole chip.
const BATCHES_READ_IN_A_ROW: usize = 5;
/// A step with few rows uses fewer shares, so that each has about this many.
const LEAST_SHARE: usize = 2;
/// For a lone row, weights up to the first size are one stretch, and more come in stretches of the second.
const LONE_ROW_BYTES: [usize; 2] = [96 << 10, 32 << 10];
/// In a wide step, an item's weights up to this size stay in scratch memory from batch to batch.
const MOST_KEPT_BYTES: usize = 160 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dense {
    pub encoding: Encoding,
    /// The matrix has a row for each.
    pub outputs: usize,
    pub columns: usize,
    pub tokens: usize,
    pub row_set: RowSet,
    pub addend: Addend,
    /// Its share of them, beside the other products of its x.
    pub cores: usize,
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
        Items::per_step(self.groups() * self.shares())
    }

    fn limits(&self) -> Result<(), String> {
        limits::whole_vectors(self.columns)
    }

    fn cost(&self, timing: Timing) -> Cost {
        Cost::each_item(self.runs() as f64 * timing.one_pass() / 2.0 + self.stretches() as f64 * timing.dram_wait)
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        // The other products of its x run beside it.
        let items = self.items().count * step.cores / self.cores as u32;
        step.shared(CLOCKS_PER_WEIGHT * (self.outputs * self.columns) as f64 * f64::from(step.rows), items)
    }

    fn define(&self, b: &Builder) {
        self.offer_shortcut(b);
        let (share, group) = if self.shares() > 1 { b.item().split(self.groups()) } else { (0u32.scalar(b), b.item()) };
        let buffers = [self.weight_places() * self.stretch_bytes(), self.stretches().min(2) * self.x_bytes()]
            .map(|bytes| b.scratch(bytes));
        self.read_weights(b, group, 0u32.scalar(b), buffers[0]);
        b.await_inputs();
        let cells =
            [8 * GROUP_ROWS, 8 * self.tokens.min(4), GROUP_ROWS * self.batch_rows()].map(|count| b.cells(count));
        if self.tokens == 1 {
            let rows @ [_, one] = [0u32, 1].map(|word| word.scalar(b));
            self.read_x(b, rows, 0u32.scalar(b), buffers[1]);
            self.batch(b, group, rows, one, buffers, cells);
            self.output(b, group, rows, cells, Packed::new(b, 4));
            return b.wait();
        }
        let (rows, packed) = (b.row_count(self.row_set), Packed::new(b, 4));
        let shares = rows.div_ceil(LEAST_SHARE).min(self.shares());
        let (first, end) = (b.variable(rows * share / shares), (rows * (share + 1u32) / shares).min(rows));
        let reads = if self.keeps_weights() { b.variable(1u32) } else { 1u32.scalar(b) };
        let next_batch = || [first, (end - first).min(BATCH_ROWS)];
        b.when(first.less(end), || {
            self.read_x(b, next_batch(), 0u32.scalar(b), buffers[1]);
            b.repeat(|| {
                let rows = next_batch().map(|scalar| b.variable(scalar));
                self.batch(b, group, rows, reads, buffers, cells);
                first.increase(BATCH_ROWS);
                b.when(first.less(end), || {
                    match self.keeps_weights() {
                        true => reads.set(0u32),
                        false => self.read_weights(b, group, 0u32.scalar(b), buffers[0]),
                    }
                    b.errand(|| self.read_x(b, next_batch(), 0u32.scalar(b), buffers[1]));
                });
                self.output(b, group, rows, cells, packed);
                first.less(end)
            });
        });
        b.wait();
    }
}

impl Dense {
    fn groups(&self) -> usize {
        self.outputs.div_ceil(GROUP_ROWS)
    }

    fn batch_rows(&self) -> usize {
        self.tokens.min(BATCH_ROWS)
    }

    /// Into how many the rows are cut. More shares keep more cores busy, but each reads all the weights again.
    fn shares(&self) -> usize {
        let time = |&shares: &usize| {
            let (rows, items) = (self.tokens.div_ceil(shares), self.groups() * shares);
            let batches = rows.div_ceil(BATCH_ROWS);
            let reading = items * if self.keeps_weights() { 1 } else { batches } * self.encoding.row_bytes(1)
                / (4 * BATCHES_READ_IN_A_ROW);
            items.div_ceil(self.cores) * (rows + BATCH_COST_IN_ROWS * batches) + reading
        };
        (1..=self.tokens.div_ceil(LEAST_SHARE)).min_by_key(time).unwrap_or(1)
    }

    /// Of 256 columns. The last may be shorter.
    fn runs(&self) -> usize {
        self.columns.div_ceil(TILE_COLUMNS)
    }

    fn weight_bytes(&self, columns: usize) -> usize {
        GROUP_ROWS * self.encoding.row_bytes(columns)
    }

    /// A stretch must take about as long to multiply as DRAM takes to answer.
    fn stretch_runs(&self) -> usize {
        match self.tokens {
            1 if self.weight_bytes(self.columns) <= LONE_ROW_BYTES[0] => self.runs(),
            1 => LONE_ROW_BYTES[1] / self.weight_bytes(TILE_COLUMNS),
            _ => 1,
        }
    }

    fn stretches(&self) -> usize {
        self.runs().div_ceil(self.stretch_runs())
    }

    /// Of a stretch's weights.
    fn stretch_bytes(&self) -> usize {
        self.stretch_runs() * self.weight_bytes(TILE_COLUMNS)
    }

    /// Of a stretch's runs of each row.
    fn x_bytes(&self) -> usize {
        1024 * if self.tokens == 1 { self.stretch_runs() } else { BATCH_ROWS }
    }

    fn is_wide(&self) -> bool {
        self.tokens > MAX_TOKENS as usize
    }

    fn keeps_weights(&self) -> bool {
        self.is_wide() && self.weight_bytes(self.columns) <= MOST_KEPT_BYTES
    }

    /// For how many stretches the scratch memory has room.
    fn weight_places(&self) -> usize {
        if self.keeps_weights() { self.stretches() } else { self.stretches().min(2) }
    }

    fn weights_at<'b>(&self, stretch: Scalar<'b>, first: u32) -> Scalar<'b> {
        (if self.keeps_weights() { stretch } else { stretch % 2u32 }) * self.stretch_bytes() + first
    }

    fn x_at<'b>(&self, stretch: Scalar<'b>, first: u32) -> Scalar<'b> {
        stretch % 2u32 * self.x_bytes() + first
    }

    fn read_weights<'b>(&self, b: &'b Builder, group: Scalar<'b>, stretch: Scalar<'b>, first: u32) {
        let to = self.weights_at(stretch, first);
        for done in (0..self.stretch_bytes()).step_by(MAX_BYTES as usize) {
            let offset = stretch * self.stretch_bytes() + done;
            let most = (self.stretch_bytes() - done).min(MAX_BYTES as usize);
            let bytes = (self.weight_bytes(self.columns).scalar(b) - offset).min(most);
            b.when(bytes.at_least(1u32), || b.read(WEIGHTS, group, offset, bytes, to + done));
        }
    }

    fn read_x<'b>(&self, b: &'b Builder, [first_row, rows]: [Scalar<'b>; 2], stretch: Scalar<'b>, first: u32) {
        // There is either one row or one run.
        let first_run = stretch * self.stretch_runs();
        let (count, stride) = match self.tokens {
            1 => ((self.runs().scalar(b) - first_run).min(self.stretch_runs()), 1),
            _ => (rows, self.runs()),
        };
        let (first, to) = (first_row * self.runs() + first_run, self.x_at(stretch, first));
        b.each(count, |index| b.read(X, index * stride + first, 0u32, 1024u32, index * 1024u32 + to));
    }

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

    /// `buffers` are for weights and for x. The first stretch is on its way. Unless `reads` is zero, the other weights are yet to
    /// be read.
    fn batch<'b>(
        &self,
        b: &'b Builder,
        group: Scalar<'b>,
        rows: [Scalar<'b>; 2],
        reads: Scalar<'b>,
        buffers: [u32; 2],
        cells @ [.., sums]: [Cells<'b>; 3],
    ) {
        let whole_runs = self.columns / TILE_COLUMNS;
        sums.fill(0.0);
        b.each(self.runs(), |run| {
            let (stretch, index) = run.split(self.stretch_runs());
            b.when(index.equals(0u32), || {
                b.wait();
                let next = stretch + 1u32;
                b.when(next.less(self.stretches()), || {
                    b.when(reads.differs(0u32), || self.read_weights(b, group, next, buffers[0]));
                    let read_x = || self.read_x(b, rows, next, buffers[1]);
                    if self.tokens == 1 { read_x() } else { b.errand(read_x) }
                });
            });
            let weights_at = index * self.weight_bytes(TILE_COLUMNS) + self.weights_at(stretch, buffers[0]);
            let addresses = [weights_at, index * 1024u32 + self.x_at(stretch, buffers[1])];
            if whole_runs > 0 {
                b.when(run.less(whole_runs), || self.run(b, rows[1], TILE_COLUMNS, addresses, cells));
            }
            if whole_runs < self.runs() {
                b.when(run.equals(whole_runs), || self.run(b, rows[1], self.columns % TILE_COLUMNS, addresses, cells));
            }
        });
    }

    fn each_row<'b>(&self, b: &'b Builder, rows: Scalar<'b>, step: usize, body: &dyn Fn(usize)) {
        body(0);
        (step..self.batch_rows()).step_by(step).for_each(|row| b.when(rows.at_least(row + 1), || body(row)));
    }

    /// Adds the products of a run of `width` columns to each row's sums.
    fn run<'b>(
        &self,
        b: &'b Builder,
        rows: Scalar<'b>,
        width: usize,
        [weights_at, values_at]: [Scalar<'b>; 2],
        [weights, values, sums]: [Cells<'b>; 3],
    ) {
        self.fetch_weights(weights, weights_at, width);
        if self.is_wide() && width == TILE_COLUMNS {
            let run = Run {
                weights: from_fn(|row| u32::from(weights.row()) + 2 * self.cell_of(row) as u32),
                values: values.row().into(),
                sums: sums.row().into(),
                most_rows: BATCH_ROWS as u32,
            };
            return b.add(Statement::DenseRun { run, operands: [values_at, rows].map(|scalar| scalar.operand(b)) });
        }
        self.each_row(b, rows, 1, &|row| {
            let own = values.part(8 * (row % 4), 8);
            if width < TILE_COLUMNS {
                plane::fetch_values(own, values_at + 1024 * row, width);
            } else if row % 4 == 0 {
                values.fetch(values_at + 1024 * row);
            }
            for first in [0, 4] {
                let sums = sums.part(GROUP_ROWS * row + first, 4);
                for index in 0..plane::cells_for(width) {
                    for outputs in [[0, 1], [2, 3]] {
                        let terms = outputs.map(|at| weights.at(self.cell_of(first + at) + index) * own.at(index));
                        outputs.into_iter().zip(terms).for_each(|(at, term)| sums.at(at).set(term + sums.at(at)));
                    }
                }
            }
        });
    }

    /// Where the weights of a row of the matrix start in Dst. A word of 16-bit weights holds two rows; when it is widened,
    /// the even row stays in place, and the odd one goes to the second half.
    fn cell_of(&self, row: usize) -> usize {
        8 * if self.encoding == Encoding::F32 { row } else { row / 2 + row % 2 * 4 }
    }

    fn fetch_weights<'b>(&self, weights: Cells<'b>, address: Scalar<'b>, width: usize) {
        let word_rows = if self.encoding == Encoding::F32 { GROUP_ROWS } else { GROUP_ROWS / 2 };
        if width == TILE_COLUMNS {
            weights.part(0, 8 * word_rows).fetch(address);
        } else {
            (0..word_rows)
                .for_each(|row| plane::fetch_values(weights.part(8 * row, 8), address + 4 * width * row, width));
        }
        for cell in (0..8 * word_rows).filter(|cell| word_rows < GROUP_ROWS && cell % 8 < plane::cells_for(width)) {
            weights.at(32 + cell).set(widen(self.encoding, weights.at(cell), true));
            weights.at(cell).set(widen(self.encoding, weights.at(cell), false));
        }
    }

    /// Adds up each sum's lanes, and starts to write the totals. A row of Dst gets those of a row twice over, since the addend can
    /// be read only 16 values at a time.
    fn output<'b>(
        &self,
        b: &'b Builder,
        group: Scalar<'b>,
        [first_row, rows]: [Scalar<'b>; 2],
        [work, _, sums]: [Cells<'b>; 3],
        packed: Packed<'b>,
    ) {
        let [result, addend] = [RESULT, ADDEND].map(|operand| Plane { operand, width: self.outputs });
        let (start, count) = (group * GROUP_ROWS, plane::cells_for(16 * self.batch_rows()));
        let (totals, extras, of_four) =
            (work.part(0, count), work.part(count, count), work.part(2 * count, GROUP_ROWS));
        let [staged, extras_at] = [totals, extras].map(|cells| b.scratch(cells.bytes()));
        if self.addend != Addend::None {
            b.each(rows, |row| {
                let source = (first_row + row) * u32::from(self.addend == Addend::Plane);
                addend.read(b, source, start & !15u32, 16, row * 64u32 + extras_at);
            });
        }
        self.each_row(b, rows, 4, &|first| {
            for outputs in (0..GROUP_ROWS).step_by(2).map(|output| [output, output + 1]) {
                let sum = |row: usize, output: usize| sums.at(GROUP_ROWS * (row % self.batch_rows()) + output);
                let turned = outputs.map(|output| b.transpose(from_fn(|row| sum(first + row, output))));
                (0..2).zip(turned).for_each(|(nth, [w, x, y, z])| of_four.at(outputs[nth]).set((w + x) + (y + z)));
            }
            for parity in 0..2 {
                totals.at(first / 2 + parity).set(packed.row_sums(&|pair| of_four.at(2 * pair + parity)));
            }
        });
        if self.addend != Addend::None {
            b.wait();
            extras.fetch(extras_at);
            totals.iter().zip(extras.iter()).for_each(|(total, extra)| total.set(total + extra));
        }
        totals.flush(staged);
        let write = || {
            let ((record, column), own) = (start.split(TILE_COLUMNS), start % 16u32 * 4u32 + staged);
            b.each(rows, |row| {
                let record = (first_row + row) * result.records() + record;
                b.write(result.operand, record, column * 4u32, 4 * GROUP_ROWS, row * 64u32 + own);
            })
        };
        if self.tokens == 1 { write() } else { b.errand(write) }
    }
}
