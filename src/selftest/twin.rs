//! Runs a graph on a chip and on the host, and says where they first differ.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use vttc_check::probe::Probe;
use vttc_check::reference;
use vttc_codegen_tt::Options;
use vttc_engine::Monitor;
use vttc_plan::CheckedPlan;
use vttc_runtime::{Device, Engine, HostOptions, Job, Pause, Ring, Token};

use super::graphs::VOCABULARY;
use super::shared::Shared;
use super::sketch::Sketch;

/// A prompt for a narrow step, and one for a wide step. Each has a token drawn at random, to take in the whole sampler.
fn jobs(engine: &Engine) -> [Job; 2] {
    [11, engine.plan().manifest().context - 29].map(|length| {
        let mut job = Job::new((0..length).map(|index| (length + index * 13) % VOCABULARY as u32).collect(), 2);
        (job.sampling.temperature, job.sampling.top_logprobs, job.sampling.seed) = (0.8, 4, [1, 2]);
        job
    })
}

fn generate(engine: &mut Engine) -> Result<Vec<Token>> {
    let [narrow, wide] = jobs(engine);
    Ok([engine.generate(&narrow)?.0, engine.generate(&wide)?.0].concat())
}

fn on_host(plan: &Arc<CheckedPlan>) -> Result<Engine> {
    let mut host = HostOptions::default();
    host.threads = 1;
    Ok(Engine::load(plan.clone(), Device::Host(host), &mut |_| Ok(()))?)
}

fn engines(plan: &Arc<CheckedPlan>, chip: Shared) -> Result<[Engine; 2]> {
    Ok([on_host(plan)?, Engine::load(plan.clone(), Device::Chip(Box::new(chip)), &mut |_| Ok(()))?])
}

fn same_tokens(host: &[Token], chip: &[Token]) -> Result<()> {
    ensure!(host == chip, "the chip gave {chip:?}, and the host {host:?}");
    Ok(())
}

/// Compares the tokens of a run that the host has no part in.
pub fn tokens(sketch: &Sketch, options: &Options, chip: Shared) -> Result<()> {
    let [mut host, mut chip] = engines(&sketch.plan(&sketch.compile(options)?)?, chip)?;
    same_tokens(&generate(&mut host)?, &generate(&mut chip)?)
}

pub fn tokens_on_ring(sketch: &Sketch, options: &Options, ring: Ring) -> Result<()> {
    let plan = sketch.plan(&sketch.compile(options)?)?;
    let expected = generate(&mut on_host(&plan)?)?;
    same_tokens(&expected, &generate(&mut Engine::load_on_ring(plan, ring, &mut |_| Ok(()))?)?)
}

pub fn restarts(sketch: &Sketch, options: &Options, chip: Shared) -> Result<()> {
    let [mut host, mut chip] = engines(&sketch.plan(&sketch.compile(options)?)?, chip)?;
    let expected = generate(&mut host)?;
    chip.scramble(f32::NAN.to_bits())?;
    same_tokens(&expected, &generate(&mut chip)?).context("over junk")?;
    chip.park()?;
    same_tokens(&expected, &generate(&mut chip)?).context("after parking")
}

/// One row of what a command wrote.
struct Written {
    command: usize,
    position: usize,
    values: Vec<f32>,
}

fn stepped(engine: &mut Engine, probe: &Probe, monitor: &dyn Monitor) -> Result<(Vec<Written>, Vec<Token>)> {
    let (mut written, mut tokens) = (Vec::new(), Vec::new());
    let mut inspect = |pause: &mut Pause| {
        let Some(output) = probe.output(pause) else { return Ok(()) };
        for place in probe.places(pause, &output)? {
            let values = output.read(pause, place)?;
            written.push(Written { command: pause.command, position: place.position, values });
        }
        Ok(())
    };
    engine.set_eager(true);
    for job in jobs(engine) {
        engine.submit(&job)?;
        while !engine.is_idle() {
            monitor.check()?;
            tokens.extend(engine.poll_inspecting(&mut inspect)?.into_iter().filter_map(|update| update.token));
        }
    }
    Ok((written, tokens))
}

/// Compares what every op writes, since a later rounding can hide a wrong bit. Then runs the chip again at full
/// speed, since an eager run hides races.
pub fn op_by_op(sketch: &Sketch, options: &Options, chip: Shared, monitor: &dyn Monitor) -> Result<()> {
    let compiled = sketch.compile(options)?;
    let plan = sketch.plan(&compiled)?;
    let [_, graph] = reference::graphs(&compiled.notes)?;
    let probe = Probe::new(plan.manifest(), &compiled.notes, &graph)?;
    let [mut host, mut chip] = engines(&plan, chip)?;
    let ((expected, tokens), (found, found_tokens)) =
        (stepped(&mut host, &probe, monitor)?, stepped(&mut chip, &probe, monitor)?);
    for (Written { command, position, values }, found) in expected.iter().zip(&found) {
        let pairs = || values.iter().zip(&found.values).enumerate().filter(|(_, (a, b))| a.to_bits() != b.to_bits());
        if let Some((index, (expected, found))) = pairs().next() {
            let name = plan.manifest().commands().nth(*command).map_or("", |command| &command.name);
            bail!(
                "command {command}, `{name}`, differs from the host in {} of {} values at position {position}; \
                 value {index} is {found:e}, not {expected:e}",
                pairs().count(),
                values.len()
            );
        }
    }
    ensure!(found.len() == expected.len(), "the chip wrote {} rows, and the host {}", found.len(), expected.len());
    same_tokens(&tokens, &found_tokens).context("in the sampler")?;
    chip.set_eager(false);
    same_tokens(&tokens, &generate(&mut chip)?).context("at full speed, though not when stepped")
}
