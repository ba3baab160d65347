//! The shapes of published models, for files that hold no weights. The sizes are from each model's `config.json`.

mod mixes;

use std::collections::BTreeMap;
use std::sync::Arc;

use vttc_ir::Encoding;

use self::mixes::Mix;
use crate::{Architecture, Config, DeltaNet, Experts, Family, Gemma4, Latent, Mamba, Scaling};

impl Config {
    /// The models behind the manual's figures, each with the weight types of its published file.
    pub fn stand_ins() -> Vec<Config> {
        let llama = |sizes| Config { tied: false, ..sized("llama3-f32", sizes) };
        let qwen3 = |sizes| sized("qwen3-f32", sizes);
        let llama_8b = llama([32, 4096, 14336, 32, 8, 128, 128_256]);
        let qwen_27b = qwen35(48, None, [64, 5120, 17408, 24, 4, 256, 248_320]);
        let qwen_30b = Config { tied: false, ..qwen3([48, 2048, 768, 32, 4, 128, 151_936]) };
        let gemma3 = Config { tied: true, ..sized("gemma3-f32", [62, 5376, 21504, 32, 16, 128, 262_144]) };
        let all: [(&str, Mix, Config); 18] = [
            ("llama3-8b-q4_k_m", mixes::q4_k_m, llama_8b.clone()),
            ("llama3-8b-bf16", |_, _, _| Encoding::BF16, llama_8b),
            ("llama3-70b-q4_k_m", mixes::llama_70b, llama([80, 8192, 28672, 64, 8, 128, 128_256])),
            ("mistral-7b-q4_k_m", mixes::q4_k_m, sized("llama-f32", [32, 4096, 14336, 32, 8, 128, 32768])),
            ("qwen3-0.6b-q8_0", |_, _, _| Encoding::Q8_0, qwen3([28, 1024, 3072, 16, 8, 128, 151_936])),
            ("qwen3-4b-q4_k_m", mixes::q4_k_m, qwen3([36, 2560, 9728, 32, 8, 128, 151_936])),
            ("qwen3-30b-a3b-q4_k_m", mixes::q4_k_m, Config { experts: Some(Experts::new(8, 128)), ..qwen_30b }),
            ("qwen35-27b-q4_k_m", mixes::qwen_dense, qwen_27b.clone()),
            ("qwen35-27b-nano", mixes::nano, qwen_27b),
            ("qwen35-35b-a3b-q4_k_m", mixes::qwen_experts, qwen35(32, Some(256), [40, 2048, 512, 16, 2, 256, 248_320])),
            (
                "qwen35-122b-a10b-q4_k_m",
                mixes::qwen_experts,
                qwen35(64, Some(256), [48, 3072, 1024, 32, 2, 256, 248_320]),
            ),
            ("gpt-oss-20b-mxfp4", mixes::mxfp4, gpt_oss(24, 32)),
            ("gpt-oss-120b-mxfp4", mixes::mxfp4, gpt_oss(36, 128)),
            ("gemma3-27b-q4_k_m", mixes::q4_k_m, Config { window: Some(1024), ..gemma3 }),
            ("gemma4-31b-q4_k_m", mixes::gemma4, gemma4(None, [60, 5376, 21504, 32, 4, 512, 262_144])),
            ("gemma4-26b-a4b-q4_k_m", mixes::gemma4, gemma4(Some(2112), [30, 2816, 704, 16, 2, 512, 262_144])),
            ("glm-4.7-flash-q4_k_m", mixes::q4_k_m, glm_flash()),
            ("nemotron-30b-a3b-q4_k_m", mixes::q4_k_m, nemotron_nano()),
        ];
        all.map(|(name, mix, shape)| quantised(name, mix, shape)).into()
    }
}

fn quantised(name: &str, mix: Mix, shape: Config) -> Config {
    let (model, shapes) = (shape.clone(), BTreeMap::from_iter(shape.reshaped(shape.shapes())));
    let encoding = move |tensor: &str, _| {
        let has_short_rows = !shapes[tensor][0].is_multiple_of(256);
        let tensor = tensor.trim_end_matches(".weight");
        let (block, role) = tensor.strip_prefix("blk.").and_then(|rest| rest.split_once('.')).unwrap_or(("0", tensor));
        match mix(&model, role, block.parse().expect("blocks are numbered")) {
            // As llama-quantize falls back.
            Encoding::Q4_K if has_short_rows => Encoding::Q5_0,
            Encoding::Q6_K if has_short_rows => Encoding::Q8_0,
            encoding => encoding,
        }
    };
    Config { name: name.into(), encoding: Arc::new(encoding), ..shape }
}

