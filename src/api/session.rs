use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use vttc_runtime::{CheckedPlan, Engine, Job, Update};
use vttc_text::{Decoder, Tokenizer};

use super::{Device, Error, Request};
use crate::{device, interrupt};

/// A plan on a device, with its tokenizer. Dropping it frees the device.
pub struct Session {
    pub(crate) engine: Engine,
    tokenizer: Tokenizer,
    pub(crate) prefill: Rate,
    pub(crate) decode: Rate,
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

/// Tokens, and the time that they took by the wall clock.
#[derive(Default)]
pub(crate) struct Rate(usize, Duration);

impl Rate {
    pub fn per_second(&self) -> f64 {
        if self.1.is_zero() { 0.0 } else { self.0 as f64 / self.1.as_secs_f64() }
    }
}

impl Session {
    pub(crate) fn new(plan: Arc<CheckedPlan>, tokenizer: Tokenizer, device: &Device) -> anyhow::Result<Session> {
        let engine = device::load(plan, device.name, device.threads)?;
        Ok(Session { engine, tokenizer, prefill: Rate::default(), decode: Rate::default() })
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
        let jobs = Request::jobs(requests, self.engine.plan().manifest(), &self.tokenizer).map_err(Error)?;
        self.run(&jobs, |index, all| Ok(watch(index, &all[index]))).map_err(Error)
    }

    /// Keeps every slot busy. `watch` gets the index of the completion that has changed, and all of them.
    pub(crate) fn run(
        &mut self,
        jobs: &[Job],
        mut watch: impl FnMut(usize, &[Completion]) -> anyhow::Result<ControlFlow<()>>,
    ) -> anyhow::Result<Vec<Completion>> {
        // An earlier `watch` may have panicked.
        self.cancel_all()?;
        let mut completions: Vec<Completion> = jobs.iter().map(Completion::of).collect();
        let mut in_slot = vec![(0, Decoder::new(false)); self.engine.free_slots()];
        let (mut next, mut in_prefill) = (0, 0);
        while next < jobs.len() || !self.engine.is_idle() {
            interrupt::check()?;
            while next < jobs.len() && self.engine.free_slots() > 0 {
                in_slot[self.engine.submit(&jobs[next])?] = (next, Decoder::new(false));
                self.prefill.0 += jobs[next].prompt.len();
                (next, in_prefill) = (next + 1, in_prefill + 1);
            }
            let (prefilling, start) = (in_prefill > 0, Instant::now());
            let updates = self.engine.poll()?;
            *(if prefilling { &mut self.prefill.1 } else { &mut self.decode.1 }) += start.elapsed();
            for update in updates {
                let (index, decoder) = &mut in_slot[update.slot];
                self.decode.0 += usize::from(!prefilling);
                in_prefill -= usize::from(completions[*index].tokens.is_empty());
                completions[*index].push(update, decoder, &self.tokenizer);
                if watch(*index, &completions)?.is_break() {
                    return self.cancel_all().map(|()| completions);
                }
            }
        }
        Ok(completions)
    }

    fn cancel_all(&mut self) -> anyhow::Result<()> {
        if !self.engine.is_idle() {
            (0..self.engine.plan().manifest().slots as usize).try_for_each(|slot| self.engine.cancel(slot))?;
        }
        while !self.engine.is_idle() {
            self.engine.poll()?;
        }
        Ok(())
    }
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

    fn push(&mut self, update: Update, decoder: &mut Decoder, tokenizer: &Tokenizer) {
        if let Some(token) = update.token {
            self.text += &decoder.push(tokenizer, token.id);
            let top = token.top.iter().map(|top| Alternative { id: top.token, logprob: top.logprob }).collect();
            self.tokens.push(Token { id: token.id, logprob: token.logprob, top });
        }
        if let Some(finish) = update.finish {
            self.text += &decoder.finish();
            self.finish = Some(match finish {
                vttc_runtime::Finish::MaxTokens => Finish::Length,
                vttc_runtime::Finish::ContextFull => Finish::Context,
                _ => Finish::Stop,
            });
        }
    }
}
