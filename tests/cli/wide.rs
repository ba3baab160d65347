//! Wide steps give the bits of narrow ones, and `bench` and `report` time them.

use std::sync::Arc;

use serde_json::Value;
use vttc_ir::Encoding;
use vttc_testkit::Config;

use crate::batching::{host, job, load, prompt};
use crate::support::{Sandbox, chip_name, ids};

fn runs(sandbox: &Sandbox, prompt: u32, options: &str) -> Value {
    sandbox.json(&format!("run model.gguf --ids {} -n 2 --ignore-eos {options}", ids(prompt)))["runs"].take()
}

/// A plan for one core has no wide trace, so it takes the prompt 32 rows at a time.
fn assert_as_narrow(config: &Config, prompt: u32, variants: &[&str]) {
    let sandbox = Sandbox::with_model(config);
    let expected = runs(&sandbox, prompt, "--cores 1");
    assert_eq!(expected[0]["logprobs"].as_array().unwrap().len(), 2);
    for variant in variants {
        let options = variant.replace("sim", chip_name());
        assert_eq!(runs(&sandbox, prompt, &options), expected, "{} with {options}", config.name);
    }
}

fn one_block(preset: &str) -> Config {
    Config { blocks: 1, context: 2048, ..Config::preset(preset) }
}

/// The prompt ends inside the third octet of the second panel.
#[test]
fn every_type_folds_exactly() {
    let variants =
        ["", "--device host:portable", "--device emu:1 --cores 13", "--device sim --cores 7 --no-minus-zero"];
    assert_as_narrow(&Config::preset("all-types"), 67, &variants);
}

#[test]
fn a_norm_may_be_left_to_the_sum_after_it() {
    let config = Config::preset("gemma4-q4_k_m");
    assert_as_narrow(&config, 67, &["", "--device emu:8 --cores 9", "--device sim --cores 7"]);
    let listing = Sandbox::with_model(&config).ok("dump model.gguf --after code");
    assert!(listing.contains("norm and expression"));
}

/// The prompt ends in an item's second filling of Dst.
#[test]
fn many_long_heads_are_stored_16_rows_at_a_time() {
    let config = Config { heads: 8, kv_heads: 8, head_dim: 256, ..one_block("llama-q4_k_m") };
    assert_as_narrow(&config, 75, &["", "--device emu:9 --cores 9", "--device sim --cores 7"]);
}

#[test]
fn a_last_tile_may_be_short() {
    assert_as_narrow(&Config::preset("columns-576"), 67, &["", "--device emu:2 --cores 5", "--device sim --cores 7"]);
}

/// Two workers have no room for all totals of 11 panels, so they take several rounds. A second step follows.
#[test]
fn a_full_step_may_take_several_rounds() {
    assert_as_narrow(&one_block("llama-q4_k_m"), 600, &["", "--device emu:3 --cores 3"]);
}

/// 700 rows are 15 panels, of which the top of L1 has room for 11. 1900 go round the window's ring.
#[test]
fn blocks_may_be_larger_than_the_top_of_l1() {
    let small = Config { blocks: 2, heads: 2, kv_heads: 1, head_dim: 32, feed_forward: 64, ..one_block("gpt-oss-f32") };
    let config = Config { hidden: 288, ..small.with_encoding(Encoding::Q4_0) };
    let rows =
        |options: &str| Sandbox::with_model(&config).json(&format!("report model.gguf {options}"))["rows"].take();
    assert_eq!(["--cores 9", "", "--chips 2"].map(rows), [864, 1056, 528]);
    assert_as_narrow(&config, 700, &["--device emu:7 --cores 9", "--device sim --cores 9"]);
    assert_as_narrow(&config, 1900, &[""]);
}

/// The gate of 33 cores takes two swaths. The thin products of 120 are fed row by row, with both laps at once.
#[test]
fn swaths_and_feeders_of_rows_change_no_bit() {
    let variants = [
        "--cores 33",
        "--device host:portable --cores 33",
        "--device emu:4 --cores 33",
        "--device emu:5",
        "--device emu:6 --eager",
    ];
    let config = Config { hidden: 256, feed_forward: 2560, ..one_block("llama-q4_k_m") };
    assert_as_narrow(&config, 115, &variants);
    let listing = |options: &str| Sandbox::with_model(&config).ok(&format!("dump model.gguf {options} --after place"));
    assert!(listing("--cores 33").contains("blk.0.ffn_gate.1"));
    assert!(listing("").contains("RowsByLap"));
}

