//! Finds tool calls in a streamed reply. What looks like a call but is none stays text.

use std::sync::Arc;

use serde_json::{Map, Value};

use crate::reasoning;
use crate::stop::possible_start;

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
const FUNCTION: &str = "<function=";
const PYTHON_TAG: &str = "<|python_tag|>";

/// How a model writes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolSyntax {
    /// Anywhere after the reasoning, between `<tool_call>` tags: `{"name": …, "arguments": …}`, or `<function=NAME>` with a
    /// `<parameter=NAME>` element per argument.
    Qwen,
    /// At the start of the reply: `{"name": …, "parameters": …}`, perhaps after `<|python_tag|>`.
    Llama3,
}

impl ToolSyntax {
    /// The tags that a parser must be shown, even where they are control tokens.
    pub fn tags(self) -> &'static [&'static str] {
        match self {
            Self::Qwen => &[OPEN, CLOSE],
            Self::Llama3 => &[],
        }
    }

    pub(crate) fn of_template(source: &str) -> Option<Self> {
        if source.contains(OPEN) {
            Some(Self::Qwen)
        } else {
            (source.contains("<|start_header_id|>") && source.contains("ipython")).then_some(Self::Llama3)
        }
    }
}

/// A model's request to run a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

/// A stretch of a reply. Text is never empty, and a call comes whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyPart {
    Text(String),
    /// Only from a [`crate::ReasoningSplitter`].
    Reasoning(String),
    Call(ToolCall),
}

/// What the unread text starts with.
enum Next {
    /// This many bytes of text.
    Text(usize),
    /// A call of this many bytes.
    Call(ToolCall, usize),
    /// Only more text can tell.
    Undecided,
}

/// Where a reply is with its `<think>` block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reasoning {
    MayStart,
    Open,
    Over,
}

/// Splits a reply into text and calls. White space before a call, and after the last, is dropped.
#[derive(Clone, Debug)]
pub struct ToolCallParser {
    syntax: ToolSyntax,
    /// The `function` object of each tool on offer.
    functions: Arc<[Value]>,
    unread: String,
    /// White space that is text unless a call follows.
    space: String,
    reasoning: Reasoning,
    seen_text: bool,
    after_call: bool,
}

