//! What the frontend gives for a model.

use std::ops::Range;
use std::path::PathBuf;

use vttc_ir::{Module, Weights, blocks};
use vttc_text::Vocabulary;

use crate::architectures::Traced;
use crate::checkpoint::Tensors;
use crate::files::Buffer;

/// A traced model, whose weights stay in its mapped files.
pub struct Model {
    pub name: String,
    /// The GGUF name of the architecture.
    pub architecture: String,
    pub module: Module,
    pub vocabulary: Vocabulary,
    /// The longest context that the model was made for.
    pub context_limit: usize,
    pub skipped: Vec<Skipped>,
    /// Where the files left a doubt, and what was assumed.
    pub warnings: Vec<String>,
    files: Vec<PathBuf>,
    tensors: Tensors,
    buffers: Vec<Buffer>,
}

/// A tensor that no graph uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    pub name: String,
    pub bytes: u64,
    pub reason: String,
}

impl Model {
    pub(crate) fn new(
        name: String,
        traced: Traced,
        vocabulary: Vocabulary,
        warnings: Vec<String>,
        files: Vec<PathBuf>,
        mut tensors: Tensors,
        buffers: Vec<Buffer>,
    ) -> Model {
        let Traced { architecture, module, context_limit, skipped, parts } = traced;
        tensors.extend(parts);
        Model { name, architecture, module, vocabulary, context_limit, skipped, warnings, files, tensors, buffers }
    }

    /// Every file that the model was read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Rows of a tensor, in its ggml encoding.
    ///
    /// # Panics
    /// If `name` is not a weight of the module, or has no such rows.
    pub fn rows(&self, name: &str, rows: Range<usize>) -> &[u8] {
        let tensor = &self.tensors[name];
        let row_bytes = tensor.encoding.row_bytes(tensor.columns());
        let bytes = &self.buffers[tensor.buffer][tensor.bytes.clone()];
        &bytes[rows.start * row_bytes..rows.end * row_bytes]
    }
}

impl Weights for Model {
    fn decode_rows(&self, name: &str, rows: Range<usize>, out: &mut [f32]) {
        blocks::decode_row(self.tensors[name].encoding, self.rows(name, rows), out);
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model").field("name", &self.name).field("files", &self.files).finish_non_exhaustive()
    }
}
