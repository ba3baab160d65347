//! Attention over the integer cache gives the same bits on every device, however a prompt is split.

use serde_json::Value;
use vttc_ir::Encoding;
use vttc_testkit::{Architecture, Config};

use crate::support::{Sandbox, chip_name, ids};

/// A model that is little but its attention. Through its second block, the logits depend on all rows of the first.
fn model(head_dim: usize, heads: usize, kv_heads: usize, window: Option<usize>) -> Config {
    let small = Config { blocks: 2, hidden: 32, feed_forward: 32, ..Config::preset("llama-f32") };
    Config { head_dim, heads, kv_heads, window, ..small }.with_encoding(Encoding::Q4_0)
}

fn run(sandbox: &Sandbox, prompt: &str, tokens: usize, options: &str) -> Value {
    let command = format!("run model.gguf --ids {prompt} -n {tokens} --ignore-eos --ctx 512 {options}");
    sandbox.json(&command)["runs"][0].take()
}

/// The host decodes three tokens. Each variant must do the same, and a prompt that ends in the first two must give the third.
fn assert_agree(sandbox: &Sandbox, length: u32, variants: &[&str]) {
    let expected = run(sandbox, &ids(length), 3, "");
    for variant in variants.iter().map(|variant| variant.replace("sim", chip_name())) {
        assert_eq!(run(sandbox, &ids(length), 3, &variant), expected, "{variant}");
    }
    let longer = format!("{},{},{}", ids(length), expected["ids"][0], expected["ids"][1]);
    assert_eq!(run(sandbox, &longer, 1, "")["logprobs"][0], expected["logprobs"][2], "prefilled");
}

const DEVICES: [&str; 3] = ["--device host:portable", "--device emu:1 --cores 3", "--device sim --cores 2"];

#[test]
fn it_is_the_default_unless_all_weights_are_f32() {
    let has_integers = |config: &Config, options: &str| {
        Sandbox::with_model(config).ok(&format!("report model.gguf --json {options}")).contains("int12/64")
    };
    let config = model(64, 2, 1, None);
    assert!(has_integers(&config, "") && has_integers(&config.clone().with_encoding(Encoding::F16), ""));
    assert!(!has_integers(&config, "--kv f16") && !has_integers(&config, "--precision exact"));
    assert!(!has_integers(&config.with_encoding(Encoding::F32), ""));
}

#[test]
fn decoding_crosses_into_a_third_block() {
    assert_agree(&Sandbox::with_model(&model(32, 2, 1, None)), 255, &DEVICES);
}

/// The window's edge crosses a block's while decoding. Three heads never fill a bundle evenly.
#[test]
fn a_window_leaves_a_block_behind() {
    assert_agree(&Sandbox::with_model(&model(32, 3, 1, Some(30))), 156, &DEVICES);
}

/// With 64 KV heads there is one way, so an item takes all of a step's bundles, in turns through both halves of Dst.
#[test]
fn an_item_takes_many_bundles() {
    assert_agree(&Sandbox::with_model(&model(32, 192, 64, None)), 30, &DEVICES[1..2]);
}

/// Three ways share a wide step's bundles, so those of an item lie far apart, and each block is seen by only some of them.
#[test]
fn bundles_enter_and_leave_a_window() {
    assert_agree(&Sandbox::with_model(&model(32, 62, 31, Some(70))), 150, &DEVICES[1..2]);
}

/// Such keys spread the scores over hundreds of nats, so the second block often outweighs the first and moves its base.
#[test]
fn keys_with_large_biases_agree() {
    let config = Config { architecture: Architecture::Qwen2, ..model(32, 4, 1, None) };
    let (sandbox, mut gguf) = (Sandbox::new(), config.gguf());
    for bias in gguf.tensor_mut("blk.0.attn_k.bias").data.as_chunks_mut().0 {
        *bias = (1000.0 * f32::from_le_bytes(*bias)).to_le_bytes();
    }
    gguf.write(&sandbox.path("model.gguf")).unwrap();
    assert_agree(&sandbox, 200, &DEVICES);
}

#[test]
fn sequences_in_one_step_do_not_affect_each_other() {
    let sandbox = Sandbox::with_model(&model(64, 3, 1, None));
    std::fs::write(sandbox.path("prompts"), "Once upon a time\na\nThe quick brown fox jumps over it\nb c\n").unwrap();
    let runs = |options: &str| sandbox.json(&format!("run model.gguf --prompts prompts -n 3 {options}"))["runs"].take();
    assert_eq!(runs("--batch 4 --device emu:2 --cores 3"), runs(""));
    assert_eq!(runs("--batch 4"), runs(""));
}

#[test]
fn every_shape_agrees() {
    for (head_dim, heads, kv_heads) in [(96, 1, 1), (128, 20, 1), (160, 2, 1), (256, 3, 1), (480, 1, 1), (512, 2, 1)] {
        assert_agree(&Sandbox::with_model(&model(head_dim, heads, kv_heads, None)), 9, &DEVICES[1..]);
    }
}
