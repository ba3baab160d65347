//! The host device against llama.cpp's recorded answers.

use std::sync::Arc;

use serde_json::{Value, from_value};
use vttc_ir::Encoding;
use vttc_testkit::{Config, Run, answers};

use crate::support::Sandbox;

/// The most that a logprob may differ, at worst and on average, in nats; see `docs/numerics.md`.
struct Bands(f32, f32);
const DENSE: Bands = Bands(0.010, 0.010);
const QUANTISED: Bands = Bands(0.500, 0.060);

fn generate(sandbox: &Sandbox, input: &str, tokens: usize) -> Vec<Value> {
    let output = sandbox.json(&format!("run plan.bin {input} -n {tokens} --ignore-eos --threads 1"));
    output["runs"].as_array().unwrap().clone()
}

/// For each position, whether the ids agree and how far the best logprobs are apart. After a near tie has gone the
/// other way, llama.cpp's ids are fed in, so that every position is compared on the same prefix.
fn compare(sandbox: &Sandbox, mut run: Value, expected: &Run) -> Vec<(bool, f32)> {
    let mut positions = Vec::new();
    loop {
        let ids: Vec<u32> = from_value(run["ids"].take()).unwrap();
        let logprobs: Vec<f32> = from_value(run["logprobs"].take()).unwrap();
        assert_eq!(positions.len() + ids.len(), expected.ids.len());
        for (id, logprob) in ids.into_iter().zip(logprobs) {
            let same = id == expected.ids[positions.len()];
            positions.push((same, (logprob - expected.logprobs[positions.len()]).abs()));
            if !same {
                break;
            }
        }
        if positions.len() == expected.ids.len() {
            return positions;
        }
        let fed = expected.prompt_ids.iter().chain(&expected.ids[..positions.len()]);
        let fed = fed.map(u32::to_string).collect::<Vec<_>>().join(",");
        run = generate(sandbox, &format!("--ids {fed}"), expected.ids.len() - positions.len()).remove(0);
    }
}

fn assert_answers(sandbox: &Sandbox, model: &str, config: &Config) {
    let name = &config.name;
    let dense = config.gguf().tensors.iter().all(|tensor| tensor.encoding() == Encoding::F32);
    let Bands(worst, mean) = if dense { DENSE } else { QUANTISED };
    std::fs::write(sandbox.path("prompts.txt"), include_str!("../data/answers/prompts.txt")).unwrap();
    sandbox.ok(&format!("compile {model} -o plan.bin"));
    let expected = answers(name);
    let runs = generate(sandbox, "--prompts prompts.txt", expected[0].ids.len());
    assert_eq!(runs.len(), expected.len());

    let mut positions = Vec::new();
    for (run, expected) in runs.into_iter().zip(&expected) {
        assert_eq!(run["prompt_ids"], Value::from(expected.prompt_ids.clone()), "{name}: {}", expected.prompt);
        positions.extend(compare(sandbox, run, expected));
    }
    let differences = || positions.iter().map(|(_, difference)| *difference);
    let (count, same) = (positions.len(), positions.iter().filter(|(same, _)| *same).count());
    let average = differences().sum::<f32>() / count as f32;
    println!("{name}: {same} of {count} ids, worst {}, mean {average}", differences().fold(0.0, f32::max));
    assert!(differences().all(|difference| difference <= worst), "{name}: {positions:?}");
    assert!(average <= mean, "{name}: the mean difference is {average}");
    assert!(2 * same > count, "{name}: near ties cannot explain {} other ids", count - same);
}

#[test]
fn every_preset_gives_llama_cpps_answers() {
    for config in Config::presets() {
        assert_answers(&Sandbox::with_model(&config), "model.gguf", &config);
    }
}

#[test]
fn safetensors_give_them_too_whole_or_sharded() {
    for (preset, shards) in [("llama3-f32", 1), ("qwen2-f32", 3), ("qwen3-f32", 2)] {
        let (sandbox, config) = (Sandbox::new(), Config::preset(preset));
        config.write_safetensors(&sandbox.path(""), shards).unwrap();
        assert_answers(&sandbox, ".", &config);
    }
}

#[test]
fn a_sliding_window_changes_only_what_lies_beyond_it() {
    let logprobs = |window| {
        let encoding = Arc::new(|_: &str, _| Encoding::Q8_0);
        let sandbox = Sandbox::with_model(&Config { window, encoding, blocks: 1, ..Config::preset("llama-f32") });
        let output = sandbox.json("run model.gguf --ids 1,40,41,42,43,44 -n 4 --ignore-eos --threads 1");
        output["runs"][0]["logprobs"].as_array().unwrap().clone()
    };
    let (whole, windowed) = (logprobs(None), logprobs(Some(8)));
    assert_eq!(whole[..3], windowed[..3]);
    assert_ne!(whole[3], windowed[3]);
}
