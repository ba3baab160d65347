//! The ways in which models write a call, as their chat templates show them.

use serde_json::{Map, Value};

use super::schema::{Bare, Fields, literal, typed};
use super::{ToolCall, gemma};
use crate::channels;

pub const TOOL_CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];
pub const KEY: [&str; 2] = ["<arg_key>", "</arg_key>"];
pub const VALUE: [&str; 2] = ["<arg_value>", "</arg_value>"];
pub const CALL_ID: &str = "[CALL_ID]";
pub const ARGUMENTS: &str = "[ARGS]";
pub const FUNCTION: [&str; 2] = ["<function=", "</function>"];
pub const PARAMETER: [&str; 2] = ["<parameter=", "</parameter>"];
/// Set in a function's definition if a grammar holds its arguments to their schema.
pub const HELD: &str = "held";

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
    /// A list between `<|tool_call|>` and `<|/tool_call|>`.
    Phi,
    /// `call:NAME{KEY:VALUE,…}` between `<|tool_call>` and `<tool_call|>`, with strings between `<|"|>` tags.
    Gemma,
    /// gpt-oss's, which a [`crate::ChannelParser`] reads.
    Harmony,
}

pub(super) enum Miss {
    /// The text ends in what may still become a call.
    CutShort,
    NoCall,
}

/// What was read, and the text after it.
pub(super) type Parsed<'a, T> = Result<(T, &'a str), Miss>;

impl ToolSyntax {
    pub(crate) fn of_template(source: &str) -> Option<Self> {
        let is_used = |syntax: &Self| match syntax {
            Self::Glm => source.contains(TOOL_CALL[0]) && source.contains(KEY[0]),
            Self::Llama3 => source.contains("<|start_header_id|>") && source.contains("ipython"),
            Self::Phi => source.contains("<|/tool|>"),
            Self::Harmony => source.contains(channels::CHANNEL) && source.contains(channels::MESSAGE),
            tagged => tagged.open().is_some_and(|tag| source.contains(tag)),
        };
        use ToolSyntax::*;
        [Glm, Qwen, Llama3, Mistral, Phi, Granite, Nemotron, Gemma, Harmony].into_iter().find(is_used)
    }

    /// Whether this template shows calls whose name stands outside any JSON.
    pub(crate) fn names_first(self, source: &str) -> bool {
        match self {
            Self::Qwen => source.contains(FUNCTION[0]),
            Self::Mistral => source.contains(ARGUMENTS),
            Self::Glm | Self::Gemma | Self::Harmony => true,
            Self::Granite | Self::Nemotron | Self::Llama3 | Self::Phi => false,
        }
    }

    /// The tags that a parser must be shown, even where they are control tokens.
    pub fn tags(self) -> impl Iterator<Item = &'static str> {
        let inner: &[&str] = match self {
            Self::Glm => &[KEY[0], KEY[1], VALUE[0], VALUE[1]],
            Self::Mistral => &[CALL_ID, ARGUMENTS],
            Self::Gemma => &[gemma::QUOTE],
            _ => &[],
        };
        self.open().into_iter().chain(self.close()).chain(inner.iter().copied())
    }

    pub(crate) fn open(self) -> Option<&'static str> {
        match self {
            Self::Qwen | Self::Glm => Some(TOOL_CALL[0]),
            Self::Mistral => Some("[TOOL_CALLS]"),
            Self::Granite | Self::Phi => Some("<|tool_call|>"),
            Self::Gemma => Some("<|tool_call>"),
            Self::Nemotron => Some("<TOOLCALL>"),
            Self::Llama3 | Self::Harmony => None,
        }
    }

    pub(crate) fn close(self) -> Option<&'static str> {
        match self {
            Self::Qwen | Self::Glm => Some(TOOL_CALL[1]),
            Self::Nemotron => Some("</TOOLCALL>"),
            Self::Phi => Some("<|/tool_call|>"),
            Self::Gemma => Some("<tool_call|>"),
            Self::Mistral | Self::Granite | Self::Llama3 | Self::Harmony => None,
        }
    }

    /// Reads what stands between the tags.
    pub(super) fn body<'a>(self, text: &'a str, functions: &[Value]) -> Parsed<'a, Vec<ToolCall>> {
        let (call, after) = match (self, text.chars().next().ok_or(Miss::CutShort)?) {
            (Self::Granite | Self::Nemotron | Self::Phi, _) | (Self::Mistral, '[') => return json_list(text),
            (Self::Mistral, _) => named_json_call(text)?,
            (Self::Gemma, _) => gemma::call(text)?,
            (Self::Llama3 | Self::Harmony, _) | (_, '{') => json_call(text)?,
            (Self::Qwen, _) | (_, '<') => element_call(text, functions)?,
            (Self::Glm, _) => key_value_call(text, functions)?,
        };
        Ok((vec![call], after))
    }
}

