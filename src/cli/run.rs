//! `vttc run`

use std::ffi::OsString;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde_json::Value;
use vttc_engine::{Grammars, Monitor};
use vttc_plan::Manifest;
use vttc_runtime::{DraftCounts, Job, MAX_TOP_LOGPROBS};
use vttc_text::{ChatTemplate, Conversation, Demands, Dialect, Tokenizer};

use super::arguments::DeviceArguments;
use super::plan::{PlanArguments, Purpose};
use super::sampling::SamplingArguments;
use super::{template, text_files};
use crate::{Completion, Finish, Prompt, Request, Sampling, Session, Token};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true).args(["prompt", "prompts", "ids"]))]
pub struct Arguments {
    /// The text to continue
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<OsString>,
    /// A file with a prompt on each line, and \n for a newline
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// The prompt as token ids
    #[arg(long, value_name = "1,2,3", value_delimiter = ',')]
    ids: Option<Vec<u32>>,
    /// Give each prompt to the model's chat template as one message from the user
    #[arg(long, conflicts_with = "ids")]
    chat: bool,
    /// The most tokens to generate for each prompt
    #[arg(short = 'n', value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// Hold each answer to a JSON Schema, given as such or as a file
    #[arg(long, value_name = "SCHEMA|FILE")]
    json_schema: Option<PathBuf>,
    /// Have the device wait for the host after every command
    #[arg(long)]
    eager: bool,
    /// Go on past an end-of-text token
    #[arg(long)]
    ignore_eos: bool,
    /// Print ids, logprobs and statistics as JSON
    #[arg(long)]
    json: bool,
    /// Add the N likeliest tokens at each step to the JSON
    #[arg(long, value_name = "N", requires = "json", value_parser = clap::value_parser!(u32).range(0..=MAX_TOP_LOGPROBS as i64))]
    top_logprobs: Option<u32>,
    #[command(flatten)]
    device: DeviceArguments,
    #[command(flatten)]
    sampling: SamplingArguments,
    #[command(flatten)]
    plan: PlanArguments,
}

#[derive(Serialize)]
struct Output {
    runs: Vec<Run>,
    stats: Stats,
}

#[derive(Serialize)]
struct Run {
    prompt_ids: Vec<u32>,
    ids: Vec<u32>,
    logprobs: Vec<f32>,
    /// For each of `ids`, the likeliest tokens in its place.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top: Vec<Vec<Alternative>>,
    text: String,
    /// `stop`, `length` or `context`.
    finish: &'static str,
}

#[derive(Serialize)]
struct Alternative {
    id: u32,
    logprob: f32,
}

#[derive(Serialize)]
struct Stats {
    device: String,
    decode_tokens_per_s: f64,
    prefill_tokens_per_s: f64,
    host_round_trips: u64,
    /// The times that the model took drafts, how many those were, and how many it kept.
    rounds: u64,
    drafted: u64,
    accepted: u64,
}

pub fn run(arguments: Arguments, monitor: &dyn Monitor) -> Result<()> {
    let texts = match (&arguments.prompt, &arguments.prompts) {
        (Some(text), _) => vec![text.as_encoded_bytes().to_vec()],
        (_, Some(path)) => text_files::read_prompts(path)?,
        _ => Vec::new(),
    };
    let schema = arguments.json_schema.as_deref().map(read_schema).transpose()?;
    let (plan, tokenizer) =
        arguments.plan.open_for(Purpose::Any, arguments.device.device, monitor)?.into_plan_and_tokenizer(monitor)?;
    let template = arguments.chat.then(|| template::open(&tokenizer)).transpose()?;
    let prompts = match &template {
        Some(template) => as_messages(template, &tokenizer, &texts)?,
        None => texts.into_iter().map(Prompt::Text).collect(),
    };
    let prompts = prompts.into_iter().chain(arguments.ids.clone().map(Prompt::Ids));
    let sampling = arguments.sampling.sampling(&tokenizer, monitor)?;
    let requests: Vec<Request> = prompts.map(|prompt| request(&arguments, prompt, sampling.clone())).collect();
    // Before the device is loaded, which can take minutes.
    let mut jobs = Request::jobs(&requests, plan.manifest(), &tokenizer)?;
    let dialect = template.filter(|_| schema.is_some()).map(|template| template.dialect(&tokenizer));
    if let Some(schema) = schema {
        hold(&mut jobs, schema, &dialect.unwrap_or_default(), plan.manifest(), &tokenizer)?;
    }

    let mut printer = Printer { shows_text: !arguments.json, context: plan.manifest().context, index: 0, bytes: 0 };
    let mut session = Session::new(plan, tokenizer, &arguments.device.chosen(), monitor)?;
    session.dispatcher.set_eager(arguments.eager);
    let completions = session.run(&jobs, dialect, monitor, |_, completions| {
        printer.catch_up(completions, monitor).map(ControlFlow::Continue)
    })?;
    if arguments.json {
        let DraftCounts { rounds, drafted, accepted, .. } = session.dispatcher.engine().draft_counts();
        let stats = Stats {
            device: arguments.device.device.to_string(),
            decode_tokens_per_s: session.dispatcher.decode_rate().per_second(),
            prefill_tokens_per_s: session.dispatcher.prefill_rate().per_second(),
            host_round_trips: session.dispatcher.engine().round_trips(),
            rounds,
            drafted,
            accepted,
        };
        let runs = completions.into_iter().map(Run::of).collect();
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&Output { runs, stats })?)?;
    }
    Ok(())
}

