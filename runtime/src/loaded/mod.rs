//! A plan on a chip: starting it, watching it, and holding it after each command of an eager run.

mod chore;
mod joined;
mod load;
mod map;
mod minus_zero;
mod ring;
mod wash;

use std::sync::Arc;
use std::time::{Duration, Instant};

use vttc_isa::tile::{ALL_HELD, NCRISC_HELD, SOFT_RESET, trisc_held};
use vttc_plan::{CheckedPlan, Command, Manifest, abi};
use zerocopy::IntoBytes;

pub use self::joined::Joined;
use self::map::Map;
pub use self::minus_zero::try_minus_zero;
pub use self::ring::{Ring, Route};
use crate::Error;
use crate::chip::{Chip, ChipError, Tile};
use crate::machine::{Machine, Spot, Status, stage_name};

/// The command of a core that has not run since the plan was loaded.
const NOT_STARTED: u32 = u32::MAX;

/// A chip is stuck once it has made no progress for this long by both clocks. A simulated clock is far too slow for
/// the time alone to say so, and a card's far too fast for the count.
const PATIENCE: (u64, Duration) = (50_000_000, Duration::from_secs(5));

pub struct Loaded {
    plan: Arc<CheckedPlan>,
    chip: Box<dyn Chip>,
    map: Map,
    at_full_power: bool,
    eager: bool,
    /// The barrier at which the leader was last seen held.
    held: u32,
    /// The leader's command and its count of arrivals, as they were last seen to change, and when by each clock. The count
    /// of releases will not do: in format 1 the firmware changes that too.
    progress: (Option<[u32; 2]>, u64, Instant),
}

/// The command after the stage that starts at `first`, unless that stage ends a trace.
fn stage_end(manifest: &Manifest, first: usize) -> Option<usize> {
    let end = first + manifest.commands().skip(first).position(|command| command.barrier)? + 1;
    let mut trace_ends = manifest.traces.iter().scan(0, |total, trace| {
        *total += trace.commands().count();
        Some(*total)
    });
    trace_ends.all(|trace_end| trace_end != end).then_some(end)
}

impl Loaded {
    fn word(&mut self, tile: Tile, address: u32) -> Result<u32, ChipError> {
        let mut word = 0u32;
        self.chip.read(tile, address.into(), word.as_mut_bytes())?;
        Ok(word)
    }

    fn set_everywhere(&mut self, address: u32, bytes: &[u8]) -> Result<(), ChipError> {
        self.map.cores.iter().try_for_each(|&tile| self.chip.write(tile, address.into(), bytes))
    }

    fn raise_power(&mut self) -> Result<(), ChipError> {
        if !self.at_full_power {
            self.chip.set_busy(true)?;
            self.at_full_power = true;
        }
        Ok(())
    }

    fn look(&mut self) -> Result<Option<Status>, ChipError> {
        let leader = self.map.leader();
        if self.eager {
            self.chip.write(leader, abi::PERMITTED.into(), self.held.as_bytes())?;
        }
        let clocks = self.chip.advance()?;
        let mut words = [0u32; abi::PRIVATE as usize / 4];
        self.chip.read(leader, 0, words.as_mut_bytes())?;
        let word = |address: u32| words[address as usize / 4];
        if word(abi::HALTED) != 0 {
            self.set_everywhere(SOFT_RESET, ALL_HELD.as_bytes())?;
            return Ok(Some(Status::Halted));
        }
        if word(abi::HELD) != self.held {
            self.held = word(abi::HELD);
            self.progress.0 = None;
            return Ok(Some(Status::Held(self.word(leader, abi::COMMAND)? as usize)));
        }
        let signs = Some([abi::COMMAND, abi::ARRIVED].map(word));
        if signs != self.progress.0 {
            self.progress = (signs, clocks, Instant::now());
        }
        // With fewer cores a stage takes that much longer.
        let clocks_allowed = PATIENCE.0 * u64::from(vttc_plan::Target::CORES) / self.map.cores.len() as u64;
        let (_, then, when) = self.progress;
        Ok((clocks.saturating_sub(then) < clocks_allowed || when.elapsed() < PATIENCE.1).then_some(Status::Running))
    }

    /// The first command of the stage that the leader released last.
    fn stage(&mut self) -> usize {
        let mut command = 0u32;
        // Host memory stays readable after a fault; if not, the scheduler is as good a guess as any.
        _ = self.chip.read_host(abi::HOST_STAGE as usize, command.as_mut_bytes());
        command as usize
    }

