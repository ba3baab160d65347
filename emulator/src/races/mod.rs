//! Finds races on L1 and DRAM from what each core has waited for, and not from how the times happened to fall.
//!
//! Each RISC-V counts epochs, and has a vector of the epochs of the others that it has heard of. It hears of them by
//! loading a *flag*: a word written by a RISC-V, an atomic, the host, or a NoC write of at most 16 bytes. A transfer or
//! a Tensix access is *settled* in the epoch in which its core sees it finish, on a counter or by a sync. Two accesses
//! to a byte, one a write, race unless the second core has heard of the epoch that settled the first.
//!
//! A sync also settles those accesses of the tile's other threads that its thread has waited for, by way of a semaphore.

mod errata;
mod far;
mod order;
mod rules;
mod shadow;
mod transfers;
pub(crate) mod units;

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

pub(crate) use errata::Erratum;
use order::{Access, Knowledge, Means, Moment, Touch};

use self::units::{Finished, Issued};
use crate::grid::{CORES, CoreId, Node, TILES, coordinate};
use crate::request::Counter;
use crate::{Refusal, RiscV, field};

const UNSETTLED: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    L1(usize),
    Dram(usize),
}

impl fmt::Display for Space {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Space::L1(tile) => write!(f, "L1 of ({},{})", coordinate(tile).x, coordinate(tile).y),
            Space::Dram(bank) => write!(f, "DRAM bank {bank}"),
        }
    }
}

/// A request on its way, with what its core knew when sending it.
pub(crate) struct Flight {
    access: Arc<Access>,
    knowledge: Knowledge,
}

/// What a load proves, once its result has been used.
#[derive(Clone, Copy)]
enum Proof {
    StoresLanded(u32),
    /// With all that the thread has waited for.
    TensixIdle(Finished),
    /// With a bit for each RISC-V of the tile.
    CodeInvalidated(u32),
}

#[derive(Default)]
struct CoreState {
    epoch: u32,
    /// The epoch of the last store that has been loaded back.
    landed: u32,
    /// What it knew at its last fence.
    fenced: Option<Knowledge>,
    /// The latest write of the host that has been loaded. Earlier ones bring no news.
    heard_from_host: u64,
    proofs: Vec<(u32, Proof)>,
    /// The lines loaded since the last fence. Nothing is evicted, so that luck hides nothing.
    data_cache: HashMap<usize, Vec<u8>>,
    code_cache: Vec<u32>,
    /// The instruction caches that it has asked to clear, since its last fence and before that.
    queued_invalidations: u32,
    sent_invalidations: u32,
    /// Each access of its thread that is not yet settled, and what it knew when it issued that.
    tensix: Vec<(Arc<Access>, Knowledge)>,
    /// The NoC, counters and mark of each request that is not yet settled.
    requests: Vec<(usize, [Option<Counter>; 2], Arc<AtomicU32>)>,
}

/// Requests under way on one interface.
#[derive(Clone, Copy, Default)]
struct InFlight {
    by_kind: [u32; 3],
    by_id: [u32; 16],
}

pub(crate) struct Races {
    pub rules: rules::Rules,
    pub errata: errata::Errata,
    far: far::Far,
    cores: Vec<CoreState>,
    knowledge: Vec<Knowledge>,
    host: Knowledge,
    shadows: Vec<shadow::Shadow>,
    in_flight: Vec<[InFlight; 2]>,
    serial: u64,
}

impl Default for Races {
    fn default() -> Races {
        let host = Knowledge { heard: Arc::new([0; CORES]), own: None };
        let start = |core| Knowledge { own: Some(Moment { core, epoch: 1 }), ..host.clone() };
        Races {
            rules: rules::Rules::default(),
            errata: errata::Errata::default(),
            far: far::Far::default(),
            cores: CoreId::all().map(|_| CoreState { epoch: 1, ..CoreState::default() }).collect(),
            knowledge: CoreId::all().map(start).collect(),
            host,
            shadows: (0..TILES + 8).map(|_| shadow::Shadow::default()).collect(),
            in_flight: vec![Default::default(); TILES],
            serial: 0,
        }
    }
}

impl Space {
    fn index(self) -> usize {
        match self {
            Space::L1(tile) => tile,
            Space::Dram(bank) => TILES + bank,
        }
    }

    fn of(node: Node) -> Option<Space> {
        match node {
            Node::Tensix(tile) => Some(Space::L1(tile)),
            Node::Dram { bank, .. } => Some(Space::Dram(bank)),
            Node::Host | Node::Shared | Node::Ethernet(_) => None,
        }
    }
}

impl Races {
    fn access(&mut self, means: Means, core: CoreId, pc: u32, settled: u32, news: Option<Knowledge>) -> Arc<Access> {
        self.serial += 1;
        Arc::new(Access {
            means,
            core,
            pc,
            serial: self.serial,
            settled: Arc::new(settled.into()),
            witness: OnceLock::new(),
            news,
        })
    }

