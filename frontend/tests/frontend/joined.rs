//! Joined tensors trace as the separate ones do.

use vttc_ir::{Encoding, blocks};
use vttc_testkit::{Config, Gguf, Tensor};

use crate::{assert_refused, assert_same, open, small};

fn count(gguf: &Gguf, suffix: &str) -> usize {
    gguf.tensors.iter().filter(|tensor| tensor.name.ends_with(suffix)).count()
}

#[test]
fn every_architecture_takes_them() {
    for preset in ["llama-f32", "llama3-f32", "qwen2-f32", "qwen3-f32", "qwen35-f32"] {
        let apart = small(preset).gguf();
        let joined = apart.clone().joined();
        assert_eq!(["attn_k.weight", "attn_k.bias", "attn_gate.weight"].map(|name| count(&joined, name)), [0; 3]);
        let (model, clean) = (open(&joined).unwrap(), open(&apart).unwrap());
        assert_same(&model, &clean);
        assert!(model.skipped.iter().all(|tensor| tensor.reason.contains("MTP")), "{:?}", model.skipped);
    }
}

#[test]
fn in_every_weight_type() {
    for encoding in Encoding::all().filter(|&encoding| blocks::is_decodable(encoding)) {
        let apart = Config { blocks: 2, feed_forward: 256, ..Config::preset("qwen35-f32") };
        let apart = apart.with_encoding(encoding).gguf();
        let joined = apart.clone().joined();
        assert_eq!(["attn_qkv_gate.weight", "ssm_beta_alpha.weight"].map(|name| count(&joined, name)), [1; 2]);
        assert_same(&open(&joined).unwrap(), &open(&apart).unwrap());
    }
}

#[test]
fn biases_may_stay_apart() {
    let apart = small("qwen2-f32").gguf();
    let mut mixed = apart.clone().joined();
    mixed.tensors.retain(|tensor| !tensor.name.ends_with(".bias"));
    mixed.tensors.extend(apart.tensors.iter().filter(|tensor| tensor.name.ends_with(".bias")).cloned());
    assert_same(&open(&mixed).unwrap(), &open(&apart).unwrap());
}

#[test]
fn a_wrong_one_is_named_once() {
    let mut gguf = small("qwen35-f32").gguf().joined();
    gguf.tensor_mut("blk.0.ssm_beta_alpha.weight").shape[1] -= 1;
    let message = assert_refused(open(&gguf), &["`blk.0.ssm_beta_alpha.weight` has the shape [32, 15]", "[32, 16]"]);
    assert!(!message.contains("missing"), "{message}");

    let mut gguf = small("llama-f32").gguf().joined();
    gguf.tensors.push(Tensor::f32("blk.1.attn_v.weight", &[32, 128], &[0.0; 32 * 128]));
    assert_refused(open(&gguf), &["`blk.1.attn_v.weight` is there twice", "`blk.1.attn_qkv.weight`"]);

    let mut gguf = small("qwen2-f32").gguf().joined();
    gguf.tensor_mut("blk.0.attn_qkv.bias").type_id = Encoding::Q4_K as u32;
    assert_refused(open(&gguf), &["`blk.0.attn_qkv.bias` has a block that lies partly in `blk.0.attn_k.bias`"]);
}
