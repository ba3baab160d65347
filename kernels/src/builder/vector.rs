//! Vectors of 32 lanes, and the cells that keep them.

use vttc_plan::lane::functions::Lanes;
use vttc_plan::lane::{CELLS, DigitShape, FIRST_CONSTANT, Inst, Packing, V, VECTORS, VectorOp, functions};

use super::{Builder, IntoScalar, intern};

/// A temporary, a constant, or whatever a cell holds when the vector is used.
#[derive(Clone, Copy)]
pub struct Vector<'b> {
    builder: &'b Builder,
    id: V,
}

/// An `f32` stands for that number in every lane, and a `u32` for those bits.
pub trait IntoVector<'b> {
    fn vector(self, builder: &'b Builder) -> Vector<'b>;
}

impl<'b> IntoVector<'b> for Vector<'b> {
    fn vector(self, _: &'b Builder) -> Vector<'b> {
        self
    }
}

impl<'b> IntoVector<'b> for f32 {
    fn vector(self, builder: &'b Builder) -> Vector<'b> {
        self.to_bits().vector(builder)
    }
}

impl<'b> IntoVector<'b> for u32 {
    fn vector(self, builder: &'b Builder) -> Vector<'b> {
        let program = &mut builder.0.borrow_mut().program;
        let (index, most) = (intern(&mut program.vectors, self), VECTORS as u16 - FIRST_CONSTANT);
        assert!(index < most, "{} has more than {most} vector constants; fetch some from memory", program.name);
        Vector { builder, id: V(FIRST_CONSTANT + index) }
    }
}

impl Builder {
    pub fn constant<'b>(&'b self, value: impl IntoVector<'b>) -> Vector<'b> {
        value.vector(self)
    }

    pub fn splat<'b>(&'b self, value: impl IntoScalar<'b>) -> Vector<'b> {
        let value = value.scalar(self);
        if let Some(word) = value.known() {
            return word.vector(self);
        }
        let id = self.temporary();
        self.emit(Inst::Splat { to: id, value: value.operand(self) });
        Vector { builder: self, id }
    }

    /// Each lane's place among the 64 words of a pair of vectors, for the even one: 0, 2, 4 and so on.
    pub fn word_index(&self) -> Vector<'_> {
        self.constant(0u32).unary(VectorOp::LaneIndex)
    }

    pub fn transpose<'b>(&'b self, from: [Vector<'b>; 4]) -> [Vector<'b>; 4] {
        let to = [(); 4].map(|()| self.temporary());
        self.emit(Inst::Transpose { to, from: from.map(|vector| vector.id) });
        to.map(|id| Vector { builder: self, id })
    }

    /// A vector of the first row of each of these.
    pub fn stack<'b>(&'b self, rows: [Vector<'b>; 4]) -> Vector<'b> {
        self.transpose(rows)[0]
    }
}

/// Lets a program use the functions that it shares with a host's twin.
impl<'b> Lanes for &'b Builder {
    type Value = Vector<'b>;

    fn word(&mut self, bits: u32) -> Vector<'b> {
        bits.vector(self)
    }

    fn ternary(&mut self, op: VectorOp, a: Vector<'b>, b: Vector<'b>, c: Vector<'b>) -> Vector<'b> {
        a.ternary(op, b, c)
    }
}

impl<'b> Vector<'b> {
    fn ternary(self, op: VectorOp, b: impl IntoVector<'b>, c: impl IntoVector<'b>) -> Vector<'b> {
        let builder = self.builder;
        let (to, b, c) = (builder.temporary(), b.vector(builder).id, c.vector(builder).id);
        builder.emit(Inst::Vector { op, to, a: self.id, b, c });
        Vector { builder, id: to }
    }

    fn binary(self, op: VectorOp, other: impl IntoVector<'b>) -> Vector<'b> {
        self.ternary(op, other, self)
    }

    fn unary(self, op: VectorOp) -> Vector<'b> {
        self.ternary(op, self, self)
    }

    pub fn set(self, value: impl IntoVector<'b>) {
        assert!(self.id.0 < CELLS, "only a cell can be set");
        let from = value.vector(self.builder).id;
        self.builder.emit(Inst::Vector { op: VectorOp::Copy, to: self.id, a: from, b: from, c: from });
    }

