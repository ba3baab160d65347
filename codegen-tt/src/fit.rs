//! Finds the most rows, and the longest context, with which a model fits its card.

use std::collections::HashMap;

use rayon::prelude::*;
use typed_index_collections::TiVec;
use vttc_ir::{Graph, Module, Precision, Type};
use vttc_kernels::{CacheLayout, Code};
use vttc_passes::schedule::{self, CommandId, L1Addr};
use vttc_passes::{Placement, Schedule, ScheduleOptions, Sharding};
use vttc_plan::Target;
use vttc_plan::abi::TOP_PANELS;
use vttc_plan::activations::{MAX_PANELS, OCTET};

use crate::link::{self, Routines};
use crate::{Error, Memory};

/// With less, the weights cannot be read far enough ahead.
const LEAST_USEFUL_RING: u64 = 64 << 10;

/// With fewer, folding the weights costs more than it saves.
const LEAST_PANELS: u32 = 2;

/// The width of a step is chosen for a prompt of this length.
const TYPICAL_PROMPT: u32 = 4096;
/// The fewest that take such a prompt in eight, six, five and four steps.
const WIDE_PANELS: [u32; 4] = [TOP_PANELS, 15, 18, MAX_PANELS];
/// In a core's L1. More activations leave no room for a wide product's scratch memory and the head's ring.
const MOST_ALIVE: u64 = 870 << 10;

/// Memory grows almost in a straight line with the context, so the search follows that line this often before it only halves.
const MOST_GUESSES: usize = 5;

/// A schedule with its side tables.
pub struct Placed {
    pub schedule: Schedule,
    pub sharding: Sharding,
    pub placement: Placement,
}

impl std::fmt::Display for Placed {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Placed { schedule, sharding, placement } = self;
        schedule::Text { schedule, sharding: Some(sharding), placement: Some(placement) }.fmt(out)
    }
}

/// It may still be too large; see [`Memory::fits`].
pub struct Fitted {
    pub placed: Placed,
    pub routines: Routines,
    pub code: Code,
    pub largest_context: u32,
}

pub fn build(schedule: Schedule) -> Result<(Placed, Routines), Error> {
    schedule::verify(&schedule)?;
    let sharding = vttc_passes::shard(&schedule);
    let routines = Routines::build(&schedule, &sharding);
    let placement = vttc_passes::place(&schedule, &sharding, &routines.scratch_ends());
    Ok((Placed { schedule, sharding, placement }, routines))
}

/// More panels share each fold, but leave less of L1 to the totals. Of up to those asked, these are the quickest that may fit.
fn quickest_panels(module: &Module, asked: ScheduleOptions) -> Result<u32, Error> {
    let tried = WIDE_PANELS.into_par_iter().filter(|&panels| panels <= asked.panels && asked.panels > TOP_PANELS);
    let times = tried.map(|panels| {
        let schedule = vttc_passes::lower(module, &ScheduleOptions { panels, ..asked })?;
        let may_fit = panels == TOP_PANELS || vttc_passes::most_alive_in_cores(&schedule) <= MOST_ALIVE;
        Ok(may_fit.then(|| (schedule.prompt_seconds(TYPICAL_PROMPT), panels)))
    });
    let times: Vec<Option<(f64, u32)>> = times.collect::<Result<_, Error>>()?;
    Ok(times.into_iter().flatten().min_by(|a, b| a.0.total_cmp(&b.0)).map_or(asked.panels, |(_, panels)| panels))
}

/// The next thing to try if L1 is too small for these options: fewer panels, half the rows, and at last smaller activations.
fn leaner(schedule: &Schedule, placement: &Placement) -> Option<ScheduleOptions> {
    let options = schedule.options;
    let room = placement.ring_end.0.saturating_sub(LEAST_USEFUL_RING);
    let highest = |is_wide: bool| {
        let traces = schedule.traces.iter().zip(&placement.l1_heights).filter(|(trace, _)| trace.is_wide() == is_wide);
        traces.map(|(_, &height)| height).max().unwrap_or(0)
    };
    let height = highest(true);
    if height > room {
        let in_proportion = (u64::from(options.panels) * room / height) as u32;
        let panels = WIDE_PANELS.into_iter().rfind(|&panels| panels < options.panels).unwrap_or(in_proportion);
        Some(ScheduleOptions { panels: if panels < LEAST_PANELS { 0 } else { panels }, ..options })
    } else if highest(false) <= room {
        None
    } else if options.rows > OCTET {
        Some(ScheduleOptions { rows: options.rows / 2, ..options })
    } else {
        let helps = placement.l1_shortfall > 0 && !options.packs_wide_rows;
        helps.then_some(ScheduleOptions { packs_wide_rows: true, ..options })
    }
}

