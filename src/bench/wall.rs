//! Timing by the wall clock.

use std::time::Instant;

use anyhow::Result;
use vttc_engine::Monitor;
use vttc_runtime::{Engine, Job};

use super::{DECODE_TOKENS, Figures, Phase, ROUNDS, Settings};
use crate::device::DeviceName;

/// The median of this many runs counts. The simulator gets one, since its speed says nothing about a card's.
const REPEATS: usize = 5;

pub fn measure(mut engine: Engine, device: DeviceName, settings: &Settings, monitor: &dyn Monitor) -> Result<Figures> {
    let (basis, repeats) = if device == DeviceName::Simulator { ("simulated", 1) } else { ("measured", REPEATS) };
    let mut figures = Figures { device: device.to_string(), basis, ..Figures::default() };
    engine.set_eager(settings.eager);
    // Memory that was never written is all one page of zeros, which a CPU reads from its cache.
    if settings.depth > 0 && matches!(device, DeviceName::Host | DeviceName::PortableHost) {
        engine.scramble(0)?;
    }
    for &phase in &settings.phases {
        let jobs = settings.jobs(phase, engine.plan().manifest());
        let mut times = (0..repeats).map(|_| seconds(&mut engine, &jobs, monitor)).collect::<Result<Vec<f64>>>()?;
        times.sort_by(f64::total_cmp);
        let count = match phase {
            Phase::Prefill => settings.prompt_tokens(),
            Phase::Decode | Phase::Batch => DECODE_TOKENS * jobs.len(),
            Phase::Round => ROUNDS,
        };
        figures.note(phase, count as f64, times[repeats / 2]);
        if phase == Phase::Prefill {
            figures.first_token_s = Some(times[repeats / 2]);
        }
    }
    Ok(figures)
}

fn seconds(engine: &mut Engine, jobs: &[Job], monitor: &dyn Monitor) -> Result<f64> {
    let start = Instant::now();
    for job in jobs {
        engine.submit(job)?;
    }
    while !engine.is_idle() {
        monitor.check()?;
        engine.poll()?;
    }
    Ok(start.elapsed().as_secs_f64())
}
