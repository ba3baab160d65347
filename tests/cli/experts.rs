//! Mixtures of experts, on every device.

use std::sync::Arc;

use serde_json::Value;
use vttc_ir::Encoding::{self, *};
use vttc_testkit::{Config, Experts, Gguf, Tensor};

use crate::support::{Sandbox, chip_name, ids};

/// One block, whose experts' matrices take these types in turn.
fn mixture(experts: Experts, [hidden, feed_forward]: [usize; 2], types: &'static [Encoding]) -> Config {
    let encoding =
        Arc::new(|name: &str, place: usize| if name.contains("_exps") { types[place % types.len()] } else { Q4_0 });
    let (experts, llama) = (Some(experts), Config::preset("llama-f32"));
    Config { blocks: 1, hidden, feed_forward, heads: 2, kv_heads: 1, head_dim: 32, experts, encoding, ..llama }
}

fn sandbox(gguf: &Gguf) -> Sandbox {
    let sandbox = Sandbox::new();
    gguf.write(&sandbox.path("model.gguf")).unwrap();
    sandbox
}

/// Logprobs are printed with as many digits as tell f32 values apart, so equal text means equal bits.
fn runs(sandbox: &Sandbox, prompt: u32, options: &str) -> Value {
    sandbox.json(&format!("run model.gguf --ctx 128 --ids {} -n 2 --ignore-eos {options}", ids(prompt)))["runs"].take()
}

/// Each op is inside its bound on the host, and the other devices give the host's bits.
fn assert_sound(gguf: &Gguf, prompt: u32, options: &str) {
    let sandbox = sandbox(gguf);
    std::fs::write(sandbox.path("prompts"), "The capital of France is Paris, and that of Italy").unwrap();
    sandbox.ok(&format!("check model.gguf --prompts prompts -n 2 --bisect {options}"));
    let expected = runs(&sandbox, prompt, options);
    for device in ["host:portable --cores 1".into(), "emu:1 --cores 9".into(), format!("{} --cores 3", chip_name())] {
        assert_eq!(runs(&sandbox, prompt, &format!("{options} --device {device}")), expected, "{device} {options}");
    }
}

/// With four experts, 45 rows make groups of every number of octets. A band of 1024 columns is several chunks.
#[test]
fn k_quants_in_large_groups() {
    assert_sound(&mixture(Experts::new(2, 4), [1024, 256], &[Q4_K, Q6_K, Q5_K]).gguf(), 45, "");
}

/// As gpt-oss has them. The banks then do not divide an expert's bands.
#[test]
fn biases_and_rows_that_end_inside_a_tile() {
    let gguf = mixture(Experts { biased: true, ..Experts::new(3, 8) }, [1056, 160], &[MXFP4, Q8_0, Q5_0]).gguf();
    assert_sound(&gguf, 11, "");
    let narrow = mixture(Experts { biased: true, ..Experts::new(1, 3) }, [288, 32], &[Q4_1, MXFP4]).gguf();
    assert_sound(&narrow, 11, "--precision exact --no-minus-zero");
}

/// The experts get from a few rows to three groups. A pre-pass then goes through a whole band, whose last tile may be short.
/// With 2560 columns, L1 holds only two groups' activations at a time.
#[test]
fn a_wide_step_takes_its_groups_in_bunches() {
    let biased = Experts { biased: true, ..Experts::new(2, 5) };
    for (config, prompt) in [
        (mixture(Experts::new(2, 3), [512, 256], &[Q4_K, Q6_K, Q5_K]), 110),
        (mixture(biased, [288, 160], &[MXFP4, Q5_0, Q8_0]), 67),
        (mixture(Experts::new(2, 2), [2560, 96], &[Q4_0]), 70),
        (mixture(Experts::new(5, 70), [64, 32], &[Q4_0]), 67),
    ] {
        let sandbox = sandbox(&config.gguf());
        // A plan for one core has no wide trace.
        let expected = runs(&sandbox, prompt, "--cores 1");
        for device in ["host".into(), "emu:1 --cores 9".into(), format!("{} --cores 3", chip_name())] {
            assert_eq!(runs(&sandbox, prompt, &format!("--device {device}")), expected, "{device} {prompt}");
        }
    }
}

#[test]
fn experts_that_are_not_quantised() {
    assert_sound(&mixture(Experts { biased: true, ..Experts::new(2, 3) }, [288, 96], &[F32, F16, BF16]).gguf(), 19, "");
}