/// What the routines take, for the options that have been tried. The context makes no difference to either.
#[derive(Default)]
struct Overheads {
    scratch_ends: HashMap<Key, TiVec<CommandId, L1Addr>>,
    code_bytes: HashMap<Key, u32>,
}

type Key = (u32, u32, bool);

fn key(options: &ScheduleOptions) -> Key {
    (options.rows, options.panels, options.packs_wide_rows)
}

/// The most panels that are of any use. A wide product needs bounded activations, and a core to multicast it.
pub fn useful_panels(graph: &Graph, cores: u32, chips: u32) -> u32 {
    let is_folded =
        |value| matches!(graph[value].ty, Type::Quantised { precision: Precision::Balanced | Precision::Fine, .. });
    // More rows would not fit the message that hands a step to other chips.
    let most = if chips == 1 { MAX_PANELS } else { TOP_PANELS };
    if cores > 1 && graph.values().any(is_folded) { most } else { 0 }
}

/// Gives a step as many rows as L1 has room for, up to those asked. The largest context is sought up to `limit`.
pub fn fit(module: &Module, asked: ScheduleOptions, limit: u32) -> Result<Fitted, Error> {
    let mut options = ScheduleOptions { panels: quickest_panels(module, asked)?, ..asked };
    let mut overheads = Overheads::default();
    loop {
        let (placed, routines) = build(vttc_passes::lower(module, &options)?)?;
        overheads.scratch_ends.insert(key(&options), routines.scratch_ends());
        if let Some(next) = leaner(&placed.schedule, &placed.placement) {
            options = next;
            continue;
        }
        let code = link::link(&placed, &routines);
        overheads.code_bytes.insert(key(&options), code.bytes());
        let largest_context =
            largest_context(module, ScheduleOptions { panels: options.panels, ..asked }, &mut overheads, limit)?;
        return Ok(Fitted { placed, routines, code, largest_context });
    }
}

/// The memory that [`fit`] would need, without building the routines again. If that is too much anyway, the code is left out.
fn would_need(module: &Module, options: ScheduleOptions, overheads: &mut Overheads) -> Result<Memory, Error> {
    let schedule = vttc_passes::lower(module, &options)?;
    let sharding = vttc_passes::shard(&schedule);
    let scratch_ends = overheads.scratch_ends.entry(key(&options));
    let scratch_ends = scratch_ends.or_insert_with(|| Routines::build(&schedule, &sharding).scratch_ends());
    let placement = vttc_passes::place(&schedule, &sharding, scratch_ends);
    if let Some(next) = leaner(&schedule, &placement) {
        return would_need(module, next, overheads);
    }
    let without_code = Memory::of(&placement, 0, 0);
    if !without_code.fits() {
        return Ok(without_code);
    }
    let placed = Placed { schedule, sharding, placement };
    let linked = || link::link(&placed, &Routines::build(&placed.schedule, &placed.sharding)).bytes();
    let code_bytes = *overheads.code_bytes.entry(key(&options)).or_insert_with(linked);
    Ok(Memory::of(&placed.placement, code_bytes, 0))
}

/// The longest context with which the plan fits, in whole pages unless it is the model's limit. 0 if there is none.
fn largest_context(
    module: &Module,
    asked: ScheduleOptions,
    overheads: &mut Overheads,
    limit: u32,
) -> Result<u32, Error> {
    let positions = |pages: u32| (pages * CacheLayout::PAGE as u32).min(limit);
    // Whether so many pages fit, and the point that they give on the curve of the fullest bank's bytes.
    let mut probe = |pages: u32| {
        let memory = would_need(module, ScheduleOptions { context: positions(pages), ..asked }, overheads)?;
        Ok::<_, Error>((memory.fits(), [f64::from(pages), memory.bank_heights.into_iter().fold(0, u64::max) as f64]))
    };
    let (mut fitting, mut failing) = (0, limit.div_ceil(CacheLayout::PAGE as u32));
    let Some((false, first)) = (limit > 0).then(|| probe(failing)).transpose()? else { return Ok(limit) };
    let mut points = vec![first];
    while failing - fitting > 1 {
        let pages = match points[..] {
            [.., [x0, y0], [x1, y1]] if points.len() <= MOST_GUESSES && y0 != y1 => {
                let full = x1 + (Target::BANK_BYTES as f64 - y1) * (x1 - x0) / (y1 - y0);
                (full as u32).clamp(fitting + 1, failing - 1)
            }
            _ => fitting.midpoint(failing),
        };
        let (fits, point) = probe(pages)?;
        if fits {
            fitting = pages
        } else {
            failing = pages
        }
        points.push(point);
    }
    Ok(positions(fitting))
}
