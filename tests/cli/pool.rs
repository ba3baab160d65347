//! All slots share one pool of pages, and nothing that happens to it changes an answer.

use std::sync::Arc;

use vttc_runtime::{CheckedPlan, Device, Engine, Finish, Plan};
use vttc_testkit::{Config, Random};

use crate::batching::{Guest, bits, host, hostile, job, load, prompt, serve, turn};
use crate::serve::models::{tiny, tiny_hybrid, tiny_windowed};
use crate::support::{Sandbox, chip};

fn compile(config: &Config, options: &str) -> Arc<CheckedPlan> {
    let sandbox = Sandbox::with_model(config);
    sandbox.ok(&format!("compile model.gguf -o plan --cores 3 --draft none {options}"));
    Arc::new(vttc_runtime::check(Plan::open(&sandbox.path("plan")).unwrap()).unwrap())
}

fn engines(config: &Config, options: &str) -> [Engine; 2] {
    let plan = compile(config, options);
    [(); 2].map(|()| load(&plan, host()))
}

#[test]
fn the_least_recently_used_pages_are_evicted() {
    let [engine, alone] = &mut engines(&tiny(), "--ctx 256 --pool 768");
    let mut reused = |seed| turn(engine, alone, &prompt(seed, 200), 0).1;
    assert_eq!([1, 2, 3, 1].map(&mut reused), [0, 0, 0, 199]);
    // The copy of the first prompt's last page has taken the second's.
    assert_eq!([4, 1, 2].map(&mut reused), [0, 199, 0]);
}

#[test]
fn a_prompt_that_fills_the_pool_takes_over_the_page_that_it_shares() {
    let [engine, alone] = &mut engines(&tiny(), "--ctx 256");
    let first = prompt(1, 250);
    turn(engine, alone, &first, 0);
    assert_eq!(turn(engine, alone, &[&first[..100], &prompt(2, 150)].concat(), 0).1, 100);
    assert_eq!(turn(engine, alone, &first, 0).1, 100);
}

#[test]
fn prompts_that_arrive_together_feed_their_common_start_once() {
    let [engine, alone] = &mut engines(&tiny(), "--ctx 512 --batch 3");
    let guests = [1, 2, 3].map(|number| {
        let mut job = job(number, [prompt(9, 300), vec![number]].concat(), 4);
        job.reuse = true;
        Guest::new(job, 0)
    });
    serve(engine, alone, &guests);
    assert_eq!([0, 1, 2].map(|slot| engine.reused(slot)), [0, 300, 300]);
}

#[test]
fn jobs_that_wait_or_are_set_aside_get_the_answers_that_they_get_alone() {
    for config in [tiny(), tiny_hybrid()] {
        let [engine, alone] = &mut engines(&config, "--ctx 384 --batch 4 --pool 512");
        engine.scramble(0x7FC0_0001).unwrap();
        let mut random = Random::new(5);
        let guest = |number: u32| {
            let start = prompt((number % 3).into(), 150)[..random.below(150)].to_vec();
            let mut job =
                job(number, [start, prompt(number.into(), 1 + random.below(30))].concat(), 2 + random.below(200));
            (job.reuse, job.checkpoint) = (!number.is_multiple_of(7), job.prompt.len() / 2 * (number as usize % 3));
            let cancelled_after = (number % 5 == 4 && job.max_tokens > 20).then_some(number as usize % 2);
            Guest { job, joins_after: 0, cancelled_after }
        };
        let guests: Vec<Guest> = (0..24).map(guest).collect();
        serve(engine, alone, &guests);
        let usage = engine.pool_usage().unwrap();
        assert!(usage.jobs_set_aside > 0 && usage.evicted_pages > 0 && usage.used_pages == 0, "{usage:?}");
    }
}

