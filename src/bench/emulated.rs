//! Timing by the emulator's clock: one step of each phase, with no weights and no arithmetic.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use vttc_emulator::{CLOCKS_PER_SECOND, Emulator, Mode, Options, Parameters};
use vttc_engine::Monitor;
use vttc_plan::activations::MAX_TOKENS;
use vttc_plan::experts::ROUTER;
use vttc_plan::{CheckedPlan, Manifest, Plan, Work, abi};
use vttc_runtime::{Device, Engine, Ring, Route};

use super::prompt::{self, PromptTime};
use super::timeline::Timeline;
use super::{Figures, Phase, Settings};
use crate::open::Input;

/// What an eager run waits for the host at each command: a read and a write over PCIe. A guess.
const ROUND_TRIP_SECONDS: f64 = 2e-6;

/// Also returns the timeline of the first phase.
pub fn emulate(
    input: &Input,
    settings: &Settings,
    pessimistic: bool,
    monitor: &dyn Monitor,
) -> Result<(Figures, Timeline)> {
    if let Input::Model(compilation) = input {
        compilation.ensure_fits()?;
    }
    let plan = Arc::new(vttc_plan::check(Plan::without_data(input.sections().clone()))?);
    let manifest = plan.manifest();
    let roofline = input.notes()?.speed.roofline_tokens_per_s(manifest.target, settings.depth as u32);
    let mut figures = Figures {
        device: "emu".into(),
        basis: "emulated",
        roofline_tokens_per_s: Some(roofline),
        chips_method: (manifest.chips > 1).then(|| {
            let route = if settings.route == Route::Host { "through host memory" } else { "over two Ethernet links" };
            format!("one chip stands for all {}, and sends to itself {route}", manifest.chips)
        }),
        experts: routers(manifest).next().map(|_| "drawn at random"),
        ..Figures::default()
    };
    let widest = manifest.most_rows().max(1);
    // Unless a prompt is asked for, one step is timed. A wide one holds the usual prompt whole.
    let is_prompt = |phase| phase == Phase::Prefill && (settings.prompt.is_some() || widest > MAX_TOKENS);
    let mut timelines = Vec::new();
    monitor.defer_interrupts();
    for &phase in &settings.phases {
        if is_prompt(phase) {
            let PromptTime { clocks, method, first_step } =
                whole_prompt(input, manifest, settings, pessimistic, monitor)?;
            let (tokens, seconds) = (settings.prompt_tokens(), clocks / CLOCKS_PER_SECOND);
            (figures.prefill_tokens_per_s, figures.first_token_s) = (Some(tokens as f64 / seconds), Some(seconds));
            figures.steps.push(first_step.summary(phase, manifest));
            figures.prompt_method = method;
            timelines.push(first_step);
            continue;
        }
        let (timeline, round_trips) = one_step(&plan, settings, phase, pessimistic, monitor)?;
        let step = timeline.summary(phase, manifest);
        let rows = match phase {
            Phase::Decode | Phase::Round => 1,
            Phase::Prefill => widest,
            Phase::Batch => widest.min(MAX_TOKENS).min(manifest.slots),
        };
        let waits = round_trips as f64 * ROUND_TRIP_SECONDS * if pessimistic { 2.0 } else { 1.0 };
        figures.note(phase, rows.into(), step.clocks as f64 / CLOCKS_PER_SECOND + waits);
        figures.steps.push(step);
        timelines.push(timeline);
    }
    Ok((figures, timelines.swap_remove(0)))
}

/// The commands that choose experts. With no arithmetic, every row would get the same ones.
pub(super) fn routers(manifest: &Manifest) -> impl Iterator<Item = u32> {
    let is_router = |work: Work| matches!(work, Work::Lanes(index) if manifest.programs[index as usize].name == ROUTER);
    (0..).zip(manifest.commands()).filter(move |(_, command)| is_router(command.work)).map(|(index, _)| index)
}

fn whole_prompt(
    input: &Input,
    manifest: &Manifest,
    settings: &Settings,
    pessimistic: bool,
    monitor: &dyn Monitor,
) -> Result<PromptTime> {
    let item_counts = input.notes()?.item_counts.clone();
    let can_idle = item_counts.len() + 1 == manifest.commands().count();
    let mut run = |depth: usize, rows: usize, idle: &[usize]| {
        let mut sections = input.sections().clone();
        let words = sections.code.as_chunks_mut::<4>().0;
        for &command in idle {
            *words.get_mut(item_counts[command - 1]).context("the plan's notes do not match its code")? = [0; 4];
        }
        let plan = Arc::new(vttc_plan::check(Plan::without_data(sections))?);
        // The timeline ends with the start of the next step, which needs a position too.
        let depth = depth.min((manifest.context as usize).saturating_sub(rows + 2));
        let settings = Settings { depth, prompt: Some(rows), ..settings.clone() };
        Ok(one_step(&plan, &settings, Phase::Prefill, pessimistic, monitor)?.0)
    };
    prompt::time(manifest, [settings.depth, settings.prompt_tokens()], [settings.whole, can_idle], &mut run)
}

/// Also returns how often the step waited for the host.
fn one_step(
    plan: &Arc<CheckedPlan>,
    settings: &Settings,
    phase: Phase,
    pessimistic: bool,
    monitor: &dyn Monitor,
) -> Result<(Timeline, u64)> {
    let parameters = if pessimistic { Parameters::pessimistic() } else { Parameters::default() };
    let banks = plan.manifest().target.banks() as usize;
    let (options, is_alone) =
        (Options { banks, mode: Mode::TimingOnly, hostile_seed: None, parameters }, plan.manifest().chips == 1);
    let mut emulator = if is_alone { Emulator::new(options) } else { Emulator::standing_for_all(options) };
    let probe = emulator.watch(abi::COMMAND);
    emulator.pack_noise_during(routers(plan.manifest()));
    let mut engine = if is_alone {
        Engine::load(plan.clone(), Device::Chip(Box::new(emulator)), &mut |_| Ok(()))?
    } else {
        let ring = Ring::new(vec![("chip 0".into(), Box::new(emulator))], settings.route)?;
        Engine::load_on_ring(plan.clone(), ring, &mut |_| Ok(()))?
    };
    engine.set_eager(settings.eager);
    for mut job in settings.jobs(phase, plan.manifest()) {
        job.max_tokens += 1;
        engine.submit(&job)?;
    }
    let mut timeline = Timeline::new(plan.manifest());
    while !timeline.is_complete() {
        ensure!(!engine.is_idle(), "the plan halted before its second step");
        monitor.check()?;
        engine.poll()?;
        timeline.extend(probe.take_records());
    }
    Ok((timeline, engine.round_trips().saturating_sub(2)))
}
