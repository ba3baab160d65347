//! The families beyond Llama and Qwen, on the chip's code.

use serde_json::Value;
use vttc_testkit::Config;

use crate::support::{Sandbox, chip_name};

/// Each outgrows a window of 8, and the first a block of the cache.
const PROMPTS: [&str; 2] = ["Once upon a time, 1234567890 + 9876543210 = QED?", "Why? Blue."];

fn runs(sandbox: &Sandbox, prompts: &[&str], options: &str) -> Vec<Value> {
    std::fs::write(sandbox.path("prompts.txt"), prompts.join("\n")).unwrap();
    let command = format!("run model.gguf --prompts prompts.txt -n 3 --ignore-eos --cores 3 --ctx 256 {options}");
    let output = sandbox.json(&command);
    output["runs"].as_array().unwrap().iter().map(|run| run["logprobs"].clone()).collect()
}

fn assert_agrees_alone_and_in_a_batch(preset: &str) {
    let sandbox = Sandbox::with_preset(preset);
    let expected = runs(&sandbox, &PROMPTS, "");
    assert_eq!(expected[1].as_array().unwrap().len(), 3);
    assert_eq!(runs(&sandbox, &PROMPTS, &format!("--batch 2 --device {}", chip_name())), expected);
    assert_eq!(runs(&sandbox, &PROMPTS, "--batch 2 --device emu:1"), expected);
    assert_eq!(runs(&sandbox, &PROMPTS[1..], &format!("--device {}", chip_name())), expected[1..]);
}

macro_rules! each_agrees {
    ($($test:ident $preset:literal),*) => {$(
        #[test]
        fn $test() {
            assert_agrees_alone_and_in_a_batch($preset);
        }
    )*};
}

each_agrees!(
    granite_agrees "granitemoe-f32",
    gemma3_agrees "gemma3-f32",
    heads_of_512_agree "gemma4-q4_k_m",
    shared_caches_agree "gemma4-e-f32",
    gemma4_with_experts_agrees "gemma4-moe-f32",
    gpt_oss_agrees "gpt-oss-f32",
    mistral3_agrees "mistral3-f32",
    phi_agrees "phi4-f32",
    glm_agrees "glm4moe-f32",
    latent_heads_of_576_agree "deepseek2-q4_k_m",
    short_latent_heads_agree "deepseek2-f32",
    nemotron_agrees "nemotron-f32"
);

/// Four cores do not divide the three heads, so a core goes on from one head's matrix to the next one's.
#[test]
fn each_heads_matrix_meets_that_heads_values() {
    let sandbox = Sandbox::with_preset("deepseek2-q4_k_m");
    let run = |device: &str| {
        let command = format!("run model.gguf --ids 5 -n 2 --ignore-eos --ctx 64 --cores 4 --device {device}");
        sandbox.json(&command)["runs"].take()
    };
    assert_eq!(run("emu:1"), run("host"));
}

/// With 32 heads, a long head has three ways, so each takes several blocks of this prompt.
#[test]
fn long_heads_stay_inside_their_bounds_over_many_blocks() {
    for (preset, blocks) in [("gemma4-q4_k_m", 2), ("deepseek2-f32", 1)] {
        let config = Config { heads: 32, hidden: 32, feed_forward: 32, blocks, ..Config::preset(preset) };
        let sandbox = Sandbox::with_model(&config.with_encoding(vttc_ir::Encoding::Q8_0));
        std::fs::write(sandbox.path("prompts.txt"), "0123456789".repeat(14)).unwrap();
        let findings = sandbox.json("check model.gguf --prompts prompts.txt -n 2 --bisect --kv f16 --ctx 256");
        assert_eq!(findings["bisection"]["verdict"]["kind"], "diffuse_drift", "{preset}");
    }
}

/// A cap would lift the logit of a suppressed token back among the others.
#[test]
fn tokens_are_suppressed_after_the_soft_cap() {
    let config = Config::preset("gemma4-e-f32");
    let (sandbox, mut gguf) = (Sandbox::new(), config.gguf());
    let others = (0..config.vocabulary).filter(|&id| id != 300);
    gguf.set("tokenizer.ggml.suppress_tokens", vttc_testkit::Value::array(others));
    gguf.write(&sandbox.path("model.gguf")).unwrap();
    let output = sandbox.json("run model.gguf --ids 1,40 -n 2 --ignore-eos");
    assert_eq!(output["runs"][0]["ids"], serde_json::json!([300, 300]));
    assert!(output["runs"][0]["logprobs"].as_array().unwrap().iter().all(|logprob| logprob.as_f64().unwrap() > -1e-6));
}
