//! The manifest as format 1 stores it.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::lane::Program;
use super::{RELEASED, convert, stored_enum};
use crate::lane::{Inst, Transfer};
use crate::mailbox::port;
use crate::{self as model, BufferId, Extent, Mode, RowSet, RowSetId, Segment};

#[derive(Deserialize)]
pub struct Manifest {
    target: Target,
    context: u32,
    slots: u32,
    vocabulary_size: u32,
    recurrent: bool,
    minus_zero: bool,
    streams: Vec<Stream>,
    buffers: Vec<Buffer>,
    programs: Vec<Program>,
    traces: Vec<Trace>,
    ports: Ports,
    image: Image,
}

#[derive(Deserialize)]
struct Stream {
    bank: u32,
    offset: u64,
    body_bytes: u64,
    bytes: u64,
}

#[derive(Deserialize)]
struct Buffer {
    name: String,
    kind: Kind,
    home: Home,
    offset: u64,
    record_bytes: u32,
    records: u32,
    data: Option<u64>,
    lifetime: Option<Lifetime>,
}

#[derive(Deserialize)]
struct Lifetime {
    trace: u32,
    first: u32,
    last: u32,
}

#[derive(Deserialize)]
enum Home {
    Banks,
    Cores,
    Everywhere,
    Leader,
    Host,
    Streams { first_core: u32, offsets: Vec<u64> },
}

#[derive(Deserialize)]
struct Trace {
    name: String,
    rows: u32,
    commands: Vec<Command>,
    body: u32,
    ring: u32,
}

#[derive(Deserialize)]
struct Command {
    name: String,
    work: Work,
    operands: Vec<Access>,
    items: u32,
    per: Per,
    first_core: u32,
    barrier: bool,
}

#[derive(Deserialize)]
enum Per {
    Step,
    Row,
    Sample,
}

#[derive(Deserialize)]
struct Access {
    buffer: u32,
    records: u32,
    writes: bool,
}

#[derive(Deserialize)]
enum Work {
    Lanes(u32),
    Product(Product),
}

#[derive(Deserialize)]
struct Product {
    format: u32,
    columns: u32,
    tokens: u32,
    digits: u32,
    samples: bool,
    addend: Addend,
    row_records: u32,
    by_tile: bool,
}

#[derive(Deserialize)]
struct Ports {
    requests: u32,
    history: u32,
    events: u32,
    step: u32,
}

#[derive(Deserialize)]
struct Image {
    base: u32,
    compute_entry: u32,
    streamer_entry: u32,
    scaler_entry: Option<u32>,
    scratch_end: u32,
}

stored_enum!(Target as model::Target: P150, P100);
stored_enum!(Kind as model::Kind: Weight, Table, KvCache, State, Activation, Control);
stored_enum!(Addend as model::Addend: None, Plane, Vector);

impl From<Manifest> for model::Manifest {
    fn from(stored: Manifest) -> Self {
        let Ports { requests, history, events, step } = stored.ports;
        let mut ports =
            vec![(port::REQUESTS, requests), (port::HISTORY, history), (port::EVENTS, events), (port::STEP, step)];
        let mut buffers: Vec<model::Buffer> = convert(stored.buffers);
        for (id, buffer) in (0..).zip(&mut buffers) {
            match (buffer.kind, &buffer.home) {
                (model::Kind::State, _) if id == history => buffer.kind = model::Kind::History,
                // The page table was a constant, with the entries that the runtime now writes.
                (model::Kind::Table, model::Home::Everywhere) => {
                    (buffer.kind, buffer.data) = (model::Kind::PageTable, None);
                    ports.push((port::PAGES, id));
                }
                _ => {}
            }
        }
        let programs: Vec<model::lane::Program> = convert(stored.programs);
        let reads: Vec<BTreeSet<usize>> = programs.iter().map(operands_read).collect();
        let most_rows = stored.traces.iter().map(|trace| trace.rows).max().unwrap_or(0);
        let scratch_end = stored.image.scratch_end;
        Self {
            target: stored.target.into(),
            context: stored.context,
            slots: stored.slots,
            vocabulary_size: stored.vocabulary_size,
            pool_pages: None,
            state_versions: if stored.recurrent { stored.slots.saturating_mul(2) } else { 0 },
            drafts: 0,
            minus_zero: stored.minus_zero,
            chips: 1,
            streams: convert(stored.streams),
            buffers,
            row_sets: RowSet::of_the_step(BufferId(step), most_rows, stored.slots),
            programs,
            traces: (0..)
                .zip(stored.traces)
                .map(|(index, trace)| trace.converted(index, &reads, scratch_end))
                .collect(),
            ports: ports.into_iter().map(|(name, id)| (name.into(), BufferId(id))).collect(),
            image: stored.image.into(),
        }
    }
}

