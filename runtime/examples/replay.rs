//! Replays a plan with nothing but the runtime: `replay PLAN DEVICE ID...`, where DEVICE is host, sim or tt:N.

use std::error::Error;
use std::sync::Arc;

use vttc_runtime::{Device, Engine, HostOptions, Job, Plan, check, chip};

const USAGE: &str = "usage: replay PLAN host|sim|tt:N ID...";

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, device, ids @ ..] = arguments.as_slice() else { return Err(USAGE.into()) };
    let prompt = ids.iter().map(|id| id.parse()).collect::<Result<Vec<u32>, _>>()?;

    let plan = Arc::new(check(Plan::open(path.as_ref())?)?);
    let device = match device.as_str() {
        "host" => Device::Host(HostOptions::default()),
        "sim" => Device::Chip(chip::open_simulator(plan.manifest().target.banks() as usize)?),
        card => Device::Chip(chip::open_card(card.strip_prefix("tt:").ok_or(USAGE)?.parse()?)?),
    };
    let mut engine = Engine::load(plan, device, &mut |_bytes_loaded| Ok(()))?;
    let (tokens, _) = engine.generate(&Job::new(prompt, 16))?;
    for token in tokens {
        println!("{} {}", token.id, token.logprob);
    }
    Ok(())
}
