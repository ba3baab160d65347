//! Other places for system messages, for templates that take only one, or none.
//!
//! Agents send several, and some in the middle of a conversation. Many templates refuse those, or drop them in silence.

use serde_json::{Value, json};

const GAP: &str = "\n\n";

pub fn is_system(message: &Value) -> bool {
    message["role"] == "system" || message["role"] == "developer"
}

fn text(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// Whether a system message stands anywhere but first.
pub fn is_irregular(messages: &[Value]) -> bool {
    messages.iter().skip(1).any(is_system)
}

/// Whether every system message's text is in a prompt.
pub fn all_reach(messages: &[Value], prompt: &str) -> bool {
    messages.iter().filter(|message| is_system(message)).all(|message| prompt.contains(text(message).trim()))
}

/// Joins the leading system messages into one. A later one becomes the user's, so that the prompt's start stays as it was.
pub fn only_first(messages: &[Value]) -> Vec<Value> {
    let (leading, rest) = messages.split_at(messages.iter().take_while(|message| is_system(message)).count());
    let joined = leading.iter().map(text).collect::<Vec<_>>().join(GAP);
    let first = (!leading.is_empty()).then(|| json!({"role": "system", "content": joined}));
    first.into_iter().chain(none(rest)).collect()
}

/// Makes every system message the user's. It joins a user's message next to it, since many templates want turns to
/// alternate.
pub fn none(messages: &[Value]) -> Vec<Value> {
    let (mut arranged, mut after_system) = (Vec::<Value>::new(), false);
    for message in messages {
        let joins = is_system(message) || (after_system && message["role"] == "user");
        match arranged.last_mut() {
            Some(last) if joins && last["role"] == "user" => {
                last["content"] = [text(last), text(message)].join(GAP).into()
            }
            _ if is_system(message) => arranged.push(json!({"role": "user", "content": text(message)})),
            _ => arranged.push(message.clone()),
        }
        after_system = is_system(message);
    }
    arranged
}
