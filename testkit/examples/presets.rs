//! Writes every preset as a GGUF file, for llama.cpp to answer.

use std::path::PathBuf;

use clap::Parser;
use vttc_testkit::Config;

/// Writes the test models as FOLDER/NAME.gguf.
#[derive(Parser)]
struct Arguments {
    folder: PathBuf,
}

fn main() -> anyhow::Result<()> {
    let folder = Arguments::parse().folder;
    std::fs::create_dir_all(&folder)?;
    for preset in Config::presets() {
        let path = folder.join(format!("{}.gguf", preset.name));
        preset.gguf().write(&path)?;
        println!("{}", path.display());
    }
    Ok(())
}
