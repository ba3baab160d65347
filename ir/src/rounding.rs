//! What a device's narrow types do to a value, and by how much at most.

use half::{bf16, f16};

use crate::{CacheType, Precision, Type};

/// The values of a row that share one unit.
const UNIT_RUN: usize = 256;
/// The values that share one shift.
const SHIFT_RUN: usize = 16;
/// Under `balanced`, the magnitudes of so many values may add up to so many units before they are rounded.
const BOUNDED_RUN: usize = 64;
const MOST_UNITS: f32 = 3832.0;
const MOST_FINE_UNITS: f32 = 65_400.0;
const Q8_0_RUN: usize = 32;
/// The most units of a key in the integer cache, and the least unit and scale there.
pub(crate) const MAX_KEY: f32 = 2015.0;
pub(crate) const LEAST_UNIT: f32 = 1.0 / (1u64 << 40) as f32;
pub(crate) const LEAST_SCALE: f32 = 1.0 / (1 << 30) as f32;
const F16_MAX: f32 = f16::MAX.to_f32_const();
const F16_MIN: f32 = f16::MIN_POSITIVE.to_f32_const();

/// Rounds rows of a value as its type does. Planes stay as they are.
pub fn round(ty: Type, rows: &mut [f32]) {
    match ty {
        Type::Quantised { width, precision } => rows.chunks_mut(width).for_each(|row| quantise(precision, row)),
        Type::Cache { width, stored } => rows.chunks_mut(width).for_each(|row| store(stored, row)),
        Type::Chosen { .. } => round(ty.of_one_expert(), rows),
        Type::Token | Type::Matrix { .. } | Type::Plane { .. } | Type::Route { .. } => {}
    }
}

/// Replaces one row by what its integers stand for.
pub fn quantise(precision: Precision, row: &mut [f32]) {
    for run in row.chunks_mut(UNIT_RUN) {
        let unit = precision.unit(run);
        for group in run.chunks_mut(SHIFT_RUN) {
            round_to_multiples(group, unit * precision.spacing_in_units(largest(group) / unit));
        }
    }
}

/// Replaces one row by what the cache gives back.
pub fn store(stored: CacheType, row: &mut [f32]) {
    let to_f16 = |x: f32| if x.abs() < F16_MIN { 0.0 } else { f16::from_f32(x.clamp(-F16_MAX, F16_MAX)).to_f32() };
    match stored {
        CacheType::F32 => {}
        CacheType::F16 => row.iter_mut().for_each(|x| *x = to_f16(*x)),
        CacheType::Bf16 => row.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32()),
        CacheType::Q8_0 => row.chunks_mut(Q8_0_RUN).for_each(|run| round_to_multiples(run, largest(run) / 127.0)),
        CacheType::Int8 { head_dim } => {
            row.chunks_mut(head_dim.into()).for_each(|head| round_to_multiples(head, value_scale(head)))
        }
        CacheType::Int12 { head_dim } => row.chunks_mut(head_dim.into()).for_each(|head| {
            let unit = key_unit(head);
            for value in head {
                // Neither digit can be 32.
                let high = 64.0 * (*value / unit / 64.0).round_ties_even();
                *value = (high + (*value / unit - high).clamp(-31.0, 31.0).round_ties_even()) * unit;
            }
        }),
    }
}

pub(crate) fn value_scale(head: &[f32]) -> f32 {
    (largest(head) / 127.0).max(LEAST_SCALE)
}

/// The least power of two that brings a head within [`MAX_KEY`].
fn key_unit(head: &[f32]) -> f32 {
    f32::from_bits(((largest(head) * (1.0 / MAX_KEY)).max(LEAST_UNIT).to_bits() + 0x007F_FFFF) & 0x7F80_0000)
}

pub(crate) fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, value| largest.max(value.abs()))
}

fn up_to_seven_bits(value: f32) -> f32 {
    f32::from_bits((value.to_bits() + 0x1_FFFF) & !0x1_FFFF)
}

/// The least unit that keeps a run's sums within their bound.
fn least_unit_for_sums(run: &[f32], most_units: f32) -> f32 {
    let sums = run.chunks(BOUNDED_RUN).map(|part| part.iter().map(|value| value.abs()).sum());
    up_to_seven_bits(sums.fold(0.0, f32::max) / most_units)
}

fn round_to_multiples(values: &mut [f32], spacing: f32) {
    for value in values {
        *value = if spacing > 0.0 { (*value / spacing).round_ties_even() * spacing } else { 0.0 };
    }
}

