//! A sequence's tokens and logprobs depend on nothing but its own job. These drive the engine, to choose the moments.

use std::sync::Arc;

use vttc_emulator::{Emulator, Mode, Options, Parameters};
use vttc_plan::mailbox::RING_EVENTS;
use vttc_runtime::{CheckedPlan, Device, Engine, Finish, HostOptions, Job, Plan, Sampling, Token};
use vttc_testkit::{Config, Random};

use crate::support::{Sandbox, chip};

const ATTENTION: &str = "llama-q4_k_m";
const HYBRID: &str = "qwen35-q4_k_m";
/// Such a plan has no wide trace, so a short prompt takes several steps.
const NARROW: &str = "--cores 1";

fn compile(preset: &str, options: &str) -> Arc<CheckedPlan> {
    let sandbox = Sandbox::with_model(&Config { blocks: 2, ..Config::preset(preset) });
    sandbox.ok(&format!("compile model.gguf -o plan --ctx 256 --draft none {options}"));
    Arc::new(vttc_runtime::check(Plan::open(&sandbox.path("plan")).unwrap()).unwrap())
}

fn widest(plan: &CheckedPlan) -> usize {
    plan.manifest().traces.iter().map(|trace| trace.rows as usize).max().unwrap()
}

pub fn host() -> Device {
    let mut options = HostOptions::default();
    options.threads = 1;
    Device::Host(options)
}

pub fn hostile(seed: u64) -> Device {
    let options = Options { banks: 8, mode: Mode::Full, hostile_seed: Some(seed), parameters: Parameters::default() };
    Device::Chip(Box::new(Emulator::new(options)))
}

pub fn load(plan: &Arc<CheckedPlan>, device: Device) -> Engine {
    Engine::load(plan.clone(), device, &mut |_| Ok(())).unwrap()
}

pub fn prompt(seed: u64, length: usize) -> Vec<u32> {
    let mut random = Random::new(seed);
    (0..length).map(|_| random.below(512) as u32).collect()
}

/// Neighbouring numbers sample in different ways.
pub fn job(number: u32, prompt: Vec<u32>, tokens: usize) -> Job {
    let (greedy, mut job) = (Sampling { seed: [number, 9], ..Sampling::default() }, Job::new(prompt, tokens));
    job.sampling = match number % 4 {
        0 => greedy,
        1 => Sampling { temperature: 1.0, top_p: 0.8, top_logprobs: 2, ..greedy },
        2 => Sampling { temperature: 2.0, top_k: 6, min_p: 0.2, repetition_penalty: 1.5, ..greedy },
        _ => Sampling { presence_penalty: -6.0, frequency_penalty: 2.5, ..greedy },
    };
    job
}

/// The tokens with each number as its bits.
pub fn bits(tokens: &[Token]) -> Vec<Vec<(u32, u32)>> {
    let of = |token: &Token| {
        let top = token.top.iter().map(|top| (top.token, top.logprob.to_bits()));
        [(token.id, token.logprob.to_bits())].into_iter().chain(top).collect()
    };
    tokens.iter().map(of).collect()
}

pub struct Guest {
    pub job: Job,
    /// It comes once the engine has given this many updates, or has nothing else to do, and a slot is free.
    pub joins_after: usize,
    pub cancelled_after: Option<usize>,
}

impl Guest {
    pub fn new(job: Job, joins_after: usize) -> Guest {
        Guest { job, joins_after, cancelled_after: None }
    }
}

/// Checks each guest against its job run alone, and returns whose each update was.
pub fn serve(engine: &mut Engine, alone: &mut Engine, guests: &[Guest]) -> Vec<usize> {
    let mut outcomes = vec![(Vec::new(), None); guests.len()];
    let (mut in_slot, mut order, mut next) = (vec![0; engine.free_slots()], Vec::new(), 0);
    while next < guests.len() || !engine.is_idle() {
        while let Some(guest) = guests.get(next)
            && engine.free_slots() > 0
            && (guest.joins_after <= order.len() || engine.is_idle())
        {
            let slot = engine.submit(&guest.job).unwrap();
            if guest.cancelled_after == Some(0) {
                engine.cancel(slot).unwrap();
            }
            (in_slot[slot], next) = (next, next + 1);
        }
        for update in engine.poll().unwrap() {
            let index = in_slot[update.slot];
            let (tokens, finish) = &mut outcomes[index];
            order.push(index);
            tokens.extend(update.token);
            *finish = update.finish;
            if guests[index].cancelled_after == Some(tokens.len()) {
                engine.cancel(update.slot).unwrap();
            }
        }
    }
    for (index, (guest, (tokens, finish))) in guests.iter().zip(outcomes).enumerate() {
        let mut cold = guest.job.clone();
        cold.reuse = false;
        let (mut expected, mut end) = alone.generate(&cold).unwrap();
        if let Some(least) = guest.cancelled_after {
            expected.truncate(tokens.len().max(least));
            end = Finish::Cancelled;
        }
        assert_eq!((bits(&tokens), finish), (bits(&expected), Some(end)), "guest {index}");
    }
    order
}

