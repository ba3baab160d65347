//! Requests share the pool.

use serde_json::{Value, json};

use super::client::{CHAT, COMPLETIONS, Server, json_of, with};
use super::models::{tiny, tiny_hybrid, tiny_windowed};
use crate::batching::prompt;
use crate::support::Sandbox;

const PREFIX: usize = 2000;

/// The answer, the tokens of the prompt, and those of them that were cached.
fn ask(server: &Server, path: &str, request: &Value) -> (Value, usize, usize) {
    let mut body = json_of(server.post(path, with(request, json!({"max_tokens": 3, "temperature": 0}))));
    let count = |value: &Value| value.as_u64().unwrap() as usize;
    let usage = body["usage"].take();
    (body["choices"].take(), count(&usage["prompt_tokens"]), count(&usage["prompt_tokens_details"]["cached_tokens"]))
}

#[test]
fn questions_after_a_shared_prefix_reuse_it() {
    let cases = [(tiny(), "", 1), (tiny_hybrid(), "--ctx 4k", 2), (tiny_windowed(), "", 2)];
    for (config, options, first_to_reuse) in cases {
        let sandbox = Sandbox::with_model(&config);
        let start = || Server::start(&sandbox, &format!("model.gguf --cores 4 {options}"));
        // The first two questions begin alike, and the others do not.
        let requests = [[7, 7, 1], [7, 7, 2], [3, 3, 3], [4, 4, 4]]
            .map(|question| json!({"prompt": ([prompt(1, PREFIX), question.to_vec()].concat()), "logprobs": 1}));
        let server = start();
        let answers = requests.each_ref().map(|request| ask(&server, COMPLETIONS, request));
        for (_, _, cached) in &answers[first_to_reuse..] {
            assert!(*cached >= PREFIX - 128, "{answers:?}");
        }
        assert_eq!(answers[3].0, ask(&start(), COMPLETIONS, &requests[3]).0);
    }
}

#[test]
fn an_edited_message_and_the_next_turn_reuse_the_conversation() {
    let sandbox = Sandbox::with_model(&tiny_hybrid());
    for options in ["--ctx 2k", ""] {
        let server = Server::start(&sandbox, &format!("model.gguf --cores 4 {options}"));
        let mut messages = vec![json!({"role": "system", "content": "the sky is blue. ".repeat(40)}), Value::Null];
        let fed = |messages: &[Value]| {
            let (_, tokens, cached) = ask(&server, CHAT, &json!({"messages": messages}));
            assert!(tokens > 200);
            tokens - cached
        };
        let edits = ["why", "is it", "the sea"].map(|text| {
            messages[1] = json!({"role": "user", "content": text});
            fed(&messages)
        });
        assert!(edits[2] <= 128, "{edits:?}");
        // With one checkpoint, the conversation takes it over from the system prompt.
        let turns = [(); 4].map(|()| {
            messages.push(json!({"role": "assistant", "content": "blue"}));
            messages.push(json!({"role": "user", "content": "is the sky blue"}));
            fed(&messages)
        });
        assert!(turns[3] < 64, "{turns:?}");
    }
}

#[test]
fn a_model_gets_four_slots_on_a_pool_of_one_long_context() {
    let sandbox = Sandbox::with_model(&tiny());
    for (options, expected) in [("", [4, 256]), ("--pool 64k", [4, 512]), ("--ctx 1k", [1, 8]), ("--batch 2", [2, 64])]
    {
        let server = Server::start(&sandbox, &format!("model.gguf --cores 4 {options}"));
        assert_eq!(["slots", "pool_pages"].map(|name| server.metric(name)), expected, "{options}");
    }
}
