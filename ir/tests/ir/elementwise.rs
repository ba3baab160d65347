//! Expressions: their text, their values and their bounds.

use std::f64::consts::FRAC_2_PI;

use vttc_ir::elementwise::{Function, X, Y};
use vttc_ir::{Expression, Op, Rowwise, infer};

use crate::support::{Case, matrix, numbers, plane};

/// The gate of gpt-oss, which has every primitive.
fn clamped_gate() -> Expression {
    let gate = || X.at_most(7.0);
    gate() * (gate() * 1.702).sigmoid() * (Y.at_least(-7.0).at_most(7.0) + 1.0)
}

fn case(expression: Expression, x: &[f32], y: &[f32]) -> Case {
    let op = Op::Rowwise { kind: Rowwise::Elementwise(expression), quantise: None };
    Case::new(op, &[(plane(x.len()), x), (plane(y.len()), y)])
}

#[test]
fn text_gives_the_same_expression() {
    assert_eq!((X.then(Function::Silu) * Y.at_most(-0.5)).to_string(), "mul(silu(x0),min(x1,-0.5))");
    assert_eq!(clamped_gate().to_string().parse(), Ok(clamped_gate()));
    for wrong in ["", "x", "x0)", "add(x0,x1", "add(x0,x1,x1)", "silu(x0,x1)", "sin(x0)", &"silu(".repeat(100_000)] {
        assert_eq!(wrong.parse::<Expression>(), Err(()));
    }
}

#[test]
fn an_op_has_a_limit_of_primitives() {
    let silus = |count| Op::Elementwise((0..count).fold(X, |x, _| x.then(Function::Silu)));
    assert!(infer(&silus(16), &[plane(4)]).is_ok());
    assert!(infer(&silus(17), &[plane(4)]).unwrap_err().to_string().ends_with("34 primitives, and the limit is 32"));
}

#[test]
fn a_vector_repeats_for_each_token() {
    let x: Vec<f32> = (0..3000).map(|at| at as f32).collect();
    let case = Case::new(Op::Elementwise(X * 2.0 + Y), &[(plane(3), &x), (matrix(1, 3), &[0.0, -2.0, -4.0])]);
    assert_eq!(case.evaluate(0..1000), Vec::from_iter((0..3000).map(|at| (at / 3 * 6) as f32)));
}

/// The bound covers the errors of both sides, so the exact value lies within it. An error of 1 in 2^14 does not.
#[test]
fn bounds_hold_the_exact_value_and_little_more() {
    let [x, y] = [1, 2].map(|seed| numbers(seed, 4096).iter().map(|value| value * 4.0).collect::<Vec<_>>());
    let check = |expression: Expression, exact: &dyn Fn(f64, f64) -> f64| {
        let bounded = case(expression.clone(), &x, &y).bound(0..1);
        let ratio = |factor: f64| {
            let values = x.iter().zip(&y).map(|(&x, &y)| (exact(x.into(), y.into()) * factor) as f32);
            bounded.worst_ratio(&values.collect::<Vec<_>>())
        };
        assert!(ratio(1.0) <= 1.0 && ratio(1.0 + 1.0 / 16384.0) > 10.0, "{expression}: {}", ratio(1.0));
    };
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    check(X.then(Function::Silu) * Y, &|x, y| x * sigmoid(x) * y);
    check(clamped_gate(), &|x, y| x.min(7.0) * sigmoid(f64::from(1.702f32) * x.min(7.0)) * (y.clamp(-7.0, 7.0) + 1.0));
    // As ggml's `ggml_gelu_f32`. Much below -5 its sum cancels even in f64.
    let gelu = |x: f64| 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * x * (1.0 + 0.044715 * x * x)).tanh());
    check(X.at_least(-5.0).then(Function::GeluTanh) * Y, &|x, y| gelu(x.max(-5.0)) * y);
    // Here the terms cancel, so the error follows their size and not the result's.
    check((X * Y).sigmoid() * 2.0 + -1.0, &|x, y| (x * y / 2.0).tanh());
}
