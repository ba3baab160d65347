//! Norms and elementwise expressions, each with the option of quantising its result. An item is 256 values of one row, or
//! of an octet of rows if many are quantised.

use std::mem::offset_of;

use vttc_ir::elementwise::{self, Arithmetic, Binary};
use vttc_ir::{Precision, Rowwise as Kind};
use vttc_plan::activations::{Activations, OCTET};
use vttc_plan::mailbox::Row;
use vttc_plan::tile::TILE_COLUMNS;

use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};
use crate::ops::common::limits;
use crate::ops::common::plane::{self, Plane};
use crate::ops::common::quantise::{self, Octet, digits};
use crate::{Items, Kernel, Name, Operand, RESULT, Records, RowSet, Rows, X};

/// The op's second operand: a norm's vector, or the `x1` of an expression.
pub const SECOND: Name = Name("second");
/// What a norm multiplies each row by, if [`NormFactor`] has worked that out.
pub const FACTORS: Name = Name("factors");

/// A row's factor fills two cells.
const FACTOR_BYTES: u32 = 256;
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
}

/// The factor of each row, for a norm that goes by octets. An item is a row.
#[derive(Clone, Debug, PartialEq)]
pub struct NormFactor(pub Rowwise);

impl Kernel for Rowwise {
    fn name(&self) -> String {
        "rowwise".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let result = self.quantise.map_or(Records::plane(self.row_set, self.width), |precision| {
            quantise::records(Activations { tokens: self.tokens, digits: digits(precision) }, self.width)
        });
        let source = Records::plane(RowSet::All, self.width);
        let second = if self.vector { Records::vector(self.width) } else { source.clone() };
        let mut operands = vec![Operand::step(), RESULT.written(result), X.read(source)];
        operands.extend(self.has_second().then(|| SECOND.read(second)));
        operands.extend(self.needs_factors().then(|| FACTORS.read(self.factors())));
        operands
    }

    fn items(&self) -> Items {
        if self.goes_by_octets() {
            Items::per_step((self.blocks() * (self.tokens / OCTET)) as usize)
        } else {
            Items::per_row(self.row_set, self.blocks() as usize)
        }
    }

    fn limits(&self) -> Result<(), String> {
        limits::whole_vectors(self.width)?;
        if self.is_norm() { limits::at_most(self.width, "values", MAX_NORM) } else { Ok(()) }
    }

    fn define(&self, b: &Builder) {
        self.one_item(b);
    }

    fn is_pumped(&self) -> bool {
        self.goes_by_octets()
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
        Items::per_row(self.0.row_set, 1)
    }

    fn define(&self, b: &Builder) {
        let norm = &self.0;
        let (source, factor) = (norm.source(b, b.item()), b.cells(2));
        b.await_inputs();
        let row_at = norm.read_row(b, source);
        b.wait();
        factor.fill(norm.factor(b, row_at));
        factor.flush(row_at);
        b.write(FACTORS, b.item(), 0u32, FACTOR_BYTES, row_at);
        b.wait();
    }
}

impl Rowwise {
    fn goes_by_octets(&self) -> bool {
        self.quantise.is_some() && self.tokens > 1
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

    fn blocks(&self) -> u32 {
        self.width.div_ceil(TILE_COLUMNS) as u32
    }

    fn factors(&self) -> Records {
        Records::new(FACTOR_BYTES as usize, Rows::Of(self.row_set), 1)
    }

    fn planes(&self) -> [Plane; 3] {
        [RESULT, X, SECOND].map(|operand| Plane { operand, width: self.width })
    }

    /// The row of the operands that a row of the result comes from.
    fn source<'b>(&self, b: &'b Builder, row: Scalar<'b>) -> Scalar<'b> {
        if self.row_set == RowSet::Sampled { b.row_field(row, offset_of!(Row, sampled_row)) } else { row }
    }

    /// Starts reading a whole row of x, and returns where to.
    fn read_row<'b>(&self, b: &'b Builder, source: Scalar<'b>) -> u32 {
        let ([_, first, _], at) = (self.planes(), b.scratch(1024 * self.blocks() as usize));
        b.each(self.blocks(), |block| first.read(b, source, block * TILE_COLUMNS, TILE_COLUMNS, block * 1024u32 + at));
        at
    }

