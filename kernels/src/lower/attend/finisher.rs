//! TRISC1's part of a sweep: the softmax of a block's scores, or the shares of its weighted values.

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_isa::{Alu, Condition, Reg};
use vttc_plan::integer_attention::{BLOCK, CURVE, LEAST_LIFTED, MARGIN, NO_SCORE, TOP_LIFTED, WEIGHT_BIAS};

use super::{BUNDLE, FACES, Scoring, Sweep, Task, control, packer, row, semaphore};
use crate::lower::core::{Core, T0, T1, T2};
use crate::lower::registers::{BITS, ONE, ZERO, load_constant};
use crate::lower::vectors::NEGATE_ADDEND;

pub(super) const CURRENT: Reg = Reg(15);
const FIRST: Reg = Reg(16);
const END: Reg = Reg(17);
const FIRST_DISTANCE: Reg = Reg(18);
/// The current bundle's first row of Dst, and its distance.
pub(super) const HALF: Reg = Reg(19);
const DISTANCE: Reg = Reg(20);

/// The address modes, through the vectors of the faces.
const TO_ODD: u32 = 4;
const TO_NEXT_EVEN: u32 = 5;
const NEXT_FACE: u32 = 6;
const REWIND: u32 = 7;
const MODES: [(u32, u32); 5] = [(0, 0), (TO_ODD, 2), (TO_NEXT_EVEN, 14), (NEXT_FACE, 16), (REWIND, 1 << 11)];

/// The settable registers.
const FLOOR: u32 = 11;
const SLOPE: u32 = 12;
const INTERCEPT: u32 = 13;
const BIAS: u32 = 14;

const NEGATE_PRODUCT: u32 = 1;
const KEEP_LARGER: u32 = 9;
const ADD_IMMEDIATE: u32 = 5;

pub(super) fn issue(core: &mut Core, instructions: impl IntoIterator<Item = Tensix>) {
    instructions.into_iter().for_each(|instruction| core.asm.tensix(instruction));
}

pub(super) fn await_units(core: &mut Core, units: u32) {
    issue(core, [STALLWAIT.with([BLOCK_ALL, units])]);
}

/// Waits until a semaphore has been raised, and lowers it.
pub(super) fn take(core: &mut Core, semaphore: u32) {
    issue(core, [SEMWAIT.with([BLOCK_ALL, semaphore, WHILE_ZERO]), SEMGET.with([semaphore])]);
}

/// Runs `body` so many times. `after` gets the number of those that are done.
pub(super) fn repeat(core: &mut Core, body: &[Tensix], times: u32, after: impl Fn(&mut Core, u32)) {
    for done in 1..=times {
        issue(core, [REPLAY.with([body.len() as u32, if done == 1 { 3 } else { 0 }])]);
        issue(core, body.iter().copied().filter(|_| done == 1));
        after(core, done);
    }
}

fn read_control(core: &mut Core, sweep: Sweep) {
    core.busy = 0;
    core.asm.fence();
    core.asm.constant(T0, sweep.control);
    let words = [(FIRST, control::FIRST_BUNDLE), (END, control::END_BUNDLE), (FIRST_DISTANCE, control::DISTANCE)];
    words.into_iter().for_each(|(register, offset)| core.asm.load(register, T0, offset as i32));
    core.set_thread(CONFIGURATION_SET, NUMBERS);
}

/// Goes to the half of the bundle that lies so many before the current one.
pub(super) fn enter_half(core: &mut Core, before: i32) {
    core.asm.add(HALF, CURRENT, -before);
    core.asm.alu_with(Alu::And, HALF, HALF, 1, T1);
    core.asm.alu_with(Alu::Sll, HALF, HALF, 8, T1);
    core.push_with(SETC16.with([DST_OFFSET, 0]), HALF);
}

/// Clears this half, whose bundle lies so many before the current one, and gives it back. No half is left cleared at the end, since
/// the SFPU may not touch such rows.
fn give_back(core: &mut Core, sweep: Sweep, before: i32) {
    core.asm.add(T0, CURRENT, 2 - before);
    core.asm.when(Condition::Less, T0, END, |asm| {
        (0..sweep.faces()).for_each(|face| asm.tensix(ZEROACC.with([1, 1, row::SUMS / 16 + face])));
        asm.tensix(STALLWAIT.with([BLOCK_ALL, MATRIX]));
    });
    issue(core, [SEMGET.with([semaphore::TAKEN])]);
}

