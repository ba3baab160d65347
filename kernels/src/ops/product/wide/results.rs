//! Takes a share's totals to the rows of the result, with the addend if there is one.

use vttc_plan::Addend;
use vttc_plan::activations::PANEL;
use vttc_plan::patches::PATCH_BYTES;

use super::{Argument, Wide, argument};
use crate::RESULT;
use crate::builder::{Builder, Cells, IntoScalar, Scalar};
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

/// Without a plane to add, TRISC0 has time to write so many of a panel's rows itself.
const OWN_ROWS: u32 = 16;

struct Writer<'w, 'b> {
    b: &'b Builder,
    wide: &'w Wide,
    dst: Cells<'b>,
    /// The results leave from these in turn, and `staged` is the next.
    buffers: [u32; 2],
    staged: Scalar<'b>,
    /// Room for 64 biases.
    biases_at: u32,
}

/// Requests cost more than the arithmetic here, so two neighbouring bands go together where they can.
pub fn write<'b>(
    b: &'b Builder,
    wide: &Wide,
    dst: Cells<'b>,
    [start, end, panels, totals]: [Scalar<'b>; 4],
    first_panel: Scalar<'b>,
) {
    let buffers = [(); 2].map(|()| b.scratch(2 * PATCH_BYTES as usize));
    let writer =
        Writer { b, wide, dst, buffers, staged: b.variable(buffers[0]), biases_at: b.scratch(2 * BAND_BYTES as usize) };
    b.each(panels, |panel| {
        let patch = b.variable((start + panels - 1u32 - panel) / panels * panels + panel);
        b.when(patch.less(end), || {
            b.repeat(|| {
                let (band, at) = (patch / panels, (patch - start) * PATCH_BYTES + totals);
                let width = b.variable(1u32);
                b.when((patch + panels).less(end), || width.set(((band % 2u32) ^ 1u32) + 1u32));
                b.when(width.equals(1u32), || writer.bands(&[at], band, first_panel + panel));
                b.when(width.equals(2u32), || {
                    writer.bands(&[at, panels * PATCH_BYTES + at], band, first_panel + panel)
                });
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
        let rows = (b.row_count(product.row_set) - first_row).min(PANEL);
        let (stride, offset) = (argument(b, Argument::RowRecords), band % 8u32 * BAND_BYTES);
        let each_row = |[from, to]: [Scalar<'b>; 2], copy: &dyn Fn([Scalar<'b>; 2])| {
            let record = b.variable((first_row + from) * stride + band / 8u32);
            let [at, end] = [from, to].map(|row| b.variable(row * bytes + self.staged));
            b.when(at.less(end), || {
                b.repeat(|| {
                    copy([record, at]);
                    record.increase(stride);
                    at.increase(bytes);
                    at.less(end)
                })
            });
        };
        let none = 0u32.scalar(b);
        match product.addend {
            Addend::None => {}
            Addend::Plane => each_row([none, rows], &|[record, at]| b.read(ADDEND, record, offset, bytes, at)),
            // A pair of vectors has one token's outputs of two bands, or two tokens' of one.
            Addend::Vector => (0..2 * BAND_BYTES)
                .step_by(bytes as usize)
                .for_each(|done| b.read(ADDEND, band / 8u32, offset, bytes, self.biases_at + done)),
        }
        for (index, &patch) in patches.iter().enumerate() {
            fetched.part(PATCH_CELLS * index, PATCH_CELLS).fetch(patch);
        }
        self.lay_out(fetched, out);
        if product.addend != Addend::None {
            b.wait();
            let (addends, at) = match product.addend {
                Addend::Plane => (fetched, self.staged),
                _ => (fetched.part(0, 2), self.biases_at.scalar(b)),
            };
            addends.fetch(at);
            out.iter().zip(addends.iter().cycle()).for_each(|(out, addend)| out.set(out + addend));
        }
        out.flush(self.staged);
        // This frees the other buffer.
        b.wait();
        let write = |[record, at]: [Scalar<'b>; 2]| b.write(RESULT, record, offset, bytes, at);
        let own = (product.addend != Addend::Plane).then(|| rows.min(OWN_ROWS));
        b.errand(|| each_row([own.unwrap_or(none), rows], &write));
        own.inspect(|&own| each_row([none, own], &write));
        self.staged.set(self.staged ^ (self.buffers[0] ^ self.buffers[1]));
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
