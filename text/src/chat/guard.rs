//! Keeps special-token text in a user's message from becoming a special token.
//!
//! A template may trim, quote or move a message, so the places to protect have to travel with the text. A mark goes in
//! after the first character of each, and comes out after rendering. Other text reaches the template unchanged.

use std::ops::Range;

use serde_json::{Map, Value};

use crate::special::Specials;

/// A noncharacter, which Unicode reserves for such private use. One that is really in the text is doubled.
pub const MARK: char = '\u{FDD0}';

/// Roles whose text may hold special tokens, as an earlier reply holds `<think>`.
const TRUSTED: [&str; 3] = ["system", "developer", "assistant"];

pub fn mark(context: &mut Map<String, Value>, specials: &Specials) {
    let none = Specials::default();
    for (name, value) in context {
        match value {
            Value::Array(messages) if name == "messages" => {
                for message in messages {
                    let trusted = TRUSTED.iter().any(|role| message["role"] == *role);
                    mark_value(message, if trusted { &none } else { specials });
                }
            }
            _ => mark_value(value, &none),
        }
    }
}

fn mark_value(value: &mut Value, specials: &Specials) {
    match value {
        Value::String(text) => *text = mark_text(text, specials),
        Value::Array(items) => items.iter_mut().for_each(|item| mark_value(item, specials)),
        Value::Object(fields) => {
            for (key, mut field) in std::mem::take(fields) {
                mark_value(&mut field, specials);
                fields.insert(mark_text(&key, specials), field);
            }
        }
        _ => {}
    }
}

fn mark_text(text: &str, specials: &Specials) -> String {
    let mut starts = specials.starts(text).into_iter().peekable();
    let mut marked = String::with_capacity(text.len());
    for (at, character) in text.char_indices() {
        marked.push(character);
        if starts.next_if_eq(&at).is_some() || character == MARK {
            marked.push(MARK);
        }
    }
    marked
}

/// The text without marks, and the last byte before each.
pub fn unmark(marked: &str) -> (String, Vec<Range<usize>>) {
    let (mut text, mut literal) = (String::with_capacity(marked.len()), Vec::new());
    let mut characters = marked.chars().peekable();
    while let Some(character) = characters.next() {
        if character != MARK || characters.next_if_eq(&MARK).is_some() {
            text.push(character);
        } else {
            literal.push(text.len().saturating_sub(1)..text.len());
        }
    }
    (text, literal)
}
