//! Seeded random models and options. The planner places them, and the checker, which shares no logic with it, judges.

use std::sync::Arc;

use vttc_codegen_tt::{Context, Memory, Options};
use vttc_ir::Encoding::{self, *};
use vttc_ir::{CacheType, Precision};
use vttc_plan::Target;
use vttc_testkit::{Architecture, Config, DeltaNet, Random};

fn pick<T: Copy>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len())]
}

fn model(random: &mut Random) -> Config {
    let key_heads = pick(random, &[1, 2]);
    let delta = DeltaNet {
        key_heads,
        value_heads: key_heads * pick(random, &[4, 8]),
        head_dim: 64,
        attention_interval: 2 + random.below(2),
        draft_blocks: 0,
    };
    let architectures = [Architecture::Llama, Architecture::Qwen2, Architecture::Qwen3, Architecture::Qwen35(delta)];
    let architecture = pick(random, &architectures);
    let is_hybrid = matches!(architecture, Architecture::Qwen35(_));
    // Blocks of 256 weights need rows that are multiples of that.
    let (step, encodings): (usize, &[Encoding]) = match random.below(2) {
        0 => (256, &[Q4_K, Q5_K, Q6_K, Q3_K, Q2_K, IQ2_S, IQ3_XXS, IQ4_XS, Q8_0, F16]),
        _ => (32, &[Q8_0, Q4_0, Q5_1, IQ4_NL, MXFP4, F16, BF16, F32]),
    };
    let head_dim = pick(random, if is_hybrid { &[128, 256] } else { &[32, 64, 96, 128] });
    let kv_heads = 1 + random.below(3);
    let group = (1 + random.below(3)..).find(|group| (group * kv_heads * head_dim).is_multiple_of(step)).unwrap();
    let mix: Vec<Encoding> = (0..1 + random.below(3)).map(|_| pick(random, encodings)).collect();
    Config {
        architecture,
        blocks: 1 + random.below(4),
        hidden: step * (1 + random.below(512 / step)),
        feed_forward: step * (1 + random.below(1024 / step)),
        heads: group * kv_heads,
        kv_heads,
        head_dim,
        vocabulary: 300 + random.below(500),
        window: (!is_hybrid && architecture == Architecture::Llama && random.below(2) == 0).then_some(40),
        tied: random.below(2) == 0,
        encoding: Arc::new(move |_, place| mix[place % mix.len()]),
        ..Config::preset("qwen3-f32")
    }
}

fn options(random: &mut Random) -> Options {
    let caches = [None, Some(CacheType::F32), Some(CacheType::Bf16), Some(CacheType::Q8_0)];
    let (few, any) = (1 + random.below(8), 1 + random.below(Target::CORES as usize));
    let positions = 1 << random.below(15);
    Options {
        target: pick(random, &[Target::P150, Target::P100]),
        context: Context::Positions((positions + random.below(positions)) as u32),
        slots: pick(random, &[1, 1, 2, 5, 8, 64]),
        cores: pick(random, &[few as u32, any as u32, Target::CORES]),
        cache: pick(random, &caches),
        precision: pick(random, &[Precision::Balanced, Precision::Exact]),
        safe_codes: random.below(4) == 0,
        ..Options::default()
    }
}

#[test]
fn a_plan_passes_the_checker_exactly_if_the_planner_says_that_it_fits() {
    const CASES: u64 = 48;
    let mut fitting = 0;
    for seed in 0..CASES {
        let random = &mut Random::new(seed);
        let (config, options) = (model(random), options(random));
        let (_, compiled) = crate::compile(&config.gguf(), &options);
        let compiled = compiled.unwrap_or_else(|error| panic!("seed {seed}, {options:?}: {error}"));
        let (memory, verdict) =
            (&compiled.notes.memory, vttc_plan::violations(&compiled.sections, Some(compiled.data_bytes())));
        assert_eq!(memory.fits(), verdict.is_ok(), "seed {seed}, {options:?}: {memory:?}, {verdict:?}");
        for (bytes, bound) in
            [(memory.dram_workspace, memory.dram_lower_bound), (memory.l1_workspace, memory.l1_lower_bound)]
        {
            assert!(bound <= bytes, "seed {seed}: {memory:?}");
        }
        fitting += u64::from(memory.fits());
    }
    assert!(2 * fitting > CASES, "only {fitting} fit");
}

fn rows_of(config: &Config, options: &Options) -> (u32, Memory) {
    let compiled = crate::compile(&config.gguf(), options).1.unwrap();
    (compiled.sections.manifest.traces[2].rows, compiled.notes.memory)
}

/// Each row of a step has its share of every core's copy of the activations.
#[test]
fn a_model_that_crowds_l1_gets_fewer_rows() {
    let narrow =
        Config { hidden: 32, feed_forward: 32, heads: 1, kv_heads: 1, head_dim: 32, ..Config::preset("llama-f32") };
    let narrow = narrow.with_encoding(Q4_0);
    let wide = |feed_forward| rows_of(&Config { blocks: 1, feed_forward, ..narrow.clone() }, &Options::default());
    for (feed_forward, expected) in [(16384, 32), (32768, 16), (49152, 8)] {
        let (rows, memory) = wide(feed_forward);
        assert_eq!((rows, memory.fits()), (expected, true), "{feed_forward}");
    }

    let deep = |blocks| rows_of(&Config { blocks, ..narrow.clone() }, &Options::default());
    let (rows, memory) = deep(400);
    assert!(rows == 32 && memory.fits(), "more layers take no more L1: {rows} rows, {memory:?}");
}
