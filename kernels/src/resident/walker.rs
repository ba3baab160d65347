//! TRISC0's main loop: run this core's items of each command, then meet the others at a barrier.
//!
//! At a barrier each core awaits its writes' acknowledgements and adds one to a counter on the leader. The leader then
//! multicasts what the stage wrote for everyone, awaits that, and multicasts the barrier's number. Of the activations
//! of many tokens it sends only the first, and leaves the rest to the [`pump`].
//!
//! Each multicast is acknowledged before the next is sent, since two that meet can hang the NoC. Linking them would be
//! quicker, but a leader that is stopped between two linked packets leaves its NoC interface unusable.

use std::mem::offset_of;

use bumpalo::Bump;
use vttc_isa::noc::{DESTINATION, LENGTH, MAX_BYTES, SOURCE};
use vttc_isa::{Alu, Asm, Condition, Label, Reg};
use vttc_plan::abi;
use vttc_plan::mailbox::Step;

use super::{Layout, field, pump, ranges, switch, table};
use crate::lower::core::*;
use crate::lower::noc::{self, Traffic};
use crate::lower::{FIRST_LANE_REGISTER, Word};

/// Between kernels the lane registers are free.
pub(super) const A: Reg = Reg(FIRST_LANE_REGISTER);
pub(super) const B: Reg = Reg(FIRST_LANE_REGISTER + 1);
pub(super) const INITIATOR: Reg = Reg(FIRST_LANE_REGISTER + 2);
const ZERO: Reg = Reg::ZERO;

pub fn assemble(layout: Layout, arena: &Bump) -> Vec<u32> {
    let mut core = Core::new(Asm::new(arena));
    let advance = core.asm.label();
    start(&mut core, layout);

    let top = core.asm.here();
    run_items(&mut core.asm, layout);
    core.await_release();
    noc::wait(&mut core, Traffic::WRITES);
    let asm = &mut core.asm;
    let (barrier, leader, onward) = (asm.label(), asm.label(), asm.label());
    asm.load(A, COMMAND, field::SIZE);
    asm.load(B, ZERO, abi::EAGER as i32);
    asm.branch(Condition::AtLeast, A, ZERO, barrier);
    asm.branch(Condition::NotEqual, B, ZERO, barrier);
    asm.alu(Alu::Sub, COMMAND, COMMAND, A);
    asm.jump(top);

    asm.place(barrier);
    asm.add(BARRIERS, BARRIERS, 1);
    noc::branch_if_leader(asm, layout.cores, leader);
    let initiator = noc::barrier_initiator(asm, INITIATOR);
    initiator.await_free(asm);
    initiator.send(asm);
    // From here on the leader may overwrite the descriptor, if it ends an overlay. Its size is in A.
    let known = asm.label();
    asm.alu_with(Alu::And, T0, A, field::AWAITS, T1);
    asm.branch(Condition::Equal, T0, ZERO, known);
    core.await_release();
    core.asm.place(known);
    core.asm.call(advance);
    core.asm.jump(onward);

    core.asm.place(leader);
    release(&mut core, layout, advance);
    core.asm.place(onward);
    core.asm.branch(Condition::NotEqual, COMMAND, ZERO, top);
    noc::wait(&mut core, Traffic::WRITES);
    let asm = &mut core.asm;
    asm.constant(T0, 1);
    asm.store(T0, ZERO, abi::HALTED as i32);
    let forever = asm.here();
    asm.jump(forever);

    asm.place(advance);
    next_command(&mut core, layout);
    core.asm.finish()
}

fn start(core: &mut Core, layout: Layout) {
    core.prepare_tensix();
    let asm = &mut core.asm;
    noc::prepare(asm);
    // The count goes on from where the last run halted.
    asm.load(BARRIERS, ZERO, abi::RELEASED as i32);
    if layout.cores == 1 {
        asm.constant(T0, u32::MAX);
        asm.store(T0, ZERO, READABLE);
    }
    if layout.last_scheduling > 0 {
        // A zero would make the scheduler the end of a trace.
        asm.constant(T0, u32::MAX);
        asm.store(T0, ZERO, TRACE_END);
    }
    asm.store(ZERO, ZERO, OVERLAY);
    asm.constant(T0, layout.ring_end);
    asm.store(T0, ZERO, RING_END);
    first_command(asm);
    noc::prepare_for_barriers(asm, layout.cores);
}