pub(super) fn function<'a>(functions: &'a [Value], name: &str) -> Option<&'a Value> {
    functions.iter().find(|function| function["name"] == name)
}

/// An argument that ends at a closing tag, and the text after that. `trim` takes off what a template puts around it.
fn argument<'a>(text: &'a str, close: &str, function: &Value, key: &str, trim: fn(&str) -> &str) -> Parsed<'a, Value> {
    let parameters = &function["parameters"];
    let held = Fields::of(parameters, parameters).filter(|_| function[HELD] == true);
    let bare = held.and_then(|fields| Some(Bare::of(fields.properties?.get(key)?, parameters)));
    // The closing tag may stand in a string of JSON.
    if matches!(bare, Some(None)) && text.trim_start().starts_with(['{', '[', '"']) {
        let (value, after) = json(text.trim_start(), "")?;
        return Ok((value, expect(after.trim_start(), close)?));
    }
    let (text, after) = text.split_once(close).ok_or(Miss::CutShort)?;
    let value = match bare {
        None => typed(trim(text), parameters, key),
        Some(None) => literal(text).ok_or(Miss::NoCall)?,
        Some(Some(bare)) => bare.read(trim(text)),
    };
    Ok((value, after))
}

fn without_newlines(text: &str) -> &str {
    let text = text.strip_prefix('\n').unwrap_or(text);
    text.strip_suffix('\n').unwrap_or(text)
}

pub(super) fn call(name: &str, arguments: impl Into<Value>) -> ToolCall {
    ToolCall { name: name.into(), arguments: arguments.into().to_string() }
}

pub(super) fn expect<'a>(text: &'a str, start: &str) -> Result<&'a str, Miss> {
    text.strip_prefix(start).ok_or(if start.starts_with(text) { Miss::CutShort } else { Miss::NoCall })
}

/// The text between two tags, after any white space.
fn between<'a>(text: &'a str, [open, close]: [&str; 2]) -> Parsed<'a, &'a str> {
    expect(text.trim_start(), open)?.split_once(close).ok_or(Miss::CutShort)
}

pub fn is_in_words(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}

/// A function's name or a call's id.
pub(super) fn word(text: &str) -> Parsed<'_, &str> {
    match text.find(|next| !is_in_words(next)) {
        None => Err(Miss::CutShort),
        Some(0) => Err(Miss::NoCall),
        Some(length) => Ok(text.split_at(length)),
    }
}

/// A JSON value that starts with `bracket`.
pub(super) fn json<'a>(text: &'a str, bracket: &str) -> Parsed<'a, Value> {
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
    let ((name, mut rest), mut arguments) = (between(text, [FUNCTION[0], ">"])?, Map::new());
    loop {
        match expect(rest.trim_start(), FUNCTION[1]) {
            Err(Miss::NoCall) => {}
            end => return Ok((call(name, arguments), end?)),
        }
        let (key, after) = between(rest, [PARAMETER[0], ">"])?;
        let function = function(functions, name).unwrap_or(&Value::Null);
        let (value, after) = argument(after, PARAMETER[1], function, key, without_newlines)?;
        arguments.insert(key.into(), value);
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
        let function = function(functions, name).unwrap_or(&Value::Null);
        let (value, after) = argument(expect(after.trim_start(), VALUE[0])?, VALUE[1], function, key, |text| text)?;
        arguments.insert(key.into(), value);
        rest = after;
    }
}
