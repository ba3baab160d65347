//! `vttc completions`

use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Arguments {
    /// The shell to write them for
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(arguments: Arguments) -> Result<()> {
    // `generate` would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut super::Command::command(), "vttc", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
