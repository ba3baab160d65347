//! The schedule's verifier. A schedule that passes has these properties:
//!
//! - every phase is in one trace, every command in one stage, and commands are numbered in the order in which they run;
//! - each command has the operands and the extents that its kernel declares, within the kernel's limits;
//! - each access lies inside its buffer, whose records have the declared size;
//! - what a kernel needs in its own L1 is there, and what it takes from the ring is a weight;
//! - no command writes a constant;
//! - nothing in a stage touches the records that something else in it writes, but for a result that its kernel may put
//!   over an operand;
//! - a command whose result is broadcast is the last of its stage;
//! - an activation belongs to one trace, and each record that is read of it was written in an earlier stage;
//! - the model's traces all take the same weights from the rings, each once, in the same order and phases. Only the
//!   body of a wide trace takes none. The same holds for the drafter's.
//!
//! Sharding, placement and code generation rely on these. The plan's checker then proves the result on its own.

use typed_index_collections::{TiVec, ti_vec};
use vttc_kernels::{Items, RESULT, Route};

use super::{Access, BufferId, Command, CommandId, Contents, Extent, Memory, Schedule, Stage, TraceId};

/// Everything that is wrong with a schedule, one thing to a line.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct Violations(pub Vec<String>);

pub fn verify(schedule: &Schedule) -> Result<(), Violations> {
    // Each group of rules relies on those before it.
    for rules in [order, declarations, flow, streams] {
        let mut found = Vec::new();
        rules(schedule, &mut found);
        if !found.is_empty() {
            return Err(Violations(found));
        }
    }
    Ok(())
}

fn named(schedule: &Schedule, command: CommandId) -> String {
    format!("{command} {:?}", schedule.commands[command].name)
}

fn order(schedule: &Schedule, found: &mut Vec<String>) {
    if schedule.traces.len() < 2 {
        found.push("there is no trace besides the scheduler's".into());
    }
    if !schedule.traces.iter().flat_map(|trace| trace.phases.iter().copied()).eq(schedule.phases.keys()) {
        found.push("the traces do not list each phase once, in order".into());
    }
    if !schedule.phases.iter().flat_map(|phase| phase.commands()).eq(schedule.commands.keys()) {
        found.push("the stages do not list each command once, in order".into());
    }
}

fn declarations(schedule: &Schedule, found: &mut Vec<String>) {
    for (id, trace) in schedule.traces.iter_enumerated() {
        for id in schedule.commands_of(id) {
            let command = &schedule.commands[id];
            let mut report = |problem: String| found.push(format!("{}: {problem}", named(schedule, id)));
            command.kernel.limits().unwrap_or_else(&mut report);
            if !command.accesses.iter().map(|access| &access.operand).eq(&command.kernel.operands()) {
                report("its operands are not those that its kernel declares".into());
            }
            for access in &command.accesses {
                if let Err(problem) = self::access(schedule, command, access, trace.rows) {
                    report(format!("its operand `{}`, {}, {problem}", access.operand.name, access.buffer));
                }
            }
        }
    }
}

fn access(schedule: &Schedule, command: &Command, access: &Access, trace_rows: u32) -> Result<(), &'static str> {
    let Access { operand, buffer, extent } = access;
    let buffer = schedule.buffers.get(*buffer).ok_or("does not exist")?;
    let is_reached = match (operand.route, buffer.memory) {
        (Route::Noc | Route::Aside, _) | (Route::Local, Memory::Everywhere) => true,
        (Route::Local, Memory::Leader) => command.items() == Items { count: 1, per_row: None },
        (Route::Ring, Memory::Dram) => matches!(buffer.contents, Contents::Weight(_)),
        _ => false,
    };
    let rules = [
        (*extent == schedule.options.extent(&operand.records, trace_rows), "does not have the declared extent"),
        (operand.records.bytes.is_none_or(|bytes| bytes == buffer.record_bytes), "has records of another size"),
        (extent.records() <= buffer.records, "is too short"),
        (is_reached, "is not where the kernel looks for it"),
        (!(operand.writes() && buffer.is_constant()), "is a constant, and is written"),
    ];
    rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, problem)| Err(problem))
}

