//! Models as fine-tuning and old converters leave them.

use std::fs;

use vttc_testkit::Gguf;

use crate::files::{answer, assert_refused, small};
use crate::support::Sandbox;

/// What `compile` says of the model, which it must take.
fn compile(change: impl Fn(&mut Gguf)) -> String {
    let (sandbox, mut gguf) = (Sandbox::new(), small("qwen2-f32").gguf());
    change(&mut gguf);
    gguf.write(&sandbox.path("model.gguf")).unwrap();
    let output = sandbox.output("compile model.gguf -o plan --ctx 32");
    assert!(output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn compile_warns_of_a_missing_pre_tokenizer_and_of_a_broken_template() {
    assert!(!compile(|_| {}).contains("warning"));
    assert!(!compile(|gguf| gguf.remove("tokenizer.chat_template")).contains("warning"));
    assert!(compile(|gguf| gguf.remove("tokenizer.ggml.pre")).contains("warning: the file names no pre-tokenizer"));
    let said = compile(|gguf| gguf.set("tokenizer.chat_template", "{% if messages %}x"));
    assert!(said.contains("warning: the model's chat template failed: syntax error"), "{said}");
}

#[test]
fn a_prompt_is_not_closed_with_the_end_token() {
    let config = small("qwen2-f32");
    let (sandbox, mut gguf) = (Sandbox::with_model(&config), config.gguf());
    gguf.set("tokenizer.ggml.add_eos_token", true);
    gguf.write(&sandbox.path("closed.gguf")).unwrap();
    let expected = answer(&sandbox, "model.gguf");
    assert_eq!(answer(&sandbox, "closed.gguf"), expected);

    fs::create_dir(sandbox.path("folder")).unwrap();
    config.with_encoding(vttc_ir::Encoding::F16).write_safetensors(&sandbox.path("folder"), 1).unwrap();
    fs::write(sandbox.path("folder/tokenizer_config.json"), r#"{"add_eos_token": true}"#).unwrap();
    assert_eq!(answer(&sandbox, "folder")[0]["prompt_ids"], expected[0]["prompt_ids"]);
}

#[test]
fn a_cut_off_file_names_its_first_incomplete_tensor() {
    let (sandbox, gguf) = (Sandbox::new(), small("qwen2-f32").gguf());
    let bytes = gguf.to_bytes();
    // The head is last, and the last norm comes before it.
    let length = bytes.len() - gguf.tensors.last().unwrap().data.len() - 64;
    fs::write(sandbox.path("model.gguf"), &bytes[..length]).unwrap();
    assert_refused(&sandbox.output("run model.gguf -p x"), &["tensor `output_norm.weight` is not whole"]);
}
