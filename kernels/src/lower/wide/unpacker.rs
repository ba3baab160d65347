//! TRISC0's part of a tile: it sends the other two threads off, and fills the banks of SrcA and SrcB.

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_isa::{Alu, Condition, Reg};
use vttc_plan::abi;
use vttc_plan::activations::{MAX_PANELS, PANEL, UNITS_SLICE};

use super::fold::{self, FIRST_ROUNDER, PLUS_ONE, Pass};
use super::{PACKED, Room, Tile, multiplier, packer};
use crate::builder::Source;
use crate::lower::Word;
use crate::lower::core::{Core, HANDOFF, LOW_MEMORY_END, PACKER_HANDOFF, PUSH, T0, T1, T2};
use crate::lower::units::{Setting, sheet_format};
use crate::ops::product::folding::Folding;

const EVERY_UNIT: u32 = UNPACKERS | PACKER | MATRIX | SFPU;
const FACE: u32 = 256;

fn set(core: &mut Core, units: u32, values: &[(u32, u32)]) {
    for values in values.chunks(4) {
        core.configure(
            units,
            &values.iter().map(|&(register, value)| (register, Setting::Value(value))).collect::<Vec<_>>(),
        );
    }
}

/// Gives registers of a set the values that every routine assumes.
fn restore(core: &mut Core, which: u32, registers: &[u32]) {
    let known = VALUES.into_iter().filter(|(register, _)| registers.contains(register));
    set(
        core,
        UNPACKERS | PACKER,
        &known.map(|(register, values)| (register, values[which as usize])).collect::<Vec<_>>(),
    );
}

fn line(address: u32) -> u32 {
    address / 16 - 1
}

pub fn begin(core: &mut Core, folding: &Folding, room: Room) {
    let faces = folding.leading_faces() + 32 * folding.faces();
    core.select_numbers();
    let packer = [(FORMATS, formats(BFP8)), (PACK_ROW_BYTES, 16 << 16), (PACK_FORMATS, pack_formats(BFP8))];
    let faces = [
        (PACK_EXPONENT_LINES, faces << 16),
        (PACK_ADDRESS, line(room.faces)),
        (A_LINE, FACE),
        (A_DEPTH, 1 << 16 | faces),
    ];
    set(core, EVERY_UNIT, &[&packer[..], &faces].concat());
    aim_at_constants(core, folding, room);
    core.select_words();
}

pub fn end(core: &mut Core) {
    core.select_numbers();
    let packer = [FORMATS, PACK_ROW_BYTES, PACK_FORMATS, PACK_EXPONENT_LINES];
    let unpackers = [A_LINE, A_DEPTH, A_DESCRIPTOR, A_FORMAT, A_DESTINATION, B_DESCRIPTOR, B_DEPTH, B_FORMAT];
    restore(core, NUMBERS, &[&packer[..], &unpackers].concat());
    core.asm.tensix(SETADCXX.with([UNPACKER_B, 0, 1023]));
    core.select_words();
}

/// What a tile starts with. Unpacker B then narrows rows of the table, and its Z counter goes from group to group.
fn aim_at_constants(core: &mut Core, folding: &Folding, room: Room) {
    let a = [(A_ADDRESS, line(room.constants)), (A_DESTINATION, 64 + 16 * PLUS_ONE), (A_MODE, FORCED_EXPONENT)];
    let b = [
        (B_DESCRIPTOR, 16 << 16 | UNCOMPRESSED | F32),
        (B_DEPTH, 1 << 16 | folding.table_spans()),
        (B_FORMAT, FULL_SPEED | BF16),
        (B_ADDRESS, line(room.table)),
    ];
    set(core, UNPACKERS, &[&unpack_a_as(BF16)[..], &a, &b].concat());
}

