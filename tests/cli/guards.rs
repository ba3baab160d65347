//! The traps that other engines fell into on this card.
//!
//! Each guard has `vttc check` vouch for a run on the host, op by op, and then wants the same bits under its own
//! conditions, on the host and on ttsim.

use std::sync::Arc;

use serde_json::Value;
use vttc_ir::Encoding;
use vttc_plan::{BufferId, Kind, Plan};
use vttc_runtime::{Device, Engine, HostOptions, Job};
use vttc_testkit::{Architecture, Config, DeltaNet, Gguf};

use crate::support::{Sandbox, chip};

const NAN: u32 = 0x7FC1_7FC1;

/// One layer, with widths that fill no record.
fn small() -> Config {
    let config = Config::preset("llama-f32").with_encoding(Encoding::Q4_0);
    Config { blocks: 1, hidden: 96, feed_forward: 160, heads: 2, kv_heads: 1, head_dim: 32, ..config }
}

/// A recurrent layer, then one with attention.
fn hybrid() -> Config {
    let delta = DeltaNet { key_heads: 1, value_heads: 3, head_dim: 32, attention_interval: 2, draft_blocks: 0 };
    let config = Config::preset("qwen35-f32").with_encoding(Encoding::Q5_1);
    let architecture = Architecture::Qwen35(delta);
    Config { architecture, blocks: 2, hidden: 96, feed_forward: 96, heads: 2, kv_heads: 1, ..config }
}

/// A run whose every op was inside its bound.
struct Vouched {
    sandbox: Sandbox,
    findings: Value,
    tokens: Vec<u32>,
    prompt: usize,
    logprobs: Vec<f32>,
}

impl Vouched {
    fn new(gguf: &Gguf, options: &str, prompt: &str, check: &str) -> Vouched {
        let sandbox = Sandbox::new();
        gguf.write(&sandbox.path("model.gguf")).unwrap();
        std::fs::write(sandbox.path("prompt.txt"), prompt).unwrap();
        sandbox.ok(&format!("compile model.gguf -o model.plan {options}"));
        let findings =
            sandbox.json(&format!("check model.plan --reference model.gguf --prompts prompt.txt --bisect {check}"));
        let list = |field: &str| findings["runs"][0][field].clone();
        let [prompt, ids]: [Vec<u32>; 2] = ["prompt_ids", "ids"].map(|ids| serde_json::from_value(list(ids)).unwrap());
        let logprobs = serde_json::from_value(list("logprobs")).unwrap();
        Vouched { sandbox, findings, prompt: prompt.len(), tokens: [prompt, ids].concat(), logprobs }
    }

    fn load(&self, simulated: bool) -> Engine {
        let plan = Arc::new(vttc_plan::check(Plan::open(&self.sandbox.path("model.plan")).unwrap()).unwrap());
        let device = match simulated {
            true => Device::Chip(chip()),
            false => Device::Host(HostOptions::default()),
        };
        Engine::load(plan, device, &mut |_| Ok(())).unwrap()
    }

    /// The first `length` tokens as a prompt must be continued with the same `count` tokens and logprobs.
    #[track_caller]
    fn assert_continues(&self, engine: &mut Engine, length: usize, count: usize) {
        let (tokens, _) = engine.generate(&Job::new(self.tokens[..length].to_vec(), count)).unwrap();
        let expected = self.tokens[length..].iter().zip(&self.logprobs[length - self.prompt..]).take(count);
        assert_eq!(
            tokens.iter().map(|token| (token.id, token.logprob)).collect::<Vec<_>>(),
            expected.map(|(&id, &logprob)| (id, logprob)).collect::<Vec<_>>(),
            "after {length} tokens"
        );
    }

    #[track_caller]
    fn assert_repeats(&self, engine: &mut Engine) {
        self.assert_continues(engine, self.prompt, self.logprobs.len());
    }
}

