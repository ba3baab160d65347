//! The sizes and the parts that all the decoder-only architectures share.

use vttc_ir::elementwise::Function;
use vttc_ir::{Attention, AttentionOptions, Pairing, Rope};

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
    vocabulary: usize,
    tracer: &'a Tracer<'a>,
}

const HEADS: &str = "attention.head_count";
const KV_HEADS: &str = "attention.head_count_kv";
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
        if settings.integer("attention.value_length", 1..=limits::HEAD_DIM).is_some_and(|length| length != head_dim) {
            settings.refuse("attention.value_length", format_args!("must equal the keys' length, {head_dim}"));
        }
        settings.require("attention.layer_norm_rms_epsilon");
        Decoder {
            settings,
            format: checkpoint.format,
            blocks: all_blocks - draft_blocks,
            draft_blocks,
            context: settings.count("context_length", limits::CONTEXT),
            hidden,
            head_dim: head_dim.clamp(2, limits::HEAD_DIM),
            epsilon: settings.positive("attention.layer_norm_rms_epsilon").unwrap_or(1.0),
            vocabulary: checkpoint.vocabulary_size,
            tracer,
        }
    }

    /// The embedding, `block` for each block, the last norm and the head.
    pub fn stack(&self, block: impl Fn(Plane<'a>, usize) -> Plane<'a>) -> Plane<'a> {
        let x = self.tracer.embed(self.vocabulary, self.hidden).blocks(self.blocks, block);
        x.rms_norm("output_norm", self.epsilon).logits(self.vocabulary)
    }

    /// A gated feed-forward network.
    pub fn feed_forward(&self, h: Plane<'a>, block: usize) -> Plane<'a> {
        let width = self.settings.count_at("feed_forward_length", block, limits::WIDTH);
        let (gate, up) = (h.linear("ffn_gate", width), h.linear("ffn_up", width));
        gate.apply(self.activation()).times(up, "ffn_gated").linear("ffn_down", self.hidden)
    }

    pub fn activation(&self) -> Function {
        const KEY: &str = "hidden_activation";
        let name = self.settings.text(KEY).unwrap_or_else(|| "silu".into());
        let known = ACTIVATIONS.iter().find(|(known, _)| *known == name).map(|&(_, function)| function);
        known.unwrap_or_else(|| {
            let names: Vec<&str> = ACTIVATIONS.iter().map(|&(name, _)| name).collect();
            self.settings.refuse(KEY, format_args!("the supported activations are {}", names.join(", ")));
            Function::Silu
        })
    }

    pub fn rope(&self, pairing: Pairing) -> Rope {
        rope::read(self.settings, self.head_dim, self.context, pairing, self.tracer.has(ROPE_DIVISORS))
    }

    pub fn attention(&self, block: usize) -> Attention {
        let settings = self.settings;
        let heads = settings.count_at(HEADS, block, limits::HEADS);
        let kv_heads = settings.get(KV_HEADS).map_or(heads, |_| settings.count_at(KV_HEADS, block, limits::HEADS));
        if !heads.is_multiple_of(kv_heads) {
            settings.refuse(KV_HEADS, "must divide the number of query heads");
        }
        let options = AttentionOptions { window: self.window(block), ..AttentionOptions::usual(self.head_dim) };
        Attention { heads, kv_heads, head_dim: self.head_dim, options }
    }

    /// The pattern is a flag for each block, or a number n, which means that every nth block has no window.
    fn window(&self, block: usize) -> Option<usize> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let window = self.settings.integer("attention.sliding_window", 0..=limits::CONTEXT)?;
        let slides = match self.settings.get(PATTERN) {
            Some(Value::Array { .. }) => self.settings.read_at(PATTERN, block, "a flag", |flag| flag.flag())?,
            _ => self.settings.integer(PATTERN, 0..=limits::BLOCKS).is_none_or(|n| !(block + 1).is_multiple_of(n)),
        };
        (slides && (1..self.context).contains(&window)).then_some(window)
    }
}
