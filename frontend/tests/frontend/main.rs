//! The frontend through its public functions, on files that the tests write.

mod answers;
mod checkpoints;
mod families;
mod joined;
mod mutations;
mod odd_files;
mod settings;
mod wrong_files;

use std::path::Path;

use vttc_frontend::{Error, Model, open_gguf_bytes};
use vttc_ir::{Encoding, Op, Weights};
use vttc_testkit::{Config, Gguf};

/// A preset made so narrow that writing it costs nothing.
fn small(preset: &str) -> Config {
    Config { hidden: 32, feed_forward: 64, vocabulary: 300, ..Config::preset(preset) }.with_encoding(Encoding::F16)
}

fn llama() -> Gguf {
    small("llama-f32").gguf()
}

fn open(gguf: &Gguf) -> Result<Model, Error> {
    open_gguf_bytes(gguf.to_bytes())
}

fn open_path(path: &Path) -> Model {
    vttc_frontend::open(path).unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
fn assert_refused(result: Result<Model, Error>, words: &[&str]) -> String {
    let message = result.expect_err("the model was accepted").to_string();
    for word in words {
        assert!(message.contains(word), "no {word:?} in: {message}");
    }
    message
}

fn op<'a>(model: &'a Model, name: &str) -> &'a Op {
    let nodes = model.module.main().values().map(|value| &model.module.main()[value]);
    nodes.filter(|node| node.name == name).map(|node| &node.op).next().unwrap_or_else(|| panic!("no node {name}"))
}

/// Of a [`small`] model.
fn head_bias(model: &Model) -> [f32; 300] {
    let mut bias = [0.0; 300];
    model.decode_rows("output.bias", 0..1, &mut bias);
    bias
}

/// Each weight's name and bytes.
fn weights(model: &Model) -> Vec<(&str, Vec<u8>)> {
    let nodes = model.module.main().values().map(|value| &model.module.main()[value]);
    let weights = nodes.filter_map(|node| match node.op {
        Op::Weight { rows, .. } => Some((node.name.as_str(), model.rows(&node.name, 0..rows).to_vec())),
        _ => None,
    });
    weights.collect()
}

#[track_caller]
fn assert_same(model: &Model, clean: &Model) {
    assert_eq!(model.module.to_string(), clean.module.to_string());
    assert!(weights(model) == weights(clean), "the weights differ");
    assert!(model.vocabulary == clean.vocabulary, "the vocabularies differ");
}
