//! Makes what the chosen experts' matrices multiply. The work comes in 256 values of a choice, or of an octet of a group.

use vttc_ir::elementwise::X as FIRST;
use vttc_ir::{Expression, Precision, Slice};
use vttc_plan::activations::OCTET;
use vttc_plan::tile::TILE_COLUMNS;

use super::Layer;
use super::digits::{self, RowDigits};
use super::steering::Steering;
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};
use crate::ops::common::ahead::Ahead;
use crate::ops::common::limits;
use crate::ops::common::plane::Plane;
use crate::ops::common::quantise::{self, Octet};
use crate::ops::rowwise::Pairs;
use crate::{Items, Kernel, Name, Operand, PromptStep, RESULT, Records, X};

/// The `x1` of the expression.
pub const SECOND: Name = Name("second");

/// For 256 values of an octet: as they are, and through an activation (emulated).
const PIECE_CLOCKS: [f64; 2] = [3300.0, 6500.0];
const GATHERING_CLOCKS: f64 = 1500.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Dispatch {
    pub layer: Layer,
    pub expression: Expression,
    pub width: usize,
    pub quantise: Option<Precision>,
    /// x is a plane, whose row all of that row's choices take.
    pub from_plane: bool,
    /// Each choice takes only this of its own run of that row.
    pub slice: Option<Slice>,
    /// x is the plane's [`RowDigits`].
    pub has_digits: bool,
}

/// One of the eight vectors from column `start` on, with zeros past the width. Padding may hold anything.
pub(super) fn within_width<'b>(
    b: &'b Builder,
    width: usize,
    value: Vector<'b>,
    start: Scalar<'b>,
    index: usize,
) -> Vector<'b> {
    let first = 64 * (index / 2);
    if !(1..first + 64).contains(&(width % TILE_COLUMNS)) {
        return value;
    }
    b.splat(b.variable(width) - start).greater(b.word_index().int_add(first as u32)) & value
}

impl Kernel for Dispatch {
    fn name(&self) -> String {
        "dispatch".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let (layer, by_choice) = (self.layer, self.layer.for_each_choice(self.width));
        let result = self.quantise.map_or(by_choice.clone(), |precision| layer.for_each_group(self.width, precision));
        let x = match (self.has_digits, self.from_plane) {
            (true, _) => RowDigits { layer, width: self.width }.records(),
            (_, true) => Records::plane(layer.row_set, self.plane_width()),
            _ => by_choice.clone(),
        };
        let mut operands = vec![Operand::step(), RESULT.written(result), X.read(x)];
        operands.extend(self.expression.reads(1).then(|| SECOND.read(by_choice)));
        operands.extend(self.goes_by_octets().then(|| layer.groups_operand()));
        operands
    }

    fn items(&self) -> Items {
        match self.goes_by_octets() {
            true => Items::per_step(self.layer.shares as usize),
            false => Items::per_row(self.layer.row_set, self.layer.mixture.chosen as usize * self.blocks()),
        }
    }

    fn limits(&self) -> Result<(), String> {
        self.slice.map_or(Ok(()), limits::slice).and(limits::whole_vectors(self.width))
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        let pieces = self.layer.likely_parts(step.rows, OCTET) * self.blocks() as f64;
        let clocks =
            if self.has_digits { GATHERING_CLOCKS } else { PIECE_CLOCKS[usize::from(self.expression != FIRST)] };
        step.shared(pieces * clocks, self.layer.shares)
    }

    fn define(&self, b: &Builder) {
        b.await_inputs();
        match self.quantise.filter(|_| self.goes_by_octets()) {
            Some(precision) => self.octets(b, precision),
            None => self.one_choice(b),
        }
        b.wait();
    }
}

impl Dispatch {
    /// Whether it needs the table.
    pub fn goes_by_octets(&self) -> bool {
        self.quantise.is_some() && self.layer.mixture.has_table()
    }

    fn blocks(&self) -> usize {
        self.width.div_ceil(TILE_COLUMNS)
    }

    fn plane_width(&self) -> usize {
        self.slice.map_or(self.width, |slice| slice.stride * self.layer.mixture.chosen as usize)
    }

    fn read_slice<'b>(&self, b: &'b Builder, slice: Slice, [choice, start]: [Scalar<'b>; 2], to: Scalar<'b>) {
        let (row, run) = choice.split(self.layer.mixture.chosen);
        let (x, tail) = (Plane { operand: X, width: self.plane_width() }, self.width % TILE_COLUMNS);
        let read = |length: usize| {
            let unit = 1 << (slice.start | slice.stride | length).trailing_zeros();
            x.read_from_multiple(b, [row, run * slice.stride + slice.start + start], unit, length, to);
        };
        if self.width >= TILE_COLUMNS {
            b.when(start.less(self.width - tail), || read(TILE_COLUMNS));
        }
        if tail > 0 {
            b.when(start.equals(self.width - tail), || read(tail));
        }
    }

