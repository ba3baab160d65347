//! GLM-4.7-Flash and DeepSeek V2. Attention is latent: all heads share one short cache, and each has a matrix that takes
//! its query into that cache's space, and one that takes its result back.

use vttc_ir::{Attention, AttentionOptions, Pairing, Rope, RopeScaling, Scoring, Slice};

use super::{Decoder, rope};
use crate::limits;
use crate::tracer::Plane;

const KEY_SIZE: &str = "attention.key_length_mla";
const GLM_VOCABULARY: usize = 154_880;

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    let Decoder { settings, hidden, epsilon, .. } = *model;
    if settings.get(KEY_SIZE).is_none() {
        settings.refuse(KEY_SIZE, "files from before the latent cache are not supported; convert the model again");
        return model.embedding();
    }
    let [key_size, value_size, latent] = [KEY_SIZE, "attention.value_length_mla", "attention.kv_lora_rank"]
        .map(|key| settings.count(key, limits::HEAD_DIM));
    settings.integer("attention.value_length", latent..=latent);
    let query_rank = settings.integer("attention.q_lora_rank", 0..=limits::WIDTH).filter(|rank| *rank > 0);
    let (rope, scale) = rope_and_scale(model, key_size);
    let turning = rope.rotary;
    if turning >= key_size {
        settings.refuse("rope.dimension_count", format_args!("must be less than a key's {key_size} values"));
        return model.embedding();
    }
    // The first files of GLM-4.7-Flash do not name their routing, and llama.cpp knows them by their size.
    let is_glm = model.vocabulary == GLM_VOCABULARY && [47, 48].contains(&model.blocks);
    let scoring = if is_glm { Scoring::Sigmoid } else { Scoring::Softmax };

    model.stack(|x, block| {
        let heads = model.attention(block).heads;
        let h = x.rms_norm("attn_norm", epsilon);
        let q = match query_rank {
            Some(rank) => {
                h.linear("attn_q_a", rank).rms_norm("attn_q_a_norm", epsilon).linear("attn_q_b", heads * key_size)
            }
            None => h.linear("attn_q", heads * key_size),
        };
        let [still, turned] = leading_and_rest(key_size - turning, key_size);
        let (latent_queries, queries) = (q.head_linear("attn_k_b", still, latent), q.slice(turned, "turning"));
        let cached = h.linear("attn_kv_a_mqa", latent + turning);
        let [values, keys] = leading_and_rest(latent, latent + turning);
        let keys = cached.called("attn_k").slice(keys, "part").rope(turning, rope).cached();
        let values = cached.called("attn_v").slice(values, "part").rms_norm("attn_kv_a_norm", epsilon).cached();

        let options = AttentionOptions { scale, latent: Some(latent), ..AttentionOptions::usual(turning) };
        let attention = Attention { heads, kv_heads: 1, head_dim: turning, options };
        let attended = queries.rope(turning, rope).attend_to([keys, values], Some(latent_queries), attention);
        let attended = attended.head_linear("attn_v_b", Slice { start: 0, length: latent, stride: latent }, value_size);
        let x = attended.linear("attn_output", hidden).plus(x, "attn_residual");
        model.add_late_experts(x.rms_norm("ffn_norm", epsilon), x, block, scoring)
    })
}

fn leading_and_rest(length: usize, stride: usize) -> [Slice; 2] {
    [Slice { start: 0, length, stride }, Slice { start: length, length: stride - length, stride }]
}

/// DeepSeek applies YaRN's magnitude to the whole score, and not only to the part that turns.
fn rope_and_scale(model: &Decoder, key_size: usize) -> (Rope, f32) {
    let mut rope = model.rope(Pairing::Adjacent);
    // The converter has multiplied it by YaRN's 0.1.
    let weight = model.settings.unless_zero("rope.scaling.yarn_log_multiplier").map(|weight| weight / 0.1);
    let gain = match (&mut rope.scaling, weight) {
        (RopeScaling::Yarn { factor, magnitude, .. }, Some(weight)) => {
            *magnitude /= rope::yarn_magnitude(*factor, 1.0);
            *magnitude * rope::yarn_magnitude(*factor, weight)
        }
        (RopeScaling::Yarn { magnitude, .. }, None) => *magnitude,
        (RopeScaling::Linear { .. }, _) => {
            model
                .settings
                .refuse("rope.scaling.factor", "latent attention is supported only with yarn scaling or none");
            1.0
        }
        (RopeScaling::None, _) => 1.0,
    };
    (rope, gain * gain / (key_size as f32).sqrt())
}
