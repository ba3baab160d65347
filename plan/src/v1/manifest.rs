//! The manifest as format 1 stores it.

use serde::Deserialize;

use super::lane::Program;
use super::{RELEASED, convert, stored_enum};
use crate::{self as model, BufferId};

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
    Hub,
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
stored_enum!(Per as model::Per: Step, Row, Sample);
stored_enum!(Addend as model::Addend: None, Plane, Vector);

impl From<Manifest> for model::Manifest {
    fn from(stored: Manifest) -> Self {
        Self {
            target: stored.target.into(),
            context: stored.context,
            slots: stored.slots,
            vocabulary_size: stored.vocabulary_size,
            recurrent: stored.recurrent,
            minus_zero: stored.minus_zero,
            streams: convert(stored.streams),
            buffers: convert(stored.buffers),
            programs: convert(stored.programs),
            traces: convert(stored.traces),
            ports: stored.ports.into(),
            image: stored.image.into(),
        }
    }
}

impl From<Stream> for model::Stream {
    fn from(Stream { bank, offset, body_bytes, bytes }: Stream) -> Self {
        Self { bank, offset, body_bytes, bytes }
    }
}

impl From<Buffer> for model::Buffer {
    fn from(Buffer { name, kind, home, offset, record_bytes, records, data, lifetime }: Buffer) -> Self {
        let lifetime = lifetime.map(|Lifetime { trace, first, last }| model::Lifetime { trace, first, last });
        Self { name, kind: kind.into(), home: home.into(), offset, record_bytes, records, data, lifetime }
    }
}

impl From<Home> for model::Home {
    fn from(stored: Home) -> Self {
        match stored {
            Home::Banks => Self::Banks,
            Home::Cores => Self::Cores,
            Home::Everywhere => Self::Everywhere,
            Home::Hub => Self::Hub,
            Home::Host => Self::Host,
            Home::Streams { first_core, offsets } => Self::Streams { first_core, offsets },
        }
    }
}

impl From<Trace> for model::Trace {
    fn from(Trace { name, rows, commands, body, ring }: Trace) -> Self {
        Self { name, rows, commands: convert(commands), body, ring }
    }
}

impl From<Command> for model::Command {
    fn from(Command { name, work, operands, items, per, first_core, barrier }: Command) -> Self {
        let work = match work {
            Work::Lanes(program) => model::Work::Lanes(program),
            Work::Product(product) => model::Work::Product(product.into()),
        };
        Self { name, work, operands: convert(operands), items, per: per.into(), first_core, barrier }
    }
}

impl From<Access> for model::Access {
    fn from(Access { buffer, records, writes }: Access) -> Self {
        Self { buffer: BufferId(buffer), records, writes }
    }
}

impl From<Product> for model::Product {
    fn from(Product { format, columns, tokens, digits, samples, addend, row_records, by_tile }: Product) -> Self {
        Self { format, columns, tokens, digits, samples, addend: addend.into(), row_records, by_tile }
    }
}

impl From<Ports> for model::Ports {
    fn from(Ports { requests, history, events, step }: Ports) -> Self {
        let [requests, history, events, step] = [requests, history, events, step].map(BufferId);
        Self { requests, history, events, step }
    }
}

impl From<Image> for model::Image {
    fn from(Image { base, compute_entry, streamer_entry, scaler_entry, scratch_end }: Image) -> Self {
        Self { base, compute_entry, streamer_entry, scaler_entry, scratch_end, released: RELEASED }
    }
}
