//! What the server says, streamed and whole.

use serde_json::{Value, json};

use super::client::{CHAT, COMPLETIONS, Server, json_of, refusal, said, with};
use super::models::{reciting, tiny};
use crate::support::Sandbox;

#[test]
fn characters_and_stop_strings_may_span_tokens() {
    let sandbox = reciting(&[b"caf\xc3", b"\xa9 \xf0\x9f", b"\xa6", b"\x80 ST", b"OP", b"S end"], None);
    let server = Server::start(&sandbox, "model.gguf");
    for (path, request) in
        [(CHAT, with(&said("hi"), json!({"logprobs": true}))), (COMPLETIONS, json!({"prompt": "hi", "logprobs": 0}))]
    {
        for (more, text, finish, tokens) in [
            (json!({}), "café 🦀 STOPS end", "stop", 7),
            (json!({"stop": "STOPS"}), "café 🦀 ", "stop", 6),
            (json!({"stop": ["end", "é 🦀"]}), "caf", "stop", 4),
            (json!({"stop": ["STOPPED", "end!"]}), "café 🦀 STOPS end", "stop", 7),
            (json!({"stop": "STOPS", "max_tokens": 5}), "café 🦀 STOP", "length", 5),
            (json!({"max_tokens": 3}), "café \u{fffd}", "length", 3),
        ] {
            let answer = server.both(path, &with(&request, more));
            assert_eq!((&*answer.text, &*answer.finish, answer.tokens.1), (text, finish, tokens));
            assert_eq!(answer.logprobs.len() as u64, tokens.min(6), "the end token has no entry");
        }
    }
}

#[test]
fn a_completion_is_what_run_gives() {
    let sandbox = Sandbox::with_model(&tiny());
    let server = Server::start(&sandbox, "model.gguf");
    let sampled = "--temperature 1.5 --top-k 50 --top-p 0.9 --min-p 0.01 --seed 12345678901 --repetition-penalty 1.3 \
        --presence-penalty 0.5 --frequency-penalty 1.5";
    let parameters = json!({
        "temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 12345678901u64,
        "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 1.5,
    });
    for (options, parameters) in [("", json!({"temperature": 0})), (sampled, parameters)] {
        let run = sandbox.json(&format!("run model.gguf -p river -n 24 --ignore-eos {options}"))["runs"][0].take();
        let single = |value: &Value| value.as_f64().unwrap() as f32;
        for prompt in [json!("river"), json!(["river"]), run["prompt_ids"].clone(), json!([run["prompt_ids"]])] {
            let request = json!({"prompt": prompt, "max_tokens": 24, "logprobs": 3, "ignore_eos": true});
            let answer = server.both(COMPLETIONS, &with(&request, parameters.clone()));
            assert_eq!(answer.text, run["text"]);
            let logprobs: Vec<_> = answer.logprobs.iter().map(|entry| single(&entry[1])).collect();
            assert_eq!(logprobs, run["logprobs"].as_array().unwrap().iter().map(single).collect::<Vec<_>>());
        }
    }
}

