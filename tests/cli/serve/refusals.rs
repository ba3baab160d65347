//! What the server refuses, and how it says so.

use serde_json::{Value, json};
use vttc_testkit::Random;

use super::client::{CHAT, COMPLETIONS, Server, json_of, refusal, said, with};
use super::models::tiny;
use super::other_apis::conversations;
use crate::support::Sandbox;

#[test]
fn the_context_is_the_plans() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf --ctx 96");
    assert_eq!(json_of(server.get("/v1/models"))["data"][0]["max_model_len"], 96);
    for stream in [false, true] {
        let message = refusal(server.post(COMPLETIONS, json!({"prompt": vec![7; 97], "stream": stream})), 400);
        assert!(message.contains("97 tokens") && message.contains("is 96"), "{message}");
        let request = with(&said(&"~".repeat(100)), json!({"stream": stream}));
        assert!(refusal(server.post(CHAT, request), 400).contains("is 96"));
    }
    let answer = server.both(COMPLETIONS, &json!({"prompt": vec![7; 94], "seed": 1, "ignore_eos": true}));
    assert_eq!((answer.tokens, &*answer.finish), ((94, 3), "length"));
}

#[test]
fn bad_requests_get_openais_errors() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf");
    for body in ["", "{\"prompt\": ", "[]", &"[".repeat(100_000)] {
        assert!(refusal(server.post(COMPLETIONS, body), 400).contains("not a JSON object"));
    }
    let large = json!({"prompt": "a".repeat(8 << 20)}).to_string();
    assert!(refusal(server.post(COMPLETIONS, &large), 413).contains("8388608"));
    let in_chunks = ureq::SendBody::from_owned_reader(std::io::Cursor::new(large));
    refusal(server.agent.post(server.url(COMPLETIONS)).send(in_chunks).unwrap(), 413);
    refusal(server.get("/v1/embeddings"), 404);
    refusal(server.get("/v1/models/another"), 404);
    refusal(server.get("/v1/models/%ff"), 400);
    refusal(server.get(CHAT), 405);

    for (prompt, cause) in [
        (json!([1, 512]), "vocabulary of 512"),
        (json!([]), "empty"),
        (json!([-1]), "`prompt` must"),
        (json!(["a", ""]), "empty"),
        (Value::Null, "`prompt` is missing"),
    ] {
        let message = refusal(server.post(COMPLETIONS, json!({"prompt": prompt})), 400);
        assert!(message.contains(cause), "{message}");
    }
    let request = with(&said("hi"), json!({"max_tokens": 1}));
    let faults = json!({
        "n": 0, "reasoning_effort": "some", "skip_special_tokens": false, "logit_bias": {"5": 101}, "response_format": {"type": "json_schema"}, "tool_choice": "required",
        "temperature": 3, "max_tokens": 0, "top_logprobs": 2, "stop": 5, "seed": 0.5, "mirostat": 1,
        "chat_template_kwargs": {"add_generation_prompt": false},
    });
    let message = refusal(server.post(CHAT, with(&request, faults.clone())), 400);
    for name in faults.as_object().unwrap().keys() {
        assert!(message.contains(&format!("`{name}`")), "{name}: {message}");
    }
    let tools = json!({"tools": [{"type": "function", "function": {"name": "now"}}]});
    assert!(refusal(server.post(CHAT, with(&request, tools)), 400).contains("has no tool calls"));

    let harmless = json!({
        "model": "any", "user": "u", "n": 1, "logit_bias": {}, "stop": null, "tools": [],
        "verbosity": "low", "cache_prompt": true, "skip_special_tokens": true, "length_penalty": 1.0, "separate_reasoning": true,
    });
    assert_eq!(server.whole(CHAT, &with(&request, harmless)).tokens.1, 1);
    assert_eq!((server.outcomes("refused"), server.outcomes("finished")), (13, 1));
}

#[test]
fn a_key_guards_all_but_health() {
    let sandbox = Sandbox::with_model(&tiny());
    let server = Server::start(&sandbox, "model.gguf --api-key sesame");
    assert_eq!(server.get("/health").status(), 200);
    refusal(server.post(CHAT, said("hi")), 401);
    for path in ["/v1/models", "/metrics"] {
        let offer = |value: &str| server.agent.get(server.url(path)).header("Authorization", value).call().unwrap();
        refusal(server.get(path), 401);
        for wrong in ["Bearer sesam", "Bearer sesame2", "Bearer sesamE", "Basic sesame", "Bearer "] {
            refusal(offer(wrong), 401);
        }
        assert_eq!(offer("Bearer sesame").status(), 200);
    }

    let failure = |arguments: &str| {
        let output = sandbox.output(arguments);
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    // There is no such model, so nothing would be bound even if the guard were broken.
    assert!(failure("serve missing.gguf --host 0.0.0.0").contains("--api-key"));
    let port = server.address.split_once(':').unwrap().1;
    assert!(failure(&format!("serve model.gguf --port {port}")).contains("another --port"));
}

#[test]
fn no_body_makes_the_parser_panic() {
    let common = json!({
        "max_tokens": 5, "temperature": 0.5, "top_k": 3, "top_p": 1, "seed": -1, "stop": ["é"], "n": 1, "stream": true,
        "stream_options": {"include_usage": true},
    });
    let call = json!({"function": {"name": "f", "arguments": "{}"}});
    let chat = json!({
        "messages": [{"role": "user", "content": [{"text": "a"}]}, {"role": "assistant", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "auto",
        "logprobs": true, "top_logprobs": 2, "chat_template_kwargs": {"a": 1},
    });
    let [_, responses, messages] = conversations();
    let completion = with(&common, json!({"prompt": [[1, 2]], "logprobs": 1}));
    let seeds = [with(&common, chat), completion, responses, with(&messages, json!({"max_tokens": 1}))];
    let odd = json!([null, true, -1, 0, 1.5, 1e300, u64::MAX, i64::MIN, "", "🦀", [], [[]], [null], {}, {"role": 1}]);
    let (mut random, mut accepted) = (Random::new(7), [0; 4]);
    const ROUNDS: usize = 8000;
    for round in 0..ROUNDS {
        let mut request = seeds[round % 4].clone();
        *somewhere(&mut request, &mut random) = odd[random.below(odd.as_array().unwrap().len())].clone();
        let mut bytes = request.to_string().into_bytes();
        let at = random.below(bytes.len());
        match random.below(6) {
            0 => bytes.truncate(at),
            1 => bytes[at] = random.bits() as u8,
            _ => {}
        }
        for (count, accepts) in accepted.iter_mut().zip(vttc_serve::accepts_request(&bytes)) {
            *count += usize::from(accepts);
        }
    }
    assert!(accepted.iter().all(|count| (1..ROUNDS / 2).contains(count)), "both verdicts must occur: {accepted:?}");
}

fn somewhere<'a>(value: &'a mut Value, random: &mut Random) -> &'a mut Value {
    let children = value.as_array().map(Vec::len).or(value.as_object().map(|object| object.len())).unwrap_or(0);
    if children == 0 || random.below(5) == 0 {
        return value;
    }
    let index = random.below(children);
    let child = match value {
        Value::Object(object) => object.values_mut().nth(index).unwrap(),
        array => &mut array[index],
    };
    somewhere(child, random)
}
