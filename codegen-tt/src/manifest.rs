//! Writes a schedule and its side tables down as a plan's manifest. Nothing else in the compiler makes those structs.

use typed_index_collections::TiVec;
use vttc_kernels::{Code, Items, L1Layout, RowSet};
use vttc_passes::Address;
use vttc_passes::schedule::{self, CommandId, Contents, Memory, RoutineId, ScheduleOptions, TraceId};
use vttc_plan::lane::Program;
use vttc_plan::{
    Access, Buffer, BufferId, Command, Home, Image, Kind, Lifetime, Manifest, Per, Ports, Stream, Trace, Work,
};

use crate::fit::Placed;
use crate::link::Routines;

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

pub fn per(items: Items) -> Per {
    match items.per_row {
        None => Per::Step,
        Some(RowSet::All) => Per::Row,
        Some(RowSet::Sampled) => Per::Sample,
    }
}

pub fn manifest(placed: &Placed, routines: &Routines, code: &Code, vocabulary: usize) -> Manifest {
    let Placed { schedule, sharding, placement } = placed;
    let ScheduleOptions { target, context, slots, safe_codes, .. } = schedule.options;
    let (programs, program_of) = programs(routines);
    let work = |command: CommandId| match schedule.commands[command].kernel.as_product() {
        Some(product) => Work::Product(product.stored()),
        None => Work::Lanes(program_of[routines.used[command]].expect("every other kernel is a lane program")),
    };
    let streams = placement.streams.iter().zip(&sharding.banks).map(|(stream, bank)| Stream {
        bank: bank.0,
        offset: stream.start.0,
        body_bytes: stream.segments[0],
        bytes: stream.bytes(),
    });
    let schedule::Ports { step, requests, events, history } = schedule.ports;
    let [step, requests, events, history] = [step, requests, events, history].map(buffer_id);
    Manifest {
        target,
        context,
        slots,
        vocabulary_size: vocabulary as u32,
        recurrent: schedule.buffers.iter().any(|buffer| buffer.contents == Contents::State),
        minus_zero: !safe_codes && sharding.streamed.iter().any(Option::is_some),
        streams: streams.collect(),
        buffers: buffers(placed),
        programs,
        traces: schedule.traces.keys().map(|id| trace(placed, id, &work)).collect(),
        ports: Ports { requests, history, events, step },
        image: Image {
            base: L1Layout::CODE,
            compute_entry: code.compute_entry,
            streamer_entry: code.streamer_entry,
            scratch_end: routines.scratch_end().0 as u32,
            scaler_entry: code.scaler_entry,
            released: vttc_plan::abi::RELEASED,
        },
    }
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
            Contents::Angles { .. } | Contents::PageTable => Kind::Table,
            Contents::KvCache => Kind::KvCache,
            Contents::State | Contents::History => Kind::State,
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
            (.., Memory::Leader) => Home::Hub,
            (.., Memory::Host) => Home::Host,
        };
        let data = buffer.is_constant().then_some(data_end);
        data_end += data.map_or(0, |_| buffer.bytes());
        let lifetime = placement.lifetimes[id].map(|life| {
            let start = schedule.commands_of(life.trace).next().expect("a trace has commands").0;
            Lifetime { trace: life.trace.0, first: life.first.0 - start, last: life.last.0 - start }
        });
        let (name, offset) = (buffer.name.clone(), offset(&placement.addresses[id]));
        Buffer { name, kind, home, offset, record_bytes: buffer.record_bytes, records: buffer.records, data, lifetime }
    });
    buffers.collect()
}

fn trace(Placed { schedule, sharding, placement }: &Placed, id: TraceId, work: &dyn Fn(CommandId) -> Work) -> Trace {
    let access = |access: &schedule::Access| Access {
        buffer: buffer_id(access.buffer),
        records: schedule.buffers[access.buffer].records,
        writes: access.operand.writes(),
    };
    let command = |id: CommandId, barrier: bool| {
        let command = &schedule.commands[id];
        Command {
            name: command.name.clone(),
            work: work(id),
            operands: command.accesses.iter().map(access).collect(),
            items: command.items().count,
            per: per(command.items()),
            first_core: sharding.deals[id].first.0,
            barrier,
        }
    };
    let commands = schedule.stages(id).flat_map(|stage| stage.iter().map(|&id| command(id, Some(&id) == stage.last())));
    let trace = &schedule.traces[id];
    Trace {
        name: trace.name.into(),
        rows: trace.rows,
        commands: commands.collect(),
        body: schedule.phases[trace.phases[0]].commands().count() as u32,
        ring: placement.rings[id].0 as u32,
    }
}
