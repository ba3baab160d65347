//! `vttc check`

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use vttc_check::probe::Probe;
use vttc_check::reference::{self, Reference};
use vttc_check::{Bisected, Findings, PROMPTS, arms, bisect, drafts, dump, gate, html, record, run_file, text};
use vttc_codegen_tt::{Notes, StoredWeights};
use vttc_engine::{Dispatcher, Monitor};
use vttc_frontend::Model;
use vttc_ir::{Graph, Weights};
use vttc_plan::Plan;
use vttc_runtime::Job;

use super::arguments::DeviceArguments;
use super::plan::{PlanArguments, Purpose};
use super::text_files;
use crate::open::Input;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// A file with a prompt on each line, and \n for a newline [default: 16 built-in prompts]
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// Tokens to generate for each prompt
    #[arg(short = 'n', value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// The largest gap that passes
    #[arg(long, value_name = "MILLINATS", default_value_t = 500.0, value_parser = band)]
    band: f64,
    /// Score the tokens of another engine, and run no device
    #[arg(long, value_name = "RUN.json", conflicts_with_all = ["prompts", "tokens", "device", "bisect", "html", "dump"])]
    against: Option<PathBuf>,
    /// Take the reference's weights from this model, and not from the plan
    #[arg(long, value_name = "MODEL")]
    reference: Option<PathBuf>,
    /// Judge each op against its bound even if the gate passes
    #[arg(long)]
    bisect: bool,
    /// Do not bisect when the gate fails
    #[arg(long, conflicts_with_all = ["bisect", "html", "dump"])]
    no_bisect: bool,
    /// Bisect, and write a page with a plot of error against depth
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Bisect, and write each op's tensors there as safetensors
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
    /// Print the findings as JSON, which is also a RUN.json
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArguments,
    #[command(flatten)]
    plan: PlanArguments,
}

fn band(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|band| (0.0..f64::INFINITY).contains(band))
        .ok_or("give a number of 0 or more, such as 500")
}

pub fn run(arguments: Arguments, monitor: &dyn Monitor) -> Result<()> {
    if let Some(threads) = arguments.device.threads.filter(|_| arguments.against.is_some()) {
        // No device runs, so they are the reference's.
        rayon::ThreadPoolBuilder::new().num_threads(threads.into()).build_global()?;
    }
    let input = arguments.plan.open_for(Purpose::Any, arguments.device.device, monitor)?;
    let input = match (&arguments.against, &arguments.reference) {
        (None, _) => input.runnable(monitor)?,
        (Some(_), None) => input.with_weights(monitor)?,
        (Some(_), Some(_)) => input,
    };
    let notes = input.notes()?.into_owned();
    let model = arguments.reference.as_deref().map(|path| open_reference(path, &notes)).transpose()?;
    let inputs = input_files(&arguments, &input, model.as_ref());
    if let Some(path) = &arguments.html {
        ensure!(output::folder_of(path).is_dir(), "{} cannot be written; make its folder first", path.display());
    }
    let findings = match &arguments.against {
        Some(path) => score_other(&arguments, path, input, &notes, model.as_ref(), monitor)?,
        None => check_device(&arguments, input, &notes, model.as_ref(), monitor)?,
    };
    let words = if arguments.json { serde_json::to_string(&findings)? + "\n" } else { text::findings(&findings) };
    // A closed pipe must not turn a failure into a success.
    let printed = std::io::stdout().write_all(words.as_bytes());
    if let Some((path, bisected)) = arguments.html.as_ref().zip(findings.bisection.as_ref()) {
        output::replace_with(path, &inputs, monitor, html::page(&notes.name, &findings, bisected))?;
    }
    ensure!(findings.passed, "the check failed");
    Ok(printed?)
}

fn input_files(arguments: &Arguments, input: &Input, reference: Option<&Model>) -> Vec<PathBuf> {
    let compiled = if let Input::Model(compilation) = input { Some(&*compilation.model) } else { None };
    let models = compiled.into_iter().chain(reference).flat_map(Model::files);
    models.chain([&arguments.plan.path]).chain(&arguments.prompts).cloned().collect()
}

fn open_reference(path: &Path, notes: &Notes) -> Result<Model> {
    let model = vttc_frontend::open(path)?;
    ensure!(
        notes.graphs.first().is_some_and(|(_, traced)| traced.parse().as_ref() == Ok(&model.module)),
        "{} has other shapes, types or settings than the plan; give the model that the plan was compiled from",
        path.display()
    );
    Ok(model)
}

fn stored_weights<'p>(plan: &'p Plan, notes: &Notes, graph: &Graph) -> Result<StoredWeights<'p>> {
    StoredWeights::new(plan, notes, graph).map_err(|name| anyhow!("the plan does not hold {name}; compile it again"))
}

