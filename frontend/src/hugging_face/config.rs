//! `config.json`, translated to GGUF keys. The defaults are those of the `transformers` library.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::families::{MODEL_TYPES, Particulars};
use super::tensors::Names;
use crate::error::quoted;
use crate::limits;
use crate::metadata::{Metadata, Value};
use crate::tracer::ROPE_DIVISORS;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub vocab_size: usize,
    pub tie_word_embeddings: bool,
    pub bos_token_id: Ids,
    pub eos_token_id: Ids,
    model_type: String,
    architectures: Option<Vec<String>>,
    pub(super) num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: Stated<f64>,
    hidden_act: Option<String>,
    rope_theta: Stated<f64>,
    partial_rotary_factor: Option<f64>,
    /// The older name of `rope_parameters`.
    rope_scaling: Option<RopeParameters>,
    rope_parameters: Option<RopeParameters>,
    sliding_window: Stated<usize>,
    use_sliding_window: bool,
    max_window_layers: Option<usize>,
    pub(super) layer_types: Option<Vec<String>>,
    quantization_config: Option<IgnoredAny>,
    /// Phi has it beside its RoPE's parameters.
    original_max_position_embeddings: Option<usize>,
    #[serde(flatten)]
    pub(super) particulars: Particulars,
}

/// A setting for which null does not mean the default.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(from = "Option<T>")]
enum Stated<T> {
    #[default]
    Absent,
    Null,
    As(T),
}

impl<T> From<Option<T>> for Stated<T> {
    fn from(value: Option<T>) -> Stated<T> {
        value.map_or(Stated::Null, Stated::As)
    }
}

