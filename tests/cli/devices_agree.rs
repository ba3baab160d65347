//! One model, one answer: every device, target and number of cores gives the host's bits.

use serde_json::Value;
use vttc_ir::Encoding;
use vttc_testkit::{Architecture, Config, DeltaNet};

use crate::support::{Sandbox, chip_name, ids};

/// Logprobs are printed with as many digits as tell f32 values apart, so equal text means equal bits.
fn runs(sandbox: &Sandbox, [prompt, tokens]: [u32; 2], options: &str) -> Value {
    let mut output = sandbox.json(&format!("run model.gguf --ids {} -n {tokens} --ignore-eos {options}", ids(prompt)));
    assert_eq!(output["runs"][0]["logprobs"].as_array().unwrap().len(), tokens as usize);
    output["runs"].take()
}

/// Each of `variants`, added to `options`, must give what the host gives with `options` alone.
fn assert_agree(config: &Config, lengths: [u32; 2], options: &str, variants: &[&str]) {
    let sandbox = Sandbox::with_model(config);
    let expected = runs(&sandbox, lengths, options);
    for variant in variants {
        let variant = if variant.contains("sim") { variant.replace("sim", chip_name()) } else { variant.to_string() };
        let options = format!("{options} {variant}");
        assert_eq!(runs(&sandbox, lengths, &options), expected, "{} with {options}", config.name);
    }
}

/// A step that ends inside its second octet of rows, and a step of one.
const SHORT: [u32; 2] = [9, 2];
/// A full step, one that ends inside its third octet, and a step of one.
const LONG: [u32; 2] = [51, 2];

fn one_block(preset: &str) -> Config {
    Config { blocks: 1, feed_forward: 256, ..Config::preset(preset) }
}

macro_rules! forty_tokens_on_the_simulator {
    ($($test:ident $preset:literal),*) => {$(
        #[test]
        fn $test() {
            assert_agree(&Config::preset($preset), [2, 40], "", &["--device sim"]);
        }
    )*};
}

forty_tokens_on_the_simulator!(
    forty_tokens_of_llama "llama-q4_k_m",
    forty_tokens_of_llama3 "llama3-q4_k_m",
    forty_tokens_of_qwen2 "qwen2-q4_k_m",
    forty_tokens_of_qwen3 "qwen3-q4_k_m",
    forty_tokens_of_qwen35 "qwen35-q4_k_m"
);

#[test]
fn every_type_in_one_model_agrees_with_and_without_minus_zero() {
    let variants = ["--device host:portable", "--device emu:1 --cores 13", "--device sim --cores 7 --no-minus-zero"];
    assert_agree(&Config::preset("all-types"), SHORT, "", &variants);
    assert_agree(&Config::preset("columns-576"), SHORT, "", &["--device sim --cores 7 --no-minus-zero"]);
}

/// Two traces that each fitted the window would take less. So the test above also runs overlays that replace routines.
#[test]
fn the_code_of_every_type_does_not_fit_the_window() {
    let report = Sandbox::with_model(&Config::preset("all-types")).json("report model.gguf --cores 13");
    let ranges = report["buffers"].as_array().unwrap().iter().filter(|range| range["kind"] == "code");
    let sizes: Vec<u64> = ranges.map(|range| range["size"].as_u64().unwrap()).collect();
    assert!(matches!(sizes[..], [l1, stored] if l1 <= 160 << 10 && stored > 2 * l1), "{sizes:?}");
}

/// The portable device runs the lane program. 288 columns end inside a run and inside a pair of vectors.
#[test]
fn the_shortcut_for_unquantised_weights_gives_the_lane_programs_bits() {
    for encoding in [Encoding::F32, Encoding::F16, Encoding::BF16] {
        let config = Config { hidden: 288, feed_forward: 608, vocabulary: 523, ..one_block("qwen2-f32") };
        assert_agree(&config.with_encoding(encoding), LONG, "", &["--device host:portable"]);
    }
}

/// The prompts take a wide step and a narrow one, and the last matrix is shared out by tile.
#[test]
fn the_shortcuts_for_norms_gates_and_terms_change_no_bit() {
    let config = Config { hidden: 256, feed_forward: 4096, ..one_block("llama-q4_k_m") };
    for (encoding, precision) in [(Encoding::Q4_0, "balanced"), (Encoding::Q4_0, "exact"), (Encoding::F16, "balanced")]
    {
        for prompt in [11, 67] {
            let (config, options) = (config.clone().with_encoding(encoding), format!("--precision {precision}"));
            assert_agree(&config, [prompt, 2], &options, &["--device host:portable"]);
        }
    }
}

/// The prompt ends inside its second chunk, and decoding then goes on into a third.
#[test]
fn the_delta_rule_agrees_across_chunks() {
    let delta = DeltaNet { key_heads: 1, value_heads: 2, head_dim: 128, attention_interval: 2, draft_blocks: 0 };
    let config = Config { architecture: Architecture::Qwen35(delta), ..one_block("qwen35-q4_k_m") };
    assert_agree(
        &config,
        [30, 5],
        "",
        &["--device host:portable", "--device emu:2 --cores 3", "--device sim --cores 4"],
    );
}

