//! Undoes what llama.cpp's converter does for the families beyond Llama.

use serde_json::{Value, json};

use super::checkpoint_name;
use crate::config::CONV_TAPS;
use crate::families::{GRANITE_SCALES, SHORT_CONTEXT};
use crate::{Architecture, Config, DeltaNet, Family, Tensor};

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.data.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

fn changed(tensor: &Tensor, change: impl Fn(f32) -> f32) -> Tensor {
    Tensor::f32(&tensor.name, &tensor.shape, &Vec::from_iter(values(tensor).into_iter().map(change)))
}

/// Makes neighbours of the value heads of each key head. They fill `bytes`.
fn group_heads(bytes: &mut [u8], delta: DeltaNet) {
    let heads: Vec<&[u8]> = bytes.chunks(bytes.len() / delta.value_heads).collect();
    let grouped = (0..delta.key_heads).flat_map(|key| heads[key..].iter().step_by(delta.key_heads).copied());
    let grouped = grouped.collect::<Vec<_>>().concat();
    bytes.copy_from_slice(&grouped);
}

/// Granite has each expert's gate and up in one matrix.
pub(super) fn join_experts(tensors: &mut Vec<Tensor>) {
    let ups: Vec<Tensor> = tensors.extract_if(.., |tensor| tensor.name.contains("ffn_up_exps")).collect();
    for (gate, up) in tensors.iter_mut().filter(|tensor| tensor.name.contains("ffn_gate_exps")).zip(ups) {
        let bytes = up.data.len() / up.shape[2];
        gate.data =
            gate.data.chunks(bytes).zip(up.data.chunks(bytes)).flat_map(|(gate, up)| [gate, up].concat()).collect();
        gate.shape[1] *= 2;
        gate.name = gate.name.replace("ffn_gate_exps", "ffn_gate_up_exps");
    }
}

impl Config {
    /// Gemma 3 and Qwen3.5 are written as parts of a multimodal model, as they are published.
    pub(super) fn with_particulars(&self, mut config: Value) -> Value {
        let mut extend = |more: Value| config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        if let Some(experts) = self.experts {
            extend(json!({
                "model_type": if self.family().is_some() { "granitemoe" } else { "qwen3_moe" },
                "num_local_experts": experts.count, "num_experts_per_tok": experts.chosen, "norm_topk_prob": true,
                "moe_intermediate_size": self.feed_forward, "shared_expert_intermediate_size": experts.shared,
            }));
        }
        match self.architecture {
            Architecture::Family(Family::Granite) => {
                let keys = ["embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"];
                keys.into_iter().zip(GRANITE_SCALES).for_each(|(key, (_, scale))| extend(json!({key: scale})));
            }
            Architecture::Family(Family::Phi3) => {
                let factors = |kind: &str| values(self.gguf().tensor_mut(&format!("rope_factors_{kind}.weight")));
                extend(json!({
                    "partial_rotary_factor": 0.75, "original_max_position_embeddings": SHORT_CONTEXT,
                    "rope_scaling": {
                        "type": "longrope", "long_factor": factors("long"), "short_factor": factors("short"),
                        "attention_factor": 1.19,
                    },
                }));
            }
            Architecture::Family(Family::Gemma3) => {
                extend(json!({"model_type": "gemma3_text", "query_pre_attn_scalar": self.head_dim}));
                return json!({"model_type": "gemma3", "text_config": config});
            }
            Architecture::Qwen35(delta) => {
                let name = if self.experts.is_some() { "qwen3_5_moe" } else { "qwen3_5" };
                extend(json!({
                    "model_type": format!("{name}_text"), "full_attention_interval": delta.attention_interval,
                    "linear_conv_kernel_dim": CONV_TAPS, "mtp_num_hidden_layers": delta.draft_blocks,
                    "linear_key_head_dim": delta.head_dim, "linear_value_head_dim": delta.head_dim,
                    "linear_num_key_heads": delta.key_heads, "linear_num_value_heads": delta.value_heads,
                }));
                return json!({"model_type": name, "text_config": config});
            }
            _ => {}
        }
        config
    }

