//! A whole prompt by the emulator's clock.
//!
//! A wide step takes the emulator minutes, but its layers repeat. So only one stage of each kind is run, and the commands of the
//! others get no items. Experts need their router, so with those it is one layer of each kind.
//! Only attention depends on the depth, so it alone is run again at some later steps.

use std::collections::HashMap;

use anyhow::Result;
use vttc_ir::split_layer;
use vttc_kernels::ops::scheduler::Scheduler;
use vttc_plan::activations::MAX_TOKENS;
use vttc_plan::{Command, Kind, Manifest};

use super::emulated::routers;
use super::timeline::Timeline;

/// After so many wide steps, a narrow rest is timed as the least wide step. That errs by under 2%, and spares running every
/// layer deep in the context.
const MANY_STEPS: usize = 16;

/// Runs one step of so many rows from a depth on, with no items for the commands that are listed.
pub type RunStep<'a> = dyn FnMut(usize, usize, &[usize]) -> Result<Timeline> + 'a;

/// The stages of the widest trace, each named by its first command.
struct Stages<'m> {
    commands: HashMap<usize, &'m [Command]>,
    /// For each stage that is run, how many of a step's it stands for.
    repeats: HashMap<usize, u64>,
    /// Such as "2 kinds of layer".
    kinds: String,
}

