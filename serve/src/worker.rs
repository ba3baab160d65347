//! The device's thread: hands requests to the dispatcher, and passes their tokens on.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, mpsc};
use vttc_engine::{Dispatcher, Ending, Monitor, Piece, Reply, Update};
use vttc_runtime::{Error, Job};
use vttc_text::Tokenizer;

use crate::error::ApiError;
use crate::metrics::{Metrics, Outcome};

const PARK_AFTER: Duration = Duration::from_secs(5);

pub struct Order {
    pub job: Job,
    pub client: Client,
}

/// Who waits for a job's tokens.
pub struct Client {
    pub reply: Reply,
    /// Has room for the whole reply, so a client that reads slowly holds nobody up. Closed when the client has gone.
    pub events: mpsc::Sender<Event>,
    /// The request's place in a slot or in the queue.
    pub place: OwnedSemaphorePermit,
    pub arrived: Instant,
}

pub enum Event {
    Piece(Piece),
    End(Ending, Usage),
    Failed(ApiError),
}

/// Counts of tokens.
#[derive(Clone, Copy)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
}

struct Open {
    client: Client,
    prompt_tokens: usize,
    /// Known once the job has a slot.
    cached_tokens: Option<usize>,
}

struct Worker<'a> {
    tokenizer: &'a Tokenizer,
    metrics: &'a Metrics,
    /// By their keys in the dispatcher.
    open: BTreeMap<usize, Open>,
    next_key: usize,
}

/// Works until the inbox is closed. Once the device has failed, every order gets that error.
pub fn run(
    dispatcher: Dispatcher,
    tokenizer: &Tokenizer,
    inbox: &Receiver<Order>,
    metrics: &Metrics,
    monitor: &dyn Monitor,
) -> anyhow::Result<()> {
    let mut worker = Worker { tokenizer, metrics, open: BTreeMap::new(), next_key: 0 };
    let failure = match catch_unwind(AssertUnwindSafe(|| worker.work(dispatcher, inbox))) {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the device's thread panicked".into(),
    };
    monitor.note(format_args!("error: {failure}; /health now reports it, and every request is refused"));
    metrics.record(|counts| (counts.failure, counts.running) = (Some(failure.clone()), 0));
    for client in worker.open.into_values().map(|open| open.client).chain(inbox.iter().map(|order| order.client)) {
        metrics.count(Outcome::Failed);
        client.close(Event::Failed(ApiError::DeviceFailed(failure.clone())));
    }
    anyhow::bail!(failure)
}

impl Client {
    /// Frees the place first, so that the client's next request finds it.
    fn close(self, last: Event) {
        drop(self.place);
        _ = self.events.try_send(last);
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
            for (&key, Open { client, .. }) in &self.open {
                if client.events.is_closed() || client.reply.ending().is_some() {
                    dispatcher.cancel(key)?;
                }
            }
            for (key, event) in dispatcher.poll()? {
                match event {
                    vttc_engine::Event::Started { cached } => self.start(key, cached),
                    vttc_engine::Event::Update(update) => self.pass_on(key, update),
                }
            }
        }
    }

    fn accept(&mut self, dispatcher: &mut Dispatcher, Order { job, client }: Order) {
        self.open.insert(self.next_key, Open { client, prompt_tokens: job.prompt.len(), cached_tokens: None });
        dispatcher.add(self.next_key, job);
        self.next_key += 1;
    }

    fn start(&mut self, key: usize, cached: usize) {
        let Some(open) = self.open.get_mut(&key) else { return };
        open.cached_tokens = Some(cached);
        self.metrics.record(|counts| {
            counts.running += 1;
            counts.prompt_tokens += open.prompt_tokens;
            counts.cached_tokens += cached;
        });
    }

    fn pass_on(&mut self, key: usize, update: Update) {
        let Some(Open { client, .. }) = self.open.get_mut(&key) else { return };
        let finished = update.finish.is_some();
        if update.token.is_some() {
            self.metrics.record(|counts| {
                counts.generated_tokens += 1;
                if client.reply.tokens() == 0 {
                    counts.first_token.observe(client.arrived.elapsed());
                }
            });
        }
        if let Some(piece) = client.reply.push(self.tokenizer, update) {
            _ = client.events.try_send(Event::Piece(piece));
        }
        if let Some(ending) = client.reply.ending().filter(|_| finished)
            && let Some(open) = self.open.remove(&key)
        {
            self.finish(open, ending);
        }
    }

    fn finish(&self, Open { client, prompt_tokens, cached_tokens }: Open, ending: Ending) {
        if cached_tokens.is_some() {
            self.metrics.record(|counts| {
                counts.running -= 1;
                counts.whole_request.observe(client.arrived.elapsed());
            });
        }
        self.metrics.count(if ending == Ending::Cancelled { Outcome::Dropped } else { Outcome::Finished });
        let usage =
            Usage { prompt: prompt_tokens, cached: cached_tokens.unwrap_or(0), completion: client.reply.tokens() };
        client.close(Event::End(ending, usage));
    }
}

/// `None` when no order can come any more.
fn wait(dispatcher: &mut Dispatcher, inbox: &Receiver<Order>) -> Result<Option<Order>, Error> {
    match inbox.recv_timeout(PARK_AFTER) {
        Err(RecvTimeoutError::Timeout) => dispatcher.park().map(|()| inbox.recv().ok()),
        received => Ok(received.ok()),
    }
}
