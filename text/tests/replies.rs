//! Stop strings and tool calls, whole and streamed.

mod common;

use common::Random;
use serde_json::json;
use vttc_text::ToolSyntax::{Gemma, Glm, Granite, Llama3, Mistral, Nemotron, Phi, Qwen};
use vttc_text::{ChannelParser, ReasoningSplitter, ReplyPart, StopFilter, ToolCallParser, ToolSyntax};

#[test]
fn a_reply_ends_before_the_first_stop_string_to_be_completed() {
    let mut random = Random(7);
    let word = |random: &mut Random, most| (0..random.below(most)).map(|_| random.pick(&['a', 'b', 'é'])).collect();
    for _ in 0..3000 {
        let stops: Vec<String> = (0..random.below(4)).map(|_| word(&mut random, 5)).collect();
        let text: String = word(&mut random, 20);
        let before_stop = |end: usize| {
            let stops = stops.iter().filter(|stop| !stop.is_empty());
            stops.filter_map(|stop| text.get(..end)?.strip_suffix(stop)).min_by_key(|before| before.len())
        };
        let expected = (0..=text.len()).find_map(before_stop);
        for parts in [vec![text.as_str()], random.cut(&text)] {
            let mut filter = StopFilter::new(stops.clone());
            let passed = parts.iter().map(|part| filter.push(part)).collect::<String>() + &filter.finish();
            assert_eq!((&*passed, filter.stopped()), (expected.unwrap_or(&text), expected.is_some()), "{stops:?}");
        }
    }
}

#[test]
fn only_a_possible_start_is_held_back() {
    let mut filter = StopFilter::new(vec!["END".into()]);
    assert_eq!(["an E", "N", "TRY"].map(|part| filter.push(part)), ["an ", "", "ENTRY"]);

    let mut parser = ToolCallParser::new(Qwen, &[]);
    let text = |text: &str| vec![ReplyPart::Text(text.into())];
    let parts = ["use <tool", "_call> tags"].map(|part| parser.push(part));
    assert_eq!(parts, [text("use"), [text(" <tool_call>"), text(" tags")].concat()]);
    assert_eq!(ToolCallParser::new(Llama3, &[]).push("Hello"), text("Hello"));
}

