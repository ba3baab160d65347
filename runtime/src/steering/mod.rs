//! The host's side of [`vttc_plan::steering`]: writes a job's biases, and passes its masks on as they are worked out.

mod grammar;

use std::mem::offset_of;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use vttc_plan::Manifest;
use vttc_plan::mailbox::port;
use vttc_plan::steering::{self, Steering};
use zerocopy::IntoBytes;

use self::grammar::Mask;
pub use self::grammar::{Grammar, Masker};
use crate::machine::{Machine, Spot};
use crate::{Error, Finish, Job};

/// The longest that a poll waits for a mask when no other job could use the time. New jobs wait as long.
const PATIENCE: Duration = Duration::from_millis(2);

/// A slot whose job has a grammar.
struct Guided {
    /// Tells its masks from those of the slot's earlier jobs.
    number: u64,
    /// To the thread that works out its masks.
    tokens: Sender<u32>,
    /// Of its history.
    length: u32,
    has_mask: bool,
    has_failed: bool,
}

pub struct Steerer {
    slots: Vec<Option<Guided>>,
    jobs: u64,
    sender: Sender<Mask>,
    masks: Receiver<Mask>,
}

/// A field of a slot's [`Steering`].
fn field(manifest: &Manifest, slot: usize, offset: usize) -> Spot {
    Spot { buffer: manifest.ports[port::REQUESTS], record: slot as u32 + 1, offset: Steering::OFFSET + offset }
}

fn record(manifest: &Manifest, slot: usize, offset: usize) -> Spot {
    Spot { buffer: manifest.ports[port::STEERING], record: slot as u32, offset }
}

impl Steerer {
    pub fn new(slots: usize) -> Steerer {
        let (sender, masks) = mpsc::channel();
        Steerer { slots: (0..slots).map(|_| None).collect(), jobs: 0, sender, masks }
    }

    /// Comes before the job's request is handed over.
    pub fn start(
        &mut self,
        machine: &mut dyn Machine,
        manifest: &Manifest,
        slot: usize,
        job: &Job,
    ) -> Result<(), Error> {
        let (vocabulary, length) = (manifest.vocabulary_size as usize, job.prompt.len() as u32);
        if !job.biases.is_empty() {
            machine.write(record(manifest, slot, steering::mask_bytes(vocabulary)), job.biases.as_bytes())?;
        }
        let (given_end, biases) = (length + job.given.len() as u32, job.biases.len() as u32);
        machine.write(field(manifest, slot, 0), Steering { given_end, biases, ..Steering::default() }.as_bytes())?;
        if let Some(grammar) = &job.grammar {
            self.jobs += 1;
            let tokens = grammar::follow(grammar.clone(), vocabulary, self.jobs, self.sender.clone())?;
            self.slots[slot] = Some(Guided { number: self.jobs, tokens, length, has_mask: false, has_failed: false });
        }
        Ok(())
    }

    /// How many jobs' masks are being worked out.
    pub fn pending(&self) -> usize {
        self.slots.iter().flatten().filter(|guided| !guided.has_mask && !guided.has_failed).count()
    }

    /// Writes the masks that are ready, and returns the slots whose grammars have failed. `jobs` is how many are running.
    pub fn deliver(
        &mut self,
        machine: &mut dyn Machine,
        manifest: &Manifest,
        jobs: usize,
    ) -> Result<Vec<usize>, Error> {
        let first = (jobs > 0 && self.pending() == jobs).then(|| self.masks.recv_timeout(PATIENCE).ok()).flatten();
        let mut failed = Vec::new();
        for Mask { job, words } in first.into_iter().chain(self.masks.try_iter()) {
            let mut all = self.slots.iter_mut().enumerate().filter_map(|(slot, own)| Some((slot, own.as_mut()?)));
            let Some((slot, guided)) = all.find(|(_, guided)| guided.number == job) else { continue };
            let Some(words) = words else {
                guided.has_failed = true;
                failed.push(slot);
                continue;
            };
            machine.write(record(manifest, slot, 0), words.as_bytes())?;
            machine.write(field(manifest, slot, offset_of!(Steering, mask_for)), guided.length.as_bytes())?;
            guided.has_mask = true;
        }
        Ok(failed)
    }

    /// Takes each of a slot's updates, and returns the finish to report for it.
    pub fn follow(&mut self, slot: usize, token: Option<u32>, finish: Option<Finish>) -> Option<Finish> {
        if finish.is_some() {
            let has_failed = self.slots[slot].take().is_some_and(|guided| guided.has_failed);
            return if has_failed { Some(Finish::GrammarFailed) } else { finish };
        }
        if let (Some(guided), Some(token)) = (&mut self.slots[slot], token) {
            (guided.length, guided.has_mask) = (guided.length + 1, false);
            // The thread ends early only after it has reported a failure.
            _ = guided.tokens.send(token);
        }
        None
    }
}
