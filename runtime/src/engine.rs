//! The host's side of generation: hand prompts over, start the device, and read tokens from its ring.

mod pause;
mod slots;

use std::mem::offset_of;
use std::sync::Arc;

use vttc_plan::mailbox::{self, Event, HISTORY_TOKENS, Header, RING_EVENTS, Request, finish, port};
use vttc_plan::{BufferId, CheckedPlan, Kind, Manifest, lookup};
use zerocopy::{FromZeros, IntoBytes};

pub use self::pause::{Inspector, Pause};
use self::slots::{Slot, Standing};
use crate::cache::{Cache, Fixed, PoolUsage};
use crate::chip::Chip;
use crate::host::{Host, HostOptions};
use crate::loaded::{Joined, Loaded, Ring};
use crate::machine::{Machine, Spot, Status};
use crate::steering::Steerer;
use crate::{Error, Finish, Job, MAX_TOP_LOGPROBS, Token, Update};

pub enum Device {
    Host(HostOptions),
    /// A card, the simulator or the emulator.
    Chip(Box<dyn Chip>),
}

/// What speculative decoding has done since the plan was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DraftCounts {
    /// The times that the model took a sequence's drafts.
    pub rounds: u64,
    pub drafted: u64,
    pub accepted: u64,
}

pub struct Engine {
    plan: Arc<CheckedPlan>,
    machine: Box<dyn Machine>,
    slots: Vec<Slot>,
    steerer: Steerer,
    cache: Cache,
    running: bool,
    eager: bool,
    events_read: u32,
    events_acknowledged: u32,
    jobs: u64,
    drafts: DraftCounts,
    round_trips: u64,
}

impl Engine {
    /// Puts a plan on a device. `progress` gets each further run of bytes, and can stop the loading with an error.
    pub fn load(
        plan: Arc<CheckedPlan>,
        device: Device,
        progress: &mut dyn FnMut(u64) -> Result<(), Error>,
    ) -> Result<Engine, Error> {
        let machine: Box<dyn Machine> = match device {
            Device::Host(options) => Box::new(Host::load(plan.clone(), options)?),
            Device::Chip(chip) => Box::new(Loaded::alone(plan.clone(), chip, progress)?),
        };
        Engine::on(machine, plan)
    }

    /// The same for a plan of several chips. The host device takes such a plan by itself.
    pub fn load_on_ring(
        plan: Arc<CheckedPlan>,
        ring: Ring,
        progress: &mut dyn FnMut(u64) -> Result<(), Error>,
    ) -> Result<Engine, Error> {
        Engine::on(Box::new(Joined::load(plan.clone(), ring, progress)?), plan)
    }

    fn on(machine: Box<dyn Machine>, plan: Arc<CheckedPlan>) -> Result<Engine, Error> {
        let mut engine = Engine {
            slots: vec![Slot::new(); plan.manifest().slots as usize],
            cache: Cache::new(plan.manifest()),
            steerer: Steerer::new(plan.manifest().slots as usize),
            plan,
            machine,
            running: false,
            eager: false,
            events_read: 0,
            events_acknowledged: 0,
            jobs: 0,
            drafts: DraftCounts::default(),
            round_trips: 0,
        };
        if let Cache::Fixed(_) = engine.cache {
            engine.write_pages(0, 0, &Fixed::page_table(engine.plan.manifest()))?;
        }
        Ok(engine)
    }

    pub fn plan(&self) -> &Arc<CheckedPlan> {
        &self.plan
    }

    /// From the next start of the device on, has it wait for the host after every command.
    pub fn set_eager(&mut self, eager: bool) {
        self.eager = eager;
    }

    /// How often the device has needed the host in order to go on.
    pub fn round_trips(&self) -> u64 {
        self.round_trips
    }

    pub fn draft_counts(&self) -> DraftCounts {
        self.drafts
    }

    pub fn free_slots(&self) -> usize {
        self.slots.iter().filter(|slot| slot.standing == Standing::Free).count()
    }

    /// Whether there is nothing left to poll for.
    pub fn is_idle(&self) -> bool {
        !self.running && self.free_slots() == self.slots.len()
    }

    /// How many tokens of its prompt a slot's job found in the cache, once it has started.
    pub fn reused(&self, slot: usize) -> usize {
        self.slots[slot].reused.unwrap_or(0)
    }

    /// Whether a slot's job has reached the device. Until then it waits for the pool.
    pub fn has_started(&self, slot: usize) -> bool {
        self.slots[slot].reused.is_some()
    }

    /// `None` for a plan of format 1, which has no pool.
    pub fn pool_usage(&self) -> Option<PoolUsage> {
        if let Cache::Pool(pool) = &self.cache { Some(pool.usage()) } else { None }
    }