/// Guests trickle in, and leave by their limit or by being cancelled.
fn crowd(count: u32, longest_prompt: usize, longest_reply: usize) -> Vec<Guest> {
    let mut random = Random::new(count.into());
    let guest = |number: u32| {
        let (length, reply) = (1 + random.below(longest_prompt), 2 + random.below(longest_reply - 1));
        let cancelled_after = (number % 5 == 3).then_some(number as usize / 5 % 3);
        let tokens = if cancelled_after.is_some() { 40 } else { reply };
        Guest {
            job: job(number, prompt(number.into(), length), tokens),
            joins_after: number as usize / 2,
            cancelled_after,
        }
    };
    (0..count).map(guest).collect()
}

#[test]
fn batches_of_any_size_give_each_sequence_its_own_bits() {
    for preset in [ATTENTION, HYBRID] {
        let mut alone = load(&compile(preset, ""), host());
        for slots in [1, 2, 3, 4, 5, 6, 7, 8, 12, 20] {
            let mut engine = load(&compile(preset, &format!("--batch {slots} --cores {}", 6 * slots)), host());
            engine.scramble(0x7FC0_0001).unwrap();
            serve(&mut engine, &mut alone, &crowd(slots + 5, 45, 10));
        }
    }
}

fn assert_chip_serves_a_crowd(device: impl Fn() -> Device) {
    for preset in [ATTENTION, HYBRID] {
        let plan = compile(preset, "--batch 10 --cores 5");
        let (mut engine, mut alone) = (load(&plan, device()), load(&plan, host()));
        serve(&mut engine, &mut alone, &crowd(11, 4, 3));
        assert_rewritten_turn_is_reused(&mut engine, &mut alone, 5);
        // The prompts share steps, and an item of attention then has queries of several sequences.
        let guests = [23, 3, 20].map(|length| Guest::new(job(length as u32, prompt(7, length), 2), 0));
        serve(&mut engine, &mut alone, &guests);
    }
}

#[test]
fn the_hostile_emulator_serves_a_crowd_with_the_hosts_bits() {
    assert_chip_serves_a_crowd(|| hostile(2));
}

#[test]
fn the_simulator_serves_a_crowd_with_the_hosts_bits() {
    assert_chip_serves_a_crowd(|| Device::Chip(chip()));
}

#[test]
#[ignore = "takes several minutes"]
fn chips_give_the_hosts_bits_at_each_batch_size() {
    for preset in [ATTENTION, HYBRID] {
        let mut alone = load(&compile(preset, ""), host());
        for slots in 1..=8 {
            let (plan, guests) = (compile(preset, &format!("--batch {slots} --cores 5")), crowd(slots + 3, 12, 6));
            serve(&mut load(&plan, hostile(slots.into())), &mut alone, &guests);
            serve(&mut load(&plan, Device::Chip(chip())), &mut alone, &guests);
        }
    }
}

#[test]
fn a_prompt_may_be_fed_in_pieces_of_any_size() {
    for preset in [ATTENTION, HYBRID] {
        let plan = compile(preset, &format!("--batch 32 {NARROW}"));
        let (mut engine, mut alone) = (load(&plan, host()), load(&plan, host()));
        // Each neighbour takes one row of every step, and the prompt gets the rest.
        for piece in [1, 2, 3, 7, 8, 9, 16, 17, 31] {
            let neighbours = 0..widest(&plan) as u32 - piece as u32;
            let mut guests: Vec<_> = neighbours.map(|n| Guest::new(job(0, vec![n], 1 + 35 / piece), 0)).collect();
            guests.push(Guest::new(job(1, prompt(1, 35), 2), 0));
            serve(&mut engine, &mut alone, &guests);
        }
    }
}

/// Runs a job that may reuse the cache, and returns its reply and how many tokens it reused.
pub fn turn(engine: &mut Engine, alone: &mut Engine, prompt: &[u32], checkpoint: usize) -> (Vec<u32>, usize) {
    let mut job = job(2, prompt.to_vec(), 3);
    job.sampling.top_logprobs = 1;
    let expected = alone.generate(&job).unwrap().0;
    (job.reuse, job.checkpoint) = (true, checkpoint);
    let (slot, mut tokens) = (engine.submit(&job).unwrap(), Vec::new());
    while !engine.is_idle() {
        tokens.extend(engine.poll().unwrap().into_iter().filter_map(|update| update.token));
    }
    assert_eq!(bits(&tokens), bits(&expected), "{} tokens, {} reused", prompt.len(), engine.reused(slot));
    (tokens.iter().map(|token| token.id).collect(), engine.reused(slot))
}

fn assert_rewritten_turn_is_reused(engine: &mut Engine, alone: &mut Engine, checkpoint: usize) {
    let start = prompt(100 + checkpoint as u64, checkpoint);
    turn(engine, alone, &[&start[..], &[1, 2]].concat(), checkpoint);
    let reused = turn(engine, alone, &[&start[..], &[1, 3, 4]].concat(), checkpoint + 2).1;
    // A recurrent state can go back only to its checkpoint.
    assert_eq!(reused, checkpoint + usize::from(!engine.plan().manifest().is_recurrent()));
}

