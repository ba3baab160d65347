//! Decides which core takes which items, and which bank feeds each core.

use vttc_kernels::Kernel;
use vttc_plan::{Buffer, Home, Per, Target};

use crate::{Planned, Schedule};

/// How much more it matters that the banks' streams are even than that the cores' are.
const BANK_WEIGHT: f64 = 8.0;

/// A product's items go where its weights are. The other commands of a stage go round the cores one after the other,
/// from core 0, far from the hub.
pub(crate) fn deal_items(schedule: &mut Schedule, target: Target, cores: u32) {
    // The traces share their streams, and only the widest is short of time to compute.
    let mut streams = Streams { banks: banks(target, cores), bytes: vec![0; cores as usize] };
    for stage in schedule.traces.last().expect("a trace").commands.split_inclusive(|command| command.barrier) {
        let products = stage.iter().filter_map(|command| Some((command, command.kernel.band_cost()?)));
        streams.deal(&products.collect::<Vec<_>>(), &mut schedule.buffers);
    }
    for trace in &mut schedule.traces[1..] {
        let mut next = 0;
        for command in &mut trace.commands {
            match (&command.kernel, &schedule.buffers[command.operands[1].buffer.0 as usize].home) {
                (Kernel::Product { .. }, Home::Streams { first_core, .. }) => command.first_core = *first_core,
                _ => {
                    let rows = if command.per == Per::Step { 1 } else { trace.rows };
                    (command.first_core, next) = (next, (next + command.items * rows) % cores);
                }
            }
            if command.barrier {
                next = 0;
            }
        }
    }
    schedule.traces[0].commands[0].first_core = cores - 1;
}

/// Each core's bank, and the bytes of weights that it has so far.
struct Streams {
    banks: Vec<u32>,
    bytes: Vec<u64>,
}

impl Streams {
    /// Gives the weights of a stage's products, which come with their costs, their cores. Each goes on from where the
    /// one before ended.
    fn deal(&mut self, products: &[(&Planned, u64)], buffers: &mut [Buffer]) {
        if products.is_empty() {
            return;
        }
        let cores = self.bytes.len() as u32;
        let own = cores_of_their_own(products, cores);
        let (mut more, mut places, mut next) = (vec![0; cores as usize], Vec::new(), 0);
        for (index, (command, _)) in products.iter().enumerate() {
            let (weights, own) = (command.operands[1].buffer.0 as usize, own.as_ref().map(|own| own[index]));
            let spread = own.unwrap_or(cores.min(command.items));
            for turn in 0..spread {
                more[((next + turn) % cores) as usize] +=
                    u64::from((command.items - turn).div_ceil(spread)) * u64::from(buffers[weights].record_bytes);
            }
            places.push((weights, next, spread));
            next = (next + own.unwrap_or(command.items)) % cores;
        }
        let start = self.evenest_start(&more);
        more.rotate_right(start as usize);
        self.bytes.iter_mut().zip(more).for_each(|(bytes, more)| *bytes += more);
        for (weights, place, spread) in places {
            // The kernels are built for this home before `place` knows the offsets.
            let offsets = vec![0; spread as usize];
            buffers[weights].home = Home::Streams { first_core: (start + place) % cores, offsets };
        }
    }

    /// The core from which these bytes fall most on the cores and the banks that have least. The fullest bank sets
    /// the pace of decoding.
    fn evenest_start(&self, more: &[u64]) -> u32 {
        let mut by_bank = [(0.0, 0.0); 8];
        for (&bank, &bytes) in self.banks.iter().zip(&self.bytes) {
            by_bank[bank as usize] = (by_bank[bank as usize].0 + bytes as f64, by_bank[bank as usize].1 + 1.0);
        }
        let fullness = |(&bank, &bytes): (&u32, &u64)| {
            bytes as f64 + BANK_WEIGHT * by_bank[bank as usize].0 / by_bank[bank as usize].1
        };
        let twice: Vec<f64> = self.banks.iter().zip(&self.bytes).map(fullness).collect::<Vec<_>>().repeat(2);
        let overlaps = twice
            .windows(more.len())
            .map(|run| run.iter().zip(more).map(|(full, &more)| full * more as f64).sum::<f64>());
        (0..more.len() as u32).zip(overlaps).min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(start, _)| start)
    }
}

/// Going round can give one core a dear band on top of its share of cheap ones. If the stage ends sooner when each
/// product has some cores to itself, this says how many.
fn cores_of_their_own(products: &[(&Planned, u64)], cores: u32) -> Option<Vec<u32>> {
    let mut loads = vec![0; cores as usize];
    let bands = products.iter().flat_map(|&(command, cost)| std::iter::repeat_n(cost, command.items as usize));
    bands.enumerate().for_each(|(turn, cost)| loads[turn % cores as usize] += cost);
    let going_round = loads.into_iter().max().unwrap_or(0);

    // The costs are rough, so a small gain may be none.
    let limit = going_round - going_round / 8;
    let needed = |&(command, cost): &(&Planned, u64)| {
        (cost <= limit).then(|| u64::from(command.items).div_ceil(limit / cost) as u32)
    };
    products.iter().map(needed).collect::<Option<Vec<u32>>>().filter(|own| own.iter().sum::<u32>() <= cores)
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
