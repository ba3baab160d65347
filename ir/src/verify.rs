//! The verifier. In a graph that passes:
//! - there is an output; each is a plane, and its name is a word that no other has;
//! - no op reads the logits;
//! - each op fits its operands, which come before it, and its sizes and constants are in range;
//! - each node's type is the one that its op gives;
//! - weights of one name have one type.
//!
//! In a module that passes, so does each graph, and:
//! - each graph's name is a word that no other has, and the main graph has logits;
//! - weights of one name have one type in all graphs;
//! - each input has the name and the type of some graph's output.

use std::collections::{HashMap, HashSet};

use crate::infer::infer;
use crate::{Error, Graph, Module, Op, Type, Violation};

pub fn verify(graph: &Graph) -> Result<(), Error> {
    let outputs = graph.outputs();
    if outputs.is_empty() {
        return Err(Error::Empty);
    }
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
        for (at, (name, _)) in outputs.iter().enumerate().filter(|(_, output)| output.1 == value) {
            if !matches!(node.ty, Type::Plane { .. }) {
                report(format!("it is the output {name:?} and must be a plane, not {}", node.ty));
            }
            if *name == Graph::LOGITS && graph.users(value).next().is_some() {
                report("it is the logits, which only the sampler may read".into());
            }
            if !is_word(name) || outputs[..at].iter().any(|(earlier, _)| earlier == name) {
                report(format!("the output's name {name:?} must be a word that no other has"));
            }
        }
    }
    if violations.is_empty() { Ok(()) } else { Err(Error::Invalid(violations)) }
}

pub fn verify_module(module: &Module) -> Result<(), Error> {
    let mut problems = Vec::new();
    let (mut names, mut weights) = (HashSet::new(), HashMap::new());
    let outputs = module
        .graphs()
        .flat_map(|(_, graph)| graph.outputs().into_iter().map(move |(name, value)| (name, graph[value].ty)));
    let outputs: HashSet<(&str, Type)> = outputs.collect();
    for (name, graph) in module.graphs() {
        let mut report = |problem: String| problems.push(format!("{name}: {problem}"));
        if !is_word(name) || !names.insert(name) {
            report("a graph's name must be a word that no other has".into());
        }
        match verify(graph) {
            Err(Error::Invalid(violations)) => violations.iter().for_each(|violation| report(violation.to_string())),
            Err(error) => report(error.to_string()),
            Ok(()) if name == Module::MAIN && graph.logits().is_none() => report("it has no logits".into()),
            Ok(()) => {}
        }
        for node in graph.values().map(|value| &graph[value]) {
            match node.op {
                Op::Input { .. }
                    if node.name != Graph::PREVIOUS && !outputs.contains(&(node.name.as_str(), node.ty)) =>
                {
                    report(format!("no graph has the output {:?} of the type {}", node.name, node.ty));
                }
                Op::Weight { .. } => {
                    let (owner, ty) = *weights.entry(node.name.as_str()).or_insert((name, node.ty));
                    if owner != name && ty != node.ty {
                        report(format!("the weight {:?} is {}, but {ty} in {owner}", node.name, node.ty));
                    }
                }
                _ => {}
            }
        }
    }
    if problems.is_empty() { Ok(()) } else { Err(Error::InvalidModule(problems)) }
}

fn is_word(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
}
