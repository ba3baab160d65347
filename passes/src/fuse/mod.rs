//! Keep-quant fusion: from the plain ops of a tracer to the ops that a device runs.
//!
//! The whole graph goes into an e-graph (`terms`), which knows each value's type (`facts`). The `rules` add the fused
//! forms of each value, and `rebuild` makes a graph of the best.

mod facts;
mod rebuild;
mod rules;
mod terms;

use std::collections::HashSet;

use vttc_ir::{Encoding, ExpertOp, Graph, Op, Precision, ValueId, blocks, verify};

pub(crate) use self::rules::gives_route;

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
/// neighbours. Values on which no output depends are dropped.
pub fn fuse(graph: &Graph, options: &FuseOptions) -> Result<Graph, FuseError> {
    verify(graph)?;
    let live = live_values(graph);
    refuse_unsupported_weights(graph, &live, options.has_kernel)?;
    let mut terms = facts::Terms::new(facts::Facts::new(graph, options.precision));
    terms::add(&mut terms, graph, &live);
    rebuild::rebuild(&rules::saturate(terms)?, &live)
}

fn live_values(graph: &Graph) -> Vec<ValueId> {
    let mut live = vec![false; graph.value_count()];
    graph.outputs().into_iter().for_each(|(_, output)| live[output.index()] = true);
    for value in graph.values().rev() {
        live[value.index()] |= graph.users(value).any(|user| live[user.index()]);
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
            Op::Experts(ExpertOp::Product) if graph.operands(user)[1] == value => has_kernel(encoding),
            _ => blocks::is_decodable(encoding),
        };
        if !graph.users(value).all(is_supported) && listed.insert(&node.name) {
            unsupported.push((node.name.clone(), encoding));
        }
    }
    if unsupported.is_empty() { Ok(()) } else { Err(FuseError::UnsupportedWeights(unsupported)) }
}