    /// Says what is wrong with a job, without needing a device.
    pub fn validate(manifest: &Manifest, job: &Job) -> Result<(), Error> {
        job.validate(manifest)
    }

    /// Gives a job a free slot, and returns that. It joins the others at the next step, or once the pool has room.
    pub fn submit(&mut self, job: &Job) -> Result<usize, Error> {
        let plan = self.plan.clone();
        let manifest = plan.manifest();
        job.validate(manifest)?;
        let room = manifest.context as usize + 1 - job.prompt.len();
        let mut request = Request {
            prompt_end: job.prompt.len() as u32,
            end: (job.prompt.len() + job.max_tokens.min(room)) as u32,
            stop_count: job.stop_tokens.len() as u32,
            sampling: job.sampling,
            needs: job.needs(),
            ..Request::new_zeroed()
        };
        request.stop_tokens[..job.stop_tokens.len()].copy_from_slice(&job.stop_tokens);
        let mut slot = Slot {
            standing: Standing::Waiting,
            request,
            tokens: job.prompt.clone(),
            reuse: job.reuse,
            checkpoint: job.checkpoint,
            skip: job.skip,
            drafting: match job.drafting {
                mailbox::drafting::ADAPTIVE if !job.reuse => mailbox::drafting::LAST_TURN,
                asked => asked,
            },
            arrival: self.jobs,
            limited_by_context: job.max_tokens > room,
            ..Slot::new()
        };
        let mut free = (0..self.slots.len()).filter(|&index| self.slots[index].standing == Standing::Free);
        let index =
            if let Cache::Fixed(fixed) = &self.cache { fixed.choose(free, &slot.wanted()) } else { free.next() };
        let index = index.ok_or(Error::NoFreeSlot(self.slots.len()))?;

        let first_record = index as u32 * mailbox::history_records(manifest.context);
        self.steerer.start(&mut *self.machine, manifest, index, job)?;
        let history = [&job.prompt[..], &job.given].concat();
        for (record, tokens) in (first_record..).zip(history.chunks(HISTORY_TOKENS as usize)) {
            self.machine.write(Spot { buffer: manifest.ports[port::HISTORY], record, offset: 0 }, tokens.as_bytes())?;
        }
        if let Some(&buffer) = manifest.ports.get(port::LOOKUP) {
            let table = lookup::table(&job.prompt, manifest.context);
            let records = table.chunks(lookup::RECORD_ENTRIES as usize);
            for (record, entries) in ((index * records.len()) as u32..).zip(records) {
                self.machine.write(Spot { buffer, record, offset: 0 }, entries.as_bytes())?;
            }
        }
        slot.request.serial = self.slots[index].request.serial;
        (self.slots[index], self.jobs) = (slot, self.jobs + 1);
        self.share_out()?;
        Ok(index)
    }

    fn write_request(&mut self, record: usize, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.machine
            .write(Spot { buffer: self.plan.manifest().ports[port::REQUESTS], record: record as u32, offset }, bytes)
    }

    /// Ends a slot's job before the next step. Its last update still comes.
    pub fn cancel(&mut self, slot: usize) -> Result<(), Error> {
        self.slots[slot].is_cancelled = true;
        self.recall(slot)
    }

    /// Lets the device work for a moment, and returns what it has produced.
    pub fn poll(&mut self) -> Result<Vec<Update>, Error> {
        self.poll_inspecting(&mut |_| Ok(()))
    }

    pub fn poll_inspecting(&mut self, inspector: &mut Inspector) -> Result<Vec<Update>, Error> {
        let mut updates = self.drop_cancelled();
        if updates.is_empty() && !self.is_idle() {
            self.advance(inspector)?;
            let heard = self.events_read;
            updates = self.read_events()?;
            if self.events_read == heard {
                return Ok(updates);
            }
        }
        self.share_out()?;
        Ok(updates)
    }

    fn advance(&mut self, inspector: &mut Inspector) -> Result<(), Error> {
        let jobs = self.slots.len() - self.free_slots();
        let failed = self.steerer.deliver(&mut *self.machine, self.plan.manifest(), jobs)?;
        failed.into_iter().try_for_each(|slot| self.cancel(slot))?;
        if !self.running {
            self.machine.start(self.eager)?;
            self.running = true;
            self.round_trips += 1;
        }
        let status = if self.steerer.pending() > 0 { self.machine.advance_to_head() } else { self.machine.advance() }?;
        if let Status::Held(command) = status {
            inspector(&mut Pause { command, machine: &mut *self.machine, manifest: self.plan.manifest() })?;
            self.round_trips += 1;
        }
        self.running = status != Status::Halted;
        Ok(())
    }