    pub fn mul_add(self, factor: impl IntoVector<'b>, addend: impl IntoVector<'b>) -> Vector<'b> {
        self.ternary(VectorOp::MulAdd, factor, addend)
    }

    /// Only for a product that f32 holds exactly, unless the program has a twin of its own that rounds once.
    pub fn exact_mul_add(self, factor: impl IntoVector<'b>, addend: impl IntoVector<'b>) -> Vector<'b> {
        self.ternary(VectorOp::ExactMulAdd, factor, addend)
    }

    /// The next partial sum of products.
    pub fn times_onto(self, factor: Vector<'b>, sum: Option<Vector<'b>>) -> Option<Vector<'b>> {
        Some(sum.map_or_else(|| self * factor, |sum| self.mul_add(factor, sum)))
    }

    pub fn min(self, other: impl IntoVector<'b>) -> Vector<'b> {
        self.binary(VectorOp::Min, other)
    }

    pub fn max(self, other: impl IntoVector<'b>) -> Vector<'b> {
        self.binary(VectorOp::Max, other)
    }

    /// All ones where it holds. It orders floats, and integers that are not negative.
    pub fn greater(self, other: impl IntoVector<'b>) -> Vector<'b> {
        self.binary(VectorOp::Greater, other)
    }

    /// Takes `then` where this mask is set.
    pub fn select(self, then: Vector<'b>, otherwise: impl IntoVector<'b> + Copy) -> Vector<'b> {
        (then ^ otherwise) & self ^ otherwise
    }

    pub fn abs(self) -> Vector<'b> {
        self & 0x7FFF_FFFFu32
    }

    pub fn int_add(self, other: impl IntoVector<'b>) -> Vector<'b> {
        self.binary(VectorOp::IntAdd, other)
    }

    pub fn shift_right_signed(self, bits: u8) -> Vector<'b> {
        self.unary(VectorOp::ShiftRightSigned(bits))
    }

    /// Lane c of each row moves to lane `(c + 1) % 8`.
    pub fn rotate(self) -> Vector<'b> {
        self.unary(VectorOp::Rotate)
    }

    pub fn to_float(self) -> Vector<'b> {
        self.unary(VectorOp::ToFloat)
    }

    pub fn half_to_float(self) -> Vector<'b> {
        self.unary(VectorOp::HalfToFloat)
    }

    pub fn exp(self) -> Vector<'b> {
        self.unary(VectorOp::Exp)
    }

    pub fn reciprocal(self) -> Vector<'b> {
        self.unary(VectorOp::Reciprocal)
    }

    pub fn reciprocal_root(self) -> Vector<'b> {
        self.unary(VectorOp::ReciprocalRoot)
    }

    pub fn row_sum(self) -> Vector<'b> {
        self.unary(VectorOp::RowSum)
    }

    pub fn row_max(self) -> Vector<'b> {
        self.unary(VectorOp::RowMax)
    }

    /// Four vectors, each with one row of this one in all its rows.
    pub fn spread(self) -> [Vector<'b>; 4] {
        self.builder.transpose([self; 4])
    }

    /// Sums the four rows, into all of them.
    pub fn column_sum(self) -> Vector<'b> {
        let [a, b, c, d] = self.spread();
        (a + b) + (c + d)
    }

    pub fn column_max(self) -> Vector<'b> {
        let [a, b, c, d] = self.spread();
        a.max(b).max(c.max(d))
    }

    /// Several at once share their constants, and fill each other's waits.
    pub fn sigmoids<const N: usize>(values: [Vector<'b>; N]) -> [Vector<'b>; N] {
        values.map(|value| value.unary(VectorOp::Sigmoid))
    }

    pub fn silus<const N: usize>(values: [Vector<'b>; N]) -> [Vector<'b>; N] {
        let sigmoids = Vector::sigmoids(values);
        std::array::from_fn(|index| values[index] * sigmoids[index])
    }

    /// Of a positive number.
    pub fn ln(self) -> Vector<'b> {
        functions::ln(&mut { self.builder }, self)
    }

    pub fn softplus(self) -> Vector<'b> {
        functions::softplus(&mut { self.builder }, self)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        impl<'b, T: IntoVector<'b>> std::ops::$name<T> for Vector<'b> {
            type Output = Vector<'b>;

            fn $method(self, other: T) -> Vector<'b> {
                self.binary(VectorOp::$op, other)
            }
        }
    )*};
}
operators!(Add add Add, Sub sub Sub, Mul mul Mul, BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);

