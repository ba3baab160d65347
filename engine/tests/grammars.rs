//! What each dialect's grammar allows, and that its parser reads all of that as valid. No model is needed.

use std::sync::Arc;

use serde_json::{Value, json};
use vttc_engine::Grammars;
use vttc_runtime::Grammar;
use vttc_text::{
    Calls, ChannelParser, ChatTemplate, Demands, Dialect, ReplyPart, Tokenizer, Tool, ToolCall, ToolCallParser,
    Vocabulary,
};

const END: u32 = 256;
/// Ordinary tokens that span the parts of a grammar.
const WORDS: &str = "</parameter> \n</parameter> </function> <function= \"} \", \": {\" \n< null >\n ]} None";

/// What a template must hold to be taken for a dialect, and a call of `f` as its models write one.
const DIALECTS: [(&str, &str); 11] = [
    (
        "<tool_call></think>",
        "<think>Or <tool_call>x</tool_call>?</think>\n\n<tool_call>\n{\"name\": \"f\", \"arguments\": ARGS}\n</tool_call>",
    ),
    (
        "<tool_call><function=",
        "<tool_call>\n<function=f>\n<parameter=count>\n7\n</parameter>\n<parameter=mode>\nup\n</parameter>\n\
         <parameter=text>\na \"<b>\"\n</parameter>\n</function>\n</tool_call>",
    ),
    (
        "<tool_call><arg_key>",
        "<tool_call>f\n<arg_key>count</arg_key>\n<arg_value>7</arg_value><arg_key>mode</arg_key><arg_value>up</arg_value>\
         <arg_key>text</arg_key><arg_value>a \"<b>\"</arg_value>\n</tool_call>",
    ),
    ("<|start_header_id|>ipython", r#"<|python_tag|>{"name": "f", "parameters": ARGS}"#),
    ("[TOOL_CALLS]", r#"[TOOL_CALLS] [{"name": "f", "arguments": ARGS}]"#),
    ("[TOOL_CALLS][ARGS][/THINK]", "[THINK]So.[/THINK][TOOL_CALLS]f[ARGS]ARGS"),
    ("<|tool_call|>", r#"<|tool_call|>[{"name": "f", "arguments": ARGS}]"#),
    ("<TOOLCALL>", r#"<TOOLCALL>[{"name": "f", "arguments": ARGS}]</TOOLCALL>"#),
    ("<|/tool|>", r#"<|tool_call|>[{"name": "f", "arguments": ARGS}]<|/tool_call|>"#),
    (
        "<|tool_call><channel|>",
        "<|channel>thought\nSo.<channel|><|tool_call>call:f{count:7,mode:<|\"|>up<|\"|>,text:<|\"|>a \"<b>\"<|\"|>}<tool_call|>",
    ),
    (
        "<|channel|><|message|>",
        "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>ARGS",
    ),
];
const ARGUMENTS: &str = r#"{"count": 7, "mode": "up", "text": "a \"<b>\""}"#;

struct Model {
    tokenizer: Tokenizer,
    dialect: Dialect,
    grammars: Grammars,
}

impl Model {
    /// Its tags are control tokens.
    fn new(template: &str) -> Model {
        let tokenizer = |tags: &[&str]| {
            let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6));
            let controls = ["<|return|>", "<|call|>", "<|user|>"].iter().chain(tags).map(|tag| (tag.to_string(), 3));
            let (tokens, token_types) =
                bytes.chain(controls).chain(WORDS.split(' ').map(|word| (word.into(), 1))).unzip();
            let (model, chat_template) = ("llama".into(), Some(template.into()));
            let ids = Vocabulary { eos: Some(END), bos: Some(END), unknown: Some(END), ..Vocabulary::default() };
            Tokenizer::new(Vocabulary { model, tokens, token_types, chat_template, ..ids }).unwrap()
        };
        let plain = tokenizer(&[]);
        let dialect = ChatTemplate::new(&plain).unwrap().dialect(&plain);
        let tokenizer = tokenizer(&dialect.grammar_tags(true));
        Model { grammars: Grammars::new(&tokenizer, tokenizer.len() as u32, &dialect).unwrap(), tokenizer, dialect }
    }

    /// Takes the longest token each time.
    fn encode(&self, mut text: &[u8]) -> Vec<u32> {
        let all = 0..self.tokenizer.len() as u32;
        let next = || {
            let id = all
                .clone()
                .filter(|&id| text.starts_with(self.tokenizer.piece(id)))
                .max_by_key(|&id| self.tokenizer.piece(id).len())?;
            text = &text[self.tokenizer.piece(id).len()..];
            Some(id)
        };
        std::iter::from_fn(next).collect()
    }

    fn after(&self, prompt: &str, demands: &Demands) -> Arc<dyn Grammar> {
        self.grammars.compile(demands, &self.dialect, &self.tokenizer, &self.encode(prompt.as_bytes())).unwrap()
    }

    fn compile(&self, demands: &Demands) -> Arc<dyn Grammar> {
        self.after("<|start|>assistant", demands)
    }

    /// Whether this is a whole reply.
    fn allows(&self, grammar: &dyn Grammar, reply: &str) -> bool {
        let (mut masker, mut last) = (grammar.masker(), None);
        self.encode(reply.as_bytes())
            .into_iter()
            .chain([END])
            .all(|token| has(&masker.mask(last.replace(token)).unwrap(), token))
    }

    /// Picks among the allowed tokens at random, with a liking for those that end something, and for the longer name.
    fn babble(&self, grammar: &dyn Grammar, seed: &mut u64) -> String {
        let (mut masker, mut ids) = (grammar.masker(), Vec::new());
        let weight = |id: u32| if id >= END || b"\"}]g".contains(&(id as u8)) { 12 } else { 1 };
        while ids.last().is_none_or(|id| !self.tokenizer.end_tokens().contains(id)) {
            let mask = masker
                .mask(ids.last().copied())
                .unwrap_or_else(|| panic!("after {:?}", self.tokenizer.decode(&ids, true)));
            assert!(ids.len() < 5000, "no end to {:?}", self.tokenizer.decode(&ids[..200], true));
            let allowed = (0..self.tokenizer.len() as u32).filter(|&id| has(&mask, id));
            let urn: Vec<_> = allowed.flat_map(|id| std::iter::repeat_n(id, weight(id))).collect();
            *seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            ids.push(urn[(*seed >> 33) as usize % urn.len()]);
        }
        self.tokenizer.decode(&ids[..ids.len() - 1], true)
    }

    /// From a stream of single characters.
    fn calls(&self, demands: &Demands, reply: &str) -> Vec<(String, Value)> {
        let stream = reply.split_inclusive(|_| true);
        let parts: Vec<_> = if self.dialect.has_channels() {
            let mut parser = ChannelParser::default();
            parser.find_calls();
            parser.hold();
            stream
                .map(|text| (text, false))
                .chain([("", true)])
                .flat_map(|(text, last)| parser.push(text, last))
                .collect()
        } else {
            let parser =
                ToolCallParser::new(self.dialect.calls.unwrap(), &[]).reasoning_between(self.dialect.reasoning);
            let mut parser = parser.holding(&demands.tools);
            [stream.flat_map(|text| parser.push(text)).collect(), parser.finish()].concat()
        };
        let call = |part| match part {
            ReplyPart::Call(ToolCall { name, arguments }) => Some((name, arguments.parse().unwrap())),
            _ => None,
        };
        parts.into_iter().filter_map(call).collect()
    }
}

fn has(mask: &[u32], token: u32) -> bool {
    mask[token as usize / 32] >> (token % 32) & 1 == 1
}

fn schema() -> Value {
    let point = json!({
        "type": "object", "additionalProperties": false, "required": ["x"],
        "properties": {"next": {"$ref": "#/$defs/Point"}, "x": {"type": "boolean"}},
    });
    json!({
        "type": "object", "additionalProperties": false, "required": ["count", "mode", "text"], "$defs": {"Point": point},
        "properties": {
            "count": {"type": "integer", "minimum": 0, "maximum": 9},
            "done": {"type": ["boolean", "null"]},
            "digits": {"type": "string", "pattern": "^[0-9]{2}$"},
            "list": {"type": "array", "items": {"$ref": "#/$defs/Point"}},
            "mode": {"enum": ["up", "7", null]},
            "short": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 3}, {"type": "null"}]},
            "text": {"type": "string"},
        },
    })
}

