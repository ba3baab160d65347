//! Keys and tensors that change a model's result, and so must not be passed over.
//!
//! Each tracer decides what it supports by what it reads. What is listed here is refused if the tracer left it unread.
//! Any other key is ignored, and any other tensor is skipped.

use crate::checkpoint::Checkpoint;
use crate::error::quoted;
use crate::limits;
use crate::metadata::Value;
use crate::settings::Settings;
use crate::tracer::Record;

/// The key, the values at which it does nothing, and what it asks for otherwise.
const SETTINGS: &[(&str, &[f32], &str)] = &[
    ("expert_count", &[0.0], "a mixture of experts"),
    ("moe_latent_size", &[0.0], "narrowing the experts' input"),
    ("attention.causal", &[1.0], "attention to later tokens"),
    ("pooling_type", &[-1.0, 0.0], "an embedding or reranking model"),
    ("classifier_free_guidance", &[0.0], "classifier-free guidance"),
    ("attention.rope_pattern", &[1.0], "leaving RoPE out of some blocks"),
    ("attention.max_alibi_bias", &[0.0], "ALiBi"),
    ("attention.clamp_kqv", &[0.0], "clamping in attention"),
    ("attention.scale", &[0.0], "another attention scale"),
    ("attention.output_scale", &[0.0, 1.0], "scaling the attention's output"),
    ("attention.value_scale", &[0.0, 1.0], "scaling the attention's values"),
    ("attention.temperature_scale", &[0.0], "an attention temperature"),
    ("attention.shared_kv_layers", &[0.0], "sharing a cache between blocks"),
    ("attn_logit_softcapping", &[0.0], "soft-capping"),
    ("final_logit_softcapping", &[0.0], "soft-capping"),
    ("logit_scale", &[0.0, 1.0], "scaling the logits"),
    ("embedding_scale", &[0.0, 1.0], "scaling the embedding"),
    ("residual_scale", &[0.0, 1.0], "scaling the residual"),
    ("use_parallel_residual", &[0.0], "a parallel residual"),
    ("swiglu_clamp", &[0.0], "clamping in the feed-forward network"),
    ("rope.freq_base_swa", &[], "a second RoPE base"),
    ("rope.scaling.alpha", &[0.0, 1.0], "NTK scaling"),
    ("rope.scaling.yarn_log_multiplier", &[0.0], "this variant of YaRN"),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0], "this variant of YaRN"),
    ("rope.scaling.yarn_attn_factor", &[1.0], "this variant of YaRN"),
];

/// The endings of such tensors' names.
const MODIFIERS: [&str; 6] = [
    ".scale",
    "norm.bias",
    "attn_sinks.weight",
    "ffn_norm_ada_down.weight",
    "ffn_latent_down.weight",
    "dense_2.weight",
];

/// Of the tensors of a multimodal model's other parts, which text does not pass through.
const OTHER_MODES: [&str; 8] =
    ["v.", "a.", "mm.", "visual.", "vision_tower.", "audio_tower.", "multi_modal_projector.", "embed_vision."];

pub fn is_of_other_mode(tensor: &str) -> bool {
    OTHER_MODES.iter().any(|prefix| tensor.strip_prefix("model.").unwrap_or(tensor).starts_with(prefix))
}

pub fn refuse_settings(settings: &Settings, head_dim: usize) {
    const VALUES: &str = "attention.value_length";
    if settings.unread(VALUES).is_some()
        && settings.integer(VALUES, 1..=limits::HEAD_DIM).is_some_and(|size| size != head_dim)
    {
        settings.refuse(VALUES, format_args!("must equal the keys' length, {head_dim}"));
    }
    for &(key, harmless, feature) in SETTINGS {
        let is_harmless = |value: &Value| value.number().is_some_and(|number| harmless.contains(&number));
        let Some(value) = settings.unread(key) else { continue };
        let each_harmless = value.elements().is_some_and(|all| all.take(limits::BLOCKS).all(|one| is_harmless(&one)));
        if !is_harmless(value) && !each_harmless {
            settings.refuse(key, format_args!("{feature} is not supported"));
        }
    }
    if settings.unread("rope.section_order").is_some_and(|order| *order != Value::Text(b"tyxz")) {
        settings.refuse("rope.section_order", "this architecture's RoPE has no sections");
    }
}

/// Tensors and keys that modify a weight that is used.
pub fn weight_modifiers(checkpoint: &Checkpoint, record: &Record) -> Vec<String> {
    let unread =
        checkpoint.tensors.keys().filter(|name| !record.weights.contains_key(*name) && !is_of_other_mode(name));
    let scales = unread.filter(|name| MODIFIERS.iter().any(|ending| name.ends_with(ending)));
    let scales = scales.map(|name| format!("tensor {} would change the result, and is not supported", quoted(name)));
    let is_rotated = checkpoint.metadata.keys().any(|key| key.starts_with("prism.hadamard."));
    let rotation = "the `prism.hadamard.*` keys say that its weights are rotated, which is not supported; \
                    use a file of this model without them";
    scales.chain(is_rotated.then(|| rotation.into())).collect()
}