#[test]
fn a_job_that_waits_can_be_cancelled() {
    let [engine, _] = &mut engines(&tiny(), "--ctx 128 --batch 2 --pool 128");
    let [_, waiting] = [1, 2].map(|seed| engine.submit(&job(0, prompt(seed, 5), 50)).unwrap());
    assert!(!engine.has_started(waiting));
    engine.cancel(waiting).unwrap();
    let updates = engine.poll().unwrap();
    assert_eq!(Vec::from_iter(updates.iter().map(|it| (it.slot, it.finish))), [(waiting, Some(Finish::Cancelled))]);
}

#[test]
fn a_ring_gives_the_bits_of_a_whole_cache() {
    // The ring has at most five pages, so only the longer context gets one.
    let (whole, ring) = (compile(&tiny_windowed(), "--ctx 384"), compile(&tiny_windowed(), "--ctx 2048"));
    assert!(!whole.manifest().is_recurrent() && ring.manifest().is_recurrent());
    let job = job(1, prompt(1, 370), 12);
    let [whole, ring] = [whole, ring].map(|plan| load(&plan, host()).generate(&job).unwrap().0);
    assert_eq!(bits(&whole), bits(&ring));
}

#[test]
fn a_ring_holds_the_window_however_often_it_goes_round() {
    // One block sees nothing but its window, and RoPE only distances, so the rest of the prompt changes only rounding.
    let [engine, _] = &mut engines(&Config { window: Some(130), ..tiny_windowed() }, "--ctx 2048 --precision exact");
    let tokens = prompt(1, 1700);
    for length in [769, 1025, 1153, 1700] {
        let [long, short] = [0, length - 130].map(|start| engine.generate(&job(0, tokens[start..length].to_vec(), 1)));
        let [long, short] = [long, short].map(|answer| answer.unwrap().0.remove(0));
        assert!(long.id == short.id && (long.logprob - short.logprob).abs() < 1e-3, "{length}: {long:?} {short:?}");
    }
}

/// Copies a page or a ring, and has a job wait for its second page.
fn assert_chip_shares_the_pool(device: impl Fn() -> Device) {
    for (config, context) in [(tiny(), 256), (tiny_windowed(), 768)] {
        let plan = compile(&config, &format!("--ctx {context} --batch 2 --pool {context}"));
        let (engine, alone) = (&mut load(&plan, device()), &mut load(&plan, host()));
        turn(engine, alone, &[prompt(1, 20), vec![1, 2]].concat(), 20);
        assert_eq!(turn(engine, alone, &[prompt(1, 20), vec![3, 4]].concat(), 21).1, 20);
        if context == 256 {
            let guests = [(127, 1), (126, 5)].map(|(length, tokens)| Guest::new(job(2, prompt(2, length), tokens), 0));
            serve(engine, alone, &guests);
        }
    }
}

#[test]
fn the_hostile_emulator_shares_the_pool_with_the_hosts_bits() {
    assert_chip_shares_the_pool(|| hostile(3));
}

#[test]
fn the_simulator_shares_the_pool_with_the_hosts_bits() {
    assert_chip_shares_the_pool(|| Device::Chip(chip()));
}

#[test]
fn the_report_shows_the_pool_and_a_window_that_does_not_grow() {
    let sandbox = Sandbox::with_model(&tiny());
    let report = |options: &str| sandbox.json(&format!("report model.gguf --ctx 1k --batch 8 {options}"));
    let (whole, quarter) = (report(""), report("--pool 2k"));
    assert_eq!((&whole["pool"]["positions"], &quarter["pool"]["positions"]), (&8192.into(), &2048.into()));
    assert_eq!(whole["dram"]["kv_cache"], 4 * quarter["dram"]["kv_cache"].as_u64().unwrap());
    let refusal = sandbox.command("report model.gguf --ctx 1k --pool 512").output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("raise --pool, or lower --ctx"));

    let sandbox = Sandbox::with_model(&tiny_windowed());
    let [short, long] = ["2k", "32k"].map(|context| sandbox.json(&format!("report model.gguf --ctx {context}")));
    assert_eq!((&short["layers"], &long["dram"]["kv_cache"]), (&long["layers"], &0.into()));
}
