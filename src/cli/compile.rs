//! `vttc compile`

use std::path::PathBuf;

use anyhow::Result;

use super::arguments::CompileArguments;
use crate::Plan;
use crate::progress::note;
use crate::units::gigabytes;

#[derive(clap::Args)]
pub struct Arguments {
    /// A GGUF file, a safetensors folder or hf:OWNER/REPO[/FILE]
    model: PathBuf,
    /// Where to write the plan
    #[arg(short, long, value_name = "PLAN")]
    output: PathBuf,
    #[command(flatten)]
    options: CompileArguments,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let plan = Plan::compile(&arguments.model, &arguments.options.options())?;
    plan.save(&arguments.output)?;
    let report = plan.report()?;
    note(format_args!(
        "wrote {}: {} of a {}'s DRAM, with a context of {}",
        arguments.output.display(),
        gigabytes(report.dram_bytes()),
        report.target_name(),
        report.context()
    ));
    Ok(())
}
