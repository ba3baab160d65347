//! Sets minijinja up to behave like the Jinja environment of transformers.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::json;

/// Instructions per rendering. Real templates take some hundreds per message.
const FUEL: u64 = 10_000_000;

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&string(value))?));
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", json::tojson);
    environment.add_filter("trim", trim);
    environment.add_filter("string", string);
    // minijinja iterates over none, and does not call strings and maps sequences.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
    Ok(environment)
}

/// Normalises line ends as Jinja does. The `generation` tag of transformers, which only marks text for training,
/// becomes a condition that always holds, so the white space around it is treated alike.
pub fn prepare(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let retag = |part: &str| match part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' '])) {
        Some("generation") => part.replacen("generation", "if true", 1),
        Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
        _ => part.to_owned(),
    };
    source.split("{%").map(retag).collect::<Vec<_>>().join("{%")
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("{format:?} is not a time format")))?;
    Ok(text)
}

/// minijinja never writes a float with an exponent.
fn string(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(number) if value.is_number() && !value.is_integer() => json::float(number),
        _ => value.to_string(),
    }
}

/// Python counts the four ASCII separators as white space too.
fn trim(value: &Value, characters: Option<&str>) -> String {
    let is_space = |character: char| character.is_whitespace() || ('\x1C'..='\x1F').contains(&character);
    let goes = |character| characters.map_or_else(|| is_space(character), |listed| listed.contains(character));
    value.to_string().trim_matches(goes).to_owned()
}
