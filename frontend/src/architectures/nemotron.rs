//! Nemotron 3 Nano. Each block is one sub-layer: Mamba-2, attention without RoPE, or experts without a gate.

use vttc_ir::elementwise::{Function, X};
use vttc_ir::{Scoring, StateSpace};

use super::Decoder;
use crate::limits;
use crate::tracer::{Mixture, Plane};

pub fn trace<'a>(model: &Decoder<'a>) -> Plane<'a> {
    let has = |key: &str, block| {
        model.settings.require(key);
        model
            .settings
            .read_at(key, block, "a whole number", |size| size.integer::<usize>())
            .is_some_and(|size| size > 0)
    };
    model.stack(|x, block| {
        let h = x.rms_norm("attn_norm", model.epsilon);
        if has("feed_forward_length", block) {
            experts(model, h, x, block)
        } else if has("attention.head_count_kv", block) {
            let attention = model.attention(block);
            let [q, k, v] = model.projections(h, attention);
            q.attend(k, v, attention).linear("attn_output", model.hidden).plus(x, "attn_residual")
        } else {
            mamba(model, h).plus(x, "ssm_residual")
        }
    })
}

fn experts<'a>(model: &Decoder<'a>, h: Plane<'a>, x: Plane<'a>, block: usize) -> Plane<'a> {
    let mixture = model.mixture(block);
    let (routing, shared_width) = (model.stated_routing(&mixture, Scoring::Sigmoid), model.shared_width(&mixture));
    let activation = X.at_least(0.0) * X.at_least(0.0);
    h.mixture(Mixture { routing, shared_width, activation, residual: Some(x), ..mixture })
}

fn mamba<'a>(model: &Decoder<'a>, h: Plane<'a>) -> Plane<'a> {
    let Decoder { settings, hidden, epsilon, .. } = *model;
    let [heads, groups] = ["ssm.time_step_rank", "ssm.group_count"].map(|key| settings.count(key, limits::HEADS));
    let (inner, state_dim) =
        (settings.count("ssm.inner_size", limits::WIDTH), settings.count("ssm.state_size", limits::HEAD_DIM));
    let taps = settings.count("ssm.conv_kernel", limits::CONV_TAPS);
    if !inner.is_multiple_of(heads) || !heads.is_multiple_of(groups) {
        settings.refuse("ssm.time_step_rank", "must divide `ssm.inner_size`, and be a multiple of `ssm.group_count`");
        return h;
    }
    let parts = [("ssm_in_gate", inner), ("ssm_in_joined", inner + 2 * groups * state_dim), ("ssm_in_dt", heads)];
    h.may_join("ssm_in", &parts);
    let [gate, joined, intervals] = parts.map(|(name, width)| h.linear(name, width));
    let op = StateSpace { heads, head_dim: inner / heads, groups, state_dim };
    let y = joined.conv_silu("ssm_conv1d", taps).state_space(intervals, op);
    gate.apply(Function::Silu).times(y, "ssm_gated").group_norm("ssm_norm", groups, epsilon).linear("ssm_out", hidden)
}
