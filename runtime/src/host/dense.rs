//! The shortcut for the product with F32, F16 or BF16 weights. It widens each weight once for all the rows of a step.
//!
//! Each sum is formed in the lane program's order. An output has 32 running sums. Of each 64 columns, sum `8q + c` takes
//! column `16q + 2c` and then the next.

use std::ops::Range;

use vttc_plan::lane::{Dense, Floats};
use vttc_plan::tile::TILE_COLUMNS;
use vttc_plan::{Access, Addend};
use zerocopy::{IntoBytes, transmute};

use super::backend::Backend;
use super::memory::Memory;
use super::vectors::{add, lanes};

pub const OUTPUTS: usize = Dense::GROUP;
const GROUPS_IN_A_RECORD: usize = TILE_COLUMNS / OUTPUTS;

type Eight = [f32; 8];
/// The even and the odd ones of 16 columns.
type Slice<T> = [T; 2];

/// 256 columns of a group's weights.
#[derive(Default)]
#[repr(align(64))]
struct Widened([Slice<[Eight; OUTPUTS]>; TILE_COLUMNS / 16]);

/// 64 columns of a row. Each half of them has its even columns, and then its odd ones.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Columns(pub [[[Eight; 2]; 2]; 2]);

/// A row's running sums: the first 16 of each output, and then the others.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Sums(pub [[[Eight; 2]; OUTPUTS]; 2]);

#[derive(Default)]
pub struct DenseProduct {
    /// Each row's activations, with zeros up to a multiple of 64.
    pub x: Vec<Columns>,
    pub sums: Vec<Sums>,
    weights: Box<Widened>,
    /// For each row, its part of a record of the result.
    results: Vec<[[f32; OUTPUTS]; GROUPS_IN_A_RECORD]>,
}

fn operand(operands: &[Access], index: usize) -> Result<&Access, String> {
    operands.get(index).ok_or_else(|| "a dense product lacks an operand".into())
}

impl DenseProduct {
    /// Reads the activations, which all items share.
    #[inline(always)]
    pub fn prepare(
        &mut self,
        backend: impl Backend,
        op: &Dense,
        operands: &[Access],
        memory: &Memory,
    ) -> Result<(), String> {
        let rows = memory.peek(operand(operands, Dense::STEP)?, op.row_count)?.min(op.tokens) as usize;
        let (x, columns) = (operand(operands, Dense::X)?, op.columns as usize);
        self.sums.resize(rows, Default::default());
        self.results.resize(rows, Default::default());
        self.x.clear();
        let mut record = [[[0u8; 64]; 4]; TILE_COLUMNS / 64];
        for row in 0..rows {
            for (index, first) in (row * columns.div_ceil(TILE_COLUMNS)..).zip((0..columns).step_by(TILE_COLUMNS)) {
                let width = (columns - first).min(TILE_COLUMNS);
                let (values, padding) = record.as_mut_bytes().split_at_mut(4 * width);
                memory.read(x, index as u32, 0, values)?;
                padding.fill(0);
                for slices in &record[..width.div_ceil(64)] {
                    let [[a, b], [c, d], [e, f], [g, h]] = lanes!(4, |slice| backend.split(&slices[slice]));
                    self.x.push(Columns(transmute!([a, c, b, d, e, g, f, h])));
                }
            }
        }
        Ok(())
    }

    /// An item is a group of outputs, for all rows.
    #[inline(always)]
    pub fn items<B: Backend>(
        &mut self,
        backend: B,
        op: &Dense,
        operands: &[Access],
        memory: &Memory,
        groups: Range<u32>,
    ) -> Result<(), String> {
        let (column_bytes, row_records) = (OUTPUTS * op.weights.bytes(), op.outputs.div_ceil(TILE_COLUMNS as u32));
        let mut unwritten = groups.start as usize % GROUPS_IN_A_RECORD;
        for group in groups.clone() {
            let stored = memory.constant(operand(operands, Dense::WEIGHTS)?, group)?;
            if stored.len() != column_bytes * op.columns as usize {
                return Err("its weights are not of its shape".into());
            }
            backend.dense_sums(self, op.weights, stored);
            let (record, index) = (group / GROUPS_IN_A_RECORD as u32, group as usize % GROUPS_IN_A_RECORD);
            for (results, sums) in self.results.iter_mut().zip(&self.sums) {
                results[index] = totals(backend, sums);
            }
            if index + 1 < GROUPS_IN_A_RECORD && group + 1 < groups.end {
                continue;
            }
            for (row, results) in (0..).zip(&mut self.results) {
                let (results, offset) = (results[unwritten..=index].as_flattened_mut(), 4 * OUTPUTS * unwritten);
                if op.addend != Addend::None {
                    let (mut addend, row) = ([0f32; TILE_COLUMNS], if op.addend == Addend::Plane { row } else { 0 });
                    let (access, addend) = (operand(operands, Dense::ADDEND)?, &mut addend[..results.len()]);
                    memory.read(access, row * row_records + record, offset, addend.as_mut_bytes())?;
                    for (result, addend) in results.iter_mut().zip(addend) {
                        *result = add::<B>(*result, *addend);
                    }
                }
                memory.write(
                    operand(operands, Dense::RESULT)?,
                    row * row_records + record,
                    offset,
                    results.as_bytes(),
                )?;
            }
            unwritten = 0;
        }
        Ok(())
    }

