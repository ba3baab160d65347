//! TRISC0's part of a tile: it sends the other two threads off, and fills the banks of SrcA and SrcB.

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_isa::{Alu, Condition, Reg};
use vttc_plan::abi;
use vttc_plan::activations::{Activations, OCTET, PANEL, RUN_ROWS, UNITS_SLICE};
use vttc_plan::tile::Scales;

use super::banks::{Filling, SECOND_SLICE};
use super::fold::{self, FIRST_ROUNDER, FLOAT_CONSTANTS_IN_A, PLUS_ONE, Pass};
use super::{PACKED, Room, Tile, multiplier, packer};
use crate::builder::Source;
use crate::lower::Word;
use crate::lower::core::{Core, HANDOFF, LOW_MEMORY_END, PACKER_HANDOFF, T0, T1, T2};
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
    let faces = folding.face(folding.format.tile_columns() as u32 / 16, 0);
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
    set(core, PACKER, &[(PACK_OUTPUT_STRIDE, packer::QUAD_BYTES << 16)]);
}

pub fn end(core: &mut Core) {
    // Another core may read what TRISC2 has packed.
    core.in_l1 |= PACKER;
    restore(core, WORDS, &[PACK_OUTPUT_STRIDE]);
    core.select_numbers();
    let packer = [FORMATS, PACK_ROW_BYTES, PACK_FORMATS, PACK_EXPONENT_LINES];
    let unpackers = [A_LINE, A_DEPTH, A_DESCRIPTOR, A_FORMAT, A_DESTINATION, B_DESCRIPTOR, B_DEPTH, B_FORMAT];
    restore(core, NUMBERS, &[&packer[..], &unpackers].concat());
    core.asm.tensix(SETADCXX.with([UNPACKER_B, 0, 1023]));
    core.select_words();
}

/// What a tile starts with. Unpacker B then takes slices of floats. Or it narrows rows of the table, and its Z counter goes from
/// group to group.
fn aim_at_constants(core: &mut Core, folding: &Folding, room: Room) {
    let (format, first_row, b) = match folding.format.scales {
        Scales::Floats { fraction_bits, .. } => {
            let (format, before) =
                (if fraction_bits == 7 { BF16 } else { F16 }, FLOAT_CONSTANTS_IN_A * Room::CONSTANT_BYTES as u32);
            (format, 0, [(2 * FACE) << 16 | UNCOMPRESSED | format, 1 << 16 | 1, line(room.constants + before)])
        }
        _ => (BF16, PLUS_ONE, [16 << 16 | UNCOMPRESSED | F32, 1 << 16 | folding.table_spans(), line(room.table)]),
    };
    let a = [(A_ADDRESS, line(room.constants)), (A_DESTINATION, 64 + 16 * first_row), (A_MODE, FORCED_EXPONENT)];
    let b = [(B_DESCRIPTOR, b[0]), (B_DEPTH, b[1]), (B_ADDRESS, b[2]), (B_FORMAT, FULL_SPEED | format)];
    set(core, UNPACKERS, &[&unpack_a_as(format)[..], &a, &b].concat());
}

fn unpack_a(core: &mut Core) {
    core.asm.tensix(UNPACR.with([0, 0, 0, 1, 1, 1]));
    core.busy |= UNPACKERS;
    core.in_l1 |= UNPACKERS;
}

pub fn idle(core: &mut Core, folding: &Folding) {
    (0..3).for_each(|_| core.asm.tensix(SEMPOST.with([PACKED])));
    core.select_numbers();
    constants(core, folding);
}

pub fn hand_off(core: &mut Core, tile: &Tile, panels: Word) {
    core.count_for_handoff(panels, tile.folding.turns_in_a_panel());
    core.hand_off_by(HANDOFF, |core| multiplier::assemble(core, tile, &fold::passes(tile)));
    core.hand_off_by(PACKER_HANDOFF, |core| packer::assemble(core, tile));
}

pub fn tile(core: &mut Core, tile: &Tile, [address, totals, block, low, first_panel, panels]: [Word; 6]) {
    let folding = &tile.folding;
    core.land_stores();
    // The other threads wait for the first banks, and so for this.
    set(core, EVERY_UNIT, &[(PACK_ROW, 0)]);
    core.select_numbers();
    if folding.format.is_float() {
        floats(core, tile, address);
    } else {
        codes(core, tile, &fold::passes(tile), address);
    }

    core.select_words();
    let adding = [(FORMATS, formats(F32)), (PACK_FORMATS, pack_formats(F32) | KEEP_ZEROS), (PACK_ONTO, PACK_ADDS)];
    let adding = adding.map(|(register, value)| (register, Setting::Value(value)));
    core.configure(PACKER, &[&adding[..], &[(PACK_ADDRESS, Setting::Address(totals, 0))]].concat());
    core.select_numbers();
    aim_at_panels(core, tile, block);
    panels_of(core, tile, [block, low, first_panel, panels]);

    aim_at_constants(core, folding, tile.room);
    rewind(core);
    constants(core, folding);
}

