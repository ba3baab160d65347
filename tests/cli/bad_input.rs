//! Each wrong model is named for what it is, within 200 MB, and leaves no output.

use std::fs;
use std::process::Command;

use vttc_ir::Encoding;
use vttc_testkit::{Gguf, Tensor, Value};

use crate::files::{assert_refused, limited, listing, small};
use crate::support::Sandbox;

fn model() -> Gguf {
    small("llama3-f32").gguf()
}

#[track_caller]
fn assert_not_compiled(sandbox: &Sandbox, name: &str, words: &[&str]) {
    let before = listing(sandbox);
    assert_refused(&limited(sandbox, "-d 195000", &format!("compile {name} -o plan.bin")), words);
    assert_eq!(listing(sandbox), before);
}

#[track_caller]
fn assert_bytes_refused(bytes: &[u8], words: &[&str]) {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("model.gguf"), bytes).unwrap();
    assert_not_compiled(&sandbox, "model.gguf", words);
}

#[track_caller]
fn assert_change_refused(change: impl FnOnce(&mut Gguf), words: &[&str]) {
    let mut gguf = model();
    change(&mut gguf);
    assert_bytes_refused(&gguf.to_bytes(), words);
}

#[test]
fn downloads_that_went_wrong() {
    assert_bytes_refused(b"version https://git-lfs.github.com/spec/v1\noid sha256:12\nsize 99\n", &["Git LFS pointer"]);
    assert_bytes_refused(b"<!DOCTYPE html><html><body>404</body></html>", &["HTML page"]);
    assert_bytes_refused(b"", &["empty"]);
    assert_bytes_refused(&[0; 4096], &["download that has not finished"]);
    let bytes = model().to_bytes();
    for length in [10, 1000, bytes.len() / 2, bytes.len() - 1] {
        assert_bytes_refused(&bytes[..length], &[&format!("cut off after {length} bytes")]);
    }
    assert_not_compiled(&Sandbox::new(), "absent.gguf", &["cannot read", "absent.gguf"]);
}

#[test]
fn every_missing_part_is_named() {
    let sandbox = Sandbox::new();
    let parts = model().write_split(&sandbox.path(""), "m", 4).unwrap();
    fs::remove_file(&parts[1]).and_then(|()| fs::remove_file(&parts[3])).unwrap();
    let words = ["missing", "m-00002-of-00004.gguf", "m-00004-of-00004.gguf"];
    assert_not_compiled(&sandbox, "m-00001-of-00004.gguf", &words);
}

#[test]
fn other_kinds_of_gguf_file() {
    assert_change_refused(|gguf| gguf.version = 3u32.swap_bytes(), &["big-endian"]);
    assert_change_refused(|gguf| gguf.version = 1, &["version 1"]);
    assert_change_refused(|gguf| gguf.set("general.type", "adapter"), &["LoRA"]);
    assert_change_refused(|gguf| gguf.set("general.architecture", "clip"), &["projector"]);
    assert_change_refused(|gguf| gguf.set("general.type", "imatrix"), &["importance matrix"]);
}

