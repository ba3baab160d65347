//! What a core computes for a chunk of the delta rule.
//!
//! Keys and queries are scaled to a length of `UNITS` and rounded, and changes are kept over `UNITS` to make up for that.
//! A column of the state, or of a chunk's changes, is rounded to at most `UNITS` of a power of two. Each of these numbers
//! is two digits of 5 bits. With heads of at most 128 and chunks of 16, no sum of their products reaches 2^24 units.

use std::array::from_fn;

use vttc_ir::DeltaRule;
use vttc_plan::lane::functions::ROUNDER;
use vttc_plan::lane::{DeltaChunks, DigitShape, Packing};

use super::{CHUNK, GATE_BYTES, GROUPS, Scratch, least_square};
use crate::builder::{Builder, Cells, Scalar, Vector};

const UNITS: f32 = DeltaRule::UNITS;
/// The place value of a high digit.
const BASE: f32 = 32.0;
const FACE: usize = DigitShape::FACE_CELLS;
const EXPONENT: u32 = 0x7F80_0000;
const UPPER_HALF: u32 = 0xFFFF_0000;
const LEADING_BITS: u32 = DeltaChunks::LEADING_BITS;

/// The first cells of the two parts of `work`: one for the matrix unit's sums or for digits, and one for f32 inputs.
const SUMS: usize = 0;
const INPUTS: usize = 128;

/// For the even and the odd columns: what rounds a value to its high digit, and the rest to its low one.
type Rounders<'b> = [[Vector<'b>; 2]; 2];

pub struct Chunk<'a, 'b> {
    b: &'b Builder,
    rule: DeltaRule,
    /// Those that the item has. A vector's rows for the others hold anything.
    groups: usize,
    at: &'a Scratch,
    head: Scalar<'b>,
    work: Cells<'b>,
    /// A pair of cells for γ, and one for each token's change. They last from run to run.
    tail: Cells<'b>,
}

fn shape(sides: [usize; 3], digits: u8, transposes: bool) -> DigitShape {
    let [rows, depth, columns] = sides.map(|side| side as u8);
    DigitShape { rows, depth, columns, digits: [digits; 2], transposes }
}

/// Applies an op to the even and the odd vector in turn, so that each fills the other's wait.
fn both<'b>(op: impl Fn(usize) -> Vector<'b>) -> [Vector<'b>; 2] {
    [0, 1].map(op)
}

fn pair(cells: Cells<'_>, index: usize) -> [Vector<'_>; 2] {
    both(|parity| cells.at(2 * index + parity))
}

fn set<'b>(cells: [Vector<'b>; 2], values: [Vector<'b>; 2]) {
    (0..2).for_each(|parity| cells[parity].set(values[parity]));
}

/// Makes these values the digits of four rows of a face.
fn cut<'b>(values: [Vector<'b>; 2], rounders: Rounders<'b>, digits: Cells<'b>, [face, quad]: [usize; 2]) {
    let round = |values: [Vector<'b>; 2], digit: usize| {
        let biased = both(|parity| values[parity] + rounders[parity][digit]);
        let cells = pair(digits, (2 * face + digit) * FACE / 2 + quad);
        (cells, both(|parity| biased[parity] - rounders[parity][digit]))
    };
    let (cells, high) = round(values, 0);
    let rest = both(|parity| values[parity] - high[parity]);
    set(cells, high);
    let (cells, low) = round(rest, 1);
    set(cells, low);
}

/// Cuts faces of 16 columns into digits, with a unit for each column. `value` gives each pair of their cells first.
fn cut_columns<'b>(entries: Cells<'b>, digits: Cells<'b>, value: &dyn Fn(usize) -> [Vector<'b>; 2]) {
    let pairs = entries.iter().count() / 2;
    let mut maxima = value(0).map(Vector::abs);
    for index in 1..pairs {
        let magnitudes = value(index).map(Vector::abs);
        maxima = both(|parity| maxima[parity].max(magnitudes[parity]));
    }
    let rounders = maxima.map(|maxima| {
        // The unit is a 512th of this.
        let power = (maxima.column_max().max(DeltaRule::LEAST_MAXIMUM) * (1024.0 / UNITS)) & EXPONENT;
        [BASE, 1.0].map(|place| power * (place * ROUNDER / 512.0))
    });
    (0..pairs).for_each(|index| cut(pair(entries, index), rounders, digits, [index / 4, index % 4]));
}

