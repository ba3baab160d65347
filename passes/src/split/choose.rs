//! Chooses the cut in which each value is computed.
//!
//! A product can give any cut of its rows, and an op with heads only its own. A first sweep finds what each value leans to, given
//! its operands. A second goes backwards, and grants each user's wish where that spares an exchange.

use vttc_ir::{Cut, ExpertOp, Graph, Heads, Op, Part, Rowwise, Type, ValueId, elementwise};
use vttc_kernels::ops::gather::Gather;
use vttc_plan::tile::BAND_ROWS;

use super::heads::by_heads;

#[derive(Clone, PartialEq)]
enum Lean {
    /// Every chip computes all of it.
    Whole,
    /// It is cut, and any cut will do.
    Any,
    Fixed(Cut),
}

/// One run of whole bands for each chip.
fn even(width: usize, chips: usize) -> Cut {
    Cut::of([Part { runs: 1, stride: width, length: width.div_ceil(chips).next_multiple_of(BAND_ROWS), copies: 1 }])
}

/// The tokens go to the chips in short runs, so that a drafter which reads only the first has work for all chips.
pub(super) fn vocabulary(tokens: usize, chips: usize) -> Cut {
    let stride = chips * Gather::RUN;
    Cut { width: tokens, parts: vec![Part { runs: tokens.div_ceil(stride), stride, length: Gather::RUN, copies: 1 }] }
}

/// Whether an exchange can put its shares together.
fn can_be_gathered(cut: &Cut) -> bool {
    matches!(cut.parts[..], [Part { copies: 1, length, .. }] if length.is_multiple_of(BAND_ROWS))
}

fn width(graph: &Graph, value: ValueId) -> usize {
    graph[value].ty.of_one_expert().width()
}

/// The cuts that an op needs of its operands in order to give a cut, with `None` for the whole. `None` if it cannot give that.
pub(super) fn operand_cuts(graph: &Graph, value: ValueId, cut: &Cut) -> Option<Vec<Option<Cut>>> {
    let (operands, own) = (graph.operands(value), || Some(cut.clone()));
    let is_whole_vectors = cut.share().is_multiple_of(BAND_ROWS);
    let but_the_route = || {
        let is_shared = |(index, &operand): (usize, &ValueId)| {
            let is_gate = graph[value].op == Op::Experts(ExpertOp::Combine) && index == 3;
            !is_gate && !matches!(graph[operand].ty, Type::Route { .. })
        };
        operands.iter().enumerate().map(|operand| own().filter(|_| is_shared(operand))).collect()
    };
    let cuts: Vec<Option<Cut>> = match (&graph[value].op, &cut.parts[..]) {
        (Op::Product, _) => vec![None, own(), own()],
        (Op::Experts(ExpertOp::Product), &[part]) if is_whole_vectors && Cut::of([part]) == *cut => {
            let Type::Route { experts, .. } = graph[operands[2]].ty else { return None };
            let stacked = Some(Cut::of([Part { runs: experts * part.runs, ..part }]));
            vec![None, stacked.clone(), None, stacked]
        }
        (Op::Rowwise { kind: Rowwise::Elementwise(_), .. } | Op::ConvSilu, _) if is_whole_vectors => but_the_route(),
        (Op::Experts(ExpertOp::Dispatch { .. } | ExpertOp::Combine), _) if is_whole_vectors => {
            matches!(graph[operands[0]].ty, Type::Chosen { .. }).then(but_the_route)?
        }
        (Op::Heads(op), _) => vec![Some(before_heads(op, cut)?), None, None],
        _ => return None,
    };
    // A vector of blocks cannot be cut between any two values.
    let is_in_blocks = |&operand: &ValueId| matches!(graph[operand].ty, Type::Matrix { encoding, rows: 1, .. } if !encoding.is_dense());
    let is_possible = operands.iter().zip(&cuts).all(|(operand, cut)| cut.is_none() || !is_in_blocks(operand));
    is_possible.then(|| cuts[..operands.len()].to_vec())
}

