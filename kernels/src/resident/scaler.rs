//! TRISC1's main loop: wait for a handoff from TRISC0, and run its routine.
//!
//! A handoff is one word: a number of tiles from bit 21 on, a routine's address, and in bit 0 what tells it from the last.

use bumpalo::Bump;
use vttc_isa::configuration::{CONFIGURATION_SET, DST_OFFSET, WORDS};
use vttc_isa::tensix::SETRWC;
use vttc_isa::{Alu, Asm, Condition, Reg};
use vttc_plan::activations::OCTET;

use crate::lower::core::{Core, HANDOFF, LAST_HANDOFF, T0, T1};
use crate::lower::relay::scaler::{FIRST_OCTET, NEXT_OCTET, TILES};

const LAST: Reg = Reg(8);
const CLEAR_COUNTER: u32 = 1 << 11;

pub fn assemble(arena: &Bump) -> Vec<u32> {
    let mut core = Core::new(Asm::new(arena));
    core.stop_gathering();
    core.set_thread(CONFIGURATION_SET, WORDS);
    core.set_thread(DST_OFFSET, 0);
    core.set_mode(0, 0, 0);
    core.set_mode(NEXT_OCTET, 0, OCTET);
    core.set_mode(FIRST_OCTET, 0, CLEAR_COUNTER);
    core.asm.tensix(SETRWC.with([15]));
    // The word outlasts a halt.
    core.asm.load(LAST, Reg::ZERO, LAST_HANDOFF);

    let idle = core.asm.here();
    core.spin_while(HANDOFF, Condition::Equal, LAST);
    let asm = &mut core.asm;
    asm.add(LAST, T0, 0);
    asm.store(LAST, Reg::ZERO, LAST_HANDOFF);
    asm.alu_with(Alu::Srl, TILES, LAST, 21, T1);
    asm.alu_with(Alu::And, T0, LAST, (1 << 21) - 4, T1);
    asm.jump_to(Reg::RETURN, T0);
    asm.jump(idle);
    core.asm.finish()
}
