//! Takes a request's parameters one by one, and gathers every fault. The parameters that the APIs share are here too.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use vttc_runtime::{Bias, MAX_BIASES, Sampling};
use vttc_text::Conversation;

use crate::Defaults;
use crate::error::ApiError;
use crate::request::{Input, Request};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
const SHOWN_FAULTS: usize = 20;
/// Hints that cannot change the answer, in any API. There is one model, whatever a client calls it.
const IGNORED: [&str; 11] = [
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "cache_prompt",
    "verbosity",
];

#[derive(Deserialize)]
#[serde(untagged)]
pub enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn into_vec(self) -> Vec<T> {
        match self {
            OneOrMany::One(one) => vec![one],
            OneOrMany::Many(many) => many,
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Integer {
    Unsigned(u64),
    Signed(i64),
}

pub struct Fields<'a> {
    pub defaults: &'a Defaults,
    unread: Map<String, Value>,
    /// Each a parameter, and a sentence about it.
    faults: Vec<(String, String)>,
}

impl<'a> Fields<'a> {
    /// A parameter that is `null` counts as absent.
    pub fn new(body: &[u8], defaults: &'a Defaults) -> Result<Fields<'a>, ApiError> {
        let mut unread: Map<String, Value> = serde_json::from_slice(body)
            .map_err(|error| ApiError::invalid(None, format_args!("the body is not a JSON object: {error}")))?;
        unread.retain(|name, value| !value.is_null() && !IGNORED.contains(&name.as_str()));
        Ok(Fields { defaults, unread, faults: Vec::new() })
    }

    /// Refuses what has not been taken. `read` may be `None` only after a fault.
    pub fn finish<T>(mut self, read: Option<T>) -> Result<T, ApiError> {
        for (name, _) in std::mem::take(&mut self.unread) {
            self.fault(&name, "is not supported; leave it out");
        }
        read.filter(|_| self.faults.is_empty()).ok_or_else(|| {
            let mut sentences: Vec<_> = self.faults.iter().take(SHOWN_FAULTS).map(|(_, text)| text.clone()).collect();
            if self.faults.len() > SHOWN_FAULTS {
                sentences.push(format!("And {} more", self.faults.len() - SHOWN_FAULTS));
            }
            ApiError::invalid(self.faults.first().map(|(name, _)| name.as_str()), sentences.join(". "))
        })
    }

    pub fn fault(&mut self, name: &str, what: impl Display) {
        self.faults.push((name.into(), format!("`{name}` {what}")));
    }

    /// The result of reading a parameter's contents. Its error says what is wrong with them.
    pub fn check<T>(&mut self, name: &str, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|what| self.fault(name, what)).ok()
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.unread.get(name)
    }

    pub fn require(&mut self, name: &str) {
        if self.peek(name).is_none() {
            self.fault(name, "is missing");
        }
    }

    pub fn ignore(&mut self, names: &[&str]) {
        self.unread.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Takes each of the object's parameters, but only with the value that it has there, which changes nothing.
    pub fn only_as(&mut self, neutral: Value) {
        for (name, neutral) in neutral.as_object().into_iter().flatten() {
            let is_neutral =
                |value: &Value| value == neutral || (value.is_number() && value.as_f64() == neutral.as_f64());
            if self.unread.shift_remove(name).is_some_and(|value| !is_neutral(&value)) {
                self.fault(name, format_args!("is supported only as {neutral}"));
            }
        }
    }

    pub fn take_if<T: DeserializeOwned>(&mut self, name: &str, expected: &str, fits: impl Fn(&T) -> bool) -> Option<T> {
        let value = serde_json::from_value(self.unread.shift_remove(name)?).ok().filter(fits);
        if value.is_none() {
            self.fault(name, format_args!("must be {expected}"));
        }
        value
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Option<T> {
        self.take_if(name, expected, |_| true)
    }

    pub fn flag(&mut self, name: &str) -> Option<bool> {
        self.take(name, "true or false")
    }

    fn number(&mut self, name: &str, range: RangeInclusive<f32>) -> Option<f32> {
        self.take_if(name, &format!("a number from {} to {}", range.start(), range.end()), |it| range.contains(it))
    }

    pub fn token_limit(&mut self, name: &str) -> Option<usize> {
        let limit = self.take_if(name, "a positive integer, or -1 for no limit", |limit: &Integer| {
            matches!(limit, Integer::Unsigned(1..) | Integer::Signed(-1))
        })?;
        Some(limit.bits() as usize)
    }

    pub fn stops(&mut self, name: &str) -> Vec<String> {
        let stops = self.take::<OneOrMany<String>>(name, "a string or a list of strings");
        let stops = stops.map_or_else(Vec::new, OneOrMany::into_vec);
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            self.fault(name, format_args!("may hold at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes"));
        }
        stops
    }

    /// OpenAI's ranges, and the device's for what OpenAI lacks.
    fn sampling(&mut self) -> Sampling {
        let usual = self.defaults.sampling;
        let top_k = self.take_if("top_k", "a positive integer, or 0 or -1 for no limit", |&count: &i32| count >= -1);
        let penalties =
            ["repetition_penalty", "repeat_penalty"].map(|name| self.number(name, Sampling::REPETITION_PENALTIES));
        Sampling {
            temperature: self.number("temperature", 0.0..=2.0).unwrap_or(usual.temperature),
            top_k: top_k.map_or(usual.top_k, |count| count.max(0).cast_unsigned()),
            top_p: self.number("top_p", Sampling::PROBABILITIES).unwrap_or(usual.top_p),
            min_p: self.number("min_p", Sampling::PROBABILITIES).unwrap_or(usual.min_p),
            repetition_penalty: penalties[0].or(penalties[1]).unwrap_or(usual.repetition_penalty),
            presence_penalty: self.number("presence_penalty", -2.0..=2.0).unwrap_or(usual.presence_penalty),
            frequency_penalty: self.number("frequency_penalty", -2.0..=2.0).unwrap_or(usual.frequency_penalty),
            ..usual
        }
    }

    /// OpenAI's object from ids to amounts, or llama.cpp's list of pairs, in which `false` bans a token.
    fn biases(&mut self) -> Vec<Bias> {
        let Some(given) = self.take::<Value>("logit_bias", "anything") else { return Vec::new() };
        let entry = |id: Option<u32>, amount: &Value| {
            let amount = if amount == false { Some(-100.0) } else { amount.as_f64() };
            Some((id?, amount.filter(|amount| amount.abs() <= 100.0)? as f32))
        };
        let id = |pair: &Value| pair[0].as_u64()?.try_into().ok();
        let amounts: Option<BTreeMap<_, _>> = match &given {
            Value::Object(all) => all.iter().map(|(id, amount)| entry(id.parse().ok(), amount)).collect(),
            Value::Array(pairs) => pairs.iter().map(|pair| entry(id(pair), &pair[1])).collect(),
            _ => None,
        };
        let why = format!("must give up to {MAX_BIASES} token ids a number from -100 to 100 each");
        let amounts = self.check("logit_bias", amounts.filter(|amounts| amounts.len() <= MAX_BIASES).ok_or(why));
        amounts.into_iter().flatten().map(|(token, amount)| Bias { token, amount }).collect()
    }

    /// A request for one answer, with the parameters that every API takes.
    pub fn request(&mut self, input: Option<Input>, max_tokens: usize, stops: Vec<String>) -> Option<Request> {
        let (sampling, seed) = (self.sampling(), self.take::<Integer>("seed", "a 64-bit integer"));
        let (ignore_eos, stream) = (self.flag("ignore_eos").unwrap_or(false), self.flag("stream").unwrap_or(false));
        let (seed, biases) = (seed.map(Integer::bits).or(self.defaults.seed), self.biases());
        Some(Request { input: input?, copies: 1, max_tokens, stops, ignore_eos, sampling, seed, biases, stream })
    }

    /// From messages and tools in the form of `/v1/chat/completions`. The template's variables come from
    /// `chat_template_kwargs`, or else from `set_switches`, or else from the server's defaults.
    pub fn conversation(
        &mut self,
        (name, messages): (&str, Option<Vec<Value>>),
        tools: Vec<Value>,
        set_switches: impl FnOnce(&mut Conversation),
    ) -> Option<Conversation> {
        let is_free = |given: &Map<_, _>| Conversation::RESERVED.iter().all(|&name| !given.contains_key(name));
        let expected = format!("an object that sets none of {}", Conversation::RESERVED.join(", "));
        let switches = self.take_if("chat_template_kwargs", &expected, is_free).unwrap_or_default();
        let conversation = Conversation::from_openai(messages?);
        let conversation = conversation.map_err(|error| self.faults.push((name.into(), error.to_string())));
        let mut conversation = Conversation { tools, switches, ..conversation.ok()? };
        set_switches(&mut conversation);
        for (name, value) in &self.defaults.switches {
            conversation.switches.entry(name).or_insert_with(|| value.clone());
        }
        Some(conversation)
    }
}

impl Integer {
    fn bits(self) -> u64 {
        match self {
            Integer::Unsigned(number) => number,
            Integer::Signed(number) => number.cast_unsigned(),
        }
    }
}

/// The levels of OpenAI and of Anthropic.
pub fn is_effort(effort: &str) -> bool {
    ["none", "minimal", "low", "medium", "high", "xhigh", "max"].contains(&effort)
}

pub const EFFORTS: &str = "none, minimal, low, medium, high, xhigh or max";
