//! Times two plans on a card and on the emulator. Their weights are never written, since only the time counts.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;
use vttc_codegen_tt::Options;
use vttc_emulator::{CLOCKS_PER_SECOND, Emulator, Mode};
use vttc_engine::Monitor;
use vttc_plan::{CheckedPlan, Home, Place, Plan};
use vttc_runtime::chip::Chip;
use vttc_runtime::{Device, Engine, Job};

use super::graphs;
use super::shared::Shared;
use super::sketch::Sketch;

#[derive(Serialize)]
pub struct Measurement {
    pub name: String,
    pub unit: &'static str,
    /// Only a card has a clock to measure by.
    pub measured: Option<f64>,
    pub emulated: f64,
}

const CHAIN: usize = 48;
/// A "card" that is slower than this at a barrier is a simulator behind the driver, and gets short runs.
const SLOWEST_BARRIER_SECONDS: f64 = 100e-6;
/// Rows and columns of the streamed matrix, which then has 283 MB or 2 MB.
const LARGE: (usize, usize) = (120 * 128, 32768);
const SMALL: (usize, usize) = (120 * 32, 1024);
pub const MANY_STEPS: usize = 60;

fn plan(sketch: Sketch, options: &Options) -> Result<Arc<CheckedPlan>> {
    Ok(Arc::new(vttc_plan::check(Plan::without_data(sketch.compile(options)?.sections))?))
}

/// Loads a plan with zeros for its vectors. Whatever a Q4_K matrix holds, its products are then finite.
fn load(plan: &Arc<CheckedPlan>, mut chip: Shared) -> Result<Engine> {
    let manifest = plan.manifest();
    let constants = manifest.buffers.iter().filter(|buffer| buffer.data.is_some() && buffer.home == Home::Banks);
    for (place, address, bytes) in constants.flat_map(|buffer| manifest.ranges(buffer)) {
        if let Place::Bank(bank) = place {
            chip.write(chip.topology().banks[bank as usize].noc0, address, &vec![0; bytes as usize])?;
        }
    }
    Ok(Engine::load(plan.clone(), Device::Chip(Box::new(chip)), &mut |_| Ok(()))?)
}

/// The mean time from one token to the next, by a clock that gives seconds.
pub fn step_seconds(engine: &mut Engine, steps: usize, clock: &dyn Fn() -> f64, monitor: &dyn Monitor) -> Result<f64> {
    engine.submit(&Job::new(vec![0], steps + 1))?;
    let mut arrivals = Vec::new();
    while !engine.is_idle() {
        monitor.check()?;
        let tokens = engine.poll()?.len();
        arrivals.extend(std::iter::repeat_n(clock(), tokens));
    }
    Ok((arrivals[arrivals.len() - 1] - arrivals[0]) / steps as f64)
}

fn emulated(plan: &Arc<CheckedPlan>, monitor: &dyn Monitor) -> Result<f64> {
    let banks = plan.manifest().target.banks() as usize;
    let options = vttc_emulator::Options { banks, mode: Mode::TimingOnly, ..Default::default() };
    let chip = Shared::new(Box::new(Emulator::new(options)));
    step_seconds(&mut load(plan, chip.clone())?, 1, &|| chip.clocks() as f64 / CLOCKS_PER_SECOND, monitor)
}

pub fn measure(options: &Options, chip: Shared, monitor: &dyn Monitor) -> Result<Vec<Measurement>> {
    let start = Instant::now();
    let wall = || start.elapsed().as_secs_f64();

    let chain = plan(graphs::chain(CHAIN), options)?;
    let decoding = chain.manifest().traces.iter().take(2).flat_map(vttc_plan::Trace::commands);
    let stages = decoding.filter(|command| command.barrier).count() as f64;
    let (mut chain_seconds, mut is_slow) = (None, false);
    if chip.is_card() {
        let mut engine = load(&chain, chip.clone())?;
        let trial = step_seconds(&mut engine, 1, &wall, monitor)?;
        is_slow = trial > SLOWEST_BARRIER_SECONDS * stages;
        chain_seconds = Some(if is_slow { trial } else { step_seconds(&mut engine, MANY_STEPS, &wall, monitor)? });
    }

    let ((rows, columns), steps) = if is_slow { (SMALL, 1) } else { (LARGE, MANY_STEPS) };
    let stream = plan(graphs::stream(rows, columns), options)?;
    let bytes: u64 = stream.manifest().streams.iter().map(vttc_plan::Stream::bytes).sum();
    let stream_seconds =
        chip.is_card().then(|| step_seconds(&mut load(&stream, chip)?, steps, &wall, monitor)).transpose()?;

    let (rate, each) = (|seconds: f64| bytes as f64 / seconds / 1e9, |seconds: f64| seconds / stages * 1e6);
    Ok(vec![
        Measurement {
            name: format!("DRAM bandwidth, in a step that streams {}", crate::units::gigabytes(bytes)),
            unit: "GB/s",
            measured: stream_seconds.map(rate),
            emulated: rate(emulated(&stream, monitor)?),
        },
        Measurement {
            name: format!("barrier of {} cores, with a small op", options.cores),
            unit: "µs",
            measured: chain_seconds.map(each),
            emulated: each(emulated(&chain, monitor)?),
        },
    ])
}