impl<'m> Stages<'m> {
    fn of(manifest: &'m Manifest) -> Stages<'m> {
        let drafters_first = vttc_codegen_tt::first_drafter_command(manifest);
        let traces = manifest.traces.iter().scan(0, |next, trace| {
            let stages = trace.phases.iter().flat_map(|phase| phase.stages());
            Some(Vec::from_iter(stages.map(|stage| (std::mem::replace(next, *next + stage.len()), stage))))
        });
        let (mut models, mut drafters): (Vec<_>, Vec<_>) = traces.partition(|stages| stages[0].0 < drafters_first);
        let all = models.pop().expect("a plan has traces");
        let layer_of = |stage: &'m [Command]| split_layer(&stage[0].name).0;
        let scheduling = (0..manifest.scheduling_commands()).map(|command| (command, 1));
        let (mut repeats, mut kinds) =
            (scheduling.collect::<HashMap<usize, u64>>(), Vec::<&[(usize, &[Command])]>::new());
        let by_layer = routers(manifest).next().is_some();
        for run in all.chunk_by(|a, b| by_layer && layer_of(a.1) == layer_of(b.1)) {
            let work = |run: &[(usize, &'m [Command])]| -> Vec<_> {
                let commands = run.iter().flat_map(|stage| stage.1);
                commands
                    .map(|command| (split_layer(&command.name).1, command.work, command.items, command.barrier))
                    .collect()
            };
            let known = kinds.iter().copied().find(|known| work(known) == work(run));
            kinds.extend(known.is_none().then_some(run));
            known.unwrap_or(run).iter().for_each(|stage| *repeats.entry(stage.0).or_default() += 1);
        }
        let count = kinds.iter().filter(|run| layer_of(run[0].1).is_some()).count();
        let kinds = format!("{count} kinds of {}", if by_layer { "layer" } else { "stage" });
        // A drafter's step follows each of the model's, and all its stages are run.
        repeats.extend(drafters.iter().flatten().map(|stage| (stage.0, 1)));
        Stages { commands: all.iter().copied().chain(drafters.pop().unwrap_or_default()).collect(), repeats, kinds }
    }

    /// The commands of all stages but those that stand for others and are `wanted`.
    fn idle(&self, wanted: &dyn Fn(usize) -> bool) -> Vec<usize> {
        let idle = self.commands.iter().filter(|&(&first, _)| !(self.repeats.contains_key(&first) && wanted(first)));
        idle.flat_map(|(&first, stage)| first..first + stage.len()).collect()
    }
}

pub struct PromptTime {
    pub clocks: f64,
    /// Says what was run, unless all was.
    pub method: Option<String>,
    pub first_step: Timeline,
}

/// At a step between those that were timed, by a straight line.
fn interpolate(known: &[(usize, f64)], step: usize) -> f64 {
    let after = known.partition_point(|&(at, _)| at < step);
    let ((from, low), (to, high)) = (known[after.saturating_sub(1)], known[after]);
    low + (high - low) * (step - from) as f64 / (to - from).max(1) as f64
}

/// `can_idle` tells whether the plan says where its counts of items are.
pub fn time(
    manifest: &Manifest,
    [depth, tokens]: [usize; 2],
    [is_whole, can_idle]: [bool; 2],
    run: &mut RunStep,
) -> Result<PromptTime> {
    let (stages, widest) = (Stages::of(manifest), manifest.most_rows().max(1) as usize);
    let narrow =
        manifest.traces.iter().map(|trace| trace.rows).filter(|&rows| rows <= MAX_TOKENS).fold(1, u32::max) as usize;
    let (mut steps, mut done) = (Vec::new(), 0);
    while done < tokens {
        let (rest, least_wide) = (tokens - done, Scheduler::MOST_FOR_NARROW_STEPS as usize + 1);
        let rows = match rest < least_wide {
            true if !is_whole && widest > narrow && steps.len() >= MANY_STEPS => least_wide,
            true => rest.min(narrow),
            false => rest.min(widest),
        };
        steps.push([depth + done, rows]);
        done += rows;
    }
    let phases = manifest.traces.iter().flat_map(|trace| &trace.phases);
    let always_runs: Vec<bool> =
        phases.flat_map(|phase| phase.commands.iter().map(|_| phase.needs.is_none())).collect();
    let (last, in_body) = (steps.len() - 1, |first: usize| always_runs[first]);
    // A product that takes its weights from the rings cannot be left out.
    let is_sampled = |step: usize| !is_whole && can_idle && steps[step][1] > MAX_TOKENS as usize;
    let attends = |first: usize| {
        let mut accesses =
            stages.commands.get(&first).into_iter().flat_map(|stage| stage.iter()).flat_map(|it| &it.operands);
        accesses.any(|access| {
            !access.writes() && matches!(manifest.buffer(access.buffer).kind, Kind::KvCache | Kind::State)
        })
    };
    // The clocks of a step's body, of the attention among those, and of its head.
    let mut timelines = Vec::new();
    let mut time = |step: usize, wanted: &dyn Fn(usize) -> bool| -> Result<[f64; 3]> {
        let [depth, rows] = steps[step];
        let idle = if is_sampled(step) { stages.idle(&|first| !in_body(first) || wanted(first)) } else { Vec::new() };
        let mut timeline = run(depth, rows, &idle)?;
        timeline.repeats = is_sampled(step).then(|| stages.repeats.clone());
        let parts: [&dyn Fn(usize) -> bool; 3] = [&in_body, &attends, &|first| !in_body(first)];
        let clocks = parts.map(|part| timeline.clocks(manifest, part) as f64);
        timelines.push(timeline);
        Ok(clocks)
    };

    // The steps before the last few are alike, but for their depth. A window stops growing within the first few.
    let alike = steps[..last].partition_point(|step| step[1] == steps[0][1]);
    let mut probes: Vec<usize> = if is_whole { (0..alike).collect() } else { vec![0, 2, alike.saturating_sub(1)] };
    probes.retain(|&step| step < alike);
    probes.extend(alike..last);
    probes.sort();
    probes.dedup();
    let (mut known, mut rest) = (Vec::new(), 0.0);
    for step in probes {
        let only_attends = step > 0 && is_sampled(step);
        let [body, attention, _] = time(step, &|first| !only_attends || attends(first))?;
        rest = if only_attends { rest } else { body - attention };
        known.push((step, rest + attention));
    }
    let [body, _, head] = time(last, &|_| true)?;
    let clocks = (0..last).map(|step| interpolate(&known, step)).sum::<f64>() + body + head;
    let timed = format!("{} of its {} steps", known.len() + 1, steps.len());
    let method = match is_sampled(0) {
        true => Some(format!("from one of each of {} in {timed}", stages.kinds)),
        false => (known.len() < last).then(|| format!("from {timed}")),
    };
    Ok(PromptTime { clocks, method, first_step: timelines.swap_remove(0) })
}
