//! Plans that released builds stored, which every later release must replay; see `docs/plan-format.md`.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;
use vttc_codegen_tt::Notes;
use vttc_ir::Encoding::{self, *};
use vttc_plan::{Plan, VERSION, Work};
use vttc_testkit::{Architecture, Config, DeltaNet, Experts};

use crate::support::{Sandbox, name_of_chips};

/// The latest format that has been released, and so has stored plans.
const RELEASED: u32 = 2;

/// How a stored plan was made, and the runs whose answers are stored beside it.
struct Pin {
    /// What follows the version in the files' names.
    suffix: &'static str,
    /// The first format that has it.
    since: u32,
    model: Config,
    options: &'static str,
    runs: Vec<String>,
}

/// Gives the matrices these encodings in turn.
fn in_turn(model: Config, encodings: &'static [Encoding]) -> Config {
    Config { encoding: Arc::new(|_, place| encodings[place % encodings.len()]), ..model }
}

fn pins() -> [Pin; 8] {
    let small = |preset: &str| Config {
        name: "pinned".into(),
        blocks: 1,
        feed_forward: 256,
        heads: 2,
        kv_heads: 1,
        head_dim: 32,
        vocabulary: 320,
        tied: true,
        ..Config::preset(preset)
    };
    let long_prompt = || format!("--ids {} -n 3 --ignore-eos", ["5,91,200,17,33"; 7].join(","));
    let side_by_side = || "--prompts prompts -n 3 --ignore-eos".to_owned();
    let delta = DeltaNet { key_heads: 1, value_heads: 2, head_dim: 32, attention_interval: 2, draft_blocks: 0 };
    let by_name = |down: Encoding, rest: Encoding| {
        Arc::new(move |name: &str, _| if name.contains("ffn_down") { down } else { rest })
    };
    [
        // Between them its runs take both traces, the tokenizer, the template and all of the sampler.
        Pin {
            suffix: "",
            since: 1,
            model: Config { hidden: 32, vocabulary: 288, encoding: by_name(Q6_K, Q4_0), ..small("llama3-f32") },
            options: "--ctx 32 --cores 2",
            runs: vec![
                "-p Once -n 4 --ignore-eos".into(),
                "-p a --chat -n 2 --ignore-eos --top-k 9 --top-p 0.9 --repetition-penalty 1.5 --seed 7 --top-logprobs 2"
                    .into(),
            ],
        },
        Pin {
            suffix: "-wide-blocks",
            since: 1,
            model: in_turn(
                Config { blocks: 2, heads: 8, ..small("llama-f32") },
                &[IQ2_XXS, Q2_K, Q6_K, Q5_K, Q3_K, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_XS, Q4_K],
            ),
            options: "--ctx 64 --cores 7 --target p100 --kv q8_0 --batch 3",
            runs: vec![side_by_side()],
        },
        // Its rows end in a partial tile, and its prompt passes the window.
        Pin {
            suffix: "-narrow-blocks",
            since: 1,
            model: in_turn(
                Config { blocks: 2, hidden: 64, feed_forward: 288, window: Some(8), ..small("qwen3-f32") },
                &[Q8_0, F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, MXFP4],
            ),
            options: "--ctx 64 --cores 3 --precision exact",
            runs: vec![long_prompt()],
        },
        Pin {
            suffix: "-delta",
            since: 1,
            model: in_turn(
                Config {
                    architecture: Architecture::Qwen35(delta),
                    blocks: 2,
                    hidden: 64,
                    head_dim: 128,
                    ..small("qwen35-f32")
                },
                &[Q4_0, Q8_0],
            ),
            options: "--ctx 64 --cores 4 --kv bf16 --batch 2 --no-minus-zero",
            runs: vec![side_by_side(), long_prompt()],
        },
        // Its down matrix has 8 bands of 12 tiles, which are shared out over the cores.
        Pin {
            suffix: "-by-tile",
            since: 1,
            model: Config { heads: 8, feed_forward: 3072, encoding: by_name(Q4_K, Q2_K), ..small("qwen2-f32") },
            options: "--ctx 32 --cores 96",
            runs: vec!["--ids 5,91,7 -n 2 --ignore-eos".into()],
        },
        Pin {
            suffix: "-chips",
            since: 2,
            model: Config {
                architecture: Architecture::Qwen35(DeltaNet { key_heads: 2, draft_blocks: 1, ..delta }),
                experts: Some(Experts { shared: Some(64), ..Experts::new(2, 4) }),
                blocks: 2,
                hidden: 64,
                feed_forward: 64,
                head_dim: 128,
                ..small("qwen35-f32").with_encoding(Q4_0)
            },
            options: "--ctx 32 --cores 2 --chips 2 --draft mtp --drafts 2 --kv f16",
            runs: vec!["--ids 5,91,7 -n 4 --ignore-eos".into()],
        },
        // It has sinks, a window and experts with biases.
        Pin {
            suffix: "-lookup",
            since: 2,
            model: Config { blocks: 2, feed_forward: 64, ..small("gpt-oss-f32").with_encoding(MXFP4) },
            options: "--ctx 256 --cores 2 --batch 2 --pool 256 --draft lookup --drafts 2",
            runs: vec![side_by_side(), long_prompt()],
        },
        // The model is its own drafter.
        Pin {
            suffix: "-wide-steps",
            since: 2,
            model: in_turn(
                Config { heads: 8, ..small("llama-f32") },
                &[Q4_K, F16, Q8_0, BF16, Q6_K, IQ4_XS, Q2_K, Q4_0],
            ),
            options: "--ctx 256 --cores 3 --draft model.gguf --drafts 1",
            runs: vec![format!("--ids {} -n 3 --ignore-eos", ["5,91,200,17,33"; 27].join(","))],
        },
    ]
}

