//! Takes jobs from their slots to the device, as far as the pool has room for them.
//!
//! Jobs start in order of arrival. A running job gets its pages a little ahead of need. If it has used them up and none is
//! left, the youngest job is *set aside*: it leaves the device, keeps its slot, and later feeds again what has been evicted
//! meanwhile. The pool holds at least one context, so the oldest job can always finish.

use std::mem::offset_of;

use vttc_plan::mailbox::{Lease, PAGE_POSITIONS, Request, port};
use zerocopy::{FromZeros, IntoBytes};

use super::Engine;
use crate::cache::{Cache, Refusal, Wanted};
use crate::machine::Spot;
use crate::{Error, Finish, Update};

/// A job has pages for this many positions more than the host has heard of, so that the device does not wait for it.
const POSITIONS_AHEAD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Free,
    /// For room in the pool.
    Waiting,
    Running,
    /// The device has been told to give the job up for now.
    Leaving,
}

#[derive(Clone)]
pub struct Slot {
    pub standing: Standing,
    /// As it was last handed over.
    pub request: Request,
    /// The prompt and what has been generated.
    pub tokens: Vec<u32>,
    /// These four are as in [`crate::Job`].
    pub reuse: bool,
    pub checkpoint: usize,
    pub skip: usize,
    pub drafting: u32,
    /// The job's number, in order of arrival.
    pub arrival: u64,
    /// How much of the prompt was in the cache, once the job has started.
    pub reused: Option<usize>,
    pub is_cancelled: bool,
    /// Whether the job asked for more tokens than the context has room for.
    pub limited_by_context: bool,
}

impl Slot {
    pub fn new() -> Slot {
        Slot {
            standing: Standing::Free,
            request: Request::new_zeroed(),
            tokens: Vec::new(),
            reuse: false,
            checkpoint: 0,
            skip: 0,
            drafting: 0,
            arrival: 0,
            reused: None,
            is_cancelled: false,
            limited_by_context: false,
        }
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self.standing, Standing::Running | Standing::Leaving)
    }

    pub fn wanted(&self) -> Wanted<'_> {
        let Slot { ref tokens, reuse, checkpoint, skip, .. } = *self;
        // The last token is never fed.
        let positions = self.request.end as usize - 1;
        Wanted { tokens, positions, reuse: reuse || self.reused.is_some(), checkpoint, skip }
    }
}

impl Engine {
    /// The slots of one standing, the oldest job's first.
    fn by_age(&self, standing: Standing) -> Vec<usize> {
        let mut slots: Vec<usize> =
            (0..self.slots.len()).filter(|&slot| self.slots[slot].standing == standing).collect();
        slots.sort_unstable_by_key(|&slot| self.slots[slot].arrival);
        slots
    }

    /// Gives the running jobs the pages that they will soon need, and then starts the others while there is room.
    pub(super) fn share_out(&mut self) -> Result<(), Error> {
        if !self.feed_running()? {
            return Ok(());
        }
        for index in self.by_age(Standing::Waiting) {
            let (slot, wanted) = (&self.slots[index], self.slots[index].wanted());
            match &mut self.cache {
                _ if slot.is_cancelled => {}
                Cache::Fixed(fixed) => {
                    let (resume, checkpoint) = fixed.admit(index, &wanted);
                    let request = &mut self.slots[index].request;
                    (request.checkpoint, request.kept_version) = (checkpoint as u32, resume.version);
                    self.hand_over(index, resume.position.max(self.slots[index].skip))?;
                }
                Cache::Pool(pool) => match pool.admit(index, &wanted) {
                    Ok((start, lease)) => {
                        let (pages, lease) =
                            (pool.pages_of(index).to_vec(), Lease { drafting: slot.drafting, ..lease });
                        self.write_pages(index, 0, &pages)?;
                        self.write_request(index + 1, Lease::OFFSET, lease.as_bytes())?;
                        self.hand_over(index, start)?;
                    }
                    Err(Refusal::SoonCached) => {}
                    Err(Refusal::Full) => break,
                },
            }
        }
        // A prompt that fills its last page would otherwise halt the device after its first token.
        self.feed_running().map(drop)
    }

    /// Returns whether all have the pages that they want.
    fn feed_running(&mut self) -> Result<bool, Error> {
        let (running, page) = (self.by_age(Standing::Running), PAGE_POSITIONS as usize);
        for &index in &running {
            let (slot, Cache::Pool(pool)) = (&self.slots[index], &mut self.cache) else { break };
            let (length, held) = (slot.tokens.len(), pool.pages_of(index).len());
            let wished = (length + POSITIONS_AHEAD).min(slot.wanted().positions).div_ceil(page);
            let new: Vec<u32> = (held..wished).map_while(|_| pool.grow(index)).collect();
            let room = (held + new.len()) * page;
            if !new.is_empty() {
                self.write_pages(index, held, &new)?;
                self.write_request(index + 1, Lease::OFFSET + offset_of!(Lease, room), (room as u32).as_bytes())?;
            }
            if room < length {
                let youngest = running[running.len() - 1];
                if youngest != index && self.by_age(Standing::Leaving).is_empty() {
                    self.slots[youngest].standing = Standing::Leaving;
                    self.recall(youngest)?;
                }
                return Ok(false);
            }
        }
        Ok(self.by_age(Standing::Leaving).is_empty())
    }

    pub(super) fn write_pages(&mut self, slot: usize, first: usize, pages: &[u32]) -> Result<(), Error> {
        let manifest = self.plan.manifest();
        let Some(&buffer) = manifest.ports.get(port::PAGES) else { return Ok(()) };
        let offset = 4 * (slot * manifest.pages_per_slot() as usize + first);
        self.machine.write(Spot { buffer, record: 0, offset }, pages.as_bytes())
    }

    fn hand_over(&mut self, index: usize, start: usize) -> Result<(), Error> {
        let slot = &mut self.slots[index];
        slot.standing = Standing::Running;
        slot.reused.get_or_insert(if slot.skip == 0 { start } else { 0 });
        let request = Request { cancelled: slot.request.serial, start: start as u32, ..slot.request };
        let serial = request.serial.wrapping_add(1);
        slot.request.serial = serial;
        self.write_request(index + 1, 0, request.as_bytes())?;
        self.write_request(index + 1, offset_of!(Request, serial), serial.as_bytes())
    }

    /// Has the device give a slot's job up before the next step.
    pub(super) fn recall(&mut self, slot: usize) -> Result<(), Error> {
        let serial = self.slots[slot].request.serial;
        self.write_request(slot + 1, offset_of!(Request, cancelled), serial.as_bytes())
    }

    /// Ends the jobs that were cancelled while they waited.
    pub(super) fn drop_cancelled(&mut self) -> Vec<Update> {
        let cancelled =
            self.slots.iter_mut().enumerate().filter(|(_, it)| it.standing == Standing::Waiting && it.is_cancelled);
        let end = |(index, slot): (usize, &mut Slot)| {
            slot.standing = Standing::Free;
            Update { slot: index, token: None, finish: self.steerer.follow(index, None, Some(Finish::Cancelled)) }
        };
        cancelled.map(end).collect()
    }
}
