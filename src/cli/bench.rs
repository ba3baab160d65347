//! `vttc bench`

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use vttc_engine::Monitor;

use super::arguments::DeviceArguments;
use super::plan::{PlanArguments, Purpose};
use crate::bench::{self, Phase, Settings};
use crate::device::DeviceName;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// The position to start at
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Time a whole prompt of so many tokens. On emu, only some layers at some depths are run
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    prompt: Option<u32>,
    /// On emu: run every layer of each step of that prompt, which takes far longer
    #[arg(long, requires = "prompt")]
    whole: bool,
    /// Time just this
    #[arg(long, value_name = "PHASE", ignore_case = true)]
    only: Option<Phase>,
    /// Have the device wait for the host after every command
    #[arg(long)]
    eager: bool,
    /// On emu: make every guessed parameter twice as bad, and take DRAM at 460 GB/s
    #[arg(long)]
    pessimistic: bool,
    /// On emu: write the first phase's timeline, for Perfetto
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArguments,
    #[command(flatten)]
    plan: PlanArguments,
}

pub fn run(arguments: Arguments, monitor: &dyn Monitor) -> Result<()> {
    let device = arguments.device.device;
    let (depth, prompt) = (arguments.depth as usize, arguments.prompt.map(|tokens| tokens as usize));
    let needed = depth + prompt.unwrap_or(0).max(bench::PREFILL_TOKENS);
    let purpose = Purpose::Timing { positions: needed.try_into().unwrap_or(u32::MAX) };
    let input = arguments.plan.open_for(purpose, device, monitor)?;
    let manifest = &input.sections().manifest;
    let (context, with) =
        (manifest.context, prompt.map_or(String::new(), |tokens| format!(" and a prompt of {tokens}")));
    ensure!(
        needed <= context as usize,
        "a depth of {depth}{with} needs --ctx {needed} or more, and the plan has {context}"
    );
    let usual = [Phase::Decode, Phase::Prefill].into_iter().chain((manifest.slots > 1).then_some(Phase::Batch));
    let usual = usual.chain((manifest.drafts > 0).then_some(Phase::Round));
    ensure!(
        arguments.only != Some(Phase::Round) || manifest.drafts > 0,
        "the plan has no drafts, and so no rounds; add --draft"
    );
    let phases = arguments.only.map_or_else(|| usual.collect(), |phase| vec![phase]);
    let settings = Settings {
        depth,
        prompt,
        whole: arguments.whole,
        eager: arguments.eager,
        route: arguments.device.chosen().route,
        phases,
    };

    let figures = if matches!(device, DeviceName::Emulator(_)) {
        let (figures, timeline) = bench::emulate(&input, &settings, arguments.pessimistic, monitor)?;
        if let Some(path) = &arguments.profile {
            output::replace_with(path, &arguments.plan.files(&input), monitor, timeline.to_trace_events(manifest))?;
        }
        figures
    } else {
        ensure!(arguments.profile.is_none() && !arguments.pessimistic, "--profile and --pessimistic need --device emu");
        bench::measure(arguments.device.load(input.into_plan(monitor)?, monitor)?, device, &settings, monitor)?
    };
    let text = if arguments.json { serde_json::to_string(&figures)? + "\n" } else { figures.to_string() };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
