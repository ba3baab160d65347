//! The rewrites, and which of the equal terms that they give is taken. No rule reorders a sum, so none changes the
//! reference's bits. A rule absorbs an op only if nothing else reads its result, so that no work is done twice.

use std::time::Duration;

use egg::{Id, Rewrite, Runner, SimpleScheduler, StopReason, Subst, Var, rewrite};
use vttc_ir::elementwise::{X, Y};
use vttc_ir::{ExpertOp, Expression, Graph, Op, Precision, Type, ValueId};

use super::FuseError;
use super::facts::{Fact, Facts, Terms, as_first, as_second};
use super::terms::{Term, head_dim};

#[rustfmt::skip]
fn rules() -> Vec<Rewrite<Term, Facts>> {
    vec![
        rewrite!("packed-gather"; "(gather ?at ?token (dequant ?d ?w))" => "(packed-gather ?at ?token ?w)"),
        rewrite!("keep-quant"; "(matmul ?at ?x (dequant ?d ?w))" => "(product ?at (quantise ?x integers) ?w none)"
            if fact("?w", has_blocks)),
        rewrite!("keep-dense"; "(matmul ?at ?x (dequant ?d ?w))" => "(product ?at ?x ?w none)"
            if fact("?w", is_dense) if rounds_weights(false)),
        rewrite!("round-dense"; "(matmul ?at ?x (dequant ?d ?w))" => "(product ?at (quantise ?x fine) ?w none)"
            if rounds_weights(true)),
        rewrite!("addend-right"; "(map ?sum ?f (product ?at ?x ?w none) ?y plane)" => "(product ?at ?x ?w ?y)"
            if fact("?f", is_sum) if node("?at", is_read_once)),
        rewrite!("addend-left"; "(map ?sum ?f ?y (product ?at ?x ?w none) plane)" => "(product ?at ?x ?w ?y)"
            if fact("?f", is_sum) if node("?at", is_read_once)),

        rewrite!("into-first"; "(map ?at ?f (map ?in ?g ?x none plane) ?y plane)"
            => "(map ?at (as-first ?f ?g) ?x ?y plane)" if node("?in", is_read_once) if stays_small(as_first)),
        rewrite!("into-second"; "(map ?at ?f ?x (map ?in ?g ?y none plane) plane)"
            => "(map ?at (as-second ?f ?g) ?x ?y plane)" if node("?in", is_read_once) if stays_small(as_second)),
        rewrite!("into-only"; "(map ?at ?f (map ?in ?g ?x ?y plane) none plane)"
            => "(map ?at (as-first ?f ?g) ?x ?y plane)" if node("?in", is_read_once) if stays_small(as_first)),
        rewrite!("quantise-map"; "(quantise (map ?at ?f ?x ?y plane) ?form)" => "(map ?at ?f ?x ?y ?form)"
            if node("?at", is_read_once)),

        rewrite!("row-norm"; "(norm ?at ?x ?w)" => "(row-norm ?at ?x ?w plane)" if node("?at", spans_row)),
        // The one exception: a norm that is also read as a plane runs twice, side by side, which spares a barrier.
        rewrite!("quantise-norm"; "(quantise (row-norm ?at ?x ?w plane) ?form)" => "(row-norm ?at ?x ?w ?form)"),

        rewrite!("slice"; "(slice ?at ?x)" => "(heads ?x ?at none none none)"),
        rewrite!("head-norm"; "(norm ?at ?x ?w)" => "(heads ?x none ?at none none)"),
        rewrite!("rope"; "(rope ?at ?x)" => "(heads ?x none none ?at none)"),
        rewrite!("store"; "(store ?at ?x)" => "(heads ?x none none none ?at)"),
        rewrite!("then-norm"; "(norm ?at (heads ?x ?slice none none none) ?w)" => "(heads ?x ?slice ?at none none)"
            if node("?at", continues_heads)),
        rewrite!("then-rope"; "(rope ?at (heads ?x ?slice ?norm none none))" => "(heads ?x ?slice ?norm ?at none)"
            if node("?at", continues_heads)),
        rewrite!("then-store"; "(store ?at (heads ?x ?slice ?norm ?rope none))" => "(heads ?x ?slice ?norm ?rope ?at)"
            if node("?at", continues_heads)),
    ]
}

fn variable(name: &str) -> Var {
    name.parse().expect("the rules name variables")
}

/// A guard on what is known of a class.
fn fact(name: &str, holds: fn(&Fact) -> bool) -> impl Fn(&mut Terms, Id, &Subst) -> bool + use<> {
    let class = variable(name);
    move |terms, _, matched| holds(&terms[matched[class]].data)
}

