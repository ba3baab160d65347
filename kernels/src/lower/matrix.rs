//! The matrix unit's part of a tile: exact integer sums of sheets times activations.

use std::collections::BTreeSet;

use bumpalo::Bump;
use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_isa::{Alu, Asm};
use vttc_plan::activations::RUN_ROWS;
use vttc_plan::lane::V;

use super::Word;
use super::core::{Core, ONES, PUSH, T0, T1};
use super::expand::Item;
use super::look_up::LookUp;
use super::registers::{BITS, ZERO};
use super::units::*;
use crate::builder::{Multiply, Pass, Source};

/// Two units must not write at once within so many aligned rows of Dst, or a cleared row can stay undefined (ISA `Dst.md`).
const MARKED_TOGETHER: u32 = 128;

/// Code for the unpackers and the matrix unit that has yet to be issued. Those mostly wait for each other, so it is dealt
/// out among the vector ops that can do without the sums.
#[derive(Default)]
pub struct Background {
    words: std::vec::IntoIter<u32>,
    /// How many of those wait until the sums are needed.
    held: usize,
    /// The items left until the sums are needed.
    items: usize,
}

impl Background {
    /// `following` are the items after the multiplication.
    pub fn start(core: &mut Core, multiply: &Multiply, operands: [Word; 3], following: &[Item]) -> Background {
        let quads = quads(multiply);
        clear_sums(core, &quads);
        let arena = Bump::new();
        let mut aside = Core::new(Asm::new(&arena));
        aside.busy = 0;
        let mut last = Core::new(Asm::new(&arena));
        if let Some(look_up) = multiply.look_up {
            look_up.start(core, &multiply.passes, [operands[0], operands[1]]);
            LookUp::go_on(&mut aside);
            LookUp::finish(&mut last);
        } else {
            aim_unpackers(core, multiply, operands);
            passes(&mut aside, multiply, operands[0]);
        }
        core.in_l1 |= UNPACKERS;
        let is_sum = |vector: &V| quads.contains(&((2 * u32::from(vector.0)) & !3));
        let is_near_sums =
            |vector: &V| quads.iter().any(|row| row / MARKED_TOGETHER == 2 * u32::from(vector.0) / MARKED_TOGETHER);
        let is_independent = |item: &&Item| {
            matches!(item, Item::Vector { .. } | Item::Transpose { .. })
                && !item.reads().iter().any(is_sum)
                && !item.writes().iter().any(is_near_sums)
        };
        let (last, items) = (last.asm.finish(), following.iter().take_while(is_independent).count());
        Background { held: last.len(), words: [aside.asm.finish(), last].concat().into_iter(), items }
    }

    /// Issues the share that goes before the next item.
    pub fn advance(&mut self, core: &mut Core) {
        let ready = self.words.len() - if self.items > 0 { self.held } else { 0 };
        let share = ready.div_ceil(self.items + 1);
        self.words.by_ref().take(share).for_each(|word| core.asm.word(word));
        self.items = self.items.saturating_sub(1);
    }
}

/// Sets the unpackers up for the first pass. Its wait also ends ZEROACC, beside which no vector op may store.
fn aim_unpackers(core: &mut Core, multiply: &Multiply, [tile, activations, octet]: [Word; 3]) {
    core.select_numbers();
    core.asm.tensix(SETADCXX.with([UNPACKER_A, 0, 1023]));
    if multiply.tokens > 1 {
        let (octet, values) = (core.in_register(octet, T0), 16 * RUN_ROWS);
        core.asm.alu_with(Alu::Mul, T0, octet, values | values << 10, T1);
        core.asm.alu_with(Alu::Add, T0, T0, SETADCXX.with([UNPACKER_B, 0, values - 1]).word(), T1);
        core.asm.store(T0, PUSH, 0);
    }
    let mut settings = settings_for(&multiply.passes[0], tile, &mut { BFP4 });
    settings.push((B_ADDRESS, Setting::Address(activations, 0)));
    core.configure(UNPACKERS | MATRIX, &settings);
}

/// `format` is what unpacker A is set up for.
fn settings_for(pass: &Pass, tile: Word, format: &mut u32) -> Vec<(u32, Setting)> {
    let (address, bits) = match pass.source {
        Source::Tile { offset, bits } => (Setting::Address(tile, offset), bits),
        Source::Scratch { address, bits } => (Setting::Address(Word::Known(address), 0), bits),
        Source::Ones => (Setting::Address(Word::Known(ONES), 0), 4),
    };
    [vec![(A_ADDRESS, address)], change_format(format, if bits == 2 { BFP2 } else { BFP4 })].concat()
}

