//! The bound of the delta rule in chunks. As for the plain rule, it carries the length of each column's error.

use super::{EXP, SIGMOID, gamma, norm_roundings};
use crate::DeltaRule;
use crate::reference::call::Call;
use crate::reference::recurrent::{Update, each_head};
use crate::reference::rowwise::{dot, sum_of_squares};
use crate::rounding::largest;

const CHUNK: usize = DeltaRule::CHUNK;
/// Of a product of two keys, or of a query and a key, which is rounded to bf16.
const OF_LIKENESS: f32 = 1.0 / 256.0;
/// Of a change, which is cut to 16 bits each time that it decays.
const OF_DECAYED: f32 = 1.0 / 32768.0;

fn length(x: &[f32]) -> f32 {
    sum_of_squares(x).sqrt() as f32
}

/// A query or a key, and what a device's rounding does to it.
struct Rounded {
    /// The nearest whole numbers of units, less the vector.
    moves: Vec<f32>,
    /// How far from those a device's may be: a unit, for an entry that its norm's error can take past a half.
    doubts: Vec<f32>,
    /// These bound the length of the difference, then the device's vector's length and the sum of its magnitudes.
    error: f32,
    length: f32,
    magnitudes: f32,
}

impl Rounded {
    fn new(x: &[f32], full_length: f32) -> Rounded {
        let (unit, of_norm) = (full_length / DeltaRule::UNITS, gamma(norm_roundings(x.len()) + 4));
        let moves: Vec<f32> = x.iter().map(|x| (x / unit).round() * unit - x).collect();
        let is_near_a_half = |x: f32, moved: f32| unit / 2.0 - moved.abs() <= of_norm * x.abs();
        let doubt = |(&x, &moved): (&f32, &f32)| gamma(4) * x.abs() + if is_near_a_half(x, moved) { unit } else { 0.0 };
        let doubts: Vec<f32> = x.iter().zip(&moves).map(doubt).collect();
        let error = length(&moves) + length(&doubts);
        let magnitudes = x.iter().chain(&moves).chain(&doubts).map(|x| x.abs()).sum();
        Rounded { moves, doubts, error, length: length(x) + error, magnitudes }
    }

    /// How far the rounding can move its product with a column.
    fn moves_product(&self, column: &[f32]) -> f32 {
        dot(&self.moves, column).abs() + self.doubts.iter().zip(column).map(|(doubt, x)| doubt * x.abs()).sum::<f32>()
    }
}

/// A query or a key, as it meets the chunk's keys so far.
struct Probe<'a> {
    rounded: &'a Rounded,
    /// Bounds its product with each of them.
    likenesses: Vec<f32>,
}

impl<'a> Probe<'a> {
    fn new(x: &[f32], rounded: &'a Rounded, keys: &[(Vec<f32>, Rounded)]) -> Probe<'a> {
        let likeness = |(key, other): &(Vec<f32>, Rounded)| {
            dot(x, key).abs() + rounded.error * other.length + rounded.length * other.error
        };
        Probe { rounded, likenesses: keys.iter().map(likeness).collect() }
    }
}

/// One column of a head's state. All but `values` bound what a device has, decayed as the state is.
#[derive(Clone)]
struct Column {
    values: Vec<f32>,
    /// The length of its error.
    error: f32,
    /// The largest entry at the chunk's start.
    start: f32,
    /// What each token of the chunk has added, as a multiple of its key.
    changes: Vec<f32>,
}

impl Column {
    /// How far a device's product with the column can be from the true one, apart from the column's own error.
    fn reading_error(&self, Probe { rounded, likenesses }: &Probe) -> f32 {
        let of_start = self.start * rounded.magnitudes;
        let of_changes: f32 = self.changes.iter().zip(likenesses).map(|(change, likeness)| change * likeness).sum();
        let of_sums = gamma(2 * CHUNK + 8) * (of_start + of_changes)
            + gamma(self.values.len() / 8 + 10) * rounded.length * length(&self.values);
        rounded.moves_product(&self.values) + of_start / DeltaRule::UNITS + OF_LIKENESS * of_changes + of_sums
    }

    /// Returns the bound of the token's output.
    fn advance(&mut self, update: &Update, entry: usize, [key, query]: &[Probe; 2], longest_key: f32) -> f32 {
        let Update { decay, beta, .. } = *update;
        let of_decay = gamma(EXP + 3) + gamma(16) * update.rate.abs() * (1.0 + update.interval);
        let added = longest_key * self.changes.iter().sum::<f32>();
        let started = length(&self.values) + self.error + added;
        self.error += of_decay * (length(&self.values) + self.error) + gamma(1) * started + OF_DECAYED * added;
        self.error *= decay;
        self.values.iter_mut().for_each(|value| *value *= decay);
        [&mut self.start].into_iter().chain(&mut self.changes).for_each(|bound| *bound *= decay * (1.0 + of_decay));

        let (value, recalled) = (update.value[entry], dot(&self.values, &update.key));
        let change = beta * (value - recalled);
        let misread = beta * (self.reading_error(key) + gamma(SIGMOID + 10) * (value.abs() + length(&self.values)));
        self.changes.push(change.abs() + misread + beta * key.rounded.length * self.error);
        self.values.iter_mut().zip(&update.key).for_each(|(value, key)| *value += key * change);
        self.error += key.rounded.error * change.abs() + key.rounded.length * misread + gamma(2) * length(&self.values);
        query.rounded.length * self.error + self.reading_error(query)
    }

    /// The changes are rounded to whole numbers, and added to the state.
    fn end_chunk(&mut self, longest_key: f32) {
        let rounding = largest(&self.changes).max(DeltaRule::LEAST_MAXIMUM) / DeltaRule::UNITS;
        let added = longest_key * self.changes.iter().sum::<f32>();
        self.error += CHUNK as f32 * longest_key * rounding + gamma(2) * (length(&self.values) + self.error + added);
        self.start = (largest(&self.values) + self.error).max(DeltaRule::LEAST_MAXIMUM);
        self.changes.clear();
    }
}

pub(super) fn delta_rule(call: &Call<'_>, shape: &DeltaRule) -> Vec<f32> {
    let head_dim = shape.head_dim;
    each_head(call, shape, |updates| {
        let zero = Column { values: vec![0.0; head_dim], error: 0.0, start: 0.0, changes: Vec::new() };
        let (mut columns, mut keys, mut bounds) = (vec![zero; head_dim], Vec::new(), Vec::new());
        for update in updates {
            keys.push((update.key.clone(), Rounded::new(&update.key, 1.0)));
            let query = Rounded::new(&update.query, (head_dim as f32).sqrt().recip());
            let probes =
                [Probe::new(&update.key, &keys[keys.len() - 1].1, &keys), Probe::new(&update.query, &query, &keys)];
            let longest_key = keys.iter().map(|(_, key)| key.length).fold(0.0, f32::max);
            let outputs = columns.iter_mut().enumerate();
            bounds.extend(outputs.map(|(entry, column)| column.advance(&update, entry, &probes, longest_key)));
            if keys.len() == CHUNK {
                columns.iter_mut().for_each(|column| column.end_chunk(longest_key));
                keys.clear();
            }
        }
        bounds
    })
}
