//! A fused graph to traces of commands over buffers that have no addresses yet.

mod buffers;
mod limits;
mod ops;
mod product;
mod sampler;

use vttc_ir::{Graph, Rope, ValueId};
use vttc_kernels::Kernel;
use vttc_kernels::layout::Layout;
use vttc_kernels::scheduler::Scheduler;
use vttc_plan::mailbox::{self, HISTORY_TOKENS, RECORD_BYTES, RING_EVENTS};
use vttc_plan::{Access, Buffer, BufferId, Home, Kind, Lifetime, Per, Ports, Target};

use self::buffers::Buffers;

#[derive(Clone, Copy, Debug)]
pub struct ScheduleOptions {
    pub target: Target,
    pub cores: u32,
    pub context: u32,
    pub slots: u32,
    /// The token dimension of the trace for prompts and batches.
    pub rows: u32,
    /// Do without the minus-zero codes.
    pub safe_codes: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the kernels cannot run these shapes:\n  {}", .0.join("\n  "))]
pub struct ScheduleError(Vec<String>);

pub struct Schedule {
    pub buffers: Vec<Buffer>,
    pub constants: Vec<(BufferId, Constant)>,
    /// The scheduler's comes first.
    pub traces: Vec<PlannedTrace>,
    pub ports: Ports,
}

/// Where a constant buffer's contents come from.
#[derive(Clone, Debug, PartialEq)]
pub enum Constant {
    /// The model's tensor of the buffer's name, from a row on.
    Tensor {
        layout: Layout,
        first_row: usize,
    },
    Angles {
        rope: Rope,
        divisors: Option<String>,
    },
    /// Each slot's pages, which are interleaved with those of the others.
    Pages {
        slots: u32,
        pages: u32,
    },
}

pub struct PlannedTrace {
    pub name: &'static str,
    pub rows: u32,
    pub commands: Vec<Planned>,
    pub body: usize,
}

pub struct Planned {
    pub name: String,
    pub kernel: Kernel,
    pub operands: Vec<Access>,
    pub items: u32,
    pub per: Per,
    pub first_core: u32,
    pub barrier: bool,
    /// The value that it completes, which is in the operand that it writes first.
    pub value: Option<ValueId>,
}

impl Planned {
    /// How many of all the cores its items are dealt out to.
    pub fn cores(&self, buffers: &[Buffer], all: u32) -> u32 {
        match (&self.kernel, &buffers[self.operands[1].buffer.0 as usize].home) {
            (Kernel::Product { .. }, Home::Streams { offsets, .. }) => offsets.len() as u32,
            _ => all,
        }
    }
}

pub fn schedule(graph: &Graph, options: &ScheduleOptions) -> Result<Schedule, ScheduleError> {
    let offenders = limits::offenders(graph);
    if !offenders.is_empty() {
        return Err(ScheduleError(offenders));
    }
    let ScheduleOptions { context, slots, .. } = *options;
    let shapes = [("decode", 1), ("prefill", options.rows)];
    let scheduler = Scheduler { slots, context, trace_rows: shapes.map(|(_, rows)| rows).into() };
    let mut buffers = Buffers::new(options);
    let history_records = slots * mailbox::history_records(context);
    let ports = Ports {
        step: buffers.add("step", Kind::Control, Home::Everywhere, scheduler.step_bytes(), 1),
        requests: buffers.add("requests", Kind::Control, Home::Hub, RECORD_BYTES, slots + 1),
        events: buffers.add("events", Kind::Control, Home::Host, RECORD_BYTES, RING_EVENTS + 1),
        history: buffers.add("history", Kind::State, Home::Banks, 4 * HISTORY_TOKENS, history_records),
    };
    let state = buffers.add("slots", Kind::Control, Home::Hub, scheduler.state_bytes(), 1);
    let results = buffers.add("results", Kind::Control, Home::Hub, RECORD_BYTES, scheduler.samples());
    let operands = [
        (ports.step, true),
        (state, true),
        (ports.requests, false),
        (results, false),
        (ports.history, true),
        (ports.events, true),
    ];
    let command = Planned {
        name: "schedule".into(),
        kernel: Kernel::Schedule(scheduler),
        operands: operands.map(|(buffer, writes)| buffers.whole(buffer, writes)).into(),
        items: 1,
        per: Per::Step,
        first_core: 0,
        barrier: true,
        value: None,
    };

    let mut traces = vec![PlannedTrace { name: "schedule", rows: 0, commands: vec![command], body: 1 }];
    for (name, rows) in shapes {
        let mut trace = ops::trace(graph, &mut buffers, options, (name, rows), ports, results);
        add_barriers(&mut trace.commands, &buffers.all);
        record_lifetimes(&trace.commands, traces.len() as u32, &mut buffers.all);
        traces.push(trace);
    }
    let mut schedule = Schedule { buffers: buffers.all, constants: buffers.constants, traces, ports };
    crate::shard::deal_items(&mut schedule, options.target, options.cores);
    Ok(schedule)
}

/// A barrier goes before a command that touches what its stage has written or writes what its stage has read, and
/// after one whose result is broadcast.
fn add_barriers(commands: &mut [Planned], buffers: &[Buffer]) {
    let mut stage: Vec<Access> = Vec::new();
    for index in 0..commands.len() {
        let operands = commands[index].operands.clone();
        let depends = operands.iter().any(|a| stage.iter().any(|b| a.buffer == b.buffer && (a.writes || b.writes)));
        if depends {
            commands[index - 1].barrier = true;
            stage.clear();
        }
        let broadcasts = operands.iter().any(|a| a.writes && buffers[a.buffer.0 as usize].home == Home::Everywhere);
        stage.extend(operands);
        if broadcasts || index + 1 == commands.len() {
            commands[index].barrier = true;
            stage.clear();
        }
    }
}

/// The commands of a stage run side by side, so an activation lives through the whole of each stage that uses it.
fn record_lifetimes(commands: &[Planned], trace: u32, buffers: &mut [Buffer]) {
    let mut first = 0;
    for stage in commands.split_inclusive(|command| command.barrier) {
        let last = first + stage.len() as u32 - 1;
        for access in stage.iter().flat_map(|command| &command.operands) {
            let buffer = &mut buffers[access.buffer.0 as usize];
            if buffer.kind == Kind::Activation {
                buffer.lifetime.get_or_insert(Lifetime { trace, first, last }).last = last;
            }
        }
        first = last + 1;
    }
}
