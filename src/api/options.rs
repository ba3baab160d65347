use std::path::PathBuf;

use vttc_codegen_tt as codegen;
use vttc_ir::CacheType;

/// The options of `vttc compile`, with the same defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompileOptions {
    /// The card to compile for.
    pub target: Target,
    /// The chips that share the model: 1, 2 or 4.
    pub chips: u32,
    /// Positions for each sequence.
    pub context: Context,
    /// Sequences that can run at once, from 1 to 64.
    pub batch: u32,
    /// Positions in the KV pool that all sequences share. `None` is a whole context for each.
    pub pool: Option<u32>,
    /// Where speculative decoding gets its drafts.
    pub draft: Draft,
    /// The most drafts of a round, from 1 to 7. `None` is 3, or 7 with [`Draft::Lookup`].
    pub drafts: Option<u32>,
    /// Cores to use, from 1 to 120.
    pub cores: u32,
    /// How the KV cache is stored. `None` is integers for the matrix unit, or f16 if all weights are F32, or f32 with
    /// [`Precision::Exact`].
    pub kv: Option<KvType>,
    /// How finely activations are kept.
    pub precision: Precision,
    /// Whether to use the minus-zero codes of BFP4 and BFP2. Doing without is slower, and gives the same bits.
    pub minus_zero: bool,
}

/// A Blackhole card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// With eight DRAM banks.
    P150,
    /// With seven.
    P100,
}

/// How many positions each sequence gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Context {
    /// 4096, or the model's limit if that is smaller.
    Default,
    /// The most that fit, up to the model's limit.
    Largest,
    /// Exactly this many.
    Positions(u32),
}

/// Where guesses of the next tokens come from. They change the speed, and never the answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// [`Draft::Mtp`] if that block is whole, supported, and fits at the context found without it; otherwise none.
    Auto,
    /// No drafts.
    None,
    /// The model's own draft (MTP) block.
    Mtp,
    /// What followed the latest tokens earlier in the sequence.
    Lookup,
    /// A small model with the same tokenizer.
    Model(PathBuf),
}

/// How the KV cache is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
    /// Eight bits, with a scale for each 32 values.
    Q8_0,
}

/// How finely activations are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// The matrix unit gets 8-bit activations.
    Balanced,
    /// It gets 15-bit ones, and every plane stays in f32.
    Exact,
}

impl Default for CompileOptions {
    fn default() -> CompileOptions {
        CompileOptions {
            target: Target::P150,
            chips: 1,
            context: Context::Default,
            batch: 1,
            pool: None,
            draft: Draft::Auto,
            drafts: None,
            cores: vttc_plan::Target::CORES,
            kv: None,
            precision: Precision::Balanced,
            minus_zero: true,
        }
    }
}

impl CompileOptions {
    /// Without drafts, which depend on the model.
    pub(crate) fn for_compiler(&self) -> codegen::Options {
        codegen::Options {
            target: match self.target {
                Target::P150 => vttc_plan::Target::P150,
                Target::P100 => vttc_plan::Target::P100,
            },
            context: match self.context {
                Context::Default => codegen::Context::Default,
                Context::Largest => codegen::Context::Largest,
                Context::Positions(positions) => codegen::Context::Positions(positions),
            },
            chips: self.chips,
            slots: self.batch,
            pool: self.pool.map_or(codegen::Pool::Whole, codegen::Pool::Positions),
            drafts: 0,
            cores: self.cores,
            cache: self.kv.map(|kv| match kv {
                KvType::F32 => CacheType::F32,
                KvType::F16 => CacheType::F16,
                KvType::Bf16 => CacheType::Bf16,
                KvType::Q8_0 => CacheType::Q8_0,
            }),
            precision: match self.precision {
                Precision::Balanced => vttc_ir::Precision::Balanced,
                Precision::Exact => vttc_ir::Precision::Exact,
            },
            safe_codes: !self.minus_zero,
        }
    }
}