/// The reply, with each call written as `«name arguments»`.
fn parse(syntax: ToolSyntax, stream: &[&str]) -> String {
    let properties = json!({
        "s": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["string", "null"]}, "e": {"enum": ["1", 2]},
    });
    let tool = json!({"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}});
    let mut parser = ToolCallParser::new(syntax, &[tool]);
    let mut parts: Vec<_> = stream.iter().flat_map(|text| parser.push(text)).collect();
    parts.extend(parser.finish());
    parts.into_iter().map(show).collect()
}

fn show(part: ReplyPart) -> String {
    match part {
        ReplyPart::Text(text) => text,
        ReplyPart::Reasoning(text) => format!("‹{text}›"),
        ReplyPart::Call(call) => format!("«{} {}»", call.name, call.arguments),
    }
}

const CALLS: &[(ToolSyntax, &str, &str)] = &[
    (
        Qwen,
        "Sure.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"é</tool_call>\"}}\n</tool_call>\n\
         <tool_call>{\"name\": \"g\"}</tool_call>\n",
        r#"Sure.«f {"s":"é</tool_call>"}»«g {}»"#,
    ),
    (
        Qwen,
        "<tool_call>\n<function=f>\n<parameter=s>\n7\n\n</parameter>\n<parameter=n>\n7\n</parameter>\n\
         <parameter=o>\n8\n</parameter>\n<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call> done",
        r#"«f {"s":"7\n","n":7,"o":"8","b":true}» done"#,
    ),
    (Qwen, r#"A <tool_call> tag: <tool_call>{"name": "f", "arguments": "{}"}"#, "A <tool_call> tag:«f {}»"),
    (Qwen, "<tool_call><function=f><parameter=e>1</parameter></function></tool_call>", r#"«f {"e":"1"}»"#),
    (Qwen, "<tool_call><function=f><parameter=e>2</parameter></function></tool_call>", r#"«f {"e":2}»"#),
    (
        Qwen,
        r#"<think>Or <tool_call>{"name": "g"}</tool_call></think> <tool_call>{"name": "f"}</tool_call>"#,
        r#"<think>Or <tool_call>{"name": "g"}</tool_call></think>«f {}»"#,
    ),
    (
        Qwen,
        r#"<think>Go. <tool_call>{"name": "f"}</tool_call> <tool_call>{"name": "g"}</tool_call> "#,
        "<think>Go.«f {}»«g {}»",
    ),
    (Qwen, r#"A <think> tag <tool_call>{"name": "f"}</tool_call>."#, "A <think> tag«f {}»."),
    (Llama3, r#" {"name": "f", "parameters": {"n": -1.5e3}}"#, r#"«f {"n":-1500.0}»"#),
    (Llama3, r#"<|python_tag|>{"name": "f", "parameters": {}}; {"name": "f", "parameters": {}} "#, "«f {}»«f {}»"),
    (
        Glm,
        "<think>No.</think>\n<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>7</arg_value>\n<arg_key>n</arg_key>\
         <arg_value>7</arg_value>\n</tool_call><tool_call>g</tool_call>",
        r#"<think>No.</think>«f {"s":"7","n":7}»«g {}»"#,
    ),
    (
        Mistral,
        r#"[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "a"}, {"name": "g"}]"#,
        r#"«f {"n":1}»«g {}»"#,
    ),
    (Mistral, r#"So [1].[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}"#, r#"So [1].«f {"n":1}»«g {}»"#),
    (Granite, r#"<|tool_call|>[{"name": "f", "arguments": {"s": "]"}}]"#, r#"«f {"s":"]"}»"#),
    (Nemotron, r#"<TOOLCALL>[{"name": "f", "arguments": "{}"}, {"name": "g"}]</TOOLCALL> Done."#, "«f {}»«g {}» Done."),
    (Phi, r#"<|tool_call|>[{"name": "f", "arguments": {"n": 1}}]<|/tool_call|>"#, r#"«f {"n":1}»"#),
    (
        Gemma,
        r#"So.<|tool_call>call:f{a b:[1.5, None,{<|"|>k<|"|>:"j"}],s:<|"|>},"é<|"|>}<tool_call|><|tool_call>call:g{}<tool_call|>"#,
        r#"So.«f {"a b":[1.5,null,{"k":"j"}],"s":"},\"é"}»«g {}»"#,
    ),
];

const NOT_CALLS: &[(ToolSyntax, &str)] = &[
    (Gemma, "<|tool_call>call:f{s:bare}<tool_call|> <|tool_call>call:f{n:1"),
    (Glm, "<tool_call>f<arg_key>s</arg_key><arg_value>7</arg_value>"),
    (Glm, "A <tool_call> tag is text.</tool_call>"),
    (Mistral, "[TOOL_CALLS][] [TOOL_CALLS]f is [ARGS]{} [TOOL_CALLS]f[ARGS]{\"n\": "),
    (Nemotron, r#"<TOOLCALL>[{"name": "f"}, 3]</TOOLCALL>"#),
    (Qwen, "a < b <tool_ \n"),
    (Qwen, "<tool_call>{\"name\": oops}</tool_call>"),
    (Qwen, "<tool_call>\n{\"name\": \"f\", \"argu"),
    (Qwen, "<tool_call><function=f><parameter=s>cut"),
    (Qwen, r#" <think>Not <tool_call>{"name": "f"}</tool_call>, since"#),
    (Llama3, r#"{"name": "Ada", "age": 36}"#),
    (Llama3, r#"Write {"name": "f", "parameters": {}}"#),
];

#[test]
fn calls_are_found_and_everything_else_stays_text() {
    let (mut random, unchanged) = (Random(8), NOT_CALLS.iter().map(|&(syntax, text)| (syntax, text, text)));
    for (syntax, text, expected) in CALLS.iter().copied().chain(unchanged) {
        assert_eq!(parse(syntax, &[text]), expected);
        (0..50).for_each(|_| assert_eq!(parse(syntax, &random.cut(text)), expected));
    }
}

#[test]
fn spliced_replies_stream_as_they_parse_whole() {
    let mut random = Random(9);
    for _ in 0..5000 {
        let (syntax, first, _) = random.pick(CALLS);
        let second = random.pick(CALLS).1;
        let head = &first[..first.ceil_char_boundary(random.below(first.len() + 20))];
        let tail = &second[second.ceil_char_boundary(random.below(second.len() + 20).saturating_sub(20))..];
        let text = [head, tail].concat();
        assert_eq!(parse(syntax, &random.cut(&text)), parse(syntax, &[&text]), "{text:?}");
    }
}

#[test]
fn a_parameters_type_is_found_through_references() {
    let definitions = json!({
        "Version": {"type": "string"},
        "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "integer"}]},
        "Arguments": {"properties": {
            "plain": {"$ref": "#/$defs/Version"},
            "wrapped": {"allOf": [{"$ref": "#/$defs/Version"}]},
            "optional": {"anyOf": [{"$ref": "#/$defs/Version"}, {"type": "null"}]},
            "circular": {"$ref": "#/$defs/Loop"},
        }},
    });
    let tool = json!({"name": "f", "parameters": {"$ref": "#/$defs/Arguments", "$defs": definitions}});
    for (key, text, expected) in [
        ("plain", "3.10", json!("3.10")),
        ("plain", "null", json!("null")),
        ("wrapped", "3.10", json!("3.10")),
        ("optional", "3.10", json!("3.10")),
        ("optional", "None", json!(null)),
        ("circular", "3", json!(3)),
    ] {
        let call = format!("<tool_call><function=f><parameter={key}>{text}</parameter></function></tool_call>");
        let parts = ToolCallParser::new(Qwen, std::slice::from_ref(&tool)).push(&call);
        let [ReplyPart::Call(call)] = parts.as_slice() else { panic!("{parts:?}") };
        assert_eq!(call.arguments, json!({key: expected}).to_string());
    }
}

#[test]
fn a_control_token_counts_for_the_stop_strings_that_hold_it_and_never_shows() {
    for (stop, expected, stopped) in
        [("<|x|>", "a", true), ("a<|x|>b", "", true), ("<|x|>c", "ab", false), ("x", "ab", false), ("ab", "", true)]
    {
        let mut filter = StopFilter::new(vec![stop.into()]);
        let passed = [filter.push("a"), filter.push_control("<|x|>"), filter.push("b"), filter.finish()].concat();
        assert_eq!((&*passed, filter.stopped()), (expected, stopped), "{stop}");
    }
}

#[test]
fn reasoning_is_split_off_wherever_the_stream_is_cut() {
    let mut random = Random(7);
    for (reply, reasoning, answer) in [
        (" <think>\n\nOne.\n\nTwo <é\n</think>\n\nYes.\n</think>\n", "One.\n\nTwo <é", "Yes.\n</think>\n"),
        ("<think>\n\n</think>\n\nYes.", "", "Yes."),
        ("<think>\nCut </thi", "Cut </thi", ""),
        ("<think>Cut\n", "Cut", ""),
        ("\nNo <think>a</think>", "", "\nNo <think>a</think>"),
        ("<thi", "", "<thi"),
    ] {
        for _ in 0..200 {
            let (mut splitter, mut found) = (ReasoningSplitter::default(), [String::new(), String::new()]);
            let stream = random.cut(reply).into_iter().map(|text| ReplyPart::Text(text.into()));
            let parts: Vec<_> = stream.flat_map(|part| splitter.push(part)).collect();
            for part in parts.into_iter().chain(splitter.finish()) {
                match part {
                    ReplyPart::Reasoning(text) => found[0] += &text,
                    ReplyPart::Text(text) => found[1] += &text,
                    ReplyPart::Call(call) => panic!("{call:?}"),
                }
            }
            assert_eq!(found, [reasoning, answer]);
        }
    }
}

#[test]
fn gpt_osss_channels_are_told_apart_wherever_the_stream_is_cut() {
    let mut random = Random(7);
    for (reply, expected) in [
        (
            "<|channel|>analysis<|message|>So <|e<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
            "‹So <|e›Yes.",
        ),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant\
             <|channel|>commentary to=functions.f <|constrain|>json<|message|>{\"n\": 1}",
            r#"Wait.«f {"n":1}»"#,
        ),
        (" to=functions.f<|channel|>commentary json<|message|>{}<|end|>", "«f {}»"),
        ("<|channel|>commentary to=functions.f<|message|>{\"n\": ", "{\"n\": "),
        ("<|channel|>analysis to=python<|message|>1 + 1", "‹1 + 1›"),
        ("<|channel|>fin", ""),
        ("Just text.", "Just text."),
    ] {
        let reply = format!("<|start|>assistant{reply}");
        for _ in 0..100 {
            let mut parser = ChannelParser::default();
            parser.separate_reasoning();
            parser.find_calls();
            let stream = random.cut(&reply).into_iter().map(|text| (text, false)).chain([("", true)]);
            let found: String = stream.flat_map(|(text, last)| parser.push(text, last)).map(show).collect();
            assert_eq!(found.replace("›‹", ""), expected);
        }
    }
}
