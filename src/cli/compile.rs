//! `vttc compile`

use std::path::PathBuf;

use anyhow::Result;

use super::arguments::CompileArguments;
use crate::compile::Compilation;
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
    let compilation = Compilation::new(&arguments.model, arguments.options.options())?;
    compilation.save(&arguments.output)?;
    let (manifest, memory) = (&compilation.compiled.sections.manifest, &compilation.compiled.notes.memory);
    note(format_args!(
        "wrote {}: {} of a {}'s DRAM, with a context of {}",
        arguments.output.display(),
        gigabytes(memory.bank_heights.iter().sum()),
        manifest.target.name(),
        manifest.context
    ));
    Ok(())
}