/// The same for the bundle before the current one, if there is one, once TRISC2 has packed it.
fn give_last_back(core: &mut Core, sweep: Sweep) {
    let after = core.asm.label();
    core.asm.branch(Condition::Equal, CURRENT, FIRST, after);
    take(core, semaphore::PACKED);
    await_units(core, SFPU);
    enter_half(core, 1);
    give_back(core, sweep, 1);
    enter_half(core, 0);
    core.asm.place(after);
}

pub fn assemble(core: &mut Core, sweep: Sweep) {
    read_control(core, sweep);
    MODES.into_iter().for_each(|(mode, dst)| core.set_mode(mode, 0, dst));
    packer::prepare(core);
    let mut finisher = Finisher { core, sweep, quads: sweep.quads };
    if let Task::Score(_) = sweep.task {
        for (register, value) in [(FLOOR, LEAST_LIFTED), (SLOPE, CURVE[0]), (INTERCEPT, CURVE[1]), (BIAS, WEIGHT_BIAS)]
        {
            load_constant(finisher.core, 0, value.to_bits());
            finisher.issue([SFPCONFIG.with([register, 0])]);
        }
    }
    finisher.bundles();
    core.set_thread(DST_OFFSET, 0);
    core.set_thread(CONFIGURATION_SET, WORDS);
    core.asm.jump_to(Reg::ZERO, Reg::RETURN);
}

struct Finisher<'c, 'a> {
    core: &'c mut Core<'a>,
    sweep: Sweep,
    quads: u32,
}

fn load(to: u32, row: u32) -> Tensix {
    SFPLOAD.with([to, BITS, row])
}

fn store(from: u32, row: u32, mode: u32) -> Tensix {
    SFPSTORE_AND_STEP.with([from, BITS, mode, row])
}

fn mul_add(to: u32, [a, b, c]: [u32; 3]) -> Tensix {
    SFPMAD.with([to, a, b, c, 0])
}

fn shift(to: u32, from: u32, left: i32, is_signed: bool) -> Tensix {
    SFPSHFT.with([to, from, left as u32 & 0xFFF, if is_signed { 7 } else { 5 }])
}

/// The even vector of four queries' sums, in the first face.
fn sums(quad: u32) -> u32 {
    row::SUMS + 4 * quad
}

pub(super) fn lift(quad: u32) -> u32 {
    row::TALLIES + 16 * quad
}

impl Finisher<'_, '_> {
    fn issue(&mut self, instructions: impl IntoIterator<Item = Tensix>) {
        issue(self.core, instructions);
    }

    /// Runs instructions that move on by a face, so many times, and goes back to the first. With `gives_back` it does that with the
    /// other half on the way.
    fn each_face(&mut self, faces: u32, body: &[Tensix], gives_back: bool) {
        let (sweep, pause) = (self.sweep, self.sweep.faces_beside_packing().filter(|_| gives_back));
        repeat(self.core, body, faces, |core, done| {
            if pause == Some(done) {
                give_last_back(core, sweep);
            }
        });
        self.issue([SETRWC.with([4])]);
    }

    /// Both halves start as this thread's, for it to clear.
    fn bundles(&mut self) {
        let (sweep, packs) = (self.sweep, self.sweep.faces_beside_packing().is_none());
        self.core.asm.add(CURRENT, FIRST, 0);
        self.issue([SEMWAIT.with([BLOCK_ALL, semaphore::TAKEN, WHILE_ZERO])]);
        for before in [2, 1] {
            if before == 1 && !packs {
                take(self.core, semaphore::PACKED);
            }
            enter_half(self.core, before);
            give_back(self.core, sweep, before);
        }
        let (top, done) = (self.core.asm.here(), self.core.asm.label());
        self.core.asm.branch(Condition::AtLeast, CURRENT, END, done);
        enter_half(self.core, 0);
        match packs {
            true => self.issue([SEMWAIT.with([BLOCK_ALL, semaphore::TAKEN, WHILE_ZERO])]),
            false => take(self.core, semaphore::FED),
        }
        match sweep.task {
            Task::Score(scoring) => self.score(scoring),
            Task::Weigh(_) => self.weigh(),
        }
        if !packs {
            self.core.asm.add(T0, CURRENT, 1);
            self.core.asm.when(Condition::Less, T0, END, |asm| {
                asm.tensix(STALLWAIT.with([BLOCK_ALL, SFPU]));
                asm.tensix(SEMPOST.with([semaphore::FINISHED]));
                asm.add(CURRENT, T0, 0);
                asm.jump(top);
            });
        }
        packer::pack(self.core, sweep);
        give_back(self.core, sweep, 0);
        self.core.asm.add(CURRENT, CURRENT, 1);
        self.core.asm.jump(top);
        self.core.asm.place(done);
    }

