//! An input is the body of a request to a server on loopback. Its first byte names the route, and its second the
//! model's dialect. Every request must be answered, and none with a failure of the server's own.
#![no_main]

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, LazyLock};

use vttc_engine::{Dispatcher, Model, Silent};
use vttc_serve::{Defaults, Options, Reasoning};
use vttc_text::{ChatTemplate, Tokenizer, Vocabulary};

/// The first four are in the order of [`vttc_serve::accepts_request`].
const ROUTES: [&str; 7] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/detokenize",
];

/// What a template shows of each dialect.
const DIALECTS: [&str; 11] = [
    "<tool_call> <think>",
    "<tool_call> <function=",
    "<tool_call> <arg_key>",
    "<|start_header_id|> ipython",
    "[TOOL_CALLS]",
    "[TOOL_CALLS] [ARGS] [/THINK]",
    "<|/tool|>",
    "<|tool_call|>",
    "<TOOLCALL>",
    "<|tool_call> <channel|>",
    "<|channel|> <|message|>",
];
/// It reads everything and writes little, so that prompts fit the context.
const TEMPLATE: &str = "{{ [messages, tools] | tojson | length }}{{ messages[-1].content }}";

static SERVERS: LazyLock<[SocketAddr; DIALECTS.len()]> = LazyLock::new(|| {
    let model = vttc_fuzz::open(&vttc_fuzz::tiny("qwen2-f32"));
    let file = Arc::new(vttc_fuzz::file_of(&vttc_fuzz::plan_bytes(&model, &vttc_fuzz::options())));
    DIALECTS.map(|dialect| {
        let chat_template = Some(format!("{{# {dialect} #}}{TEMPLATE}"));
        let tokenizer = Tokenizer::new(Vocabulary { chat_template, ..model.vocabulary.clone() }).unwrap();
        let (listener, file) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), file.clone());
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || {
            let ((plan, engine), template) = (vttc_fuzz::load(&file).unwrap(), ChatTemplate::new(&tokenizer));
            let defaults = Defaults { seed: Some(1), other_reasoning: Reasoning::Separate, ..Defaults::default() };
            let options = Options { api_key: None, queue: 4, origins: Vec::new(), defaults, plan_check: None };
            let model = Model::new("m".into(), plan, tokenizer, template);
            vttc_serve::serve(listener, Dispatcher::new(engine), model, options, Arc::new(Silent)).unwrap();
        });
        address
    })
});

