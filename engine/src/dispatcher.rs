//! Gives jobs their slots in order of arrival, polls the device, and says whose each token is.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use vttc_runtime::{Engine, Error, Finish, Job, Pause, Token};

use crate::jobs;
use crate::monitor::{Interrupted, Monitor};

/// What has happened to a job. Each comes with the key that the job was added under.
#[derive(Debug)]
pub enum Event {
    /// It has reached the device, whose cache already held this many tokens of its prompt.
    Started {
        cached: usize,
    },
    Update(Update),
}

#[derive(Debug)]
pub struct Update {
    /// Absent only when the job was cancelled.
    pub token: Option<Token>,
    /// Set on a job's last update, by which time its slot is free.
    pub finish: Option<Finish>,
}

/// Called after each command of an eager run, with the key of the job in each slot.
pub type Inspector<'a> = dyn FnMut(&mut Pause, &[Option<usize>]) -> Result<(), Error> + 'a;

/// Tokens, and the time that they took by the wall clock.
#[derive(Clone, Copy, Default)]
pub struct Rate {
    tokens: usize,
    time: Duration,
}

impl Rate {
    pub fn per_second(&self) -> f64 {
        if self.time.is_zero() { 0.0 } else { self.tokens as f64 / self.time.as_secs_f64() }
    }
}

struct Running {
    key: usize,
    stop_tokens: Vec<u32>,
    /// How many of its given tokens have yet to come.
    given: usize,
    has_started: bool,
    in_prefill: bool,
    cancelled: bool,
    /// A stop token that the device was not watching for. It is reported once the device has given the slot up.
    stopped_at: Option<Token>,
}

pub struct Dispatcher {
    engine: Engine,
    waiting: VecDeque<(usize, Job)>,
    slots: Vec<Option<Running>>,
    /// For the next poll to return.
    events: Vec<(usize, Event)>,
    prefill: Rate,
    decode: Rate,
}

impl Dispatcher {
    /// The engine must be idle.
    pub fn new(engine: Engine) -> Dispatcher {
        let slots = (0..engine.free_slots()).map(|_| None).collect();
        let (prefill, decode) = Default::default();
        Dispatcher { engine, waiting: VecDeque::new(), slots, events: Vec::new(), prefill, decode }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// See [`Engine::set_eager`].
    pub fn set_eager(&mut self, eager: bool) {
        self.engine.set_eager(eager);
    }

    /// See [`Engine::park`].
    pub fn park(&mut self) -> Result<(), Error> {
        self.engine.park()
    }

    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    /// Whether there is nothing left to poll for.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.events.is_empty() && self.engine.is_idle()
    }

    /// Of prompts' tokens, over the time in which any prompt was being fed.
    pub fn prefill_rate(&self) -> Rate {
        self.prefill
    }

    /// Of generated tokens, over the rest of the time.
    pub fn decode_rate(&self) -> Rate {
        self.decode
    }

    /// Queues a job that [`crate::validate`] accepts. No other unfinished job may have the same key.
    pub fn add(&mut self, key: usize, job: Job) {
        self.waiting.push_back((key, job));
    }

    /// Ends a job before the next step, unless it has ended. Its last update still comes.
    pub fn cancel(&mut self, key: usize) -> Result<(), Error> {
        if let Some(index) = self.waiting.iter().position(|(own, _)| *own == key) {
            self.waiting.remove(index);
            self.events.push((key, Event::Update(Update { token: None, finish: Some(Finish::Cancelled) })));
        }
        let slot = self.slots.iter().position(|running| running.as_ref().is_some_and(|running| running.key == key));
        slot.map_or(Ok(()), |slot| self.cancel_slot(slot))
    }

    fn cancel_slot(&mut self, slot: usize) -> Result<(), Error> {
        match &mut self.slots[slot] {
            Some(running) if !running.cancelled => {
                running.cancelled = true;
                self.engine.cancel(slot)
            }
            _ => Ok(()),
        }
    }

