//! The cheapest term of each tree, as a graph again.

use std::collections::{BTreeSet, HashMap, HashSet};

use egg::{Extractor, Id, Language};
use vttc_ir::{Graph, Heads, Op, Precision, Rowwise, Type, ValueId};

use super::FuseError;
use super::forest::{Forest, Plain, Term, Terms, head_dim};
use super::rules::DeviceOps;

pub fn rebuild(plain: &Graph, forest: &Forest, precision: Precision) -> Result<Graph, FuseError> {
    let terms = &forest.terms;
    let best = Extractor::new(terms, DeviceOps);
    let mut builder = Builder {
        plain,
        terms,
        best,
        precision,
        fused: Graph::default(),
        roots: HashMap::new(),
        built: HashMap::new(),
    };
    let mut left_plain = BTreeSet::new();
    for tree in forest.roots.iter().filter_map(|(_, tree)| *tree) {
        builder.find_plain(tree, &mut left_plain);
    }
    if !left_plain.is_empty() {
        let describe = |value: ValueId| format!("{}: {}", plain[value].name, plain[value].op.mnemonic());
        return Err(FuseError::NotLowered(left_plain.into_iter().map(describe).collect()));
    }
    for &(value, tree) in &forest.roots {
        let rebuilt = match tree {
            Some(tree) => builder.build(tree)?,
            None => {
                let operands: Vec<ValueId> =
                    plain.operands(value).iter().map(|operand| builder.roots[operand]).collect();
                builder.fused.push(plain[value].clone(), &operands)
            }
        };
        assert_eq!(builder.fused[rebuilt].ty, plain[value].ty, "a rule changed the type of {}", plain[value].name);
        builder.roots.insert(value, rebuilt);
    }
    Ok(order_by_depth(&builder.fused))
}

struct Builder<'a> {
    plain: &'a Graph,
    terms: &'a Terms,
    best: Extractor<'a, DeviceOps, Term, Plain>,
    precision: Precision,
    fused: Graph,
    /// From the plain graph to the fused one.
    roots: HashMap<ValueId, ValueId>,
    /// Each class is built once, which is how products come to share a quantisation.
    built: HashMap<Id, ValueId>,
}

impl Builder<'_> {
    fn at(&self, class: Id) -> ValueId {
        self.terms[class].data.expect("the rules keep each `at` in its place")
    }

    fn find_plain(&self, class: Id, found: &mut BTreeSet<ValueId>) {
        let term = self.best.find_best_node(class);
        if !term.is_leaf() && !term.is_device_op() {
            found.insert(self.at(term.children()[0]));
        }
        term.for_each(|child| self.find_plain(child, found));
    }

    fn build(&mut self, class: Id) -> Result<ValueId, FuseError> {
        let class = self.terms.find(class);
        if let Some(&value) = self.terms[class].data.map(|root| &self.roots[&root]).or(self.built.get(&class)) {
            return Ok(value);
        }
        let name = |builder: &Self, at: Id| builder.plain[builder.at(at)].name.clone();
        let (op, name, operands) = match *self.best.find_best_node(class) {
            Term::PackedGather([at, token, table]) => (Op::PackedGather, name(self, at), self.all(&[token, table])?),
            Term::Product([at, x, weight, addend]) => (Op::Product, name(self, at), self.all(&[x, weight, addend])?),
            Term::Quantise(x) => {
                let x = self.build(x)?;
                let op = Op::Rowwise { kind: Rowwise::Copy, quantise: Some(self.precision) };
                (op, format!("{}_quantised", self.fused[x].name), vec![x])
            }
            Term::Rowwise([kind, at, x, y, form]) => (self.rowwise(kind, at, form), name(self, at), self.all(&[x, y])?),
            Term::Heads([x, steps @ ..]) => self.heads(x, steps)?,
            ref plain => unreachable!("`{plain}` was refused before"),
        };
        let value = self.fused.add(op, name, &operands)?;
        self.built.insert(class, value);
        Ok(value)
    }

    /// Builds those that are not `none`.
    fn all(&mut self, classes: &[Id]) -> Result<Vec<ValueId>, FuseError> {
        let terms = self.terms;
        classes.iter().filter(|&&class| terms[class].nodes != [Term::Absent]).map(|&class| self.build(class)).collect()
    }

    fn rowwise(&self, kind: Id, at: Id, form: Id) -> Op {
        let kind = match (self.best.find_best_node(kind), &self.plain[self.at(at)].op) {
            (Term::RowNorm, &Op::RmsNorm { epsilon }) => Rowwise::RmsNorm { epsilon },
            (Term::SiluGate, _) => Rowwise::SiluGate,
            (Term::SigmoidGate, _) => Rowwise::SigmoidGate,
            (Term::RowAdd, _) => Rowwise::Add,
            (kind, op) => unreachable!("no rule makes `{kind}` of {op:?}"),
        };
        Op::Rowwise { kind, quantise: (*self.best.find_best_node(form) == Term::Integers).then_some(self.precision) }
    }

    /// The node is named after its last step.
    fn heads(&mut self, x: Id, steps: [Id; 4]) -> Result<(Op, String, Vec<ValueId>), FuseError> {
        let steps: Vec<ValueId> = steps.iter().filter_map(|&step| self.terms[step].data).collect();
        let last = *steps.last().expect("every rule gives heads a step");
        let mut heads = Heads::identity(head_dim(self.plain, last));
        let mut operands = vec![self.build(x)?];
        for step in steps {
            match self.plain[step].op {
                Op::Split { part, .. } => heads.split = Some(part),
                Op::RmsNorm { epsilon } => heads.norm = Some(epsilon),
                Op::Rope { rope, .. } => heads.rope = Some(rope),
                Op::Store(stored) => heads.store = Some(stored),
                ref op => unreachable!("no rule makes {op:?} a step of heads"),
            }
            operands.extend(self.plain.operands(step)[1..].iter().map(|vector| self.roots[vector]));
        }
        Ok((Op::Heads(heads), self.plain[last].name.clone(), operands))
    }
}

/// Weights come first. The logits depend on all the rest, so they stay last.
fn order_by_depth(graph: &Graph) -> Graph {
    let mut depths = vec![0; graph.value_count()];
    for value in graph.values() {
        depths[value.index()] = graph.operands(value).iter().map(|x| depths[x.index()] + 1).max().unwrap_or(0);
    }
    let plane_names: HashSet<&str> = (graph.values().map(|value| &graph[value]))
        .filter(|node| matches!(node.ty, Type::Plane { .. }))
        .map(|node| node.name.as_str())
        .collect();
    let mut order: Vec<ValueId> = graph.values().collect();
    order.sort_by_key(|value| depths[value.index()]);
    let mut ordered = Graph::default();
    let mut moved = HashMap::new();
    for value in order {
        let mut node = graph[value].clone();
        // A norm that both dense and block weights read exists twice.
        if matches!(node.ty, Type::Quantised { .. }) && plane_names.contains(node.name.as_str()) {
            node.name.push_str("_quantised");
        }
        let operands: Vec<ValueId> = graph.operands(value).iter().map(|operand| moved[operand]).collect();
        moved.insert(value, ordered.push(node, &operands));
    }
    ordered
}
