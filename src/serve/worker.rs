//! The device's thread: gives requests their slots in order of arrival, and passes their tokens on.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, mpsc};
use vttc_runtime::{Engine, Error, Job, Update};
use vttc_text::Tokenizer;

use super::error::ApiError;
use super::metrics::{Metrics, Outcome};
use super::reply::{Ending, Piece, Reply};
use crate::progress::note;

const PARK_AFTER: Duration = Duration::from_secs(5);

pub struct Order {
    pub job: Job,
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

struct Running {
    order: Order,
    cancelled: bool,
}

struct Worker<'a> {
    tokenizer: &'a Tokenizer,
    metrics: &'a Metrics,
    waiting: VecDeque<Order>,
    slots: Vec<Option<Running>>,
}

/// Works until the inbox is closed. Once the device has failed, every order gets that error.
pub fn run(engine: Engine, tokenizer: &Tokenizer, inbox: &Receiver<Order>, metrics: &Metrics) -> anyhow::Result<()> {
    let slots = (0..engine.free_slots()).map(|_| None).collect();
    let mut worker = Worker { tokenizer, metrics, waiting: VecDeque::new(), slots };
    let failure = match catch_unwind(AssertUnwindSafe(|| worker.drive(engine, inbox))) {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the device's thread panicked".into(),
    };
    note(format_args!("error: {failure}; /health now reports it, and every request is refused"));
    metrics.record(|counts| (counts.failure, counts.running) = (Some(failure.clone()), 0));
    let running = worker.slots.into_iter().flatten().map(|running| running.order);
    for order in running.chain(worker.waiting).chain(inbox) {
        metrics.count(Outcome::Failed);
        order.close(Event::Failed(ApiError::DeviceFailed(failure.clone())));
    }
    anyhow::bail!(failure)
}

impl Order {
    /// Frees the place first, so that the client's next request finds it.
    fn close(self, last: Event) {
        drop(self.place);
        _ = self.events.try_send(last);
    }
}

impl Worker<'_> {
    fn drive(&mut self, mut engine: Engine, inbox: &Receiver<Order>) -> Result<(), Error> {
        loop {
            if engine.is_idle() && self.waiting.is_empty() {
                let Some(order) = wait(&mut engine, inbox)? else { return Ok(()) };
                self.waiting.push_back(order);
            }
            self.waiting.extend(inbox.try_iter());
            self.drop_unwanted(&mut engine)?;
            self.fill_slots(&mut engine)?;
            for update in engine.poll()? {
                self.pass_on(&engine, update);
            }
        }
    }

    fn drop_unwanted(&mut self, engine: &mut Engine) -> Result<(), Error> {
        self.waiting.retain(|order| {
            let gone = order.events.is_closed();
            if gone {
                self.metrics.count(Outcome::Dropped);
            }
            !gone
        });
        for (slot, running) in self.slots.iter_mut().enumerate() {
            if let Some(Running { order, cancelled: cancelled @ false }) = running
                && (order.events.is_closed() || order.reply.ending().is_some())
            {
                *cancelled = true;
                engine.cancel(slot)?;
            }
        }
        Ok(())
    }

    fn fill_slots(&mut self, engine: &mut Engine) -> Result<(), Error> {
        // An order stays in the queue until it has its slot, so that it hears of a failure on the way.
        while let Some(order) = self.waiting.front().filter(|_| engine.free_slots() > 0) {
            let slot = engine.submit(&order.job)?;
            self.metrics.record(|counts| {
                counts.running += 1;
                counts.prompt_tokens += order.job.prompt.len();
                counts.cached_tokens += engine.reused(slot);
            });
            self.slots[slot] = self.waiting.pop_front().map(|order| Running { order, cancelled: false });
        }
        Ok(())
    }

    fn pass_on(&mut self, engine: &Engine, update: Update) {
        let (slot, finished, has_token) = (update.slot, update.finish.is_some(), update.token.is_some());
        let Some(Running { order, .. }) = &mut self.slots[slot] else { return };
        if has_token {
            self.metrics.record(|counts| {
                counts.generated_tokens += 1;
                if order.reply.tokens() == 0 {
                    counts.first_token.observe(order.arrived.elapsed());
                }
            });
        }
        if let Some(piece) = order.reply.push(self.tokenizer, update) {
            _ = order.events.try_send(Event::Piece(piece));
        }
        if let Some(ending) = order.reply.ending()
            && let Some(Running { order, .. }) = self.slots[slot].take_if(|_| finished)
        {
            self.metrics.record(|counts| {
                counts.running -= 1;
                counts.whole_request.observe(order.arrived.elapsed());
            });
            self.metrics.count(if ending == Ending::Cancelled { Outcome::Dropped } else { Outcome::Finished });
            let usage =
                Usage { prompt: order.job.prompt.len(), cached: engine.reused(slot), completion: order.reply.tokens() };
            order.close(Event::End(ending, usage));
        }
    }
}

/// `None` when no order can come any more.
fn wait(engine: &mut Engine, inbox: &Receiver<Order>) -> Result<Option<Order>, Error> {
    match inbox.recv_timeout(PARK_AFTER) {
        Err(RecvTimeoutError::Timeout) => engine.park().map(|()| inbox.recv().ok()),
        received => Ok(received.ok()),
    }
}
