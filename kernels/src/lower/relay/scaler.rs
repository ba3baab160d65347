//! TRISC1's part of a relay. It touches nothing but the SFPU and Dst, and goes in the order of the one-token kernel.

use vttc_isa::configuration::{CLEAR_COUNTER, CONFIGURATION_SET, DST_OFFSET, WORDS};
use vttc_isa::tensix::*;
use vttc_isa::{Condition, Reg};
use vttc_plan::activations::OCTET;
use vttc_plan::tile::{Field, Scales};

use super::semaphore;
use super::{HALF_ROWS, LEG_SUMS, PART_ROWS, Relay, row};
use crate::lower::core::Core;
use crate::lower::registers::{BITS, ONE, load_constant};
use crate::lower::vectors::{KEEP_LARGER, NEGATE_ADDEND, multiplication, sum};

/// The routine takes the number of tiles in this register.
pub const TILES: Reg = Reg(14);
/// The address modes that move on by an octet, and back to the first.
const NEXT_OCTET: u32 = 1;
const FIRST_OCTET: u32 = 2;
const REPLAY_ENTRIES: usize = 32;

/// A leg's scales are in registers 0 to 3, and these follow.
const OUTER_SCALE: u32 = 4;
const OUTER_MINIMUM: u32 = 5;
const SUM: u32 = 6;
const TERM: u32 = 7;

/// The settable registers.
const HALF_BIAS: (u32, u32) = (11, 112 << 23);
const TWO: (u32, u32) = (12, 2f32.to_bits());
const LEAST_HALF: (u32, u32) = (13, (-1f32 / 16384.0).to_bits());
const TOP_OF_MINIMUM: (u32, u32) = (14, 0x30);
/// In their place where the scales are exponents.
const LEAST_EXPONENT: (u32, u32) = (11, 1);
const MINUS_ONE: (u32, u32) = (12, u32::MAX);
/// Where they are f16: what the sums of a second sheet count.
const SIXTEEN: (u32, u32) = (14, 16f32.to_bits());

/// Puts TRISC1's thread into the state that its routines start from.
pub fn settle_thread(core: &mut Core) {
    core.set_thread(CONFIGURATION_SET, WORDS);
    core.set_thread(DST_OFFSET, 0);
    core.set_mode(0, 0, 0);
    core.set_mode(NEXT_OCTET, 0, OCTET);
    core.set_mode(FIRST_OCTET, 0, CLEAR_COUNTER);
}

pub fn assemble(core: &mut Core, relay: Relay) {
    let constants: &[(u32, u32)] = match relay.format.scales {
        Scales::Exponents => &[LEAST_EXPONENT, MINUS_ONE],
        Scales::Halves { .. } => &[HALF_BIAS, TWO, LEAST_HALF, SIXTEEN],
        _ => &[HALF_BIAS, TWO, LEAST_HALF, TOP_OF_MINIMUM],
    };
    for &(register, bits) in constants {
        load_constant(core, 0, bits);
        core.sfpu(SFPCONFIG.with([register, 0]));
    }
    // The first half is cleared before any leg.
    await_clearing(core);
    let after = core.asm.label();
    core.asm.branch(Condition::Equal, TILES, Reg::ZERO, after);
    let top = core.asm.here();
    tile(core, relay);
    core.asm.add(TILES, TILES, -1);
    core.asm.branch(Condition::NotEqual, TILES, Reg::ZERO, top);
    core.asm.place(after);
    if relay.tail > 0 {
        tile(core, relay.of_tile(relay.tail));
    }
    core.asm.jump_to(Reg::ZERO, Reg::RETURN);
}

fn tile(core: &mut Core, relay: Relay) {
    for (leg, group) in (0..relay.legs()).flat_map(|leg| [(leg, 0), (leg, 1)]) {
        core.asm.tensix(SEMWAIT.with([BLOCK_ALL, semaphore::of(group), WHILE_ZERO]));
        (0..2).for_each(|parity| Scaler { core, relay, group, parity, may_store: parity == 1 }.leg(leg));
        core.settle(SFPU);
        core.asm.tensix(SEMGET.with([semaphore::of(group)]));
    }
}

