//! Judges each op of a recording: on the device's own inputs against its bound, and against the reference's whole run.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use vttc_codegen_tt::Decision;
use vttc_engine::Amount;
use vttc_ir::bounds::bound;
use vttc_ir::reference::{Inputs, reads_history};
use vttc_ir::{CacheType, Type, ValueId, split_layer};

use crate::gate::deviation;
use crate::record::Recording;
use crate::reference::Reference;

/// How many kinds of plane have their effect on the logits measured. For each, the reference runs the sequence again.
const KINDS_WEIGHED: usize = 8;

#[derive(Serialize)]
pub struct Judged {
    pub name: String,
    pub op: &'static str,
    pub layer: Option<usize>,
    pub dtype: String,
    /// The worst ratio of an element's local error to its bound. `None` if an input was not finite.
    pub ratio: Option<f32>,
    pub broken: bool,
    /// Where that element is.
    pub position: usize,
    pub element: usize,
    /// The length of the error over the length of the value, given the device's own inputs.
    pub local_error: f64,
    /// The same at the last position, against a reference that never saw the device.
    pub accumulated_error: f64,
    #[serde(skip)]
    pub value: ValueId,
    /// What the reference makes of the device's inputs, at the positions that were judged.
    #[serde(skip)]
    pub expected: Vec<f32>,
    /// The reference's own row at the last position.
    #[serde(skip)]
    pub independent: Vec<f32>,
}

/// The planes of one name in all layers.
#[derive(Serialize)]
pub struct Contributor {
    pub planes: String,
    pub dtype: String,
    /// How far their local errors alone move the logits, as a standard deviation in millinats.
    pub logit_shift: f64,
    /// The one with the largest local error.
    pub worst: String,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Verdict {
    /// The first op that is beyond its bound.
    Broken {
        op: String,
        layer: Option<usize>,
    },
    /// Every op is inside its bound, but the device did not repeat what it did before.
    Unrepeatable,
    DiffuseDrift {
        contributors: Vec<Contributor>,
    },
}

#[derive(Serialize)]
pub struct Bisection {
    pub verdict: Verdict,
    /// The first and the last position that were judged.
    pub positions: [usize; 2],
    /// How far the device's logits are from the reference's, as a standard deviation in millinats.
    pub logit_shift: f64,
    pub ops: Vec<Judged>,
    /// The ops that were judged only after the last wide step, if at all, since that hid their operands or their results.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hidden_ops: Vec<String>,
}

/// `reference` has the graph that was scheduled.
pub fn bisect(
    reference: Reference,
    decisions: &[Decision],
    recording: &Recording,
    repeated: bool,
) -> Result<Bisection> {
    let graph = reference.graph;
    let advance = reference.monitor.progress("bisecting", Amount::Work(reference.total_work()));
    let (mut ops, mut hidden_ops) = (Vec::new(), Vec::new());
    for value in graph.values().filter(|&value| graph[value].ty.has_rows()) {
        reference.monitor.check()?;
        let decision = decisions.iter().find(|decision| decision.name == graph[value].name);
        let in_view_from = recording.in_view_from(graph, value);
        hidden_ops.extend((in_view_from > recording.start).then(|| graph[value].name.clone()));
        if in_view_from < recording.tokens.len() {
            ops.push(judge(reference, value, decision.map_or("f32", |decision| &decision.dtype), recording)?);
        }
        advance(reference.work(value));
    }
    drop(advance);

    let last = recording.tokens.len() - 1;
    let logits = recording.since(graph, graph.logits().context("the graph is empty")?, last)?;
    let misled = logits.get(recording.chosen as usize).is_none_or(|chosen| logits.iter().any(|other| other > chosen));
    let broken = ops.iter().find(|op| op.broken).map(|op| (op.name.clone(), op.layer));
    let broken = broken.or(misled.then(|| ("sampler".into(), None)));

    let mut kinds = if broken.is_none() && repeated { noisiest_kinds(&ops) } else { Vec::new() };
    let shifted = follow(reference, recording, &mut ops, &kinds)?;
    let shift = |moved: &[f32]| 1000.0 * deviation(moved.iter().zip(&shifted[0]).map(|(x, y)| f64::from(x - y)));
    kinds.iter_mut().zip(&shifted[1..]).for_each(|(kind, moved)| kind.logit_shift = shift(moved));
    kinds.sort_by(|a, b| b.logit_shift.total_cmp(&a.logit_shift));
    let verdict = match broken {
        Some((op, layer)) => Verdict::Broken { op, layer },
        None if repeated => Verdict::DiffuseDrift { contributors: kinds },
        None => Verdict::Unrepeatable,
    };
    Ok(Bisection { verdict, positions: [recording.start, last], logit_shift: shift(logits), ops, hidden_ops })
}

fn judge(reference: Reference, value: ValueId, dtype: &str, recording: &Recording) -> Result<Judged> {
    let (graph, node) = (reference.graph, &reference.graph[value]);
    let (start, width) =
        (recording.in_view_from(graph, value).max(recording.rows[value.index()].first), node.ty.width());
    let found = recording.since(graph, value, start)?;
    ensure!(!found.is_empty(), "the device gave nothing for {}", node.name);
    let planes = (graph.operands(value).into_iter().enumerate())
        .filter(|&(_, operand)| graph[operand].ty.has_rows())
        .map(|(index, operand)| recording.since(graph, operand, if reads_history(&node.op, index) { 0 } else { start }))
        .collect::<Result<Vec<_>>>()?;
    let span = start..recording.tokens.len();
    let inputs = Inputs { tokens: &recording.tokens[span.clone()], spans: &[span], planes: &planes };
    let mut bounded = bound(graph, value, inputs, reference.weights)?;
    // The bound allows for rounding only if the plan says that this plane is kept in f16 or bf16.
    let narrow = [CacheType::F16, CacheType::Bf16].into_iter().find(|stored| stored.to_string() == dtype);
    if let (Type::Plane { .. }, Some(stored)) = (node.ty, narrow) {
        bounded.allow_rounding(Type::Cache { width, stored });
    }
    let (worst, ratio) = bounded.worst(found);
    let ratio = planes.iter().all(|plane| plane.iter().all(|x| x.is_finite())).then_some(ratio);
    Ok(Judged {
        name: node.name.clone(),
        op: node.op.mnemonic(),
        layer: node.layer(),
        dtype: dtype.into(),
        ratio,
        broken: ratio.is_some_and(|ratio| ratio > 1.0),
        position: start + worst / width,
        element: worst % width,
        local_error: relative_error(found, &bounded.expected),
        accumulated_error: 0.0,
        value,
        expected: bounded.expected,
        independent: Vec::new(),
    })
}

fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    let (error, length) = found.iter().zip(expected).fold((0.0, 0.0), |(error, length), (&x, &y)| {
        (error + (f64::from(x) - f64::from(y)).powi(2), length + f64::from(y).powi(2))
    });
    if error == 0.0 { 0.0 } else { (error / length).sqrt() }
}

