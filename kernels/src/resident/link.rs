//! Lays out a plan's code: first the part that stays in L1, then the routines and descriptors that overlays take from DRAM.

use std::ops::Range;

use bumpalo::Bump;

use super::overlays::{self, Needs, Overlay};
use super::{Layout, field, scaler, streamer, table, walker};
use crate::lower::core::OPERANDS;
use crate::{Built, RowSet};

/// What the code may take of L1, unless a single stage needs more.
const BUDGET: u32 = 160 << 10;
/// The room for descriptors in each overlay of a trace that needs several.
const DESCRIPTOR_PAGE: u32 = 16 << 10;
/// A read from DRAM must start at the same place in a line of this many bytes as its destination does.
const LINE: u32 = 64;

/// Puts each word at its offset in bytes.
fn by_offset<const N: usize>(fields: [(i32, u32); N]) -> [u32; N] {
    let mut words = [0; N];
    fields.into_iter().for_each(|(offset, word)| words[offset as usize / 4] = word);
    words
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
    /// The address and the length of what the leader sends to every core afterwards.
    pub broadcast: (u32, u32),
    /// Whether the next stage may start before all that has arrived.
    pub is_pumped: bool,
    /// Each operand's address, then the kernel's arguments.
    pub words: Vec<u32>,
    /// For an operand that lies in the streams: its index, and the address and the core of each turn.
    pub streamed: Option<(usize, Vec<(u32, u32)>)>,
}

impl Call {
    /// A multiple of 16, since the leader sends the first word of a descriptor over the NoC.
    fn descriptor_bytes(&self) -> u32 {
        let table_words = self.streamed.as_ref().map_or(0, |(_, turns)| 2 * turns.len());
        (OPERANDS as u32 + 4 * (self.words.len() + table_words) as u32).next_multiple_of(16)
    }

    /// `address` is where the descriptor will lie in L1, and `routine` where its routine will.
    fn descriptor(&self, index: u32, [address, routine]: [u32; 2], ends_overlay: bool, layout: Layout) -> Vec<u32> {
        let (size, factor) =
            (self.descriptor_bytes(), self.per_row.map(|rows| layout.step + rows.count_offset() as u32));
        let tagged_size =
            if self.barrier { size | (field::AWAITS * u32::from(ends_overlay)) } else { size.wrapping_neg() };
        let (broadcast, broadcast_bytes) = self.broadcast;
        let broadcast_bytes = if self.is_pumped { broadcast_bytes.wrapping_neg() } else { broadcast_bytes };
        let deal = (layout.cores - self.first_core) | self.cores << 16;
        let header: [u32; OPERANDS as usize / 4] = by_offset([
            (field::INDEX, index),
            (field::KERNEL, routine),
            (field::ITEMS, self.items),
            (field::FACTOR, factor.unwrap_or(0)),
            (field::DEAL, deal),
            (field::SIZE, tagged_size),
            (field::BROADCAST, broadcast),
            (field::BROADCAST_BYTES, broadcast_bytes),
        ]);
        let mut words = header.to_vec();
        words.extend(&self.words);
        if let Some((operand, turns)) = &self.streamed {
            words[OPERANDS as usize / 4 + operand] = address + 4 * words.len() as u32;
            words.extend(turns.iter().flat_map(|&(address, core)| [address, 4 * core]));
        }
        words.resize(size as usize / 4, 0);
        words
    }
}

pub struct TraceCalls {
    pub calls: Vec<Call>,
    pub body: usize,
    /// Where its ring starts.
    pub ring: u32,
}

impl TraceCalls {
    fn stages(&self) -> Vec<&[Call]> {
        self.calls.split_inclusive(|call| call.barrier).collect()
    }
}

#[derive(Default)]
pub struct Code {
    /// To be stored at [`Layout::store`].
    pub words: Vec<u32>,
    /// So much of it is also loaded at [`Layout::CODE`], and stays there. The window follows.
    pub resident_bytes: u32,
    pub window_bytes: u32,
    pub compute_entry: u32,
    pub streamer_entry: u32,
    pub scaler_entry: Option<u32>,
    pub packer_entry: Option<u32>,
    /// Each routine's name and its range of `words`. The kernels' routines are the last, in their order.
    pub routines: Vec<(String, Range<usize>)>,
    /// For each command but the scheduler, which of the `words` says how many items it has.
    pub item_counts: Vec<usize>,
}