fn await_clearing(core: &mut Core) {
    core.asm.tensix(SEMWAIT.with([BLOCK_ALL, semaphore::CLEARED, WHILE_ZERO]));
    core.asm.tensix(SEMGET.with([semaphore::CLEARED]));
}

/// Works on the even or the odd outputs of a group.
struct Scaler<'c, 'a> {
    core: &'c mut Core<'a>,
    relay: Relay,
    group: u32,
    parity: u32,
    /// Whether the other half is known to have been cleared.
    may_store: bool,
}

impl Scaler<'_, '_> {
    fn leg(&mut self, leg: usize) {
        let is_last = leg + 1 == self.relay.legs();
        if leg == 0 && self.relay.format.has_minimum() {
            self.face_of_minima();
        }
        match self.relay.format.scales {
            Scales::Exponents => self.exponents(leg),
            Scales::Halves { .. } => {
                self.half_floats(row::words(leg / self.relay.sums_in_span()), 0..4);
                self.core.sfpu(SFPTRANSP.with([]));
            }
            _ => {
                self.scales(leg);
                if is_last {
                    self.half_floats(row::words(0), 5..8);
                }
                self.core.sfpu(SFPTRANSP.with([]));
            }
        }
        self.before_storing();
        self.sweep(leg, is_last);
    }

    fn before_storing(&mut self) {
        if !std::mem::replace(&mut self.may_store, true) {
            await_clearing(self.core);
        }
    }

    fn quad(&self, index: u32) -> Quad {
        Quad { relay: self.relay, group: self.group, parity: self.parity, index }
    }

    fn load(&self, to: u32, row: u32) -> Tensix {
        self.quad(0).load(to, row)
    }

    fn shift(&mut self, to: u32, from: u32, left: i32) {
        if left != 0 || to != from {
            self.core.hasty(SFPSHFT.with([to, from, left as u32 & 0xFFF, 5]), &[from, to]);
        }
    }

    /// Cuts some bits out of this group's half of each lane.
    fn cut(&mut self, to: u32, from: u32, start: usize, bits: usize) {
        let left = (32 - bits - start % 16) as i32 - 16 * self.group as i32;
        self.shift(to, if left == 0 { to } else { from }, left);
        self.shift(to, if left == 0 { from } else { to }, bits as i32 - 32);
    }

    /// Leaves the leg's four scales in the rows of each of registers 0 to 3.
    fn scales(&mut self, leg: usize) {
        let (Field { start, bits, .. }, _) = self.relay.format.span_fields(LEG_SUMS * leg);
        let is_late = !self.relay.format.has_minimum() && (leg + 1, self.group) == (self.relay.legs(), 1);
        self.core
            .sfpu(self.load(TERM, if is_late { row::words(row::LATE_WORDS) } else { self.relay.row_of_bit(start) }));
        self.cut(TERM, TERM, start, bits);
        let bias = if let Scales::Nested { bias, .. } = self.relay.format.scales { bias } else { 0 };
        if bias == 0 {
            return (0..4).for_each(|to| self.core.sfpu(SFPCAST.with([to, TERM])));
        }
        self.core.sfpu(SFPCAST.with([TERM, TERM]));
        load_constant(self.core, SUM, f32::from(bias).to_bits());
        (0..4).for_each(|to| self.core.slow(SFPMAD.with([to, TERM, ONE, SUM, 0]), to, [TERM, ONE, SUM]));
    }