/// Under [`schema`].
fn is_valid(arguments: &Value) -> bool {
    fn is_point(point: &Value) -> bool {
        let keys = point.as_object().map_or(0, |keys| keys.len());
        point["x"].is_boolean() && point.get("next").map_or(keys == 1, |next| keys == 2 && is_point(next))
    }
    let fits = |(key, value): (&String, &Value)| match key.as_str() {
        "count" => value.as_f64().is_some_and(|count| (0.0..=9.0).contains(&count) && count.fract() == 0.0),
        "digits" => {
            value.as_str().is_some_and(|text| text.len() == 2 && text.bytes().all(|byte| byte.is_ascii_digit()))
        }
        "done" => value.is_boolean() || value.is_null(),
        "list" => value.as_array().is_some_and(|list| list.iter().all(is_point)),
        "mode" => value == "up" || value == "7" || value.is_null(),
        "short" => value.is_null() || value.as_str().is_some_and(|text| (1..=3).contains(&text.chars().count())),
        key => key == "text" && value.is_string(),
    };
    arguments.as_object().unwrap().iter().all(fits)
        && ["count", "mode", "text"].iter().all(|key| arguments.get(key).is_some())
}

fn tools(calls: Calls) -> Demands {
    // No template's own form can express the second.
    let other =
        json!({"type": "object", "properties": {"a": {"const": 1}}, "minProperties": 1, "additionalProperties": false});
    let tools = [("f", schema()), ("fg", other)].map(|(name, schema)| Tool { name: name.into(), schema: Some(schema) });
    Demands { format: None, tools: tools.into(), calls }
}

