//! Plane-type selection: how each value of a fused graph is held, and why. It never looks at a weight's numbers.

use vttc_ir::elementwise::{X, Y};
use vttc_ir::{CacheType, Encoding, Graph, Heads, Op, Precision, Rowwise, Type, ValueId};
use vttc_plan::integer_attention::IntegerAttend;

#[derive(Clone, Copy, Debug, Default)]
pub struct PlaneOptions {
    pub precision: Precision,
    /// The KV cache's type, if it is set by hand.
    pub cache: Option<CacheType>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlaneDecision {
    /// The value's name.
    pub name: String,
    pub dtype: String,
    /// The most that holding it so moves an element: a share of the element, or for integers of its block's largest.
    pub relative_error: f32,
    pub reason: String,
}

/// The relative error that a cache may add. Rounding activations for `balanced` already adds up to 2^-8, so a quarter
/// of that is hardly noticed.
fn budget(precision: Precision) -> f32 {
    match precision {
        Precision::Balanced | Precision::Fine => 1.0 / 1024.0,
        Precision::Exact => 0.0,
    }
}

const SMALLEST_FIRST: [CacheType; 4] = [CacheType::Q8_0, CacheType::Bf16, CacheType::F16, CacheType::F32];

/// The graph with its caches and quantisers set, and a decision for each value that is computed. Values keep their ids.
///
/// A `Q8_0` cache needs heads that are a multiple of 32 long; [`vttc_ir::verify`] names those that are not.
pub fn select_plane_types(graph: &Graph, options: &PlaneOptions) -> (Graph, Vec<PlaneDecision>) {
    let (usual, wants_integers) = (choose_cache(options), wants_integers(graph, options));
    let precision = options.precision;
    let mut selected = Graph::default();
    let mut decisions = Vec::new();
    for value in graph.values() {
        let mut node = graph[value].clone();
        let decision = match (&mut node.op, &mut node.ty) {
            (_, Type::Token | Type::Matrix { .. }) => None,
            (Op::Heads(Heads { store: Some(made), .. }) | Op::Store(made), Type::Cache { stored: held, .. }) => {
                let integers = wants_integers.then(|| integer_cache(graph, value)).flatten();
                let reason = "attention runs on the matrix unit, which takes integers; --kv f16 is finer, but slower";
                let (stored, reason) = integers.map_or_else(|| usual.clone(), |stored| (stored, reason.into()));
                (*made, *held) = (stored, stored);
                Some((stored.to_string(), stored.relative_error(), reason))
            }
            (_, Type::Quantised { precision: fine @ Precision::Fine, .. }) => {
                let reason =
                    "F16 or BF16 weights read it on the matrix unit, and are themselves rounded to 15 bits in use";
                Some((integer_name(*fine).into(), fine.relative_error(), reason.into()))
            }
            (Op::Rowwise { quantise: Some(made), .. }, Type::Quantised { precision: held, .. })
            | (
                Op::Experts(
                    vttc_ir::ExpertOp::Dispatch { quantise: Some(made), .. }
                    | vttc_ir::ExpertOp::Deal { quantise: Some(made), .. },
                ),
                Type::Chosen { precision: Some(held), .. },
            ) => {
                (*made, *held) = (precision, precision);
                let reason = "only block products read it, and the matrix unit takes integers";
                Some((integer_name(precision).into(), precision.relative_error(), reason.into()))
            }
            (op @ Op::DeltaRule(_), _) if precision == Precision::Balanced => {
                let chunked = in_chunks(graph, value).map(|chunked| *op = chunked);
                let reason = chunked.map_or(why_f32(graph, value), |()| IN_CHUNKS);
                Some(("f32".into(), 0.0, reason.into()))
            }
            _ => Some(("f32".into(), 0.0, why_f32(graph, value).into())),
        };
        if let Some((dtype, relative_error, reason)) = decision {
            decisions.push(PlaneDecision { name: node.name.clone(), dtype, relative_error, reason });
        }
        selected.push(node, &graph.operands(value));
    }
    graph.outputs().into_iter().for_each(|(name, value)| selected.add_output(name, value));
    (selected, decisions)
}

const IN_CHUNKS: &str = "made in chunks on the matrix unit, which reads q, k and the f32 state as integers";

fn has_narrow_weights(graph: &Graph) -> bool {
    graph.values().any(|value| matches!(graph[value].ty, Type::Matrix { encoding, .. } if encoding != Encoding::F32))
}

/// Chunks round about as much as narrow weights do, so a model that is all F32 keeps the plain rule.
fn in_chunks(graph: &Graph, value: ValueId) -> Option<Op> {
    let Op::DeltaRule(rule) = graph[value].op else { return None };
    (rule.fits_chunks() && has_narrow_weights(graph)).then_some(Op::DeltaChunks(rule))
}

fn integer_name(precision: Precision) -> &'static str {
    match precision {
        Precision::Balanced => "int8+shift",
        Precision::Exact | Precision::Fine => "int15",
    }
}

