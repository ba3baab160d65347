//! The traced graphs compute what llama.cpp does.

use tempfile::TempDir;
use vttc_frontend::Model;
use vttc_ir::reference;
use vttc_testkit::{Config, Run, answers};
use vttc_text::Tokenizer;

use crate::{open, open_path};

/// In nats. Both sides work in f32 on the same weights and differ only in rounding: about √n·2⁻²⁴ of a value for a
/// sum of n ≤ 1024 terms. That is 2e-5 of a logit of 10 for each of at most 20 products in a row.
const TOLERANCE: f32 = 20.0 * 2e-5;
/// llama.cpp rounds GELU's input and output to f16, by up to 2⁻¹¹ of each. With signs at random, each of up to six
/// blocks then moves a logit of 2.5 by about that share.
const GELU_TOLERANCE: f32 = 6.0 * 2.5 / 2048.0;

/// For each of llama.cpp's tokens, how far the model's logprob for it, or its best one, is from llama.cpp's.
fn differences(model: &Model, run: &Run) -> Vec<f32> {
    let tokens = [&run.prompt_ids[..], &run.ids].concat();
    let logits = reference::logits(model.module.main(), model, &[&tokens]).unwrap();
    let rows = logits.chunks(model.vocabulary.tokens.len()).skip(run.prompt_ids.len() - 1);
    let difference = |(row, (id, expected)): (&[f32], (&u32, &f32))| {
        let total = row.iter().map(|logit| f64::from(*logit).exp()).sum::<f64>().ln() as f32;
        let best = row.iter().copied().fold(f32::MIN, f32::max);
        (row[*id as usize] - total - expected).abs().max((best - total - expected).abs())
    };
    rows.zip(run.ids.iter().zip(&run.logprobs)).map(difference).collect()
}

#[track_caller]
fn assert_answers(model: &Model, preset: &str) {
    let tokenizer = Tokenizer::new(model.vocabulary.clone()).unwrap();
    for run in answers(preset) {
        assert_eq!(tokenizer.encode(run.prompt.as_bytes()).unwrap(), run.prompt_ids, "{preset}");
    }
    assert_logprobs(model, preset);
}

#[track_caller]
fn assert_logprobs(model: &Model, preset: &str) {
    let runs = answers(preset);
    assert_eq!(runs.len(), 3);
    for run in runs {
        let differences = differences(model, &run);
        assert_eq!(differences.len(), 12);
        let tolerance = if model.architecture.starts_with("gemma") { GELU_TOLERANCE } else { TOLERANCE };
        assert!(differences.iter().all(|difference| *difference < tolerance), "{preset}: {differences:?}");
    }
}

#[test]
fn every_preset_as_gguf() {
    for preset in Config::presets() {
        assert_answers(&open(&preset.gguf()).unwrap(), &preset.name);
    }
}

#[test]
fn presets_as_safetensors() {
    for preset in ["llama3-f32", "qwen2-f32", "qwen3-f32", "linear", "yarn"] {
        let folder = TempDir::new().unwrap();
        Config::preset(preset).write_safetensors(folder.path(), 2).unwrap();
        assert_answers(&open_path(folder.path()), preset);
    }
}

/// llama.cpp has no window for these architectures, so it can only show where one starts to matter.
#[test]
fn a_window_changes_nothing_until_the_text_outgrows_it() {
    const UNCHANGED: usize = 4;
    let run = &answers("llama3-f32")[0];
    let config = Config { window: Some(run.prompt_ids.len() + UNCHANGED - 1), ..Config::preset("llama3-f32") };
    let folder = TempDir::new().unwrap();
    config.write_safetensors(folder.path(), 1).unwrap();
    for model in [open(&config.gguf()).unwrap(), open_path(folder.path())] {
        let first_change = differences(&model, run).iter().position(|difference| *difference >= TOLERANCE);
        assert_eq!(first_change, Some(UNCHANGED));
    }
}

/// The testkit writes no `tokenizer.json` for most of their tokenizers, so these are given ids.
#[test]
fn the_other_families_as_safetensors() {
    for preset in ["granite-f32", "granitemoe-f32", "gemma3-f32", "phi4-f32", "qwen35-f32"] {
        let folder = TempDir::new().unwrap();
        let config = Config { tokenizer: vttc_testkit::Tokenizer::BytePairs("qwen2"), ..Config::preset(preset) };
        config.write_safetensors(folder.path(), 2).unwrap();
        assert_logprobs(&open_path(folder.path()), preset);
    }
}

/// Qwen3.5 has a shared expert, and its checkpoints have either a tensor for each expert or one for all.
#[test]
fn qwens_experts_as_safetensors_compute_what_they_do_as_gguf() {
    let (plain, tokenizer) = (vttc_testkit::Experts::new(2, 4), vttc_testkit::Tokenizer::BytePairs("qwen2"));
    let [apart, joined] = [false, true].map(|joined| vttc_testkit::Experts { shared: Some(64), joined, ..plain });
    // Converting Qwen3.5's norms and rates back rounds them.
    for (preset, experts, tolerance) in
        [("qwen3-f32", plain, 0.0), ("qwen35-f32", apart, TOLERANCE), ("qwen35-f32", joined, TOLERANCE)]
    {
        let config =
            Config { experts: Some(experts), feed_forward: 32, blocks: 2, tokenizer, ..Config::preset(preset) };
        let folder = TempDir::new().unwrap();
        config.write_safetensors(folder.path(), 1).unwrap();
        let models = [open(&config.gguf()).unwrap(), open_path(folder.path())];
        let [expected, found] =
            models.each_ref().map(|model| model.draft_block.as_ref().map(|it| it.skipped.len()).ok());
        assert_eq!(found, expected, "{experts:?}");
        let [expected, found] =
            models.map(|model| reference::logits(model.module.main(), &model, &[&[5, 6, 7]]).unwrap());
        assert!(
            found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() <= tolerance),
            "{experts:?}"
        );
    }
}

/// llama.cpp's context is never under 256, so it took the long factors.
#[test]
fn long_rope_takes_its_short_factors_only_within_the_original_context() {
    let (gguf, run) = (Config::preset("phi4-f32").gguf(), &answers("phi4-f32")[0]);
    let agrees = |context| {
        let mut model = open(&gguf).unwrap();
        model.settle_context(context);
        differences(&model, run).iter().all(|difference| *difference < TOLERANCE)
    };
    assert_eq!([16, 17].map(agrees), [false, true]);
}
