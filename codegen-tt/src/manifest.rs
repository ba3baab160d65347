//! Writes a schedule and its side tables down as a plan's manifest. Nothing else in the compiler makes those structs.

use std::collections::BTreeMap;

use typed_index_collections::TiVec;
use vttc_kernels::{Built, Code, L1Layout};
use vttc_passes::schedule::{self, BankId, CommandId, Contents, Memory, RoutineId, ScheduleOptions, TraceId};
use vttc_passes::{Address, Schedule};
use vttc_plan::lane::Program;
use vttc_plan::mailbox::port;
use vttc_plan::{
    Access, Buffer, BufferId, Command, Extent, Home, Image, Kind, Lifetime, Manifest, Overlays, Phase, RowSet, Segment,
    Stream, Trace, Work,
};

use crate::fit::Placed;
use crate::link::{self, Routines};

/// A plan has the schedule's buffers, in the same order.
pub fn buffer_id(id: schedule::BufferId) -> BufferId {
    BufferId(id.0)
}

/// Where a buffer starts in each bank or core. One in the streams has an address in each, and 0 here.
pub fn offset(address: &Address) -> u64 {
    match address {
        Address::Banks(address) => address.0,
        Address::L1(address) => address.0,
        Address::Host(address) => address.0,
        Address::Streams(_) => 0,
    }
}

pub fn manifest(placed: &Placed, routines: &Routines, code: &Code, vocabulary: usize) -> Manifest {
    let Placed { schedule, sharding, placement } = placed;
    let ScheduleOptions { target, chips, context, slots, drafts, rows, safe_codes, .. } = schedule.options;
    let (programs, program_of) = programs(routines);
    let work = |command: CommandId| {
        let (kernel, routine) = (&schedule.commands[command].kernel, routines.used[command]);
        let work = (kernel.as_product().map(|product| Work::Product(product.stored())))
            .or(kernel.as_wide_product().map(|wide| Work::WideProduct(wide.stored())))
            .or(kernel.as_expert_product().map(Work::ExpertProduct))
            .or(kernel.as_exchange().map(Work::Exchange))
            .or(program_of[routine].map(Work::Lanes));
        (work.expect("every other kernel is a lane program"), routines.built[routine].scratch_end())
    };
    let streams = placement.streams.iter().zip(&sharding.banks).map(|(own, &bank)| stream(own, bank));
    let has_experts = schedule.commands.iter().any(|command| command.kernel.as_expert_product().is_some());
    let store = link::store(placement);
    Manifest {
        target,
        context,
        slots,
        vocabulary_size: vocabulary as u32,
        pool_pages: Some(schedule.options.pool_pages()),
        state_versions: if schedule.has_state() { schedule.options.versions() } else { 0 },
        drafts,
        minus_zero: !safe_codes && (has_experts || sharding.streamed.iter().any(Option::is_some)),
        chips,
        streams: streams.collect(),
        buffers: buffers(placed),
        row_sets: RowSet::of_the_step(
            buffer_id(schedule.ports.step),
            schedule.options.most_rows(),
            schedule.options.samples(rows),
        ),
        programs,
        traces: schedule.traces.keys().map(|id| trace(placed, id, &work)).collect(),
        ports: ports(schedule),
        image: Image {
            base: L1Layout::CODE,
            compute_entry: code.compute_entry,
            streamer_entry: code.streamer_entry,
            scratch_end: routines.built.iter().map(Built::scratch_end).fold(0, u32::max),
            ring_end: placement.ring_end.0 as u32,
            packer_entry: code.packer_entry,
            scaler_entry: code.scaler_entry,
            released: vttc_plan::abi::RELEASED,
            overlays: Some(Overlays {
                bank: store.bank,
                offset: store.offset.into(),
                resident_bytes: code.resident_bytes,
                window_bytes: code.window_bytes,
            }),
        },
    }
}

fn stream(stream: &vttc_passes::Stream, bank: BankId) -> Stream {
    let segments = stream
        .segments
        .iter()
        .scan(stream.start.0, |next, &bytes| Some(Segment { offset: std::mem::replace(next, *next + bytes), bytes }));
    Stream { bank: bank.0, segments: segments.collect() }
}