/// Whoever keeps all weights in F32 wants accuracy more than speed.
fn wants_integers(graph: &Graph, options: &PlaneOptions) -> bool {
    options.cache.is_none() && options.precision == Precision::Balanced && has_narrow_weights(graph)
}

/// A cache's type as integers, if the matrix unit can run every op that reads it or its partner.
fn integer_cache(graph: &Graph, cache: ValueId) -> Option<CacheType> {
    let first = graph.users(cache).next()?;
    let (Op::Attention(shape), &[_, keys, values, ..]) = (&graph[first].op, &graph.operands(first)[..]) else {
        return None;
    };
    let is_taken = |user: ValueId| {
        let Op::Attention(op) = &graph[user].op else { return false };
        let has_shape = op.options.latent.is_none() && IntegerAttend::takes(op.head_dim, op.heads / op.kv_heads);
        has_shape && op.head_dim == shape.head_dim && graph.operands(user)[1..3] == [keys, values]
    };
    let suits = |cache: ValueId| {
        matches!(&graph[cache].op, Op::Heads(op) if op.head_dim == shape.head_dim) && graph.users(cache).all(is_taken)
    };
    let head_dim = shape.head_dim as u16;
    let stored = if cache == keys { CacheType::Int12 { head_dim } } else { CacheType::Int8 { head_dim } };
    (keys != values && suits(keys) && suits(values)).then_some(stored)
}

fn choose_cache(options: &PlaneOptions) -> (CacheType, String) {
    let budget = budget(options.precision);
    let fits = |stored: &CacheType| stored.relative_error() <= budget;
    let limit = format!("the {} budget of {budget:.1e}", options.precision);
    match options.cache {
        Some(stored) => (stored, format!("set by hand, {} {limit}", if fits(&stored) { "within" } else { "beyond" })),
        None => {
            let stored = SMALLEST_FIRST.into_iter().find(fits).unwrap_or(CacheType::F32);
            (stored, format!("the smallest cache type within {limit}"))
        }
    }
}

/// The strongest of the reasons that the value's users give; a lower number is stronger.
fn why_f32(graph: &Graph, value: ValueId) -> &'static str {
    const RESIDUAL: (u8, &str) = (0, "the residual stream: its rounding would add up over the layers");
    let reason = |user: ValueId| match &graph[user].op {
        Op::Product if graph.operands(user)[0] == value => (6, "dense weights multiply f32 values"),
        Op::Product => RESIDUAL,
        Op::Rowwise { kind: Rowwise::Elementwise(expression), .. } if *expression == X + Y => RESIDUAL,
        Op::ConvSilu | Op::DeltaRule(_) | Op::DeltaChunks(_) | Op::StateSpace(_) => {
            (1, "it enters recurrent state, where errors last from token to token")
        }
        Op::Attention(_) => (2, "it enters a softmax, whose exponential amplifies errors"),
        Op::Rowwise { kind: Rowwise::RmsNorm { .. }, .. } | Op::Heads(Heads { norm: Some(_), .. }) => {
            (3, "it enters a norm, where one large value's error rescales all")
        }
        Op::Rowwise { kind: Rowwise::Elementwise(expression), .. } if *expression != X => {
            (4, "it enters a gate, which multiplies errors")
        }
        _ => (5, "its reader rounds it, or leads to a softmax; a second rounding would only add error"),
    };
    let unread =
        if graph.logits() == Some(value) { "the logits enter the sampler's softmax" } else { "it is an output" };
    graph.users(value).map(reason).min().map_or(unread, |(_, reason)| reason)
}
