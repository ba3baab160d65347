//! An input replaces one part of a good model. Its first byte names the part, and its second the model. A model that is
//! accepted must tokenize, and compile or be refused.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use serde_json::{Map, Value as Json, json};
use tempfile::TempDir;
use vttc_codegen_tt::{Error, Options};
use vttc_frontend::{Model, open_gguf_bytes};
use vttc_ir::{Encoding, Op};
use vttc_testkit::{Config, Gguf, Tokenizer, Value};

const HEADER: u8 = 0;
/// A GGUF file's keys as JSON, without its architecture's name before them.
const SETTINGS: u8 = 1;
/// The parts from here on are the [`FILES`] of a checkpoint.
const CHECKPOINT: u8 = 2;
/// Of the weights, only the header is replaced.
const FILES: [&str; 5] =
    ["config.json", "generation_config.json", "tokenizer_config.json", "model.safetensors.index.json", WEIGHTS];
const WEIGHTS: &str = "model-00001-of-00002.safetensors";

/// Room for the weights of every seed.
const DATA_BYTES: usize = 1 << 20;

static GGUFS: LazyLock<Vec<Gguf>> =
    LazyLock::new(|| Config::presets().iter().map(|preset| vttc_fuzz::tiny(&preset.name).gguf()).collect());

static CHECKPOINTS: LazyLock<Vec<TempDir>> = LazyLock::new(|| {
    let presets = "llama3-f32 qwen2-f32 yarn linear qwen35-f32 qwen3moe-q4_k_m qwen35moe-q4_k_m granite-f32 \
        granitemoe-f32 gemma3-f32 phi4-f32";
    let write = |preset| {
        let (folder, tokenizer) = (TempDir::new().unwrap(), Tokenizer::BytePairs("qwen2"));
        let config = Config { tokenizer, ..vttc_fuzz::tiny(preset).with_encoding(Encoding::F16) };
        config.write_safetensors(folder.path(), 2).unwrap();
        let generation = json!({"eos_token_id": [1, 2], "suppress_tokens": [3], "temperature": 0.6});
        fs::write(folder.path().join(FILES[1]), generation.to_string()).unwrap();
        folder
    };
    presets.split(' ').map(write).collect()
});

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (index, gguf) in (0..).zip(&*GGUFS) {
        let own = gguf.metadata.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix(gguf))?, value)));
        let settings = Json::from_iter(own.map(|(key, value)| (key, to_json(value))));
        seeds.extend([(HEADER, index, header(gguf)), (SETTINGS, index, settings.to_string().into())]);
    }
    for (index, folder) in (0..).zip(&*CHECKPOINTS) {
        for (part, name) in (CHECKPOINT..).zip(FILES) {
            let bytes = fs::read(folder.path().join(name)).unwrap();
            seeds.push((part, index, if name == WEIGHTS { bytes[8..data_start(&bytes)].into() } else { bytes }));
        }
    }
    let seed = |(part, index, mut bytes): (u8, u8, Vec<u8>)| {
        bytes.extend((part == HEADER && is_cut_off(&bytes)).then_some(0));
        open(part, index.into(), &bytes).unwrap().unwrap();
        [&[part, index], &bytes[..]].concat()
    };
    seeds.into_iter().map(seed).collect()
}

fn header(gguf: &Gguf) -> Vec<u8> {
    gguf.header(|tensor| tensor.data.len())
}

/// Some headers get no data after them.
fn is_cut_off(header: &[u8]) -> bool {
    header.len() % 8 == 7
}

fn prefix(gguf: &Gguf) -> String {
    format!("{}.", to_json(gguf.get("general.architecture").unwrap()).as_str().unwrap())
}

fn to_json(value: &Value) -> Json {
    match value {
        Value::U32(number) => json!(number),
        Value::I32(number) => json!(number),
        Value::F32(number) => json!(number),
        Value::Bool(flag) => json!(flag),
        Value::Text(text) => json!(text),
        Value::Array(items) => items.iter().map(to_json).collect(),
        other => panic!("no preset has had {other:?}"),
    }
}

