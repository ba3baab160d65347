//! Finds the most rows, and the longest context, with which a graph fits its card.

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

/// It may still be too large; see [`Memory::fits`].
pub struct Fitted {
    pub placed: Placed,
    pub routines: Routines,
    pub code: Code,
    pub largest_context: u32,
}

fn build(graph: &Graph, options: &ScheduleOptions) -> Result<(Placed, Routines), Error> {
    let schedule = vttc_passes::lower(graph, options)?;
    schedule::verify(&schedule)?;
    let sharding = vttc_passes::shard(&schedule);
    let routines = Routines::build(&schedule, &sharding);
    let placement = vttc_passes::place(&schedule, &sharding, routines.scratch_end());
    Ok((Placed { schedule, sharding, placement }, routines))
}

/// Halves the rows until their activations and their code leave enough of L1. `limit` is the model's longest context.
pub fn fit(graph: &Graph, asked: ScheduleOptions, wants_largest: bool, limit: u32) -> Result<Fitted, Error> {
    let with_fewer_rows = || fit(graph, ScheduleOptions { rows: asked.rows / 2, ..asked }, wants_largest, limit);
    let (mut placed, mut routines) = build(graph, &asked)?;
    let is_cramped = |ring: &L1Addr| u64::from(L1Layout::CODE) - ring.0 < LEAST_USEFUL_RING;
    if asked.rows > OCTET && placed.placement.rings.iter().any(is_cramped) {
        return with_fewer_rows();
    }
    let largest = largest_context(graph, asked, routines.scratch_end(), limit)?;
    if wants_largest && largest > 0 {
        (placed, routines) = build(graph, &ScheduleOptions { context: largest, ..asked })?;
    }
    let code = link::link(&placed, &routines);
    let has_room_for_code = 4 * code.words.len() <= L1Layout::MAX_CODE_BYTES as usize;
    if asked.rows > OCTET && !has_room_for_code {
        return with_fewer_rows();
    }
    // No context makes the code shorter.
    let largest_context = if has_room_for_code { largest } else { 0 };
    Ok(Fitted { placed, routines, code, largest_context })
}

/// The longest context with which the plan fits, in whole pages unless it is the model's limit. 0 if there is none.
fn largest_context(graph: &Graph, options: ScheduleOptions, scratch_end: L1Addr, limit: u32) -> Result<u32, Error> {
    let positions = |pages: u32| (pages * CacheLayout::PAGE as u32).min(limit);
    let fits = |pages: u32| -> Result<bool, Error> {
        let options = ScheduleOptions { context: positions(pages), ..options };
        let schedule = vttc_passes::lower(graph, &options)?;
        let placement = vttc_passes::place(&schedule, &vttc_passes::shard(&schedule), scratch_end);
        Ok(Memory::of(&placement, 0, 0).fits())
    };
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
