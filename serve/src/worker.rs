//! The device's thread: hands requests' jobs to the dispatcher, and passes their tokens on.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;
use vttc_engine::{Dispatcher, Ending, GRAMMAR_FAILED, Piece, Reply, Update};
use vttc_runtime::Error;
use vttc_text::Tokenizer;

use crate::error::ApiError;
use crate::health::Health;
use crate::http::Place;
use crate::log::Log;
use crate::metrics::{Metrics, Outcome};
use crate::prepare::Choice;
use crate::request::MAX_CHOICES;

const PARK_AFTER: Duration = Duration::from_secs(5);

pub struct Order {
    pub choices: Vec<Choice>,
    pub client: Client,
}

/// Who waits for a request's tokens.
pub struct Client {
    /// Keeps all that has not been read, so a slow reader holds nobody up. Closed when the client has gone.
    pub events: UnboundedSender<Event>,
    pub place: Place,
    pub path: &'static str,
    pub arrived: Instant,
}

/// The last of a request's events is `Done` or `Failed`.
pub enum Event {
    Piece { choice: usize, piece: Piece },
    Ended { choice: usize, ending: Ending, stop_string: Option<String> },
    Done(Usage),
    Failed(ApiError),
}

/// Counts of tokens.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
    /// Those of the completion that were reasoning, if that was separated.
    pub reasoning: usize,
}

/// A request that has not ended.
struct Open {
    client: Client,
    choices: Vec<OpenChoice>,
    unfinished: usize,
    usage: Usage,
    has_started: bool,
    has_token: bool,
    is_dropped: bool,
}

struct OpenChoice {
    reply: Reply,
    prompt_tokens: usize,
    counts_prompt: bool,
}

struct Worker<'a> {
    tokenizer: &'a Tokenizer,
    health: &'a Health,
    metrics: &'a Metrics,
    log: &'a Log,
    /// By their numbers. A job's key in the dispatcher is its request's number times [`MAX_CHOICES`], plus its choice.
    open: BTreeMap<usize, Open>,
    next_number: usize,
}

/// Works until the inbox is closed. Once the device or the plan has failed, every order gets that error.
pub fn run(
    dispatcher: Dispatcher,
    tokenizer: &Tokenizer,
    inbox: &Receiver<Order>,
    (health, metrics, log): (&Health, &Metrics, &Log),
) {
    let mut worker = Worker { tokenizer, health, metrics, log, open: BTreeMap::new(), next_number: 0 };
    let outcome = catch_unwind(AssertUnwindSafe(|| worker.work(dispatcher, inbox)));
    let failure = match (outcome, health.failure()) {
        (Ok(Ok(())), None) => return,
        (_, Some(failure)) => failure,
        // A plan that has changed can make the device fail, and is then the cause to report.
        (Ok(Err(error)), None) => health.check().unwrap_or_else(|| health.fail(error.to_string())),
        (Err(_), None) => health.check().unwrap_or_else(|| health.fail("the device's thread panicked".into())),
    };
    metrics.running.set(0);
    for client in worker.open.into_values().map(|open| open.client).chain(inbox.iter().map(|order| order.client)) {
        metrics.count(Outcome::Failed);
        client.close(log, "failed", Event::Failed(ApiError::DeviceFailed(failure.into())));
    }
}

impl Client {
    /// Frees the place first, so that the client's next request finds it.
    fn close(self, log: &Log, summary: &str, last: Event) {
        log.line(format_args!("POST {} after {:.2} s: {summary}", self.path, self.arrived.elapsed().as_secs_f64()));
        drop(self.place);
        _ = self.events.send(last);
    }
}

