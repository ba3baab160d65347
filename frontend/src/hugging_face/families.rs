//! What each family has in `config.json` beyond Llama's settings.

use serde::Deserialize;
use serde_json::{Map, json};

use super::config::{Config, Translation};
use crate::metadata::Value;

/// Each `model_type`, and its architecture.
pub const MODEL_TYPES: &[(&str, &str)] = &[
    ("gemma3_text", "gemma3"),
    ("granite", "granite"),
    ("granitemoe", "granitemoe"),
    ("llama", "llama"),
    ("mistral", "llama"),
    ("phi3", "phi3"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3_moe", "qwen3moe"),
    ("qwen3_5_text", "qwen35"),
    ("qwen3_5_moe_text", "qwen35moe"),
];

/// The multimodal models whose `text_config` is that of an ordinary text model, and its usual type.
const WRAPPERS: [(&str, &str); 4] = [
    ("gemma3", "gemma3_text"),
    ("mistral3", "mistral"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
];

type Object = Map<String, serde_json::Value>;

/// The settings of the text model, with the defaults in which its family differs from Llama.
pub fn text_config(mut config: Object) -> Object {
    if let Some((_, text_type)) = WRAPPERS.iter().find(|(name, _)| config.get("model_type") == Some(&json!(name))) {
        config.insert("model_type".into(), json!(text_type));
        if let Some(serde_json::Value::Object(text)) = config.remove("text_config") {
            // Only the outer list has all the tokens that end a turn.
            let outer_ends = config.get("eos_token_id").filter(|ends| !ends.is_null()).cloned();
            config.extend(text.into_iter().chain(outer_ends.map(|ends| ("eos_token_id".into(), ends))));
        }
    }
    // Newer files give each kind of block its own RoPE.
    let of_kind = |kind: &str| config.get("rope_parameters")?.get(kind).cloned();
    if let (Some(full), windows) = (of_kind("full_attention"), of_kind("sliding_attention")) {
        config.extend(windows.and_then(|rope| Some(("rope_local_base_freq".into(), rope.get("rope_theta")?.clone()))));
        config.insert("rope_parameters".into(), full);
    }
    let serde_json::Value::Object(mut defaults) = defaults(config.get("model_type").and_then(|it| it.as_str())) else {
        return config;
    };
    defaults.extend(config);
    defaults
}

/// Those of `transformers`. A multimodal checkpoint leaves out whatever equals them.
fn defaults(model_type: Option<&str>) -> serde_json::Value {
    match model_type {
        Some("gemma3_text") => json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
            "tie_word_embeddings": true, "rope_theta": 1e6, "query_pre_attn_scalar": 256, "sliding_window_pattern": 6,
        }),
        Some("phi3") => json!({"rms_norm_eps": 1e-5, "sliding_window": null}),
        Some("granite" | "granitemoe") => json!({"attention_multiplier": 1.0}),
        Some("qwen3_5_text") => json!({"head_dim": 256, "partial_rotary_factor": 0.25}),
        // It has no dense network, and so may give no size for one.
        Some("qwen3_5_moe_text") => {
            json!({"head_dim": 256, "partial_rotary_factor": 0.25, "intermediate_size": 1, "norm_topk_prob": true})
        }
        _ => serde_json::Value::Null,
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Particulars {
    // Granite's.
    embedding_multiplier: Option<f64>,
    attention_multiplier: Option<f64>,
    residual_multiplier: Option<f64>,
    logits_scaling: Option<f64>,
    // Gemma's.
    hidden_activation: Option<String>,
    query_pre_attn_scalar: Option<f64>,
    rope_local_base_freq: Option<f64>,
    final_logit_softcapping: Option<f64>,
    attn_logit_softcapping: Option<f64>,
    use_bidirectional_attention: Option<bool>,
    pub sliding_window_pattern: Option<usize>,
    // Those of mixtures.
    num_experts: Option<usize>,
    num_local_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    moe_intermediate_size: Option<usize>,
    shared_expert_intermediate_size: Option<usize>,
    norm_topk_prob: Option<bool>,
    // Qwen3.5's.
    linear_conv_kernel_dim: Option<usize>,
    linear_key_head_dim: Option<usize>,
    linear_value_head_dim: Option<usize>,
    linear_num_key_heads: Option<usize>,
    linear_num_value_heads: Option<usize>,
    full_attention_interval: Option<usize>,
    mtp_num_hidden_layers: Option<usize>,
}

fn set_numbers<const N: usize>(out: &mut Translation, numbers: [(&str, Option<f64>); N]) {
    numbers
        .into_iter()
        .for_each(|(key, number)| number.into_iter().for_each(|number| out.set(key, Value::Float(number))));
}

fn set_counts<const N: usize>(out: &mut Translation, counts: [(&str, Option<usize>); N]) {
    counts.into_iter().for_each(|(key, count)| count.into_iter().for_each(|count| out.set_count(key, count)));
}

impl Config {
    pub(super) fn translate_particulars<'a>(&'a self, architecture: &str, out: &mut Translation<'a>) {
        let own = &self.particulars;
        if architecture.starts_with("granite") {
            let scales = [
                ("embedding_scale", own.embedding_multiplier),
                ("attention.scale", own.attention_multiplier),
                ("residual_scale", own.residual_multiplier),
                ("logit_scale", own.logits_scaling),
            ];
            set_numbers(out, scales);
        }
        if architecture == "gemma3" {
            own.translate_gemma(out);
        }
        if architecture.ends_with("moe") {
            own.translate_experts(out);
            if architecture.starts_with("qwen") && own.norm_topk_prob != Some(true) {
                out.refuse("experts without `norm_topk_prob`".into());
            }
        }
        if architecture.starts_with("qwen35") {
            self.translate_delta_net(out);
        }
    }

    fn translate_delta_net(&self, out: &mut Translation) {
        let own = &self.particulars;
        let sizes = [
            ("ssm.conv_kernel", own.linear_conv_kernel_dim),
            ("ssm.state_size", own.linear_key_head_dim),
            ("ssm.group_count", own.linear_num_key_heads),
            ("ssm.time_step_rank", own.linear_num_value_heads),
            ("full_attention_interval", own.full_attention_interval),
            ("nextn_predict_layers", own.mtp_num_hidden_layers),
            ("block_count", own.mtp_num_hidden_layers.map(|drafts| drafts.saturating_add(self.num_hidden_layers))),
        ];
        set_counts(out, sizes);
        if own.linear_value_head_dim != own.linear_key_head_dim {
            out.refuse("a `linear_value_head_dim` other than `linear_key_head_dim`".into());
        }
        if let Some(types) = &self.layer_types {
            // A draft block has attention.
            let drafts = std::iter::repeat_n(false, own.mtp_num_hidden_layers.unwrap_or(0).min(crate::limits::BLOCKS));
            out.set(
                "attention.recurrent_layers",
                Value::flags(types.iter().map(|kind| kind == "linear_attention").chain(drafts)),
            );
        }
    }
}

impl Particulars {
    fn translate_gemma<'a>(&'a self, out: &mut Translation<'a>) {
        let size = out.require("query_pre_attn_scalar", self.query_pre_attn_scalar);
        let numbers = [
            ("attention.scale", Some(size.sqrt().recip())),
            ("rope.freq_base_swa", self.rope_local_base_freq),
            ("final_logit_softcapping", self.final_logit_softcapping),
            ("attn_logit_softcapping", self.attn_logit_softcapping),
        ];
        set_numbers(out, numbers);
        if let Some(name) = &self.hidden_activation {
            out.set("hidden_activation", Value::Text(name.as_bytes()));
        }
        if self.use_bidirectional_attention == Some(true) {
            out.refuse("`use_bidirectional_attention`".into());
        }
    }

    fn translate_experts(&self, out: &mut Translation) {
        let counts = [
            ("expert_count", self.num_experts.or(self.num_local_experts)),
            ("expert_used_count", self.num_experts_per_tok),
            ("expert_feed_forward_length", self.moe_intermediate_size),
            ("expert_shared_feed_forward_length", self.shared_expert_intermediate_size),
        ];
        set_counts(out, counts);
    }
}
