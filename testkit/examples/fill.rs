//! Makes a full-size model that can be run from one whose weights are missing.

use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use vttc_testkit::{Filler, Gguf, Tensor, Value};

/// Copies the header of a GGUF file, and fills its tensors with seeded random blocks.
#[derive(Parser)]
struct Arguments {
    input: PathBuf,
    output: PathBuf,
    /// Keep only the first N blocks.
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// Give this tensor other values, and leave the rest as they would be.
    #[arg(long, value_name = "TENSOR")]
    scramble: Option<String>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let read = || Gguf::read_header(&mut BufReader::new(File::open(&arguments.input)?));
    let mut gguf = read().with_context(|| format!("cannot read {}", arguments.input.display()))?;
    let blocks = keep_blocks(&mut gguf, arguments.layers)?;
    if let Some(name) = &arguments.scramble {
        ensure!(gguf.tensors.iter().any(|tensor| tensor.name == *name), "the model has no tensor {name}");
    }

    let size = |tensor: &Tensor| tensor.encoding().row_bytes(tensor.shape.iter().product());
    let mut file = tempfile::NamedTempFile::new_in(arguments.output.parent().unwrap_or(Path::new("")))?;
    let mut out = BufWriter::with_capacity(1 << 20, file.as_file_mut());
    out.write_all(&gguf.header(size))?;
    for tensor in &gguf.tensors {
        let scrambled = arguments.scramble.as_ref() == Some(&tensor.name);
        Filler { seed: if scrambled { !arguments.seed } else { arguments.seed }, blocks }.stream(tensor, &mut out)?;
        out.write_all(&vec![0; size(tensor).next_multiple_of(gguf.alignment()) - size(tensor)])?;
    }
    out.flush()?;
    drop(out);
    file.persist(&arguments.output)?;
    Ok(())
}

/// Cuts the model to `wanted` blocks, without any draft blocks, and says how many it then has.
fn keep_blocks(gguf: &mut Gguf, wanted: Option<usize>) -> Result<usize> {
    let Some(Value::Text(architecture)) = gguf.get("general.architecture") else { bail!("no architecture") };
    let (count_key, drafts_key) =
        (format!("{architecture}.block_count"), format!("{architecture}.nextn_predict_layers"));
    let count = |key| if let Some(Value::U32(count)) = gguf.get(key) { *count as usize } else { 0 };
    let blocks = count(&count_key).saturating_sub(count(&drafts_key));
    let Some(wanted) = wanted else { return Ok(blocks) };
    ensure!((1..=blocks).contains(&wanted), "--layers must be from 1 to {blocks}");

    let block_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
    gguf.tensors.retain(|tensor| block_of(&tensor.name).is_none_or(|block| block < wanted));
    gguf.set(&count_key, wanted);
    gguf.remove(&drafts_key);
    Ok(wanted)
}
