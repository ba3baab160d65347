//! The variants of each family that the presets do not show.

use vttc_ir::Op;
use vttc_testkit::{Architecture, Config, Family, Gguf, Latent, Tensor, Value};

use crate::{assert_refused, op, open};

fn with_key(preset: &str, key: &str, value: impl Into<Value>) -> Gguf {
    let config = Config::preset(preset);
    let mut gguf = config.gguf();
    gguf.set(&format!("{}.{key}", config.architecture.name()), value);
    gguf
}

#[test]
fn variants_that_are_not_implemented_are_refused_by_name() {
    let variants: [(&str, &str, Value); 6] = [
        ("deepseek2-f32", "expert_group_count", 4.into()),
        ("deepseek2-f32", "attention.temperature_scale", 0.1.into()),
        ("nemotron-f32", "moe_latent_size", 32.into()),
        ("nemotron-f32", "ssm.time_step_rank", 3.into()),
        ("gemma3-f32", "attn_logit_softcapping", 50.0.into()),
        ("gemma4-e-f32", "attention.shared_kv_layers", 3.into()),
    ];
    for (preset, key, value) in variants {
        assert_refused(open(&with_key(preset, key, value)), &[&format!(".{key}` is ")]);
    }
    let mut legacy = Config::preset("deepseek2-f32").gguf();
    legacy.remove("deepseek2.attention.key_length_mla");
    assert_refused(open(&legacy), &["convert the model again"]);

    let mut voxtral = Config::preset("mistral3-f32").gguf();
    voxtral.tensors.push(Tensor::f32("blk.0.ffn_norm_ada_down.weight", &[1], &[1.0]));
    assert_refused(open(&voxtral), &["`blk.0.ffn_norm_ada_down.weight` would change the result"]);
}

#[test]
fn the_tensors_for_images_are_skipped() {
    let mut gguf = Config::preset("gemma3-f32").gguf();
    gguf.tensors.push(Tensor::f32("v.post_layernorm.bias", &[1], &[1.0]));
    let skipped = open(&gguf).unwrap().skipped;
    assert_eq!(Vec::from_iter(skipped.iter().map(|it| it.reason.as_str())), ["for images or sound"]);
}

#[test]
fn only_the_gemma_3_of_62_blocks_scales_by_its_hidden_size() {
    let scale = |blocks| {
        let model = open(&Config { blocks, hidden: 128, ..Config::preset("gemma3-f32") }.gguf()).unwrap();
        let Op::Attention(attention) = op(&model, "blk.0.attention") else { panic!("it is another op") };
        attention.options.scale.powi(-2).round()
    };
    assert_eq!([61, 62].map(scale), [32.0, 64.0]);
}

#[test]
fn granite_may_do_without_rope() {
    let has_rope = |on: bool| {
        open(&with_key("granite-f32", "rope.scaling.finetuned", on)).unwrap().module.to_string().contains("rope")
    };
    assert_eq!([true, false].map(has_rope), [true, false]);
}

#[test]
fn deepseeks_small_models_make_their_queries_with_one_matrix() {
    let lite = Latent { query_rank: 0, rank: 96, turning: 32, value_dim: 32, dense_width: None };
    let config =
        Config { architecture: Architecture::Family(Family::DeepSeek2(lite)), ..Config::preset("deepseek2-f32") };
    let model = open(&config.gguf()).unwrap();
    assert_eq!((op(&model, "blk.0.attn_q"), model.skipped.len()), (&Op::MatMul, 0));
}