const SEEDS: [&str; 14] = [
    r#"{"content":"a<|im_end|>","with_pieces":true,"add_special":true,"parse_special":false}"#,
    r#"{"tokens":[1,299]}"#,
    r#"{"messages":[{"role":"user","content":"a"}]}"#,
    r#"{"prompt":["ab",[1,2]],"echo":true,"logprobs":2,"max_tokens":0}"#,
    r##"{"messages":[{"role":"user","content":"a"}],"max_tokens":4,"stream":true,"tool_choice":"required","tools":[
        {"type":"function","function":{"name":"f","strict":true,"parameters":{"type":"object","required":["s"],
        "properties":{"s":{"$ref":"#/$defs/S"},"e":{"enum":["a",null]},"l":{"type":"array","items":{"type":"boolean"}}},
        "$defs":{"S":{"type":"string","maxLength":3}}}}}]}"##,
    r#"{"input":"a","max_output_tokens":4,"stream":true,"text":{"format":{"type":"json_schema","schema":
        {"anyOf":[{"type":"string","pattern":"^a+$"},{"type":"integer","minimum":3,"multipleOf":2}]}}}}"#,
    r#"{"messages":[{"role":"user","content":"a"}],"max_tokens":4,"stream":true,"stop_sequences":["b"],
        "tools":[{"name":"f","input_schema":{"properties":{"n":{"type":"number"}}}}],
        "tool_choice":{"type":"tool","name":"f"}}"#,
    r#"{"prompt":"a","max_tokens":5,"temperature":0.5,"top_k":3,"top_p":1,"min_p":0.1,"seed":-1,"stop":["é"],"n":1}"#,
    r#"{"prompt":[[1,2]],"logprobs":1,"stream":true,"stream_options":{"include_usage":true},"echo":false,"stop":"a"}"#,
    r#"{"model":"m","messages":[{"role":"user","content":[{"text":"a"}]}],"logprobs":true,"top_logprobs":2}"#,
    r#"{"messages":[{"role":"assistant","content":null,"tool_calls":[{"function":{"arguments":"{\"a\":1}"}}]}],
        "tools":[{"type":"function","function":{"name":"f","strict":false}}],"logit_bias":{"5":-1},
        "tool_choice":{"type":"allowed_tools","allowed_tools":{"mode":"required","tools":[{"function":{"name":"f"}}]}}}"#,
    r#"{"messages":[{"role":"system","content":"a"}],"chat_template_kwargs":{"a":1},"max_completion_tokens":9,
        "presence_penalty":1,"frequency_penalty":-1,"repetition_penalty":2,
        "response_format":{"type":"json_schema","json_schema":{"schema":{}}}}"#,
    r#"{"instructions":"a","input":[{"role":"user","content":[{"text":"b"}]},{"type":"reasoning","summary":[]},
        {"type":"function_call","name":"f","arguments":"{}"},{"type":"function_call_output","output":"c"}],
        "tools":[{"type":"namespace","name":"n","tools":[{"type":"function","name":"f"}]}],"reasoning":{"effort":"low"}}"#,
    r#"{"max_tokens":9,"system":"a","tools":[{"name":"f","input_schema":{}}],"thinking":{"type":"disabled"},"messages":[
        {"role":"assistant","content":[{"type":"thinking","thinking":"b"},{"type":"tool_use","name":"f","input":{}}]},
        {"role":"user","content":[{"type":"tool_result","content":"c"},{"type":"text","text":"d"}]}]}"#,
];

/// Each body goes to every route that takes it, and those with tools in every dialect.
fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for body in SEEDS {
        let routes: Vec<u8> = (0..ROUTES.len() as u8).filter(|&route| post(route, 0, body.as_bytes()) == 200).collect();
        assert!(!routes.is_empty(), "{body}");
        for dialect in 0..if body.contains("tools") { DIALECTS.len() as u8 } else { 1 } {
            seeds.extend(routes.iter().map(|&route| [&[route, dialect], body.as_bytes()].concat()));
        }
    }
    seeds
}

/// The answer's status.
fn post(route: u8, dialect: u8, body: &[u8]) -> u16 {
    let (path, mut answer) = (ROUTES[usize::from(route) % ROUTES.len()], Vec::new());
    let head = format!("POST {path} HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    let mut stream = TcpStream::connect(SERVERS[usize::from(dialect) % DIALECTS.len()]).unwrap();
    stream.write_all(&[head.as_bytes(), body].concat()).and_then(|()| stream.read_to_end(&mut answer)).unwrap();
    let answer = String::from_utf8_lossy(&answer);
    let status = answer.split(' ').nth(1).unwrap().parse().unwrap();
    assert!(status < 500 || answer.contains(vttc_engine::GRAMMAR_FAILED), "{answer}");
    status
}

vttc_fuzz::mutate_json!("serve/src/api", "text/src/tool_calls/schema.rs", "text/src/chat/conversation.rs");

libfuzzer_sys::fuzz_target!(init: vttc_fuzz::seed("request", seeds()), |input: &[u8]| {
    let [route, dialect, body @ ..] = input else { return };
    let accepted @ [chat, completions, responses, messages] = vttc_serve::accepts_request(body);
    assert!(u8::from(chat || messages) + u8::from(completions) + u8::from(responses) <= 1, "each has its prompt");
    if accepted.get(usize::from(*route) % ROUTES.len()) != Some(&false) {
        post(*route, *dialect, body);
    }
});
