//! A plan on several chips, which start, halt and are held together.

use std::sync::Arc;

use vttc_isa::tile::{ALL_HELD, SOFT_RESET};
use vttc_plan::{CheckedPlan, abi};
use zerocopy::IntoBytes;

use super::Loaded;
use super::map::Map;
use super::ring::Ring;
use crate::Error;
use crate::chip::{self, Link};
use crate::machine::{Machine, Spot, Status, chips_that_need};

struct Member {
    name: String,
    loaded: Loaded,
    /// Those to the next chip, as they were when the plan was loaded.
    links: Vec<Link>,
    /// Where it is waiting for the others to get to.
    status: Status,
}

pub struct Joined(Vec<Member>);

/// Says on which chip it happened.
fn on_chip(name: &str, error: Error) -> Error {
    match error {
        Error::Fault { commands, what } => Error::Fault { commands: format!("{commands}, on {name}"), what },
        Error::Stuck { cores, commands } => Error::Stuck { cores: format!("on {name}, {cores}"), commands },
        Error::Corrupted { buffer } => Error::Corrupted { buffer: format!("on {name}, {buffer}") },
        other => other,
    }
}

fn ensure_alike(plan: &CheckedPlan, ring: &Ring) -> Result<(), Error> {
    let (wanted, given) = (plan.manifest().chips as usize, ring.chips.len());
    if given != wanted && !matches!(&ring.chips[..], [(_, chip)] if chip.wiring().stands_for_all) {
        return Err(Error::ChipCount { wanted, given });
    }
    let size = |at: usize| (ring.chips[at].1.topology().cores(), ring.chips[at].1.topology().banks.len());
    let fits = |at: usize| Map::new(plan.manifest(), ring.chips[at].1.topology()).map(drop);
    let too_small = (0..given).filter_map(|at| Some((at, fits(at).err()?)));
    let Some((small, error)) = too_small.min_by_key(|&(at, _)| size(at)) else { return Ok(()) };
    let Some(large) = (0..given).find(|&at| size(at) != size(small)) else { return Err(error) };
    let [small, large] =
        [small, large].map(|at| format!("{} has {} cores and {} DRAM banks", ring.chips[at].0, size(at).0, size(at).1));
    Err(Error::Chips(format!("the cards are unlike: {small}, but {large}. For the smaller, {error}")))
}

impl Joined {
    pub fn load(
        plan: Arc<CheckedPlan>,
        mut ring: Ring,
        progress: &mut dyn FnMut(u64) -> Result<(), Error>,
    ) -> Result<Joined, Error> {
        ensure_alike(&plan, &ring)?;
        // Whatever a killed run was still sending must have arrived before its flags are cleared.
        for (_, chip) in &mut ring.chips {
            let cores: Vec<_> = chip.topology().core_tiles().collect();
            cores.into_iter().try_for_each(|tile| chip.write(tile, SOFT_RESET.into(), ALL_HELD.as_bytes()))?;
        }
        ring.chips.iter_mut().try_for_each(|(_, chip)| chip.advance().map(drop))?;
        let (ways, mut members) = (ring.ways(plan.manifest().chips)?, Vec::new());
        for ((place, (name, chip)), way) in (0..).zip(ring.chips).zip(&ways) {
            let loaded =
                Loaded::load(plan.clone(), chip, Some((place, way)), progress).map_err(|it| on_chip(&name, it))?;
            let links = ring.links.get(place as usize).cloned().unwrap_or_default();
            members.push(Member { name, loaded, links, status: Status::Running });
        }
        members.iter_mut().zip(&ways).try_for_each(|(member, way)| way.clear_flags(&mut *member.loaded.chip))?;
        Ok(Joined(members))
    }

    fn each(&mut self, mut act: impl FnMut(&mut Loaded) -> Result<(), Error>) -> Result<(), Error> {
        self.0.iter_mut().try_for_each(|member| act(&mut member.loaded).map_err(|error| on_chip(&member.name, error)))
    }

