//! No damage to a header makes the reader panic, or yields a model that cannot be used.

use std::fs;

use tempfile::TempDir;
use vttc_frontend::{Error, Model, open_gguf_bytes};
use vttc_testkit::{Config, Random, Value};

use crate::{open, small, weights};

/// Runs the trials, which must end both ways or they prove little.
fn survive(trials: usize, mut open: impl FnMut(&mut Random) -> Result<Model, Error>) {
    let mut random = Random::new(trials as u64);
    let mut accepted = 0;
    for model in (0..trials).filter_map(|_| open(&mut random).ok()) {
        vttc_ir::verify_module(&model.module).unwrap();
        assert!(weights(&model).iter().all(|(_, bytes)| !bytes.is_empty()));
        accepted += 1;
    }
    assert!((1..trials).contains(&accepted), "{accepted} of {trials} were accepted");
}

#[test]
fn damaged_gguf_bytes() {
    let mut gguf = small("qwen35-f32").gguf();
    // Keeps most of the damage on the settings and the tensors' entries.
    gguf.remove("tokenizer.ggml.token_type");
    let (clean, header) = (gguf.to_bytes(), gguf.header(|tensor| tensor.data.len()).len());
    survive(1500, |random| {
        let mut bytes = clean.clone();
        for _ in 0..=random.below(2) {
            let reach = [1200, header][random.below(2)];
            let at = random.below(reach);
            match random.below(3) {
                0 => bytes[at] ^= 1 << random.below(8),
                1 => bytes[at] = random.bits() as u8,
                _ => bytes[at..at + (1 << random.below(4))].fill([0, 0xff][random.below(2)]),
            }
        }
        open_gguf_bytes(bytes)
    });
}

#[test]
fn extreme_settings() {
    use Value::*;
    let numbers = [0, 1, 2, 3, 64, 1024, 4096, 1 << 20, 1 << 30, u64::MAX].map(U64);
    let others = [I8(-1), F32(f32::NAN), F32(1e-30), F32(1.0), F64(1e300), Bool(true), Array(Vec::new())];
    let values = [&numbers[..], &others].concat();
    for preset in ["llama3-f32", "yarn", "qwen35-f32"] {
        let clean = small(preset).gguf();
        let settings = clean.metadata.iter().take_while(|(key, _)| !key.starts_with("tokenizer")).count();
        survive(300, |random| {
            let mut gguf = clean.clone();
            for _ in 0..=random.below(3) {
                gguf.metadata[random.below(settings)].1 = values[random.below(values.len())].clone();
            }
            open(&gguf)
        });
    }
}

#[test]
fn damaged_checkpoints() {
    let folder = TempDir::new().unwrap();
    Config { blocks: 1, ..small("llama3-f32") }.write_safetensors(folder.path(), 1).unwrap();
    survive(400, |random| {
        let path = folder.path().join(["config.json", "model.safetensors"][random.below(2)]);
        let clean = fs::read(&path).unwrap();
        let mut bytes = clean.clone();
        let digits: Vec<usize> = (0..bytes.len().min(1000)).filter(|at| bytes[*at].is_ascii_digit()).collect();
        let at = digits[random.below(digits.len())];
        let replacement = ["0", "9", "-1", "999999999999999999", "e99", "\""][random.below(6)];
        bytes.splice(at..=at, replacement.bytes());
        fs::write(&path, bytes).unwrap();
        let result = vttc_frontend::open(folder.path());
        fs::write(&path, clean).unwrap();
        result
    });
}
