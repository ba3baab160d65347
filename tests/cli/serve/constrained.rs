//! Formats, strict tools, forced calls, biases and a prompt's logprobs. `engine/tests/grammars.rs` has each dialect's grammar.

use serde_json::{Value, json};
use vttc_testkit::reciter;

use super::client::{Answer, CHAT, COMPLETIONS, Server, json_of, refusal, said, with};
use super::models::{holding, tiny, tiny_hybrid};
use crate::drafts::predictable;
use crate::support::{Sandbox, chip_name};

fn schema() -> Value {
    let properties = json!({"a": {"enum": [1, 2]}, "b": {"type": "boolean"}});
    json!({"type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": false})
}

fn is_valid(text: &str) -> bool {
    let value: Value = text.parse().unwrap();
    value.as_object().unwrap().len() == 2 && (value["a"] == 1 || value["a"] == 2) && value["b"].is_boolean()
}

fn format() -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema()}}})
}

fn tool(name: &str, strict: bool) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": schema(), "strict": strict}})
}

fn scripted(script: &[&str], control: &[&str], template: &str) -> Sandbox {
    let mut gguf = reciter(&Vec::from_iter(script.iter().map(|piece| piece.as_bytes())), control);
    gguf.set("tokenizer.chat_template", template);
    holding(&gguf)
}

#[test]
fn every_route_holds_a_random_model_to_a_format() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf --batch 4 --ctx 512");
    let request = with(&with(&said("hi"), format()), json!({"seed": 3}));
    let alone = server.both(CHAT, &request);
    assert!(is_valid(&alone.text) && alone.finish == "stop", "{alone:?}");
    let beside = json_of(server.post(CHAT, with(&request, json!({"seed": 1, "n": 4}))));
    assert_eq!(beside["choices"][2]["message"]["content"], alone.text);
    assert_ne!(beside["choices"][1]["message"]["content"], alone.text);
    assert!(is_valid(
        &server.both(COMPLETIONS, &with(&format(), json!({"prompt": "a", "max_tokens": -1, "seed": 1}))).text
    ));

    let format = json!({"format": {"type": "json_schema", "schema": schema()}});
    let response = json_of(server.post("/v1/responses", json!({"input": "hi", "text": format, "seed": 3})));
    assert_eq!(response["output"][0]["content"][0]["text"], alone.text);
    let request = with(&said("hi"), json!({"max_tokens": 400, "output_config": format, "seed": 3}));
    assert_eq!(json_of(server.post("/v1/messages", request))["content"][0]["text"], alone.text);

    let request = with(&said("hi"), json!({"response_format": {"type": "json_object"}, "max_tokens": 30}));
    assert!(server.whole(CHAT, &request).text.trim_start().starts_with('{'));
    let request =
        with(&said("hi"), json!({"response_format": {"type": "json_object", "schema": {"uniqueItems": true}}}));
    let message = refusal(server.post(CHAT, request), 400);
    assert!(message.contains("`response_format`") && message.contains("uniqueItems"), "{message}");
}

#[test]
fn a_format_holds_beside_a_request_that_takes_drafts() {
    let sandbox = Sandbox::new();
    predictable(&tiny_hybrid(), &sandbox, "model.gguf");
    let [drafted, plain] = ["mtp", "none"].map(|draft| {
        let server = Server::start(&sandbox, &format!("model.gguf --batch 2 --ctx 512 --cores 3 --draft {draft}"));
        let formatted = with(&with(&said("hi"), format()), json!({"seed": 3, "logprobs": true}));
        let alone = server.whole(CHAT, &formatted);
        assert!(is_valid(&alone.text) && server.metric("drafted_tokens_total") == 0, "{alone:?}");

        let free =
            server.events(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 300, "ignore_eos": true, "seed": 1}));
        assert_eq!(server.whole(CHAT, &formatted), alone);
        let free = Answer::of_stream(free);
        assert_eq!(server.metric("accepted_tokens_total") > 0, draft == "mtp");
        // The grammar's slot and pages go on to a request with drafts.
        let after = server.whole(CHAT, &with(&said("hi"), json!({"max_tokens": 20, "seed": 3, "logprobs": true})));
        [alone, free, after]
    });
    assert_eq!(drafted, plain);
}

