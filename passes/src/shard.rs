//! Decides which core takes which items, and which bank feeds each core.

use std::collections::HashMap;

use vttc_kernels::Kernel;
use vttc_plan::{BufferId, Home, Per, Target};

use crate::{Planned, Schedule};

/// Products go on round the cores from where the last one ended, which evens out the streams. The other commands of a
/// stage do likewise among themselves, from core 0, far from the hub.
pub(crate) fn deal_items(schedule: &mut Schedule, cores: u32) {
    // The traces share their streams, and only the widest is short of time to compute.
    let widest = &schedule.traces.last().expect("a trace").commands;
    let stages = widest.split_inclusive(|command| command.barrier);
    let own_cores: HashMap<BufferId, u32> = stages.flat_map(|stage| cores_of_their_own(stage, cores)).collect();
    for trace in &mut schedule.traces[1..] {
        let (mut next_band, mut next_item) = (0, 0);
        for command in &mut trace.commands {
            if let Kernel::Product { .. } = command.kernel {
                let weights = command.operands[1].buffer;
                let own = own_cores.get(&weights).copied();
                // The kernels are built for this home before `place` knows the offsets.
                let offsets = vec![0; own.unwrap_or(cores.min(command.items)) as usize];
                schedule.buffers[weights.0 as usize].home = Home::Streams { first_core: next_band, offsets };
                command.first_core = next_band;
                next_band = (next_band + own.unwrap_or(command.items)) % cores;
            } else {
                let rows = if command.per == Per::Step { 1 } else { trace.rows };
                command.first_core = next_item;
                next_item = (next_item + command.items * rows) % cores;
            }
            if command.barrier {
                next_item = 0;
            }
        }
    }
    schedule.traces[0].commands[0].first_core = cores - 1;
}

/// Going round can give one core a dear band on top of its share of cheap ones. If the stage ends sooner when each
/// product has some cores to itself, this says how many, by the product's weights.
fn cores_of_their_own(stage: &[Planned], cores: u32) -> Vec<(BufferId, u32)> {
    let products: Vec<(&Planned, u64)> =
        stage.iter().filter_map(|command| Some((command, command.kernel.band_cost()?))).collect();
    let mut loads = vec![0; cores as usize];
    let bands = products.iter().flat_map(|&(command, cost)| std::iter::repeat_n(cost, command.items as usize));
    bands.enumerate().for_each(|(turn, cost)| loads[turn % cores as usize] += cost);
    let going_round = loads.into_iter().max().unwrap_or(0);

    let within = |limit: u64| {
        let needed = |&(command, cost): &(&Planned, u64)| {
            (cost <= limit)
                .then(|| (command.operands[1].buffer, u64::from(command.items).div_ceil(limit / cost) as u32))
        };
        let own: Vec<(BufferId, u32)> = products.iter().map(needed).collect::<Option<_>>()?;
        (own.iter().map(|(_, count)| count).sum::<u32>() <= cores).then_some(own)
    };
    // The costs are rough, so a small gain may be none.
    within(going_round - going_round / 8).filter(|_| products.len() > 1).unwrap_or_default()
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
