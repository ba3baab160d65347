//! Rules about buffers and where they lie.

use super::require;
use crate::mailbox::{self, RECORD_BYTES, Row, Step};
use crate::{Buffer, Home, Kind, Manifest, Place, Target, abi};

const MAX_SLOTS: u32 = 64;
const MAX_ROWS: u32 = 64;

pub(super) fn shapes(manifest: &Manifest, data_bytes: Option<u64>, found: &mut Vec<String>) {
    let cores = manifest.cores();
    require!(found, (1..=Target::CORES).contains(&cores), "it asks for {cores} cores");
    require!(found, (1..=MAX_SLOTS).contains(&manifest.slots), "it has {} slots", manifest.slots);
    require!(found, (1..1 << 30).contains(&manifest.context), "its context is {}", manifest.context);
    require!(found, manifest.traces.len() >= 2, "it has no trace to run");
    for trace in &manifest.traces {
        require!(found, trace.rows <= MAX_ROWS, "trace {} has {} rows", trace.name, trace.rows);
    }
    for (core, stream) in manifest.streams.iter().enumerate() {
        require!(found, stream.bank < manifest.target.banks(), "core {core} streams from bank {}", stream.bank);
    }
    for buffer in &manifest.buffers {
        shape(buffer, cores, data_bytes, found);
    }
    if found.is_empty() {
        ports(manifest, found);
    }
}

fn shape(buffer: &Buffer, cores: u32, data_bytes: Option<u64>, found: &mut Vec<String>) {
    let name = &buffer.name;
    require!(found, buffer.bytes() > 0, "buffer {name} is empty");
    require!(
        found,
        (buffer.offset | u64::from(buffer.record_bytes)).is_multiple_of(64),
        "buffer {name} is not aligned to 64 bytes"
    );
    let constant = matches!(buffer.kind, Kind::Weight | Kind::Table);
    require!(found, constant == buffer.data.is_some(), "buffer {name} has contents only if it is a constant");
    if let (Some(start), Some(limit)) = (buffer.data, data_bytes) {
        require!(found, start.saturating_add(buffer.bytes()) <= limit, "the contents of {name} lie outside the file");
    }
    if let Home::Streams { first_core, offsets } = &buffer.home {
        let whole =
            constant && *first_core < cores && (1..=cores.min(buffer.records) as usize).contains(&offsets.len());
        require!(found, whole, "buffer {name} does not match the cores' streams");
        let aligned = offsets.iter().all(|offset| offset.is_multiple_of(64));
        require!(found, aligned, "buffer {name} is not aligned to 64 bytes in the streams");
    }
    let in_l1_or_dram = buffer.home != Home::Host;
    require!(found, in_l1_or_dram || buffer.kind == Kind::Control, "buffer {name} may not lie in host memory");
}

fn ports(manifest: &Manifest, found: &mut Vec<String>) {
    let rows = manifest.traces.iter().map(|trace| trace.rows).max().unwrap_or(0);
    let step_bytes = (size_of::<Step>() + size_of::<Row>() * rows as usize).next_multiple_of(64) as u32;
    let history = manifest.slots * mailbox::history_records(manifest.context);
    let ports = &manifest.ports;
    for (name, id, kind, home, record_bytes, records) in [
        ("requests", ports.requests, Kind::Control, Home::Hub, RECORD_BYTES, manifest.slots + 1),
        ("events", ports.events, Kind::Control, Home::Host, RECORD_BYTES, mailbox::RING_EVENTS + 1),
        ("history", ports.history, Kind::State, Home::Banks, 4 * mailbox::HISTORY_TOKENS, history),
        ("step", ports.step, Kind::Control, Home::Everywhere, step_bytes, 1),
    ] {
        let fits = manifest.buffers.get(id.0 as usize).is_some_and(|buffer| {
            (buffer.kind, &buffer.home, buffer.record_bytes, buffer.records) == (kind, &home, record_bytes, records)
        });
        require!(found, fits, "the {name} buffer does not have the shape that the runtime needs");
    }
}

