//! What can be wrong with a graph, its text or its inputs.

use crate::ValueId;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// An op does not fit its operands.
    #[error("{0}")]
    Type(String),
    #[error("the graph is not valid:{}", .0.iter().map(|violation| format!("\n  {violation}")).collect::<String>())]
    Invalid(Vec<Violation>),
    #[error("the module is not valid:{}", .0.iter().map(|problem| format!("\n  {problem}")).collect::<String>())]
    InvalidModule(Vec<String>),
    #[error("the graph has no values")]
    Empty,
    #[error("line {line}: {problem}")]
    Syntax { line: usize, problem: String },
    #[error("the reference cannot run: {0}")]
    Input(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub value: ValueId,
    pub name: String,
    pub problem: String,
}

impl std::fmt::Display for Violation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?}: {}", self.value, self.name, self.problem)
    }
}
