//! Bounds on what a file may claim, far above any real model. They keep a wrong file cheap to refuse.

/// All the headers of a GGUF model together, or the tokenizer of a checkpoint.
pub const HEADER_BYTES: usize = 48 << 20;
/// Any other JSON file of a checkpoint, or the header of a safetensors file.
pub const JSON_BYTES: usize = 2 << 20;
/// Keys and values in a tokenizer's JSON file. Once parsed, each takes far more memory than its text.
pub const JSON_VALUES: usize = 1 << 22;
pub const KEYS: usize = 1 << 16;
pub const TENSORS: usize = 1 << 15;
/// A key or a tensor's name.
pub const NAME_BYTES: usize = 512;
pub const ARRAY_NESTING: usize = 8;
pub const DIMENSIONS: usize = 4;
pub const ALIGNMENT: usize = 1 << 24;
pub const PARTS: usize = 1024;

/// Tokens, and also merges.
pub const TOKENS: usize = 1 << 20;
pub const BLOCKS: usize = 1024;
/// The hidden and feed-forward sizes.
pub const WIDTH: usize = 1 << 20;
pub const EXPERTS: usize = 1024;
pub const HEADS: usize = 1024;
pub const HEAD_DIM: usize = 4096;
pub const CONV_TAPS: usize = 64;
pub const CONTEXT: usize = 1 << 30;
