//! What every reader yields, whatever the format.

use std::collections::BTreeMap;
use std::ops::Range;

use vttc_ir::Encoding;

use crate::metadata::Metadata;

#[derive(Clone, Debug)]
pub struct Tensor {
    pub encoding: Encoding,
    /// The contiguous dimension first, as in GGUF.
    pub shape: Vec<usize>,
    /// Which of the model's buffers holds it.
    pub buffer: usize,
    pub bytes: Range<usize>,
}

impl Tensor {
    pub fn columns(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// Trailing dimensions of 1 do not count.
    pub fn is_matrix(&self, rows: usize, columns: usize) -> bool {
        self.columns() == columns
            && self.shape.get(1).copied().unwrap_or(1) == rows
            && self.shape.iter().skip(2).all(|length| *length == 1)
    }
}

pub type Tensors = BTreeMap<String, Tensor>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Gguf,
    Safetensors,
}

/// Settings and tensors, both under their GGUF names.
pub struct Checkpoint<'a> {
    pub format: Format,
    pub metadata: Metadata<'a>,
    pub tensors: Tensors,
    pub vocabulary_size: usize,
}