/// A preset at another size. With experts, `feed_forward` is the width of each.
fn sized(preset: &str, [blocks, hidden, feed_forward, heads, kv_heads, head_dim, vocabulary]: [usize; 7]) -> Config {
    let base = Config { context: 1 << 17, ..Config::preset(preset) };
    Config { blocks, hidden, feed_forward, heads, kv_heads, head_dim, vocabulary, ..base }
}

fn qwen35(value_heads: usize, experts: Option<usize>, sizes: [usize; 7]) -> Config {
    let delta = DeltaNet { key_heads: 16, value_heads, head_dim: 128, attention_interval: 4, draft_blocks: 1 };
    let base = sized("qwen35-f32", sizes);
    let experts = experts.map(|count| Experts { shared: Some(base.feed_forward), ..Experts::new(8, count) });
    Config { architecture: Architecture::Qwen35(delta), experts, context: 1 << 18, ..base }
}

fn gpt_oss(blocks: usize, experts: usize) -> Config {
    Config {
        experts: Some(Experts { biased: true, ..Experts::new(4, experts) }),
        window: Some(128),
        scaling: Scaling::Yarn { factor: 32.0, original_context: 4096 },
        ..sized("gpt-oss-f32", [blocks, 2880, 2880, 64, 8, 64, 201_088])
    }
}

fn glm_flash() -> Config {
    let latent = Latent { query_rank: 768, rank: 512, turning: 64, value_dim: 256, dense_width: Some(10240) };
    Config {
        architecture: Architecture::Family(Family::DeepSeek2(latent)),
        experts: Some(Experts::new(4, 64)),
        tied: false,
        ..sized("deepseek2-q4_k_m", [47, 2048, 1536, 20, 1, 256, 154_880])
    }
}

fn nemotron_nano() -> Config {
    let pattern = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME";
    let mamba = Mamba { heads: 64, head_dim: 64, groups: 8, state_dim: 128, pattern };
    Config {
        architecture: Architecture::Family(Family::Nemotron(mamba)),
        experts: Some(Experts::new(6, 128)),
        tied: false,
        ..sized("nemotron-f32", [pattern.len(), 2688, 1856, 32, 2, 128, 131_072])
    }
}

/// With a `dense_width` it has experts too.
fn gemma4(dense_width: Option<usize>, sizes: [usize; 7]) -> Config {
    let base = sized("gemma4-q4_k_m", sizes);
    let window_kv_heads = base.heads / 2;
    let gemma =
        Gemma4 { period: 6, dense_width, window_head_dim: 256, window_kv_heads, own_embedding: 0, sharing_blocks: 0 };
    Config {
        architecture: Architecture::Family(Family::Gemma4(gemma)),
        experts: dense_width.map(|_| Experts { joined: true, ..Experts::new(8, 128) }),
        window: Some(1024),
        ..base
    }
}

#[test]
fn the_files_are_as_large_as_the_published_ones_but_for_their_tokenizers() {
    let published = [
        ("qwen35-27b-q4_k_m", 17_106_775_008),
        ("qwen35-27b-nano", 11_240_605_152),
        ("qwen35-35b-a3b-q4_k_m", 22_663_387_424),
        ("gpt-oss-120b-mxfp4", 63_387_346_464),
        ("gemma3-27b-q4_k_m", 16_546_404_992),
        ("gemma4-26b-a4b-q4_k_m", 16_796_015_520),
    ];
    const LARGEST_TOKENIZER: u64 = 16 << 20;
    let (all, file) = (Config::stand_ins(), tempfile::NamedTempFile::new().unwrap());
    for (name, bytes) in published {
        all.iter().find(|it| it.name == name).unwrap().write_header_only(file.path()).unwrap();
        let found = file.path().metadata().unwrap().len();
        assert!(found.abs_diff(bytes) < LARGEST_TOKENIZER, "{name} has {found} bytes");
    }
}
