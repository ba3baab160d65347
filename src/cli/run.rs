//! `vttc run`

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;
use vttc_runtime::{Engine, Finish, Job, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, Sampling};
use vttc_text::{ChatTemplate, Conversation, Decoder, Tokenizer};

use super::arguments::{DeviceArguments, PlanArguments};
use super::sampling::SamplingArguments;
use crate::progress::note;
use crate::{interrupt, prompts};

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
    /// Step the commands one at a time from the host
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

#[derive(Default, Serialize)]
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
}

/// Tokens, and the time that they took by the wall clock.
#[derive(Default)]
struct Rate(usize, Duration);

impl Rate {
    fn per_second(&self) -> f64 {
        if self.1.is_zero() { 0.0 } else { self.0 as f64 / self.1.as_secs_f64() }
    }
}

struct Generator<'a> {
    engine: Engine,
    tokenizer: &'a Tokenizer,
    streams: bool,
    prefill: Rate,
    decode: Rate,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let texts = match (&arguments.prompt, &arguments.prompts) {
        (Some(text), _) => vec![text.as_encoded_bytes().to_vec()],
        (_, Some(path)) => prompts::read(path)?,
        _ => Vec::new(),
    };
    let (plan, tokenizer) = arguments.plan.open()?.into_plan_and_tokenizer()?;
    let prompts = encode(&tokenizer, &texts, arguments.chat)?.into_iter().chain(arguments.ids.clone());
    let jobs: Vec<Job> = prompts.map(|prompt| job(&arguments, &tokenizer, prompt)).collect();
    for (index, job) in jobs.iter().enumerate() {
        Engine::validate(plan.manifest(), job).with_context(|| format!("prompt {}", index + 1))?;
    }

    let mut engine = arguments.device.load(plan)?;
    engine.set_eager(arguments.eager);
    let mut generator = Generator {
        engine,
        tokenizer: &tokenizer,
        streams: !arguments.json,
        prefill: Rate::default(),
        decode: Rate::default(),
    };
    let runs = generator.run_all(&jobs)?;
    if arguments.json {
        let stats = Stats {
            device: arguments.device.device.to_string(),
            decode_tokens_per_s: generator.decode.per_second(),
            prefill_tokens_per_s: generator.prefill.per_second(),
            host_round_trips: generator.engine.round_trips(),
        };
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&Output { runs, stats })?)?;
    }
    Ok(())
}

fn encode(tokenizer: &Tokenizer, texts: &[Vec<u8>], chat: bool) -> Result<Vec<Vec<u32>>> {
    if !chat {
        return Ok(texts.iter().map(|text| tokenizer.encode(text)).collect());
    }
    let template = ChatTemplate::new(tokenizer)?;
    let encode = |text: &Vec<u8>| {
        let content = str::from_utf8(text).context("--chat needs a prompt in UTF-8")?;
        let message = serde_json::json!({"role": "user", "content": content});
        Ok(template.encode(tokenizer, &Conversation::new(vec![message]))?)
    };
    texts.iter().map(encode).collect()
}

fn job(arguments: &Arguments, tokenizer: &Tokenizer, prompt: Vec<u32>) -> Job {
    let mut job = Job::new(prompt, arguments.tokens as usize);
    job.sampling = Sampling { top_logprobs: arguments.top_logprobs.unwrap_or(0), ..arguments.sampling.sampling() };
    if !arguments.ignore_eos {
        job.stop_tokens = tokenizer.end_tokens().iter().copied().take(MAX_STOP_TOKENS).collect();
    }
    job
}

impl Generator<'_> {
    /// Keeps every slot busy, and prints the runs in order.
    fn run_all(&mut self, jobs: &[Job]) -> Result<Vec<Run>> {
        let mut runs: Vec<Run> =
            jobs.iter().map(|job| Run { prompt_ids: job.prompt.clone(), ..Run::default() }).collect();
        let mut in_slot: Vec<(usize, Decoder)> =
            (0..self.engine.free_slots()).map(|_| (0, Decoder::new(false))).collect();
        // The next job to start, and how far printing has got as a run and its bytes.
        let (mut next, mut printed) = (0, (0, 0));
        while next < jobs.len() || !self.engine.is_idle() {
            interrupt::check()?;
            while next < jobs.len() && self.engine.free_slots() > 0 {
                in_slot[self.engine.submit(&jobs[next])?] = (next, Decoder::new(false));
                self.prefill.0 += jobs[next].prompt.len();
                next += 1;
            }
            let (prefilling, start) =
                (runs[printed.0.min(next)..next].iter().any(|run| run.ids.is_empty()), Instant::now());
            let updates = self.engine.poll()?;
            *(if prefilling { &mut self.prefill.1 } else { &mut self.decode.1 }) += start.elapsed();
            for update in updates {
                let (index, decoder) = &mut in_slot[update.slot];
                let run = &mut runs[*index];
                if let Some(token) = update.token {
                    self.decode.0 += usize::from(!prefilling);
                    run.text += &decoder.push(self.tokenizer, token.id);
                    run.ids.push(token.id);
                    run.logprobs.push(token.logprob);
                    if !token.top.is_empty() {
                        let top = token.top.iter().map(|top| Alternative { id: top.token, logprob: top.logprob });
                        run.top.push(top.collect());
                    }
                }
                if let Some(finish) = update.finish {
                    run.text += &decoder.finish();
                    run.finish = finish_name(finish);
                }
            }
            self.print(&runs, &mut printed)?;
        }
        Ok(runs)
    }

    fn print(&self, runs: &[Run], (index, bytes): &mut (usize, usize)) -> Result<()> {
        let mut out = std::io::stdout().lock();
        while let Some(run) = runs.get(*index) {
            if self.streams {
                write!(out, "{}{}", &run.text[*bytes..], if run.finish.is_empty() { "" } else { "\n" })?;
                out.flush()?;
            }
            if run.finish.is_empty() {
                *bytes = run.text.len();
                break;
            }
            if run.finish == finish_name(Finish::ContextFull) {
                let context = self.engine.plan().manifest().context;
                note(format_args!(
                    "the context of {context} tokens is full; compile with a larger --ctx to go further"
                ));
            }
            (*index, *bytes) = (*index + 1, 0);
        }
        Ok(())
    }
}

fn finish_name(finish: Finish) -> &'static str {
    match finish {
        Finish::MaxTokens => "length",
        Finish::ContextFull => "context",
        _ => "stop",
    }
}
