//! Finds the most rows, and the longest context, with which a graph fits its card.

use vttc_ir::Graph;
use vttc_kernels::{CacheLayout, L1Layout};
use vttc_passes::{Placement, Schedule, ScheduleOptions};
use vttc_plan::activations::OCTET;

use crate::link::{self, Kernels, Linked};
use crate::{Error, Memory};

/// With less, the weights cannot be read far enough ahead.
const LEAST_USEFUL_RING: u32 = 64 << 10;

/// It may still be too large; see [`Memory::fits`].
pub struct Fitted {
    pub options: ScheduleOptions,
    pub schedule: Schedule,
    pub placement: Placement,
    pub kernels: Kernels,
    pub linked: Linked,
    pub largest_context: u32,
}

/// Halves the rows until their activations and their code leave enough of L1. `limit` is the model's longest context.
pub fn fit(graph: &Graph, asked: ScheduleOptions, wants_largest: bool, limit: u32) -> Result<Fitted, Error> {
    let with_fewer_rows = || fit(graph, ScheduleOptions { rows: asked.rows / 2, ..asked }, wants_largest, limit);
    let build = |options: &ScheduleOptions| -> Result<(Schedule, Kernels, Placement), Error> {
        let mut schedule = vttc_passes::schedule(graph, options)?;
        let kernels = Kernels::build(&schedule, options);
        let placement = vttc_passes::place(&mut schedule, options, kernels.scratch_end());
        Ok((schedule, kernels, placement))
    };
    let (mut schedule, mut kernels, mut placement) = build(&asked)?;
    if asked.rows > OCTET && placement.rings.iter().any(|ring| L1Layout::CODE - ring < LEAST_USEFUL_RING) {
        return with_fewer_rows();
    }
    let (mut options, largest) = (asked, largest_context(graph, asked, kernels.scratch_end(), limit)?);
    if wants_largest && largest > 0 {
        options.context = largest;
        (schedule, kernels, placement) = build(&options)?;
    }
    let vocabulary = graph[graph.output().expect("logits")].ty.width();
    let linked = link::link(&mut schedule, &options, &placement, &kernels, vocabulary);
    let has_room_for_code = linked.code.len() <= L1Layout::MAX_CODE_BYTES as usize;
    if asked.rows > OCTET && !has_room_for_code {
        return with_fewer_rows();
    }
    // No context makes the code shorter.
    let largest_context = if has_room_for_code { largest } else { 0 };
    Ok(Fitted { options, schedule, placement, kernels, linked, largest_context })
}

/// The longest context with which the plan fits, in whole pages unless it is the model's limit. 0 if there is none.
fn largest_context(graph: &Graph, options: ScheduleOptions, scratch_end: u32, limit: u32) -> Result<u32, Error> {
    let positions = |pages: u32| (pages * CacheLayout::PAGE as u32).min(limit);
    let fits = |pages: u32| -> Result<bool, Error> {
        let options = ScheduleOptions { context: positions(pages), ..options };
        let placement = vttc_passes::place(&mut vttc_passes::schedule(graph, &options)?, &options, scratch_end);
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
