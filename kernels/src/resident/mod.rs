//! The program that stays on every core for a whole generation, linked with its kernels and its commands.

mod pump;
mod scaler;
mod streamer;
mod walker;

use bumpalo::Bump;
use vttc_plan::Target;

use crate::lower::core::{LOW_MEMORY_END, OPERANDS};
use crate::{Built, RowSet};

/// The bytes that the streamer asks for at a time. The ring is a multiple of this.
pub const STREAM_CHUNK: u32 = 4096;
/// After the ring, a second copy of its first bytes keeps a tile that wraps around contiguous.
pub const RING_SLACK: u32 = 12288;

/// The words of a command's record, before its operands.
mod field {
    pub const INDEX: i32 = 0;
    pub const KERNEL: i32 = 4;
    pub const ITEMS: i32 = 8;
    /// The address of the word that multiplies the items, or 0.
    pub const FACTOR: i32 = 12;
    /// Added to a core's index, the lower half is its first item, modulo all the cores. The upper half is how many
    /// cores take part.
    pub const DEAL: i32 = 16;
    /// The record's size, negated if no barrier follows.
    pub const SIZE: i32 = 20;
    pub const BROADCAST: i32 = 24;
    /// Negated if they follow the release.
    pub const BROADCAST_BYTES: i32 = 28;
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub cores: u32,
    pub step: u32,
}

impl Layout {
    /// Scratch memory, whatever the unpacker reads, and the ring lie below this, and the code from it on.
    pub const CODE: u32 = LOW_MEMORY_END;
    pub const MAX_CODE_BYTES: u32 = Target::L1_BYTES - Layout::CODE;
    /// Every trace's ring ends here, but for its slack.
    const RING_END: u32 = Layout::CODE - RING_SLACK;
}

/// A command as a core needs it.
pub struct Call {
    pub kernel: usize,
    pub items: u32,
    pub per_row: Option<RowSet>,
    pub first_core: u32,
    /// How many take part.
    pub cores: u32,
    pub barrier: bool,
    /// The address and the length of what the hub sends to every core afterwards.
    pub broadcast: (u32, u32),
    /// Whether the next stage may start before all that has arrived.
    pub is_pumped: bool,
    /// Each operand's address, then the kernel's arguments.
    pub words: Vec<u32>,
    /// For an operand that lies in the streams: its index, and the address and the core of each turn.
    pub streamed: Option<(usize, Vec<(u32, u32)>)>,
}

pub struct TraceCalls {
    pub calls: Vec<Call>,
    pub body: usize,
    /// Where its ring starts.
    pub ring: u32,
}

#[derive(Default)]
pub struct Code {
    /// To be loaded at [`Layout::CODE`].
    pub words: Vec<u32>,
    pub compute_entry: u32,
    pub streamer_entry: u32,
    pub scaler_entry: Option<u32>,
    /// Each routine's name and its range of `words`.
    pub routines: Vec<(String, std::ops::Range<usize>)>,
}

fn address(index: usize) -> u32 {
    Layout::CODE + 4 * index as u32
}

impl Code {
    fn add(&mut self, name: &str, words: Vec<u32>) -> u32 {
        let start = self.words.len();
        self.words.extend(words);
        self.routines.push((name.into(), start..self.words.len()));
        address(start)
    }

    fn record(&mut self, index: u32, call: &Call, kernel: u32, layout: Layout) {
        let start = self.words.len();
        let table_words = call.streamed.as_ref().map_or(0, |(_, turns)| 2 * turns.len());
        let size = 4 * (OPERANDS as usize / 4 + call.words.len() + table_words).next_multiple_of(4) as u32;
        let factor = call.per_row.map_or(0, |rows| layout.step + rows.count_offset() as u32);
        let signed_size = if call.barrier { size } else { size.wrapping_neg() };
        let (broadcast, broadcast_bytes) = call.broadcast;
        let broadcast_bytes = if call.is_pumped { broadcast_bytes.wrapping_neg() } else { broadcast_bytes };
        let deal = (layout.cores - call.first_core) | call.cores << 16;
        self.words.extend([index, kernel, call.items, factor, deal, signed_size, broadcast, broadcast_bytes]);
        let operands = self.words.len();
        self.words.extend(&call.words);
        if let Some((operand, turns)) = &call.streamed {
            self.words[operands + operand] = address(self.words.len());
            self.words.extend(turns.iter().flat_map(|&(address, core)| [address, 4 * core]));
        }
        self.words.resize(start + size as usize / 4, 0);
    }
}

/// The image starts with four words for each trace: its first record, its body's end, its end, and its ring.
pub fn link(kernels: &[Built], traces: &[TraceCalls], layout: Layout) -> Code {
    let mut code = Code { words: vec![0; 4 * traces.len()], ..Code::default() };
    let mut arena = Bump::new();
    code.compute_entry = code.add("command walker", walker::assemble(layout, &arena));
    code.streamer_entry = code.add("streamer", streamer::assemble(&arena));
    code.scaler_entry = kernels.iter().any(Built::relays).then(|| code.add("scaler", scaler::assemble(&arena)));
    let entries: Vec<u32> = (kernels.iter())
        .map(|kernel| {
            arena.reset();
            code.add(kernel.name(), kernel.assemble(&arena))
        })
        .collect();
    // The hub sends the first word of a record over the NoC.
    code.words.resize(code.words.len().next_multiple_of(4), 0);
    let mut index = 0;
    for (number, trace) in traces.iter().enumerate() {
        let mut starts = Vec::new();
        for call in &trace.calls {
            starts.push(address(code.words.len()));
            code.record(index, call, entries[call.kernel], layout);
            index += 1;
        }
        starts.push(address(code.words.len()));
        code.words[4 * number..][..4].copy_from_slice(&[
            starts[0],
            starts[trace.body],
            starts[trace.calls.len()],
            trace.ring,
        ]);
    }
    code
}
