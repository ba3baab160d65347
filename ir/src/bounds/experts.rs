//! The bounds of a mixture's ops.

use super::elementwise::Uncertain;
use super::{EXP, FLOOR, RECIPROCAL, SIGMOID, gamma, relative, sums};
use crate::reference::call::Call;
use crate::reference::elementwise;
use crate::reference::experts::{Router, combine, for_each_expert, multiply};
use crate::{ExpertOp, Routing, Scoring};

pub(super) fn bounds(call: &Call<'_>, op: &ExpertOp, expected: &[f32]) -> Vec<f32> {
    match op {
        ExpertOp::Route(routing) => {
            let (router, scores) = (Router::of(call, routing), call.operand(0));
            let rows = scores.chunks(call.types[0].width()).zip(expected.chunks(call.width));
            rows.flat_map(|(scores, expected)| route(&router, scores, expected)).collect()
        }
        ExpertOp::Dispatch { expression, .. } => {
            for_each_expert(call, elementwise::evaluate(call, expression, |number: Uncertain| number.error))
        }
        ExpertOp::Product => sums::product_by(call, expected, |x, decode| multiply(call, x, decode)),
        ExpertOp::RouteToAll { .. } | ExpertOp::Deal { .. } | ExpertOp::Join => vec![0.0; expected.len()],
        ExpertOp::Combine => {
            let terms = call.types[0].width() / call.width + 2;
            relative(&combine(call, f32::abs), 2 * terms + SIGMOID)
        }
    }
}

/// The relative error of each expert's probability.
fn probability_errors(scoring: Scoring, scores: &[f32], probabilities: &[f32]) -> Vec<f32> {
    if scoring == Scoring::Sigmoid {
        return vec![gamma(SIGMOID); scores.len()];
    }
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    // Further down, a power is below the floor of every bound.
    let of_power = |score: &f32| gamma(2) * (highest - score).min(88.0) + gamma(EXP);
    let of_powers: f32 = scores.iter().zip(probabilities).map(|(score, share)| of_power(score) * share).sum();
    scores.iter().map(|score| of_power(score) + of_powers + gamma(scores.len() + RECIPROCAL + 3)).collect()
}

/// Scores are compared as they are, so the indices must be the same. Only biased probabilities have been rounded, and
/// where two of those are within their errors, a device may rank them either way.
fn route(router: &Router, scores: &[f32], expected: &[f32]) -> Vec<f32> {
    let Routing { chosen, scoring, normalised, scale, .. } = router.routing;
    let (probabilities, ranking) = (router.probabilities(scores), router.ranking(scores));
    let errors = probability_errors(scoring, scores, &probabilities);
    if let Some(biases) = &router.biases {
        let keys = router.keys(scores);
        let slack = |expert: usize| errors[expert] * probabilities[expert] + gamma(2) * keys[expert].abs() + FLOOR;
        let may_swap = |a: usize, b: usize| {
            keys[a] - keys[b] <= slack(a) + slack(b) && (scores[a], biases[a]) != (scores[b], biases[b])
        };
        if (0..chosen).any(|rank| ranking[rank + 1..].iter().any(|&lower| may_swap(ranking[rank], lower))) {
            let largest_scale = router.scales.as_deref().map_or(1.0, crate::rounding::largest);
            return [vec![scores.len() as f32; chosen], vec![2.0 * scale * largest_scale; chosen]].concat();
        }
    }
    let errors: Vec<f32> = ranking[..chosen].iter().map(|&expert| errors[expert]).collect();
    let of_sum = if normalised { crate::rounding::largest(&errors) + gamma(2 * chosen + RECIPROCAL) } else { 0.0 };
    let weights =
        expected[chosen..].iter().zip(errors).map(|(weight, error)| weight.abs() * (error + of_sum + gamma(6)));
    std::iter::repeat_n(0.0, chosen).chain(weights).collect()
}
