//! Requests on the way to another chip. They go on NoC 0, which has no multicasts, to a tile that the loader has named.
//!
//! All keep to one virtual channel. A register therefore gets its writes in order, and a read of it comes after them
//! (tt-isa-documentation, `NoC/Ordering.md`).

use vttc_isa::Reg;
use vttc_isa::noc::{self, DATA, DESTINATION, LENGTH, SOURCE, TILE, UPPER};
use vttc_plan::abi::courier;
use vttc_plan::lane::S;

use super::Word;
use super::core::{Core, NOC0, T0, T2};
use super::noc::{Initiator, OUTSTANDING, await_count};

const INITIATOR: u32 = 3;
const ID: i32 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write,
    /// Writes a word to a register.
    Set,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// `end` is the address of the loader's words for a tile. `near` is an address in this core's L1, or the word to set.
    Request { kind: Kind, end: u32, far: S, near: S, bytes: S },
    /// For every request so far.
    Wait,
    /// Lets the next load see what other cores have written.
    Fence,
}

impl Step {
    pub fn scalars(&mut self) -> Vec<&mut S> {
        match self {
            Step::Request { far, near, bytes, .. } => vec![far, near, bytes],
            Step::Wait | Step::Fence => Vec::new(),
        }
    }

    pub fn lower(&self, core: &mut Core, word: &dyn Fn(S) -> Word) {
        if let Step::Fence = self {
            return core.asm.fence();
        }
        core.land_stores();
        core.asm.constant(T2, noc::initiator(0, INITIATOR));
        let initiator = Initiator { base: T2, offset: 0 };
        let &Step::Request { kind, end, far, near, bytes } = self else {
            initiator.await_free(&mut core.asm);
            await_count(&mut core.asm, NOC0, OUTSTANDING + 4 * ID, Reg::ZERO);
            return core.asm.fence();
        };
        let (control, remote, own) = match kind {
            Kind::Read => (noc::READ, SOURCE, DESTINATION),
            Kind::Write => (noc::WRITE, DESTINATION, SOURCE),
            Kind::Set => (noc::INLINE_WRITE, SOURCE, DESTINATION),
        };
        initiator.prepare(&mut core.asm, NOC0, control, own, ID);
        for (register, address) in [(TILE, end), (UPPER, end + courier::UPPER)] {
            core.asm.load(T0, Reg::ZERO, address as i32);
            initiator.set(&mut core.asm, remote + register, T0);
        }
        let fields = match kind {
            Kind::Set => vec![(DATA, word(near)), (own, Word::Known(0)), (LENGTH, Word::Known(15))],
            _ => vec![(own, word(near)), (LENGTH, word(bytes))],
        };
        for (register, value) in fields.into_iter().chain([(remote, word(far))]) {
            let value = core.in_register(value, T0);
            initiator.set(&mut core.asm, register, value);
        }
        initiator.send(&mut core.asm);
    }
}
