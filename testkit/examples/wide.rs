//! Makes `wide`: a trained model that is small, and still takes the types with blocks of 256.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use vttc_ir::Encoding;
use vttc_testkit::{Gguf, Tensor, Value};

const BLOCK: usize = 256;

/// Pads a llama's rows with zeros to a multiple of 256, by adding heads. It then computes what it did before.
#[derive(Parser)]
struct Arguments {
    /// A GGUF file that is not quantised, such as SmolLM2-135M in F16.
    input: PathBuf,
    output: PathBuf,
}

fn main() -> Result<()> {
    let Arguments { input, output } = Arguments::parse();
    let mut gguf = read(File::open(&input)?).with_context(|| format!("cannot read {}", input.display()))?;
    let keys = ["llama.embedding_length", "llama.attention.head_count", "llama.attention.head_count_kv"];
    let [Some(&Value::U32(width)), Some(&Value::U32(heads)), Some(&Value::U32(kv_heads))] =
        keys.map(|key| gguf.get(key))
    else {
        bail!("{} is not a llama", input.display())
    };
    let [width, heads, kv_heads] = [width, heads, kv_heads].map(|count| count as usize);
    let (wider, kv_width) = (width.next_multiple_of(BLOCK), width / heads * kv_heads);
    ensure!((kv_heads * wider).is_multiple_of(width), "rows of {wider} would need a part of a KV head");
    for (key, count) in keys.into_iter().zip([width, heads, kv_heads]) {
        gguf.set(key, count * wider / width);
    }

    // The zeros lower each mean square by this share. With epsilon lowered alike, the norms' weights can make up for it.
    let (share, key) = (width as f32 / wider as f32, "llama.attention.layer_norm_rms_epsilon");
    let Some(Value::Raw(_, epsilon)) = gguf.get(key) else { bail!("the model lacks {key}") };
    gguf.set(key, share * f32::from_le_bytes(epsilon[..].try_into()?));
    for tensor in &mut gguf.tensors {
        if tensor.name.ends_with("norm.weight") {
            ensure!(tensor.encoding() == Encoding::F32, "{} is not F32", tensor.name);
            let weights = tensor.data.as_chunks_mut().0.iter_mut();
            weights.for_each(|bytes| *bytes = (f32::from_le_bytes(*bytes) * share.sqrt()).to_le_bytes());
        }
        pad(tensor, |length| if [width, kv_width].contains(&length) { length * wider / width } else { length });
    }
    Ok(gguf.write(&output)?)
}

/// The tensors must lie in the order of their names in the header, as llama.cpp wants them.
fn read(file: File) -> Result<Gguf> {
    let mut file = BufReader::new(file);
    let mut gguf = Gguf::read_header(&mut file)?;
    let alignment = gguf.alignment() as u64;
    for tensor in &mut gguf.tensors {
        ensure!(tensor.encoding().is_dense(), "{} is quantised", tensor.name);
        let position = file.stream_position()?;
        file.seek_relative((position.next_multiple_of(alignment) - position) as i64)?;
        tensor.data = vec![0; tensor.encoding().row_bytes(tensor.shape.iter().product())];
        file.read_exact(&mut tensor.data)?;
    }
    Ok(gguf)
}

fn pad(tensor: &mut Tensor, padded: impl Fn(usize) -> usize) {
    let (encoding, shape): (_, Vec<usize>) = (tensor.encoding(), tensor.shape.iter().copied().map(padded).collect());
    let [old, new] = [&tensor.shape, &shape].map(|shape| encoding.row_bytes(shape[0]));
    let mut data = vec![0; encoding.row_bytes(shape.iter().product())];
    for (to, row) in data.chunks_mut(new).zip(tensor.data.chunks(old)) {
        to[..old].copy_from_slice(row);
    }
    (tensor.shape, tensor.data) = (shape, data);
}