    /// Forms each row's running sums with a group's weights, eight lanes at a time.
    #[inline(always)]
    pub fn sum_in_eights(&mut self, backend: impl Backend, floats: Floats, stored: &[u8]) {
        let column_bytes = OUTPUTS * floats.bytes();
        let row_length = (stored.len() / column_bytes).div_ceil(64);
        self.sums.fill(Sums::default());
        for (index, run) in stored.chunks(column_bytes * TILE_COLUMNS).enumerate() {
            let slices = self.weights.widen(backend, floats, run);
            for (sums, x) in self.sums.iter_mut().zip(self.x.chunks(row_length)) {
                add_run(backend, &self.weights.0[..slices], &x[index * (TILE_COLUMNS / 64)..], sums);
            }
        }
    }
}

impl Widened {
    /// Returns how many slices are filled: those of `run`, and zeros up to a multiple of four.
    #[inline(always)]
    fn widen(&mut self, backend: impl Backend, floats: Floats, run: &[u8]) -> usize {
        let slices = run.len() / (16 * OUTPUTS * floats.bytes());
        // A word holds one output's weight, or two outputs' with the odd one in the high half.
        for (index, words) in run.as_chunks::<64>().0.chunks_exact(slices).enumerate() {
            for ([even, odd], words) in self.0.iter_mut().zip(words) {
                if floats == Floats::F32 {
                    [even[index], odd[index]] = transmute!(backend.split(words));
                    continue;
                }
                let halves = backend.split_halves(words);
                let values: [f32; 32] = match floats {
                    Floats::F16 => backend.floats(&halves),
                    _ => lanes!(32, |i| f32::from_bits(u32::from(halves[i]) << 16)),
                };
                let low = 2 * index % OUTPUTS;
                [even[low], odd[low], even[low + 1], odd[low + 1]] = transmute!(values);
            }
        }
        self.0[slices..slices.next_multiple_of(4)].fill(Default::default());
        slices.next_multiple_of(4)
    }
}

#[inline(always)]
fn add_run(backend: impl Backend, weights: &[Slice<[Eight; OUTPUTS]>], x: &[Columns], Sums(kept): &mut Sums) {
    for (quarter, (half, part)) in [(0, 0), (0, 1), (1, 0), (1, 1)].into_iter().enumerate() {
        let mut sums: [Eight; OUTPUTS] = lanes!(OUTPUTS, |output| kept[half][output][part]);
        for (weights, Columns(x)) in weights.as_chunks::<4>().0.iter().zip(x) {
            for (weights, x) in weights[quarter].iter().zip(&x[half]) {
                sums = lanes!(OUTPUTS, |output| backend.mul_add(weights[output], x[part], sums[output]));
            }
        }
        for (kept, sums) in kept[half].iter_mut().zip(sums) {
            kept[part] = sums;
        }
    }
}

#[inline(always)]
fn totals<B: Backend>(backend: B, Sums([first, second]): &Sums) -> [f32; OUTPUTS] {
    let rows: [Eight; OUTPUTS] = lanes!(OUTPUTS, |output| {
        let ([a, b], [c, d]) = (first[output], second[output]);
        backend.add(backend.add(a, b), backend.add(c, d))
    });
    let [first, second]: [[Eight; 4]; 2] = transmute!(rows);
    transmute!([backend.row_sums(first), backend.row_sums(second)])
}
