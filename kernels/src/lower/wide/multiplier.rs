//! TRISC1's part of a tile: the multiplications of the fold, and then those of the panels.

use std::collections::{BTreeMap, BTreeSet};

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_isa::{Condition, Reg};
use vttc_plan::activations::OCTET;

use super::fold::Pass;
use super::{Product, Tile, turns};
use crate::lower::core::{Core, T2};
use crate::lower::relay::scaler::{self, TILES as TURNS};
use crate::lower::relay::semaphore::CLEARED;

/// Mode 0 stays still, as ZEROACC needs. The last one is set anew for each stride that has none of its own.
const SPARE_MODE: u32 = 7;
/// A shorter bank is not worth recording.
const LEAST_REPLAYED: usize = 8;

/// What an address mode's two registers hold: the strides through SrcA and SrcB, and that through the phases.
type Stride = [u32; 2];

/// From each instruction to the next. The counters start and end at zero.
fn strides(products: &[Product]) -> Vec<Stride> {
    assert_eq!([products[0].a, products[0].b, products[0].phase], [0; 3]);
    let stride = |(from, to): (&Product, &Product)| {
        let [a, b] = [to.a.wrapping_sub(from.a), to.b.wrapping_sub(from.b)].map(|rows| rows % 64);
        [a | b << 8, (to.phase.wrapping_sub(from.phase) % 4) << 13]
    };
    products.iter().zip(products.iter().cycle().skip(1)).map(stride).collect()
}

/// Gives the most frequent strides a mode each. Returns for each instruction its mode, and what must be set before it.
fn modes(core: &mut Core, products: &[Product]) -> Vec<(u32, Vec<Tensix>)> {
    let (strides, mut counts) = (strides(products), BTreeMap::from([([0; 2], usize::MAX / 2)]));
    strides.iter().for_each(|&stride| *counts.entry(stride).or_default() += 1);
    let mut fixed: Vec<Stride> = counts.keys().copied().collect();
    fixed.sort_by_key(|stride| std::cmp::Reverse(counts[stride]));
    fixed.truncate(SPARE_MODE as usize);
    (0..).zip(&fixed).skip(1).for_each(|(mode, &[sources, phases])| core.set_mode(mode, sources, phases));
    let mut spare = [None; 2];
    let mode = |stride: Stride| {
        if let Some(mode) = fixed.iter().position(|&fixed| fixed == stride) {
            return (mode as u32, Vec::new());
        }
        let changed = (0..2).filter(|&part| spare[part].replace(stride[part]) != Some(stride[part]));
        (
            SPARE_MODE,
            changed.map(|part| SETC16.with([[SOURCE_MODES, DST_MODES][part] + SPARE_MODE, stride[part]])).collect(),
        )
    };
    strides.into_iter().map(mode).collect()
}

/// The instructions for one filling of the banks, which the last one releases.
fn words(products: &[Product], modes: &[(u32, Vec<Tensix>)], word: impl Fn([u32; 3]) -> Tensix) -> Vec<Tensix> {
    let each = products.iter().zip(modes).enumerate().flat_map(|(index, (product, (mode, settings)))| {
        let release = u32::from(index + 1 == products.len()) * (RELEASE_A | RELEASE_B);
        settings.iter().copied().chain([word([release, *mode, product.dst])])
    });
    each.collect()
}

pub fn assemble(core: &mut Core, tile: &Tile, passes: &[Pass]) {
    core.set_thread(CONFIGURATION_SET, NUMBERS);
    turns::start(core);
    fold(core, tile, passes);
    panels(core, tile);
    scaler::settle_thread(core);
    core.asm.jump_to(Reg::ZERO, Reg::RETURN);
}

/// Goes on to the other half, and clears these rows of it once it is empty.
fn clear_next_half(core: &mut Core, products: &[Product]) {
    turns::change_halves(core);
    turns::await_half(core, WHILE_FULL);
    let octets: BTreeSet<u32> = products.iter().map(|product| product.dst / OCTET).collect();
    for &octet in octets.iter().filter(|octet| octet.is_multiple_of(2)) {
        assert!(octets.contains(&(octet + 1)), "the SFPU may not touch rows that are cleared and not written");
        core.asm.tensix(ZEROACC.with([1, 1, octet / 2]));
    }
}

fn fold(core: &mut Core, tile: &Tile, passes: &[Pass]) {
    let (products, is_float) =
        (passes.iter().flat_map(|pass| pass.products.clone()).collect::<Vec<_>>(), tile.folding.format.is_float());
    let (modes, broadcast) = (modes(core, &products), if is_float { 0 } else { BROADCAST_ROW });
    core.set_thread(SRC_A_STATED, (!is_float).into());
    core.asm.constant(T2, tile.fold_turns());
    // The first two banks bring only the constants.
    for _ in 0..2 {
        core.asm.tensix(STALLWAIT.with([BLOCK_ALL, BOTH_BANKS]));
        core.asm.tensix(CLEARDVALID.with([RELEASE_A | RELEASE_B]));
    }
    turns::give(core);
    let (top, mut done) = (core.asm.here(), 0);
    clear_next_half(core, &products);
    for pass in passes {
        let word = |[release, mode, row]: [u32; 3]| ELWMUL.with([release, broadcast, mode, row]);
        words(&pass.products, &modes[done..], word).into_iter().for_each(|word| core.asm.tensix(word));
        done += pass.products.len();
    }
    turns::give(core);
    core.asm.add(T2, T2, -1);
    core.asm.branch(Condition::NotEqual, T2, Reg::ZERO, top);
    core.set_thread(SRC_A_STATED, 1);
}

fn panels(core: &mut Core, tile: &Tile) {
    let banks: Vec<Vec<Product>> = tile.banks(0).into_iter().map(|bank| bank.products).collect();
    let (products, mut done) = (banks.concat(), 0);
    let modes = modes(core, &products);
    let words = |bank: &[Product], done: usize, first_row: u32| {
        words(bank, &modes[done..], |[release, mode, row]| {
            MVMUL.with([release, mode, row.wrapping_sub(first_row) % 1024])
        })
    };
    // The first bank is recorded, and serves all those that differ only in where their rows start.
    let recorded = Some(words(&banks[0], 0, banks[0][0].dst)).filter(|words| words.len() >= LEAST_REPLAYED);
    if let Some(recorded) = &recorded {
        core.asm.tensix(REPLAY.with([recorded.len() as u32, 1]));
        recorded.iter().for_each(|&word| core.asm.tensix(word));
    }
    clear_next_half(core, &products);
    let (top, last, mut offset) = (core.asm.here(), core.asm.label(), 0);
    for bank in &banks {
        if recorded.as_ref() == Some(&words(bank, done, bank[0].dst)) {
            if std::mem::replace(&mut offset, bank[0].dst) != bank[0].dst {
                turns::count_from(core, offset);
            }
            core.asm.tensix(REPLAY.with([recorded.as_ref().map_or(0, Vec::len) as u32, 0]));
        } else {
            words(bank, done, offset).into_iter().for_each(|word| core.asm.tensix(word));
        }
        done += bank.len();
    }
    turns::give(core);
    core.asm.add(TURNS, TURNS, -1);
    core.asm.branch(Condition::Equal, TURNS, Reg::ZERO, last);
    clear_next_half(core, &products);
    core.asm.tensix(STALLWAIT.with([BLOCK_ALL, MATRIX]));
    core.asm.tensix(SEMPOST.with([CLEARED]));
    core.asm.jump(top);
    core.asm.place(last);
    core.asm.tensix(SEMPOST.with([CLEARED]));
}
