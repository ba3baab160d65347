//! Rules about products of experts.
//!
//! Data picks the records that they touch, but each word is first cut down to the sizes that the command states; see
//! [`Mixture::groups`]. So if the operands have room for those sizes, no choice leads outside them.

use super::commands::MAX_ITEMS;
use super::product::{RECORD_BANDS, known_format};
use super::{require, touches};
use crate::experts::{ExpertProduct, MAX_CHOSEN, MAX_EXPERTS, Mixture};
use crate::tile::{PLANE_RECORD_BYTES, TILE_COLUMNS};
use crate::{Addend, Command, Extent, Home, Manifest, Mode, Phase, Trace, Work};

pub(super) fn check(manifest: &Manifest, trace: &Trace, command: &Command, op: ExpertProduct, found: &mut Vec<String>) {
    let (name, ExpertProduct { mixture, product, bands, .. }) = (&command.name, op);
    let Mixture { experts, chosen, rows, group_size } = mixture;
    let is_known = experts <= MAX_EXPERTS
        && (1..=experts.min(MAX_CHOSEN)).contains(&chosen)
        && (1..=trace.rows).contains(&rows)
        && !product.activations().has_panels()
        && product.columns <= MAX_ITEMS
        && group_size == product.tokens
        && (rows == 1 || mixture.has_table())
        && (1..=MAX_ITEMS / MAX_EXPERTS * RECORD_BANDS).contains(&bands)
        && product.row_records == bands.div_ceil(RECORD_BANDS)
        && !product.by_tile
        && product.addend != Addend::Plane
        && command.per_row.is_none();
    let columns = product.columns as usize;
    let Some(format) = known_format(product).filter(|format| is_known && !format.is_float()) else {
        return found.push(format!("command {name} is a product of experts of an unknown kind"));
    };

    let has = |operand: usize, mode: Mode, record_bytes: u32, records: u32| {
        let access = command.operands.get(operand);
        access.is_some_and(|access| touches(manifest, access, mode, record_bytes as usize, Extent::leading(records)))
    };
    let activations = mixture.most_groups() * columns.div_ceil(TILE_COLUMNS) as u32;
    let has_room = has(ExpertProduct::WEIGHTS, Mode::Read, format.band_bytes(columns) as u32, experts * bands)
        && has(ExpertProduct::X, Mode::Read, product.activations().record_bytes(), activations)
        && has(ExpertProduct::RESULT, Mode::Write, PLANE_RECORD_BYTES, mixture.choices() * product.row_records)
        && has(ExpertProduct::GROUPS, Mode::Read, mixture.steering_bytes(), 1)
        && (product.addend == Addend::None
            || has(ExpertProduct::BIASES, Mode::Read, PLANE_RECORD_BYTES, (experts * bands).div_ceil(RECORD_BANDS)));
    if !has_room {
        return found.push(format!("the operands of {name} do not have room for every choice of experts"));
    }
    let buffer = |operand: usize| manifest.buffer(command.operands[operand].buffer);
    let is_local = !mixture.has_table() || buffer(ExpertProduct::GROUPS).home == Home::Everywhere;
    let are_stored = buffer(ExpertProduct::WEIGHTS).data.is_some();
    require!(found, is_local && are_stored, "the operands of {name} are not where its cores look");
}

/// A product that starts early needs its groups a stage sooner than other commands do.
pub(super) fn early_starts(phase: &Phase, found: &mut Vec<String>) {
    let mut before: Option<&[Command]> = None;
    for stage in phase.stages() {
        for command in stage.iter().filter(|it| matches!(it.work, Work::ExpertProduct(op) if op.starts_early)) {
            let groups = command.operands.get(ExpertProduct::GROUPS).map(|access| access.buffer);
            let writes_them =
                |other: &Command| other.operands.iter().any(|it| it.writes() && Some(it.buffer) == groups);
            let are_settled = before.is_some_and(|before| !before.iter().any(writes_them));
            require!(found, are_settled, "command {} looks at its groups before they are ready", command.name);
        }
        before = Some(stage);
    }
}
