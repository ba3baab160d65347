//! Requests on the way to another chip, to a tile that the loader has named.
//!
//! Messages go on NoC 0, which has no multicasts. A link idles while its queues are set or asked, so those requests take NoC 1, where they wait
//! behind no message. A courier has no multicast under way then.
//!
//! All keep to one virtual channel. A register therefore gets its writes in order, and a read of it comes after them
//! (tt-isa-documentation, `NoC/Ordering.md`).

use vttc_isa::Reg;
use vttc_isa::noc::{self, DATA, DESTINATION, LENGTH, SOURCE, TILE, UPPER};
use vttc_plan::abi::courier;
use vttc_plan::lane::S;

use super::Word;
use super::core::{ACKS, Core, NOC0, NOC1, T0, T2};
use super::noc::{Initiator, OUTSTANDING, await_count, prepare_for_host};

const INITIATOR: u32 = 3;
const ID: i32 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write,
    /// Writes a word to a register.
    Set,
}

/// What a request is for, which decides its NoC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Message,
    Queue,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// `end` is the address of the loader's words for a tile. `near` is an address in this core's L1, or the word to set.
    Request { purpose: Purpose, kind: Kind, end: u32, far: S, near: S, bytes: S },
    /// Right after a [`Kind::Set`] of a queue, the same for another of its registers.
    SetAnother { register: u32, value: S },
    /// For every such request so far.
    Wait(Purpose),
    /// Lets the next load see what other cores have written.
    Fence,
    /// Gives the initiator of NoC 1 back to the writes to the host.
    End,
}

impl Purpose {
    /// Also returns the register with its interface's address.
    fn initiator(self, core: &mut Core) -> (Initiator, Reg) {
        core.land_stores();
        core.asm.constant(T2, noc::initiator(u32::from(self == Purpose::Queue), INITIATOR));
        (Initiator { base: T2, offset: 0 }, if self == Purpose::Queue { NOC1 } else { NOC0 })
    }
}

impl Step {
    pub fn scalars(&mut self) -> Vec<&mut S> {
        match self {
            Step::Request { far, near, bytes, .. } => vec![far, near, bytes],
            Step::SetAnother { value, .. } => vec![value],
            Step::Wait(_) | Step::Fence | Step::End => Vec::new(),
        }
    }

    pub fn lower(&self, core: &mut Core, word: &dyn Fn(S) -> Word) {
        match *self {
            Step::Request { purpose, kind, end, far, near, bytes } => {
                request(core, (purpose, kind), end, [far, near, bytes].map(word))
            }
            Step::SetAnother { register, value } => {
                let (initiator, _) = Purpose::Queue.initiator(core);
                initiator.await_free(&mut core.asm);
                send(core, initiator, &[(DATA, word(value)), (SOURCE, Word::Known(register))]);
                core.asm.add(ACKS, ACKS, 1);
            }
            Step::Wait(purpose) => {
                let (initiator, interface) = purpose.initiator(core);
                initiator.await_free(&mut core.asm);
                await_count(&mut core.asm, interface, OUTSTANDING + 4 * ID, Reg::ZERO);
                core.asm.fence();
            }
            Step::Fence => core.asm.fence(),
            Step::End => prepare_for_host(&mut core.asm),
        }
    }
}

fn request(core: &mut Core, (purpose, kind): (Purpose, Kind), end: u32, [far, near, bytes]: [Word; 3]) {
    let (initiator, interface) = purpose.initiator(core);
    let (control, remote, own) = match kind {
        Kind::Read => (noc::READ, SOURCE, DESTINATION),
        Kind::Write => (noc::WRITE, DESTINATION, SOURCE),
        Kind::Set => (noc::INLINE_WRITE, SOURCE, DESTINATION),
    };
    initiator.prepare(&mut core.asm, interface, control, own, ID);
    for (register, address) in [(TILE, end), (UPPER, end + courier::UPPER)] {
        core.asm.load(T0, Reg::ZERO, address as i32);
        initiator.set(&mut core.asm, remote + register, T0);
    }
    match kind {
        Kind::Set => {
            send(core, initiator, &[(DATA, near), (own, Word::Known(0)), (LENGTH, Word::Known(15)), (remote, far)])
        }
        _ => send(core, initiator, &[(own, near), (LENGTH, bytes), (remote, far)]),
    }
    if purpose == Purpose::Queue && kind != Kind::Read {
        core.asm.add(ACKS, ACKS, 1);
    }
}

fn send(core: &mut Core, initiator: Initiator, fields: &[(i32, Word)]) {
    for &(register, value) in fields {
        let value = core.in_register(value, T0);
        initiator.set(&mut core.asm, register, value);
    }
    initiator.send(&mut core.asm);
}