#[test]
fn run_holds_each_device_to_a_schema_alike() {
    let sandbox = Sandbox::with_model(&tiny());
    std::fs::write(sandbox.path("schema"), json!({"enum": ["the sky", "river"]}).to_string()).unwrap();
    sandbox.ok("compile model.gguf -o plan --ctx 64 --cores 2");
    let run = |device| {
        sandbox.json(&format!("run plan -p a --json-schema schema --temperature 1 --seed 5 --device {device}"))
    };
    let host = run("host");
    let answer: Value = host["runs"][0]["text"].as_str().unwrap().parse().unwrap();
    assert!(answer == "the sky" || answer == "river");
    assert_eq!(run(chip_name())["runs"], host["runs"]);
    let output = sandbox.output(r#"run plan -p a --json-schema {"not":{}}"#);
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("\"not\""));
}

#[test]
fn reasoning_stays_free_and_out_of_the_json() {
    let sandbox = scripted(&["Hmm, {", "</think>", "\n\n", r#"{"a": 2, "b": true}"#], &["</think>"], "<think>\n");
    let server = Server::start(&sandbox, "model.gguf --temperature 0");
    let answer = server.both(CHAT, &with(&said("hi"), format()));
    assert_eq!([answer.reasoning, answer.text], ["Hmm, {", r#"{"a": 2, "b": true}"#]);
    assert_eq!(
        sandbox.ok(r#"run model.gguf --chat -p hi --json-schema {"type":"object"}"#),
        "{\"a\": 2, \"b\": true}\n"
    );
}

#[test]
fn a_strict_call_is_made_valid_and_a_call_can_be_forced() {
    let script = ["Sure.", "<tool_call>", r#"{"name": "f", "arguments": {"a": "#, "3}}", "</tool_call>"];
    let server = Server::start(&scripted(&script, &[], "{# <tool_call> #};"), "model.gguf --seed 1 --ctx 512");
    let ask = |more: Value| server.both(CHAT, &with(&with(&said("hi"), json!({"parallel_tool_calls": false})), more));
    assert_eq!(ask(json!({"tools": [tool("f", false), tool("g", true)]})).calls, [("f".into(), r#"{"a":3}"#.into())]);
    let named = json!({"type": "function", "function": {"name": "g"}});
    let only = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}});
    for (strict, choice, text, name) in
        [(true, json!("auto"), "Sure.", "f"), (false, named, "", "g"), (false, only, "", "g")]
    {
        let answer = ask(json!({"tools": [tool("f", strict), tool("g", false)], "tool_choice": choice}));
        assert_eq!((&*answer.text, &*answer.calls[0].0, &*answer.finish), (text, name, "tool_calls"));
        assert!(is_valid(&answer.calls[0].1), "{answer:?}");
    }

    let tools = json!([{"type": "function", "name": "g", "parameters": schema()}]);
    let request = json!({"input": "hi", "tools": tools, "tool_choice": {"type": "function", "name": "g"}});
    assert!(is_valid(json_of(server.post("/v1/responses", request))["output"][0]["arguments"].as_str().unwrap()));
    let request =
        json!({"tools": [{"name": "g", "input_schema": schema()}], "tool_choice": {"type": "any"}, "max_tokens": 400});
    let message = json_of(server.post("/v1/messages", with(&said("hi"), request)));
    assert!(is_valid(&message["content"][0]["input"].to_string()), "{message}");

    let hopeless = json!({"type": "function", "function": {"name": "h", "parameters": {"not": {}}, "strict": true}});
    let message = refusal(server.post(CHAT, with(&said("hi"), json!({"tools": [tool("f", true), hopeless]}))), 400);
    assert!(message.contains("\"h\"") && message.contains("\"not\""), "{message}");
}

#[test]
fn gpt_oss_gemma_and_magistral_have_their_reasoning_and_calls_read() {
    let harmony = [
        "<|channel|>",
        "analysis<|message|>So.<|end|><|start|>assistant to=functions.f<|channel|>commentary",
        "<|message|>",
        r#"{"a":1,"b":true}"#,
    ];
    let gemma = ["<|channel>", "thought\nSo.", "<channel|>", "<|tool_call>", "call:f{a:1,b:true}", "<tool_call|>"];
    let mistral = ["[THINK]", "So.", "[/THINK]", "[TOOL_CALLS]", "f", "[ARGS]", r#"{"a":1,"b":true}"#];
    for (script, end, inline) in [
        (&harmony[..], "<|start|>assistant", "<think>So.</think>"),
        (&gemma, ";", "<|channel>thought\nSo.<channel|>"),
        (&mistral, ";", "[THINK]So.[/THINK]"),
    ] {
        let control: Vec<_> = script.iter().copied().filter(|piece| piece.starts_with(['<', '['])).collect();
        let sandbox = scripted(script, &control, &format!("{{# {} #}}{end}", control.concat()));
        for (place, expected) in [("separate", ["So.", ""]), ("inline", ["", inline])] {
            let server = Server::start(&sandbox, &format!("model.gguf --ctx 64 --temperature 0 --reasoning {place}"));
            for strict in [false, true] {
                let answer = server.both(CHAT, &with(&said("hi"), json!({"tools": [tool("f", strict)]})));
                assert_eq!([answer.reasoning, answer.text], expected);
                assert_eq!(
                    (answer.calls, &*answer.finish),
                    (vec![("f".into(), r#"{"a":1,"b":true}"#.into())], "tool_calls")
                );
            }
        }
    }
}

#[test]
fn a_bias_bans_or_forces_a_token() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf");
    let request = json!({"prompt": "river", "max_tokens": 3, "temperature": 0, "logprobs": 2});
    assert_eq!(server.both(COMPLETIONS, &with(&request, json!({"logit_bias": {"65": 100}}))).text, "AAA");
    let others: Vec<_> = (0..512).filter(|&id| id != 66).map(|id| json!([id, false])).collect();
    assert_eq!(server.both(COMPLETIONS, &with(&request, json!({"logit_bias": others}))).text, "BBB");
    assert!(
        refusal(server.post(COMPLETIONS, with(&request, json!({"logit_bias": {"512": 1}}))), 400)
            .contains("`logit_bias`")
    );
}

#[test]
fn echo_gives_a_prompts_tokens_the_logprobs_that_they_would_be_generated_with() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf");
    let request =
        json!({"prompt": "A", "max_tokens": 4, "logprobs": 2, "seed": 1, "logit_bias": {"66": 100, "67": 100}});
    let generated = server.whole(COMPLETIONS, &request);
    let prompt = format!("A{}", &generated.text[..3]);
    let echoed = server.both(COMPLETIONS, &with(&request, json!({"prompt": prompt, "max_tokens": 1, "echo": true})));
    assert_eq!((&echoed.text, echoed.tokens), (&format!("A{}", generated.text), (4, 1)));
    assert_eq!(echoed.logprobs[0], json!(["A", null, null, 0]));
    let moved = |entry: &Value| json!([entry[0], entry[1], entry[2], entry[3].as_u64().unwrap() + 1]);
    assert_eq!(echoed.logprobs[1..], Vec::from_iter(generated.logprobs.iter().map(moved)));
    for length in [1, 4] {
        let bare = server
            .both(COMPLETIONS, &with(&request, json!({"prompt": prompt[..length], "max_tokens": 0, "echo": true})));
        assert_eq!((&*bare.text, &*bare.logprobs, bare.tokens.1), (&prompt[..length], &echoed.logprobs[..length], 0));
    }
}

#[test]
fn perplexity_is_that_of_the_second_half_of_each_chunk() {
    let sandbox = Sandbox::with_model(&tiny());
    // Each character is a token. The last three fill no chunk.
    std::fs::write(sandbox.path("text"), "ABCDEFGHIJKLMNOPQRS\n").unwrap();
    let server = Server::start(&sandbox, "model.gguf");
    let scored =
        |chunk| server.whole(COMPLETIONS, &json!({"prompt": chunk, "echo": true, "logprobs": 0, "max_tokens": 0}));
    let logprobs = ["ABCDEFGH", "IJKLMNOP"].into_iter().flat_map(|chunk| scored(chunk).logprobs.split_off(5));
    let expected = (-logprobs.map(|entry| entry[1].as_f64().unwrap()).sum::<f64>() / 6.0).exp();
    let found = sandbox.json("perplexity model.gguf text --ctx 8 --threads 1");
    // The server prints each logprob as the shortest decimal that gives its f32, which is within 2^-24 of it.
    assert!((found["perplexity"].as_f64().unwrap() / expected).ln().abs() < expected.ln() * 2f64.powi(-23), "{found}");
    assert_eq!([&found["tokens"], &found["chunks"]], [6, 2]);
    assert!(String::from_utf8_lossy(&sandbox.output("perplexity model.gguf text").stderr).contains("has 19 tokens"));
}
