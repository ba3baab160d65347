//! gpt-oss: attention with sinks and a window in every other block, and experts with a clamped gate.

use vttc_ir::elementwise::{X, Y};
use vttc_ir::{Pairing, Rope};

use super::Decoder;
use crate::tracer::{Mixture, Plane};

const WINDOW_PERIOD: usize = 2;
const CLAMP: f32 = 7.0;
/// It makes the gate close to a GELU.
const STEEPNESS: f32 = 1.702;

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    let Decoder { settings, hidden, head_dim, epsilon, .. } = *model;
    let full_rope = model.rope(Pairing::Halves);
    let window_rope = Rope { base: settings.positive("rope.freq_base_swa").unwrap_or(full_rope.base), ..full_rope };
    let gate = X.at_most(CLAMP);
    let activation = gate.clone() * (gate * STEEPNESS).sigmoid() * (Y.at_most(CLAMP).at_least(-CLAMP) + 1.0);
    model.stack(|x, block| {
        let window = model.window(block, Some(WINDOW_PERIOD));
        let rope = if window.is_some() { window_rope } else { full_rope };
        let mut attention = model.attention_with(block, head_dim, window);
        attention.options.sinks = true;
        let [q, k, v] = model.projections(x.rms_norm("attn_norm", epsilon), attention);
        let attended = q.rope(head_dim, rope).attend(k.rope(head_dim, rope), v, attention);
        let x = attended.linear("attn_output", hidden).plus(x, "attn_residual");
        let mixture = Mixture { activation: activation.clone(), residual: Some(x), ..model.mixture(block) };
        x.rms_norm("post_attention_norm", epsilon).mixture(mixture)
    })
}