/// Hands a routine, which lies here, to the thread that watches the word at `handoff`. T1 has its turns from bit 21 on.
fn hand_off(core: &mut Core, handoff: i32, routine: impl FnOnce(&mut Core)) {
    let (after, state) = (core.asm.label(), (core.busy, core.in_l1));
    core.asm.load(T0, Reg::ZERO, handoff);
    core.asm.jump_and_link(T2, after);
    routine(core);
    core.asm.jump_to(Reg::ZERO, Reg::RETURN);
    core.asm.place(after);
    (core.busy, core.in_l1) = state;
    core.asm.alu(Alu::Or, T2, T2, T1);
    core.asm.alu_with(Alu::And, T0, T0, 1, T0);
    core.asm.alu_with(Alu::Xor, T0, T0, 1, T0);
    core.asm.alu(Alu::Or, T2, T2, T0);
    core.asm.store(T2, Reg::ZERO, handoff);
}

fn unpack_a(core: &mut Core) {
    core.asm.tensix(UNPACR.with([0, 0, 0, 1, 1, 1]));
    core.busy |= UNPACKERS;
    core.in_l1 |= UNPACKERS;
}

pub fn tile(core: &mut Core, tile: &Tile, [address, totals, block, first_panel, panels]: [Word; 5]) {
    let (folding, passes) = (tile.folding, fold::passes(tile));
    core.land_stores();
    let Word::In(panels) = panels else { unreachable!("the number of panels is data") };
    core.asm.alu_with(Alu::Mul, T1, panels, folding.turns_in_a_panel() << 21, T0);
    hand_off(core, HANDOFF, |core| multiplier::assemble(core, tile, &passes));
    hand_off(core, PACKER_HANDOFF, |core| packer::assemble(core, tile));
    // The other threads wait for the first banks, and so for this.
    set(core, EVERY_UNIT, &[(PACK_ROW, 0)]);
    core.select_numbers();
    constants(core);
    codes(core, tile, &passes, address);

    core.select_words();
    let adding = [(FORMATS, formats(F32)), (PACK_FORMATS, pack_formats(F32) | KEEP_ZEROS), (PACK_ONTO, PACK_ADDS)];
    let adding = adding.map(|(register, value)| (register, Setting::Value(value)));
    core.configure(PACKER, &[&adding[..], &[(PACK_ADDRESS, Setting::Address(totals, 0))]].concat());
    core.select_numbers();
    aim_at_panels(core, tile.room, block);
    await_packed(core);
    panels_of(core, tile, first_panel, panels);

    aim_at_constants(core, folding, tile.room);
    core.asm.tensix(SETADCXY.with([UNPACKER_A | UNPACKER_B, 15]));
    core.asm.tensix(SETADCZW.with([UNPACKER_B, 0, 15]));
    core.select_words();
    await_packed(core);
    restore(core, WORDS, &[FORMATS, PACK_FORMATS, PACK_ONTO]);
}

fn await_packed(core: &mut Core) {
    core.asm.tensix(SEMWAIT.with([BLOCK_ALL, PACKED, WHILE_ZERO]));
    core.asm.tensix(SEMGET.with([PACKED]));
}

/// They go to both banks, in rows that nothing overwrites until the fold is over.
fn constants(core: &mut Core) {
    core.asm.tensix(SETADCXX.with([UNPACKER_A, 0, 2 * FACE - 1]));
    core.asm.tensix(SETADCXX.with([UNPACKER_B, 0, 15]));
    for _ in 0..2 {
        unpack_a(core);
        core.asm.tensix(SETADC.with([UNPACKER_B, 1, Z, FIRST_ROUNDER / 8]));
        for row in 0..3 {
            core.asm.tensix(SETADC.with([UNPACKER_B, 0, Y, row]));
            core.asm.tensix(UNPACR.with([1, 1, 0, 1, u32::from(row == 2), 1]));
        }
    }
}

