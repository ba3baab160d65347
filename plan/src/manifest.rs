//! Everything that a plan says about memory and work.

use serde::{Deserialize, Serialize};

use crate::Target;
use crate::activations::Activations;
use crate::lane::Program;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub target: Target,
    /// Positions in each slot.
    pub context: u32,
    /// Sequences that can run at once.
    pub slots: u32,
    pub vocabulary_size: u32,
    /// Whether slots carry recurrent state, which cannot be rewound to an earlier position.
    pub recurrent: bool,
    /// Whether the machine code relies on the minus-zero codes of BFP4 and BFP2.
    pub minus_zero: bool,
    /// One for each core.
    pub streams: Vec<Stream>,
    pub buffers: Vec<Buffer>,
    pub programs: Vec<Program>,
    /// Trace 0 is the scheduler. It runs before each step and picks one of the others.
    pub traces: Vec<Trace>,
    pub ports: Ports,
    pub image: Image,
}

impl Manifest {
    pub fn cores(&self) -> u32 {
        self.streams.len() as u32
    }

    /// The core that gathers, broadcasts and schedules.
    pub fn hub(&self) -> u32 {
        self.cores() - 1
    }

    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0 as usize]
    }

    /// The commands of all traces, in the order in which the machine code numbers them.
    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        self.traces.iter().flat_map(|trace| &trace.commands)
    }

    /// How many banks or cores a buffer's records are dealt out to.
    pub fn spread(&self, home: &Home) -> u32 {
        match home {
            Home::Banks => self.target.banks(),
            Home::Cores => self.cores(),
            Home::Streams { offsets, .. } => offsets.len() as u32,
            Home::Everywhere | Home::Hub | Home::Host => 1,
        }
    }

    /// Where a record starts.
    pub fn locate(&self, buffer: &Buffer, record: u32) -> (Place, u64) {
        let spread = self.spread(&buffer.home);
        let turn = record % spread;
        let within = u64::from(record / spread) * u64::from(buffer.record_bytes);
        let (place, start) = match &buffer.home {
            Home::Banks => (Place::Bank(turn), buffer.offset),
            Home::Cores => (Place::Core(turn), buffer.offset),
            Home::Everywhere => (Place::AllCores, buffer.offset),
            Home::Hub => (Place::Core(self.hub()), buffer.offset),
            Home::Host => (Place::Host, buffer.offset),
            Home::Streams { first_core, offsets } => {
                let core = ((first_core + turn) % self.cores()) as usize;
                (Place::Bank(self.streams[core].bank), offsets[turn as usize])
            }
        };
        (place, start.saturating_add(within))
    }

    /// The contiguous ranges that a buffer fills, as place, address and bytes.
    pub fn ranges<'a>(&'a self, buffer: &'a Buffer) -> impl Iterator<Item = (Place, u64, u64)> + 'a {
        let spread = self.spread(&buffer.home);
        (0..spread.min(buffer.records)).map(move |turn| {
            let (place, address) = self.locate(buffer, turn);
            (place, address, u64::from((buffer.records - turn).div_ceil(spread)) * u64::from(buffer.record_bytes))
        })
    }
}

/// The weights of one core, contiguous and in the order that it multiplies them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stream {
    pub bank: u32,
    pub offset: u64,
    /// Bytes that a step reads if no row wants logits.
    pub body_bytes: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BufferId(pub u32);

/// An array of equal records.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffer {
    pub name: String,
    pub kind: Kind,
    pub home: Home,
    /// The address of the first record in each bank or core.
    pub offset: u64,
    pub record_bytes: u32,
    pub records: u32,
    /// Where its records lie in the data section, in order, if it is a constant.
    pub data: Option<u64>,
    /// When it is in use. Others may take its place at other times.
    pub lifetime: Option<Lifetime>,
}

impl Buffer {
    pub fn bytes(&self) -> u64 {
        u64::from(self.record_bytes) * u64::from(self.records)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Weight,
    /// A constant that the compiler made, such as the RoPE angles.
    Table,
    KvCache,
    /// What else a sequence carries from step to step.
    State,
    Activation,
    /// Requests, results and the scheduler's state, all zero after loading.
    Control,
}

/// Inclusive indices of a trace's commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lifetime {
    pub trace: u32,
    pub first: u32,
    pub last: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Home {
    /// Records are dealt out to the DRAM banks in turn.
    Banks,
    /// Records are dealt out to the cores' L1 in turn.
    Cores,
    /// A copy in each core's L1. Writes go to the hub, which broadcasts them at the barrier.
    Everywhere,
    /// The hub's L1 alone.
    Hub,
    /// Host memory.
    Host,
    /// Records are dealt out to the streams of as many cores as there are `offsets`, from `first_core` on.
    Streams { first_core: u32, offsets: Vec<u64> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Bank(u32),
    Core(u32),
    AllCores,
    Host,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub name: String,
    /// The length of the token dimension.
    pub rows: u32,
    pub commands: Vec<Command>,
    /// How many commands run if no row wants logits.
    pub body: u32,
    /// Where the weight ring starts while it runs. The ring ends where the code starts.
    pub ring: u32,
}

/// One op, as independent items that are dealt out to the cores in turn. Those of a product go where its weights are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub name: String,
    pub work: Work,
    pub operands: Vec<Access>,
    pub items: u32,
    pub per: Per,
    pub first_core: u32,
    /// Whether all cores finish before any goes on. The commands between two barriers are a *stage*.
    pub barrier: bool,
}

/// What the number of items is multiplied by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Per {
    Step,
    /// The rows in use in this step.
    Row,
    /// The rows that want logits.
    Sample,
}

/// A command's use of the first `records` records of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub buffer: BufferId,
    pub records: u32,
    pub writes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    /// Runs this one of the plan's lane programs for each item.
    Lanes(u32),
    /// An item is a band of weights. The operands are the step, the weights, x, the result and the addend if any.
    Product(Product),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Product {
    /// The id of a [`crate::tile::Format`].
    pub format: u32,
    pub columns: u32,
    /// 1, 8, 16 or 32.
    pub tokens: u32,
    /// 1 for 8-bit activations, 2 for 15-bit ones.
    pub digits: u32,
    /// Whether it serves the rows that want logits, and not all rows.
    pub samples: bool,
    pub addend: Addend,
    /// The records in a row of the result and of the addend.
    pub row_records: u32,
    /// An item is then one tile, and the weights have a record for each. What tile t adds to band n of the b bands
    /// goes to band `t * b + n` of the result.
    pub by_tile: bool,
}

impl Product {
    pub fn activations(&self) -> Activations {
        Activations { tokens: self.tokens, digits: self.digits }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Addend {
    None,
    Plane,
    /// The same row for every token.
    Vector,
}

/// The buffers through which the host and the resident program talk; see [`crate::mailbox`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ports {
    pub requests: BufferId,
    pub history: BufferId,
    pub events: BufferId,
    pub step: BufferId,
}

/// The parts of each core's L1 that are not buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// Where the code section goes.
    pub base: u32,
    pub compute_entry: u32,
    pub streamer_entry: u32,
    /// Where TRISC1 starts, if any product needs it.
    pub scaler_entry: Option<u32>,
    /// The end of the scratch memory, which starts at [`crate::abi::SCRATCH`].
    pub scratch_end: u32,
    /// Where the code counts the barriers released: [`crate::abi::RELEASED`], or [`crate::v1::RELEASED`].
    pub released: u32,
}
