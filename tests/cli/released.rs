//! A program and a script that were written against commit 91624c3 still work. `pinned.rs` has its plans.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use vttc::{
    Alternative, CompileOptions, Completion, Context, Device, Error, Finish, KvType, Plan, Precision, Prompt, Report,
    Request, Sampling, Session, Target, Token,
};

use crate::files::small;
use crate::support::Sandbox;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// It names every public item of that commit's `vttc`, with its type. Never change it.
fn program(model: &Path, saved: &Path) -> Result<Vec<(u32, f32)>, Error> {
    let _ = ([Target::P150], [Context::Default, Context::Largest], [KvType::F32, KvType::F16, KvType::Bf16]);
    let mut options = CompileOptions::default().clone();
    (options.target, options.context, options.kv) = (Target::P100, Context::Positions(64), Some(KvType::Q8_0));
    (options.batch, options.cores, options.minus_zero) = (2u32, 2u32, false);
    assert_eq!(std::mem::replace(&mut options.precision, Precision::Exact), Precision::Balanced);
    let plan: Plan = Plan::compile(model, &options)?;
    let report: Report<'_> = plan.report()?;
    assert_eq!((report.fits(), report.context(), report.skipped_tensors().next()), (true, 64u32, None::<&str>));
    assert!(report.dram_bytes() > 0u64 && report.largest_context() >= 64u32);
    let texts: [String; 4] = [report.to_json(), report.to_html(), report.to_string(), format!("{plan:?}{report:?}")];
    assert!(texts.iter().all(|text| !text.is_empty()));
    plan.save(saved)?;

    let _: Device = Device::default().clone();
    let mut session: Session = Plan::open(saved)?.load("host".parse::<Device>()?.with_threads(1usize))?;
    let (mut sampled, mut sampling) = (Request::text("Once", 3usize), Sampling::default());
    (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) =
        (Some(1f32), Some(9u32), Some(0.9f32), Some(0f32));
    (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) =
        (Some(1.1f32), Some(0.1f32), Some(0.1f32));
    sampling.seed = Some(7u64);
    (sampled.sampling, sampled.top_logprobs, sampled.ignore_eos) = (sampling, 2u32, true);
    assert!(matches!(&sampled.prompt, Prompt::Text(text) if *text == b"Once".to_vec()));
    let mut greedy = Request::ids([1u32], 1);
    (greedy.prompt, greedy.max_tokens, greedy.ignore_eos) = (Prompt::Ids(vec![1, 2, 3]), 16usize, true);
    let alone: Completion = session.generate(&sampled)?;
    let both: Vec<Completion> =
        session.stream(&[sampled, greedy], |_: usize, _: &Completion| ControlFlow::Continue(()))?;
    assert_eq!(both[0], alone.clone());

    let Completion { prompt_ids, tokens, text, finish, .. } = alone;
    let (_, _, top): (Vec<u32>, String, &Vec<Alternative>) = (prompt_ids, text, &tokens[0].top);
    assert!(top[0].id != top[1].id && top[0].logprob >= top[1].logprob);
    assert_eq!([Finish::Stop, Finish::Length, Finish::Context].map(|it| Some(it) == finish), [false, true, false]);
    let error: Box<dyn std::error::Error + Send + Sync> = Plan::open("missing").unwrap_err().into();
    assert!(error.to_string().contains("missing"));
    Ok(both[1].tokens.iter().map(|token: &Token| (token.id, token.logprob)).collect())
}

/// Its types could go to other threads. No signature says so, and one new field could end it.
const _: () = {
    const fn is_sent<T: Send>() {}
    const fn is_shared<T: Send + Sync>() {}
    is_sent::<(Session, vttc_runtime::Engine)>();
    is_shared::<(Plan, Report<'_>, CompileOptions, Device, Request, Completion, Error, vttc_runtime::Job)>();
};

/// That commit's `runtime/examples/replay.rs`. Never change it.
fn replay(path: &Path, device: &str) -> Result<Vec<(u32, f32)>, Box<dyn std::error::Error>> {
    use vttc_runtime::{Device, Engine, HostOptions, Job, Plan, check, chip};

    let plan = Arc::new(check(Plan::open(path)?)?);
    let device = match device {
        "host" => Device::Host(HostOptions::default()),
        "sim" => Device::Chip(chip::open_simulator(plan.manifest().target.banks() as usize)?),
        card => Device::Chip(chip::open_card(card.parse()?)?),
    };
    let mut engine = Engine::load(plan, device, &mut |_bytes_loaded| Ok(()))?;
    let (tokens, _) = engine.generate(&Job::new(vec![1, 2, 3], 16))?;
    Ok(tokens.into_iter().map(|token| (token.id, token.logprob)).collect())
}

#[test]
fn its_programs_compile_and_agree() {
    let sandbox = Sandbox::with_model(&small("llama-f32"));
    let tokens = program(&sandbox.path("model.gguf"), &sandbox.path("plan")).unwrap();
    assert_eq!(tokens.len(), 16);
    assert_eq!(replay(&sandbox.path("plan"), "host").unwrap(), tokens);
}

#[test]
fn its_script_runs() {
    let sandbox = Sandbox::with_model(&vttc_testkit::Config { context: 1024, ..small("llama-f32") });
    let folder = Path::new(env!("CARGO_BIN_EXE_vttc")).parent().unwrap();
    let mut shell = Command::new("sh");
    shell.arg("-x").arg(format!("{ROOT}/tests/data/released/script.sh")).current_dir(sandbox.path(""));
    let output =
        shell.env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap())).output().unwrap();
    assert!(output.status.success() && output.stdout == b"done\n", "{}", String::from_utf8_lossy(&output.stderr));
}

/// Other tests hold the snapshots to the product. This keeps an update of those from dropping anything.
#[test]
fn its_options_fields_and_metrics_are_all_still_there() {
    let read = |path: &str| std::fs::read_to_string(format!("{ROOT}/tests/{path}")).unwrap();
    let released = read("data/released/interfaces.txt");
    for line in released.lines().skip(1) {
        let [kind, name, rest] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let today = match kind {
            "options" => Sandbox::new().ok(&format!("{name} --help")),
            "json" => read(&format!("cli/snapshots/cli__interfaces__{name}_json.snap")),
            _ => read("cli/serve/snapshots/cli__serve__options__metrics.snap"),
        };
        let (have, wanted): (BTreeSet<_>, Vec<_>) = match kind {
            "json" => (today.lines().collect(), vec![rest]),
            _ => (today.split([' ', ',', '\n']).collect(), rest.split(' ').collect()),
        };
        wanted.iter().for_each(|item| assert!(have.contains(item), "{kind} {name}: {item} is gone"));
    }
}