impl<'a, 'b> Chunk<'a, 'b> {
    pub fn new(b: &'b Builder, kernel: super::DeltaChunks, at: &'a Scratch, head: Scalar<'b>) -> Chunk<'a, 'b> {
        let (rule, groups) = (kernel.rule, kernel.values / 16);
        Chunk { b, rule, groups, at, head, work: b.cells(192), tail: b.cells(2 + 2 * CHUNK) }
    }

    /// The faces along a key.
    fn faces(&self) -> usize {
        self.rule.head_dim / 16
    }

    /// A group's columns of the state, or all the chunk's keys, from this cell of `work` on.
    fn column(&self, first: usize) -> Cells<'b> {
        self.work.part(first, FACE * self.faces())
    }

    /// The digits of a [`Chunk::column`]. In memory they take as many bytes as it does.
    fn digits(&self) -> Cells<'b> {
        self.work.part(0, 2 * FACE * self.faces())
    }

    fn decay(&self) -> Vector<'b> {
        self.tail.at(0)
    }

    fn change(&self, token: usize) -> [Vector<'b>; 2] {
        pair(self.tail, 1 + token)
    }

    /// Makes the identity matrix.
    pub fn prepare(&self) {
        let face = self.work.part(0, FACE);
        face.fill(0.0);
        face.flush_as(self.at.identity, Packing::Bf16);
        for row in 0..16 {
            self.b.store(self.at.identity + 32 * row + row / 2 * 4, 1f32.to_bits() >> (16 - row % 2 * 16));
        }
    }

    /// Runs `body` with each group's index, and its distance into the state and into its digits.
    fn each_group(&self, body: impl FnOnce(Scalar<'b>, Scalar<'b>)) {
        self.b.each(self.groups, |group| body(group, group * self.column(0).bytes()));
    }

    pub fn clear_state(&self) {
        self.column(0).fill(0.0);
        self.each_group(|_, offset| self.column(0).flush(offset + self.at.state));
    }

    /// The state and its tail have just been read.
    pub fn take_up_state(&self) {
        let state = self.column(INPUTS);
        self.tail.fetch(self.at.tail);
        self.each_group(|_, offset| {
            state.fetch(offset + self.at.state);
            cut_columns(state, self.digits(), &|index| pair(state, index));
            self.digits().flush_as(offset + self.at.state_digits, Packing::Bf16);
        });
    }

    pub fn flush_tail(&self) {
        self.tail.flush(self.at.tail);
    }

    /// Leaves the results of the tokens from `start` to `end` in scratch memory.
    pub fn advance(&self, start: Scalar<'b>, end: Scalar<'b>) {
        let Chunk { b, at, .. } = *self;
        b.when(start.equals(0u32), || self.tail.part(0, 2).fill(1.0));
        b.each(2u32, |is_query| self.cut_keys(is_query, [start * is_query, end]));
        self.coefficients(start, end);

        // For each group, a face of the keys' products with the state, and one of the queries'.
        let (recalled, values) = (self.work.part(SUMS, 2 * FACE * GROUPS), self.work.part(INPUTS, 2 * CHUNK));
        let sides = [2, self.faces(), self.groups];
        recalled.part(0, 2 * FACE * self.groups).digit_product(shape(sides, 2, false), at.key_digits, at.state_digits);
        values.fetch(at.values);
        // Transposed, the groups become the rows of a vector, as in a token's values, and the tokens take their place.
        let cell = |which: usize, token: usize, parity: usize| {
            recalled.at(FACE * (2 * (token % 4) + which) + token / 4 * 2 + parity)
        };
        let live = ((b.variable(1u32) << end) - 1u32) >> start << start;
        for token in 0..CHUNK {
            b.when((live & if token % 4 == 0 { 15u32 << token } else { 0 }).differs(0u32), || {
                for which in 0..2 {
                    let cells = [0, 1].map(|parity| from_fn(|index| cell(which, token + index, parity)));
                    let turned = cells.map(|cells| b.transpose(cells));
                    cells.as_flattened().iter().zip(turned.as_flattened()).for_each(|(cell, &value)| cell.set(value));
                }
            });
            b.when((live & 1u32 << token).differs(0u32), || {
                self.token(token, [0, 1].map(|which| both(|parity| cell(which, token, parity))), pair(values, token));
            });
        }
        values.flush(at.results);
    }

    /// Normalises the keys, or the queries, of at least these tokens, and cuts them into digits.
    fn cut_keys(&self, is_query: Scalar<'b>, [start, end]: [Scalar<'b>; 2]) {
        let Chunk { b, at, .. } = *self;
        let (raw, digits, pairs) = (self.column(INPUTS), self.digits(), self.faces() / 4);
        let offset = is_query * raw.bytes();
        raw.fetch(offset + at.keys);
        for quad in 0..CHUNK / 4 {
            // Each row of these cells is one token's.
            let entries = |face: usize| pair(digits, FACE * face + quad);
            b.when(start.max(4 * quad).less(end.min(4 * quad + 4)), || {
                let mut sums = [None; 2];
                for index in 0..pairs {
                    let tokens = |parity: usize| from_fn(|token| pair(raw, (4 * quad + token) * pairs + index)[parity]);
                    let turned = [0, 1].map(|parity| b.transpose(tokens(parity)));
                    (0..4).for_each(|face| set(entries(4 * index + face), both(|parity| turned[parity][face])));
                }
                for values in (0..self.faces()).map(entries) {
                    let squares = values.map(|value| value * value);
                    sums = [0, 1].map(|parity| Some(sums[parity].map_or(squares[parity], |sum| squares[parity] + sum)));
                }
                let squares = sums.into_iter().flatten().reduce(|a, b| a + b).expect("a face").row_sum();
                let factor = squares.max(least_square(self.rule)).reciprocal_root() * UNITS;
                let rounders = [[BASE, 1.0].map(|place| b.constant(place * ROUNDER)); 2];
                for face in 0..self.faces() {
                    cut(entries(face).map(|value| value * factor), rounders, digits, [face, quad]);
                }
            });
        }
        digits.flush_as(offset + at.key_digits, Packing::Bf16);
    }

    /// Leaves a word for each two tokens in scratch memory: the later one's key times the earlier one's, and its query
    /// times the same, each as a bf16. After those comes each token's decay and β.
    fn coefficients(&self, start: Scalar<'b>, end: Scalar<'b>) {
        let Chunk { b, at, .. } = *self;
        let (own, gathered) = (self.head % 16u32 * 4u32, at.gathered);
        b.each(end - start, |index| {
            let token = start + index;
            let (from, to) = (token * GATE_BYTES + own + at.gates, token * 8u32 + gathered);
            let gates = [b.load(from), b.load(from + 64u32)];
            b.store(to, gates[0]);
            b.store(to + 4u32, gates[1]);
        });
        let products = self.work.part(SUMS, 2 * FACE);
        products.digit_product(shape([2, self.faces(), 1], 2, true), at.key_digits, at.key_digits);
        for index in 0..FACE {
            let [of_keys, of_query] = [index, FACE + index].map(|index| products.at(index).int_add(0x8000u32));
            products.at(index).set((of_keys & UPPER_HALF) | of_query >> 16);
        }
        let gates = products.part(FACE, 2);
        gates.fetch_rows(gathered, 2);
        let [rate, bias] = [0, 64].map(|offset| b.splat(b.load(own + (at.constants + offset))));
        gates.at(0).set(((gates.at(0) + bias).softplus() * rate).exp());
        gates.at(1).set(Vector::sigmoids([gates.at(1)])[0] * (1.0 / UNITS));
        products.part(0, FACE + 2).flush(at.coefficients);
    }

    /// Finds a token's change, and puts its result in place of its values. `recalled` is by its key and by its query.
    fn token(&self, token: usize, recalled: [[Vector<'b>; 2]; 2], values: [Vector<'b>; 2]) {
        let word = |index: usize| self.b.load(self.at.coefficients + 4 * index as u32);
        let [decay, beta] = [0, 1].map(|which| word(CHUNK * CHUNK + 2 * token + which));
        // Each word is loaded a turn early, since a load takes long.
        let mut next = word(CHUNK * token);
        let decay = self.b.splat(decay);
        self.decay().set(self.decay() * decay);
        for change in (0..token).map(|earlier| self.change(earlier)) {
            set(change, change.map(|change| change * decay).map(|change| change & LEADING_BITS));
        }
        let mut sums = recalled.map(|recalled| recalled.map(|recalled| recalled * self.decay()));
        for earlier in 0..token {
            let packed = self.b.splat(std::mem::replace(&mut next, word(CHUNK * token + earlier + 1)));
            let (likenesses, change) = ([packed << 16, packed & UPPER_HALF], self.change(earlier));
            sums = [0, 1].map(|which| both(|at| change[at].exact_mul_add(likenesses[1 - which], sums[which][at])));
        }
        let expected = sums[0].map(|sum| sum * (1.0 / UNITS));
        let (beta, missed) = (self.b.splat(beta), both(|parity| values[parity] - expected[parity]));
        let change = self.change(token);
        set(change, missed.map(|missed| missed * beta));
        let likeness = self.b.splat(next) << 16;
        let own = change.map(|change| change * likeness);
        let scale = 1.0 / (UNITS * (self.rule.head_dim as f32).sqrt());
        set(values, both(|parity| own[parity] + sums[1][parity]).map(|sum| sum * scale));
    }

    /// Adds a whole chunk's changes to the state, and cuts that into digits for the next chunk.
    pub fn fold(&self) {
        let Chunk { b, at, .. } = *self;
        // The transposed keys take the place of the queries' digits, and the changes then that of the keys'.
        let [changes_at, keys_at] = [at.key_digits, at.key_digits + self.column(0).bytes() as u32];
        self.digits().digit_product(shape([1, 1, 2 * self.faces()], 1, true), at.identity, at.key_digits);
        self.digits().flush_as(keys_at, Packing::Bf16);

        let changes = |group: usize| self.work.part(INPUTS + FACE * group, FACE);
        for quad in 0..CHUNK / 4 {
            let turned = [0, 1].map(|parity| b.transpose(from_fn(|token| self.change(4 * quad + token)[parity])));
            (0..self.groups).for_each(|group| set(pair(changes(group), quad), both(|parity| turned[parity][group])));
        }
        for group in 0..self.groups {
            cut_columns(changes(group), self.work.part(2 * FACE * group, 2 * FACE), &|index| {
                pair(changes(group), index)
            });
        }
        self.work.part(0, 2 * FACE * self.groups).flush_as(changes_at, Packing::Bf16);

        let (added, state) = (self.column(SUMS), self.column(INPUTS));
        self.each_group(|group, offset| {
            let changes_at = group * (2 * DigitShape::FACE_BYTES) + changes_at;
            added.digit_product(shape([self.faces(), 1, 1], 2, false), keys_at, changes_at);
            state.fetch(offset + at.state);
            cut_columns(state, self.digits(), &|index| {
                let decayed = pair(state, index).map(|entry| entry * self.decay());
                set(pair(state, index), both(|parity| decayed[parity] + pair(added, index)[parity]));
                pair(state, index)
            });
            state.flush(offset + at.state);
            self.digits().flush_as(offset + at.state_digits, Packing::Bf16);
        });
    }
}
