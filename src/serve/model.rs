//! Turns a conversation or a request into a job for the engine.

use std::sync::Arc;

use vttc_runtime::{CheckedPlan, Engine, Job, Sampling};
use vttc_text::{ChatTemplate, Conversation, Tokenizer, ToolCallParser};

use super::error::ApiError;
use super::reply::Reply;
use super::request::{Prompt, Request};
use crate::open::Input;
use crate::{jobs, template};

/// A plan with what it takes to talk to it.
pub struct Model {
    pub name: String,
    pub plan: Arc<CheckedPlan>,
    pub tokenizer: Tokenizer,
    /// A model without a usable template can still complete text.
    pub template: Result<ChatTemplate, vttc_text::Error>,
}

impl Model {
    pub fn new(input: Input) -> anyhow::Result<Model> {
        let name = input.notes()?.name.clone();
        let (plan, tokenizer) = input.into_plan_and_tokenizer()?;
        Ok(Model { name, plan, template: template::open(&tokenizer), tokenizer })
    }

    fn job(&self, prompt: Vec<u32>, max_tokens: usize) -> Job {
        let mut job = Job::new(prompt, max_tokens);
        job.stop_tokens = jobs::stop_tokens(&self.tokenizer);
        job.reuse = true;
        job
    }

    /// A greedy job for the assistant's next turn, which leaves a cache that the turn after can take up.
    pub fn chat_job(&self, conversation: &Conversation, max_tokens: usize) -> Result<Job, String> {
        let template = self.template.as_ref().map_err(ToString::to_string)?;
        let prompt = template.encode(&self.tokenizer, conversation).map_err(|error| error.to_string())?;
        let mut job = self.job(prompt, max_tokens);
        if self.plan.manifest().recurrent || self.plan.manifest().slots > 1 {
            // Templates rewrite the assistant's turn once it is history, so only what precedes it is sure to recur.
            let history = Conversation { add_generation_prompt: false, ..conversation.clone() };
            let history = template.encode(&self.tokenizer, &history).unwrap_or_default();
            job.checkpoint = history.iter().zip(&job.prompt).take_while(|(a, b)| a == b).count();
        }
        Ok(job)
    }

    /// A job that the engine will accept, and the reader of its tokens.
    pub(super) fn prepare(&self, request: Request) -> Result<(Job, Reply), ApiError> {
        let mut reply = Reply::new(request.stops, request.ignore_eos);
        let mut job = match request.prompt {
            Prompt::Text(text) => self.job(self.tokenizer.encode(text.as_bytes()), request.max_tokens),
            Prompt::Ids(ids) => self.job(ids, request.max_tokens),
            Prompt::Chat { conversation, parallel_calls } => {
                let job = self.chat_job(&conversation, request.max_tokens);
                let job = job.map_err(|why| ApiError::invalid(Some("messages"), why))?;
                reply = reply.after(&self.tokenizer, &job.prompt);
                if !conversation.tools.is_empty() {
                    let syntax = self.template.as_ref().ok().and_then(ChatTemplate::tool_syntax);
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
        job.sampling = Sampling { seed: jobs::seed(request.seed), ..request.sampling };
        match Engine::validate(self.plan.manifest(), &job) {
            Ok(()) => Ok((job, reply)),
            Err(error @ vttc_runtime::Error::PromptTooLong { .. }) => Err(ApiError::PromptTooLong(error.to_string())),
            Err(error) => Err(ApiError::invalid(None, error)),
        }
    }
}