    /// Ends every job, and drops their events.
    fn clear(&mut self) -> Result<(), Error> {
        self.waiting.clear();
        (0..self.slots.len()).try_for_each(|slot| self.cancel_slot(slot))?;
        while !self.is_idle() {
            self.poll()?;
        }
        Ok(())
    }

    /// Fills the free slots, lets the device work for a moment, and returns what has happened.
    pub fn poll(&mut self) -> Result<Vec<(usize, Event)>, Error> {
        self.poll_inspecting(&mut |_, _| Ok(()))
    }

    fn poll_inspecting(&mut self, inspector: &mut Inspector) -> Result<Vec<(usize, Event)>, Error> {
        self.fill_slots()?;
        let keys: Vec<_> = self.slots.iter().map(|running| Some(running.as_ref()?.key)).collect();
        let in_prefill = self.slots.iter().flatten().any(|running| running.in_prefill);
        let start = Instant::now();
        let updates = self.engine.poll_inspecting(&mut |pause| inspector(pause, &keys))?;
        if in_prefill {
            self.prefill.time += start.elapsed();
        } else {
            self.decode.time += start.elapsed();
            self.decode.tokens += updates.len();
        }
        for (slot, running) in self.slots.iter_mut().enumerate() {
            if let Some(running) = running.as_mut().filter(|it| !it.has_started && self.engine.has_started(slot)) {
                running.has_started = true;
                self.events.push((running.key, Event::Started { cached: self.engine.reused(slot) }));
            }
        }
        for update in updates {
            self.take(update.slot, Update { token: update.token, finish: update.finish })?;
        }
        Ok(std::mem::take(&mut self.events))
    }

    fn fill_slots(&mut self) -> Result<(), Error> {
        while self.engine.free_slots() > 0
            && let Some((key, job)) = self.waiting.pop_front()
        {
            let slot = self.engine.submit(&jobs::for_device(&job))?;
            self.prefill.tokens += job.prompt.len();
            self.slots[slot] = Some(Running {
                key,
                stop_tokens: job.stop_tokens,
                given: job.given.len(),
                has_started: false,
                in_prefill: true,
                cancelled: false,
                stopped_at: None,
            });
        }
        Ok(())
    }

    fn take(&mut self, slot: usize, mut update: Update) -> Result<(), Error> {
        let running = self.slots[slot].as_mut().expect("the engine reports only on slots that were given a job");
        running.in_prefill = false;
        if running.given > 0 {
            running.given -= 1;
        } else if running.stopped_at.is_none() {
            running.stopped_at = update.token.take_if(|token| running.stop_tokens.contains(&token.id));
        }
        if running.stopped_at.is_some() {
            if update.finish.is_none() {
                return self.cancel_slot(slot);
            }
            update = Update { token: running.stopped_at.take(), finish: Some(Finish::StopToken) };
        }
        let key = running.key;
        if update.finish.is_some() {
            self.slots[slot] = None;
        }
        self.events.push((key, Event::Update(update)));
        Ok(())
    }

    /// Runs these jobs and no others, each with its index as its key. `watch` hears every event, and can end them all.
    pub fn run<E: From<Error> + From<Interrupted>>(
        &mut self,
        jobs: &[Job],
        monitor: &dyn Monitor,
        mut inspector: Option<&mut Inspector>,
        mut watch: impl FnMut(usize, Event) -> Result<ControlFlow<()>, E>,
    ) -> Result<(), E> {
        // An earlier run may have been interrupted, or its `watch` may have failed or panicked.
        self.clear()?;
        self.waiting.extend(jobs.iter().cloned().enumerate());
        while !self.is_idle() {
            monitor.check()?;
            let events = match &mut inspector {
                Some(inspector) => self.poll_inspecting(inspector)?,
                None => self.poll()?,
            };
            for (index, event) in events {
                if watch(index, event)?.is_break() {
                    return Ok(self.clear()?);
                }
            }
        }
        Ok(())
    }
}