#[test]
fn long_prompts_agree() {
    let variants = ["--device sim", "--device emu:3", "--device host:portable", "--device sim --no-minus-zero"];
    assert_agree(&one_block("llama-q4_k_m"), LONG, "--cores 3", &variants);
    for preset in ["qwen35-q4_k_m", "columns-576"] {
        assert_agree(&Config { blocks: 2, ..one_block(preset) }, LONG, "--cores 3", &["--device sim"]);
    }
}

#[test]
fn an_eager_run_gives_the_same_bits() {
    assert_agree(&one_block("qwen35-q4_k_m"), SHORT, "--cores 7", &["--eager", "--eager --device sim"]);
}

#[test]
fn cores_and_targets_do_not_matter() {
    let variants = [
        "--cores 1",
        "--cores 7 --target p100",
        "--device sim --cores 1",
        "--device sim --cores 7",
        "--device sim --cores 120 --target p100",
        "--device emu",
        "--device emu:2 --target p100",
    ];
    assert_agree(&one_block("qwen3-q4_k_m"), SHORT, "", &variants);
}

#[test]
fn every_cache_type_agrees() {
    for cache in ["f32", "f16", "bf16", "q8_0"] {
        let variants = ["--device sim", "--device host:portable"];
        assert_agree(&one_block("llama3-q4_k_m"), SHORT, &format!("--cores 3 --kv {cache}"), &variants);
    }
}

/// One row of this width does not fit L1 in its usual form, so decoding holds it as the first of eight.
#[test]
fn a_very_wide_row_agrees() {
    let config = Config { hidden: 32, feed_forward: 32768, ..one_block("llama-f32") }.with_encoding(Encoding::Q4_0);
    let (sandbox, options) = (Sandbox::with_model(&config), "--ignore-eos --precision exact --cores 2 --ctx 64");
    let run =
        |ids: &str, more: &str| sandbox.json(&format!("run model.gguf --ids {ids} {options} {more}"))["runs"][0].take();
    let decoded = run("1", "-n 2");
    assert_eq!(run("1", "-n 2 --device emu:1"), decoded);
    let prefilled = run(&format!("1,{}", decoded["ids"][0]), "-n 1");
    assert_eq!(prefilled["logprobs"][0], decoded["logprobs"][1]);

    std::fs::write(sandbox.path("prompts.txt"), "Once").unwrap();
    let findings = sandbox.json("check model.gguf --prompts prompts.txt -n 3 --bisect --precision exact --cores 2");
    assert_eq!(findings["bisection"]["verdict"]["kind"], "diffuse_drift");
}

#[test]
fn exact_precision_agrees() {
    let variants = ["--device sim", "--device host:portable"];
    assert_agree(&Config::preset("all-types"), SHORT, "--cores 7 --precision exact", &variants);
}

#[test]
fn a_sliding_window_agrees_across_pages() {
    let windowed = Config { window: Some(20), ..one_block("llama-q4_k_m") };
    assert_agree(&windowed, [72, 3], "--cores 3 --kv f16", &["--device sim"]);
    let run = |config: &Config| runs(&Sandbox::with_model(config), [72, 3], "");
    assert_ne!(run(&windowed), run(&one_block("llama-q4_k_m")), "the window has no effect");
}

#[test]
fn every_head_size_agrees() {
    for head_dim in [32, 64, 96, 128, 256] {
        let config = Config { head_dim, heads: 3, kv_heads: 1, hidden: 64, ..one_block("qwen3-f32") };
        assert_agree(&config.with_encoding(Encoding::Q4_0), SHORT, "--cores 3 --kv f16", &["--device sim"]);
    }
}

/// The portable device takes no shortcut. 16 KV heads have 7 ways, so each way has several blocks, on two pages.
#[test]
fn the_hosts_shortcut_for_attention_changes_no_bit() {
    for (head_dim, heads, kv_heads, prompt) in [(32, 16, 16, 270), (96, 6, 2, 40), (256, 2, 1, 40)] {
        let config = Config { head_dim, heads, kv_heads, hidden: 32, feed_forward: 32, ..one_block("qwen3-f32") };
        assert_agree(&config.with_encoding(Encoding::Q4_0), [prompt, 2], "--kv f16", &["--device host:portable"]);
    }
}

#[test]
fn round_trips_do_not_grow_with_the_tokens() {
    let sandbox = Sandbox::with_model(&one_block("llama-q4_k_m"));
    let trips = |options: &str| {
        let command = format!("run model.gguf --ids 1 --ignore-eos --cores 3 --device emu {options}");
        sandbox.json(&command)["stats"]["host_round_trips"].as_u64().unwrap()
    };
    assert_eq!((trips("-n 1"), trips("-n 6")), (1, 1));
    assert!(trips("-n 2 --eager") > trips("-n 1 --eager"));
}
