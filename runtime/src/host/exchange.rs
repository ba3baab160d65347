//! An exchange on the host: copies between the chips' memories.

use std::mem::offset_of;

use vttc_plan::Access;
use vttc_plan::exchange::{Exchange, Form, Gathering};
use vttc_plan::mailbox::Row;
use vttc_plan::tile::TILE_COLUMNS;

use super::memory::Memory;

const BLOCK: u32 = TILE_COLUMNS as u32;

/// `count` gives the rows of a set.
pub fn run(
    op: Exchange,
    operands: &[Access],
    memory: &Memory,
    count: &dyn Fn(vttc_plan::RowSetId) -> Result<u32, String>,
) -> Result<(), String> {
    let Exchange::Rows(op) = op else {
        return operands[..2]
            .iter()
            .try_for_each(|access| to_all(memory, access, [0, 0], &record(memory, 0, access, 0)?));
    };
    let (chips, [share_blocks, blocks]) = (memory.manifest().chips, op.blocks());
    let (x, result) = (&operands[Gathering::X], &operands[Gathering::RESULT]);
    for row in 0..op.record_rows(count(op.rows)?) {
        let token = || memory.row_field(&operands[0], row, offset_of!(Row, token));
        let holder = if op.form == Form::LookedUp { Some(token()? / op.run % chips) } else { None };
        for chip in (0..chips).filter(|&chip| holder.is_none_or(|holder| holder == chip)) {
            for block in 0..share_blocks {
                let bytes = record(memory, chip, x, op.record(row, block, share_blocks))?;
                for (index, column, count) in pieces(&op, [chip, chips], block) {
                    let part =
                        if count == BLOCK { &bytes[..] } else { &bytes[4 * index as usize..][..4 * count as usize] };
                    to_all(memory, result, [op.record(row, column / BLOCK, blocks), 4 * (column % BLOCK)], part)?;
                }
            }
        }
    }
    Ok(())
}

/// The runs of a block that stay together: each one's index in the block, its column in the whole, and its length.
fn pieces(op: &Gathering, chips: [u32; 2], block: u32) -> Vec<(u32, u32, u32)> {
    if op.form == Form::LookedUp {
        return vec![(0, block * BLOCK, BLOCK)];
    }
    let (mut pieces, mut index, end) = (Vec::new(), block * BLOCK, (block * BLOCK + BLOCK).min(op.share));
    while index < end {
        let column = op.column(chips, index);
        let count = (end - index).min(op.run - index % op.run).min(BLOCK - column % BLOCK);
        pieces.extend((column < op.width).then_some((index % BLOCK, column, count)));
        index += count;
    }
    pieces
}

fn record(memory: &Memory, chip: u32, access: &Access, record: u32) -> Result<Vec<u8>, String> {
    let mut bytes = vec![0; memory.manifest().buffer(access.buffer).record_bytes as usize];
    memory.select(chip as usize);
    memory.read(access, record, 0, &mut bytes).map(|()| bytes)
}

/// Leaves chip 0 selected.
fn to_all(memory: &Memory, access: &Access, [record, offset]: [u32; 2], bytes: &[u8]) -> Result<(), String> {
    (0..memory.manifest().chips as usize).rev().try_for_each(|chip| {
        memory.select(chip);
        memory.write(access, record, offset as usize, bytes)
    })
}
