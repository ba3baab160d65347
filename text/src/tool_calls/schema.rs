//! Gives an argument that was written as bare text the type that its function declares.
//!
//! Under a grammar, the parser and the grammar both go by [`Fields`] and [`Bare`]. Those know only the plainest schemas, and
//! any other value is written as JSON.

use serde_json::{Map, Value};

/// Keywords that allow or forbid no value.
const REMARKS: [&str; 13] = [
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "discriminator",
    "$comment",
    "$schema",
    "$id",
    "$defs",
    "definitions",
];
const MAX_FIELDS: usize = 128;
/// References may go round in a circle.
const MAX_REFERENCES: usize = 16;

/// Whether a schema has no keywords but these, and remarks.
pub fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    let is_known = |key: &String| keywords.contains(&key.as_str()) || REMARKS.contains(&key.as_str());
    schema.as_object().is_some_and(|schema| schema.keys().all(is_known))
}

/// What a schema stands for, if it is nothing but a reference.
pub fn resolve<'a>(mut schema: &'a Value, root: &'a Value) -> &'a Value {
    for _ in 0..MAX_REFERENCES {
        let reference = schema["$ref"].as_str().filter(|_| has_only(schema, &["$ref"]));
        let Some(target) = reference.and_then(|target| root.pointer(target.strip_prefix('#')?)) else { break };
        schema = target;
    }
    schema
}

/// An object that lists its properties, and asks nothing else.
pub struct Fields<'a> {
    pub properties: Option<&'a Map<String, Value>>,
    pub required: &'a [Value],
}

impl<'a> Fields<'a> {
    pub fn of(schema: &'a Value, root: &'a Value) -> Option<Fields<'a>> {
        let schema = resolve(schema, root);
        let properties = schema["properties"].as_object();
        let required = schema.get("required").map_or(Some(&[][..]), |list| Some(list.as_array()?.as_slice()))?;
        let is_listed = |key: &Value| key.as_str().zip(properties).is_some_and(|(key, all)| all.contains_key(key));
        let is_plain = has_only(schema, &["type", "properties", "required", "additionalProperties"])
            && schema["type"] == "object"
            && schema.get("additionalProperties").map_or(properties.is_some(), |others| others == false)
            && properties.is_none_or(|all| all.len() <= MAX_FIELDS)
            && required.iter().all(is_listed);
        is_plain.then_some(Fields { properties, required })
    }
}

/// A string that is written without quotes or escapes.
pub struct Bare<'a> {
    /// If there are only these.
    pub listed: Option<Vec<&'a str>>,
    /// The fewest and the most characters.
    pub length: (u64, Option<u64>),
    pub may_be_null: bool,
}

impl<'a> Bare<'a> {
    pub fn of(schema: &'a Value, root: &'a Value) -> Option<Bare<'a>> {
        let schema = resolve(schema, root);
        let is_null = |schema: &Value| schema["type"] == "null" && has_only(schema, &["type"]);
        match schema["anyOf"].as_array().filter(|_| has_only(schema, &["anyOf"])).map(Vec::as_slice) {
            Some([other, null] | [null, other]) if is_null(null) => {
                Some(Bare { may_be_null: true, ..Bare::of_one(resolve(other, root))? })
            }
            _ => Bare::of_one(schema),
        }
    }

    fn of_one(schema: &'a Value) -> Option<Bare<'a>> {
        let types = schema.get("type").map(|given| given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice));
        let has = |name: &str| types.is_none_or(|types| types.iter().any(|given| given == name));
        let listed = match schema.get("const") {
            Some(one) if has_only(schema, &["type", "const"]) => Some(std::slice::from_ref(one)),
            _ => schema["enum"].as_array().filter(|_| has_only(schema, &["type", "enum"])).map(Vec::as_slice),
        };
        if let Some(listed) = listed {
            // Tags and the newlines beside them could not be told from the string's own.
            let is_plain = |text: &&str| !text.contains(['<', '\n']);
            let texts = listed.iter().filter(|value| !value.is_null()).map(|value| value.as_str().filter(is_plain));
            let texts = texts.collect::<Option<Vec<_>>>().filter(|texts| !texts.is_empty() && has("string"))?;
            let may_be_null = has("null") && texts.len() < listed.len();
            return Some(Bare { listed: Some(texts), length: (0, None), may_be_null });
        }
        let limit = |name| schema.get(name).map_or(Some(None), |limit| limit.as_u64().map(Some));
        let (least, most) = (limit("minLength")?.unwrap_or(0), limit("maxLength")?);
        let is_plain = has_only(schema, &["type", "minLength", "maxLength"])
            && types?.iter().all(|given| given == "string" || given == "null")
            && has("string")
            && (least..=u64::from(u16::MAX)).contains(&most.unwrap_or(least));
        is_plain.then_some(Bare { listed: None, length: (least, most), may_be_null: has("null") })
    }

    pub fn read(&self, text: &str) -> Value {
        let is_listed = self.listed.as_ref().is_some_and(|listed| listed.contains(&text));
        if self.may_be_null && !is_listed && ["null", "None"].contains(&text) { Value::Null } else { text.into() }
    }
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

/// Strings are not quoted, so only the function's schema tells `"7"` from `7`.
pub fn typed(text: &str, parameters: &Value, key: &str) -> Value {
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
        other => literal(other).unwrap_or_else(|| text.into()),
    }
}

/// Templates show earlier calls as Python prints them, and models follow. Each word comes with its type and its value.
const PYTHON: [(&str, &str, Value); 3] =
    [("None", "null", Value::Null), ("True", "boolean", Value::Bool(true)), ("False", "boolean", Value::Bool(false))];

/// Those of Python's words whose values a schema plainly allows.
pub fn python_words(schema: &Value, root: &Value) -> Vec<&'static str> {
    let schema = resolve(schema, root);
    let choices = schema["anyOf"].as_array().filter(|_| has_only(schema, &["anyOf"]));
    let choices = choices.map_or(std::slice::from_ref(schema), Vec::as_slice).iter();
    let types: Vec<_> = (choices.filter(|choice| has_only(choice, &["type"])).map(|choice| &choice["type"]))
        .flat_map(|given| given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice))
        .collect();
    PYTHON.into_iter().filter(|(_, kind, _)| types.iter().any(|given| given == kind)).map(|(word, ..)| word).collect()
}

/// JSON, or one of those words.
pub fn literal(text: &str) -> Option<Value> {
    let python = PYTHON.into_iter().find(|(word, ..)| *word == text.trim());
    python.map(|(.., value)| value).or_else(|| serde_json::from_str(text).ok())
}