    fn explain(&mut self, error: ChipError) -> Error {
        let ChipError::Fault { tile, what } = error else { return error.into() };
        let core = tile.and_then(|tile| self.map.cores.iter().position(|&core| core == tile));
        let own = core.and_then(|core| self.word(self.map.cores[core], abi::COMMAND).ok());
        let (first, manifest) = (self.stage(), self.plan.manifest());
        let commands = match own.filter(|&command| command != NOT_STARTED) {
            Some(own) => stage_name(manifest, own as usize),
            // A core enters the next stage's first command before the barrier, to fetch what needs no inputs.
            None => match stage_end(manifest, first).and_then(|next| Some((next, manifest.commands().nth(next)?))) {
                Some((next, Command { name, .. })) => {
                    format!("{}, or at the start of command {next}, `{name}`", stage_name(manifest, first))
                }
                None => stage_name(manifest, first),
            },
        };
        Error::Fault { commands: core.map_or(commands.clone(), |core| format!("{commands}, on core {core}")), what }
    }

    /// A core that has reached the barrier has gone on to the next stage's first command, so the others are stuck.
    fn stuck(&mut self) -> Result<Error, ChipError> {
        let (first, plan) = (self.stage(), self.plan.clone());
        let ends_stage = |command: &Command| command.barrier || self.eager;
        let length = plan.manifest().commands().skip(first).position(ends_stage).unwrap_or(0) + 1;
        let mut late = Vec::new();
        for (core, tile) in self.map.cores.clone().into_iter().enumerate() {
            let command = self.word(tile, abi::COMMAND)?;
            // Only the leader runs the scheduler, while the others wait in its command.
            let works =
                first >= plan.manifest().scheduling_commands() && (first..first + length).contains(&(command as usize));
            // The leader is last, and stays in the stage for as long as any other does.
            let is_late = if tile == self.map.leader() { late.is_empty() } else { works || command == NOT_STARTED };
            if is_late {
                late.push(format!("{core} at ({}, {})", tile.x, tile.y));
            }
        }
        let cores = match late.len() {
            1 => format!("core {} is", late[0]),
            count => format!("{count} cores, the first being core {}, are", late[0]),
        };
        Ok(Error::Stuck { cores, commands: stage_name(plan.manifest(), first) })
    }
}

impl Machine for Loaded {
    fn write(&mut self, spot: Spot, bytes: &[u8]) -> Result<(), Error> {
        Ok(self.map.write(&mut *self.chip, self.plan.manifest(), spot, bytes)?)
    }

    fn read(&mut self, spot: Spot, bytes: &mut [u8]) -> Result<(), Error> {
        Ok(self.map.read(&mut *self.chip, self.plan.manifest(), spot, bytes)?)
    }

    fn fill_scratch(&mut self, word: u32) -> Result<(), Error> {
        let junk = vec![word; self.plan.manifest().image.scratch_end.saturating_sub(abi::SCRATCH) as usize / 4];
        Ok(self.set_everywhere(abi::SCRATCH, junk.as_bytes())?)
    }

    fn start(&mut self, eager: bool) -> Result<(), Error> {
        self.raise_power()?;
        if std::mem::replace(&mut self.eager, eager) != eager {
            self.set_everywhere(abi::EAGER, u32::from(eager).as_bytes())?;
        }
        // A core may have been reset before it saw the last release.
        let address = self.plan.manifest().image.released;
        let released = self.word(self.map.leader(), address)?;
        self.set_everywhere(address, released.as_bytes())?;
        self.chip.write(self.map.leader(), abi::HALTED.into(), &[0; 4])?;
        self.chip.write_host(abi::HOST_STAGE as usize, &[0; 4])?;
        self.progress.0 = None;
        let image = &self.plan.manifest().image;
        let entries = [Some(image.compute_entry), image.scaler_entry, image.packer_entry];
        let triscs: u32 = (0..).zip(entries).filter_map(|(trisc, entry)| entry.map(|_| trisc_held(trisc))).sum();
        let held = ALL_HELD & !(triscs | NCRISC_HELD);
        Ok(self.set_everywhere(SOFT_RESET, held.as_bytes())?)
    }

    fn advance(&mut self) -> Result<Status, Error> {
        match self.look() {
            Ok(Some(status)) => Ok(status),
            Ok(None) => Err(self.stuck()?),
            Err(error) => Err(self.explain(error)),
        }
    }

    fn park(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.at_full_power) {
            self.chip.set_busy(false)?;
        }
        Ok(())
    }
}
