//! Gemma 4's calls. Their arguments are like JSON, but keys are bare, and strings stand unescaped between two tags.
//! Plain JSON is read too, at any depth.

use serde_json::{Map, Value};

use super::ToolCall;
use super::schema::literal;
use super::syntax::{self, Miss, Parsed, expect, json, word};

pub const QUOTE: &str = "<|\"|>";
pub const CALL: &str = "call:";
const MAX_DEPTH: usize = 100;

pub(super) fn call(text: &str) -> Parsed<'_, ToolCall> {
    let (name, rest) = word(expect(text, CALL)?)?;
    expect(rest.trim_start(), "{")?;
    let (arguments, after) = value(rest, 0)?;
    Ok((syntax::call(name, arguments), after))
}

fn value(text: &str, depth: usize) -> Parsed<'_, Value> {
    let text = text.trim_start();
    match text.chars().next().ok_or(Miss::CutShort)? {
        _ if depth > MAX_DEPTH => Err(Miss::NoCall),
        '<' | '"' => string(text),
        '{' => {
            let (fields, after) = list(&text[1..], "}", |text| {
                let (key, rest) = key(text)?;
                let (value, after) = value(expect(rest.trim_start(), ":")?, depth + 1)?;
                Ok(((key, value), after))
            })?;
            Ok((Map::from_iter(fields).into(), after))
        }
        '[' => list(&text[1..], "]", |text| value(text, depth + 1)).map(|(items, after)| (items.into(), after)),
        _ => {
            let end = text.find(|next: char| next.is_whitespace() || ",]}<".contains(next)).ok_or(Miss::CutShort)?;
            Ok((literal(&text[..end]).ok_or(Miss::NoCall)?, &text[end..]))
        }
    }
}

fn string(text: &str) -> Parsed<'_, Value> {
    if text.starts_with('"') {
        return json(text, "");
    }
    let (string, after) = expect(text, QUOTE)?.split_once(QUOTE).ok_or(Miss::CutShort)?;
    Ok((string.into(), after))
}

fn key(text: &str) -> Parsed<'_, String> {
    if text.starts_with(['<', '"']) {
        return string(text).map(|(key, after)| (key.as_str().unwrap_or_default().into(), after));
    }
    let end = text.find([':', '{', '}', ',', '<']).ok_or(Miss::CutShort)?;
    Ok((text[..end].trim_end().into(), &text[end..]))
}

/// Items with commas between them, up to a closing bracket.
fn list<'a, T>(mut text: &'a str, close: &str, item: impl Fn(&'a str) -> Parsed<'a, T>) -> Parsed<'a, Vec<T>> {
    let mut items = Vec::new();
    loop {
        match expect(text.trim_start(), close) {
            Err(Miss::NoCall) => {}
            end => return Ok((items, end?)),
        }
        let start = if items.is_empty() { text } else { expect(text.trim_start(), ",")? };
        let (next, after) = item(start.trim_start())?;
        items.push(next);
        text = after;
    }
}
