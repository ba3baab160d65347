//! The shortcut for norms and expressions. An item is 256 values of one row, so a step pays only for the rows that it has.

mod quantise;

use std::mem::offset_of;
use std::ops::Range;

use vttc_plan::activations::PANEL;
use vttc_plan::lane::functions::{Lanes, reciprocal_root, sigmoid};
use vttc_plan::lane::{self, Formula, Primitive, VectorOp};
use vttc_plan::mailbox::{Row, Step};
use vttc_plan::patches::{Patches, ROW_BYTES};
use vttc_plan::tile::TILE_COLUMNS;
use vttc_plan::{Access, Addend};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::backend::Backend;
use super::memory::Memory;
use super::vectors::{Arithmetic, Vector, add, lanes, larger, mul, row_sum};

/// One thread is done with so many sooner than several.
pub const FEW_ITEMS: u32 = 16;

/// A record of a plane.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
pub struct Values([Vector; 8]);

#[derive(Default)]
pub struct Rowwise {
    /// The operands, and what each primitive makes of them.
    values: Vec<Values>,
}

pub fn item_count(op: &lane::Rowwise, operands: &[Access], memory: &Memory) -> Result<u32, String> {
    Ok(rows(op, operands, memory)? * records(op))
}

fn rows(op: &lane::Rowwise, operands: &[Access], memory: &Memory) -> Result<u32, String> {
    let count = if op.is_sampled { offset_of!(Step, samples) } else { offset_of!(Step, rows) };
    Ok(memory.peek(&operands[lane::Rowwise::STEP], count as u32)?.min(op.tokens))
}

fn records(op: &lane::Rowwise) -> u32 {
    op.width.div_ceil(TILE_COLUMNS as u32)
}

impl Values {
    /// Clears what lies beyond the width in a row's last record.
    #[inline(always)]
    fn trim(&mut self, op: &lane::Rowwise, block: u32) {
        if let Some(padding) = self.0.as_flattened_mut().get_mut(op.width as usize - block as usize * TILE_COLUMNS..) {
            padding.fill(0);
        }
    }

    /// Takes a row's values of a block from the totals of a wide product, in a step of so many rows.
    fn gather(
        &mut self,
        (patches, totals): (Patches, &Access),
        [row, block, rows]: [u32; 3],
        memory: &Memory,
    ) -> Result<(), String> {
        for (band, values) in (8 * block..).zip(&mut self.0) {
            let [record, start] = patches.locate(band, row / PANEL, rows.div_ceil(PANEL).max(1));
            for (group, values) in (0..).zip(values.as_mut_bytes().chunks_mut(ROW_BYTES as usize)) {
                memory.read(totals, record, start as usize + patches.row_offset(row, group) as usize, values)?;
            }
        }
        Ok(())
    }

    /// What a norm multiplies the row by whose records start at `first`. These values are lost.
    #[inline(always)]
    fn norm_factor<B: Backend>(
        &mut self,
        (backend, op, epsilon): (B, &lane::Rowwise, u32),
        (x, first): (&Access, u32),
        memory: &Memory,
    ) -> Result<f32, String> {
        let (unit, mut sums) = (&mut Arithmetic(backend), [[0; 32]; 2]);
        for block in 0..records(op) {
            memory.read(x, first.wrapping_add(block), 0, self.as_mut_bytes())?;
            self.trim(op, block);
            for &[early, late] in self.0.as_chunks().0 {
                sums = [
                    unit.ternary(VectorOp::MulAdd, early, early, sums[0]),
                    unit.ternary(VectorOp::MulAdd, late, late, sums[1]),
                ];
            }
        }
        let sums: [[[f32; 2]; 8]; 4] = transmute!(sums);
        let rows: [[f32; 8]; 4] = lanes!(4, |row| lanes!(8, |i| add::<B>(sums[row][i][0], sums[row][i][1])));
        let mean = mul::<B>(sum_of_rows::<B>(&rows), 1.0 / op.width as f32);
        let least = larger(add::<B>(mean, f32::from_bits(epsilon)), f32::MIN_POSITIVE);
        Ok(f32::from_bits(reciprocal_root(unit, [least.to_bits(); 32])[0]))
    }
}

