//! The interpreter against results that can be worked out by hand, and against itself.

use vttc_ir::reference::{logits, run};
use vttc_ir::{
    Attention, AttentionOptions, CacheType, DeltaRule, Graph, Heads, Op, Pairing, Rope, RopeScaling, Slice, Type,
};

use crate::support::{Case, ROPE, Tensors, matrix, numbers, plane};
use crate::text::EVERY_OP;

/// For results of a few roundings, of size 10 at most, that are written to six places.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().zip(expected).all(|(x, y)| (x - y).abs() < 4e-6), "{found:?} is not {expected:?}");
}

#[test]
fn angles_are_those_of_ggml() {
    // ggml 0.12.0's `ggml_rope_ext` of (1, 0, 1, 0, ...) at position 3001.
    let expected = [
        [-0.711605, -0.702579, 0.931246, -0.364392, 0.656590, 0.754248, 0.623560, 0.781776],
        [-0.830582, 0.556896, 0.998913, -0.046606, 0.668352, 0.743845, 0.999607, 0.028043],
        [-0.810255, -0.799978, 1.060344, -0.414908, -0.579606, 0.980068, 1.110087, 0.253344],
    ];
    let magnitude = 1.0 + 0.1 * 4f32.ln();
    let yarn = RopeScaling::Yarn { factor: 4.0, original_context: 4096, beta_fast: 32.0, beta_slow: 1.0, magnitude };
    let divisors = [1.0, 2.0, 4.0, 8.0];
    let cases = [(RopeScaling::None, None), (RopeScaling::Linear { factor: 4.0 }, Some(&divisors[..])), (yarn, None)];
    for ((scaling, divisors), expected) in cases.into_iter().zip(expected) {
        let angles = Rope { scaling, ..ROPE }.angles(3001, divisors);
        assert_close(&angles.into_iter().flat_map(<[f32; 2]>::from).collect::<Vec<_>>(), &expected);
    }
}

#[test]
fn products_of_small_integers_are_exact_at_ragged_sizes() {
    for (tokens, rows, columns) in [(1, 1, 1), (17, 49, 129), (33, 103, 300)] {
        let integers = |seed, count| numbers(seed, count).iter().map(|x| (x * 9.0).round()).collect::<Vec<_>>();
        let (x, weights, bias) = (integers(1, tokens * columns), integers(2, rows * columns), integers(3, rows));
        let operands = [(plane(columns), &x[..]), (matrix(rows, columns), &weights), (matrix(1, rows), &bias)];
        let sum = |x: &[f32], row: usize| x.iter().zip(&weights[row * columns..]).map(|(x, w)| x * w).sum::<f32>();
        let expected: Vec<f32> = (0..tokens * rows)
            .map(|at| sum(&x[at / rows * columns..][..columns], at % rows) + bias[at % rows])
            .collect();
        assert_eq!(Case::new(Op::Product, &operands).evaluate(0..tokens), expected);
    }
}

#[test]
fn heads_slice_then_normalise_then_turn() {
    let rope = Rope { rotary: 4, pairing: Pairing::Halves, base: 4.0, ..ROPE };
    let op = Heads { head_dim: 5, slice: Some(Slice::of_pairs(1, 5)), norm: Some(2.0), rope: Some(rope), store: None };
    let x = [9.0, 9.0, 9.0, 9.0, 9.0, 2.0, 0.0, 0.0, 2.0, -(2f32.sqrt())];
    let case = Case::new(Op::Heads(op), &[(plane(10), &x), (matrix(1, 5), &[1.0, 1.0, 1.0, 3.0, 1.0])]);
    assert_close(
        &case.evaluate(2..3),
        &[2f32.cos(), -3.0 * 1f32.sin(), 2f32.sin(), 3.0 * 1f32.cos(), -(0.5f32.sqrt())],
    );
}

#[test]
fn a_slice_takes_a_range_of_each_run() {
    let x = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];
    let slice = |stride| Case::new(Op::Slice(Slice { start: 1, length: 2, stride }), &[(plane(8), &x)]).evaluate(0..1);
    assert_eq!((slice(8), slice(4)), (vec![1.0, 2.0], vec![1.0, 2.0, 5.0, 6.0]));
}

