//! A stored plan of each format version, which every later release must replay; see `docs/plan-format.md`.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;
use vttc_ir::Encoding;
use vttc_plan::VERSION;
use vttc_testkit::Config;

use crate::support::{Sandbox, simulator_missing};

/// Between them they take both traces, the tokenizer, the template and all of the sampler.
const RUNS: [&str; 2] = [
    "-p Once -n 4 --ignore-eos",
    "-p a --chat -n 2 --ignore-eos --top-k 9 --top-p 0.9 --repetition-penalty 1.5 --seed 7 --top-logprobs 2",
];

fn stored(version: u32, extension: &str) -> PathBuf {
    format!("{}/tests/data/plans/v{version}.{extension}", env!("CARGO_MANIFEST_DIR")).into()
}

fn replay(sandbox: &Sandbox, device: &str) -> Value {
    RUNS.map(|options| sandbox.json(&format!("run plan.bin {options} --device {device}"))["runs"][0].take()).into()
}

#[test]
fn a_plan_of_each_version_gives_its_tokens() {
    for version in 1..=VERSION {
        let (sandbox, plan) = (Sandbox::new(), fs::read(stored(version, "plan")).unwrap());
        assert_eq!(plan[8..12], version.to_le_bytes());
        fs::write(sandbox.path("plan.bin"), plan).unwrap();
        let expected: Value = serde_json::from_slice(&fs::read(stored(version, "json")).unwrap()).unwrap();
        for device in ["host", "host:portable", "emu"].into_iter().chain((!simulator_missing()).then_some("sim")) {
            assert_eq!(replay(&sandbox, device), expected, "version {version} on {device}");
        }
        // These read its notes.
        assert_eq!(sandbox.json("report plan.bin")["model"], "pinned");
        assert!(sandbox.ok("dump plan.bin --after code").contains("\nstreamer:\n"));
        fs::write(sandbox.path("prompts"), "Once").unwrap();
        assert_eq!(sandbox.json("check plan.bin --prompts prompts -n 2 --bisect")["passed"], true);
    }
}

#[test]
#[ignore = "rewrites the stored plan of the current version"]
fn pin_the_current_version() {
    // One matrix has nested scales and two planes, and takes the second thread, and the rest are as narrow as can be.
    let encoding = Arc::new(|name: &str, _| if name.contains("ffn_down") { Encoding::Q6_K } else { Encoding::Q4_0 });
    let sandbox = Sandbox::with_model(&Config {
        name: "pinned".into(),
        blocks: 1,
        hidden: 32,
        feed_forward: 256,
        heads: 2,
        kv_heads: 1,
        vocabulary: 288,
        encoding,
        ..Config::preset("llama3-f32")
    });
    sandbox.ok("compile model.gguf -o plan.bin --ctx 32 --cores 2");
    fs::copy(sandbox.path("plan.bin"), stored(VERSION, "plan")).unwrap();
    fs::write(stored(VERSION, "json"), format!("{}\n", replay(&sandbox, "host"))).unwrap();
}
