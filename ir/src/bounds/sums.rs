//! The bounds of the ops whose terms can cancel. Each follows the magnitudes of the terms, not of the result.

use super::{EXP, RECIPROCAL, SIGMOID, SILU, gamma, norm_roundings};
use crate::blocks::has_minimum;
use crate::reference::attention::each_head;
use crate::reference::call::Call;
use crate::reference::product;
use crate::reference::recurrent::{convolve, each_column};
use crate::reference::rowwise::{pairwise, sum_of_squares};
use crate::reference::state_space::each_row;
use crate::rounding::largest;
use crate::{Attention, DeltaRule, Encoding, Precision, StateSpace, Type};

/// The positions that a device's online softmax takes at a time.
const SOFTMAX_BLOCK: usize = 16;
/// A running sum takes every fourth position of a later block, and is rescaled once for it.
const ROUNDINGS_PER_BLOCK: usize = SOFTMAX_BLOCK / 4 + 1;
const SILU_STEEPEST_SLOPE: f32 = 1.1;

fn weight_encoding(call: &Call<'_>) -> Encoding {
    let Type::Matrix { encoding, .. } = call.types[1] else { unreachable!("the operands were checked") };
    encoding
}

/// Replaces each weight of a row by its error after the device's and the reference's roundings.
fn weight_errors(encoding: Encoding, row: &mut [f32], device: usize, reference: usize) {
    let (of_weight, of_minimum) = (gamma(device + reference), gamma(device));
    for run in row.chunks_mut(256) {
        let minimum = if has_minimum(encoding) { largest(run) } else { 0.0 };
        run.iter_mut().for_each(|weight| *weight = of_weight * weight.abs() + of_minimum * 2.0 * minimum);
    }
}

/// The same for 16-bit weights that meet fine activations. Each 128 are rounded to a grid on which the largest is 2^13 or more.
fn rounded_weight_errors(row: &mut [f32], roundings: usize) {
    for run in row.chunks_mut(128) {
        let half_step = f32::from_bits(largest(run).to_bits() & 0x7F80_0000) / 16384.0;
        run.iter_mut().for_each(|weight| *weight = half_step + gamma(roundings) * (weight.abs() + half_step));
    }
}

pub(super) fn absolute_dot(x: &[f32], y: &[f32]) -> f32 {
    x.iter().zip(y).map(|(x, y)| (x * y).abs()).sum()
}

/// The roundings of `length` terms, in any order on the device and in 8 lanes in the reference.
pub(super) fn dot_roundings(length: usize) -> usize {
    length + length.div_ceil(8) + 8
}

pub(super) fn gather(call: &Call<'_>, expected: &[f32]) -> Vec<f32> {
    let mut bounds = expected.to_vec();
    bounds.chunks_mut(call.width).for_each(|row| weight_errors(weight_encoding(call), row, 3, 1));
    bounds
}

pub(super) fn product(call: &Call<'_>, expected: &[f32]) -> Vec<f32> {
    product_by(call, expected, |x, decode| product::multiply(x, call.width, call.types[0].width(), decode))
}

/// `multiply` multiplies activations by the rows that it has decoded.
pub(super) fn product_by(
    call: &Call<'_>,
    expected: &[f32],
    multiply: impl Fn(&[f32], &(dyn Fn(std::ops::Range<usize>, &mut [f32]) + Sync)) -> Vec<f32>,
) -> Vec<f32> {
    let (encoding, columns) = (weight_encoding(call), call.types[1].width());
    let device = if encoding.is_dense() { columns.div_ceil(32) + 6 } else { columns.div_ceil(256) + 38 };
    let reference = product::roundings(columns) + 2;
    let magnitudes: Vec<f32> = call.operand(0).iter().map(|x| x.abs()).collect();
    let bounds = multiply(&magnitudes, &|rows, out| {
        call.decode_rows(1, rows, out);
        out.chunks_mut(columns).for_each(|row| match call.types[0] {
            Type::Quantised { precision: Precision::Fine, .. } => {
                rounded_weight_errors(row, columns.div_ceil(128) + 2 + reference)
            }
            _ => weight_errors(encoding, row, device, reference),
        });
    });
    pairwise(&bounds, expected, |bound, sum| bound + gamma(2) * sum.abs())
}

