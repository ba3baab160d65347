//! What the frontend gives for a model.

use std::ops::Range;
use std::path::PathBuf;

use vttc_ir::{Graph, Module, Weights, blocks};
use vttc_text::Vocabulary;

use crate::architectures::Traced;
use crate::checkpoint::{Tensor, Tensors};
use crate::files::Buffer;
use crate::tracer::{ROPE_DIVISORS, ShortDivisors, Stacks};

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
    /// Or why there is none to use.
    pub draft_block: Result<DraftBlock, String>,
    /// Where the files left a doubt, and what was assumed.
    pub warnings: Vec<String>,
    files: Vec<PathBuf>,
    tensors: Tensors,
    stacks: Stacks,
    buffers: Vec<Buffer>,
    short_divisors: Option<ShortDivisors>,
}

/// A block that guesses the next tokens from the model's hidden values.
pub struct DraftBlock {
    pub graph: Graph,
    /// What is still skipped if the block is used.
    pub skipped: Vec<Skipped>,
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
        mut buffers: Vec<Buffer>,
    ) -> Model {
        let Traced {
            architecture,
            module,
            context_limit,
            skipped,
            parts,
            stacks,
            computed,
            short_divisors,
            draft_block,
        } = traced;
        buffers.extend(computed);
        tensors.extend(parts);
        Model {
            name,
            architecture,
            module,
            vocabulary,
            context_limit,
            skipped,
            draft_block,
            warnings,
            files,
            tensors,
            stacks,
            buffers,
            short_divisors,
        }
    }

    /// Says how long a context the model is compiled for, on which the weights of LongRoPE depend. Until then they are
    /// those for a long one. The module stays as it is.
    pub fn settle_context(&mut self, context: usize) {
        if let Some(short) = self.short_divisors.take().filter(|short| context <= short.context) {
            self.tensors.insert(ROPE_DIVISORS.into(), short.tensor);
        }
    }

    /// Every file that the model was read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Rows of a tensor, in its ggml encoding.
    ///
    /// # Panics
    /// If `name` is not a weight of the module, or has no such rows, or they are those of more than one expert.
    pub fn rows(&self, name: &str, rows: Range<usize>) -> &[u8] {
        let (tensor, first) = self.holder(name, rows.start);
        let row_bytes = tensor.encoding.row_bytes(tensor.columns());
        let bytes = &self.buffers[tensor.buffer][tensor.bytes.clone()];
        &bytes[first * row_bytes..(first + rows.len()) * row_bytes]
    }

    /// The tensor that has a row of a weight, and the row's index there.
    fn holder(&self, name: &str, row: usize) -> (&Tensor, usize) {
        let Some(stack) = self.stacks.get(name) else { return (&self.tensors[name], row) };
        let height = stack[0].shape.get(1).copied().unwrap_or(1);
        (&stack[row / height], row % height)
    }
}

impl Weights for Model {
    fn decode_rows(&self, name: &str, rows: Range<usize>, out: &mut [f32]) {
        blocks::decode_row(self.holder(name, rows.start).0.encoding, self.rows(name, rows), out);
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model").field("name", &self.name).field("files", &self.files).finish_non_exhaustive()
    }
}
