//! TRISC1's part of a tile: the multiplications of the fold, and then those of the panels.

use std::collections::{BTreeMap, BTreeSet};

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_isa::{Condition, Reg};
use vttc_plan::activations::OCTET;

use super::fold::Pass;
use super::turns::{self, Half};
use super::{Product, Tile};
use crate::lower::core::{Core, T2};
use crate::lower::relay::scaler::{self, TILES as TURNS};
use crate::lower::relay::semaphore::CLEARED;

/// Mode 0 stays still, as ZEROACC needs. The last one is set anew for each stride that has none of its own.
const SPARE_MODE: u32 = 7;
/// A shorter run is not worth recording.
const LEAST_REPLAYED: usize = 3;
const REPLAY_ENTRIES: usize = 32;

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

/// Each product's instruction, after what must be set for it.
fn words(core: &mut Core, products: &[Product], word: impl Fn([u32; 3]) -> Tensix) -> Vec<Vec<Tensix>> {
    let each = products.iter().zip(modes(core, products));
    each.map(|(product, (mode, settings))| [settings, vec![word([product.release, mode, product.dst])]].concat())
        .collect()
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
    let broadcast = if is_float { 0 } else { BROADCAST_ROW };
    let words = words(core, &products, |[release, mode, row]| ELWMUL.with([release, broadcast, mode, row]));
    core.set_thread(SRC_A_STATED, (!is_float).into());
    core.asm.constant(T2, tile.fold_turns());
    // Dst is TRISC0's until the first banks come.
    core.asm.tensix(STALLWAIT.with([BLOCK_ALL, BOTH_BANKS]));
    turns::give(core, Half::Own);
    let top = core.asm.here();
    clear_next_half(core, &products);
    words.concat().into_iter().for_each(|word| core.asm.tensix(word));
    turns::give(core, Half::Own);
    core.asm.add(T2, T2, -1);
    core.asm.branch(Condition::NotEqual, T2, Reg::ZERO, top);
    core.set_thread(SRC_A_STATED, 1);
    turns::pad(core, tile.fold_turns(), |core| {
        turns::change_halves(core);
        turns::await_half(core, WHILE_FULL);
        turns::give(core, Half::Own);
    });
}

/// Records the runs that come most often, and returns each one's first entry.
fn record<'w>(core: &mut Core, runs: &'w [Vec<Tensix>]) -> Vec<(&'w [Tensix], u32)> {
    let mut frequent: Vec<&[Tensix]> =
        runs.iter().map(|run| &run[..]).filter(|run| run.len() >= LEAST_REPLAYED).collect();
    let count = |run: &[Tensix]| runs.iter().filter(|other| *other == run).count();
    frequent.retain(|run| count(run) > 1);
    frequent.sort_by_cached_key(|run| std::cmp::Reverse(count(run)));
    let (mut recorded, mut entries) = (Vec::new(), 0);
    for run in frequent {
        if entries + run.len() <= REPLAY_ENTRIES && recorded.iter().all(|&(known, _)| known != run) {
            core.asm.tensix(REPLAY_FROM.with([entries as u32, run.len() as u32, 1]));
            run.iter().for_each(|&word| core.asm.tensix(word));
            recorded.push((run, entries as u32));
            entries += run.len();
        }
    }
    recorded
}

fn panels(core: &mut Core, tile: &Tile) {
    let by_face = tile.turn(0).products;
    let products = by_face.concat();
    let mut words = words(core, &products, |fields| MVMUL.with(fields)).into_iter();
    // Only a face's last product depends on the banks, so the others can be replayed.
    let lengths = by_face.iter().flat_map(|face| [face.len() - 1, 1]);
    let runs: Vec<Vec<Tensix>> = lengths.map(|length| words.by_ref().take(length).flatten().collect()).collect();
    let recorded = record(core, &runs);
    clear_next_half(core, &products);
    let (top, last) = (core.asm.here(), core.asm.label());
    for run in &runs {
        match recorded.iter().find(|(known, _)| known == run) {
            Some(&(_, entry)) => core.asm.tensix(REPLAY_FROM.with([entry, run.len() as u32, 0])),
            None => run.iter().for_each(|&word| core.asm.tensix(word)),
        }
    }
    // If the other half is free by now, one wait for the matrix unit serves both its clearing and this half's sums.
    let gives_first = !tile.folding.is_bound_by_matrix_unit();
    if gives_first {
        turns::give(core, Half::Own);
    }
    core.asm.add(TURNS, TURNS, -1);
    core.asm.branch(Condition::Equal, TURNS, Reg::ZERO, last);
    clear_next_half(core, &products);
    match gives_first {
        true => core.asm.tensix(STALLWAIT.with([BLOCK_ALL, MATRIX])),
        false => turns::give(core, Half::Last),
    }
    core.asm.tensix(SEMPOST.with([CLEARED]));
    core.asm.jump(top);
    core.asm.place(last);
    if !gives_first {
        turns::give(core, Half::Own);
    }
    core.asm.tensix(SEMPOST.with([CLEARED]));
}
