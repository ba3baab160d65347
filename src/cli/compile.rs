//! `vttc compile`

use std::path::PathBuf;

use anyhow::Result;
use vttc_engine::Monitor;

use super::arguments::CompileArguments;
use super::template;
use crate::Report;
use crate::compile::Compilation;
use crate::open::Input;
use crate::report::cards;
use crate::units::gigabytes;

#[derive(clap::Args)]
pub struct Arguments {
    /// A GGUF file, a safetensors folder or hf:OWNER/REPO[/FILE|:QUANT]
    model: PathBuf,
    /// Where to write the plan
    #[arg(short, long, value_name = "PLAN")]
    output: PathBuf,
    #[command(flatten)]
    options: CompileArguments,
}

pub fn run(arguments: Arguments, monitor: &dyn Monitor) -> Result<()> {
    let options = arguments.options.options();
    let compilation =
        Compilation::new(&arguments.model, options.for_compiler(), monitor)?.drafting(&options, monitor)?;
    compilation.ensure_fits()?;
    let compilation = compilation.downloaded(monitor)?.unwrap_or(compilation);
    compilation.save(&arguments.output, monitor)?;
    if let Some(Err(error)) = compilation.model.vocabulary.chat_template.as_deref().map(template::check) {
        monitor.note(format_args!("warning: {error}; the plan takes only plain prompts"));
    }
    let input = Input::Model(Box::new(compilation));
    let report = Report::new(&input)?;
    monitor.note(format_args!(
        "wrote {}: {} of DRAM on {}, with a context of {}",
        arguments.output.display(),
        gigabytes(report.dram_bytes()),
        cards(&input.sections().manifest),
        report.context()
    ));
    Ok(())
}
