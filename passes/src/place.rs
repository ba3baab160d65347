//! Gives every buffer its address.
//!
//! Each bank holds the buffers that are dealt out over the banks, at the same offsets in all, then the streams of its
//! cores. L1 holds scratch memory, the lasting buffers, a trace's activations, and in all that is left its weight ring. In
//! both, the activations of all traces share one workspace.

use vttc_kernels::{Kernel, L1Layout, RING_SLACK, STREAM_CHUNK};
use vttc_plan::{Buffer, Home, Kind, Stream, abi};

use crate::{Interval, Schedule, ScheduleOptions, pack, shard};

/// The ring must hold the widest tile beside the chunks in flight.
const LEAST_RING: u64 = 2 * RING_SLACK as u64 + 4 * STREAM_CHUNK as u64;

/// The bytes that activations take in each bank or core, and the least that any placement could.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workspace {
    pub bytes: u64,
    pub lower_bound: u64,
}

pub struct Placement {
    pub streams: Vec<Stream>,
    /// The end of what each bank holds.
    pub bank_heights: Vec<u64>,
    pub dram_workspace: Workspace,
    pub l1_workspace: Workspace,
    /// Where each trace's ring starts.
    pub rings: Vec<u32>,
    /// How many more bytes of L1 the plan would need.
    pub l1_shortfall: u64,
}

pub fn place(schedule: &mut Schedule, options: &ScheduleOptions, scratch_end: u32) -> Placement {
    let banks = options.target.banks();
    let traces = schedule.traces.len() as u32;
    let mut fill =
        |start: u64, share: &dyn Fn(&Buffer) -> Option<u32>| fill(&mut schedule.buffers, traces, start, share);
    fill(abi::HOST_BUFFERS.start.into(), &|buffer| (buffer.home == Home::Host).then_some(buffer.records));
    let (dram_ends, dram_workspace) =
        fill(0, &|buffer| (buffer.home == Home::Banks).then(|| buffer.records.div_ceil(banks)));
    let (l1_ends, l1_workspace) = fill(scratch_end.into(), &|buffer| match buffer.home {
        Home::Cores => Some(buffer.records.div_ceil(options.cores)),
        Home::Everywhere | Home::Hub => Some(buffer.records),
        _ => None,
    });

    let ring_end = u64::from(L1Layout::CODE - RING_SLACK);
    let ring = |&end: &u64| {
        let bytes = ring_end.saturating_sub(end) / u64::from(STREAM_CHUNK) * u64::from(STREAM_CHUNK);
        (ring_end - bytes.max(LEAST_RING)) as u32
    };
    let [dram_end, l1_end] = [&dram_ends, &l1_ends].map(|ends| ends.iter().copied().max().unwrap_or(0));
    let mut bank_heights = vec![dram_end; banks as usize];
    let streams = place_streams(schedule, options, &mut bank_heights);
    Placement {
        streams,
        bank_heights,
        dram_workspace,
        l1_workspace,
        rings: l1_ends.iter().map(ring).collect(),
        l1_shortfall: (l1_end + LEAST_RING).saturating_sub(ring_end),
    }
}

/// Places, from `start` on, the buffers for which `share` gives the records in one bank or core. Returns their end
/// in each trace.
fn fill(
    buffers: &mut [Buffer],
    traces: u32,
    start: u64,
    share: &dyn Fn(&Buffer) -> Option<u32>,
) -> (Vec<u64>, Workspace) {
    let mut end = start;
    let mut by_trace: Vec<(Vec<&mut Buffer>, Vec<Interval>)> = (0..traces).map(|_| Default::default()).collect();
    for buffer in buffers {
        let Some(size) = share(buffer).map(|records| u64::from(records) * u64::from(buffer.record_bytes)) else {
            continue;
        };
        match buffer.lifetime.filter(|_| buffer.kind == Kind::Activation) {
            Some(life) => {
                let (members, intervals) = &mut by_trace[life.trace as usize];
                intervals.push(Interval { first: life.first as usize, last: life.last as usize, size });
                members.push(buffer);
            }
            None => (buffer.offset, end) = (end, end + size),
        }
    }
    let (mut ends, mut workspace) = (Vec::new(), Workspace::default());
    for (members, intervals) in by_trace {
        let packing = pack(&intervals, None);
        members.into_iter().zip(packing.offsets).for_each(|(buffer, offset)| buffer.offset = end + offset);
        ends.push(end + packing.height);
        workspace = Workspace {
            bytes: workspace.bytes.max(packing.height),
            lower_bound: workspace.lower_bound.max(packing.lower_bound),
        };
    }
    (ends, workspace)
}

/// Every trace multiplies the same matrices in the same order, so the first one gives the streams.
fn place_streams(schedule: &mut Schedule, options: &ScheduleOptions, bank_heights: &mut [u64]) -> Vec<Stream> {
    let (cores, trace) = (options.cores, &schedule.traces[1]);
    let mut streams: Vec<Stream> =
        shard::banks(options.target, cores).into_iter().map(|bank| Stream { bank, ..Stream::default() }).collect();
    for (index, command) in trace.commands.iter().enumerate() {
        let Kernel::Product { .. } = command.kernel else { continue };
        let weights = &mut schedule.buffers[command.operands[1].buffer.0 as usize];
        let Home::Streams { offsets, .. } = &mut weights.home else { unreachable!("its items were dealt out") };
        let spread = offsets.len() as u32;
        for (turn, offset) in (0..).zip(offsets) {
            let stream = &mut streams[((command.first_core + turn) % cores) as usize];
            *offset = stream.bytes;
            stream.bytes += u64::from((weights.records - turn).div_ceil(spread)) * u64::from(weights.record_bytes);
            if index < trace.body {
                stream.body_bytes = stream.bytes;
            }
        }
    }
    for stream in &mut streams {
        stream.offset = bank_heights[stream.bank as usize];
        bank_heights[stream.bank as usize] += stream.bytes;
    }
    for buffer in &mut schedule.buffers {
        if let Home::Streams { first_core, offsets } = &mut buffer.home {
            (*first_core..).zip(offsets).for_each(|(core, offset)| *offset += streams[(core % cores) as usize].offset);
        }
    }
    streams
}
