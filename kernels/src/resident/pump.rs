//! Broadcasts the activations of many tokens, or of a wide row, while the products that take them are already running.
//!
//! It is a subroutine that the leader calls between pieces of its own work. If the last packet has landed, it sends
//! another, or now and then tells the cores how far they may read.

use vttc_isa::noc::MAX_BYTES;
use vttc_isa::{Alu, Condition, Reg};
use vttc_plan::abi;

use super::walker::{A, B, INITIATOR, multicast};
use crate::lower::core::{ACKS, Core, NOC1, PUMP, READABLE, SAVED, T0, T1, T2, UNSENT, UNSENT_END};
use crate::lower::noc::{self, ACKNOWLEDGED};

const ZERO: Reg = Reg::ZERO;
/// Saying how far costs almost as much as a packet, so it is done once in this many bytes.
pub const ANNOUNCED_BYTES: u32 = 2 * MAX_BYTES;

/// Makes the bytes from A to B the ones to send. Those before A have landed.
pub fn prime(core: &mut Core) {
    let after = core.asm.label();
    core.asm.jump_and_link(T0, after);
    subroutine(core);
    let asm = &mut core.asm;
    asm.place(after);
    [(T0, PUMP), (A, UNSENT), (B, UNSENT_END), (A, READABLE)]
        .into_iter()
        .for_each(|(value, word)| asm.store(value, ZERO, word));
}

/// Sends whatever is left, and waits until it has landed.
pub fn drain(core: &mut Core) {
    let (top, done) = (core.asm.here(), core.asm.label());
    core.asm.load(T0, ZERO, PUMP);
    core.asm.branch(Condition::Equal, T0, ZERO, done);
    core.asm.jump_to(T2, T0);
    core.asm.jump(top);
    core.asm.place(done);
    noc::await_acknowledgements(&mut core.asm);
}

/// Returns by T2, and changes no register but T0 and T1.
fn subroutine(core: &mut Core) {
    let asm = &mut core.asm;
    asm.load(T0, NOC1, ACKNOWLEDGED);
    asm.when(Condition::NotEqual, T0, ACKS, |asm| asm.jump_to(ZERO, T2));
    let saved = || [A, B, INITIATOR].into_iter().zip((SAVED..).step_by(4));
    saved().for_each(|(register, word)| asm.store(register, ZERO, word));

    let (announce, send, done) = (asm.label(), asm.label(), asm.label());
    asm.load(A, ZERO, UNSENT);
    asm.load(B, ZERO, UNSENT_END);
    asm.load(T0, ZERO, READABLE);
    asm.when(Condition::Equal, A, B, |asm| {
        asm.store(ZERO, ZERO, PUMP);
        asm.constant(A, u32::MAX);
        asm.jump(announce);
    });
    asm.alu_with(Alu::Add, T0, T0, ANNOUNCED_BYTES, T1);
    asm.branch(Condition::Below, A, T0, send);
    asm.place(announce);
    asm.store(A, ZERO, READABLE);
    core.load_and_use(ZERO, READABLE);
    let asm = &mut core.asm;
    asm.constant(A, abi::RELEASED);
    asm.constant(B, 8);
    asm.jump(done);

    asm.place(send);
    asm.alu(Alu::Sub, B, B, A);
    asm.alu_with(Alu::Minu, B, B, MAX_BYTES, T1);
    asm.alu(Alu::Add, T0, A, B);
    asm.store(T0, ZERO, UNSENT);
    asm.place(done);
    multicast(asm, B);
    saved().for_each(|(register, word)| asm.load(register, ZERO, word));
    asm.jump_to(ZERO, T2);
}
