//! The ops of a mixture of experts.

use std::ops::Range;

use super::call::Call;
use super::rowwise::sigmoid;
use super::{elementwise, product};
use crate::{ExpertOp, Routing, Scoring, Type};

pub(crate) fn evaluate(call: &Call<'_>, op: &ExpertOp) -> Vec<f32> {
    match op {
        ExpertOp::Route(routing) => {
            let router = Router::of(call, routing);
            let row = |scores: &[f32]| router.row(scores, &router.ranking(scores)[..routing.chosen]);
            call.operand(0).chunks(call.types[0].width()).flat_map(row).collect()
        }
        ExpertOp::Dispatch { expression, .. } => {
            for_each_expert(call, elementwise::evaluate(call, expression, |value: f32| value))
        }
        ExpertOp::Product => {
            let mut sums = multiply(call, &call.operand(0), &|rows, out| call.decode_rows(1, rows, out));
            if call.types.len() > 3 {
                let (biases, width) = (call.operand(3), call.width / chosen(call));
                for (sums, expert) in sums.chunks_mut(width).zip(choices(call, 2)) {
                    sums.iter_mut().zip(&biases[expert * width..]).for_each(|(sum, bias)| *sum += bias);
                }
            }
            sums
        }
        ExpertOp::Combine => combine(call, |term| term),
        &ExpertOp::RouteToAll { experts } => {
            let route: Vec<f32> = (0..experts).map(|expert| expert as f32).chain(vec![1.0; experts]).collect();
            route.repeat(call.rows().len())
        }
        &ExpertOp::Deal { slice, .. } => super::rowwise::slice(&call.operand(0), slice),
        ExpertOp::Join => call.operand(0).into_owned(),
    }
}

/// A routing with its vectors.
pub struct Router {
    pub routing: Routing,
    pub biases: Option<Vec<f32>>,
    pub scales: Option<Vec<f32>>,
}

impl Router {
    /// `vector` gives the op's operand of that number.
    pub fn new(routing: Routing, vector: impl Fn(usize) -> Vec<f32>) -> Router {
        let biases = routing.biased.then(|| vector(1));
        Router { routing, biases, scales: routing.scaled.then(|| vector(1 + usize::from(routing.biased))) }
    }

    pub(crate) fn of(call: &Call<'_>, routing: &Routing) -> Router {
        Router::new(*routing, |operand| call.operand(operand).into_owned())
    }

    pub(crate) fn probabilities(&self, scores: &[f32]) -> Vec<f32> {
        if self.routing.scoring == Scoring::Sigmoid {
            return scores.iter().copied().map(sigmoid).collect();
        }
        let highest = scores.iter().copied().fold(f32::MIN, f32::max);
        let powers: Vec<f32> = scores.iter().map(|score| libm::expf(score - highest)).collect();
        let total = powers.iter().copied().map(f64::from).sum::<f64>() as f32;
        powers.into_iter().map(|power| power / total).collect()
    }

    /// What a token's experts are ranked by.
    pub fn keys(&self, scores: &[f32]) -> Vec<f32> {
        match &self.biases {
            Some(biases) => self.probabilities(scores).iter().zip(biases).map(|(p, bias)| p + bias).collect(),
            // This makes one number of -0 and 0.
            None => scores.iter().map(|score| score + 0.0).collect(),
        }
    }

    /// All the experts, the best first.
    pub fn ranking(&self, scores: &[f32]) -> Vec<usize> {
        let (keys, mut experts) = (self.keys(scores), Vec::from_iter(0..scores.len()));
        experts.sort_by(|&a, &b| keys[b].total_cmp(&keys[a]));
        experts
    }

    /// A token's route, if it goes to these experts.
    pub fn row(&self, scores: &[f32], chosen: &[usize]) -> Vec<f32> {
        let probabilities = self.probabilities(scores);
        let sum = chosen.iter().map(|&expert| probabilities[expert]).sum::<f32>().max(Routing::LEAST_SUM);
        let factor = if self.routing.normalised { self.routing.scale / sum } else { self.routing.scale };
        let weight =
            |&expert: &usize| probabilities[expert] * factor * self.scales.as_ref().map_or(1.0, |it| it[expert]);
        chosen.iter().map(|&expert| expert as f32).chain(chosen.iter().map(weight)).collect()
    }
}

/// How many experts each token has.
fn chosen(call: &Call<'_>) -> usize {
    let chosen =
        call.types.iter().find_map(|ty| if let Type::Route { chosen, .. } = *ty { Some(chosen) } else { None });
    chosen.expect("the op takes a route")
}

/// The experts of each token in turn. Like a device, it takes an index that is too large as the last.
fn choices(call: &Call<'_>, route: usize) -> Vec<usize> {
    let Type::Route { experts, chosen } = call.types[route] else { unreachable!("the operands were checked") };
    let routes = call.operand(route);
    routes.chunks(2 * chosen).flat_map(|row| &row[..chosen]).map(|&index| (index as usize).min(experts - 1)).collect()
}

/// Takes numbers in the shape of a dispatch's first operand, and repeats each row if that is a plane.
pub(crate) fn for_each_expert(call: &Call<'_>, values: Vec<f32>) -> Vec<f32> {
    let Type::Plane { width } = call.types[0] else { return values };
    values.chunks(width).flat_map(|row| row.repeat(chosen(call))).collect()
}

/// Multiplies each chosen expert's part of `x` by that expert's rows, which are decoded once for all its tokens.
pub(crate) fn multiply(call: &Call<'_>, x: &[f32], decode: &(dyn Fn(Range<usize>, &mut [f32]) + Sync)) -> Vec<f32> {
    let (choices, columns, outputs) = (choices(call, 2), call.types[1].width(), call.width / chosen(call));
    let (mut out, mut order) = (vec![0.0; choices.len() * outputs], Vec::from_iter(0..choices.len()));
    order.sort_by_key(|&choice| choices[choice]);
    for group in order.chunk_by(|&a, &b| choices[a] == choices[b]) {
        let first = choices[group[0]] * outputs;
        let own: Vec<f32> = group.iter().flat_map(|choice| &x[choice * columns..][..columns]).copied().collect();
        let sums =
            product::multiply(&own, outputs, columns, &|rows, out| decode(first + rows.start..first + rows.end, out));
        for (choice, sums) in group.iter().zip(sums.chunks(outputs)) {
            out[choice * outputs..][..outputs].copy_from_slice(sums);
        }
    }
    out
}

/// The sums of `each(term)`.
pub(crate) fn combine(call: &Call<'_>, each: fn(f32) -> f32) -> Vec<f32> {
    let (width, chosen) = (call.width, chosen(call));
    let operands: Vec<_> = (0..call.types.len()).map(|operand| call.operand(operand)).collect();
    let [x, routes, planes @ ..] = &operands[..] else { unreachable!("the operands were checked") };
    let mut out = vec![0.0; x.len() / chosen];
    for (row, out) in out.chunks_mut(width).enumerate() {
        let mut add = |values: &[f32], part: usize, weight: f32| {
            out.iter_mut().zip(&values[part * width..]).for_each(|(sum, value)| *sum += each(weight * value));
        };
        (0..chosen).for_each(|choice| add(x, row * chosen + choice, routes[(2 * row + 1) * chosen + choice]));
        if let [shared, gates, ..] = planes {
            add(shared, row, sigmoid(gates[row]));
        }
        if let [addend] | [_, _, addend] = planes {
            add(addend, row, 1.0);
        }
    }
    out
}
