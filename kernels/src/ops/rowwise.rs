//! Norms and elementwise expressions, each with the option of quantising its result. For one row, an item is 256 values.
//! For many, it is a core's share of the pieces, each of which is 256 values of an octet of rows.

mod after_norm;
mod shortcut;

use std::mem::offset_of;
use std::ops::Range;

use vttc_ir::elementwise::{self, Arithmetic, Binary};
use vttc_ir::{Precision, Rowwise as Kind};
use vttc_plan::activations::{Activations, OCTET};
use vttc_plan::lane::Shortcut;
use vttc_plan::mailbox::Row;
use vttc_plan::tile::TILE_COLUMNS;

pub use self::after_norm::{AfterNorm, PLANE};
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};
use crate::ops::common::ahead::{self, Ahead};
use crate::ops::common::limits;
use crate::ops::common::plane::{self, Plane};
use crate::ops::common::quantise::{self, Octet, digits};
use crate::{Items, Kernel, Name, Operand, RESULT, Records, RowSet, X};

/// The op's second operand: a norm's vector, or the `x1` of an expression.
pub const SECOND: Name = Name("second");
/// What a norm multiplies each row by, if [`NormFactor`] has worked that out.
pub const FACTORS: Name = Name("factors");

/// A row's factor is repeated up to the NoC's unit of alignment.
const FACTOR_BYTES: u32 = 16;
/// A longer expression takes too much code to have a copy for each row of an octet.
const MOST_UNROLLED_PRIMITIVES: usize = 16;
const MAX_NORM: usize = 32768;
/// Values of a row that a norm holds in Dst at a time.
const NORM_RUN: usize = 3072;

#[derive(Clone, Debug, PartialEq)]
pub struct Rowwise {
    pub kind: Kind,
    pub width: usize,
    pub quantise: Option<Precision>,
    pub tokens: u32,
    /// The second operand has one row for all tokens.
    pub vector: bool,
    /// Row n of the result comes from the nth row of this set.
    pub row_set: RowSet,
    pub cores: u32,
}

/// Where a piece has its parts in scratch memory. In the first three, the even rows come before the odd ones.
mod part {
    pub const X: u32 = 0;
    pub const SECOND: u32 = 8192;
    pub const RESULT: u32 = 2 * 8192;
    pub const FACTORS: u32 = 3 * 8192;
    pub const END: u32 = FACTORS + 128;
    /// The even rows of a part, or the odd ones.
    pub const HALF_BYTES: u32 = 4096;
}

/// Those of a piece's even rows, or of its odd ones.
fn fetch_factors<'b>(b: &'b Builder, factors: Cells<'b>, [parity, at]: [Scalar<'b>; 2]) {
    for (token, factor) in (0u32..).zip(factors.iter()) {
        factor.set(b.splat(b.load(parity * FACTOR_BYTES + at + (part::FACTORS + 2 * token * FACTOR_BYTES))));
    }
}

/// The factor of each row, for a norm that goes by octets. A piece is a row.
#[derive(Clone, Debug, PartialEq)]
pub struct NormFactor(pub Rowwise);

impl Kernel for Rowwise {
    fn name(&self) -> String {
        "rowwise".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let result = self
            .activations()
            .map_or(Records::plane(self.row_set, self.width), |layout| quantise::records(layout, self.width));
        let source = Records::plane(RowSet::All, self.width);
        let second = if self.vector { Records::vector(self.width) } else { source.clone() };
        let mut operands = vec![Operand::step(), RESULT.written(result), X.read(source)];
        operands.extend(self.has_second().then(|| SECOND.read(second)));
        operands.extend(self.needs_factors().then(|| FACTORS.read(self.factors())));
        operands
    }

    fn items(&self) -> Items {
        if self.goes_by_octets() {
            ahead::items(self.blocks() * self.tokens.div_ceil(OCTET), self.cores)
        } else {
            Items::per_row(self.row_set, self.blocks() as usize)
        }
    }

    fn limits(&self) -> Result<(), String> {
        limits::whole_vectors(self.width)?;
        if self.is_norm() { limits::at_most(self.width, "values", MAX_NORM) } else { Ok(()) }
    }

    fn define(&self, b: &Builder) {
        b.offer(Shortcut::Rowwise(self.shortcut(b)));
        if self.goes_by_octets() { self.octets(b) } else { self.lone_row(b) }
    }