#[test]
fn things_that_are_not_gguf() {
    assert_bytes_refused(br#"{"error": "not found"}"#, &["JSON, not a model"]);
    assert_bytes_refused(b"tjgg\x03\0\0\0", &["the format before GGUF"]);
    assert_bytes_refused(b"PK\x03\x04", &["PyTorch"]);
    let sandbox = Sandbox::with_model(&small("llama-f32"));
    assert_not_compiled(&sandbox, ".", &["to use a GGUF file, name it", "model.gguf"]);
    assert!(Command::new("mkfifo").arg(sandbox.path("pipe")).status().unwrap().success());
    assert_not_compiled(&sandbox, "pipe", &["not a regular file"]);
}

#[test]
fn wrong_folders_of_safetensors() {
    const SHARD: &str = "model-00002-of-00003.safetensors";
    let absurd = format!(r#"{{"a": "\"", "normalizer": [{}0]}}"#, "0,".repeat(1 << 22));
    for (name, contents, words) in [
        (SHARD, Some(&b"version https://git-lfs.github.com/spec/v1"[..]), "Git LFS pointer"),
        (SHARD, Some(b"\x40\0\0\0\0\0\0\0{"), "cut off"),
        (SHARD, Some(&[0xff; 64]), "the limit is"),
        (SHARD, None, "missing"),
        ("config.json", Some(b"<html>"), "HTML page"),
        ("tokenizer.json", None, "without"),
        ("tokenizer.json", Some(absurd.as_bytes()), "keys and values"),
        ("tokenizer_config.json", Some(absurd.as_bytes()), "keys and values"),
    ] {
        let sandbox = Sandbox::new();
        small("qwen2-f32").with_encoding(Encoding::F16).write_safetensors(&sandbox.path(""), 3).unwrap();
        contents
            .map_or_else(|| fs::remove_file(sandbox.path(name)), |bytes| fs::write(sandbox.path(name), bytes))
            .unwrap();
        assert_not_compiled(&sandbox, ".", &[name, words]);
    }
}

#[test]
fn every_setting_that_would_change_the_result_is_named() {
    let settings: [(&str, Value); 5] = [
        ("llama.logit_scale", 8.0.into()),
        ("llama.attention.causal", false.into()),
        ("llama.final_logit_softcapping", 30.0.into()),
        ("llama.hidden_activation", "gelu".into()),
        ("llama.attention.temperature_scale", 1.2.into()),
    ];
    let keys = settings.each_ref().map(|(key, _)| *key);
    assert_change_refused(|gguf| settings.into_iter().for_each(|(key, value)| gguf.set(key, value)), &keys);
}

#[test]
fn zero_and_absurd_counts() {
    for (at, what) in [(8, "tensors, and the limit is"), (16, "keys, and the limit is")] {
        let mut bytes = model().to_bytes();
        bytes[at..at + 8].fill(0x7f);
        assert_bytes_refused(&bytes, &[what]);
    }
    assert_change_refused(|gguf| gguf.tensors.clear(), &["no tensors"]);
    for key in ["llama.block_count", "llama.attention.head_count", "llama.embedding_length", "llama.context_length"] {
        for count in [0, 1 << 40] {
            assert_change_refused(|gguf| gguf.set(key, Value::U64(count)), &[key]);
        }
    }
    let nested = (0..9).fold(Value::U8(0), |inner, _| Value::Array(vec![inner]));
    assert_change_refused(|gguf| gguf.set("x", nested), &["nested more than 8 deep"]);
}

#[test]
fn overlapping_tensors_and_duplicate_names() {
    let damage = |gguf: &mut Gguf| {
        gguf.tensor_mut("blk.0.attn_q.weight").claimed_offset = Some(32);
        gguf.tensors.push(Tensor::f32("output_norm.weight", &[64], &[1.0; 64]));
    };
    assert_change_refused(damage, &["`blk.0.attn_q.weight` overlaps", "duplicate tensor `output_norm.weight`"]);
    assert_change_refused(|gguf| gguf.metadata.push(gguf.metadata[0].clone()), &["duplicate key"]);
}

#[test]
fn every_tensor_with_a_nan_is_named() {
    let damage = |gguf: &mut Gguf| {
        // A Q8_0 block is an f16 scale and 32 bytes, and a row of these has two.
        gguf.tensor_mut("blk.0.ffn_up.weight").data[5 * 68..][..2].copy_from_slice(&0x7e00u16.to_le_bytes());
        gguf.tensor_mut("token_embd.weight").data[..2].copy_from_slice(&0x7c00u16.to_le_bytes());
        gguf.tensor_mut("output_norm.weight").data[..4].copy_from_slice(&f32::NAN.to_le_bytes());
    };
    let words = ["NaN", "blk.0.ffn_up.weight (first in row 5)", "token_embd.weight", "output_norm.weight"];
    assert_change_refused(damage, &words);
}

#[test]
fn every_missing_and_misshapen_tensor_is_named() {
    let damage = |gguf: &mut Gguf| {
        gguf.remove("blk.0.attn_norm.weight");
        gguf.remove("blk.1.ffn_down.weight");
        gguf.tensor_mut("blk.0.attn_q.weight").shape.reverse();
    };
    let words = [
        "`blk.0.attn_norm.weight` is missing",
        "`blk.1.ffn_down.weight` is missing",
        "`blk.0.attn_q.weight` has the shape",
    ];
    assert_change_refused(damage, &words);
}

#[test]
fn every_unsupported_weight_type_is_named() {
    let retype = |gguf: &mut Gguf| {
        for (name, encoding) in [("blk.0.ffn_up.weight", Encoding::I8), ("blk.1.attn_v.weight", Encoding::I16)] {
            let tensor = gguf.tensor_mut(name);
            tensor.type_id = encoding as u32;
            tensor.data.resize(encoding.row_bytes(tensor.shape[0]) * tensor.shape[1], 0);
        }
    };
    assert_change_refused(retype, &["blk.0.ffn_up.weight", "I8", "blk.1.attn_v.weight", "I16"]);
}

#[test]
fn unsupported_architectures_pre_tokenizers_and_settings() {
    let both = |gguf: &mut Gguf| {
        gguf.set("general.architecture", "mamba");
        gguf.set("tokenizer.ggml.pre", "novel");
    };
    assert_change_refused(both, &["architecture `mamba` is not supported", "pre-tokenizer", "novel"]);
    assert_change_refused(|gguf| gguf.set("llama.rope.scaling.type", "longrope"), &["longrope"]);
}