impl ToolCallParser {
    /// `tools` are the request's definitions. They give the types of `<parameter>` values, and tell a Llama 3 call from
    /// an answer that happens to be JSON.
    pub fn new(syntax: ToolSyntax, tools: &[Value]) -> Self {
        let functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool).clone()).collect();
        Self {
            syntax,
            functions,
            unread: String::new(),
            space: String::new(),
            reasoning: Reasoning::MayStart,
            seen_text: false,
            after_call: false,
        }
    }

    pub fn syntax(&self) -> ToolSyntax {
        self.syntax
    }

    /// The parts that this text decides.
    pub fn push(&mut self, text: &str) -> Vec<ReplyPart> {
        self.unread += text;
        self.read(false)
    }

    /// Ends the reply. A call that was cut short comes out as text.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        let mut parts = self.read(true);
        let space = std::mem::take(&mut self.space);
        parts.extend((!self.after_call && !space.is_empty()).then_some(ReplyPart::Text(space)));
        parts
    }

    fn read(&mut self, ended: bool) -> Vec<ReplyPart> {
        let (mut parts, mut at, unread) = (Vec::new(), 0, std::mem::take(&mut self.unread));
        while at < unread.len() {
            let rest = &unread[at..];
            let next = match self.syntax {
                ToolSyntax::Qwen => self.think(rest, ended).unwrap_or_else(|| self.qwen(rest, ended)),
                ToolSyntax::Llama3 => self.llama3(rest),
            };
            let text = match next {
                Next::Call(call, length) => {
                    parts.push(ReplyPart::Call(call));
                    self.space.clear();
                    self.after_call = true;
                    at += length;
                    continue;
                }
                Next::Text(length) => &rest[..length],
                Next::Undecided if ended => rest,
                Next::Undecided => break,
            };
            let (visible, space) = text.split_at(text.trim_end().len());
            if !visible.is_empty() {
                parts.push(ReplyPart::Text(std::mem::take(&mut self.space) + visible));
                (self.seen_text, self.after_call) = (true, false);
            }
            self.space += space;
            at += text.len();
        }
        self.unread = unread[at..].into();
        parts
    }

    /// Passes the reasoning on as text, with any call that the model only considers. `None` once it is over.
    fn think(&mut self, text: &str, ended: bool) -> Option<Next> {
        if self.reasoning == Reasoning::MayStart {
            self.reasoning = match expect(text.trim_start(), reasoning::OPEN) {
                Ok(_) => Reasoning::Open,
                Err(Miss::NoCall) => Reasoning::Over,
                Err(Miss::CutShort) => return Some(Next::Undecided),
            };
        }
        if self.reasoning == Reasoning::Over {
            return None;
        }
        match before(text, OPEN).min(before(text, reasoning::CLOSE)) {
            0 if text.starts_with(reasoning::CLOSE) => {}
            // A model that ends its turn with calls means them, even if it forgot to close the block.
            0 if text.starts_with(OPEN) => match self.only_calls(text, ended) {
                Ok(()) => {}
                Err(Miss::NoCall) => return Some(Next::Text(OPEN.len())),
                Err(Miss::CutShort) => return Some(Next::Undecided),
            },
            0 => return Some(Next::Undecided),
            length => return Some(Next::Text(length)),
        }
        self.reasoning = Reasoning::Over;
        None
    }

    /// Whether the reply has nothing but calls from here to its end.
    fn only_calls(&self, mut text: &str, ended: bool) -> Result<(), Miss> {
        while !text.is_empty() {
            match self.qwen(text, ended) {
                Next::Call(_, length) => text = text[length..].trim_start(),
                Next::Text(_) => return Err(Miss::NoCall),
                Next::Undecided => return Err(Miss::CutShort),
            }
        }
        if ended { Ok(()) } else { Err(Miss::CutShort) }
    }

    fn qwen(&self, text: &str, ended: bool) -> Next {
        let Some(body) = text.strip_prefix(OPEN).map(str::trim_start) else {
            let length = before(text, OPEN);
            return if length == 0 { Next::Undecided } else { Next::Text(length) };
        };
        let parsed = if body.starts_with('{') { json_call(body) } else { self.element_call(body) };
        match parsed.map(|(call, after)| (call, expect(after.trim_start(), CLOSE))) {
            Ok((call, Ok(after))) => Next::Call(call, text.len() - after.len()),
            // Models sometimes end their turn without the closing tag.
            Ok((call, Err(Miss::CutShort))) if ended => Next::Call(call, text.len()),
            Ok((_, Err(Miss::CutShort))) | Err(Miss::CutShort) if !ended => Next::Undecided,
            _ => Next::Text(OPEN.len()),
        }
    }

    fn llama3(&self, text: &str) -> Next {
        if self.seen_text {
            return Next::Text(text.len());
        }
        let body = text.trim_start_matches(|next: char| next.is_whitespace() || (self.after_call && next == ';'));
        let parsed = match expect(body, PYTHON_TAG) {
            Ok(after) => json_call(after.trim_start()),
            Err(Miss::NoCall) => json_call(body),
            Err(miss) => Err(miss),
        };
        match parsed {
            Ok((call, after)) if self.function(&call.name).is_some() => Next::Call(call, text.len() - after.len()),
            Err(Miss::CutShort) => Next::Undecided,
            _ => Next::Text(text.len()),
        }
    }

    fn function(&self, name: &str) -> Option<&Value> {
        self.functions.iter().find(|function| function["name"] == name)
    }

    /// Reads `<function=…>…</function>`.
    fn element_call<'a>(&self, text: &'a str) -> Parsed<'a> {
        let (name, mut rest) = expect(text, FUNCTION)?.split_once('>').ok_or(Miss::CutShort)?;
        let schema = self.function(name).map_or(&Value::Null, |function| &function["parameters"]);
        let mut arguments = Map::new();
        loop {
            match expect(rest.trim_start(), "</function>") {
                Err(Miss::NoCall) => {}
                end => {
                    return Ok((ToolCall { name: name.into(), arguments: Value::from(arguments).to_string() }, end?));
                }
            }
            let (key, after) = expect(rest.trim_start(), "<parameter=")?.split_once('>').ok_or(Miss::CutShort)?;
            let (value, after) = after.split_once("</parameter>").ok_or(Miss::CutShort)?;
            let value = value.strip_prefix('\n').unwrap_or(value);
            arguments.insert(key.into(), typed(value.strip_suffix('\n').unwrap_or(value), schema, key));
            rest = after;
        }
    }
}