    fn read<'b>(&self, b: &'b Builder, [choice, start]: [Scalar<'b>; 2], [first_at, second_at]: [Scalar<'b>; 2]) {
        if let Some(slice) = self.slice {
            return self.read_slice(b, slice, [choice, start], first_at);
        }
        let [first, second] = [X, SECOND].map(|operand| Plane { operand, width: self.width });
        let row = if self.from_plane { choice / self.layer.mixture.chosen } else { choice };
        first.read(b, row, start, TILE_COLUMNS, first_at);
        if self.expression.reads(1) {
            second.read(b, row, start, TILE_COLUMNS, second_at);
        }
    }

    fn fetch<'b>(&self, [values, others]: [Cells<'b>; 2], [first_at, second_at]: [Scalar<'b>; 2]) {
        values.fetch(first_at);
        if self.expression.reads(1) {
            others.fetch(second_at);
        }
    }

    /// Leaves the expression's results in `values`.
    fn apply<'b>(&self, b: &'b Builder, [values, others]: [Cells<'b>; 2]) {
        for first in (0..8).step_by(2).filter(|_| self.expression != FIRST) {
            let operands = [values, others].map(|cells| [cells.at(first), cells.at(first + 1)]);
            let results = self.expression.evaluate(&Pairs(b), &operands);
            operands[0].into_iter().zip(results).for_each(|(value, result)| value.set(result));
        }
    }

    fn one_choice(&self, b: &Builder) {
        let (choice, block) = b.item().split(self.blocks());
        let (start, cells @ [values, _]) = (block * TILE_COLUMNS, [(); 2].map(|()| b.cells(8)));
        let addresses = [(); 2].map(|()| b.scratch(1024).scalar(b));
        self.read(b, [choice, start], addresses);
        b.wait();
        self.fetch(cells, addresses);
        self.apply(b, cells);
        let Some(precision) = self.quantise else {
            values.flush(addresses[0]);
            return b.write(RESULT, b.item(), 0u32, 1024u32, addresses[0]);
        };
        for (index, value) in values.iter().enumerate().filter(|_| !self.width.is_multiple_of(TILE_COLUMNS)) {
            value.set(within_width(b, self.width, value, start, index));
        }
        quantise::lone_token(b, values, precision, RESULT, b.item());
    }

    fn octets<'b>(&self, b: &'b Builder, precision: Precision) {
        let (steering, result) =
            (Steering::new(b, self.layer.mixture), Octet::new(b, self.layer.mixture.group_size, precision));
        let halves @ [half, _] =
            [if self.has_digits { 4 * Octet::EXPORTED_CELLS } else { 32 }; 2].map(|count| b.cells(count));
        let addresses = |at: Scalar<'b>| [at, at + 2 * half.bytes()];
        let read = |piece: Scalar<'b>, at: Scalar<'b>| {
            let (octet, block) = piece.split(self.blocks());
            let (members, start) = (steering.octet(octet).1, block * TILE_COLUMNS);
            b.each(members.count, |row| {
                let (choice, to) = (steering.choice(members.first + row), digits::place(row) * (half.bytes() / 4) + at);
                match self.has_digits {
                    true => {
                        b.read(X, choice / self.layer.mixture.chosen * self.blocks() + block, 0u32, digits::BYTES, to)
                    }
                    false => self.read(b, [choice, start], addresses(to)),
                }
            });
        };
        let work = |piece: Scalar<'b>, at: Scalar<'b>| {
            let (octet, block) = piece.split(self.blocks());
            let (([group, index], members), start) = (steering.octet(octet), block * TILE_COLUMNS);
            for parity in 0..2 {
                b.when(members.count.at_least(parity + 1), || {
                    self.fetch(halves, addresses(at + parity * half.bytes()));
                    if self.has_digits {
                        return result.import(parity, half);
                    }
                    for row in (0..4).filter(|_| self.expression != FIRST) {
                        let cells = halves.map(|half| half.part(8 * row, 8));
                        b.when(members.count.at_least(2 * row + parity + 1), || self.apply(b, cells));
                    }
                    result.quantise(parity, &|row, at| within_width(b, self.width, half.at(8 * row + at), start, at));
                });
            }
            b.wait();
            result.write(RESULT, group * self.blocks() + block, index);
        };
        let (items, pieces) = (self.items(), steering.octet_count() * self.blocks());
        let ahead =
            Ahead { items, pieces, bytes: 4 * half.bytes(), read_constants: &|_, _| {}, read: &read, work: &work };
        if self.has_digits { ahead.define_without_errands(b) } else { ahead.define(b) }
    }
}
