//! The server's defaults and log, and the parameters that shape a request's prompts and answers.

use serde_json::{Value, json};
use vttc_testkit::reciter;

use super::client::{CHAT, COMPLETIONS, Server, json_of, refusal, said, with};
use super::models::{holding, reciting, tiny};
use crate::support::Sandbox;

const CALL: &str = r#"{"name": "now"}"#;

fn offering_a_tool() -> Value {
    with(&said("hi"), json!({"tools": [{"type": "function", "function": {"name": "now"}}], "temperature": 0}))
}

/// The prompt that a request's messages make.
fn prompt(server: &Server, request: Value) -> String {
    let ids = json_of(server.post("/tokenize", request))["tokens"].take();
    json_of(server.post("/detokenize", json!({"tokens": ids})))["content"].as_str().unwrap().into()
}

#[test]
fn a_request_overrides_the_options_and_those_the_models_suggestions() {
    let mut gguf = tiny().gguf();
    for (key, value) in [("temp", 1.7f32), ("top_p", 0.6), ("penalty_repeat", 1.4)] {
        gguf.set(&format!("general.sampling.{key}"), value);
    }
    let (sandbox, request) = (holding(&gguf), json!({"prompt": "river", "max_tokens": 24, "ignore_eos": true}));
    let run = |options: &str| {
        sandbox.json(&format!("run model.gguf -p river -n 24 --ignore-eos {options}"))["runs"][0]["text"].take()
    };
    let unasked = Server::start(&sandbox, "model.gguf --seed 5");
    assert_eq!(unasked.whole(COMPLETIONS, &request).text, run("--seed 5 --temperature 1"));

    let server = Server::start(&sandbox, "model.gguf --model-sampling --top-p 0.9 --seed 5 --alias mine");
    let expected = run("--temperature 1.7 --top-p 0.9 --repetition-penalty 1.4 --seed 5");
    assert_eq!(server.whole(COMPLETIONS, &request).text, expected);
    assert_eq!(run("--model-sampling --top-p 0.9 --seed 5"), expected);
    let own = with(&request, json!({"seed": 6, "top_p": 0.8, "repeat_penalty": 1.1}));
    assert_eq!(
        server.whole(COMPLETIONS, &own).text,
        run("--temperature 1.7 --top-p 0.8 --repetition-penalty 1.1 --seed 6")
    );
    assert_eq!(json_of(server.get("/v1/models/mine"))["id"], json_of(server.post(COMPLETIONS, own))["model"]);
}

