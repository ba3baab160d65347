//! Where a file's tensors lie: whole blocks, aligned, apart, and inside the file.

use vttc_ir::Encoding;

use super::header::{Entry, Header};
use crate::checkpoint::{Tensor, Tensors};
use crate::error::quoted;
use crate::files::Buffer;
use crate::{Error, limits};

const DEFAULT_ALIGNMENT: usize = 32;

/// Adds the tensors of `file`, which is the model's buffer number `buffer`. Those of an unknown type have no size,
/// so they are added to `unknown` instead.
pub fn place(
    file: &Buffer,
    buffer: usize,
    header: &Header,
    tensors: &mut Tensors,
    unknown: &mut Vec<String>,
) -> Result<(), Error> {
    let alignment = alignment(file, header)?;
    let data = header.length.next_multiple_of(alignment);
    let mut problems = Vec::new();
    let mut extents = Vec::new();
    for entry in &header.entries {
        let name = || quoted(&entry.name);
        match entry.encoding.map(|encoding| locate(entry, encoding, buffer, data, alignment)) {
            Err(id) => unknown.push(format!("tensor {} has the unknown type {id}", name())),
            Ok(Err(problem)) => problems.push(format!("tensor {} {problem}", name())),
            Ok(Ok(tensor)) => {
                extents.push((tensor.bytes.start, tensor.bytes.end, &entry.name));
                if tensors.insert(entry.name.clone(), tensor).is_some() {
                    problems.push(format!("duplicate tensor {}", name()));
                }
            }
        }
    }

    extents.sort_unstable();
    let mut furthest = None;
    for &(start, end, name) in &extents {
        if let Some((_, earlier)) = furthest.filter(|(reach, _)| start < *reach) {
            problems.push(format!("tensor {} overlaps {}", quoted(name), quoted(earlier)));
        }
        furthest = furthest.max(Some((end, name.as_str())));
    }
    match furthest {
        _ if !problems.is_empty() => Err(Error::Damaged { path: file.path.clone(), problems }),
        Some((needed, _)) if needed > file.len() => {
            let ends = extents.iter().map(|&(_, end, name)| (end, name.as_str()));
            Err(Error::cut_off_in_tensors(&file.path, file.len(), ends))
        }
        _ => Ok(()),
    }
}

/// The specification asks for a multiple of 8, and ggml for a power of two.
fn alignment(file: &Buffer, header: &Header) -> Result<usize, Error> {
    let Some(value) = header.metadata.get("general.alignment") else { return Ok(DEFAULT_ALIGNMENT) };
    let valid = |n: &usize| (1..=limits::ALIGNMENT).contains(n) && (n.is_power_of_two() || n.is_multiple_of(8));
    value.integer().filter(valid).ok_or_else(|| {
        let rule = format!("a power of two or a multiple of 8, up to {}", limits::ALIGNMENT);
        Error::damaged(&file.path, format!("`general.alignment` is {value}, but must be {rule}"))
    })
}

fn locate(entry: &Entry, encoding: Encoding, buffer: usize, data: usize, alignment: usize) -> Result<Tensor, String> {
    let absurd = || format!("has the absurd shape {:?} or offset {}", entry.shape, entry.offset);
    let shape = entry.shape.iter().map(|length| usize::try_from(*length).ok()).collect::<Option<Vec<_>>>();
    let shape = shape.ok_or_else(absurd)?;
    if shape.contains(&0) {
        return Err(format!("has a dimension of zero: {shape:?}"));
    }
    let (columns, block) = (shape.first().copied().unwrap_or(1), encoding.block_weights());
    if !columns.is_multiple_of(block) {
        return Err(format!("has rows of {columns}, which are not whole {encoding} blocks of {block}"));
    }
    if !entry.offset.is_multiple_of(alignment as u64) {
        return Err(format!("is at offset {}, which is not aligned to {alignment}", entry.offset));
    }
    let extent = || {
        let weights = shape.iter().try_fold(1usize, |product, length| product.checked_mul(*length))?;
        let start = data.checked_add(usize::try_from(entry.offset).ok()?)?;
        Some(start..start.checked_add((weights / block).checked_mul(encoding.block_bytes())?)?)
    };
    Ok(Tensor { encoding, bytes: extent().ok_or_else(absurd)?, shape, buffer })
}
