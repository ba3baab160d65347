//! The packing of a finished bundle, by TRISC1 or by TRISC2.

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_isa::{Alu, Condition, Reg};

use super::finisher::{CURRENT, HALF, await_units, enter_half, issue, lift, repeat, take};
use super::{BUNDLE, FACES, Scoring, Sweep, TALLY_BYTES, Task, control, row, semaphore};
use crate::lower::Word;
use crate::lower::core::{Core, PACKER_HANDOFF, T0, T1, T2};
use crate::lower::relay::scaler::TILES as COUNT;

/// The bundle that TRISC1 packs itself, having nothing else to do.
const LAST: Reg = Reg(16);

/// The packer's address modes: on by four rows, on to the next face, and back to the first face for the next query.
const STEPS: [u32; 3] = [4, 1, 1 << 4 | 1 << 12];

pub fn prepare(core: &mut Core) {
    (PACK_MODES..).zip(STEPS).for_each(|(register, steps)| core.set_thread(register, steps));
    issue(core, [SETADCZW.with([THE_PACKER, 0, 15]), SETADCXX.with([THE_PACKER, 0, 15])]);
}

/// The bits of the first bundle's number in the count that TRISC2 is handed. Above them is the end of the range.
const FIRST_BITS: u32 = 4;
const _: () = assert!(2 * row::MOST_BUNDLES < 1 << FIRST_BITS);

/// Sends TRISC2 off.
pub fn start(core: &mut Core, sweep: Sweep) {
    core.asm.constant(T2, sweep.control);
    core.asm.load(T1, T2, control::END_BUNDLE as i32);
    core.asm.load(T2, T2, control::FIRST_BUNDLE as i32);
    core.asm.alu_with(Alu::Sll, T1, T1, FIRST_BITS, T0);
    core.asm.alu(Alu::Or, T2, T2, T1);
    core.count_for_handoff(Word::In(T2), 1);
    core.hand_off_by(PACKER_HANDOFF, |core| assemble(core, sweep));
}

/// It leaves the packer's counters as a wide product expects them.
fn assemble(core: &mut Core, sweep: Sweep) {
    issue(core, [SEMPOST.with([semaphore::PACKED])]);
    core.asm.alu_with(Alu::And, CURRENT, COUNT, (1 << FIRST_BITS) - 1, T0);
    core.asm.alu_with(Alu::Srl, LAST, COUNT, FIRST_BITS, T0);
    core.asm.add(LAST, LAST, -1);
    core.set_thread(CONFIGURATION_SET, NUMBERS);
    prepare(core);
    let (top, done) = (core.asm.here(), core.asm.label());
    core.asm.branch(Condition::AtLeast, CURRENT, LAST, done);
    enter_half(core, 0);
    take(core, semaphore::FINISHED);
    pack(core, sweep);
    issue(core, [SEMPOST.with([semaphore::PACKED])]);
    core.asm.add(CURRENT, CURRENT, 1);
    core.asm.jump(top);
    core.asm.place(done);
    issue(core, [SETADCXY.with([THE_PACKER, 0b1010]), SETADCZW.with([THE_PACKER, 0, 15])]);
    core.set_thread(DST_OFFSET, 0);
    core.set_thread(CONFIGURATION_SET, WORDS);
    core.asm.jump_to(Reg::ZERO, Reg::RETURN);
}

/// Packs the current bundle, and waits for the packer.
pub fn pack(core: &mut Core, sweep: Sweep) {
    core.push_with(SETADC.with([THE_PACKER, 1, Y, 0]), CURRENT);
    match sweep.task {
        Task::Score(scoring) => weights_and_tallies(core, scoring, sweep.quads),
        Task::Weigh(_) => sums(core, sweep),
    }
    await_units(core, PACKER);
    core.set_thread(CONFIGURATION_SET, NUMBERS);
}

fn weights_and_tallies(core: &mut Core, Scoring { tallies, .. }: Scoring, quads: u32) {
    core.push_with(SETADC.with([THE_PACKER, 0, Y, row::SUMS]), HALF);
    await_units(core, SFPU);
    let packs = (FACES * BUNDLE / 4) as u32;
    issue(core, (1..=packs).map(|done| PACR.with([u32::from(done == packs)])));
    let asm = &mut core.asm;
    asm.alu_with(Alu::And, T0, CURRENT, 1, T1);
    asm.alu_with(Alu::Mul, T0, T0, (tallies[1] - tallies[0]) / TALLY_BYTES, T1);
    asm.alu_with(Alu::Srl, T2, CURRENT, 1, T1);
    asm.alu(Alu::Add, T2, T2, T0);
    await_units(core, PACKER);
    core.set_thread(CONFIGURATION_SET, WORDS);
    core.push_with(SETADC.with([THE_PACKER, 1, Y, 0]), T2);
    for quad in 0..quads {
        core.push_with(SETADC.with([THE_PACKER, 0, Y, lift(quad)]), HALF);
        issue(core, [PACR.with([u32::from(quad + 1 == quads)])]);
    }
}

fn sums(core: &mut Core, sweep: Sweep) {
    core.asm.alu_with(Alu::Srl, T2, HALF, 4, T1);
    core.push_with(SETADC.with([THE_PACKER, 0, Y, row::SUMS / 16]), T2);
    issue(core, [SETADC.with([THE_PACKER, 0, Z, 0])]);
    await_units(core, SFPU);
    let queries = 4 * sweep.quads;
    let one_row = |mode: u32, is_last: bool| PACR_ROWS.with([mode, 1, is_last.into()]);
    let body = vec![one_row(1, false); sweep.faces().next_multiple_of(4) as usize - 1];
    repeat(core, &body, queries, |core, done| issue(core, [one_row(2, done == queries)]));
}
