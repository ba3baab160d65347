//! The sampler against plain arithmetic, on models whose logits are the same known numbers at every position.

use serde_json::Value;
use vttc_testkit::{Config, Random, Tensor};

use crate::support::{Sandbox, chip_name};

/// Three chunks of the survey, the last ending in part of a block.
const VOCABULARY: usize = 4500;
const HIDDEN: usize = 32;

/// Every embedding is all ones and the block adds nothing, so the logits follow from the head's first column.
fn model(logits: &[f32]) -> Sandbox {
    let shape = Config {
        blocks: 1,
        hidden: HIDDEN,
        feed_forward: 32,
        heads: 1,
        kv_heads: 1,
        head_dim: 32,
        ..Config::preset("llama-f32")
    };
    let mut gguf = Config { vocabulary: logits.len(), epsilon: 1e-12, ..shape }.gguf();
    let mut set = |name: &str, value: &dyn Fn(usize) -> f32| {
        let tensor = gguf.tensor_mut(name);
        let values: Vec<f32> = (0..tensor.shape.iter().product()).map(value).collect();
        *tensor = Tensor::f32(name, &tensor.shape, &values);
    };
    set("token_embd.weight", &|_| 1.0);
    // Doubling lets finite weights give infinite logits.
    set("output_norm.weight", &|_| 2.0);
    set("blk.0.attn_output.weight", &|_| 0.0);
    set("blk.0.ffn_down.weight", &|_| 0.0);
    let half = |token: usize| (logits[token] / 2.0).clamp(f32::MIN, f32::MAX);
    set("output.weight", &|index| if index % HIDDEN == 0 { half(index / HIDDEN) } else { 0.0 });
    let sandbox = Sandbox::new();
    gguf.write(&sandbox.path("model.gguf")).unwrap();
    sandbox.ok("compile model.gguf -o plan --precision exact --cores 3");
    sandbox
}

/// A long tail under a few dozen likely tokens, some of them at the ends of blocks and chunks.
fn peaked(vocabulary: usize) -> Vec<f32> {
    let mut random = Random::new(7);
    let mut logits: Vec<f32> = (0..vocabulary).map(|_| random.between(-9.0, -2.0)).collect();
    let likely: Vec<usize> = (0..34).map(|_| random.below(vocabulary)).collect();
    for token in [0, 255, 256, 2047, 2048, vocabulary - 1].into_iter().chain(likely) {
        logits[token] = random.between(-1.0, 4.0);
    }
    logits
}

/// Nearly flat, with only five different values.
fn terraced() -> Vec<f32> {
    let mut random = Random::new(8);
    (0..VOCABULARY).map(|_| random.below(5) as f32 * 0.25 - 0.625).collect()
}

#[derive(Clone, Copy, Debug)]
struct Setting {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    min_p: f64,
    /// Repetition, presence and frequency.
    penalties: [f64; 3],
}

const PLAIN: Setting = Setting { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, penalties: [1.0, 0.0, 0.0] };

impl Setting {
    fn run(self, sandbox: &Sandbox, prompt: &[usize], rest: &str) -> Value {
        let Setting { temperature, top_k, top_p, min_p, penalties: [repetition, presence, frequency] } = self;
        let ids = prompt.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let filters = format!("--temperature {temperature} --top-k {top_k} --top-p {top_p} --min-p {min_p}");
        let penalties =
            format!("--repetition-penalty {repetition} --presence-penalty {presence} --frequency-penalty {frequency}");
        let arguments = format!("run plan --threads 1 --ignore-eos --ids {ids} {filters} {penalties} {rest}");
        sandbox.json(&arguments)["runs"][0].take()
    }

    fn scores(self, logits: &[f32], prompt: &[usize], output: &[usize]) -> Vec<f64> {
        let ([repetition, presence, frequency], mut seen) = (self.penalties, vec![None; logits.len()]);
        prompt.iter().for_each(|&token| seen[token] = Some(0.0));
        output.iter().for_each(|&token| seen[token] = Some(seen[token].unwrap_or(0.0) + 1.0));
        let score = |(&logit, seen): (&f32, Option<f64>)| match (f64::from(logit), seen) {
            (logit, None) => logit,
            (logit, Some(times)) => {
                let scaled = if logit > 0.0 { logit / repetition } else { logit * repetition };
                scaled - presence * times.min(1.0) - frequency * times
            }
        };
        logits.iter().zip(seen).map(score).collect()
    }