    /// Stops all chips, and finds the cause. One chip that is stuck soon holds up all.
    fn fail(&mut self, at: usize, error: Error) -> Error {
        for member in &mut self.0 {
            // A chip that has failed cannot be helped any more.
            _ = member.loaded.set_everywhere(SOFT_RESET, ALL_HELD.as_bytes());
        }
        if !matches!(error, Error::Stuck { .. }) {
            return on_chip(&self.0[at].name, error);
        }
        let diagnosis = self.ensure_linked().and_then(|()| self.laggard());
        diagnosis.unwrap_or_else(|cause| cause)
    }

    fn ensure_linked(&mut self) -> Result<(), Error> {
        let (count, mut states, mut has_dropped) = (self.0.len(), Vec::new(), false);
        for at in 0..count {
            let ports = chip::ports(&mut *self.0[at].loaded.chip)?;
            for Link { from: (_, then), .. } in &self.0[at].links {
                let Some(now) = ports.iter().find(|port| port.tile == then.tile) else { continue };
                has_dropped |= (now.ends, now.retrainings) != (then.ends, then.retrainings);
                let (from, to, state) =
                    (&self.0[at].name, &self.0[(at + 1) % count].name, now.ends.map_or("down", |_| "up"));
                let retrainings = now.retrainings.wrapping_sub(then.retrainings);
                states.push(format!(
                    "{from} to {to} at ({}, {}) is {state} after {retrainings} retrainings",
                    now.tile.x, now.tile.y
                ));
            }
        }
        let advice = "Check the cables and reset all the cards together, or use --route host";
        if has_dropped {
            Err(Error::Chips(format!("an Ethernet link has dropped: {}. {advice}", states.join("; "))))
        } else {
            Ok(())
        }
    }

    /// The others are waiting for the chip that has passed the fewest barriers, or else sent the fewest messages.
    fn laggard(&mut self) -> Result<Error, Error> {
        let mut counts = Vec::new();
        for Member { loaded, .. } in &mut self.0 {
            let leader = loaded.map.leader();
            counts.push([loaded.word(leader, abi::RELEASED)?, loaded.word(leader, abi::courier::SERIAL)?]);
        }
        let lead = |at: usize| [0, 1].map(|which| counts[at][which].wrapping_sub(counts[0][which]).cast_signed());
        let last = (0..counts.len()).min_by_key(|&at| lead(at)).unwrap_or(0);
        let Member { name, loaded, .. } = &mut self.0[last];
        Ok(match loaded.stuck()? {
            Error::Stuck { commands, .. } if counts.iter().all(|&own| own == counts[0]) => {
                Error::Stuck { cores: "all chips are".into(), commands }
            }
            error => on_chip(name, error),
        })
    }
}

impl Machine for Joined {
    fn write(&mut self, spot: Spot, bytes: &[u8]) -> Result<(), Error> {
        let count = chips_that_need(self.0[0].loaded.plan.manifest(), spot.buffer);
        self.0.iter_mut().take(count).try_for_each(|member| member.loaded.write(spot, bytes))
    }

    fn read(&mut self, spot: Spot, bytes: &mut [u8]) -> Result<(), Error> {
        self.read_chip(0, spot, bytes)
    }

    fn read_chip(&mut self, chip: usize, spot: Spot, bytes: &mut [u8]) -> Result<(), Error> {
        let count = self.0.len();
        self.0[chip % count].loaded.read(spot, bytes)
    }

    fn fill_scratch(&mut self, word: u32) -> Result<(), Error> {
        self.each(|loaded| loaded.fill_scratch(word))
    }

    fn start(&mut self, eager: bool) -> Result<(), Error> {
        self.each(|loaded| Ok(loaded.raise_power()?))?;
        self.each(|loaded| loaded.start(eager))
    }

    /// A chip that is held or has halted is left alone until all are.
    fn advance(&mut self) -> Result<Status, Error> {
        for at in 0..self.0.len() {
            if self.0[at].status == Status::Running {
                self.0[at].status = self.0[at].loaded.advance().map_err(|error| self.fail(at, error))?;
            }
        }
        if self.0.iter().any(|member| member.status == Status::Running) {
            return Ok(Status::Running);
        }
        let status = self.0[0].status;
        self.0.iter_mut().for_each(|member| member.status = Status::Running);
        Ok(status)
    }

    fn park(&mut self) -> Result<(), Error> {
        self.each(Loaded::park)
    }
}