fn rewind(core: &mut Core) {
    core.asm.tensix(SETADCXY.with([UNPACKER_A | UNPACKER_B, 15]));
    core.asm.tensix(SETADCZW.with([UNPACKER_B, 0, 15]));
}

pub fn await_tile(core: &mut Core) {
    await_packed(core);
    restore(core, WORDS, &[FORMATS, PACK_FORMATS, PACK_ONTO]);
}

pub fn await_packed(core: &mut Core) {
    core.asm.tensix(SEMWAIT.with([BLOCK_ALL, PACKED, WHILE_ZERO]));
    core.asm.tensix(SEMGET.with([PACKED]));
}

/// Gives both banks the next fold's constants, in rows that nothing overwrites until it is over. The last panel's sums are scaled
/// meanwhile.
fn constants(core: &mut Core, folding: &Folding) {
    let is_float = folding.format.is_float();
    let [in_a, in_b] = if is_float { [FLOAT_CONSTANTS_IN_A * FACE / 2, 2 * FACE] } else { [2 * FACE, 16] };
    count_values(core, [in_a, in_b]);
    for _ in 0..2 {
        unpack_a(core);
        core.asm.tensix(SETADC.with([UNPACKER_B, 1, Z, FIRST_ROUNDER / 8]));
        let lines = if is_float { 1 } else { 3 };
        for line in 0..lines {
            core.asm.tensix(SETADC.with([UNPACKER_B, 0, Y, line]));
            core.asm.tensix(UNPACR.with([1, 1, 0, 1, u32::from(line + 1 == lines), 1]));
        }
    }
    rewind(core);
    // Only then are the banks that the matrix unit has sure to be these, and not the panel's.
    core.settle(UNPACKERS);
    for _ in 0..2 {
        core.asm.tensix(STALLWAIT.with([BLOCK_ALL, BOTH_BANKS]));
        core.asm.tensix(CLEARDVALID.with([RELEASE_A | RELEASE_B]));
    }
    core.busy |= MATRIX;
    core.select_words();
    // TRISC1 must not take them for the next tile's.
    core.await_tensix();
}

/// Says how many values each unpacker takes at a time.
fn count_values(core: &mut Core, [a, b]: [u32; 2]) {
    core.asm.tensix(SETADCXX.with([UNPACKER_A, 0, a - 1]));
    core.asm.tensix(SETADCXX.with([UNPACKER_B, 0, b - 1]));
}

/// SrcA has all that it needs, and gets some of it again.
fn floats(core: &mut Core, tile: &Tile, address: Word) {
    core.configure(UNPACKERS, &[(B_ADDRESS, Setting::Address(address, 0))]);
    count_values(core, [FACE / 2, 2 * FACE]);
    for _ in 0..tile.columns / 16 {
        unpack_a(core);
        core.asm.tensix(UNPACR_LINES.with([1, 1, 1, 1, 1]));
    }
}

fn codes(core: &mut Core, tile: &Tile, passes: &[Pass], address: Word) {
    let (folding, mut aim) = (&tile.folding, None);
    count_values(core, [2 * FACE, 16]);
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
        let rows =
            pass.products.iter().map(|product| product.b).filter(|&row| row < FIRST_ROUNDER).max().unwrap_or(0) / 8;
        (0..=rows).for_each(|row| core.asm.tensix(UNPACR.with([1, 1, 1, 1, u32::from(row == rows), 1])));
    }
}

/// Y then counts faces for unpacker A and lines for B. With few rows, B's Z counts the halves of a record.
fn aim_at_panels(core: &mut Core, tile: &Tile, block: Word) {
    let (format, values, lines, planes) = match tile.folding.narrow {
        None => (BFP8, 16 * PANEL, UNITS_SLICE + 1, 1),
        Some(Activations { tokens: 1, .. }) => (BF16, 16, 64, 1),
        Some(layout) => (BFP8, 16 * RUN_ROWS * layout.octets(), 4, layout.runs() / 4),
    };
    let a = [(A_ADDRESS, line(tile.room.faces)), (A_MODE, OWN_EXPONENTS), (A_DESTINATION, 64)];
    let b = [
        (B_DESCRIPTOR, values << 16 | UNCOMPRESSED | format),
        (B_DEPTH, planes << 16 | lines),
        (B_FORMAT, FULL_SPEED | format),
    ];
    set(core, UNPACKERS, &[&unpack_a_as(BFP8)[..], &a, &b].concat());
    if tile.folding.narrow.is_some() {
        core.configure(UNPACKERS, &[(B_ADDRESS, Setting::Address(block, 0))]);
    }
    core.asm.tensix(SETADCZW.with([UNPACKER_B, 0, 15]));
}

