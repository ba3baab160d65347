//! Takes a band's totals to the rows of the result, with the addend if there is one.

use vttc_plan::activations::OCTET;
use vttc_plan::{Addend, Product};

use super::ADDEND;
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};
use crate::{RESULT, RowSet};

/// Of a band's outputs for one token.
const BYTES: u32 = 128;

/// A band is named by its index within a row of the result.
pub struct Rows<'b> {
    b: &'b Builder,
    product: &'b Product,
    /// Those in use.
    pub count: Scalar<'b>,
    row_records: Scalar<'b>,
    addends: Scalar<'b>,
    /// Whether the caller has waited for them.
    has_addends: bool,
    /// How many rows of addends are there. They repeat.
    addend_rows: usize,
}

impl<'b> Rows<'b> {
    pub fn new(b: &'b Builder, product: &'b Product, row_records: Scalar<'b>) -> Rows<'b> {
        let set = if product.rows == RowSet::Sampled.id() { RowSet::Sampled } else { RowSet::All };
        let count = if product.tokens == 1 { 1u32.scalar(b) } else { b.row_count(set) };
        Rows {
            b,
            product,
            count,
            row_records,
            addends: Self::scratch(b, product).scalar(b),
            has_addends: false,
            addend_rows: if product.addend == Addend::Plane { product.tokens.max(2) as usize } else { 2 },
        }
    }

    /// For laying out alone. Any addend is two rows at this address, and the same for all.
    pub fn given(b: &'b Builder, product: &'b Product, count: Scalar<'b>, addends: Scalar<'b>) -> Rows<'b> {
        Rows {
            b,
            product,
            count,
            row_records: product.row_records.scalar(b),
            addends,
            has_addends: true,
            addend_rows: 2,
        }
    }

    /// Room for one band.
    pub fn scratch(b: &Builder, product: &Product) -> u32 {
        b.scratch((BYTES * product.tokens.max(2)) as usize)
    }

    pub fn all(&self) -> [Scalar<'b>; 2] {
        [0u32.scalar(self.b), self.count]
    }

    /// `rows` are the first and the end, as below. There is at least one.
    pub fn read_addends(&self, band: Scalar<'b>, [first, end]: [Scalar<'b>; 2]) {
        let read = |end: Scalar<'b>, stride: Scalar<'b>| {
            self.each_row(band, [first, end], stride, self.addends, |[record, offset, at]| {
                self.b.read(ADDEND, record, offset, BYTES, at)
            })
        };
        match self.product.addend {
            Addend::None => {}
            Addend::Plane => read(end, self.row_records),
            Addend::Vector => {
                self.b.when(first.less(self.addend_rows), || read(end.min(self.addend_rows), 0u32.scalar(self.b)))
            }
        }
    }

    pub fn write(&self, band: Scalar<'b>, rows: [Scalar<'b>; 2], from: Scalar<'b>) {
        self.each_row(band, rows, self.row_records, from, |[record, offset, at]| {
            self.b.write(RESULT, record, offset, BYTES, at)
        });
    }

    /// `totals` has a quarter in each row.
    pub fn lay_out_one(&self, totals: Vector<'b>, work: Cells<'b>, to: Scalar<'b>) {
        let [.., third, fourth] = totals.spread();
        work.at(1).set(self.b.stack([third, fourth, third, fourth]));
        work.at(0).set(totals);
        self.lay_out(work.part(0, 2), work.part(2, 2), to);
    }

    /// `totals` gives the even or the odd outputs of a group, for four tokens.
    pub fn lay_out_many(&self, totals: &dyn Fn(usize, usize, usize) -> Vector<'b>, work: Cells<'b>, to: Scalar<'b>) {
        let tokens = self.product.tokens as usize;
        for octet in 0..tokens / OCTET as usize {
            let turn = |parity| self.b.transpose([0, 1, 2, 3].map(|row| totals(row % 2, 2 * octet + row / 2, parity)));
            for (parity, pairs) in [0, 1].map(turn).into_iter().enumerate() {
                (0..4).for_each(|pair| work.at(8 * octet + 2 * pair + parity).set(pairs[pair]));
            }
        }
        if self.product.addend != Addend::None && !self.has_addends {
            self.b.wait();
        }
        self.lay_out(work.part(0, tokens), work.part(tokens, tokens), to);
    }

    fn lay_out(&self, out: Cells<'b>, extra: Cells<'b>, to: Scalar<'b>) {
        if self.product.addend != Addend::None {
            let extra = extra.part(0, self.addend_rows);
            extra.fetch(self.addends);
            out.iter().zip(extra.iter().cycle()).for_each(|(out, extra)| out.set(out + extra));
        }
        out.flush(to);
    }

    /// Gives `copy` each row's record, its offset, and its place in a `buffer` of scratch memory.
    fn each_row(
        &self,
        band: Scalar<'b>,
        [first, end]: [Scalar<'b>; 2],
        stride: Scalar<'b>,
        buffer: Scalar<'b>,
        copy: impl FnOnce([Scalar<'b>; 3]),
    ) {
        let (record, offset) = (band / 8u32 + first * stride, band % 8u32 * BYTES);
        if self.product.tokens == 1 {
            return copy([record, offset, buffer]);
        }
        let (at, end) = (self.b.variable(first * BYTES + buffer), end * BYTES + buffer);
        self.b.repeat(|| {
            copy([record, offset, at]);
            record.increase(stride);
            at.increase(BYTES);
            at.less(end)
        });
    }
}
