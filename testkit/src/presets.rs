//! The models for which llama.cpp's answers are kept. Changing one means remaking its answers.

use std::sync::Arc;

use vttc_ir::Encoding::{self, *};

use crate::{Architecture, Config, DeltaNet, Experts, Family, Gemma4, Latent, Mamba, Scaling, Tokenizer};

const NARROW_BLOCKS: [Encoding; 7] = [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, MXFP4];
const WIDE_BLOCKS: [Encoding; 11] = [Q4_K, Q6_K, Q5_K, Q3_K, Q2_K, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS];

impl Config {
    /// - `llama-f32`, `llama3-f32`, `qwen2-f32`, `qwen3-f32` and `qwen35-f32`, and each as `…-q4_k_m`
    /// - `mixtral-f32`, `qwen3moe-q4_k_m` and `qwen35moe-q4_k_m`: mixtures of experts
    /// - `all-types`: 18 block types, F16, BF16 and F32
    /// - `columns-576`: the types with blocks of 32, in rows that end in a partial tile
    /// - `linear` and `yarn`: scaled RoPE
    /// - one or two of each [`Family`], named likewise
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
        presets.extend(families());
        presets.extend(mixtures());
        presets
    }

    /// One of [`Config::presets`], by name.
    pub fn preset(name: &str) -> Config {
        Config::presets().into_iter().find(|preset| preset.name == name).unwrap_or_else(|| panic!("no preset {name}"))
    }
}

fn mixtures() -> Vec<Config> {
    let with =
        |name: &str, experts, model| Config { name: name.into(), experts: Some(experts), feed_forward: 256, ..model };
    let quantised = |model| Config { encoding: Arc::new(q4_k_m), blocks: 2, ..model };
    let gated_shared = Experts { shared: Some(512), joined: true, ..Experts::new(3, 8) };
    vec![
        with("mixtral-f32", Experts::new(2, 4), llama()),
        with("qwen3moe-q4_k_m", Experts::new(3, 8), quantised(qwen3())),
        with("qwen35moe-q4_k_m", gated_shared, quantised(qwen35())),
    ]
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

/// Their windows and their RoPE's first contexts are so short that a few tokens outgrow them.
fn families() -> Vec<Config> {
    let of = |family, name: &str, seed| Config {
        name: name.into(),
        seed,
        architecture: Architecture::Family(family),
        feed_forward: 256,
        ..llama()
    };
    let gemma =
        |family, name, seed| Config { window: Some(8), rope_base: 1e6, epsilon: 1e-6, ..of(family, name, seed) };
    let sizes = Gemma4 {
        period: 2,
        dense_width: None,
        window_head_dim: 128,
        window_kv_heads: 2,
        own_embedding: 0,
        sharing_blocks: 0,
    };
    let gemma4 = |sizes, name, seed| Config {
        heads: 2,
        kv_heads: 1,
        tokenizer: Tokenizer::Characters,
        tied: true,
        ..gemma(Family::Gemma4(sizes), name, seed)
    };
    let sharing = Gemma4 { window_head_dim: 64, own_embedding: 64, sharing_blocks: 2, ..sizes };
    let mixture = |family, name, seed, pre| Config {
        hidden: 96,
        feed_forward: 64,
        experts: Some(Experts::new(3, 8)),
        tokenizer: Tokenizer::BytePairs(pre),
        ..of(family, name, seed)
    };
    // GLM-4.7-Flash's sizes, and with YaRN smaller ones.
    let flash = Latent { query_rank: 256, rank: 512, turning: 64, value_dim: 256, dense_width: None };
    let small = Latent { query_rank: 64, rank: 96, turning: 32, value_dim: 32, dense_width: None };
    let mamba = Mamba { heads: 4, head_dim: 64, groups: 2, state_dim: 32, pattern: "ME*" };
    let short_yarn = Scaling::Yarn { factor: 16.0, original_context: 8 };
    vec![
        Config { blocks: 1, tied: true, ..mixture(Family::Granite, "granitemoe-f32", 17, "refact") },
        Config {
            hidden: 96,
            feed_forward: 64,
            head_dim: 128,
            experts: Some(Experts { joined: true, ..Experts::new(3, 8) }),
            ..gemma4(sizes, "gemma4-moe-f32", 24)
        },
        Config {
            experts: Some(Experts { biased: true, ..Experts::new(2, 8) }),
            window: Some(8),
            scaling: short_yarn,
            ..mixture(Family::GptOss, "gpt-oss-f32", 19, "gpt-4o")
        },
        mixture(Family::Glm4Moe, "glm4moe-f32", 20, "glm4"),
        Config {
            hidden: 256,
            feed_forward: 256,
            heads: 3,
            kv_heads: 1,
            head_dim: 256,
            encoding: Arc::new(|name, place| if name.contains("attn_k_b") { Q8_0 } else { q4_k_m(name, place) }),
            ..mixture(Family::DeepSeek2(flash), "deepseek2-q4_k_m", 21, "glm4")
        },
        Config {
            kv_heads: 1,
            scaling: short_yarn,
            ..mixture(Family::DeepSeek2(small), "deepseek2-f32", 22, "deepseek-llm")
        },
        Config { blocks: 4, ..mixture(Family::Nemotron(mamba), "nemotron-f32", 23, "tekken") },
        Config { tokenizer: Tokenizer::BytePairs("refact"), ..of(Family::Granite, "granite-f32", 11) },
        Config {
            blocks: 6,
            hidden: 64,
            feed_forward: 64,
            heads: 2,
            kv_heads: 1,
            head_dim: 32,
            scaling: Scaling::Linear { factor: 8.0 },
            ..gemma(Family::Gemma3, "gemma3-f32", 12)
        },
        Config { head_dim: 512, encoding: Arc::new(q4_k_m), ..gemma4(sizes, "gemma4-q4_k_m", 13) },
        Config { blocks: 4, hidden: 96, feed_forward: 96, head_dim: 128, ..gemma4(sharing, "gemma4-e-f32", 14) },
        Config {
            blocks: 1,
            tokenizer: Tokenizer::BytePairs("tekken"),
            scaling: short_yarn,
            ..of(Family::Mistral3, "mistral3-f32", 15)
        },
        // A name with `phi3` in it would change how text is split.
        Config { blocks: 1, tokenizer: Tokenizer::BytePairs("gpt-4o"), ..of(Family::Phi3, "phi4-f32", 16) },
    ]
}
