//! Turns a request into jobs.

use vttc_engine::{Model, Reply};
use vttc_runtime::{Job, Sampling};
use vttc_text::Dialect;

use crate::error::ApiError;
use crate::request::{Chat, Echo, Format, Input, Prompt, Request};
use crate::{Reasoning, constrain};

/// One of a request's answers: a job that the dispatcher will accept, and the reader of its tokens.
pub struct Choice {
    pub job: Job,
    pub reply: Reply,
    /// A prompt counts once in `usage`, however many answers it gets.
    pub counts_prompt: bool,
}

/// In order of prompts, and then of copies.
pub fn choices(model: &Model, request: &Request) -> Result<Vec<Choice>, ApiError> {
    let reply = Reply::new(request.stops.clone(), request.ignore_eos);
    let firsts = match &request.input {
        Input::Chat(chat) => vec![answer_chat(model, chat, request.max_tokens, reply)?],
        Input::Prompts { prompts, echo, format } => {
            let answer = |prompt| answer_prompt(model, prompt, *echo, request.max_tokens, reply.clone());
            let mut answers = prompts.iter().map(answer).collect::<Result<Vec<_>, _>>()?;
            hold_all(model, format.as_ref(), &mut answers)?;
            answers
        }
    };
    let size = model.plan.manifest().vocabulary_size;
    if let Some(bias) = request.biases.iter().find(|bias| bias.token >= size) {
        let why = format!("`logit_bias` has token {}, which is outside the model's vocabulary of {size}", bias.token);
        return Err(ApiError::invalid(Some("logit_bias"), why));
    }
    let mut choices = Vec::new();
    for (mut job, reply) in firsts {
        job.biases = request.biases.clone();
        if request.ignore_eos {
            job.stop_tokens.clear();
        }
        for copy in 0..request.copies as u64 {
            let seed = vttc_engine::seed(request.seed.map(|seed| seed.wrapping_add(copy)));
            job.sampling = Sampling { seed, ..request.sampling };
            choices.push(Choice { job: checked(model, job.clone())?, reply: reply.clone(), counts_prompt: copy == 0 });
        }
    }
    Ok(choices)
}

fn answer_prompt(
    model: &Model,
    prompt: &Prompt,
    echo: Echo,
    max_tokens: usize,
    reply: Reply,
) -> Result<(Job, Reply), ApiError> {
    let ids = match prompt {
        Prompt::Text(text) => {
            model.tokenizer.encode(text.as_bytes()).map_err(|error| ApiError::invalid(Some("prompt"), error))?
        }
        Prompt::Ids(ids) => ids.clone(),
    };
    let mut job = checked(model, model.job(ids, max_tokens.max(1)))?;
    let mut reply = match (echo, prompt) {
        (Echo::No, _) => reply,
        (_, Prompt::Text(text)) => reply.starting_with(text.clone()),
        (_, Prompt::Ids(ids)) => reply.starting_with(model.tokenizer.decode(ids, false)),
    };
    if echo == Echo::WithLogprobs {
        reply = reply.scoring(&model.tokenizer, &job.prompt);
        job.given = job.prompt.split_off(1);
        job.max_tokens = job.given.len().saturating_add(max_tokens).max(1);
    }
    Ok((job, if max_tokens == 0 { reply.muted() } else { reply }))
}

/// Plain prompts have no dialect, so their answers share a grammar.
fn hold_all(model: &Model, format: Option<&Format>, answers: &mut [(Job, Reply)]) -> Result<(), ApiError> {
    let Some(format) = format else { return Ok(()) };
    let grammar = constrain::compile(model, &constrain::of_format(format), Some(format), &Dialect::default(), &[])?;
    answers.iter_mut().for_each(|(job, _)| job.grammar = Some(grammar.clone()));
    Ok(())
}

fn answer_chat(model: &Model, chat: &Chat, max_tokens: usize, reply: Reply) -> Result<(Job, Reply), ApiError> {
    let mut job = model.chat_job(&chat.conversation, max_tokens).map_err(|error| template_error(chat, error))?;
    let mut reply = reply.after(model.dialect, &model.tokenizer, &job.prompt);
    if !chat.conversation.tools.is_empty() {
        let why = "the model's chat template has no tool calls, or none of the forms that vttc reads \
            (Qwen, Llama 3, Mistral, GLM, Gemma 4, gpt-oss, Granite, Phi, Nemotron); leave `tools` out";
        model.dialect.calls.ok_or_else(|| ApiError::invalid(Some("tools"), why))?;
        reply.find_calls(&chat.conversation.tools, !chat.calls.just_one);
    }
    if let Some(demands) = constrain::of_chat(model, chat)? {
        job.grammar = Some(constrain::compile(model, &demands, chat.format.as_ref(), &model.dialect, &job.prompt)?);
        reply.hold(&demands);
    }
    // Reasoning in the text would keep it from being JSON.
    if chat.reasoning == Reasoning::Separate || chat.format.is_some() {
        reply.separate_reasoning();
    }
    Ok((job, reply))
}

/// The prompt that a conversation makes, whether or not it fits the context.
pub fn chat_ids(model: &Model, chat: &Chat) -> Result<Vec<u32>, ApiError> {
    model.chat_prompt(&chat.conversation).map_err(|error| template_error(chat, error))
}

fn template_error(chat: &Chat, error: vttc_text::Error) -> ApiError {
    match error {
        vttc_text::Error::Renderer(_) => ApiError::Internal(error.to_string()),
        _ => ApiError::invalid(Some(chat.parameter), error),
    }
}

fn checked(model: &Model, job: Job) -> Result<Job, ApiError> {
    match vttc_engine::validate(model.plan.manifest(), &job) {
        Ok(()) => Ok(job),
        Err(error @ vttc_runtime::Error::PromptTooLong { .. }) => Err(ApiError::PromptTooLong(error.to_string())),
        Err(error) => Err(ApiError::invalid(None, error)),
    }
}
