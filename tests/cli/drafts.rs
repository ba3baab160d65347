//! Drafts change the speed, and no bit of an answer.

use std::collections::BTreeSet;
use std::sync::Arc;

use vttc_plan::mailbox::port;
use vttc_runtime::{CheckedPlan, Device, Engine, Job, Pause, Plan, Sampling};
use vttc_testkit::{Config, Experts, Gguf, Tensor};

use crate::batching::{Guest, bits, host, hostile, load, prompt, serve, turn};
use crate::files::assert_refused;
use crate::serve::models::{tiny, tiny_hybrid, tiny_windowed};
use crate::support::{Sandbox, chip};

/// A token that the head's bias makes the likeliest by far, so that drafts are often right although the weights are random.
const FAVOURITE: usize = 5;

pub fn predictable(config: &Config, sandbox: &Sandbox, name: &str) {
    favouring(config, 8.7).write(&sandbox.path(name)).unwrap();
}

fn favouring(config: &Config, lead: f32) -> Gguf {
    let (mut gguf, mut bias) = (config.gguf(), vec![0.0; config.vocabulary]);
    bias[FAVOURITE] = lead;
    // These leave the other logits close together.
    for norm in gguf.tensors.iter_mut().filter(|it| it.name == "output_norm.weight" || it.name.contains("head_norm")) {
        *norm = Tensor::f32(&norm.name, &norm.shape, &vec![0.3 / (config.hidden as f32).sqrt(); config.hidden]);
    }
    gguf.tensors.push(Tensor::f32("output.bias", &[config.vocabulary], &bias));
    gguf
}

/// The plan with these options, and one with no drafts.
fn plans(config: &Config, options: &str) -> [Arc<CheckedPlan>; 2] {
    let sandbox = Sandbox::new();
    predictable(config, &sandbox, "model.gguf");
    predictable(&Config { seed: 99, blocks: 1, window: None, ..attention_like(config) }, &sandbox, "small.gguf");
    [options, "--draft none"].map(|options| {
        sandbox.ok(&format!("compile model.gguf -o plan --cores 3 --ctx 768 {options}"));
        Arc::new(vttc_runtime::check(Plan::open(&sandbox.path("plan")).unwrap()).unwrap())
    })
}

/// A model without recurrent layers that has the same tokenizer.
fn attention_like(config: &Config) -> Config {
    Config { tokenizer: config.tokenizer, vocabulary: config.vocabulary, ..tiny() }
}

/// Each kind of sampling but the last leaves the favourite's rivals a chance.
pub fn job(number: u32, length: usize, tokens: usize) -> Job {
    let mut job = Job::new([prompt(number.into(), length), vec![FAVOURITE as u32; 5]].concat(), tokens);
    let drawn = Sampling { temperature: 1.0, seed: [number, 1], ..Sampling::default() };
    job.sampling = match number % 4 {
        0 => drawn,
        1 => Sampling { top_k: 100, top_logprobs: 2, ..drawn },
        2 => Sampling { frequency_penalty: 0.02, repetition_penalty: 1.01, ..drawn },
        _ => Sampling::default(),
    };
    job
}

