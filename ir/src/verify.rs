//! The verifier. In a graph that passes:
//! - there is a last value, and it is a plane;
//! - each op fits its operands, which come before it, and its sizes and constants are in range;
//! - each node's type is the one that its op gives;
//! - weights of one name have one type.

use std::collections::HashMap;

use crate::infer::infer;
use crate::{Error, Graph, Op, Type, Violation};

pub fn verify(graph: &Graph) -> Result<(), Error> {
    let output = graph.output().ok_or(Error::Empty)?;
    let mut violations = Vec::new();
    let mut weights = HashMap::new();
    for value in graph.values() {
        let node = &graph[value];
        let mut report = |problem| violations.push(Violation { value, name: node.name.clone(), problem });
        match infer(&node.op, &graph.types(&graph.operands(value))) {
            Ok(inferred) if inferred == node.ty => {}
            Ok(inferred) => report(format!("its type is {}, but its op gives {inferred}", node.ty)),
            Err(error) => report(error.to_string()),
        }
        if matches!(node.op, Op::Weight { .. }) {
            let first = *weights.entry(node.name.as_str()).or_insert(node.ty);
            if first != node.ty {
                report(format!("an earlier weight of this name is {first}"));
            }
        }
        if value == output && !matches!(node.ty, Type::Plane { .. }) {
            report(format!("the last value is the logits and must be a plane, not {}", node.ty));
        }
    }
    if violations.is_empty() { Ok(()) } else { Err(Error::Invalid(violations)) }
}