fn edit_vector(gguf: &mut Gguf, name: &str, edit: impl Fn(usize, f32) -> f32) {
    for (index, bytes) in gguf.tensor_mut(name).data.as_chunks_mut().0.iter_mut().enumerate() {
        *bytes = edit(index, f32::from_le_bytes(*bytes)).to_le_bytes();
    }
}

fn every_boundary_is_crossed(simulated: bool) {
    // Blocks of 32 positions into a second page, and blocks of 16. Neither context ends with its block.
    for (head_dim, context) in [(32, 259), (160, 35)] {
        let config = Config { head_dim, ..small() };
        let run = Vouched::new(&config.gguf(), &format!("--cores 7 --ctx {context}"), "a", "-n 999");
        assert_eq!(run.tokens.len(), context + 1);
        assert_eq!(run.findings["bisection"]["positions"], serde_json::json!([0, context - 1]));
        let mut engine = run.load(simulated);
        let lengths = if simulated { vec![15, context - 4] } else { (run.prompt..=context).collect() };
        for length in lengths {
            run.assert_continues(&mut engine, length, if length + 4 < context { 3 } else { 999 });
        }
    }
}

fn the_last_slot_is_filled_to_its_last_position(simulated: bool) {
    let run = Vouched::new(&hybrid().gguf(), "--cores 7 --ctx 12 --batch 3", "a", "-n 999");
    let (mut engine, mut logprobs) = (run.load(simulated), vec![Vec::new(); 3]);
    let lengths = [12, 9, 10];
    let slots = lengths.map(|length| engine.submit(&Job::new(run.tokens[..length].to_vec(), 999)).unwrap());
    while !engine.is_idle() {
        for update in engine.poll().unwrap() {
            logprobs[update.slot].push(update.token.unwrap().logprob);
        }
    }
    for (slot, length) in slots.into_iter().zip(lengths) {
        assert_eq!(logprobs[slot], run.logprobs[length - run.prompt..]);
    }
}

fn junk_in_scratch_memory_and_padding_changes_nothing(simulated: bool) {
    let dense = small().with_encoding(Encoding::F16);
    let cases = [(hybrid(), "--kv f16"), (small(), "--kv q8_0 --precision exact"), (dense.clone(), "--kv bf16")];
    for (config, options) in cases.into_iter().chain([(dense, "")]) {
        let run = Vouched::new(&config.gguf(), &format!("--cores 7 --ctx 32 {options}"), "abc", "-n 2");
        let mut engine = run.load(simulated);
        // NaNs in every float type, the largest f32, minus infinity, and noise.
        for junk in
            [NAN, u32::MAX, 0x7F7F_FFFF, 0xFF80_0000, 0x5A3C_96E1].into_iter().take(if simulated { 2 } else { 5 })
        {
            engine.scramble(junk).unwrap();
            run.assert_repeats(&mut engine);
        }
    }
}

fn a_copy_moves_its_size_and_not_its_capacity(simulated: bool) {
    // A few of a step's 32 rows, and 32 of a record's 256 values, go to a cache with room for 256 positions.
    let run = Vouched::new(&small().gguf(), "--cores 7 --ctx 32 --kv f32", "abc", "-n 1");
    let mut engine = run.load(simulated);
    let plan = engine.plan().clone();
    engine.scramble(NAN).unwrap();
    engine.set_eager(true);
    engine.submit(&Job::new(run.tokens[..run.prompt].to_vec(), 1)).unwrap();
    let (mut written, mut updates) = (Vec::new(), Vec::new());
    while !engine.is_idle() {
        let mut count = |pause: &mut vttc_runtime::Pause| {
            let is_last = plan.manifest().commands().nth(pause.command).unwrap().name == "choose";
            for (id, cache) in
                (0..).zip(&plan.manifest().buffers).filter(|(_, own)| is_last && own.kind == Kind::KvCache)
            {
                let bytes: Vec<u8> = (0..cache.records).flat_map(|at| pause.read(BufferId(id), at).unwrap()).collect();
                written.push(bytes.as_chunks().0.iter().filter(|word| u32::from_le_bytes(**word) != NAN).count());
            }
            Ok(())
        };
        updates.extend(engine.poll_inspecting(&mut count).unwrap());
    }
    assert!(run.prompt < 8);
    assert_eq!(written, [32 * run.prompt; 2]);
    assert_eq!(updates[0].token.as_ref().unwrap().logprob, run.logprobs[0]);
}

