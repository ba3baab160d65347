//! Accesses, and what makes one follow another.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::units::{Finished, Issued};
use super::{Space, UNSETTLED};
use crate::Refusal;
use crate::grid::{CORES, CoreId};
use crate::request::Kind;

#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub core: CoreId,
    pub epoch: u32,
}

/// All that is known to have happened. The latest moment of its owner is kept apart, so the rest can be shared.
#[derive(Clone)]
pub(super) struct Knowledge {
    pub heard: Arc<[u32; CORES]>,
    pub own: Option<Moment>,
}

impl Knowledge {
    pub fn covers(&self, moment: Moment) -> bool {
        moment.epoch <= self.heard[moment.core.index()]
            || self.own.is_some_and(|own| own.core == moment.core && moment.epoch <= own.epoch)
    }

    pub fn learn(&mut self, other: &Knowledge) {
        // A core's own moment comes with all that it had heard by then.
        if other.own.is_some_and(|moment| self.covers(moment)) {
            return;
        }
        let heard = Arc::make_mut(&mut self.heard);
        heard.iter_mut().zip(other.heard.iter()).for_each(|(own, &theirs)| *own = theirs.max(*own));
        if let Some(Moment { core, epoch }) = other.own {
            heard[core.index()] = heard[core.index()].max(epoch);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Means {
    Host,
    Load,
    Store,
    Atomic,
    Transfer(Kind),
    Tensix(Issued),
}

pub(super) struct Access {
    pub means: Means,
    pub core: CoreId,
    pub pc: u32,
    /// Counts all accesses.
    pub serial: u64,
    pub settled: Arc<AtomicU32>,
    /// The core whose epoch that is, if a sync has settled it.
    pub witness: OnceLock<CoreId>,
    /// What a load of the written word learns, if it is a flag.
    pub news: Option<Knowledge>,
}

impl Access {
    pub fn is_known(&self, knowledge: &Knowledge) -> bool {
        let core = *self.witness.get().unwrap_or(&self.core);
        self.means == Means::Host || knowledge.covers(Moment { core, epoch: self.settled.load(Relaxed) })
    }

    pub fn name(&self, writes: bool) -> &'static str {
        match (self.means, writes) {
            (Means::Host, _) => "host's write",
            (Means::Load, _) => "load",
            (Means::Store, _) => "store",
            (Means::Atomic, _) => "atomic",
            (Means::Transfer(Kind::Read), false) => "NoC read",
            (Means::Transfer(Kind::Read), true) => "landing of a NoC read",
            (Means::Transfer(_), false) => "sending of a NoC write",
            (Means::Transfer(_), true) => "NoC write",
            (Means::Tensix(_), false) => "unpacker's read",
            (Means::Tensix(_), true) => "packer's write",
        }
    }
}

/// One access to check against the history of its bytes.
pub(super) struct Touch<'a> {
    pub access: &'a Arc<Access>,
    pub writes: bool,
    pub knowledge: &'a Knowledge,
    /// What a Tensix thread has waited for by itself.
    pub finished: Option<&'a Finished>,
}

impl Touch<'_> {
    pub fn follows(&self, earlier: &Access) -> bool {
        let in_thread = match (self.access.means, earlier.means, self.finished) {
            (Means::Tensix(now), Means::Tensix(then), Some(finished)) => now.unit == then.unit || finished.covers(then),
            _ => false,
        };
        in_thread || earlier.is_known(self.knowledge)
    }

    pub fn race(&self, space: Space, at: usize, earlier: &Access, wrote: bool) -> Refusal {
        let why = match (earlier.settled.load(Relaxed), earlier.means) {
            (UNSETTLED, Means::Tensix(_)) => "no STALLWAIT or sync has waited for it",
            (UNSETTLED, _) => "its counter has not been seen to say that it is done",
            _ => "no flag or barrier lies between them",
        };
        let (now, then) = (self.access.name(self.writes), earlier.name(wrote));
        let (core, pc) = (earlier.core, earlier.pc);
        format!("race at {at:#x} in {space}: this {now} meets the {then} by {core} at pc {pc:#x}, and {why}").into()
    }
}
