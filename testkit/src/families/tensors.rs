//! The tensors of each family.

use std::collections::BTreeMap;

use super::{Family, Gemma4, Latent, Mamba};
use crate::config::CONV_TAPS;
use crate::{Config, Random, Tensor};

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

    /// A dense network, or with a suffix a shared expert.
    fn gated(&mut self, suffix: &str, hidden: usize, width: usize) {
        self.weights(&[&format!("ffn_gate{suffix}"), &format!("ffn_up{suffix}")], &[hidden, width]);
        self.weights(&[&format!("ffn_down{suffix}")], &[width, hidden]);
    }

    fn biases(&mut self, names: &[&str]) {
        for name in names {
            let outputs = self.shapes[&format!("blk.{}.{name}.weight", self.index)][1];
            self.set(&format!("{name}.bias"), &[outputs]);
        }
    }

    fn remove(&mut self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.shapes.remove(&format!("blk.{}.{name}.weight", self.index)));
    }
}

const ATTENTION: [&str; 4] = ["attn_q", "attn_k", "attn_v", "attn_output"];
const EXPERTS: [&str; 4] = ["ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];

impl Config {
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
            Family::GptOss => {
                block.remove(&["ffn_norm"]);
                block.weights(&["post_attention_norm"], &[hidden]);
                block.weights(&["attn_sinks"], &[heads]);
                block.biases(&ATTENTION);
            }
            Family::Glm4Moe => {
                block.remove(&["ffn_norm"]);
                block.weights(&["post_attention_norm"], &[hidden]);
                block.biases(&ATTENTION[..3]);
                // A real model has these in all blocks or in none.
                block.weights(&["attn_q_norm", "attn_k_norm"][..2 * (block.index % 2)], &[head_dim]);
                self.reshape_late_experts(block, None);
            }
            Family::DeepSeek2(latent) => self.reshape_deepseek(latent, block),
            Family::Nemotron(mamba) => self.reshape_nemotron(mamba, block),
            Family::Phi3 => {
                block.remove(&["attn_q", "attn_k", "attn_v", "ffn_gate"]);
                block.weights(&["attn_qkv"], &[hidden, (heads + 2 * kv_heads) * head_dim]);
                block.weights(&["ffn_up"], &[hidden, 2 * self.feed_forward]);
            }
        }
    }

    fn expert_count(&self) -> usize {
        self.experts.expect("this family has experts").count
    }

    fn reshape_late_experts(&self, block: &mut Block, dense_width: Option<usize>) {
        if block.index == 0 {
            block.remove(&EXPERTS);
            return block.gated("", self.hidden, dense_width.unwrap_or(self.feed_forward));
        }
        block.gated("_shexp", self.hidden, self.feed_forward);
        block.set("exp_probs_b.bias", &[self.expert_count()]);
    }

    fn reshape_deepseek(&self, latent: Latent, block: &mut Block) {
        let Config { hidden, heads, head_dim, .. } = *self;
        block.remove(&["attn_k", "attn_v"]);
        if latent.query_rank > 0 {
            block.remove(&["attn_q"]);
            block.weights(&["attn_q_a"], &[hidden, latent.query_rank]);
            block.weights(&["attn_q_a_norm"], &[latent.query_rank]);
            block.weights(&["attn_q_b"], &[latent.query_rank, heads * head_dim]);
        }
        block.weights(&["attn_kv_a_mqa"], &[hidden, latent.rank + latent.turning]);
        block.weights(&["attn_kv_a_norm"], &[latent.rank]);
        block.weights(&["attn_k_b"], &[head_dim - latent.turning, latent.rank, heads]);
        block.weights(&["attn_v_b"], &[latent.rank, latent.value_dim, heads]);
        block.weights(&["attn_output"], &[heads * latent.value_dim, hidden]);
        self.reshape_late_experts(block, latent.dense_width);
    }

    fn reshape_nemotron(&self, mamba: Mamba, block: &mut Block) {
        let (hidden, kind) = (self.hidden, mamba.kind(block.index));
        block.remove(&["ffn_norm"]);
        block.remove(if kind == b'E' { &["ffn_gate_exps"] } else { &EXPERTS });
        block.remove(if kind == b'*' { &[] } else { &ATTENTION });
        if kind == b'E' {
            block.gated("_shexp", hidden, 2 * self.feed_forward);
            block.remove(&["ffn_gate_shexp"]);
            block.set("exp_probs_b.bias", &[self.expert_count()]);
        }
        if kind == b'M' {
            let inner = mamba.heads * mamba.head_dim;
            let channels = inner + 2 * mamba.groups * mamba.state_dim;
            block.weights(&["ssm_in"], &[hidden, inner + channels + mamba.heads]);
            block.weights(&["ssm_conv1d"], &[CONV_TAPS, channels]);
            block.set("ssm_conv1d.bias", &[channels]);
            block.set("ssm_dt.bias", &[mamba.heads]);
            ["ssm_a", "ssm_d"].into_iter().for_each(|name| block.set(name, &[1, mamba.heads]));
            block.weights(&["ssm_norm"], &[inner / mamba.groups, mamba.groups]);
            block.weights(&["ssm_out"], &[inner, hidden]);
        }
    }

    fn reshape_gemma4(&self, gemma: Gemma4, block: &mut Block) {
        let (hidden, slides) = (self.hidden, gemma.has_window(block.index));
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
        if let Some(experts) = self.experts {
            block.gated("", hidden, gemma.dense_width.unwrap_or(self.feed_forward));
            block.weights(&["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"], &[hidden]);
            block.set("ffn_gate_inp.scale", &[hidden]);
            block.set("ffn_down_exps.scale", &[experts.count]);
        }
        if block.index + gemma.sharing_blocks >= self.blocks {
            block.remove(&["attn_k", "attn_v", "attn_k_norm"]);
        }
    }

    /// The vectors for which the usual values would hide a part of the model, or make it chaotic.
    pub(crate) fn family_data(&self, tensor: &Tensor) -> Option<Vec<u8>> {
        let count: usize = tensor.shape.iter().product();
        let root = (count as f32).sqrt();
        let (low, high) = match (self.family()?, tensor.name.trim_end_matches(".weight").splitn(3, '.').last()?) {
            // The embedding has been multiplied by that root.
            (Family::Gemma3 | Family::Gemma4(_), "post_attention_norm" | "post_ffw_norm" | "post_norm") => {
                (0.3 * root, 0.9 * root)
            }
            (Family::Gemma4(_), "attn_q_norm") => (0.7 / root, 2.0 / root),
            (_, "pre_ffw_norm_2" | "post_ffw_norm_1" | "post_ffw_norm_2" | "ffn_down_exps.scale") => (0.5, 1.5),
            (_, "ffn_gate_inp.scale") => (0.5 * root, 1.5 * root),
            (_, "ssm_norm" | "ssm_d") => (0.5, 1.5),
            (_, "ssm_a") => (-0.5, -0.02),
            (_, "attn_sinks") => (0.0, 3.0),
            (_, "exp_probs_b.bias") => (-0.2, 0.2),
            // So large that the experts reach their clamps.
            (Family::GptOss, "ffn_gate_exps.bias" | "ffn_up_exps.bias") => (-8.0, 8.0),
            (_, "layer_output_scale") => (0.5, 0.9),
            (_, "rope_factors_long") => (2.0, 8.0),
            (_, "rope_factors_short") => (1.0, 2.0),
            _ => return None,
        };
        let mut random = Random::named(self.seed, &tensor.name);
        Some((0..count).flat_map(|_| random.between(low, high).to_le_bytes()).collect())
    }
}
