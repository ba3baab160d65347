//! The static cost model of a decoding step at a short context. Its constants are fitted to the emulator.
//!
//! Stage by stage, the busiest core's clocks come from the length of the routines that it runs. DRAM meanwhile fills the
//! rings, and a stage lasts longer only if it needs weights that have not arrived.

use vttc_kernels::{Kernel, L1Layout};
use vttc_passes::{Placement, Planned, Schedule, ScheduleOptions};
use vttc_plan::tile::TILE_COLUMNS;
use vttc_plan::{Home, Kind, Target};

use crate::Routine;
use crate::link::Kernels;

/// Clocks for each word of a routine, with its stalls and its waits for the other units.
const CLOCKS_PER_WORD: f64 = 1.7;
/// The words of a product's routine that are outside its tile.
const PRODUCT_FRAME_WORDS: f64 = 60.0;
const BARRIER_CLOCKS: f64 = 1200.0;
/// A read from DRAM waits behind the streamers' requests.
const DRAM_READ_CLOCKS: f64 = 3000.0;
const BROADCAST_BYTES_PER_CLOCK: f64 = 30.0;
const DRAM_EFFICIENCY: f64 = 0.98;
/// The scheduler and the gather, before which the streamers are idle.
const STEP_CLOCKS: f64 = 20_000.0;

pub fn tokens_per_s(
    schedule: &Schedule,
    options: &ScheduleOptions,
    placement: &Placement,
    kernels: &Kernels,
    routines: &[Routine],
) -> f64 {
    let commands = &schedule.traces[1].commands;
    // The kernels' routines are the last ones.
    let words =
        kernels.used[1].iter().map(|kernel| routines[routines.len() - kernels.built.len() + kernel].words as f64);
    Target::CLOCK_HZ / step_clocks(schedule, options, placement, &commands.iter().zip(words).collect::<Vec<_>>())
}

/// The clocks of one item, and how many of the command's items have work at a short context.
fn item_cost(command: &Planned, words: f64, reads_dram: bool) -> (f64, u32) {
    let (once, latency) = (words * CLOCKS_PER_WORD, if reads_dram { DRAM_READ_CLOCKS } else { 0.0 });
    let clocks = match &command.kernel {
        Kernel::Product { product, .. } => {
            let tiles = if product.by_tile { 1.0 } else { (f64::from(product.columns) / TILE_COLUMNS as f64).ceil() };
            // A tail has a copy of the tile's code to itself.
            let copies = if product.columns as usize > TILE_COLUMNS
                && !(product.columns as usize).is_multiple_of(TILE_COLUMNS)
            {
                2.0
            } else {
                1.0
            };
            (words - PRODUCT_FRAME_WORDS) / copies * CLOCKS_PER_WORD * tiles + PRODUCT_FRAME_WORDS * CLOCKS_PER_WORD
        }
        Kernel::Attend(attend) => {
            // The conversions run once, and the rest for each query head.
            let group = (attend.op.heads / attend.op.kv_heads) as f64;
            return (once * (0.3 + 0.7 * group) + latency, attend.op.kv_heads as u32);
        }
        Kernel::DenseProduct(dense) => dense.columns.div_ceil(TILE_COLUMNS) as f64 * (once + latency),
        Kernel::Delta(_) => 3.0 * once + 3.0 * latency,
        Kernel::Terms(terms) => once + 50.0 * terms.tiles as f64,
        // These are mostly code that a greedy step skips.
        Kernel::Survey(_) | Kernel::Choose(_) => once.min(5000.0),
        _ => once + latency,
    };
    (clocks, command.items)
}

fn step_clocks(
    schedule: &Schedule,
    options: &ScheduleOptions,
    placement: &Placement,
    commands: &[(&Planned, f64)],
) -> f64 {
    let cores = options.cores;
    let streamed: u64 = placement.streams.iter().map(|stream| stream.bytes).sum();
    let banks = 0..options.target.banks();
    let busiest_bank = banks
        .map(|bank| placement.streams.iter().filter(|stream| stream.bank == bank).map(|stream| stream.bytes).sum())
        .max();
    // The fullest bank sets the pace, and there may be fewer cores than banks.
    let share = busiest_bank
        .filter(|&bytes: &u64| bytes > 0)
        .map_or(1.0, |bytes| streamed as f64 / bytes as f64 / f64::from(options.target.banks()));
    let rate = options.target.bandwidth() / Target::CLOCK_HZ * DRAM_EFFICIENCY * share;
    let capacity = f64::from(L1Layout::CODE - placement.rings[1]) * f64::from(cores);

    let (mut total, mut in_rings) = (STEP_CLOCKS, 0.0);
    for stage in commands.split_inclusive(|(command, _)| command.barrier) {
        let (mut by_core, mut bytes, mut fixed) = (vec![0.0; cores as usize], 0.0, BARRIER_CLOCKS);
        for (command, words) in stage {
            let mut reads_dram = false;
            for access in &command.operands {
                let buffer = &schedule.buffers[access.buffer.0 as usize];
                let size = buffer.bytes() as f64;
                reads_dram |= buffer.home == Home::Banks;
                match (&command.kernel, buffer.kind) {
                    (Kernel::Gather { .. }, _) => {}
                    (_, Kind::Weight) => bytes += size,
                    // One of its two copies is read and written.
                    (Kernel::Conv { .. } | Kernel::Delta(_), Kind::State) => bytes += size / f64::from(options.slots),
                    _ if access.writes && buffer.home == Home::Everywhere => fixed += size / BROADCAST_BYTES_PER_CLOCK,
                    _ => {}
                }
            }
            let (clocks, items) = item_cost(command, *words, reads_dram);
            let spread = command.cores(&schedule.buffers, cores);
            for turn in 0..spread.min(items) {
                by_core[((command.first_core + turn) % cores) as usize] +=
                    clocks * f64::from((items - turn).div_ceil(spread));
            }
        }
        let clocks = by_core.into_iter().fold((bytes - in_rings) / rate, f64::max) + fixed;
        in_rings = (in_rings + clocks * rate - bytes).min(capacity);
        total += clocks;
    }
    total
}
