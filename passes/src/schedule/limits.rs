//! The shapes that the kernels take.

use vttc_ir::{Graph, Op, Pairing, Rowwise, ValueId};
use vttc_plan::lane::Attend;

const MAX_HEAD: usize = Attend::MAX_HEAD;
const MAX_GROUP: usize = Attend::MAX_GROUP;
const MAX_TAPS: usize = 8;
const MAX_NORM: usize = 32768;
const MAX_VOCABULARY: usize = 1 << 20;

/// One line for each op that breaks a limit.
pub(super) fn offenders(graph: &Graph) -> Vec<String> {
    let lines = graph.values().filter_map(|value| Some(format!("{}: {}", graph[value].name, problem(graph, value)?)));
    lines.collect()
}

fn head(size: usize) -> Option<String> {
    (!size.is_multiple_of(32) || size > MAX_HEAD)
        .then(|| format!("its head size {size} is not a multiple of 32 up to {MAX_HEAD}"))
}

fn problem(graph: &Graph, value: ValueId) -> Option<String> {
    let (operands, width) = (graph.operands(value), graph[value].ty.width());
    let whole =
        |width: usize| (!width.is_multiple_of(32)).then(|| format!("its width {width} is not a multiple of 32"));
    let at_most = |what: &str, count: usize, limit: usize| {
        (count > limit).then(|| format!("it has {count} {what}; the limit is {limit}"))
    };
    if graph.output() == Some(value) {
        let ends_well = graph[value].op == Op::Product
            && matches!(graph[operands[0]].op, Op::Rowwise { .. })
            && operands[0].index() + 1 == value.index();
        if !ends_well {
            return Some("the logits must be a product of the last norm".into());
        }
        return at_most("tokens", width, MAX_VOCABULARY);
    }
    match graph[value].op {
        Op::Product => whole(graph[operands[0]].ty.width()),
        Op::PackedGather => whole(width),
        Op::Rowwise { kind: Rowwise::RmsNorm { .. }, .. } => whole(width).or(at_most("values", width, MAX_NORM)),
        Op::Rowwise { .. } => whole(width),
        Op::Heads(heads) => head(heads.head_dim).or_else(|| {
            let rope = heads.rope?;
            let step = if rope.pairing == Pairing::Adjacent { 16 } else { 32 };
            (!rope.rotary.is_multiple_of(step))
                .then(|| format!("RoPE turns {} values, not a multiple of {step}", rope.rotary))
        }),
        Op::Attention(op) => {
            head(op.head_dim).or(at_most("query heads for each KV head", op.heads / op.kv_heads, MAX_GROUP))
        }
        Op::DeltaRule(op) => head(op.head_dim),
        Op::ConvSilu => {
            let taps = graph[operands[1]].ty.width();
            (!(2..=MAX_TAPS).contains(&taps)).then(|| format!("it has {taps} taps, not 2 to {MAX_TAPS}"))
        }
        _ => None,
    }
}