    /// The tensors that a checkpoint has for one of the GGUF file, under their names there.
    pub(super) fn unconverted(&self, mut tensor: Tensor) -> Vec<Tensor> {
        let gguf_name = tensor.name.clone();
        let (block, own) = match gguf_name.splitn(3, '.').collect::<Vec<_>>()[..] {
            ["blk", block, own] => (block.parse().unwrap(), own),
            _ => (0, gguf_name.as_str()),
        };
        let is_offset = matches!(self.architecture, Architecture::Qwen35(_) | Architecture::Family(Family::Gemma3));
        if is_offset && own.ends_with("norm.weight") && own != "ssm_norm.weight" {
            tensor = changed(&tensor, |weight| weight - 1.0);
        }
        if let Architecture::Qwen35(delta) = self.architecture {
            unconvert_delta_net(delta, own, &mut tensor);
        }
        let layer = if block < self.blocks {
            format!("model.layers.{block}")
        } else {
            format!("mtp.layers.{}", block - self.blocks)
        };
        let module = own.trim_end_matches(".weight");
        let is_stacked = self.family().is_some() || self.experts.is_some_and(|experts| experts.joined);
        if let (Some(stem), false) = (module.strip_prefix("ffn_").and_then(|it| it.strip_suffix("_exps")), is_stacked) {
            let experts = tensor.data.chunks(tensor.data.len() / tensor.shape[2]).enumerate();
            let alone = |(expert, data): (usize, &[u8])| {
                let name = format!("{layer}.mlp.experts.{expert}.{stem}_proj.weight");
                Tensor { data: data.into(), ..Tensor::new(&name, &tensor.shape[..2], tensor.encoding()) }
            };
            return experts.map(alone).collect();
        }
        if module == "ffn_gate_inp_shexp" {
            tensor.shape.push(1);
        }
        let name = match (self.own_module(module), module.strip_prefix("nextn.")) {
            // Qwen3.5's stacks are parameters of their own, and no module's weights.
            (Some(theirs), _) if theirs.starts_with("mlp.experts.") => format!("{layer}.{theirs}"),
            (Some(theirs), _) => format!("{layer}.{theirs}{}", &own[module.len()..]),
            (_, Some("eh_proj")) => "mtp.fc.weight".into(),
            (_, Some("enorm")) => "mtp.pre_fc_norm_embedding.weight".into(),
            (_, Some("hnorm")) => "mtp.pre_fc_norm_hidden.weight".into(),
            (_, Some(_)) => "mtp.norm.weight".into(),
            _ => checkpoint_name(&gguf_name).replace(&format!("model.layers.{block}"), &layer),
        };
        tensor.name = match (self.architecture, name.strip_prefix("model.")) {
            (Architecture::Qwen35(_), Some(rest)) => format!("model.language_model.{rest}"),
            (Architecture::Family(Family::Gemma3), _) => format!("language_model.{name}"),
            _ => name,
        };
        vec![tensor]
    }

    /// The name of a module of a block, if Llama has no such module or calls it differently.
    fn own_module(&self, module: &str) -> Option<&'static str> {
        Some(match (self.family(), module) {
            (Some(Family::Gemma3), "ffn_norm") => "pre_feedforward_layernorm",
            (Some(Family::Phi3), "attn_qkv") => "self_attn.qkv_proj",
            (Some(Family::Phi3), "ffn_up") => "mlp.gate_up_proj",
            (Some(Family::Granite), "ffn_gate_inp") => "block_sparse_moe.router.layer",
            (Some(Family::Granite), "ffn_gate_up_exps") => "block_sparse_moe.input_linear",
            (Some(Family::Granite), "ffn_down_exps") => "block_sparse_moe.output_linear",
            (_, "ffn_gate_up_exps") => "mlp.experts.gate_up_proj",
            (_, "ffn_down_exps") => "mlp.experts.down_proj",
            (_, "ffn_gate_shexp") => "mlp.shared_expert.gate_proj",
            (_, "ffn_up_shexp") => "mlp.shared_expert.up_proj",
            (_, "ffn_down_shexp") => "mlp.shared_expert.down_proj",
            (_, "ffn_gate_inp_shexp") => "mlp.shared_expert_gate",
            (_, "post_attention_norm") => "post_attention_layernorm",
            (_, "post_ffw_norm") => "post_feedforward_layernorm",
            (_, "ffn_gate_inp") => "mlp.gate",
            (_, "attn_qkv") => "linear_attn.in_proj_qkv",
            (_, "attn_gate") => "linear_attn.in_proj_z",
            (_, "ssm_alpha") => "linear_attn.in_proj_a",
            (_, "ssm_beta") => "linear_attn.in_proj_b",
            (_, "ssm_conv1d") => "linear_attn.conv1d",
            (_, "ssm_norm") => "linear_attn.norm",
            (_, "ssm_out") => "linear_attn.out_proj",
            (_, "ssm_a") => "linear_attn.A_log",
            (_, "ssm_dt.bias") => "linear_attn.dt_bias",
            _ => return None,
        })
    }
}

fn unconvert_delta_net(delta: DeltaNet, own: &str, tensor: &mut Tensor) {
    let row_bytes = tensor.encoding().row_bytes(tensor.shape[0]);
    match own.trim_end_matches(".weight") {
        "attn_qkv" | "ssm_conv1d" => {
            group_heads(&mut tensor.data[2 * delta.key_heads * delta.head_dim * row_bytes..], delta)
        }
        "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt.bias" => group_heads(&mut tensor.data, delta),
        "ssm_out" => tensor.data.chunks_mut(row_bytes).for_each(|row| group_heads(row, delta)),
        _ => {}
    }
    match own {
        "ssm_a" => *tensor = changed(tensor, |rate| (-rate).ln()),
        "ssm_conv1d.weight" => tensor.shape.insert(1, 1),
        _ => {}
    }
}
