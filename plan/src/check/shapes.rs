//! Rules about the plan's sizes, and the shapes of its buffers, ports and sets of rows.

use super::{is_shared, require};
use crate::activations::MAX_ROWS;
use crate::exchange::CHIP_COUNTS;
use crate::mailbox::{self, RECORD_BYTES, Row, port};
use crate::{Buffer, Home, Kind, Manifest, Members, Target, lookup, steering};

const MAX_SLOTS: u32 = 64;
/// The host keeps a record of each page and of each version.
const MAX_PAGES: u32 = 1 << 22;
const MAX_VERSIONS: u32 = 1024;

pub(super) fn check(manifest: &Manifest, data_bytes: Option<u64>, found: &mut Vec<String>) {
    sizes(manifest, found);
    for buffer in &manifest.buffers {
        shape(manifest, buffer, data_bytes, found);
    }
    if found.is_empty() {
        ports(manifest, found);
        kept(manifest, found);
        row_sets(manifest, found);
    }
}

fn sizes(manifest: &Manifest, found: &mut Vec<String>) {
    let (chips, cores) = (manifest.chips, manifest.cores());
    require!(found, CHIP_COUNTS.contains(&chips), "it asks for {chips} chips");
    require!(found, (1..=Target::CORES).contains(&cores), "it asks for {cores} cores");
    require!(found, (1..=MAX_SLOTS).contains(&manifest.slots), "it has {} slots", manifest.slots);
    require!(found, (1..1 << 30).contains(&manifest.context), "its context is {}", manifest.context);
    require!(found, manifest.drafts <= mailbox::MAX_DRAFTS, "it has {} drafts in a round", manifest.drafts);
    require!(found, manifest.traces.len() >= 2, "it has no trace to run");
    for trace in &manifest.traces {
        require!(found, trace.rows <= MAX_ROWS, "trace {} has {} rows", trace.name, trace.rows);
        require!(found, !trace.phases.is_empty(), "trace {} has no phase", trace.name);
    }
    for (core, stream) in manifest.streams.iter().enumerate() {
        require!(found, stream.bank < manifest.target.banks(), "core {core} streams from bank {}", stream.bank);
    }
}

fn shape(manifest: &Manifest, buffer: &Buffer, data_bytes: Option<u64>, found: &mut Vec<String>) {
    let (name, cores) = (&buffer.name, manifest.cores());
    require!(found, buffer.bytes() > 0, "buffer {name} is empty");
    require!(
        found,
        (buffer.offset | u64::from(buffer.record_bytes)).is_multiple_of(64),
        "buffer {name} is not aligned to 64 bytes"
    );
    let constant = matches!(buffer.kind, Kind::Weight | Kind::Table);
    require!(found, constant == buffer.data.is_some(), "buffer {name} has contents only if it is a constant");
    require!(found, constant || !buffer.is_cut, "buffer {name} is cut, and is no constant");
    if let (Some(start), Some(limit)) = (buffer.data_of(manifest.chips.saturating_sub(1)), data_bytes) {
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
    let step_bytes = Row::offset(manifest.most_rows() as usize).next_multiple_of(64) as u32;
    let history = manifest.slots * mailbox::history_records(manifest.context);
    let table_bytes = (4 * manifest.slots * manifest.pages_per_slot()).next_multiple_of(64);
    let mut wanted = vec![
        (port::REQUESTS, Kind::Control, Home::Leader, RECORD_BYTES, manifest.slots + 1),
        (port::EVENTS, Kind::Control, Home::Host, RECORD_BYTES, mailbox::RING_EVENTS + 1),
        (port::HISTORY, Kind::History, Home::Banks, 4 * mailbox::HISTORY_TOKENS, history),
        (port::STEP, Kind::Control, Home::Everywhere, step_bytes, 1),
    ];
    if manifest.buffers.iter().any(|buffer| matches!(buffer.kind, Kind::KvCache | Kind::PageTable)) {
        wanted.push((port::PAGES, Kind::PageTable, Home::Everywhere, table_bytes, 1));
    }
    if manifest.ports.contains_key(port::STEERING) {
        let bytes = steering::record_bytes(manifest.vocabulary_size as usize) as u32;
        wanted.push((port::STEERING, Kind::Control, Home::Banks, bytes, manifest.slots));
    }
    if manifest.ports.contains_key(port::LOOKUP) {
        let records = manifest.slots * (lookup::entries(manifest.context) / lookup::RECORD_ENTRIES);
        wanted.push((port::LOOKUP, Kind::History, Home::Banks, 4 * lookup::RECORD_ENTRIES, records));
    }
    for name in manifest.ports.keys() {
        require!(found, wanted.iter().any(|port| port.0 == name), "the runtime has no use for its port {name}");
    }
    for (name, kind, home, record_bytes, records) in wanted {
        let buffer = manifest.ports.get(name).and_then(|id| manifest.buffers.get(id.0 as usize));
        let fits = buffer
            .is_some_and(|it| (it.kind, &it.home, it.record_bytes, it.records) == (kind, &home, record_bytes, records));
        require!(found, fits, "the {name} buffer does not have the shape that the runtime needs");
    }
}

/// The page table and the step's rows lead into these buffers.
fn kept(manifest: &Manifest, found: &mut Vec<String>) {
    let (pages, versions) = (manifest.pages(), manifest.state_versions);
    let has_state = manifest.buffers.iter().any(|buffer| buffer.kind == Kind::State);
    // The runtime keeps a checkpoint beside each state in use.
    let possible = if has_state { 2 * manifest.slots..=MAX_VERSIONS } else { 0..=0 };
    require!(found, possible.contains(&versions), "it has {versions} versions of its state");
    require!(found, (manifest.pages_per_slot()..=MAX_PAGES).contains(&pages), "its pool has {pages} pages");
    for buffer in &manifest.buffers {
        let (parts, what) = match buffer.kind {
            Kind::KvCache => (pages, "page"),
            Kind::State => (versions, "version"),
            _ => continue,
        };
        let is_even = buffer.records.is_multiple_of(parts);
        require!(found, is_even, "buffer {} does not have equally many records for each {what}", buffer.name);
    }
}

fn row_sets(manifest: &Manifest, found: &mut Vec<String>) {
    for set in &manifest.row_sets {
        let has_members = |Members { offset, stride }| {
            let last = u64::from(offset) + u64::from(stride) * u64::from(set.most.saturating_sub(1));
            (offset | stride).is_multiple_of(4) && last < manifest.buffer(set.count.buffer).record_bytes.into()
        };
        let is_sound = set.most <= MAX_ROWS && is_shared(manifest, set.count) && set.members.is_none_or(has_members);
        require!(found, is_sound, "the set of rows {} does not lie in a buffer that every core has", set.name);
    }
}
