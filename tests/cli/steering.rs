//! Masks, biases and given tokens on each device. These drive the engine, to choose when a mask arrives.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};

use vttc_runtime::{Bias, CheckedPlan, Device, Engine, Finish, Grammar, Job, Masker, Plan, Token};
use vttc_testkit::{Config, Random};

use crate::batching::{bits, host, hostile, job, load, prompt};
use crate::support::{Sandbox, chip};

/// Two whole chunks of the sampler, and a part of a block.
pub const VOCABULARY: usize = 4200;

fn compile(preset: &str) -> Arc<CheckedPlan> {
    let blocks = if preset.starts_with("llama") { 1 } else { 2 };
    let sandbox = Sandbox::with_model(&Config { blocks, vocabulary: VOCABULARY, ..Config::preset(preset) });
    sandbox.ok("compile model.gguf -o plan --ctx 256 --batch 2 --cores 4");
    Arc::new(vttc_runtime::check(Plan::open(&sandbox.path("plan")).unwrap()).unwrap())
}

/// Allows a few tokens, which depend on the last. With a gate, it takes a message from that before each mask.
#[derive(Clone, Debug, Default)]
pub struct Scattered(Option<Arc<Mutex<Receiver<()>>>>);

fn allowed(last: Option<u32>) -> Vec<u32> {
    let mut random = Random::new(last.map_or(0, |token| u64::from(token) + 1));
    (0..8).map(|_| random.below(VOCABULARY) as u32).collect()
}

impl Grammar for Scattered {
    fn masker(&self) -> Box<dyn Masker> {
        Box::new(self.clone())
    }
}

impl Masker for Scattered {
    fn mask(&mut self, last: Option<u32>) -> Option<Vec<u32>> {
        self.0.as_ref().map_or(Some(()), |gate| gate.lock().unwrap().recv().ok())?;
        let mut words = vec![0; VOCABULARY.div_ceil(32)];
        allowed(last).into_iter().for_each(|token| words[token as usize / 32] |= 1 << (token % 32));
        Some(words)
    }
}

pub fn masked(mut job: Job, grammar: Scattered) -> Job {
    job.grammar = Some(Arc::new(grammar));
    job
}

fn ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}

fn logprob(engine: &mut Engine, prompt: &[u32], token: u32) -> f32 {
    let mut job = Job::new(prompt.to_vec(), 1);
    job.given = vec![token];
    engine.generate(&job).unwrap().0[0].logprob
}

#[test]
fn a_greedy_job_takes_the_allowed_token_that_is_likeliest_with_its_bias() {
    let mut engine = load(&compile("llama-q4_k_m"), host());
    let mut greedy = masked(Job::new(prompt(1, 5), 8), Scattered::default());
    let amount = |token: u32| if token.is_multiple_of(5) { (token % 7) as f32 - 1.5 } else { 0.0 };
    greedy.biases = (0..VOCABULARY as u32).step_by(5).map(|token| Bias { token, amount: amount(token) }).collect();
    let (mut history, mut last, mut bias_decided) = (greedy.prompt.clone(), None, false);
    for token in engine.generate(&greedy).unwrap().0 {
        let scored: Vec<_> = allowed(last).into_iter().map(|id| (id, logprob(&mut engine, &history, id))).collect();
        let best =
            |score: &dyn Fn(&(u32, f32)) -> f32| *scored.iter().max_by(|a, b| score(a).total_cmp(&score(b))).unwrap();
        assert_eq!((token.id, token.logprob), best(&|&(id, logprob)| logprob + amount(id)));
        bias_decided |= token.id != best(&|&(_, logprob)| logprob).0;
        history.push(token.id);
        last = Some(token.id);
    }
    assert!(bias_decided);
}

#[test]
fn no_way_of_sampling_leaves_the_mask() {
    let mut engine = load(&compile("llama-q4_k_m"), host());
    for (number, top_k) in [(1, 0), (2, 6), (3, 0), (5, 40), (6, 3000)] {
        let mut job = masked(job(number, prompt(2, 3), 40), Scattered::default());
        job.sampling.top_k = top_k;
        let tokens = ids(&engine.generate(&job).unwrap().0);
        let lasts = [None].into_iter().chain(tokens.iter().copied().map(Some));
        assert!(tokens.len() == 40 && tokens.iter().zip(lasts).all(|(token, last)| allowed(last).contains(token)));
    }
}

