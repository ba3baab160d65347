//! TRISC0's part of a relay: it starts the scaler, and drives the unpackers, the packer and the matrix unit.

use vttc_plan::activations::{OCTET, OCTET_UNITS_BYTES, RUN_ROWS};
use vttc_plan::tile::TILE_COLUMNS;

use super::semaphore::{self, BLOCK_ALL, WHILE_RAISED};
use super::{HALF_ROWS, LEG_SPANS, PART_ROWS, Relay, row, scaler};
use crate::asm::tensix::*;
use crate::asm::{Alu, Reg};
use crate::lower::Word;
use crate::lower::core::{Core, EIGHTS, ERRAND, MATRIX, PACKER, SFPU, T0, T1, T2, UNPACKERS};
use crate::lower::units::*;

/// A bank of SrcA has a face of each of two slices, the other group's between them, and then the face of eights.
const FACES: [u32; 2] = [0, 32];
const EIGHTS_FACE: u32 = 48;
/// The sums of a plane of 2 bits come out four times too large, and must count 16 times.
const HIGH_PLANE_TURNS: usize = 4;
/// The address modes that no other code relies on.
const FREE_MODES: std::ops::Range<u32> = 4..8;

/// Sends the scaler off for this many tiles. Its code lies here, and TRISC0 jumps over it.
pub fn start(core: &mut Core, relay: Relay, tiles: Word) {
    core.join();
    let after = core.asm.label();
    core.asm.jump_and_link(T2, after);
    scaler::assemble(core, relay);
    core.asm.place(after);
    core.busy = SFPU;

    // The scaler must not start before this thread is done with the SFPU.
    core.in_l1 = SFPU;
    core.await_tensix();
    let tiles = core.in_register(tiles, T0);
    core.asm.alu_with(Alu::Sll, T0, tiles, 21, T1);
    core.asm.alu(Alu::Or, T2, T2, T0);
    core.asm.load(T0, Reg::ZERO, ERRAND);
    core.asm.alu_with(Alu::And, T0, T0, 1, T1);
    core.asm.alu_with(Alu::Xor, T0, T0, 1, T1);
    core.asm.alu(Alu::Or, T2, T2, T0);
    core.asm.store(T2, Reg::ZERO, ERRAND);
    core.asm.tensix(SETADCXX.with([UNPACKER_B, 0, 16 * RUN_ROWS * relay.octets - 1]));
}

/// Leaves the face of eights in both banks of SrcA.
pub fn prepare(core: &mut Core) {
    core.select_numbers();
    let eights = [(A_ADDRESS, Setting::Address(Word::Known(EIGHTS), 0)), (A_DESTINATION, Setting::Value(64 + 16 * EIGHTS_FACE))];
    core.configure(UNPACKERS, &[&eights[..], &plane_format(BF16)].concat());
    core.asm.tensix(SETADCXX.with([UNPACKER_A, 0, 255]));
    (0..2).for_each(|_| core.asm.tensix(UNPACR.with([0, 0, 0, 1, 1, 1])));
    core.busy |= UNPACKERS;
    core.configure(UNPACKERS, &[&[(A_DESTINATION, Setting::Value(64))][..], &plane_format(BFP4)].concat());
    (0..2).for_each(|_| core.asm.tensix(CLEARDVALID.with([RELEASE_A])));
    core.select_words();
}

/// Waits until the scaler has given both halves back.
pub fn finish(core: &mut Core) {
    (0..2).for_each(|group| core.asm.tensix(SEMWAIT.with([BLOCK_ALL, semaphore::of(group), WHILE_RAISED])));
}

/// Feeds one tile. `staging` is scratch memory for a face of bf16.
pub fn tile(core: &mut Core, relay: Relay, [tile, activations]: [Word; 2], staging: u32) {
    let mut feeder = Feeder { core, relay, tile, activations, staging, modes: Vec::new(), source: None, format: BFP4, in_numbers: false };
    for (leg, group) in (0..relay.legs()).flat_map(|leg| [(leg, 0), (leg, 1)]) {
        feeder.leg(leg, group);
    }
    if feeder.format != BFP4 {
        core.select_numbers();
        core.configure(UNPACKERS, &plane_format(BFP4));
        core.select_words();
    }
    core.asm.tensix(SETADCZW.with([UNPACKER_B, 0, 15]));
}

