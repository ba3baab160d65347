//! TRISC1's part of a sweep: the softmax of a block's scores, or the shares of its weighted values, and the packing.

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_isa::tile::TENSIX_PUSH;
use vttc_isa::{Alu, Condition, Reg};
use vttc_plan::integer_attention::{BLOCK, CURVE, LEAST_LIFTED, MARGIN, NO_SCORE, TOP_LIFTED, WEIGHT_BIAS};

use super::{BUNDLE, FACES, SEMAPHORE, Scoring, Sweep, TALLY_BYTES, Task, Weighing, control, row};
use crate::lower::core::{Core, PUSH, T0, T1, T2};
use crate::lower::registers::{BITS, ONE, ZERO, load_constant};
use crate::lower::vectors::NEGATE_ADDEND;

const CURRENT: Reg = Reg(15);
const FIRST: Reg = Reg(16);
const END: Reg = Reg(17);
const FIRST_DISTANCE: Reg = Reg(18);
/// The current bundle's first row of Dst, and its distance.
const HALF: Reg = Reg(19);
const DISTANCE: Reg = Reg(20);

/// The address modes, through the vectors of the faces.
const TO_ODD: u32 = 4;
const TO_NEXT_EVEN: u32 = 5;
const NEXT_FACE: u32 = 6;
const REWIND: u32 = 7;
const MODES: [(u32, u32); 5] = [(0, 0), (TO_ODD, 2), (TO_NEXT_EVEN, 14), (NEXT_FACE, 16), (REWIND, 1 << 11)];
/// The packer's: on by four rows, on to the next face, and back to the first face for the next query.
const PACK_STEPS: [u32; 3] = [4, 1, 1 << 4 | 1 << 12];

/// The settable registers.
const FLOOR: u32 = 11;
const SLOPE: u32 = 12;
const INTERCEPT: u32 = 13;
const BIAS: u32 = 14;

const NEGATE_PRODUCT: u32 = 1;
const KEEP_LARGER: u32 = 9;
const ADD_IMMEDIATE: u32 = 5;

pub fn assemble(core: &mut Core, sweep: Sweep) {
    core.busy = 0;
    core.asm.fence();
    core.asm.constant(PUSH, TENSIX_PUSH);
    core.asm.constant(T0, sweep.control);
    let words = [(FIRST, control::FIRST_BUNDLE), (END, control::END_BUNDLE), (FIRST_DISTANCE, control::DISTANCE)];
    words.into_iter().for_each(|(register, offset)| core.asm.load(register, T0, offset as i32));
    MODES.into_iter().for_each(|(mode, dst)| core.set_mode(mode, 0, dst));
    (PACK_MODES..).zip(PACK_STEPS).for_each(|(register, steps)| core.set_thread(register, steps));
    core.set_thread(CONFIGURATION_SET, NUMBERS);
    let mut finisher = Finisher { core, quads: sweep.quads };
    finisher.issue([SETADCZW.with([THE_PACKER, 0, 15]), SETADCXX.with([THE_PACKER, 0, 15])]);
    if let Task::Score(_) = sweep.task {
        for (register, value) in [(FLOOR, LEAST_LIFTED), (SLOPE, CURVE[0]), (INTERCEPT, CURVE[1]), (BIAS, WEIGHT_BIAS)]
        {
            load_constant(finisher.core, 0, value.to_bits());
            finisher.issue([SFPCONFIG.with([register, 0])]);
        }
    }
    finisher.bundles(sweep.task);
    core.set_thread(DST_OFFSET, 0);
    core.set_thread(CONFIGURATION_SET, WORDS);
    core.asm.jump_to(Reg::ZERO, Reg::RETURN);
}

struct Finisher<'c, 'a> {
    core: &'c mut Core<'a>,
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

fn lift(quad: u32) -> u32 {
    row::TALLIES + 16 * quad
}

impl Finisher<'_, '_> {
    fn issue(&mut self, instructions: impl IntoIterator<Item = Tensix>) {
        instructions.into_iter().for_each(|instruction| self.core.asm.tensix(instruction));
    }

    fn await_units(&mut self, units: u32) {
        self.issue([STALLWAIT.with([BLOCK_ALL, units])]);
    }

    /// Runs `body` once for each of the `endings`, and that ending after it.
    fn repeat(&mut self, body: &[Tensix], endings: impl Iterator<Item = Option<Tensix>>) {
        for (index, ending) in endings.enumerate() {
            self.issue([REPLAY.with([body.len() as u32, if index == 0 { 3 } else { 0 }])]);
            self.issue(body.iter().copied().filter(|_| index == 0).chain(ending));
        }
    }

