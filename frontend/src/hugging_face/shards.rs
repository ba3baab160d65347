//! The safetensors files of a folder, with their tensors under GGUF names.

use std::collections::{BTreeMap, BTreeSet};

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use vttc_ir::Encoding;

use super::folder::Folder;
use super::tensors::Names;
use crate::checkpoint::{Tensor, Tensors};
use crate::error::quoted;
use crate::files::Buffer;
use crate::{Error, limits};

const INDEX: &str = "model.safetensors.index.json";
const WHOLE: &str = "model.safetensors";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub fn read(folder: &mut Folder, names: Names) -> Result<(Tensors, Vec<Buffer>), Error> {
    let mut tensors = Tensors::new();
    let mut buffers = Vec::new();
    let mut problems = Vec::new();
    let mut count = 0;
    for shard in shard_names(folder)? {
        let file = folder.map(&shard)?;
        let (data, header) = read_header(&file)?;
        let listed: BTreeMap<_, _> = header.tensors().into_iter().collect();
        count += listed.len();
        if count > limits::TENSORS {
            return Err(Error::damaged(folder.path, format!("it holds over {} tensors", limits::TENSORS)));
        }
        for (name, info) in listed {
            let Some(encoding) = encoding(info.dtype) else {
                problems.push(format!("tensor {} has the unsupported type {}", quoted(&name), info.dtype));
                continue;
            };
            let shape = info.shape.iter().rev().copied().collect();
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            let key = names.in_gguf(&name).unwrap_or_else(|| name.clone());
            if tensors.insert(key, Tensor { encoding, shape, buffer: buffers.len(), bytes }).is_some() {
                problems.push(format!("duplicate tensor {}", quoted(&name)));
            }
        }
        buffers.push(file);
    }
    if problems.is_empty() {
        Ok((tensors, buffers))
    } else {
        Err(Error::Unusable { path: folder.path.into(), problems })
    }
}

fn shard_names(folder: &mut Folder) -> Result<BTreeSet<String>, Error> {
    if folder.has(WHOLE) {
        return Ok([WHOLE.into()].into());
    }
    let index: Index = folder.json(INDEX)?.ok_or_else(|| folder.lacks(&format!("{WHOLE} or {INDEX}")))?;
    let shards: BTreeSet<String> = index.weight_map.into_values().collect();
    if shards.len() > limits::PARTS {
        return Err(Error::damaged(&folder.path.join(INDEX), format!("it lists over {} files", limits::PARTS)));
    }
    // Only names in the folder's own listing count, so an index cannot point outside it.
    let missing: Vec<String> = shards.iter().filter(|shard| !folder.has(shard)).map(|shard| quoted(shard)).collect();
    if missing.is_empty() { Ok(shards) } else { Err(Error::MissingParts { path: folder.path.join(INDEX), missing }) }
}

/// Where the data starts, and the header. The parser has checked that the tensors leave no gaps and do not overlap.
fn read_header(file: &Buffer) -> Result<(usize, Metadata), Error> {
    let cut_off = |place: String| Error::CutOff { path: file.path.clone(), length: file.len(), place };
    let length = u64::from_le_bytes(*file.first_chunk().ok_or_else(|| cut_off("inside its header".into()))?);
    if length > limits::JSON_BYTES as u64 {
        let problem = format!("it claims a header of {length} bytes, and the limit is {}", limits::JSON_BYTES);
        return Err(Error::damaged(&file.path, problem));
    }
    let data = 8 + length as usize;
    let json = file.get(8..data).ok_or_else(|| cut_off("inside its header".into()))?;
    let header: Metadata =
        serde_json::from_slice(json).map_err(|error| Error::damaged(&file.path, error.to_string()))?;
    if data.saturating_add(header.data_len()) > file.len() {
        let tensors = header.tensors();
        let ends = tensors.iter().map(|(name, info)| (data.saturating_add(info.data_offsets.1), name.as_str()));
        return Err(Error::cut_off_in_tensors(&file.path, file.len(), ends));
    }
    Ok((data, header))
}

fn encoding(dtype: Dtype) -> Option<Encoding> {
    Some(match dtype {
        Dtype::F32 => Encoding::F32,
        Dtype::F16 => Encoding::F16,
        Dtype::BF16 => Encoding::BF16,
        Dtype::F64 => Encoding::F64,
        Dtype::I8 => Encoding::I8,
        Dtype::I16 => Encoding::I16,
        Dtype::I32 => Encoding::I32,
        Dtype::I64 => Encoding::I64,
        _ => return None,
    })
}
