//! The ops of a mixture of experts.

use half::bf16;
use vttc_ir::{ExpertOp, Graph, Op, Routing, Scoring, Type, verify};

use crate::support::{Case, matrix, numbers, plane};

const MIXTURE: &str = include_str!("mixture.txt");
const ROUTE: Type = Type::Route { experts: 3, chosen: 2 };
const BIASED: Routing =
    Routing { chosen: 2, scoring: Scoring::Sigmoid, biased: true, normalised: true, scale: 3.0, scaled: false };

fn route(routing: Routing, scores: &[f32], vectors: &[&[f32]]) -> Case {
    let vectors = vectors.iter().map(|&vector| (matrix(1, scores.len()), vector));
    let operands: Vec<_> = [(plane(scores.len()), scores)].into_iter().chain(vectors).collect();
    Case::new(Op::Experts(ExpertOp::Route(routing)), &operands)
}

fn chosen(width: usize) -> Type {
    Type::Chosen { chosen: 2, width, precision: None }
}

#[test]
fn a_mixture_prints_as_it_was_parsed_and_wrong_ones_are_refused() {
    let graph: Graph = MIXTURE.parse().unwrap();
    verify(&graph).unwrap();
    assert_eq!(graph.to_string(), MIXTURE);
    for (right, wrong, words) in [
        ("chosen=2", "chosen=5", "5 of 4 experts"),
        ("(v1, v3, v3)", "(v1, v3)", "operands"),
        ("(v8, v4, v7, v6)", "(v8, v4, v7, v3)", "a vector of 128"),
        ("(v10, v5, v7)", "(v10, v4, v7)", "quantised values"),
        ("(v10, v5, v7)", "(v0, v5, v7)", "each of 2 experts"),
        ("v0, v2, v0)", "v0, v0, v0)", "a plane of 1"),
    ] {
        let problem = verify(&MIXTURE.replace(right, wrong).parse().unwrap()).unwrap_err().to_string();
        assert!(problem.contains(words), "{problem}");
    }
}

#[test]
fn a_tie_goes_to_the_lower_index() {
    assert_eq!(route(Routing::softmax(2), &[-9.0, -0.0, 0.0, 0.0], &[]).evaluate(0..1), [1.0, 2.0, 0.5, 0.5]);
    let all = Routing { normalised: false, scaled: true, ..Routing::softmax(2) };
    assert_eq!(route(all, &[7.0; 4], &[&[2.0, 3.0, 9.0, 9.0]]).evaluate(0..1), [0.0, 1.0, 0.5, 0.75]);
}

#[test]
fn a_bias_ranks_and_does_not_weigh() {
    assert_eq!(route(BIASED, &[0.0, 50.0, 3.0], &[&[2.0, 0.0, -1.0]]).evaluate(0..1), [0.0, 1.0, 1.0, 2.0]);
}

#[test]
fn another_choice_is_beyond_the_bound_unless_rounding_could_make_it() {
    let ratio = |biases: &[f32]| route(BIASED, &[0.0; 3], &[biases]).bound(0..1).worst_ratio(&[0.0, 2.0, 1.5, 1.5]);
    assert!(ratio(&[1.0, 0.5001, 0.5]) > 1.0);
    assert!(ratio(&[1.0, 0.5, 0.5]) > 1.0);
    assert!(ratio(&[1.0, 0.500_000_2, 0.5]) <= 1.0);
}

#[test]
fn weights_in_bf16_are_beyond_the_bound() {
    let bounded = route(Routing::softmax(8), &numbers(1, 256), &[]).bound(0..1);
    let narrowed: Vec<f32> = bounded.expected.iter().map(|&x| bf16::from_f32(x).to_f32()).collect();
    assert!(bounded.worst_ratio(&narrowed) > 1.0);
}

#[test]
fn each_choice_meets_its_own_expert() {
    let routes = [2.0, 0.0, 0.5, 0.25, 1.0, 2.0, 1.0, 2.0];
    let operands = [
        (chosen(1), &[1.0, 2.0, 3.0, 4.0][..]),
        (matrix(3, 1), &[10.0, 20.0, 30.0]),
        (ROUTE, &routes),
        (matrix(1, 3), &[1.0, 2.0, 3.0]),
    ];
    let results = Case::new(Op::Experts(ExpertOp::Product), &operands).evaluate(0..2);
    assert_eq!(results, [33.0, 21.0, 62.0, 123.0]);
    let planes = [[8.0, 6.0], [0.0, 99.0], [100.0, 200.0]];
    let mut operands = vec![(chosen(1), &results[..]), (ROUTE, &routes)];
    operands.extend(planes.iter().map(|values| (plane(1), &values[..])));
    assert_eq!(Case::new(Op::Experts(ExpertOp::Combine), &operands).evaluate(0..2), [125.75, 514.0]);
}
