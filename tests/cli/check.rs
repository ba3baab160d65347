//! `vttc check`: the gate, and bisection of faults that are planted in a plan.

use std::io::Write;

use safetensors::SafeTensors;
use serde_json::{Value, json};
use vttc_plan::lane::{Inst, REGISTERS, S, Transfer};
use vttc_plan::mailbox::port;
use vttc_plan::{Access, Extent, Manifest, Mode, Plan, PlanWriter, Sections, abi};
use vttc_testkit::Config;

use crate::support::{Sandbox, chip_name};

const SHORT: &str = "--prompts prompts.txt -n 4";

fn sandbox(config: &Config) -> Sandbox {
    let sandbox = Sandbox::with_model(config);
    std::fs::write(sandbox.path("prompts.txt"), "One two\nA cat sat\n").unwrap();
    sandbox
}

/// Standard output and standard error of a run that must exit with 1.
fn failure(sandbox: &Sandbox, arguments: &str) -> [String; 2] {
    let output = sandbox.output(arguments);
    let texts = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(1), "vttc {arguments}: {texts:?}");
    texts
}

fn failed_json(sandbox: &Sandbox, arguments: &str) -> Value {
    let [json, errors] = failure(sandbox, &format!("{arguments} --json"));
    let findings: Value = serde_json::from_str(&json).expect(&errors);
    assert_eq!(findings["passed"], false);
    findings
}

fn broken(op: &str, layer: usize) -> Value {
    json!({"kind": "broken", "op": format!("blk.{layer}.{op}"), "layer": layer})
}

/// Makes `faulty.plan` from `model.plan`, with sound checksums.
fn rewrite(sandbox: &Sandbox, edit: impl FnOnce(&mut Sections, &mut [u8])) {
    let plan = Plan::open(&sandbox.path("model.plan")).unwrap();
    let (mut sections, mut data) = (plan.sections.clone(), plan.data().unwrap().to_vec());
    edit(&mut sections, &mut data);
    let mut writer = PlanWriter::new(std::fs::File::create(sandbox.path("faulty.plan")).unwrap(), &sections).unwrap();
    writer.write_all(&data).unwrap();
    writer.finish().unwrap();
}

fn constant<'a>(sections: &Sections, data: &'a mut [u8], name: &str) -> (&'a mut [u8], usize) {
    let buffer = sections.manifest.buffers.iter().find(|buffer| buffer.name == name).unwrap();
    (&mut data[buffer.data.unwrap() as usize..][..buffer.bytes() as usize], buffer.record_bytes as usize)
}

#[test]
fn a_sound_model_passes_with_any_number_of_slots() {
    let sandbox = Sandbox::with_preset("qwen35-q4_k_m");
    let mut findings = sandbox.json("check model.gguf --batch 11");
    let summary = &findings["summary"];
    assert_eq!([&summary["prompts"], &summary["tokens"], &summary["divergences"]], [16, 256, 0]);
    assert_eq!(summary["arms"], json!({"different_tokens": 0, "different_bits": 0}));
    assert!(summary["logit_deviation"].as_f64().unwrap() > 2.0);
    assert!(findings["bisection"].is_null());
    assert_eq!(findings["runs"].take(), sandbox.json("check model.gguf")["runs"]);
}