fn from_json(json: &Json) -> Option<Value> {
    Some(match json {
        Json::Number(number) if number.is_f64() => Value::F32(number.as_f64()? as f32),
        Json::Number(number) => number.as_i64().map(Value::I64).or(number.as_u64().map(Value::U64))?,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::String(text) => Value::Text(text.clone()),
        Json::Array(items) => Value::Array(items.iter().filter_map(from_json).collect()),
        Json::Null | Json::Object(_) => return None,
    })
}

fn header_with(good: &Gguf, settings: &Map<String, Json>) -> Vec<u8> {
    let (mut gguf, own) = (good.clone(), prefix(good));
    gguf.metadata.retain(|(key, _)| !key.starts_with(&own));
    for (key, value) in settings.iter().filter_map(|(key, json)| Some((key, from_json(json)?))) {
        let is_common = ["general.", "tokenizer.", "split."].iter().any(|start| key.starts_with(start));
        gguf.set(&format!("{}{key}", if is_common { "" } else { &own }), value);
    }
    header(&gguf)
}

fn data_start(safetensors: &[u8]) -> usize {
    8 + u64::from_le_bytes(*safetensors.first_chunk().unwrap()) as usize
}

fn open(part: u8, index: usize, bytes: &[u8]) -> Option<Result<Model, vttc_frontend::Error>> {
    let with_data = |header: &[u8]| open_gguf_bytes([header, &[0; DATA_BYTES]].concat());
    match part {
        HEADER => {
            vttc_frontend::holds_header(bytes);
            Some(if is_cut_off(bytes) { open_gguf_bytes(bytes.into()) } else { with_data(bytes) })
        }
        SETTINGS => Some(with_data(&header_with(GGUFS.get(index)?, &serde_json::from_slice(bytes).ok()?))),
        _ => {
            let (folder, name) = (CHECKPOINTS.get(index)?.path(), *FILES.get(usize::from(part - CHECKPOINT))?);
            let (path, aside) = (folder.join(name), folder.join("aside"));
            let mut bytes = bytes.to_vec();
            if name == WEIGHTS {
                let good = fs::read(&path).unwrap();
                bytes = [&bytes.len().to_le_bytes(), &bytes[..], &good[data_start(&good)..]].concat();
            }
            // The model maps its files, so none is changed in place.
            fs::rename(&path, &aside).and_then(|()| fs::write(&path, bytes)).unwrap();
            let model = vttc_frontend::open(folder);
            fs::rename(aside, path).unwrap();
            Some(model)
        }
    }
}

fn use_model(model: &Model) {
    vttc_ir::verify_module(&model.module).unwrap();
    for node in model.module.main().values().map(|value| &model.module.main()[value]) {
        if let Op::Weight { encoding, rows, columns } = node.op {
            assert_eq!(model.rows(&node.name, rows - 1..rows).len(), encoding.row_bytes(columns));
        }
    }
    let tokenizer = vttc_text::Tokenizer::new(model.vocabulary.clone()).unwrap();
    assert!(tokenizer.encode("Once <s>é".as_bytes()).unwrap().iter().all(|&id| (id as usize) < tokenizer.len()));

    let options = Options { drafts: model.draft_block.is_ok().into(), ..vttc_fuzz::options() };
    vttc_fuzz::now_and_then(|| match vttc_fuzz::compile(model, &options) {
        Ok(compiled) => _ = compiled.write(std::io::empty(), &|name, rows| model.rows(name, rows), &|_| Ok(())),
        Err(bug @ (Error::Invalid { .. } | Error::Schedule(_) | Error::Unsound(_))) => panic!("{bug}"),
        Err(_) => {}
    });
}

vttc_fuzz::mutate_json!("frontend/src/architectures", "frontend/src/hugging_face", "frontend/src/gguf/vocabulary.rs");

libfuzzer_sys::fuzz_target!(init: vttc_fuzz::seed("model", seeds()), |input: &[u8]| {
    let [part, index, bytes @ ..] = input else { return };
    match open(*part, usize::from(*index), bytes) {
        Some(Ok(model)) => use_model(&model),
        Some(Err(error)) => vttc_fuzz::assert_printable(&error.to_string()),
        None => {}
    }
});
