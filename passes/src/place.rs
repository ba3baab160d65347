//! Gives every buffer its address.
//!
//! A bank holds first the buffers that are spread over all banks, at the same offsets in each, and then the streams of
//! its cores. L1 holds scratch memory, the running trace's activations, that trace's weight ring in all that is left, and at
//! the top the buffers that outlive a step. Only one trace runs at a time, so the traces' activations overlap. A stage with
//! few activations may have much scratch memory, and the other way round.

use std::ops::Range;

use typed_index_collections::{TiVec, ti_vec};
use vttc_kernels::{L1Layout, RING_SLACK, STREAM_CHUNK};
use vttc_plan::abi;

use crate::schedule::{
    BankId, Buffer, BufferId, CommandId, Contents, CoreId, DramAddr, HostAddr, L1Addr, Memory, PhaseId, Schedule,
    TraceId,
};
use crate::{Interval, Sharding, pack};

/// The ring must hold the widest tile beside the chunks in flight.
const LEAST_RING: u64 = 2 * RING_SLACK as u64 + 4 * STREAM_CHUNK as u64;

#[derive(Clone, Debug)]
pub struct Placement {
    pub addresses: TiVec<BufferId, Address>,
    /// Of each activation.
    pub lifetimes: TiVec<BufferId, Option<Lifetime>>,
    pub streams: TiVec<CoreId, Stream>,
    /// The segments of every stream that each phase takes.
    pub segments: TiVec<PhaseId, Range<u32>>,
    /// The end of what each bank holds.
    pub bank_heights: TiVec<BankId, DramAddr>,
    pub dram_workspace: Workspace,
    pub l1_workspace: Workspace,
    /// Where each trace's ring starts.
    pub rings: TiVec<TraceId, L1Addr>,
    /// Where they all end, with their slack.
    pub ring_end: L1Addr,
    /// Where each trace's scratch memory and activations end.
    pub l1_heights: TiVec<TraceId, u64>,
    /// How many more bytes of L1 the plan would need.
    pub l1_shortfall: u64,
}

/// Where a buffer's first record is, in each bank or core that has some of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Banks(DramAddr),
    L1(L1Addr),
    Host(HostAddr),
    /// One for each core of the buffer's [`crate::Deal`], in that core's bank.
    Streams(Vec<DramAddr>),
}

/// The first and the last command during which an activation keeps its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    pub trace: TraceId,
    pub first: CommandId,
    pub last: CommandId,
}

/// One core's weights, back to back in the order in which it multiplies them.
#[derive(Clone, Debug)]
pub struct Stream {
    pub start: DramAddr,
    /// The bytes of each.
    pub segments: Vec<u64>,
}

/// The bytes that activations take in each bank or core, and the least that any placement could.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workspace {
    pub bytes: u64,
    pub lower_bound: u64,
}

impl Stream {
    pub fn bytes(&self) -> u64 {
        self.segments.iter().sum()
    }
}

pub fn place(schedule: &Schedule, sharding: &Sharding, scratch_ends: &TiVec<CommandId, L1Addr>) -> Placement {
    let (banks, cores, lifetimes) = (schedule.options.target.banks(), schedule.options.cores, lifetimes(schedule));
    let fill =
        |start: u64, spread: &dyn Fn(BufferId, &Buffer) -> Option<u32>| fill(schedule, &lifetimes, start, spread);
    let host = fill(abi::HOST_BUFFERS.start.into(), &|_, buffer| (buffer.memory == Memory::Host).then_some(1));
    let dram =
        fill(0, &|id, buffer| (buffer.memory == Memory::Dram && sharding.streamed[id].is_none()).then_some(banks));
    let in_l1 = |_, buffer: &Buffer| match buffer.memory {
        Memory::Cores => Some(cores),
        Memory::Everywhere | Memory::Leader => Some(1),
        Memory::Dram | Memory::Host => None,
    };
    let mut l1 = fill(0, &in_l1);
    let ring_end = u64::from(L1Layout::CODE).saturating_sub(l1.lasting_bytes);
    l1.turn_over(schedule, &lifetimes, scratch_ends, ring_end);

    let mut bank_heights = ti_vec![DramAddr(dram.end()); banks as usize];
    let (contents, segments) = segments(schedule, sharding);
    let streams = streams(&contents, sharding, &mut bank_heights);
    let in_streams = addresses_in_streams(schedule, &contents, &streams);
    let addresses = in_streams.into_iter_enumerated().map(|(id, in_streams)| {
        (in_streams.map(Address::Streams))
            .or(dram.offsets[id].map(|offset| Address::Banks(DramAddr(offset))))
            .or(l1.offsets[id].map(|offset| Address::L1(L1Addr(offset))))
            .or(host.offsets[id].map(|offset| Address::Host(HostAddr(offset))))
            .expect("every memory has been filled")
    });

    let ring = |&end: &u64| {
        let last = ring_end.saturating_sub(RING_SLACK.into());
        let bytes = last.saturating_sub(end) / u64::from(STREAM_CHUNK) * u64::from(STREAM_CHUNK);
        L1Addr(last.saturating_sub(bytes.max(LEAST_RING)))
    };
    Placement {
        addresses: addresses.collect(),
        streams,
        segments,
        bank_heights,
        dram_workspace: dram.workspace,
        l1_workspace: l1.workspace,
        rings: l1.ends.iter().map(ring).collect(),
        ring_end: L1Addr(ring_end),
        l1_shortfall: (l1.end() + LEAST_RING + u64::from(RING_SLACK) + l1.lasting_bytes)
            .saturating_sub(L1Layout::CODE.into()),
        l1_heights: l1.ends,
        lifetimes,
    }
}

