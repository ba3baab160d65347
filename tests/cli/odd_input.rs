//! Files and options as people have them give the clean result.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::json;
use vttc_testkit::{Gguf, Tensor, Value};

use crate::files::{answer, assert_refused, compiled, small};
use crate::support::Sandbox;

#[test]
fn any_valid_way_of_writing_a_model() {
    let config = small("llama-f32");
    let sandbox = Sandbox::with_model(&config);
    let clean = answer(&sandbox, "model.gguf");
    type Change = fn(&mut Gguf);
    let changes: [(&str, Change); 9] = [
        ("alignment-8", |gguf| gguf.set("general.alignment", Value::U32(8))),
        ("alignment-24", |gguf| gguf.set("general.alignment", Value::U32(24))),
        ("alignment-4096", |gguf| gguf.set("general.alignment", Value::U32(4096))),
        ("version-2", |gguf| gguf.version = 2),
        ("reversed-keys", |gguf| gguf.metadata.reverse()),
        ("reversed-tensors", |gguf| gguf.tensors.reverse()),
        ("integer-widths", |gguf| {
            gguf.set("llama.block_count", Value::U8(2));
            gguf.set("llama.embedding_length", Value::I16(64));
            gguf.set("llama.context_length", Value::U64(4096));
            gguf.set("llama.attention.head_count", Value::I64(4));
        }),
        ("per-layer-arrays", |gguf| {
            gguf.set("llama.attention.head_count_kv", Value::array([2, 2]));
            gguf.set("llama.feed_forward_length", Value::array([64, 64]));
        }),
        ("unknown-keys", |gguf| gguf.set("novel.key", Value::array([Value::array(["a", "b"])]))),
    ];
    for (name, change) in changes {
        let mut gguf = config.gguf();
        change(&mut gguf);
        gguf.write(&sandbox.path(name)).unwrap();
        assert_eq!(answer(&sandbox, name), clean, "{name}");
    }
}

