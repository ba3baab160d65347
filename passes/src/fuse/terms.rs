//! A graph as terms of an e-graph, and the op that each term stands for.

use egg::{Id, define_language};
use vttc_ir::{Expression, Graph, Heads, Op, Precision, Rowwise, ValueId};

use super::facts::{Fact, Facts, Terms};

define_language! {
    /// `at` is the label of the plain node that a term stands for. It supplies the name and the constants.
    pub enum Term {
        // Plain ops, each with `at` and then its operands. The vectors of a head's ops are found through `at`.
        "dequant" = Dequant([Id; 2]),
        "gather" = Gather([Id; 3]),
        "matmul" = MatMul([Id; 3]),
        "norm" = Norm([Id; 3]),
        "slice" = Slice([Id; 2]),
        "rope" = Rope([Id; 2]),
        "store" = Store([Id; 2]),

        // (at): an op that a device runs as it is.
        "kept" = Kept(Id),
        // (at, token, weight)
        "packed-gather" = PackedGather([Id; 3]),
        // (at, x, weight, addend or none)
        "product" = Product([Id; 4]),
        // (x, integers or fine)
        "quantise" = Quantise([Id; 2]),
        // (at, expression, x, second operand or none, and plane, integers or fine)
        "map" = Map([Id; 5]),
        // (at, x, vector, and plane, integers or fine)
        "row-norm" = RowNorm([Id; 4]),
        // (x, and the `at` or none of the slice, the norm, the rope and the store)
        "heads" = Heads([Id; 5]),

        // (outer, inner): the outer expression, with the inner one as its first or its second operand.
        "as-first" = AsFirst([Id; 2]),
        "as-second" = AsSecond([Id; 2]),

        "plane" = Plane,
        "integers" = Integers,
        "fine" = Fine,
        "none" = Absent,
        // The index of a plain node.
        Label(usize),
        Expression(Expression),
    }
}

/// Adds a term for each of the values, which come after their operands.
pub fn add(terms: &mut Terms, plain: &Graph, values: &[ValueId]) {
    for &value in values {
        let at = terms.add(Term::Label(value.index()));
        let operands: Vec<Id> = plain.operands(value).iter().map(|&operand| terms.analysis.class(operand)).collect();
        let term = match (&plain[value].op, &operands[..]) {
            (Op::Dequant, &[weight]) => Term::Dequant([at, weight]),
            (Op::Gather, &[token, table]) => Term::Gather([at, token, table]),
            (Op::MatMul, &[x, matrix]) => Term::MatMul([at, x, matrix]),
            (Op::RmsNorm { .. }, &[x, weights]) => Term::Norm([at, x, weights]),
            (Op::Slice(_), &[x]) => Term::Slice([at, x]),
            (Op::Rope { .. }, &[x, ..]) => Term::Rope([at, x]),
            (Op::Store(_), &[x]) => Term::Store([at, x]),
            (Op::Elementwise(expression), &[x, ref second @ ..]) => {
                let y = second.first().copied().unwrap_or_else(|| terms.add(Term::Absent));
                Term::Map([at, terms.add(Term::Expression(expression.clone())), x, y, terms.add(Term::Plane)])
            }
            _ => Term::Kept(at),
        };
        let class = terms.add(term);
        terms.analysis.set_class(value, class);
    }
}

/// An op, with the classes of its operands.
pub struct Applied {
    pub op: Op,
    pub operands: Vec<Id>,
    /// The plain node that it is named after. Only a quantiser of its own has none.
    pub at: Option<ValueId>,
}

/// `None` for a term that stands for no value, such as a label.
pub fn applied(terms: &Terms, term: &Term) -> Option<Applied> {
    let facts = &terms.analysis;
    let label = |class: Id| terms[class].data.label();
    let present = |classes: &[Id]| classes.iter().copied().filter(|&class| terms[class].data.ty().is_some()).collect();
    let rowwise = |kind, form: Id| {
        let quantise = match terms[form].nodes[..] {
            [Term::Integers] => Some(facts.precision),
            [Term::Fine] => Some(Precision::Fine),
            _ => None,
        };
        Op::Rowwise { kind, quantise }
    };
    let (op, operands, at) = match *term {
        Term::Dequant([at, _])
        | Term::Gather([at, ..])
        | Term::MatMul([at, ..])
        | Term::Norm([at, ..])
        | Term::Slice([at, _])
        | Term::Rope([at, _])
        | Term::Store([at, _])
        | Term::Kept(at) => (facts.plain[label(at)?].op.clone(), facts.operands(label(at)?), label(at)),
        Term::PackedGather([at, token, table]) => (Op::PackedGather, vec![token, table], label(at)),
        Term::Product([at, ref operands @ ..]) => (Op::Product, present(operands), label(at)),
        Term::Quantise([x, form]) => (rowwise(Rowwise::Elementwise(vttc_ir::elementwise::X), form), vec![x], None),
        Term::Map([at, expression, x, y, form]) => {
            let Fact::Expression(expression) = &terms[expression].data else { return None };
            (rowwise(Rowwise::Elementwise(expression.clone()), form), present(&[x, y]), label(at))
        }
        Term::RowNorm([at, x, weights, form]) => {
            let Op::RmsNorm { epsilon } = facts.plain[label(at)?].op else { return None };
            (rowwise(Rowwise::RmsNorm { epsilon }, form), vec![x, weights], label(at))
        }
        Term::Heads([x, parts @ ..]) => return heads(facts, x, &Vec::from_iter(parts.into_iter().filter_map(label))),
        Term::AsFirst(_) | Term::AsSecond(_) | Term::Expression(_) => return None,
        Term::Plane | Term::Integers | Term::Fine | Term::Absent | Term::Label(_) => return None,
    };
    Some(Applied { op, operands, at })
}

/// The op that does all these plain ones to each head. It is named after the last.
fn heads(facts: &Facts, x: Id, parts: &[ValueId]) -> Option<Applied> {
    let last = *parts.last()?;
    let (mut heads, mut operands) = (Heads::identity(head_dim(&facts.plain, last)), vec![x]);
    for &part in parts {
        match facts.plain[part].op {
            Op::Slice(slice) => heads.slice = Some(slice),
            Op::RmsNorm { epsilon } => heads.norm = Some(epsilon),
            Op::Rope { rope, .. } => heads.rope = Some(rope),
            Op::Store(stored) => heads.store = Some(stored),
            _ => return None,
        }
        operands.extend(&facts.operands(part)[1..]);
    }
    Some(Applied { op: Op::Heads(heads), operands, at: Some(last) })
}

/// The length of the heads on which a slice, norm, rope or store works.
pub fn head_dim(graph: &Graph, value: ValueId) -> usize {
    match graph[value].op {
        Op::Rope { head_dim, .. } => head_dim,
        Op::RmsNorm { .. } => graph[graph.operands(value)[1]].ty.width(),
        // Any cut gives the same values, so a long slice is cut into the longest heads that a kernel takes.
        Op::Slice(slice) => {
            let mut lengths = (32..=vttc_plan::lane::Attend::MAX_HEAD).rev().step_by(32);
            lengths.find(|&length| slice.length.is_multiple_of(length)).unwrap_or(slice.length)
        }
        // A store follows the attention that reads it.
        _ => {
            let heads = |user| if let Op::Attention(shape) = graph[user].op { Some(shape.kv_heads) } else { None };
            graph[value].ty.width() / graph.users(value).find_map(heads).unwrap_or(1)
        }
    }
}