/// Where a matrix instruction reads: the rows of SrcA and of SrcB, and the fidelity phase.
type Place = [u32; 3];

/// What the matrix unit does with one bank of each source: for each octet, these places and rows of Dst.
struct Turn {
    run: u32,
    products: Vec<(Place, u32)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Plane(usize),
    Minima,
}

struct Feeder<'c, 'a> {
    core: &'c mut Core<'a>,
    relay: Relay,
    tile: Word,
    activations: Word,
    staging: u32,
    /// The steps that the free address modes take, and when each was last used.
    modes: Vec<(Place, usize)>,
    /// What unpacker A is set up for.
    source: Option<Source>,
    format: u32,
    /// Whether the configuration for the matrix unit is in force.
    in_numbers: bool,
}

impl Feeder<'_, '_> {
    fn leg(&mut self, leg: usize, group: u32) {
        let (format, half) = (self.relay.format, HALF_ROWS * group);
        let is_last = leg + 1 == self.relay.legs();
        let with_minima = is_last && format.has_minimum();
        if !std::mem::replace(&mut self.in_numbers, true) {
            self.core.select_numbers();
        }
        // It starts with the plane that the unpacker is still set up for.
        let mut planes: Vec<usize> = (0..format.planes.len()).collect();
        planes.sort_by_key(|&plane| self.source != Some(Source::Plane(plane)));
        self.pass(Source::Plane(planes[0]), group, &self.turns(leg, half, planes[0]), |feeder| {
            feeder.core.asm.tensix(SEMWAIT.with([BLOCK_ALL, semaphore::of(group), WHILE_RAISED]));
            (0..LEG_SPANS as u32).for_each(|span| feeder.clear(half + row::SUMS + PART_ROWS * span));
            if with_minima {
                feeder.core.pack(half + row::MINIMA, 16, Word::Known(feeder.staging), PACKER);
            }
        });
        for &plane in &planes[1..] {
            self.pass(Source::Plane(plane), group, &self.turns(leg, half, plane), |_| {});
        }
        if with_minima {
            // A minimum has one bit more than a phase takes.
            let places = [0, 1].into_iter().flat_map(|phase| [[0, 0, phase], [0, OCTET, phase]]);
            let turn = Turn { run: 8, products: places.map(|place| (place, half + row::MINIMA)).collect() };
            self.pass(Source::Minima, group, &[turn], |feeder| feeder.clear(half + row::MINIMA));
        }
        if leg == 0 || is_last {
            self.core.asm.tensix(SETADCZW.with([UNPACKER_A, 0, 15]));
            self.core.select_words();
            self.in_numbers = false;
        }
        if leg == 0 {
            self.fetch_scales(half);
        }
        if is_last {
            let pieces = (0..self.relay.octets).map(|octet| (octet * OCTET_UNITS_BYTES / 64, 4, half + row::UNITS + OCTET * octet));
            self.core.scatter(self.activations, self.relay.activations.unit_offset(0), pieces);
        }
        self.core.settle(UNPACKERS | MATRIX);
        self.core.asm.tensix(SEMPOST.with([semaphore::of(group)]));
        self.core.pump();
    }

    fn fetch_scales(&mut self, half: u32) {
        let pieces = self.relay.word_runs().into_iter().enumerate().flat_map(|(index, runs)| {
            (0..).zip(runs).map(move |(nth, &(first, count))| (first, count, half + row::words(index) + nth * count))
        });
        self.core.scatter(self.tile, self.relay.format.scales_offset(TILE_COLUMNS) as u32, pieces);
    }

    fn clear(&mut self, part: u32) {
        (0..self.relay.octets / 2).for_each(|pair| self.core.asm.tensix(ZEROACC.with([1, 1, part / 16 + pair])));
    }

    fn turns(&self, leg: usize, half: u32, plane: usize) -> Vec<Turn> {
        let span = self.relay.format.span as u32;
        let runs = LEG_SPANS as u32 * span / 32;
        let turn = |index: u32| {
            let slices = |faces: [u32; 2]| {
                let sums = move |slice: u32| half + row::SUMS + (32 * index + 16 * slice) / span * PART_ROWS;
                [0, 1].map(|slice| ([faces[slice as usize], OCTET * slice, 0], sums(slice)))
            };
            let products = match plane {
                0 => [slices(FACES), slices([EIGHTS_FACE; 2])].concat(),
                _ => slices(FACES).repeat(HIGH_PLANE_TURNS),
            };
            Turn { run: runs * leg as u32 + index, products }
        };
        (0..runs).map(turn).collect()
    }

