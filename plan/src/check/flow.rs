//! Follows each trace, remembering which activation each range of memory holds.

use super::memory::{Extent, extents};
use super::require;
use crate::{Addend, BufferId, Command, Kind, Manifest, Work};

/// More than any schedule needs; it bounds the work of comparing a stage's accesses.
const MAX_STAGE: usize = 64;
const MAX_HELD: usize = 4096;

pub(super) fn check(manifest: &Manifest, found: &mut Vec<String>) {
    // What is written starts at one offset in every bank or core, and is longest in the first.
    let extents: Vec<Option<Extent>> = (manifest.buffers.iter())
        .map(|buffer| if buffer.data.is_none() { extents(manifest, buffer).first().copied() } else { None })
        .collect();
    let collide = |a: BufferId, b: BufferId| {
        extents[a.0 as usize].zip(extents[b.0 as usize]).is_some_and(|(a, b)| a.overlaps(&b))
    };
    for trace in &manifest.traces {
        // The activations that are intact, with how many records their producer wrote.
        let mut held: Vec<(BufferId, u32)> = Vec::new();
        for stage in trace.commands.split_inclusive(|command| command.barrier) {
            if stage.len() > MAX_STAGE || held.len() > MAX_HELD {
                return found.push(format!("trace {} has too much going on at {}", trace.name, stage[0].name));
            }
            for (index, command) in stage.iter().enumerate() {
                for access in command.operands.iter().filter(|access| !access.writes) {
                    let buffer = manifest.buffer(access.buffer);
                    let intact = held.iter().any(|&(id, records)| id == access.buffer && access.records <= records);
                    let unwritten = buffer.kind == Kind::Activation && !intact;
                    require!(
                        found,
                        !unwritten,
                        "command {} does not find {} where it reads it",
                        command.name,
                        buffer.name
                    );
                }
                races(manifest, stage, index, &collide, found);
            }
            for access in stage.iter().flat_map(|command| &command.operands).filter(|access| access.writes) {
                if manifest.buffer(access.buffer).kind == Kind::Activation {
                    held.retain(|&(id, _)| !collide(id, access.buffer));
                    held.push((access.buffer, access.records));
                }
            }
        }
    }
}

/// Reports what else in the stage touches the memory that one of its commands writes.
fn races(
    manifest: &Manifest,
    stage: &[Command],
    writer: usize,
    collide: &dyn Fn(BufferId, BufferId) -> bool,
    found: &mut Vec<String>,
) {
    let command = &stage[writer];
    for (position, written) in command.operands.iter().enumerate().filter(|(_, access)| access.writes) {
        for (index, other) in stage.iter().enumerate() {
            for (other_position, access) in other.operands.iter().enumerate() {
                let own = index == writer && (other_position == position || in_place(command, other_position));
                let (name, other_name) = (&manifest.buffer(written.buffer).name, &manifest.buffer(access.buffer).name);
                let clash = !own && collide(written.buffer, access.buffer);
                require!(
                    found,
                    !clash,
                    "command {} writes {name} while {} uses {other_name}",
                    command.name,
                    other.name
                );
            }
        }
    }
}

/// A product may put each band of its result where it read that band of its addend.
fn in_place(command: &Command, operand: usize) -> bool {
    let adds_plane = matches!(command.work, Work::Product(product) if product.addend == Addend::Plane);
    adds_plane && operand == 4 && command.operands[3].buffer == command.operands[4].buffer
}
