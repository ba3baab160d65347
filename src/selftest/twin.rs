//! Runs a graph on a chip and on the host, and says where they first differ.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use vttc_check::probe::Probe;
use vttc_check::reference;
use vttc_codegen_tt::Options;
use vttc_engine::Monitor;
use vttc_plan::CheckedPlan;
use vttc_runtime::{Device, Engine, HostOptions, Job, Pause, Token};

use super::graphs::VOCABULARY;
use super::shared::Shared;
use super::sketch::Sketch;

/// With a context of 64, a step of 32 tokens, one of three, and one of one. The second token is drawn at random, to take in the whole sampler.
fn job(engine: &Engine) -> Job {
    let length = engine.plan().manifest().context - 29;
    let mut job = Job::new((1..=length).map(|index| index * 13 % VOCABULARY as u32).collect(), 2);
    (job.sampling.temperature, job.sampling.top_logprobs, job.sampling.seed) = (0.8, 4, [1, 2]);
    job
}

fn engines(plan: &Arc<CheckedPlan>, chip: Shared) -> Result<[Engine; 2]> {
    let mut host = HostOptions::default();
    host.threads = 1;
    let load = |device| Engine::load(plan.clone(), device, &mut |_| Ok(()));
    Ok([load(Device::Host(host))?, load(Device::Chip(Box::new(chip)))?])
}

fn same_tokens(host: &[Token], chip: &[Token]) -> Result<()> {
    ensure!(host == chip, "the chip gave {chip:?}, and the host {host:?}");
    Ok(())
}

/// Compares the tokens of a run that the host has no part in.
pub fn tokens(sketch: &Sketch, options: &Options, chip: Shared) -> Result<()> {
    let [mut host, mut chip] = engines(&sketch.plan(&sketch.compile(options)?)?, chip)?;
    same_tokens(&host.generate(&job(&host))?.0, &chip.generate(&job(&chip))?.0)
}

pub fn restarts(sketch: &Sketch, options: &Options, chip: Shared) -> Result<()> {
    let [mut host, mut chip] = engines(&sketch.plan(&sketch.compile(options)?)?, chip)?;
    let expected = host.generate(&job(&host))?.0;
    chip.scramble(f32::NAN.to_bits())?;
    same_tokens(&expected, &chip.generate(&job(&chip))?.0).context("over junk")?;
    chip.park()?;
    same_tokens(&expected, &chip.generate(&job(&chip))?.0).context("after parking")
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
    engine.submit(&job(engine))?;
    while !engine.is_idle() {
        monitor.check()?;
        tokens.extend(engine.poll_inspecting(&mut inspect)?.into_iter().filter_map(|update| update.token));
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
    same_tokens(&tokens, &chip.generate(&job(&chip))?.0).context("at full speed, though not when stepped")
}
