//! Helpers for the tests that hand the command odd and wrong files.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Output};

use serde_json::Value;
use vttc_ir::Encoding;
use vttc_plan::{Plan, PlanWriter, Sections};
use vttc_testkit::Config;

use crate::support::Sandbox;

/// So narrow that writing and running it cost nothing.
pub fn small(preset: &str) -> Config {
    Config { hidden: 64, feed_forward: 64, vocabulary: 300, ..Config::preset(preset) }.with_encoding(Encoding::Q8_0)
}

/// What a model or plan generates, down to the bits of its logprobs.
pub fn answer(sandbox: &Sandbox, input: &str) -> Value {
    sandbox.json(&format!("run {input} -p Once -n 3 --ignore-eos --threads 1"))["runs"].take()
}

pub fn listing(sandbox: &Sandbox) -> Vec<String> {
    let entries = fs::read_dir(sandbox.path("")).unwrap();
    let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Runs the command under a limit of the shell's `ulimit`.
pub fn limited(sandbox: &Sandbox, limit: &str, arguments: &str) -> Output {
    let script = format!("ulimit {limit} && exec \"$0\" {arguments}");
    let mut shell = Command::new("sh");
    // Each thread's stack counts against a limit on memory.
    shell.env("RAYON_NUM_THREADS", "2").current_dir(sandbox.path(""));
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_vttc")]).output().unwrap()
}

/// Exit status 1, no result, and a message with all these words.
#[track_caller]
pub fn assert_refused(output: &Output, words: &[&str]) -> String {
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(1), "{}: {message}", output.status);
    assert_eq!(String::from_utf8_lossy(&output.stdout), "");
    for word in words {
        assert!(message.contains(word), "no {word:?} in: {message}");
    }
    message
}

/// Copies `plan.bin` to `changed.bin`, with a change and its checksums redone.
pub fn change_plan(sandbox: &Sandbox, change: impl FnOnce(&mut Sections)) {
    let mut plan = Plan::open(&sandbox.path("plan.bin")).unwrap();
    change(&mut plan.sections);
    let mut writer = PlanWriter::new(File::create(sandbox.path("changed.bin")).unwrap(), &plan.sections).unwrap();
    writer.write_all(plan.data().unwrap()).unwrap();
    writer.finish().unwrap();
}

/// With the model as `model.gguf` and its plan as `plan.bin`.
pub fn compiled(config: &Config) -> Sandbox {
    let sandbox = Sandbox::with_model(config);
    sandbox.ok("compile model.gguf -o plan.bin --ctx 64");
    sandbox
}
