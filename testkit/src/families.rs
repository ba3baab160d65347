//! The architectures beyond Llama and Qwen, each as what it changes in Llama's keys and tensors.

use std::collections::BTreeMap;

use crate::{Architecture, Config, Random, Tensor, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Granite,
    Gemma3,
    Gemma4(Gemma4),
    Mistral3,
    Phi3,
}

/// Its even blocks have a window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemma4 {
    pub window_head_dim: usize,
    pub window_kv_heads: usize,
    /// The size of each block's own embedding. Without one, the blocks that have no window take v from k.
    pub own_embedding: usize,
    /// How many last blocks read earlier ones' caches.
    pub sharing_blocks: usize,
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
        }
    }
}

/// The tensors of a model, as one block of it sees them.
struct Block<'a> {
    shapes: &'a mut BTreeMap<String, Vec<usize>>,
    index: usize,
}

impl Block<'_> {
    fn set(&mut self, name: &str, shape: &[usize]) {
        self.shapes.insert(format!("blk.{}.{name}", self.index), shape.into());
    }

    fn weights(&mut self, names: &[&str], shape: &[usize]) {
        names.iter().for_each(|name| self.set(&format!("{name}.weight"), shape));
    }

    fn remove(&mut self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.shapes.remove(&format!("blk.{}.{name}.weight", self.index)));
    }
}

impl Config {
    pub(crate) fn family(&self) -> Option<Family> {
        if let Architecture::Family(family) = self.architecture { Some(family) } else { None }
    }

    /// The values of a head that turn.
    pub(crate) fn rotary(&self) -> usize {
        if self.family() == Some(Family::Phi3) { self.head_dim / 4 * 3 } else { self.head_dim }
    }

    fn each_block<T: Into<Value>>(&self, value: impl Fn(usize) -> T) -> Value {
        Value::array((0..self.blocks).map(value))
    }

    pub(crate) fn family_settings(&self) -> Vec<(&'static str, Value)> {
        let Some(family) = self.family() else { return Vec::new() };
        match family {
            Family::Granite => GRANITE_SCALES.map(|(key, scale)| (key, scale.into())).into(),
            Family::Gemma3 => Vec::new(),
            Family::Gemma4(gemma) => vec![
                ("attention.key_length", self.head_dim.into()),
                ("attention.value_length", self.head_dim.into()),
                ("attention.key_length_swa", gemma.window_head_dim.into()),
                ("attention.value_length_swa", gemma.window_head_dim.into()),
                ("attention.head_count_kv", self.each_block(|block| [gemma.window_kv_heads, self.kv_heads][block % 2])),
                ("attention.sliding_window_pattern", self.each_block(|block| block % 2 == 0)),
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

    pub(crate) fn reshaped(&self, llama: Vec<(String, Vec<usize>)>) -> Vec<(String, Vec<usize>)> {
        let Some(family) = self.family() else { return llama };
        let mut shapes: BTreeMap<_, _> = llama.into_iter().collect();
        (0..self.blocks).for_each(|index| self.reshape_block(family, &mut Block { shapes: &mut shapes, index }));
        let mut set = |name: &str, shape: &[usize]| _ = shapes.insert(format!("{name}.weight"), shape.into());
        match family {
            Family::Gemma4(Gemma4 { own_embedding, .. }) => {
                set("rope_freqs", &[self.head_dim / 2]);
                if own_embedding > 0 {
                    set("per_layer_token_embd", &[self.blocks * own_embedding, self.vocabulary]);
                    set("per_layer_model_proj", &[self.hidden, self.blocks * own_embedding]);
                    set("per_layer_proj_norm", &[own_embedding]);
                }
            }
            Family::Phi3 => {
                ["rope_factors_long", "rope_factors_short"].into_iter().for_each(|name| set(name, &[self.rotary() / 2]))
            }
            _ => {}
        }
        shapes.into_iter().collect()
    }

    fn reshape_block(&self, family: Family, block: &mut Block) {
        let Config { hidden, heads, kv_heads, head_dim, .. } = *self;
        match family {
            Family::Granite | Family::Mistral3 => {}
            Family::Gemma3 => {
                block.weights(&["post_attention_norm", "post_ffw_norm"], &[hidden]);
                block.weights(&["attn_q_norm", "attn_k_norm"], &[head_dim]);
            }
            Family::Gemma4(gemma) => self.reshape_gemma4(gemma, block),
            Family::Phi3 => {
                block.remove(&["attn_q", "attn_k", "attn_v", "ffn_gate"]);
                block.weights(&["attn_qkv"], &[hidden, (heads + 2 * kv_heads) * head_dim]);
                block.weights(&["ffn_up"], &[hidden, 2 * self.feed_forward]);
            }
        }
    }

    fn reshape_gemma4(&self, gemma: Gemma4, block: &mut Block) {
        let (hidden, slides) = (self.hidden, block.index.is_multiple_of(2));
        let (kv_heads, head_dim) =
            if slides { (gemma.window_kv_heads, gemma.window_head_dim) } else { (self.kv_heads, self.head_dim) };
        block.weights(&["post_attention_norm", "post_ffw_norm"], &[hidden]);
        block.weights(&["attn_q_norm", "attn_k_norm"], &[head_dim]);
        block.weights(&["attn_q"], &[hidden, self.heads * head_dim]);
        block.weights(&["attn_k", "attn_v"], &[hidden, kv_heads * head_dim]);
        block.weights(&["attn_output"], &[self.heads * head_dim, hidden]);
        block.weights(&["layer_output_scale"], &[1]);
        if gemma.own_embedding > 0 {
            block.weights(&["inp_gate"], &[hidden, gemma.own_embedding]);
            block.weights(&["proj"], &[gemma.own_embedding, hidden]);
            block.weights(&["post_norm"], &[hidden]);
        } else if !slides {
            block.remove(&["attn_v"]);
        }
        if block.index + gemma.sharing_blocks >= self.blocks {
            block.remove(&["attn_k", "attn_v", "attn_k_norm"]);
        }
    }

    /// The vectors for which the usual values would hide a part of the model, or make it chaotic.
    pub(crate) fn family_data(&self, tensor: &Tensor) -> Option<Vec<u8>> {
        let count: usize = tensor.shape.iter().product();
        let root = (count as f32).sqrt();
        let (low, high) = match (self.family()?, tensor.name.rsplit('.').nth(1)?) {
            // The embedding has been multiplied by that root.
            (Family::Gemma3 | Family::Gemma4(_), "post_attention_norm" | "post_ffw_norm" | "post_norm") => {
                (0.3 * root, 0.9 * root)
            }
            (Family::Gemma4(_), "attn_q_norm") => (0.7 / root, 2.0 / root),
            (_, "layer_output_scale") => (0.5, 0.9),
            (_, "rope_factors_long") => (2.0, 8.0),
            (_, "rope_factors_short") => (1.0, 2.0),
            _ => return None,
        };
        let mut random = Random::named(self.seed, &tensor.name);
        Some((0..count).flat_map(|_| random.between(low, high).to_le_bytes()).collect())
    }
}
