//! Decides which core takes which items, and which bank feeds each core.

use vttc_kernels::Kernel;
use vttc_plan::{Home, Target};

use crate::Schedule;

/// Products go on round the cores from where the last one ended, which evens out the streams. The other commands of a
/// stage do likewise among themselves, from core 0, far from the hub.
pub(crate) fn deal_items(schedule: &mut Schedule, cores: u32) {
    for trace in &mut schedule.traces[1..] {
        let (mut next_band, mut next_item) = (0, 0);
        for command in &mut trace.commands {
            let is_product = matches!(command.kernel, Kernel::Product { .. });
            let next = if is_product { &mut next_band } else { &mut next_item };
            command.first_core = *next;
            let rows = if command.per == vttc_plan::Per::Step { 1 } else { trace.rows };
            *next = (*next + command.items * rows) % cores;
            if is_product {
                // The kernels are built for this home before `place` knows the offsets.
                let weights = &mut schedule.buffers[command.operands[1].buffer.0 as usize];
                weights.home = Home::Streams { first_core: command.first_core, offsets: Vec::new() };
            }
            if command.barrier {
                next_item = 0;
            }
        }
    }
    schedule.traces[0].commands[0].first_core = cores - 1;
}

/// Each core's bank.
///
/// NoC 0 carries a bank's data rightwards along the bank's own row. Banks 4 and up are left of all cores, and banks 0
/// to 3 are left of the last five columns. So the leftmost cores take the former. Banks 0 and 4 share a row, so bank 0
/// takes the rightmost cores, whose data never wraps around into the stretch that bank 4 uses.
pub(crate) fn banks(target: Target, cores: u32) -> Vec<u32> {
    let order: Vec<u32> = (4..target.banks()).chain([1, 2, 3, 0]).collect();
    let mut by_column: Vec<u32> = (0..cores).collect();
    by_column.sort_by_key(|core| core % Target::COLUMNS);
    let mut banks = vec![0; cores as usize];
    for (rank, core) in by_column.into_iter().enumerate() {
        banks[core as usize] = order[rank * order.len() / cores as usize];
    }
    banks
}
