//! Each wrong file is named for what it is.

use std::fs;
use std::path::Path;

use tempfile::TempDir;
use vttc_frontend::open_gguf_bytes;
use vttc_ir::Encoding;
use vttc_testkit::{Gguf, Tensor, Value};

use crate::{assert_refused, llama, open, small};

#[track_caller]
fn assert_change_refused(change: impl Fn(&mut Gguf), words: &[&str]) -> String {
    let mut gguf = llama();
    change(&mut gguf);
    assert_refused(open(&gguf), words)
}

#[test]
fn things_that_are_not_gguf() {
    let cases: [(&[u8], &str); 9] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:12\nsize 99\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><body>404</body></html>", "HTML page"),
        (br#"{"error": "not found"}"#, "JSON"),
        (&[0; 4096], "download that has not finished"),
        (b"tjgg\x03\0\0\0", "the format before GGUF"),
        (b"PK\x03\x04", "PyTorch"),
        (b"\x08\0\0\0\0\0\0\0{\"a\":{}}", "give the folder"),
        (b"plain words", "starts with the letters GGUF"),
    ];
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    assert_refused(vttc_frontend::open(&path), &["cannot read", "model.gguf"]);
    for (bytes, what) in cases {
        fs::write(&path, bytes).unwrap();
        assert_refused(vttc_frontend::open(&path), &["model.gguf", what]);
    }
    assert_refused(vttc_frontend::open(folder.path()), &["to use a GGUF file, name it", "model.gguf"]);
    assert_refused(vttc_frontend::open(Path::new("/dev/null")), &["not a regular file"]);
}

#[test]
fn other_versions_and_byte_orders() {
    for (version, what) in [(1, "version 1"), (3u32.swap_bytes(), "big-endian"), (4, "version 4")] {
        assert_change_refused(|gguf| gguf.version = version, &[what]);
    }
}

#[test]
fn files_that_come_with_a_model() {
    assert_change_refused(|gguf| gguf.set("general.type", "adapter"), &["LoRA"]);
    assert_change_refused(|gguf| gguf.set("general.architecture", "clip"), &["projector"]);
    assert_change_refused(|gguf| gguf.set("general.type", "imatrix"), &["importance matrix"]);
    assert_change_refused(|gguf| gguf.tensors.clear(), &["no tensors"]);
}

#[test]
fn a_download_cut_anywhere() {
    let bytes = llama().to_bytes();
    for length in (1..100).chain((100..bytes.len()).step_by(997)).chain([bytes.len() - 1]) {
        assert_refused(open_gguf_bytes(bytes[..length].into()), &[&format!("cut off after {length} bytes")]);
    }
}

#[test]
fn parts_that_are_missing_renamed_or_mixed() {
    let folder = TempDir::new().unwrap();
    let parts = llama().write_split(folder.path(), "m", 4).unwrap();
    let other = small("qwen2-f32").gguf().write_split(folder.path(), "other", 4).unwrap();

    fs::copy(&other[3], &parts[3]).unwrap();
    assert_refused(vttc_frontend::open(&parts[0]), &["damaged"]);
    fs::copy(&parts[2], &parts[1]).unwrap();
    assert_refused(vttc_frontend::open(&parts[0]), &["m-00002-of-00004.gguf", "it is part 3 of 4"]);

    let renamed = folder.path().join("model.gguf");
    fs::rename(&parts[0], &renamed).unwrap();
    assert_refused(vttc_frontend::open(&renamed), &["must end in -00001-of-00004.gguf"]);
    fs::remove_file(&parts[3]).unwrap();
    assert_refused(vttc_frontend::open(&parts[2]), &["missing", "m-00001-of-00004.gguf", "m-00004-of-00004.gguf"]);
}

#[test]
fn absurd_counts_in_the_header() {
    for (at, what) in [(8, "tensors"), (16, "keys"), (24, "bytes in a name")] {
        let mut bytes = llama().to_bytes();
        bytes[at..at + 8].fill(0xff);
        assert_refused(open_gguf_bytes(bytes), &[&format!("{} {what}, and the limit is", u64::MAX)]);
    }
    let array = [&8u32.to_le_bytes()[..], &(1u64 << 60).to_le_bytes()].concat();
    assert_change_refused(|gguf| gguf.set("x", Value::Raw(9, array.clone())), &["elements in an array"]);
    assert_change_refused(|gguf| gguf.set("x", Value::Raw(8, vec![0x7f; 8])), &["bytes in a string"]);
    let longest = (48u64 << 20).to_le_bytes();
    assert_change_refused(|gguf| gguf.set("x", Value::Raw(8, longest.into())), &["over the limit of 48 MiB"]);
    assert_change_refused(|gguf| gguf.set("x", Value::Raw(13, Vec::new())), &["unknown type 13"]);
    let nested = (0..9).fold(Value::U8(0), |inner, _| Value::Array(vec![inner]));
    assert_change_refused(|gguf| gguf.set("x", nested.clone()), &["nested more than 8 deep"]);
    for alignment in [0, 12, 1 << 40] {
        assert_change_refused(|gguf| gguf.set("general.alignment", Value::U64(alignment)), &["general.alignment"]);
    }
    assert_change_refused(|gguf| gguf.tensors[0].shape = vec![1; 5], &["5 dimensions"]);
}