fn sources() -> [(Config, &'static str); 5] {
    let small = "small.gguf";
    [
        (tiny(), "lookup"),
        (tiny_hybrid(), "lookup"),
        (tiny_hybrid(), "mtp"),
        (tiny_hybrid(), small),
        (tiny_windowed(), small),
    ]
}

/// Returns how many drafts each round kept, with the position that it started at.
fn rounds(engine: &mut Engine, alone: &mut Engine, job: &Job) -> Vec<(usize, usize)> {
    let (mut tokens, mut rounds) = (Vec::new(), Vec::new());
    engine.submit(job).unwrap();
    while !engine.is_idle() {
        let (before, updates) = (engine.draft_counts(), engine.poll().unwrap());
        let after = engine.draft_counts();
        if after.rounds > before.rounds {
            rounds.push(((after.accepted - before.accepted) as usize, job.prompt.len() + tokens.len() - 1));
        }
        tokens.extend(updates.into_iter().filter_map(|update| update.token));
    }
    assert_eq!(bits(&tokens), bits(&alone.generate(job).unwrap().0));
    rounds
}

#[test]
fn any_number_of_drafts_may_be_kept_from_each_source() {
    for (config, source) in sources() {
        let [engine, alone] =
            &mut plans(&config, &format!("--draft {source} --drafts 7")).map(|plan| load(&plan, host()));
        engine.scramble(0x7FC0_0001).unwrap();
        // The second runs to the end of the context.
        let all = [job(0, 20, 600), job(1, 560, 400), job(2, 100, 100)].map(|job| rounds(engine, alone, &job)).concat();
        assert_eq!(BTreeSet::from_iter(all.iter().map(|round| round.0)), BTreeSet::from_iter(0..=7), "{source}");
        assert!(all.iter().any(|(kept, start)| start / 128 != (start + kept) / 128), "{source}: none crossed a page");
    }
}

#[test]
fn drafts_leave_no_trace_in_a_batch_or_in_the_pool() {
    for ((config, source), drafts) in sources().into_iter().zip([2, 6, 3, 1, 5]) {
        let options = format!("--draft {source} --drafts {drafts} --batch 4 --pool 768");
        let [engine, alone] = &mut plans(&config, &options).map(|plan| load(&plan, host()));
        let guest = |number: u32| {
            let mut guest = Guest::new(job(number, 100 + 5 * number as usize, 50), 8 * number as usize);
            guest.job.reuse = true;
            guest.job.stop_tokens.extend((number == 7).then_some(FAVOURITE as u32));
            guest.cancelled_after = (number == 4).then_some(3);
            guest
        };
        serve(engine, alone, &Vec::from_iter((0..8).map(guest)));
        assert!(engine.draft_counts().accepted > 50, "{source}: {:?}", engine.draft_counts());

        let mut first = job(0, 30, 20);
        first.reuse = true;
        let reply = engine.generate(&first).unwrap().0.into_iter().map(|token| token.id);
        let next: Vec<u32> = first.prompt.iter().copied().chain(reply).chain([1, 2]).collect();
        assert!(turn(engine, alone, &next, 0).1 >= next.len() - 3 - drafts, "{source}");
    }
}

/// The jobs run together, and the device must also keep as many drafts as the host does.
fn assert_drafts_as_the_host([plan, plain]: &[Arc<CheckedPlan>; 2], device: Device, jobs: &[Job]) {
    let (engine, twin) = (&mut load(plan, device), &mut load(plan, host()));
    let guests = Vec::from_iter(jobs.iter().map(|job| Guest::new(job.clone(), 0)));
    serve(engine, &mut load(plain, host()), &guests);
    serve(twin, &mut load(plain, host()), &guests);
    assert!(engine.draft_counts().accepted > 0);
    assert_eq!((engine.draft_counts(), engine.round_trips()), (twin.draft_counts(), 1));
}

fn assert_chip_drafts(device: impl Fn() -> Device) {
    let quantised = Config { blocks: 2, ..Config::preset("qwen35-q4_k_m") };
    for (config, source, drafts) in [(tiny(), "lookup", 7), (tiny(), "small.gguf", 1), (quantised, "mtp", 3)] {
        let plans = plans(&config, &format!("--draft {source} --drafts {drafts} --batch 2"));
        assert_drafts_as_the_host(&plans, device(), &[job(2, 1, 7), job(3, 1, 7)]);
    }
}

/// The lone job draws its tokens, and goes on into its second page.
#[test]
#[ignore = "takes minutes"]
fn chips_take_any_number_of_drafts_from_each_source() {
    for (config, source) in [(tiny(), "lookup"), (tiny_windowed(), "small.gguf"), (tiny_hybrid(), "mtp")] {
        for drafts in 1..=7 {
            println!("{drafts} from {source}");
            let plans = plans(&config, &format!("--draft {source} --drafts {drafts} --batch 2"));
            for jobs in [&[job(0, 108, 24)][..], &[job(2, 1, 12), job(3, 1, 12)]] {
                assert_drafts_as_the_host(&plans, hostile(drafts), jobs);
                assert_drafts_as_the_host(&plans, Device::Chip(chip()), jobs);
            }
        }
    }
}

#[test]
fn the_hostile_emulator_drafts_with_the_hosts_bits() {
    assert_chip_drafts(|| hostile(4));
}

#[test]
fn the_simulator_drafts_with_the_hosts_bits() {
    assert_chip_drafts(|| Device::Chip(chip()));
}

#[test]
fn a_draft_block_takes_only_the_start_of_a_long_head() {
    let config = Config { blocks: 2, vocabulary: 66_000, ..Config::preset("qwen35-q4_k_m") };
    let sandbox = Sandbox::new();
    predictable(&config, &sandbox, "model.gguf");
    assert_eq!(sandbox.json("report model.gguf")["drafts"]["vocabulary"], 65_536);
    let run = |draft| sandbox.json(&format!("run model.gguf --ids 1,2 -n 6 --ignore-eos --ctx 64 --draft {draft}"));
    let (drafted, plain) = (run("auto"), run("none"));
    assert!(drafted["runs"] == plain["runs"] && drafted["stats"]["accepted"].as_u64() > Some(0), "{drafted}");
}

#[test]
fn drafts_that_are_always_wrong_are_soon_given_up() {
    let stats =
        Sandbox::with_model(&tiny_hybrid()).json("run model.gguf --ids 1,2 -n 200 --ignore-eos --cores 3")["stats"]
            .take();
    assert!((1..=12).contains(&stats["drafted"].as_u64().unwrap()), "{stats}");
}

/// The model draws its favourite three times in four. Both small models always guess it, but the second gives it under a half.
#[test]
fn a_small_model_stops_after_a_draft_that_it_doubts() {
    let sandbox = Sandbox::new();
    predictable(&tiny(), &sandbox, "model.gguf");
    let [sure, doubtful] = [8.7, 5.5].map(|lead| {
        favouring(&Config { seed: 99, ..tiny() }, lead).write(&sandbox.path("small.gguf")).unwrap();
        let options = "--ids 1,2 -n 300 --ignore-eos --cores 3 --seed 1 --temperature 1.2 --draft small.gguf";
        let stats = sandbox.json(&format!("run model.gguf {options}"))["stats"].take();
        stats["drafted"].as_f64().unwrap() / stats["rounds"].as_f64().unwrap()
    });
    assert!(sure > 2.0 && doubtful < 1.5, "{sure} and {doubtful} drafts a round");
}

/// Each step, as whether it is the drafter's and its rows.
fn steps(engine: &mut Engine, job: &Job) -> Vec<(bool, u32)> {
    let (manifest, mut steps) = (engine.plan().manifest().clone(), Vec::new());
    engine.set_eager(true);
    engine.submit(job).unwrap();
    while !engine.is_idle() {
        let mut note = |pause: &mut Pause| {
            if pause.command == 0 {
                let step = pause.read(manifest.ports[port::STEP], 0)?;
                let [trace, rows] = [0, 1].map(|word| u32::from_le_bytes(step.as_chunks().0[word]));
                steps.push((trace as usize > manifest.traces.len() / 2, rows));
            }
            Ok(())
        };
        engine.poll_inspecting(&mut note).unwrap();
    }
    steps
}

#[test]
fn a_paused_drafter_falls_behind_and_catches_up_only_for_a_later_turn() {
    for (config, source, may_stay_behind) in [(tiny_hybrid(), "mtp", false), (tiny(), "small.gguf", true)] {
        let sandbox = Sandbox::with_model(&config);
        Config { seed: 99, ..attention_like(&config) }.gguf().write(&sandbox.path("small.gguf")).unwrap();
        sandbox.ok(&format!("compile model.gguf -o plan --cores 3 --ctx 256 --draft {source}"));
        let plan = Arc::new(vttc_runtime::check(Plan::open(&sandbox.path("plan")).unwrap()).unwrap());
        for reuse in [true, false] {
            let mut job = Job::new(vec![1, 2], 200);
            job.reuse = reuse;
            let own = Vec::from_iter(steps(&mut load(&plan, host()), &job).into_iter().filter(|step| step.0));
            let rows: u32 = own.iter().map(|step| step.1).sum();
            assert!(own.len() < 30 && (rows < 150) == (may_stay_behind && !reuse), "{source}, {reuse}: {own:?}");
        }
    }
}

/// The favourite is drawn nine times in ten at the first temperature, and half of the time at the second.
#[test]
fn with_experts_only_drafts_that_are_mostly_right_go_on() {
    let drafted = |experts| {
        let sandbox = Sandbox::new();
        predictable(&Config { experts, ..tiny_hybrid() }, &sandbox, "model.gguf");
        [1.0, 1.4].map(|temperature| {
            let options = format!("--ids 1,2 -n 300 --ignore-eos --cores 3 --seed 1 --temperature {temperature}");
            sandbox.json(&format!("run model.gguf {options}"))["stats"]["drafted"].as_u64().unwrap()
        })
    };
    let [dense, mixture] = [None, Some(Experts { shared: Some(64), ..Experts::new(2, 4) })].map(drafted);
    assert!(2 * mixture[0] > dense[0] && 2 * mixture[1] < dense[1], "{mixture:?} and {dense:?}");
}

#[test]
fn the_check_compares_a_drafter_with_its_reference() {
    let sandbox = Sandbox::with_model(&tiny_hybrid());
    attention_like(&tiny_hybrid()).gguf().write(&sandbox.path("small.gguf")).unwrap();
    std::fs::write(sandbox.path("prompts"), "the sky\n").unwrap();
    for source in ["mtp", "small.gguf"] {
        let options = format!("--prompts prompts -n 30 --precision exact --cores 3 --draft {source}");
        let drafts = sandbox.json(&format!("check model.gguf {options}"))["drafts"].take();
        let guesses = drafts["guesses"].as_array().unwrap();
        assert!(guesses.iter().any(|guess| guess["depth"] == 2) || source != "mtp", "{drafts}");
        // It has then caught up after a pause.
        assert!(guesses.iter().any(|guess| guess["position"].as_u64() > Some(20)), "{drafts}");
        // Both are f32 throughout.
        assert!(drafts["worst_logprob_difference"].as_f64().unwrap() < 1.0, "{drafts}");
    }
}

#[test]
fn a_source_that_cannot_draft_is_refused_by_name() {
    let sandbox = Sandbox::with_model(&tiny());
    Config::preset("llama-f32").gguf().write(&sandbox.path("other.gguf")).unwrap();
    let refused = |command: &str, words: &[&str]| assert_refused(&sandbox.output(command), words);
    refused("report model.gguf --draft mtp", &["--draft mtp", "no draft (MTP) block"]);
    refused("report model.gguf --draft other.gguf", &["other.gguf has another vocabulary"]);
    refused("report model.gguf --draft lokup", &["auto, none, mtp, lookup or a model"]);
    refused("bench model.gguf --only round", &["add --draft"]);

    let mut broken = tiny_hybrid().gguf();
    broken.remove("blk.2.nextn.hnorm.weight");
    broken.write(&sandbox.path("broken.gguf")).unwrap();
    refused("report broken.gguf --draft mtp", &["not whole", "blk.2.nextn.hnorm.weight"]);
    assert!(sandbox.json("report broken.gguf")["drafts"].is_null());
}

#[test]
fn a_round_is_timed_with_all_its_drafts() {
    let sandbox = Sandbox::with_model(&tiny_hybrid());
    let seconds = |drafts| {
        sandbox.json(&format!("bench model.gguf --device emu --cores 3 --only round --drafts {drafts}"))["round_s"]
            .as_f64()
    };
    assert!(seconds(3) > seconds(1).map(|one| 1.3 * one));
}
