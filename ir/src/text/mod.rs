//! The text form: one line for each value, in order.
//!
//! ```text
//! v3 = rowwise(v2, v1) kind=rms_norm epsilon=1e-6 quantise=balanced : balanced[256] "blk.0.attn_norm"
//! ```
//!
//! Names are quoted and escaped as in Rust. Lines such as `output hidden = v3` follow the values, unless the only
//! output is the last value as `logits`. In a module the main graph comes first, and a line such as `graph draft` starts
//! each other one.
//!
//! The parser skips blank lines and lines that start with `#`. It checks the syntax alone, so that an invalid graph can
//! be written down; [`crate::verify`] checks the rest.

mod format1;
mod parse;
mod print;

use crate::{CacheType, Pairing, Precision, Scoring};

/// An enum that is written as one word.
trait Word: Copy + PartialEq + 'static {
    const WORDS: &[(Self, &str)];

    fn word(self) -> &'static str {
        Self::WORDS.iter().find(|(value, _)| *value == self).expect("every variant has a word").1
    }

    fn from_word(word: &str) -> Option<Self> {
        Self::WORDS.iter().find(|(_, known)| *known == word).map(|(value, _)| *value)
    }
}

impl Word for CacheType {
    const WORDS: &[(Self, &str)] =
        &[(Self::F32, "f32"), (Self::F16, "f16"), (Self::Bf16, "bf16"), (Self::Q8_0, "q8_0")];

    fn from_word(word: &str) -> Option<Self> {
        match word.split_once('/') {
            Some(("int12", head_dim)) => Some(Self::Int12 { head_dim: head_dim.parse().ok()? }),
            Some(("int8", head_dim)) => Some(Self::Int8 { head_dim: head_dim.parse().ok()? }),
            _ => Self::WORDS.iter().find(|(_, known)| *known == word).map(|(value, _)| *value),
        }
    }
}

impl Word for Precision {
    const WORDS: &[(Self, &str)] = &[(Self::Balanced, "balanced"), (Self::Exact, "exact"), (Self::Fine, "fine")];
}

impl Word for Pairing {
    const WORDS: &[(Self, &str)] = &[(Self::Adjacent, "adjacent"), (Self::Halves, "halves")];
}

impl Word for Scoring {
    const WORDS: &[(Self, &str)] = &[(Self::Softmax, "softmax"), (Self::Sigmoid, "sigmoid")];
}