impl Code {
    pub fn bytes(&self) -> u32 {
        4 * self.words.len() as u32
    }

    /// Appends whole lines, and returns their offset.
    fn add(&mut self, words: &[u32]) -> u32 {
        let offset = self.bytes();
        self.words.extend(words);
        self.words.resize(self.bytes().next_multiple_of(LINE) as usize / 4, 0);
        offset
    }

    fn add_routine(&mut self, name: &str, words: &[u32]) -> u32 {
        self.routines.push((name.into(), self.words.len()..self.words.len() + words.len()));
        self.add(words)
    }

    fn put(&mut self, offset: u32, words: &[u32]) {
        self.words[offset as usize / 4..][..words.len()].copy_from_slice(words);
    }
}

/// A copy from DRAM to every core's L1: its source, its destination and its bytes.
type Piece = [u32; 3];

/// The longest list of pieces: one for each routine, and one for the descriptors.
fn list_bytes(routines: usize) -> u32 {
    ((routines + 1) * size_of::<Piece>()) as u32
}

/// The first trace is the scheduler's, which stays in L1. The code starts with a table of four words for each trace; see
/// [`table`].
pub fn link(kernels: &[Built], traces: &[TraceCalls], layout: Layout) -> Code {
    let scheduling = &traces[0].calls;
    assert!(
        (0..).zip(scheduling).all(|(index, call)| call.kernel == index),
        "routines are in the order of their first use"
    );
    let (mut code, mut arena) = (Code::default(), Bump::new());
    code.add(&vec![0; 4 * traces.len()]);
    let descriptors = code.add(&vec![0; scheduling.iter().map(Call::descriptor_bytes).sum::<u32>() as usize / 4]);
    let lists: Vec<u32> =
        traces[1..].iter().map(|_| code.add(&vec![0; list_bytes(kernels.len()) as usize / 4])).collect();
    code.compute_entry = Layout::CODE + code.add_routine("command walker", &walker::assemble(layout, &arena));
    code.streamer_entry = Layout::CODE + code.add_routine("streamer", &streamer::assemble(layout, &arena));
    let all_threads = kernels.iter().any(Built::needs_all_threads);
    let relays = all_threads || kernels.iter().any(Built::relays);
    code.scaler_entry = relays.then(|| Layout::CODE + code.add_routine("scaler", &scaler::assemble(&arena)));
    code.packer_entry =
        all_threads.then(|| Layout::CODE + code.add_routine("packer", &scaler::assemble_packer(&arena)));
    let routines = kernels.iter().map(|kernel| {
        arena.reset();
        code.add_routine(kernel.name(), &kernel.assemble(&arena))..code.bytes()
    });
    let routines: Vec<Range<u32>> = routines.collect();
    code.resident_bytes = routines[scheduling.len() - 1].end;

    let mut descriptor = descriptors;
    for (index, call) in (0..).zip(scheduling) {
        let addresses = [descriptor, routines[call.kernel].start].map(|offset| Layout::CODE + offset);
        code.put(descriptor, &call.descriptor(index, addresses, index == layout.last_scheduling, layout));
        descriptor += call.descriptor_bytes();
    }
    let [first, window] = [descriptors, code.resident_bytes].map(|offset| Layout::CODE + offset);
    code.put(0, &by_offset([(table::SCHEDULER, first), (table::WINDOW, window)]));
    let (mut linker, mut first) = (Linker { code, routines, layout }, scheduling.len() as u32);
    for ((entry, trace), list) in (1..).zip(&traces[1..]).zip(lists) {
        let pieces = linker.trace(trace, first);
        let [body_last, last] = [trace.body, trace.calls.len()].map(|count| first + count as u32 - 1);
        linker.code.put(list, pieces.as_flattened());
        linker.code.put(
            16 * entry,
            &by_offset([
                (table::PIECES, Layout::CODE + list),
                (table::BODY_LAST, body_last),
                (table::LAST, last),
                (table::RING, trace.ring),
            ]),
        );
        first = last + 1;
    }
    linker.code
}

