//! The `rope.*` settings, with llama.cpp's defaults.

use vttc_ir::{Gain, Pairing, Rope, RopeScaling};

use crate::limits;
use crate::metadata::Value;
use crate::settings::Settings;

pub fn read(settings: &Settings, head_dim: usize, context: usize, pairing: Pairing) -> Rope {
    let rotary = rotary(settings, "rope.dimension_count", head_dim);
    let base = settings.positive("rope.freq_base").unwrap_or(10_000.0);
    let attention_factor = settings.positive("rope.scaling.attn_factor").unwrap_or(1.0);
    let scaling = scaling(settings, context, attention_factor);
    let has_gain = attention_factor != 1.0 && !matches!(scaling, RopeScaling::Yarn { .. });
    let gain = if has_gain { Gain::Constant(attention_factor) } else { Gain::None };
    Rope { rotary, pairing, base, divided: false, scaling, gain }
}

/// Gemma's blocks with a window have a base of their own, and no scaling.
pub fn for_windows(settings: &Settings, head_dim: usize) -> Rope {
    let rotary = rotary(settings, "rope.dimension_count_swa", head_dim);
    let base = settings.positive("rope.freq_base_swa").unwrap_or(10_000.0);
    Rope { rotary, pairing: Pairing::Halves, base, divided: false, scaling: RopeScaling::None, gain: Gain::None }
}

fn rotary(settings: &Settings, key: &str, head_dim: usize) -> usize {
    let rotary = settings.integer(key, 2..=limits::HEAD_DIM).unwrap_or(head_dim);
    if settings.problems().is_empty() && (rotary > head_dim || !rotary.is_multiple_of(2)) {
        settings.refuse(key, format_args!("must be even, and at most a head's {head_dim} values"));
    }
    rotary
}

/// The context that the model was first trained for.
pub fn original_context(settings: &Settings, context: usize) -> usize {
    let original = settings.integer("rope.scaling.original_context_length", 0..=limits::CONTEXT);
    original.filter(|length| *length > 0).unwrap_or(context)
}

/// What YaRN multiplies the queries and the keys by, if its logarithm has this weight.
pub fn yarn_magnitude(factor: f32, weight: f32) -> f32 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

fn scaling(settings: &Settings, context: usize, attention_factor: f32) -> RopeScaling {
    let factor = settings.unless_zero("rope.scaling.factor").or_else(|| settings.unless_zero("rope.scale_linear"));
    let factor = factor.unwrap_or(1.0);
    match settings.text("rope.scaling.type").as_deref() {
        Some("yarn") => {
            if settings.flag("rope.scaling.yarn_truncate") == Some(false) {
                settings.refuse("rope.scaling.yarn_truncate", "YaRN without truncation is not supported");
            }
            RopeScaling::Yarn {
                factor,
                original_context: original_context(settings, context),
                beta_fast: settings.positive("rope.scaling.yarn_beta_fast").unwrap_or(32.0),
                beta_slow: settings.positive("rope.scaling.yarn_beta_slow").unwrap_or(1.0),
                magnitude: attention_factor * yarn_magnitude(factor, 1.0),
            }
        }
        // LongRoPE's own factors are tensors.
        None | Some("linear" | "longrope") if factor != 1.0 => RopeScaling::Linear { factor },
        None | Some("linear" | "longrope" | "none") => RopeScaling::None,
        Some(_) => {
            settings.refuse("rope.scaling.type", "only linear, yarn and longrope scaling are supported");
            RopeScaling::None
        }
    }
}

/// Multimodal RoPE gives the pairs of a head in turn to three axes: time, height and width. For text, each axis is the
/// token's position, so it equals plain RoPE, provided that every pair belongs to one of the three.
pub fn check_sections(settings: &Settings) {
    // The order says which section takes which axis of an image, and leaves text as it is.
    if settings.text("rope.section_order").is_some_and(|order| !["tyxz", "zyxt"].contains(&order.as_str())) {
        settings.refuse("rope.section_order", "must be `tyxz` or `zyxt`");
    }
    const KEY: &str = "rope.dimension_sections";
    let section = |value: Value| value.integer().filter(|pairs| *pairs <= limits::HEAD_DIM);
    let Some(sections) = settings.list::<usize>(KEY, "counts of pairs", 3..=4, section) else { return };
    if (0..sections.iter().sum()).any(|pair: usize| pair / 3 >= sections[pair % 3]) {
        settings.refuse(KEY, "only sections that turn every pair by the position in the text are supported");
    }
}
