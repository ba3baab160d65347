//! `vttc bench`

use std::io::Write;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::Serialize;
use vttc_runtime::{Engine, Job};

use super::arguments::{DeviceArguments, PlanArguments};
use crate::interrupt;

const DECODE_TOKENS: usize = 64;
const PREFILL_TOKENS: usize = 128;
/// The median of this many runs counts.
const REPEATS: usize = 5;

#[derive(clap::Args)]
pub struct Arguments {
    /// The position to start at
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Step the commands one at a time from the host
    #[arg(long)]
    eager: bool,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArguments,
    #[command(flatten)]
    plan: PlanArguments,
}

#[derive(Serialize)]
struct Figures {
    device: String,
    decode_tokens_per_s: f64,
    prefill_tokens_per_s: f64,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let (plan, depth) = (arguments.plan.open()?.into_plan()?, arguments.depth as usize);
    let context = plan.manifest().context as usize;
    ensure!(
        depth + PREFILL_TOKENS <= context,
        "a depth of {depth} needs --ctx {} or more, and the plan has {context}",
        depth + PREFILL_TOKENS
    );
    let mut engine = arguments.device.load(plan)?;
    engine.set_eager(arguments.eager);
    let figures = Figures {
        device: arguments.device.device.to_string(),
        decode_tokens_per_s: DECODE_TOKENS as f64 / seconds(&mut engine, depth, 1, DECODE_TOKENS)?,
        prefill_tokens_per_s: PREFILL_TOKENS as f64 / seconds(&mut engine, depth, PREFILL_TOKENS, 1)?,
    };
    let Figures { device, decode_tokens_per_s: decode, prefill_tokens_per_s: prefill } = &figures;
    let text = format!("measured on {device}: decode {decode:.1} tokens/s, prefill {prefill:.1} tokens/s");
    Ok(writeln!(std::io::stdout(), "{}", if arguments.json { serde_json::to_string(&figures)? } else { text })?)
}

fn seconds(engine: &mut Engine, depth: usize, prompt: usize, tokens: usize) -> Result<f64> {
    let size = engine.plan().manifest().vocabulary_size;
    let mut job = Job::new((0..(depth + prompt) as u32).map(|index| index.wrapping_mul(7919) % size).collect(), tokens);
    job.skip = depth;
    let mut times = Vec::new();
    for _ in 0..REPEATS {
        let start = Instant::now();
        engine.submit(&job)?;
        while !engine.is_idle() {
            interrupt::check()?;
            engine.poll()?;
        }
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[REPEATS / 2].as_secs_f64())
}