fn first_command(asm: &mut Asm) {
    asm.constant(T0, Layout::CODE);
    asm.load(COMMAND, T0, table::SCHEDULER);
}

fn run_items(asm: &mut Asm, layout: Layout) {
    asm.load(T0, COMMAND, field::INDEX);
    asm.load(B, COMMAND, field::ITEMS);
    asm.load(A, COMMAND, field::FACTOR);
    asm.load(ITEM, COMMAND, field::DEAL);
    asm.load(T1, ZERO, abi::CORE_INDEX as i32);
    asm.store(T0, ZERO, abi::COMMAND as i32);
    asm.when(Condition::NotEqual, A, ZERO, |asm| {
        asm.load(A, A, 0);
        asm.alu(Alu::Mul, B, B, A);
    });
    asm.alu_with(Alu::Srl, A, ITEM, 16, T0);
    asm.alu_with(Alu::And, ITEM, ITEM, 0x7FF, T0);
    asm.alu(Alu::Add, ITEM, ITEM, T1);
    asm.add(T0, ITEM, -(layout.cores as i32));
    asm.alu(Alu::Minu, ITEM, ITEM, T0);
    asm.alu(Alu::Minu, T0, A, B);
    asm.when(Condition::Less, ITEM, T0, |asm| {
        asm.store(B, ZERO, ITEMS);
        asm.store(A, ZERO, ITEM_STRIDE);
        let top = asm.here();
        asm.load(T0, COMMAND, field::KERNEL);
        asm.add(A, ITEM, 0);
        asm.jump_to(Reg::RETURN, T0);
        asm.load(T0, ZERO, ITEM_STRIDE);
        asm.load(B, ZERO, ITEMS);
        asm.alu(Alu::Add, ITEM, ITEM, T0);
        asm.branch(Condition::Less, ITEM, B, top);
    });
}

/// Multicasts `bytes` from the address in A to the same address. The last multicast must have been acknowledged.
pub(super) fn multicast(asm: &mut Asm, bytes: Reg) {
    let initiator = noc::barrier_initiator(asm, INITIATOR);
    initiator.await_free(asm);
    initiator.set(asm, SOURCE, A);
    initiator.set(asm, DESTINATION, A);
    initiator.set(asm, LENGTH, bytes);
    initiator.send(asm);
    asm.load(T0, ZERO, abi::BROADCAST_ACKS as i32);
    asm.alu(Alu::Add, ACKS, ACKS, T0);
}

/// The leader's side of a barrier.
fn release(core: &mut Core, layout: Layout, advance: Label) {
    let alone = layout.cores == 1;
    if !alone {
        pump::drain(core);
        core.asm.alu_with(Alu::Mul, A, BARRIERS, layout.cores - 1, T1);
        core.spin_while(abi::ARRIVED as i32, Condition::NotEqual, A);
        let asm = &mut core.asm;
        asm.load(A, COMMAND, field::BROADCAST);
        asm.load(B, COMMAND, field::BROADCAST_BYTES);
        asm.when(Condition::Less, B, ZERO, |asm| {
            asm.alu(Alu::Sub, B, ZERO, B);
            asm.alu_with(Alu::Minu, B, B, pump::ANNOUNCED_BYTES, T1);
        });
        asm.when(Condition::NotEqual, B, ZERO, |asm| {
            let top = asm.here();
            asm.alu_with(Alu::Minu, T2, B, MAX_BYTES, T1);
            multicast(asm, T2);
            asm.alu(Alu::Add, A, A, T2);
            asm.alu(Alu::Sub, B, B, T2);
            noc::await_acknowledgements(asm);
            asm.branch(Condition::NotEqual, B, ZERO, top);
        });
        asm.load(B, COMMAND, field::BROADCAST_BYTES);
        core.asm.fence();
        let sent = core.asm.label();
        core.asm.branch(Condition::AtLeast, B, ZERO, sent);
        core.asm.load(T0, COMMAND, field::BROADCAST);
        core.asm.alu(Alu::Sub, B, T0, B);
        pump::prime(core);
        // The host may look at any core's copy while the barrier is held.
        core.asm.load(T0, ZERO, abi::EAGER as i32);
        core.asm.branch(Condition::Equal, T0, ZERO, sent);
        pump::drain(core);
        core.asm.place(sent);
    }

    let free = core.asm.label();
    core.asm.load(T0, ZERO, abi::EAGER as i32);
    core.asm.branch(Condition::Equal, T0, ZERO, free);
    core.asm.store(BARRIERS, ZERO, abi::HELD as i32);
    core.spin_while(abi::PERMITTED as i32, Condition::NotEqual, BARRIERS);
    let asm = &mut core.asm;
    asm.place(free);
    asm.load(A, COMMAND, field::SIZE);
    asm.call(advance);
    asm.when(Condition::NotEqual, COMMAND, ZERO, |asm| {
        asm.constant(T2, abi::HOST_STAGE);
        let initiator = noc::aim_at_host(asm);
        initiator.set(asm, SOURCE, COMMAND);
        initiator.set_to(asm, LENGTH, 4);
        initiator.send(asm);
        asm.add(ACKS, ACKS, 1);
    });
    asm.store(BARRIERS, ZERO, abi::RELEASED as i32);
    if !alone {
        core.load_and_use(ZERO, abi::RELEASED as i32);
        core.asm.constant(A, abi::RELEASED);
        core.asm.constant(B, 8);
        multicast(&mut core.asm, B);
    }
}