    fn read_events(&mut self) -> Result<Vec<Update>, Error> {
        let events = self.plan.manifest().ports[port::EVENTS];
        let mut written = 0u32;
        self.machine.read(Spot { buffer: events, record: 0, offset: 0 }, written.as_mut_bytes())?;
        let mut updates = Vec::new();
        for _ in 0..written.wrapping_sub(self.events_read).min(RING_EVENTS) {
            let mut event = Event::new_zeroed();
            self.machine.read(
                Spot { buffer: events, record: 1 + self.events_read % RING_EVENTS, offset: 0 },
                event.as_mut_bytes(),
            )?;
            self.events_read = self.events_read.wrapping_add(1);
            updates.extend(self.take(&event)?);
        }
        if self.events_read.wrapping_sub(self.events_acknowledged) >= RING_EVENTS / 4 {
            self.events_acknowledged = self.events_read;
            self.write_request(0, offset_of!(Header, consumed), self.events_read.to_le_bytes().as_slice())?;
        }
        Ok(updates)
    }

    /// `None` if the event only says that a job has been set aside.
    fn take(&mut self, event: &Event) -> Result<Option<Update>, Error> {
        let (index, manifest) = (event.slot as usize, self.plan.manifest());
        let has_token = event.finish != finish::CANCELLED;
        let sound = |slot: &&mut Slot| {
            let in_range =
                slot.tokens.len() <= manifest.context as usize && event.chosen.token < manifest.vocabulary_size;
            slot.is_on_device() && (in_range || !has_token)
        };
        let Some(slot) = self.slots.get_mut(index).filter(sound) else {
            return Err(Error::Fault {
                commands: "the scheduler".into(),
                what: "it reported a token that nobody asked for".into(),
            });
        };
        let finish = match event.finish {
            finish::NOT_YET => None,
            finish::STOP_TOKEN => Some(Finish::StopToken),
            finish::CANCELLED => Some(Finish::Cancelled),
            _ if slot.limited_by_context => Some(Finish::ContextFull),
            _ => Some(Finish::MaxTokens),
        };
        let top = || event.top[..MAX_TOP_LOGPROBS.min(event.top_count as usize)].to_vec();
        let token = has_token.then(|| Token { id: event.chosen.token, logprob: event.chosen.logprob, top: top() });
        slot.tokens.extend(token.as_ref().map(|token| token.id));
        if has_token && manifest.drafts > 0 {
            self.drafts.rounds += u64::from(event.drafted > 0);
            self.drafts.drafted += u64::from(event.drafted);
            self.drafts.accepted += u64::from(event.accepted);
        }
        self.cache.note(index, &slot.tokens[..slot.tokens.len().min(event.fed as usize)], finish.is_some());
        if let Cache::Pool(pool) = &mut self.cache
            && (slot.standing, has_token, slot.is_cancelled) == (Standing::Leaving, false, false)
        {
            (slot.standing, pool.jobs_set_aside) = (Standing::Waiting, pool.jobs_set_aside + 1);
            return Ok(None);
        }
        if finish.is_some() {
            slot.standing = Standing::Free;
        }
        let finish = self.steerer.follow(index, token.as_ref().map(|token| token.id), finish);
        Ok(Some(Update { slot: index, token, finish }))
    }

    /// Runs one job alone, to its end.
    pub fn generate(&mut self, job: &Job) -> Result<(Vec<Token>, Finish), Error> {
        let slot = self.submit(job)?;
        let (mut tokens, mut finish) = (Vec::new(), Finish::Cancelled);
        while !self.is_idle() {
            for update in self.poll()?.into_iter().filter(|update| update.slot == slot) {
                tokens.extend(update.token);
                finish = update.finish.unwrap_or(finish);
            }
        }
        Ok((tokens, finish))
    }

    /// Lowers an idle card's power. The next job raises it again, which takes about a tenth of a second.
    pub fn park(&mut self) -> Result<(), Error> {
        if self.is_idle() { self.machine.park() } else { Ok(()) }
    }

    /// Repeats a word over all memory that a new job may not rely on, to show that none does. The engine must be idle.
    pub fn scramble(&mut self, word: u32) -> Result<(), Error> {
        for (id, buffer) in (0..).zip(&self.plan.manifest().buffers) {
            if matches!(buffer.kind, Kind::Activation | Kind::KvCache | Kind::State | Kind::History) {
                let junk = vec![word; buffer.record_bytes as usize / 4];
                for record in 0..buffer.records {
                    self.machine.write(Spot { buffer: BufferId(id), record, offset: 0 }, junk.as_bytes())?;
                }
            }
        }
        self.cache = Cache::new(self.plan.manifest());
        self.machine.fill_scratch(word)
    }
}