    /// Leaves each of the leg's four scales in all rows of one of registers 0 to 3. A half-word has two spans' exponents.
    fn exponents(&mut self, leg: usize) {
        self.core.sfpu(self.load(TERM, row::words(0)));
        for (to, start) in [(0, 0), (4, 8)] {
            self.cut(to, TERM, start, 8);
            self.core.hasty(SFPSWAP.with([to, LEAST_EXPONENT.0, KEEP_LARGER]), &[to]);
            self.core.sfpu(SFPNOP.with([]));
            self.core.sfpu(SFPIADD.with([to, MINUS_ONE.0, 4]));
            self.shift(to, to, 23);
        }
        [1, 2, 3, 5, 6, 7].into_iter().for_each(|to| self.core.sfpu(SFPMOV.with([to, to & 4])));
        self.core.sfpu(SFPTRANSP.with([]));
        let moves: &[[u32; 2]] = if leg == 0 { &[[2, 1], [1, 4], [3, 5]] } else { &[[0, 2], [1, 6], [2, 3], [3, 7]] };
        moves.iter().for_each(|&registers| self.core.sfpu(SFPMOV.with(registers)));
    }

    /// Leaves the four f16 from this row on in the rows of register 4 and of its `copies`, by the same ops as
    /// `half_to_float`.
    fn half_floats(&mut self, row: u32, copies: std::ops::Range<u32>) {
        let [sign, normal, magnitude] = [4, 5, 6];
        self.core.sfpu(self.load(sign, row));
        let low_half = if self.group == 0 { sign } else { normal };
        self.shift(low_half, sign, -16 * self.group as i32);
        self.shift(normal, low_half, 17);
        self.shift(normal, normal, -4);
        self.core.sfpu(SFPIADD.with([normal, HALF_BIAS.0, 4]));
        self.core.slow(SFPMAD.with([magnitude, normal, TWO.0, LEAST_HALF.0, 0]), magnitude, [normal; 3]);
        self.shift(sign, sign, 16 - 16 * self.group as i32);
        self.core.hasty(SFPSWAP.with([magnitude, normal, 1]), &[magnitude, normal]);
        self.core.sfpu(SFPNOP.with([]));
        self.core.sfpu(SFPSETSGN.with([sign, magnitude]));
        copies.for_each(|to| self.core.sfpu(SFPMOV.with([to, sign])));
    }

    /// The eight minima, then each times 64, to meet the digits of the activations' sums. A byte has one of the last
    /// four minima on top, and below that the two upper bits of one of the first four.
    fn face_of_minima(&mut self) {
        let (_, field) = self.relay.format.span_fields(0);
        let [first, last, top] = [0, 1, 2];
        self.core.sfpu(SFPLOAD.with([top, BITS, HALF_ROWS * self.group + row::BYTE_SHIFTS]));
        self.core.sfpu(self.load(last, self.relay.row_of_bit(field.rest)));
        self.core.sfpu(SFPSHFT.with([last, top, 0, 0]));
        self.shift(top, last, -20);
        self.core.sfpu(SFPAND.with([top, top, TOP_OF_MINIMUM.0, 1]));
        self.shift(last, last, -26);
        self.core.sfpu(self.load(first, self.relay.row_of_bit(field.start)));
        self.cut(first, first, field.start, field.low_bits());
        self.core.sfpu(SFPOR.with([first, first, top, 1]));
        let store = |scaler: &mut Self, register: u32, rows: u32| {
            scaler.before_storing();
            scaler.core.sfpu(SFPSTORE.with([
                register,
                BITS,
                scaler.quad(0).address(row::MINIMA + rows + 4 * register),
            ]));
        };
        for register in [first, last] {
            self.core.sfpu(SFPCAST.with([register, register]));
            store(self, register, 0);
            self.core.sfpu(SFPMULI.with([register, 64f32.to_bits() >> 16]));
        }
        [first, last].into_iter().for_each(|register| store(self, register, 8));
    }

