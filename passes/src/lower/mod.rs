//! Turns a fused graph into a schedule: a trace for the scheduler, one for decoding, one for rounds and small batches,
//! one for short prompts and larger batches, and one for long prompts. A drafter's graph gets the same traces as the model's.

mod after_norm;
mod beside;
mod buffers;
mod chips;
mod drafter;
mod experts;
mod ops;
mod product;
mod sampler;
mod stages;
mod swaths;
mod trace;
mod wide;

use std::sync::Arc;

use typed_index_collections::TiVec;
use vttc_ir::{ChipOp, ExpertOp, Graph, Module, Op, Rowwise, ValueId};
use vttc_kernels::ops::chips::{CHIP, HandOver, OnFirstChip};
use vttc_kernels::ops::copy::COPIES;
use vttc_kernels::ops::sample::STEERING;
use vttc_kernels::ops::scheduler::{CHOICES, Drafter, EVENTS, HISTORY, LOOKUP, REQUESTS, STATE, Scheduler};
use vttc_kernels::{Kernel, RowSet, STEP};
use vttc_plan::activations::OCTET;

use self::buffers::Buffers;
use self::trace::{Lowering, Program};
use crate::schedule::{BufferId, Contents, Memory, PhaseId, Ports, Schedule, ScheduleOptions, Trace, TraceId};

/// One line for each limit that is broken.
#[derive(Debug, thiserror::Error)]
#[error("the kernels cannot run these shapes:\n  {}", .0.join("\n  "))]
pub struct ShapeError(Vec<String>);

pub fn lower(module: &Module, options: &ScheduleOptions) -> Result<Schedule, ShapeError> {
    let (graph, drafter) = (module.main(), module.drafter());
    stands_alone(graph, None)?;
    drafter.map_or(Ok(()), |graph| stands_alone(graph, drafter::previous(graph)))?;
    module.graphs().try_for_each(|(_, graph)| ends_in_logits(graph))?;
    let mut shapes = vec![(["decode", "draft"], 1)];
    shapes.extend(few_rows(graph, options).map(|rows| (["few", "draft few"], rows)));
    shapes.push((["prefill", "draft prefill"], options.rows));
    shapes.extend((options.panels > 0).then_some((["wide", "draft wide"], options.most_rows())));
    let (mut buffers, mut program) = (Buffers::new(options), Program::default());
    let mut traces: TiVec<TraceId, Trace> = TiVec::new();

    let scheduler = scheduler(module, options, shapes.iter().map(|&(_, rows)| rows).collect())?;
    let (ports, [state, choices, copies]) =
        scheduler_buffers(&scheduler, &sampler::survey(graph, options), &mut buffers);
    let mut lowering = Lowering::new(graph, &mut buffers, &mut program, ports, ("schedule", 0), false);
    lowering.start_phase("schedule", None, 0);
    let Ports { requests, events, history, lookup, .. } = ports;
    let mut bound =
        vec![(STATE, state), (REQUESTS, requests), (CHOICES, choices), (HISTORY, history), (EVENTS, events)];
    bound.extend([(COPIES, copies)].into_iter().chain(lookup.map(|tables| (LOOKUP, tables))));
    lowering.push_on_first_chip("schedule", scheduler.clone(), &bound);
    if options.chips > 1 {
        let kernel = HandOver::new(&scheduler, options.chips);
        let bound = [(COPIES, copies), (CHIP, lowering.buffers.chip(&kernel))];
        lowering.push("schedule.exchange".into(), kernel, &bound, None);
    }
    traces.push(lowering.finish());

    let drafting = drafter::prepare(graph, drafter, &mut buffers);
    for (index, graph) in [graph].into_iter().chain(drafter).enumerate() {
        for &(names, rows) in &shapes {
            let mut lowering = Lowering::new(graph, &mut buffers, &mut program, ports, (names[index], rows), index > 0);
            lowering.drafting = drafting[index];
            lowering.start_phase("body", None, rows);
            if rows > 1 && index == 0 {
                lowering.copy_caches(copies, drafter);
            }
            model(&mut lowering, rows, choices);
            let trace = traces.push_and_get_key(lowering.finish());
            broken_limits(&program, &traces[trace].phases)?;
        }
    }
    let Program { commands, phases } = program;
    let mut schedule = Schedule { options: *options, buffers: buffers.finish(), commands, phases, traces, ports };
    // Only now are the steps' costs known.
    let paced = Scheduler { pace: schedule.pace(), ..scheduler };
    let kernel: Arc<dyn Kernel> = if options.chips > 1 { Arc::new(OnFirstChip(paced)) } else { Arc::new(paced) };
    schedule.commands.first_mut().expect("the scheduler is the first command").kernel = kernel;
    Ok(schedule)
}

/// The rows of a trace that just holds a lone sequence's round, or a small batch. Its activations are broadcast sooner than
/// those of more rows, and leave more of L1 to the rings.
fn few_rows(graph: &Graph, options: &ScheduleOptions) -> Option<u32> {
    let rows = options.round_rows(graph.values().any(|value| graph[value].op.is_recurrent())).next_multiple_of(OCTET);
    (options.slots + options.drafts > 1 && rows < options.rows).then_some(rows)
}