    fn is_pumped(&self) -> bool {
        self.activations().is_some_and(|layout| quantise::is_pumped(layout, self.width))
    }
}

impl Kernel for NormFactor {
    fn name(&self) -> String {
        "norm factor".into()
    }

    fn operands(&self) -> Vec<Operand> {
        vec![Operand::step(), FACTORS.written(self.0.factors()), X.read(Records::plane(RowSet::All, self.0.width))]
    }

    fn items(&self) -> Items {
        ahead::items(self.0.tokens, self.0.cores)
    }

    fn define(&self, b: &Builder) {
        let (norm, factor) = (&self.0, b.cells(2));
        let row_bytes = norm.row_bytes();
        let ahead = Ahead {
            items: self.items(),
            pieces: b.row_count(norm.row_set),
            bytes: row_bytes + factor.bytes(),
            read_constants: &|_, _| {},
            read: &|row, at| {
                // The NoC sets the pace, and an errand takes the other one.
                let (source, half) = (norm.source(b, row), norm.blocks() / 2);
                (half > 0).then(|| b.errand(|| norm.read_blocks(b, source, 0..half, at)));
                norm.read_blocks(b, source, half..norm.blocks(), at);
            },
            work: &|row, at| {
                factor.fill(norm.factor(b, at));
                factor.flush(at + row_bytes);
                b.wait();
                let (octet, index) = row.split(OCTET);
                b.write(FACTORS, octet, index * FACTOR_BYTES, FACTOR_BYTES, at + row_bytes);
            },
        };
        ahead.define_without_errands(b);
    }
}

impl Rowwise {
    fn goes_by_octets(&self) -> bool {
        self.tokens > 1
    }

    pub(super) fn activations(&self) -> Option<Activations> {
        self.quantise.map(|precision| Activations { tokens: self.tokens, digits: digits(precision) })
    }

    pub fn needs_factors(&self) -> bool {
        self.goes_by_octets() && self.is_norm()
    }

    fn is_norm(&self) -> bool {
        matches!(self.kind, Kind::RmsNorm { .. })
    }

    fn is_copy(&self) -> bool {
        self.kind == Kind::Elementwise(elementwise::X)
    }

    fn has_second(&self) -> bool {
        match &self.kind {
            Kind::RmsNorm { .. } => true,
            Kind::Elementwise(expression) => expression.reads(1),
        }
    }

    pub(super) fn blocks(&self) -> u32 {
        self.width.div_ceil(TILE_COLUMNS) as u32
    }

    fn factors(&self) -> Records {
        Records::list((OCTET * FACTOR_BYTES) as usize, self.tokens.div_ceil(OCTET) as usize)
    }

    fn planes(&self) -> [Plane; 3] {
        [RESULT, X, SECOND].map(|operand| Plane { operand, width: self.width })
    }

    /// The row of the operands that a row of the result comes from.
    fn source<'b>(&self, b: &'b Builder, row: Scalar<'b>) -> Scalar<'b> {
        if self.row_set == RowSet::Sampled { b.row_field(row, offset_of!(Row, sampled_row)) } else { row }
    }

    fn row_bytes(&self) -> usize {
        1024 * self.blocks() as usize
    }

