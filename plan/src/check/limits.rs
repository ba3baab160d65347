//! Limits, far above any real model, that keep a hostile plan cheap to check and its names safe to print.

use super::require;
use crate::{Home, Manifest};

const MAX_NAME_BYTES: usize = 256;
const MAX_COMMANDS: usize = 1 << 16;
const MAX_PHASES: usize = 64;
const MAX_SEGMENTS: usize = 1 << 20;
const MAX_RANGES: usize = 1 << 21;

pub(super) fn check(manifest: &Manifest, found: &mut Vec<String>) {
    let phases = || manifest.traces.iter().flat_map(|trace| &trace.phases);
    let names = (manifest.buffers.iter().map(|buffer| &buffer.name))
        .chain(manifest.programs.iter().map(|program| &program.name))
        .chain(manifest.traces.iter().map(|trace| &trace.name))
        .chain(phases().map(|phase| &phase.name))
        .chain(manifest.row_sets.iter().map(|set| &set.name))
        .chain(manifest.ports.keys())
        .chain(manifest.commands().map(|command| &command.name));
    for name in names {
        let printable = name.len() <= MAX_NAME_BYTES && !name.contains(char::is_control);
        require!(
            found,
            printable,
            "the name {:?} is too long or not printable",
            name.chars().take(40).collect::<String>()
        );
    }
    let commands = manifest.commands().count();
    require!(found, commands <= MAX_COMMANDS, "it has {commands} commands, and the limit is {MAX_COMMANDS}");
    require!(found, phases().count() <= MAX_PHASES, "it has over {MAX_PHASES} phases");
    let segments = manifest.streams.iter().map(|stream| stream.segments.len());
    require!(found, segments.sum::<usize>() <= MAX_SEGMENTS, "its streams have over {MAX_SEGMENTS} segments");
    let ranges = manifest.buffers.iter().map(|buffer| match &buffer.home {
        Home::Streams { offsets, .. } => offsets.len(),
        _ => manifest.target.banks() as usize,
    });
    require!(found, ranges.sum::<usize>() <= MAX_RANGES, "its buffers have over {MAX_RANGES} ranges");
}
