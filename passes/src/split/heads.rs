//! The ops that are cut by heads. A head's sums stay on one chip, and so do its cache and its state.

use vttc_ir::{Attention, AttentionOptions, Cut, DeltaRule, Graph, Op, Part, StateSpace, ValueId};

use super::choose::operand_cuts;

/// One chip's part of an op.
pub(super) struct ByHeads {
    pub op: Op,
    pub cut: Cut,
    pub operands: Vec<Option<Cut>>,
}

/// So many runs of heads of one size. With fewer heads than chips, neighbours take the same one.
fn part(runs: usize, heads: usize, size: usize, chips: usize) -> Part {
    Part { runs, stride: heads * size, length: heads.div_ceil(chips) * size, copies: chips.div_ceil(heads) }
}

/// `None` if the op has no heads, or they do not go evenly to the chips. It then runs whole on each.
pub(super) fn by_heads(graph: &Graph, value: ValueId, chips: usize) -> Option<ByHeads> {
    match graph[value].op {
        Op::Attention(op) => {
            let own = attention(op, chips)?;
            // A cache cannot be gathered, so its store and all its readers must take the same cut.
            let agrees = |user: ValueId| matches!(graph[user].op, Op::Attention(op) if attention(op, chips).is_some());
            let mut caches = graph.operands(value).into_iter().zip(&own.operands).skip(1).take(2);
            let is_cut = caches.all(|(cache, cut)| {
                graph.users(cache).all(agrees)
                    && cut.as_ref().is_some_and(|cut| operand_cuts(graph, cache, cut).is_some())
            });
            is_cut.then_some(own)
        }
        Op::DeltaRule(op) => delta_rule(op, chips, Op::DeltaRule),
        Op::DeltaChunks(op) => delta_rule(op, chips, Op::DeltaChunks),
        Op::StateSpace(op) => state_space(op, chips),
        _ => None,
    }
}

/// Latent attention stays whole: all its heads read one cache.
fn attention(op: Attention, chips: usize) -> Option<ByHeads> {
    let Attention { heads, kv_heads, head_dim, options } = op;
    let is_even = heads.is_multiple_of(chips) && (kv_heads.is_multiple_of(chips) || chips.is_multiple_of(kv_heads));
    (is_even && options.latent.is_none()).then(|| {
        let cut = |heads: usize, size: usize| Cut::of([part(1, heads, size, chips)]);
        let operands = [cut(heads, head_dim), cut(kv_heads, head_dim), cut(kv_heads, head_dim)];
        let options = AttentionOptions { share_of: Some([heads, kv_heads]), ..options };
        ByHeads {
            op: Op::Attention(Attention {
                heads: heads / chips,
                kv_heads: kv_heads.div_ceil(chips),
                head_dim,
                options,
            }),
            cut: cut(heads, head_dim),
            operands: operands.into_iter().chain(options.sinks.then(|| cut(heads, 1))).map(Some).collect(),
        }
    })
}

/// A chip has some key heads, and the value heads that use them. Unless those are grouped, they are not neighbours.
fn delta_rule(op: DeltaRule, chips: usize, wrap: fn(DeltaRule) -> Op) -> Option<ByHeads> {
    let DeltaRule { key_heads, value_heads, head_dim, .. } = op;
    key_heads.is_multiple_of(chips).then(|| {
        let runs = if op.grouped { 1 } else { value_heads / key_heads };
        let values = |size: usize| part(runs, value_heads / runs, size, chips);
        let joined = Cut::of([part(2, key_heads, head_dim, chips), values(head_dim)]);
        ByHeads {
            op: wrap(DeltaRule { key_heads: key_heads / chips, value_heads: value_heads / chips, ..op }),
            cut: Cut::of([values(head_dim)]),
            operands: [joined].into_iter().chain(vec![Cut::of([values(1)]); 4]).map(Some).collect(),
        }
    })
}

fn state_space(op: StateSpace, chips: usize) -> Option<ByHeads> {
    let StateSpace { heads, head_dim, groups, state_dim } = op;
    groups.is_multiple_of(chips).then(|| {
        let values = |size: usize| part(1, heads, size, chips);
        let joined = Cut::of([values(head_dim), part(2, groups, state_dim, chips)]);
        ByHeads {
            op: Op::StateSpace(StateSpace { heads: heads / chips, groups: groups / chips, ..op }),
            cut: Cut::of([values(head_dim)]),
            operands: [joined].into_iter().chain(vec![Cut::of([values(1)]); 4]).map(Some).collect(),
        }
    })
}
