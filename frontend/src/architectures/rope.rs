//! The `rope.*` settings, with llama.cpp's defaults.

use vttc_ir::{Pairing, Rope, RopeScaling};

use crate::limits;
use crate::metadata::Value;
use crate::settings::Settings;

pub fn read(settings: &Settings, head_dim: usize, context: usize, pairing: Pairing, divided: bool) -> Rope {
    let rotary = settings.integer("rope.dimension_count", 2..=limits::HEAD_DIM).unwrap_or(head_dim);
    if settings.problems().is_empty() && (rotary > head_dim || !rotary.is_multiple_of(2)) {
        settings.refuse("rope.dimension_count", format_args!("must be even, and at most a head's {head_dim} values"));
    }
    let base = settings.positive("rope.freq_base").unwrap_or(10_000.0);
    Rope { rotary, pairing, base, divided, scaling: scaling(settings, context) }
}

fn scaling(settings: &Settings, context: usize) -> RopeScaling {
    // A factor of 0 stands for none.
    let factor_at =
        |key| settings.get(key).filter(|value| value.number() != Some(0.0)).and_then(|_| settings.positive(key));
    let factor = factor_at("rope.scaling.factor").or_else(|| factor_at("rope.scale_linear")).unwrap_or(1.0);
    let attention_factor = settings.positive("rope.scaling.attn_factor").unwrap_or(1.0);
    let scaling = match settings.text("rope.scaling.type").as_deref() {
        Some("yarn") => {
            if settings.flag("rope.scaling.yarn_truncate") == Some(false) {
                settings.refuse("rope.scaling.yarn_truncate", "YaRN without truncation is not supported");
            }
            let original = settings.integer("rope.scaling.original_context_length", 0..=limits::CONTEXT);
            return RopeScaling::Yarn {
                factor,
                original_context: original.filter(|length| *length > 0).unwrap_or(context),
                beta_fast: settings.positive("rope.scaling.yarn_beta_fast").unwrap_or(32.0),
                beta_slow: settings.positive("rope.scaling.yarn_beta_slow").unwrap_or(1.0),
                magnitude: attention_factor * (1.0 + 0.1 * factor.max(1.0).ln()),
            };
        }
        None | Some("linear") if factor != 1.0 => RopeScaling::Linear { factor },
        None | Some("linear" | "none") => RopeScaling::None,
        Some(_) => {
            settings.refuse("rope.scaling.type", "only linear and yarn scaling are supported");
            RopeScaling::None
        }
    };
    if attention_factor != 1.0 {
        settings.refuse("rope.scaling.attn_factor", "is supported only with yarn scaling");
    }
    scaling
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