#[test]
fn given_tokens_get_the_logprobs_that_they_were_generated_with() {
    let plan = compile("qwen35-q4_k_m");
    let (mut engine, mut whole) = (load(&plan, host()), job(1, prompt(3, 14), 5));
    let tokens = engine.generate(&whole).unwrap().0;
    whole.given = ids(&tokens[..3]);
    // A given token ends nothing, and the seed would have chosen others.
    whole.stop_tokens = vec![tokens[0].id];
    assert_eq!(bits(&engine.generate(&whole).unwrap().0), bits(&tokens));
    (whole.sampling.seed, whole.max_tokens) = ([7, 7], 3);
    assert_eq!(bits(&load(&plan, hostile(1)).generate(&whole).unwrap().0), bits(&tokens[..3]));
}

/// Lets each mask be worked out only after a neighbour has gone through a whole job, so every one is late.
fn with_late_masks(engine: &mut Engine, steered: &Job) -> Vec<Token> {
    let (open, gate) = mpsc::channel();
    let slot = engine.submit(&masked(steered.clone(), Scattered(Some(Arc::new(Mutex::new(gate)))))).unwrap();
    let mut tokens = Vec::new();
    for _ in 0..steered.max_tokens {
        engine.submit(&job(0, prompt(5, 1), 2)).unwrap();
        while engine.free_slots() == 0 {
            assert!(engine.poll().unwrap().iter().all(|update| update.slot != slot));
        }
        open.send(()).unwrap();
        let mut updates = std::iter::repeat_with(|| engine.poll().unwrap()).flatten();
        tokens.extend(updates.next().unwrap().token);
    }
    tokens
}

fn late_masks_change_nothing(preset: &str, device: fn() -> Device) {
    let (plan, mut steered) = (compile(preset), job(2, prompt(4, 3), 3));
    steered.biases = allowed(None).into_iter().step_by(2).map(|token| Bias { token, amount: 3.0 }).collect();
    let timely = masked(steered.clone(), Scattered::default());
    let expected = bits(&load(&plan, host()).generate(&timely).unwrap().0);
    assert_eq!(bits(&with_late_masks(&mut load(&plan, host()), &steered)), expected);
    let mut engine = load(&plan, device());
    assert_eq!(bits(&engine.generate(&timely).unwrap().0), expected);
    assert_eq!(bits(&with_late_masks(&mut engine, &steered)), expected);
}

#[test]
fn a_late_mask_changes_nothing_and_holds_nobody_up() {
    late_masks_change_nothing("llama-q4_k_m", || hostile(3));
}

#[test]
fn nor_does_it_with_recurrent_state() {
    late_masks_change_nothing("qwen35-q4_k_m", || Device::Chip(chip()));
}

#[test]
fn nor_with_windows() {
    late_masks_change_nothing("gemma3-f32", host);
}

#[test]
fn a_grammar_that_fails_ends_its_own_job() {
    let (mut engine, (open, gate)) = (load(&compile("llama-q4_k_m"), host()), mpsc::channel());
    open.send(()).unwrap();
    drop(open);
    let failing = masked(job(0, prompt(6, 3), 5), Scattered(Some(Arc::new(Mutex::new(gate)))));
    let (tokens, finish) = engine.generate(&failing).unwrap();
    assert!(finish == Finish::GrammarFailed && tokens.len() <= 1);
    assert_eq!(engine.generate(&job(0, prompt(6, 3), 5)).unwrap().1, Finish::MaxTokens);
}

#[test]
fn recurrent_jobs_under_masks_give_side_by_side_what_they_give_alone() {
    let mut engine = load(&compile("qwen35-q4_k_m"), host());
    let jobs = [1, 2].map(|number| masked(job(number, prompt(number.into(), 9), 40), Scattered::default()));
    let alone = jobs.each_ref().map(|job| bits(&engine.generate(job).unwrap().0));
    let (slots, mut tokens) = (jobs.each_ref().map(|job| engine.submit(job).unwrap()), [Vec::new(), Vec::new()]);
    while !engine.is_idle() {
        engine.poll().unwrap().into_iter().for_each(|update| tokens[update.slot].extend(update.token));
    }
    assert_eq!(slots.map(|slot| bits(&tokens[slot])), alone);
}
