//! What a card does to a plan and ttsim does not: its firmware writes to L1, and it remembers a program that was stopped.

use std::sync::Arc;

use vttc_ir::Encoding;
use vttc_plan::{CheckedPlan, Plan, abi};
use vttc_runtime::chip::{Chip, Tile, Topology};
use vttc_runtime::{Device, Engine, HostOptions, Job, Token};
use vttc_testkit::{Config, Random};

use crate::odd_card::{ALL_HELD, OddCard, SOFT_RESET, load};
use crate::support::{Sandbox, chip, ids};

fn pinned(name: &str) -> String {
    format!("{}/tests/data/plans/{name}.plan", env!("CARGO_MANIFEST_DIR"))
}

fn open(path: impl AsRef<std::path::Path>) -> Arc<CheckedPlan> {
    Arc::new(vttc_plan::check(Plan::open(path.as_ref()).unwrap()).unwrap())
}

fn compile(sandbox: &Sandbox, options: &str) -> Arc<CheckedPlan> {
    sandbox.ok(&format!("compile model.gguf -o plan.bin --ctx 64 {options}"));
    open(sandbox.path("plan.bin"))
}

fn host_tokens(plan: &Arc<CheckedPlan>, job: &Job) -> Vec<Token> {
    let mut engine = Engine::load(plan.clone(), Device::Host(HostOptions::default()), &mut |_| Ok(())).unwrap();
    engine.generate(job).unwrap().0
}

#[test]
fn the_hostile_emulator_reports_every_hazard_of_format_1() {
    let sandbox = Sandbox::new();
    let output = sandbox.command("run --ids 5,91,7 -n 2 --device emu:1").arg(pinned("v1-by-tile")).output().unwrap();
    let report = String::from_utf8(output.stderr).unwrap();
    for hazard in ["the firmware overwrites", "before the last one is acknowledged", "ZEROACC"] {
        assert!(!output.status.success() && report.contains(hazard), "{hazard} is not in: {report}");
    }
}

/// Its broadcasts take several packets in both traces, and in the wide one go on after the release.
#[test]
fn long_broadcasts_and_relays_are_clean_under_twenty_hostile_seeds() {
    let sandbox = Sandbox::with_model(&Config { blocks: 1, feed_forward: 2304, ..Config::preset("llama-q4_k_m") });
    sandbox.ok("compile model.gguf -o plan --ctx 64 --cores 3");
    let run = |device: &str| sandbox.json(&format!("run plan --ids {} -n 2 --device {device}", ids(3)))["runs"].take();
    let expected = run("host");
    for seed in 1..=20 {
        assert_eq!(run(&format!("emu:{seed}")), expected, "seed {seed}");
    }
}

/// A chip on which the firmware's words change at every turn.
fn throttled(cores: usize) -> OddCard<dyn Chip> {
    let columns = Topology::new(12, 8).columns;
    let tiles: Vec<Tile> = (0..cores).map(|core| Tile { x: columns[core % 12], y: 2 + core as u8 / 12 }).collect();
    let mut count = 1000u32;
    let mut card = OddCard::around(chip()).meddling(move |chip| {
        count += 1;
        let words = count.to_le_bytes().repeat(abi::FIRMWARE.len() / 4);
        tiles.iter().for_each(|&tile| chip.write(tile, abi::FIRMWARE.start.into(), &words).unwrap());
    });
    card.is_card = false;
    card
}

fn assert_answers_twice_while_throttled(plan: &Arc<CheckedPlan>, job: &Job) {
    let mut engine = load(plan, throttled(plan.manifest().cores() as usize)).unwrap();
    for _ in 0..2 {
        assert_eq!(engine.generate(job).unwrap().0, host_tokens(plan, job));
        engine.park().unwrap();
    }
}

#[test]
fn a_file_with_joined_tensors_gives_the_hosts_bits_while_the_firmware_writes() {
    let (sandbox, model) = (Sandbox::new(), Config::preset("qwen35-f32").with_encoding(Encoding::Q4_K));
    model.gguf().joined().write(&sandbox.path("model.gguf")).unwrap();
    assert_answers_twice_while_throttled(&compile(&sandbox, ""), &Job::new((1..=20).collect(), 4));
}

#[test]
#[ignore = "takes minutes, and a model of your own in VTTC_TEST_MODEL"]
fn a_real_model_gives_the_hosts_bits_while_the_firmware_writes() {
    let sandbox = Sandbox::new();
    let model = std::fs::canonicalize(std::env::var("VTTC_TEST_MODEL").unwrap()).unwrap();
    std::os::unix::fs::symlink(model, sandbox.path("model.gguf")).unwrap();
    assert_answers_twice_while_throttled(&compile(&sandbox, ""), &Job::new(vec![504, 3575, 282, 4649, 314], 2));
}

#[test]
fn the_firmwares_writes_do_not_pass_for_progress_when_they_hang_format_1() {
    let mut card = throttled(2);
    card.haste = 1_000_000_000;
    let error = load(&open(pinned("v1")), card).unwrap().generate(&Job::new(vec![1, 2], 4)).unwrap_err().to_string();
    assert!(error.contains("stuck in command"), "{error}");
}

/// Half of the stops are a kill, after which the driver resets the leader alone. The others are Ctrl-C.
#[test]
fn a_run_that_is_stopped_at_any_clock_is_followed_by_a_right_one() {
    let small = Config {
        blocks: 1,
        feed_forward: 256,
        heads: 8,
        head_dim: 32,
        kv_heads: 1,
        vocabulary: 320,
        ..Config::preset("llama-q4_k_m")
    };
    let plan = compile(&Sandbox::with_model(&small), "--cores 2");
    let (job, tiles) = (Job::new(vec![1, 2, 3], 1), [1, 2].map(|x| Tile { x, y: 2 }));
    let (expected, card, mut random) = (host_tokens(&plan, &job), OddCard::hostile(1), Random::new(1));
    let now = || card.inner().clocks();
    let mut engine = load(&plan, card.reopened()).unwrap();
    for stop in 0..200 {
        let start = now();
        assert_eq!(engine.generate(&job).unwrap().0, expected, "after {stop} stops");
        let (restart, clocks) = (now(), now() - start);

        engine.submit(&job).unwrap();
        engine.poll().unwrap();
        let end = restart + random.below(clocks as usize) as u64;
        while let left @ 1.. = end.saturating_sub(now()) {
            if let Err(error) = card.inner().advance_by(left) {
                // This run was the quicker, and has halted.
                assert!(error.to_string().starts_with("deadlock"), "stop {stop}: {error}");
            }
        }
        for &tile in &tiles[stop % 2..] {
            card.inner().write(tile, SOFT_RESET, &ALL_HELD).unwrap();
        }
        card.reopened().advance().unwrap();
        engine = load(&plan, card.reopened()).unwrap_or_else(|error| panic!("stop {stop}: {error}"));
    }
    assert_eq!(engine.generate(&job).unwrap().0, expected);
}