impl<T> Stated<T> {
    /// `None` if it is null.
    fn or(self, default: T) -> Option<T> {
        match self {
            Stated::Absent => Some(default),
            Stated::Null => None,
            Stated::As(value) => Some(value),
        }
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct RopeParameters {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Stated<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<usize>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    attention_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale: Option<f64>,
    truncate: Option<bool>,
    long_factor: Vec<f32>,
    short_factor: Vec<f32>,
}

/// A token id, a list of them, or null.
#[derive(Default, Deserialize)]
#[serde(untagged)]
pub enum Ids {
    One(i64),
    Many(Vec<i64>),
    #[default]
    None,
}

impl Ids {
    pub fn below(&self, vocabulary_size: usize) -> impl Iterator<Item = u32> {
        const MOST: usize = 256;
        let ids = match self {
            Ids::One(id) => std::slice::from_ref(id),
            Ids::Many(ids) => ids,
            Ids::None => &[],
        };
        ids.iter()
            .take(MOST)
            .filter_map(|id| u32::try_from(*id).ok())
            .filter(move |id| (*id as usize) < vocabulary_size)
    }
}

#[derive(Default)]
pub struct Translation<'a> {
    pub metadata: Metadata<'a>,
    /// The tensors that follow from the settings.
    pub vectors: Vec<(&'static str, Vec<f32>)>,
    blocks: usize,
    architecture: &'static str,
    problems: Vec<String>,
}

impl<'a> Translation<'a> {
    pub fn names(&self) -> Names {
        Names { architecture: self.architecture, blocks: self.blocks }
    }

    pub(super) fn set(&mut self, key: &str, value: Value<'a>) {
        self.metadata.insert(format!("{}.{key}", self.architecture), value);
    }

    pub(super) fn set_count(&mut self, key: &str, count: usize) {
        self.set(key, Value::Integer(count as i128));
    }

    /// A number that no default can stand in for. Without it, translation goes on with 1.
    pub(super) fn require(&mut self, key: &str, value: Option<f64>) -> f64 {
        self.problems
            .extend(value.is_none().then(|| format!("config.json gives no number for `{key}`; set the model's own")));
        value.unwrap_or(1.0)
    }

    pub(super) fn refuse(&mut self, setting: String) {
        self.problems.push(format!("config.json has {setting}, which is not supported"));
    }
}

impl Config {
    pub fn translate(&self) -> Result<Translation<'_>, Vec<String>> {
        let Some(&(_, architecture)) = MODEL_TYPES.iter().find(|(name, _)| *name == self.model_type) else {
            let (name, supported) =
                (quoted(&self.model_type), Vec::from_iter(MODEL_TYPES.iter().map(|&(name, _)| name)).join(", "));
            return Err(vec![format!("the architecture {name} is not supported as safetensors; vttc has {supported}")]);
        };
        self.check_counts()?;
        let mut out = Translation { architecture, blocks: self.num_hidden_layers, ..Translation::default() };
        out.metadata.insert("general.architecture".into(), Value::Text(architecture.as_bytes()));
        let derived = if architecture == "qwen3" { 128 } else { self.hidden_size / self.num_attention_heads };
        let head_dim = self.head_dim.unwrap_or(derived);
        out.set_count("block_count", self.num_hidden_layers);
        out.set_count("context_length", self.max_position_embeddings);
        out.set_count("embedding_length", self.hidden_size);
        out.set_count("feed_forward_length", self.intermediate_size);
        out.set_count("attention.head_count", self.num_attention_heads);
        out.set_count("attention.head_count_kv", self.num_key_value_heads.unwrap_or(self.num_attention_heads));
        out.set_count("attention.key_length", head_dim);
        let epsilon = out.require("rms_norm_eps", self.rms_norm_eps.or(1e-6));
        out.set("attention.layer_norm_rms_epsilon", Value::Float(epsilon));
        self.translate_rope(head_dim, &mut out);
        self.translate_window(&mut out);
        self.translate_particulars(architecture, &mut out);

        if let Some(name) = &self.hidden_act {
            out.set("hidden_activation", Value::Text(name.as_bytes()));
        }
        if self.quantization_config.is_some() {
            out.problems
                .push("quantised safetensors (`quantization_config`) are not supported; use a GGUF file".into());
        }
        let is_generator = |class: &str| class.ends_with("ForCausalLM") || class.ends_with("ForConditionalGeneration");
        for class in self.architectures.iter().flatten().filter(|class| !is_generator(class)) {
            out.refuse(format!("the class {}, not a text generator", quoted(class)));
        }
        if out.problems.is_empty() { Ok(out) } else { Err(out.problems) }
    }

    fn check_counts(&self) -> Result<(), Vec<String>> {
        let counts = [
            ("vocab_size", self.vocab_size, limits::TOKENS),
            ("num_hidden_layers", self.num_hidden_layers, limits::BLOCKS),
            ("hidden_size", self.hidden_size, limits::WIDTH),
            ("intermediate_size", self.intermediate_size, limits::WIDTH),
            ("num_attention_heads", self.num_attention_heads, limits::HEADS),
            ("num_key_value_heads", self.num_key_value_heads.unwrap_or(1), limits::HEADS),
            ("head_dim", self.head_dim.unwrap_or(1), limits::HEAD_DIM),
            ("max_position_embeddings", self.max_position_embeddings, limits::CONTEXT),
        ];
        let wrong = counts.iter().filter(|(_, count, limit)| !(1..=*limit).contains(count));
        let problems: Vec<_> =
            wrong.map(|(key, _, limit)| format!("config.json needs `{key}` from 1 to {limit}")).collect();
        if problems.is_empty() { Ok(()) } else { Err(problems) }
    }

    fn translate_rope(&self, head_dim: usize, out: &mut Translation) {
        let rope = self.rope_scaling.clone().or(self.rope_parameters.clone()).unwrap_or_default();
        let newer_base = self.rope_parameters.as_ref().map(|rope| rope.rope_theta).unwrap_or_default();
        let bases = [rope.rope_theta, newer_base, self.rope_theta];
        let stated = bases.into_iter().find_map(|base| if let Stated::As(base) = base { Some(base) } else { None });
        let base = out.require("rope_theta", stated.or((!bases.contains(&Stated::Null)).then_some(10_000.0)));
        out.set("rope.freq_base", Value::Float(base));
        if let Some(share) = rope.partial_rotary_factor.or(self.partial_rotary_factor).filter(|share| *share != 1.0) {
            if !["phi3", "qwen35", "qwen35moe"].contains(&out.architecture) {
                out.refuse("a `partial_rotary_factor`".into());
            }
            out.set_count("rope.dimension_count", (head_dim as f64 * share) as usize);
        }
        let kind = rope.rope_type.as_deref().or(rope.r#type.as_deref()).unwrap_or("default");
        let factor =
            if ["linear", "yarn", "llama3"].contains(&kind) { out.require("factor", rope.factor) } else { 1.0 };
        let original = self.original_max_position_embeddings.or(rope.original_max_position_embeddings);
        let original = original.unwrap_or(self.max_position_embeddings);
        match kind {
            "default" => {}
            "linear" => out.set("rope.scaling.factor", Value::Float(factor)),
            "yarn" if rope.mscale.is_some() || rope.truncate == Some(false) => {
                out.refuse("YaRN with `mscale` or without `truncate`".into());
            }
            "yarn" => {
                out.set("rope.scaling.type", Value::Text(b"yarn"));
                out.set("rope.scaling.factor", Value::Float(factor));
                out.set_count("rope.scaling.original_context_length", original);
                out.set_count("context_length", self.max_position_embeddings.max((original as f64 * factor) as usize));
                // Here the attention factor replaces YaRN's own; in GGUF it multiplies it.
                let attention = rope.attention_factor.map(|given| given / (1.0 + 0.1 * factor.max(1.0).ln()));
                let options = [
                    ("attn_factor", attention),
                    ("yarn_beta_fast", rope.beta_fast),
                    ("yarn_beta_slow", rope.beta_slow),
                ];
                for (key, value) in options.into_iter().filter_map(|(key, value)| Some((key, value?))) {
                    out.set(&format!("rope.scaling.{key}"), Value::Float(value));
                }
            }
            "llama3" => {
                let (low, high) = (rope.low_freq_factor.unwrap_or(1.0), rope.high_freq_factor.unwrap_or(4.0));
                if factor < 1.0 || low >= high {
                    out.refuse("llama3 scaling with `factor` under 1, or `low_freq_factor` not below the high".into());
                }
                // Pairs that turn under `low` times in the original context slow down by `factor`; those that turn
                // over `high` times keep their speed.
                let divisor = |pair: usize| {
                    let turns = original as f64 * base.powf(-2.0 * pair as f64 / head_dim as f64) / TAU;
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 / (kept + (1.0 - kept) / factor)) as f32
                };
                out.vectors.push((ROPE_DIVISORS, (0..head_dim / 2).map(divisor).collect()));
            }
            "longrope" | "su" => {
                let stretch = rope.factor.unwrap_or(self.max_position_embeddings as f64 / original as f64).max(1.0);
                let gain = rope.attention_factor.unwrap_or((1.0 + stretch.ln() / (original as f64).ln()).sqrt());
                out.set("rope.scaling.attn_factor", Value::Float(gain));
                out.set_count("rope.scaling.original_context_length", original);
                out.vectors.push(("rope_factors_long.weight", rope.long_factor));
                out.vectors.push(("rope_factors_short.weight", rope.short_factor));
            }
            other => out.refuse(format!("RoPE scaling of the type {}", quoted(other))),
        }
    }

    /// Qwen's window applies only on request, and to the later blocks. Gemma's has a period if the blocks are not listed.
    fn translate_window(&self, out: &mut Translation) {
        let first = match self.model_type.as_str() {
            "mistral" | "phi3" | "gemma3_text" => 0,
            "qwen3_moe" if self.use_sliding_window => 0,
            "qwen2" | "qwen3" if self.use_sliding_window => self.max_window_layers.unwrap_or(28),
            _ => return,
        };
        let Some(window) = self.sliding_window.or(4096) else { return };
        let pattern = match (&self.layer_types, self.particulars.sliding_window_pattern) {
            (Some(types), _) => Value::flags(types.iter().map(|kind| kind == "sliding_attention")),
            (None, Some(period)) if self.model_type == "gemma3_text" => Value::Integer(period as i128),
            (None, _) => Value::flags((0..self.num_hidden_layers).map(|block| block >= first)),
        };
        out.set_count("attention.sliding_window", window);
        out.set("attention.sliding_window_pattern", pattern);
    }
}
