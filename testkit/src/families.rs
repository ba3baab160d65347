//! The architectures beyond Llama and Qwen, each as what it changes in Llama's keys and tensors.

mod tensors;

use crate::config::CONV_TAPS;
use crate::{Architecture, Config, Scaling, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Granite,
    Gemma3,
    Gemma4(Gemma4),
    Mistral3,
    Phi3,
    GptOss,
    /// Its first block is dense, as is DeepSeek's.
    Glm4Moe,
    DeepSeek2(Latent),
    Nemotron(Mamba),
}

/// The model's `head_dim` is that of a key, of which [`Latent::turning`] values turn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latent {
    /// With 0, one matrix makes the queries.
    pub query_rank: usize,
    pub rank: usize,
    pub turning: usize,
    pub value_dim: usize,
    /// Of the first block's dense network, if it is not as wide as an expert.
    pub dense_width: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mamba {
    pub heads: usize,
    pub head_dim: usize,
    pub groups: usize,
    pub state_dim: usize,
    /// A letter for each block, over and over: M for Mamba-2, E for experts and * for attention.
    pub pattern: &'static str,
}

impl Mamba {
    fn kind(self, block: usize) -> u8 {
        self.pattern.as_bytes()[block % self.pattern.len()]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemma4 {
    /// Of so many blocks, all but the last have a window.
    pub period: usize,
    /// Of the dense network beside the experts, if it is not as wide as they are.
    pub dense_width: Option<usize>,
    pub window_head_dim: usize,
    pub window_kv_heads: usize,
    /// The size of each block's own embedding. Without one, the blocks that have no window take v from k.
    pub own_embedding: usize,
    /// How many last blocks read earlier ones' caches.
    pub sharing_blocks: usize,
}

impl Gemma4 {
    fn has_window(self, block: usize) -> bool {
        !(block + 1).is_multiple_of(self.period)
    }
}

pub(crate) const GRANITE_SCALES: [(&str, f32); 4] =
    [("embedding_scale", 1.5), ("attention.scale", 0.2), ("residual_scale", 0.6), ("logit_scale", 1.25)];
/// The context that Phi's short divisors are for.
pub(crate) const SHORT_CONTEXT: usize = 16;

impl Family {
    pub fn name(self) -> &'static str {
        match self {
            Family::Granite => "granite",
            Family::Gemma3 => "gemma3",
            Family::Gemma4(_) => "gemma4",
            Family::Mistral3 => "mistral3",
            Family::Phi3 => "phi3",
            Family::GptOss => "gpt-oss",
            Family::Glm4Moe => "glm4moe",
            Family::DeepSeek2(_) => "deepseek2",
            Family::Nemotron(_) => "nemotron_h_moe",
        }
    }
}

impl Config {
    pub(crate) fn family(&self) -> Option<Family> {
        if let Architecture::Family(family) = self.architecture { Some(family) } else { None }
    }

    /// The values of a head that turn.
    pub(crate) fn rotary(&self) -> usize {
        match self.family() {
            Some(Family::Phi3) => self.head_dim / 4 * 3,
            Some(Family::Glm4Moe) => self.head_dim / 2,
            Some(Family::DeepSeek2(latent)) => latent.turning,
            _ => self.head_dim,
        }
    }

    fn each_block<T: Into<Value>>(&self, value: impl Fn(usize) -> T) -> Value {
        Value::array((0..self.blocks).map(value))
    }

    pub(crate) fn family_settings(&self) -> Vec<(&'static str, Value)> {
        let Some(family) = self.family() else { return Vec::new() };
        match family {
            Family::Granite => GRANITE_SCALES.map(|(key, scale)| (key, scale.into())).into(),
            Family::Gemma3 | Family::GptOss => Vec::new(),
            Family::Glm4Moe => self.late_experts_settings(),
            Family::DeepSeek2(latent) => {
                let sizes = [
                    ("feed_forward_length", latent.dense_width.unwrap_or(self.feed_forward)),
                    ("attention.q_lora_rank", latent.query_rank),
                    ("attention.kv_lora_rank", latent.rank),
                    ("attention.key_length", latent.rank + latent.turning),
                    ("attention.value_length", latent.rank),
                    ("attention.key_length_mla", self.head_dim),
                    ("attention.value_length_mla", latent.value_dim),
                ];
                let mut keys = self.late_experts_settings();
                keys.extend(sizes.map(|(key, size)| (key, size.into())));
                if self.scaling != Scaling::None {
                    // As DeepSeek V2 has it.
                    keys.push(("rope.scaling.yarn_log_multiplier", 0.0707.into()));
                    keys.extend([("expert_gating_func", 1.into()), ("expert_weights_norm", false.into())]);
                }
                keys
            }
            Family::Nemotron(mamba) => vec![
                (
                    "feed_forward_length",
                    self.each_block(|block| self.feed_forward * usize::from(mamba.kind(block) == b'E')),
                ),
                (
                    "attention.head_count_kv",
                    self.each_block(|block| self.kv_heads * usize::from(mamba.kind(block) == b'*')),
                ),
                ("attention.layer_norm_epsilon", self.epsilon.into()),
                ("expert_shared_feed_forward_length", (2 * self.feed_forward).into()),
                ("expert_weights_norm", true.into()),
                ("expert_weights_scale", 1.5.into()),
                ("ssm.conv_kernel", CONV_TAPS.into()),
                ("ssm.state_size", mamba.state_dim.into()),
                ("ssm.group_count", mamba.groups.into()),
                ("ssm.time_step_rank", mamba.heads.into()),
                ("ssm.inner_size", (mamba.heads * mamba.head_dim).into()),
            ],
            Family::Gemma4(gemma) => vec![
                ("feed_forward_length", gemma.dense_width.unwrap_or(self.feed_forward).into()),
                ("attention.key_length", self.head_dim.into()),
                ("attention.value_length", self.head_dim.into()),
                ("attention.key_length_swa", gemma.window_head_dim.into()),
                ("attention.value_length_swa", gemma.window_head_dim.into()),
                (
                    "attention.head_count_kv",
                    self.each_block(
                        |block| if gemma.has_window(block) { gemma.window_kv_heads } else { self.kv_heads },
                    ),
                ),
                ("attention.sliding_window_pattern", self.each_block(|block| gemma.has_window(block))),
                ("attention.shared_kv_layers", gemma.sharing_blocks.into()),
                ("embedding_length_per_layer_input", gemma.own_embedding.into()),
                ("rope.dimension_count", self.head_dim.into()),
                ("rope.dimension_count_swa", gemma.window_head_dim.into()),
                ("rope.freq_base_swa", 2e4.into()),
                ("final_logit_softcapping", 10.0.into()),
            ],
            Family::Mistral3 => {
                vec![("rope.scaling.yarn_log_multiplier", 1.0.into()), ("attention.temperature_scale", 0.4.into())]
            }
            Family::Phi3 => vec![
                ("rope.dimension_count", self.rotary().into()),
                ("rope.scaling.original_context_length", SHORT_CONTEXT.into()),
                ("rope.scaling.attn_factor", 1.19.into()),
            ],
        }
    }

    fn late_experts_settings(&self) -> Vec<(&'static str, Value)> {
        vec![
            ("rope.dimension_count", self.rotary().into()),
            ("leading_dense_block_count", 1.into()),
            ("expert_shared_count", 1.into()),
            ("expert_gating_func", 2.into()),
            ("expert_weights_norm", true.into()),
            ("expert_weights_scale", 1.8.into()),
        ]
    }
}