/// Points unpacker B at the next panel, of which T2 counts those that are left. A counter could not go from one to the next, since
/// an unpacker finds the exponents of only the first 65,536 values after its address.
fn aim_at_next_panel(core: &mut Core, [top, low, first, count]: [Word; 4]) {
    let [in_top, done] = [(); 2].map(|()| core.asm.label());
    let aim = |core: &mut Core, start: Word, address: Setting| {
        core.asm.alu_with(Alu::Mul, T0, T0, abi::PANEL_BYTES, T1);
        core.alu(Alu::Add, T0, T0, start);
        core.busy |= UNPACKERS;
        core.configure(UNPACKERS & !FIRST_UNPACKER, &[(B_ADDRESS, address)]);
    };
    core.asm.alu(Alu::Sub, T0, Reg::ZERO, T2);
    core.alu(Alu::Add, T0, T0, first);
    core.alu(Alu::Add, T0, T0, count);
    // Without further panels their address is a known 0.
    if let Word::In(_) = low {
        core.asm.constant(T1, abi::TOP_PANELS);
        core.asm.branch(Condition::Less, T0, T1, in_top);
        core.asm.alu(Alu::Sub, T0, T0, T1);
        aim(core, low, Setting::Address(Word::In(T0), 0));
        core.asm.jump(done);
    }
    core.asm.place(in_top);
    aim(core, top, Setting::HighAddress(Word::In(T0), abi::BLOCKS - LOW_MEMORY_END));
    core.asm.place(done);
}

fn unpack_lines(core: &mut Core, lines: &[u32]) {
    for (nth, &line) in lines.iter().enumerate() {
        let is_last = nth + 1 == lines.len();
        let rows_on = if is_last { 0 } else { SECOND_SLICE / B_RUN_ROWS };
        core.asm.tensix(SETADC.with([UNPACKER_B, 0, Y, line]));
        core.asm.tensix(UNPACR.with([1, rows_on, 0, 1, is_last.into(), 1]));
    }
    if lines.len() > 1 {
        core.asm.tensix(SETADC.with([UNPACKER_B, 1, Z, 0]));
    }
}

fn panels_of(core: &mut Core, tile: &Tile, panels @ [.., first, count]: [Word; 4]) {
    let folding = &tile.folding;
    if folding.narrow.is_some() {
        let first = core.in_register(first, T0);
        core.push_with(SETADC.with([UNPACKER_B, 0, Z, 0]), first);
    }
    let count = core.in_register(count, T2);
    core.asm.add(T2, count, 0);
    let values = match folding.narrow {
        None => 16 * folding.tokens,
        Some(Activations { tokens: 1, .. }) => 16 * (OCTET + 1),
        Some(layout) => 16 * RUN_ROWS * layout.octets(),
    };
    let aim = |core: &mut Core| folding.narrow.is_none().then(|| aim_at_next_panel(core, panels));
    aim(core);
    await_packed(core);
    // The first panel starts while the faces of the fold's last turns are still being packed.
    let mut late_faces = Some(folding.face(2 * tile.fold_turns().saturating_sub(2), 0));
    let (top, turns, mut faces) = (core.asm.here(), folding.turns_in_a_panel(), 0);
    for turn in 0..turns {
        let (part, group) = (turn * folding.groups / 2, turn * folding.groups % 2);
        core.asm.tensix(SETADCXX.with([UNPACKER_B, values * part, values * (part + 1) - 1]));
        for filling in tile.turn(group).fillings {
            match filling {
                Filling::Faces(own) => {
                    if late_faces.take_if(|&mut first| own.end > first).is_some() {
                        core.asm.tensix(SEMWAIT.with([BLOCK_ALL, PACKED, WHILE_ZERO]));
                    }
                    if std::mem::replace(&mut faces, own.len()) != own.len() {
                        core.asm.tensix(SETADCXX.with([UNPACKER_A, 0, FACE * faces as u32 - 1]));
                    }
                    core.asm.tensix(SETADC.with([UNPACKER_A, 0, Y, own.start]));
                    unpack_a(core);
                }
                Filling::Lines(lines) => unpack_lines(core, &lines),
            }
        }
    }
    core.asm.add(T2, T2, -1);
    aim(core);
    core.asm.branch(Condition::NotEqual, T2, Reg::ZERO, top);
    core.asm.tensix(SEMGET.with([PACKED]));
}
