//! Two and four chips give one chip's bits.

mod faults;
mod waits;

use std::sync::Arc;

use serde_json::Value;
use vttc_emulator::{Cluster, Options};
use vttc_runtime::chip::{self, Chip};
use vttc_runtime::{CheckedPlan, Engine, Error, Plan, Ring, Route};
use vttc_testkit::Config;

use crate::batching::{Guest, host, load, prompt, serve, turn};
use crate::drafts;
use crate::files::assert_refused;
use crate::steering::{self, Scattered};
use crate::support::{Sandbox, ids, name_of_chips};

/// A dense model, a hybrid, one with windows and one with experts.
fn kinds() -> [Config; 4] {
    let cut = |preset: &str, blocks| Config { blocks, feed_forward: 256, ..Config::preset(preset) };
    [cut("llama3-q4_k_m", 1), cut("qwen35-q4_k_m", 2), Config { window: Some(4), ..dense() }, cut("qwen3moe-q4_k_m", 1)]
}

fn dense() -> Config {
    Config { blocks: 1, feed_forward: 256, ..Config::preset("llama-q4_k_m") }
}

/// Each of the devices must give on so many chips what the host gives for one.
fn assert_agree(config: &Config, prompt: u32, options: &str, chips: usize, devices: &[String]) {
    let sandbox = Sandbox::with_model(config);
    let run = |more: &str| -> Value {
        let command = format!("run model.gguf --ids {} -n 2 --ignore-eos --ctx 256 {options} {more}", ids(prompt));
        sandbox.json(&command)["runs"].take()
    };
    let expected = run("");
    for device in devices {
        assert_eq!(
            run(&format!("--chips {chips} --device {device}")),
            expected,
            "{} on {chips} of {device}",
            config.name
        );
    }
}

fn by_both_routes(device: &str) -> [String; 2] {
    ["ethernet", "host"].map(|route| format!("{device} --route {route}"))
}

fn hostile_seeds(seeds: std::ops::Range<usize>) -> Vec<String> {
    seeds.map(|seed| by_both_routes(&format!("emu:{seed}"))[usize::from(seed % 5 == 0)].clone()).collect()
}

#[test]
fn every_family_is_cut_without_a_change_of_bits() {
    let is_plain_twin = |config: &Config| {
        ["llama", "qwen"].iter().any(|it| config.name.starts_with(it) && config.name.ends_with("f32"))
    };
    for (number, config) in Config::presets().iter().filter(|it| !is_plain_twin(it)).enumerate() {
        assert_agree(config, 10, "--cores 2", 2 << (number % 2), &["host".into()]);
    }
}

#[test]
fn ttsim_agrees_by_both_routes() {
    for (number, config) in kinds().iter().enumerate() {
        let chips = 2 << (number % 2);
        assert_agree(config, 6, "--cores 2", chips, &by_both_routes(name_of_chips(chips)));
    }
}

#[test]
fn the_hostile_emulator_agrees() {
    for (number, config) in kinds().iter().enumerate() {
        assert_agree(config, 6, "--cores 3", 4 >> (number % 2), &hostile_seeds(3 * number..3 * number + 2));
    }
}

#[test]
#[ignore = "takes several minutes"]
fn each_kind_agrees_on_every_device_and_under_twenty_hostile_seeds() {
    for (config, chips) in kinds().iter().flat_map(|config| [(config, 2), (config, 4)]) {
        let devices = [&["host".into()][..], &by_both_routes(name_of_chips(chips)), &hostile_seeds(1..21)].concat();
        assert_agree(config, 6, "--cores 6", chips, &devices);
    }
}

/// Its shares travel quantised, and fill several messages of each courier.
#[test]
fn a_long_prompt_agrees() {
    let config = Config { feed_forward: 1024, ..dense() };
    assert_agree(&config, 150, "--cores 6", 2, &["host".into(), "emu:1".into(), name_of_chips(2).into()]);
    assert_agree(&config, 150, "--cores 6", 4, &["host".into()]);
}

#[test]
fn a_long_prompt_through_experts_agrees() {
    let [.., mixture] = kinds();
    assert_agree(&mixture, 100, "--cores 4", 2, &["host".into(), "emu:1".into(), name_of_chips(2).into()]);
}

#[test]
fn every_cache_type_and_exact_precision_agree() {
    for options in ["--kv f32", "--kv f16", "--kv bf16", "--kv q8_0", "--precision exact"] {
        assert_agree(&dense(), 40, &format!("--cores 2 {options}"), 4, &["host".into()]);
    }
}

fn open(sandbox: &Sandbox, options: &str) -> Arc<CheckedPlan> {
    sandbox.ok(&format!("compile model.gguf -o plan --ctx 256 {options}"));
    Arc::new(vttc_runtime::check(Plan::open(&sandbox.path("plan")).unwrap()).unwrap())
}

fn hostile(seed: u64) -> Options {
    Options { hostile_seed: Some(seed), ..Options::default() }
}

