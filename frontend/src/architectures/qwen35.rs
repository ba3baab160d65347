//! Qwen3.5 and its successors: gated DeltaNet, with gated attention in every few blocks.

use vttc_ir::elementwise::Function;
use vttc_ir::{DeltaRule, Pairing, Rope, Slice};

use super::{Decoder, rope};
use crate::checkpoint::Format;
use crate::limits;
use crate::tracer::{Mixture, Plane};

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    let rope = model.rope(Pairing::Halves);
    rope::check_sections(model.settings);
    model.stack(|x, block| {
        let h = x.rms_norm("attn_norm", model.epsilon);
        let mixed = if is_recurrent(model, block) { delta_net(model, h) } else { attention(model, h, block, rope) };
        let x = mixed.plus(x, "attn_residual");
        add_feed_forward(model, x, block)
    })
}

/// A draft block always has attention.
pub fn trace_draft_block<'a>(model: &Decoder<'a>) -> Plane<'a> {
    let rope = model.rope(Pairing::Halves);
    model.draft_stack(|x, block| {
        let mixed = attention(model, x.rms_norm("attn_norm", model.epsilon), block, rope);
        add_feed_forward(model, mixed.plus(x, "attn_residual"), block)
    })
}

fn add_feed_forward<'a>(model: &Decoder<'a>, x: Plane<'a>, block: usize) -> Plane<'a> {
    let h = x.rms_norm("post_attention_norm", model.epsilon);
    if !model.has_experts() {
        return model.add_feed_forward(h, x, block);
    }
    let mixture = model.mixture(block);
    let shared_width = model.shared_width(&mixture);
    let shared_width =
        shared_width.unwrap_or_else(|| model.settings.count_at("feed_forward_length", block, limits::WIDTH));
    h.mixture(Mixture { shared_width: Some(shared_width), residual: Some(x), ..mixture })
}

fn is_recurrent(model: &Decoder, block: usize) -> bool {
    let listed = model.settings.read_at("attention.recurrent_layers", block, "a flag", |flag| flag.flag());
    let interval = model.settings.integer("full_attention_interval", 1..=limits::BLOCKS).unwrap_or(4);
    listed.unwrap_or(!(block + 1).is_multiple_of(interval))
}

fn attention<'a>(model: &Decoder<'a>, h: Plane<'a>, block: usize, rope: Rope) -> Plane<'a> {
    let Decoder { hidden, head_dim, epsilon, .. } = *model;
    let attention = model.attention(block);
    let (queries, keys) = (attention.heads * head_dim, attention.kv_heads * head_dim);
    h.may_join("attn_qkv", &[("attn_q", 2 * queries), ("attn_k", keys), ("attn_v", keys)]);
    let q_and_gate = h.linear("attn_q", 2 * queries);
    let q = q_and_gate.slice(Slice::of_pairs(0, head_dim), "first");
    let q = q.head_norm("attn_q_norm", head_dim, epsilon).rope(head_dim, rope);
    let k = h.linear("attn_k", keys).head_norm("attn_k_norm", head_dim, epsilon).rope(head_dim, rope);
    let v = h.linear("attn_v", keys);
    let attended = q.attend(k, v, attention);
    let gate = q_and_gate.slice(Slice::of_pairs(1, head_dim), "second");
    gate.sigmoid().times(attended, "attn_gated").linear("attn_output", hidden)
}

fn delta_net<'a>(model: &Decoder<'a>, h: Plane<'a>) -> Plane<'a> {
    let Decoder { settings, hidden, epsilon, .. } = *model;
    let key_heads = settings.count("ssm.group_count", limits::HEADS);
    let value_heads = settings.count("ssm.time_step_rank", limits::HEADS);
    let head_dim = settings.count("ssm.state_size", limits::HEAD_DIM);
    let taps = settings.count("ssm.conv_kernel", limits::CONV_TAPS);
    if !value_heads.is_multiple_of(key_heads) {
        settings.refuse("ssm.group_count", "must divide the number of value heads, `ssm.time_step_rank`");
    }

    let (channels, values) = ((2 * key_heads + value_heads) * head_dim, value_heads * head_dim);
    h.may_join("attn_qkv_gate", &[("attn_qkv", channels), ("attn_gate", values)]);
    h.may_join("ssm_beta_alpha", &[("ssm_beta", value_heads), ("ssm_alpha", value_heads)]);
    let (qkv, gate) = (h.linear("attn_qkv", channels), h.linear("attn_gate", values));
    let (alpha, beta) = (h.linear("ssm_alpha", value_heads), h.linear("ssm_beta", value_heads));
    let rule = DeltaRule { key_heads, value_heads, grouped: model.format == Format::Safetensors, head_dim, epsilon };
    let o = qkv.conv_silu("ssm_conv1d", taps).delta_rule(alpha, beta, rule).head_norm("ssm_norm", head_dim, epsilon);
    gate.apply(Function::Silu).times(o, "ssm_gated").linear("ssm_out", hidden)
}
