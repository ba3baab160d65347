//! How TRISC1 and TRISC2 keep track of the half of Dst that they are in. Its semaphore is raised while it is TRISC2's.

use vttc_isa::configuration::DST_OFFSET;
use vttc_isa::tensix::*;
use vttc_isa::{Alu, Condition, Reg};

use crate::lower::core::{Core, T0, T1};
use crate::lower::relay::scaler::TILES as TURNS;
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
    in_half(core, SETC16.with([DST_OFFSET, 0]));
}

/// Issues an instruction whose last field is a row, and adds this turn's half to that.
pub fn in_half(core: &mut Core, instruction: Tensix) {
    core.push_with(instruction, HALF);
}

pub fn await_half(core: &mut Core, condition: u32) {
    core.push_with(SEMWAIT.with([BLOCK_ALL, 0, condition]), OWN);
}

/// That of this turn, or of the one before.
#[derive(Clone, Copy)]
pub enum Half {
    Own,
    Last,
}

fn pass_on(core: &mut Core, half: Half, units: u32, instruction: Tensix) {
    core.asm.tensix(STALLWAIT.with([BLOCK_ALL, units]));
    core.push_with(instruction, if matches!(half, Half::Own) { OWN } else { OTHER });
}

/// Gives TRISC2 a half once the matrix unit is idle.
pub fn give(core: &mut Core, half: Half) {
    pass_on(core, half, MATRIX, SEMPOST.with([0]));
}

/// Gives TRISC1 a half back once the SFPU and the packer are idle.
pub fn give_back(core: &mut Core, half: Half) {
    pass_on(core, half, SFPU | PACKER, SEMGET.with([0]));
}

/// Runs `turn` if the panels would else not end in the first half. It must take a turn in which nothing is done.
pub fn pad(core: &mut Core, fold_turns: u32, turn: impl FnOnce(&mut Core)) {
    let after = core.asm.label();
    core.asm.add(T0, TURNS, fold_turns as i32);
    core.asm.alu_with(Alu::And, T0, T0, 1, T1);
    core.asm.branch(Condition::NotEqual, T0, Reg::ZERO, after);
    turn(core);
    core.asm.place(after);
}