impl<'b> std::ops::Shl<usize> for Vector<'b> {
    type Output = Vector<'b>;

    fn shl(self, bits: usize) -> Vector<'b> {
        if bits == 0 { self } else { self.unary(VectorOp::ShiftLeft(bits as u8)) }
    }
}

impl<'b> std::ops::Shr<usize> for Vector<'b> {
    type Output = Vector<'b>;

    fn shr(self, bits: usize) -> Vector<'b> {
        if bits == 0 { self } else { self.unary(VectorOp::ShiftRight(bits as u8)) }
    }
}

impl<'b> std::ops::Not for Vector<'b> {
    type Output = Vector<'b>;

    fn not(self) -> Vector<'b> {
        self.binary(VectorOp::Xor, u32::MAX)
    }
}

impl<'b> std::ops::Neg for Vector<'b> {
    type Output = Vector<'b>;

    fn neg(self) -> Vector<'b> {
        self.binary(VectorOp::Xor, 1u32 << 31)
    }
}

/// A run of cells. Two cells are four rows of 16 words in memory.
#[derive(Clone, Copy)]
pub struct Cells<'b> {
    builder: &'b Builder,
    first: u16,
    count: usize,
}

impl<'b> Cells<'b> {
    pub(super) fn new(builder: &'b Builder, first: u16, count: usize) -> Cells<'b> {
        Cells { builder, first, count }
    }

    pub fn at(self, index: usize) -> Vector<'b> {
        assert!(index < self.count, "cell {index} of {}", self.count);
        Vector { builder: self.builder, id: V(self.first + index as u16) }
    }

    pub fn iter(self) -> impl Iterator<Item = Vector<'b>> + Clone {
        (0..self.count).map(move |index| self.at(index))
    }

    pub fn part(self, start: usize, count: usize) -> Cells<'b> {
        assert!(start + count <= self.count, "cells {start}+{count} of {}", self.count);
        Cells { builder: self.builder, first: self.first + start as u16, count }
    }

    /// The row of Dst at which they start.
    pub fn row(self) -> u16 {
        2 * self.first
    }

    pub fn bytes(self) -> usize {
        64 * self.rows()
    }

    fn rows(self) -> usize {
        2 * self.count.next_multiple_of(2)
    }

    pub fn fill(self, value: impl IntoVector<'b> + Copy) {
        self.iter().for_each(|cell| cell.set(value));
    }

    pub fn fetch(self, address: impl IntoScalar<'b>) {
        self.fetch_rows(address, self.rows());
    }

    /// Leaves the rows after these as they are.
    pub fn fetch_rows(self, address: impl IntoScalar<'b>, rows: usize) {
        assert!(rows <= self.rows());
        let address = address.operand(self.builder);
        self.builder.emit(Inst::Fetch { cell: V(self.first), rows: rows as u16, address });
    }

    pub fn flush(self, address: impl IntoScalar<'b>) {
        self.flush_as(address, Packing::Words);
    }

    pub fn flush_as(self, address: impl IntoScalar<'b>, packing: Packing) {
        let address = address.operand(self.builder);
        self.builder.emit(Inst::Flush { cell: V(self.first), rows: self.rows() as u16, address, packing });
    }

    /// Sets these cells to the product of two matrices in scratch memory. See [`DigitShape`].
    pub fn digit_product(self, shape: DigitShape, left: impl IntoScalar<'b>, right: impl IntoScalar<'b>) {
        let cell = V(self.first);
        let is_whole = self.count == DigitShape::FACE_CELLS * shape.sum_faces();
        assert!(is_whole && shape.fits_at(cell), "{shape:?} does not fit {} cells from {}", self.count, cell.0);
        let (left, right) = (left.operand(self.builder), right.operand(self.builder));
        self.builder.emit(Inst::DigitProduct { cell, shape, left, right });
    }
}
