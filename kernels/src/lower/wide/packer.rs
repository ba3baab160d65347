//! TRISC2's part of a tile. It packs the faces. Then it scales each turn's sums, in the order of the one-token kernel, and has
//! the packer add the terms to the totals.

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_isa::{Alu, Condition, Reg};

use super::{PACKED, TURN, Tile};
use crate::lower::core::{Core, PUSH, T0, T1, T2};
use crate::lower::registers::{BITS, ONE, ZERO};
use crate::lower::relay::scaler::TILES as TURNS;
use crate::lower::vectors::NEGATE_ADDEND;
use crate::ops::product::folding::{FOLD_ROW, Folding, HALF_ROWS};

/// The first row of this turn's half.
const HALF: Reg = Reg(15);
/// The address modes that move on by four tokens, and back to the first.
const NEXT_QUAD: u32 = 1;
const FIRST_QUAD: u32 = 2;
/// The packer follows the SFPU at a distance of so many quads. Each time it must wait for it once.
const QUADS_AHEAD: u32 = 4;

fn load(to: u32, row: u32) -> Tensix {
    SFPLOAD.with([to, BITS, row])
}

fn multiply(to: u32, a: u32, b: u32) -> Tensix {
    SFPMAD.with([to, a, b, ZERO, NEGATE_ADDEND])
}

fn add(to: u32, more: u32) -> Tensix {
    SFPMAD.with([to, to, ONE, more, 0])
}

fn emit(core: &mut Core, words: impl IntoIterator<Item = Tensix>) {
    words.into_iter().for_each(|word| core.asm.tensix(word));
}

/// Issues an instruction whose last field is a row, and adds this turn's half to that.
fn in_half(core: &mut Core, instruction: Tensix) {
    core.asm.alu_with(Alu::Add, T0, HALF, instruction.word(), T1);
    core.asm.store(T0, PUSH, 0);
}

/// Runs `turn` as often as `count` says. It must leave its last four rows unpacked, since the very last end the packer's run.
fn turns(core: &mut Core, count: Reg, first_row: u32, turn: impl FnOnce(&mut Core)) {
    let (top, last) = (core.asm.here(), core.asm.label());
    core.asm.alu_with(Alu::Xor, HALF, HALF, HALF_ROWS, T0);
    core.asm.add(count, count, -1);
    in_half(core, SETC16.with([DST_OFFSET, 0]));
    in_half(core, SETADC.with([THE_PACKER, 0, Y, first_row]));
    core.asm.tensix(SEMWAIT.with([BLOCK_ALL, TURN, WHILE_ZERO]));
    turn(core);
    core.asm.branch(Condition::Equal, count, Reg::ZERO, last);
    end_turn(core, false);
    core.asm.jump(top);
    core.asm.place(last);
    end_turn(core, true);
    core.asm.tensix(SEMPOST.with([PACKED]));
}

fn end_turn(core: &mut Core, ends_run: bool) {
    emit(core, [PACR.with([ends_run.into()]), STALLWAIT.with([BLOCK_ALL, PACKER]), SEMGET.with([TURN])]);
}

fn pack(core: &mut Core, quads: u32) {
    emit(core, (0..quads).map(|_| PACR.with([0])));
}

pub fn assemble(core: &mut Core, tile: &Tile) {
    let folding = tile.folding;
    core.set_thread(CONFIGURATION_SET, NUMBERS);
    core.set_mode(NEXT_QUAD, 0, 4);
    core.set_mode(FIRST_QUAD, 0, CLEAR_COUNTER);
    core.asm.constant(HALF, HALF_ROWS);
    // The lane program has left the leading faces in the second half.
    emit(core, [SETADC.with([THE_PACKER, 0, Y, HALF_ROWS + FOLD_ROW]), SEMWAIT.with([BLOCK_ALL, TURN, WHILE_ZERO])]);
    pack(core, 4 * folding.leading_faces() - 1);
    end_turn(core, false);
    core.asm.constant(T2, tile.fold_turns());
    turns(core, T2, FOLD_ROW, |core| pack(core, 16 * folding.faces() - 1));

    core.set_thread(CONFIGURATION_SET, WORDS);
    turns(core, TURNS, folding.row(0, 0), |core| match folding.is_nested() {
        true => scale_legs(core, folding),
        false => scale_spans(core, tile),
    });
}