#[test]
fn the_figures_follow_from_the_dumped_logits() {
    let sandbox = sandbox(&Config::preset("llama-q4_k_m"));
    let findings = sandbox.json(&format!("check model.gguf {SHORT} --dump tensors --html page.html"));
    let logprobs = |file: &str| -> Vec<f64> {
        let bytes = std::fs::read(sandbox.path(&format!("tensors/{file}.safetensors"))).unwrap();
        let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor("output").unwrap();
        let rows = tensor.data().as_chunks().0.rchunks(tensor.shape()[1]).next().unwrap();
        let logits: Vec<f64> = rows.iter().map(|bytes| f32::from_le_bytes(*bytes).into()).collect();
        logits.iter().map(|logit| logit - logits.iter().map(|logit| logit.exp()).sum::<f64>().ln()).collect()
    };
    let (own, expected, bisection) = (logprobs("device"), logprobs("reference"), &findings["bisection"]);
    let run = &findings["runs"][bisection["prompt"].as_u64().unwrap() as usize - 1];
    let last = |field: &str| run[field][3].as_f64().unwrap();
    let kl: f64 = expected.iter().zip(&own).map(|(p, q)| 1000.0 * p.exp() * (p - q)).sum();
    // Both are worked out in f64 from the same f32 logits.
    assert!(kl > 0.0 && (last("kl") - kl).abs() < 1e-9, "{kl} {run}");
    assert!((last("reference_logprobs") - expected[last("ids") as usize]).abs() < 1e-12);
    assert_eq!(bisection["verdict"]["kind"], "diffuse_drift");
    assert_eq!(bisection["verdict"]["contributors"][0]["dtype"], "int8+shift");

    let page = std::fs::read_to_string(sandbox.path("page.html")).unwrap();
    assert!(page.contains("diffuse drift") && page.contains("layer 1"));
    assert_eq!(page.matches("<circle").count(), 3 * bisection["ops"].as_array().unwrap().len());
}

#[test]
fn a_plan_alone_gives_the_reference_the_models_own_weights() {
    for preset in ["all-types", "columns-576", "llama3-q4_k_m", "qwen35-q4_k_m"] {
        let sandbox = sandbox(&Config::preset(preset));
        sandbox.ok("compile model.gguf -o model.plan");
        let alone = sandbox.json(&format!("check model.plan {SHORT}"));
        assert_eq!(alone, sandbox.json(&format!("check model.plan {SHORT} --reference model.gguf")), "{preset}");
    }
}

#[test]
fn another_engines_tokens_are_scored_the_same_way() {
    let sandbox = sandbox(&Config::preset("llama-q4_k_m"));
    let mut own = sandbox.json(&format!("check model.gguf {SHORT}"));
    let save = |runs: &Value| std::fs::write(sandbox.path("run.json"), runs.to_string()).unwrap();
    // As Notepad saves it, and as PowerShell redirects it.
    let marked = format!("\u{feff}{own}");
    for bytes in [marked.as_bytes().to_vec(), marked.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        std::fs::write(sandbox.path("run.json"), bytes).unwrap();
        let scored = sandbox.json("check model.gguf --against run.json --threads 1");
        for field in ["gaps", "reference_logprobs"] {
            assert_eq!(scored["runs"][1][field], own["runs"][1][field]);
        }
    }

    let best = own["runs"][1]["reference_ids"][3].as_u64().unwrap();
    let mut logprob_of = |id: u64, options: &str| {
        own["runs"][1]["ids"][3] = id.into();
        save(&own);
        let output = sandbox.output(&format!("check model.gguf --against run.json --json {options}"));
        let findings: Value = serde_json::from_slice(&output.stdout).unwrap();
        (findings["runs"][1]["reference_logprobs"][3].as_f64().unwrap(), findings)
    };
    let (highest, (lower, findings)) = (logprob_of(best, "").0, logprob_of(best ^ 1, ""));
    let gap = 1000.0 * (highest - lower);
    assert_eq!(findings["runs"][1]["gaps"][3], gap);
    assert_eq!([&findings["summary"]["divergences"], &findings["summary"]["prompts_beyond_band"]], [1, 1]);
    let [text, _] = failure(&sandbox, &format!("check model.gguf --against run.json --band {}", gap - 1.0));
    assert!(text.contains(&format!("!{gap:.0}")) && text.contains("FAIL: 1 of 2 prompts"), "{text}");
    assert!(sandbox.ok(&format!("check model.gguf --against run.json --band {}", gap + 1.0)).contains("0 divergences"));
}

#[test]
fn a_scrambled_tensor_fails_the_gate_and_is_found() {
    let config = Config::preset("qwen3-q4_k_m");
    let (sandbox, mut gguf) = (sandbox(&config), config.gguf());
    gguf.tensor_mut("blk.1.ffn_down.weight").data.rotate_left(144);
    gguf.write(&sandbox.path("scrambled.gguf")).unwrap();
    let [text, _] = failure(&sandbox, "check scrambled.gguf --reference model.gguf -n 4");
    assert!(text.contains("verdict: op blk.1.ffn_down in layer 1 breaks its bound"), "{text}");
    let findings = failed_json(&sandbox, "check scrambled.gguf --reference model.gguf -n 4 --no-bisect");
    assert!(findings["summary"]["divergences"].as_u64().unwrap() > 0 && findings["bisection"].is_null());
}

