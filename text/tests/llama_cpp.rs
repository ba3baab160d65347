//! Every supported tokenizer against llama.cpp, on 1,200 varied texts.
//!
//! `llama_cpp.txt` holds the count and hash of llama.cpp's ids, from its commit f5e6915 (November 2026). Older versions
//! differ on overlong UTF-8, and on combining marks in `tekken`. To remake it, put `llama-tokenize` on the `PATH` and run
//! `cargo test -p vttc-text --test llama_cpp -- --ignored`.

mod common;

use std::path::Path;
use std::process::Command;

use vttc_text::{Tokenizer, Vocabulary};

/// A special token keeps the texts apart, so that one call covers them all.
fn corpus() -> Vec<u8> {
    common::texts(1200).join(b"<|im_end|>".as_slice())
}

fn cases() -> impl Iterator<Item = (&'static str, Vocabulary)> {
    let pieces = common::sentence_piece();
    let bare =
        Vocabulary { add_space_prefix: Some(false), add_bos: Some(false), add_eos: Some(true), ..pieces.clone() };
    // Real vocabularies lack some bytes, and merges can name what is no token.
    let mut gaps = common::byte_level("gpt-2");
    gaps.tokens.iter_mut().enumerate().skip(20).step_by(7).for_each(|(id, token)| *token = format!("[gap{id}]"));
    let mut phi3 = Vocabulary { strips_after_specials: true, ..pieces.clone() };
    // llama.cpp insists on this token in a model of that name.
    *phi3.tokens.last_mut().unwrap() = "<|endoftext|>".into();
    let others = [("gaps", gaps), ("sentencepiece", pieces), ("sentencepiece-bare", bare)];
    common::each_byte_level().chain(others).chain([("phi3", phi3), ("gemma4", common::characters())])
}

fn summary(name: &str, ids: &[u32]) -> String {
    let bytes: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
    format!("{name} {} {:016x}\n", ids.len(), xxhash_rust::xxh3::xxh3_64(&bytes))
}

#[test]
fn ids_are_those_of_llama_cpp() {
    let corpus = corpus();
    let ours =
        cases().map(|(name, vocabulary)| summary(name, &Tokenizer::new(vocabulary).unwrap().encode(&corpus).unwrap()));
    assert_eq!(ours.collect::<String>(), include_str!("llama_cpp.txt"));
}

#[test]
#[ignore = "needs llama-tokenize, and rewrites llama_cpp.txt"]
fn remake_the_answers() {
    let folder = tempfile::tempdir().unwrap();
    let (model, prompt) = (folder.path().join("vocabulary.gguf"), folder.path().join("prompt"));
    std::fs::write(&prompt, corpus()).unwrap();
    let answer = |(name, vocabulary): (&str, Vocabulary)| {
        std::fs::write(&model, gguf(&vocabulary)).unwrap();
        let mut command = Command::new("llama-tokenize");
        let output = command.args(["--ids", "--no-escape", "-m"]).arg(&model).arg("-f").arg(&prompt).output().unwrap();
        assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
        summary(name, &serde_json::from_slice::<Vec<u32>>(&output.stdout).unwrap())
    };
    let answers: String = cases().map(answer).collect();
    std::fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/llama_cpp.txt"), answers).unwrap();
}

/// A GGUF file without tensors.
fn gguf(vocabulary: &Vocabulary) -> Vec<u8> {
    let [uint, int, float, boolean, text, array] = [4u32, 5, 6, 7, 8, 9].map(|code| code.to_le_bytes().to_vec());
    let count = |count: usize| (count as u64).to_le_bytes().to_vec();
    let string = |text: &str| [count(text.len()), text.into()].concat();
    let list = |kind: &[u8], items: Vec<Vec<u8>>| [&array, kind, &count(items.len()), &items.concat()].concat();
    let strings = |items: &[String]| list(&text, items.iter().map(|item| string(item)).collect());
    let id = |id: Option<u32>| id.map(|id| [&uint[..], &id.to_le_bytes()].concat());
    let switch = |switch: Option<bool>| switch.map(|on| [&boolean[..], &[on.into()]].concat());
    let scores: Vec<_> = vocabulary.scores.iter().map(|score| score.to_le_bytes().into()).collect();
    let keys = [
        ("model", Some([&text[..], &string(&vocabulary.model)].concat())),
        ("pre", Some([&text[..], &string(&vocabulary.pre)].concat())),
        ("tokens", Some(strings(&vocabulary.tokens))),
        ("merges", Some(strings(&vocabulary.merges))),
        ("token_type", Some(list(&int, vocabulary.token_types.iter().map(|&kind| vec![kind, 0, 0, 0]).collect()))),
        ("scores", (!scores.is_empty()).then(|| list(&float, scores))),
        ("bos_token_id", id(vocabulary.bos)),
        ("eos_token_id", id(vocabulary.eos)),
        ("add_bos_token", switch(vocabulary.add_bos)),
        ("add_eos_token", switch(vocabulary.add_eos)),
        ("add_space_prefix", switch(vocabulary.add_space_prefix)),
    ];
    let entry =
        |(key, value): (&str, Option<Vec<u8>>)| Some([string(&format!("tokenizer.ggml.{key}")), value?].concat());
    let mut entries = vec![[string("general.architecture"), text.clone(), string("llama")].concat()];
    entries.extend(
        vocabulary.strips_after_specials.then(|| [string("general.name"), text.clone(), string("Phi3")].concat()),
    );
    entries.extend(keys.into_iter().filter_map(entry));
    [b"GGUF\x03\0\0\0".into(), count(0), count(entries.len()), entries.concat(), vec![0; 32]].concat()
}