#[test]
fn a_models_own_way_of_calling_is_allowed_if_its_arguments_are_valid() {
    for (template, reply) in DIALECTS {
        let (model, reply) = (
            Model::new(template),
            reply.replace("]ARGS", "] ARGS").replace(">ARGS", "> ARGS").replace(" ARGS", ARGUMENTS),
        );
        for calls in [Calls::Any, Calls::AtLeastOne, Calls::One] {
            let grammar = model.compile(&tools(calls));
            assert!(model.allows(&*grammar, &reply), "{calls:?}: {reply}");
            for (right, wrong) in [("7", "77"), ("up", "down"), ("count", "other")] {
                assert!(!model.allows(&*grammar, &reply.replace(right, wrong)), "{calls:?}, {wrong}: {reply}");
            }
            let text =
                if model.dialect.has_channels() { "<|channel|>final<|message|>A <b> {é}" } else { "\nA <b> {é}" };
            assert_eq!(model.allows(&*grammar, text), calls == Calls::Any, "{calls:?}: {template}");
        }
        assert_eq!(model.calls(&tools(Calls::Any), &reply), [("f".into(), ARGUMENTS.parse().unwrap())], "{reply}");

        let mut mixed = tools(Calls::Any);
        mixed.tools[0].schema = None;
        assert!(model.allows(&*model.compile(&mixed), &reply.replace("up", "down")), "{reply}");
    }
}

#[test]
fn whatever_a_forced_model_says_is_read_as_valid_calls() {
    let mut seed = 1;
    for (template, _) in DIALECTS {
        let (model, mut seen) = (Model::new(template), std::collections::BTreeSet::new());
        for demands in [tools(Calls::One), tools(Calls::AtLeastOne)] {
            let grammar = model.compile(&demands);
            for reply in std::iter::repeat_with(|| model.babble(&*grammar, &mut seed)).take(10) {
                let calls = model.calls(&demands, &reply);
                assert!(calls.len() == 1 || (calls.len() > 1 && demands.calls != Calls::One), "{calls:?}: {reply:?}");
                for (name, arguments) in calls {
                    let is_right =
                        if name == "f" { is_valid(&arguments) } else { name == "fg" && arguments == json!({"a": 1}) };
                    assert!(is_right, "{name}{arguments}: {reply:?}");
                    seen.insert(name);
                }
            }
        }
        assert_eq!(seen.len(), 2, "{template}");
    }
}

