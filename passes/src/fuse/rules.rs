//! The rewrites and their costs. None reorders a sum, so none changes the reference's bits.

use std::time::Duration;

use egg::{CostFunction, Id, Language, Rewrite, Runner, SimpleScheduler, StopReason, Subst, Var, rewrite};
use vttc_ir::{Graph, Type, ValueId};

use super::FuseError;
use super::forest::{Plain, Term, Terms, head_dim};

#[rustfmt::skip]
fn rules() -> Vec<Rewrite<Term, Plain>> {
    vec![
        rewrite!("packed-gather"; "(gather ?at ?token (dequant ?d ?w))" => "(packed-gather ?at ?token ?w)"),
        rewrite!("keep-quant"; "(matmul ?at ?x (dequant ?d ?w))" => "(product ?at (quantise ?x) ?w none)"
            if node("?w", has_blocks)),
        rewrite!("keep-dense"; "(matmul ?at ?x (dequant ?d ?w))" => "(product ?at ?x ?w none)"
            if node("?w", is_dense)),
        rewrite!("addend-right"; "(add ?sum (product ?at ?x ?w none) ?y)" => "(product ?at ?x ?w ?y)"),
        rewrite!("addend-left"; "(add ?sum ?y (product ?at ?x ?w none))" => "(product ?at ?x ?w ?y)"),

        rewrite!("row-add"; "(add ?at ?x ?y)" => "(rowwise row-add ?at ?x ?y plane)"),
        rewrite!("row-norm"; "(norm ?at ?x ?w)" => "(rowwise row-norm ?at ?x ?w plane)" if node("?at", spans_row)),
        rewrite!("silu-left"; "(mul ?at (silu ?s ?gate) ?x)" => "(rowwise silu-gate ?at ?gate ?x plane)"),
        rewrite!("silu-right"; "(mul ?at ?x (silu ?s ?gate))" => "(rowwise silu-gate ?at ?gate ?x plane)"),
        rewrite!("sigmoid-left"; "(mul ?at (sigmoid ?s ?gate) ?x)" => "(rowwise sigmoid-gate ?at ?gate ?x plane)"),
        rewrite!("sigmoid-right"; "(mul ?at ?x (sigmoid ?s ?gate))" => "(rowwise sigmoid-gate ?at ?gate ?x plane)"),
        rewrite!("quantise-at-once"; "(quantise (rowwise ?kind ?at ?x ?y plane))"
            => "(rowwise ?kind ?at ?x ?y integers)"),

        rewrite!("split"; "(split ?at ?x)" => "(heads ?x ?at none none none)"),
        rewrite!("head-norm"; "(norm ?at ?x ?w)" => "(heads ?x none ?at none none)"),
        rewrite!("rope"; "(rope ?at ?x)" => "(heads ?x none none ?at none)"),
        rewrite!("store"; "(store ?at ?x)" => "(heads ?x none none none ?at)"),
        rewrite!("then-norm"; "(norm ?at (heads ?x ?split none none none) ?w)" => "(heads ?x ?split ?at none none)"
            if node("?at", keeps_heads)),
        rewrite!("then-rope"; "(rope ?at (heads ?x ?split ?norm none none))" => "(heads ?x ?split ?norm ?at none)"
            if node("?at", keeps_heads)),
        rewrite!("then-store"; "(store ?at (heads ?x ?split ?norm ?rope none))" => "(heads ?x ?split ?norm ?rope ?at)"
            if node("?at", keeps_heads)),
    ]
}

/// A guard on the plain node that `variable` names.
fn node(variable: &str, holds: fn(&Graph, ValueId) -> bool) -> impl Fn(&mut Terms, Id, &Subst) -> bool + use<> {
    let variable: Var = variable.parse().expect("the rules name variables");
    move |terms, _, matched| terms[matched[variable]].data.is_some_and(|value| holds(&terms.analysis.graph, value))
}

fn is_dense(graph: &Graph, weight: ValueId) -> bool {
    matches!(graph[weight].ty, Type::Matrix { encoding, .. } if encoding.is_dense())
}

fn has_blocks(graph: &Graph, weight: ValueId) -> bool {
    !is_dense(graph, weight)
}

fn spans_row(graph: &Graph, norm: ValueId) -> bool {
    head_dim(graph, norm) == graph[norm].ty.width()
}

fn keeps_heads(graph: &Graph, step: ValueId) -> bool {
    head_dim(graph, step) == head_dim(graph, graph.operands(step)[0])
}

pub fn saturate(terms: Terms) -> Result<Terms, FuseError> {
    // Trees are at most 6 high and a node gains a few forms, so only a wrong rule meets these limits. A time limit or
    // egg's back-off would make the result depend on the machine or on the model's size.
    let runner = Runner::<Term, Plain>::new(Plain::new(Graph::default()))
        .with_iter_limit(16)
        .with_node_limit(64 + 16 * terms.total_size())
        .with_time_limit(Duration::MAX)
        .with_scheduler(SimpleScheduler)
        .with_egraph(terms)
        .run(&rules());
    match runner.stop_reason {
        Some(StopReason::Saturated) => Ok(runner.egraph),
        reason => Err(FuseError::Unsettled(format!("{reason:?}"))),
    }
}

/// Fewest plain ops first, then fewest device ops.
pub struct DeviceOps;

impl CostFunction<Term> for DeviceOps {
    type Cost = usize;

    fn cost<C: FnMut(Id) -> usize>(&mut self, term: &Term, mut cost_of: C) -> usize {
        let own = match term {
            _ if term.is_leaf() => 0,
            // A norm of the whole row can be either, and is better rowwise.
            Term::Heads(_) => 3,
            _ if term.is_device_op() => 2,
            _ => 1000,
        };
        term.fold(own, |sum, child| sum + cost_of(child))
    }
}
