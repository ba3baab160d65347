//! The one product kernel for every block format. An item is a band of 32 rows, which comes through the ring.
//!
//! The matrix unit gives the exact integer sum S of each span's weights times activations, and the sum B of its
//! activations alone. Each half of a tile then adds up `S * scale`, and `B * minimum`, span by span, in f32. The host's
//! twin in the runtime follows the same order, so one token or eight, card or host, the bits agree.

mod digits;
mod logic;
pub mod scales;
mod stage;

use vttc_ir::Encoding;
use vttc_plan::tile::{self, DIGIT_BYTES, Format, TILE_COLUMNS};
use vttc_plan::{Addend, Product};

use self::digits::PrePass;
use self::stage::Stage;
use crate::builder::{Builder, IntoScalar, Scalar, Step};

const X: u8 = 2;
const RESULT: u8 = 3;
const ADDEND: u8 = 4;

fn format(product: &Product) -> &'static Format {
    Format::by_id(product.format).expect("a registered format")
}

fn tail(product: &Product) -> usize {
    product.columns as usize % TILE_COLUMNS
}

/// Tells apart the products that need routines of their own.
pub fn name(product: &Product) -> String {
    let encoding = Encoding::from_id(product.format).map_or("?", Encoding::name);
    let Product { tokens, digits, samples, addend, by_tile, .. } = product;
    let tail = tail(product);
    format!(
        "{encoding} product tokens={tokens} digits={digits} tail={tail} samples={samples} addend={addend:?} by_tile={by_tile}"
    )
}

/// The whole tiles in a band, the records in a row of the result, and the bands.
pub fn arguments(product: &Product, items: u32) -> Vec<u32> {
    let tiles = product.columns / TILE_COLUMNS as u32;
    [tiles, product.row_records].into_iter().chain(product.by_tile.then(|| items / tiles)).collect()
}

pub fn record(b: &Builder, product: &Product, safe: bool) {
    let (format, tokens) = (format(product), product.tokens as usize);
    let argument = |index: u8| b.yielding(|to| Step::Argument { to, index });
    let first_argument = if product.addend == Addend::None { ADDEND } else { ADDEND + 1 };
    let stage = Stage::new(b, format, product);
    let pre_pass = PrePass { builder: b, slots: stage.work, scratch: b.scratch(digits::SCRATCH_BYTES), safe };
    // Each token has two slots, of which only the first two rows count.
    let (results, addends) = (b.scratch(256 * tokens), b.scratch(256 * tokens));

    b.await_inputs();
    let record_bytes = tile::activation_record_bytes(product.tokens, product.digits);
    let (place, activations, tiles) = if product.by_tile {
        let (band, tile) = b.item().split(argument(first_argument));
        (tile * argument(first_argument + 2) + band, tile * record_bytes + argument(X), 1u32.scalar(b))
    } else {
        (b.item(), argument(X), argument(first_argument))
    };
    let (record, offset) = (place / 8u32, place % 8u32 * 128u32);
    let row_records = argument(first_argument + 1);
    let rows = if tokens == 1 { 1u32.scalar(b) } else { b.row_count(product.samples) };
    if product.addend != Addend::None {
        let stride = row_records * u32::from(product.addend == Addend::Plane);
        b.each(rows, |row| b.read(ADDEND, row * stride + record, offset, 128u32, row * 256u32 + addends));
    }

    stage.totals.fill(0.0);
    let one_tile = |columns: usize| {
        let bytes = format.tile_bytes(columns) as u32;
        let tile: Scalar = b.yielding(|to| Step::TakeTile { to, bytes });
        let digits = pre_pass.record(format, tile, columns);
        stage.record(&digits, tile, activations, activations + DIGIT_BYTES * product.digits, columns);
        b.step(Step::ReleaseTile { bytes });
    };
    b.each(tiles, |_| {
        one_tile(TILE_COLUMNS);
        activations.increase(record_bytes);
    });
    if tail(product) > 0 {
        one_tile(tail(product));
    }

    // This also frees the results of the band before.
    b.wait();
    let (out, extra) = (stage.work.part(0, 2 * tokens), stage.work.part(16, 2 * tokens));
    stage.arrange_by_token(out);
    if product.addend != Addend::None {
        extra.fetch(addends);
        out.iter().zip(extra.iter()).for_each(|(out, extra)| out.set(out + extra));
    }
    out.flush(results);
    b.each(rows, |row| b.write(RESULT, row * row_records + record, offset, 128u32, row * 256u32 + results));
}