/// An access said only whether it writes. Whether it also reads is found in its program.
fn operands_read(program: &model::lane::Program) -> BTreeSet<usize> {
    let read = program.code.iter().filter_map(|inst| match *inst {
        Inst::Peek { operand, .. } | Inst::Read(Transfer { operand, .. }) => Some(operand.into()),
        _ => None,
    });
    read.collect()
}

impl From<Stream> for model::Stream {
    fn from(Stream { bank, offset, body_bytes, bytes }: Stream) -> Self {
        let body = Segment { offset, bytes: body_bytes };
        let head = Segment { offset: offset.saturating_add(body_bytes), bytes: bytes.wrapping_sub(body_bytes) };
        Self { bank, segments: vec![body, head] }
    }
}

impl From<Buffer> for model::Buffer {
    fn from(Buffer { name, kind, home, offset, record_bytes, records, data, lifetime }: Buffer) -> Self {
        let lifetime = lifetime.map(|Lifetime { trace, first, last }| model::Lifetime { trace, first, last });
        Self {
            name,
            kind: kind.into(),
            home: home.into(),
            offset,
            record_bytes,
            records,
            data,
            is_cut: false,
            lifetime,
        }
    }
}

impl From<Home> for model::Home {
    fn from(stored: Home) -> Self {
        match stored {
            Home::Banks => Self::Banks,
            Home::Cores => Self::Cores,
            Home::Everywhere => Self::Everywhere,
            Home::Leader => Self::Leader,
            Home::Host => Self::Host,
            Home::Streams { first_core, offsets } => Self::Streams { first_core, offsets },
        }
    }
}

impl Trace {
    /// `reads` has the [`operands_read`] of each program.
    fn converted(self, index: usize, reads: &[BTreeSet<usize>], scratch_end: u32) -> model::Trace {
        let Trace { name, rows, commands, body, ring } = self;
        let mut commands: Vec<model::Command> =
            commands.into_iter().map(|command| command.converted(reads, scratch_end)).collect();
        let phase =
            |name: &str, needs, segments, commands| model::Phase { name: name.into(), needs, segments, commands };
        let phases = if index == 0 {
            vec![phase("schedule", None, 0..0, commands)]
        } else {
            let head = commands.split_off(commands.len().min(body as usize));
            vec![phase("body", None, 0..1, commands), phase("head", Some(RowSetId::SAMPLED), 1..2, head)]
        };
        model::Trace { name, rows, phases, ring }
    }
}

impl Command {
    fn converted(self, reads: &[BTreeSet<usize>], scratch_end: u32) -> model::Command {
        let Command { name, work, operands, items, per, first_core, barrier } = self;
        let (work, reads) = match work {
            Work::Lanes(program) => (model::Work::Lanes(program), reads.get(program as usize)),
            Work::Product(product) => (model::Work::Product(product.into()), None),
        };
        let operands = operands.into_iter().enumerate().map(|(index, Access { buffer, records, writes })| {
            let mode = match (writes, reads.is_some_and(|reads| reads.contains(&index))) {
                (false, _) => Mode::Read,
                (true, true) => Mode::Update,
                (true, false) => Mode::Write,
            };
            model::Access { buffer: BufferId(buffer), mode, extent: Extent::leading(records) }
        });
        let per_row = match per {
            Per::Step => None,
            Per::Row => Some(RowSetId::ALL),
            Per::Sample => Some(RowSetId::SAMPLED),
        };
        model::Command { name, work, operands: operands.collect(), items, per_row, first_core, scratch_end, barrier }
    }
}

impl From<Product> for model::Product {
    fn from(Product { format, columns, tokens, digits, samples, addend, row_records, by_tile }: Product) -> Self {
        let rows = if samples { RowSetId::SAMPLED } else { RowSetId::ALL };
        let addend = addend.into();
        Self { format, columns, tokens, digits, legs: 1, rows, addend, row_records, by_tile }
    }
}

impl From<Image> for model::Image {
    fn from(Image { base, compute_entry, streamer_entry, scaler_entry, scratch_end }: Image) -> Self {
        let (packer_entry, ring_end, released, overlays) = (None, base, RELEASED, None);
        Self {
            base,
            compute_entry,
            streamer_entry,
            scaler_entry,
            packer_entry,
            scratch_end,
            ring_end,
            released,
            overlays,
        }
    }
}