impl Judged {
    /// Its name without the layer.
    fn kind(&self) -> &str {
        split_layer(&self.name).1
    }
}

fn noisiest_kinds(ops: &[Judged]) -> Vec<Contributor> {
    let mut kinds = BTreeMap::<&str, (f64, &Judged)>::new();
    for op in ops {
        let (power, worst) = kinds.entry(op.kind()).or_insert((0.0, op));
        *power += op.local_error.powi(2);
        if op.local_error > worst.local_error {
            *worst = op;
        }
    }
    let mut kinds: Vec<(f64, &Judged)> = kinds.into_values().collect();
    kinds.sort_by(|a, b| b.0.total_cmp(&a.0));
    let contributor = |(_, worst): (f64, &Judged)| Contributor {
        planes: worst.kind().into(),
        dtype: worst.dtype.clone(),
        logit_shift: 0.0,
        worst: worst.name.clone(),
    };
    kinds.into_iter().take(KINDS_WEIGHED).map(contributor).collect()
}

/// Runs the reference on the sequence for the accumulated errors, and on a copy for each of `kinds` with the local
/// errors of those planes added. Returns the last logits of each.
fn follow(
    reference: Reference,
    recording: &Recording,
    ops: &mut [Judged],
    kinds: &[Contributor],
) -> Result<Vec<Vec<f32>>> {
    let (copies, length) = (1 + kinds.len(), recording.tokens.len());
    let last_rows: Vec<usize> = (1..=copies).map(|copy| copy * length - 1).collect();
    let logits = reference.run(&vec![&recording.tokens[..]; copies], &last_rows, &mut |value, rows| {
        let Some(op) = ops.iter_mut().find(|op| op.value == value) else { return };
        // All of these end at the last position, wherever they start.
        let (found, width) = (&recording.rows[value.index()].values, reference.graph[value].ty.width());
        let per_copy = rows.len() / copies;
        op.independent = rows[per_copy - width..per_copy].to_vec();
        op.accumulated_error = relative_error(&found[found.len() - width..], &op.independent);
        if let Some(kind) = kinds.iter().position(|kind| kind.planes == op.kind()) {
            let errors = found.iter().rev().zip(op.expected.iter().rev()).map(|(found, expected)| found - expected);
            rows[(1 + kind) * per_copy..][..per_copy].iter_mut().rev().zip(errors).for_each(|(x, error)| *x += error);
        }
    })?;
    Ok(logits.chunks(reference.vocabulary()).map(<[f32]>::to_vec).collect())
}