/// A guard on the plain node that a label names.
fn node(name: &str, holds: fn(&Graph, ValueId) -> bool) -> impl Fn(&mut Terms, Id, &Subst) -> bool + use<> {
    let label = variable(name);
    move |terms, _, matched| terms[matched[label]].data.label().is_some_and(|value| holds(&terms.analysis.plain, value))
}

/// Whether one op can compute `?f` composed with `?g`.
fn stays_small(compose: fn(&Expression, &Expression) -> Expression) -> impl Fn(&mut Terms, Id, &Subst) -> bool {
    let classes = ["?f", "?g"].map(variable);
    move |terms, _, matched| {
        let [outer, inner] = classes.map(|class| terms[matched[class]].data.expression());
        outer.zip(inner).is_some_and(|(outer, inner)| compose(outer, inner).primitives() <= Expression::MAX_PRIMITIVES)
    }
}

/// Whether the product `?at` rounds its 16-bit weights `?w`, for the matrix unit. A router keeps all its bits, and a thin matrix
/// would not repay a second form of its input.
fn rounds_weights(wanted: bool) -> impl Fn(&mut Terms, Id, &Subst) -> bool {
    const THIN: usize = 16;
    let [at, weight] = ["?at", "?w"].map(variable);
    move |terms, _, matched| {
        let suits = matches!(terms[matched[weight]].data.ty(), Some(Type::Matrix { encoding, rows, columns })
            if encoding.is_16_bit() && THIN * rows >= columns && columns.is_multiple_of(32));
        let routes = terms[matched[at]].data.label().is_some_and(|value| gives_route(&terms.analysis.plain, value));
        wanted == (suits && !routes && terms.analysis.precision == Precision::Balanced)
    }
}

/// Whether these are a router's scores: directly, or with a bias.
pub(crate) fn gives_route(graph: &Graph, scores: ValueId) -> bool {
    let is_route = |value: ValueId| matches!(graph[value].op, Op::Experts(ExpertOp::Route(_)));
    graph.users(scores).any(|user| is_route(user) || graph.users(user).any(is_route))
}

fn is_dense(weight: &Fact) -> bool {
    matches!(weight, Fact::Value(Type::Matrix { encoding, .. }) if encoding.is_dense())
}

fn has_blocks(weight: &Fact) -> bool {
    !is_dense(weight)
}

fn is_sum(expression: &Fact) -> bool {
    expression.expression() == Some(&(X + Y))
}

/// Being an output counts as being read.
fn is_read_once(graph: &Graph, value: ValueId) -> bool {
    graph.users(value).count() + graph.outputs().iter().filter(|(_, output)| *output == value).count() == 1
}

fn spans_row(graph: &Graph, norm: ValueId) -> bool {
    head_dim(graph, norm) == graph[norm].ty.width()
}

/// Whether an op alone reads its operand, and works on the same heads as the op that gives it.
fn continues_heads(graph: &Graph, value: ValueId) -> bool {
    let (before, length) = (graph.operands(value)[0], head_dim(graph, value));
    is_read_once(graph, before)
        && match graph[before].op {
            Op::Slice(slice) => slice.length.is_multiple_of(length),
            _ => head_dim(graph, before) == length,
        }
}

pub fn saturate(terms: Terms) -> Result<Terms, FuseError> {
    // A term gains a few forms, or one for each way to cut an expression in two, so only a wrong rule meets these
    // limits. A time limit or egg's back-off would make the result depend on the machine or on the model's size.
    let runner = Runner::<Term, Facts>::new(Facts::default())
        .with_iter_limit(32)
        .with_node_limit(Expression::MAX_PRIMITIVES.pow(2) * terms.total_size())
        .with_time_limit(Duration::MAX)
        .with_scheduler(SimpleScheduler)
        .with_egraph(terms)
        .run(&rules());
    match runner.stop_reason {
        Some(StopReason::Saturated) => Ok(runner.egraph),
        reason => Err(FuseError::Unsettled(format!("{reason:?}"))),
    }
}

/// The term of a class that absorbs most. As absorbing never repeats work, each class can be decided alone. (egg's own
/// extractor counts a shared term once for each use, which doubles with every residual connection.)
pub fn best(terms: &Terms, class: Id) -> &Term {
    let rank = |term: &&Term| match **term {
        Term::Kept(_) | Term::PackedGather(_) | Term::Product(_) => (4, 0),
        Term::Map([_, expression, ..]) => (3, terms[expression].data.expression().map_or(0, Expression::primitives)),
        // A norm of the whole row is better rowwise than as one long head, unless it can take a slice along.
        Term::RowNorm(_) => (2, 3),
        Term::Heads([_, parts @ ..]) => (2, 2 * parts.iter().filter_map(|&part| terms[part].data.label()).count()),
        Term::Quantise(_) => (1, 0),
        _ => (0, 0),
    };
    terms[class].nodes.iter().max_by_key(rank).expect("a class has a term")
}