impl Precision {
    /// See [`Precision::Balanced`].
    fn unit(self, run: &[f32]) -> f32 {
        let finest = largest(run) / self.units();
        match self {
            Precision::Exact => return finest,
            Precision::Fine => return up_to_seven_bits(finest).max(least_unit_for_sums(run, MOST_FINE_UNITS)),
            Precision::Balanced => {}
        }
        let (finest, least) = (up_to_seven_bits(finest), least_unit_for_sums(run, MOST_UNITS));
        [1.0, 2.0, 4.0, 8.0].map(|factor| factor * finest).into_iter().find(|&unit| unit >= least).unwrap_or(least)
    }

    /// The most that quantising moves a value, as a share of the largest of its 256, if few others are as large.
    pub fn relative_error(self) -> f32 {
        0.5 * self.spacing_in_units(self.units()) / self.units()
    }

    /// How many units the largest of 256 values is.
    fn units(self) -> f32 {
        match self {
            Precision::Balanced => 1016.0,
            Precision::Exact | Precision::Fine => 16256.0,
        }
    }

    /// The spacing of the values that a group of 16 can take, when its largest is `units` units.
    fn spacing_in_units(self, units: f32) -> f32 {
        match self {
            Precision::Balanced => [1.0, 2.0, 4.0].into_iter().find(|spacing| units <= 127.0 * spacing).unwrap_or(8.0),
            Precision::Exact | Precision::Fine => 1.0,
        }
    }
}

impl CacheType {
    /// The most that storing moves a value in range, as a share of it; for integers, of the largest of its [`CacheType::run`].
    pub fn relative_error(self) -> f32 {
        match self {
            CacheType::F32 => 0.0,
            CacheType::F16 => 1.0 / 2048.0,
            CacheType::Bf16 => 1.0 / 256.0,
            CacheType::Q8_0 | CacheType::Int8 { .. } => 0.5 / 127.0,
            CacheType::Int12 { .. } => 2.0 / MAX_KEY,
        }
    }
}

/// The most that [`round`] moves each value of one row, whose magnitudes lie between `low` and `high`.
pub(crate) fn worst_errors(ty: Type, low: &[f32], high: &[f32]) -> Vec<f32> {
    let mut errors = Vec::with_capacity(high.len());
    match ty {
        Type::Quantised { precision, .. } => {
            for (low, high) in low.chunks(UNIT_RUN).zip(high.chunks(UNIT_RUN)) {
                let [least_unit, mut unit] = [low, high].map(|run| largest(run) / precision.units());
                let mut coarsest = 0.0;
                // The device's own rounding may carry either number over to the next of seven bits.
                let next = |value: f32| up_to_seven_bits(value * (1.0 + 1.0 / 65536.0));
                if precision == Precision::Balanced {
                    let least = next(least_unit_for_sums(high, MOST_UNITS));
                    unit = next(unit);
                    coarsest = least.max((2.0 * least).min(8.0 * unit));
                } else if precision == Precision::Fine {
                    (unit, coarsest) = (next(unit), next(least_unit_for_sums(high, MOST_FINE_UNITS)));
                }
                for group in high.chunks(SHIFT_RUN) {
                    let spacing = unit * precision.spacing_in_units(largest(group) / least_unit);
                    errors.extend(group.iter().map(|_| 0.5 * spacing.max(coarsest)));
                }
            }
        }
        Type::Cache { stored: stored @ CacheType::Q8_0, .. } => {
            for run in high.chunks(Q8_0_RUN) {
                errors.extend(std::iter::repeat_n(largest(run) * stored.relative_error(), run.len()));
            }
        }
        Type::Cache { stored: CacheType::Int8 { head_dim }, .. } => {
            high.chunks(head_dim.into()).for_each(|head| errors.extend(vec![0.5 * value_scale(head); head.len()]))
        }
        Type::Cache { stored: CacheType::Int12 { head_dim }, .. } => {
            high.chunks(head_dim.into()).for_each(|head| errors.extend(vec![key_unit(head); head.len()]))
        }
        Type::Cache { stored: stored @ CacheType::F16, .. } => {
            errors.extend(low.iter().zip(high).map(|(&low, &high)| {
                let flushed = if low < F16_MIN { high.min(F16_MIN) } else { 0.0 };
                (high * stored.relative_error()).max(flushed).max(high - F16_MAX)
            }));
        }
        Type::Cache { stored, .. } => errors.extend(high.iter().map(|high| high * stored.relative_error())),
        _ => errors.resize(high.len(), 0.0),
    }
    errors
}