    fn score(&mut self, scoring: Scoring) {
        self.masks(scoring);
        self.largest_scores();
        self.lifts();
        (0..self.quads / 2).for_each(|octet| self.weights(octet));
    }

    /// A query sees a position if it is not before that position's first query, and less than a window after it.
    fn masks(&mut self, Scoring { group, stride, window, .. }: Scoring) {
        let asm = &mut self.core.asm;
        let (whole, recent) = (asm.label(), asm.label());
        asm.alu_with(Alu::Mul, DISTANCE, CURRENT, stride, T1);
        asm.alu(Alu::Add, DISTANCE, DISTANCE, FIRST_DISTANCE);
        asm.constant(T0, (BLOCK as u32 - 1) * group);
        asm.branch(Condition::AtLeast, DISTANCE, T0, whole);
        self.mask(row::PATTERN, 1, group as i32);
        self.core.asm.place(whole);
        if let Some(window) = window {
            let asm = &mut self.core.asm;
            asm.constant(T0, window);
            asm.alu(Alu::Sub, DISTANCE, T0, DISTANCE);
            asm.constant(T0, BUNDLE as u32);
            asm.branch(Condition::AtLeast, DISTANCE, T0, recent);
            self.mask(row::PATTERN + 2, -1, group as i32);
        }
        self.core.asm.place(recent);
    }

    /// Makes a score minus infinity where the distance is negative. That grows by `sign` from query to query.
    fn mask(&mut self, pattern: u32, sign: i32, group: i32) {
        let [first, distances, score, mask] = [0, 1, 4, 5];
        let add = |to: u32, from: u32, term: i32| {
            SFPIADD_IMMEDIATE.with([to, from, (sign * term) as u32 & 0xFFF, ADD_IMMEDIATE])
        };
        self.core.asm.alu_with(Alu::Srl, T2, DISTANCE, 16, T1);
        self.core.push_with(SFPLOADI.with([first, 0, 0]), T2);
        self.core.asm.alu_with(Alu::And, T2, DISTANCE, 0xFFFF, T1);
        self.core.push_with(SFPLOADI.with([first, 10, 0]), T2);
        self.issue([load(mask, pattern), SFPIADD.with([first, mask, 4])]);
        for quad in 0..self.quads {
            self.issue((0..2).map(|parity| add(distances + parity, first, 4 * quad as i32 - parity as i32 * group)));
            let body = (0..2).flat_map(|parity| {
                let (distance, at) = (distances + parity, sums(quad) + 2 * parity);
                [
                    load(score, at),
                    shift(mask, distance, -31, true),
                    SFPOR.with([score, score, mask, 1]),
                    shift(mask, mask, -9, false),
                    SFPXOR.with([score, mask]),
                    add(distance, distance, -16 * group),
                    store(score, at, parity * NEXT_FACE),
                ]
            });
            self.each_face(FACES as u32, &body.collect::<Vec<_>>(), false);
        }
    }

    /// Leaves in register n each lane's largest sum of a score and its value's logarithm, for the nth four queries.
    fn largest_scores(&mut self) {
        let [unit, logarithm, terms] = [4, 5, 6];
        (0..self.quads).for_each(|quad| load_constant(self.core, quad, NO_SCORE.to_bits()));
        let mut body = Vec::new();
        for parity in [0, 2] {
            body.extend([load(unit, row::UNITS + parity), load(logarithm, row::LOGARITHMS + parity)]);
            for quad in (0..self.quads).step_by(2) {
                let mode = if parity == 2 && quad + 2 == self.quads { NEXT_FACE } else { 0 };
                body.extend(
                    [0, 1].map(|n| SFPLOAD_AND_STEP.with([terms + n, BITS, n * mode, sums(quad + n) + parity])),
                );
                body.extend([0, 1].map(|n| mul_add(terms + n, [terms + n, unit, logarithm])));
                body.extend([0, 1].map(|n| SFPSWAP.with([quad + n, terms + n, KEEP_LARGER])));
            }
        }
        self.each_face(FACES as u32, &body, true);
    }