#[test]
fn any_name_link_or_part() {
    let config = small("llama-f32");
    let sandbox = Sandbox::with_model(&config);
    let clean = answer(&sandbox, "model.gguf");
    let weights = sandbox.json("report model.gguf")["dram"]["weights"].take();
    for part in config.gguf().write_split(&sandbox.path(""), "split", 3).unwrap() {
        let name = part.file_name().unwrap().to_str().unwrap();
        assert_eq!(answer(&sandbox, name), clean, "{name}");
        assert_eq!(sandbox.json(&format!("report {name}"))["dram"]["weights"], weights);
    }

    fs::rename(sandbox.path("model.gguf"), sandbox.path("sha256-0f3a")).unwrap();
    symlink("sha256-0f3a", sandbox.path("link")).unwrap();
    assert_eq!(answer(&sandbox, "sha256-0f3a"), clean);
    assert_eq!(answer(&sandbox, "link"), clean);

    fs::rename(sandbox.path("sha256-0f3a"), sandbox.path("mon modèle ü.gguf")).unwrap();
    let output = sandbox.command("compile").args(["mon modèle ü.gguf", "-o", "le plan é"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    symlink("le plan é", sandbox.path("plan-link")).unwrap();
    assert_eq!(answer(&sandbox, "plan-link"), clean);
}

#[test]
fn prompt_files_from_any_editor() {
    let sandbox = compiled(&small("llama3-f32"));
    let run = |bytes: &[u8]| {
        fs::write(sandbox.path("prompts"), bytes).unwrap();
        sandbox.json("run plan.bin --prompts prompts -n 1 --threads 1")["runs"].take()
    };
    let clean = run("Café\none\\ntwo\n".as_bytes());
    let direct = sandbox.command("run plan.bin --json -n 1 -p").arg("one\ntwo").output().unwrap();
    assert_eq!(clean.as_array().unwrap().len(), 2);
    assert_eq!(clean[1], serde_json::from_slice::<serde_json::Value>(&direct.stdout).unwrap()["runs"][0]);
    for text in ["Café\r\none\\ntwo\r\n", "\u{FEFF}Café\none\\ntwo\n", "\nCafé\n \n\none\\ntwo\n\n", "Café\none\\ntwo"]
    {
        assert_eq!(run(text.as_bytes()), clean, "{text:?}");
    }
    let utf16: Vec<u8> = "\u{FEFF}Café\r\none\\ntwo".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(run(&utf16), clean);

    for (bytes, what) in [(&b"\n\n"[..], "no prompts"), (b"Caf\xe9\n", "save it as UTF-8")] {
        fs::write(sandbox.path("prompts"), bytes).unwrap();
        assert_refused(&sandbox.output("run plan.bin --prompts prompts"), &[what]);
    }
}

#[test]
fn options_in_any_letter_case_and_contexts_in_k() {
    let sandbox = Sandbox::with_model(&small("llama-f32"));
    let report = sandbox.json("report model.gguf --ctx 8192 --target p100 --kv q8_0 --precision exact");
    assert_eq!([&report["context"], &report["target"]], [&json!(8192), &json!("p100")]);
    for context in ["8k", "8K"] {
        let loud = format!("report model.gguf --ctx {context} --target P100 --kv Q8_0 --precision EXACT");
        assert_eq!(sandbox.json(&loud), report);
    }
    assert_eq!(sandbox.json("report model.gguf --ctx MAX")["context"], 4096);
    for device in ["HOST", "Host:Portable", "EMU"] {
        let options = format!("model.gguf --cores 2 --device {device}");
        assert_eq!(answer(&sandbox, &options), answer(&sandbox, "model.gguf"), "{device}");
    }
}

#[test]
fn an_unused_tensor_is_reported() {
    let (sandbox, mut gguf) = (Sandbox::new(), small("llama-f32").gguf());
    gguf.tensors.push(Tensor::f32("blk.0.extra", &[3], &[1.0; 3]));
    gguf.write(&sandbox.path("model.gguf")).unwrap();
    let output = sandbox.output("compile model.gguf -o plan.bin");
    assert!(String::from_utf8_lossy(&output.stderr).contains("left out blk.0.extra"), "{output:?}");
    let report = sandbox.json("report plan.bin");
    assert_eq!([&report["skipped"][0]["name"], &report["skipped_bytes"]], [&json!("blk.0.extra"), &json!(12)]);
}

#[test]
fn an_output_goes_through_links_and_keeps_its_mode() {
    let sandbox = compiled(&small("llama-f32"));
    let (target, expected) = (sandbox.path("disk/stored.bin"), fs::read(sandbox.path("plan.bin")).unwrap());
    fs::create_dir(sandbox.path("disk")).unwrap();
    for (to, link) in [("stored.bin", "disk/current"), ("disk/current", "link"), ("circle", "circle")] {
        symlink(to, sandbox.path(link)).unwrap();
    }
    sandbox.ok("compile model.gguf -o link --ctx 32");
    fs::set_permissions(&target, PermissionsExt::from_mode(0o600)).unwrap();
    sandbox.ok("compile model.gguf -o link --ctx 64");
    assert!(sandbox.path("link").is_symlink() && fs::read(&target).unwrap() == expected);
    assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    crate::files::assert_refused(&sandbox.output("compile model.gguf -o circle"), &["circle"]);
}

#[test]
fn every_end_token_ends_a_run_however_many_there_are() {
    let (sandbox, config) = (Sandbox::new(), small("qwen2-f32").with_encoding(vttc_ir::Encoding::F32));
    config.write_safetensors(&sandbox.path(""), 1).unwrap();
    fs::write(sandbox.path("prompts"), "Once\nOnce\n").unwrap();
    let runs = |options| sandbox.json(&format!("run . --prompts prompts -n 9 --threads 1 {options}"))["runs"].take();
    let free: Vec<u64> = serde_json::from_value(runs("--ignore-eos")[0]["ids"].take()).unwrap();
    // A device is told of the lowest ids, so the one that matters is the highest.
    let last = *free[..6].iter().max().unwrap();
    let ends: Vec<u64> = (0..last).filter(|id| !free.contains(id)).take(20).chain([last]).collect();
    assert_eq!(ends.len(), 21);
    fs::write(sandbox.path("generation_config.json"), serde_json::json!({"eos_token_id": ends}).to_string()).unwrap();
    let expected = &free[..=free.iter().position(|&id| id == last).unwrap()];
    for run in runs("").as_array().unwrap() {
        assert_eq!(serde_json::json!([run["ids"], run["finish"]]), serde_json::json!([expected, "stop"]));
    }
}