/// Ends with both units idle.
fn passes(core: &mut Core, multiply: &Multiply, tile: Word) {
    // The ones come last, which leaves the format as BFP4 unless a sheet of 2 bits is last.
    let mut format = BFP4;
    let mut counters = [0; 2];
    for (index, pass) in multiply.passes.iter().enumerate() {
        let settings = settings_for(pass, tile, &mut format);
        if index > 0 {
            core.configure(UNPACKERS, &settings);
        }
        for digit in 0..multiply.digits {
            one_pass(core, multiply, pass, digit, &mut counters);
        }
        core.busy |= UNPACKERS | MATRIX;
    }
    let restored = change_format(&mut format, BFP4);
    if !restored.is_empty() {
        core.configure(UNPACKERS, &restored);
    }
    core.settle(UNPACKERS | MATRIX);
    core.asm.tensix(SETADCZW.with([UNPACKER_A | UNPACKER_B, 0, 15]));
    core.select_words();
}

fn change_format(current: &mut u32, wanted: u32) -> Vec<(u32, Setting)> {
    if std::mem::replace(current, wanted) == wanted {
        return Vec::new();
    }
    sheet_format(wanted).into()
}

/// The first of each four rows of Dst that take sums.
fn quads(multiply: &Multiply) -> BTreeSet<u32> {
    let height = if multiply.tokens == 1 { 4 } else { 8 };
    let starts = multiply.passes.iter().flat_map(|pass| &pass.rows).map(|&row| u32::from(row));
    starts.flat_map(|row| (row..row + height).step_by(4)).collect()
}

/// ZEROACC leaves 16 rows undefined for the SFPU, so it serves only where the matrix unit then writes all of them.
fn clear_sums(core: &mut Core, quads: &BTreeSet<u32>) {
    let is_whole = |row: u32| quads.range(row & !15..(row & !15) + 16).count() == 4;
    for &row in quads.iter().filter(|&&row| !is_whole(row)) {
        core.sfpu(SFPSTORE.with([ZERO, BITS, row]));
        core.sfpu(SFPSTORE.with([ZERO, BITS, row + 2]));
    }
    core.settle(UNPACKERS | PACKER | SFPU);
    for &row in quads.iter().filter(|&&row| is_whole(row) && row % 16 == 0) {
        core.asm.tensix(ZEROACC.with([1, 1, row / 16]));
        core.busy |= MATRIX;
    }
}

/// Hands the matrix unit the `index`th 1024 values from an unpacker's address.
fn unpack(core: &mut Core, unit: usize, index: u32, counters: &mut [u32; 2]) {
    if counters[unit] != index {
        core.asm.tensix(SETADCZW.with([1 << unit, index, 1]));
    }
    core.asm.tensix(UNPACR.with([unit as u32, 0, 1, 1, 1, 1]));
    counters[unit] = index + 1;
}

/// The same for an octet's eight slices, which lie in four runs.
fn unpack_octet(core: &mut Core, index: u32) {
    core.asm.tensix(SETADC.with([UNPACKER_B, 0, Z, 4 * index]));
    core.asm.tensix(SETADC.with([UNPACKER_B, 1, Z, 0]));
    (0..4).for_each(|run| core.asm.tensix(UNPACR.with([1, 1, 1, 1, u32::from(run == 3), 1])));
}

/// SrcA holds two slices of both groups of outputs, and SrcB eight slices.
fn one_pass(core: &mut Core, multiply: &Multiply, pass: &Pass, digit: u32, counters: &mut [u32; 2]) {
    let ones = pass.source == Source::Ones;
    let slices = &multiply.slices;
    let mut rows = pass.rows.iter();
    // Each unpacker has two banks, so it can run one ahead of the matrix unit.
    let (mut faces, mut halves) = (slices.start / 2, slices.start / 8);
    for slice in slices.clone() {
        while halves <= slice / 8 + 1 && 8 * halves < slices.end {
            match multiply.tokens {
                1 => unpack(core, 1, 2 * digit + halves as u32, counters),
                _ => unpack_octet(core, 2 * digit + halves as u32),
            }
            halves += 1;
        }
        if ones && slice == slices.start {
            unpack(core, 0, 0, counters);
        }
        while !ones && faces <= slice / 2 + 1 && 2 * faces < slices.end {
            unpack(core, 0, faces as u32, counters);
            faces += 1;
        }
        let last = slice + 1 == slices.end;
        let done_with_a = if ones { last } else { slice % 2 == 1 };
        let release = u32::from(done_with_a) * RELEASE_A + u32::from(last || slice % 8 == 7) * RELEASE_B;
        let groups: &[(u32, u32)] =
            if ones { &[(release, NEXT_SLICE)] } else { &[(0, NEXT_FACE), (release, NEXT_FACE_AND_SLICE)] };
        for (&(release, stride), &row) in groups.iter().zip(&mut rows) {
            core.asm.tensix(match multiply.tokens {
                1 => GAPOOL.with([release, 1, stride, row.into()]),
                _ => MVMUL.with([release, stride, row.into()]),
            });
        }
    }
    if !slices.end.is_multiple_of(8) {
        core.asm.tensix(SETRWC.with([3]));
    }
}