#[test]
fn reusing_the_cache_changes_no_bit() {
    for preset in [ATTENTION, HYBRID] {
        let plan = compile(preset, "--batch 2");
        let (engine, alone) = (&mut load(&plan, host()), &mut load(&plan, host()));
        for checkpoint in [1, 2, 3, 8, 31, 32, 33, 63, 64] {
            assert_rewritten_turn_is_reused(engine, alone, checkpoint);
        }

        // All but a reply's last token have been fed when the next turn extends it.
        let mut history = prompt(1, 10);
        for round in 0..3 {
            let (reply, reused) = turn(engine, alone, &history, history.len() - 1);
            assert_eq!(reused, if round == 0 { 0 } else { history.len() - 3 });
            history.extend([reply, vec![5, 6]].concat());
        }
        // The same prompt again, twice.
        history.truncate(history.len() - 5);
        for _ in 0..2 {
            assert_eq!(turn(engine, alone, &history, history.len() - 1).1, history.len() - 1);
        }
        // One that differs before the checkpoint gets this slot once the other has been used since.
        turn(engine, alone, &prompt(2, 10), 0);
        history[4] ^= 1;
        assert_eq!(turn(engine, alone, &history, 0).1, if preset == HYBRID { 0 } else { 4 });
    }
}

#[test]
fn what_a_cancelled_prompt_fed_is_reused() {
    for (preset, checkpoint) in [(ATTENTION, 0), (HYBRID, 3), (HYBRID, 150)] {
        let plan = compile(preset, NARROW);
        let (engine, alone) = (&mut load(&plan, host()), &mut load(&plan, host()));
        let mut job = job(0, prompt(1, 160), 5);
        job.checkpoint = checkpoint;
        let slot = engine.submit(&job).unwrap();
        assert_eq!(engine.poll().unwrap(), []);
        engine.cancel(slot).unwrap();
        while !engine.is_idle() {
            assert!(engine.poll().unwrap().iter().all(|update| update.finish == Some(Finish::Cancelled)));
        }
        assert!((1..150).contains(&turn(engine, alone, &job.prompt, 0).1));
    }
}

#[test]
fn a_long_prompt_stalls_nobody() {
    let plan = compile(ATTENTION, &format!("--batch 16 {NARROW}"));
    let rows = widest(&plan);
    let (mut engine, mut alone) = (load(&plan, host()), load(&plan, host()));
    let guests = [(240, 1), (1, 60), (40, 1)].map(|(length, tokens)| Guest::new(job(0, prompt(1, length), tokens), 0));
    let order = serve(&mut engine, &mut alone, &guests);
    // Guest 1 gets a token at every step, so it is the clock. The prompts take turns at the spare rows.
    let steps_until =
        |guest: usize| order.iter().take_while(|&&other| other != guest).filter(|&&other| other == 1).count();
    assert!(steps_until(0) >= 240 / rows, "{order:?}");
    assert!(steps_until(2) <= 2 * 40usize.div_ceil(rows - 2), "{order:?}");
}

#[test]
fn more_sequences_than_rows_take_turns() {
    let plan = compile(ATTENTION, &format!("--batch 40 {NARROW}"));
    assert!(widest(&plan) < 36);
    let (mut engine, mut alone) = (load(&plan, host()), load(&plan, host()));
    let guests: Vec<_> = (0..36).map(|number| Guest::new(job(number, vec![number], 12), 0)).collect();
    let (order, mut counts) = (serve(&mut engine, &mut alone, &guests), [0; 36]);
    for &guest in &order {
        counts[guest] += 1;
        // A step reports in the order of the slots, which may put one a second token ahead for a moment.
        assert!(counts[guest] <= counts.iter().min().unwrap() + 2, "{order:?}");
    }
}

#[test]
fn the_ring_of_events_wraps_without_stopping_the_device() {
    let plan = compile(ATTENTION, "--batch 8");
    let (mut engine, mut alone) = (load(&plan, host()), load(&plan, host()));
    let guests: Vec<_> = (0..8).map(|number| Guest::new(job(number, vec![number], 150), 0)).collect();
    assert!(serve(&mut engine, &mut alone, &guests).len() > RING_EVENTS as usize);
    assert_eq!(engine.round_trips(), 1);
}

#[test]
fn the_host_is_not_in_the_token_loop() {
    let sandbox = Sandbox::with_preset(ATTENTION);
    for device in ["host", "emu"] {
        let round_trips = |tokens: u32| {
            let options = "--cores 4 --ids 1,2 --ignore-eos --top-k 9 --presence-penalty 1 --seed 1";
            sandbox.json(&format!("run model.gguf {options} -n {tokens} --device {device}"))["stats"]["host_round_trips"].take()
        };
        assert_eq!([round_trips(2), round_trips(12)], [1, 1]);
    }
}
