//! Writes the files from which the manual's figures for memory and speed come.

use std::path::PathBuf;

use anyhow::Context;
use clap::Parser;
use vttc_ir::Encoding;
use vttc_testkit::Config;

/// Writes FOLDER/NAME.gguf with each published model's header. The weights are a hole, which takes no room on the disk.
#[derive(Parser)]
struct Arguments {
    folder: PathBuf,
    /// Also write Llama 3 8B with every matrix in this type, such as Q5_K.
    #[arg(long = "type", value_name = "TYPE")]
    types: Vec<String>,
}

fn main() -> anyhow::Result<()> {
    let (Arguments { folder, types }, mut models) = (Arguments::parse(), Config::stand_ins());
    for name in types {
        let encoding = Encoding::from_name(&name).with_context(|| format!("there is no type {name}"))?;
        models.push(Config {
            name: format!("llama3-8b-{}", name.to_lowercase()),
            ..models[0].clone().with_encoding(encoding)
        });
    }
    std::fs::create_dir_all(&folder)?;
    for model in models {
        let path = folder.join(format!("{}.gguf", model.name));
        model.write_header_only(&path)?;
        println!("{}", path.display());
    }
    Ok(())
}
