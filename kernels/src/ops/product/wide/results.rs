//! Takes a share's totals to the rows of the result, with the addend if there is one.

use vttc_plan::Addend;
use vttc_plan::activations::PANEL;

use super::{Argument, PATCH_BYTES, Wide, argument};
use crate::RESULT;
use crate::builder::{Builder, Cells, Scalar};
use crate::ops::product::ADDEND;
use crate::ops::product::folding::Folding;

const PATCH_CELLS: usize = PANEL as usize;
/// Of a band's outputs for one token.
const BAND_BYTES: u32 = 128;

pub fn clear<'b>(b: &'b Builder, dst: Cells<'b>, totals: Scalar<'b>, patches: Scalar<'b>) {
    let zeros = dst.part(0, PATCH_CELLS);
    zeros.fill(0.0);
    b.each(patches, |patch| zeros.flush(patch * PATCH_BYTES + totals));
}

struct Writer<'w, 'b> {
    b: &'b Builder,
    wide: &'w Wide,
    dst: Cells<'b>,
    staged: u32,
    addends: u32,
}

/// Requests cost more than the arithmetic here, so two neighbouring bands go together where they can.
pub fn write<'b>(b: &'b Builder, wide: &Wide, dst: Cells<'b>, [start, end, panels, totals]: [Scalar<'b>; 4]) {
    let [staged, addends] = [(); 2].map(|()| b.scratch(2 * PATCH_BYTES as usize));
    let writer = Writer { b, wide, dst, staged, addends };
    b.each(panels, |panel| {
        let patch = b.variable((start + panels - 1u32 - panel) / panels * panels + panel);
        b.when(patch.less(end), || {
            b.repeat(|| {
                let (band, at) = (patch / panels, (patch - start) * PATCH_BYTES + totals);
                let width = b.variable(1u32);
                b.when((patch + panels).less(end), || width.set(((band % 2u32) ^ 1u32) + 1u32));
                b.when(width.equals(1u32), || writer.bands(&[at], band, panel));
                b.when(width.equals(2u32), || writer.bands(&[at, panels * PATCH_BYTES + at], band, panel));
                patch.increase(width * panels);
                patch.less(end)
            })
        });
    });
}

impl<'b> Writer<'_, 'b> {
    /// `patches` are the addresses of the totals of one band, or of two.
    fn bands(&self, patches: &[Scalar<'b>], band: Scalar<'b>, panel: Scalar<'b>) {
        let (b, product, count) = (self.b, &self.wide.product, PATCH_CELLS * patches.len());
        let (fetched, out, bytes) =
            (self.dst.part(0, count), self.dst.part(count, count), BAND_BYTES * patches.len() as u32);
        let (band, first_row) = (band + argument(b, Argument::FirstBand), panel * PANEL);
        let (rows, stride) = ((b.row_count(product.row_set) - first_row).min(PANEL), argument(b, Argument::RowRecords));
        let offset = band % 8u32 * BAND_BYTES;
        let each_row = |stride: Scalar<'b>, buffer: u32, copy: &dyn Fn(Scalar<'b>, Scalar<'b>)| {
            let (record, at, end) =
                (b.variable(first_row * stride + band / 8u32), b.variable(buffer), rows * bytes + buffer);
            b.repeat(|| {
                copy(record, at);
                record.increase(stride);
                at.increase(bytes);
                at.less(end)
            });
        };
        if product.addend != Addend::None {
            let stride = stride * u32::from(product.addend == Addend::Plane);
            each_row(stride, self.addends, &|record, at| b.read(ADDEND, record, offset, bytes, at));
        }
        for (index, &patch) in patches.iter().enumerate() {
            fetched.part(PATCH_CELLS * index, PATCH_CELLS).fetch(patch);
        }
        self.lay_out(fetched, out);
        // This also frees what the last bands staged.
        b.wait();
        if product.addend != Addend::None {
            fetched.fetch(self.addends);
            out.iter().zip(fetched.iter()).for_each(|(out, addend)| out.set(out + addend));
        }
        out.flush(self.staged);
        each_row(stride, self.staged, &|record, at| b.write(RESULT, record, offset, bytes, at));
    }

    /// A patch has its turns' terms in their order, and each octet has its even tokens first. Each token's outputs come
    /// to lie together.
    fn lay_out(&self, fetched: Cells<'b>, out: Cells<'b>) {
        let quads = Folding::of(self.wide.product.format).tokens as usize / 4;
        let vector = |group: usize, quad: usize, parity: usize| {
            let place = (quad / quads * 2 + group % 2) * quads + quad % quads;
            fetched.at(PATCH_CELLS * (group / 2) + 2 * place + parity)
        };
        let groups = 2 * out.iter().count() / PATCH_CELLS;
        for first in (0..PANEL as usize / 4).step_by(4 / groups) {
            let turn =
                |parity| self.b.transpose([0, 1, 2, 3].map(|row| vector(row % groups, first + row / groups, parity)));
            for (parity, vectors) in [0, 1].map(turn).into_iter().enumerate() {
                for (row, vector) in vectors.into_iter().enumerate() {
                    let token = first / 2 * 8 + 2 * row + first % 2;
                    out.at(token * groups / 2 + parity).set(vector);
                }
            }
        }
    }
}
