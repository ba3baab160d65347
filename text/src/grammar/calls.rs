//! The grammar of calls, in each syntax.

use serde_json::{Value, json};

use super::rules::{Rules, literal};
use super::{Calls, Demands, Tool};
use crate::ToolSyntax;
use crate::channels::{CHANNEL, TO_FUNCTION};
use crate::tool_calls::schema::{Bare, Fields, has_only, python_words, resolve};
use crate::tool_calls::syntax::{ARGUMENTS, CALL_ID, FUNCTION, KEY, PARAMETER, TOOL_CALL, VALUE, is_in_words};
use crate::tool_calls::{PYTHON_TAG, gemma};

/// Of one tool's schema, so many parts at most are written in Gemma's own way, and only so deep. The rest are JSON.
const GEMMA_PARTS: usize = 1000;
const GEMMA_DEPTH: usize = 6;

/// A whole answer: the calls, and any text that may stand around them.
pub fn calls(rules: &mut Rules, syntax: ToolSyntax, names_first: bool, demands: &Demands) -> Result<String, String> {
    let more = |rest: String| if demands.calls == Calls::One { String::new() } else { format!("({rest})*") };
    let close = syntax.close().map_or(String::new(), |tag| format!("WS? {}", literal(tag)));
    let body = match syntax {
        _ if names_first => {
            let each = demands.tools.iter().map(|tool| named(rules, syntax, tool)).collect::<Result<Vec<_>, _>>()?;
            rules.rule(&each.join(" | "))
        }
        ToolSyntax::Qwen | ToolSyntax::Llama3 => format!("{} {close}", object(rules, &demands.tools)),
        _ => {
            let call = object(rules, &demands.tools);
            format!(r#""[" WS? {call} {} WS? "]" {close}"#, more(format!(r#"WS? "," WS? {call}"#)))
        }
    };
    let Some(open) = syntax.open() else {
        let tag = literal(PYTHON_TAG);
        let calls = format!(r#"WS? ({tag} WS?)? {body} {} WS?"#, more(format!(r#"WS? ";" WS? {body}"#)));
        let text = rules.terminal(&format!(r#"ANY & ~(/\s*/ ("{{" | {tag}) ANY)"#));
        return Ok(if demands.allows_text() { format!("{calls} | {text}") } else { calls });
    };
    if demands.allows_text() {
        return Ok(format!("({} WS? {body})* ANY", rules.text_through(open)));
    }
    let call = rules.rule(&format!("WS? {} WS? {body}", literal(open)));
    Ok(format!("{call} {} WS?", more(call.clone())))
}

/// A message of gpt-oss's to a function.
pub fn addressed(rules: &mut Rules, tool: &Tool, header_end: &str) -> Result<String, String> {
    let to = literal(&format!(" {TO_FUNCTION}{}", word(&tool.name)?));
    let channel = format!(r#"{} ("commentary" | "analysis")"#, literal(CHANNEL));
    // The name must not run into the `json` that may follow it.
    let end = format!(r#"(({header_end}) & ~("json" ANY))"#);
    let header = rules.terminal(&format!("({to} {channel} | {channel} {to}) {end}"));
    Ok(format!("{header} WS? {} WS?", arguments(rules, tool)))
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(is_in_words)
}

fn word(name: &str) -> Result<&str, String> {
    let why = || format!("this model cannot call {name:?}; use only letters, digits and _-.:/ in a tool's name");
    is_word(name).then_some(name).ok_or_else(why)
}

/// As a JSON object.
fn arguments(rules: &mut Rules, tool: &Tool) -> String {
    let any = json!({"type": "object"});
    let schema = tool.schema.as_ref().unwrap_or(&any);
    rules.json(schema, schema)
}

/// `{"name": …, "arguments": …}` for any of these tools.
fn object(rules: &mut Rules, tools: &[Tool]) -> String {
    let quoted = |text: &str| literal(&Value::from(text).to_string());
    let key = format!("({} | {})", quoted("arguments"), quoted("parameters"));
    let rest =
        |tool: &Tool| format!(r#"{} WS? "," WS? {key} WS? ":" WS? {}"#, quoted(&tool.name), arguments(rules, tool));
    let each: Vec<_> = tools.iter().map(rest).collect();
    rules.rule(&format!(r#""{{" WS? {} WS? ":" WS? ({}) WS? "}}""#, quoted("name"), each.join(" | ")))
}

/// A call that starts with its name, up to the end of its closing tag.
fn named(rules: &mut Rules, syntax: ToolSyntax, tool: &Tool) -> Result<String, String> {
    let (name, close) = (word(&tool.name)?, syntax.close().unwrap_or_default());
    let head = literal(&match syntax {
        ToolSyntax::Qwen => format!("{}{name}>", FUNCTION[0]),
        ToolSyntax::Gemma => format!("{}{name}", gemma::CALL),
        _ => name.into(),
    });
    Ok(match (syntax, &tool.schema) {
        (ToolSyntax::Mistral, _) => {
            let id = format!("({} /[a-zA-Z0-9]{{1,32}}/)?", literal(CALL_ID));
            format!("{head} {id} {} WS? {}", literal(ARGUMENTS), arguments(rules, tool))
        }
        (ToolSyntax::Gemma, None) => format!(r#"{head} "{{" {}"#, rules.text_through(close)),
        (ToolSyntax::Gemma, Some(root)) => {
            let value = Gemma { rules, root, parts: GEMMA_PARTS }.value(root, 0);
            format!("{head} {value} WS? {}", literal(close))
        }
        (ToolSyntax::Glm, None) => {
            format!("{head} WS? ({} | {} {})", literal(close), literal(KEY[0]), rules.text_through(close))
        }
        (_, None) => format!("{head} {}", rules.text_through(close)),
        (_, Some(root)) => match elements(rules, syntax, root) {
            Some(elements) => format!("{head} {elements} WS? {}", literal(TOOL_CALL[1])),
            None => format!("{} WS? {}", object(rules, std::slice::from_ref(tool)), literal(TOOL_CALL[1])),
        },
    })
}

/// Each property whose key can stand bare, and whether it is required. `None` unless all can.
fn properties<'a>(schema: &'a Value, root: &'a Value) -> Option<Vec<(&'a str, &'a Value, bool)>> {
    let Fields { properties, required } = Fields::of(schema, root)?;
    let entry = |(key, schema): (&'a String, &'a Value)| {
        let is_bare = is_word(key) && !key.contains(':') && schema.is_object();
        is_bare.then(|| (key.as_str(), schema, required.iter().any(|listed| listed == key)))
    };
    properties.into_iter().flatten().map(entry).collect()
}

/// Qwen's or GLM's element for each argument, in the schema's order. `None` if that cannot express the schema.
fn elements(rules: &mut Rules, syntax: ToolSyntax, root: &Value) -> Option<String> {
    let (is_qwen, mut all) = (syntax == ToolSyntax::Qwen, Vec::new());
    for (key, schema, is_required) in properties(root, root)? {
        let (open, close) = match is_qwen {
            true => (literal(&format!("{}{key}>", PARAMETER[0])), PARAMETER[1]),
            false => (format!("{} WS? {}", literal(&[KEY[0], key, KEY[1]].concat()), literal(VALUE[0])), VALUE[1]),
        };
        let value = match Bare::of(schema, root) {
            Some(bare) => bare_through(rules, &bare, is_qwen, close),
            None => format!("WS? {} WS? {}", json_or_python(rules, schema, root), literal(close)),
        };
        all.push(format!("(WS? {open} {value}){}", if is_required { "" } else { "?" }));
    }
    all.extend(is_qwen.then(|| format!("WS? {}", literal(FUNCTION[1]))));
    Some(all.join(" "))
}

fn json_or_python(rules: &mut Rules, schema: &Value, root: &Value) -> String {
    let choices: Vec<_> =
        python_words(schema, root).into_iter().map(literal).chain([rules.json(schema, root)]).collect();
    rules.rule(&choices.join(" | "))
}

/// A bare string, or `null` if it may be that, and then its closing tag. Qwen puts it on lines of its own.
fn bare_through(rules: &mut Rules, bare: &Bare, on_lines: bool, close: &str) -> String {
    let null = if bare.may_be_null { r#" | "null" | "None""# } else { "" };
    let (text, newline) = match (&bare.listed, bare.length) {
        (Some(listed), _) => (Vec::from_iter(listed.iter().map(|text| literal(text))).join(" | "), r#""\n"?"#),
        (None, (0, None)) => return rules.text_through(close),
        (None, (least, most)) => {
            let most = most.map_or(String::new(), |most| most.to_string());
            (format!("/(?s:.){{{least},{most}}}/ & ~(ANY {} ANY)", literal(close)), r#""\n""#)
        }
    };
    let newline = if on_lines { newline } else { "" };
    rules.lazy(&format!("{newline} ({text}{null}) {newline} {}", literal(close)))
}

struct Gemma<'a> {
    rules: &'a mut Rules,
    root: &'a Value,
    /// How many more may be written in its own way.
    parts: usize,
}

impl Gemma<'_> {
    fn value(&mut self, schema: &Value, depth: usize) -> String {
        self.parts = self.parts.saturating_sub(1);
        let own = (self.parts > 0 && depth < GEMMA_DEPTH).then(|| self.own(resolve(schema, self.root), depth + 1));
        match own.flatten() {
            Some(own) => self.rules.rule(&own),
            None => json_or_python(self.rules, schema, self.root),
        }
    }

    fn own(&mut self, schema: &Value, depth: usize) -> Option<String> {
        if let Some(bare) = Bare::of(schema, self.root) {
            let null = if bare.may_be_null { r#" | "null" | "None""# } else { "" };
            let rest = bare_through(self.rules, &Bare { may_be_null: false, ..bare }, false, gemma::QUOTE);
            return Some(format!("{} {rest}{null}", literal(gemma::QUOTE)));
        }
        if schema["type"] == "array" && schema["items"].is_object() && has_only(schema, &["type", "items"]) {
            let item = self.value(&schema["items"], depth);
            return Some(format!(r#""[" (WS? {item} (WS? "," WS? {item})*)? WS? "]""#));
        }
        // Its template shows keys sorted.
        let mut all = properties(schema, self.root)?;
        all.sort_by_key(|(key, ..)| key.to_lowercase());
        let field = |(key, schema, is_required): (&str, &Value, bool)| {
            let field = format!("WS? {} WS? {}", literal(&format!("{key}:")), self.value(schema, depth));
            (self.rules.rule(&field), is_required)
        };
        let fields: Vec<_> = all.into_iter().map(field).collect();
        let later = |(field, is_required): &(String, bool)| {
            format!(r#" (WS? "," {field}){}"#, if *is_required { "" } else { "?" })
        };
        let first_required = fields.iter().position(|(_, is_required)| *is_required);
        let from = |first: usize| fields[first].0.clone() + &fields[first + 1..].iter().map(later).collect::<String>();
        let mut choices: Vec<_> = (0..first_required.map_or(fields.len(), |first| first + 1)).map(from).collect();
        choices.extend(first_required.is_none().then(|| r#""""#.into()));
        Some(format!(r#""{{" ({}) WS? "}}""#, choices.join(" | ")))
    }
}
