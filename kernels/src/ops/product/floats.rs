//! The product of F16 or BF16 weights and up to 32 rows. Its weights must be rounded and cut into digits however few the rows are,
//! so each tile takes the steps of a [wide](super::wide) product, with all the rows as one panel.

use vttc_plan::activations::OCTET;

use super::band::{self, argument, own_argument};
use super::rows::Rows;
use super::wide::prepare::Preparer;
use super::{Argument, Product};
use crate::X;
use crate::builder::{Builder, IntoScalar, Scalar, Statement};

/// Fitted to the emulator.
pub fn tile_clocks(rows: u32) -> f64 {
    f64::from(1700 + 150 * rows.div_ceil(OCTET))
}

pub fn define(b: &Builder, product: &Product) {
    let (stored, format) = (product.stored(), product.format);
    let preparer = Preparer::new(b, product);
    let quads = product.tokens.max(OCTET) as usize / 4;
    let totals = preparer.dst.part(0, 4 * quads);
    let totals_at = b.scratch(totals.bytes());
    preparer.begin();
    totals.fill(0.0);
    totals.flush(totals_at);

    let [place, first, count] = band::extent(b, &stored, b.item());
    b.await_inputs();
    let rows = Rows::new(b, &stored, own_argument(b, Argument::RowRecords));
    rows.read_addends(place, rows.all());
    let take = |index: Scalar, columns: usize| {
        // A record of activations serves two tiles.
        let record = index / 2u32 * stored.activations().record_bytes() + argument(b, b.position_of(X));
        if product.tokens > 1 {
            b.add(Statement::Pump);
        }
        band::with_tile(b, &stored, record, columns, |tile| {
            preparer.tile(columns, [tile, totals_at.scalar(b), record, record], [index % 2u32, 1u32.scalar(b)])
        });
    };
    preparer.run(|| {
        b.each(count, |index| take(first + index, format.tile_columns()));
        if !product.columns.is_multiple_of(format.tile_columns()) {
            take(count, product.columns % format.tile_columns());
        }
    });
    preparer.end();

    totals.fetch(totals_at);
    // This also frees the results of the band before.
    b.wait();
    let (work, staged) = (preparer.dst.part(32, 64), Rows::scratch(b, &stored).scalar(b));
    let total = |group: usize, quad: usize, parity: usize| totals.at(2 * (group * quads + quad) + parity);
    match product.tokens {
        1 => rows.lay_out_one(b.stack([0, 1, 2, 3].map(|quarter| total(quarter % 2, 0, quarter / 2))), work, staged),
        _ => rows.lay_out_many(&total, work, staged),
    }
    rows.write(place, rows.all(), staged);
}