    /// The tokens that may be drawn and their probabilities, likeliest first.
    fn distribution(self, scores: &[f64]) -> Vec<(usize, f64)> {
        let order = ranked(scores);
        let weight = |token: usize| ((scores[token] - scores[order[0]]) / self.temperature).exp();
        let top_k = &order[..if self.top_k == 0 { order.len() } else { self.top_k.min(order.len()) }];
        let (whole, mut kept, mut sum) = (top_k.iter().map(|&token| weight(token)).sum::<f64>(), Vec::new(), 0.0);
        for &token in top_k {
            if kept.is_empty() || (sum < self.top_p * whole && weight(token) >= self.min_p) {
                kept.push(token);
                sum += weight(token);
            }
        }
        kept.into_iter().map(|token| (token, weight(token) / sum)).collect()
    }
}

/// Largest first, and the lower token first among equals.
fn ranked<T: PartialOrd>(values: &[T]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[b].partial_cmp(&values[a]).unwrap());
    order
}

fn tokens(run: &Value) -> Vec<usize> {
    serde_json::from_value(run["ids"].clone()).unwrap()
}

/// Pearson's test, with neighbouring cells pooled until each expects 20.
fn assert_fits(cells: impl Iterator<Item = (f64, f64)>, what: &str) {
    let mut pooled = vec![(0.0, 0.0)];
    for (seen, expected) in cells {
        let last = pooled.last_mut().unwrap();
        if last.1 < 20.0 { *last = (last.0 + seen, last.1 + expected) } else { pooled.push((seen, expected)) }
    }
    if let [.., before, last] = &mut pooled[..]
        && last.1 < 20.0
    {
        *before = (before.0 + last.0, before.1 + last.1);
        pooled.pop();
    }
    let statistic: f64 = pooled.iter().map(|(seen, expected)| (seen - expected).powi(2) / expected).sum();
    // Laurent and Massart (2000), lemma 1: chi-square with d degrees passes d + 2√(dx) + 2x with a chance under e^-x.
    let (degrees, x) = ((pooled.len() - 1) as f64, 1e4f64.ln());
    let threshold = degrees + 2.0 * (degrees * x).sqrt() + 2.0 * x;
    assert!(statistic < threshold, "{what}: chi-square is {statistic:.1} with {degrees} degrees, over {threshold:.1}");
}

fn assert_draws(sandbox: &Sandbox, logits: &[f32], prompt: &[usize], setting: Setting) {
    let drawn = tokens(&setting.run(sandbox, prompt, "-n 1500 --seed 11"));
    let mut cells = setting.distribution(&setting.scores(logits, prompt, &[]));
    assert_eq!(cells, setting.distribution(&setting.scores(logits, prompt, &drawn)), "{setting:?} must not drift");
    let mut counts = vec![0.0; logits.len()];
    drawn.iter().for_each(|&token| counts[token] += 1.0);
    let kept: f64 = cells.iter().map(|&(token, _)| counts[token]).sum();
    assert_eq!(kept, 1500.0, "{setting:?} drew tokens that it should drop");
    // Pooling by rank shows a wrong cut, and pooling by token a wrong block.
    for order in ["rank", "token"] {
        assert_fits(cells.iter().map(|&(token, p)| (counts[token], p * kept)), &format!("{setting:?} by {order}"));
        cells.sort_by_key(|&(token, _)| token);
    }
}

#[test]
fn draws_follow_a_peaked_distribution() {
    let logits = peaked(VOCABULARY);
    let sandbox = model(&logits);
    for setting in [
        PLAIN,
        Setting { temperature: 0.5, ..PLAIN },
        Setting { temperature: 2.0, top_k: 5000, ..PLAIN },
        Setting { top_k: 5, ..PLAIN },
        Setting { top_p: 0.5, ..PLAIN },
        Setting { top_p: 0.0, ..PLAIN },
        Setting { min_p: 0.3, ..PLAIN },
        Setting { min_p: 1.0, ..PLAIN },
        Setting { temperature: 3.0, top_k: 12, top_p: 0.6, ..PLAIN },
        Setting { temperature: 1.5, top_k: 40, top_p: 0.9, min_p: 0.4, ..PLAIN },
    ] {
        assert_draws(&sandbox, &logits, &[1], setting);
    }
    // All that can be drawn is in the prompt already, so the scores stay as they are.
    assert_draws(&sandbox, &logits, &ranked(&logits)[..60], Setting { top_k: 20, penalties: [2.5, 0.0, 0.0], ..PLAIN });
}

