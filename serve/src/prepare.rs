//! Turns a request into a job.

use vttc_engine::{Model, Reply};
use vttc_runtime::{Job, Sampling};
use vttc_text::{ChatTemplate, ToolCallParser};

use crate::error::ApiError;
use crate::request::{Prompt, Request};

/// A job that the dispatcher will accept, and the reader of its tokens.
pub fn prepare(model: &Model, request: Request) -> Result<(Job, Reply), ApiError> {
    let mut reply = Reply::new(request.stops, request.ignore_eos);
    let mut job = match request.prompt {
        Prompt::Text(text) => {
            let ids = model.tokenizer.encode(text.as_bytes());
            model.job(ids.map_err(|error| ApiError::invalid(Some("prompt"), error.to_string()))?, request.max_tokens)
        }
        Prompt::Ids(ids) => model.job(ids, request.max_tokens),
        Prompt::Chat { conversation, parallel_calls } => {
            let job = model.chat_job(&conversation, request.max_tokens);
            let job = job.map_err(|error| match error {
                vttc_text::Error::Renderer(_) => ApiError::Internal(error.to_string()),
                _ => ApiError::invalid(Some("messages"), error),
            })?;
            reply = reply.after(&model.tokenizer, &job.prompt);
            if !conversation.tools.is_empty() {
                let syntax = model.template.as_ref().ok().and_then(ChatTemplate::tool_syntax);
                let why = "the model's chat template has tool calls in neither the Qwen nor the Llama 3 form";
                let syntax = syntax.ok_or_else(|| ApiError::invalid(Some("tools"), why))?;
                reply.find_calls(ToolCallParser::new(syntax, &conversation.tools), parallel_calls);
            }
            job
        }
    };
    if request.ignore_eos {
        job.stop_tokens.clear();
    }
    job.sampling = Sampling { seed: vttc_engine::seed(request.seed), ..request.sampling };
    match vttc_engine::validate(model.plan.manifest(), &job) {
        Ok(()) => Ok((job, reply)),
        Err(error @ vttc_runtime::Error::PromptTooLong { .. }) => Err(ApiError::PromptTooLong(error.to_string())),
        Err(error) => Err(ApiError::invalid(None, error)),
    }
}