/// A subroutine that moves past a barrier: to the next descriptor, to the scheduler's, or to 0 for a halt. It takes the
/// current descriptor's size in A.
fn next_command(core: &mut Core, layout: Layout) {
    let asm = &mut core.asm;
    let (overlay, last) = (asm.label(), asm.label());
    asm.load(T0, ZERO, abi::COMMAND as i32);
    asm.load(B, ZERO, TRACE_END);
    let last_scheduling = core.in_register(Word::Known(layout.last_scheduling), T1);
    let asm = &mut core.asm;
    asm.when(Condition::NotEqual, T0, last_scheduling, |asm| {
        asm.branch(Condition::Equal, T0, B, last);
        asm.alu(Alu::Sub, T0, ZERO, A);
        asm.alu(Alu::Max, A, A, T0);
        asm.alu_with(Alu::And, T0, A, field::AWAITS, T1);
        asm.alu(Alu::Add, COMMAND, COMMAND, A);
        asm.when(Condition::Equal, T0, ZERO, |asm| asm.jump_to(ZERO, Reg::RETURN));
        asm.alu(Alu::Sub, COMMAND, COMMAND, T0);
        asm.jump(overlay);
        asm.place(last);
        first_command(asm);
        asm.jump_to(ZERO, Reg::RETURN);
    });

    asm.constant(T2, layout.step);
    asm.load(COMMAND, T2, offset_of!(Step, trace) as i32);
    asm.when(Condition::Equal, COMMAND, ZERO, |asm| asm.jump_to(ZERO, Reg::RETURN));
    // B becomes 4 if the step goes on past its body, which picks the later of two words in both tables.
    asm.load(B, T2, offset_of!(Step, samples) as i32);
    asm.alu(Alu::Sltu, B, ZERO, B);
    asm.alu_with(Alu::Sll, B, B, 2, T1);
    asm.alu_with(Alu::Sll, A, COMMAND, 4, T1);
    asm.add(T2, A, abi::STREAM_RANGES as i32);
    asm.store(T2, ZERO, RANGES);
    asm.alu_with(Alu::Add, A, A, Layout::CODE, T1);
    asm.load(COMMAND, A, table::PIECES);
    asm.load(CURSOR, A, table::RING);
    asm.alu(Alu::Add, A, A, B);
    asm.load(T0, A, table::BODY_LAST);
    asm.store(T0, ZERO, TRACE_END);
    asm.alu(Alu::Add, B, B, T2);

    asm.constant(TAKEN, 0);
    asm.constant(T0, layout.ring_end);
    asm.alu(Alu::Sub, T0, T0, CURSOR);
    asm.store(T0, ZERO, RING_BYTES);
    asm.store(ZERO, ZERO, FILLED);
    asm.store(ZERO, ZERO, DRAINED);
    core.load_and_use(ZERO, DRAINED);
    let asm = &mut core.asm;
    asm.load(T0, B, ranges::BODY_BYTES);
    asm.store(T0, ZERO, WANTED);
    asm.place(overlay);
    switch::switch(core, layout);
    core.asm.jump_to(ZERO, Reg::RETURN);
}
