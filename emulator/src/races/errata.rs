//! What goes wrong on a card only now and then, and never in ttsim.
//!
//! None of it changes what the emulator computes, so a run goes on and one report can name every kind.

use std::fmt;
use std::ops::Range;

use crate::grid::CoreId;
use crate::request::{Kind, Request};

/// The firmware writes a count here, on every core, at each change of power state or throttling.
const FIRMWARE_WORDS: Range<usize> = 0x10..0x20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Erratum {
    FirmwareWord,
    MulticastsMeet,
    ClearMeetsWrite,
}

#[derive(Default)]
pub(crate) struct Errata {
    /// The first of each kind, with its core and pc.
    found: Vec<(Erratum, CoreId, u32)>,
    /// The multicasts that their senders have not seen acknowledged: core, NoC and receivers.
    unacknowledged: Vec<(CoreId, usize, Vec<usize>)>,
}

impl Errata {
    pub fn note(&mut self, erratum: Erratum, core: CoreId, pc: u32) {
        if self.found.iter().all(|(known, ..)| *known != erratum) {
            self.found.push((erratum, core, pc));
        }
    }

    /// The core that met the first, if any has.
    pub fn first_core(&self) -> Option<CoreId> {
        self.found.first().map(|(_, core, _)| *core)
    }

    pub(super) fn use_l1(&mut self, core: CoreId, pc: u32, bytes: &Range<usize>) {
        if bytes.start < FIRMWARE_WORDS.end && FIRMWARE_WORDS.start < bytes.end {
            self.note(Erratum::FirmwareWord, core, pc);
        }
    }

    pub(super) fn send(&mut self, request: &Request) {
        if request.kind != Kind::Multicast || request.follows_link {
            return;
        }
        let meets = |(core, noc, receivers): &(CoreId, usize, Vec<usize>)| {
            let shares_a_router = || receivers.iter().any(|tile| request.receivers.contains(tile));
            *noc == request.noc && (core.tile() == request.core.tile() || shares_a_router())
        };
        if self.unacknowledged.iter().any(meets) {
            self.note(Erratum::MulticastsMeet, request.core, request.pc);
        }
        self.unacknowledged.push((request.core, request.noc, request.receivers.clone()));
    }

    pub(super) fn acknowledged(&mut self, core: CoreId, noc: usize) {
        self.unacknowledged.retain(|multicast| (multicast.0, multicast.1) != (core, noc));
    }

    /// After a reset, what was under way has long landed.
    pub(super) fn acknowledged_all(&mut self, core: CoreId) {
        self.unacknowledged.retain(|multicast| multicast.0 != core);
    }
}

impl fmt::Display for Errata {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "this program is not safe on a card")?;
        for (erratum, core, pc) in &self.found {
            let what = match erratum {
                Erratum::FirmwareWord => "uses L1 0x10 to 0x1f, which the firmware overwrites, and so can hang",
                Erratum::MulticastsMeet => {
                    "sends a multicast before the last one is acknowledged, without linking them, which can hang the NoC"
                }
                Erratum::ClearMeetsWrite => "may run ZEROACC in the same clock as another unit's write to Dst",
            };
            write!(f, "\n  {core} at pc {pc:#x} {what}")?;
        }
        Ok(())
    }
}