/// Says on standard error when a stage is done, since a large model takes minutes for each.
fn timed<T>(what: &str, monitor: &dyn Monitor, stage: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let result = stage()?;
    monitor.note(format_args!("{what} took {:.1} s", start.elapsed().as_secs_f64()));
    Ok(result)
}

fn check_device(
    arguments: &Arguments,
    input: Input,
    notes: &Notes,
    model: Option<&Model>,
    monitor: &dyn Monitor,
) -> Result<Findings> {
    let texts = arguments
        .prompts
        .as_deref()
        .map_or_else(|| Ok(text_files::parse_prompts(PROMPTS)), text_files::read_prompts)?;
    let manifest = &input.sections().manifest;
    let tokens = arguments.tokens.min(manifest.context) as usize;
    gate::ensure_room(texts.len() * tokens, manifest.vocabulary_size as usize)?;
    let [traced, scheduled] = reference::graphs(notes)?;
    let probe = Probe::new(manifest, notes, &scheduled)?;
    if let Some(folder) = &arguments.dump {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    }

    let (plan, tokenizer) = input.into_plan_and_tokenizer(monitor)?;
    let jobs = texts.iter().map(|text| Ok(Job::new(tokenizer.encode(text)?, tokens))).collect::<Result<Vec<Job>>>()?;
    for (index, job) in jobs.iter().enumerate() {
        vttc_engine::validate(plan.manifest(), job).with_context(|| format!("prompt {}", index + 1))?;
    }
    let stored = stored_weights(&plan, notes, &traced)?;
    let weights = model.map_or(&stored as &dyn Weights, |model| model);

    let load = || arguments.device.load(plan.clone(), monitor).map(Dispatcher::new);
    let mut dispatcher = load()?;
    let captured = timed("the captured arm", monitor, || arms::generate(&mut dispatcher, &jobs, None, monitor))?;
    let eager = timed("the eager arm", monitor, || arms::eager(&mut dispatcher, &jobs, &probe, monitor))?;
    let drafter = notes.drafts.as_ref().map(drafts::graph).transpose()?.flatten();
    let compare = |drafter: (_, &Graph)| {
        // A model that is given for the reference has no small model's weights.
        let stored = stored_weights(&plan, notes, drafter.1)?;
        let reference = Reference { graph: &traced, weights: &stored, monitor };
        timed("the drafts", monitor, || drafts::compare(&mut dispatcher, &jobs, drafter, reference, arguments.band))
    };
    let drafts = notes.drafts.as_ref().zip(drafter.as_ref()).map(compare).transpose()?;
    dispatcher.park()?;
    let reference = Reference { graph: &traced, weights, monitor };
    let gate = timed("the reference", monitor, || gate::score(reference, captured, Some(eager), arguments.band))?;

    let device = Some(arguments.device.device.to_string());
    let asked = arguments.bisect || arguments.html.is_some() || arguments.dump.is_some();
    if !asked && (gate.passed() || arguments.no_bisect) {
        return Ok(Findings::new(device, gate, None).with_drafts(drafts));
    }
    let bisected = timed("the bisection", monitor, || {
        let (run, index) = record::choose(&gate);
        let (recording, repeated) =
            record::replay(dispatcher, load, &jobs, (&scheduled, &probe), (run, index), monitor)?;
        let bisection =
            bisect::bisect(Reference { graph: &scheduled, weights, monitor }, &notes.decisions, &recording, repeated)?;
        if let Some(folder) = &arguments.dump {
            dump::write(&recording, &bisection, |name, bytes| {
                output::replace_with(&folder.join(name), &[], monitor, bytes)
            })?;
        }
        Ok(Bisected { prompt: run.prompt, token: index + 1, bisection })
    })?;
    Ok(Findings::new(device, gate, Some(bisected)).with_drafts(drafts))
}

fn score_other(
    arguments: &Arguments,
    path: &Path,
    input: Input,
    notes: &Notes,
    model: Option<&Model>,
    monitor: &dyn Monitor,
) -> Result<Findings> {
    let [graph, _] = reference::graphs(notes)?;
    let runs = run_file::parse(&text_files::read(path, "runs")?, input.sections().manifest.vocabulary_size)
        .with_context(|| format!("cannot score the runs in {}", path.display()))?;
    let score =
        |weights: &dyn Weights| gate::score(Reference { graph: &graph, weights, monitor }, runs, None, arguments.band);
    let gate = match (model, input) {
        (Some(model), _) => score(model)?,
        (None, Input::Model(compilation)) => score(&*compilation.model)?,
        (None, plan) => score(&stored_weights(&*plan.into_plan(monitor)?, notes, &graph)?)?,
    };
    Ok(Findings::new(None, gate, None))
}
