//! Keep-quant fusion: from the plain ops of a tracer to the ops that a device runs.
//!
//! The graph is cut into trees a few ops high, whose leaves are the values that must exist anyway. All trees go into
//! one e-graph, where they share equal terms but never grow into each other, so the work is linear in the graph.

mod forest;
mod rebuild;
mod rules;

use std::collections::HashSet;

use vttc_ir::{Encoding, Graph, Op, Precision, ValueId, blocks, verify};

#[derive(Clone, Copy, Debug)]
pub struct FuseOptions {
    pub precision: Precision,
    /// Whether a matrix of this encoding can be multiplied and gathered from.
    pub has_kernel: fn(Encoding) -> bool,
}

#[derive(Debug, thiserror::Error)]
pub enum FuseError {
    #[error(
        "no kernel takes the type of these tensors:{}\nuse a file of this model that is quantised to other types",
        .0.iter().map(|(name, encoding)| format!("\n  {name}: {encoding}")).collect::<String>()
    )]
    UnsupportedWeights(Vec<(String, Encoding)>),
    #[error("no device op computes these values:{}", .0.iter().map(|value| format!("\n  {value}")).collect::<String>())]
    NotLowered(Vec<String>),
    #[error("the fusion rules did not settle: {0}")]
    Unsettled(String),
    #[error(transparent)]
    Graph(#[from] vttc_ir::Error),
}

/// Every op of the result is lowered. Ops are ordered by their depth, so those that need no barrier between them are
/// neighbours. Values on which the logits do not depend are dropped.
pub fn fuse(graph: &Graph, options: &FuseOptions) -> Result<Graph, FuseError> {
    verify(graph)?;
    let live = live_values(graph);
    refuse_unsupported_weights(graph, &live, options.has_kernel)?;
    let mut forest = forest::plant(graph, &live);
    forest.terms = rules::saturate(forest.terms)?;
    rebuild::rebuild(graph, &forest, options.precision)
}

fn live_values(graph: &Graph) -> Vec<ValueId> {
    let mut live = vec![false; graph.value_count()];
    for value in graph.values().rev() {
        live[value.index()] = Some(value) == graph.output() || graph.users(value).any(|user| live[user.index()]);
    }
    graph.values().filter(|value| live[value.index()]).collect()
}

fn refuse_unsupported_weights(
    graph: &Graph,
    live: &[ValueId],
    has_kernel: fn(Encoding) -> bool,
) -> Result<(), FuseError> {
    let mut unsupported = Vec::new();
    let mut listed = HashSet::new();
    for &value in live {
        let node = &graph[value];
        let Op::Weight { encoding, .. } = node.op else { continue };
        // The compiler decodes vectors and taps itself.
        let is_supported = |user: ValueId| match graph[user].op {
            Op::Dequant => has_kernel(encoding),
            Op::PackedGather | Op::Product if graph.operands(user)[1] == value => has_kernel(encoding),
            _ => blocks::is_decodable(encoding),
        };
        if !graph.users(value).all(is_supported) && listed.insert(&node.name) {
            unsupported.push((node.name.clone(), encoding));
        }
    }
    if unsupported.is_empty() { Ok(()) } else { Err(FuseError::UnsupportedWeights(unsupported)) }
}