/// On 33 cores a wide step makes the gate in swaths, and on two chips it sends attention's result on quantised.
#[test]
fn a_long_prompt_is_bisected_around_what_a_wide_step_does_not_keep() {
    let config = Config { blocks: 1, heads: 8, head_dim: 64, feed_forward: 1280, ..Config::preset("llama-q4_k_m") };
    let (sandbox, mut gguf) = (Sandbox::with_model(&config), config.gguf());
    gguf.tensor_mut("blk.0.attn_q.weight").data.rotate_left(144);
    gguf.write(&sandbox.path("scrambled.gguf")).unwrap();
    std::fs::write(sandbox.path("prompts.txt"), "qzx ".repeat(25)).unwrap();
    let long = "--ctx 128 --prompts prompts.txt --bisect";
    for (options, hidden) in [("--cores 33", "blk.0.ffn_gate"), ("--cores 4 --chips 2", "blk.0.attention")] {
        // A second token comes from a narrow step.
        for tokens in [1, 2] {
            let bisection = sandbox.json(&format!("check model.gguf {long} {options} -n {tokens}"))["bisection"].take();
            assert!(bisection["hidden_ops"].as_array().unwrap().contains(&hidden.into()), "{bisection}");
            assert_eq!(bisection["ops"].as_array().unwrap().iter().any(|op| op["name"] == hidden), tokens == 2);
        }
        let findings =
            failed_json(&sandbox, &format!("check scrambled.gguf --reference model.gguf {long} {options} -n 1"));
        assert_eq!(findings["bisection"]["verdict"], broken("attn_q", 0));
    }
}

fn a_wrong_scale_in_one_block(device: &str) {
    let config = Config { blocks: 2, ..Config::preset("llama-q4_k_m") };
    let (sandbox, mut gguf) = (sandbox(&config), config.gguf());
    // The lowest bit of the exponent of d, in the one block of row 77.
    gguf.tensor_mut("blk.1.ffn_up.weight").data[77 * 144 + 1] ^= 4;
    gguf.write(&sandbox.path("wrong.gguf")).unwrap();
    std::fs::write(sandbox.path("prompts.txt"), "a").unwrap();
    let arguments = "check wrong.gguf --cores 7 --reference model.gguf --prompts prompts.txt -n 2 --bisect";
    let bisection = failed_json(&sandbox, &format!("{arguments} --device {device}"))["bisection"].take();
    assert_eq!(bisection["verdict"], broken("ffn_up", 1));
    let culprits = bisection["ops"].as_array().unwrap().iter().filter(|op| op["broken"] == true);
    assert_eq!(culprits.map(|op| &op["element"]).collect::<Vec<_>>(), [77]);
}

#[test]
fn a_wrong_scale_in_one_block_on_the_host() {
    a_wrong_scale_in_one_block("host");
}

#[test]
fn a_wrong_scale_in_one_block_on_the_simulator() {
    a_wrong_scale_in_one_block(chip_name());
}

#[test]
fn a_cosine_and_sine_swapped_in_the_table_of_angles() {
    let sandbox = sandbox(&Config::preset("llama-q4_k_m"));
    sandbox.ok("compile model.gguf -o model.plan");
    rewrite(&sandbox, |sections, data| {
        let (table, record_bytes) = constant(sections, data, "rope angles");
        table[2 * record_bytes..][..8].rotate_left(4);
    });
    let findings = failed_json(&sandbox, &format!("check faulty.plan {SHORT} --bisect"));
    assert_eq!(findings["bisection"]["verdict"], broken("attn_q_rope", 0));
}

