//! GLM-4.5 and GLM-4.6. Only the large models normalise their query and key heads.

use vttc_ir::{Pairing, Scoring};

use super::Decoder;
use crate::tracer::Plane;

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    let Decoder { hidden, head_dim, epsilon, tracer, .. } = *model;
    let rope = model.rope(Pairing::Halves);
    let prepare = |plane: Plane<'a>, norm: &str| match tracer.block_has(&format!("{norm}.weight")) {
        true => plane.head_norm(norm, head_dim, epsilon).rope(head_dim, rope),
        false => plane.rope(head_dim, rope),
    };
    model.stack(|x, block| {
        let attention = model.attention(block);
        let [q, k, v] = model.projections(x.rms_norm("attn_norm", epsilon), attention);
        let attended = prepare(q, "attn_q_norm").attend(prepare(k, "attn_k_norm"), v, attention);
        let x = attended.linear("attn_output", hidden).plus(x, "attn_residual");
        model.add_late_experts(x.rms_norm("post_attention_norm", epsilon), x, block, Scoring::Sigmoid)
    })
}
