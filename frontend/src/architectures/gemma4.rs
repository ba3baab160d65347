//! Gemma 4: Gemma 3 with longer heads in the blocks that have no window. The E models share caches between blocks, and
//! give each block an embedding of its own.

use std::cell::Cell;

use vttc_ir::elementwise::{Function, X, Y};
use vttc_ir::{Pairing, Rope, Slice};

use super::{Decoder, gemma3, rope};
use crate::limits;
use crate::tracer::{Mixture, Plane};

const SHARING: &str = "attention.shared_kv_layers";

/// What the blocks with a window have in common, or those without.
struct Kind<'a> {
    head_dim: usize,
    rope: Rope,
    /// Those of the last such block that has its own.
    caches: Cell<Option<[Plane<'a>; 2]>>,
}

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    let Decoder { settings, hidden, epsilon, tracer, .. } = *model;
    settings.require("attention.sliding_window_pattern");
    let window_dim = settings.count("attention.key_length_swa", limits::HEAD_DIM);
    if settings.integer("attention.value_length_swa", 1..=limits::HEAD_DIM).is_some_and(|size| size != window_dim) {
        settings.refuse("attention.value_length_swa", format_args!("must equal the keys' length, {window_dim}"));
    }
    let kinds = [(model.head_dim, model.rope(Pairing::Halves)), (window_dim, rope::for_windows(settings, window_dim))]
        .map(|(head_dim, rope)| Kind { head_dim, rope, caches: Cell::new(None) });
    let first_sharing = model.blocks - settings.integer(SHARING, 0..=model.blocks).unwrap_or(0);

    let x = gemma3::embedding(model);
    let own_size = settings.integer("embedding_length_per_layer_input", 0..=limits::HEAD_DIM).filter(|size| *size > 0);
    let own_embeddings = own_size.map(|size| (size, own_embeddings(model, x, size)));
    let x = x.blocks(model.blocks, |x, block| {
        let window = model.window(block, None);
        let kind = &kinds[usize::from(window.is_some())];
        let attended = attention(model, x, block, (kind, window), block >= first_sharing);
        let mut x = attended.rms_norm("post_attention_norm", epsilon).plus(x, "attn_residual");
        let mut added = feed_forward(model, x, block).rms_norm("post_ffw_norm", epsilon);
        if let Some((size, all)) = own_embeddings {
            x = added.plus(x, "ffn_residual");
            let own = all.slice(Slice { start: block * size, length: size, stride: model.blocks * size }, "part");
            let gated = x.linear("inp_gate", size).apply(Function::GeluTanh).times(own, "inp_gated");
            added = gated.linear("proj", hidden).rms_norm("post_norm", epsilon);
        }
        const SCALE: &str = "layer_output_scale.weight";
        let scale = tracer.block_has(SCALE).then(|| tracer.scalar(SCALE)).flatten();
        added.combine(scale.map_or(X + Y, |scale| (X + Y) * scale), x, "layer_output")
    });
    gemma3::head(model, x)
}

/// With experts, both they and the dense network have a norm before and a norm after.
fn feed_forward<'a>(model: &Decoder<'a>, x: Plane<'a>, block: usize) -> Plane<'a> {
    let (dense, epsilon) = (gemma3::feed_forward(model, x, block), model.epsilon);
    if !model.has_experts() || !model.tracer.block_has("ffn_gate_inp.weight") {
        return dense;
    }
    let router_input = x.scaled_norm("ffn_gate_inp.scale", (model.hidden as f32).sqrt().recip(), epsilon);
    let activation = X.then(model.activation_or(Function::GeluTanh)) * Y;
    let mixture = Mixture { activation, router_input: Some(router_input), ..model.mixture(block) };
    let mixed = x.rms_norm("pre_ffw_norm_2", epsilon).mixture(mixture).rms_norm("post_ffw_norm_2", epsilon);
    dense.rms_norm("post_ffw_norm_1", epsilon).plus(mixed, "ffn_sum")
}

/// Of all blocks, one after another.
fn own_embeddings<'a>(model: &Decoder<'a>, x: Plane<'a>, size: usize) -> Plane<'a> {
    let width = model.blocks * size;
    // The norm cancels the projection's division by √hidden, except in its epsilon.
    let epsilon = model.epsilon * model.hidden as f32;
    let projected = x.linear("per_layer_model_proj", width).head_norm("per_layer_proj_norm", size, epsilon);
    let table = model.tracer.embed("per_layer_token_embd", model.vocabulary, width);
    let sum = (X + Y * (size as f32).sqrt()) * std::f32::consts::FRAC_1_SQRT_2;
    projected.combine(sum, table, "per_layer_input").called("per_layer_input")
}

fn attention<'a>(
    model: &Decoder<'a>,
    x: Plane<'a>,
    block: usize,
    (kind, window): (&Kind<'a>, Option<usize>),
    shares: bool,
) -> Plane<'a> {
    let (&Decoder { hidden, epsilon, .. }, &Kind { head_dim, rope, .. }) = (model, kind);
    let mut attention = model.attention_with(block, head_dim, window);
    attention.options.scale = 1.0;
    let (queries, keys) = (attention.heads * head_dim, attention.kv_heads * head_dim);
    let h = x.rms_norm("attn_norm", epsilon);
    h.may_join("attn_qkv", &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)]);
    let q = h.linear("attn_q", queries).head_norm("attn_q_norm", head_dim, epsilon).rope(head_dim, rope);
    if !shares {
        let k = h.linear("attn_k", keys);
        let v = if model.tracer.block_has("attn_v.weight") { h.linear("attn_v", keys) } else { k.called("attn_v") };
        let k = k.head_norm("attn_k_norm", head_dim, epsilon).rope(head_dim, rope);
        kind.caches.set(Some([k.cached(), v.bare_norm("attn_v_norm", head_dim, epsilon).cached()]));
    }
    let Some(caches) = kind.caches.get() else {
        model
            .settings
            .refuse(SHARING, "a block that shares needs an earlier one of its kind, with or without a window");
        return x;
    };
    q.attend_to(caches, None, attention).linear("attn_output", hidden)
}
