//! The best terms as a graph again.

use std::collections::{BTreeSet, HashMap, HashSet};

use egg::Id;
use vttc_ir::{ExpertOp, Graph, Heads, Op, Precision, Type, ValueId};

use super::FuseError;
use super::facts::Terms;
use super::rules::best;
use super::terms::{Applied, Term, applied};

/// `live` are the plain values that have terms.
pub fn rebuild(terms: &Terms, live: &[ValueId]) -> Result<Graph, FuseError> {
    let plain = &terms.analysis.plain;
    let chosen = choose(terms);
    let left_plain: BTreeSet<ValueId> =
        chosen.values().filter(|applied| !applied.op.is_lowered()).filter_map(|applied| applied.at).collect();
    if !left_plain.is_empty() {
        let describe = |value: ValueId| format!("{}: {}", plain[value].name, plain[value].op.mnemonic());
        return Err(FuseError::NotLowered(left_plain.into_iter().map(describe).collect()));
    }
    let mut builder = Builder { terms, chosen, fused: Graph::default(), built: HashMap::new() };
    for &value in live {
        // Going by the plain order keeps the result independent of egg's, and the recursion shallow.
        let class = terms.find(terms.analysis.class(value));
        let quantised = |form: Term| terms.lookup(Term::Quantise([class, terms.lookup(form)?]));
        for class in [Term::Integers, Term::Fine].into_iter().filter_map(quantised).chain([class]) {
            if builder.chosen.contains_key(&class) {
                builder.build(class)?;
            }
        }
    }
    for (name, value) in plain.outputs() {
        let value = builder.build(terms.analysis.class(value))?;
        builder.fused.add_output(name, value);
    }
    Ok(order_by_depth(&builder.fused))
}

/// The best op of each class that the outputs need.
fn choose(terms: &Terms) -> HashMap<Id, Applied> {
    let facts = &terms.analysis;
    let mut needed: Vec<Id> = facts.plain.outputs().iter().map(|&(_, value)| facts.class(value)).collect();
    let mut chosen = HashMap::new();
    while let Some(class) = needed.pop() {
        chosen.entry(terms.find(class)).or_insert_with(|| {
            let applied = applied(terms, best(terms, class)).expect("an operand is a value");
            needed.extend(&applied.operands);
            applied
        });
    }
    chosen
}

struct Builder<'a> {
    terms: &'a Terms,
    /// Those that are still to be built.
    chosen: HashMap<Id, Applied>,
    fused: Graph,
    /// Each class is built once, which is how products come to share a quantisation.
    built: HashMap<Id, ValueId>,
}

impl Builder<'_> {
    fn build(&mut self, class: Id) -> Result<ValueId, FuseError> {
        let class = self.terms.find(class);
        let Some(Applied { op, operands, at }) = self.chosen.remove(&class) else { return Ok(self.built[&class]) };
        let operands = operands.into_iter().map(|operand| self.build(operand)).collect::<Result<Vec<_>, _>>()?;
        let name = match at {
            Some(at) => self.terms.analysis.plain[at].name.clone(),
            None => format!("{}_quantised", self.fused[operands[0]].name),
        };
        let value = self.fused.add(op, name, &operands)?;
        self.built.insert(class, value);
        Ok(value)
    }
}

/// Weights come first, and each op as early as its operands allow.
fn order_by_depth(graph: &Graph) -> Graph {
    let mut depths = vec![0; graph.value_count()];
    for value in graph.values() {
        depths[value.index()] = graph.operands(value).iter().map(|x| depths[x.index()] + 1).max().unwrap_or(0);
    }
    // Many parts of one plane, such as each block's own embedding, would all take memory from the start.
    let is_part = |value: ValueId| {
        matches!(graph[value].op, Op::Heads(Heads { slice: Some(_), norm: None, rope: None, store: None, .. }))
            && graph.users(graph.operands(value)[0]).count() > 2
    };
    for value in graph.values().filter(|&value| is_part(value)) {
        let latest = graph.users(value).map(|user| depths[user.index()] - 1).min();
        depths[value.index()] = latest.unwrap_or(depths[value.index()]);
    }
    let plane_names: HashSet<&str> = (graph.values().map(|value| &graph[value]))
        .filter(|node| matches!(node.ty, Type::Plane { .. }))
        .map(|node| node.name.as_str())
        .collect();
    let is_fine = |node: &vttc_ir::Node| matches!(node.ty, Type::Quantised { precision: Precision::Fine, .. });
    let other_names: HashSet<&str> = graph
        .values()
        .map(|value| &graph[value])
        .filter(|node| !is_fine(node))
        .map(|node| node.name.as_str())
        .collect();
    // A broadcast ends its stage, so a router's input would need a stage of its own if it came after its quantised twin.
    let mut is_later = vec![true; graph.value_count()];
    for route in graph.values().filter(|&value| matches!(graph[value].op, Op::Experts(ExpertOp::Route(_)))) {
        let scores = graph.operands(route)[0];
        graph.operands(scores).first().inspect(|input| is_later[input.index()] = false);
    }
    let mut order: Vec<ValueId> = graph.values().collect();
    order.sort_by_key(|value| (depths[value.index()], is_later[value.index()]));
    let mut ordered = Graph::default();
    let mut moved = HashMap::new();
    for value in order {
        let mut node = graph[value].clone();
        // A norm exists once for each form that weights read it in.
        if is_fine(&node) && other_names.contains(node.name.as_str()) {
            node.name.push_str("_fine");
        } else if matches!(node.ty, Type::Quantised { .. }) && plane_names.contains(node.name.as_str()) {
            node.name.push_str("_quantised");
        }
        let operands: Vec<ValueId> = graph.operands(value).iter().map(|operand| moved[operand]).collect();
        moved.insert(value, ordered.push(node, &operands));
    }
    graph.outputs().into_iter().for_each(|(name, value)| ordered.add_output(name, moved[&value]));
    ordered
}
