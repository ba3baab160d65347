//! What the leader and the workers of a wide product tell each other.

use vttc_isa::noc::{DESTINATION, LENGTH, SOURCE};
use vttc_isa::{Alu, Condition, Reg};
use vttc_plan::abi;

use crate::lower::Word;
use crate::lower::core::{ACKS, BLOCKS_LANDED, Core, PLACES_FINISHED, T0, T1, T2};
use crate::lower::noc::{Initiator, await_acknowledgements};

/// The initiator of NoC 1 that the walker has set up: for multicasts on the leader, and elsewhere for adding 1.
const BARRIER_INITIATOR: u32 = 2;

pub fn await_blocks(core: &mut Core, count: Word) {
    let count = core.in_register(count, T1);
    core.spin_while(BLOCKS_LANDED, Condition::Less, count);
    core.asm.fence();
}

/// T2 becomes the address of a place's count.
fn locate(core: &mut Core, place: Word) {
    let place = core.in_register(place, T2);
    core.asm.alu_with(Alu::Sll, T2, place, 4, T1);
    core.asm.add(T2, T2, PLACES_FINISHED);
}

pub fn finished(core: &mut Core, place: Word) {
    core.await_tensix();
    locate(core, place);
    let asm = &mut core.asm;
    let initiator = Initiator::far(asm, BARRIER_INITIATOR, T1);
    initiator.await_free(asm);
    initiator.set(asm, SOURCE, T2);
    initiator.send(asm);
    initiator.await_free(asm);
    initiator.set_to(asm, SOURCE, abi::ARRIVED);
}

pub fn await_finished(core: &mut Core, place: Word, times: Word) {
    locate(core, place);
    let times = core.in_register(times, T1);
    let top = core.asm.here();
    core.asm.fence();
    core.asm.load(T0, T2, 0);
    core.asm.branch(Condition::Less, T0, times, top);
}

/// Sends it once the last one has been acknowledged.
pub fn multicast(core: &mut Core, address: Word, bytes: Word) {
    let initiator = Initiator::far(&mut core.asm, BARRIER_INITIATOR, T1);
    initiator.await_free(&mut core.asm);
    for (register, value) in [(SOURCE, address), (DESTINATION, address), (LENGTH, bytes)] {
        let value = core.in_register(value, T2);
        initiator.set(&mut core.asm, register, value);
    }
    await_acknowledgements(&mut core.asm);
    initiator.send(&mut core.asm);
    core.asm.load(T0, Reg::ZERO, abi::BROADCAST_ACKS as i32);
    core.asm.alu(Alu::Add, ACKS, ACKS, T0);
}

pub fn announce(core: &mut Core, count: Word) {
    await_acknowledgements(&mut core.asm);
    let count = core.in_register(count, T0);
    core.asm.store(count, Reg::ZERO, BLOCKS_LANDED);
    core.load_and_use(Reg::ZERO, BLOCKS_LANDED);
    multicast(core, Word::Known(BLOCKS_LANDED as u32), Word::Known(4));
}

pub fn end_feeding(core: &mut Core) {
    (0..2).for_each(|place| core.asm.store(Reg::ZERO, Reg::ZERO, PLACES_FINISHED + 16 * place));
    announce(core, Word::Known(0));
}
