//! The static cost model of a decoding step at a short context. Its constants are fitted to the emulator.
//!
//! Stage by stage, the busiest core's clocks come from the length of the routines that it runs. DRAM meanwhile fills the
//! rings, and a stage lasts longer only if it needs weights that have not arrived.

use typed_index_collections::{TiVec, ti_vec};
use vttc_kernels::{ANNOUNCED_BYTES, Code, Timing};
use vttc_passes::schedule::{BankId, Command, Contents, CoreId, Memory, TraceId};
use vttc_passes::{Schedule, Stream};
use vttc_plan::Target;
use vttc_plan::experts::Mixture;

use crate::fit::Placed;
use crate::link::Routines;

/// Clocks for each word of a routine, with its stalls and its waits for the other units.
const CLOCKS_PER_WORD: f64 = 1.7;
const BARRIER_CLOCKS: f64 = 1200.0;
/// A read from DRAM waits behind the streamers' requests.
const DRAM_READ_CLOCKS: f64 = 3000.0;
const BROADCAST_BYTES_PER_CLOCK: f64 = 30.0;
const DRAM_EFFICIENCY: f64 = 0.98;
/// Of DRAM's rate, while the cores read experts.
const EXPERTS_EFFICIENCY: f64 = 0.8;
/// The scheduler and the gather, before which the streamers are idle.
const STEP_CLOCKS: f64 = 20_000.0;

/// With the rows of a round, the cores compute this many times as long as with a single row.
const ROUND_FACTOR: f64 = 1.6;

/// Of one step.
#[derive(Clone, Copy)]
pub struct Time {
    pub seconds: f64,
    /// Those of its stages that have an exchange. DRAM goes on filling the rings meanwhile.
    pub exchange_seconds: f64,
}

pub fn decoding(placed: &Placed, routines: &Routines, code: &Code) -> Time {
    time(placed, routines, code, placed.schedule.decode(), 1)
}

/// Of a round with all its drafts.
pub fn round_seconds(placed: &Placed, routines: &Routines, code: &Code) -> f64 {
    let (schedule, step) = (&placed.schedule, |trace, rows| time(placed, routines, code, trace, rows).seconds);
    let is_recurrent = schedule.buffers.iter().any(|buffer| buffer.contents == Contents::State);
    let draft = schedule.drafter_traces().next().map_or(0.0, |trace| step(trace, 1));
    step(schedule.decode(), schedule.options.round_rows(is_recurrent)) + f64::from(schedule.options.drafts) * draft
}

/// How many times as many experts a few rows read as one does, if they choose at random.
fn expert_spread(Mixture { experts, chosen, .. }: Mixture, rows: u32) -> f64 {
    let left_out = 1.0 - f64::from(chosen) / f64::from(experts);
    (0..rows).fold(0.0, |sum, _| 1.0 + left_out * sum)
}

/// `decode` is a trace of one row, from which a step of a few `rows` is estimated too.
fn time(placed: &Placed, routines: &Routines, code: &Code, decode: TraceId, rows: u32) -> Time {
    let Placed { schedule, sharding, placement } = placed;
    let (cores, rate) = (schedule.options.cores, dram_bytes_per_clock(placed));
    let capacity = (placement.ring_end.0 - placement.rings[decode].0) as f64 * f64::from(cores);

    let (mut total, mut exchanging, mut in_rings) = (STEP_CLOCKS, 0.0, 0.0);
    for stage in schedule.stages(decode) {
        let mut by_core: TiVec<CoreId, f64> = ti_vec![0.0; cores as usize];
        let (mut bytes, mut chosen, mut fixed) = (0.0, 0.0, BARRIER_CLOCKS);
        for &id in stage {
            let command = &schedule.commands[id];
            bytes += dram_bytes(schedule, command);
            let spread = command.kernel.reads_experts().map_or(1.0, |mixture| expert_spread(mixture, rows));
            chosen += spread * crate::notes::chosen_bytes(schedule, command) as f64;
            if let Some(sent) = schedule.broadcast(command) {
                let awaited = if command.kernel.is_pumped() { ANNOUNCED_BYTES.into() } else { u64::MAX };
                fixed += schedule.buffers[sent].bytes().min(awaited) as f64 / BROADCAST_BYTES_PER_CLOCK;
            }
            let reads_dram = command.accesses.iter().any(|access| {
                schedule.buffers[access.buffer].memory == Memory::Dram && sharding.streamed[access.buffer].is_none()
            });
            let cost = command.kernel.cost(Timing {
                words: routines.words(code, id) as f64,
                clocks_per_word: CLOCKS_PER_WORD,
                dram_wait: if reads_dram { DRAM_READ_CLOCKS } else { 0.0 },
            });
            for (core, items) in sharding.deals[id].shares(cost.busy_items.unwrap_or(command.items().count), cores) {
                by_core[core] += cost.item_clocks * f64::from(items) * if rows > 1 { ROUND_FACTOR } else { 1.0 };
            }
        }
        // Experts cannot be read ahead.
        let waits = ((bytes - in_rings).max(0.0) + chosen / EXPERTS_EFFICIENCY) / rate;
        let clocks = by_core.into_iter().fold(waits, f64::max) + fixed;
        in_rings = (in_rings + clocks * rate - bytes - chosen).min(capacity);
        total += clocks;
        if stage.iter().any(|&id| schedule.commands[id].kernel.as_exchange().is_some()) {
            exchanging += clocks;
        }
    }
    Time { seconds: total / Target::CLOCK_HZ, exchange_seconds: exchanging / Target::CLOCK_HZ }
}

/// The fullest bank sets the pace, and there may be fewer cores than banks.
fn dram_bytes_per_clock(Placed { schedule, sharding, placement }: &Placed) -> f64 {
    let target = schedule.options.target;
    let mut by_bank: TiVec<BankId, u64> = ti_vec![0; target.banks() as usize];
    sharding.banks.iter().zip(&placement.streams).for_each(|(&bank, stream)| by_bank[bank] += stream.bytes());
    let streamed: u64 = placement.streams.iter().map(Stream::bytes).sum();
    let fullest = by_bank.into_iter().max().filter(|&bytes| bytes > 0);
    let share = fullest.map_or(1.0, |bytes| streamed as f64 / bytes as f64 / f64::from(target.banks()));
    target.bandwidth() / Target::CLOCK_HZ * DRAM_EFFICIENCY * share
}

/// The weights and the recurrent state that a command moves for one row.
fn dram_bytes(schedule: &Schedule, command: &Command) -> f64 {
    let each = command.accesses.iter().map(|access| {
        let buffer = &schedule.buffers[access.buffer];
        match buffer.contents {
            Contents::Weight(_) if !access.operand.is_looked_up => {
                f64::from(access.extent.records()) * f64::from(buffer.record_bytes)
            }
            // One version is read and one written.
            Contents::State => 2.0 * buffer.bytes() as f64 / f64::from(access.extent.rows),
            _ => 0.0,
        }
    });
    each.sum()
}
