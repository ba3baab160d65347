//! Finds the most rows, and the longest context, with which a graph fits its card.

use std::collections::HashMap;

use vttc_ir::Graph;
use vttc_kernels::{CacheLayout, Code, L1Layout};
use vttc_passes::schedule::{self, L1Addr};
use vttc_passes::{Placement, Schedule, ScheduleOptions, Sharding};
use vttc_plan::activations::OCTET;

use crate::link::{self, Routines};
use crate::{Error, Memory};

/// With less, the weights cannot be read far enough ahead.
const LEAST_USEFUL_RING: u64 = 64 << 10;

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
    let placement = vttc_passes::place(&schedule, &sharding, routines.scratch_end());
    Ok((Placed { schedule, sharding, placement }, routines))
}

fn is_cramped(placement: &Placement) -> bool {
    placement.rings.iter().any(|ring| u64::from(L1Layout::CODE) - ring.0 < LEAST_USEFUL_RING)
}

/// The next thing to try if L1 is too small for these options: half the rows, and at last smaller activations.
fn leaner(options: ScheduleOptions, placement: &Placement) -> Option<ScheduleOptions> {
    if options.rows > OCTET {
        is_cramped(placement).then_some(ScheduleOptions { rows: options.rows / 2, ..options })
    } else {
        let helps = placement.l1_shortfall > 0 && !options.packs_wide_rows;
        helps.then_some(ScheduleOptions { packs_wide_rows: true, ..options })
    }
}

/// What the routines take, for the options that have been tried. The context makes no difference to either.
#[derive(Default)]
struct Overheads {
    scratch_ends: HashMap<(u32, bool), L1Addr>,
    code_bytes: HashMap<(u32, bool), u32>,
}

fn key(options: &ScheduleOptions) -> (u32, bool) {
    (options.rows, options.packs_wide_rows)
}

/// Gives a step as many rows as L1 has room for, up to those asked. `limit` is the model's longest context.
pub fn fit(graph: &Graph, asked: ScheduleOptions, limit: u32) -> Result<Fitted, Error> {
    let (mut options, mut overheads) = (asked, Overheads::default());
    loop {
        let (placed, routines) = build(vttc_passes::lower(graph, &options)?)?;
        overheads.scratch_ends.insert(key(&options), routines.scratch_end());
        if let Some(next) = leaner(options, &placed.placement) {
            options = next;
            continue;
        }
        let code = link::link(&placed, &routines);
        overheads.code_bytes.insert(key(&options), code.bytes());
        let largest_context = largest_context(graph, asked, &mut overheads, limit)?;
        return Ok(Fitted { placed, routines, code, largest_context });
    }
}

/// Whether [`fit`] would find room, without building the routines again.
fn would_fit(graph: &Graph, options: ScheduleOptions, overheads: &mut Overheads) -> Result<bool, Error> {
    let schedule = vttc_passes::lower(graph, &options)?;
    let sharding = vttc_passes::shard(&schedule);
    let scratch_end = overheads.scratch_ends.entry(key(&options));
    let scratch_end = *scratch_end.or_insert_with(|| Routines::build(&schedule, &sharding).scratch_end());
    let placement = vttc_passes::place(&schedule, &sharding, scratch_end);
    if let Some(next) = leaner(options, &placement) {
        return would_fit(graph, next, overheads);
    }
    if !Memory::of(&placement, 0, 0).fits() {
        return Ok(false);
    }
    let placed = Placed { schedule, sharding, placement };
    let linked = || link::link(&placed, &Routines::build(&placed.schedule, &placed.sharding)).bytes();
    let code_bytes = *overheads.code_bytes.entry(key(&options)).or_insert_with(linked);
    Ok(Memory::of(&placed.placement, code_bytes, 0).fits())
}

/// The longest context with which the plan fits, in whole pages unless it is the model's limit. 0 if there is none.
fn largest_context(graph: &Graph, asked: ScheduleOptions, overheads: &mut Overheads, limit: u32) -> Result<u32, Error> {
    let positions = |pages: u32| (pages * CacheLayout::PAGE as u32).min(limit);
    let mut fits = |pages: u32| would_fit(graph, ScheduleOptions { context: positions(pages), ..asked }, overheads);
    let (mut fitting, mut failing) = (0, limit.div_ceil(CacheLayout::PAGE as u32));
    if fits(failing)? {
        return Ok(limit);
    }
    while failing - fitting > 1 {
        let middle = fitting.midpoint(failing);
        if fits(middle)? { fitting = middle } else { failing = middle }
    }
    Ok(positions(fitting))
}
