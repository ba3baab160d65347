//! Reading and writing f32 planes, and the reductions that several programs share.

use vttc_plan::tile::TILE_COLUMNS;

use crate::Name;
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};

/// An operand with rows of `width` values, in records of 256.
#[derive(Clone, Copy)]
pub struct Plane {
    pub operand: Name,
    pub width: usize,
}

impl Plane {
    pub fn records(self) -> usize {
        self.width.div_ceil(TILE_COLUMNS)
    }

    /// Calls `copy` with the record, the offset, the bytes and the bytes so far, for each piece of a run of values.
    /// The largest power of two that divides `unit` must divide the run's start and its length.
    fn pieces<'b>(
        self,
        row: Scalar<'b>,
        start: Scalar<'b>,
        [unit, length]: [usize; 2],
        copy: impl Fn([Scalar<'b>; 2], usize, usize),
    ) {
        let piece = (1 << unit.trailing_zeros()).min(TILE_COLUMNS);
        for done in (0..length).step_by(piece) {
            let (record, column) = (start + done).split(TILE_COLUMNS);
            copy([row * self.records() + record, column * 4u32], 4 * piece, 4 * done);
        }
    }

    /// The run starts at a multiple of its length.
    pub fn read<'b>(
        self,
        b: &'b Builder,
        row: impl IntoScalar<'b>,
        start: impl IntoScalar<'b>,
        length: usize,
        to: impl IntoScalar<'b>,
    ) {
        let to = to.scalar(b);
        self.read_from_multiple(b, [row.scalar(b), start.scalar(b)], length, length, to);
    }

    /// As `read`, for a start that is a multiple only of `unit`, and not of the length.
    pub fn read_from_multiple<'b>(
        self,
        b: &'b Builder,
        [row, start]: [Scalar<'b>; 2],
        unit: usize,
        length: usize,
        to: impl IntoScalar<'b>,
    ) {
        let to = to.scalar(b);
        self.pieces(row, start, [unit, length], |[record, offset], bytes, done| {
            b.read(self.operand, record, offset, bytes, to + done);
        });
    }

    pub fn write<'b>(
        self,
        b: &'b Builder,
        row: Scalar<'b>,
        start: Scalar<'b>,
        length: usize,
        from: impl IntoScalar<'b>,
    ) {
        let from = from.scalar(b);
        self.pieces(row, start, [length; 2], |[record, offset], bytes, done| {
            b.write(self.operand, record, offset, bytes, from + done);
        });
    }

    /// The reverse of [`Plane::read_from_multiple`].
    pub fn write_to_multiple<'b>(
        self,
        b: &'b Builder,
        [row, start]: [Scalar<'b>; 2],
        unit: usize,
        length: usize,
        from: Scalar<'b>,
    ) {
        self.pieces(row, start, [unit, length], |[record, offset], bytes, done| {
            b.write(self.operand, record, offset, bytes, from + done);
        });
    }
}

/// Cells for `length` values. They come in pairs, of 64 values.
pub fn cells_for(length: usize) -> usize {
    2 * length.div_ceil(64)
}

/// Fetches `length` values, with zeros in any rows after them.
pub fn fetch_values<'b>(cells: Cells<'b>, address: impl IntoScalar<'b>, length: usize) {
    if !length.is_multiple_of(64) {
        cells.part(cells_for(length) - 2, 2).fill(0.0);
    }
    cells.fetch_rows(address, length.div_ceil(16));
}

/// Adds up squares lane by lane, in two chains so that the SFPU need not wait for its last result.
pub fn add_squares<'b>(sums: &mut [Option<Vector<'b>>; 2], values: Cells<'b>) {
    for (index, value) in values.iter().enumerate() {
        sums[index % 2] = value.times_onto(value, sums[index % 2]);
    }
}

/// The sum of all lanes of both chains, in every lane.
pub fn total(sums: [Option<Vector<'_>>; 2]) -> Vector<'_> {
    sums.into_iter().flatten().reduce(|a, b| a + b).expect("something to add").column_sum().row_sum()
}

pub fn sum_of_squares(values: Cells<'_>) -> Vector<'_> {
    let mut sums = [None; 2];
    add_squares(&mut sums, values);
    total(sums)
}

/// What an RMS norm multiplies `length` values by.
pub fn norm_factor(sum_of_squares: Vector<'_>, length: usize, epsilon: f32) -> Vector<'_> {
    sum_of_squares.mul_add(1.0 / length as f32, epsilon).max(f32::MIN_POSITIVE).reciprocal_root()
}

/// Gives each row of 16 values two cells to itself, as its even and odd values in all four rows.
pub fn spread_rows<'b>(from: Cells<'b>, to: Cells<'b>) {
    let count = to.iter().count();
    for run in 0..count.div_ceil(8) {
        let spread = [0, 1].map(|parity| from.at(2 * run + parity).spread());
        for index in 0..(count - 8 * run).min(8) {
            to.at(8 * run + index).set(spread[index % 2][index / 2]);
        }
    }
}

/// The reverse of [`spread_rows`] for the even and the odd vector of any four rows. Rows that do not exist are zero.
pub fn stack_rows<'b>(b: &'b Builder, spread: Cells<'b>, rows: [usize; 4]) -> [Vector<'b>; 2] {
    let vector = |index: usize| if index < spread.iter().count() { spread.at(index) } else { b.constant(0.0) };
    [0, 1].map(|parity| b.stack(rows.map(|row| vector(2 * row + parity))))
}