#[test]
fn parameters_and_switches_reach_the_template_in_their_order() {
    let mut gguf = reciter(&[], &[]);
    let template =
        "{{ enable_thinking }} {{ reasoning_effort }} [{{ messages[-1].content }}]{{ '>' if add_generation_prompt }}";
    gguf.set("tokenizer.chat_template", template);
    gguf.set("tokenizer.chat_template.tool_use", "<tool_call>{{ tools[0].function.name }}");
    let server =
        Server::start(&holding(&gguf), "model.gguf --switch enable_thinking=off --switch reasoning_effort=low");
    for (more, expected) in [
        (json!({}), "off low [hi]>"),
        (json!({"reasoning_effort": "none"}), "False none [hi]>"),
        (json!({"reasoning_effort": "high"}), "True high [hi]>"),
        (json!({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": 7}}), "7 high [hi]>"),
        (json!({"add_generation_prompt": false}), "off low [hi]"),
        (json!({"continue_final_message": true}), "off low [hi"),
        (json!({"tools": offering_a_tool()["tools"]}), "<tool_call>now"),
    ] {
        assert_eq!(prompt(&server, with(&said("hi"), more)), expected);
    }
}

#[test]
fn each_of_several_answers_is_what_it_would_be_alone() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf --batch 3 --queue 0 --ctx 24");
    let common = json!({"max_tokens": -1, "ignore_eos": true, "echo": true});
    let alone = [("river", 7), ("river", 8), ("the sky", 7), ("the sky", 8)]
        .map(|(prompt, seed)| server.whole(COMPLETIONS, &with(&common, json!({"prompt": prompt, "seed": seed}))));
    assert!(alone[0].text.starts_with("river") && alone[0].text != alone[1].text);
    assert_eq!(alone[0].tokens.0 + alone[0].tokens.1, 25);

    let request = with(&common, json!({"prompt": ["river", "the sky"], "n": 2, "seed": 7}));
    let whole = json_of(server.post(COMPLETIONS, &request));
    let chunks: Vec<Value> = server.events(COMPLETIONS, &request).flat_map(|event| event.parse()).collect();
    for (index, expected) in alone.iter().enumerate() {
        let own = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == index);
        assert_eq!(own.map(|choice| choice["text"].as_str().unwrap()).collect::<String>(), expected.text);
        assert_eq!(whole["choices"][index]["text"], expected.text);
    }
    let completion: u64 = alone.iter().map(|answer| answer.tokens.1).sum();
    assert_eq!(
        [&whole["usage"]["prompt_tokens"], &whole["usage"]["completion_tokens"]],
        [alone[0].tokens.0 + alone[2].tokens.0, completion]
    );
    assert!(refusal(server.post(COMPLETIONS, with(&request, json!({"n": 65}))), 400).contains("130 answers"));
}

#[test]
fn tags_and_stop_strings_are_seen_as_control_tokens_and_reasoning_can_be_separated() {
    let script = ["<think>", "\nHmm.\n", "</think>", "\n\nSure.", "<|turn|>", "<tool_call>", CALL, "</tool_call>"];
    let mut gguf =
        reciter(&script.map(str::as_bytes), &["<think>", "</think>", "<|turn|>", "<tool_call>", "</tool_call>"]);
    gguf.set("tokenizer.chat_template", "{# <tool_call> #}hi");
    let sandbox = holding(&gguf);
    for (option, reasoning, text) in
        [("", "", "<think>\nHmm.\n</think>\n\nSure."), ("--reasoning separate", "Hmm.", "Sure.")]
    {
        let server = Server::start(&sandbox, &format!("model.gguf {option}"));
        let answer = server.both(CHAT, &offering_a_tool());
        assert_eq!((&*answer.reasoning, &*answer.text, answer.calls.len()), (reasoning, text, 1));
        let stopped = server.both(CHAT, &with(&offering_a_tool(), json!({"stop": "<|turn|>"})));
        assert_eq!((&*stopped.text, &*stopped.finish, stopped.tokens.1), (text, "stop", 5));
        let plain = server.whole(COMPLETIONS, &json!({"prompt": "hi", "temperature": 0}));
        assert_eq!(plain.text, format!("\nHmm.\n\n\nSure.{CALL}"));
    }
}

#[test]
fn the_log_has_a_line_for_each_request_and_none_of_its_text() {
    let template = "{{ raise_exception(messages[0].content) if refuse }}{{ messages[0].content }}";
    let mut server = Server::start(&reciting(&[b"Yes"], Some(template)), "model.gguf");
    let tokens = server.whole(CHAT, &with(&said("secret"), json!({"temperature": 0}))).tokens.0;
    let refused = with(&said("secret"), json!({"chat_template_kwargs": {"refuse": true}}));
    assert!(refusal(server.post(CHAT, refused), 400).contains("secret"));
    refusal(server.post(COMPLETIONS, json!({"prompt": "secret", "a\nb": 1})), 400);
    for path in ["/health", "/metrics", "/v1/models?secret"] {
        server.get(path);
    }
    server.process.signal("TERM");
    let log = std::io::read_to_string(server.process.0.stderr.take().unwrap()).unwrap();
    let lines: Vec<_> = log.lines().map(|line| line.split_once(" s: ").map_or(line, |(_, rest)| rest)).collect();
    let expected = [
        &format!("{tokens} tokens in, 0 of them cached; 2 out; stopped"),
        "POST /v1/chat/completions: 400 invalid_request in `messages`",
        "POST /v1/completions: 400 invalid_request in `a b`",
        "GET /v1/models: 200",
    ];
    assert_eq!(lines, expected);
}

#[test]
fn text_becomes_ids_and_back_under_either_servers_names() {
    let sandbox = Sandbox::with_preset("llama3-f32");
    let (server, text) = (Server::start(&sandbox, "model.gguf"), "é<|im_end|>");
    let ids = sandbox.json(&format!("run model.gguf -p {text} -n 1"))["runs"][0]["prompt_ids"].take();
    let (ids, tokens) =
        (ids.as_array().unwrap(), |request| json_of(server.post("/tokenize", request))["tokens"].take());
    assert_eq!(tokens(json!({"prompt": text})), json!(ids));
    assert_eq!(tokens(json!({"content": text, "add_special": true})), json!(ids));
    assert_eq!(tokens(json!({"content": text})), json!(ids[1..]));
    let pieces = tokens(json!({"content": text, "with_pieces": true}));
    assert_eq!([&pieces[0]["piece"], &pieces[2]["piece"]], [&json!([0xc3]), &json!("<|im_end|>")]);
    let literal = tokens(json!({"content": text, "parse_special": false}));
    assert!(literal.as_array().unwrap().len() > ids.len());
    assert_eq!(
        json_of(server.post("/detokenize", json!({"tokens": literal}))),
        json!({"content": text, "prompt": text})
    );
    assert!(refusal(server.post("/detokenize", json!({"tokens": [512]})), 400).contains("below 512"));
}

#[test]
fn the_metrics_keep_their_names() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf");
    let text = server.get("/metrics").into_body().read_to_string().unwrap();
    let mut lines: Vec<_> = text.lines().filter(|line| !line.starts_with("# HELP")).collect();
    lines.sort_unstable();
    insta::assert_snapshot!("metrics", lines.join("\n"));
}
