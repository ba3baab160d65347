//! Makes what the chosen experts' matrices multiply. The work comes in 256 values of a choice, or of an octet of a group.

use vttc_ir::elementwise::X as FIRST;
use vttc_ir::{Expression, Precision, Slice};
use vttc_plan::activations::OCTET;
use vttc_plan::tile::TILE_COLUMNS;

use super::Layer;
use super::steering::Steering;
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};
use crate::ops::common::limits;
use crate::ops::common::plane::Plane;
use crate::ops::common::quantise::{self, Octet};
use crate::ops::rowwise::Pairs;
use crate::{Items, Kernel, Name, Operand, RESULT, Records, X};

/// The `x1` of the expression.
pub const SECOND: Name = Name("second");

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
}

impl Kernel for Dispatch {
    fn name(&self) -> String {
        "dispatch".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let (layer, by_choice) = (self.layer, self.layer.for_each_choice(self.width));
        let result = self.quantise.map_or(by_choice.clone(), |precision| layer.for_each_group(self.width, precision));
        let x = if self.from_plane { Records::plane(layer.row_set, self.plane_width()) } else { by_choice.clone() };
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

    /// Leaves the expression's results in `values`.
    fn apply<'b>(&self, b: &'b Builder, [values, others]: [Cells<'b>; 2], [first_at, second_at]: [Scalar<'b>; 2]) {
        values.fetch(first_at);
        if self.expression.reads(1) {
            others.fetch(second_at);
        }
        for first in (0..8).step_by(2).filter(|_| self.expression != FIRST) {
            let operands = [values, others].map(|cells| [cells.at(first), cells.at(first + 1)]);
            let results = self.expression.evaluate(&Pairs(b), &operands);
            operands[0].into_iter().zip(results).for_each(|(value, result)| value.set(result));
        }
    }

    /// One of the eight vectors from column `start` on, with zeros past the width. Padding may hold anything.
    fn within_width<'b>(&self, b: &'b Builder, value: Vector<'b>, start: Scalar<'b>, index: usize) -> Vector<'b> {
        let first = 64 * (index / 2);
        if !(1..first + 64).contains(&(self.width % TILE_COLUMNS)) {
            return value;
        }
        b.splat(b.variable(self.width) - start).greater(b.word_index().int_add(first as u32)) & value
    }

    fn one_choice(&self, b: &Builder) {
        let (choice, block) = b.item().split(self.blocks());
        let (start, cells @ [values, _]) = (block * TILE_COLUMNS, [(); 2].map(|()| b.cells(8)));
        let addresses = [(); 2].map(|()| b.scratch(1024).scalar(b));
        self.read(b, [choice, start], addresses);
        b.wait();
        self.apply(b, cells, addresses);
        let Some(precision) = self.quantise else {
            values.flush(addresses[0]);
            return b.write(RESULT, b.item(), 0u32, 1024u32, addresses[0]);
        };
        for (index, value) in values.iter().enumerate().filter(|_| !self.width.is_multiple_of(TILE_COLUMNS)) {
            value.set(self.within_width(b, value, start, index));
        }
        quantise::lone_token(b, values, precision, RESULT, b.item());
    }

    fn octets<'b>(&self, b: &'b Builder, precision: Precision) {
        let (steering, result) =
            (Steering::new(b, self.layer.mixture), Octet::new(b, self.layer.activations(precision).tokens, precision));
        let (half, others) = (b.cells(32), b.cells(8));
        let (halves_at, others_at) = (b.scratch(2 * half.bytes()), b.scratch(1024 * OCTET as usize));
        // The even members come first.
        let addresses =
            |row: Scalar<'b>| [(row % 2u32 * 4u32 + row / 2u32) * 1024u32 + halves_at, row * 1024u32 + others_at];
        let (piece, end) = (b.variable(b.item()), steering.octet_count() * self.blocks());
        let one_piece = || {
            let (octet, block) = piece.split(self.blocks());
            let (([group, index], members), start) = (steering.octet(octet), block * TILE_COLUMNS);
            b.each(members.count, |row| self.read(b, [steering.choice(members.first + row), start], addresses(row)));
            // This also frees what the piece before was written from.
            b.wait();
            if self.expression != FIRST {
                b.each(members.count, |row| {
                    let (values, addresses) = (half.part(0, 8), addresses(row));
                    self.apply(b, [values, others], addresses);
                    values.flush(addresses[0]);
                });
            }
            for parity in 0..2 {
                b.when(members.count.at_least(parity + 1), || {
                    half.fetch(halves_at + (parity * half.bytes()) as u32);
                    result.quantise(parity, &|row, at| self.within_width(b, half.at(8 * row + at), start, at));
                });
            }
            result.write(RESULT, group * self.blocks() + block, index);
            piece.increase(self.layer.shares);
            piece.less(end)
        };
        b.when(piece.less(end), || b.repeat(one_piece));
    }
}
