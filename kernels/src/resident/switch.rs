//! Puts the next overlay into the window, during a barrier.
//!
//! Every core is then in its walker or in an idle loop, and neither lies in the window. The leader reads each
//! piece from DRAM and multicasts it before the release, so DRAM is read once and not by every core.

use vttc_isa::configuration::{INVALIDATE_CODE, REGISTERS};
use vttc_isa::noc::MAX_BYTES;
use vttc_isa::{Alu, Condition, Reg};

use super::walker::{A, B, multicast};
use super::{Layout, pump, table};
use crate::lower::FIRST_LANE_REGISTER;
use crate::lower::core::{COMMAND, Core, OVERLAY, T0, T1};
use crate::lower::noc;

const ZERO: Reg = Reg::ZERO;
const WINDOW: Reg = Reg(FIRST_LANE_REGISTER + 3);
const SOURCE: Reg = Reg(FIRST_LANE_REGISTER + 4);
const START: Reg = Reg(FIRST_LANE_REGISTER + 5);
const BYTES: Reg = Reg(FIRST_LANE_REGISTER + 6);
/// The three TRISCs.
const CACHES: u32 = 0b1110;

/// COMMAND points to an overlay's list of pieces, and afterwards to its first descriptor.
pub fn switch(core: &mut Core, layout: Layout) {
    let asm = &mut core.asm;
    let (leader, loaded, done) = (asm.label(), asm.label(), asm.label());
    asm.constant(T0, Layout::CODE);
    asm.load(WINDOW, T0, table::WINDOW);
    // A trace's first list is resident, so its address tells whether the window still holds that overlay.
    asm.when(Condition::Below, COMMAND, WINDOW, |asm| {
        asm.load(T0, ZERO, OVERLAY);
        asm.branch(Condition::Equal, T0, COMMAND, done);
    });
    asm.store(COMMAND, ZERO, OVERLAY);
    noc::branch_if_leader(asm, layout.cores, leader);
    asm.jump(loaded);
    asm.place(leader);
    copy_pieces(core, layout);
    core.asm.place(loaded);
    invalidate(core);
    core.asm.place(done);
    core.asm.add(COMMAND, WINDOW, 0);
}

fn copy_pieces(core: &mut Core, layout: Layout) {
    let alone = layout.cores == 1;
    if !alone {
        pump::drain(core);
    }
    let piece = core.asm.here();
    [SOURCE, A, B].into_iter().zip((0..).step_by(4)).for_each(|(register, at)| core.asm.load(register, COMMAND, at));
    core.asm.add(COMMAND, COMMAND, 12);
    core.asm.add(START, A, 0);
    let packet = core.asm.here();
    core.asm.alu_with(Alu::Minu, BYTES, B, MAX_BYTES, T1);
    noc::read_bank(core, layout.store.bank, [SOURCE, A, BYTES]);
    let asm = &mut core.asm;
    if !alone {
        noc::await_acknowledgements(asm);
        multicast(asm, BYTES);
    }
    asm.alu(Alu::Add, SOURCE, SOURCE, BYTES);
    asm.alu(Alu::Add, A, A, BYTES);
    asm.alu(Alu::Sub, B, B, BYTES);
    asm.branch(Condition::NotEqual, B, ZERO, packet);
    // The descriptors are the last piece.
    asm.branch(Condition::NotEqual, START, WINDOW, piece);
    noc::await_acknowledgements(asm);
}

/// Up to 20 instructions that were already fetched stay stale. The walker runs more before it calls a routine.
fn invalidate(core: &mut Core) {
    core.asm.constant(T1, REGISTERS);
    core.asm.constant(T0, CACHES);
    core.asm.store(T0, T1, 4 * INVALIDATE_CODE as i32);
    // The fence sends that store on its way, and a load from the same unit is answered after it.
    core.asm.fence();
    core.load_and_use(T1, 0);
}
