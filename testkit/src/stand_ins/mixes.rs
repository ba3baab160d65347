//! Which matrix has which type in published files.

use vttc_ir::Encoding::{self, *};

use crate::Config;

/// From the model, a matrix's name within its block, and that block.
pub(super) type Mix = fn(&Config, &str, usize) -> Encoding;

/// llama-quantize favours the outer eighths of the blocks, and every third one between them.
fn is_favoured(block: usize, blocks: usize) -> bool {
    block < blocks / 8 || block >= 7 * blocks / 8 || (block - blocks / 8) % 3 == 2
}

pub(super) fn q4_k_m(model: &Config, role: &str, block: usize) -> Encoding {
    match role {
        "output" => Q6_K,
        "token_embd" if model.tied => Q6_K,
        "attn_v" | "attn_qkv" | "ffn_down" | "ffn_down_exps" if is_favoured(block, model.all_blocks()) => Q6_K,
        _ => Q4_K,
    }
}

pub(super) fn llama_70b(model: &Config, role: &str, block: usize) -> Encoding {
    match (role, q4_k_m(model, role, block)) {
        ("attn_v", Q4_K) => Q5_K,
        (_, usual) => usual,
    }
}

/// Every sixth block has no values of its own, and is not counted.
pub(super) fn gemma4(model: &Config, role: &str, block: usize) -> Encoding {
    match role {
        "attn_v" if is_favoured(block - block / 6, model.blocks - model.blocks / 6) => Q6_K,
        "attn_v" => Q4_K,
        _ => q4_k_m(model, role, block),
    }
}

pub(super) fn mxfp4(_: &Config, role: &str, _: usize) -> Encoding {
    if role.ends_with("_exps") { MXFP4 } else { Q8_0 }
}

/// Unsloth's Q4_K_M.
pub(super) fn qwen_dense(model: &Config, role: &str, block: usize) -> Encoding {
    match role {
        "ssm_alpha" | "ssm_beta" => F32,
        "ssm_out" => Q5_K,
        "nextn.eh_proj" => Q8_0,
        _ => q4_k_m(model, role, block),
    }
}

/// Unsloth's UD-Q4_K_M. Three blocks have six bits in their down matrices, and which ones is a guess.
pub(super) fn qwen_experts(_: &Config, role: &str, block: usize) -> Encoding {
    match role {
        "ssm_alpha" | "ssm_beta" => F32,
        "output" => Q6_K,
        "ffn_down_exps" if [34, 38, 39].contains(&block) => Q6_K,
        "ffn_down_exps" => Q5_K,
        "ffn_gate_exps" | "ffn_up_exps" => Q4_K,
        _ => Q8_0,
    }
}

/// APEX I-Nano. This has the published file's size and its count of each type, but may place them otherwise.
pub(super) fn nano(model: &Config, role: &str, block: usize) -> Encoding {
    let Some(blocks_after) = model.blocks.checked_sub(block + 1) else { return Q8_0 };
    match (role, block.min(blocks_after)) {
        ("output", _) => Q6_K,
        ("attn_qkv", _) | ("ffn_gate" | "ffn_up", ..5) | ("ffn_down", 5..10) => Q3_K,
        ("attn_gate" | "ssm_alpha" | "ssm_beta", _) | ("ffn_gate" | "ffn_up", 5..10) => IQ3_XXS,
        ("token_embd", _) | ("ffn_up" | "ffn_down", 10..) => IQ2_S,
        ("ffn_gate", 10..) => IQ2_XXS,
        _ => Q4_K,
    }
}