fn load_on(plan: &Arc<CheckedPlan>, chips: Vec<Box<dyn Chip>>, route: Route) -> Result<Engine, Error> {
    let ring = Ring::new((0..).map(|index| format!("tt:{index}")).zip(chips).collect(), route)?;
    Engine::load_on_ring(plan.clone(), ring, &mut |_| Ok(()))
}

#[test]
fn drafts_masks_batches_and_the_pool_work_across_chips() {
    let (sandbox, config) = (Sandbox::new(), Config { vocabulary: steering::VOCABULARY, ..kinds()[1].clone() });
    drafts::predictable(&config, &sandbox, "model.gguf");
    let alone = &mut load(&open(&sandbox, "--cores 2 --draft none"), host());
    let plan = open(&sandbox, "--cores 2 --chips 2 --draft mtp --batch 2 --pool 256");
    let mut engines =
        vec![load(&plan, host()), load_on(&plan, Cluster::ring(hostile(1), 2).chips(), Route::Auto).unwrap()];
    if name_of_chips(2) == "sim" {
        engines.push(load_on(&plan, chip::open_simulators(2, 8).unwrap(), Route::Auto).unwrap());
    }
    for engine in &mut engines {
        let jobs = [drafts::job(3, 1, 5), steering::masked(drafts::job(0, 1, 2), Scattered::default())];
        serve(engine, alone, &jobs.map(|job| Guest::new(job, 0)));
        assert!(engine.draft_counts().accepted > 0);
        turn(engine, alone, &prompt(1, 4), 3);
        assert_eq!(turn(engine, alone, &[prompt(1, 4), vec![1, 2]].concat(), 0).1, 3);
    }
}

#[test]
fn the_host_stays_out_of_the_loop_by_either_route() {
    let sandbox = Sandbox::with_model(&dense());
    for device in by_both_routes("emu") {
        let stats =
            sandbox.json(&format!("run model.gguf --ids 1 -n 5 --ignore-eos --cores 2 --chips 2 --device {device}"));
        assert_eq!(stats["stats"]["host_round_trips"], 1, "{device}");
    }
}

#[test]
fn a_plan_of_several_chips_is_checked_bisected_and_upgraded() {
    let sandbox = Sandbox::with_model(&Config::preset("qwen35moe-q4_k_m"));
    std::fs::write(sandbox.path("prompts"), "Once\n").unwrap();
    sandbox.ok("compile model.gguf -o plan --ctx 64 --cores 2 --chips 4");
    let findings = sandbox.json("check plan --prompts prompts -n 2 --bisect");
    assert!(findings["passed"] == true && findings["bisection"]["verdict"]["kind"] == "diffuse_drift", "{findings}");
    sandbox.ok("upgrade plan -o again");
    let run = |plan: &str| sandbox.json(&format!("run {plan} -p Once -n 3"))["runs"].take();
    assert_eq!(run("again"), run("plan"));
    assert_eq!(sandbox.json("report again")["chips"], 4);
}

#[test]
fn the_report_has_each_chips_memory_and_one_copy_of_the_weights() {
    let sandbox = Sandbox::with_model(&Config {
        hidden: 1024,
        heads: 16,
        kv_heads: 4,
        vocabulary: 2048,
        feed_forward: 1024,
        ..dense()
    });
    let weights = |report: &Value, chip: Option<u64>| -> u64 {
        let is_wanted = |it: &&Value| it["kind"] == "weight" && chip.is_none_or(|chip| it["chip"] == chip);
        report["buffers"].as_array().unwrap().iter().filter(is_wanted).map(|it| it["size"].as_u64().unwrap()).sum()
    };
    let [one, four] = [1, 4].map(|chips| sandbox.json(&format!("report model.gguf --chips {chips}")));
    assert_eq!(4 * weights(&four, Some(3)), weights(&four, None));
    assert!((100..=103).contains(&(100 * weights(&four, None) / weights(&one, None))));
    assert!(
        four["estimate"]["exchange_share"].as_f64().is_some_and(|share| 0.0 < share && share < 1.0),
        "{}",
        four["estimate"]
    );
}

#[test]
fn a_model_that_is_too_large_is_told_how_many_chips_it_needs() {
    let sandbox = Sandbox::with_model(&Config { heads: 32, kv_heads: 32, context: 1 << 20, blocks: 3, ..dense() });
    let options = "model.gguf --kv f32 --ctx 1024k";
    assert_refused(&sandbox.output(&format!("compile {options} -o plan")), &["--chips 2"]);
    assert_eq!(sandbox.json(&format!("report {options} --chips 2"))["fits"], true);
}

#[test]
fn a_device_with_another_number_of_chips_is_refused() {
    let sandbox = Sandbox::with_model(&dense());
    let said =
        String::from_utf8(sandbox.output("compile model.gguf -o plan --ctx 64 --cores 2 --chips 2").stderr).unwrap();
    assert!(said.contains("of DRAM on 2 p150 chips"), "{said}");
    assert_refused(&sandbox.output("run plan -p a --device tt:9999"), &["compiled with --chips 2", "tt:0,1"]);
    for (options, words) in [("--chips 3", "1, 2, 4"), ("--device tt:9999,9999", "two or four different cards")] {
        let output = sandbox.output(&format!("run model.gguf -p a {options}"));
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
}
