//! NCRISC's whole job: copy this core's stream from DRAM into the ring, as far ahead as there is room.
//!
//! It knows nothing of commands, so it runs on while TRISC0 waits at a barrier. One chunk is in flight at a time.
//! A bank has fifteen such readers, which keep it busy. More requests would make it slower, and every other read of
//! DRAM would wait behind them.

use bumpalo::Bump;
use vttc_isa::noc::{self, DESTINATION, INITIATOR_BYTES, LENGTH, SOURCE, TILE};
use vttc_isa::{Alu, Asm, Condition, Reg};
use vttc_plan::abi;

use super::{Layout, RING_SLACK, STREAM_CHUNK, ranges};
use crate::lower::core::{self, Core, DRAINED, FILLED, NOC0, T0, T1, WANTED};
use crate::lower::noc::{Initiator, OUTSTANDING};

const INITIATOR: Initiator = Initiator { base: NOC0, offset: -INITIATOR_BYTES };
const TOTAL: Reg = Reg(8);
const ASKED: Reg = Reg(9);
const CURSOR: Reg = Reg(10);
const BYTES: Reg = Reg(12);
const BASE: Reg = Reg(13);
const CHUNK: Reg = Reg(14);
const RING_BYTES: Reg = Reg(15);
const RING_END: Reg = Reg(16);
/// A step reads one range of the bank for its body, and another for its head. This is where the current one ends.
const RANGE_END: Reg = Reg(17);
const RANGES: Reg = Reg(18);

pub fn assemble(layout: Layout, arena: &Bump) -> Vec<u32> {
    let mut core = Core::new(Asm::new(arena));
    let asm = &mut core.asm;
    asm.constant(NOC0, noc::initiator(0, 1));
    INITIATOR.prepare(asm, NOC0, noc::READ, DESTINATION, 0);
    asm.fence();
    asm.load(T0, Reg::ZERO, abi::STREAM_TILE as i32);
    INITIATOR.set(asm, SOURCE + TILE, T0);
    asm.constant(CHUNK, STREAM_CHUNK);
    asm.constant(RING_END, layout.ring_end);

    let idle = asm.here();
    core.spin_while(WANTED, Condition::Equal, Reg::ZERO);
    let asm = &mut core.asm;
    asm.add(TOTAL, T0, 0);
    asm.store(Reg::ZERO, Reg::ZERO, WANTED);
    asm.constant(ASKED, 0);
    asm.fence();
    asm.load(RING_BYTES, Reg::ZERO, core::RING_BYTES);
    asm.alu(Alu::Sub, CURSOR, RING_END, RING_BYTES);
    asm.load(RANGES, Reg::ZERO, core::RANGES);
    asm.load(BASE, RANGES, ranges::BODY_BASE);
    asm.load(RANGE_END, RANGES, ranges::BODY_BYTES);

    let next = asm.here();
    asm.when(Condition::Equal, ASKED, RANGE_END, |asm| {
        asm.load(BASE, RANGES, ranges::HEAD_BASE);
        asm.add(RANGE_END, TOTAL, 0);
    });
    // A request ends where a chunk of the ring does, or the range.
    asm.add(T0, CHUNK, -1);
    asm.alu(Alu::And, T0, T0, ASKED);
    asm.alu(Alu::Sub, T0, CHUNK, T0);
    asm.alu(Alu::Sub, BYTES, RANGE_END, ASKED);
    asm.alu(Alu::Minu, BYTES, BYTES, T0);
    let go = asm.label();
    asm.branch(Condition::Below, ASKED, RING_BYTES, go);
    asm.alu(Alu::Sub, T1, ASKED, RING_BYTES);
    asm.alu(Alu::Add, T1, T1, BYTES);
    core.spin_while(DRAINED, Condition::Below, T1);
    let asm = &mut core.asm;
    asm.place(go);
    asm.alu(Alu::Add, T0, BASE, ASKED);
    INITIATOR.set(asm, SOURCE, T0);
    asm.when(Condition::Equal, CURSOR, RING_END, |asm| {
        asm.alu(Alu::Sub, T1, RANGE_END, ASKED);
        asm.constant(T0, RING_SLACK);
        asm.alu(Alu::Minu, T1, T1, T0);
        request(asm, T1);
        asm.alu(Alu::Sub, CURSOR, RING_END, RING_BYTES);
    });
    request(asm, BYTES);
    asm.alu(Alu::Add, CURSOR, CURSOR, BYTES);
    asm.alu(Alu::Add, ASKED, ASKED, BYTES);
    let landing = asm.here();
    asm.load(T0, NOC0, OUTSTANDING);
    asm.branch(Condition::NotEqual, T0, Reg::ZERO, landing);
    asm.store(ASKED, Reg::ZERO, FILLED);
    asm.branch(Condition::NotEqual, ASKED, TOTAL, next);
    asm.jump(idle);
    core.asm.finish()
}

fn request(asm: &mut Asm, bytes: Reg) {
    INITIATOR.set(asm, DESTINATION, CURSOR);
    INITIATOR.set(asm, LENGTH, bytes);
    INITIATOR.send(asm);
    INITIATOR.await_free(asm);
}