/// 260 experts take two records of scores and three rounds of the tournament, and 13 are more than one run of terms.
#[test]
fn many_experts_with_biased_ranks_and_scales() {
    let mut gguf = mixture(Experts::new(13, 260), [64, 32], &[Q8_0, Q8_0, F16]).gguf();
    let vector = |factor: f32| Vec::from_iter((0..260).map(|expert| factor * (1 + expert * 7 % 11) as f32));
    gguf.tensors.push(Tensor::f32("blk.0.exp_probs_b.bias", &[260], &vector(0.002)));
    gguf.tensors.push(Tensor::f32("blk.0.ffn_down_exps.scale", &[260], &vector(0.2)));
    assert_sound(&gguf, 5, "");
}

/// A router of zeros makes all scores tie, so every row goes to the first experts, and the others do not matter.
#[test]
fn ties_send_all_rows_to_the_first_experts() {
    let mut gguf = mixture(Experts::new(2, 4), [256, 256], &[Q4_K]).gguf();
    gguf.tensor_mut("blk.0.ffn_gate_inp.weight").data.fill(0);
    assert_sound(&gguf, 70, "");
    let without = |expert: usize| {
        let mut gguf = gguf.clone();
        let data = &mut gguf.tensor_mut("blk.0.ffn_up_exps.weight").data;
        let length = data.len() / 4;
        data[expert * length..][..length].fill(0);
        runs(&sandbox(&gguf), 9, "")
    };
    assert_eq!(without(2), without(3));
    assert_ne!(without(1), without(3));
}

#[test]
fn every_weight_type_stays_inside_its_bound() {
    const TYPES: [Encoding; 15] =
        [Q4_0, Q4_1, Q5_1, IQ4_NL, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS];
    let encoding = Arc::new(|name: &str, _| {
        let role = ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"].iter().position(|role| name.contains(role));
        role.map_or(Q4_0, |role| TYPES[3 * vttc_ir::split_layer(name).0.unwrap() + role])
    });
    assert_sound(&Config { blocks: 5, encoding, ..mixture(Experts::new(2, 3), [256, 256], &[]) }.gguf(), 3, "");
}

#[test]
fn a_batch_gives_each_sequence_its_own_bits() {
    let sandbox = Sandbox::with_model(&Config { blocks: 1, ..Config::preset("qwen35moe-q4_k_m") });
    std::fs::write(sandbox.path("prompts"), "Once\nupon a time there\nwas").unwrap();
    let run = |options: &str| {
        sandbox.json(&format!("run model.gguf --ctx 128 --prompts prompts -n 3 --ignore-eos {options}"))["runs"].take()
    };
    let alone = run("--batch 1");
    for device in ["host", "emu:2", chip_name()] {
        assert_eq!(run(&format!("--batch 3 --cores 5 --device {device}")), alone, "{device}");
    }
}

/// Older files have a tensor for each expert.
#[test]
fn joined_and_single_tensors_are_the_same_model() {
    let apart = mixture(Experts::new(2, 3), [64, 32], &[Q8_0]).gguf();
    let (mut joined, mut single) = (apart.clone(), apart.clone());
    let mut experts_of = |role: &str| {
        let whole = single.tensor_mut(&format!("blk.0.{role}_exps.weight")).clone();
        let parts: Vec<Vec<u8>> = whole.data.chunks(whole.data.len() / 3).map(<[u8]>::to_vec).collect();
        single.remove(&whole.name);
        for (expert, data) in parts.iter().cloned().enumerate() {
            let tensor = Tensor::new(&format!("blk.0.{role}.{expert}.weight"), &[64, 32], Q8_0);
            single.tensors.push(Tensor { data, ..tensor });
        }
        joined.remove(&whole.name);
        parts
    };
    let data = experts_of("ffn_gate").into_iter().zip(experts_of("ffn_up")).flat_map(|(gate, up)| [gate, up].concat());
    joined
        .tensors
        .push(Tensor { data: data.collect(), ..Tensor::new("blk.0.ffn_gate_up_exps.weight", &[64, 64, 3], Q8_0) });
    let expected = runs(&sandbox(&apart), 9, "");
    for gguf in [joined, single] {
        let sandbox = sandbox(&gguf);
        assert_eq!(runs(&sandbox, 9, ""), expected);
        assert_eq!(sandbox.json("report model.gguf")["skipped_bytes"], 0);
    }
}

