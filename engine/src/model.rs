//! Turns a prompt or a conversation into a job.

use std::sync::{Arc, OnceLock};

use vttc_runtime::{CheckedPlan, Job};
use vttc_text::{ChatTemplate, Conversation, Dialect, Error, Tokenizer};

use crate::Grammars;

/// A plan with what it takes to talk to it.
pub struct Model {
    pub name: String,
    pub plan: Arc<CheckedPlan>,
    pub tokenizer: Tokenizer,
    /// A model without a usable template can still complete text.
    pub template: Result<ChatTemplate, Error>,
    pub dialect: Dialect,
    grammars: OnceLock<Result<Grammars, String>>,
}

impl Model {
    pub fn new(
        name: String,
        plan: Arc<CheckedPlan>,
        tokenizer: Tokenizer,
        template: Result<ChatTemplate, Error>,
    ) -> Model {
        let dialect = template.as_ref().map(|template| template.dialect(&tokenizer)).unwrap_or_default();
        Model { name, plan, tokenizer, template, dialect, grammars: OnceLock::new() }
    }

    /// They are built when they are first needed.
    pub fn grammars(&self) -> Result<&Grammars, String> {
        let build = || Grammars::new(&self.tokenizer, self.plan.manifest().vocabulary_size, &self.dialect);
        self.grammars.get_or_init(build).as_ref().map_err(String::clone)
    }

    /// A greedy job that ends at an end token, and takes up what the cache holds of its prompt.
    pub fn job(&self, prompt: Vec<u32>, max_tokens: usize) -> Job {
        let mut job = Job::new(prompt, max_tokens);
        job.stop_tokens = self.tokenizer.end_tokens().to_vec();
        job.reuse = true;
        job
    }

    pub fn chat_prompt(&self, conversation: &Conversation) -> Result<Vec<u32>, Error> {
        self.template.as_ref().map_err(Error::clone)?.encode(&self.tokenizer, conversation)
    }

    /// A greedy job for the assistant's next turn, which leaves a cache that the turn after can take up.
    pub fn chat_job(&self, conversation: &Conversation, max_tokens: usize) -> Result<Job, Error> {
        let mut job = self.job(self.chat_prompt(conversation)?, max_tokens);
        if self.plan.manifest().is_recurrent() || self.plan.manifest().pool_pages.is_none() {
            // Templates write the assistant's turn differently once a later message follows it. So the next prompt is only
            // sure to start with what comes before that turn.
            let history = Conversation { add_generation_prompt: false, ..conversation.clone() };
            let history = self.chat_prompt(&history).unwrap_or_default();
            job.checkpoint = history.iter().zip(&job.prompt).take_while(|(a, b)| a == b).count();
        }
        Ok(job)
    }
}