    /// Applies the scales to each octet. Dst's counter advances, so the first octet's instructions serve them all.
    fn sweep(&mut self, leg: usize, is_last: bool) {
        self.core.sfpu(self.load(TERM, row::SUMS));
        if is_last && !self.relay.format.has_minimum() && !self.relay.has_float_scales() {
            self.core.sfpu(self.quad(0).load_units(OUTER_MINIMUM));
        }
        let result = self.quad(0).address(if is_last { row::TOTALS } else { row::PARTIAL });
        let store = |quad: u32, mode: u32| SFPSTORE_AND_STEP.with([SUM, BITS, mode, result + 4 * quad]);
        let quad = |quad: u32| match self.relay.has_float_scales() {
            true if self.relay.sums_in_span() == 2 => self.quad(quad).of_two_sums(leg, is_last),
            true => self.quad(quad).of_floats(leg, is_last),
            false => self.quad(quad).of_whole_numbers(leg, is_last),
        };
        let octet = [quad(0), vec![store(0, 0)], quad(1)].concat();
        let recorded = octet.len().min(REPLAY_ENTRIES);
        for index in 0..self.relay.octets {
            self.core.asm.tensix(REPLAY.with([recorded as u32, if index == 0 { 3 } else { 0 }]));
            octet[if index == 0 { 0 } else { recorded }..].iter().for_each(|&instruction| self.core.sfpu(instruction));
            self.core.sfpu(store(1, if index + 1 == self.relay.octets { FIRST_OCTET } else { NEXT_OCTET }));
        }
    }
}

/// The even or the odd outputs of a group, for four tokens of an octet.
#[derive(Clone, Copy)]
struct Quad {
    relay: Relay,
    group: u32,
    parity: u32,
    /// 2 is the next octet's first.
    index: u32,
}

impl Quad {
    fn address(&self, row: u32) -> u32 {
        HALF_ROWS * self.group + row + 4 * self.index + 2 * self.parity
    }

    fn load(&self, to: u32, row: u32) -> Tensix {
        SFPLOAD.with([to, BITS, self.address(row)])
    }

    fn load_units(&self, to: u32) -> Tensix {
        SFPLOAD.with([to, BITS, HALF_ROWS * self.group + row::UNITS + self.index / 2 * OCTET + self.index % 2 * 2])
    }

    /// As [`Quad::of_whole_numbers`]. A sum times an f16 is rounded before it is added, and times a power of two it is exact.
    fn of_floats(&self, leg: usize, is_last: bool) -> Vec<Tensix> {
        let add = |term: u32, factor: u32| SFPMAD.with([SUM, term, factor, SUM, 0]);
        let (spans, term) = (self.relay.spans_in(leg), |span: u32| [TERM, OUTER_MINIMUM][span as usize % 2]);
        let mut code = Vec::from_iter((leg > 0).then(|| self.load(SUM, row::PARTIAL)));
        for span in 0..spans {
            let next = match span + 1 < spans {
                true => Some(self.load(term(span + 1), row::SUMS + PART_ROWS * (span + 1))),
                false => is_last.then(|| self.load_units(OUTER_SCALE)),
            };
            let (first, then) = match self.relay.format.scales {
                _ if leg == 0 && span == 0 => (multiplication(SUM, TERM, 0), None),
                Scales::Exponents => (add(term(span), span), None),
                _ => (multiplication(term(span), term(span), span), Some(add(term(span), ONE))),
            };
            code.extend([Some(first), next, then].into_iter().flatten());
        }
        if is_last {
            code.extend([multiplication(SUM, SUM, OUTER_SCALE), self.load(TERM, row::TOTALS), add(TERM, ONE)]);
        }
        code.push(self.load(TERM, row::SUMS + 4));
        code
    }

