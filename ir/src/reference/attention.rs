//! Causal softmax attention.

use rayon::prelude::*;

use super::call::Call;
use super::rowwise::dot;
use crate::{Attention, AttentionOptions};

/// What one head of one query sees.
pub(crate) struct View<'a> {
    pub query: &'a [f32],
    pub keys: Vec<&'a [f32]>,
    pub values: Vec<&'a [f32]>,
    /// The scores, less the highest.
    pub scores: Vec<f32>,
    pub probabilities: Vec<f32>,
}

impl View<'_> {
    pub fn mix(&self, out: &mut [f32]) {
        for (value, probability) in self.values.iter().zip(&self.probabilities) {
            out.iter_mut().zip(*value).for_each(|(out, value)| *out += probability * value);
        }
    }
}

pub(crate) fn attend(call: &Call<'_>, shape: &Attention) -> Vec<f32> {
    each_head(call, shape, |view, out| view.mix(out))
}

/// A plane like the queries, with each head, at first zero, filled by `fill`.
pub(crate) fn each_head(call: &Call<'_>, shape: &Attention, fill: impl Fn(&View<'_>, &mut [f32]) + Sync) -> Vec<f32> {
    let Attention { heads, kv_heads, head_dim, options: AttentionOptions { scale, window } } = *shape;
    let [queries, keys, values] = [0, 1, 2].map(|operand| call.operand(operand));
    let rows = call.rows();
    let mut out = vec![0.0; queries.len()];
    out.par_chunks_mut(head_dim).zip(queries.par_chunks(head_dim)).enumerate().for_each(|(index, (out, query))| {
        let (first, position) = rows[index / heads];
        let kv_head = index % heads / (heads / kv_heads);
        let oldest = window.map_or(0, |window| (position + 1).saturating_sub(window));
        let [keys, values] = [&keys, &values].map(|cache| -> Vec<&[f32]> {
            (oldest..=position).map(|at| &cache[((first + at) * kv_heads + kv_head) * head_dim..][..head_dim]).collect()
        });
        let mut scores: Vec<f32> = keys.iter().map(|key| dot(query, key) * scale).collect();
        let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        scores.iter_mut().for_each(|score| *score -= highest);
        let mut probabilities: Vec<f32> = scores.iter().copied().map(libm::expf).collect();
        let total = probabilities.iter().copied().map(f64::from).sum::<f64>() as f32;
        probabilities.iter_mut().for_each(|probability| *probability /= total);
        fill(&View { query, keys, values, scores, probabilities }, out);
    });
    out
}
