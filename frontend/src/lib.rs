//! Reads model files and traces them into a graph.
//!
//! A reader (`gguf` or `hugging_face`) turns files into a checkpoint: settings and tensors under their GGUF
//! names. The tracer of the checkpoint's architecture turns that into a graph. Neither decodes a matrix.

mod architectures;
mod checkpoint;
mod error;
mod files;
mod gguf;
mod hugging_face;
mod limits;
mod metadata;
mod model;
mod settings;
mod suppression;
mod tracer;

use std::path::Path;

pub use error::Error;
pub use model::{DraftBlock, Model, Skipped};

/// Opens a GGUF file, any part of a split one, or a folder of safetensors.
pub fn open(path: &Path) -> Result<Model, Error> {
    if path.is_dir() { hugging_face::open(path) } else { gguf::open(path) }
}

/// Whether the start of a GGUF or safetensors file has all that [`open`] needs in order to trace or refuse it.
pub fn holds_header(start: &[u8]) -> bool {
    if start.starts_with(b"GGUF") {
        return !gguf::ends_inside_header(&files::Buffer::in_memory("model.gguf", start.into()));
    }
    let length = start.first_chunk().map(|length| u64::from_le_bytes(*length));
    length.is_some_and(|length| length > limits::JSON_BYTES as u64 || length + 8 <= start.len() as u64)
}

/// Opens a GGUF file that is held in memory, for fuzzers.
#[doc(hidden)]
pub fn open_gguf_bytes(bytes: Vec<u8>) -> Result<Model, Error> {
    gguf::open_parts(vec![files::Buffer::in_memory("model.gguf", bytes)])
}
