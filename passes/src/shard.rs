//! Decides which core takes which items, and which bank feeds each core.

use typed_index_collections::{TiVec, ti_vec};
use vttc_kernels::Route;
use vttc_plan::Target;

use crate::schedule::{BankId, BufferId, Command, CommandId, CoreId, Memory, Schedule, TraceId};

/// How much more it matters that the banks' streams are even than that the cores' are.
const BANK_WEIGHT: f64 = 8.0;

#[derive(Clone, Debug)]
pub struct Sharding {
    /// The bank that holds each core's stream.
    pub banks: TiVec<CoreId, BankId>,
    /// The cores of each command's items.
    pub deals: TiVec<CommandId, Deal>,
    /// For the weights that a product takes: the cores in whose streams their records lie.
    pub streamed: TiVec<BufferId, Option<Deal>>,
}

/// Items or records go in turn to `cores` consecutive cores from `first` on. Core 0 follows the last core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deal {
    pub first: CoreId,
    pub cores: u32,
}

impl Deal {
    /// Each core that gets any of `count` things, and how many. The chip has `all` cores.
    pub fn shares(self, count: u32, all: u32) -> impl Iterator<Item = (CoreId, u32)> {
        (0..self.cores.min(count))
            .map(move |turn| (CoreId((self.first.0 + turn) % all), (count - turn).div_ceil(self.cores)))
    }
}

/// A product's items go where its weights are. The other commands of a stage take the cores one after the other: from where
/// its products end, or else from core 0, which is far from the leader.
pub fn shard(schedule: &Schedule) -> Sharding {
    let cores = schedule.options.cores;
    let banks: TiVec<CoreId, BankId> = banks(schedule.options.target, cores).into_iter().map(BankId).collect();
    let streamed = deal_weights(schedule, &banks);
    let mut deals = TiVec::new();
    for (id, trace) in schedule.traces.iter_enumerated() {
        for stage in schedule.stages(id) {
            let end_of = |command: &Command| {
                let deal = streamed[command.streamed()?]?;
                Some((deal.first.0 + if deal.cores < cores { deal.cores } else { command.items().count }) % cores)
            };
            let mut next = stage.iter().rev().find_map(|&id| end_of(&schedule.commands[id])).unwrap_or(0);
            deals.extend(stage.iter().map(|&id| &schedule.commands[id]).map(|command| match command.streamed() {
                Some(weights) => streamed[weights].expect("all traces take the same weights"),
                // Its items read the banks that are near the cores of their numbers.
                None if command.kernel.as_expert_product().is_some() => Deal { first: CoreId(0), cores },
                // The last cores are the couriers.
                None if command.kernel.as_exchange().is_some() => {
                    Deal { first: CoreId(cores - command.items().count), cores }
                }
                None if needs_the_leader(schedule, command) => Deal { first: CoreId(cores - 1), cores },
                None => {
                    let (first, items) = (CoreId(next), command.items());
                    next = (next + items.count * items.per_row.map_or(1, |_| trace.rows)) % cores;
                    Deal { first, cores }
                }
            }));
        }
    }
    Sharding { banks, deals, streamed }
}

fn needs_the_leader(schedule: &Schedule, command: &Command) -> bool {
    let mut local = command.accesses.iter().filter(|access| access.operand.route == Route::Local);
    local.any(|access| schedule.buffers[access.buffer].memory == Memory::Leader)
}

/// A product, as far as the choice of its cores goes.
struct Load {
    weights: BufferId,
    items: u32,
    item_bytes: u64,
    item_cost: u64,
}

/// The traces share their streams. Of those that take them, only the widest is limited by computing, so its costs are balanced.
fn deal_weights(schedule: &Schedule, banks: &TiVec<CoreId, BankId>) -> TiVec<BufferId, Option<Deal>> {
    let load = |command: &Command| {
        let (weights, item_cost) = (command.streamed()?, command.kernel.as_product()?.relative_cost());
        let item_bytes = schedule.buffers[weights].record_bytes.into();
        Some(Load { weights, items: command.items().count, item_bytes, item_cost })
    };
    let mut streamed = ti_vec![None; schedule.buffers.len()];
    let is_narrow = |&trace: &TraceId| !schedule.traces[trace].is_wide();
    // A drafter's steps must load the banks evenly by themselves. The head that it may share has its cores already.
    for trace in schedule.model_traces().rfind(is_narrow).into_iter().chain(schedule.drafter_traces().rfind(is_narrow))
    {
        let mut streams = Streams { banks, bytes: ti_vec![0; banks.len()] };
        for stage in schedule.stages(trace) {
            let loads = stage.iter().filter_map(|&id| load(&schedule.commands[id]));
            let loads: Vec<Load> = loads.filter(|load| streamed[load.weights].is_none()).collect();
            if !loads.is_empty() {
                loads.iter().zip(streams.deal(&loads)).for_each(|(load, deal)| streamed[load.weights] = Some(deal));
            }
        }
    }
    streamed
}