#[test]
fn products_run_beside_the_recurrent_ops_that_do_not_need_them() {
    let config = Config { feed_forward: 256, ..one_block("qwen35-q4_k_m") };
    let listing = Sandbox::with_model(&config).ok("dump model.gguf --cores 24 --after schedule");
    let wide: Vec<&str> = listing.lines().skip_while(|line| !line.starts_with("trace wide")).collect();
    for (op, product) in [("= conv(", "ssm_alpha"), ("= delta chunks(", "attn_gate")] {
        let [own, next] = wide.array_windows().find(|[line, _]| line.contains(op)).unwrap();
        assert!(!own.ends_with("barrier") && next.contains(product), "{own}\n{next}");
    }
    let variants =
        ["--cores 24", "--device emu:8 --cores 24", "--device emu:9 --cores 24 --eager", "--device sim --cores 24"];
    assert_as_narrow(&config, 67, &variants);
}

fn prefill(sandbox: &Sandbox, options: &str) -> Value {
    sandbox.json(&format!("bench model.gguf --device emu --only prefill --cores 8 {options}"))
}

#[test]
fn a_few_layers_at_a_few_depths_time_the_whole_prompt() {
    let sandbox = Sandbox::with_model(&Config { blocks: 3, ..one_block("llama-q4_k_m") });
    let [sampled, whole] = ["", "--whole"].map(|option| prefill(&sandbox, &format!("--prompt 1200 {option}")));
    assert!(sampled["prompt_method"].as_str().unwrap().contains("kinds of stage"), "{sampled}");
    assert!(whole["prompt_method"].is_null(), "{whole}");
    let [sampled, whole] = [sampled, whole].map(|figures| figures["first_token_s"].as_f64().unwrap());
    assert!((sampled / whole - 1.0).abs() < 0.03, "{sampled} and {whole}");
}

#[test]
fn the_report_estimates_the_time_to_the_first_token() {
    let sandbox = Sandbox::with_model(&Config { hidden: 1024, feed_forward: 2048, ..one_block("llama-q4_k_m") });
    let estimate = sandbox.json("report model.gguf --cores 8 --ctx 1056")["estimate"].take();
    assert_eq!(estimate["prompt_tokens"], 1056);
    let emulated = prefill(&sandbox, "--ctx 1056 --prompt 1056");
    for field in ["first_token_s", "prefill_tokens_per_s"] {
        let ratio = estimate[field].as_f64().unwrap() / emulated[field].as_f64().unwrap();
        assert!((ratio - 1.0).abs() < 0.15, "{field}: {estimate} and {emulated}");
    }
}

/// F32 matrices are slow on the chip, so by the estimate this prompt takes five cores far longer than 250 ms. The host runs
/// the same scheduler.
#[test]
fn a_long_prompt_takes_shorter_steps_while_another_sequence_decodes() {
    let encoding = Arc::new(|name: &str, _| if name == "output.weight" { Encoding::Q8_0 } else { Encoding::F32 });
    let sandbox =
        Sandbox::with_model(&Config { blocks: 200, feed_forward: 256, encoding, ..one_block("llama-q4_k_m") });
    let tokens_meanwhile = |cores: u32| {
        sandbox.ok(&format!("compile model.gguf -o plan --ctx 512 --batch 2 --cores {cores}"));
        let plan = Arc::new(vttc_runtime::check(vttc_runtime::Plan::open(&sandbox.path("plan")).unwrap()).unwrap());
        let rows = plan.manifest().traces.last().unwrap().rows;
        assert!(rows > 280, "one step must have room for the prompt, but has {rows} rows");
        let mut engine = load(&plan, host());
        engine.submit(&job(0, vec![1], 100)).unwrap();
        let long = engine.submit(&job(0, prompt(1, 280), 1)).unwrap();
        let updates = std::iter::repeat_with(|| engine.poll().unwrap()).flatten();
        updates.take_while(|update| update.slot != long).count()
    };
    let [fast, slow] = [120, 5].map(tokens_meanwhile);
    assert!(fast == 1 && (2..=5).contains(&slow), "{fast} and {slow} steps");
}