    /// From those, stores the lifts, which also stay in the registers.
    fn lifts(&mut self) {
        let quads = 0..self.quads;
        let spare = |quad: u32| quad + 4;
        for distance in [4, 2, 1] {
            for turn in 0..distance {
                let from = |quad: u32| if turn == 0 { quad } else { spare(quad) };
                self.issue(quads.clone().map(|quad| SFPSHFT2.with([spare(quad), from(quad), 3])));
            }
            self.issue([SFPNOP.with([])]);
            self.issue(quads.clone().map(|quad| SFPSWAP.with([quad, spare(quad), KEEP_LARGER])));
        }
        self.issue(quads.clone().map(|quad| SFPSETSGN_TO.with([spare(quad), quad, 0, 1])));
        self.issue(quads.clone().map(|quad| SFPMULI.with([spare(quad), MARGIN.to_bits() >> 16])));
        self.issue(quads.clone().map(|quad| mul_add(quad, [quad, ONE, spare(quad)])));
        load_constant(self.core, spare(0), TOP_LIFTED.to_bits());
        self.issue(quads.clone().map(|quad| SFPMAD.with([quad, quad, ONE, spare(0), NEGATE_PRODUCT])));
        self.issue(quads.map(|quad| store(quad, lift(quad), 0)));
    }

    /// Replaces an octet's scores by their weights. Two vectors take turns, so that none waits for a multiplication.
    fn weights(&mut self, octet: u32) {
        let [lifts, totals, weights, curves] = [0, 2, 4, 6];
        let quad = |n: u32| 2 * octet + n;
        self.issue([0, 1].into_iter().filter(|_| octet > 0).map(|n| load(lifts + n, lift(quad(n)))));
        self.issue([0, 1].map(|n| SFPMOV.with([totals + n, ZERO])));
        let both = |instruction: &dyn Fn(u32) -> Tensix| [0, 1].map(instruction).to_vec();
        let body = [
            both(&|n| load(weights + n, sums(quad(n)))),
            vec![load(curves, row::UNITS)],
            both(&|n| mul_add(weights + n, [weights + n, curves, lifts + n])),
            both(&|n| SFPSWAP.with([weights + n, FLOOR, KEEP_LARGER])),
            both(&|n| shift(weights + n, weights + n, 10, false)),
            both(&|n| SFPSETEXP.with([curves + n, weights + n, 127, 1])),
            both(&|n| mul_add(curves + n, [curves + n, curves + n, ZERO])),
            both(&|n| mul_add(curves + n, [curves + n, SLOPE, INTERCEPT])),
            both(&|n| SFPSETEXP.with([weights + n, curves + n, 0, 2])),
            vec![load(curves, row::SCALES)],
            both(&|n| mul_add(totals + n, [weights + n, ONE, totals + n])),
            both(&|n| mul_add(weights + n, [weights + n, curves, BIAS])),
            vec![store(weights, sums(quad(0)), 0)],
        ];
        repeat(self.core, &body.concat(), 2 * FACES as u32, |core, done| {
            let mode = [if done == 2 * FACES as u32 { REWIND } else { TO_NEXT_EVEN }, TO_ODD][done as usize % 2];
            issue(core, [store(weights + 1, sums(quad(1)), mode)]);
        });
        self.issue([0, 1].map(|n| store(totals + n, lift(quad(n)) + 2, 0)));
    }

    fn weigh(&mut self) {
        let quads = 0..self.quads;
        let asm = &mut self.core.asm;
        asm.alu_with(Alu::Srl, T2, CURRENT, 1, T1);
        asm.alu_with(Alu::Mul, T2, T2, BUNDLE as u32, T1);
        asm.alu(Alu::Add, T2, T2, HALF);
        self.core.push_with(SETC16.with([DST_OFFSET, 0]), T2);
        self.issue(quads.clone().map(|quad| load(quad, 4 * quad)));
        self.core.push_with(SETC16.with([DST_OFFSET, 0]), HALF);
        let mut body = Vec::new();
        for parity in [0, 2] {
            let mode = |quad: u32| if parity == 2 && quad + 1 == quads.end { NEXT_FACE } else { 0 };
            body.extend(quads.clone().map(|quad| load(4 + quad, sums(quad) + parity)));
            body.extend(quads.clone().map(|quad| SFPCAST.with([4 + quad, 4 + quad])));
            body.extend(quads.clone().map(|quad| SFPMAD.with([4 + quad, 4 + quad, quad, ZERO, NEGATE_ADDEND])));
            body.extend(quads.clone().map(|quad| store(4 + quad, sums(quad) + parity, mode(quad))));
        }
        self.each_face(self.sweep.faces(), &body, true);
    }
}
