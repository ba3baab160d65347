use std::ops::ControlFlow;
use std::sync::Arc;

use vttc_engine::{Dispatcher, Event, GRAMMAR_FAILED, Monitor, Reply, Silent, Update};
use vttc_runtime::{CheckedPlan, Job};
use vttc_text::{Decoder, Demands, Dialect, ReplyPart, Tokenizer};

use super::{Device, Error, ErrorKind, Request};
use crate::device;

/// A plan on a device, with its tokenizer. Dropping it frees the device.
pub struct Session {
    pub(crate) dispatcher: Dispatcher,
    tokenizer: Tokenizer,
}

/// What has been generated for a request.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The prompt as the model read it.
    pub prompt_ids: Vec<u32>,
    /// With the end-of-text token, if one came.
    pub tokens: Vec<Token>,
    /// The tokens' text, which only ever grows. Control tokens have none, and bytes that are not UTF-8 become U+FFFD.
    pub text: String,
    /// `None` while the request runs, and if it was stopped early.
    pub finish: Option<Finish>,
}

/// A generated token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its place in the vocabulary.
    pub id: u32,
    /// By the model's own distribution, before penalties and temperature.
    pub logprob: f32,
    /// The [`Request::top_logprobs`] likeliest tokens in its place, the likeliest first.
    pub top: Vec<Alternative>,
}

/// A token that could have been generated.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Alternative {
    /// Its place in the vocabulary.
    pub id: u32,
    /// As for [`Token::logprob`].
    pub logprob: f32,
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model gave an end-of-text token.
    Stop,
    /// It reached [`Request::max_tokens`].
    Length,
    /// The plan's context is full.
    Context,
}

impl Session {
    pub(crate) fn new(
        plan: Arc<CheckedPlan>,
        tokenizer: Tokenizer,
        device: &Device,
        monitor: &dyn Monitor,
    ) -> anyhow::Result<Session> {
        let engine = device::load(plan, device, monitor)?;
        Ok(Session { dispatcher: Dispatcher::new(engine), tokenizer })
    }

    /// Runs one request to its end.
    pub fn generate(&mut self, request: &Request) -> Result<Completion, Error> {
        Ok(self.stream(std::slice::from_ref(request), |_, _| ControlFlow::Continue(()))?.remove(0))
    }

    /// Runs requests side by side, as many at once as the plan's batch, and returns a completion for each. All are
    /// checked before any starts, and none depends on the others.
    ///
    /// After each token, `watch` gets its request's index and the completion so far. It can stop them all.
    ///
    /// ```
    /// use std::ops::ControlFlow;
    /// use vttc::{CompileOptions, Device, Plan, Request};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// # let model = folder.path().join("model.gguf");
    /// # vttc_testkit::Config::preset("llama-q4_k_m").gguf().write(&model)?;
    /// let mut session = Plan::compile(model, &CompileOptions::default())?.load(Device::default())?;
    /// let mut request = Request::text("Once upon a time", 100);
    /// request.sampling.temperature = Some(0.7);
    /// request.sampling.seed = Some(1);
    ///
    /// let mut shown = 0;
    /// let completions = session.stream(&[request], |_, completion| {
    ///     print!("{}", &completion.text[shown..]);
    ///     shown = completion.text.len();
    ///     if completion.tokens.len() < 3 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    /// })?;
    /// assert_eq!((completions[0].tokens.len(), completions[0].finish), (3, None));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn stream(
        &mut self,
        requests: &[Request],
        mut watch: impl FnMut(usize, &Completion) -> ControlFlow<()>,
    ) -> Result<Vec<Completion>, Error> {
        let jobs = Request::jobs(requests, self.dispatcher.engine().plan().manifest(), &self.tokenizer);
        let jobs = jobs.map_err(|cause| Error::new(ErrorKind::InvalidInput, cause))?;
        let completions = self.run(&jobs, None, &Silent, |index, all| Ok(watch(index, &all[index])));
        completions.map_err(|cause| Error::new(ErrorKind::Device, cause))
    }

    /// `watch` gets the index of the completion that has changed, and all of them. If the jobs are under a grammar in some
    /// `dialect`, a completion's text is only its answer, without the reasoning.
    pub(crate) fn run(
        &mut self,
        jobs: &[Job],
        dialect: Option<Dialect>,
        monitor: &dyn Monitor,
        mut watch: impl FnMut(usize, &[Completion]) -> anyhow::Result<ControlFlow<()>>,
    ) -> anyhow::Result<Vec<Completion>> {
        let mut completions: Vec<Completion> = jobs.iter().map(Completion::of).collect();
        let mut decoders = vec![Decoder::new(false); jobs.len()];
        let reply = |job: &Job| {
            let mut reply = Reply::new(Vec::new(), false).after(dialect?, &self.tokenizer, &job.prompt);
            reply.hold(&Demands::default());
            reply.separate_reasoning();
            Some(reply)
        };
        let mut replies: Vec<_> = jobs.iter().map(reply).collect();
        self.dispatcher.run(jobs, monitor, None, |index, event| {
            let Event::Update(update) = event else { return Ok(ControlFlow::Continue(())) };
            anyhow::ensure!(update.finish != Some(vttc_runtime::Finish::GrammarFailed), GRAMMAR_FAILED);
            completions[index].text += &match &mut replies[index] {
                Some(reply) => answer_text(&update, reply, &self.tokenizer),
                None => text(&update, &mut decoders[index], &self.tokenizer),
            };
            completions[index].push(update);
            watch(index, &completions)
        })?;
        Ok(completions)
    }
}

fn text(update: &Update, decoder: &mut Decoder, tokenizer: &Tokenizer) -> String {
    let text = update.token.as_ref().map(|token| decoder.push(tokenizer, token.id)).unwrap_or_default();
    if update.finish.is_some() { text + &decoder.finish() } else { text }
}

fn answer_text(update: &Update, reply: &mut Reply, tokenizer: &Tokenizer) -> String {
    let piece = reply.push(tokenizer, Update { token: update.token.clone(), finish: update.finish });
    let parts = piece.into_iter().flat_map(|piece| piece.parts);
    parts.filter_map(|part| if let ReplyPart::Text(text) = part { Some(text) } else { None }).collect()
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session").finish_non_exhaustive()
    }
}

impl Completion {
    fn of(job: &Job) -> Completion {
        Completion { prompt_ids: job.prompt.clone(), tokens: Vec::new(), text: String::new(), finish: None }
    }

    fn push(&mut self, update: Update) {
        if let Some(token) = update.token {
            let top = token.top.iter().map(|top| Alternative { id: top.token, logprob: top.logprob }).collect();
            self.tokens.push(Token { id: token.id, logprob: token.logprob, top });
        }
        if let Some(finish) = update.finish {
            self.finish = Some(match finish {
                vttc_runtime::Finish::MaxTokens => Finish::Length,
                vttc_runtime::Finish::ContextFull => Finish::Context,
                _ => Finish::Stop,
            });
        }
    }
}
