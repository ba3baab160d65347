//! The models for which llama.cpp's answers are kept. Changing one means remaking its answers.

use std::sync::Arc;

use vttc_ir::Encoding::{self, *};

use crate::{Architecture, Config, DeltaNet, Scaling, Tokenizer};

const NARROW_BLOCKS: [Encoding; 7] = [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, MXFP4];
const WIDE_BLOCKS: [Encoding; 11] = [Q4_K, Q6_K, Q5_K, Q3_K, Q2_K, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS];

impl Config {
    /// - `llama-f32`, `llama3-f32`, `qwen2-f32`, `qwen3-f32` and `qwen35-f32`, and each as `…-q4_k_m`
    /// - `all-types`: 18 block types, F16, BF16 and F32
    /// - `columns-576`: the types with blocks of 32, in rows that end in a partial tile
    /// - `linear` and `yarn`: scaled RoPE
    pub fn presets() -> Vec<Config> {
        let mut presets = Vec::new();
        for model in [llama(), llama3(), qwen2(), qwen3(), qwen35()] {
            presets.push(Config { name: format!("{}-f32", model.name), ..model.clone() });
            presets.push(Config { name: format!("{}-q4_k_m", model.name), encoding: Arc::new(q4_k_m), ..model });
        }
        let all = [&WIDE_BLOCKS[..], &NARROW_BLOCKS, &[F16, BF16, F32]].concat();
        let narrow = Config { blocks: 1, hidden: 576, feed_forward: 576, heads: 9, kv_heads: 3, tied: true, ..llama() };
        let yarn = Scaling::Yarn { factor: 4.0, original_context: 1024 };
        presets.extend([
            Config { name: "all-types".into(), blocks: 3, ..in_turn(llama(), all) },
            Config { name: "columns-576".into(), ..in_turn(narrow, NARROW_BLOCKS.into()) },
            Config { name: "linear".into(), blocks: 1, scaling: Scaling::Linear { factor: 4.0 }, ..llama3() },
            Config { name: "yarn".into(), blocks: 1, scaling: yarn, ..qwen3() },
        ]);
        presets
    }

    /// One of [`Config::presets`], by name.
    pub fn preset(name: &str) -> Config {
        Config::presets().into_iter().find(|preset| preset.name == name).unwrap_or_else(|| panic!("no preset {name}"))
    }
}

fn q4_k_m(name: &str, _place: usize) -> Encoding {
    let sensitive = name == "output.weight" || name.ends_with("attn_v.weight") || name == "blk.0.ffn_down.weight";
    if sensitive { Q6_K } else { Q4_K }
}

fn in_turn(config: Config, encodings: Vec<Encoding>) -> Config {
    Config { encoding: Arc::new(move |_, place| encodings[place % encodings.len()]), ..config }
}

fn llama() -> Config {
    Config {
        name: "llama".into(),
        seed: 1,
        architecture: Architecture::Llama,
        blocks: 2,
        hidden: 256,
        feed_forward: 512,
        experts: None,
        heads: 4,
        kv_heads: 2,
        head_dim: 64,
        vocabulary: 512,
        tokenizer: Tokenizer::SentencePiece,
        context: 4096,
        epsilon: 1e-5,
        rope_base: 1e4,
        scaling: Scaling::None,
        window: None,
        tied: false,
        encoding: Arc::new(|_, _| F32),
    }
}

fn llama3() -> Config {
    Config {
        name: "llama3".into(),
        seed: 2,
        heads: 8,
        head_dim: 32,
        tokenizer: Tokenizer::BytePairs("llama-bpe"),
        rope_base: 5e5,
        // So short that a few tokens show the scaling.
        scaling: Scaling::Llama3 { factor: 8.0, original_context: 64 },
        tied: true,
        ..llama()
    }
}

fn qwen2() -> Config {
    Config {
        name: "qwen2".into(),
        seed: 3,
        architecture: Architecture::Qwen2,
        feed_forward: 768,
        tokenizer: Tokenizer::BytePairs("qwen2"),
        epsilon: 1e-6,
        rope_base: 1e6,
        ..llama()
    }
}

fn qwen3() -> Config {
    let architecture = Architecture::Qwen3;
    Config { name: "qwen3".into(), seed: 4, architecture, feed_forward: 512, head_dim: 128, tied: true, ..qwen2() }
}

fn qwen35() -> Config {
    let delta = DeltaNet { key_heads: 2, value_heads: 8, head_dim: 64, attention_interval: 2, draft_blocks: 1 };
    Config {
        name: "qwen35".into(),
        seed: 5,
        architecture: Architecture::Qwen35(delta),
        blocks: 4,
        tokenizer: Tokenizer::BytePairs("qwen35"),
        rope_base: 1e7,
        tied: false,
        ..qwen3()
    }
}