#[test]
fn draws_follow_a_flat_distribution_with_ties() {
    let logits = terraced();
    let sandbox = model(&logits);
    for setting in [
        Setting { top_k: 7, ..PLAIN },
        Setting { top_p: 0.004, ..PLAIN },
        Setting { top_p: 0.7, ..PLAIN },
        Setting { min_p: 0.7, ..PLAIN },
    ] {
        assert_draws(&sandbox, &logits, &[1], setting);
    }
}

/// One token too many or too few moves the boundaries between the others in its block, and so changes some draws.
#[test]
fn a_large_top_k_draws_as_if_the_other_tokens_were_not_there() {
    let mut logits = terraced();
    // The first cut is found by walking and the others by bisection. The last alone does not part equal logits.
    for (token, logit) in logits.iter_mut().enumerate() {
        *logit = if token < 2048 { *logit + 1.0 } else { 0.25 - (token / 256) as f32 / 64.0 };
    }
    let sandbox = model(&logits);
    for top_k in [400, 2200, 2304] {
        let mut cut = logits.clone();
        ranked(&logits)[top_k..].iter().for_each(|&token| cut[token] = -1e4);
        let draw = |sandbox: &Sandbox, top_k| tokens(&Setting { top_k, ..PLAIN }.run(sandbox, &[1], "-n 300 --seed 5"));
        assert_eq!(draw(&sandbox, top_k), draw(&model(&cut), 0), "top-k {top_k}");
    }
}

#[test]
fn penalties_count_the_prompt_and_the_output() {
    let mut logits = peaked(VOCABULARY);
    logits.iter_mut().for_each(|logit| *logit -= 2.0);
    let (sandbox, order) = (model(&logits), ranked(&logits));
    // The history takes two reads, and the output crosses from one of its records into the next.
    let mut prompt = vec![order[100]; 2290];
    (prompt[0], prompt[1], prompt[2047], prompt[2048], prompt[2289]) =
        (order[0], order[0], order[3], order[5], order[1]);
    for (prompt, penalties) in [
        (&prompt[..], [1.3, 0.4, 0.15]),
        (&prompt[..3], [3.0, 0.0, 0.0]),
        (&prompt[..3], [1.0, 1.5, 0.0]),
        (&prompt[..3], [1.0, 0.0, 0.7]),
        (&prompt[..3], [0.5, 2.0, -0.01]),
    ] {
        let setting = Setting { temperature: 0.0, penalties, ..PLAIN };
        let mut expected = Vec::new();
        for _ in 0..60 {
            expected.push(ranked(&setting.scores(&logits, prompt, &expected))[0]);
        }
        assert_eq!(tokens(&setting.run(&sandbox, prompt, "-n 60")), expected, "{penalties:?}");
    }
}