/// The sum of a vector's lanes, as a core forms it.
#[inline(always)]
fn sum_of_rows<B: Backend>([a, b, c, d]: &[[f32; 8]; 4]) -> f32 {
    row_sum::<B>(lanes!(8, |i| add::<B>(add::<B>(a[i], b[i]), add::<B>(c[i], d[i]))))
}

impl Rowwise {
    #[inline(always)]
    pub fn items(
        &mut self,
        backend: impl Backend,
        op: &lane::Rowwise,
        operands: &[Access],
        memory: &Memory,
        items: Range<u32>,
    ) -> Result<(), String> {
        let count = 2 + if let Formula::Expression { primitives, .. } = &op.formula { primitives.len() } else { 0 };
        if self.values.len() < count {
            self.values.resize(count, Values([[0; 32]; 8]));
        }
        let (x, result, mut factor) = (&operands[lane::Rowwise::X], &operands[lane::Rowwise::RESULT], 0.0);
        let (rows, inputs) = (rows(op, operands, memory)?, 1 + usize::from(op.second != Addend::None));
        for item in items.clone() {
            let (row, block) = (item / records(op), item % records(op));
            let step = &operands[lane::Rowwise::STEP];
            let source = if op.is_sampled { memory.row_field(step, row, offset_of!(Row, sampled_row))? } else { row };
            let first = source.wrapping_mul(records(op));
            if let Formula::Norm { epsilon } = op.formula
                && (block == 0 || item == items.start)
            {
                factor = self.values[0].norm_factor((backend, op, epsilon), (x, first), memory)?;
            }
            let second_record = if op.second == Addend::Plane { first + block } else { block };
            for (index, record) in [first.wrapping_add(block), second_record].into_iter().enumerate().take(inputs) {
                let (values, operand) = (&mut self.values[index], &operands[lane::Rowwise::X + index]);
                match op.patches {
                    Some(both) => values.gather((both[index], operand), [row, block, rows], memory)?,
                    None => memory.read(operand, record, 0, values.as_mut_bytes())?,
                }
            }
            let values = self.evaluate(backend, &op.formula, factor);
            values.trim(op, block);
            match op.digits {
                Some(digits) => {
                    let (layout, block) = (op.activations(digits), op.first_block + block);
                    let place = quantise::Place { layout, result, row, block, memory };
                    quantise::write(backend, values, digits, place)?
                }
                None => memory.write(result, item, 0, values.as_bytes())?,
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn evaluate(&mut self, backend: impl Backend, formula: &Formula, factor: f32) -> &mut Values {
        let (unit, values) = (&mut Arithmetic(backend), &mut self.values[..]);
        macro_rules! set {
            ($to:expr, |$at:ident| $value:expr) => {
                for $at in 0..8 {
                    values[$to].0[$at] = $value;
                }
            };
            ($to:expr, $op:ident, $a:expr, $b:expr) => {
                set!($to, |at| unit.binary(VectorOp::$op, values[usize::from($a)].0[at], values[usize::from($b)].0[at]))
            };
        }
        let Formula::Expression { primitives, result } = formula else {
            set!(0, |at| {
                let scaled = unit.with(VectorOp::Mul, values[0].0[at], factor);
                unit.binary(VectorOp::Mul, scaled, values[1].0[at])
            });
            return &mut values[0];
        };
        for (to, primitive) in (2..).zip(primitives) {
            match *primitive {
                Primitive::Constant(bits) => values[to].0 = [[bits; 32]; 8],
                Primitive::Add([a, b]) => set!(to, Add, a, b),
                Primitive::Mul([a, b]) => set!(to, Mul, a, b),
                Primitive::Min([a, b]) => set!(to, Min, a, b),
                Primitive::Max([a, b]) => set!(to, Max, a, b),
                Primitive::Sigmoid(x) => set!(to, |at| sigmoid(unit, values[usize::from(x)].0[at])),
            }
        }
        &mut values[usize::from(*result)]
    }
}
