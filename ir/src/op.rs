//! The ops. Tracers emit the plain ones; fusion leaves only those for which [`Op::is_lowered`] holds.

use crate::{CacheType, Encoding};

/// Each variant's comment starts with its operands. `vector` is a one-row `Weight`, used with no `Dequant`.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// The id of the token at each position.
    Token,
    /// A tensor of the model file, named by its node.
    Weight { encoding: Encoding, rows: usize, columns: usize },
    /// (x): appends x to this node's own cache.
    Store(CacheType),
    /// (queries, key cache, value cache)
    Attention(Attention),
    /// (x, taps): `silu` of a causal convolution of each channel. Taps has a row per channel, the current token last.
    ConvSilu,
    /// (q, k and v heads joined; alpha; beta; vector `a`; vector `dt_bias`): the gated delta rule, with its state.
    DeltaRule(DeltaRule),

    /// (weight): the same matrix as f32.
    Dequant,
    /// (token, dequantised table)
    Gather,
    /// (x, dequantised matrix): one output for each row of the matrix.
    MatMul,
    /// (x, plane or vector)
    Add,
    /// (x, plane)
    Mul,
    /// (x)
    Silu,
    /// (x)
    Sigmoid,
    /// (x, vector): normalises each run of values as long as the vector, then multiplies by it.
    RmsNorm { epsilon: f32 },
    /// (x, and the vector of frequency divisors if `divided`)
    Rope { head_dim: usize, rope: Rope },
    /// (x): one half of each run of `2 * head_dim` values.
    Split { head_dim: usize, part: Part },

    /// (token, weight): a row of a table that stays packed.
    PackedGather,
    /// (x, weight, optional plane or vector to add). x is quantised for block weights and a plane for dense ones.
    Product,
    /// (the operands of `kind`): a plane, or integers if `quantise` is set.
    Rowwise { kind: Rowwise, quantise: Option<Precision> },
    /// (x, the norm's vector if any, the divisors if any)
    Heads(Heads),
}

/// How activations meet quantised weights. Both have one f32 unit for each 256 values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Precision {
    /// The unit is max/1016. Each 16 values share the least shift s in 0..=3 with which they fit ±127·2^s units.
    #[default]
    Balanced,
    /// The unit is max/16256, and a value is any whole number of units.
    Exact,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rowwise {
    /// (x)
    Copy,
    /// (x, vector as long as x)
    RmsNorm { epsilon: f32 },
    /// (gate, x): `silu(gate) * x`
    SiluGate,
    /// (gate, x): `sigmoid(gate) * x`
    SigmoidGate,
    /// (x, plane or vector)
    Add,
}

/// What happens to each head, in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub head_dim: usize,
    pub split: Option<Part>,
    /// The epsilon of an RMS norm over the head.
    pub norm: Option<f32>,
    pub rope: Option<Rope>,
    pub store: Option<CacheType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    First,
    Second,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// How many leading values of a head turn.
    pub rotary: usize,
    pub pairing: Pairing,
    pub base: f32,
    /// Each frequency is divided by an entry of a vector, as in Llama 3.
    pub divided: bool,
    pub scaling: RopeScaling,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// (2i, 2i + 1)
    Adjacent,
    /// (i, i + rotary/2)
    Halves,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f32,
    },
    /// `magnitude` multiplies both the cosine and the sine.
    Yarn {
        factor: f32,
        original_context: usize,
        beta_fast: f32,
        beta_slow: f32,
        magnitude: f32,
    },
}

/// Causal softmax attention. Query head n uses KV head `n / (heads / kv_heads)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    /// How many positions a query sees, its own included.
    pub window: Option<usize>,
}

/// Value head n uses key head `n % key_heads`. q and k are divided by `max(length, epsilon)`, q also by √head_dim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRule {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_dim: usize,
    pub epsilon: f32,
}

impl Heads {
    /// No step at all.
    pub fn identity(head_dim: usize) -> Heads {
        Heads { head_dim, split: None, norm: None, rope: None, store: None }
    }
}

impl Op {
    /// The op's word in the text form.
    pub fn mnemonic(&self) -> &'static str {
        match self {
            Op::Token => "token",
            Op::Weight { .. } => "weight",
            Op::Store(_) => "store",
            Op::Attention(_) => "attention",
            Op::ConvSilu => "conv_silu",
            Op::DeltaRule(_) => "delta_rule",
            Op::Dequant => "dequant",
            Op::Gather => "gather",
            Op::MatMul => "matmul",
            Op::Add => "add",
            Op::Mul => "mul",
            Op::Silu => "silu",
            Op::Sigmoid => "sigmoid",
            Op::RmsNorm { .. } => "rms_norm",
            Op::Rope { .. } => "rope",
            Op::Split { .. } => "split",
            Op::PackedGather => "packed_gather",
            Op::Product => "product",
            Op::Rowwise { .. } => "rowwise",
            Op::Heads(_) => "heads",
        }
    }

    /// Whether the op may remain after fusion.
    pub fn is_lowered(&self) -> bool {
        matches!(
            self,
            Op::Token
                | Op::Weight { .. }
                | Op::Attention(_)
                | Op::ConvSilu
                | Op::DeltaRule(_)
                | Op::PackedGather
                | Op::Product
                | Op::Rowwise { .. }
                | Op::Heads(_)
        )
    }
}