    /// As [`Quad::of_floats`], with each span's two sums joined first, which is exact. The leg has two of the four scales,
    /// and the others' registers are free.
    fn of_two_sums(&self, leg: usize, is_last: bool) -> Vec<Tensix> {
        let add = |term: u32| sum(SUM, term, SUM);
        let scales = leg as u32 % 2 * 2;
        let sums = [[TERM, OUTER_MINIMUM], [scales ^ 2, scales ^ 3]];
        let sums = &sums[..self.relay.spans_in(leg) as usize];
        let parts = (0..).zip(sums.as_flattened()).skip(1);
        let mut code: Vec<Tensix> = parts.map(|(part, &to)| self.load(to, row::SUMS + PART_ROWS * part)).collect();
        code.extend(sums.iter().map(|&[low, high]| SFPMAD.with([low, high, SIXTEEN.0, low, 0])));
        for (span, &[low, _]) in (0..).zip(sums) {
            code.push(multiplication(if leg == 0 && span == 0 { SUM } else { low }, low, scales + span));
        }
        code.extend((leg > 0).then(|| [self.load(SUM, row::PARTIAL), add(TERM)]).into_iter().flatten());
        code.extend(is_last.then(|| self.load_units(OUTER_SCALE)));
        code.extend(sums[1..].iter().map(|&[low, _]| add(low)));
        if is_last {
            code.extend([multiplication(SUM, SUM, OUTER_SCALE), self.load(TERM, row::TOTALS), add(TERM)]);
        }
        code.push(self.load(TERM, row::SUMS + 4));
        code
    }

    /// Adds the leg to the partial sums, and keeps what that rounds off for the next leg. The outer scales' registers are still free.
    fn with_error(&self) -> Vec<Tensix> {
        let [error, leg] = [OUTER_SCALE, OUTER_MINIMUM];
        vec![
            self.load(error, row::PARTIAL),
            SFPMOV.with([leg, SUM]),
            sum(SUM, error, SUM),
            self.load(TERM, row::SUMS + 4),
            SFPMAD.with([error, error, ONE, SUM, NEGATE_ADDEND]),
            sum(error, error, leg),
            SFPSTORE.with([error, BITS, self.address(row::ERROR)]),
        ]
    }

    /// Four tokens, up to their store. A load stands between each result and its use, so the next four's first sums are loaded here.
    fn of_whole_numbers(&self, leg: usize, is_last: bool) -> Vec<Tensix> {
        let add_term = |span: u32| SFPMAD.with([SUM, TERM, span, SUM, 0]);
        let mut code = match (leg, self.relay.restarts) {
            (0, _) | (1, true) => vec![multiplication(SUM, TERM, 0)],
            (_, true) => vec![self.load(SUM, row::ERROR), add_term(0)],
            (_, false) => vec![self.load(SUM, row::PARTIAL), add_term(0)],
        };
        code.extend(
            (1..LEG_SUMS as u32).flat_map(|span| [self.load(TERM, row::SUMS + PART_ROWS * span), add_term(span)]),
        );
        if self.relay.restarts && leg > 0 && !is_last {
            return [code, self.with_error()].concat();
        } else if self.relay.restarts && leg > 0 {
            code.extend([self.load(TERM, row::PARTIAL), sum(SUM, TERM, SUM)]);
        }
        if is_last && self.relay.format.has_minimum() {
            code.extend([
                self.load(TERM, row::MINIMA),
                multiplication(SUM, SUM, OUTER_SCALE),
                multiplication(TERM, TERM, OUTER_MINIMUM),
            ]);
            code.extend([SFPMAD.with([SUM, SUM, ONE, TERM, NEGATE_ADDEND]), self.load_units(TERM)]);
            code.extend([multiplication(SUM, SUM, TERM), self.load(TERM, row::TOTALS), sum(SUM, TERM, SUM)]);
        } else if is_last {
            // With no dmin, its register takes the units, and those of the next four tokens in turn.
            code.insert(code.len() - 1, multiplication(OUTER_MINIMUM, OUTER_SCALE, OUTER_MINIMUM));
            code.extend([
                self.load(TERM, row::TOTALS),
                multiplication(SUM, OUTER_MINIMUM, SUM),
                Quad { index: self.index + 1, ..*self }.load_units(OUTER_MINIMUM),
            ]);
            code.push(sum(SUM, TERM, SUM));
        }
        code.push(self.load(TERM, row::SUMS + 4));
        code
    }
}
