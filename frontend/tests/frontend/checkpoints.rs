//! Folders of safetensors.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use vttc_frontend::{Error, Model};
use vttc_ir::Encoding;
use vttc_testkit::Config;
use vttc_text::{Tokenizer, Vocabulary};

use crate::{assert_refused, head_bias, open, open_path, small, weights};

struct Checkpoint(TempDir);

impl Checkpoint {
    fn new(config: &Config, shards: usize) -> Checkpoint {
        let folder = TempDir::new().unwrap();
        config.write_safetensors(folder.path(), shards).unwrap();
        Checkpoint(folder)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> &Checkpoint {
        fs::write(self.0.path().join(name), bytes).unwrap();
        self
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn remove(&self, name: &str) -> &Checkpoint {
        fs::remove_file(self.0.path().join(name)).unwrap();
        self
    }

    fn configure(&self, changes: Value) -> &Checkpoint {
        let mut config: Value = serde_json::from_slice(&self.read("config.json")).unwrap();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.write("config.json", config.to_string())
    }

    fn open(&self) -> Result<Model, Error> {
        vttc_frontend::open(self.0.path())
    }
}

#[test]
fn whole_or_sharded_it_is_the_gguf_model() {
    let windowed = Config { window: Some(8), ..small("qwen2-f32") };
    for (config, shards) in [(windowed, 1), (small("yarn").with_encoding(Encoding::BF16), 3)] {
        let (checkpoint, gguf) = (Checkpoint::new(&config, shards), open(&config.gguf()).unwrap());
        let model = open_path(checkpoint.0.path());
        assert_eq!(model.module.to_string(), gguf.module.to_string());
        assert!(weights(&model) == weights(&gguf));
        let [read, expected] = [&model.vocabulary, &gguf.vocabulary];
        assert!(read.tokens == expected.tokens);
        let ids = |vocabulary: &Vocabulary| {
            Tokenizer::new(vocabulary.clone()).unwrap().encode("Once upon the 123 <|im_end|> étés".as_bytes()).unwrap()
        };
        assert_eq!(ids(read), ids(expected));
        assert_eq!((read.eos, &read.chat_template), (expected.eos, &expected.chat_template));
        assert_eq!(model.files().len(), checkpoint.0.path().read_dir().unwrap().count());
    }
}

#[test]
fn the_newer_files_and_keys_are_read() {
    let checkpoint = Checkpoint::new(&small("yarn"), 1);
    let before = checkpoint.open().unwrap();
    let rope = json!({"rope_type": "yarn", "rope_theta": 1e6, "factor": 4, "original_max_position_embeddings": 1024});
    checkpoint.configure(json!({"rope_scaling": null, "rope_theta": null, "rope_parameters": rope}));
    checkpoint
        .write("chat_template.jinja", "\u{feff}new")
        .write("generation_config.json", r#"{"eos_token_id": [299, 297]}"#);
    let model = checkpoint.open().unwrap();
    assert_eq!(model.module.to_string(), before.module.to_string());
    assert_eq!(model.vocabulary.chat_template.as_deref(), Some("new"));
    assert_eq!((model.vocabulary.eos, model.vocabulary.end_of_turn), (Some(299), vec![297]));
}

#[test]
fn a_stored_head_is_set_aside_only_if_it_is_a_copy() {
    let checkpoint = Checkpoint::new(&small("qwen2-f32"), 1);
    let untied = checkpoint.open().unwrap().module;
    let own = checkpoint.configure(json!({"tie_word_embeddings": true})).open().unwrap();
    assert!(own.module == untied && own.skipped.is_empty());
    assert!(own.warnings[0].contains("`lm_head.weight` differs"));

    let [head, table] = ["output.weight", "token_embd.weight"].map(|name| own.rows(name, 0..300).to_vec());
    drop(own);
    let mut bytes = checkpoint.read("model.safetensors");
    let at = bytes.windows(head.len()).position(|window| window == head).unwrap();
    bytes[at..at + head.len()].copy_from_slice(&table);
    let copied = checkpoint.write("model.safetensors", bytes).open().unwrap();
    assert_eq!(copied.skipped.iter().map(|tensor| tensor.name.as_str()).collect::<Vec<_>>(), ["lm_head.weight"]);
    assert!(copied.warnings.is_empty());

    let tied = Checkpoint::new(&small("qwen3-f32"), 1);
    assert_refused(tied.configure(json!({"tie_word_embeddings": false})).open(), &["`lm_head.weight` is missing"]);
}

#[test]
fn the_generation_config_suppresses_tokens() {
    let checkpoint = Checkpoint::new(&small("qwen2-f32"), 1);
    let model = checkpoint.write("generation_config.json", r#"{"suppress_tokens": [1]}"#).open().unwrap();
    assert_eq!(head_bias(&model)[..3], [0.0, -1e20, 0.0]);
}

#[test]
fn mistral_has_a_window_unless_it_is_null() {
    let checkpoint = Checkpoint::new(&Config { context: 8192, ..small("qwen2-f32") }, 1);
    let has_window = |checkpoint: &Checkpoint| checkpoint.open().unwrap().module.to_string().contains(" window=4096 ");
    assert!(!has_window(checkpoint.configure(json!({"model_type": "mistral"}))));
    let config = String::from_utf8(checkpoint.read("config.json")).unwrap().replace("\"sliding_window\"", "\"other\"");
    assert!(has_window(checkpoint.write("config.json", config)));
}

#[test]
fn wrong_configs() {
    let refused = |changes, words: &[&str]| {
        assert_refused(Checkpoint::new(&small("qwen2-f32"), 1).configure(changes).open(), words);
    };
    refused(
        json!({"rope_theta": null, "rms_norm_eps": null, "rope_scaling": {"type": "linear"}}),
        &["no number for `rope_theta`", "`rms_norm_eps`", "`factor`"],
    );
    refused(json!({"model_type": "gpt2"}), &["`gpt2` is not supported"]);
    refused(
        json!({"num_attention_heads": 0, "num_hidden_layers": 1 << 30}),
        &["num_attention_heads", "num_hidden_layers"],
    );
    refused(
        json!({"rope_scaling": {"type": "dynamic"}, "quantization_config": {}}),
        &["dynamic", "quantization_config"],
    );
    refused(json!({"hidden_act": "gelu"}), &["`gelu`, but the supported activations are silu"]);
    refused(
        json!({"num_hidden_layers": 3}),
        &["`blk.2.attn_q.weight` is missing", "`blk.2.ffn_down.weight` is missing"],
    );
}

#[test]
fn wrong_files() {
    let checkpoint = Checkpoint::new(&small("qwen2-f32"), 3);
    let [first, second, third] = [1, 2, 3].map(|shard| format!("model-0000{shard}-of-00003.safetensors"));
    let clean = checkpoint.read(&first);
    assert_refused(checkpoint.write(&first, &clean[..clean.len() - 1]).open(), &[&first, "cut off", "tensor `model."]);
    assert_refused(checkpoint.write(&first, &clean[..20]).open(), &[&first, "cut off"]);
    assert_refused(checkpoint.write(&first, "version https://git-lfs.github.com/spec/v1").open(), &["Git LFS"]);
    assert_refused(checkpoint.write(&first, [0xff; 64]).open(), &["the limit is"]);
    let steering = br#"{"a": {"dtype": "\u001b[2J"}}"#;
    let steering = [&steering.len().to_le_bytes(), &steering[..]].concat();
    assert_refused(checkpoint.write(&first, steering).open(), &[r"\u{1b}[2J"]);
    assert_refused(checkpoint.write(&first, checkpoint.read(&second)).open(), &["duplicate tensor"]);
    assert_refused(checkpoint.write(&first, &clean).remove("tokenizer.json").open(), &["without tokenizer.json"]);
    assert_refused(checkpoint.remove(&second).remove(&third).open(), &["missing", &second, &third]);
    assert_refused(checkpoint.write("config.json", "{").open(), &["config.json is damaged"]);
    assert_refused(checkpoint.remove("config.json").write("adapter_config.json", "{}").open(), &["LoRA"]);
}