/// The most bytes that the activations which are spread over the cores take of one at a time. No placement is lower.
pub fn most_alive_in_cores(schedule: &Schedule) -> u64 {
    let mut alive: TiVec<CommandId, u64> = ti_vec![0; schedule.commands.len()];
    for (buffer, life) in schedule.buffers.iter().zip(lifetimes(schedule)) {
        if let (Memory::Cores, Some(life)) = (buffer.memory, life) {
            alive[life.first..=life.last].iter_mut().for_each(|bytes| *bytes += buffer.share(schedule.options.cores));
        }
    }
    alive.into_iter().max().unwrap_or(0)
}

/// The commands of a stage run side by side, so an activation lives through the whole of each stage that uses it.
fn lifetimes(schedule: &Schedule) -> TiVec<BufferId, Option<Lifetime>> {
    let mut lifetimes = ti_vec![None; schedule.buffers.len()];
    for trace in schedule.traces.keys() {
        for stage in schedule.stages(trace) {
            let (first, last) = (stage[0], stage[stage.len() - 1]);
            for access in stage.iter().flat_map(|&id| &schedule.commands[id].accesses) {
                if schedule.buffers[access.buffer].contents == Contents::Activation {
                    let lifetime: &mut Option<Lifetime> = &mut lifetimes[access.buffer];
                    lifetime.get_or_insert(Lifetime { trace, first, last }).last = last;
                }
            }
        }
    }
    lifetimes
}

/// The buffers of one memory.
struct Filled {
    offsets: TiVec<BufferId, Option<u64>>,
    /// Where they end while each trace runs.
    ends: TiVec<TraceId, u64>,
    workspace: Workspace,
    /// In each bank or core: each buffer's bytes, and those of all that outlive a step.
    sizes: TiVec<BufferId, u64>,
    lasting_bytes: u64,
}

impl Filled {
    fn end(&self) -> u64 {
        self.ends.iter().copied().max().unwrap_or(0)
    }

    /// For L1, after filling it from 0. Moves the buffers that outlive a step to `top`, and hangs each trace's activations
    /// downwards from the lowest address that keeps them clear of every stage's scratch memory.
    fn turn_over(
        &mut self,
        schedule: &Schedule,
        lifetimes: &TiVec<BufferId, Option<Lifetime>>,
        scratch_ends: &TiVec<CommandId, L1Addr>,
        top: u64,
    ) {
        let depth = |filled: &Filled, id: BufferId| Some(filled.offsets[id]? - filled.lasting_bytes + filled.sizes[id]);
        let mut depths: TiVec<CommandId, u64> = ti_vec![0; schedule.commands.len()];
        for (id, life) in lifetimes.iter_enumerated().filter_map(|(id, life)| Some((id, (*life)?))) {
            let own = depth(self, id).unwrap_or(0);
            depths[life.first..=life.last].iter_mut().for_each(|depth| *depth = own.max(*depth));
        }
        for trace in schedule.traces.keys() {
            // A core that is done with a stage goes on into the next one's first command.
            let next = schedule.stages(trace).skip(1).map(|stage| Some(&stage[0])).chain([None]);
            let heights = schedule.stages(trace).zip(next).map(|(stage, next)| {
                depths[stage[0]] + stage.iter().chain(next).map(|&id| scratch_ends[id].0).fold(0, u64::max)
            });
            self.ends[trace] = heights.fold(0, u64::max);
        }
        for id in schedule.buffers.keys() {
            self.offsets[id] = match lifetimes[id] {
                Some(life) => depth(self, id).map(|depth| self.ends[life.trace] - depth),
                None => self.offsets[id].map(|offset| top + offset),
            };
        }
    }
}