fn before_heads(op: &Heads, cut: &Cut) -> Option<Cut> {
    let [length, stride] = op.slice.map_or([op.head_dim; 2], |slice| [slice.length, slice.stride]);
    let part = |part: &Part| {
        let [whole, own] =
            [part.stride, part.length].map(|size| size.is_multiple_of(length).then_some(size / length * stride));
        Some(Part { stride: whole?, length: own?, ..*part })
    };
    let parts: Vec<Part> = cut.parts.iter().map(part).collect::<Option<_>>()?;
    (Cut::of(cut.parts.clone()) == *cut).then(|| Cut::of(parts))
}

fn lean(graph: &Graph, value: ValueId, chips: usize, known: &[Lean]) -> Lean {
    if let Some(own) = by_heads(graph, value, chips) {
        return Lean::Fixed(own.cut);
    }
    let (operands, logits) = (graph.operands(value), graph.logits());
    let leans = || operands.iter().map(|operand| &known[operand.index()]);
    let (is_head, width) = (graph.users(value).chain([value]).any(|it| Some(it) == logits), width(graph, value));
    let wanted = match &graph[value].op {
        Op::Product if is_head => Lean::Fixed(vocabulary(width, chips)),
        // A router is small, and its scores would cost an exchange.
        Op::Product if graph.users(value).any(|user| matches!(graph[user].op, Op::Experts(ExpertOp::Route(_)))) => {
            Lean::Whole
        }
        Op::Product | Op::Experts(ExpertOp::Product) if width >= BAND_ROWS * chips => Lean::Any,
        // It only quantises, which needs the whole.
        Op::Rowwise { kind: Rowwise::Elementwise(expression), .. } if is_head || *expression == elementwise::X => {
            Lean::Whole
        }
        Op::Rowwise { kind: Rowwise::Elementwise(_), .. }
        | Op::Experts(ExpertOp::Dispatch { .. } | ExpertOp::Combine) => {
            let fixed = leans().find(|lean| matches!(lean, Lean::Fixed(_)));
            fixed.or(leans().find(|&lean| *lean == Lean::Any)).cloned().unwrap_or(Lean::Whole)
        }
        Op::Heads(Heads { slice: None, store: None, .. }) => {
            leans().find(|lean| matches!(lean, Lean::Fixed(_))).cloned().unwrap_or(Lean::Whole)
        }
        _ => Lean::Whole,
    };
    let cut = if let Lean::Fixed(cut) = &wanted { cut.clone() } else { even(width, chips) };
    if cut.width == width && operand_cuts(graph, value, &cut).is_some() { wanted } else { Lean::Whole }
}

/// For each value that is computed: its cut, and those in which it takes its operands.
pub(super) fn cuts(graph: &Graph, chips: usize) -> Vec<(Option<Cut>, Vec<Option<Cut>>)> {
    let mut leans = Vec::new();
    for value in graph.values() {
        leans.push(lean(graph, value, chips, &leans));
    }
    let mut wishes: Vec<Vec<Option<Cut>>> = vec![Vec::new(); graph.value_count()];
    let mut chosen = vec![(None, Vec::new()); graph.value_count()];
    for value in graph.values().rev().filter(|&value| graph[value].ty.has_rows()) {
        let own = std::mem::take(&mut wishes[value.index()]);
        let is_possible = |cut: &&Cut| operand_cuts(graph, value, cut).is_some();
        let unanimous = own.first().filter(|&first| own.iter().all(|wish| wish == first)).and_then(Option::as_ref);
        let cut = match &leans[value.index()] {
            Lean::Fixed(cut) => Some(cut.clone()),
            Lean::Whole => unanimous.filter(is_possible).cloned(),
            Lean::Any => {
                let mut granted = unanimous.into_iter().chain(own.iter().flatten().filter(|cut| can_be_gathered(cut)));
                Some(granted.find(is_possible).cloned().unwrap_or_else(|| even(width(graph, value), chips)))
            }
        };
        let operands = graph.operands(value);
        let needed = match (by_heads(graph, value, chips), &cut) {
            (Some(own), _) => own.operands,
            (None, Some(cut)) => operand_cuts(graph, value, cut).expect("only a possible cut is chosen"),
            (None, None) => vec![None; operands.len()],
        };
        operands.iter().zip(&needed).for_each(|(operand, cut)| wishes[operand.index()].push(cut.clone()));
        chosen[value.index()] = (cut, needed);
    }
    chosen
}
