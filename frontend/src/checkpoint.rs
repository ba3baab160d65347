//! What every reader yields, whatever the format.

use std::collections::BTreeMap;
use std::ops::Range;

use vttc_ir::Encoding;

use crate::files::Buffer;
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

    /// Some rows of a matrix, in the same bytes. A block never spans two rows, so this holds for every encoding.
    pub fn rows(&self, rows: Range<usize>) -> Tensor {
        let byte = |row: usize| self.bytes.start + row * self.encoding.row_bytes(self.columns());
        Tensor { shape: vec![self.columns(), rows.len()], bytes: byte(rows.start)..byte(rows.end), ..*self }
    }

    /// Some values of a vector, in the same bytes. `None` if that would cut a block.
    pub fn values(&self, values: Range<usize>) -> Option<Tensor> {
        let byte = |value: usize| {
            let whole = value.is_multiple_of(self.encoding.block_weights());
            whole.then(|| self.bytes.start + self.encoding.row_bytes(value))
        };
        Some(Tensor { shape: vec![values.len()], bytes: byte(values.start)?..byte(values.end)?, ..*self })
    }

    /// An F32 vector that no file holds, and the buffer for it, which must become the model's number `buffer`.
    pub fn computed(name: &str, values: &[f32], buffer: usize) -> (Tensor, Buffer) {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        let tensor = Tensor { encoding: Encoding::F32, shape: vec![values.len()], buffer, bytes: 0..bytes.len() };
        (tensor, Buffer::in_memory(name, bytes))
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
    /// The bytes that the tensors lie in.
    pub buffers: Vec<&'a [u8]>,
    pub vocabulary_size: usize,
}