    /// Ends the core's epoch, and returns what it knew in it.
    fn publish(&mut self, core: CoreId) -> Knowledge {
        let (state, knowledge) = (&mut self.cores[core.index()], &mut self.knowledge[core.index()]);
        let news = knowledge.clone();
        state.epoch += 1;
        knowledge.own = Some(Moment { core, epoch: state.epoch });
        news
    }

    fn touch(&mut self, space: Space, bytes: Range<usize>, touch: Touch) -> Result<(), Refusal> {
        if let Space::L1(_) = space {
            self.errata.use_l1(touch.access.core, touch.access.pc, &bytes);
        }
        let (access, shadow) = (touch.access, &mut self.shadows[space.index()]);
        let is_flag = touch.writes && access.news.is_some();
        for (&at, history) in shadow.runs(bytes.clone()) {
            if let Some(write) = &history.write {
                let seen = history.seen.is_some_and(|moment| touch.knowledge.covers(moment));
                if !(seen || is_flag && write.news.is_some() || touch.follows(write)) {
                    return Err(touch.race(space, at, write, true));
                }
                let own_store = write.means == Means::Store && write.core == access.core;
                require!(
                    touch.writes || !own_store || write.settled.load(Relaxed) <= self.cores[access.core.index()].landed,
                    "race at {at:#x} in {space}: this {} may pass the store at pc {:#x}, which was not loaded back",
                    access.name(false),
                    write.pc
                );
            }
            if touch.writes {
                let harmless = |read: &Access| is_flag && read.means == Means::Load || touch.follows(read);
                if let Some(read) = history.reads.iter().find(|read| !harmless(read)) {
                    return Err(touch.race(space, at, read, false));
                }
            } else {
                // Whatever follows this read also follows those that this one follows.
                history.reads.retain(|read| !touch.follows(read));
                history.reads.push(access.clone());
            }
        }
        if touch.writes {
            shadow.overwrite(bytes, access.clone());
        }
        Ok(())
    }

    /// The caches count as cleared only after a fence, and then the use of a load from the configuration.
    pub fn invalidate_code(&mut self, core: CoreId, mask: u32) {
        let state = &mut self.cores[core.index()];
        state.queued_invalidations |= mask;
        // An earlier one has nothing to do with the new code.
        state.sent_invalidations &= !mask;
    }

    pub fn configuration_loaded(&mut self, core: CoreId, register: u32) {
        let mask = std::mem::take(&mut self.cores[core.index()].sent_invalidations);
        self.prove_by(core, register, Proof::CodeInvalidated(mask));
    }

    /// Called before each instruction.
    pub fn execute(&mut self, core: CoreId, pc: u32, word: u32) -> Result<(), Refusal> {
        let state = &mut self.cores[core.index()];
        let index = pc as usize / 4;
        if state.code_cache.len() <= index {
            state.code_cache.resize(index + 1024, 0);
        }
        let cached = std::mem::replace(&mut state.code_cache[index], word);
        require!(cached == 0 || cached == word, "the code has changed, but the instruction cache was not invalidated");
        if !state.proofs.is_empty() {
            let sources = match word & 0x7F {
                0x33 | 0x23 | 0x63 => [field(word, 15, 5), field(word, 20, 5)],
                0x13 | 0x03 | 0x67 => [field(word, 15, 5); 2],
                _ => return Ok(()),
            };
            let (mut waited_for, mut invalidated) = (None, 0);
            for (_, proof) in state.proofs.extract_if(.., |(register, _)| sources.contains(register)) {
                match proof {
                    Proof::StoresLanded(epoch) => state.landed = state.landed.max(epoch),
                    Proof::TensixIdle(finished) => waited_for = Some(finished),
                    Proof::CodeInvalidated(mask) => invalidated |= mask,
                }
            }
            for riscv in RiscV::ALL.into_iter().filter(|&riscv| invalidated >> riscv as u32 & 1 != 0) {
                self.cores[CoreId::new(core.tile(), riscv).index()].code_cache.clear();
            }
            waited_for.inspect(|finished| self.settle_tensix(core, finished));
        }
        Ok(())
    }

    fn settle_tensix(&mut self, core: CoreId, finished: &Finished) {
        let epoch = self.cores[core.index()].epoch;
        for issuer in [RiscV::Trisc0, RiscV::Trisc1, RiscV::Trisc2].map(|trisc| CoreId::new(core.tile(), trisc)) {
            let is_over = |(access, _): &mut (Arc<Access>, Knowledge)| {
                issuer == core || matches!(access.means, Means::Tensix(issued) if finished.covers(issued))
            };
            for (access, known) in self.cores[issuer.index()].tensix.extract_if(.., is_over) {
                access.settled.store(epoch, Relaxed);
                access.witness.get_or_init(|| core);
                self.knowledge[core.index()].learn(&known);
            }
        }
    }

    fn prove_by(&mut self, core: CoreId, register: u32, proof: Proof) {
        let proofs = &mut self.cores[core.index()].proofs;
        proofs.retain(|(earlier, _)| *earlier != register);
        if register != 0 {
            proofs.push((register, proof));
        }
    }

