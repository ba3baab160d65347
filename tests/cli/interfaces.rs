//! What other programs rely on: the shapes of the JSON, and the exit statuses.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::files::small;
use crate::support::Sandbox;

fn collect(value: &Value, path: String, types: &mut BTreeMap<String, BTreeSet<&str>>) {
    let name = match value {
        Value::Object(fields) => {
            return fields.iter().for_each(|(key, field)| collect(field, format!("{path}.{key}"), types));
        }
        Value::Array(items) if !items.is_empty() => {
            return items.iter().for_each(|item| collect(item, format!("{path}[]"), types));
        }
        Value::Array(_) => "empty array",
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "float",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
    };
    types.entry(path).or_default().insert(name);
}

/// A line for each field, with the types that it takes.
fn shape(value: &Value) -> String {
    let mut types = BTreeMap::new();
    collect(value, String::new(), &mut types);
    types.into_iter().map(|(path, names)| format!("{path}: {}\n", Vec::from_iter(names).join(" or "))).collect()
}

#[test]
fn the_shapes_of_the_json() {
    let sandbox = Sandbox::with_model(&small("qwen35-f32"));
    insta::assert_snapshot!("report_json", shape(&sandbox.json("report model.gguf")));
    insta::assert_snapshot!("run_json", shape(&sandbox.json("run model.gguf -p a -n 2 --ignore-eos")));
}

#[test]
fn wrong_usage_exits_with_2() {
    let sandbox = Sandbox::new();
    for arguments in [
        "",
        "compile m",
        "compile m -o p --ctx 0",
        "compile m -o p --ctx 8q",
        "compile m -o p --cores 121",
        "report m --target p300",
        "report m --json --html page",
        "run m",
        "run m -p a --ids 1",
        "run m -p a --device gpu",
        "dump m --after nothing",
    ] {
        let output = sandbox.output(arguments);
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "vttc {arguments}");
    }
}