impl Worker<'_> {
    fn work(&mut self, mut dispatcher: Dispatcher, inbox: &Receiver<Order>) -> Result<(), Error> {
        loop {
            if dispatcher.is_idle() {
                let Some(order) = wait(&mut dispatcher, inbox)? else { return Ok(()) };
                self.accept(&mut dispatcher, order);
            }
            inbox.try_iter().for_each(|order| self.accept(&mut dispatcher, order));
            self.drop_unwanted(&mut dispatcher)?;
            let events = dispatcher.poll()?;
            self.metrics.follow(dispatcher.engine());
            // After the work and before its results leave, so that no token of changed weights gets out.
            if !events.is_empty() && self.health.check().is_some() {
                return Ok(());
            }
            for (key, event) in events {
                match event {
                    vttc_engine::Event::Started { cached } => self.start(key, cached),
                    vttc_engine::Event::Update(update) => self.pass_on(&mut dispatcher, key, update)?,
                }
            }
        }
    }

    fn accept(&mut self, dispatcher: &mut Dispatcher, Order { choices, client }: Order) {
        let (mut usage, unfinished) = (Usage::default(), choices.len());
        let add = |(Choice { job, reply, counts_prompt }, key)| {
            let prompt_tokens = job.prompt.len() + job.given.len();
            usage.prompt += if counts_prompt { prompt_tokens } else { 0 };
            dispatcher.add(key, job);
            OpenChoice { reply, prompt_tokens, counts_prompt }
        };
        let choices = choices.into_iter().zip(self.next_number * MAX_CHOICES..).map(add).collect();
        let open = Open { client, choices, unfinished, usage, has_started: false, has_token: false, is_dropped: false };
        self.open.insert(self.next_number, open);
        self.next_number += 1;
    }

    fn drop_unwanted(&mut self, dispatcher: &mut Dispatcher) -> Result<(), Error> {
        for (number, open) in &mut self.open {
            if !open.is_dropped && open.client.events.is_closed() {
                open.is_dropped = true;
                (0..open.choices.len()).try_for_each(|choice| dispatcher.cancel(number * MAX_CHOICES + choice))?;
            }
        }
        Ok(())
    }

    fn start(&mut self, key: usize, cached: usize) {
        let Some(open) = self.open.get_mut(&(key / MAX_CHOICES)) else { return };
        let choice = &open.choices[key % MAX_CHOICES];
        open.usage.cached += if choice.counts_prompt { cached } else { 0 };
        self.metrics.prompt_tokens.inc_by(choice.prompt_tokens as u64);
        self.metrics.cached_tokens.inc_by(cached as u64);
        if !std::mem::replace(&mut open.has_started, true) {
            self.metrics.running.inc();
        }
    }

    fn pass_on(&mut self, dispatcher: &mut Dispatcher, key: usize, update: Update) -> Result<(), Error> {
        let (number, choice, has_left_slot) = (key / MAX_CHOICES, key % MAX_CHOICES, update.finish.is_some());
        let Some(open) = self.open.get_mut(&number) else { return Ok(()) };
        if update.token.is_some() && open.choices[choice].reply.is_generating() {
            self.metrics.generated_tokens.inc();
            if !std::mem::replace(&mut open.has_token, true) {
                self.metrics.first_token.observe(open.client.arrived.elapsed().as_secs_f64());
            }
        }
        let reply = &mut open.choices[choice].reply;
        if let Some(piece) = reply.push(self.tokenizer, update) {
            _ = open.client.events.send(Event::Piece { choice, piece });
        }
        let Some(ending) = reply.ending() else { return Ok(()) };
        if !has_left_slot {
            return dispatcher.cancel(key);
        }
        open.usage.completion += reply.tokens();
        open.usage.reasoning += reply.reasoning_tokens();
        open.unfinished -= 1;
        if ending == Ending::GrammarFailed {
            (0..open.choices.len()).try_for_each(|other| dispatcher.cancel(number * MAX_CHOICES + other))?;
        } else {
            let stop_string = reply.stop_string().map(String::from);
            _ = open.client.events.send(Event::Ended { choice, ending, stop_string });
        }
        if open.unfinished == 0
            && let Some(open) = self.open.remove(&number)
        {
            self.finish(open);
        }
        Ok(())
    }

    fn finish(&self, Open { client, choices, usage, has_started, .. }: Open) {
        if has_started {
            self.metrics.running.dec();
            self.metrics.whole_request.observe(client.arrived.elapsed().as_secs_f64());
        }
        let has = |ending| choices.iter().any(|choice| choice.reply.ending() == Some(ending));
        if has(Ending::GrammarFailed) {
            self.metrics.count(Outcome::Failed);
            return client.close(
                self.log,
                "its grammar failed",
                Event::Failed(ApiError::invalid(None, GRAMMAR_FAILED)),
            );
        }
        self.metrics.count(if has(Ending::Cancelled) { Outcome::Dropped } else { Outcome::Finished });
        let endings = [
            (Ending::Cancelled, "the client left"),
            (Ending::ContextFull, "the context is full"),
            (Ending::MaxTokens, "reached max_tokens"),
            (Ending::ToolCalls, "called tools"),
        ];
        let why = endings.into_iter().find(|(ending, _)| has(*ending)).map_or("stopped", |(_, words)| words);
        let Usage { prompt, cached, completion, .. } = usage;
        client.close(
            self.log,
            &format!("{prompt} tokens in, {cached} of them cached; {completion} out; {why}"),
            Event::Done(usage),
        );
    }
}

/// `None` when no order can come any more.
fn wait(dispatcher: &mut Dispatcher, inbox: &Receiver<Order>) -> Result<Option<Order>, Error> {
    match inbox.recv_timeout(PARK_AFTER) {
        Err(RecvTimeoutError::Timeout) => dispatcher.park().map(|()| inbox.recv().ok()),
        received => Ok(received.ok()),
    }
}
