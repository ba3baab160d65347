//! What would change a model's result, and no tracer computes. Keys that are not listed here are ignored.

use crate::checkpoint::Tensors;
use crate::error::quoted;
use crate::limits;
use crate::metadata::Value;
use crate::settings::Settings;

/// The key, the values at which it does nothing, and what it asks for otherwise.
const SETTINGS: [(&str, &[f32], &str); 22] = [
    ("expert_count", &[0.0], "a mixture of experts"),
    ("attention.causal", &[1.0], "attention to later tokens"),
    ("pooling_type", &[-1.0, 0.0], "an embedding or reranking model"),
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

pub fn refuse_settings(settings: &Settings) {
    for (key, harmless, feature) in SETTINGS {
        let is_harmless = |value: &Value| value.number().is_some_and(|number| harmless.contains(&number));
        let Some(value) = settings.get(key) else { continue };
        let each_harmless = value.elements().is_some_and(|all| all.take(limits::BLOCKS).all(|one| is_harmless(&one)));
        if !is_harmless(value) && !each_harmless {
            settings.refuse(key, format_args!("{feature} is not supported"));
        }
    }
    if settings.text("hidden_activation").is_some_and(|name| !["silu", "swish", "swiglu"].contains(&name.as_str())) {
        settings.refuse("hidden_activation", "only silu is supported");
    }
}

/// Tensors that cannot be skipped, because they modify one that is used.
pub fn tensors(tensors: &Tensors) -> impl Iterator<Item = String> {
    let scales = tensors.keys().filter(|name| name.ends_with(".scale") || name.ends_with("norm.bias"));
    scales.map(|name| format!("tensor {} would change the result, and is not supported", quoted(name)))
}
