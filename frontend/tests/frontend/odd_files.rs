//! GGUF files as people have them give the same model as a clean one.

use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;
use vttc_ir::{Encoding, Op};
use vttc_testkit::{Config, Gguf, Tensor, Value};

use crate::{assert_same, llama, op, open, open_path, small};

#[track_caller]
fn assert_harmless(change: impl Fn(&mut Gguf)) {
    let mut gguf = llama();
    let clean = open(&gguf).unwrap();
    change(&mut gguf);
    assert_same(&open(&gguf).unwrap(), &clean);
}

#[test]
fn rows_are_the_files_own_bytes() {
    let mut gguf = small("llama-f32").with_encoding(Encoding::Q8_0).gguf();
    let model = open(&gguf).unwrap();
    let row = 2 * 34;
    assert_eq!(
        *model.rows("blk.1.ffn_down.weight", 3..5),
        gguf.tensor_mut("blk.1.ffn_down.weight").data[3 * row..5 * row]
    );
    assert_eq!((model.name.as_str(), model.architecture.as_str(), model.context_limit), ("llama-f32", "llama", 4096));
    assert_eq!(model.skipped, []);
}

#[test]
fn any_alignment_version_and_order() {
    for alignment in [1, 8, 24, 4096] {
        assert_harmless(|gguf| gguf.set("general.alignment", Value::U32(alignment)));
    }
    assert_harmless(|gguf| gguf.version = 2);
    assert_harmless(|gguf| gguf.metadata.reverse());
    assert_harmless(|gguf| gguf.tensors.reverse());
    assert_harmless(|gguf| gguf.tensor_mut("output_norm.weight").shape.extend([1, 1]));
}

#[test]
fn numbers_of_any_width() {
    use Value::*;
    for two in [U8(2), I8(2), U16(2), I16(2), I32(2), U64(2), I64(2)] {
        assert_harmless(|gguf| gguf.set("llama.block_count", two.clone()));
    }
    assert_harmless(|gguf| gguf.set("llama.rope.freq_base", F64(1e4)));
    assert_harmless(|gguf| gguf.set("llama.rope.freq_base", U32(10_000)));
}

#[test]
fn arrays_where_a_scalar_is_usual() {
    assert_harmless(|gguf| {
        for key in ["attention.head_count", "attention.head_count_kv", "feed_forward_length", "rope.freq_base"] {
            let key = format!("llama.{key}");
            gguf.set(&key, Value::Array(vec![gguf.get(&key).unwrap().clone(); 2]));
        }
    });

    let mut gguf = llama();
    let wider = Config { feed_forward: 96, ..small("llama-f32") }.gguf();
    for tensor in wider.tensors.iter().filter(|tensor| tensor.name.starts_with("blk.1.")) {
        *gguf.tensor_mut(&tensor.name) = tensor.clone();
    }
    gguf.set("llama.feed_forward_length", Value::array([64, 96]));
    let expected = Op::Weight { encoding: Encoding::F16, rows: 96, columns: 32 };
    assert_eq!(op(&open(&gguf).unwrap(), "blk.1.ffn_up.weight"), &expected);
}

#[test]
fn unknown_keys_and_settings_that_do_nothing() {
    assert_harmless(|gguf| {
        gguf.set("llama.novel", Value::array([Value::array(["a", "b"]), Value::array(["c"])]));
        gguf.set("general.description", Value::Raw(8, [&2u64.to_le_bytes()[..], &[0xff, 0xfe]].concat()));
        gguf.set("llama.expert_count", 0);
        gguf.set("llama.attention.causal", true);
        gguf.set("llama.attention.sliding_window", 0);
        gguf.set("llama.rope.scaling.type", "none");
        gguf.set("tokenizer.ggml.eom_token_id", Value::I32(-1));
    });
}

#[test]
fn any_name_and_links() {
    let (folder, gguf) = (TempDir::new().unwrap(), llama());
    let clean = open(&gguf).unwrap();
    for name in ["mon modèle ü.gguf", "sha256-0f3a"] {
        let (path, link) = (folder.path().join(name), folder.path().join(format!("link to {name}")));
        gguf.write(&path).unwrap();
        symlink(&path, &link).unwrap();
        assert_same(&open_path(&path), &clean);
        assert_same(&open_path(&link), &clean);
    }
}

#[test]
fn a_split_model_from_any_part() {
    let (folder, gguf) = (TempDir::new().unwrap(), llama());
    let clean = open(&gguf).unwrap();
    let parts = gguf.write_split(folder.path(), "a-b", 3).unwrap();
    for part in &parts {
        let model = open_path(part);
        assert_same(&model, &clean);
        assert_eq!(model.files(), parts);
    }

    let link = folder.path().join("link");
    symlink(&parts[1], &link).unwrap();
    assert_same(&open_path(&link), &clean);

    // A download cache keeps each part as a link to a blob with another name.
    for (index, part) in parts.iter().enumerate() {
        let blob = folder.path().join(format!("blob{index}"));
        fs::rename(part, &blob).unwrap();
        symlink(&blob, part).unwrap();
    }
    assert_same(&open_path(&parts[2]), &clean);
}

#[test]
fn unused_tensors_are_listed() {
    let mut gguf = llama();
    gguf.tensors.push(Tensor::f32("blk.0.extra", &[3], &[1.0; 3]));
    let skipped = open(&gguf).unwrap().skipped;
    assert_eq!(
        skipped.iter().map(|tensor| (tensor.name.as_str(), tensor.bytes)).collect::<Vec<_>>(),
        [("blk.0.extra", 12)]
    );
}

#[test]
fn draft_blocks_are_skipped_whether_present_or_not() {
    let mut gguf = small("qwen35-f32").gguf();
    let with_draft = open(&gguf).unwrap();
    let draft = gguf.tensors.extract_if(.., |tensor| tensor.name.starts_with("blk.4."));
    let draft_bytes: u64 = draft.map(|tensor| tensor.data.len() as u64).sum();
    assert_eq!(with_draft.skipped.iter().map(|tensor| tensor.bytes).sum::<u64>(), draft_bytes);
    assert!(with_draft.skipped.iter().all(|tensor| tensor.reason.contains("MTP")));

    let without = open(&gguf).unwrap();
    assert_same(&without, &with_draft);
    assert_eq!(
        without.skipped.iter().map(|block| (block.name.as_str(), block.bytes)).collect::<Vec<_>>(),
        [("blk.4", 0)]
    );
}

#[test]
fn a_tied_head_shares_the_embeddings_node() {
    let model = open(&small("qwen3-f32").gguf()).unwrap();
    let graph = model.module.main();
    let tables: Vec<_> = graph.values().filter(|value| graph[*value].name == "token_embd.weight").collect();
    assert_eq!(tables.len(), 1);
    assert_eq!(graph.users(tables[0]).count(), 2);
}
