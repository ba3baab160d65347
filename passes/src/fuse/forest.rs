//! A graph as small trees of terms.

use egg::{Analysis, DidMerge, EGraph, Id, define_language};
use vttc_ir::{Graph, Op, ValueId};

define_language! {
    /// `at` is the plain node that a term stands for. It supplies the name, the constants and the vectors of a head.
    pub enum Term {
        "dequant" = Dequant([Id; 2]),
        "gather" = Gather([Id; 3]),
        "matmul" = MatMul([Id; 3]),
        "add" = Add([Id; 3]),
        "mul" = Mul([Id; 3]),
        "silu" = Silu([Id; 2]),
        "sigmoid" = Sigmoid([Id; 2]),
        "norm" = Norm([Id; 3]),
        "split" = Split([Id; 2]),
        "rope" = Rope([Id; 2]),
        "store" = Store([Id; 2]),

        // (at, token, weight)
        "packed-gather" = PackedGather([Id; 3]),
        // (at, x, weight, addend or none)
        "product" = Product([Id; 4]),
        // (x)
        "quantise" = Quantise(Id),
        // (kind, at, first operand, second operand, plane or integers)
        "rowwise" = Rowwise([Id; 5]),
        // (x, and the `at` or none of the split, the norm, the rope and the store)
        "heads" = Heads([Id; 5]),

        "row-norm" = RowNorm,
        "silu-gate" = SiluGate,
        "sigmoid-gate" = SigmoidGate,
        "row-add" = RowAdd,
        "plane" = Plane,
        "integers" = Integers,
        "none" = Absent,
        // A node of the plain graph, by its index: the root of another tree, or an `at`.
        Value(usize),
    }
}

impl Term {
    pub fn is_device_op(&self) -> bool {
        matches!(self, Term::PackedGather(_) | Term::Product(_) | Term::Quantise(_) | Term::Rowwise(_) | Term::Heads(_))
    }
}

/// Lets the rules ask about the plain graph. A class's datum is the node that it names, if it names one.
pub struct Plain {
    pub graph: Graph,
    values: Vec<ValueId>,
}

impl Analysis<Term> for Plain {
    type Data = Option<ValueId>;

    fn make(terms: &mut Terms, term: &Term, _: Id) -> Self::Data {
        if let Term::Value(index) = term { Some(terms.analysis.values[*index]) } else { None }
    }

    fn merge(&mut self, kept: &mut Self::Data, merged: Self::Data) -> DidMerge {
        assert_eq!(*kept, merged, "no rule rewrites a leaf");
        DidMerge(false, false)
    }
}

impl Plain {
    pub fn new(graph: Graph) -> Plain {
        Plain { values: graph.values().collect(), graph }
    }
}

pub type Terms = EGraph<Term, Plain>;

pub struct Forest {
    pub terms: Terms,
    /// Each value that survives fusion, operands first, with its tree unless its op is lowered already.
    pub roots: Vec<(ValueId, Option<Id>)>,
}

pub fn plant(graph: &Graph, live: &[ValueId]) -> Forest {
    let mut terms = Terms::new(Plain::new(graph.clone()));
    let mut roots = Vec::new();
    let mut inner_terms: Vec<Option<Id>> = vec![None; graph.value_count()];
    for &value in live {
        let mut leaf = |value: ValueId| terms.add(Term::Value(value.index()));
        let at = leaf(value);
        let operands: Vec<Id> = (graph.operands(value).into_iter())
            .map(|operand| inner_terms[operand.index()].unwrap_or_else(|| leaf(operand)))
            .collect();
        let tree = term(&graph[value].op, at, &operands).map(|term| terms.add(term));
        if is_inner(graph, value) {
            inner_terms[value.index()] = tree;
        } else {
            roots.push((value, tree));
        }
    }
    Forest { terms, roots }
}

fn term(op: &Op, at: Id, operands: &[Id]) -> Option<Term> {
    Some(match (op, operands) {
        (Op::Dequant, &[weight]) => Term::Dequant([at, weight]),
        (Op::Gather, &[token, table]) => Term::Gather([at, token, table]),
        (Op::MatMul, &[x, matrix]) => Term::MatMul([at, x, matrix]),
        (Op::Add, &[x, y]) => Term::Add([at, x, y]),
        (Op::Mul, &[x, y]) => Term::Mul([at, x, y]),
        (Op::Silu, &[x]) => Term::Silu([at, x]),
        (Op::Sigmoid, &[x]) => Term::Sigmoid([at, x]),
        (Op::RmsNorm { .. }, &[x, weights]) => Term::Norm([at, x, weights]),
        (Op::Split { .. }, &[x]) => Term::Split([at, x]),
        (Op::Rope { .. }, &[x, ..]) => Term::Rope([at, x]),
        (Op::Store(_), &[x]) => Term::Store([at, x]),
        _ => return None,
    })
}

/// Whether the value lies inside its users' trees. No chain of these pairs loops, which keeps the trees low.
fn is_inner(graph: &Graph, value: ValueId) -> bool {
    let users: Vec<ValueId> = graph.users(value).collect();
    let may_absorb = |user: &ValueId| match (&graph[value].op, &graph[*user].op) {
        (Op::Dequant, Op::Gather | Op::MatMul)
        | (Op::Silu | Op::Sigmoid, Op::Mul)
        | (Op::RmsNorm { .. } | Op::Mul, Op::MatMul) => true,
        // Absorbing these twice would compute them twice.
        (Op::MatMul, Op::Add)
        | (Op::Split { .. }, Op::RmsNorm { .. } | Op::Rope { .. } | Op::Store(_))
        | (Op::RmsNorm { .. }, Op::Rope { .. } | Op::Store(_))
        | (Op::Rope { .. }, Op::Store(_)) => users.len() == 1,
        _ => false,
    };
    !users.is_empty() && users.iter().all(may_absorb)
}

/// The length of the heads on which a split, norm, rope or store works. A store follows the attention that reads it.
pub fn head_dim(graph: &Graph, value: ValueId) -> usize {
    match graph[value].op {
        Op::Split { head_dim, .. } | Op::Rope { head_dim, .. } => head_dim,
        Op::RmsNorm { .. } => graph[graph.operands(value)[1]].ty.width(),
        _ => (graph.users(value))
            .find_map(|user| if let Op::Attention(shape) = graph[user].op { Some(shape.head_dim) } else { None })
            .unwrap_or(graph[value].ty.width()),
    }
}
