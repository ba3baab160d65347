//! TRISC1's part of a relay. It touches nothing but the SFPU and Dst, and goes in the order of the one-token kernel.

use vttc_plan::activations::OCTET;
use vttc_plan::tile::{Field, Scales};

use super::semaphore::{self, BLOCK_ALL, WHILE_LOWERED};
use super::{HALF_ROWS, LEG_SPANS, PART_ROWS, Relay, row};
use crate::asm::tensix::*;
use crate::asm::{Condition, Reg};
use crate::lower::core::{Core, SFPU};
use crate::lower::registers::{BITS, ONE, ZERO, load_constant};
use crate::lower::vectors::{LANE_INDEX, NEGATE_ADDEND};

/// The routine takes the number of tiles in this register.
pub const TILES: Reg = Reg(14);
/// The address mode that moves on by an octet.
pub const NEXT_OCTET: u32 = 1;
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
const SIGN: (u32, u32) = (14, 1 << 31);

pub fn assemble(core: &mut Core, relay: Relay) {
    for (register, bits) in [HALF_BIAS, TWO, LEAST_HALF, SIGN] {
        load_constant(core, 0, bits);
        core.sfpu(SFPCONFIG.with([register, 0]));
    }
    let top = core.asm.here();
    for (leg, group) in (0..relay.legs()).flat_map(|leg| [(leg, 0), (leg, 1)]) {
        core.asm.tensix(SEMWAIT.with([BLOCK_ALL, semaphore::of(group), WHILE_LOWERED]));
        (0..2).for_each(|parity| Scaler { core, relay, group, parity }.leg(leg));
        core.settle(SFPU);
        core.asm.tensix(SEMGET.with([semaphore::of(group)]));
    }
    core.asm.add(TILES, TILES, -1);
    core.asm.branch(Condition::NotEqual, TILES, Reg::ZERO, top);
    core.asm.jump_to(Reg::ZERO, Reg::RETURN);
}

/// Works on the even or the odd outputs of a group.
struct Scaler<'c, 'a> {
    core: &'c mut Core<'a>,
    relay: Relay,
    group: u32,
    parity: u32,
}

impl Scaler<'_, '_> {
    fn leg(&mut self, leg: usize) {
        let is_last = leg + 1 == self.relay.legs();
        if leg == 0 && self.relay.format.has_minimum() {
            self.face_of_minima();
        }
        self.scales(leg);
        if is_last {
            self.outer_scales();
        }
        self.core.sfpu(SFPTRANSP.with([]));
        self.sweep(leg == 0, is_last);
    }

    fn address(&self, row: u32) -> u32 {
        HALF_ROWS * self.group + row + 2 * self.parity
    }

    fn load(&self, to: u32, row: u32) -> Tensix {
        SFPLOAD.with([to, BITS, self.address(row)])
    }

    /// The units of an octet's first or second four tokens, or of the next octet's first four.
    fn load_units(&self, to: u32, quad: u32) -> Tensix {
        SFPLOAD.with([to, BITS, HALF_ROWS * self.group + row::UNITS + quad / 2 * OCTET + quad % 2 * 2])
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
        let (Field { start, bits, .. }, _) = self.relay.format.span_fields(LEG_SPANS * leg);
        self.core.sfpu(self.load(TERM, self.relay.row_of_bit(start)));
        self.cut(TERM, TERM, start, bits);
        let bias = if let Scales::Nested { bias, .. } = self.relay.format.scales { bias } else { 0 };
        if bias == 0 {
            return (0..4).for_each(|to| self.core.sfpu(SFPCAST.with([to, TERM])));
        }
        self.core.sfpu(SFPCAST.with([TERM, TERM]));
        load_constant(self.core, SUM, f32::from(bias).to_bits());
        (0..4).for_each(|to| self.core.slow(SFPMAD.with([to, TERM, ONE, SUM, 0]), to, [TERM, ONE, SUM]));
    }

    /// Leaves d and dmin in the first rows of each of registers 4 to 7, by the steps of `half_to_float`.
    fn outer_scales(&mut self) {
        let [magnitude, normal, sign] = [4, 5, 7];
        self.core.sfpu(self.load(sign, row::words(0)));
        self.cut(normal, sign, 0, 15);
        self.shift(normal, normal, 13);
        self.shift(sign, sign, 16 - 16 * self.group as i32);
        self.core.sfpu(SFPIADD.with([normal, HALF_BIAS.0, 4]));
        self.core.sfpu(SFPMAD.with([magnitude, normal, TWO.0, LEAST_HALF.0, 0]));
        self.core.sfpu(SFPAND.with([sign, sign, SIGN.0, 1]));
        self.core.sfpu(SFPSWAP.with([magnitude, normal, 1]));
        self.core.sfpu(SFPNOP.with([]));
        [5, 6, 4].into_iter().for_each(|to| self.core.sfpu(SFPOR.with([to, magnitude, sign, 1])));
        self.core.sfpu(SFPMOV.with([7, 4]));
    }

