//! Ministral 3 and Mistral Small 3: Llama whose queries grow with their position.

use vttc_ir::{Gain, Rope, RopeScaling};

use super::{Decoder, llama, rope};
use crate::tracer::Plane;

const TEMPERATURE: &str = "attention.temperature_scale";

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    let Decoder { settings, head_dim, context, .. } = *model;
    let mut keys = model.rope(model.llama_pairing());
    let weight = settings.unless_zero("rope.scaling.yarn_log_multiplier");
    if let (RopeScaling::Yarn { factor, magnitude, .. }, Some(weight)) = (&mut keys.scaling, weight) {
        *magnitude /= rope::yarn_magnitude(*factor, weight);
    }
    let queries = settings.unless_zero(TEMPERATURE).map_or(keys, |rate| {
        if keys.rotary != head_dim || keys.gain != Gain::None {
            settings.refuse(TEMPERATURE, "is supported only if RoPE turns whole heads and has no other gain");
        }
        Rope { gain: Gain::Stepped { rate, period: rope::original_context(settings, context) }, ..keys }
    });
    llama::trace_with(model, [queries, keys])
}
