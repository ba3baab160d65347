//! Rules about single phases and commands.

use super::{MAX_VIOLATIONS, exchange, experts, is_shared, memory, product, program, require};
use crate::{Command, Extent, Home, Kind, Manifest, Phase, Trace, Word, Work};

const MAX_OPERANDS: usize = 16;
pub(super) const MAX_ITEMS: u32 = 1 << 20;

pub(super) fn check(manifest: &Manifest, found: &mut Vec<String>) {
    let uses: Vec<program::Uses> = manifest.programs.iter().map(|p| program::check(manifest, p, found)).collect();
    for trace in &manifest.traces {
        trace.phases.iter().for_each(|phase| self::phase(manifest, trace, phase, found));
        for command in trace.commands() {
            if found.len() < MAX_VIOLATIONS && accesses(manifest, command, found) && steering(manifest, command, found)
            {
                match command.work {
                    Work::Product(product) => product::check(manifest, trace, command, product, found),
                    Work::WideProduct(wide) => product::check_wide(manifest, trace, command, wide, found),
                    Work::ExpertProduct(product) => experts::check(manifest, trace, command, product, found),
                    Work::Exchange(op) => exchange::check(manifest, trace, command, op, found),
                    Work::Lanes(index) => match uses.get(index as usize) {
                        Some(uses) => uses.check(manifest, command, found),
                        None => found.push(format!("command {} runs a program that does not exist", command.name)),
                    },
                }
            }
        }
    }
}

fn phase(manifest: &Manifest, trace: &Trace, phase: &Phase, found: &mut Vec<String>) {
    let name = format!("phase {} of trace {}", phase.name, trace.name);
    require!(found, phase.commands.last().is_some_and(|last| last.barrier), "{name} does not end at a barrier");
    experts::early_starts(phase, found);
    exchange::one_at_a_time(phase, found);
    memory::apart_from_wide_products(manifest, phase, found);
    // No command reads the count for it, so that must be in a buffer that always holds something.
    let is_decided = phase.needs.is_none_or(|id| {
        let set = manifest.row_sets.get(id.0 as usize);
        set.is_some_and(|set| manifest.buffer(set.count.buffer).kind == Kind::Control)
    });
    require!(found, is_decided, "{name} depends on a set of rows that may not be there");
}

fn accesses(manifest: &Manifest, command: &Command, found: &mut Vec<String>) -> bool {
    let (name, before) = (&command.name, found.len());
    require!(found, command.first_core < manifest.cores(), "command {name} starts on a core that does not exist");
    let program = if let Work::Lanes(index) = command.work { manifest.programs.get(index as usize) } else { None };
    let has_scratch =
        (program.map_or(0, |it| it.scratch_end)..=manifest.image.scratch_end).contains(&command.scratch_end);
    require!(found, has_scratch, "command {name} misstates its scratch memory");
    require!(found, command.items <= MAX_ITEMS, "command {name} has {} items", command.items);
    require!(found, command.operands.len() <= MAX_OPERANDS, "command {name} has too many operands");
    for access in command.operands.iter().take(MAX_OPERANDS) {
        let Some(buffer) = manifest.buffers.get(access.buffer.0 as usize) else {
            found.push(format!("command {name} uses a buffer that does not exist"));
            continue;
        };
        let (own, extent @ Extent { stride, first, count, .. }) = (&buffer.name, access.extent);
        let (wanted, held) = (extent.span(), buffer.records);
        require!(found, wanted <= held.into(), "command {name} reaches {wanted} records into {own}, which has {held}");
        let is_in_row = u64::from(first) + u64::from(count) <= stride.into();
        require!(found, is_in_row, "command {name} reaches past the rows of {own}");
        require!(found, !access.writes() || buffer.data.is_none(), "command {name} writes the constant {own}");
        let unsent = access.writes() && buffer.home == Home::Everywhere && !command.barrier;
        require!(found, !unsent, "command {name} writes {own} with no barrier to broadcast it");
    }
    found.len() == before
}

/// The words that give a command its rows must be among what it reads.
fn steering(manifest: &Manifest, command: &Command, found: &mut Vec<String>) -> bool {
    let (name, before) = (&command.name, found.len());
    let product = command.work.product();
    let mut words: Vec<Word> = Vec::new();
    for id in command.per_row.into_iter().chain(product.map(|product| product.rows)) {
        let set = manifest.row_sets.get(id.0 as usize);
        require!(found, set.is_some(), "command {name} takes a set of rows that does not exist");
        words.extend(set.map(|set| set.count));
    }
    for word in words {
        let mut reads = command.operands.iter().filter(|access| !access.writes() && access.extent.contains(0));
        let is_read = is_shared(manifest, word) && reads.any(|access| access.buffer == word.buffer);
        require!(found, is_read, "command {name} is steered by a word that it does not read");
    }
    found.len() == before
}