fn scheduler(module: &Module, options: &ScheduleOptions, trace_rows: Vec<u32>) -> Result<Scheduler, ShapeError> {
    let (graph, ScheduleOptions { slots, context, drafts, rows, .. }) = (module.main(), *options);
    let recurrent = |graph: &Graph| {
        graph.values().find(|&value| graph[value].op.is_recurrent()).map(|value| graph[value].name.clone())
    };
    let has_rings =
        graph.values().filter_map(|value| ops::cache_layout(graph, value, options, false)).any(|it| it.ring.is_some());
    let refuse = |name: String, problem: &str| Err(ShapeError(vec![format!("{name}: {problem}")]));
    if let Some(name) = module.drafter().and_then(recurrent) {
        return refuse(name, "a draft model cannot have recurrent layers; use --draft mtp or --draft lookup");
    }
    if let Some(name) = recurrent(graph).filter(|_| has_rings && drafts > 0) {
        return refuse(name, "a model with both recurrent layers and windows cannot take drafts; use --draft none");
    }
    let (drafter, is_recurrent) = ((drafts > 0).then(|| drafter::kind(module.drafter())), recurrent(graph).is_some());
    Ok(Scheduler {
        slots,
        context,
        trace_rows,
        has_rings,
        is_recurrent,
        has_experts: graph.values().any(|value| matches!(graph[value].op, Op::Experts(ExpertOp::Route(_)))),
        samples: options.samples(rows),
        drafter,
        drafts,
        pace: None,
    })
}

/// A schedule has no buffers for planes that pass between graphs, but for a drafter's `previous` hidden values.
fn stands_alone(graph: &Graph, previous: Option<ValueId>) -> Result<(), ShapeError> {
    let values = graph.values().filter(|&value| Some(value) != previous);
    let inputs = values.map(|value| &graph[value]).filter(|node| matches!(node.op, Op::Input { .. }));
    let outputs = graph.outputs().into_iter().map(|(name, _)| name).filter(|&name| name != Graph::LOGITS);
    let names = inputs.map(|node| node.name.as_str()).chain(outputs);
    let problems: Vec<String> =
        names.map(|name| format!("{name}: a plan takes only tokens, and gives only logits")).collect();
    if problems.is_empty() { Ok(()) } else { Err(ShapeError(problems)) }
}

/// The last norm, the product after it, and any exchange and expression of that product are the *head*, which runs only for
/// the rows that want logits. Returns that product, and how many values the head has.
fn head(graph: &Graph) -> (ValueId, usize) {
    let logits = graph.logits().expect("the logits are the only output");
    let is_expression = matches!(graph[logits].op, Op::Rowwise { kind: Rowwise::Elementwise(_), .. })
        && graph.operands(logits)[1..].iter().all(|&second| !graph[second].ty.has_rows());
    let whole = if is_expression { graph.operands(logits)[0] } else { logits };
    let is_gathered = matches!(graph[whole].op, Op::Chips(ChipOp::AllGather(_)));
    (
        if is_gathered { graph.operands(whole)[0] } else { whole },
        2 + usize::from(is_expression) + usize::from(is_gathered),
    )
}

fn ends_in_logits(graph: &Graph) -> Result<(), ShapeError> {
    let (logits, (product, count)) = (graph.logits().expect("the logits are the only output"), head(graph));
    let ends_well = graph[product].op == Op::Product && {
        let x = graph.operands(product)[0];
        matches!(graph[x].op, Op::Rowwise { .. }) && x.index() + count == graph.value_count()
    };
    let problem = || ShapeError(vec![format!("{}: the logits must be a product of the last norm", graph[logits].name)]);
    ends_well.then_some(()).ok_or_else(problem)
}

/// The ports; and the scheduler's own state, the buffer in which the sampler leaves its choices, and the list of copies.
fn scheduler_buffers(scheduler: &Scheduler, survey: &dyn Kernel, buffers: &mut Buffers) -> (Ports, [BufferId; 3]) {
    let steering = buffers.lasting("masks and biases", Contents::Control, Memory::Dram, survey, STEERING);
    let mut add = |operand, name, contents, memory| buffers.lasting(name, contents, memory, scheduler, operand);
    let ports = Ports {
        step: add(STEP, "step", Contents::Control, Memory::Everywhere),
        requests: add(REQUESTS, "requests", Contents::Control, Memory::Leader),
        events: add(EVENTS, "events", Contents::Control, Memory::Host),
        history: add(HISTORY, "history", Contents::History, Memory::Dram),
        lookup: (scheduler.drafter == Some(Drafter::Lookup))
            .then(|| add(LOOKUP, "lookup tables", Contents::History, Memory::Dram)),
        steering,
    };
    let own = [(STATE, "slots"), (CHOICES, "results"), (COPIES, "copies")];
    (ports, own.map(|(operand, name)| add(operand, name, Contents::Control, Memory::Leader)))
}

fn model(lowering: &mut Lowering, rows: u32, choices: BufferId) {
    let graph = lowering.graph;
    let body = graph.value_count() - head(graph).1;
    graph.values().take(body).for_each(|value| lowering.op(value));
    lowering.keep_hidden();
    lowering.start_phase(
        "head",
        Some(RowSet::Sampled),
        head_tokens(rows.min(lowering.options().rows), lowering.options().samples(rows)),
    );
    lowering.remember_hidden();
    graph.values().skip(body).for_each(|value| lowering.op(value));
    lowering.sampler(graph.logits().expect("the logits are the only output"), choices);
}

/// The rows that the head's kernels are built for.
fn head_tokens(rows: u32, samples: u32) -> u32 {
    if samples == 1 { 1 } else { rows.min(samples.next_multiple_of(2 * OCTET)) }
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
