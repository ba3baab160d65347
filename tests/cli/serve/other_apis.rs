//! `/v1/responses` and `/v1/messages`. The official clients check the form of their answers, in `tests/openai`.

use serde_json::{Value, json};

use super::client::{CHAT, Server, json_of, refusal, said, with};
use super::models::{reciting, tiny};
use crate::support::Sandbox;

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

/// The same conversation for the chat route, for `/v1/responses` and for `/v1/messages`.
pub fn conversations() -> [Value; 3] {
    let schema = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    let call = |id| json!({"id": id, "type": "function", "function": {"name": "add", "arguments": "{\"a\": 1}"}});
    let chat = json!({
        "tools": [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": schema}}],
        "reasoning_effort": "none",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "One\nTwo"},
            {"role": "assistant", "reasoning_content": "Hmm.", "content": "Sure.", "tool_calls": [call("x"), call("y")]},
            {"role": "tool", "tool_call_id": "x", "content": "2"},
            {"role": "tool", "tool_call_id": "y", "content": "3"},
            {"role": "user", "content": "And?"},
        ],
    });
    let text = |kind, text| json!({"type": kind, "text": text});
    let call = |id| json!({"type": "function_call", "call_id": id, "name": "add", "arguments": "{\"a\": 1}"});
    let responses = json!({
        "tools": [{"type": "web_search"}, {"type": "function", "name": "add", "description": "Adds.", "parameters": schema}],
        "reasoning": {"effort": "none"}, "include": ["reasoning.encrypted_content"], "store": false,
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [text("input_text", "One"), text("input_text", "Two")]},
            {"type": "reasoning", "summary": [], "content": [text("reasoning_text", "Hmm.")]},
            {"type": "message", "role": "assistant", "content": [text("output_text", "Sure.")]},
            call("x"), call("y"),
            {"type": "function_call_output", "call_id": "x", "output": "2"},
            {"type": "function_call_output", "call_id": "y", "output": [text("input_text", "3")]},
            {"role": "user", "content": "And?"},
        ],
    });
    let call = |id| json!({"type": "tool_use", "id": id, "name": "add", "input": {"a": 1}});
    let messages = json!({
        "tools": [{"name": "add", "description": "Adds.", "input_schema": schema}],
        "thinking": {"type": "disabled"},
        "system": [text("text", "Be brief.")],
        "messages": [
            {"role": "user", "content": "One"},
            {"role": "user", "content": [text("text", "Two")]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hmm."}, text("text", "Sure."), call("x"), call("y")]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "x", "content": "2"},
                {"type": "tool_result", "tool_use_id": "y", "content": [text("text", "3")]},
                text("text", "And?"),
            ]},
        ],
    });
    [chat, responses, messages]
}

#[test]
fn every_api_gives_the_template_the_same_conversation() {
    let template = "{# <tool_call> #}{% set all %}{{ enable_thinking }}{{ tools | tojson }}{% for m in messages %}\
        |{{ m.role }},{{ m.content }},{{ m.reasoning_content }},{{ m.tool_call_id }},{{ (m.tool_calls or []) | tojson }}\
        {% endfor %}{% endset %}{{ raise_exception(all) if show else all }}";
    let server = Server::start(&reciting(&[], Some(template)), "model.gguf");
    let [chat, responses, messages] = conversations();
    let shown = |path, request: &Value| {
        let request = with(request, json!({"chat_template_kwargs": {"show": true}}));
        json_of(server.post(path, request))["error"]["message"].as_str().unwrap().to_owned()
    };
    let expected = shown(CHAT, &chat);
    assert!(expected.contains("False[") && expected.contains("|user,And?"), "{expected}");
    assert_eq!(shown(RESPONSES, &responses), expected);
    assert_eq!(shown(MESSAGES, &with(&messages, json!({"max_tokens": 1}))), expected);
    let counted = json_of(server.post("/v1/messages/count_tokens", messages));
    assert_eq!(counted, json!({"input_tokens": server.whole(CHAT, &with(&chat, json!({"max_tokens": 1}))).tokens.0}));
}

#[test]
fn a_message_that_the_assistant_has_begun_is_continued() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf");
    let turns = json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "the sky"}]);
    let common = json!({"max_tokens": 8, "temperature": 0, "ignore_eos": true});
    let prompt = json!({"prompt": "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nthe sky"});
    let expected = server.whole("/v1/completions", &with(&common, prompt));
    let message = json_of(server.post(MESSAGES, with(&common, json!({"messages": turns}))));
    assert_eq!([&message["content"][0]["text"], &message["stop_reason"]], [&expected.text, "max_tokens"]);
    let (fresh, cached) = (&message["usage"]["input_tokens"], &message["usage"]["cache_read_input_tokens"]);
    assert_eq!([fresh, cached], [1, expected.tokens.0 - 1]);
}

#[test]
fn a_call_goes_back_to_its_namespace() {
    let script = br#"<tool_call>{"name": "files__open"}</tool_call>"#;
    let server = Server::start(&reciting(&[script], Some("<tool_call>")), "model.gguf");
    let tools = json!([{"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "open"}]}]);
    let response = json_of(server.post(RESPONSES, json!({"input": "hi", "tools": tools, "temperature": 0})));
    assert_eq!([&response["output"][0]["namespace"], &response["output"][0]["name"]], ["files", "open"]);
}

#[test]
fn what_cannot_be_done_is_refused_in_each_apis_own_form() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf");
    let faults = json!({
        "input": [{"role": "user", "content": [{"type": "input_image"}]}, {"type": "item_reference", "id": "a"}],
        "previous_response_id": "resp_1", "text": {"format": {"type": "grammar"}}, "tool_choice": "required",
        "tools": [{"type": "custom", "name": "f"}], "background": true, "reasoning": {"effort": "some"},
        "include": ["message.output_text.logprobs"],
    });
    let message = refusal(server.post(RESPONSES, &faults), 400);
    for name in faults.as_object().unwrap().keys().map(|name| format!("`{name}`")).chain(["item 1 refers".into()]) {
        assert!(message.contains(&name), "{name}: {message}");
    }

    let faults = json!({
        "messages": [{"role": "user", "content": [{"type": "image"}]}], "tool_choice": {"type": "any"}, "max_tokens": null,
        "tools": [{"type": "bash_20250124", "name": "bash"}], "output_config": {"format": {}}, "container": "a",
    });
    let body = json_of(server.post(MESSAGES, with(&said("hi"), faults.clone())));
    assert_eq!([&body["type"], &body["error"]["type"]], ["error", "invalid_request_error"]);
    for name in faults.as_object().unwrap().keys() {
        assert!(body["error"]["message"].as_str().unwrap().contains(&format!("`{name}`")), "{name}: {body}");
    }
}