#[test]
fn a_format_leaves_the_reasoning_free_and_takes_twenty_spaces_in_a_row() {
    let (model, format) =
        (Model::new("</think>"), Demands { format: Some(json!({"type": "array"})), ..Demands::default() });
    let [fresh, opened, closed] = ["", "<think>\n", "<think></think>\n"].map(|prompt| model.after(prompt, &format));
    for (reply, expected) in [
        ("[1]", [true, false, true]),
        ("<think>{ no ]</think>\n\n[1]", [true, true, false]),
        ("so</think>[1]", [false, true, false]),
        ("<think>[1]", [false; 3]),
        ("{}", [false; 3]),
        ("[\"<|user|>\"]", [false; 3]),
    ] {
        assert_eq!(
            [&fresh, &opened, &closed].map(|grammar| model.allows(grammar.as_ref(), reply)),
            expected,
            "{reply}"
        );
    }
    for pattern in ["_[1]", "[_1]", "[1_,2]", "[{\"a\":_1}]", "[1]_"] {
        let spaced = |count| model.allows(&*fresh, &pattern.replace('_', &" ".repeat(count)));
        assert!(spaced(20) && !spaced(21), "{pattern}");
    }
    let (model, call) = (Model::new("<tool_call>"), r#"<tool_call>_{"name":_"fg","arguments":_{"a":1}_}_</tool_call>"#);
    let grammar = model.compile(&tools(Calls::One));
    for (at, _) in call.match_indices('_').filter(|(at, _)| !call[..*at].ends_with("tool")) {
        let spaced = |count| {
            [&call[..at], &" ".repeat(count), &call[at + 1..]]
                .concat()
                .replace("tool_", "tool-")
                .replace('_', "")
                .replace("tool-", "tool_")
        };
        assert!(model.allows(&*grammar, &spaced(20)) && !model.allows(&*grammar, &spaced(21)), "{}", spaced(21));
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_names_its_keyword() {
    let model = Model::new("x");
    for (keyword, schema) in [
        ("uniqueItems", json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}})),
        ("not", json!({"properties": {"a": {"not": {"type": "null"}}}})),
        ("oneOf", json!({"oneOf": [{"type": "integer"}, {"minimum": 2}]})),
        ("format", json!({"type": "string", "format": "colour"})),
        ("pattern", json!({"type": "string", "pattern": "(?=a)b"})),
        ("$ref", json!({"$ref": "other.json"})),
        ("$ref", json!({"$ref": "#/$defs/None"})),
        ("minimum", json!({"type": "integer", "minimum": 2, "maximum": 1})),
    ] {
        let why = model.grammars.check(&schema, &model.tokenizer).unwrap_err();
        assert!(why.contains(keyword) && !why.contains("x-guidance"), "{keyword}: {why}");
    }
}

#[test]
fn an_element_may_have_pythons_word_for_a_value_that_its_schema_allows() {
    let (model, demands) = (Model::new(DIALECTS[1].0), tools(Calls::One));
    let (grammar, before) = (model.compile(&demands), "<parameter=mode>");
    for (word, value) in [("True", json!(true)), ("None", Value::Null)] {
        let reply = DIALECTS[1].1.replace(before, &format!("<parameter=done>\n{word}\n</parameter>{before}"));
        assert!(model.allows(&*grammar, &reply) && !model.allows(&*grammar, &reply.replace('7', word)));
        assert_eq!(model.calls(&demands, &reply)[0].1.get("done"), Some(&value));
    }
}

#[test]
fn a_long_chain_of_references_overflows_no_stack() {
    let model = Model::new("x");
    let chain = |length: usize| {
        let link = |number: usize| {
            (number.to_string(), json!({"items": {"$ref": format!("#/$defs/{}", (number + 1) % length)}}))
        };
        json!({"$ref": "#/$defs/0", "$defs": Value::from_iter((0..length).map(link))})
    };
    assert_eq!(model.grammars.check(&chain(400), &model.tokenizer), Ok(()));
    assert!(model.grammars.check(&chain(4000), &model.tokenizer).unwrap_err().contains("the limit is 10000"));
}