enum Miss {
    /// The text ends in what may still become a call.
    CutShort,
    NoCall,
}

/// A call and the text after it.
type Parsed<'a> = Result<(ToolCall, &'a str), Miss>;

/// The length of the text before a tag, or before what may become one.
fn before(text: &str, tag: &str) -> usize {
    text.find(tag).unwrap_or_else(|| possible_start(text, tag))
}

fn expect<'a>(text: &'a str, start: &str) -> Result<&'a str, Miss> {
    text.strip_prefix(start).ok_or(if start.starts_with(text) { Miss::CutShort } else { Miss::NoCall })
}

fn json_call(text: &str) -> Parsed<'_> {
    expect(text, "{")?;
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let object = values.next().ok_or(Miss::CutShort)?;
    let object = object.map_err(|error| if error.is_eof() { Miss::CutShort } else { Miss::NoCall })?;
    let name = object["name"].as_str().ok_or(Miss::NoCall)?.to_owned();
    let arguments = match object.get("arguments").or(object.get("parameters")) {
        None => "{}".to_owned(),
        Some(arguments @ Value::Object(_)) => arguments.to_string(),
        Some(Value::String(text)) if serde_json::from_str::<Map<_, _>>(text).is_ok() => text.clone(),
        Some(_) => return Err(Miss::NoCall),
    };
    Ok((ToolCall { name, arguments }, &text[values.byte_offset()..]))
}

/// A schema and those that it stands for through `$ref`, `anyOf`, `oneOf` and `allOf`.
fn alternatives<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    // References may go round in a circle.
    const MOST: usize = 256;
    let (mut all, mut next) = (vec![schema], 0);
    while let Some(&schema) = all.get(next).filter(|_| next < MOST) {
        all.extend(schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?)));
        all.extend(
            ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten().take(MOST),
        );
        next += 1;
    }
    all
}

/// An element does not quote strings, so only the function's schema tells `"7"` from `7`.
fn typed(text: &str, parameters: &Value, key: &str) -> Value {
    let own = alternatives(parameters, parameters).into_iter().find_map(|object| object["properties"].get(key));
    let choices = alternatives(own.unwrap_or(&Value::Null), parameters);
    let types: Vec<&Value> = (choices.iter().filter_map(|choice| choice.get("type")))
        .flat_map(|given| given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice))
        .collect();
    let strings = types.iter().filter(|name| **name == "string").count();
    let lists_text = |schema: &&Value| {
        schema["enum"].as_array().into_iter().flatten().chain([&schema["const"]]).any(|listed| listed == text)
    };
    match text.trim() {
        _ if (strings > 0 && strings == types.len()) || choices.iter().any(lists_text) => text.into(),
        "None" | "null" => Value::Null,
        _ if strings > 0 => text.into(),
        // Templates show earlier calls as Python prints them, and models follow.
        "True" => true.into(),
        "False" => false.into(),
        json => serde_json::from_str(json).unwrap_or_else(|_| text.into()),
    }
}
