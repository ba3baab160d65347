//! NCRISC's whole job: copy this core's stream from DRAM into the ring, as far ahead as there is room.
//!
//! It knows nothing of commands, so it runs on while TRISC0 waits at a barrier. Two chunks are in flight, each with
//! a transaction id of its own.

use bumpalo::Bump;
use vttc_plan::abi;

use super::{Layout, RING_SLACK, STREAM_CHUNK};
use crate::asm::{Alu, Asm, Condition, Reg};
use crate::lower::core::{self, Core, DRAINED, FILLED, NOC0, T0, T1, WANTED};
use crate::lower::noc::{self, DESTINATION, LENGTH, OUTSTANDING, SOURCE, Slot, TAG, TILE};

const SLOT: Slot = Slot { base: NOC0, offset: -0x800 };
const TOTAL: Reg = Reg(8);
const ASKED: Reg = Reg(9);
const CURSOR: Reg = Reg(10);
/// Four times the transaction id.
const ID: Reg = Reg(11);
const BYTES: Reg = Reg(12);
const BASE: Reg = Reg(13);
const CHUNK: Reg = Reg(14);
const RING_BYTES: Reg = Reg(15);
const RING_END: Reg = Reg(16);

pub fn assemble(arena: &Bump) -> Vec<u32> {
    let mut core = Core::new(Asm::new(arena));
    let asm = &mut core.asm;
    asm.constant(NOC0, noc::NOC0_SLOT_1);
    SLOT.prepare(asm, NOC0, noc::READ, DESTINATION, 0);
    asm.fence();
    asm.load(T0, Reg::ZERO, abi::STREAM as i32);
    SLOT.set(asm, SOURCE + TILE, T0);
    asm.load(BASE, Reg::ZERO, abi::STREAM as i32 + 4);
    asm.constant(CHUNK, STREAM_CHUNK);
    asm.constant(RING_END, Layout::RING_END);
    asm.constant(ID, 0);

    let idle = asm.here();
    core.spin_while(WANTED, Condition::Equal, Reg::ZERO);
    let asm = &mut core.asm;
    asm.add(TOTAL, T0, 0);
    asm.store(Reg::ZERO, Reg::ZERO, WANTED);
    asm.constant(ASKED, 0);
    asm.fence();
    asm.load(RING_BYTES, Reg::ZERO, core::RING_BYTES);
    asm.alu(Alu::Sub, CURSOR, RING_END, RING_BYTES);

    let next = asm.here();
    asm.alu(Alu::Sub, BYTES, TOTAL, ASKED);
    asm.alu(Alu::Minu, BYTES, BYTES, CHUNK);
    let go = asm.label();
    asm.branch(Condition::Below, ASKED, RING_BYTES, go);
    asm.alu(Alu::Sub, T1, ASKED, RING_BYTES);
    asm.alu(Alu::Add, T1, T1, BYTES);
    core.spin_while(DRAINED, Condition::Below, T1);
    let asm = &mut core.asm;
    asm.place(go);
    asm.alu_with(Alu::Sll, T0, ID, 8, T1);
    SLOT.set(asm, TAG, T0);
    asm.alu(Alu::Add, T0, BASE, ASKED);
    SLOT.set(asm, SOURCE, T0);
    asm.when(Condition::Equal, CURSOR, RING_END, |asm| {
        asm.alu(Alu::Sub, T1, TOTAL, ASKED);
        asm.constant(T0, RING_SLACK);
        asm.alu(Alu::Minu, T1, T1, T0);
        request(asm, T1);
        asm.alu(Alu::Sub, CURSOR, RING_END, RING_BYTES);
    });
    request(asm, BYTES);
    publish_other(asm);
    asm.alu(Alu::Add, CURSOR, CURSOR, BYTES);
    asm.alu(Alu::Add, ASKED, ASKED, BYTES);
    asm.branch(Condition::NotEqual, ASKED, TOTAL, next);
    publish_other(asm);
    asm.jump(idle);
    core.asm.finish()
}

fn request(asm: &mut Asm, bytes: Reg) {
    SLOT.set(asm, DESTINATION, CURSOR);
    SLOT.set(asm, LENGTH, bytes);
    SLOT.send(asm);
    SLOT.await_free(asm);
}

/// Turns to the other id, and announces the bytes asked for so far once its request has landed.
fn publish_other(asm: &mut Asm) {
    asm.alu_with(Alu::Xor, ID, ID, 4, T1);
    asm.alu(Alu::Add, T1, NOC0, ID);
    let top = asm.here();
    asm.load(T0, T1, OUTSTANDING);
    asm.branch(Condition::NotEqual, T0, Reg::ZERO, top);
    asm.store(ASKED, Reg::ZERO, FILLED);
}
