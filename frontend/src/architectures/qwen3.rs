//! Qwen3, which normalises each query and key head before it turns.

use vttc_ir::Pairing;

use super::Decoder;
use crate::tracer::Plane;

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    let Decoder { hidden, head_dim, epsilon, .. } = *model;
    let rope = model.rope(Pairing::Halves);
    model.stack(|x, block| {
        let attention = model.attention(block);
        let h = x.rms_norm("attn_norm", epsilon);
        let (queries, keys) = (attention.heads * head_dim, attention.kv_heads * head_dim);
        h.may_join("attn_qkv", &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)]);
        let q = h.linear("attn_q", queries).head_norm("attn_q_norm", head_dim, epsilon).rope(head_dim, rope);
        let k = h.linear("attn_k", keys).head_norm("attn_k_norm", head_dim, epsilon).rope(head_dim, rope);
        let v = h.linear("attn_v", keys);
        let x = q.attend(k, v, attention).linear("attn_output", hidden).plus(x, "attn_residual");
        model.add_feed_forward(x.rms_norm("ffn_norm", epsilon), x, block)
    })
}