#[test]
fn tool_calls_come_in_the_qwen_and_llama_forms() {
    let tools = json!(["add", "now"].map(|name| json!({"type": "function", "function": {"name": name}})));
    let request = with(&said("hi"), json!({"tools": tools, "max_tokens": 20}));
    let calls = [("add".to_owned(), r#"{"a":1}"#.to_owned()), ("now".into(), "{}".into())];
    let qwen = [
        "Sure.\n<tool",
        "_call>\n{\"name\": \"add\", \"argu",
        "ments\": {\"a\": 1}}\n</tool_",
        "call>\n<tool_call>\n<function=now>",
        "\n</function>\n</tool_call>",
    ];
    let llama =
        ["{\"name\": \"a", "dd\", \"parameters\": {\"a\": 1}", "}; {\"name\": \"now\"", ", \"parameters\": {}}"];
    for (script, mark, text) in [(&qwen[..], "<tool_call>", "Sure."), (&llama, "<|start_header_id|>ipython", "")] {
        let template =
            format!("{{% if tools %}}{{{{ tools | tojson }}}}{mark}{{% endif %}}{{{{ messages[0].content }}}}");
        let sandbox = reciting(&Vec::from_iter(script.iter().map(|piece| piece.as_bytes())), Some(&template));
        let server = Server::start(&sandbox, "model.gguf");

        let all = server.both(CHAT, &request);
        assert_eq!((&*all.text, &*all.calls, &*all.finish), (text, &calls[..], "tool_calls"));
        let first = server.both(CHAT, &with(&request, json!({"parallel_tool_calls": false})));
        assert_eq!((&*first.calls, &*first.finish), (&calls[..1], "tool_calls"));
        let none = server.both(CHAT, &with(&request, json!({"tool_choice": "none"})));
        assert_eq!((none.text, none.calls.len(), &*none.finish), (script.concat(), 0, "stop"));
        assert!(none.tokens.0 < all.tokens.0, "the tools are in the prompt");
        let cut = server.both(CHAT, &with(&request, json!({"max_tokens": 2})));
        assert_eq!((cut.text, cut.calls.len(), &*cut.finish), (script[..2].concat(), 0, "length"));
    }
}

#[test]
fn switches_reach_the_template_and_its_failure_is_reported() {
    let template = "{% if enable_thinking is false %}{{ raise_exception('it must think') }}{% endif %}hi";
    let server = Server::start(&reciting(&[b"Hmm."], Some(template)), "model.gguf");
    let thinking = |on: bool| with(&said("hi"), json!({"chat_template_kwargs": {"enable_thinking": on}}));
    assert_eq!(server.both(CHAT, &thinking(true)).text, "Hmm.");
    assert!(refusal(server.post(CHAT, thinking(false)), 400).contains("it must think"));
}

#[test]
fn reasoning_that_the_template_opens_comes_back_whole_and_calls_nothing() {
    let script = ["Or <tool_call>{\"name\": \"now\"}</tool_call>", "\n</think>\n\n", "No."];
    let template = "<tool_call>{% for m in messages[1:2] if m.content != 'No.' or m.reasoning_content[:3] != 'Or ' %}\
        {{ raise_exception('the history is malformed') }}{% endfor %}<think>\n{{ '</think>' if off }}";
    let server = Server::start(&reciting(&script.map(str::as_bytes), Some(template)), "model.gguf");
    let mut request = with(&said("hi"), json!({"tools": [{"type": "function", "function": {"name": "now"}}]}));
    for _ in 0..2 {
        let answer = server.both(CHAT, &with(&request, json!({"temperature": 0})));
        assert_eq!((&answer.text, &*answer.finish), (&format!("<think>\n{}", script.concat()), "stop"));
        let turn = [json!({"role": "assistant", "content": answer.text}), json!({"role": "user", "content": "why"})];
        request["messages"].as_array_mut().unwrap().extend(turn);
    }
    let off = with(&said("hi"), json!({"chat_template_kwargs": {"off": true}, "temperature": 0}));
    assert_eq!(server.both(CHAT, &off).text, script.concat());
}

#[test]
fn a_completions_top_logprobs_include_the_chosen_token() {
    let server = Server::start(&reciting(&[b"Yes"], None), "model.gguf");
    let answer = server.both(COMPLETIONS, &json!({"prompt": "hi", "logprobs": 0, "temperature": 0}));
    assert_eq!(answer.logprobs[0][2], json!({"Yes": answer.logprobs[0][1]}));
}

#[test]
fn a_recurrent_model_takes_up_from_before_a_rewritten_turn() {
    let sandbox = Sandbox::with_preset("qwen35-q4_k_m");
    let server = Server::start(&sandbox, "model.gguf --ctx 256");
    let first = with(&said("why is the sky blue"), json!({"max_tokens": 4, "temperature": 0, "logprobs": true}));
    let mut second = first.clone();
    let turn = [json!({"role": "assistant", "content": "water"}), json!({"role": "user", "content": "and the river"})];
    second["messages"].as_array_mut().unwrap().extend(turn);
    let history = json!({"prompt": "<|im_start|>user\nwhy is the sky blue<|im_end|>\n", "max_tokens": 1});

    let cold = json_of(server.post(CHAT, &second));
    let shared = server.whole(COMPLETIONS, &history).tokens.0;
    server.whole(COMPLETIONS, &json!({"prompt": "other words", "max_tokens": 1}));
    server.whole(CHAT, &first);
    let warm = json_of(server.post(CHAT, &second));
    assert_eq!(warm["choices"], cold["choices"]);
    assert_eq!([&cold, &warm].map(|body| &body["usage"]["prompt_tokens_details"]["cached_tokens"]), [0, shared]);
}

#[test]
fn conversations_that_take_turns_keep_their_caches() {
    for preset in ["qwen2-f32", "qwen35-q4_k_m"] {
        let server = Server::start(&Sandbox::with_preset(preset), "model.gguf --ctx 512 --batch 3");
        let ask = |messages: &[Value]| {
            let usage = json_of(server.post(CHAT, json!({"messages": messages, "max_tokens": 2})))["usage"].take();
            [&usage["prompt_tokens"], &usage["prompt_tokens_details"]["cached_tokens"]].map(|n| n.as_u64().unwrap())
        };
        let message = |role: &str, text: &str| json!({"role": role, "content": text});
        // Longer conversations, which nobody comes back to, fill every slot first.
        for word in ["one ", "two ", "three "] {
            ask(&[message("user", &word.repeat(40))]);
        }
        let mut conversations = ["why is the sky blue", "a river"].map(|text| (vec![message("user", text)], None));
        for round in 0..3 {
            for (messages, earlier) in &mut conversations {
                let [prompt, cached] = ask(messages);
                // At most the opening of the assistant's turn is fed again.
                let opening = 1 + "assistant\n".len() as u64;
                assert!(earlier.is_none_or(|earlier| cached + opening >= earlier), "{preset}: {cached} of {earlier:?}");
                *earlier = Some(prompt);
                messages.extend([message("assistant", "water"), message("user", "and what else is there")]);
            }
            ask(&[message("user", &format!("{round}: give this a title"))]);
        }
    }
}