    pub fn fence(&mut self, core: CoreId) {
        let known = self.publish(core);
        let state = &mut self.cores[core.index()];
        state.data_cache.clear();
        state.fenced = Some(known);
        state.sent_invalidations |= std::mem::take(&mut state.queued_invalidations);
    }

    pub fn load(
        &mut self,
        core: CoreId,
        pc: u32,
        bytes: Range<usize>,
        l1: &[u8],
        register: u32,
    ) -> Result<(), Refusal> {
        self.errata.use_l1(core, pc, &bytes);
        let (space, at) = (Space::L1(core.tile()), bytes.start);
        let access = self.access(Means::Load, core, pc, self.cores[core.index()].epoch, None);
        let (state, knowledge) = (&mut self.cores[core.index()], &mut self.knowledge[core.index()]);
        let mut own_store = None;
        for (_, history) in self.shadows[space.index()].runs(bytes.clone()) {
            if let Some(write) = &history.write {
                if let Some(news) = &write.news {
                    if write.means == Means::Store && write.core == core {
                        own_store = Some(write.settled.load(Relaxed));
                    } else if write.means != Means::Host || write.serial > state.heard_from_host {
                        if write.means == Means::Host {
                            state.heard_from_host = write.serial;
                        }
                        knowledge.learn(news);
                        history.seen.get_or_insert(Moment { core, epoch: state.epoch });
                    }
                } else if !write.is_known(knowledge) {
                    let touch = Touch { access: &access, writes: false, knowledge, finished: None };
                    return Err(touch.race(space, at, write, true));
                } else if !state.fenced.as_ref().is_some_and(|fenced| write.is_known(fenced)) {
                    refuse!(
                        "no fence lies between the {} at pc {:#x} and this load of {at:#x}",
                        write.name(true),
                        write.pc
                    );
                }
            }
            history.reads.retain(|read| !read.is_known(knowledge));
            history.reads.push(access.clone());
        }
        let line = state.data_cache.entry(at / 16).or_insert_with(|| l1[at & !15..][..16].to_vec());
        require!(line[at % 16..][..bytes.len()] == l1[bytes], "the load of {at:#x} may be stale for want of a fence");
        if let Some(epoch) = own_store {
            self.prove_by(core, register, Proof::StoresLanded(epoch));
        }
        Ok(())
    }

    pub fn store(&mut self, core: CoreId, pc: u32, bytes: Range<usize>) -> Result<(), Refusal> {
        let state = &mut self.cores[core.index()];
        state.data_cache.remove(&(bytes.start / 16));
        let (epoch, knowledge) = (state.epoch, self.publish(core));
        let access = self.access(Means::Store, core, pc, epoch, Some(knowledge.clone()));
        self.touch(
            Space::L1(core.tile()),
            bytes,
            Touch { access: &access, writes: true, knowledge: &knowledge, finished: None },
        )
    }

    /// The packer writes, or an unpacker reads.
    pub fn tensix_access(
        &mut self,
        core: CoreId,
        pc: u32,
        instruction: Issued,
        finished: &Finished,
        bytes: Range<usize>,
    ) -> Result<(), Refusal> {
        let access = self.access(Means::Tensix(instruction), core, pc, UNSETTLED, None);
        let knowledge = self.publish(core);
        self.cores[core.index()].tensix.push((access.clone(), knowledge.clone()));
        let touch =
            Touch { access: &access, writes: instruction.packs(), knowledge: &knowledge, finished: Some(finished) };
        self.touch(Space::L1(core.tile()), bytes, touch)
    }

    pub fn tensix_drained(&mut self, core: CoreId, register: u32, finished: Finished) {
        self.prove_by(core, register, Proof::TensixIdle(finished));
    }

    pub fn host_write(&mut self, space: Space, bytes: Range<usize>) {
        let access = self.access(Means::Host, CoreId::new(0, RiscV::Brisc), 0, 0, Some(self.host.clone()));
        self.shadows[space.index()].overwrite(bytes, access);
    }

    pub fn host_read(&mut self, tile: usize, bytes: Range<usize>) {
        for (_, history) in self.shadows[tile].runs(bytes) {
            history.write.iter().filter_map(|write| write.news.as_ref()).for_each(|news| self.host.learn(news));
        }
    }

    /// The core enters or leaves reset, which orders all that it did before with all that the host does after.
    pub fn reset(&mut self, core: CoreId) {
        let state = &mut self.cores[core.index()];
        let requests = state.requests.iter().map(|(.., mark)| mark);
        requests
            .chain(state.tensix.iter().map(|(access, _)| &access.settled))
            .for_each(|mark| mark.store(state.epoch, Relaxed));
        *state = CoreState { epoch: state.epoch, landed: state.epoch, ..CoreState::default() };
        let news = self.publish(core);
        self.host.learn(&news);
        self.knowledge[core.index()].learn(&self.host);
        self.fence(core);
        self.rules.reset(core);
        self.far = far::Far::default();
        self.errata.acknowledged_all(core);
    }
}
