//! Gives an argument that was written as bare text the type that its function declares.

use serde_json::Value;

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
        // Templates show earlier calls as Python prints them, and models follow.
        "True" => true.into(),
        "False" => false.into(),
        json => serde_json::from_str(json).unwrap_or_else(|_| text.into()),
    }
}
