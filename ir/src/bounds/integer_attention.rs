//! The bound of attention over the integer cache, whose queries and weights are rounded too.

use std::f32::consts::LN_2;

use super::sums::{absolute_dot, dot_roundings};
use super::{RECIPROCAL, gamma};
use crate::Attention;
use crate::reference::attention::each_head;
use crate::reference::call::Call;
use crate::reference::rowwise::sum_of_squares;
use crate::rounding::{LEAST_UNIT, MAX_KEY, largest, value_scale};

/// The positions whose weights are rounded on one grid, counted from position 0.
const BLOCK: usize = 128;
/// The largest weight of a block, times its value's scale, is at least this many steps of that grid.
const LEAST_STEPS: f32 = 995.0;
/// The error of a weight's logarithm from three powers of two: its own, its block's share, and a move of the base. Each is
/// within 0.29%, its argument's rounding included.
const OF_POWERS: f32 = 3.0 * 0.0029;

pub(super) fn attention(call: &Call<'_>, shape: &Attention) -> Vec<f32> {
    let (head_dim, scale) = (shape.head_dim, shape.options.scale);
    let longest_query = (260_000.0 / (head_dim as f32).sqrt()).min(16_000.0);
    each_head(call, shape, |view, bounds| {
        let mut mixed = vec![0.0; bounds.len()];
        view.mix(&mut mixed);
        // A unit is the least power of two that will do, so it is under twice what is needed.
        let length = scale * sum_of_squares(view.query).sqrt() as f32;
        let query_unit = 2.0 * (length / longest_query).max(LEAST_UNIT * LN_2);
        let of_floats = gamma(dot_roundings(head_dim) + 4) * scale;
        let log_errors = view.keys.iter().map(|key| {
            let key_unit = (2.0 * largest(key) / (MAX_KEY - 2.0)).max(LEAST_UNIT);
            let rounded = 0.5 * key.iter().map(|x| x.abs()).sum::<f32>() + 32.0 * key_unit;
            query_unit * rounded + of_floats * absolute_dot(view.query, key) + OF_POWERS
        });
        let errors: Vec<f32> = log_errors.map(f32::exp_m1).collect();
        let least_total = (1.0 - absolute_dot(&errors, &view.probabilities)).max(0.0);

        let (positions, scales) = (view.keys.len(), view.values.iter().map(|value| value_scale(value)));
        let scales: Vec<f32> = scales.collect();
        let block_of = |index: usize| (view.oldest + index) / BLOCK - view.oldest / BLOCK;
        let mut steps = vec![0f32; block_of(positions - 1) + 1];
        for (index, (probability, error)) in view.probabilities.iter().zip(&errors).enumerate() {
            let step = probability * (1.0 + error) * scales[index] / LEAST_STEPS;
            steps[block_of(index)] = steps[block_of(index)].max(step);
        }
        // The total takes 16 additions within a block and 3 over its lanes, and it and the sums 3 roundings for each block.
        let of_sums = gamma(19 + 6 * steps.len() + positions + RECIPROCAL + 3);
        for (index, (value, &probability)) in view.values.iter().zip(&view.probabilities).enumerate() {
            let of_value = 0.5 * steps[block_of(index)] / scales[index] / least_total + of_sums * probability;
            let of_distance = probability * errors[index] / least_total;
            for ((bound, value), mixed) in bounds.iter_mut().zip(*value).zip(&mixed) {
                *bound += of_distance * (value - mixed).abs() + of_value * value.abs();
            }
        }
    })
}
