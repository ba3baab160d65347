//! Causal softmax attention.

use rayon::prelude::*;

use super::call::Call;
use super::rowwise::dot;
use crate::{Attention, AttentionOptions};

/// What one head of one query sees.
pub(crate) struct View<'a> {
    pub query: &'a [f32],
    /// Empty unless attention is latent.
    pub latent_query: &'a [f32],
    /// A sink is one more position, whose key and value are zero.
    pub keys: Vec<&'a [f32]>,
    pub values: Vec<&'a [f32]>,
    /// The position of the first key.
    pub oldest: usize,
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

/// A plane like the result, with each head, at first zero, filled by `fill`.
pub(crate) fn each_head(call: &Call<'_>, shape: &Attention, fill: impl Fn(&View<'_>, &mut [f32]) + Sync) -> Vec<f32> {
    let Attention { heads, kv_heads, head_dim, options: AttentionOptions { scale, window, sinks, latent, .. } } =
        *shape;
    let value_dim = shape.value_dim();
    let [queries, keys, values] = [0, 1, 2].map(|operand| call.operand(operand));
    let rows = call.rows();
    let latent_queries = latent.map(|_| call.operand(3));
    let (sinks, zeros) = (sinks.then(|| call.operand(call.types.len() - 1)), vec![0.0; head_dim.max(value_dim)]);
    let mut out = vec![0.0; rows.len() * heads * value_dim];
    out.par_chunks_mut(value_dim).zip(queries.par_chunks(head_dim)).enumerate().for_each(|(index, (out, query))| {
        let (first, position) = rows[index / heads];
        let kv_head = index % heads / (heads / kv_heads);
        let oldest = window.map_or(0, |window| (position + 1).saturating_sub(window));
        let [mut keys, mut values] = [(&keys, head_dim), (&values, value_dim)].map(|(cache, size)| -> Vec<&[f32]> {
            (oldest..=position).map(|at| &cache[((first + at) * kv_heads + kv_head) * size..][..size]).collect()
        });
        let latent_query = latent_queries.as_ref().map_or(&[][..], |all| &all[index * value_dim..][..value_dim]);
        let score = |(key, value): (&&[f32], &&[f32])| (dot(query, key) + dot(latent_query, value)) * scale;
        let mut scores: Vec<f32> = keys.iter().zip(&values).map(score).collect();
        if let Some(sinks) = &sinks {
            scores.push(sinks[index % heads]);
            keys.push(&zeros[..head_dim]);
            values.push(&zeros[..value_dim]);
        }
        let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        scores.iter_mut().for_each(|score| *score -= highest);
        let mut probabilities: Vec<f32> = scores.iter().copied().map(libm::expf).collect();
        let total = probabilities.iter().copied().map(f64::from).sum::<f64>() as f32;
        probabilities.iter_mut().for_each(|probability| *probability /= total);
        fill(&View { query, latent_query, keys, values, oldest, scores, probabilities }, out);
    });
    out
}
