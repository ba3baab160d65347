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

const OUTPUTS: usize = Dense::GROUP;

type Eight = [f32; 8];
/// The even and the odd ones of 16 columns.
type Slice<T> = [T; 2];

/// 256 columns of a group's weights.
#[derive(Default)]
#[repr(align(64))]
struct Widened([Slice<[Eight; OUTPUTS]>; TILE_COLUMNS / 16]);

#[derive(Default)]
pub struct DenseProduct {
    /// Each row's activations, with zeros up to a multiple of 64.
    x: Vec<Slice<Eight>>,
    weights: Box<Widened>,
    /// For each row, each quarter of the running sums of each output.
    sums: Vec<[[Eight; OUTPUTS]; 4]>,
}

fn operand(operands: &[Access], index: usize) -> Result<&Access, String> {
    operands.get(index).ok_or_else(|| "a dense product lacks an operand".into())
}

fn slices_in_a_row(op: &Dense) -> usize {
    (op.columns as usize).next_multiple_of(64) / 16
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
        self.x.clear();
        let mut record = [[0u8; 64]; TILE_COLUMNS / 16];
        for row in 0..rows {
            for (index, first) in (row * columns.div_ceil(TILE_COLUMNS)..).zip((0..columns).step_by(TILE_COLUMNS)) {
                let slices = &mut record[..(columns - first).min(TILE_COLUMNS) / 16];
                memory.read(x, index as u32, 0, slices.as_flattened_mut())?;
                for slice in slices {
                    self.x.push(transmute!(backend.split(slice)));
                }
            }
            self.x.resize((row + 1) * slices_in_a_row(op), Default::default());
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
        for group in groups {
            let stored = memory.constant(operand(operands, Dense::WEIGHTS)?, group)?;
            if stored.len() != column_bytes * op.columns as usize {
                return Err("its weights are not of its shape".into());
            }
            self.sums.fill(Default::default());
            for (index, run) in stored.chunks(column_bytes * TILE_COLUMNS).enumerate() {
                let slices = self.weights.widen(backend, op.weights, run);
                for (sums, x) in self.sums.iter_mut().zip(self.x.chunks(slices_in_a_row(op))) {
                    add_run(backend, &self.weights.0[..slices], &x[index * (TILE_COLUMNS / 16)..][..slices], sums);
                }
            }

            let first = group as usize * OUTPUTS;
            let (record, offset) = ((first / TILE_COLUMNS) as u32, first % TILE_COLUMNS * 4);
            for (row, sums) in (0..).zip(&self.sums) {
                let mut out = totals(backend, sums);
                if op.addend != Addend::None {
                    let (mut addend, row) = ([0f32; OUTPUTS], if op.addend == Addend::Plane { row } else { 0 });
                    let access = operand(operands, Dense::ADDEND)?;
                    memory.read(access, row * row_records + record, offset, addend.as_mut_bytes())?;
                    out = lanes!(OUTPUTS, |i| add::<B>(out[i], addend[i]));
                }
                memory.write(operand(operands, Dense::RESULT)?, row * row_records + record, offset, out.as_bytes())?;
            }
        }
        Ok(())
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
fn add_run(
    backend: impl Backend,
    weights: &[Slice<[Eight; OUTPUTS]>],
    x: &[Slice<Eight>],
    sums: &mut [[Eight; OUTPUTS]; 4],
) {
    for (quarter, kept) in sums.iter_mut().enumerate() {
        let mut sums = *kept;
        for (weights, x) in weights.as_chunks::<4>().0.iter().zip(x.as_chunks::<4>().0) {
            for (weights, x) in weights[quarter].iter().zip(x[quarter]) {
                sums = lanes!(OUTPUTS, |output| backend.mul_add(weights[output], x, sums[output]));
            }
        }
        *kept = sums;
    }
}

#[inline(always)]
fn totals<B: Backend>(backend: B, [a, b, c, d]: &[[Eight; OUTPUTS]; 4]) -> [f32; OUTPUTS] {
    let rows: [Eight; OUTPUTS] = lanes!(OUTPUTS, |output| lanes!(8, |i| {
        add::<B>(add::<B>(a[output][i], b[output][i]), add::<B>(c[output][i], d[output][i]))
    }));
    let [first, second]: [[Eight; 4]; 2] = transmute!(rows);
    transmute!([backend.row_sums(first), backend.row_sums(second)])
}
