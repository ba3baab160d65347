//! The ops. Tracers emit the plain ones; fusion leaves only those for which [`Op::is_lowered`] holds.

use crate::{CacheType, ChipOp, Encoding, ExpertOp, Expression};

/// Each variant's comment starts with its operands. `vector` is a one-row `Weight`, used with no `Dequant`.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// The id of the token at each position.
    Token,
    /// A plane that a graph of the module has as its output of this node's name, or [`crate::Graph::PREVIOUS`].
    Input {
        width: usize,
    },
    /// A tensor of the model file, named by its node.
    Weight {
        encoding: Encoding,
        rows: usize,
        columns: usize,
    },
    /// (x): appends x to this node's own cache.
    Store(CacheType),
    Experts(ExpertOp),
    /// (x, y): the values of x, then those of y.
    Concat,
    /// (queries, key cache, value cache, the latent queries if any, the vector of sinks if any)
    Attention(Attention),
    /// (x, taps, optional vector of biases): `silu` of a causal convolution of each channel. Taps has a row per channel, the current token last.
    ConvSilu,
    /// (q, k and v heads joined; alpha; beta; vector `a`; vector `dt_bias`): the gated delta rule, with its state.
    DeltaRule(DeltaRule),
    /// (v heads, B groups and C groups joined; intervals; vectors `a`, `dt_bias` and `d`): Mamba-2, with its state.
    StateSpace(StateSpace),

    /// (weight): the same matrix as f32.
    Dequant,
    /// (token, dequantised table)
    Gather,
    /// (x, dequantised matrix): one output for each row of the matrix.
    MatMul,
    /// (x, and a plane or a vector if the expression has a second operand)
    Elementwise(Expression),
    /// (x, vector): normalises each run of values as long as the vector, then multiplies by it.
    RmsNorm {
        epsilon: f32,
    },
    /// (x, and the vector of frequency divisors if `divided`)
    Rope {
        head_dim: usize,
        rope: Rope,
    },
    /// (x)
    Slice(Slice),

    /// (token, weight): a row of a table that stays packed.
    PackedGather,
    /// (x, weight, optional plane or vector to add). x is quantised for block weights and a plane for dense ones.
    Product,
    /// (the operands of `kind`): a plane, or integers if `quantise` is set.
    Rowwise {
        kind: Rowwise,
        quantise: Option<Precision>,
    },
    /// (x, the norm's vector if any, the divisors if any)
    Heads(Heads),
    /// (as [`Op::DeltaRule`]): the same rule, which a device may round as [`DeltaRule::CHUNK`] describes.
    DeltaChunks(DeltaRule),
    Chips(ChipOp),
}

/// How activations meet quantised weights. All have one f32 unit for each 256 values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Precision {
    /// The unit is max/1016, rounded up to seven bits. It is doubled up to three times, or else raised further, until the
    /// magnitudes of any 64 values add up to at most 3832 units. Each 16 values share the least shift s in 0..=3 with
    /// which they fit ±127·2^s units.
    #[default]
    Balanced,
    /// The unit is max/16256, and a value is any whole number of units.
    Exact,
    /// What F16 and BF16 weights meet in a `balanced` plan. The unit is max/16256, or else the least with which the magnitudes
    /// of any 64 values add up to at most 65,400 units. It is rounded up to seven bits, and a value is any whole number of them.
    Fine,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Rowwise {
    /// (x, vector as long as x)
    RmsNorm { epsilon: f32 },
    /// As [`Op::Elementwise`].
    Elementwise(Expression),
}

/// What happens to each head, in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub head_dim: usize,
    /// Its length is a whole number of heads.
    pub slice: Option<Slice>,
    /// The epsilon of an RMS norm over the head.
    pub norm: Option<f32>,
    pub rope: Option<Rope>,
    pub store: Option<CacheType>,
}

/// Of each run of `stride` values, the `length` from `start` on. A `stride` of the whole row gives one range of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    pub start: usize,
    pub length: usize,
    pub stride: usize,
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
    pub gain: Gain,
}

/// What the values that turn are also multiplied by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gain {
    None,
    Constant(f32),
    /// `1 + rate · ln(1 + ⌊position / period⌋)`
    Stepped {
        rate: f32,
        period: usize,
    },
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
    pub options: AttentionOptions,
}

/// How attention varies between models. Start from [`AttentionOptions::usual`] and name what differs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionOptions {
    /// Multiplies each product of a query and a key.
    pub scale: f32,
    /// How many positions a query sees, its own included.
    pub window: Option<usize>,
    /// Each query head has one more score, its *sink*, which is not scaled and has no value.
    pub sinks: bool,
    /// The values have heads of this size, and also serve as a second part of the keys: each score gains the product
    /// of the value and a *latent query*, before it is scaled.
    pub latent: Option<usize>,
    /// It is one chip's share of an attention with so many heads and KV heads, and adds in that one's order.
    pub share_of: Option<[usize; 2]>,
}

