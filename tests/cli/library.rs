//! The Rust API gives what the command gives.

use std::fs;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use serde_json::{Value, json};
use vttc::{
    CompileOptions, Context, Device, Draft, ErrorKind, Finish, KvType, Plan, Precision, Request, Session, Target,
};

use crate::files::small;
use crate::support::Sandbox;

fn session(sandbox: &Sandbox) -> Session {
    let mut options = CompileOptions::default();
    (options.batch, options.context) = (2, Context::Positions(64));
    Plan::compile(sandbox.path("model.gguf"), &options).unwrap().load(Device::default().with_threads(1)).unwrap()
}

fn endless(text: &str, max_tokens: usize) -> Request {
    let mut request = Request::text(text, max_tokens);
    request.ignore_eos = true;
    request
}

#[test]
fn its_plans_and_reports_are_the_commands() {
    let sandbox = Sandbox::with_model(&small("qwen35-f32"));
    let mut options = CompileOptions::default();
    (options.target, options.context, options.batch, options.cores) = (Target::P100, Context::Positions(96), 2, 9);
    (options.kv, options.precision, options.minus_zero) = (Some(KvType::Bf16), Precision::Exact, false);
    (options.pool, options.draft, options.drafts) = (Some(128), Draft::Lookup, Some(2));
    let plan = Plan::compile(sandbox.path("model.gguf"), &options).unwrap();
    plan.save(sandbox.path("ours")).unwrap();
    let flags = "--target p100 --ctx 96 --batch 2 --cores 9 --kv bf16 --precision exact --no-minus-zero";
    sandbox.ok(&format!("compile model.gguf -o theirs {flags} --pool 128 --draft lookup --drafts 2"));
    assert!(fs::read(sandbox.path("ours")).unwrap() == fs::read(sandbox.path("theirs")).unwrap());

    let opened = Plan::open(sandbox.path("ours")).unwrap();
    let (report, theirs) = (opened.report().unwrap(), sandbox.json("report theirs"));
    assert_eq!(serde_json::from_str::<Value>(&report.to_json()).unwrap(), theirs);
    assert_eq!(report.to_string(), sandbox.ok("report theirs"));
    assert_eq!(
        json!([report.fits(), report.dram_bytes(), report.context(), report.largest_context()]),
        json!([true, theirs["dram"]["total"], 96, theirs["largest_context"]])
    );
    assert_eq!(report.skipped_tensors().next().unwrap(), theirs["skipped"][0]["name"]);
}

#[test]
fn its_tokens_are_the_commands() {
    let sandbox = Sandbox::with_model(&small("llama-f32"));
    let mut request = endless("Once", 5);
    (request.sampling.top_k, request.sampling.seed, request.top_logprobs) = (Some(9), Some(3), 2);
    let ours = session(&sandbox).generate(&request).unwrap();
    let theirs =
        &sandbox.json("run model.gguf -p Once -n 5 --ignore-eos --top-k 9 --seed 3 --top-logprobs 2")["runs"][0];
    let ids: Vec<u32> = ours.tokens.iter().map(|token| token.id).collect();
    assert_eq!(
        json!([ours.prompt_ids, ids, ours.text, ours.tokens[4].top[1].id]),
        json!([theirs["prompt_ids"], theirs["ids"], theirs["text"], theirs["top"][4][1]["id"]])
    );
    assert_eq!(ours.finish, Some(Finish::Length));
}

#[test]
fn a_session_outlives_a_stop_a_panic_and_a_refusal() {
    let mut session = session(&Sandbox::with_model(&small("qwen35-f32")));
    let requests = [endless("one", 4), endless("two", 99), endless("three", 3)];
    let alone = requests.each_ref().map(|request| session.generate(request).unwrap());
    assert_eq!(alone[1].finish, Some(Finish::Context));

    let stopped = session.stream(&requests, |_, _| ControlFlow::Break(())).unwrap();
    assert_eq!(stopped.iter().map(|completion| completion.tokens.len()).sum::<usize>(), 1);
    assert!(catch_unwind(AssertUnwindSafe(|| session.stream(&requests, |_, _| panic!("on purpose")))).is_err());
    let refusal = session.stream(&[endless("one", 1), Request::ids([300], 1)], |_, _| panic!("one has started"));
    assert_eq!(refusal.unwrap_err().to_string(), "prompt 2: token 300 is outside the model's vocabulary of 300");

    assert_eq!(session.stream(&requests, |_, _| ControlFlow::Continue(())).unwrap(), alone);
}

