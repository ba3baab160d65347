//! A small model's description, and the GGUF file that follows from it.

use std::f64::consts::TAU;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use vttc_ir::Encoding;

use crate::vocabulary::Vocabulary;
use crate::{Experts, Family, Filler, Gguf, Tensor, Tokenizer, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Architecture {
    Llama,
    Qwen2,
    Qwen3,
    Qwen35(DeltaNet),
    Family(Family),
}

impl Architecture {
    pub fn name(self) -> &'static str {
        match self {
            Architecture::Llama => "llama",
            Architecture::Qwen2 => "qwen2",
            Architecture::Qwen3 => "qwen3",
            Architecture::Qwen35(_) => "qwen35",
            Architecture::Family(family) => family.name(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_dim: usize,
    /// Every block with this period has attention instead.
    pub attention_interval: usize,
    /// Draft (MTP) blocks, after the model's own.
    pub draft_blocks: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    None,
    Linear { factor: f32 },
    Yarn { factor: f32, original_context: usize },
    Llama3 { factor: f32, original_context: usize },
}

type EncodingChooser = Arc<dyn Fn(&str, usize) -> Encoding + Send + Sync>;

/// Start from [`Config::preset`] and change what matters.
#[derive(Clone)]
pub struct Config {
    pub name: String,
    pub seed: u64,
    pub architecture: Architecture,
    pub blocks: usize,
    pub hidden: usize,
    pub feed_forward: usize,
    pub experts: Option<Experts>,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocabulary: usize,
    pub tokenizer: Tokenizer,
    pub context: usize,
    pub epsilon: f32,
    pub rope_base: f32,
    pub scaling: Scaling,
    pub window: Option<usize>,
    pub tied: bool,
    /// A matrix's encoding, from its name and its place among the matrices. Vectors, taps, routers and biases are F32.
    pub encoding: EncodingChooser,
}

pub(crate) const CONV_TAPS: usize = 4;

impl Config {
    /// The same model with every matrix in one encoding.
    pub fn with_encoding(self, encoding: Encoding) -> Config {
        Config { encoding: Arc::new(move |_, _| encoding), ..self }
    }

    pub fn gguf(&self) -> Gguf {
        let filler = Filler { seed: self.seed, blocks: self.blocks };
        self.gguf_with(&|tensor| self.family_data(tensor).unwrap_or_else(|| filler.data(tensor)))
    }

    /// A file whose weights are a hole, so that a model of any size costs only its header.
    pub fn write_header_only(&self, path: &Path) -> io::Result<()> {
        let gguf = self.gguf_with(&|_| Vec::new());
        let size = |tensor: &Tensor| tensor.encoding().row_bytes(tensor.shape.iter().product());
        let header = gguf.header(size);
        let data: usize = gguf.tensors.iter().map(|tensor| size(tensor).next_multiple_of(gguf.alignment())).sum();
        let mut file = File::create(path)?;
        file.write_all(&header)?;
        file.set_len((header.len() + data) as u64)
    }

    fn gguf_with(&self, data: &dyn Fn(&Tensor) -> Vec<u8>) -> Gguf {
        let mut gguf = Gguf::default();
        let is_own_architecture = self.experts.is_some()
            && self.architecture != Architecture::Llama
            && self.family().is_none_or(|it| it == Family::Granite);
        let architecture = format!("{}{}", self.architecture.name(), if is_own_architecture { "moe" } else { "" });
        gguf.set("general.architecture", architecture.as_str());
        gguf.set("general.name", self.name.as_str());
        for (key, value) in self.settings().into_iter().chain(self.family_settings()) {
            gguf.set(&format!("{architecture}.{key}"), value);
        }
        Vocabulary::new(self.tokenizer, self.vocabulary).add_to(&mut gguf);

        let mut matrices = 0..;
        for (name, shape) in self.reshaped(self.shapes()) {
            let stays_f32 =
                ["conv1d", "ffn_gate_inp", ".bias", "norm"].iter().any(|part| name.contains(part)) || shape[0] == 1;
            let place = if shape.len() > 1 && !stays_f32 { matrices.next() } else { None };
            let tensor = Tensor::new(&name, &shape, place.map_or(Encoding::F32, |place| (self.encoding)(&name, place)));
            gguf.tensors.push(Tensor { data: data(&tensor), ..tensor });
        }
        if let Scaling::Llama3 { factor, original_context } = self.scaling {
            let divisors = self.llama3_divisors(factor.into(), original_context as f64);
            gguf.tensors.push(Tensor::f32("rope_freqs.weight", &[divisors.len()], &divisors));
        }
        gguf
    }

    fn delta_net(&self) -> Option<DeltaNet> {
        if let Architecture::Qwen35(delta) = self.architecture { Some(delta) } else { None }
    }

    pub(crate) fn all_blocks(&self) -> usize {
        self.blocks + self.delta_net().map_or(0, |delta| delta.draft_blocks)
    }

    fn settings(&self) -> Vec<(&'static str, Value)> {
        let mut keys: Vec<(_, Value)> = vec![
            ("block_count", self.all_blocks().into()),
            ("context_length", self.context.into()),
            ("embedding_length", self.hidden.into()),
            ("feed_forward_length", self.feed_forward.into()),
            ("attention.head_count", self.heads.into()),
            ("attention.head_count_kv", self.kv_heads.into()),
            ("attention.layer_norm_rms_epsilon", self.epsilon.into()),
            ("rope.freq_base", self.rope_base.into()),
        ];
        if self.heads * self.head_dim != self.hidden {
            keys.extend(["attention.key_length", "attention.value_length"].map(|key| (key, self.head_dim.into())));
        }
        keys.extend(self.experts.iter().flat_map(|experts| experts.settings(self.feed_forward)));
        keys.extend(self.window.map(|window| ("attention.sliding_window", window.into())));
        match self.scaling {
            Scaling::None | Scaling::Llama3 { .. } => {}
            Scaling::Linear { factor } => {
                keys.extend([("rope.scaling.type", "linear".into()), ("rope.scaling.factor", factor.into())]);
            }
            Scaling::Yarn { factor, original_context } => keys.extend([
                ("rope.scaling.type", "yarn".into()),
                ("rope.scaling.factor", factor.into()),
                ("rope.scaling.original_context_length", original_context.into()),
            ]),
        }
        if let Some(delta) = self.delta_net() {
            // A quarter of each head turns, as in the published models.
            let pairs = self.head_dim as i32 / 8;
            let sections = [(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0];
            keys.extend([
                ("rope.dimension_count", (self.head_dim / 4).into()),
                ("rope.dimension_sections", Value::array(sections.map(Value::I32))),
                ("ssm.conv_kernel", CONV_TAPS.into()),
                ("ssm.state_size", delta.head_dim.into()),
                ("ssm.group_count", delta.key_heads.into()),
                ("ssm.time_step_rank", delta.value_heads.into()),
                ("ssm.inner_size", (delta.value_heads * delta.head_dim).into()),
                ("full_attention_interval", delta.attention_interval.into()),
                ("nextn_predict_layers", delta.draft_blocks.into()),
            ]);
        }
        keys
    }

    pub(crate) fn shapes(&self) -> Vec<(String, Vec<usize>)> {
        let table = vec![self.hidden, self.vocabulary];
        let mut shapes = vec![("token_embd.weight".into(), table.clone())];
        for block in 0..self.all_blocks() {
            let in_block = self.block_shapes(block).into_iter();
            shapes.extend(in_block.map(|(name, shape)| (format!("blk.{block}.{name}"), shape)));
        }
        shapes.push(("output_norm.weight".into(), vec![self.hidden]));
        shapes.extend((!self.tied).then(|| ("output.weight".into(), table)));
        shapes
    }

    fn block_shapes(&self, block: usize) -> Vec<(&'static str, Vec<usize>)> {
        let Config { hidden, feed_forward, .. } = *self;
        let is_draft = block >= self.blocks;
        let mut shapes = match self.delta_net() {
            Some(delta) if !is_draft && !(block + 1).is_multiple_of(delta.attention_interval) => {
                self.delta_net_shapes(delta)
            }
            _ => self.attention_shapes(),
        };
        shapes.extend([
            ("attn_norm.weight", vec![hidden]),
            (self.delta_net().map_or("ffn_norm.weight", |_| "post_attention_norm.weight"), vec![hidden]),
        ]);
        shapes.extend(match self.experts {
            Some(experts) => experts.shapes(hidden, feed_forward),
            None => vec![
                ("ffn_gate.weight", vec![hidden, feed_forward]),
                ("ffn_up.weight", vec![hidden, feed_forward]),
                ("ffn_down.weight", vec![feed_forward, hidden]),
            ],
        });
        if is_draft {
            shapes.push(("nextn.eh_proj.weight", vec![2 * hidden, hidden]));
            let norms = ["nextn.enorm.weight", "nextn.hnorm.weight", "nextn.shared_head_norm.weight"];
            shapes.extend(norms.map(|name| (name, vec![hidden])));
        }
        shapes
    }

    fn attention_shapes(&self) -> Vec<(&'static str, Vec<usize>)> {
        let (q, kv) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let mut shapes = vec![
            ("attn_q.weight", vec![self.hidden, self.delta_net().map_or(q, |_| 2 * q)]),
            ("attn_k.weight", vec![self.hidden, kv]),
            ("attn_v.weight", vec![self.hidden, kv]),
            ("attn_output.weight", vec![q, self.hidden]),
        ];
        match self.architecture {
            Architecture::Llama | Architecture::Family(_) => {}
            Architecture::Qwen2 => {
                shapes.extend([("attn_q.bias", vec![q]), ("attn_k.bias", vec![kv]), ("attn_v.bias", vec![kv])]);
            }
            Architecture::Qwen3 | Architecture::Qwen35(_) => {
                shapes.extend(["attn_q_norm.weight", "attn_k_norm.weight"].map(|name| (name, vec![self.head_dim])));
            }
        }
        shapes
    }

    fn delta_net_shapes(&self, delta: DeltaNet) -> Vec<(&'static str, Vec<usize>)> {
        let values = delta.value_heads * delta.head_dim;
        let channels = 2 * delta.key_heads * delta.head_dim + values;
        vec![
            ("attn_qkv.weight", vec![self.hidden, channels]),
            ("attn_gate.weight", vec![self.hidden, values]),
            ("ssm_conv1d.weight", vec![CONV_TAPS, channels]),
            ("ssm_alpha.weight", vec![self.hidden, delta.value_heads]),
            ("ssm_beta.weight", vec![self.hidden, delta.value_heads]),
            ("ssm_a", vec![delta.value_heads]),
            ("ssm_dt.bias", vec![delta.value_heads]),
            ("ssm_norm.weight", vec![delta.head_dim]),
            ("ssm_out.weight", vec![values, self.hidden]),
        ]
    }

    /// By wavelength, as Llama 3 defines them, with its low and high frequency factors of 1 and 4.
    fn llama3_divisors(&self, factor: f64, original_context: f64) -> Vec<f32> {
        let divisor = |pair: usize| match TAU * f64::from(self.rope_base).powf(2.0 * pair as f64 / self.head_dim as f64)
        {
            wavelength if wavelength < original_context / 4.0 => 1.0,
            wavelength if wavelength > original_context => factor,
            wavelength => {
                let smooth = (original_context / wavelength - 1.0) / 3.0;
                1.0 / ((1.0 - smooth) / factor + smooth)
            }
        };
        (0..self.head_dim / 2).map(|pair| divisor(pair) as f32).collect()
    }
}
