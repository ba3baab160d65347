//! Turns a fused graph into a schedule: a trace for the scheduler, one for decoding, one for short prompts and batches,
//! and one for long prompts.

mod buffers;
mod experts;
mod ops;
mod product;
mod sampler;
mod trace;
mod wide;

use typed_index_collections::TiVec;
use vttc_ir::{Graph, Op, Rowwise};
use vttc_kernels::ops::copy::COPIES;
use vttc_kernels::ops::sample::STEERING;
use vttc_kernels::ops::scheduler::{CHOICES, EVENTS, HISTORY, REQUESTS, STATE, Scheduler};
use vttc_kernels::{CacheLayout, Kernel, RowSet, STEP};
use vttc_plan::activations::OCTET;

use self::buffers::Buffers;
use self::trace::{Lowering, Program};
use crate::schedule::{BufferId, Contents, Memory, PhaseId, Ports, Schedule, ScheduleOptions, Trace, TraceId};

/// One line for each limit that is broken.
#[derive(Debug, thiserror::Error)]
#[error("the kernels cannot run these shapes:\n  {}", .0.join("\n  "))]
pub struct ShapeError(Vec<String>);

pub fn lower(graph: &Graph, options: &ScheduleOptions) -> Result<Schedule, ShapeError> {
    stands_alone(graph)?;
    ends_in_logits(graph)?;
    let mut shapes = vec![("decode", 1), ("prefill", options.rows)];
    shapes.extend((options.panels > 0).then_some(("wide", options.most_rows())));
    let (mut buffers, mut program) = (Buffers::new(options), Program::default());
    let mut traces: TiVec<TraceId, Trace> = TiVec::new();

    let trace_rows = shapes.iter().map(|&(_, rows)| rows).collect();
    let mut caches =
        graph.values().filter_map(|value| CacheLayout::of(graph, value, options.context, options.most_rows()));
    let has_rings = caches.any(|cache| cache.ring.is_some());
    let scheduler = Scheduler { slots: options.slots, context: options.context, trace_rows, has_rings };
    let (ports, [state, choices, copies]) =
        scheduler_buffers(&scheduler, &sampler::survey(graph, options), &mut buffers);
    let mut lowering = Lowering::new(graph, &mut buffers, &mut program, ports, "schedule", 0);
    lowering.start_phase("schedule", None, 0);
    let Ports { requests, events, history, .. } = ports;
    let bound = [(STATE, state), (REQUESTS, requests), (CHOICES, choices), (HISTORY, history), (EVENTS, events)];
    lowering.push("schedule".into(), scheduler, &[&bound[..], &[(COPIES, copies)]].concat(), None);
    traces.push(lowering.finish());

    for (name, rows) in shapes {
        let mut lowering = Lowering::new(graph, &mut buffers, &mut program, ports, name, rows);
        model(&mut lowering, rows, choices, copies);
        let trace = traces.push_and_get_key(lowering.finish());
        broken_limits(&program, &traces[trace].phases)?;
    }
    let Program { commands, phases } = program;
    Ok(Schedule { options: *options, buffers: buffers.finish(), commands, phases, traces, ports })
}

/// A schedule has no buffers for planes that pass between graphs.
fn stands_alone(graph: &Graph) -> Result<(), ShapeError> {
    let inputs = graph.values().map(|value| &graph[value]).filter(|node| matches!(node.op, Op::Input { .. }));
    let outputs = graph.outputs().into_iter().map(|(name, _)| name).filter(|&name| name != Graph::LOGITS);
    let names = inputs.map(|node| node.name.as_str()).chain(outputs);
    let problems: Vec<String> =
        names.map(|name| format!("{name}: a plan takes only tokens, and gives only logits")).collect();
    if problems.is_empty() { Ok(()) } else { Err(ShapeError(problems)) }
}

