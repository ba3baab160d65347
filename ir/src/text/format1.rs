//! Words that only the graphs in plans of format 1 use. They are read as today's ops, and never printed.

use crate::elementwise::{Function, X, Y};
use crate::{Expression, Slice};

/// A plain op that is now an elementwise one.
pub fn op(mnemonic: &str) -> Option<Expression> {
    Some(match mnemonic {
        "add" => X + Y,
        "mul" => X * Y,
        "silu" => X.then(Function::Silu),
        "sigmoid" => X.sigmoid(),
        _ => return None,
    })
}

pub fn rowwise_kind(kind: &str) -> Option<Expression> {
    Some(match kind {
        "copy" => X,
        "add" => X + Y,
        "silu_gate" => X.then(Function::Silu) * Y,
        "sigmoid_gate" => X.sigmoid() * Y,
        _ => return None,
    })
}

/// The `part` of the op `split`, or the `split` of the op `heads`.
pub fn split(part: &str, head_dim: usize) -> Option<Slice> {
    ["first", "second"].iter().position(|known| *known == part).map(|which| Slice::of_pairs(which, head_dim))
}
