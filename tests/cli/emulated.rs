//! What only the emulator shows: races, and clocks.

use vttc_testkit::Config;

use crate::support::{Sandbox, chip_name, ids};

/// A prompt of three tokens takes the wide trace, and the token after it the narrow one.
fn hostile_runs_agree(config: &Config, options: &str) {
    let sandbox = Sandbox::with_model(config);
    sandbox.ok(&format!("compile model.gguf -o plan --ctx 64 {options}"));
    let run = |device: &str| sandbox.json(&format!("run plan --ids {} -n 2 --device {device}", ids(3)))["runs"].take();
    let expected = run("host");
    for seed in 1..=20 {
        assert_eq!(run(&format!("emu:{seed}")), expected, "seed {seed}");
    }
}

#[test]
fn attention_is_clean_under_twenty_hostile_seeds() {
    hostile_runs_agree(&Config::preset("qwen3-q4_k_m"), "--cores 13");
}

#[test]
fn the_delta_rule_is_clean_under_twenty_hostile_seeds() {
    hostile_runs_agree(&Config::preset("qwen35-q4_k_m"), "--cores 5");
}

#[test]
#[ignore = "takes several minutes"]
fn every_preset_is_clean_under_twenty_hostile_seeds() {
    Config::presets().iter().for_each(|config| hostile_runs_agree(config, "--cores 7"));
    hostile_runs_agree(&Config::preset("all-types"), "--cores 3 --precision exact --no-minus-zero");
}

/// 24 bands of `ffn_down` on 16 cores are one whole round, and eight bands whose tiles are shared out.
#[test]
fn sharing_tiles_changes_no_bit() {
    let sandbox =
        Sandbox::with_model(&Config { blocks: 1, hidden: 768, feed_forward: 6144, ..Config::preset("llama-q4_k_m") });
    let shares =
        |cores: u32| sandbox.ok(&format!("dump model.gguf --after schedule --cores {cores}")).contains("sum of terms");
    assert!(shares(16) && !shares(15));
    let run = |options: &str| sandbox.json(&format!("run model.gguf --ids {} -n 2 {options}", ids(3)))["runs"].take();
    let expected = run("--cores 15");
    for device in ["host", "emu:1", chip_name()] {
        assert_eq!(run(&format!("--cores 16 --device {device}")), expected, "{device}");
    }
    // The reference reads both parts of the matrix from the plan.
    sandbox.ok("compile model.gguf -o plan --cores 16");
    sandbox.ok("check plan -n 2 --bisect");
}

/// Going round 20 cores, a band of `attn_v`, which is Q6_K, would land on top of two bands of `attn_q`.
#[test]
fn giving_products_cores_of_their_own_changes_no_bit() {
    let config = Config { blocks: 1, heads: 20, ..Config::preset("llama-q4_k_m") };
    let sandbox = Sandbox::with_model(&config);
    let buffers = sandbox.ok("dump model.gguf --after memory --cores 20");
    let queries = buffers.lines().find(|line| line.starts_with("blk.0.attn_q.weight")).unwrap();
    assert!(queries.contains("Streams of 14 cores"), "{queries}");
    let run = |options: &str| sandbox.json(&format!("run model.gguf --ids {} -n 2 {options}", ids(3)))["runs"].take();
    let expected = run("--cores 1");
    for device in ["host", "emu:1", chip_name()] {
        assert_eq!(run(&format!("--cores 20 --device {device}")), expected, "{device}");
    }
}

/// A change to these counts is a change of speed, for review to see.
#[test]
fn clocks_of_small_plans() {
    let lines = ["llama-q4_k_m", "qwen35-q4_k_m", "columns-576"].map(|preset| {
        let figures = Sandbox::with_preset(preset).json("bench model.gguf --device emu --depth 40");
        format!("{preset}: decode {}, prefill {}", figures["steps"][0]["clocks"], figures["steps"][1]["clocks"])
    });
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn the_profile_has_every_cores_commands_and_spans_the_step() {
    let sandbox = Sandbox::with_preset("llama-q4_k_m");
    let figures = sandbox.json("bench model.gguf --device emu --cores 4 --only decode --profile timeline.json");
    let profile: serde_json::Value =
        serde_json::from_slice(&std::fs::read(sandbox.path("timeline.json")).unwrap()).unwrap();
    let spans = |core: u64| {
        profile["traceEvents"].as_array().unwrap().iter().filter(move |e| e["ph"] == "X" && e["pid"] == core)
    };
    for core in 0..4 {
        assert_eq!(spans(core).filter(|event| event["name"] == "blk.1.ffn_down").count(), 1);
    }
    let microseconds: f64 = spans(3).map(|event| event["dur"].as_f64().unwrap()).sum();
    assert!((microseconds * figures["decode_tokens_per_s"].as_f64().unwrap() / 1e6 - 1.0).abs() < 1e-9);
}

#[test]
fn worse_guesses_and_eager_runs_are_slower() {
    let sandbox = Sandbox::with_preset("llama-q4_k_m");
    let speed = |options: &str| {
        sandbox.json(&format!("bench model.gguf --device emu --only decode {options}"))["decode_tokens_per_s"]
            .as_f64()
            .unwrap()
    };
    let usual = speed("");
    assert!(speed("--pessimistic") < usual && speed("--eager") < usual);
}
