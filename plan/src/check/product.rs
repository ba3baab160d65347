//! Rules about products. Their code is not a lane program, so what it touches is worked out here.

use std::ops::Range;

use super::commands::MAX_ITEMS;
use super::{require, touches};
use crate::activations::MAX_TOKENS;
use crate::patches::{PATCH_BYTES, Patches};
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

/// Its operands, if they have the extents of these weights, and of its activations.
fn operands<'c>(
    manifest: &Manifest,
    command: &'c Command,
    (product, format): (Product, &Format),
    weights: Extent,
) -> Option<ProductOperands<'c>> {
    let (columns, layout) = (product.columns as usize, product.activations());
    let band_bytes = format.band_bytes(if product.by_tile { format.tile_columns() } else { columns });
    let x = Extent::leading(layout.records(columns) as u32);
    product.operands(&command.operands).filter(|operands| {
        touches(manifest, operands.weights, Mode::Read, band_bytes, weights)
            && touches(manifest, operands.x, Mode::Read, layout.record_bytes() as usize, x)
    })
}

/// Whether its result and its addend are these records in each of so many rows of a plane.
fn fills_plane(
    manifest: &Manifest,
    product: Product,
    operands: &ProductOperands,
    records: Range<u32>,
    rows: u32,
) -> bool {
    let plane = |access: &Access, mode: Mode, rows: u32| {
        let extent = Extent { rows, stride: product.row_records, first: records.start, count: records.len() as u32 };
        touches(manifest, access, mode, PLANE_RECORD_BYTES as usize, extent)
    };
    plane(operands.result, Mode::Write, rows)
        && operands
            .addend
            .is_none_or(|it| plane(it, Mode::Read, if product.addend == Addend::Plane { rows } else { 1 }))
}

/// Whether the totals have a record for each worker that a step of so many panels gives a patch, with room for its patches.
fn holds_patches(manifest: &Manifest, totals: &Access, patches: Patches, [bands, panels]: [u32; 2]) -> bool {
    let fits = |panels: u32| {
        let [last, _] = patches.locate(bands - 1, panels - 1, panels);
        let most = (patches.team.bands * panels).div_ceil(patches.team.workers).min(bands * panels);
        [patches.first_record, last].into_iter().all(|record| totals.extent.contains(record))
            && most <= manifest.buffer(totals.buffer).record_bytes / PATCH_BYTES
    };
    patches.is_sound() && (1..1 << 16).contains(&bands) && totals.extent.rows == 1 && (1..=panels).all(fits)
}

pub(super) fn check_wide(
    manifest: &Manifest,
    trace: &Trace,
    command: &Command,
    wide: WideProduct,
    found: &mut Vec<String>,
) {
    let (name, WideProduct { product, first_band, bands, skipped_bands, patches }) = (&command.name, wide);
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
    let written = command.operands.iter().filter(|access| access.writes()).count();
    let totals = command.operands.last().filter(|it| it.writes() && manifest.buffer(it.buffer).home == Home::Cores);
    let is_sound =
        operands(manifest, command, (product, format), weights).zip(totals).is_some_and(|(operands, totals)| {
            let has_result = match patches {
                None => written == 2 && fills_plane(manifest, product, &operands, records, rows),
                Some(patches) => {
                    std::ptr::eq(operands.result, totals)
                        && written == 1
                        && holds_patches(manifest, totals, patches, [bands, product.activations().panels()])
                }
            };
            // The bands that are declared must all be filled.
            has_result && operands.weights.extent == weights
        });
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

    let rows = manifest.row_set(product.rows).most.min(trace.rows);
    let written = command.operands.iter().filter(|access| access.writes()).count();
    let Some(operands) = operands(manifest, command, (product, format), Extent::leading(command.items))
        .filter(|operands| written == 1 && fills_plane(manifest, product, operands, 0..filled, rows))
    else {
        return found.push(format!("the operands of {name} do not have the extents that its product touches"));
    };
    let home = |access: &Access| &manifest.buffer(access.buffer).home;
    let streamed =
        matches!(home(operands.weights), Home::Streams { first_core, .. } if *first_core == command.first_core);
    let is_local = *home(operands.x) == Home::Everywhere;
    require!(found, streamed && is_local, "the operands of {name} are not where its cores look");
}