    fn one_item(&self, b: &Builder) {
        let (row, block) = b.item().split(self.blocks());
        let ([result, first, second], start) = (self.planes(), block * TILE_COLUMNS);
        let second_at = b.scratch(1024);
        if self.vector {
            second.read(b, 0u32, start, TILE_COLUMNS, second_at);
        }
        if let Some(precision) = self.quantise.filter(|_| self.goes_by_octets()) {
            b.await_inputs();
            self.octet(b, precision, [row, block], second_at);
            return b.wait();
        }

        let (values, others, source) = (b.cells(8), b.cells(8), self.source(b, row));
        b.await_inputs();
        let first_at = if self.is_norm() { self.read_row(b, source) } else { b.scratch(1024) };
        if !self.is_norm() {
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

    fn octet<'b>(&self, b: &'b Builder, precision: Precision, [octet, block]: [Scalar<'b>; 2], vector_at: u32) {
        let ([_, first, second], start, first_row) = (self.planes(), block * TILE_COLUMNS, octet * OCTET);
        let rows = (b.row_count(self.row_set) - first_row).min(OCTET);
        let has_rows = !self.vector && self.has_second();
        // Each token has its values, then its factor. The even tokens come first.
        let each = 8 + 2 * usize::from(self.is_norm());
        let (half, others) = (b.cells(4 * each), b.cells(8));
        let (halves_at, others_at) = (b.scratch(2 * half.bytes()), b.scratch(1024 * OCTET as usize));
        let values_at = |row: Scalar<'b>| (row % 2u32 * 4u32 + row / 2u32) * (128 * each) + halves_at;
        b.when(rows.at_least(1u32), || {
            b.each(rows, |row| {
                let (source, to) = (self.source(b, first_row + row), values_at(row));
                first.read(b, source, start, TILE_COLUMNS, to);
                if has_rows {
                    second.read(b, source, start, TILE_COLUMNS, row * 1024u32 + others_at);
                } else if self.is_norm() {
                    b.read(FACTORS, first_row + row, 0u32, FACTOR_BYTES, to + 1024u32);
                }
            });
            let result = Octet::new(b, Activations { tokens: self.tokens, digits: digits(precision) });
            b.wait();
            if self.vector {
                others.fetch(vector_at);
            }
            // Expressions take too much code to have a copy for each token, as norms do below.
            let has_loop = !self.is_copy() && !self.is_norm();
            b.each(if has_loop { rows } else { 0u32.scalar(b) }, |row| {
                let values = half.part(0, 8);
                values.fetch(values_at(row));
                if has_rows {
                    others.fetch(row * 1024u32 + others_at);
                }
                self.apply_to_all(b, values, others, None);
                values.flush(values_at(row));
            });
            for index in 0..2 {
                half.fetch(halves_at + (index * half.bytes()) as u32);
                result.quantise(index, &|token, at| {
                    let value = half.at(each * token + at);
                    let value = if self.is_norm() { value * half.at(each * token + 8) * others.at(at) } else { value };
                    if self.may_be_padding(at) { self.without_padding(b, value, start, at) } else { value }
                });
            }
            result.write(RESULT, block, octet);
        });
    }

    fn apply_to_all<'b>(&self, b: &'b Builder, values: Cells<'b>, others: Cells<'b>, factor: Option<Vector<'b>>) {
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
    fn factor<'b>(&self, b: &'b Builder, row_at: u32) -> Vector<'b> {
        let Kind::RmsNorm { epsilon } = self.kind else { unreachable!("only a norm has a factor") };
        plane::norm_factor(self.sum_of_squares(b, row_at), self.width, epsilon)
    }

    fn sum_of_squares<'b>(&self, b: &'b Builder, row_at: u32) -> Vector<'b> {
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
struct Pairs<'b>(&'b Builder);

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
