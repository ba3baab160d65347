//! Models of the sizes that people run fit a card, however their weight types are mixed. Only their headers exist.

use std::sync::Arc;

use vttc_codegen_tt::Options;
use vttc_ir::Encoding::{self, *};
use vttc_ir::{CacheType, Precision};
use vttc_testkit::{Architecture, Config, DeltaNet, Random};

const TYPES: [Encoding; 12] = [Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_0, IQ2_XXS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_XS, IQ4_NL];

fn mixed(config: Config, seed: u64) -> Config {
    let encoding = move |_: &str, place: usize| TYPES[Random::new(seed << 32 | place as u64).below(TYPES.len())];
    Config { encoding: Arc::new(encoding), ..config }
}

fn shape(architecture: Architecture, sizes: [usize; 7]) -> Config {
    let [blocks, hidden, feed_forward, heads, kv_heads, head_dim, vocabulary] = sizes;
    let base = Config::preset("qwen35-q4_k_m");
    Config { architecture, blocks, hidden, feed_forward, heads, kv_heads, head_dim, vocabulary, ..base }
}

fn hybrid(value_heads: usize) -> Architecture {
    Architecture::Qwen35(DeltaNet { key_heads: 16, value_heads, head_dim: 128, attention_interval: 4, draft_blocks: 0 })
}

fn assert_fits(config: Config) {
    let file = tempfile::NamedTempFile::new().unwrap();
    config.write_header_only(file.path()).unwrap();
    let (model, default) = (vttc_frontend::open(file.path()).unwrap(), Options::default());
    for options in [
        default,
        Options { slots: 8, ..default },
        Options { cache: Some(CacheType::Q8_0), ..default },
        Options { safe_codes: true, ..default },
        Options { precision: Precision::Exact, ..default },
    ] {
        let memory = crate::compile_model(&model, &options).unwrap().notes.memory;
        assert!(memory.fits(), "{options:?}: {memory:?}");
    }
}

#[test]
fn a_hybrid_of_9b() {
    assert_fits(mixed(shape(hybrid(32), [32, 4096, 12288, 16, 4, 256, 248_320]), 1));
}

#[test]
fn a_14b() {
    assert_fits(mixed(shape(Architecture::Qwen3, [40, 5120, 17408, 40, 8, 128, 151_936]), 2));
}

#[test]
fn a_24b_with_a_feed_forward_width_of_32768() {
    let config = shape(Architecture::Llama, [40, 5120, 32768, 32, 8, 128, 131_072]);
    assert_fits(config.clone());
    assert_fits(mixed(config, 3));
}

#[test]
fn a_hybrid_of_27b() {
    assert_fits(mixed(shape(hybrid(48), [64, 5120, 17408, 24, 4, 256, 248_320]), 4));
}

#[test]
fn a_32b() {
    assert_fits(mixed(shape(Architecture::Qwen2, [64, 5120, 27648, 40, 8, 128, 152_064]), 5));
}

#[test]
fn the_code_in_l1_stays_small_however_many_layers_there_are() {
    let [few, many] = [64, 640].map(|blocks| {
        let file = tempfile::NamedTempFile::new().unwrap();
        shape(hybrid(48), [blocks, 5120, 17408, 24, 4, 256, 248_320]).write_header_only(file.path()).unwrap();
        let model = vttc_frontend::open(file.path()).unwrap();
        let sections = crate::compile_model(&model, &Options::default()).unwrap().sections;
        sections.manifest.image.l1_bytes(sections.code.len())
    });
    assert!(few <= 160 << 10 && many < few + few / 10, "{few} and {many} bytes");
}