    /// Each unpacker runs a bank ahead. `ready` goes after the first unpacking, which needs nothing of Dst.
    fn pass(&mut self, source: Source, group: u32, turns: &[Turn], ready: impl FnOnce(&mut Self)) {
        self.aim(source);
        let (first, last) = if source == Source::Minima { (0, 255) } else { (256 * group, 256 * group + 767) };
        self.core.asm.tensix(SETADCXX.with([UNPACKER_A, first, last]));
        let units = if source == Source::Minima { UNPACKER_B } else { UNPACKER_A | UNPACKER_B };
        if source == Source::Minima {
            self.core.asm.tensix(SETADCZW.with([UNPACKER_A, 0, 15]));
        }
        self.core.asm.tensix(SETADC.with([units, 0, Z, turns[0].run]));
        turns.iter().take(2).for_each(|_| self.unpack());
        ready(self);
        for (index, turn) in turns.iter().enumerate() {
            self.multiply(turn);
            if index + 2 < turns.len() {
                self.unpack();
            }
        }
    }

    fn aim(&mut self, source: Source) {
        if self.source == Some(source) {
            return;
        }
        let (address, format) = match source {
            Source::Plane(index) => (
                Setting::Address(self.tile, self.relay.format.plane_offset(index, TILE_COLUMNS) as u32),
                if self.relay.format.planes[index].bits == 2 { BFP2 } else { BFP4 },
            ),
            Source::Minima => (Setting::Address(Word::Known(self.staging), 0), BF16),
        };
        let mut settings = vec![(A_ADDRESS, address)];
        settings.extend(self.source.is_none().then_some((B_ADDRESS, Setting::Address(self.activations, 0))));
        settings.extend(plane_format(format).into_iter().filter(|_| format != self.format));
        self.core.configure(UNPACKERS | PACKER, &settings);
        (self.source, self.format) = (Some(source), format);
    }

    fn unpack(&mut self) {
        (0..2).for_each(|unit| self.core.asm.tensix(UNPACR.with([unit, 0, 1, 1, 1, 1])));
        self.core.busy |= UNPACKERS;
        self.core.in_l1 |= UNPACKERS;
    }

    /// Starts and ends with all counters at zero.
    fn multiply(&mut self, turn: &Turn) {
        let each = |&([a, b, phase], row): &(Place, u32)| {
            (0..self.relay.octets).map(move |octet| ([a, b + RUN_ROWS * octet, phase], row + OCTET * octet))
        };
        let products: Vec<(Place, u32)> = turn.products.iter().flat_map(each).collect();
        for (index, &(place, row)) in products.iter().enumerate() {
            let next = products.get(index + 1).map(|(next, _)| *next);
            let step = std::array::from_fn(|at| next.map_or(0, |next| next[at]).wrapping_sub(place[at]) % [64, 64, 4][at]);
            let mode = self.mode(step);
            self.core.asm.tensix(MVMUL.with([if next.is_none() { RELEASE_A | RELEASE_B } else { 0 }, mode, row]));
        }
        self.core.busy |= MATRIX;
    }

    /// An address mode that takes this step, in place of the one that was used least recently.
    fn mode(&mut self, step: Place) -> u32 {
        let now = self.modes.iter().map(|(_, used)| used + 1).max().unwrap_or(0);
        let index = self.modes.iter().position(|(known, _)| *known == step).unwrap_or_else(|| {
            if self.modes.len() < FREE_MODES.len() {
                self.modes.push((step, now));
            }
            let is_new = |index: &usize| self.modes[*index].0 == step;
            let index = (0..self.modes.len()).min_by_key(|index| (!is_new(index), self.modes[*index].1)).expect("a mode");
            self.core.set_mode(FREE_MODES.start + index as u32, step[0] | step[1] << 8, step[2] << 13);
            index
        });
        self.modes[index] = (step, now);
        FREE_MODES.start + index as u32
    }
}