    /// Runs instructions that move on by a face, so many times, and goes back to the first.
    fn each_face(&mut self, faces: u32, body: &[Tensix]) {
        self.repeat(body, (0..faces).map(|_| None));
        self.issue([SETRWC.with([4])]);
    }

    /// The first two rounds only clear a half. No half is left cleared at the end, since the SFPU may not touch such rows.
    fn bundles(&mut self, task: Task) {
        let [top, finished, cleared] = [(); 3].map(|()| self.core.asm.label());
        self.core.asm.add(CURRENT, FIRST, -2);
        self.core.asm.place(top);
        self.core.asm.alu_with(Alu::And, HALF, CURRENT, 1, T1);
        self.core.asm.alu_with(Alu::Sll, HALF, HALF, 8, T1);
        self.core.push_with(SETC16.with([DST_OFFSET, 0]), HALF);
        self.issue([SEMWAIT.with([BLOCK_ALL, SEMAPHORE, WHILE_ZERO])]);
        self.core.asm.branch(Condition::Less, CURRENT, FIRST, finished);
        self.core.push_with(SETADC.with([THE_PACKER, 1, Y, 0]), CURRENT);
        let faces = match task {
            Task::Score(scoring) => self.score(scoring),
            Task::Weigh(weighing) => self.weigh(weighing),
        };
        self.core.asm.place(finished);
        self.await_units(SFPU | PACKER);
        self.core.set_thread(CONFIGURATION_SET, NUMBERS);
        self.core.asm.add(T0, CURRENT, 2);
        self.core.asm.branch(Condition::AtLeast, T0, END, cleared);
        self.issue((0..faces).map(|face| ZEROACC.with([1, 1, row::SUMS / 16 + face])));
        self.await_units(MATRIX);
        self.core.asm.place(cleared);
        self.issue([SEMGET.with([SEMAPHORE])]);
        self.core.asm.add(CURRENT, CURRENT, 1);
        self.core.asm.branch(Condition::Less, CURRENT, END, top);
    }

    /// Returns the faces that it has used.
    fn score(&mut self, scoring: Scoring) -> u32 {
        self.masks(scoring);
        self.largest_scores();
        self.lifts();
        (0..self.quads / 2).for_each(|octet| self.weights(octet));

        self.core.push_with(SETADC.with([THE_PACKER, 0, Y, row::SUMS]), HALF);
        self.await_units(SFPU);
        let packs = (FACES * BUNDLE / 4) as u32;
        self.issue((1..=packs).map(|done| PACR.with([u32::from(done == packs)])));
        let asm = &mut self.core.asm;
        asm.alu_with(Alu::And, T0, CURRENT, 1, T1);
        asm.alu_with(Alu::Mul, T0, T0, (scoring.tallies[1] - scoring.tallies[0]) / TALLY_BYTES, T1);
        asm.alu_with(Alu::Srl, T2, CURRENT, 1, T1);
        asm.alu(Alu::Add, T2, T2, T0);
        self.await_units(PACKER);
        self.core.set_thread(CONFIGURATION_SET, WORDS);
        self.core.push_with(SETADC.with([THE_PACKER, 1, Y, 0]), T2);
        for quad in 0..self.quads {
            self.core.push_with(SETADC.with([THE_PACKER, 0, Y, lift(quad)]), HALF);
            self.issue([PACR.with([u32::from(quad + 1 == self.quads)])]);
        }
        FACES as u32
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
            self.each_face(FACES as u32, &body.collect::<Vec<_>>());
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
        self.each_face(FACES as u32, &body);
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
        let modes = (1..=FACES).flat_map(|done| [TO_ODD, if done == FACES { REWIND } else { TO_NEXT_EVEN }]);
        self.repeat(&body.concat(), modes.map(|mode| Some(store(weights + 1, sums(quad(1)), mode))));
        self.issue([0, 1].map(|n| store(totals + n, lift(quad(n)) + 2, 0)));
    }

    /// Returns the faces that it has used.
    fn weigh(&mut self, Weighing { faces, .. }: Weighing) -> u32 {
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
        self.each_face(faces, &body);

        self.core.asm.alu_with(Alu::Srl, T2, HALF, 4, T1);
        self.core.push_with(SETADC.with([THE_PACKER, 0, Y, row::SUMS / 16]), T2);
        self.issue([SETADC.with([THE_PACKER, 0, Z, 0])]);
        self.await_units(SFPU);
        let queries = 4 * self.quads;
        let one_row = |mode: u32, is_last: bool| PACR_ROWS.with([mode, 1, is_last.into()]);
        let body = vec![one_row(1, false); faces.next_multiple_of(4) as usize - 1];
        self.repeat(&body, (1..=queries).map(|done| Some(one_row(2, done == queries))));
        faces
    }
}
