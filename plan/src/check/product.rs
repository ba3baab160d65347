//! Rules about products. Their code is not a lane program, so what it touches is worked out here.

use super::commands::MAX_ITEMS;
use super::{require, touches};
use crate::activations::MAX_TOKENS;
use crate::tile::{BAND_ROWS, Format, PLANE_RECORD_BYTES, TILE_COLUMNS};
use crate::{Access, Addend, Command, Extent, Home, Manifest, Mode, Product, ProductOperands, Trace, WideProduct};

pub(super) const RECORD_BANDS: u32 = (TILE_COLUMNS / BAND_ROWS) as u32;

/// `None` unless every device has this product's arithmetic. It holds for products of experts too.
pub(super) fn known_format(product: Product) -> Option<&'static Format> {
    let format = Format::by_id(product.format)?;
    let takes_digits =
        if format.is_float() { product.digits == 2 } else { product.digits == 1 || product.tokens <= MAX_TOKENS };
    let has_columns = product.columns > 0 && (product.columns as usize).is_multiple_of(format.column_multiple());
    let has_legs = [1, 2, 4].contains(&product.legs);
    (product.activations().is_known() && takes_digits && has_columns && has_legs).then_some(format)
}

fn format_of(manifest: &Manifest, trace: &Trace, command: &Command, product: Product) -> Option<&'static Format> {
    let rows = manifest.row_set(product.rows).most.min(trace.rows);
    known_format(product).filter(|_| rows <= product.tokens && command.per_row.is_none())
}

/// What a product reads and writes.
struct Touched {
    weights: Extent,
    /// The records in each row of the result.
    records: std::ops::Range<u32>,
    rows: u32,
}

/// Its operands, if they have these extents.
fn operands<'c>(
    manifest: &Manifest,
    command: &'c Command,
    (product, format): (Product, &Format),
    Touched { weights, records, rows }: Touched,
) -> Option<ProductOperands<'c>> {
    let plane = |access: &Access, mode: Mode, rows: u32| {
        let extent = Extent { rows, stride: product.row_records, first: records.start, count: records.len() as u32 };
        touches(manifest, access, mode, PLANE_RECORD_BYTES as usize, extent)
    };
    let (columns, layout) = (product.columns as usize, product.activations());
    let band_bytes = format.band_bytes(if product.by_tile { format.tile_columns() } else { columns });
    let x = Extent::leading(layout.records(columns) as u32);
    product.operands(&command.operands).filter(|operands| {
        touches(manifest, operands.weights, Mode::Read, band_bytes, weights)
            && touches(manifest, operands.x, Mode::Read, layout.record_bytes() as usize, x)
            && plane(operands.result, Mode::Write, rows)
            && operands
                .addend
                .is_none_or(|it| plane(it, Mode::Read, if product.addend == Addend::Plane { rows } else { 1 }))
    })
}

pub(super) fn check_wide(
    manifest: &Manifest,
    trace: &Trace,
    command: &Command,
    wide: WideProduct,
    found: &mut Vec<String>,
) {
    let (name, WideProduct { product, first_band, bands, skipped_bands }) = (&command.name, wide);
    let Some(format) = format_of(manifest, trace, command, product).filter(|_| product.activations().has_panels())
    else {
        return found.push(format!("command {name} is a product of an unknown kind"));
    };
    let records = first_band / RECORD_BANDS..first_band.saturating_add(bands).div_ceil(RECORD_BANDS);
    let whole_tiles = !product.by_tile || product.columns.is_multiple_of(format.tile_columns() as u32);
    if !(records.end..=MAX_ITEMS).contains(&product.row_records) || !whole_tiles {
        return found.push(format!("the bands of {name} do not match the shape of its product"));
    }
    let per_band = if product.by_tile { product.columns / format.tile_columns() as u32 } else { 1 };
    let [first, count] = [skipped_bands, bands].map(|bands| bands.saturating_mul(per_band).min(u32::MAX / 2));
    let weights = Extent { rows: 1, stride: first + count, first, count };
    let rows = manifest.row_set(product.rows).most.min(trace.rows);
    let has_totals = command.operands.iter().filter(|access| access.writes()).count() == 2
        && command.operands.last().is_some_and(|it| it.writes() && manifest.buffer(it.buffer).home == Home::Cores);
    let operands = operands(manifest, command, (product, format), Touched { weights, records, rows });
    // The bands that are declared must all be filled.
    let is_sound = has_totals && operands.is_some_and(|operands| operands.weights.extent == weights);
    require!(found, is_sound, "the operands of {name} do not have the extents that its product touches");
}

pub(super) fn check(manifest: &Manifest, trace: &Trace, command: &Command, product: Product, found: &mut Vec<String>) {
    let (name, columns) = (&command.name, product.columns as usize);
    let Some(format) = format_of(manifest, trace, command, product).filter(|_| !product.activations().has_panels())
    else {
        return found.push(format!("command {name} is a product of an unknown kind"));
    };
    let (row_records, tiles) = (product.row_records, columns.div_ceil(format.tile_columns()) as u32);
    let whole_tiles = columns.is_multiple_of(format.tile_columns()) && command.items.is_multiple_of(tiles);
    let filled = command.items.div_ceil(RECORD_BANDS);
    if !(filled..=MAX_ITEMS).contains(&row_records) || product.by_tile && !whole_tiles {
        return found.push(format!("the items of {name} do not match the shape of its product"));
    }

    let weights = Extent::leading(command.items);
    let rows = manifest.row_set(product.rows).most.min(trace.rows);
    let operands = operands(manifest, command, (product, format), Touched { weights, records: 0..filled, rows });
    let Some(operands) = operands.filter(|_| command.operands.iter().filter(|access| access.writes()).count() == 1)
    else {
        return found.push(format!("the operands of {name} do not have the extents that its product touches"));
    };
    let home = |access: &Access| &manifest.buffer(access.buffer).home;
    let streamed =
        matches!(home(operands.weights), Home::Streams { first_core, .. } if *first_core == command.first_core);
    let is_local = *home(operands.x) == Home::Everywhere;
    require!(found, streamed && is_local, "the operands of {name} are not where its cores look");
}
