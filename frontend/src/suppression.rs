//! Tokens that a model must never choose. They become a bias of the output head, so every device and the reference
//! treat them alike, and a plan carries them with its weights.

use vttc_ir::blocks;

use crate::checkpoint::{Tensor, Tensors};
use crate::files::Buffer;

const BIAS: &str = "output.bias";
/// So low that the token's probability is 0 at any temperature, and yet finite after the largest penalty and the
/// smallest temperature.
const SUPPRESSED: f32 = -1e20;

/// Sets the head's bias so that it suppresses `ids`, and returns the buffer that must follow `buffers` in the model.
/// As in llama.cpp, ids outside the vocabulary are passed over.
pub fn suppress(
    ids: &[i64],
    vocabulary: usize,
    tensors: &mut Tensors,
    buffers: &[Buffer],
) -> Result<Option<Buffer>, &'static str> {
    let ids: Vec<usize> = ids.iter().filter_map(|&id| id.try_into().ok()).filter(|&id| id < vocabulary).collect();
    if ids.is_empty() {
        return Ok(None);
    }
    let mut bias = vec![0.0; vocabulary];
    if let Some(own) = tensors.get(BIAS) {
        if !own.is_matrix(1, vocabulary) || !blocks::is_decodable(own.encoding) {
            // It stays, and is refused for that.
            return Ok(None);
        }
        blocks::decode_row(own.encoding, &buffers[own.buffer][own.bytes.clone()], &mut bias);
    }
    ids.into_iter().for_each(|id| bias[id] = SUPPRESSED);
    if bias.iter().all(|&value| value == SUPPRESSED) {
        return Err("it leaves no token to choose");
    }
    let (tensor, buffer) = Tensor::computed(BIAS, &bias, buffers.len());
    tensors.insert(BIAS.into(), tensor);
    Ok(Some(buffer))
}
