//! A setting that changes the result is traced, or refused by name.

use vttc_frontend::Model;
use vttc_ir::{Op, RopeScaling};
use vttc_testkit::{Tensor, Value};

use crate::{assert_refused, assert_same, head_bias, op, open, small};

fn open_with(preset: &str, settings: &[(&str, Value)]) -> Result<Model, vttc_frontend::Error> {
    let config = small(preset);
    let mut gguf = config.gguf();
    for (key, value) in settings {
        gguf.set(&format!("{}.{key}", config.architecture.name()), value.clone());
    }
    open(&gguf)
}

#[track_caller]
fn assert_each_refused(preset: &str, settings: &[(&str, Value)]) {
    let keys: Vec<String> = settings.iter().map(|(key, _)| format!(".{key}` is ")).collect();
    assert_refused(open_with(preset, settings), &keys.iter().map(String::as_str).collect::<Vec<_>>());
}

#[test]
fn unsupported_settings_are_named_together() {
    let settings = [
        ("logit_scale", 8.0.into()),
        ("attention.causal", false.into()),
        ("attention.value_length", 16.into()),
        ("final_logit_softcapping", 30.0.into()),
        ("classifier_free_guidance", true.into()),
        ("attention.rope_pattern", Value::array([true, false])),
        ("rope.section_order", "zyxt".into()),
        ("hidden_activation", "gelu".into()),
        ("rope.scaling.type", "longrope".into()),
        ("rope.scaling.yarn_log_multiplier", 1.2.into()),
        ("rope.freq_base", Value::array([1e4, 1e6])),
    ];
    assert_each_refused("llama-f32", &settings);
    assert_each_refused("qwen35-f32", &[("rope.dimension_sections", Value::array([8, 4, 4, 0]))]);
    assert_each_refused("qwen35-f32", &[("rope.section_order", "xyzt".into())]);
    assert_each_refused("yarn", &[("rope.scaling.yarn_truncate", false.into())]);
}

#[test]
fn rotated_weights_and_a_prepended_space_are_refused() {
    let mut gguf = small("qwen3-f32").gguf();
    gguf.set("prism.hadamard.version", 1);
    gguf.set("tokenizer.ggml.metaspace.prepend_scheme", "first");
    assert_refused(open(&gguf), &["`prism.hadamard.*`", "prepend_scheme` is `first`"]);
}

#[test]
fn the_order_of_sections_leaves_text_alone() {
    let plain = open_with("qwen35-f32", &[]).unwrap();
    for order in ["tyxz", "zyxt"] {
        assert_same(&open_with("qwen35-f32", &[("rope.section_order", order.into())]).unwrap(), &plain);
    }
}

#[test]
fn the_separators_of_infill_end_generation() {
    let mut gguf = small("qwen3-f32").gguf();
    for (key, id) in [("pad", 7), ("rep", 8), ("sep", 9), ("pre", 10)] {
        gguf.set(&format!("tokenizer.ggml.fim_{key}_token_id"), id);
    }
    assert_eq!(open(&gguf).unwrap().vocabulary.end_of_turn, [7, 8, 9]);
}

#[test]
fn suppressed_tokens_join_the_bias_of_the_head() {
    let mut gguf = small("qwen2-f32").gguf();
    gguf.tensors.push(Tensor::f32("output.bias", &[300], &[0.5; 300]));
    gguf.set("tokenizer.ggml.suppress_tokens", Value::array([-1, 2, 299, 300].map(Value::I32)));
    assert_eq!(head_bias(&open(&gguf).unwrap())[..4], [0.5, 0.5, -1e20, 0.5]);
    gguf.set("tokenizer.ggml.suppress_tokens", Value::array(0..300));
    assert_refused(open(&gguf), &["`tokenizer.ggml.suppress_tokens`", "no token to choose"]);
}

#[test]
fn zero_absurd_and_mistyped_sizes() {
    let sizes = ["block_count", "context_length", "embedding_length", "feed_forward_length", "attention.head_count"];
    let more =
        ["attention.head_count_kv", "attention.key_length", "ssm.state_size", "ssm.group_count", "ssm.conv_kernel"];
    for wrong in [Value::U32(0), Value::I8(-1), Value::U32(u32::MAX), Value::U64(1 << 63), "4".into()] {
        for key in sizes.into_iter().chain(more) {
            assert_each_refused("qwen35-f32", &[(key, wrong.clone())]);
        }
    }
    assert_each_refused("qwen35-f32", &[("nextn_predict_layers", 5.into())]);
    assert_each_refused("llama-f32", &[("attention.head_count_kv", 3.into())]);
    assert_each_refused("llama-f32", &[("attention.head_count", Value::array([4]))]);
    assert_each_refused("llama-f32", &[("attention.layer_norm_rms_epsilon", f32::NAN.into())]);
    assert_each_refused("llama-f32", &[("rope.dimension_count", 66.into())]);
}

#[test]
fn the_older_key_scales_too_unless_the_type_is_none() {
    let scaling = |settings: &[(&str, Value)]| match op(&open_with("llama-f32", settings).unwrap(), "blk.0.attn_k_rope")
    {
        Op::Rope { rope, .. } => rope.scaling,
        other => panic!("{other:?}"),
    };
    assert_eq!(scaling(&[("rope.scale_linear", 2.0.into())]), RopeScaling::Linear { factor: 2.0 });
    assert_eq!(
        scaling(&[("rope.scaling.factor", 2.0.into()), ("rope.scaling.type", "none".into())]),
        RopeScaling::None
    );
    assert_eq!(scaling(&[("rope.scaling.factor", 0.0.into())]), RopeScaling::None);
}

#[test]
fn windows_follow_their_pattern() {
    let windows = |window: usize, pattern: Option<Value>| {
        let mut settings = vec![("attention.sliding_window", window.into())];
        settings.extend(pattern.map(|pattern| ("attention.sliding_window_pattern", pattern)));
        let model = open_with("qwen2-f32", &settings).unwrap();
        ["blk.0.attention", "blk.1.attention"].map(|name| match op(&model, name) {
            Op::Attention(attention) => attention.options.window,
            other => panic!("{other:?}"),
        })
    };
    assert_eq!(windows(8, None), [Some(8), Some(8)]);
    assert_eq!(windows(8, Some(2.into())), [Some(8), None]);
    assert_eq!(windows(8, Some(Value::array([false, true]))), [None, Some(8)]);
    assert_eq!(windows(4096, None), [None, None]);
}
