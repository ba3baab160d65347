//! TRISC2's part of a tile. It packs the faces. Then it [scales](super::scaling) each turn's sums, and has the packer add the terms
//! to the totals.
//!
//! A half of Dst serves one unit at a time, and a PACR of f32 stays in the packer until the next one, unless it ends its run. So a
//! half is packed only after its last store, and in a run of its own. The end of that run goes beside the scaling of the other half.

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_isa::{Condition, Reg};

use super::turns::{self, Half};
use super::{PACKED, Tile, scaling};
use crate::lower::core::{Core, PUSH, T2};
use crate::lower::relay::scaler::TILES as TURNS;
use crate::lower::relay::semaphore::CLEARED;
use crate::ops::product::folding::FOLD_ROW;

/// What a PACR adds to the totals.
pub const QUAD_BYTES: u32 = 256;
/// The packer's mode that moves on in the totals too, so that each run starts where the last one ended.
const NEXT_QUAD: u32 = 1;
/// They hold the PACR that goes on with a run and the one that ends it. In the first turn there is no run, and they hold NOPs.
const TRAILING: [Reg; 2] = [Reg(18), Reg(19)];

fn add_quad(is_last: bool) -> Tensix {
    PACR_ROWS.with([NEXT_QUAD, 0, is_last.into()])
}

/// What is left to do with the last turn's half while this one is scaled.
pub struct LastHalf {
    unpacked: u32,
    is_given_back: bool,
    is_cleared: bool,
}

impl LastHalf {
    pub fn pack_one(&mut self, core: &mut Core) {
        if self.unpacked > 0 {
            self.unpacked -= 1;
            core.asm.store(TRAILING[usize::from(self.unpacked == 0)], PUSH, 0);
        }
    }

    /// Packs a quad, or else gives the half back. No store should follow soon.
    pub fn go_on(&mut self, core: &mut Core) {
        if self.unpacked > 0 {
            self.pack_one(core);
        } else if !std::mem::replace(&mut self.is_given_back, true) {
            turns::give_back(core, Half::Last);
        }
    }

    /// TRISC1 clears the half as soon as it has it.
    pub fn before_store(&mut self, core: &mut Core) {
        if self.is_given_back && !std::mem::replace(&mut self.is_cleared, true) {
            core.asm.tensix(SEMWAIT.with([BLOCK_ALL, CLEARED, WHILE_ZERO]));
            core.asm.tensix(SEMGET.with([CLEARED]));
            in_last_turn(core);
        }
    }
}

/// Tells TRISC0 how far the last turn has got.
fn in_last_turn(core: &mut Core) {
    core.asm.when(Condition::Equal, TURNS, Reg::ZERO, |asm| asm.tensix(SEMPOST.with([PACKED])));
}

/// Each PACR takes four rows.
fn pack_faces(core: &mut Core, quads: u32) {
    (0..quads).for_each(|_| core.asm.tensix(PACR.with([0])));
}

fn aim_at(core: &mut Core, row: u32) {
    turns::in_half(core, SETADC.with([THE_PACKER, 0, Y, row]));
}

/// All faces are one run. The first panel's turn gives the last half back.
fn faces(core: &mut Core, tile: &Tile) {
    core.set_thread(CONFIGURATION_SET, NUMBERS);
    core.asm.constant(T2, tile.fold_turns());
    // The lane program has left the leading faces in Dst.
    aim_at(core, FOLD_ROW);
    turns::await_half(core, WHILE_ZERO);
    pack_faces(core, 4 * tile.folding.leading_faces() - 1);
    let top = core.asm.here();
    pack_faces(core, 1);
    turns::give_back(core, Half::Own);
    turns::change_halves(core);
    core.asm.add(T2, T2, -1);
    core.asm.when(Condition::Equal, T2, Reg::ZERO, |asm| asm.tensix(SEMPOST.with([PACKED])));
    aim_at(core, FOLD_ROW);
    turns::await_half(core, WHILE_ZERO);
    pack_faces(core, 16 * tile.folding.faces() - 1);
    core.asm.branch(Condition::NotEqual, T2, Reg::ZERO, top);
    core.asm.tensix(PACR.with([1]));
    core.asm.tensix(STALLWAIT.with([BLOCK_ALL, PACKER]));
    core.asm.tensix(SEMPOST.with([PACKED]));
    turns::pad(core, tile.fold_turns(), |core| {
        turns::give_back(core, Half::Own);
        turns::change_halves(core);
        turns::await_half(core, WHILE_ZERO);
    });
}

fn panels(core: &mut Core, tile: &Tile) {
    let (folding, late) = (&tile.folding, tile.folding.late_quads());
    let add = |core: &mut Core, quads: std::ops::Range<u32>| {
        quads.for_each(|quad| core.asm.tensix(add_quad(quad + 1 == folding.quads())))
    };
    core.set_thread(CONFIGURATION_SET, WORDS);
    TRAILING.into_iter().for_each(|register| core.asm.constant(register, NOP.with([]).word()));
    let top = core.asm.here();
    let mut last_half = LastHalf { unpacked: late, is_given_back: false, is_cleared: false };
    turns::change_halves(core);
    core.asm.add(TURNS, TURNS, -1);
    if late == 0 {
        last_half.go_on(core);
    }
    turns::await_half(core, WHILE_ZERO);
    match folding.by_span() {
        true => scaling::spans(core, tile, &mut last_half),
        false => scaling::whole_tile(core, folding, &mut last_half),
    }
    (0..=last_half.unpacked).for_each(|_| last_half.go_on(core));
    last_half.before_store(core);
    aim_at(core, folding.row(0, 0));
    core.asm.tensix(STALLWAIT.with([BLOCK_ALL, SFPU]));
    in_last_turn(core);
    add(core, 0..folding.quads() - late);
    [false, true].into_iter().for_each(|ends| core.asm.constant(TRAILING[usize::from(ends)], add_quad(ends).word()));
    core.asm.branch(Condition::NotEqual, TURNS, Reg::ZERO, top);

    add(core, folding.quads() - late..folding.quads());
    turns::give_back(core, Half::Own);
    core.asm.tensix(SEMPOST.with([PACKED]));
    core.asm.tensix(SETADC.with([THE_PACKER, 1, Y, 0]));
}

pub fn assemble(core: &mut Core, tile: &Tile) {
    core.set_thread(PACK_MODES + NEXT_QUAD, 4 | 1 << 6);
    scaling::set_modes(core, &tile.folding);
    turns::start(core);
    faces(core, tile);
    panels(core, tile);
    core.asm.jump_to(Reg::ZERO, Reg::RETURN);
}
