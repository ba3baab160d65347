//! A request's bytes to what it asks for. Nothing here knows the model, the clock or the network.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use vttc_runtime::{MAX_TOP_LOGPROBS, Sampling};
use vttc_text::Conversation;

use crate::error::ApiError;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
/// OpenAI's default for `/v1/completions`.
const COMPLETION_TOKENS: usize = 16;
const SHOWN_FAULTS: usize = 20;
/// Parameters that cannot change the answer. There is one model, whatever a client calls it.
const IGNORED: [&str; 9] = [
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Chat,
    Completions,
}

pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    Chat { conversation: Conversation, parallel_calls: bool },
}

/// How the answer is to be written.
#[derive(Clone, Copy)]
pub struct Form {
    pub route: Route,
    pub stream: bool,
    /// Whether a stream ends with the counts of tokens.
    pub usage: bool,
    pub logprobs: bool,
}

pub struct Request {
    pub prompt: Prompt,
    pub max_tokens: usize,
    pub stops: Vec<String>,
    pub ignore_eos: bool,
    /// All but the seed.
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub form: Form,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum TextOrIds {
    Text(String),
    Ids(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// Names every parameter that is wrong, unknown or not supported.
pub fn parse(route: Route, body: &[u8]) -> Result<Request, ApiError> {
    let mut unread: Map<String, Value> = serde_json::from_slice(body)
        .map_err(|error| ApiError::invalid(None, format_args!("the body is not a JSON object: {error}")))?;
    unread.retain(|name, value| !value.is_null() && !IGNORED.contains(&name.as_str()));
    let mut fields = Fields { unread, faults: Vec::new() };

    let max_tokens = fields.token_limit("max_tokens");
    let (prompt, max_tokens, top_logprobs) = match route {
        Route::Chat => {
            let max_tokens = fields.token_limit("max_completion_tokens").or(max_tokens);
            (fields.chat(), max_tokens.unwrap_or(usize::MAX), fields.chat_logprobs())
        }
        Route::Completions => (fields.prompt(), max_tokens.unwrap_or(COMPLETION_TOKENS), fields.top_count("logprobs")),
    };
    let stream_options = fields.take::<StreamOptions>("stream_options", "an object with a boolean include_usage");
    let form = Form {
        route,
        stream: fields.flag("stream").unwrap_or(false),
        usage: stream_options.and_then(|options| options.include_usage).unwrap_or(false),
        logprobs: top_logprobs.is_some(),
    };
    let seed = fields.take("seed", "a 64-bit integer").map(|seed| match seed {
        Seed::Unsigned(seed) => seed,
        Seed::Signed(seed) => seed.cast_unsigned(),
    });
    let sampling = Sampling { top_logprobs: top_logprobs.unwrap_or(0), ..fields.sampling() };
    let (stops, ignore_eos) = (fields.stops(), fields.flag("ignore_eos").unwrap_or(false));
    fields.refuse_the_rest();
    match prompt {
        Some(prompt) if fields.faults.is_empty() => {
            Ok(Request { prompt, max_tokens, stops, ignore_eos, sampling, seed, form })
        }
        _ => Err(fields.into_error()),
    }
}

struct Fields {
    unread: Map<String, Value>,
    /// Each a parameter, and a sentence about it.
    faults: Vec<(String, String)>,
}

impl Fields {
    fn fault(&mut self, name: &str, what: impl std::fmt::Display) {
        self.faults.push((name.into(), format!("`{name}` {what}")));
    }

    fn take_if<T: DeserializeOwned>(&mut self, name: &str, expected: &str, fits: impl Fn(&T) -> bool) -> Option<T> {
        let value = serde_json::from_value(self.unread.shift_remove(name)?).ok().filter(fits);
        if value.is_none() {
            self.fault(name, format_args!("must be {expected}"));
        }
        value
    }

    fn take<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Option<T> {
        self.take_if(name, expected, |_| true)
    }

    fn require(&mut self, name: &str) {
        if !self.unread.contains_key(name) {
            self.fault(name, "is missing");
        }
    }

    fn flag(&mut self, name: &str) -> Option<bool> {
        self.take(name, "true or false")
    }

    fn number(&mut self, name: &str, low: f32, high: f32) -> Option<f32> {
        self.take_if(name, &format!("a number from {low} to {high}"), |number| (low..=high).contains(number))
    }

    fn token_limit(&mut self, name: &str) -> Option<usize> {
        self.take_if(name, "a positive integer", |&count| count > 0)
    }

    fn top_count(&mut self, name: &str) -> Option<u32> {
        let expected = format!("an integer from 0 to {MAX_TOP_LOGPROBS}");
        self.take_if(name, &expected, |&count| count as usize <= MAX_TOP_LOGPROBS)
    }

    fn chat_logprobs(&mut self) -> Option<u32> {
        let (wanted, count) = (self.flag("logprobs").unwrap_or(false), self.top_count("top_logprobs").unwrap_or(0));
        if count > 0 && !wanted {
            self.fault("top_logprobs", "needs `logprobs` to be true");
        }
        wanted.then_some(count)
    }

    /// OpenAI's defaults and ranges, and the engine's for what OpenAI lacks.
    fn sampling(&mut self) -> Sampling {
        let top_k = self.take_if("top_k", "a positive integer, or 0 or -1 for no limit", |&count: &i32| count >= -1);
        Sampling {
            temperature: self.number("temperature", 0.0, 2.0).unwrap_or(1.0),
            top_k: top_k.unwrap_or(0).max(0).cast_unsigned(),
            top_p: self.number("top_p", 0.0, 1.0).unwrap_or(1.0),
            min_p: self.number("min_p", 0.0, 1.0).unwrap_or(0.0),
            repetition_penalty: self.number("repetition_penalty", 0.01, 100.0).unwrap_or(1.0),
            presence_penalty: self.number("presence_penalty", -2.0, 2.0).unwrap_or(0.0),
            frequency_penalty: self.number("frequency_penalty", -2.0, 2.0).unwrap_or(0.0),
            ..Sampling::default()
        }
    }

    fn stops(&mut self) -> Vec<String> {
        let stops = match self.take::<OneOrMany<String>>("stop", "a string or a list of strings") {
            Some(OneOrMany::One(stop)) => vec![stop],
            Some(OneOrMany::Many(stops)) => stops,
            None => Vec::new(),
        };
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            self.fault("stop", format_args!("may hold at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes"));
        }
        stops
    }

    fn prompt(&mut self) -> Option<Prompt> {
        self.require("prompt");
        let single = |given: &OneOrMany<TextOrIds>| !matches!(given, OneOrMany::Many(prompts) if prompts.len() != 1);
        let expected = "one string or one list of token ids; send a request for each prompt";
        let prompt = match self.take_if("prompt", expected, single)? {
            OneOrMany::One(prompt) => prompt,
            OneOrMany::Many(mut prompts) => prompts.pop()?,
        };
        Some(match prompt {
            TextOrIds::Text(text) => Prompt::Text(text),
            TextOrIds::Ids(ids) => Prompt::Ids(ids),
        })
    }

    fn chat(&mut self) -> Option<Prompt> {
        self.require("messages");
        let messages = self.take_if("messages", "a list of at least one message", |list: &Vec<Value>| !list.is_empty());
        let tools = self.tools();
        let is_free = |given: &Map<_, _>| Conversation::RESERVED.iter().all(|&name| !given.contains_key(name));
        let expected = format!("an object that sets none of {}", Conversation::RESERVED.join(", "));
        let switches = self.take_if("chat_template_kwargs", &expected, is_free).unwrap_or_default();
        let parallel_calls = self.flag("parallel_tool_calls").unwrap_or(true);
        let conversation = Conversation::from_openai(messages?);
        let conversation = conversation.map_err(|error| self.faults.push(("messages".into(), error.to_string())));
        Some(Prompt::Chat { conversation: Conversation { tools, switches, ..conversation.ok()? }, parallel_calls })
    }

    fn tools(&mut self) -> Vec<Value> {
        let is_function = |tool: &Value| tool["type"] == "function" && tool["function"]["name"].is_string();
        let expected = r#"a list of {"type": "function", "function": {"name": ...}}"#;
        let tools = self.take_if("tools", expected, |tools: &Vec<Value>| tools.iter().all(is_function));
        let tools = tools.unwrap_or_default();
        if tools.iter().any(|tool| tool["function"]["strict"] == true) {
            self.fault("tools", "cannot be strict, since arguments are not held to their schema");
        }
        let expected = r#""auto" or "none", since a call cannot be forced"#;
        let choice = self.take_if("tool_choice", expected, |choice: &String| choice == "auto" || choice == "none");
        if choice.is_some_and(|choice| choice == "none") { Vec::new() } else { tools }
    }

    fn refuse_the_rest(&mut self) {
        for (name, value) in std::mem::take(&mut self.unread) {
            let neutral = match name.as_str() {
                "n" | "best_of" => json!(1),
                "echo" => json!(false),
                "suffix" => json!(""),
                "logit_bias" => json!({}),
                "response_format" => json!({"type": "text"}),
                "modalities" => json!(["text"]),
                _ => {
                    self.fault(&name, "is not supported; leave it out");
                    continue;
                }
            };
            if value != neutral {
                self.fault(&name, format_args!("is supported only as {neutral}"));
            }
        }
    }

    fn into_error(self) -> ApiError {
        let mut sentences: Vec<_> = self.faults.iter().take(SHOWN_FAULTS).map(|(_, text)| text.clone()).collect();
        if self.faults.len() > SHOWN_FAULTS {
            sentences.push(format!("And {} more", self.faults.len() - SHOWN_FAULTS));
        }
        ApiError::invalid(self.faults.first().map(|(name, _)| name.as_str()), sentences.join(". "))
    }
}