fn read_schema(given: &Path) -> Result<Value> {
    let inline = given.to_str().filter(|text| text.trim_start().starts_with('{')).map(String::from);
    let text = inline.map_or_else(|| text_files::read(given, "schema"), Ok)?;
    let schema: Value = serde_json::from_str(&text).context("--json-schema is not JSON")?;
    ensure!(
        schema.is_object() || schema.is_boolean(),
        r#"--json-schema must be an object, such as {{"type": "object"}}"#
    );
    Ok(schema)
}

fn hold(jobs: &mut [Job], schema: Value, dialect: &Dialect, manifest: &Manifest, tokenizer: &Tokenizer) -> Result<()> {
    let refusal = |why| anyhow!("--json-schema cannot be enforced: {why}");
    let grammars = Grammars::new(tokenizer, manifest.vocabulary_size, dialect).map_err(refusal)?;
    let demands = Demands { format: Some(schema), ..Demands::default() };
    for job in jobs {
        job.grammar = Some(grammars.compile(&demands, dialect, tokenizer, &job.prompt).map_err(refusal)?);
        vttc_engine::validate(manifest, job)?;
    }
    Ok(())
}

fn as_messages(template: &ChatTemplate, tokenizer: &Tokenizer, texts: &[Vec<u8>]) -> Result<Vec<Prompt>> {
    let encode = |text: &Vec<u8>| {
        let content = str::from_utf8(text).context("--chat needs a prompt in UTF-8")?;
        let message = serde_json::json!({"role": "user", "content": content});
        Ok(Prompt::Ids(template.encode(tokenizer, &Conversation::new(vec![message]))?))
    };
    texts.iter().map(encode).collect()
}

fn request(arguments: &Arguments, prompt: Prompt, sampling: Sampling) -> Request {
    Request {
        prompt,
        max_tokens: arguments.tokens as usize,
        ignore_eos: arguments.ignore_eos,
        top_logprobs: arguments.top_logprobs.unwrap_or(0),
        sampling,
    }
}

/// Prints the runs in order, as they grow.
struct Printer {
    shows_text: bool,
    context: u32,
    /// The run that it has got to, and how much of that it has printed.
    index: usize,
    bytes: usize,
}

impl Printer {
    fn catch_up(&mut self, completions: &[Completion], monitor: &dyn Monitor) -> Result<()> {
        let mut out = std::io::stdout().lock();
        while let Some(Completion { text, finish, .. }) = completions.get(self.index) {
            if self.shows_text {
                write!(out, "{}{}", &text[self.bytes..], if finish.is_some() { "\n" } else { "" })?;
                out.flush()?;
            }
            if finish.is_none() {
                self.bytes = text.len();
                break;
            }
            if *finish == Some(Finish::Context) {
                let context = self.context;
                monitor.note(format_args!(
                    "the context of {context} tokens is full; compile with a larger --ctx to go further"
                ));
            }
            (self.index, self.bytes) = (self.index + 1, 0);
        }
        Ok(())
    }
}

impl Run {
    fn of(Completion { prompt_ids, tokens, text, finish }: Completion) -> Run {
        let top =
            |token: &Token| token.top.iter().map(|top| Alternative { id: top.id, logprob: top.logprob }).collect();
        Run {
            prompt_ids,
            ids: tokens.iter().map(|token| token.id).collect(),
            logprobs: tokens.iter().map(|token| token.logprob).collect(),
            top: tokens.iter().filter(|token| !token.top.is_empty()).map(top).collect(),
            text,
            finish: match finish {
                Some(Finish::Length) => "length",
                Some(Finish::Context) => "context",
                Some(Finish::Stop) | None => "stop",
            },
        }
    }
}