struct Linker {
    code: Code,
    /// Where each kernel's routine lies in the code.
    routines: Vec<Range<u32>>,
    layout: Layout,
}

fn distinct(routines: impl Iterator<Item = usize>) -> Vec<usize> {
    routines.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

impl Linker {
    fn overlays(&self, stages: &[&[Call]]) -> Vec<Overlay> {
        let sizes: Vec<u32> = self.routines.iter().map(|routine| routine.end - routine.start).collect();
        let needs = |calls: &[&[Call]]| {
            let calls = || calls.iter().copied().flatten();
            Needs {
                routines: distinct(calls().map(|call| call.kernel)),
                descriptor_bytes: calls().map(Call::descriptor_bytes).sum(),
            }
        };
        let routine_bytes = |needs: &Needs| needs.routines.iter().map(|&routine| sizes[routine]).sum::<u32>();
        let (all, each) = (needs(stages), stages.chunks(1).map(needs).collect::<Vec<Needs>>());
        let largest = |bytes: &dyn Fn(&Needs) -> u32| each.iter().map(bytes).max().unwrap_or(0);
        // The last descriptor of an overlay is followed by the pieces of the next.
        let start = |descriptor_bytes: u32| (descriptor_bytes + list_bytes(all.routines.len())).next_multiple_of(LINE);

        let room = BUDGET.saturating_sub(self.code.resident_bytes);
        let descriptor_bytes = match start(all.descriptor_bytes) + routine_bytes(&all) <= room {
            true => all.descriptor_bytes,
            false => all.descriptor_bytes.min(DESCRIPTOR_PAGE.max(largest(&|needs| needs.descriptor_bytes))),
        };
        let start = start(descriptor_bytes);
        overlays::plan(&each, &sizes, descriptor_bytes, start..room.max(start + largest(&routine_bytes)))
    }

    /// Adds the descriptors of a trace whose first command has this index, and returns the pieces of its first overlay.
    fn trace(&mut self, trace: &TraceCalls, first: u32) -> Vec<Piece> {
        let (stages, window) = (trace.stages(), Layout::CODE + self.code.resident_bytes);
        let (mut following, mut end) = (Vec::new(), first + trace.calls.len() as u32);
        self.code.item_counts.resize(end as usize - 1, 0);
        // Each overlay says where the next one is stored, so the last is written first.
        for overlay in self.overlays(&stages).iter().rev() {
            let calls: Vec<&Call> = stages[overlay.stages.clone()].iter().copied().flatten().collect();
            let (start, mut words) = (end - calls.len() as u32, Vec::new());
            for (index, call) in (start..).zip(calls) {
                let addresses = [4 * words.len() as u32, overlay.offsets[&call.kernel]].map(|offset| window + offset);
                self.code.item_counts[index as usize - 1] =
                    self.code.words.len() + words.len() + field::ITEMS as usize / 4;
                words.extend(call.descriptor(index, addresses, index + 1 == end && !following.is_empty(), self.layout));
            }
            words.extend(following.as_flattened());
            let descriptors = self.code.add(&words)..self.code.bytes();
            (following, end) = (self.pieces(overlay, descriptors), start);
        }
        following
    }

    /// The descriptors come last, since they overwrite the list. Neighbours are joined.
    fn pieces(&mut self, overlay: &Overlay, descriptors: Range<u32>) -> Vec<Piece> {
        let window = Layout::CODE + self.code.resident_bytes;
        let routines = overlay.loads.iter().map(|&(routine, offset)| (self.routines[routine].clone(), offset));
        let mut pieces: Vec<Piece> = Vec::new();
        for (Range { start, end }, offset) in routines.chain([(descriptors, 0)]) {
            let [source, destination, bytes] =
                [self.layout.store.offset.wrapping_add(start), window + offset, end - start];
            self.code.window_bytes = self.code.window_bytes.max(offset + bytes);
            match pieces.last_mut() {
                Some([from, to, length]) if [from.wrapping_add(*length), *to + *length] == [source, destination] => {
                    *length += bytes
                }
                _ => pieces.push([source, destination, bytes]),
            }
        }
        pieces
    }
}
