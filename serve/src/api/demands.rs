//! The parameters that hold an answer to a schema or force a call, which each API spells a little differently.

use serde_json::{Value, json};

use super::fields::Fields;
use crate::request::{CallRules, Format};

/// Reads `{"type": …}`. The schema stands beside the type, or in an object named `json_schema`.
pub fn format(fields: &mut Fields, parameter: &'static str, given: Option<Value>) -> Option<Format> {
    let given = given.filter(|given| !given.is_null() && given["type"] != "text")?;
    let schema = [&given["json_schema"]["schema"], &given["schema"]].into_iter().find(|schema| !schema.is_null());
    let schema = match (given["type"].as_str(), schema) {
        (Some("json_object"), None) => Ok(json!({"type": "object"})),
        (Some("json_object" | "json_schema"), Some(schema @ (Value::Object(_) | Value::Bool(_)))) => Ok(schema.clone()),
        _ => Err(r#"needs a format of the type "text" or "json_object", or of "json_schema" with a `schema`"#),
    };
    Some(Format { schema: fields.check(parameter, schema)?, parameter })
}

/// Reads OpenAI's `tool_choice` and `parallel_tool_calls`. With `"none"`, no tools are left.
pub fn openai_calls(fields: &mut Fields, tools: &mut Vec<Value>, strict: Vec<String>) -> CallRules {
    let just_one = fields.flag("parallel_tool_calls") == Some(false);
    let (choice, usual) =
        (fields.take("tool_choice", "anything"), CallRules { strict, just_one, ..CallRules::default() });
    let choice: Value = choice.unwrap_or("auto".into());
    let allowed = choice.get("allowed_tools").unwrap_or(&choice);
    let name = |tool: &Value| {
        let name = tool.get("function").unwrap_or(tool)["name"].as_str()?;
        Some(full_name(tool["namespace"].as_str(), name))
    };
    let rules = match (choice.as_str(), choice["type"].as_str(), allowed["mode"].as_str()) {
        (Some(word @ ("auto" | "none" | "required")), ..) => Some(CallRules { is_forced: word == "required", ..usual }),
        (_, Some("function"), _) => name(&choice).map(|name| one_call(name, usual)),
        (_, Some("allowed_tools"), Some(mode @ ("auto" | "required"))) => {
            let only = allowed["tools"].as_array().and_then(|tools| tools.iter().map(name).collect());
            only.map(|only| CallRules { only: Some(only), is_forced: mode == "required", ..usual })
        }
        _ => None,
    };
    if choice == "none" {
        tools.clear();
    }
    let rules = rules.ok_or(r#"must be "auto", "none" or "required", or name a function or the allowed tools"#);
    checked(fields, tools, rules)
}

/// Reads Anthropic's `tool_choice`, likewise.
pub fn anthropic_calls(fields: &mut Fields, tools: &mut Vec<Value>, strict: Vec<String>) -> CallRules {
    let choice: Value = fields.take("tool_choice", "anything").unwrap_or(json!({"type": "auto"}));
    let usual = CallRules { strict, just_one: choice["disable_parallel_tool_use"] == true, ..CallRules::default() };
    let rules = match (choice["type"].as_str(), choice["name"].as_str()) {
        (Some(kind @ ("auto" | "none" | "any")), _) => Ok(CallRules { is_forced: kind == "any", ..usual }),
        (Some("tool"), Some(name)) => Ok(one_call(name.into(), usual)),
        _ => Err(r#"must be of the type "auto", "none" or "any", or of "tool" with a name"#),
    };
    if choice["type"] == "none" {
        tools.clear();
    }
    checked(fields, tools, rules)
}

fn one_call(name: String, usual: CallRules) -> CallRules {
    CallRules { only: Some(vec![name]), is_forced: true, just_one: true, ..usual }
}

fn checked(fields: &mut Fields, tools: &[Value], rules: Result<CallRules, &str>) -> CallRules {
    let rules = fields.check("tool_choice", rules).unwrap_or_default();
    let is_offered = |name: &&String| tools.iter().any(|tool| tool["function"]["name"] == **name);
    match rules.only.iter().flatten().find(|name| !is_offered(name)) {
        Some(name) => fields.fault("tool_choice", format_args!("names {name:?}, which is not among the `tools`")),
        None if rules.only.as_ref().is_some_and(Vec::is_empty) => fields.fault("tool_choice", "allows no tool"),
        None if rules.is_forced && tools.is_empty() => {
            fields.fault("tool_choice", "forces a call, and there are no `tools`")
        }
        None => {}
    }
    rules
}

/// The names of those of these functions that are strict.
pub fn strict_names<'a>(functions: impl Iterator<Item = &'a Value>) -> Vec<String> {
    let strict = functions.filter(|function| function["strict"] == true);
    strict.filter_map(|function| Some(function["name"].as_str()?.into())).collect()
}

/// What the model calls a function, which may be in a namespace.
pub fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}__{name}"))
}
