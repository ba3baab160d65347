//! The ways in which models write a call, as their chat templates show them.

use serde_json::{Map, Value};

use super::ToolCall;
use super::schema::typed;

const TOOL_CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];
const KEY: [&str; 2] = ["<arg_key>", "</arg_key>"];
const VALUE: [&str; 2] = ["<arg_value>", "</arg_value>"];
const CALL_ID: &str = "[CALL_ID]";
const ARGUMENTS: &str = "[ARGS]";

/// How a model writes a call. All but Llama 3's may stand anywhere after the reasoning. A *list* is a JSON list of
/// `{"name": …, "arguments": …}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolSyntax {
    /// Between `<tool_call>` tags: `{"name": …, "arguments": …}`, or `<function=NAME>` with a `<parameter=NAME>` element
    /// for each argument.
    Qwen,
    /// The same, or between those tags a name, with an `<arg_key>` and an `<arg_value>` element for each argument.
    Glm,
    /// After `[TOOL_CALLS]`: a list, or `NAME[ARGS]{…}`, perhaps with `[CALL_ID]ID` after the name.
    Mistral,
    /// A list after `<|tool_call|>`.
    Granite,
    /// A list between `<TOOLCALL>` tags.
    Nemotron,
    /// At the start of the reply: `{"name": …, "parameters": …}`, perhaps after `<|python_tag|>`.
    Llama3,
}

pub(super) enum Miss {
    /// The text ends in what may still become a call.
    CutShort,
    NoCall,
}

/// What was read, and the text after it.
type Parsed<'a, T> = Result<(T, &'a str), Miss>;

impl ToolSyntax {
    pub(crate) fn of_template(source: &str) -> Option<Self> {
        let is_used = |syntax: &Self| match syntax {
            Self::Glm => source.contains(TOOL_CALL[0]) && source.contains(KEY[0]),
            Self::Llama3 => source.contains("<|start_header_id|>") && source.contains("ipython"),
            tagged => tagged.open().is_some_and(|tag| source.contains(tag)),
        };
        [Self::Glm, Self::Qwen, Self::Llama3, Self::Mistral, Self::Granite, Self::Nemotron].into_iter().find(is_used)
    }

    /// The tags that a parser must be shown, even where they are control tokens.
    pub fn tags(self) -> impl Iterator<Item = &'static str> {
        let inner: &[&str] = match self {
            Self::Glm => &[KEY[0], KEY[1], VALUE[0], VALUE[1]],
            Self::Mistral => &[CALL_ID, ARGUMENTS],
            _ => &[],
        };
        self.open().into_iter().chain(self.close()).chain(inner.iter().copied())
    }

    pub(super) fn open(self) -> Option<&'static str> {
        match self {
            Self::Qwen | Self::Glm => Some(TOOL_CALL[0]),
            Self::Mistral => Some("[TOOL_CALLS]"),
            Self::Granite => Some("<|tool_call|>"),
            Self::Nemotron => Some("<TOOLCALL>"),
            Self::Llama3 => None,
        }
    }

    pub(super) fn close(self) -> Option<&'static str> {
        match self {
            Self::Qwen | Self::Glm => Some(TOOL_CALL[1]),
            Self::Nemotron => Some("</TOOLCALL>"),
            Self::Mistral | Self::Granite | Self::Llama3 => None,
        }
    }

    /// Reads what stands between the tags.
    pub(super) fn body<'a>(self, text: &'a str, functions: &[Value]) -> Parsed<'a, Vec<ToolCall>> {
        let (call, after) = match (self, text.chars().next().ok_or(Miss::CutShort)?) {
            (Self::Granite | Self::Nemotron, _) | (Self::Mistral, '[') => return json_list(text),
            (Self::Mistral, _) => named_json_call(text)?,
            (Self::Llama3, _) | (_, '{') => json_call(text)?,
            (Self::Qwen, _) | (_, '<') => element_call(text, functions)?,
            (Self::Glm, _) => key_value_call(text, functions)?,
        };
        Ok((vec![call], after))
    }
}

pub(super) fn function<'a>(functions: &'a [Value], name: &str) -> Option<&'a Value> {
    functions.iter().find(|function| function["name"] == name)
}

fn parameters<'a>(functions: &'a [Value], name: &str) -> &'a Value {
    function(functions, name).map_or(&Value::Null, |function| &function["parameters"])
}

