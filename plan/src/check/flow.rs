//! Follows each trace, remembering which records of which activations are intact.

use std::ptr;

use super::memory::{Space, Span, spans};
use super::require;
use crate::integer_attention::{IntegerAttend, Output};
use crate::lane::Shortcut;
use crate::{Access, Addend, BufferId, Command, Extent, Kind, MAX_STAGE, Manifest, RowSetId, Trace, Work};

/// More than any schedule needs; they bound the work of comparing accesses.
const MAX_INTACT: usize = 4096;

/// Records that a command has written, and nothing has overwritten.
#[derive(PartialEq)]
struct Intact {
    buffer: BufferId,
    extent: Extent,
    /// What the writer's phase needs in order to run.
    needs: Option<RowSetId>,
}

struct Flow<'a> {
    manifest: &'a Manifest,
    /// For each buffer that can be written. It starts at one offset in every bank or core, and is longest in the first.
    spans: Vec<Option<Span>>,
}

pub(super) fn check(manifest: &Manifest, found: &mut Vec<String>) {
    let span = |buffer: &crate::Buffer| buffer.data.is_none().then(|| spans(manifest, buffer)[0]);
    let flow = Flow { manifest, spans: manifest.buffers.iter().map(span).collect() };
    manifest.traces.iter().for_each(|trace| flow.trace(trace, found));
}

/// Whether every record of `wanted` is in one of these.
pub(super) fn covers(extents: &mut [Extent], wanted: Extent) -> bool {
    if extents.iter().any(|extent| !extent.has_gaps() && extent.span() >= wanted.span()) {
        return true;
    }
    extents.sort_unstable_by_key(|extent| extent.first);
    // The stride makes no difference to the first row.
    let alike = extents.iter().filter(|it| it.rows >= wanted.rows && (it.stride == wanted.stride || wanted.rows == 1));
    let reached = alike.fold(wanted.first, |end, it| if it.first <= end { end.max(it.first + it.count) } else { end });
    reached >= wanted.first + wanted.count
}

impl Flow<'_> {
    fn share_memory(&self, a: BufferId, b: BufferId) -> bool {
        self.spans[a.0 as usize].zip(self.spans[b.0 as usize]).is_some_and(|(a, b)| a.overlaps(&b))
    }

    fn lies_below(&self, buffer: BufferId, l1_address: u32) -> bool {
        self.spans[buffer.0 as usize].is_some_and(|span| span.space == Space::L1 && span.start < l1_address.into())
    }

    fn collide(&self, a: &Access, b: &Access) -> bool {
        let (x, y) = (a.extent, b.extent);
        let are_apart = x.stride == y.stride && (x.first + x.count <= y.first || y.first + y.count <= x.first);
        self.share_memory(a.buffer, b.buffer) && !(a.buffer == b.buffer && are_apart)
    }

    fn activations<'c>(&self, command: &'c Command) -> impl Iterator<Item = &'c Access> {
        command.operands.iter().filter(|access| self.manifest.buffer(access.buffer).kind == Kind::Activation)
    }

    fn trace(&self, trace: &Trace, found: &mut Vec<String>) {
        let mut intact: Vec<Intact> = Vec::new();
        let mut stages =
            trace.phases.iter().flat_map(|phase| phase.stages().map(|stage| (phase.needs, stage))).peekable();
        while let Some((needs, stage)) = stages.next() {
            if stage.len() > MAX_STAGE || intact.len() > MAX_INTACT {
                return found.push(format!("trace {} has too much going on at {}", trace.name, stage[0].name));
            }
            // A core that is done goes on into the next stage's first command, as far as that needs no inputs.
            let running = stage.iter().chain(stages.peek().and_then(|(_, next)| next.first()));
            let scratch_end = running.map(|command| command.scratch_end).max().unwrap_or(0);
            intact.retain(|it| !self.lies_below(it.buffer, scratch_end));
            for (index, command) in stage.iter().enumerate() {
                for access in self.activations(command).filter(|access| self.lies_below(access.buffer, scratch_end)) {
                    found.push(format!(
                        "{} overlaps scratch memory at {}",
                        self.manifest.buffer(access.buffer).name,
                        command.name
                    ));
                }
                for access in self.activations(command).filter(|access| access.reads()) {
                    // What a phase wrote that may have been skipped counts only where the same set decides.
                    let sure =
                        intact.iter().filter(|it| it.buffer == access.buffer && [None, needs].contains(&it.needs));
                    let is_there = covers(&mut sure.map(|it| it.extent).collect::<Vec<_>>(), access.extent);
                    let name = &self.manifest.buffer(access.buffer).name;
                    require!(found, is_there, "command {} does not find {name} where it reads it", command.name);
                }
                self.races(stage, index, found);
            }
            for access in stage.iter().flat_map(|command| self.activations(command)).filter(|access| access.writes()) {
                let written = Intact { buffer: access.buffer, extent: access.extent, needs };
                intact.retain(|it| {
                    *it != written && (it.buffer == written.buffer || !self.share_memory(it.buffer, written.buffer))
                });
                intact.push(written);
            }
            // A set that is written anew may come out otherwise than it did.
            let is_rewritten = |id: RowSetId| {
                let mut accesses = stage.iter().flat_map(|command| &command.operands);
                accesses.any(|access| access.writes() && access.buffer == self.manifest.row_set(id).count.buffer)
            };
            intact.retain(|it| it.needs == needs || !it.needs.is_some_and(is_rewritten));
        }
    }

    /// A command's result and an operand, if the command reads each part of the operand before it writes that of the result.
    fn in_place<'c>(&self, command: &'c Command) -> Option<[&'c Access; 2]> {
        let Work::Lanes(program) = command.work else {
            let product = command.work.product().filter(|product| product.addend == Addend::Plane)?;
            let operands = product.operands(&command.operands)?;
            return Some([operands.result, operands.addend?]);
        };
        match self.manifest.programs[program as usize].shortcut {
            Some(Shortcut::IntegerAttend(IntegerAttend { output: Output::Whole { .. }, .. })) => {
                Some([IntegerAttend::OUTPUT, IntegerAttend::QUERIES].map(|place| &command.operands[place]))
            }
            _ => None,
        }
    }

    /// Reports what else in the stage touches the memory that one of its commands writes.
    fn races(&self, stage: &[Command], writer: usize, found: &mut Vec<String>) {
        let command = &stage[writer];
        let in_place = self.in_place(command).filter(|[result, operand]| result.buffer == operand.buffer);
        for written in command.operands.iter().filter(|access| access.writes()) {
            for other in stage {
                for access in &other.operands {
                    let is_own = ptr::eq(access, written)
                        || in_place
                            .is_some_and(|[result, operand]| ptr::eq(result, written) && ptr::eq(operand, access));
                    let [name, other_name] = [written, access].map(|access| &self.manifest.buffer(access.buffer).name);
                    let is_safe = is_own || !self.collide(written, access);
                    require!(
                        found,
                        is_safe,
                        "command {} writes {name} while {} uses {other_name}",
                        command.name,
                        other.name
                    );
                }
            }
        }
    }
}
