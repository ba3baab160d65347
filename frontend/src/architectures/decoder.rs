//! The sizes and the parts that all the decoder-only architectures share.

use vttc_ir::elementwise::Function;
use vttc_ir::{Attention, AttentionOptions, Expression, Pairing, Rope};

use super::rope;
use crate::checkpoint::{Checkpoint, Format};
use crate::limits;
use crate::metadata::Value;
use crate::settings::Settings;
use crate::tracer::{Plane, ROPE_DIVISORS, Tracer};

pub struct Decoder<'a> {
    pub settings: &'a Settings<'a>,
    pub format: Format,
    /// Without the draft blocks, which follow them.
    pub blocks: usize,
    pub draft_blocks: usize,
    pub context: usize,
    pub hidden: usize,
    pub head_dim: usize,
    pub epsilon: f32,
    pub vocabulary: usize,
    pub tracer: &'a Tracer<'a>,
}

const HEADS: &str = "attention.head_count";
const KV_HEADS: &str = "attention.head_count_kv";
/// Some files of Nemotron have only the second.
const EPSILONS: [&str; 2] = ["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"];
/// By the names that GGUF's `hidden_activation` and a checkpoint's `hidden_act` give them.
const ACTIVATIONS: &[(&str, Function)] = &[
    ("silu", Function::Silu),
    ("swish", Function::Silu),
    ("swiglu", Function::Silu),
    ("gelu_pytorch_tanh", Function::GeluTanh),
    ("gelu_new", Function::GeluTanh),
    ("geglu", Function::GeluTanh),
];