#[test]
fn a_kernel_that_skips_the_mask_of_its_window() {
    let config = Config::preset("llama-q4_k_m");
    let sandbox = sandbox(&config);
    Config { window: Some(3), ..config }.gguf().write(&sandbox.path("windowed.gguf")).unwrap();
    sandbox.ok("compile windowed.gguf -o windowed.plan");
    sandbox.ok(&format!("check windowed.plan {SHORT} --bisect"));
    sandbox.ok("compile model.gguf -o model.plan");
    rewrite(&sandbox, |sections, _| {
        sections.notes = Plan::open(&sandbox.path("windowed.plan")).unwrap().sections.notes
    });
    let findings = failed_json(&sandbox, &format!("check faulty.plan {SHORT}"));
    assert_eq!(findings["bisection"]["verdict"], broken("attention", 0));
}

/// Has the scheduler end by writing a zero over the page table's second entry.
fn give_slot_1_page_0(manifest: &mut Manifest) {
    let (buffer, scheduler) = (manifest.ports[port::PAGES], &mut manifest.traces[0].phases[0].commands[0]);
    let operand = scheduler.operands.len() as u8;
    scheduler.operands.push(Access { buffer, mode: Mode::Write, extent: Extent::leading(1) });
    let program = &mut manifest.programs[0];
    let [zero, four, scratch] = [0, 1, 2].map(|index| S(REGISTERS + program.scalars.len() as u16 + index));
    program.scalars.extend([0, 4, abi::SCRATCH + 4]);
    let write = Inst::Write(Transfer { operand, record: zero, offset: four, bytes: four, scratch });
    program.code.extend([Inst::Store { value: zero, address: scratch }, write, Inst::Wait]);
}

#[test]
fn two_slots_that_share_a_page_are_found_by_replaying_the_batch() {
    let sandbox = sandbox(&Config::preset("llama-q4_k_m"));
    sandbox.ok("compile model.gguf -o model.plan --batch 2 --ctx 64");
    rewrite(&sandbox, |sections, _| give_slot_1_page_0(&mut sections.manifest));
    // Two rows of a step now write one address, and threads would race for it.
    let findings = failed_json(&sandbox, &format!("check faulty.plan {SHORT} --threads 1"));
    // Whether a row is overwritten in its own step or later depends on how the rows are dealt out.
    let verdict = &findings["bisection"]["verdict"];
    assert!([broken("attn_k_cache", 0), broken("attention", 0)].contains(verdict), "{verdict}");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let sandbox = sandbox(&Config::preset("llama-q4_k_m"));
    Config::preset("qwen2-q4_k_m").gguf().write(&sandbox.path("other.gguf")).unwrap();
    sandbox.ok("compile model.gguf -o model.plan");
    rewrite(&sandbox, |sections, _| {
        let mut notes: Value = serde_json::from_slice(&sections.notes).unwrap();
        notes["taps"][1][0]["value"] = 9999.into();
        sections.notes = notes.to_string().into_bytes();
    });
    let runs = r#"{"runs": [{"prompt_ids": [1], "ids": [512]}, {"prompt_ids": [], "ids": [1]}]}"#;
    std::fs::write(sandbox.path("run.json"), runs).unwrap();
    for (arguments, cause) in [
        ("model.gguf --against run.json", "run 1 has token 512, outside this model's vocabulary of 512; run 2 has no"),
        ("model.gguf --against prompts.txt", "it should be like"),
        ("model.gguf --reference other.gguf", "other shapes, types or settings"),
        ("model.gguf --ctx 4", "prompt 1"),
        ("model.gguf --html missing/page.html", "make its folder first"),
        ("model.gguf -n 1 --html model.gguf", "is the input itself"),
        ("model.gguf --ctx 256k -n 200000", "too many to score at once"),
        ("faulty.plan", "notes do not describe it"),
    ] {
        let [_, errors] = failure(&sandbox, &format!("check {arguments}"));
        assert!(errors.contains(cause), "{arguments}: {errors}");
    }
    for usage in ["--band nan", "--against run.json --bisect", "--bisect --no-bisect"] {
        assert_eq!(sandbox.output(&format!("check model.gguf {usage}")).status.code(), Some(2), "{usage}");
    }
}
