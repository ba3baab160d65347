//! Turns a request into jobs.

use vttc_engine::{Model, Reply};
use vttc_runtime::{Job, Sampling};
use vttc_text::{ChatTemplate, ToolCallParser};

use crate::Reasoning;
use crate::error::ApiError;
use crate::request::{Chat, Input, Prompt, Request};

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
        Input::Prompts { prompts, echo } => {
            let answer = |prompt: &Prompt| {
                let (ids, echoed) = match prompt {
                    Prompt::Text(text) => {
                        let ids = model.tokenizer.encode(text.as_bytes());
                        (ids.map_err(|error| ApiError::invalid(Some("prompt"), error))?, echo.then(|| text.clone()))
                    }
                    Prompt::Ids(ids) => (ids.clone(), None),
                };
                let job = checked(model, model.job(ids, request.max_tokens))?;
                let echoed = echoed.or_else(|| echo.then(|| model.tokenizer.decode(&job.prompt, false)));
                Ok((job, reply.clone().starting_with(echoed.unwrap_or_default())))
            };
            prompts.iter().map(answer).collect::<Result<_, ApiError>>()?
        }
    };
    let mut choices = Vec::new();
    for (mut job, reply) in firsts {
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

fn answer_chat(model: &Model, chat: &Chat, max_tokens: usize, reply: Reply) -> Result<(Job, Reply), ApiError> {
    let job = model.chat_job(&chat.conversation, max_tokens).map_err(|error| template_error(chat, error))?;
    let mut reply = reply.after(&model.tokenizer, &job.prompt);
    if !chat.conversation.tools.is_empty() {
        let syntax = model.template.as_ref().ok().and_then(ChatTemplate::tool_syntax);
        let why = "the model's chat template has no tool calls, or none of the forms that vttc reads \
            (Qwen, Llama 3, Mistral, GLM, Granite, Nemotron); leave `tools` out";
        let syntax = syntax.ok_or_else(|| ApiError::invalid(Some("tools"), why))?;
        reply.find_calls(ToolCallParser::new(syntax, &chat.conversation.tools), chat.parallel_calls);
    }
    if chat.reasoning == Reasoning::Separate {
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