fn call(name: &str, arguments: impl Into<Value>) -> ToolCall {
    ToolCall { name: name.into(), arguments: arguments.into().to_string() }
}

pub(super) fn expect<'a>(text: &'a str, start: &str) -> Result<&'a str, Miss> {
    text.strip_prefix(start).ok_or(if start.starts_with(text) { Miss::CutShort } else { Miss::NoCall })
}

/// The text between two tags, after any white space.
fn between<'a>(text: &'a str, [open, close]: [&str; 2]) -> Parsed<'a, &'a str> {
    expect(text.trim_start(), open)?.split_once(close).ok_or(Miss::CutShort)
}

/// A function's name or a call's id.
fn word(text: &str) -> Parsed<'_, &str> {
    match text.find(|next: char| !next.is_alphanumeric() && !"_-.:/".contains(next)) {
        None => Err(Miss::CutShort),
        Some(0) => Err(Miss::NoCall),
        Some(length) => Ok(text.split_at(length)),
    }
}

/// A JSON value that starts with `bracket`.
fn json<'a>(text: &'a str, bracket: &str) -> Parsed<'a, Value> {
    expect(text, bracket)?;
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let value = values.next().ok_or(Miss::CutShort)?;
    let value = value.map_err(|error| if error.is_eof() { Miss::CutShort } else { Miss::NoCall })?;
    Ok((value, &text[values.byte_offset()..]))
}

fn of_object(object: &Value) -> Result<ToolCall, Miss> {
    let name = object["name"].as_str().ok_or(Miss::NoCall)?.to_owned();
    let arguments = match object.get("arguments").or(object.get("parameters")) {
        None => "{}".to_owned(),
        Some(arguments @ Value::Object(_)) => arguments.to_string(),
        Some(Value::String(text)) if serde_json::from_str::<Map<_, _>>(text).is_ok() => text.clone(),
        Some(_) => return Err(Miss::NoCall),
    };
    Ok(ToolCall { name, arguments })
}

pub(super) fn json_call(text: &str) -> Parsed<'_, ToolCall> {
    let (object, after) = json(text, "{")?;
    Ok((of_object(&object)?, after))
}

fn json_list(text: &str) -> Parsed<'_, Vec<ToolCall>> {
    let (list, after) = json(text, "[")?;
    let objects = list.as_array().filter(|objects| !objects.is_empty()).ok_or(Miss::NoCall)?;
    Ok((objects.iter().map(of_object).collect::<Result<_, _>>()?, after))
}

/// `NAME[CALL_ID]ID[ARGS]{…}`. The server gives each call an id of its own.
fn named_json_call(text: &str) -> Parsed<'_, ToolCall> {
    let (name, rest) = word(text)?;
    let rest = match expect(rest, CALL_ID) {
        Err(Miss::NoCall) => rest,
        id => word(id?)?.1,
    };
    let (arguments, after) = json(expect(rest, ARGUMENTS)?.trim_start(), "{")?;
    Ok((call(name, arguments), after))
}

/// `<function=…>…</function>`.
fn element_call<'a>(text: &'a str, functions: &[Value]) -> Parsed<'a, ToolCall> {
    let ((name, mut rest), mut arguments) = (between(text, ["<function=", ">"])?, Map::new());
    loop {
        match expect(rest.trim_start(), "</function>") {
            Err(Miss::NoCall) => {}
            end => return Ok((call(name, arguments), end?)),
        }
        let (key, after) = between(rest, ["<parameter=", ">"])?;
        let (value, after) = after.split_once("</parameter>").ok_or(Miss::CutShort)?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        arguments
            .insert(key.into(), typed(value.strip_suffix('\n').unwrap_or(value), parameters(functions, name), key));
        rest = after;
    }
}

/// `NAME<arg_key>…</arg_key><arg_value>…</arg_value>…`. Only the closing tag shows that no argument is missing.
fn key_value_call<'a>(text: &'a str, functions: &[Value]) -> Parsed<'a, ToolCall> {
    let ((name, mut rest), mut arguments) = (word(text)?, Map::new());
    loop {
        match expect(rest.trim_start(), TOOL_CALL[1]) {
            Err(Miss::NoCall) => {}
            end => return end.map(|_| (call(name, arguments), rest)),
        }
        let (key, after) = between(rest, KEY)?;
        let (value, after) = between(after, VALUE)?;
        arguments.insert(key.into(), typed(value, parameters(functions, name), key));
        rest = after;
    }
}
