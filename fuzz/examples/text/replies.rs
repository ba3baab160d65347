//! A model's reply, with a tool's parameters and a stop string.

use serde_json::{Map, Value, json};
use vttc_text::ToolSyntax::{self, *};
use vttc_text::{ChannelParser, ReasoningSplitter, ReasoningTags, ReplyPart, StopFilter, Tool, ToolCallParser};

pub const REPLY: u8 = 2;

const REPLIES: [(ToolSyntax, &str); 13] = [
    (Qwen, r#"<think>So <tool_call></think> A <tool_call>{"name": "f", "arguments": {"s": "é"}}</tool_call> "#),
    (
        Qwen,
        "<tool_call>\n<function=f>\n<parameter=s>\n7\n</parameter><parameter=n>[7]</parameter></function></tool_call>",
    ),
    (Qwen, "<think>\nGo.<tool_call><function=f><parameter=e>1</parameter><parameter=o>None</parameter></function>"),
    (
        Glm,
        "<tool_call>f\n<arg_key>s</arg_key><arg_value>7</arg_value><arg_key>n</arg_key><arg_value>7</arg_value></tool_call>",
    ),
    (Mistral, r#"[THINK]So.[/THINK][TOOL_CALLS] [{"name": "f", "arguments": "{}"}, {"name": "g"}]"#),
    (Mistral, r#"So [1].[TOOL_CALLS]f[ARGS]{"n": -1.5e3}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}"#),
    (Granite, r#"<|tool_call|>[{"name": "f", "arguments": {"s": "\u00e9\ud83d\ude00"}}]"#),
    (Nemotron, r#"<TOOLCALL>[{"name": "f", "arguments": {"b": true}}]</TOOLCALL> Done."#),
    (Phi, r#"<|tool_call|>[{"name": "f", "arguments": {"n": null}}]<|/tool_call|>"#),
    (Llama3, r#"<|python_tag|>{"name": "f", "parameters": {}}; {"name": "f", "parameters": {"n": 1}} "#),
    (Gemma, r#"<|channel>thought So.<channel|><|tool_call>call:f{a:[1.5, None,{"k":"j"}],s:<|"|>é<|"|>}<tool_call|>"#),
    (
        Harmony,
        "<|start|>assistant<|channel|>analysis<|message|>So<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
    ),
    (Harmony, r#" to=functions.f<|channel|>commentary <|constrain|>json<|message|>{"n": 1}<|end|>"#),
];

pub fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let properties = json!({
        "s": {"$ref": "#/$defs/S"}, "n": {"type": "integer"}, "e": {"enum": ["1", null]},
        "o": {"anyOf": [{"type": "string", "maxLength": 9}, {"type": "null"}]},
    });
    let parameters = json!({"type": "object", "properties": properties, "$defs": {"S": {"type": "string"}}});
    (0..).zip(REPLIES).flat_map(move |(which, (_, reply))| {
        [false, true].map(|flag| {
            // The schema is text, so that it takes no more of the mutations than the reply does.
            let input = json!({"reply": reply, "parameters": parameters.to_string(), "stop": "END", "held": flag,
                "separate": !flag});
            [&[REPLY, which], input.to_string().as_bytes()].concat()
        })
    })
}

pub fn streams_as_it_reads_whole(which: u8, input: &Value) {
    let (Some((syntax, _)), Some(reply)) = (REPLIES.get(usize::from(which)), input["reply"].as_str()) else { return };
    let characters: Vec<&str> = reply.split_inclusive(|_| true).collect();
    assert_eq!(read(*syntax, input, &characters), read(*syntax, input, &[reply]), "{input}");
}

/// With neighbouring texts joined.
fn read(syntax: ToolSyntax, input: &Value, stream: &[&str]) -> Vec<ReplyPart> {
    let mut stops = StopFilter::new(Vec::from_iter(input["stop"].as_str().map(String::from)));
    let mut stream: Vec<String> = stream.iter().map(|text| stops.push(text)).collect();
    stream.push(stops.finish());
    let mut joined = Vec::new();
    for part in if syntax == Harmony { channels(input, &stream) } else { calls(syntax, input, &stream) } {
        if let ReplyPart::Call(call) = &part {
            serde_json::from_str::<Map<_, _>>(&call.arguments).expect("arguments are an object");
        }
        match (joined.last_mut(), part) {
            (Some(ReplyPart::Text(text)), ReplyPart::Text(more))
            | (Some(ReplyPart::Reasoning(text)), ReplyPart::Reasoning(more)) => *text += &more,
            (_, part) => joined.push(part),
        }
    }
    joined
}

fn channels(input: &Value, stream: &[String]) -> Vec<ReplyPart> {
    let mut parser = ChannelParser::default();
    parser.find_calls();
    if input["held"] == true {
        parser.hold();
    }
    if input["separate"] == true {
        parser.separate_reasoning();
    }
    stream.iter().enumerate().flat_map(|(at, text)| parser.push(text, at + 1 == stream.len())).collect()
}

fn calls(syntax: ToolSyntax, input: &Value, stream: &[String]) -> Vec<ReplyPart> {
    let tags = match syntax {
        Mistral => ReasoningTags::MISTRAL,
        Gemma => ReasoningTags::GEMMA,
        _ => ReasoningTags::default(),
    };
    let parameters: Option<Value> = input["parameters"].as_str().and_then(|text| text.parse().ok());
    let parser = ToolCallParser::new(syntax, &[json!({"name": "f", "parameters": parameters})]).reasoning_between(tags);
    let mut parser = parser.holding(&[Tool { name: "f".into(), schema: parameters.filter(|_| input["held"] == true) }]);
    let mut parts: Vec<_> = stream.iter().flat_map(|text| parser.push(text)).collect();
    parts.extend(parser.finish());
    if input["separate"] != true {
        return parts;
    }
    let mut splitter = ReasoningSplitter::new(tags);
    let parts: Vec<_> = parts.into_iter().flat_map(|part| splitter.push(part)).collect();
    [parts, splitter.finish()].concat()
}
