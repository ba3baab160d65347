//! Qwen2 and Qwen2.5: Llama with biases on q, k and v, which `linear` adds wherever a file has them.

use vttc_ir::Pairing;

use super::{Decoder, llama};
use crate::tracer::Plane;

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    llama::trace_with(model, [model.rope(Pairing::Halves); 2])
}
