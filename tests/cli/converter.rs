//! Files as llama.cpp's converter now writes them.

use std::fs;

use vttc_ir::Encoding;
use vttc_testkit::{Config, Value};

use crate::files::small;
use crate::support::Sandbox;

#[test]
fn joined_tensors_give_the_plan_of_separate_ones() {
    // Without a draft block, whose tensors a plan lists as skipped under their names in the file.
    let mut apart = Config::preset("qwen35-f32").with_encoding(Encoding::Q4_K).gguf();
    apart.tensors.retain(|tensor| !tensor.name.starts_with("blk.4."));
    let sandbox = Sandbox::new();
    apart.write(&sandbox.path("apart.gguf")).unwrap();
    apart.joined().write(&sandbox.path("joined.gguf")).unwrap();
    let [apart, joined] = ["apart", "joined"].map(|name| {
        sandbox.ok(&format!("compile {name}.gguf -o {name}.plan --ctx 64"));
        fs::read(sandbox.path(&format!("{name}.plan"))).unwrap()
    });
    assert!(apart == joined, "the plans differ");
    fs::write(sandbox.path("prompts"), "Once").unwrap();
    assert_eq!(sandbox.json("check apart.plan --reference joined.gguf --prompts prompts -n 2")["passed"], true);
}

#[test]
fn suppressed_tokens_are_never_chosen() {
    let sandbox = Sandbox::new();
    let mut gguf = small("qwen3-f32").gguf();
    gguf.write(&sandbox.path("plain.gguf")).unwrap();
    let run = |model: &str, options: &str| {
        sandbox.json(&format!("run {model} --ids 5,91 --ignore-eos --ctx 64 {options}"))["runs"][0].take()
    };
    let top = run("plain.gguf", "-n 1 --top-logprobs 3")["top"][0].take();
    let allowed = [1, 2].map(|rank| top[rank]["id"].as_u64().unwrap());
    gguf.set("tokenizer.ggml.suppress_tokens", Value::array((0..300).filter(|&id| !allowed.contains(&(id as u64)))));
    gguf.write(&sandbox.path("model.gguf")).unwrap();

    // The runner-up wins, with its share of what the two had.
    let greedy = run("model.gguf", "-n 1");
    let [second, third] = [1, 2].map(|rank| top[rank]["logprob"].as_f64().unwrap().exp());
    assert_eq!(greedy["ids"][0], allowed[0]);
    assert!((greedy["logprobs"][0].as_f64().unwrap().exp() - second / (second + third)).abs() < 1e-5, "{greedy}");
    for sampling in ["--temperature 100 --top-k 9", "--temperature 0.000001 --repetition-penalty 100"] {
        let [host, emulated] =
            ["host", "emu"].map(|device| run("model.gguf", &format!("-n 8 --seed 1 {sampling} --device {device}")));
        assert!(host["ids"].as_array().unwrap().iter().all(|id| allowed.contains(&id.as_u64().unwrap())), "{host}");
        assert_eq!(host, emulated);
    }
    fs::write(sandbox.path("prompts"), "Once").unwrap();
    assert_eq!(sandbox.json("check model.gguf --ctx 64 --prompts prompts -n 2 --bisect")["passed"], true);
}
