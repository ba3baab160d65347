//! Llama 2 and 3, Mistral, Mixtral and SmolLM2.

use vttc_ir::Rope;

use super::Decoder;
use crate::tracer::Plane;

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    trace_with(model, [model.rope(model.llama_pairing()); 2])
}

/// With one RoPE for the queries and one for the keys.
pub fn trace_with<'a>(model: &Decoder<'a>, [query_rope, key_rope]: [Rope; 2]) -> Plane<'a> {
    let Decoder { hidden, head_dim, epsilon, .. } = *model;
    model.stack(|x, block| {
        let attention = model.attention(block);
        let h = x.rms_norm("attn_norm", epsilon);
        let (queries, keys) = (attention.heads * head_dim, attention.kv_heads * head_dim);
        h.may_join("attn_qkv", &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)]);
        let q = h.linear("attn_q", queries).rope(head_dim, query_rope);
        let k = h.linear("attn_k", keys).rope(head_dim, key_rope);
        let v = h.linear("attn_v", keys);
        let x = q.attend(k, v, attention).linear("attn_output", hidden).plus(x, "attn_residual");
        model.add_feed_forward(x.rms_norm("ffn_norm", epsilon), x, block)
    })
}
