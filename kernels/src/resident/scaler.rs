//! The main loops of TRISC1 and TRISC2: wait for a handoff from TRISC0, and run its routine.
//!
//! A handoff is one word: a count from bit 21 on, a routine's address, and in bit 0 what tells it from the last.

use bumpalo::Bump;
use vttc_isa::configuration::thread_values;
use vttc_isa::tensix::{SETADCXX, SETADCXY, SETADCZW, SETRWC, THE_PACKER};
use vttc_isa::{Alu, Asm, Condition, Reg};

use crate::lower::core::{Core, HANDOFF, LAST_HANDOFF, LAST_PACKER_HANDOFF, PACKER_HANDOFF, PUSH, T0, T1};
use crate::lower::relay::scaler::{TILES, settle_thread};

const LAST: Reg = Reg(8);

pub fn assemble(arena: &Bump) -> Vec<u32> {
    main_loop(Core::new(Asm::new(arena)), [HANDOFF, LAST_HANDOFF])
}

pub fn assemble_packer(arena: &Bump) -> Vec<u32> {
    let mut core = Core::new(Asm::new(arena));
    core.stop_gathering();
    core.asm.tensix(SETADCXY.with([THE_PACKER, 15]));
    core.asm.tensix(SETADCZW.with([THE_PACKER, 0, 15]));
    core.asm.tensix(SETADCXX.with([THE_PACKER, 0, 15]));
    main_loop(core, [PACKER_HANDOFF, LAST_PACKER_HANDOFF])
}

/// The word at `last` outlasts a halt.
fn main_loop(mut core: Core, [handoff, last]: [i32; 2]) -> Vec<u32> {
    core.stop_gathering();
    core.asm.constant(PUSH, vttc_isa::tile::TENSIX_PUSH);
    thread_values().for_each(|(register, value)| core.set_thread(register, value));
    settle_thread(&mut core);
    core.asm.tensix(SETRWC.with([15]));
    core.asm.load(LAST, Reg::ZERO, last);

    let idle = core.asm.here();
    core.spin_while(handoff, Condition::Equal, LAST);
    let asm = &mut core.asm;
    asm.add(LAST, T0, 0);
    asm.store(LAST, Reg::ZERO, last);
    asm.alu_with(Alu::Srl, TILES, LAST, 21, T1);
    asm.alu_with(Alu::And, T0, LAST, (1 << 21) - 4, T1);
    asm.jump_to(Reg::RETURN, T0);
    asm.jump(idle);
    core.asm.finish()
}
