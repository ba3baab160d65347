//! Rules about where buffers lie.

use super::require;
use crate::activations::MAX_TOKENS;
use crate::integer_attention::{IntegerAttend, Output};
use crate::lane::Shortcut;
use crate::{Buffer, Command, Home, Kind, Manifest, Overlays, Phase, Place, Target, Work, abi};

/// A memory in which buffers can collide. L1 counts as one, since a buffer takes the same range on each core.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Space {
    Bank(u32),
    L1,
    Host,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub space: Space,
    pub start: u64,
    pub end: u64,
}

impl Span {
    pub fn overlaps(&self, other: &Span) -> bool {
        self.space == other.space && self.start < other.end && other.start < self.end
    }
}

pub(super) fn spans(manifest: &Manifest, buffer: &Buffer) -> Vec<Span> {
    let ranges = manifest.ranges(buffer).map(|(place, start, bytes)| {
        let space = match place {
            Place::Bank(bank) => Space::Bank(bank),
            Place::Core(_) | Place::AllCores => Space::L1,
            Place::Host => Space::Host,
        };
        Span { space, start, end: start.saturating_add(bytes) }
    });
    // The first core's range is the longest.
    ranges.take(if buffer.home == Home::Cores { 1 } else { usize::MAX }).collect()
}

/// Whether it keeps something at [`abi::BLOCKS`].
fn takes_top_of_l1(manifest: &Manifest, command: &Command) -> bool {
    match command.work {
        Work::WideProduct(_) => true,
        Work::ExpertProduct(op) => op.mixture.has_bunches(),
        Work::Lanes(program) => matches!(
            manifest.programs.get(program as usize).and_then(|it| it.shortcut.as_ref()),
            Some(Shortcut::IntegerAttend(IntegerAttend { output: Output::Whole { rows, .. }, .. })) if *rows > MAX_TOKENS
        ),
        Work::Product(_) | Work::Exchange(_) => false,
    }
}

/// A wide product's multicasts reach the top of every core's L1, whatever that core runs.
pub(super) fn apart_from_wide_products(manifest: &Manifest, phase: &Phase, found: &mut Vec<String>) {
    let is_wide = |command: &Command| matches!(command.work, Work::WideProduct(_));
    for stage in phase.stages().filter(|stage| stage.iter().any(is_wide)) {
        if let Some(command) = stage.iter().find(|command| !is_wide(command) && takes_top_of_l1(manifest, command)) {
            found.push(format!("command {} shares its stage with a wide product", command.name));
        }
    }
}

pub(super) fn placement(manifest: &Manifest, code_bytes: usize, found: &mut Vec<String>) {
    let image = &manifest.image;
    let mut all = Vec::new();
    let l1 = |start: u32, bytes: u64| Span { space: Space::L1, start: start.into(), end: u64::from(start) + bytes };
    all.push((l1(0, abi::SCRATCH.into()), "the loader's words", false));
    let scratch_bytes = image.scratch_end.saturating_sub(abi::SCRATCH);
    all.push((l1(abi::SCRATCH, scratch_bytes.into()), "scratch memory", true));
    all.push((l1(image.base, image.l1_bytes(code_bytes)), "the code", false));
    if manifest.commands().any(|command| takes_top_of_l1(manifest, command)) {
        all.push((l1(abi::BLOCKS, (2 * abi::BLOCK_BYTES).into()), "the blocks of a wide product", false));
    }
    if let Some(Overlays { bank, offset, .. }) = image.overlays {
        let end = offset.saturating_add(code_bytes as u64);
        all.push((Span { space: Space::Bank(bank), start: offset, end }, "the stored code", false));
    }
    for trace in &manifest.traces[1..] {
        let ring = l1(trace.ring, image.ring_end.saturating_sub(trace.ring).into());
        require!(found, ring.start < ring.end, "trace {} has no weight ring", trace.name);
        let scratch_end = trace.commands().map(|command| command.scratch_end).max().unwrap_or(0);
        require!(found, scratch_end <= trace.ring, "the weight ring of trace {} overlaps scratch memory", trace.name);
        // It may take the place of other traces' activations.
        all.push((ring, "the weight ring", true));
        for buffer in trace.commands().flat_map(|command| &command.operands).map(|access| access.buffer.0) {
            let Some(buffer) = manifest.buffers.get(buffer as usize) else { continue };
            let is_clear = buffer.kind != Kind::Activation || !spans(manifest, buffer)[0].overlaps(&ring);
            require!(found, is_clear, "{} overlaps the weight ring", buffer.name);
        }
    }
    let resident_bytes = image.overlays.map_or(code_bytes, |overlays| overlays.resident_bytes as usize);
    require!(found, resident_bytes <= code_bytes, "the resident code is longer than the code section");
    let has_bank = image.overlays.is_none_or(|overlays| overlays.bank < manifest.target.banks());
    require!(found, has_bank, "the stored code lies in a bank that the target lacks");
    for entry in
        [image.compute_entry, image.streamer_entry].into_iter().chain(image.scaler_entry).chain(image.packer_entry)
    {
        let is_inside = entry.checked_sub(image.base).is_some_and(|offset| (offset as usize) < resident_bytes);
        require!(found, is_inside, "the entry point {entry:#x} lies outside the code");
    }
    let is_known = [abi::RELEASED, crate::v1::RELEASED].contains(&image.released);
    require!(found, is_known, "its barriers are counted at {:#x}", image.released);
    for buffer in &manifest.buffers {
        let shared = buffer.kind == Kind::Activation;
        all.extend(spans(manifest, buffer).into_iter().map(|span| (span, buffer.name.as_str(), shared)));
    }
    all.sort_unstable();
    // The range that reaches furthest so far, among those that may not share and among all.
    let mut furthest: [Option<(Span, &str)>; 2] = [None; 2];
    for (span, name, shared) in all {
        let limits = match span.space {
            Space::Bank(_) => 0..Target::BANK_BYTES,
            Space::L1 => 0..Target::L1_BYTES.into(),
            Space::Host => abi::HOST_BUFFERS.start.into()..abi::HOST_BUFFERS.end.into(),
        };
        require!(found, limits.start <= span.start && span.end <= limits.end, "{name} lies outside its memory");
        if let Some((other_span, other)) = furthest[usize::from(!shared)] {
            require!(found, !other_span.overlaps(&span), "{name} overlaps {other}");
        }
        for known in &mut furthest[usize::from(shared)..] {
            if known.is_none_or(|(other, _)| other.space != span.space || other.end < span.end) {
                *known = Some((span, name));
            }
        }
    }
    // Each bank gives the same complaint.
    let mut seen = std::collections::HashSet::new();
    found.retain(|violation| seen.insert(violation.clone()));
}