    /// The eight minima, then each times 64, to meet the digits of the activations' sums.
    fn face_of_minima(&mut self) {
        let [(_, first), (_, second)] = [0, LEG_SPANS].map(|span| self.relay.format.span_fields(span));
        let [low, high, bytes, factor] = [0, 1, 2, 3];
        // The last two rows have their bits in the upper byte.
        self.shift(factor, LANE_INDEX, -5);
        self.core.sfpu(SFPIADD.with([factor, ZERO, 6]));
        self.shift(factor, factor, 3);
        self.core.sfpu(self.load(bytes, self.relay.row_of_bit(first.rest)));
        self.core.sfpu(SFPSHFT.with([bytes, factor, 0, 0]));
        self.core.sfpu(self.load(low, self.relay.row_of_bit(first.start)));
        self.cut(low, low, first.start, first.low_bits());
        self.cut(high, bytes, first.rest, first.bits - first.low_bits());
        self.shift(high, high, first.low_bits() as i32);
        self.core.sfpu(SFPOR.with([low, low, high, 1]));
        self.cut(high, bytes, second.start, second.bits);
        load_constant(self.core, factor, 64f32.to_bits());
        for (register, larger) in [(low, SUM), (high, TERM)] {
            self.core.sfpu(SFPCAST.with([register, register]));
            self.core.sfpu(SFPMAD.with([larger, register, factor, ZERO, 0]));
        }
        for (register, rows) in [low, high, SUM, TERM].into_iter().zip((row::MINIMA..).step_by(4)) {
            self.core.sfpu(SFPSTORE.with([register, BITS, self.address(rows)]));
        }
    }

    /// Applies the scales to each octet. Dst's counter steps, so the first octet's instructions serve them all.
    fn sweep(&mut self, is_first: bool, is_last: bool) {
        self.core.sfpu(self.load(TERM, row::SUMS));
        if is_last && !self.relay.format.has_minimum() {
            self.core.sfpu(self.load_units(OUTER_MINIMUM, 0));
        }
        let octet: Vec<Tensix> = (0..2).flat_map(|quad| self.quad(quad, is_first, is_last)).collect();
        let (recorded, rest) = octet.split_at(octet.len().min(REPLAY_ENTRIES));
        self.core.asm.tensix(REPLAY.with([recorded.len() as u32, 3]));
        octet.iter().for_each(|&instruction| self.core.sfpu(instruction));
        for _ in 1..self.relay.octets {
            self.core.asm.tensix(REPLAY.with([recorded.len() as u32, 0]));
            rest.iter().for_each(|&instruction| self.core.sfpu(instruction));
        }
        self.core.asm.tensix(SETRWC.with([4]));
    }

    /// Four tokens. A load stands between each result and its use, so the next four's first sums are loaded here.
    fn quad(&self, quad: u32, is_first: bool, is_last: bool) -> Vec<Tensix> {
        let load = |to: u32, row: u32| self.load(to, row + 4 * quad);
        let multiply = |to: u32, a: u32, b: u32| SFPMAD.with([to, a, b, ZERO, NEGATE_ADDEND]);
        let add_term = |span: u32| SFPMAD.with([SUM, TERM, span, SUM, 0]);
        let mut code = if is_first { vec![multiply(SUM, TERM, 0)] } else { vec![load(SUM, row::PARTIAL), add_term(0)] };
        code.extend((1..LEG_SPANS as u32).flat_map(|span| [load(TERM, row::SUMS + PART_ROWS * span), add_term(span)]));
        if is_last && self.relay.format.has_minimum() {
            code.extend([load(TERM, row::MINIMA), multiply(SUM, SUM, OUTER_SCALE), multiply(TERM, TERM, OUTER_MINIMUM)]);
            code.extend([SFPMAD.with([SUM, SUM, ONE, TERM, NEGATE_ADDEND]), self.load_units(TERM, quad)]);
            code.extend([multiply(SUM, SUM, TERM), load(TERM, row::TOTALS), SFPMAD.with([SUM, TERM, ONE, SUM, 0])]);
        } else if is_last {
            // With no dmin, its register takes the units, and those of the next four tokens in turn.
            code.insert(code.len() - 1, multiply(OUTER_MINIMUM, OUTER_SCALE, OUTER_MINIMUM));
            code.extend([load(TERM, row::TOTALS), multiply(SUM, OUTER_MINIMUM, SUM), self.load_units(OUTER_MINIMUM, quad + 1)]);
            code.push(SFPMAD.with([SUM, TERM, ONE, SUM, 0]));
        }
        let result = self.address(4 * quad + if is_last { row::TOTALS } else { row::PARTIAL });
        code.extend([load(TERM, row::SUMS + 4), SFPSTORE_AND_STEP.with([SUM, BITS, quad * NEXT_OCTET, result])]);
        code
    }
}