#[test]
fn wrong_calls_are_errors() {
    let sandbox = Sandbox::with_model(&small("llama-f32"));
    let (model, mut options) = (sandbox.path("model.gguf"), CompileOptions::default());
    let plan = Plan::compile(&model, &options).unwrap();
    plan.save(sandbox.path("plan.bin")).unwrap();
    options.cores = 0;
    let (mut huge, mut many) = (CompileOptions::default(), CompileOptions::default());
    many.drafts = Some(8);
    (huge.context, huge.batch) = (Context::Positions(1 << 20), 64);
    let (huge, mut session) = (Plan::compile(&model, &huge).unwrap(), session(&sandbox));
    let (stored, absent) = (sandbox.path("plan.bin"), sandbox.path("absent/file"));
    let open = || Plan::open(&stored).unwrap();
    for (error, kind, words) in [
        (Plan::compile(&model, &options).err(), ErrorKind::InvalidInput, "the cores must be from 1 to 120"),
        (Plan::compile(&model, &many).err(), ErrorKind::InvalidInput, "the drafts must be from 1 to 7, not 8"),
        (Plan::compile(&stored, &options).err(), ErrorKind::BadModel, "is a plan already"),
        (Plan::compile(&absent, &options).err(), ErrorKind::Io, "No such file"),
        (Plan::compile("hf:no-repository", &options).err(), ErrorKind::Download, "is not of the form"),
        (Plan::open(&model).err(), ErrorKind::BadPlan, "not a vttc plan"),
        (Plan::open(sandbox.path("")).err(), ErrorKind::BadPlan, "not a vttc plan"),
        (plan.save(&model).err(), ErrorKind::InvalidInput, "is the input itself"),
        (plan.save(&absent).err(), ErrorKind::Io, "was not written"),
        (huge.save(sandbox.path("huge")).err(), ErrorKind::DoesNotFit, "does not fit"),
        (open().save(sandbox.path("copy")).err(), ErrorKind::InvalidInput, "copy that file"),
        (open().load("tt:999".parse().unwrap()).err(), ErrorKind::Device, "999"),
        (plan.load(Device::default().with_threads(usize::MAX)).err(), ErrorKind::InvalidInput, "at most 1024 threads"),
        (session.generate(&Request::ids([1; 65], 1)).err(), ErrorKind::PromptTooLong, "has 65 tokens"),
        (session.generate(&Request::ids([1], 0)).err(), ErrorKind::InvalidInput, "at least one token"),
    ] {
        let error = error.expect(words);
        assert!(error.to_string().contains(words), "{error}");
        assert_eq!(error.kind(), kind, "{error}");
    }
}

#[test]
fn without_default_features_it_builds_no_server_terminal_or_http_client() {
    let heavy_crates = |features: &str| {
        let arguments = format!("tree --offline --package vttc --edges normal --prefix none {features}");
        let mut cargo = Command::new(env!("CARGO"));
        let output = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).args(arguments.split_whitespace()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let tree = String::from_utf8(output.stdout).unwrap();
        let is_built = |name: &&str| tree.lines().any(|line| line.split(' ').next() == Some(name));
        let heavy = ["axum", "clap", "hyper", "indicatif", "rustls", "rustyline", "signal-hook", "tokio", "ureq"];
        heavy.into_iter().filter(is_built).collect::<Vec<_>>()
    };
    assert_eq!(heavy_crates("--no-default-features"), [""; 0]);
    assert_eq!(heavy_crates("--no-default-features --features hub"), ["rustls", "ureq"]);
    assert_eq!(heavy_crates("").len(), 9);
}
