//! Takes a band's totals to the rows of the result, with the addend if there is one.

use vttc_plan::activations::OCTET;
use vttc_plan::{Addend, Product};

use super::{ADDEND, RESULT};
use crate::builder::{Builder, IntoScalar, Scalar, Slots, Vector};

/// Of a band's outputs for one token.
const BYTES: u32 = 128;

pub struct Rows<'b> {
    b: &'b Builder,
    product: &'b Product,
    /// Those in use.
    pub count: Scalar<'b>,
    /// Of the first row.
    record: Scalar<'b>,
    offset: Scalar<'b>,
    row_records: Scalar<'b>,
    results: u32,
    addends: u32,
}

impl<'b> Rows<'b> {
    /// `band` counts bands from the start of a row.
    pub fn new(b: &'b Builder, product: &'b Product, band: Scalar<'b>, row_records: Scalar<'b>) -> Rows<'b> {
        let count = if product.tokens == 1 { 1u32.scalar(b) } else { b.row_count(product.samples) };
        let [results, addends] = [(); 2].map(|()| b.scratch((BYTES * product.tokens.max(2)) as usize));
        Rows { b, product, count, record: band / 8u32, offset: band % 8u32 * BYTES, row_records, results, addends }
    }

    pub fn read_addends(&self) {
        if self.product.addend != Addend::None {
            let stride = self.row_records * u32::from(self.product.addend == Addend::Plane);
            self.each_row(stride, self.addends, |record, at| self.b.read(ADDEND, record, self.offset, BYTES, at));
        }
    }

    /// `totals` has a quarter in each row.
    pub fn write_one(&self, totals: Vector<'b>, work: Slots<'b>) {
        self.write(work.part(0, 2), work.part(2, 2), |out| {
            let [.., third, fourth] = totals.spread();
            out.at(1).set(self.b.stack([third, fourth, third, fourth]));
            out.at(0).set(totals);
        });
    }

    /// `totals` gives the even or the odd outputs of a group, for four tokens.
    pub fn write_many(&self, totals: &dyn Fn(usize, usize, usize) -> Vector<'b>, work: Slots<'b>) {
        let tokens = self.product.tokens as usize;
        self.write(work.part(0, tokens), work.part(tokens, tokens), |out| {
            for octet in 0..tokens / OCTET as usize {
                let turn = |parity| self.b.transpose([0, 1, 2, 3].map(|row| totals(row % 2, 2 * octet + row / 2, parity)));
                for (parity, pairs) in [0, 1].map(turn).into_iter().enumerate() {
                    (0..4).for_each(|token| out.at(8 * octet + 2 * token + parity).set(pairs[token]));
                }
            }
        });
    }

    fn write(&self, out: Slots<'b>, extra: Slots<'b>, arrange: impl FnOnce(Slots<'b>)) {
        let b = self.b;
        // This also frees the results of the band before.
        b.wait();
        arrange(out);
        if self.product.addend != Addend::None {
            extra.fetch(self.addends);
            out.iter().zip(extra.iter()).for_each(|(out, extra)| out.set(out + extra));
        }
        out.flush(self.results);
        self.each_row(self.row_records, self.results, |record, at| b.write(RESULT, record, self.offset, BYTES, at));
    }

    /// Gives `copy` each row's record, and its place in scratch memory from `first` on.
    fn each_row(&self, stride: Scalar<'b>, first: u32, copy: impl FnOnce(Scalar<'b>, Scalar<'b>)) {
        if self.product.tokens == 1 {
            return copy(self.record, first.scalar(self.b));
        }
        let (record, at, end) = (self.b.variable(self.record), self.b.variable(first), self.count * BYTES + first);
        self.b.repeat(|| {
            copy(record, at);
            record.increase(stride);
            at.increase(BYTES);
            at.less(end)
        });
    }
}
