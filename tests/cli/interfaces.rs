//! What other programs rely on: the options, the shapes of the JSON, and the exit statuses.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::files::small;
use crate::serve::client::{CHAT, COMPLETIONS, Server, json_of};
use crate::serve::models::{reciting, tiny};
use crate::support::Sandbox;

fn collect(value: &Value, path: String, types: &mut BTreeMap<String, BTreeSet<&str>>) {
    let name = match value {
        Value::Object(fields) => {
            return fields.iter().for_each(|(key, field)| collect(field, format!("{path}.{key}"), types));
        }
        Value::Array(items) if !items.is_empty() => {
            return items.iter().for_each(|item| collect(item, format!("{path}[]"), types));
        }
        Value::Array(_) => "empty array",
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "float",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
    };
    types.entry(path).or_default().insert(name);
}

/// A line for each field, with the types that it takes.
fn shape(value: &Value) -> String {
    let mut types = BTreeMap::new();
    collect(value, String::new(), &mut types);
    types.into_iter().map(|(path, names)| format!("{path}: {}\n", Vec::from_iter(names).join(" or "))).collect()
}

#[test]
fn the_shapes_of_the_json() {
    let sandbox = Sandbox::with_model(&small("qwen35-f32"));
    // Without drafts the draft block is skipped, so only the two together have every field.
    let [mut report, plain] = ["", "--draft none"].map(|option| sandbox.json(&format!("report model.gguf {option}")));
    report["skipped"] = plain["skipped"].clone();
    insta::assert_snapshot!("report_json", shape(&report));
    insta::assert_snapshot!("run_json", shape(&sandbox.json("run model.gguf -p a -n 2 --ignore-eos --top-logprobs 1")));
    std::fs::write(sandbox.path("prompts"), "Once").unwrap();
    insta::assert_snapshot!("check_json", shape(&sandbox.json("check model.gguf --prompts prompts -n 2 --bisect")));

    let sandbox = Sandbox::with_model(&tiny());
    let bench =
        |device: &str| sandbox.json(&format!("bench model.gguf --batch 2 --cores 2 --threads 1 --device {device}"));
    insta::assert_snapshot!("bench_json", shape(&json!({"host": bench("host"), "emu": bench("emu")})));

    // The cards that come after the first three are the machine's own.
    let mut devices = sandbox.json("devices");
    devices["devices"].as_array_mut().unwrap().truncate(3);
    insta::assert_snapshot!("devices_json", shape(&devices));
}

#[test]
fn the_shapes_of_the_servers_json() {
    let script: [&[u8]; 4] = [b"Hmm.", b"<tool_call>", br#"{"name": "f", "arguments": {}}"#, b"</tool_call>"];
    let sandbox = reciting(&script, Some("{{ messages[0].content }}{# <tool_call> #}"));
    let server = Server::start(&sandbox, "model.gguf");
    let chat = json!({
        "messages": [{"role": "user", "content": "hi"}], "tools": [{"type": "function", "function": {"name": "f"}}],
        "temperature": 0, "logprobs": true, "top_logprobs": 1,
    });
    let completion = json!({"prompt": "hi", "temperature": 0, "max_tokens": 1, "logprobs": 1});
    let chunks =
        |path, request| Value::from_iter(server.events(path, request).flat_map(|event| event.parse::<Value>()));
    let bodies = json!({
        "chat": json_of(server.post(CHAT, &chat)),
        "chat_stream": chunks(CHAT, &chat),
        "completion": json_of(server.post(COMPLETIONS, &completion)),
        "completion_stream": chunks(COMPLETIONS, &completion),
        "models": json_of(server.get("/v1/models")),
        "health": json_of(server.get("/health")),
        "refusal": json_of(server.post(CHAT, "{}")),
    });
    insta::assert_snapshot!("serve_json", shape(&bodies));
}

/// Those that `vttc --help` lists.
fn commands(sandbox: &Sandbox) -> Vec<String> {
    let help = sandbox.ok("--help");
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    lines.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help").map(String::from).collect()
}

#[test]
fn the_help_of_every_command() {
    let sandbox = Sandbox::new();
    let pages = commands(&sandbox).into_iter().map(|command| sandbox.ok(&format!("{command} --help")));
    insta::assert_snapshot!(
        "help",
        [sandbox.ok("--help")].into_iter().chain(pages).collect::<Vec<_>>().join("\n---\n")
    );
}

#[test]
fn every_shell_gets_completions_and_bashs_work() {
    let sandbox = Sandbox::new();
    for shell in ["bash", "elvish", "fish", "powershell", "ZSH"] {
        let script = sandbox.ok(&format!("completions {shell}"));
        assert!(
            commands(&sandbox).iter().all(|name| script.contains(name)) && script.contains("no-minus-zero"),
            "{shell}"
        );
    }
    std::fs::write(sandbox.path("script"), sandbox.ok("completions bash")).unwrap();
    let ask = r#". "$0"; COMP_WORDS=(vttc run --kv b); COMP_CWORD=3; _vttc vttc b --kv; echo "${COMPREPLY[@]}""#;
    let output = std::process::Command::new("bash").args(["-c", ask]).arg(sandbox.path("script")).output().unwrap();
    assert_eq!(output.stdout, b"bf16\n", "{output:?}");
}

#[test]
fn wrong_usage_exits_with_2() {
    let sandbox = Sandbox::new();
    for arguments in [
        "",
        "compile m",
        "compile m -o p --ctx 0",
        "compile m -o p --ctx 8q",
        "compile m -o p --cores 121",
        "report m --target p300",
        "report m --json --html page",
        "run m",
        "run m -p a --ids 1",
        "run m -p a --device gpu",
        "dump m --after nothing",
        "completions csh",
    ] {
        let output = sandbox.output(arguments);
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "vttc {arguments}");
    }
}
