//! The graphs of one model, such as its trunk and a block that drafts tokens.

use crate::Graph;

/// Graphs by name, the main one first. Weights of one name are one tensor, whichever graphs use it. Each graph has its
/// own caches and state, and takes planes from the others as [`crate::Op::Input`]s.
#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    graphs: Vec<(String, Graph)>,
}

impl Module {
    /// The name of the graph whose logits are the model's.
    pub const MAIN: &str = "main";
    /// The name of the graph whose logits guess at those.
    pub const DRAFTER: &str = "draft";

    pub fn new(main: Graph) -> Module {
        Module { graphs: vec![(Module::MAIN.into(), main)] }
    }

    pub fn add(&mut self, name: impl Into<String>, graph: Graph) {
        self.graphs.push((name.into(), graph));
    }

    pub fn main(&self) -> &Graph {
        &self.graphs[0].1
    }

    pub fn drafter(&self) -> Option<&Graph> {
        self.graphs().find(|(name, _)| *name == Module::DRAFTER).map(|(_, graph)| graph)
    }

    pub fn graphs(&self) -> impl Iterator<Item = (&str, &Graph)> {
        self.graphs.iter().map(|(name, graph)| (name.as_str(), graph))
    }

    /// Runs a pass over each graph.
    pub fn try_map<E>(&self, mut pass: impl FnMut(&Graph) -> Result<Graph, E>) -> Result<Module, E> {
        let graphs = self.graphs.iter().map(|(name, graph)| Ok((name.clone(), pass(graph)?)));
        Ok(Module { graphs: graphs.collect::<Result<_, E>>()? })
    }
}
