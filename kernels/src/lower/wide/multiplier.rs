//! TRISC1's part of a tile: the multiplications of the fold, and then those of the panels.

use std::collections::{BTreeMap, BTreeSet};

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_isa::{Alu, Condition, Reg};
use vttc_plan::activations::{OCTET, SUMS_SLICE, UNITS_SLICE};

use super::fold::{Pass, Rows};
use super::{Bank, TURN, Tile};
use crate::lower::core::{Core, PUSH, T0, T1, T2};
use crate::lower::relay::scaler::{self, TILES as TURNS};
use crate::ops::product::folding::HALF_ROWS;

/// The instruction that makes rows of Dst count from the start of this turn's half.
const HALF: Reg = Reg(15);
/// Mode 0 stays still, as ZEROACC needs. The last one is set anew for each stride that has none of its own.
const SPARE_MODE: u32 = 7;
/// A shorter bank is not worth recording.
const LEAST_REPLAYED: usize = 8;

/// The strides through SrcA and SrcB that the address modes have.
struct Modes {
    fixed: Vec<u32>,
    spare: Option<u32>,
}

/// From each instruction to the next. The counters start and end at zero.
fn strides(products: &[Rows]) -> Vec<u32> {
    assert_eq!(products[0][..2], [0, 0]);
    let stride =
        |(from, to): (&Rows, &Rows)| (to[0].wrapping_sub(from[0]) % 64) | ((to[1].wrapping_sub(from[1]) % 64) << 8);
    products.iter().zip(products.iter().cycle().skip(1)).map(stride).collect()
}

impl Modes {
    /// Gives the most frequent strides a mode each.
    fn new(core: &mut Core, strides: &[u32]) -> Modes {
        let mut counts = BTreeMap::from([(0, usize::MAX / 2)]);
        strides.iter().for_each(|&stride| *counts.entry(stride).or_default() += 1);
        let mut fixed: Vec<u32> = counts.keys().copied().collect();
        fixed.sort_by_key(|stride| std::cmp::Reverse(counts[stride]));
        fixed.truncate(SPARE_MODE as usize);
        (0..).zip(&fixed).skip(1).for_each(|(mode, &stride)| core.set_thread(SOURCE_MODES + mode, stride));
        Modes { fixed, spare: None }
    }

    fn with(&mut self, core: &mut Core, stride: u32) -> u32 {
        if let Some(mode) = self.fixed.iter().position(|&fixed| fixed == stride) {
            return mode as u32;
        }
        if self.spare.replace(stride) != Some(stride) {
            core.set_thread(SOURCE_MODES + SPARE_MODE, stride);
        }
        SPARE_MODE
    }
}

fn release(is_last: bool) -> u32 {
    u32::from(is_last) * (RELEASE_A | RELEASE_B)
}

pub fn assemble(core: &mut Core, tile: &Tile, passes: &[Pass]) {
    core.set_thread(CONFIGURATION_SET, NUMBERS);
    (1..=SPARE_MODE).for_each(|mode| core.set_thread(DST_MODES + mode, 0));
    core.asm.constant(HALF, SETC16.with([DST_OFFSET, HALF_ROWS]).word());
    fold(core, tile, passes);
    panels(core, tile);
    hand_over(core, &[]);
    scaler::settle_thread(core);
}

/// Gives TRISC2 the half that is full, once the other one is empty and these rows of it are cleared.
fn hand_over(core: &mut Core, products: &[Rows]) {
    core.asm.alu_with(Alu::Xor, HALF, HALF, HALF_ROWS, T0);
    core.asm.store(HALF, PUSH, 0);
    core.asm.tensix(SEMWAIT.with([BLOCK_ALL, TURN, WHILE_FULL]));
    let octets: BTreeSet<u32> = products.iter().map(|rows| rows[2] / OCTET).collect();
    for &octet in octets.iter().filter(|octet| octet.is_multiple_of(2)) {
        assert!(octets.contains(&(octet + 1)), "the SFPU may not touch rows that are cleared and not written");
        core.asm.tensix(ZEROACC.with([1, 1, octet / 2]));
    }
    core.asm.tensix(STALLWAIT.with([BLOCK_ALL, MATRIX]));
    core.asm.tensix(SEMPOST.with([TURN]));
}

