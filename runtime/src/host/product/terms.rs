//! The shortcut that finishes a product by tile, which has already added up each band's terms. An item is 256 outputs of one row.

use std::mem::offset_of;
use std::ops::Range;

use vttc_plan::Access;
use vttc_plan::lane::Terms;
use vttc_plan::mailbox::Step;
use vttc_plan::tile::TILE_COLUMNS;
use zerocopy::IntoBytes;

use crate::host::backend::Backend;
use crate::host::memory::Memory;
use crate::host::vectors::add;

pub fn item_count(op: Terms, operands: &[Access], memory: &Memory) -> Result<u32, String> {
    let rows = memory.peek(&operands[Terms::STEP], offset_of!(Step, rows) as u32)?;
    Ok(rows.min(op.tokens.into()) * u32::from(op.end - op.first))
}

#[inline(always)]
pub fn items<B: Backend>(op: Terms, operands: &[Access], memory: &Memory, items: Range<u32>) -> Result<(), String> {
    let ([first, end, tiles], mut totals, mut residual) =
        ([op.first, op.end, op.tiles].map(u32::from), [0f32; TILE_COLUMNS], [0f32; TILE_COLUMNS]);
    for (row, index) in items.map(|item| (item / (end - first), item % (end - first))) {
        let (from, to) = ((row * tiles).wrapping_mul(end - first).wrapping_add(index), row * end + first + index);
        memory.read(&operands[Terms::TERMS], from, 0, totals.as_mut_bytes())?;
        memory.read(&operands[Terms::RESULT], to, 0, residual.as_mut_bytes())?;
        for (residual, total) in residual.iter_mut().zip(totals) {
            *residual = add::<B>(total, *residual);
        }
        memory.write(&operands[Terms::RESULT], to, 0, residual.as_bytes())?;
    }
    Ok(())
}
