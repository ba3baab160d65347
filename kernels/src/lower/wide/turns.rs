//! How TRISC1 and TRISC2 keep track of the half of Dst that they are in. Its semaphore is raised while it is TRISC2's.

use vttc_isa::configuration::DST_OFFSET;
use vttc_isa::tensix::*;
use vttc_isa::{Alu, Reg};

use crate::lower::core::{Core, PUSH, T0, T1};
use crate::lower::relay::semaphore;
use crate::ops::product::folding::HALF_ROWS;

/// The first row of this turn's half.
const HALF: Reg = Reg(15);
/// The field that names its semaphore in an instruction, and the other half's.
const OWN: Reg = Reg(16);
const OTHER: Reg = Reg(17);

fn field(half: u32) -> u32 {
    SEMGET.with([semaphore::of(half)]).word() - SEMGET.with([0]).word()
}

/// The leading faces are in the second half.
pub fn start(core: &mut Core) {
    [(HALF, HALF_ROWS), (OWN, field(1)), (OTHER, field(0))]
        .into_iter()
        .for_each(|(to, value)| core.asm.constant(to, value));
}

pub fn change_halves(core: &mut Core) {
    core.asm.alu_with(Alu::Xor, HALF, HALF, HALF_ROWS, T0);
    [OWN, OTHER].into_iter().for_each(|it| core.asm.alu_with(Alu::Xor, it, it, field(0) | field(1), T0));
    count_from(core, 0);
}

fn push(core: &mut Core, instruction: Tensix, added: Reg) {
    core.asm.alu_with(Alu::Add, T0, added, instruction.word(), T1);
    core.asm.store(T0, PUSH, 0);
}

/// Issues an instruction whose last field is a row, and adds this turn's half to that.
pub fn in_half(core: &mut Core, instruction: Tensix) {
    push(core, instruction, HALF);
}

/// Has rows of Dst count from this one of the half.
pub fn count_from(core: &mut Core, row: u32) {
    in_half(core, SETC16.with([DST_OFFSET, row]));
}

pub fn await_half(core: &mut Core, condition: u32) {
    push(core, SEMWAIT.with([BLOCK_ALL, 0, condition]), OWN);
}

/// Gives TRISC2 this half once the matrix unit is idle.
pub fn give(core: &mut Core) {
    core.asm.tensix(STALLWAIT.with([BLOCK_ALL, MATRIX]));
    push(core, SEMPOST.with([0]), OWN);
}

/// Gives TRISC1 this half back, or the last one, once the SFPU and the packer are idle.
pub fn give_back(core: &mut Core, is_last_half: bool) {
    core.asm.tensix(STALLWAIT.with([BLOCK_ALL, SFPU | PACKER]));
    push(core, SEMGET.with([0]), if is_last_half { OTHER } else { OWN });
}