/// A memory in which buffers can collide. L1 counts as one, since a buffer takes the same range on each core.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Space {
    Bank(u32),
    L1,
    Host,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Extent {
    pub space: Space,
    pub start: u64,
    pub end: u64,
}

impl Extent {
    pub fn overlaps(&self, other: &Extent) -> bool {
        self.space == other.space && self.start < other.end && other.start < self.end
    }
}

pub(super) fn extents(manifest: &Manifest, buffer: &Buffer) -> Vec<Extent> {
    let ranges = manifest.ranges(buffer).map(|(place, start, bytes)| {
        let space = match place {
            Place::Bank(bank) => Space::Bank(bank),
            Place::Core(_) | Place::AllCores => Space::L1,
            Place::Host => Space::Host,
        };
        Extent { space, start, end: start.saturating_add(bytes) }
    });
    // The first core's range is the longest.
    ranges.take(if buffer.home == Home::Cores { 1 } else { usize::MAX }).collect()
}

pub(super) fn placement(manifest: &Manifest, code_bytes: u64, found: &mut Vec<String>) {
    let image = &manifest.image;
    let l1 = |start: u32, bytes: u64| Extent { space: Space::L1, start: start.into(), end: u64::from(start) + bytes };
    let mut all = vec![
        (l1(0, image.scratch_end.max(abi::SCRATCH).into()), "scratch memory", false),
        (l1(image.base, code_bytes), "the code", false),
    ];
    for trace in &manifest.traces[1..] {
        let ring = l1(trace.ring, image.base.saturating_sub(trace.ring).into());
        require!(found, ring.start < ring.end, "trace {} has no weight ring", trace.name);
        // It may take the place of other traces' activations.
        all.push((ring, "the weight ring", true));
        for buffer in trace.commands.iter().flat_map(|command| &command.operands).map(|access| access.buffer.0) {
            let Some(buffer) = manifest.buffers.get(buffer as usize) else { continue };
            let is_clear = buffer.kind != Kind::Activation || !extents(manifest, buffer)[0].overlaps(&ring);
            require!(found, is_clear, "{} overlaps the weight ring", buffer.name);
        }
    }
    for entry in [image.compute_entry, image.streamer_entry].into_iter().chain(image.scaler_entry) {
        require!(found, all[1].0.overlaps(&l1(entry, 1)), "the entry point {entry:#x} lies outside the code");
    }
    let is_known = [abi::RELEASED, crate::v1::RELEASED].contains(&image.released);
    require!(found, is_known, "its barriers are counted at {:#x}", image.released);
    for buffer in &manifest.buffers {
        let shared = buffer.kind == Kind::Activation;
        all.extend(extents(manifest, buffer).into_iter().map(|extent| (extent, buffer.name.as_str(), shared)));
    }
    all.sort_unstable();
    // The range that reaches furthest so far, among those that may not share and among all.
    let mut furthest: [Option<(Extent, &str)>; 2] = [None; 2];
    for (extent, name, shared) in all {
        let limits = match extent.space {
            Space::Bank(_) => 0..Target::BANK_BYTES,
            Space::L1 => 0..Target::L1_BYTES.into(),
            Space::Host => abi::HOST_BUFFERS.start.into()..abi::HOST_BUFFERS.end.into(),
        };
        require!(found, limits.start <= extent.start && extent.end <= limits.end, "{name} lies outside its memory");
        if let Some((other_extent, other)) = furthest[usize::from(!shared)] {
            require!(found, !other_extent.overlaps(&extent), "{name} overlaps {other}");
        }
        for known in &mut furthest[usize::from(shared)..] {
            if known.is_none_or(|(other, _)| other.space != extent.space || other.end < extent.end) {
                *known = Some((extent, name));
            }
        }
    }
    // Each bank gives the same complaint.
    let mut seen = std::collections::HashSet::new();
    found.retain(|violation| seen.insert(violation.clone()));
}