/// The pins of each format up to this one.
fn pins_up_to(last: u32) -> impl Iterator<Item = (u32, Pin)> {
    (1..=last)
        .flat_map(|format| pins().into_iter().filter(move |pin| pin.since <= format).map(move |pin| (format, pin)))
}

impl Pin {
    fn stored(&self, version: u32, extension: &str) -> PathBuf {
        format!("{}/tests/data/plans/v{version}{}.{extension}", env!("CARGO_MANIFEST_DIR"), self.suffix).into()
    }

    /// A folder with the model, and with its plan as `plan.bin`. That is the stored one, if the format has been released.
    fn sandbox(&self, format: u32) -> Sandbox {
        let sandbox = Sandbox::with_model(&self.model);
        if format <= RELEASED {
            fs::copy(self.stored(format, "plan"), sandbox.path("plan.bin")).unwrap();
        } else {
            sandbox.ok(&format!("compile model.gguf -o plan.bin {}", self.options));
        }
        fs::write(sandbox.path("prompt"), "Once").unwrap();
        sandbox
    }

    /// Each run's completions, from `plan.bin`.
    fn replay(&self, sandbox: &Sandbox, device: &str) -> Value {
        fs::write(sandbox.path("prompts"), "Once\na b\nThe\n").unwrap();
        let runs = self.runs.iter().map(|options| sandbox.json(&format!("run plan.bin {options} --device {device}")));
        runs.flat_map(|mut output| output["runs"].take().as_array().unwrap().clone()).collect()
    }
}

fn version(sandbox: &Sandbox) -> u32 {
    Plan::open(&sandbox.path("plan.bin")).unwrap().version()
}

#[test]
fn each_stored_plan_gives_its_old_bits() {
    for (format, pin) in pins_up_to(RELEASED) {
        let sandbox = pin.sandbox(format);
        assert_eq!(version(&sandbox), format);
        let expected: Value = serde_json::from_slice(&fs::read(pin.stored(format, "json")).unwrap()).unwrap();
        let chips = Plan::open(&sandbox.path("plan.bin")).unwrap().manifest().chips;
        for device in ["host", "host:portable", "emu", name_of_chips(chips as usize)] {
            assert_eq!(pin.replay(&sandbox, device), expected, "v{format}{} on {device}", pin.suffix);
        }
        // These read its notes.
        assert_eq!(sandbox.json("report plan.bin")["model"], "pinned");
        assert!(sandbox.ok("dump plan.bin --after code").contains("\nstreamer:\n"));
        assert_eq!(sandbox.json("check plan.bin --prompts prompt -n 2 --bisect")["passed"], true);
    }
}

#[test]
fn an_upgrade_in_place_gives_the_plan_that_the_model_would() {
    let settings = |sandbox: &Sandbox| {
        let sections = Plan::open(&sandbox.path("plan.bin")).unwrap().sections;
        let (notes, manifest) = (serde_json::from_slice::<Notes>(&sections.notes).unwrap(), sections.manifest);
        let reasons: BTreeSet<(String, String)> = notes.decisions.into_iter().map(|it| (it.dtype, it.reason)).collect();
        let sizes = [manifest.context, manifest.slots, manifest.cores(), manifest.chips, manifest.drafts];
        (manifest.target, sizes, manifest.pool_pages, manifest.minus_zero, reasons)
    };
    for (format, pin) in pins_up_to(VERSION) {
        let (upgraded, compiled) = (pin.sandbox(format), pin.sandbox(format));
        fs::remove_file(upgraded.path("model.gguf")).unwrap();
        upgraded.ok("upgrade plan.bin -o plan.bin");
        assert_eq!(version(&upgraded), VERSION);
        compiled.ok(&format!("compile model.gguf -o plan.bin {}", pin.options));
        assert_eq!(settings(&upgraded), settings(&compiled), "v{format}{}", pin.suffix);
        // Other tests run the machine code of today's format.
        let device = if format < VERSION { "emu" } else { "host" };
        assert_eq!(pin.replay(&upgraded, device), pin.replay(&compiled, "host"), "v{format}{}", pin.suffix);
        assert_eq!(upgraded.json("check plan.bin --prompts prompt -n 2 --bisect")["passed"], true);
    }
}

