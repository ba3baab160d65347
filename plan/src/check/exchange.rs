//! Rules about exchanges.
//!
//! The chips run the same commands. So they meet at each exchange, with messages of the same sizes, if all have the same step and
//! nothing else decides what runs. What an exchange reads and writes is then proved like any other command's.

use super::{require, touches};
use crate::activations::{Activations, MAX_PANELS, PANEL};
use crate::exchange::{Exchange, Form, Gathering, MESSAGE_BYTES};
use crate::experts::MAX_CHOSEN;
use crate::mailbox::port;
use crate::tile::{PLANE_RECORD_BYTES, TILE_COLUMNS};
use crate::{Access, Command, Extent, Home, Manifest, Mode, Phase, RowSetId, Trace, Work};

/// More than any row has, and few enough that no index overflows.
const MAX_VALUES: u32 = 1 << 24;
/// The NoC moves f32 values in groups of this many.
const ALIGNMENT: u32 = 16;

pub(super) fn lockstep(manifest: &Manifest, found: &mut Vec<String>) {
    let scheduling: Vec<&Command> = manifest.traces[0].commands().collect();
    if manifest.chips == 1 {
        return require!(found, scheduling.len() == 1, "its scheduler is not one command");
    }
    let is_handed_over = matches!(scheduling[..], [_, last] if last.work == Work::Exchange(Exchange::Step))
        && manifest.traces[0].phases.iter().all(|phase| phase.needs.is_none());
    require!(found, is_handed_over, "chip 0 does not hand each step to the other chips");
    let step = manifest.ports[port::STEP];
    for set in &manifest.row_sets {
        require!(found, set.count.buffer == step, "the chips may differ on the set of rows {}", set.name);
    }
    for command in manifest.commands().skip(scheduling.len()) {
        let changes_it = command.operands.iter().any(|access| access.writes() && access.buffer == step);
        require!(found, !changes_it, "command {} changes the step, on which the chips must agree", command.name);
    }
}

/// Couriers take turns on a link only within one exchange, so two would race for its queue.
pub(super) fn one_at_a_time(phase: &Phase, found: &mut Vec<String>) {
    for stage in phase.stages() {
        let exchanges = stage.iter().filter(|command| matches!(command.work, Work::Exchange(_))).count();
        require!(found, exchanges <= 1, "the stage of {} has {exchanges} exchanges", stage[0].name);
    }
}

pub(super) fn check(manifest: &Manifest, trace: &Trace, command: &Command, op: Exchange, found: &mut Vec<String>) {
    let (name, cores) = (&command.name, manifest.cores());
    require!(found, manifest.chips > 1, "command {name} is an exchange, and there is no other chip");
    let items = if op == Exchange::Step { 1 } else { cores };
    let has_couriers = (command.items, command.first_core, command.per_row) == (items, cores - items, None);
    require!(found, has_couriers, "exchange {name} does not run on the cores that carry messages");
    let has_step = command.operands.first().is_some_and(|access| access.buffer == manifest.ports[port::STEP]);
    let written = command.operands.iter().filter(|access| access.writes()).count();
    let is_sound = match op {
        Exchange::Step => written == 2 && fits_one_message(manifest, &command.operands),
        Exchange::Rows(op) => written == 1 && is_known(manifest, op) && has_room(manifest, trace, command, op),
    };
    require!(found, has_step && is_sound, "exchange {name} does not fill its result from the chips' shares");
}

fn fits_one_message(manifest: &Manifest, operands: &[Access]) -> bool {
    let [step, copies, ..] = operands else { return false };
    let is_handed_over = |access: &Access| {
        let buffer = manifest.buffer(access.buffer);
        let is_local = matches!(buffer.home, Home::Everywhere | Home::Leader);
        is_local && buffer.records == 1 && access.mode == Mode::Update && access.extent.contains(0)
    };
    let bytes: u64 = [step, copies].iter().map(|access| manifest.buffer(access.buffer).bytes()).sum();
    is_handed_over(step) && is_handed_over(copies) && bytes <= MESSAGE_BYTES.into()
}

/// Whether the shares have every column of the whole, each once.
fn is_known(manifest: &Manifest, Gathering { rows, form, share, run, width }: Gathering) -> bool {
    let are_sizes = [share, run, width].iter().all(|size| (1..=MAX_VALUES).contains(size));
    let is_covered =
        |unit: u32| run.is_multiple_of(unit) && share.is_multiple_of(run) && share * manifest.chips >= width;
    are_sizes
        && (rows.0 as usize) < manifest.row_sets.len()
        && match form {
            Form::Planes { choices } => (1..=MAX_CHOSEN).contains(&choices) && is_covered(ALIGNMENT),
            Form::Panels(panels) => (2..=MAX_PANELS).contains(&panels) && is_covered(TILE_COLUMNS as u32),
            Form::LookedUp => share == width && rows == RowSetId::ALL,
        }
}

fn has_room(manifest: &Manifest, trace: &Trace, command: &Command, op: Gathering) -> bool {
    let rows = op.record_rows(manifest.row_set(op.rows).most.min(trace.rows));
    let (record_bytes, room) = match op.form {
        Form::Panels(panels) => (Activations { tokens: panels * PANEL, digits: 1 }.record_bytes(), panels),
        _ => (PLANE_RECORD_BYTES, rows),
    };
    let has = |operand: usize, mode: Mode, blocks: u32| {
        command.operands.get(operand).is_some_and(|access| {
            let records = room.saturating_mul(blocks);
            let is_as_wide = access.extent.stride == blocks || access.extent.span() == records.into();
            is_as_wide && touches(manifest, access, mode, record_bytes as usize, Extent::leading(records))
        })
    };
    let [share, whole] = op.blocks();
    rows <= room && has(Gathering::X, Mode::Read, share) && has(Gathering::RESULT, Mode::Write, whole)
}