fn ports(schedule: &Schedule) -> BTreeMap<String, BufferId> {
    let schedule::Ports { step, requests, events, history, lookup, steering } = schedule.ports;
    let pages = schedule.buffers.position(|buffer| buffer.contents == Contents::PageTable);
    let always = [(port::STEP, step), (port::REQUESTS, requests), (port::EVENTS, events), (port::HISTORY, history)];
    let ports = always
        .into_iter()
        .chain([(port::STEERING, steering)])
        .chain(pages.map(|pages| (port::PAGES, pages)))
        .chain(lookup.map(|tables| (port::LOOKUP, tables)));
    ports.map(|(name, id)| (name.into(), buffer_id(id))).collect()
}

/// The lane programs, and the index among them of each routine that has one.
fn programs(routines: &Routines) -> (Vec<Program>, TiVec<RoutineId, Option<u32>>) {
    let mut programs = Vec::new();
    let indices = routines.built.iter().map(|built| {
        programs.push(built.program()?);
        Some(programs.len() as u32 - 1)
    });
    let indices = indices.collect();
    (programs, indices)
}

/// The constants lie in the data section back to back, in the order of their buffers.
fn buffers(Placed { schedule, sharding, placement }: &Placed) -> Vec<Buffer> {
    let mut data_end = 0;
    let buffers = schedule.buffers.iter_enumerated().map(|(id, buffer)| {
        let kind = match buffer.contents {
            Contents::Weight(_) => Kind::Weight,
            Contents::Angles { .. } | Contents::Chip => Kind::Table,
            Contents::PageTable => Kind::PageTable,
            Contents::KvCache => Kind::KvCache,
            Contents::State | Contents::Window(_) => Kind::State,
            Contents::History => Kind::History,
            Contents::Activation => Kind::Activation,
            Contents::Control => Kind::Control,
        };
        let home = match (sharding.streamed[id], &placement.addresses[id], buffer.memory) {
            (Some(deal), Address::Streams(addresses), _) => {
                Home::Streams { first_core: deal.first.0, offsets: addresses.iter().map(|at| at.0).collect() }
            }
            (.., Memory::Dram) => Home::Banks,
            (.., Memory::Cores) => Home::Cores,
            (.., Memory::Everywhere) => Home::Everywhere,
            (.., Memory::Leader) => Home::Leader,
            (.., Memory::Host) => Home::Host,
        };
        let data = buffer.is_constant().then_some(data_end);
        data_end += schedule.stored_bytes(buffer);
        let lifetime = placement.lifetimes[id].map(|life| {
            let start = schedule.commands_of(life.trace).next().expect("a trace has commands").0;
            Lifetime { trace: life.trace.0, first: life.first.0 - start, last: life.last.0 - start }
        });
        let (name, offset) = (buffer.name.clone(), offset(&placement.addresses[id]));
        Buffer {
            name,
            kind,
            home,
            offset,
            record_bytes: buffer.record_bytes,
            records: buffer.records,
            data,
            is_cut: buffer.is_cut(),
            lifetime,
        }
    });
    buffers.collect()
}

fn access(schedule::Access { operand, buffer, extent }: &schedule::Access) -> Access {
    let schedule::Extent { rows, per_row, touched } = extent;
    let extent = Extent { rows: *rows, stride: *per_row, first: touched.start, count: touched.end - touched.start };
    Access { buffer: buffer_id(*buffer), mode: operand.mode, extent }
}

/// `work` also says where a command's scratch memory ends.
fn trace(
    Placed { schedule, sharding, placement }: &Placed,
    id: TraceId,
    work: &dyn Fn(CommandId) -> (Work, u32),
) -> Trace {
    let command = |id: CommandId, barrier: bool| {
        let (command, items) = (&schedule.commands[id], schedule.commands[id].items());
        let (work, scratch_end) = work(id);
        Command {
            name: command.name.clone(),
            work,
            scratch_end,
            operands: command.accesses.iter().map(access).collect(),
            items: items.count,
            per_row: items.per_row.map(|rows| rows.id()),
            first_core: sharding.deals[id].first.0,
            barrier,
        }
    };
    let trace = &schedule.traces[id];
    let phases = trace.phases.iter().map(|&phase| {
        let (segments, phase) = (placement.segments[phase].clone(), &schedule.phases[phase]);
        let commands =
            phase.stages.iter().flat_map(|stage| stage.iter().map(|&id| command(id, Some(&id) == stage.last())));
        Phase {
            name: phase.name.into(),
            needs: phase.needs.map(|rows| rows.id()),
            segments,
            commands: commands.collect(),
        }
    });
    Trace { name: trace.name.into(), rows: trace.rows, phases: phases.collect(), ring: placement.rings[id].0 as u32 }
}