#[test]
fn logprobs_are_the_models_own_whatever_the_setting() {
    // The last has more chunks than a pair of vectors holds.
    for logits in [peaked(VOCABULARY), terraced(), peaked(140_000)] {
        let (sandbox, order) = (model(&logits), ranked(&logits));
        let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        // A sum has up to 64 + 5 + 4 + 5 roundings. Each of the logit, two exps, ln and the differences errs by a few
        // units in the last place of a number below 16, for which 16 units each is room.
        let tolerance = (78.0 + 16.0 * 16.0) * 2f64.powi(-24);
        let check = |token: usize, logprob: &Value| {
            let expected = f64::from(logits[token]) - log_total;
            assert!((logprob.as_f64().unwrap() - expected).abs() < tolerance, "{token}: {logprob}, not {expected}");
        };
        let greedy = Setting { temperature: 0.0, ..PLAIN };
        let plain = greedy.run(&sandbox, &[1], "-n 1");
        assert_eq!((tokens(&plain), plain.get("top")), (vec![order[0]], None));
        let busy = Setting { temperature: 2.0, top_k: 30, penalties: [1.5, 0.5, 0.5], ..PLAIN };
        for (setting, count) in [(greedy, 3), (busy, 20)] {
            let run = setting.run(&sandbox, &order[..2], &format!("-n 6 --seed 1 --top-logprobs {count}"));
            for (step, token) in tokens(&run).into_iter().enumerate() {
                check(token, &run["logprobs"][step]);
                let top = run["top"][step].as_array().unwrap();
                assert_eq!(
                    top.iter().map(|top| top["id"].as_u64().unwrap() as usize).collect::<Vec<_>>(),
                    order[..count]
                );
                top.iter().zip(&order).for_each(|(top, &token)| check(token, &top["logprob"]));
                assert_eq!(top[0]["logprob"], plain["logprobs"][0]);
            }
        }
    }
}

fn assert_same_bits_as_the_host(device: &str) {
    let logits = peaked(VOCABULARY);
    let sandbox = model(&logits);
    for setting in [
        Setting { temperature: 2.0, top_p: 0.3, min_p: 0.01, ..PLAIN },
        Setting { top_k: 10, top_p: 0.8, min_p: 0.3, penalties: [1.2, 0.5, 0.3], ..PLAIN },
        Setting { temperature: 9.0, top_k: 3000, penalties: [1.0, 0.0, 0.3], ..PLAIN },
    ] {
        let rest = |device| format!("-n 4 --seed 3 --top-logprobs 3 --device {device}");
        let run = |device| setting.run(&sandbox, &ranked(&logits)[..2], &rest(device));
        assert_eq!(run(device), run("host"), "{setting:?}");
    }
}

#[test]
fn the_hostile_emulator_samples_the_hosts_bits() {
    assert_same_bits_as_the_host("emu:1");
}

#[test]
fn the_simulator_samples_the_hosts_bits() {
    assert_same_bits_as_the_host(chip_name());
}

#[test]
fn each_half_of_the_seed_counts_and_none_means_a_new_one() {
    let sandbox = model(&terraced());
    let draw = |seed: &str| tokens(&PLAIN.run(&sandbox, &[1], &format!("-n 8 {seed}")));
    assert_eq!(draw("--seed 1"), draw("--seed 1"));
    assert_ne!(draw("--seed 1"), draw("--seed 2"));
    assert_ne!(draw("--seed 1"), draw("--seed 4294967297"));
    assert_ne!(draw(""), draw(""));
}

#[test]
fn logits_that_overflow_still_give_tokens() {
    for odd in [f32::INFINITY, f32::NEG_INFINITY] {
        let mut logits = terraced();
        logits.iter_mut().step_by(3).for_each(|logit| *logit = odd);
        let sandbox = model(&logits);
        for top_k in [0, 9, 4000] {
            let setting = Setting { top_k, top_p: 0.5, min_p: 0.1, penalties: [1.1, 0.1, 0.1], ..PLAIN };
            let drawn = tokens(&setting.run(&sandbox, &[1], "-n 3 --seed 1 --top-logprobs 2"));
            assert!(drawn.len() == 3 && drawn.iter().all(|&token| token < VOCABULARY), "{odd}: {drawn:?}");
        }
    }
}

#[test]
fn a_setting_out_of_range_is_wrong_usage() {
    for (option, range) in
        [("--temperature -1", "0 to 100"), ("--top-p nan", "0 to 1"), ("--top-logprobs 21", "0..=20")]
    {
        let output = Sandbox::new().output(&format!("run plan --ids 1 --json {option}"));
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(range), "{option}");
    }
}

#[test]
fn chat_wraps_the_prompt_in_the_models_template() {
    let sandbox = Sandbox::with_preset("qwen3-q4_k_m");
    std::fs::write(sandbox.path("by-hand"), r"<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n").unwrap();
    let run = |input: &str| sandbox.json(&format!("run model.gguf -n 2 {input}"))["runs"].take();
    assert_eq!(run("--chat -p hello"), run("--prompts by-hand"));
}
