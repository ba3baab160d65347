//! The parameters of both routes.

use serde::Deserialize;
use serde_json::{Value, json};
use vttc_runtime::MAX_TOP_LOGPROBS;

use super::Form;
use crate::api::fields::{EFFORTS, Fields, OneOrMany, is_effort};
use crate::api::{self, demands};
use crate::request::{Chat, Echo, Format, Input, MAX_CHOICES, Prompt, Request};

/// OpenAI's default for `/v1/completions`.
const COMPLETION_TOKENS: usize = 16;

#[derive(Deserialize)]
#[serde(untagged)]
enum TextOrIds {
    Text(String),
    Ids(Vec<u32>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

pub fn read_chat(fields: &mut Fields) -> Option<(Request, api::Form)> {
    let limits = ["max_completion_tokens", "max_tokens"].map(|name| fields.token_limit(name));
    let chat = chat(fields);
    let (wanted, count) = (fields.flag("logprobs").unwrap_or(false), top_count(fields, "top_logprobs").unwrap_or(0));
    if count > 0 && !wanted {
        fields.fault("top_logprobs", "needs `logprobs` to be true");
    }
    fields.only_as(json!({"echo": false}));
    read_rest(fields, chat.map(Input::Chat), limits[0].or(limits[1]).unwrap_or(usize::MAX), wanted.then_some(count))
}

pub fn read_text(fields: &mut Fields) -> Option<(Request, api::Form)> {
    let (top_logprobs, echo) = (top_count(fields, "logprobs"), fields.flag("echo").unwrap_or(false));
    let wants_only_the_prompt = echo && fields.peek("max_tokens").is_some_and(|limit| limit == 0);
    let max_tokens =
        if wants_only_the_prompt { fields.take("max_tokens", "0") } else { fields.token_limit("max_tokens") };
    fields.require("prompt");
    let prompts = fields.take::<OneOrMany<TextOrIds>>("prompt", "a string, a list of token ids, or a list of either");
    let prompt = |given| match given {
        TextOrIds::Text(text) => Prompt::Text(text),
        TextOrIds::Ids(ids) => Prompt::Ids(ids),
    };
    let (format, scored) =
        (response_format(fields), if top_logprobs.is_some() { Echo::WithLogprobs } else { Echo::Text });
    let echo = if echo { scored } else { Echo::No };
    if echo == Echo::WithLogprobs && format.is_some() {
        fields.fault("response_format", "cannot go with both `echo` and `logprobs`");
    }
    let prompts = prompts.map(|given| given.into_vec().into_iter().map(prompt).collect());
    let input = prompts.map(|prompts| Input::Prompts { prompts, echo, format });
    read_rest(fields, input, max_tokens.unwrap_or(COMPLETION_TOKENS), top_logprobs)
}

fn response_format(fields: &mut Fields) -> Option<Format> {
    let given = fields.take("response_format", "anything");
    demands::format(fields, "response_format", given)
}

fn read_rest(
    fields: &mut Fields,
    input: Option<Input>,
    max_tokens: usize,
    top_logprobs: Option<u32>,
) -> Option<(Request, api::Form)> {
    let expected = format!("an integer from 1 to {MAX_CHOICES}");
    let copies = fields.take_if("n", &expected, |copies| (1..=MAX_CHOICES).contains(copies)).unwrap_or(1);
    let stream_options = fields.take::<StreamOptions>("stream_options", "an object with a boolean include_usage");
    fields.ignore(&["prediction", "separate_reasoning", "stream_reasoning"]);
    fields.only_as(json!({"best_of": copies, "suffix": "", "modalities": ["text"]}));
    // Routers for vLLM and SGLang add those servers' defaults to what they pass on.
    fields.only_as(json!({
        "skip_special_tokens": true, "spaces_between_special_tokens": true, "no_stop_trim": false,
        "include_stop_str_in_output": false, "include_reasoning": true, "return_hidden_states": false,
        "use_beam_search": false, "length_penalty": 1, "min_tokens": 0, "stop_token_ids": [],
    }));
    let stops = fields.stops("stop");
    let mut request = Request { copies, ..fields.request(input, max_tokens, stops)? };
    request.sampling.top_logprobs = top_logprobs.unwrap_or(0);
    if request.choices() > MAX_CHOICES {
        fields.fault(
            "prompt",
            format_args!("and `n` ask for {} answers, and the limit is {MAX_CHOICES}", request.choices()),
        );
    }
    let form = Form {
        is_chat: matches!(request.input, Input::Chat(_)),
        usage: stream_options.and_then(|options| options.include_usage).unwrap_or(false),
        logprobs: top_logprobs.is_some(),
    };
    Some((request, api::Form::Completions(form)))
}

fn top_count(fields: &mut Fields, name: &str) -> Option<u32> {
    let expected = format!("an integer from 0 to {MAX_TOP_LOGPROBS}");
    fields.take_if(name, &expected, |&count| count as usize <= MAX_TOP_LOGPROBS)
}

/// All that goes into the prompt.
pub fn chat(fields: &mut Fields) -> Option<Box<Chat>> {
    fields.require("messages");
    let messages = fields.take_if("messages", "a list of at least one message", |list: &Vec<Value>| !list.is_empty());
    let (mut tools, format) = (tools(fields), response_format(fields));
    let strict = demands::strict_names(tools.iter().map(|tool| &tool["function"]));
    let calls = demands::openai_calls(fields, &mut tools, strict);
    let effort = fields.take_if("reasoning_effort", EFFORTS, |effort: &String| is_effort(effort));
    let continues = fields.flag("continue_final_message").unwrap_or(false);
    let opens_turn = fields.flag("add_generation_prompt").unwrap_or(true) && !continues;
    let conversation = fields.conversation(("messages", messages), tools, |conversation| {
        (conversation.continue_final_message, conversation.add_generation_prompt) = (continues, opens_turn);
        if let Some(effort) = &effort {
            conversation.set_reasoning_effort(effort);
        }
    })?;
    let reasoning = fields.defaults.chat_reasoning;
    Some(Box::new(Chat { conversation, calls, format, reasoning, parameter: "messages" }))
}

fn tools(fields: &mut Fields) -> Vec<Value> {
    let is_function = |tool: &Value| tool["type"] == "function" && tool["function"]["name"].is_string();
    let expected = r#"a list of {"type": "function", "function": {"name": ...}}"#;
    fields.take_if("tools", expected, |tools: &Vec<Value>| tools.iter().all(is_function)).unwrap_or_default()
}