fn flow(schedule: &Schedule, found: &mut Vec<String>) {
    let mut owners: TiVec<BufferId, Option<TraceId>> = ti_vec![None; schedule.buffers.len()];
    let mut written: TiVec<BufferId, Vec<&Extent>> = ti_vec![Vec::new(); schedule.buffers.len()];
    for trace in schedule.traces.keys() {
        for stage in schedule.stages(trace) {
            races(schedule, stage, found);
            let activations = || {
                let is_activation = |buffer: BufferId| schedule.buffers[buffer].contents == Contents::Activation;
                accesses(schedule, stage).filter(move |(_, access)| is_activation(access.buffer))
            };
            for (command, Access { operand, buffer, extent }) in activations() {
                if *owners[*buffer].get_or_insert(trace) != trace {
                    found.push(format!("{}: {buffer} is an activation of another trace", named(schedule, command)));
                } else if operand.reads() && !covers(&written[*buffer], extent) {
                    found
                        .push(format!("{}: it reads records of {buffer} that are unwritten", named(schedule, command)));
                }
            }
            for (_, access) in activations().filter(|(_, access)| access.operand.writes()) {
                written[access.buffer].push(&access.extent);
            }
        }
    }
}

fn accesses<'s>(schedule: &'s Schedule, stage: &'s Stage) -> impl Iterator<Item = (CommandId, &'s Access)> {
    stage.iter().flat_map(|&id| schedule.commands[id].accesses.iter().map(move |access| (id, access)))
}

fn covers(written: &[&Extent], read: &Extent) -> bool {
    let has_rows = |extent: &&&Extent| extent.per_row == read.per_row && extent.rows >= read.rows;
    read.touched.clone().all(|record| written.iter().filter(has_rows).any(|extent| extent.touched.contains(&record)))
}

fn races(schedule: &Schedule, stage: &Stage, found: &mut Vec<String>) {
    for (index, (command, access)) in accesses(schedule, stage).enumerate() {
        for (earlier, other) in accesses(schedule, stage).take(index) {
            let in_place = |result: &Access, over: &Access| {
                earlier == command && result.operand.name == RESULT && over.operand.may_be_overwritten
            };
            if access.conflicts_with(other) && !in_place(access, other) && !in_place(other, access) {
                let [command, earlier] = [command, earlier].map(|id| named(schedule, id));
                found.push(format!("{command}: it races with {earlier} for {}", access.buffer));
            }
        }
    }
    for &command in stage.iter().rev().skip(1) {
        if let Some(buffer) = schedule.broadcast(&schedule.commands[command]) {
            found.push(format!("{}: no barrier follows it, to broadcast {buffer}", named(schedule, command)));
        }
    }
}

fn streams(schedule: &Schedule, found: &mut Vec<String>) {
    for traces in [Vec::from_iter(schedule.model_traces()), Vec::from_iter(schedule.drafter_traces())] {
        take_the_same(schedule, &traces, found);
    }
}

fn take_the_same(schedule: &Schedule, traces: &[TraceId], found: &mut Vec<String>) {
    let Some(&narrowest) = traces.first() else { return };
    let taken = |trace: TraceId| -> Vec<Vec<BufferId>> {
        let phases = schedule.traces[trace].phases.iter().map(|&phase| schedule.phases[phase].commands());
        phases.map(|commands| commands.filter_map(|id| schedule.commands[id].streamed()).collect()).collect()
    };
    let first = taken(narrowest);
    let mut is_taken: TiVec<BufferId, bool> = ti_vec![false; schedule.buffers.len()];
    for &buffer in first.iter().flatten() {
        if std::mem::replace(&mut is_taken[buffer], true) {
            found.push(format!("{buffer} {:?} is taken from the rings twice", schedule.buffers[buffer].name));
        }
    }
    let wide: Vec<Vec<BufferId>> = [Vec::new()].into_iter().chain(first.iter().skip(1).cloned()).collect();
    let expected = |trace: TraceId| if schedule.traces[trace].is_wide() { &wide } else { &first };
    for trace in traces.iter().filter(|&&trace| taken(trace) != *expected(trace)) {
        found.push(format!("{trace} does not take the same weights from the rings as {narrowest}"));
    }
}