#[test]
fn a_failed_upgrade_says_why_and_leaves_the_old_plan() {
    let sandbox = pins()[0].sandbox(1);
    let mut damaged = fs::read(sandbox.path("plan.bin")).unwrap();
    *damaged.last_mut().unwrap() ^= 1;
    fs::write(sandbox.path("plan.bin"), &damaged).unwrap();
    for (input, cause) in [("plan.bin", "damaged in its data section"), ("model.gguf", "not a vttc plan")] {
        let output = sandbox.output(&format!("upgrade {input} -o plan.bin"));
        assert!(
            output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
        assert!(fs::read(sandbox.path("plan.bin")).unwrap() == damaged);
    }
}

#[test]
fn a_plan_of_format_1_is_upgraded_on_its_way_to_a_card_and_to_nothing_else() {
    let sandbox = pins()[0].sandbox(1);
    let errors =
        |device| String::from_utf8(sandbox.output(&format!("run plan.bin -p a -n 1 --device {device}")).stderr);
    // No machine has this card.
    assert!(errors("tt:9999").unwrap().contains("format 1, whose machine code can hang a card, so it is upgraded"));
    assert!(!errors("emu").unwrap().contains("upgraded"));
}

#[test]
fn the_pins_cover_what_each_format_can_hold() {
    let mut found = [BTreeSet::new(), BTreeSet::new()];
    for (format, pin) in pins_up_to(VERSION) {
        let sections = Plan::open(&pin.sandbox(format).path("plan.bin")).unwrap().sections;
        let (notes, manifest) = (serde_json::from_slice::<Notes>(&sections.notes).unwrap(), sections.manifest);
        let found = &mut found[format as usize - 1];
        found.extend(notes.tensors.into_iter().filter(|tensor| !tensor.plane).map(|tensor| tensor.encoding));
        let caches =
            notes.decisions.into_iter().filter(|it| it.reason.contains("budget") || it.reason.contains("--kv"));
        found.extend(caches.map(|it| format!("{} cache", it.dtype.split('/').next().unwrap())));
        found.extend([notes.precision, format!("{:?}", manifest.target)]);
        found.extend(notes.drafts.map(|drafts| format!("drafts by {}", drafts.source)));
        let any = |is_wanted: fn(Work) -> bool| manifest.commands().any(|command| is_wanted(command.work));
        let features = [
            ("recurrent", manifest.is_recurrent()),
            ("window", notes.graphs[0].1.contains("window=8")),
            ("slots", manifest.slots > 1),
            ("pool", manifest.pool_pages.is_some_and(|pages| pages < manifest.slots * manifest.pages_per_slot())),
            ("by_tile", any(|work| matches!(work, Work::Product(product) if product.by_tile))),
            ("wide steps", any(|work| matches!(work, Work::WideProduct(_)))),
            ("experts", any(|work| matches!(work, Work::ExpertProduct(_)))),
            ("chips", any(|work| matches!(work, Work::Exchange(_)))),
        ];
        found.extend(features.into_iter().filter(|(_, has)| *has).map(|(name, _)| name.to_owned()));
    }
    let first = "F32,F16,BF16,Q4_0,Q4_1,Q5_0,Q5_1,Q8_0,Q2_K,Q3_K,Q4_K,Q5_K,Q6_K,IQ2_XXS,IQ2_XS,IQ2_S,IQ3_XXS,IQ3_S,\
        IQ4_NL,IQ4_XS,MXFP4,f32 cache,f16 cache,bf16 cache,q8_0 cache,balanced,exact,recurrent,by_tile,window,slots,P150,P100";
    let added = "int12 cache,int8 cache,pool,wide steps,experts,chips,drafts by mtp,drafts by lookup,drafts by model";
    let wanted = [first, &format!("{first},{added}")].map(|names| names.split(',').map(String::from).collect());
    assert_eq!(found, wanted);
}

#[test]
#[ignore = "writes the stored plans of the current version"]
fn pin_the_current_version() {
    for pin in pins().into_iter().filter(|pin| !pin.stored(VERSION, "plan").exists()) {
        let sandbox = pin.sandbox(VERSION);
        fs::write(pin.stored(VERSION, "json"), format!("{}\n", pin.replay(&sandbox, "host"))).unwrap();
        fs::copy(sandbox.path("plan.bin"), pin.stored(VERSION, "plan")).unwrap();
    }
}