/// The last norm, the product after it and any expression of that product are the *head*, which runs only for the rows
/// that want logits.
fn head_values(graph: &Graph) -> usize {
    let logits = graph.logits().expect("the logits are the only output");
    let is_expression = matches!(graph[logits].op, Op::Rowwise { kind: Rowwise::Elementwise(_), .. });
    2 + usize::from(is_expression && graph.operands(logits)[1..].iter().all(|&second| !graph[second].ty.has_rows()))
}

fn ends_in_logits(graph: &Graph) -> Result<(), ShapeError> {
    let (logits, count) = (graph.logits().expect("the logits are the only output"), head_values(graph));
    let product = if count > 2 { graph.operands(logits)[0] } else { logits };
    let ends_well = graph[product].op == Op::Product && {
        let x = graph.operands(product)[0];
        matches!(graph[x].op, Op::Rowwise { .. }) && x.index() + count == graph.value_count()
    };
    let problem = || ShapeError(vec![format!("{}: the logits must be a product of the last norm", graph[logits].name)]);
    ends_well.then_some(()).ok_or_else(problem)
}

/// The ports; and the scheduler's own state, the buffer in which the sampler leaves its choices, and the list of copies.
fn scheduler_buffers(scheduler: &dyn Kernel, survey: &dyn Kernel, buffers: &mut Buffers) -> (Ports, [BufferId; 3]) {
    let steering = buffers.lasting("masks and biases", Contents::Control, Memory::Dram, survey, STEERING);
    let mut add = |operand, name, contents, memory| buffers.lasting(name, contents, memory, scheduler, operand);
    let ports = Ports {
        step: add(STEP, "step", Contents::Control, Memory::Everywhere),
        requests: add(REQUESTS, "requests", Contents::Control, Memory::Leader),
        events: add(EVENTS, "events", Contents::Control, Memory::Host),
        history: add(HISTORY, "history", Contents::History, Memory::Dram),
        steering,
    };
    let own = [(STATE, "slots"), (CHOICES, "results"), (COPIES, "copies")];
    (ports, own.map(|(operand, name)| add(operand, name, Contents::Control, Memory::Leader)))
}

fn model(lowering: &mut Lowering, rows: u32, choices: BufferId, copies: BufferId) {
    let graph = lowering.graph;
    let body = graph.value_count() - head_values(graph);
    lowering.start_phase("body", None, rows);
    if rows > 1 {
        lowering.copy_caches(copies);
    }
    graph.values().take(body).for_each(|value| lowering.op(value));
    lowering.start_phase(
        "head",
        Some(RowSet::Sampled),
        head_tokens(rows.min(lowering.options().rows), lowering.options().slots),
    );
    graph.values().skip(body).for_each(|value| lowering.op(value));
    lowering.sampler(graph.logits().expect("the logits are the only output"), choices);
}

/// The rows that the head's kernels are built for. Only one row of each slot can want logits.
fn head_tokens(rows: u32, slots: u32) -> u32 {
    if slots == 1 { 1 } else { rows.min(slots.next_multiple_of(2 * OCTET)) }
}

/// A size that the kernels do not take comes up in every layer, and is reported once.
fn broken_limits(program: &Program, phases: &[PhaseId]) -> Result<(), ShapeError> {
    let mut problems: Vec<(String, Vec<&str>)> = Vec::new();
    for command in phases.iter().flat_map(|&phase| program.phases[phase].commands()).map(|id| &program.commands[id]) {
        let Err(problem) = command.kernel.limits() else { continue };
        match problems.iter_mut().find(|(known, _)| *known == problem) {
            Some((_, names)) => names.push(&command.name),
            None => problems.push((problem, vec![&command.name])),
        }
    }
    let lines = problems.iter().map(|(problem, names)| match names.len() {
        1 => format!("{}: {problem}", names[0]),
        2 => format!("{}: {problem} (likewise {})", names[0], names[1]),
        count => format!("{}: {problem} (likewise {} more ops)", names[0], count - 1),
    });
    if problems.is_empty() { Ok(()) } else { Err(ShapeError(lines.collect())) }
}
