//! The host device: the same trace at the same addresses, with each op's host twin, on all CPU cores.

mod arena;
mod attention;
mod backend;
mod delta;
mod dense;
mod digits;
mod dispatch;
mod exchange;
mod integer_attention;
mod lanes;
mod memory;
mod product;
mod rowwise;
mod threads;
mod vectors;
mod words;
mod worker;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;
use std::sync::Arc;

use vttc_plan::mailbox::{Step, port};
use vttc_plan::{CheckedPlan, RowSetId, Work};
use zerocopy::{FromZeros, IntoBytes};

use self::memory::Memory;
use self::threads::Threads;
use crate::Error;
use crate::machine::{Machine, Spot, Status, chips_that_need};

#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct HostOptions {
    /// 0 for one on each CPU core.
    pub threads: usize,
    /// Use no vector instructions by name, and no shortcut for a lane program. The bits are the same.
    pub portable: bool,
}

pub struct Host {
    memory: Arc<Memory>,
    threads: Threads,
    eager: bool,
    /// The running trace, and those of its phases that have yet to start.
    trace: usize,
    phases: Range<usize>,
    /// The commands of the running phase that have yet to run.
    remaining: Range<usize>,
    /// The count of events, and the scheduler's turns since that changed.
    silence: (u32, u64),
}

impl Host {
    pub fn load(plan: Arc<CheckedPlan>, options: HostOptions) -> Result<Host, Error> {
        let memory = Arc::new(Memory::new(plan)?);
        let threads = Threads::new(memory.clone(), options).map_err(|error| Error::Host(error.to_string()))?;
        Ok(Host { memory, threads, eager: false, trace: 0, phases: 0..0, remaining: 0..0, silence: (0, 0) })
    }

    /// How many rows a set has now.
    fn count(&self, id: RowSetId) -> Result<u32, String> {
        let manifest = self.memory.manifest();
        let set = manifest.row_set(id);
        let count = self.memory.word(set.count)?;
        let is_possible = count <= set.most.min(manifest.traces[self.trace].rows);
        is_possible.then_some(count).ok_or_else(|| format!("its set {} has {count} rows, which cannot be", set.name))
    }

    fn run(&mut self, index: usize) -> Result<(), Error> {
        let command = self.memory.command(index);
        let fault = |what: String| Error::Fault { commands: format!("command {index}, `{}`", command.name), what };
        let rows = command.per_row.map_or(Ok(1), |set| self.count(set)).map_err(fault)?;
        let outcome = match command.work {
            Work::Exchange(op) => exchange::run(op, &command.operands, &self.memory, &|set| self.count(set)),
            _ => (0..self.memory.manifest().chips as usize).try_for_each(|chip| {
                self.memory.select(chip);
                self.threads.run(index, command.items * rows)
            }),
        };
        self.memory.select(0);
        outcome.map_err(fault)
    }

    /// The next command of this step, past any phase whose set of rows is empty.
    fn next_command(&mut self) -> Result<Option<usize>, Error> {
        while self.remaining.is_empty() {
            let Some(phase) = self.phases.next() else { break };
            let phase = &self.memory.manifest().traces[self.trace].phases[phase];
            let fault = |what: String| Error::Fault { commands: format!("phase `{}`", phase.name), what };
            let is_skipped = phase.needs.map_or(Ok(1), |set| self.count(set)).map_err(fault)? == 0;
            let (first, end) = (self.remaining.end, self.remaining.end + phase.commands.len());
            self.remaining = if is_skipped { end..end } else { first..end };
        }
        Ok(self.remaining.next())
    }

    /// Runs the scheduler, and returns whether it found anything to do.
    fn schedule(&mut self) -> Result<bool, Error> {
        let memory = self.memory.clone();
        let manifest = memory.manifest();
        let (mut step, mut events) = (Step::new_zeroed(), 0u32);
        self.trace = 0;
        (0..manifest.scheduling_commands()).try_for_each(|index| self.run(index))?;
        self.read(Spot { buffer: manifest.ports[port::STEP], record: 0, offset: 0 }, step.as_mut_bytes())?;
        self.read(Spot { buffer: manifest.ports[port::EVENTS], record: 0, offset: 0 }, events.as_mut_bytes())?;
        self.silence = (events, if events == self.silence.0 { self.silence.1 + 1 } else { 0 });

        // Every step feeds a position to the model or its drafter, so an honest scheduler cannot be silent for longer.
        let talks = self.silence.1 <= 2 * u64::from(manifest.slots) * (u64::from(manifest.context) + 8);
        let trace = manifest
            .traces
            .get(step.trace as usize)
            .filter(|trace| step.samples <= step.rows && step.rows <= trace.rows);
        let Some(trace) = trace.filter(|_| talks) else {
            return Err(Error::Fault {
                commands: "the scheduler".into(),
                what: "it asked for a step that cannot be".into(),
            });
        };
        self.trace = step.trace as usize;
        let first: usize =
            manifest.traces[..self.trace].iter().flat_map(|trace| &trace.phases).map(|it| it.commands.len()).sum();
        (self.phases, self.remaining) = (0..if self.trace == 0 { 0 } else { trace.phases.len() }, first..first);
        Ok(step.trace != 0)
    }
}

impl Machine for Host {
    fn write(&mut self, spot: Spot, bytes: &[u8]) -> Result<(), Error> {
        (0..chips_that_need(self.memory.manifest(), spot.buffer)).rev().try_for_each(|chip| {
            self.memory.select(chip);
            self.memory.write_spot(spot, bytes).map_err(Error::BadJob)
        })
    }

    fn read_chip(&mut self, chip: usize, spot: Spot, bytes: &mut [u8]) -> Result<(), Error> {
        self.memory.select(chip);
        let outcome = self.read(spot, bytes);
        self.memory.select(0);
        outcome
    }

    fn read(&mut self, spot: Spot, bytes: &mut [u8]) -> Result<(), Error> {
        self.memory.read_spot(spot, bytes).map_err(Error::BadJob)
    }

    fn fill_scratch(&mut self, word: u32) -> Result<(), Error> {
        self.threads.fill_scratch(word);
        Ok(())
    }

    fn start(&mut self, eager: bool) -> Result<(), Error> {
        self.eager = eager;
        Ok(())
    }

    /// One command if eager. Otherwise a step and the scheduler after it, so that its tokens are out at once.
    fn advance(&mut self) -> Result<Status, Error> {
        while let Some(index) = self.next_command()? {
            self.run(index)?;
            if self.eager {
                return Ok(Status::Held(index));
            }
        }
        Ok(match self.schedule()? {
            false => Status::Halted,
            true if self.eager => Status::Held(0),
            true => Status::Running,
        })
    }

    fn advance_to_head(&mut self) -> Result<Status, Error> {
        let is_head_next = |host: &Host| {
            let next = host.memory.manifest().traces[host.trace].phases[host.phases.clone()].first();
            host.remaining.is_empty() && next.is_none_or(|phase| phase.needs == Some(RowSetId::SAMPLED))
        };
        if self.eager || is_head_next(self) {
            return self.advance();
        }
        while !is_head_next(self)
            && let Some(index) = self.next_command()?
        {
            self.run(index)?;
        }
        Ok(Status::Running)
    }

    fn park(&mut self) -> Result<(), Error> {
        Ok(())
    }
}
