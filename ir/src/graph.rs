//! The op graph. Each node yields one value, and a node's operands come before it.

use petgraph::Direction;
use petgraph::stable_graph::{NodeIndex, StableDiGraph};
use petgraph::visit::EdgeRef;

use crate::infer::infer;
use crate::{Error, Op, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(NodeIndex);

impl ValueId {
    /// The value's place in [`Graph::values`], for side tables.
    pub fn index(self) -> usize {
        self.0.index()
    }
}

impl std::fmt::Display for ValueId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "v{}", self.index())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    pub ty: Type,
    /// A weight's name in the model file, or a label such as `blk.3.ffn_down`.
    pub name: String,
}

impl Node {
    /// The block that the name places this node in.
    pub fn layer(&self) -> Option<usize> {
        split_layer(&self.name).0
    }
}

/// The 3 and the `ffn_down` of `blk.3.ffn_down`. A name that is in no block stays whole.
pub fn split_layer(name: &str) -> (Option<usize>, &str) {
    let in_block = || {
        let mut parts = name.strip_prefix("blk.")?.splitn(2, '.');
        Some((Some(parts.next()?.parse().ok()?), parts.next().unwrap_or(name)))
    };
    in_block().unwrap_or((None, name))
}

/// An edge runs from an operand to its user and carries the operand's position.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: StableDiGraph<Node, usize>,
    named: Vec<(String, ValueId)>,
}

impl Graph {
    /// The name of the output that tokens are sampled from.
    pub const LOGITS: &str = "logits";
    /// The name of an input that has what the head multiplied at the position before: the main graph's head where that has
    /// run, and this graph's own beyond. It is zero at position 0.
    pub const PREVIOUS: &str = "previous";

    /// Adds a node without checking it; the verifier does that for a whole graph.
    pub fn push(&mut self, node: Node, operands: &[ValueId]) -> ValueId {
        let index = self.nodes.add_node(node);
        for (position, operand) in operands.iter().enumerate() {
            self.nodes.add_edge(operand.0, index, position);
        }
        ValueId(index)
    }

    /// Adds a node of the type that its op gives.
    pub fn add(&mut self, op: Op, name: impl Into<String>, operands: &[ValueId]) -> Result<ValueId, Error> {
        let name = name.into();
        let ty = infer(&op, &self.types(operands)).map_err(|error| Error::Type(format!("{name}: {error}")))?;
        Ok(self.push(Node { op, ty, name }, operands))
    }

    pub(crate) fn types(&self, values: &[ValueId]) -> Vec<Type> {
        values.iter().map(|&value| self[value].ty).collect()
    }

    /// Every value, operands first.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = ValueId> + '_ {
        self.nodes.node_indices().map(ValueId)
    }

    pub fn value_count(&self) -> usize {
        self.nodes.node_count()
    }

    /// Makes a value a result of the graph, which passes must keep.
    pub fn add_output(&mut self, name: impl Into<String>, value: ValueId) {
        self.named.push((name.into(), value));
    }

    /// The results, with their names. A graph that names none has its last value as its logits.
    pub fn outputs(&self) -> Vec<(&str, ValueId)> {
        if self.named.is_empty() {
            return Vec::from_iter(self.values().next_back().map(|last| (Graph::LOGITS, last)));
        }
        self.named.iter().map(|(name, value)| (name.as_str(), *value)).collect()
    }

    pub fn logits(&self) -> Option<ValueId> {
        self.outputs().into_iter().find(|(name, _)| *name == Graph::LOGITS).map(|(_, value)| value)
    }

    pub fn operands(&self, value: ValueId) -> Vec<ValueId> {
        let edges = self.nodes.edges_directed(value.0, Direction::Incoming);
        let mut operands: Vec<(usize, ValueId)> = edges.map(|edge| (*edge.weight(), ValueId(edge.source()))).collect();
        operands.sort_unstable();
        operands.into_iter().map(|(_, operand)| operand).collect()
    }

    /// One entry for each use.
    pub fn users(&self, value: ValueId) -> impl Iterator<Item = ValueId> + '_ {
        self.nodes.neighbors_directed(value.0, Direction::Outgoing).map(ValueId)
    }
}

impl std::ops::Index<ValueId> for Graph {
    type Output = Node;

    fn index(&self, value: ValueId) -> &Node {
        &self.nodes[value.0]
    }
}

impl PartialEq for Graph {
    fn eq(&self, other: &Graph) -> bool {
        self.value_count() == other.value_count()
            && self.outputs() == other.outputs()
            && self.values().all(|value| self[value] == other[value] && self.operands(value) == other.operands(value))
    }
}
