//! Gemma 3: a norm after each sub-layer too, and a window in five blocks of six.

use vttc_ir::Pairing;
use vttc_ir::elementwise::{Function, X};

use super::{Decoder, rope};
use crate::tracer::Plane;

const WINDOW_PERIOD: usize = 6;
/// The 27B has a scale of its own, and its GGUF files are known only by their depth.
const BLOCKS_OF_27B: usize = 62;

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    let Decoder { settings, hidden, head_dim, epsilon, .. } = *model;
    // Files that lack it leave it to a default of their own runtime.
    settings.require("rope.freq_base");
    let (full_rope, window_rope) = (model.rope(Pairing::Halves), rope::for_windows(settings, head_dim));
    let x = embedding(model).blocks(model.blocks, |x, block| {
        let window = model.window(block, Some(WINDOW_PERIOD));
        let rope = if window.is_some() { window_rope } else { full_rope };
        let mut attention = model.attention_with(block, head_dim, window);
        let size = if model.blocks == BLOCKS_OF_27B { hidden / attention.heads } else { head_dim };
        attention.options.scale = settings.unless_zero("attention.scale").unwrap_or((size as f32).sqrt().recip());

        let [q, k, v] = model.projections(x.rms_norm("attn_norm", epsilon), attention);
        let q = q.head_norm("attn_q_norm", head_dim, epsilon).rope(head_dim, rope);
        let k = k.head_norm("attn_k_norm", head_dim, epsilon).rope(head_dim, rope);
        let attended = q.attend(k, v, attention).linear("attn_output", hidden);
        let x = attended.rms_norm("post_attention_norm", epsilon).plus(x, "attn_residual");
        feed_forward(model, x, block).rms_norm("post_ffw_norm", epsilon).plus(x, "ffn_residual")
    });
    head(model, x)
}

pub fn embedding<'a>(model: &Decoder<'a>) -> Plane<'a> {
    model.embedding().map(X * (model.hidden as f32).sqrt(), "token_embd_scaled")
}

/// With the norm before it.
pub fn feed_forward<'a>(model: &Decoder<'a>, x: Plane<'a>, block: usize) -> Plane<'a> {
    model.gated(x.rms_norm("ffn_norm", model.epsilon), block, model.activation_or(Function::GeluTanh))
}

/// A soft cap c makes each logit `c · tanh(x / c)`, and tanh z is `2 · sigmoid(2z) - 1`.
pub fn head<'a>(model: &Decoder<'a>, x: Plane<'a>) -> Plane<'a> {
    let cap = model.settings.unless_zero("final_logit_softcapping");
    model.head(x, cap.map(|cap| (X * (2.0 / cap)).sigmoid() * (2.0 * cap) + -cap))
}
