//! Granite, with or without experts: Llama with scales on the embedding, the scores, each sub-layer's output and the logits.

use vttc_ir::elementwise::{X, Y};

use super::Decoder;
use crate::tracer::{Mixture, Plane};

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    let Decoder { settings, hidden, head_dim, epsilon, .. } = *model;
    let scale = |key| settings.unless_zero(key).filter(|scale| *scale != 1.0);
    // Granite's converter uses this key as a switch for RoPE.
    let rope =
        Some(model.rope(model.llama_pairing())).filter(|_| settings.flag("rope.scaling.finetuned") != Some(false));
    let turn = |plane: Plane<'a>| rope.map_or(plane, |rope| plane.rope(head_dim, rope));
    let residual = scale("residual_scale").map_or(X, |scale| X * scale) + Y;

    let x = model.embedding();
    let x = scale("embedding_scale").map_or(x, |scale| x.map(X * scale, "token_embd_scaled"));
    let x = x.blocks(model.blocks, |x, block| {
        let mut attention = model.attention(block);
        attention.options.scale = settings.unless_zero("attention.scale").unwrap_or(attention.options.scale);
        let [q, k, v] = model.projections(x.rms_norm("attn_norm", epsilon), attention);
        let attended = turn(q).attend(turn(k), v, attention).linear("attn_output", hidden);
        let x = attended.combine(residual.clone(), x, "attn_residual");
        let h = x.rms_norm("ffn_norm", epsilon);
        if !model.has_experts() {
            return model.feed_forward(h, block).combine(residual.clone(), x, "ffn_residual");
        }
        let mut mixture = model.mixture(block);
        mixture.shared_width = model.shared_width(&mixture);
        if mixture.shared_width.is_some() {
            return h.mixture(mixture).combine(residual.clone(), x, "ffn_residual");
        }
        // The experts' weights can take the scale, which spares a stage.
        mixture.routing.scale *= scale("residual_scale").unwrap_or(1.0);
        h.mixture(Mixture { residual: Some(x), ..mixture })
    });
    model.head(x, scale("logit_scale").map(|divisor| X * divisor.recip()))
}