struct Streams<'a> {
    banks: &'a TiVec<CoreId, BankId>,
    /// The weights that each core has so far.
    bytes: TiVec<CoreId, u64>,
}

impl Streams<'_> {
    /// Chooses the cores of a stage's products. Each product starts on the core after the previous product's last.
    fn deal(&mut self, loads: &[Load]) -> Vec<Deal> {
        let all = self.bytes.len() as u32;
        let own = cores_of_their_own(loads, all);
        let from = |start: u32| {
            loads.iter().enumerate().scan(start, |next, (index, load)| {
                let own = own.as_ref().map(|own| own[index]);
                let first = std::mem::replace(next, (*next + own.unwrap_or(load.items)) % all);
                Some(Deal { first: CoreId(first), cores: own.unwrap_or(all.min(load.items)) })
            })
        };
        let add = |bytes: &mut TiVec<CoreId, u64>, start: u32| {
            for (load, deal) in loads.iter().zip(from(start)) {
                deal.shares(load.items, all)
                    .for_each(|(core, items)| bytes[core] += u64::from(items) * load.item_bytes);
            }
        };
        let mut from_core_0 = ti_vec![0; all as usize];
        add(&mut from_core_0, 0);
        let start = self.evenest_start(&from_core_0.raw);
        add(&mut self.bytes, start);
        from(start).collect()
    }

    /// Finds the rotation of `more`, the bytes that each core would gain, that puts most of them on the emptiest cores
    /// and banks. The fullest bank sets the pace of decoding.
    fn evenest_start(&self, more: &[u64]) -> u32 {
        // The bytes of each bank, and its cores.
        let mut by_bank: TiVec<BankId, (f64, f64)> = ti_vec![(0.0, 0.0); Target::P150.banks() as usize];
        for (&bank, &bytes) in self.banks.iter().zip(&self.bytes) {
            by_bank[bank] = (by_bank[bank].0 + bytes as f64, by_bank[bank].1 + 1.0);
        }
        let fullness =
            |(&bank, &bytes): (&BankId, &u64)| bytes as f64 + BANK_WEIGHT * by_bank[bank].0 / by_bank[bank].1;
        let twice: Vec<f64> = self.banks.iter().zip(&self.bytes).map(fullness).collect::<Vec<_>>().repeat(2);
        let overlaps = twice
            .windows(more.len())
            .map(|run| run.iter().zip(more).map(|(full, &more)| full * more as f64).sum::<f64>());
        (0..more.len() as u32).zip(overlaps).min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(start, _)| start)
    }
}

/// If all products of a stage share all cores, one core may get a slow band besides its full share of quick ones, and the
/// others wait for it. Where the stage ends sooner if each product has some cores to itself, this says how many.
fn cores_of_their_own(loads: &[Load], cores: u32) -> Option<Vec<u32>> {
    let mut by_core = vec![0; cores as usize];
    let bands = loads.iter().flat_map(|load| std::iter::repeat_n(load.item_cost, load.items as usize));
    bands.enumerate().for_each(|(turn, cost)| by_core[turn % cores as usize] += cost);
    let if_shared = by_core.into_iter().max().unwrap_or(0);

    // The costs are rough, so a small gain may be none.
    let limit = if_shared - if_shared / 8;
    let needed =
        |load: &Load| (load.item_cost <= limit).then(|| u64::from(load.items).div_ceil(limit / load.item_cost) as u32);
    loads.iter().map(needed).collect::<Option<Vec<u32>>>().filter(|own| own.iter().sum::<u32>() <= cores)
}

/// Each core's bank.
///
/// NoC 0 carries a bank's data rightwards along the bank's own row. Banks 4 and up are left of all cores, and banks 0
/// to 3 are left of the last five columns. So the leftmost cores take the former. Banks 0 and 4 share a row, so bank 0
/// takes the rightmost cores, whose data never wraps around into the stretch that bank 4 uses.
fn banks(target: Target, cores: u32) -> Vec<u32> {
    let order: Vec<u32> = (4..target.banks()).chain([1, 2, 3, 0]).collect();
    let mut by_column: Vec<u32> = (0..cores).collect();
    by_column.sort_by_key(|core| core % Target::COLUMNS);
    let mut banks = vec![0; cores as usize];
    for (rank, core) in by_column.into_iter().enumerate() {
        banks[core as usize] = order[rank * order.len() / cores as usize];
    }
    banks
}
