//! Gathers a grammar's rules, each under a name of its own.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value, json};

const WHITE_SPACE: &str = r"[\x20\x0A\x0D\x09]{1,20}";
/// Schemas that are referred to are copied for each use.
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Rules {
    text: String,
    /// Of each definition so far.
    names: HashMap<String, String>,
}

pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7F', r"\u007f")
}

impl Rules {
    fn define(&mut self, prefix: &str, options: &str, body: &str) -> String {
        let (name, text) = (format!("{prefix}{}", self.names.len()), &mut self.text);
        let define = || {
            _ = writeln!(text, "{name}{options}: {body}");
            name
        };
        self.names.entry(format!("{prefix}{options}{body}")).or_insert_with(define).clone()
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.define("r", "", body)
    }

    pub fn terminal(&mut self, body: &str) -> String {
        self.define("T", "", body)
    }

    /// A terminal that ends as soon as it can, whatever else could go on.
    pub fn lazy(&mut self, body: &str) -> String {
        let terminal = self.terminal(body);
        self.define("r", "[lazy]", &terminal)
    }

    /// Any text, and then this tag where it first comes.
    pub fn text_through(&mut self, tag: &str) -> String {
        self.lazy(&format!("ANY {}", literal(tag)))
    }

    /// JSON that is valid under a schema, whose references lead into `root`.
    pub fn json(&mut self, schema: &Value, root: &Value) -> String {
        if self.text.len() > MAX_BYTES {
            return "ANY".into();
        }
        let mut own = schema.clone();
        if !std::ptr::eq(schema, root) && move_references(&mut own) {
            let mut root = root.clone();
            move_references(&mut root);
            own = json!({"allOf": [own], "$defs": {"root": root}});
        }
        if !own.is_object() {
            own = json!({"allOf": [own]});
        }
        // This also replaces any options of the schema's own, which could loosen it.
        own["x-guidance"] = json!({"whitespace_pattern": WHITE_SPACE});
        self.rule(&format!("%json {own}"))
    }

    pub fn finish(self, start: &str) -> Result<String, String> {
        let is_small = self.text.len() <= MAX_BYTES;
        let whole = || format!("start: {start}\nWS: /{WHITE_SPACE}/\nANY: /(?s:.*)/\n{}", self.text);
        is_small.then(whole).ok_or_else(|| "the schemas are too large".into())
    }
}

/// Makes a schema's references lead into a copy of its root at `#/$defs/root`. Returns whether it has any.
fn move_references(schema: &mut Value) -> bool {
    let any =
        |schemas: &mut dyn Iterator<Item = &mut Value>| schemas.fold(false, |any, next| move_references(next) | any);
    let keywords = match schema {
        Value::Array(schemas) => return any(&mut schemas.iter_mut()),
        Value::Object(keywords) => keywords,
        _ => return false,
    };
    let mut found = false;
    for (keyword, value) in keywords {
        found |= match (keyword.as_str(), value) {
            ("const" | "enum" | "default" | "examples", _) => false,
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(all)) => {
                any(&mut all.values_mut())
            }
            ("$ref", Value::String(target)) if target.starts_with('#') => {
                *target = format!("#/$defs/root{}", target[1..].trim_end_matches('/'));
                true
            }
            (_, other) => move_references(other),
        };
    }
    found
}
