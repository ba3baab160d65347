//! `vttc upgrade`

use std::path::PathBuf;

use anyhow::{Context, Result};
use vttc_engine::Monitor;
use vttc_plan::{Plan, VERSION};

use crate::upgrade;

#[derive(clap::Args)]
pub struct Arguments {
    /// A plan of any earlier release
    plan: PathBuf,
    /// Where to write the new plan, which may be in the old one's place
    #[arg(short, long, value_name = "PLAN")]
    output: PathBuf,
}

pub fn run(Arguments { plan, output }: Arguments, monitor: &dyn Monitor) -> Result<()> {
    let name = || plan.display().to_string();
    let old = vttc_plan::check(Plan::open(&plan).with_context(name)?).with_context(name)?;
    upgrade::save(&old, &output, monitor)?;
    monitor.note(format_args!("wrote {} in format {VERSION}, from format {}", output.display(), old.version()));
    Ok(())
}