fn fold(core: &mut Core, tile: &Tile, passes: &[Pass]) {
    let products: Vec<Rows> = passes.iter().flat_map(|pass| pass.products.clone()).collect();
    let strides = strides(&products);
    let (mut modes, mut strides) = (Modes::new(core, &strides), strides.into_iter());
    // The first two banks bring only the constants.
    for _ in 0..2 {
        core.asm.tensix(STALLWAIT.with([BLOCK_ALL, BOTH_BANKS]));
        core.asm.tensix(CLEARDVALID.with([RELEASE_A | RELEASE_B]));
    }
    core.asm.constant(T2, tile.fold_turns());
    let top = core.asm.here();
    hand_over(core, &products);
    for pass in passes {
        for (index, (rows, stride)) in pass.products.iter().zip(&mut strides).enumerate() {
            let mode = modes.with(core, stride);
            core.asm.tensix(ELWMUL.with([release(index + 1 == pass.products.len()), BROADCAST_ROW, mode, rows[2]]));
        }
    }
    core.asm.add(T2, T2, -1);
    core.asm.branch(Condition::NotEqual, T2, Reg::ZERO, top);
}

fn products_of(tile: &Tile, Bank { faces, slice, .. }: Bank) -> Vec<Rows> {
    let (folding, octets) = (tile.folding, tile.folding.tokens / OCTET);
    if slice == UNITS_SLICE {
        // Dst is cleared 16 rows at a time, so a lone octet goes to both halves of those.
        return (0..octets.max(2))
            .map(|octet| [0, OCTET * (octet % octets), folding.units_row() + OCTET * octet])
            .collect();
    }
    let of_face = |face: u32| {
        let (group, nth) = (face / (faces / folding.groups), face % (faces / folding.groups));
        let row =
            folding.row(folding.accumulator(slice, u32::from(slice == SUMS_SLICE || nth == folding.digits())), group);
        (0..octets).map(move |octet| [16 * face, OCTET * octet, row + OCTET * octet])
    };
    (0..faces).flat_map(of_face).collect()
}

fn panels(core: &mut Core, tile: &Tile) {
    let banks: Vec<Vec<Rows>> = tile.banks(0).into_iter().map(|bank| products_of(tile, bank)).collect();
    let mut modes = Modes::new(core, &banks.iter().flat_map(|bank| strides(bank)).collect::<Vec<_>>());
    let mut words = |core: &mut Core, bank: &[Rows], first_row: u32| -> Vec<Tensix> {
        let each = bank.iter().zip(strides(bank)).enumerate();
        let words = each.map(|(index, (rows, stride))| {
            MVMUL.with([
                release(index + 1 == bank.len()),
                modes.with(core, stride),
                rows[2].wrapping_sub(first_row) % 1024,
            ])
        });
        let words = words.collect();
        assert!(modes.spare.is_none(), "the strides of a panel all have modes of their own");
        words
    };
    // The first bank is recorded, and serves all those that differ only in where their rows start.
    let recorded = (banks[0].len() >= LEAST_REPLAYED).then(|| words(core, &banks[0], banks[0][0][2]));
    if let Some(recorded) = &recorded {
        core.asm.tensix(REPLAY.with([recorded.len() as u32, 1]));
        recorded.iter().for_each(|&word| core.asm.tensix(word));
    }
    let (top, mut offset) = (core.asm.here(), 0);
    hand_over(core, &banks.concat());
    for bank in &banks {
        let replays = recorded.as_ref() == Some(&words(core, bank, bank[0][2]));
        let wanted = if replays { bank[0][2] } else { 0 };
        if std::mem::replace(&mut offset, wanted) != wanted {
            core.asm.add(T1, HALF, wanted as i32);
            core.asm.store(T1, PUSH, 0);
        }
        match replays {
            true => core.asm.tensix(REPLAY.with([bank.len() as u32, 0])),
            false => words(core, bank, 0).into_iter().for_each(|word| core.asm.tensix(word)),
        }
    }
    core.asm.add(TURNS, TURNS, -1);
    core.asm.branch(Condition::NotEqual, TURNS, Reg::ZERO, top);
}