    /// Starts reading some of a row of x, whose first block would go to `to`.
    fn read_blocks<'b>(&self, b: &'b Builder, source: Scalar<'b>, blocks: Range<u32>, to: Scalar<'b>) {
        let (first, to) = (source * self.blocks() + blocks.start, to + 1024 * blocks.start);
        b.each(blocks.len(), |block| b.read(X, first + block, 0u32, 1024u32, (block << 10) + to));
    }

    fn lone_row(&self, b: &Builder) {
        let (row, block) = b.item().split(self.blocks());
        let ([result, first, second], start) = (self.planes(), block * TILE_COLUMNS);
        let second_at = b.scratch(1024);
        if self.vector {
            second.read(b, 0u32, start, TILE_COLUMNS, second_at);
        }
        let (values, others, source) = (b.cells(8), b.cells(8), self.source(b, row));
        b.await_inputs();
        let first_at = b.scratch(if self.is_norm() { self.row_bytes() } else { 1024 }).scalar(b);
        if self.is_norm() {
            self.read_blocks(b, source, 0..self.blocks(), first_at);
        } else {
            first.read(b, source, start, TILE_COLUMNS, first_at);
        }
        if !self.vector && self.has_second() {
            second.read(b, source, start, TILE_COLUMNS, second_at);
        }
        b.wait();
        values.fetch(block * if self.is_norm() { 1024u32 } else { 0 } + first_at);
        if self.has_second() {
            others.fetch(second_at);
        }
        let factor = self.is_norm().then(|| self.factor(b, first_at));
        self.apply_to_all(b, values, others, factor);
        for (index, value) in values.iter().enumerate().filter(|&(index, _)| self.may_be_padding(index)) {
            value.set(self.without_padding(b, value, start, index));
        }
        match self.quantise {
            Some(precision) => quantise::lone_token(b, values, precision, RESULT, block),
            None => {
                let staged = b.scratch(1024);
                values.flush(staged);
                result.write(b, row, start, TILE_COLUMNS, staged);
            }
        }
        b.wait();
    }

    /// Runs `body` for each of a piece's rows, with the piece's block and the row's place in a part.
    fn each_row<'b>(&self, b: &'b Builder, piece: Scalar<'b>, body: impl FnOnce([Scalar<'b>; 3])) {
        let (octet, block) = piece.split(self.blocks());
        let first = octet * OCTET;
        b.each((b.row_count(self.row_set) - first).min(OCTET), |index| {
            body([first + index, block, (index << 12 | index << 9) & 0x1C00u32]);
        });
    }

    fn pieces<'b>(&self, b: &'b Builder) -> Scalar<'b> {
        b.row_count(self.row_set).div_ceil(OCTET) * self.blocks()
    }

    fn read_vector<'b>(&self, b: &'b Builder, [piece, at]: [Scalar<'b>; 2]) {
        if self.vector {
            b.read(SECOND, piece.split(self.blocks()).1, 0u32, 1024u32, at + part::SECOND);
        }
    }

    fn read_piece<'b>(&self, b: &'b Builder, [piece, at]: [Scalar<'b>; 2]) {
        self.each_row(b, piece, |[row, block, place]| {
            let (record, to) = (self.source(b, row) * self.blocks() + block, at + place);
            b.read(X, record, 0u32, 1024u32, to + part::X);
            if !self.vector && self.has_second() {
                b.read(SECOND, record, 0u32, 1024u32, to + part::SECOND);
            }
        });
        if self.is_norm() {
            b.read(FACTORS, piece / self.blocks(), 0u32, OCTET * FACTOR_BYTES, at + part::FACTORS);
        }
    }

    /// Of a plane. The NoC sets the pace here, and errands take only one of the two.
    fn write_piece<'b>(&self, b: &'b Builder, [piece, at]: [Scalar<'b>; 2]) {
        b.wait();
        self.each_row(b, piece, |[row, block, place]| {
            b.write(RESULT, row * self.blocks() + block, 0u32, 1024u32, at + place + part::RESULT);
        });
    }

    fn octets(&self, b: &Builder) {
        let ([half, others], factors) = (
            [32, if self.vector { 8 } else { 32 }].map(|count| b.cells(count)),
            b.cells(if self.is_norm() { 4 } else { 0 }),
        );
        let ahead = Ahead {
            items: self.items(),
            pieces: self.pieces(b),
            bytes: part::END as usize,
            read_constants: &|piece, at| self.read_vector(b, [piece, at]),
            read: &|piece, at| self.read_piece(b, [piece, at]),
            work: &|piece, at| self.piece(b, [piece, at], [half, others, factors]),
        };
        ahead.define(b);
    }

    fn piece<'b>(&self, b: &'b Builder, [piece, at]: [Scalar<'b>; 2], [half, others, factors]: [Cells<'b>; 3]) {
        let (octet, block) = piece.split(self.blocks());
        if self.vector {
            others.fetch(at + part::SECOND);
        }
        let fetch = |parity: Scalar<'b>| {
            fetch_factors(b, factors, [parity, at]);
            let from = parity * part::HALF_BYTES + at;
            half.fetch(from + part::X);
            if !self.vector && self.has_second() {
                others.fetch(from + part::SECOND);
            }
        };
        let others_of = |token: usize| if self.vector { others } else { others.part(8 * token, 8) };
        let apply = || {
            (0..4).for_each(|token| {
                self.apply_to_all(b, half.part(8 * token, 8), others_of(token), factors.iter().nth(token))
            })
        };
        let is_long = matches!(&self.kind, Kind::Elementwise(it) if it.primitives() > MOST_UNROLLED_PRIMITIVES);
        if is_long || self.quantise.is_none() {
            b.each(2u32, |parity| {
                fetch(parity);
                apply();
                half.flush(parity * part::HALF_BYTES + at + part::RESULT);
            });
        }
        let Some(precision) = self.quantise else {
            return self.write_piece(b, [piece, at]);
        };

        let result = Octet::new(b, self.tokens, precision);
        for parity in 0..2 {
            if is_long {
                half.fetch(at + (part::RESULT + parity * part::HALF_BYTES));
            } else {
                fetch(parity.scalar(b));
            }
            if !is_long && !self.is_norm() {
                apply();
            }
            result.quantise(parity as usize, &|token, index| {
                let value = half.at(8 * token + index);
                let value = if self.is_norm() { value * factors.at(token) * others.at(index) } else { value };
                if self.may_be_padding(index) {
                    self.without_padding(b, value, block * TILE_COLUMNS, index)
                } else {
                    value
                }
            });
        }
        b.wait();
        result.write(RESULT, block, octet);
    }

    /// Replaces eight `values` by their results.
    pub(super) fn apply_to_all<'b>(
        &self,
        b: &'b Builder,
        values: Cells<'b>,
        others: Cells<'b>,
        factor: Option<Vector<'b>>,
    ) {
        for first in (0..8).step_by(2).filter(|_| !self.is_copy()) {
            let [values, others] = [values, others].map(|cells| [cells.at(first), cells.at(first + 1)]);
            let results = match &self.kind {
                Kind::Elementwise(expression) => expression.evaluate(&Pairs(b), &[values, others]),
                Kind::RmsNorm { .. } => {
                    let scaled = values.map(|value| value * factor.expect("a norm has a factor"));
                    Pairs(b).binary(Binary::Mul, scaled, others)
                }
            };
            values.into_iter().zip(results).for_each(|(value, result)| value.set(result));
        }
    }

    /// Whether this one of a record's eight vectors reaches beyond the width in the last record.
    fn may_be_padding(&self, index: usize) -> bool {
        (1..64 * (index / 2 + 1)).contains(&(self.width % TILE_COLUMNS))
    }

    /// For one of the eight vectors from column `start` on. The last record's padding may hold anything.
    fn without_padding<'b>(&self, b: &'b Builder, value: Vector<'b>, start: Scalar<'b>, index: usize) -> Vector<'b> {
        let first = 64 * (index / 2);
        b.splat(b.variable(self.width) - start).greater(b.word_index().int_add(first as u32)) & value
    }

    /// What a norm multiplies the row at this address by.
    fn factor<'b>(&self, b: &'b Builder, row_at: Scalar<'b>) -> Vector<'b> {
        let Kind::RmsNorm { epsilon } = self.kind else { unreachable!("only a norm has a factor") };
        plane::norm_factor(self.sum_of_squares(b, row_at), self.width, epsilon)
    }

    fn sum_of_squares<'b>(&self, b: &'b Builder, row_at: Scalar<'b>) -> Vector<'b> {
        let run = b.cells(plane::cells_for(self.width.min(NORM_RUN)));
        let mut sums = [None; 2];
        for done in (0..self.width).step_by(NORM_RUN) {
            let length = (self.width - done).min(NORM_RUN);
            let run = run.part(0, plane::cells_for(length));
            plane::fetch_values(run, row_at + 4 * done as u32, length);
            plane::add_squares(&mut sums, run);
        }
        plane::total(sums)
    }
}

/// Expressions are computed on two vectors at a time, so that the SFPU works on one while the other's result is due.
pub(super) struct Pairs<'b>(pub &'b Builder);

impl<'b> Arithmetic for Pairs<'b> {
    type Value = [Vector<'b>; 2];

    fn constant(&self, value: f32) -> Self::Value {
        [self.0.constant(value); 2]
    }

    fn binary(&self, op: Binary, left: Self::Value, right: Self::Value) -> Self::Value {
        [0, 1].map(|at| match op {
            Binary::Add => left[at] + right[at],
            Binary::Mul => left[at] * right[at],
            Binary::Min => left[at].min(right[at]),
            Binary::Max => left[at].max(right[at]),
        })
    }

    fn sigmoid(&self, x: Self::Value) -> Self::Value {
        Vector::sigmoids(x)
    }
}