/// Registers 4 and 5 hold d for the even and the odd outputs, and 6 and 7 dmin.
fn scale_legs(core: &mut Core, folding: &Folding) {
    let (quads, mut packable, mut packed) = (folding.tokens / 4, 0, 0);
    for group in 0..folding.groups {
        let factor = |index: u32| load(4 + index, folding.factor_row(group, index / 2) + 2 * (index % 2));
        emit(core, (0..2 * folding.kinds()).map(factor));
        let (terms, row) = (terms_of_a_quad(folding, group), folding.row(0, group));
        for quad in 0..quads {
            core.asm.tensix(REPLAY.with([terms.len() as u32, if quad == 0 { 3 } else { 0 }]));
            emit(core, terms.iter().copied().filter(|_| quad == 0));
            let mode = if quad + 1 == quads { FIRST_QUAD } else { NEXT_QUAD };
            emit(core, [SFPSTORE.with([0, BITS, row]), SFPSTORE_AND_STEP.with([1, BITS, mode, row + 2])]);
            if packed < packable {
                pack(core, 1);
                packed += 1;
            }
            if (quad + 1).is_multiple_of(QUADS_AHEAD) {
                core.asm.tensix(STALLWAIT.with([BLOCK_ALL, SFPU]));
                packable += QUADS_AHEAD;
            }
        }
    }
    pack(core, packable - packed - 1);
}

/// Leaves the even and the odd terms of four tokens in registers 0 and 1. No result is needed right after it is made.
fn terms_of_a_quad(folding: &Folding, group: u32) -> Vec<Tensix> {
    let both = |to: u32, accumulator: u32| {
        [0, 1].map(|parity| load(to + parity, folding.row(accumulator, group) + 2 * parity))
    };
    let mut code = both(0, 0).to_vec();
    for leg in 1..folding.legs {
        code.extend(both(2, leg).into_iter().chain([add(0, 2), add(1, 3)]));
    }
    if folding.format.has_minimum() {
        code.extend(both(2, folding.legs).into_iter().chain((0..4).map(|sum| multiply(sum, sum, 4 + sum))));
        code.extend([0, 1].map(|sum| SFPMAD.with([sum, sum, ONE, 2 + sum, NEGATE_ADDEND])));
        code.extend([load(2, folding.units_row()), multiply(0, 0, 2), multiply(1, 1, 2)]);
    } else {
        code.extend([
            load(3, folding.units_row()),
            multiply(2, 4, 3),
            multiply(3, 5, 3),
            multiply(0, 2, 0),
            multiply(1, 3, 1),
        ]);
    }
    code
}

/// Registers 0 to 3 hold the sums of a turn's quads, or those of two quads and their minima.
fn scale_spans(core: &mut Core, tile: &Tile) {
    const FACTOR: u32 = 4;
    const TERM: u32 = 6;
    let (folding, quads) = (tile.folding, tile.folding.tokens / 4);
    for parity in [0, 2] {
        for span in 0..tile.columns as u32 / 32 {
            emit(core, (0..folding.kinds()).map(|kind| load(FACTOR + kind, folding.factor_row(span, kind) + parity)));
            for pair in [[0, 1], [2, 3]] {
                let term = |sum: u32| if span == 0 { sum } else { TERM + sum % 2 };
                let row =
                    |sum: u32| folding.row(folding.accumulator(2 * span, sum / quads), 0) + 4 * (sum % quads) + parity;
                emit(core, pair.map(|sum| load(term(sum), row(sum))));
                emit(core, pair.map(|sum| multiply(term(sum), term(sum), FACTOR + sum / quads)));
                emit(core, pair.map(|sum| add(sum, term(sum))).into_iter().filter(|_| span > 0));
            }
        }
        emit(core, (quads..4).map(|minima| add(minima - quads, minima)));
        emit(core, (0..quads).map(|quad| load(FACTOR + quad, folding.units_row() + 4 * quad)));
        emit(core, (0..quads).map(|quad| multiply(quad, quad, FACTOR + quad)));
        emit(core, (0..quads).map(|quad| SFPSTORE.with([quad, BITS, folding.row(0, 0) + 4 * quad + parity])));
    }
    core.asm.tensix(STALLWAIT.with([BLOCK_ALL, SFPU]));
    pack(core, quads - 1);
}
