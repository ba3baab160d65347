//! Rules about products. Their code is not a lane program, so what it touches is worked out here.

use super::commands::MAX_ITEMS;
use super::flow::covers;
use super::require;
use crate::tile::{BAND_ROWS, Format, PLANE_RECORD_BYTES, TILE_COLUMNS};
use crate::{Access, Addend, Command, Extent, Home, Manifest, Mode, Product, Trace};

pub(super) fn check(manifest: &Manifest, trace: &Trace, command: &Command, product: Product, found: &mut Vec<String>) {
    let (name, columns) = (&command.name, product.columns as usize);
    let format =
        Format::by_id(product.format).filter(|format| columns > 0 && columns.is_multiple_of(format.column_multiple()));
    let rows = manifest.row_set(product.rows).most.min(trace.rows);
    let known = product.activations().is_known() && rows <= product.tokens && command.per_row.is_none();
    let Some(format) = format.filter(|_| known) else {
        return found.push(format!("command {name} is a product of an unknown kind"));
    };
    let (row_records, tiles) = (product.row_records, columns.div_ceil(TILE_COLUMNS) as u32);
    let whole_tiles = columns.is_multiple_of(TILE_COLUMNS) && command.items.is_multiple_of(tiles);
    let filled = command.items.div_ceil((TILE_COLUMNS / BAND_ROWS) as u32);
    if !(filled..=MAX_ITEMS).contains(&row_records) || product.by_tile && !whole_tiles {
        return found.push(format!("the items of {name} do not match the shape of its product"));
    }

    let touches = |access: &Access, mode: Mode, record_bytes: usize, extent: Extent| {
        let has_records = manifest.buffer(access.buffer).record_bytes as usize == record_bytes;
        access.mode == mode && has_records && covers(&mut [access.extent], extent)
    };
    let plane = |access: &Access, mode: Mode, rows: u32| {
        touches(
            access,
            mode,
            PLANE_RECORD_BYTES as usize,
            Extent { rows, stride: row_records, first: 0, count: filled },
        )
    };
    let matrices = product.choice.map_or(1, |choice| choice.alternatives);
    let weights = Extent { rows: matrices, ..Extent::leading(command.items) };
    let band_bytes = format.band_bytes(if product.by_tile { TILE_COLUMNS } else { columns });
    let operands = product.operands(&command.operands).filter(|operands| {
        touches(operands.weights, Mode::Read, band_bytes, weights)
            && weights.span() == manifest.buffer(operands.weights.buffer).records.into()
            && touches(operands.x, Mode::Read, product.activations().record_bytes() as usize, Extent::leading(tiles))
            && plane(operands.result, Mode::Write, rows)
            && operands
                .addend
                .is_none_or(|it| plane(it, Mode::Read, if product.addend == Addend::Plane { rows } else { 1 }))
    });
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
