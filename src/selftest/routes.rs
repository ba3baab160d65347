//! Tests and times each route between several chips.

use std::time::Instant;

use anyhow::Result;
use vttc_codegen_tt::{Context, Options};
use vttc_emulator::{CLOCKS_PER_SECOND, Emulator, Mode};
use vttc_engine::Monitor;
use vttc_ir::CacheType;
use vttc_runtime::chip::Chip;
use vttc_runtime::{Engine, Ring, Route};

use super::shared::Shared;
use super::speed::{MANY_STEPS, step_seconds};
use super::{Check, Listener, Measurement, Outcome, Report, graphs, largest_plan, twin};

/// Opens all the chips, and joins them by a route.
pub type RingOpener<'a> = dyn Fn(Route) -> Result<Ring> + 'a;

const CHAIN: usize = 24;
const LOGITS: usize = 1 << 17;

/// `sample` is one of the chips, each of which has been opened once. A route that they lack is skipped.
pub fn run(
    device: String,
    (sample, chips): (Box<dyn Chip>, u32),
    open: &RingOpener,
    tell: &mut Listener,
    monitor: &dyn Monitor,
) -> Result<Report> {
    let (largest, is_card) = (largest_plan(sample.topology()), sample.is_card());
    drop(sample);
    // Twelve cores are as many couriers as there can be.
    let options = Options { chips, cores: 12, context: Context::Positions(160), ..largest };
    let (mut checks, mut measurements) = (Vec::new(), Vec::new());
    for (route, way) in [(Route::Ethernet, "by Ethernet"), (Route::Host, "through host memory")] {
        let missing = open(route).err();
        let mut check = |name: String, test: &mut dyn FnMut() -> Result<()>| {
            let (outcome, why) = match &missing {
                Some(why) => (Outcome::Skipped, Some(format!("{why:#}"))),
                None => test()
                    .map_or_else(|error| (Outcome::Failed, Some(format!("{error:#}"))), |()| (Outcome::Passed, None)),
            };
            monitor.check()?;
            checks.push(Check { name, outcome, why });
            anyhow::Ok(tell(&checks[checks.len() - 1])?)
        };
        let bits = |sketch| twin::tokens_on_ring(&sketch, &options, open(route)?);
        check(format!("short messages {way} give the host's bits"), &mut || bits(graphs::attention(CacheType::F16)))?;
        check(format!("long messages {way} give the host's bits"), &mut || bits(graphs::wide(32 * chips as usize)))?;
        check(format!("timing {way}"), &mut || {
            let cards = is_card.then_some(open);
            measurements.extend(measure((route, way), &Options { chips, ..largest }, cards, monitor)?);
            Ok(())
        })?;
    }
    let has = |outcome| checks.iter().any(|check| check.outcome == outcome);
    Ok(Report { device, passed: has(Outcome::Passed) && !has(Outcome::Failed), checks, measurements })
}

fn measure(
    (route, way): (Route, &str),
    options: &Options,
    cards: Option<&RingOpener>,
    monitor: &dyn Monitor,
) -> Result<Vec<Measurement>> {
    let start = Instant::now();
    let trials = [
        (format!("a small product and its exchange {way}"), graphs::products_in_a_row(CHAIN), CHAIN),
        (format!("a step that exchanges {LOGITS} logits {way}"), graphs::long_head(LOGITS), 1),
    ];
    let trial = |(name, sketch, count): (String, super::Sketch, usize)| {
        let plan = sketch.plan(&sketch.compile(options)?)?;
        let time = |ring: Ring, steps: usize, clock: &dyn Fn() -> f64| {
            let mut engine = Engine::load_on_ring(plan.clone(), ring, &mut |_| Ok(()))?;
            anyhow::Ok(1e6 * step_seconds(&mut engine, steps, clock, monitor)? / count as f64)
        };
        let measured =
            cards.map(|open| time(open(route)?, MANY_STEPS, &|| start.elapsed().as_secs_f64())).transpose()?;
        let banks = options.target.banks() as usize;
        let chip =
            Emulator::standing_for_all(vttc_emulator::Options { banks, mode: Mode::TimingOnly, ..Default::default() });
        let chip = Shared::new(Box::new(chip));
        let ring = Ring::new(vec![("chip 0".into(), Box::new(chip.clone()))], route)?;
        Ok(Measurement {
            name,
            unit: "µs",
            measured,
            emulated: time(ring, 1, &|| chip.clocks() as f64 / CLOCKS_PER_SECOND)?,
        })
    };
    trials.into_iter().map(trial).collect()
}