#[test]
fn what_is_not_supported_is_named() {
    let refusal = |change: &dyn Fn(&mut Gguf), config: &Config| {
        let mut gguf = config.gguf();
        change(&mut gguf);
        let output = sandbox(&gguf).output("compile model.gguf -o plan");
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    let config = mixture(Experts::new(2, 4), [64, 32], &[F16]);
    for (key, value, words) in [
        ("llama.expert_group_count", 2, "groups of experts"),
        ("llama.expert_used_count", 5, "expert_used_count` is 5"),
        ("llama.expert_count", 3, "ffn_up_exps.weight` has the shape [64, 32, 4]"),
    ] {
        let message = refusal(&|gguf| gguf.set(key, value), &config);
        assert!(message.contains(words), "{message}");
    }
    assert!(refusal(&|_| (), &mixture(Experts::new(33, 40), [64, 32], &[F16])).contains("33 experts for each token"));
    assert!(refusal(&|_| (), &mixture(Experts::new(2, 4), [64, 48], &[F16])).contains("48 is not a multiple of 32"));
}

#[test]
fn the_report_counts_the_chosen_experts_alone() {
    let report = |experts| Sandbox::with_model(&mixture(experts, [256, 256], &[Q8_0])).json("report model.gguf");
    let [few, more] = [Experts::new(2, 8), Experts::new(3, 8)].map(report);
    let read = |report: &Value| report["weights"]["read_per_token"].as_u64().unwrap();
    assert_eq!(read(&more) - read(&few), 3 * 256 * Q8_0.row_bytes(256) as u64);
    assert_eq!(few["weights"]["stored"], more["weights"]["stored"]);
    let roofline = few["estimate"]["roofline_tokens_per_s"].as_f64().unwrap();
    assert!((roofline * read(&few) as f64 / 512e9 - 1.0).abs() < 1e-9, "{roofline}");
}

/// If all rows took the same experts, a batch would read as many of 64 as of 2.
#[test]
fn the_emulated_bench_draws_experts_at_random() {
    let clocks = |count: usize| {
        let sandbox = Sandbox::with_model(&mixture(Experts::new(2, count), [256, 512], &[Q8_0]));
        let figures = sandbox.json("bench model.gguf --device emu --cores 8 --batch 8 --only batch");
        assert_eq!(figures["experts"], "drawn at random");
        let mut ops = figures["steps"][0]["by_op"].as_array().unwrap().iter();
        ops.find(|op| op["name"] == "ffn_down_exps").unwrap()["clocks"].as_u64().unwrap()
    };
    assert!(clocks(64) > 4 * clocks(2));
}

/// The reference's router is nudged, so that it swaps experts that score alike, and then by more than the band.
#[test]
fn the_check_tells_a_routers_near_tie_from_a_fault() {
    let mut gguf = mixture(Experts { biased: true, ..Experts::new(2, 8) }, [64, 32], &[F32]).gguf();
    let sandbox = sandbox(&gguf);
    sandbox.ok("compile model.gguf -o plan --precision exact");
    let mut check = |shift: f32| {
        let biases = gguf.tensor_mut("blk.0.ffn_gate_inp.bias");
        let (first, _) = biases.data.split_first_chunk_mut().unwrap();
        *first = (f32::from_le_bytes(*first) + shift).to_le_bytes();
        gguf.write(&sandbox.path("other.gguf")).unwrap();
        let output = sandbox.output("check plan --reference other.gguf -n 2 --no-bisect --json");
        let findings: Value = serde_json::from_slice(&output.stdout).unwrap();
        let count = |what: &str| findings["summary"]["routing"][what].as_u64().unwrap();
        (output.status.success(), count("near_ties") > 0, count("divergences") > 0)
    };
    assert_eq!(check(0.1), (true, true, false));
    assert_eq!(check(1.0), (false, true, true));
}

#[test]
fn whole_cards_agree() {
    let sandbox = Sandbox::with_model(&mixture(Experts::new(3, 5), [352, 96], &[Q4_0]));
    for target in ["p150", "p100"] {
        assert_eq!(runs(&sandbox, 9, &format!("--target {target} --device emu:1")), runs(&sandbox, 9, ""), "{target}");
    }
}