fn rows_that_neither_cores_nor_banks_divide(simulated: bool) {
    // 11 and 17 bands, the last with 11 rows.
    let gguf = Config { feed_forward: 352, vocabulary: 523, ..small() }.gguf();
    let run = Vouched::new(&gguf, "--ctx 32", "abc", "-n 3");
    for cores in [3, 9] {
        run.sandbox.ok(&format!("compile model.gguf -o model.plan --ctx 32 --target p100 --cores {cores}"));
        run.assert_repeats(&mut run.load(simulated));
    }
}

fn outliers_a_thousand_times_the_median(simulated: bool) {
    let mut gguf = Config { hidden: 288, ..small() }.gguf();
    // Those before attention keep its scores in their usual range. The others drive silu far past the ends of exp's.
    edit_vector(&mut gguf, "blk.0.attn_norm.weight", |index, weight| {
        weight * if index % 100 == 7 { 8.0 } else { 0.008 }
    });
    edit_vector(&mut gguf, "blk.0.ffn_norm.weight", |index, weight| {
        weight * if index % 100 == 7 { 1000.0 } else { 1.0 }
    });
    for precision in ["balanced", "exact"] {
        let run = Vouched::new(&gguf, &format!("--cores 7 --ctx 32 --precision {precision}"), "abc", "-n 3");
        run.assert_repeats(&mut run.load(simulated));
    }
}

fn blocks_that_are_all_zero(simulated: bool) {
    let mut gguf = Config { hidden: 288, ..small() }.gguf();
    // A block of activations, all of the keys and values, and whole rows of weights.
    edit_vector(&mut gguf, "blk.0.ffn_norm.weight", |index, weight| if index < 256 { 0.0 } else { weight });
    edit_vector(&mut gguf, "blk.0.attn_norm.weight", |_, _| 0.0);
    gguf.tensor_mut("blk.0.ffn_up.weight").data[..32 * Encoding::Q4_0.row_bytes(288)].fill(0);
    for options in ["--kv q8_0", "--precision exact"] {
        let run = Vouched::new(&gguf, &format!("--cores 7 --ctx 32 {options}"), "abc", "-n 3");
        run.assert_repeats(&mut run.load(simulated));
    }
}

fn a_second_generation_owes_nothing_to_the_first(simulated: bool) {
    let run = Vouched::new(&hybrid().gguf(), "--cores 7 --ctx 32", "abc", "-n 3");
    let mut engine = run.load(simulated);
    engine.generate(&Job::new((100..112).collect(), 2)).unwrap();
    run.assert_repeats(&mut engine);
    engine.set_eager(true);
    run.assert_repeats(&mut engine);
}

macro_rules! on_both_devices {
    ($($guard:ident),* $(,)?) => {$(
        mod $guard {
            #[test]
            fn host() {
                super::$guard(false);
            }

            #[test]
            fn sim() {
                super::$guard(true);
            }
        }
    )*};
}

on_both_devices!(
    every_boundary_is_crossed,
    the_last_slot_is_filled_to_its_last_position,
    junk_in_scratch_memory_and_padding_changes_nothing,
    a_copy_moves_its_size_and_not_its_capacity,
    rows_that_neither_cores_nor_banks_divide,
    outliers_a_thousand_times_the_median,
    blocks_that_are_all_zero,
    a_second_generation_owes_nothing_to_the_first,
);
