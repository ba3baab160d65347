//! Phi-3 and Phi-4: Llama with joined matrices, and often with LongRoPE on a part of each head.

use vttc_ir::Pairing;

use super::Decoder;
use crate::checkpoint::Format;
use crate::limits;
use crate::tracer::Plane;

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    let Decoder { settings, hidden, head_dim, epsilon, .. } = *model;
    let rope = model.rope(Pairing::Halves);
    model.stack(|x, block| {
        // Converters have written windows that the models do not have, so llama.cpp ignores them all.
        let window = model.window(block, None).filter(|_| model.format != Format::Gguf);
        let attention = model.attention_with(block, head_dim, window);
        let [q, k, v] = model.projections(x.rms_norm("attn_norm", epsilon), attention);
        let attended = q.rope(head_dim, rope).attend(k.rope(head_dim, rope), v, attention);
        let x = attended.linear("attn_output", hidden).plus(x, "attn_residual");

        let h = x.rms_norm("ffn_norm", epsilon);
        let width = settings.count_at("feed_forward_length", block, limits::WIDTH);
        h.may_join("ffn_up", &[("ffn_up_gate", width), ("ffn_up_linear", width)]);
        let (gate, up) = (h.linear("ffn_up_gate", width), h.linear("ffn_up_linear", width));
        let gated = gate.apply(model.activation()).times(up, "ffn_gated");
        gated.linear("ffn_down", hidden).plus(x, "ffn_residual")
    })
}