/// Fills a memory from `start` on. `spread` picks its buffers, and says over how many banks or cores each is spread.
fn fill(
    schedule: &Schedule,
    lifetimes: &TiVec<BufferId, Option<Lifetime>>,
    start: u64,
    spread: &dyn Fn(BufferId, &Buffer) -> Option<u32>,
) -> Filled {
    let (mut offsets, mut sizes, mut end) =
        (ti_vec![None; schedule.buffers.len()], ti_vec![0; schedule.buffers.len()], start);
    let mut activations: TiVec<TraceId, (Vec<BufferId>, Vec<Interval>)> =
        ti_vec![Default::default(); schedule.traces.len()];
    for (id, buffer) in schedule.buffers.iter_enumerated() {
        let Some(spread) = spread(id, buffer) else { continue };
        let size = buffer.share(spread);
        sizes[id] = size;
        match lifetimes[id] {
            Some(Lifetime { trace, first, last }) => {
                activations[trace].0.push(id);
                activations[trace].1.push(Interval { first: first.into(), last: last.into(), size });
            }
            None => (offsets[id], end) = (Some(end), end + size),
        }
    }
    let (mut ends, mut workspace) = (TiVec::new(), Workspace::default());
    for (members, intervals) in activations {
        let packing = pack(&intervals, None);
        members.into_iter().zip(packing.offsets).for_each(|(id, offset)| offsets[id] = Some(end + offset));
        ends.push(end + packing.height);
        workspace = Workspace {
            bytes: workspace.bytes.max(packing.height),
            lower_bound: workspace.lower_bound.max(packing.lower_bound),
        };
    }
    Filled { offsets, ends, workspace, sizes, lasting_bytes: end - start }
}

/// Some records of a weight that the streams hold, as the bytes that each of its cores has.
struct Streamed {
    buffer: BufferId,
    shares: Vec<(CoreId, u64)>,
}

/// The weights in each segment, and the segments of each phase. Phases that take the same weights share their segments.
/// A drafter may take just the first bands of the model's head, which then has one segment for those and one for the rest.
fn segments(schedule: &Schedule, sharding: &Sharding) -> (Vec<Vec<Streamed>>, TiVec<PhaseId, Range<u32>>) {
    let taken = |phase: &crate::schedule::Phase| -> Vec<(BufferId, u32)> {
        let commands = phase.commands().map(|id| &schedule.commands[id]);
        commands.filter_map(|command| Some((command.streamed()?, command.items().count))).collect()
    };
    let part = |buffer: BufferId, records: Range<u32>| {
        let deal = sharding.streamed[buffer].expect("a product's weights have their cores");
        let mut before = deal.shares(records.start, schedule.options.cores).map(|(_, count)| count);
        let bytes = u64::from(schedule.buffers[buffer].record_bytes);
        let shares = deal.shares(records.end, schedule.options.cores);
        Streamed {
            buffer,
            shares: shares.map(|(core, count)| (core, u64::from(count - before.next().unwrap_or(0)) * bytes)).collect(),
        }
    };
    let all: TiVec<PhaseId, _> = schedule.phases.iter().map(taken).collect();
    let (mut contents, mut ranges) = (Vec::new(), TiVec::<PhaseId, Option<Range<u32>>>::from(vec![None; all.len()]));
    for (phase, weights) in all.iter_enumerated().filter(|(_, weights)| !weights.is_empty()) {
        if ranges[phase].is_some() {
            continue;
        }
        let first = contents.len() as u32;
        let start = all.iter().find(|other| match (&other[..], &weights[..]) {
            ([(buffer, fewer)], [(whole, count)]) => buffer == whole && fewer < count,
            _ => false,
        });
        contents.extend(start.map(|start| vec![part(start[0].0, 0..start[0].1)]));
        contents
            .push(weights.iter().map(|&(buffer, count)| part(buffer, start.map_or(0, |it| it[0].1)..count)).collect());
        for (other, range) in all.iter().zip(&mut ranges) {
            if other == weights || Some(other) == start {
                *range = Some(first..if other == weights { contents.len() as u32 } else { first + 1 });
            }
        }
    }
    (contents, ranges.into_iter().map(Option::unwrap_or_default).collect())
}

/// Stacks the streams on their banks.
fn streams(
    contents: &[Vec<Streamed>],
    sharding: &Sharding,
    bank_heights: &mut TiVec<BankId, DramAddr>,
) -> TiVec<CoreId, Stream> {
    let mut segments: TiVec<CoreId, Vec<u64>> = ti_vec![vec![0; contents.len()]; sharding.banks.len()];
    for (segment, weights) in contents.iter().enumerate() {
        weights.iter().flat_map(|it| &it.shares).for_each(|&(core, bytes)| segments[core][segment] += bytes);
    }
    let stack = |(segments, &bank): (Vec<u64>, &BankId)| {
        let stream = Stream { start: bank_heights[bank], segments };
        bank_heights[bank].0 += stream.bytes();
        stream
    };
    segments.into_iter().zip(&sharding.banks).map(stack).collect()
}

fn addresses_in_streams(
    schedule: &Schedule,
    contents: &[Vec<Streamed>],
    streams: &TiVec<CoreId, Stream>,
) -> TiVec<BufferId, Option<Vec<DramAddr>>> {
    let mut next: TiVec<CoreId, u64> = streams.iter().map(|stream| stream.start.0).collect();
    let mut addresses: TiVec<BufferId, Option<Vec<DramAddr>>> = ti_vec![None; schedule.buffers.len()];
    for Streamed { buffer, shares } in contents.iter().flatten() {
        let known = addresses[*buffer].get_or_insert_default();
        known.extend(shares.iter().skip(known.len()).map(|&(core, _)| DramAddr(next[core])));
        shares.iter().for_each(|&(core, bytes)| next[core] += bytes);
    }
    addresses
}
