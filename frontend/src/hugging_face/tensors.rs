//! A checkpoint's tensors as llama.cpp's converter would write them: their names, and the few vectors that it changes.

use vttc_ir::blocks;

use crate::architectures::is_of_other_mode;
use crate::checkpoint::{Tensor, Tensors};
use crate::files::Buffer;
use crate::limits;

/// The modules of `model.layers.N`.
const BLOCK_MODULES: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("block_sparse_moe.router.layer", "ffn_gate_inp"),
    ("block_sparse_moe.input_linear", "ffn_gate_up_exps"),
    ("block_sparse_moe.output_linear", "ffn_down_exps"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
];

/// Those of a block's tensors that are no module's weight or bias.
const BLOCK_TENSORS: &[(&str, &str)] = &[
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
];

/// The modules under `mtp`, beside its layers.
const DRAFT_MODULES: &[(&str, &str)] = &[
    ("fc", "eh_proj"),
    ("pre_fc_norm_embedding", "enorm"),
    ("pre_fc_norm_hidden", "hnorm"),
    ("norm", "shared_head_norm"),
];

#[derive(Clone, Copy)]
pub struct Names {
    pub architecture: &'static str,
    /// The draft blocks follow these.
    pub blocks: usize,
}

fn look_up(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|(theirs, _)| *theirs == name).map(|&(_, ours)| ours)
}

impl Names {
    /// Gemma and Qwen3.5 multiply by 1 plus a norm's weights. They also name their second norm differently in GGUF.
    fn has_offset_norms(self) -> bool {
        ["gemma3", "qwen35", "qwen35moe"].contains(&self.architecture)
    }

    pub fn in_gguf(self, name: &str) -> Option<String> {
        // A multimodal checkpoint has its text model a level down, on either side of `model`.
        let prefixes = ["language_model.", "model.", "language_model."];
        let name = prefixes.iter().fold(name, |name, prefix| name.strip_prefix(prefix).unwrap_or(name));
        let (name, first_block) = name.strip_prefix("mtp.").map_or((name, 0), |name| (name, self.blocks));
        if let Some((block, name)) = name.strip_prefix("layers.").and_then(|name| name.split_once('.')) {
            return Some(format!(
                "blk.{}.{}",
                first_block + usize::from(block.parse::<u16>().ok()?),
                self.in_block(name)?
            ));
        }
        let (module, parameter) = name.rsplit_once('.')?;
        if first_block > 0 {
            return Some(format!("blk.{first_block}.nextn.{}.{parameter}", look_up(DRAFT_MODULES, module)?));
        }
        let module =
            look_up(&[("embed_tokens", "token_embd"), ("norm", "output_norm"), ("lm_head", "output")], module)?;
        Some(format!("{module}.{parameter}"))
    }

    fn in_block(self, name: &str) -> Option<String> {
        if let Some(ours) = look_up(BLOCK_TENSORS, name) {
            return Some(ours.into());
        }
        let (module, parameter) = name.rsplit_once('.')?;
        if let Some((expert, module)) = module.strip_prefix("mlp.experts.").and_then(|rest| rest.split_once('.')) {
            return Some(format!("{}.{expert}.{parameter}", look_up(BLOCK_MODULES, &format!("mlp.{module}"))?));
        }
        let is_renamed = module == "post_attention_layernorm" && self.has_offset_norms();
        Some(format!(
            "{}.{parameter}",
            if is_renamed { "post_attention_norm" } else { look_up(BLOCK_MODULES, module)? }
        ))
    }

    /// Adds a buffer for each vector whose values change. What has the wrong shape or type stays, and is refused for that.
    pub fn convert(self, tensors: &mut Tensors, buffers: &mut Vec<Buffer>) {
        for (name, tensor) in tensors.iter_mut().filter(|(name, _)| !is_of_other_mode(name)) {
            if let (true, &[taps, 1, channels]) = (name.ends_with(".ssm_conv1d.weight"), &tensor.shape[..]) {
                tensor.shape = vec![taps, channels];
            }
            let is_norm = name.ends_with("norm.weight") && !name.ends_with("ssm_norm.weight");
            let is_vector = tensor.shape.len() == 1 && tensor.columns() <= limits::WIDTH && tensor.encoding.is_dense();
            if !is_vector || !(name.ends_with(".ssm_a") || is_norm && self.has_offset_norms()) {
                continue;
            }
            let change = |value: f32| if is_norm { value + 1.0 } else { -libm::expf(value) };
            let mut values = vec![0.0; tensor.columns()];
            blocks::decode_row(tensor.encoding, &buffers[tensor.buffer][tensor.bytes.clone()], &mut values);
            let (changed, buffer) =
                Tensor::computed(name, &Vec::from_iter(values.into_iter().map(change)), buffers.len());
            *tensor = changed;
            buffers.push(buffer);
        }
    }
}