#[test]
fn attention_is_causal_windowed_and_grouped() {
    let shape = Attention {
        heads: 4,
        kv_heads: 2,
        head_dim: 1,
        options: AttentionOptions { scale: 3f32.ln(), window: Some(2), ..AttentionOptions::usual(1) },
    };
    let cache = Type::Cache { width: 2, stored: CacheType::F32 };
    let (keys, values) = ([0.0, 0.0, 1.0, 1.0, 0.0, 0.0], [4.0, -4.0, 8.0, -8.0, 0.0, 0.0]);
    let queries = [0.0, 1.0, 0.0, -1.0].repeat(3);
    let case = Case::new(Op::Attention(shape), &[(plane(4), &queries), (cache, &keys), (cache, &values)]);
    assert_close(&case.evaluate(0..3), &[4.0, 4.0, -4.0, -4.0, 6.0, 7.0, -6.0, -5.0, 4.0, 6.0, -4.0, -2.0]);
}

#[test]
fn the_last_tap_takes_the_current_token() {
    let case = Case::new(Op::ConvSilu, &[(plane(1), &[1.0, 2.0, -1.0]), (matrix(1, 2), &[0.5, 2.0])]);
    let expected = [2.0f32, 4.5, -1.0].map(|x| x / (1.0 + (-x).exp()));
    assert_close(&case.evaluate(0..3), &expected);
    assert_close(&case.evaluate(2..3), &expected[2..]);
}

#[test]
fn the_delta_rule_decays_then_corrects() {
    // The decay and beta are both a half. The second key head has the opposite sign and serves value heads 1 and 3.
    let shape = DeltaRule { key_heads: 2, value_heads: 4, head_dim: 1, epsilon: 1e-6, grouped: false };
    let joined = [[3.0, 3.0, 2.0, -2.0, 8.0, 8.0, 4.0, 4.0], [3.0, 3.0, 5.0, -5.0, 6.0, 6.0, 1.0, 1.0]].concat();
    let operands = [
        (plane(8), &joined[..]),
        (plane(4), &[1.0; 8]),
        (plane(4), &[0.0; 8]),
        (matrix(1, 4), &[-1.0; 4]),
        (matrix(1, 4), &[-1.0; 4]),
    ];
    assert_close(&Case::new(Op::DeltaRule(shape), &operands).evaluate(0..2), &[4., -4., 2., -2., 4., -4., 1., -1.]);
}

fn model() -> (Graph, Tensors) {
    let graph: Graph = EVERY_OP.parse().unwrap();
    let tensor = |value: vttc_ir::ValueId| match graph[value].op {
        Op::Weight { rows, columns, .. } => Some((
            graph[value].name.clone(),
            numbers(value.index() as u64, rows * columns).iter().map(|x| x / 4.0).collect(),
        )),
        _ => None,
    };
    let tensors = Tensors(graph.values().filter_map(tensor).collect());
    (graph, tensors)
}

#[test]
fn a_row_depends_only_on_the_tokens_before_it_in_its_own_sequence() {
    let (graph, tensors) = model();
    let sequences: [&[u32]; 3] = [&[5, 6, 7, 8, 9], &[], &[1, 6, 7]];
    let all = logits(&graph, &tensors, &sequences).unwrap();
    let rows: Vec<&[f32]> = all.chunks(50).collect();
    assert_eq!(logits(&graph, &tensors, &[&[1, 6]]).unwrap(), rows[5..7].concat());
    assert_ne!(rows[2], rows[7]);
    assert_eq!(run(&graph, &tensors, &sequences, Some(&[7, 0]), &mut |_, _| {}).unwrap(), [rows[7], rows[0]].concat());
    assert_eq!(logits(&graph, &tensors, &[]).unwrap(), []);
}

#[test]
fn the_observer_sees_and_changes_values() {
    let (graph, tensors) = model();
    let mut seen = 0;
    let mut silence = |value, rows: &mut [f32]| {
        seen += 1;
        if graph[value].name == "quantised" {
            rows.fill(0.0);
        }
    };
    assert_eq!(run(&graph, &tensors, &[&[3]], None, &mut silence).unwrap(), [0.0; 50]);
    assert_eq!(seen, 22);
}

#[test]
fn bad_inputs_are_errors() {
    let (graph, tensors) = model();
    let error = |tokens: &[u32], rows| run(&graph, &tensors, &[tokens], rows, &mut |_, _| {}).unwrap_err().to_string();
    assert!(error(&[64], None).ends_with("token 64 is outside the vocabulary of 64"));
    assert!(error(&[1, 2], Some(&[2])).ends_with("row 2 was asked for, but there are 2 tokens"));
}
