//! The f32 interpreter, for plain and fused ops.
//!
//! It takes one op at a time over all tokens, so each weight is decoded once, a few rows at a time. A value is a row
//! of f32 for each token, sequence after sequence. Quantising and storing are the identity; [`crate::rounding`] has
//! what a device does instead.

pub(crate) mod attention;
pub(crate) mod call;
pub(crate) mod elementwise;
pub mod experts;
pub(crate) mod product;
pub(crate) mod recurrent;
pub(crate) mod rowwise;
pub(crate) mod state_space;
mod tile;

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Error, Graph, Op, ValueId, Weights, verify};
use call::Call;

/// What one op is applied to.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// For each sequence, the positions whose output is wanted.
    pub spans: &'a [Range<usize>],
    /// The token at each of those positions. Only gathers read it.
    pub tokens: &'a [u32],
    /// The operands that are neither weights nor the token, in order. Each has a row for each position of each span,
    /// except that those for which [`reads_history`] holds start at position 0.
    pub planes: &'a [&'a [f32]],
}

/// Whether `op` reads earlier positions of its operand number `operand`.
pub fn reads_history(op: &Op, operand: usize) -> bool {
    match op {
        Op::Attention(_) => matches!(operand, 1 | 2),
        Op::ConvSilu | Op::DeltaRule(_) | Op::DeltaChunks(_) | Op::StateSpace(_) => true,
        _ => false,
    }
}

/// Applies the op that yields `value` to given inputs.
pub fn evaluate(graph: &Graph, value: ValueId, inputs: Inputs<'_>, weights: &dyn Weights) -> Result<Vec<f32>, Error> {
    Ok(Call::new(graph, value, inputs, weights)?.evaluate())
}

/// The logits after every token of every sequence.
pub fn logits(graph: &Graph, weights: &dyn Weights, sequences: &[&[u32]]) -> Result<Vec<f32>, Error> {
    run(graph, weights, sequences, None, &mut |_, _| {})
}

/// The logits of `logit_rows`, or of all rows. Rows are counted through the sequences in order.
///
/// `observe` is shown every value but the weights and the token, and later ops see what it changes. Of the logits it
/// is shown the chosen rows.
pub fn run(
    graph: &Graph,
    weights: &dyn Weights,
    sequences: &[&[u32]],
    logit_rows: Option<&[usize]>,
    observe: &mut dyn FnMut(ValueId, &mut [f32]),
) -> Result<Vec<f32>, Error> {
    run_given(graph, weights, sequences, &Planes::new(), logit_rows, observe)
}

/// As [`run`], for a graph that takes its inputs from `given`.
pub fn run_given(
    graph: &Graph,
    weights: &dyn Weights,
    sequences: &[&[u32]],
    given: &Planes,
    logit_rows: Option<&[usize]>,
    observe: &mut dyn FnMut(ValueId, &mut [f32]),
) -> Result<Vec<f32>, Error> {
    let mut values = interpret(graph, weights, sequences, given, logit_rows, observe)?;
    let logits = graph.logits().ok_or_else(|| Error::Input("the graph has no logits".into()))?;
    Ok(values.swap_remove(logits.index()))
}

/// Planes by name, each with a row for every token.
pub type Planes = BTreeMap<String, Vec<f32>>;

/// Every output of a graph that takes its inputs from `given`.
pub fn outputs(graph: &Graph, weights: &dyn Weights, sequences: &[&[u32]], given: &Planes) -> Result<Planes, Error> {
    let values = interpret(graph, weights, sequences, given, None, &mut |_, _| {})?;
    Ok(graph.outputs().into_iter().map(|(name, value)| (name.into(), values[value.index()].clone())).collect())
}

/// Gives the rows of each value. All but the outputs are emptied after their last use.
fn interpret(
    graph: &Graph,
    weights: &dyn Weights,
    sequences: &[&[u32]],
    given: &Planes,
    logit_rows: Option<&[usize]>,
    observe: &mut dyn FnMut(ValueId, &mut [f32]),
) -> Result<Vec<Vec<f32>>, Error> {
    verify(graph)?;
    let (logits, outputs) = (graph.logits(), graph.outputs());
    let tokens = sequences.concat();
    if let Some(row) = logit_rows.into_iter().flatten().find(|&&row| row >= tokens.len()) {
        return Err(Error::Input(format!("row {row} was asked for, but there are {} tokens", tokens.len())));
    }
    let spans: Vec<_> = sequences.iter().map(|sequence| 0..sequence.len()).collect();
    let mut values = vec![Vec::new(); graph.value_count()];
    for value in graph.values().filter(|&value| graph[value].ty.has_rows()) {
        let mut operands = graph.operands(value);
        operands.retain(|&operand| graph[operand].ty.has_rows());
        let planes: Vec<&[f32]> = operands.iter().map(|operand| values[operand.index()].as_slice()).collect();
        let inputs = Inputs { spans: &spans, tokens: &tokens, planes: &planes };
        let mut result = match (&graph[value].op, logit_rows.filter(|_| Some(value) == logits)) {
            (&Op::Input { width }, _) => input(given, &graph[value].name, width * tokens.len())?,
            (_, Some(rows)) => evaluate_rows(graph, value, inputs, weights, rows)?,
            (_, None) => evaluate(graph, value, inputs, weights)?,
        };
        observe(value, &mut result);
        values[value.index()] = result;
        operands.retain(|&operand| outputs.iter().all(|(_, output)| *output != operand));
        for operand in operands.into_iter().filter(|&operand| graph.users(operand).max() == Some(value)) {
            values[operand.index()] = Vec::new();
        }
    }
    Ok(values)
}

fn input(given: &Planes, name: &str, length: usize) -> Result<Vec<f32>, Error> {
    let plane = given.get(name).filter(|plane| plane.len() == length);
    plane.cloned().ok_or_else(|| Error::Input(format!("the input {name:?} needs {length} values")))
}

/// A product is spared the other rows, which for a large vocabulary saves much time and memory.
fn evaluate_rows(
    graph: &Graph,
    value: ValueId,
    inputs: Inputs<'_>,
    weights: &dyn Weights,
    rows: &[usize],
) -> Result<Vec<f32>, Error> {
    let choose = |plane: &[f32]| -> Vec<f32> {
        let width = plane.len() / inputs.tokens.len().max(1);
        rows.iter().flat_map(|row| &plane[row * width..][..width]).copied().collect()
    };
    if !matches!(graph[value].op, Op::MatMul | Op::Product) {
        return Ok(choose(&evaluate(graph, value, inputs, weights)?));
    }
    let chosen: Vec<Vec<f32>> = inputs.planes.iter().map(|plane| choose(plane)).collect();
    let planes: Vec<&[f32]> = chosen.iter().map(Vec::as_slice).collect();
    let span = 0..rows.len();
    evaluate(graph, value, Inputs { spans: &[span], tokens: &[], planes: &planes }, weights)
}