#[test]
fn every_misplaced_tensor_is_named() {
    let damage = |gguf: &mut Gguf| {
        gguf.tensor_mut("blk.0.attn_q.weight").claimed_offset = Some(32);
        gguf.tensor_mut("blk.0.attn_k.weight").claimed_offset = Some(1024);
        gguf.tensor_mut("blk.0.attn_v.weight").claimed_offset = Some(7);
        gguf.tensor_mut("blk.1.attn_q.weight").shape = vec![32, 0];
        gguf.tensor_mut("blk.1.attn_k.weight").shape = vec![1 << 40, 1 << 40];
        gguf.tensor_mut("blk.1.attn_v.weight").type_id = Encoding::Q4_K as u32;
        gguf.tensors.push(Tensor::f32("output_norm.weight", &[32], &[1.0; 32]));
    };
    assert_change_refused(
        damage,
        &[
            "`blk.0.attn_q.weight` overlaps `token_embd.weight`",
            "`blk.0.attn_k.weight` overlaps",
            "`blk.0.attn_v.weight` is at offset 7",
            "`blk.1.attn_q.weight` has a dimension of zero",
            "`blk.1.attn_k.weight` has the absurd shape",
            "`blk.1.attn_v.weight` has rows of 32, which are not whole Q4_K blocks",
            "duplicate tensor `output_norm.weight`",
        ],
    );
    assert_change_refused(
        |gguf| gguf.metadata.push(gguf.metadata[0].clone()),
        &["duplicate key `general.architecture`"],
    );
}

#[test]
fn every_unknown_type_is_named_and_a_known_one_is_left_to_the_compiler() {
    let retype = |gguf: &mut Gguf| (gguf.tensors[0].type_id, gguf.tensors[1].type_id) = (4, 999);
    assert_change_refused(
        retype,
        &["`token_embd.weight` has the unknown type 4", "attn_q.weight` has the unknown type 999"],
    );

    let mut gguf = llama();
    gguf.tensors[1].type_id = Encoding::I16 as u32;
    open(&gguf).unwrap();
}

#[test]
fn every_missing_and_misshapen_tensor_is_named_once() {
    let damage = |gguf: &mut Gguf| {
        gguf.remove("token_embd.weight");
        gguf.remove("blk.1.ffn_norm.weight");
        gguf.tensor_mut("blk.0.ffn_up.weight").shape.reverse();
        gguf.tensor_mut("output.weight").shape[1] = 299;
        gguf.tensors.push(Tensor::f32("blk.0.attn_q.scale", &[1], &[2.0]));
    };
    let problems = [
        "`token_embd.weight` is missing",
        "`blk.1.ffn_norm.weight` is missing",
        "`blk.0.ffn_up.weight` has the shape [64, 32], but the settings imply [32, 64]",
        "`output.weight` has the shape [32, 299]",
        "`blk.0.attn_q.scale` would change the result",
    ];
    assert_eq!(assert_change_refused(damage, &problems).lines().count(), 1 + problems.len());
}

#[test]
fn an_unsupported_architecture_and_pre_tokenizer_are_named_together() {
    let mut gguf = small("qwen2-f32").gguf();
    gguf.set("general.architecture", "mamba\x1b[2J");
    gguf.set("tokenizer.ggml.pre", "novel");
    assert_refused(
        open(&gguf),
        &[r"architecture `mamba\u{1b}[2J` is not supported", "qwen35", "pre-tokenizer", "novel"],
    );
}

#[test]
fn a_broken_vocabulary() {
    assert_change_refused(|gguf| gguf.remove("tokenizer.ggml.tokens"), &["`tokenizer.ggml.tokens` is missing"]);
    let damage = |gguf: &mut Gguf| {
        gguf.set("tokenizer.ggml.scores", Value::array([0.0]));
        gguf.set("tokenizer.ggml.eos_token_id", 300);
    };
    assert_change_refused(damage, &["an array of 300 numbers", "`tokenizer.ggml.eos_token_id` is 300"]);
}