fn codes(core: &mut Core, tile: &Tile, passes: &[Pass], address: Word) {
    let (folding, mut aim) = (tile.folding, None);
    for (turn, pass) in (0..tile.fold_turns()).flat_map(|turn| passes.iter().map(move |pass| (turn, pass))) {
        let place = |source: Source| match source {
            Source::Tile { offset, bits } => (Setting::Address(address, offset), bits),
            Source::Scratch { address, bits } => (Setting::Address(Word::Known(address), 0), bits),
            Source::Ones => unreachable!("a fold has constants for its offsets"),
        };
        if aim != Some(pass.source) {
            let (setting, bits) = place(pass.source);
            let mut settings = vec![(A_ADDRESS, setting)];
            if aim.is_none_or(|known| place(known).1 != bits) {
                settings.extend(sheet_format(if bits == 2 { BFP2 } else { BFP4 }));
            }
            settings.extend(aim.is_none().then_some((A_DESTINATION, Setting::Value(64))));
            core.configure(FIRST_UNPACKER, &settings);
            aim = Some(pass.source);
        }
        let slice = 2 * turn + pass.slice;
        let span = if folding.is_nested() { 16 * slice / folding.format.span as u32 } else { 0 };
        core.asm.tensix(SETADC.with([UNPACKER_A, 0, Y, 2 * slice]));
        core.asm.tensix(SETADC.with([
            UNPACKER_B,
            0,
            Y,
            Room::TABLE_ROW + folding.table_row(pass.multiplier, 0, 0) + span,
        ]));
        core.asm.tensix(SETADCZW.with([UNPACKER_B, 0, 15]));
        unpack_a(core);
        let rows = pass.products.iter().map(|rows| rows[1]).filter(|&row| row < FIRST_ROUNDER).max().unwrap_or(0) / 8;
        (0..=rows).for_each(|row| core.asm.tensix(UNPACR.with([1, 1, 1, 1, u32::from(row == rows), 1])));
    }
}

/// Y then counts faces for unpacker A and slices for B, whose Z counts panels.
fn aim_at_panels(core: &mut Core, room: Room, block: Word) {
    let a = [(A_ADDRESS, line(room.faces)), (A_MODE, OWN_EXPONENTS)];
    let b = [
        (B_DESCRIPTOR, (16 * PANEL) << 16 | UNCOMPRESSED | BFP8),
        (B_DEPTH, MAX_PANELS << 16 | (UNITS_SLICE + 1)),
        (B_FORMAT, FULL_SPEED | BFP8),
    ];
    set(core, UNPACKERS, &[&unpack_a_as(BFP8)[..], &a, &b].concat());
    // The blocks lie beyond low memory, so their address has a 17th bit. The first setting goes through register 0.
    core.asm.tensix(SETDMAREG.with([1, 1]));
    core.configure(UNPACKERS, &[(B_ADDRESS, Setting::Address(block, abi::BLOCKS - LOW_MEMORY_END))]);
    core.asm.tensix(SETDMAREG.with([1, 0]));
    core.asm.tensix(SETADCZW.with([UNPACKER_B, 0, 15]));
}

fn panels_of(core: &mut Core, tile: &Tile, first: Word, count: Reg) {
    let (folding, first) = (tile.folding, core.in_register(first, T0));
    core.asm.alu_with(Alu::Add, T0, first, SETADC.with([UNPACKER_B, 0, Z, 0]).word(), T1);
    core.asm.store(T0, PUSH, 0);
    core.asm.add(T2, count, 0);
    let (top, turns, mut faces) = (core.asm.here(), folding.turns_in_a_panel(), 0);
    for turn in 0..turns {
        let (part, group) = (turn * folding.groups / 2, turn * folding.groups % 2);
        core.asm.tensix(SETADCXX.with([UNPACKER_B, 16 * folding.tokens * part, 16 * folding.tokens * (part + 1) - 1]));
        for bank in tile.banks(group) {
            if std::mem::replace(&mut faces, bank.faces) != bank.faces {
                core.asm.tensix(SETADCXX.with([UNPACKER_A, 0, FACE * faces - 1]));
            }
            core.asm.tensix(SETADC.with([UNPACKER_A, 0, Y, bank.first_face]));
            core.asm.tensix(SETADC.with([UNPACKER_B, 0, Y, bank.slice]));
            unpack_a(core);
            core.asm.tensix(UNPACR.with([1, 0, u32::from((turn + 1, bank.slice) == (turns, UNITS_SLICE)), 1, 1, 1]));
        }
    }
    core.asm.add(T2, T2, -1);
    core.asm.branch(Condition::NotEqual, T2, Reg::ZERO, top);
}