impl<'a> Decoder<'a> {
    pub fn new(checkpoint: &Checkpoint, settings: &'a Settings<'a>, tracer: &'a Tracer<'a>) -> Decoder<'a> {
        let all_blocks = settings.count("block_count", limits::BLOCKS);
        let draft_blocks = settings.integer("nextn_predict_layers", 0..=all_blocks - 1).unwrap_or(0);
        let hidden = settings.count("embedding_length", limits::WIDTH);
        let head_dim = settings
            .integer("attention.key_length", 1..=limits::HEAD_DIM)
            .unwrap_or_else(|| hidden / settings.count_at(HEADS, 0, limits::HEADS));
        if settings.problems().is_empty() && !(2..=limits::HEAD_DIM).contains(&head_dim) {
            settings.refuse(HEADS, format_args!("heads of {head_dim} values are outside 2 to {}", limits::HEAD_DIM));
        }
        let has_epsilon = |key: &&str| settings.get(key).is_some();
        let epsilon = EPSILONS.into_iter().find(has_epsilon).unwrap_or(EPSILONS[0]);
        settings.require(epsilon);
        Decoder {
            settings,
            format: checkpoint.format,
            blocks: all_blocks - draft_blocks,
            draft_blocks,
            context: settings.count("context_length", limits::CONTEXT),
            hidden,
            head_dim: head_dim.clamp(2, limits::HEAD_DIM),
            epsilon: settings.positive(epsilon).unwrap_or(1.0),
            vocabulary: checkpoint.vocabulary_size,
            tracer,
        }
    }

    /// The embedding, `block` for each block, the last norm and the head.
    pub fn stack(&self, block: impl Fn(Plane<'a>, usize) -> Plane<'a>) -> Plane<'a> {
        self.head(self.embedding().blocks(self.blocks, block), None)
    }

    pub fn embedding(&self) -> Plane<'a> {
        self.tracer.embed("token_embd", self.vocabulary, self.hidden)
    }

    /// The last norm and the logits, with any expression that scales or caps them.
    pub fn head(&self, x: Plane<'a>, finish: Option<Expression>) -> Plane<'a> {
        x.rms_norm("output_norm", self.epsilon).logits(self.vocabulary, finish)
    }

    /// The queries, keys and values.
    pub fn projections(&self, h: Plane<'a>, Attention { heads, kv_heads, head_dim, .. }: Attention) -> [Plane<'a>; 3] {
        let parts = [("attn_q", heads * head_dim), ("attn_k", kv_heads * head_dim), ("attn_v", kv_heads * head_dim)];
        h.may_join("attn_qkv", &parts);
        parts.map(|(name, width)| h.linear(name, width))
    }

    /// The first draft block, which `block` traces but for its two ends.
    pub fn draft_stack(&self, block: impl Fn(Plane<'a>, usize) -> Plane<'a>) -> Plane<'a> {
        let x = self.tracer.enter_draft_block(self.blocks, [self.vocabulary, self.hidden], self.epsilon);
        block(x, self.blocks).draft_logits(self.vocabulary, self.epsilon)
    }

    /// A gated feed-forward network.
    pub fn feed_forward(&self, h: Plane<'a>, block: usize) -> Plane<'a> {
        self.gated(h, block, self.activation())
    }

    pub fn gated(&self, h: Plane<'a>, block: usize, activation: Function) -> Plane<'a> {
        let width = self.settings.count_at("feed_forward_length", block, limits::WIDTH);
        let (gate, up) = (h.linear("ffn_gate", width), h.linear("ffn_up", width));
        gate.apply(activation).times(up, "ffn_gated").linear("ffn_down", self.hidden)
    }

    pub fn activation(&self) -> Function {
        self.activation_or(Function::Silu)
    }

    pub fn activation_or(&self, usual: Function) -> Function {
        const KEY: &str = "hidden_activation";
        let Some(name) = self.settings.text(KEY) else { return usual };
        let known = ACTIVATIONS.iter().find(|(known, _)| *known == name).map(|&(_, function)| function);
        known.unwrap_or_else(|| {
            let names: Vec<&str> = ACTIVATIONS.iter().map(|&(name, _)| name).collect();
            self.settings.refuse(KEY, format_args!("the supported activations are {}", names.join(", ")));
            usual
        })
    }

    /// Conversion to GGUF reorders the rows of Llama's q and k, so that the values which turn together are neighbours.
    pub fn llama_pairing(&self) -> Pairing {
        if self.format == Format::Gguf { Pairing::Adjacent } else { Pairing::Halves }
    }

    pub fn rope(&self, pairing: Pairing) -> Rope {
        let rope = rope::read(self.settings, self.head_dim, self.context, pairing);
        let has_factors = self.tracer.has("rope_factors_long.weight");
        if has_factors && !self.tracer.has(ROPE_DIVISORS) {
            self.tracer.choose_divisors_later(rope.rotary / 2, rope::original_context(self.settings, self.context));
        }
        if self.settings.text("rope.scaling.type").as_deref() == Some("longrope") && !has_factors {
            self.settings
                .refuse("rope.scaling.type", "the file lacks its `rope_factors_long` and `rope_factors_short`");
        }
        Rope { divided: self.tracer.has(ROPE_DIVISORS), ..rope }
    }

    pub fn attention(&self, block: usize) -> Attention {
        self.attention_with(block, self.head_dim, self.window(block, None))
    }

    pub fn attention_with(&self, block: usize, head_dim: usize, window: Option<usize>) -> Attention {
        let settings = self.settings;
        let heads = settings.count_at(HEADS, block, limits::HEADS);
        let kv_heads = settings.get(KV_HEADS).map_or(heads, |_| settings.count_at(KV_HEADS, block, limits::HEADS));
        if !heads.is_multiple_of(kv_heads) {
            settings.refuse(KV_HEADS, "must divide the number of query heads");
        }
        let window = window.filter(|&window| window < self.context);
        Attention {
            heads,
            kv_heads,
            head_dim,
            options: AttentionOptions { window, ..AttentionOptions::usual(head_dim) },
        }
    }

    /// The pattern is a flag for each block, or a number n, which means that every nth block has no window. `period`
    /// is the architecture's own n, if it has one.
    pub fn window(&self, block: usize, period: Option<usize>) -> Option<usize> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let window = self.settings.integer("attention.sliding_window", 0..=limits::CONTEXT)?;
        let slides = match self.settings.get(PATTERN) {
            Some(Value::Array { .. }) => self.settings.read_at(PATTERN, block, "a flag", |flag| flag.flag())?,
            _ => (self.settings.integer(PATTERN, 0..=limits::BLOCKS).or(period))
                .is_none_or(|n| !(block + 1).is_multiple_of(n)),
        };
        (slides && window > 0).then_some(window)
    }
}