pub(super) fn attention(call: &Call<'_>, shape: &Attention) -> Vec<f32> {
    let of_score = gamma(dot_roundings(shape.head_dim + shape.options.latent.unwrap_or(0)) + 2) * shape.options.scale;
    each_head(call, shape, |view, bounds| {
        let mut mixed = vec![0.0; bounds.len()];
        view.mix(&mut mixed);
        let positions = view.keys.len();
        let blocks = positions.div_ceil(SOFTMAX_BLOCK) + 1 + usize::from(shape.options.sinks);
        let of_sums = gamma(2 * (SOFTMAX_BLOCK + ROUNDINGS_PER_BLOCK * blocks) + positions + RECIPROCAL + 3);
        // The relative error of each position's weight before the weights are normalised.
        let weight_errors: Vec<f32> = (view.keys.iter().zip(&view.values))
            .map(|(key, value)| absolute_dot(view.query, key) + absolute_dot(view.latent_query, value))
            .zip(&view.scores)
            .map(|(terms, score)| of_score * terms + gamma(2) * -score + gamma(EXP * blocks))
            .map(f32::exp_m1)
            .collect();
        let least_total = (1.0 - absolute_dot(&weight_errors, &view.probabilities)).max(0.0);
        for ((value, probability), error) in view.values.iter().zip(&view.probabilities).zip(weight_errors) {
            for ((bound, value), mixed) in bounds.iter_mut().zip(*value).zip(&mixed) {
                *bound += probability * (error / least_total * (value - mixed).abs() + of_sums * value.abs());
            }
        }
    })
}

pub(super) fn convolution(call: &Call<'_>, expected: &[f32]) -> Vec<f32> {
    let of_terms = SILU_STEEPEST_SLOPE * gamma(2 * (call.types[1].width() + call.types.len() - 2));
    pairwise(&convolve(call, f32::abs), expected, |terms, output| of_terms * terms + gamma(SILU) * output.abs())
}

/// Carries the length of the error of each column of the state, which an update multiplies by at most its decay.
pub(super) fn delta_rule(call: &Call<'_>, shape: &DeltaRule) -> Vec<f32> {
    let (of_norm, of_dot) = (norm_roundings(shape.head_dim), dot_roundings(shape.head_dim));
    let length = |x: &[f32]| sum_of_squares(x).sqrt() as f32;
    each_column(call, shape, |update, column, entry, error| {
        let of_decay = gamma(EXP + 2) + gamma(16) * update.rate.abs() * (1.0 + update.interval);
        let delta_terms = update.beta * (update.decay * absolute_dot(column, &update.key) + update.value[entry].abs());
        *error = update.decay * (*error + of_decay * length(column));
        *error += gamma(2 * of_norm + of_dot + SIGMOID + 6) * delta_terms;
        update.advance(column, entry);
        *error += gamma(2) * length(column);
        *error * length(&update.query) + gamma(of_norm + of_dot + 2) * absolute_dot(column, &update.query)
    })
}

/// Carries the error of each entry of the state, which decays as the entry does.
pub(super) fn state_space(call: &Call<'_>, shape: &StateSpace) -> Vec<f32> {
    each_row(call, shape, |update, row, errors| {
        // A device's softplus takes the logarithm of 1 plus a power, so a small interval's error is not relative to it.
        let of_interval = gamma(16) * (1.0 + update.interval);
        let (decay, of_decay) = (update.decay(), gamma(EXP + 4) + of_interval * update.rate.abs());
        let of_step = (of_interval + gamma(6) * update.interval) * update.value.abs();
        for ((error, state), input) in errors.iter_mut().zip(&*row).zip(update.input) {
            *error = decay * (*error + of_decay * state.abs()) + of_step * input.abs();
        }
        update.advance(row);
        let terms = absolute_dot(row, update.output) + (update.skip * update.value).abs();
        absolute_dot(errors, update.output) + gamma(dot_roundings(shape.state_dim) + 4) * terms
    })
}