/// Value head n uses key head `n % key_heads`. q and k are divided by `max(length, epsilon)`, q also by √head_dim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRule {
    pub key_heads: usize,
    pub value_heads: usize,
    /// The value heads of one key head are neighbours, as in a checkpoint. Value head n then uses key head
    /// `n / (value_heads / key_heads)`.
    pub grouped: bool,
    pub head_dim: usize,
    pub epsilon: f32,
}

/// Each head has a state S of `head_dim` by `state_dim`, and head n uses group `n / (heads / groups)`. With
/// `Δ = softplus(interval + dt_bias)`, a token makes it `exp(Δ·a)·S + Δ·v·Bᵀ`, and gives `S·C + d·v`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateSpace {
    pub heads: usize,
    pub head_dim: usize,
    pub groups: usize,
    pub state_dim: usize,
}

impl StateSpace {
    /// Of the first operand.
    pub fn joined_width(&self) -> usize {
        self.heads * self.head_dim + 2 * self.groups * self.state_dim
    }
}

impl AttentionOptions {
    /// Scores are divided by √head_dim, and a query sees all positions so far.
    pub fn usual(head_dim: usize) -> AttentionOptions {
        AttentionOptions {
            scale: 1.0 / (head_dim as f32).sqrt(),
            window: None,
            sinks: false,
            latent: None,
            share_of: None,
        }
    }
}

impl Attention {
    /// The size of a head of the values, and of the result.
    pub fn value_dim(&self) -> usize {
        self.options.latent.unwrap_or(self.head_dim)
    }
}

impl DeltaRule {
    /// The positions of a chunk. Within one, the state of its start is read as whole numbers, and so are q and k.
    pub const CHUNK: usize = 16;
    /// Those numbers go up to this, which is also the length of q and of k.
    pub const UNITS: f32 = 1000.0;
    /// A column of the state whose entries are all smaller has the unit of this, 2^-60.
    pub const LEAST_MAXIMUM: f32 = f32::from_bits((127 - 60) << 23);

    /// Whether its sums in chunks are exact, and fit a core.
    pub fn fits_chunks(&self) -> bool {
        matches!(self.head_dim, 64 | 128)
    }

    /// How many neighbouring value heads use one key head.
    pub fn run(&self) -> usize {
        if self.grouped { self.value_heads / self.key_heads } else { 1 }
    }
}

impl Slice {
    /// The first (0) or the second (1) of each two runs of `length` values.
    pub fn of_pairs(which: usize, length: usize) -> Slice {
        Slice { start: which * length, length, stride: length.saturating_mul(2) }
    }
}

impl Heads {
    /// Leaves each head as it is.
    pub fn identity(head_dim: usize) -> Heads {
        Heads { head_dim, slice: None, norm: None, rope: None, store: None }
    }
}

impl Op {
    /// The op's word in the text form.
    pub fn mnemonic(&self) -> &'static str {
        match self {
            Op::Token => "token",
            Op::Input { .. } => "input",
            Op::Weight { .. } => "weight",
            Op::Store(_) => "store",
            Op::Experts(op) => op.mnemonic(),
            Op::Chips(op) => op.mnemonic(),
            Op::Attention(_) => "attention",
            Op::Concat => "concat",
            Op::ConvSilu => "conv_silu",
            Op::DeltaRule(_) => "delta_rule",
            Op::DeltaChunks(_) => "delta_chunks",
            Op::StateSpace(_) => "state_space",
            Op::Dequant => "dequant",
            Op::Gather => "gather",
            Op::MatMul => "matmul",
            Op::Elementwise(_) => "elementwise",
            Op::RmsNorm { .. } => "rms_norm",
            Op::Rope { .. } => "rope",
            Op::Slice(_) => "slice",
            Op::PackedGather => "packed_gather",
            Op::Product => "product",
            Op::Rowwise { .. } => "rowwise",
            Op::Heads(_) => "heads",
        }
    }

    /// Whether it keeps state that each position updates.
    pub fn is_recurrent(&self) -> bool {
        matches!(self, Op::ConvSilu | Op::DeltaRule(_) | Op::DeltaChunks(_) | Op::StateSpace(_))
    }

    /// Whether the op may remain after fusion.
    pub fn is_lowered(&self) -> bool {
        matches!(
            self,
            Op::Token
                | Op::Input { .. }
                | Op::Weight { .. }
                | Op::Experts(_)
                | Op::Chips(_)
                | Op::Attention(_)
                | Op::Concat
                | Op::ConvSilu
                | Op::DeltaRule(_)
                | Op::DeltaChunks(_)
                | Op::StateSpace(_)
                | Op::PackedGather
                | Op::Product
                | Op::Rowwise { .. }
                | Op::Heads(_)
        )
    }
}
