//! `vttc perplexity`, which cuts and scores a text as llama.cpp's `llama-perplexity` does.

use std::io::Write;
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;
use vttc_engine::{Amount, Dispatcher, Event, Monitor, Update};
use vttc_runtime::Job;
use vttc_text::Tokenizer;

use super::arguments::DeviceArguments;
use super::plan::{PlanArguments, Purpose};
use super::text_files;

/// For a model. The first is `llama-perplexity`'s default.
const CONTEXT: u32 = 512;
const BATCH: u32 = 16;

#[derive(clap::Args)]
#[command(
    mut_arg("ctx", |argument| argument.help("The tokens in a chunk [default: 512]")),
    mut_arg("batch", |argument| argument.help("Chunks that are scored at once [default: 16]")),
)]
pub struct Arguments {
    #[command(flatten)]
    plan: PlanArguments,
    /// The text, which is cut into chunks as long as the context
    #[arg(help_heading = None)]
    file: PathBuf,
    /// Score only the first N chunks
    #[arg(long, value_name = "N", help_heading = None, value_parser = clap::value_parser!(u32).range(1..))]
    chunks: Option<u32>,
    /// Print the result as JSON
    #[arg(long, help_heading = None)]
    json: bool,
    #[command(flatten, next_help_heading = None)]
    device: DeviceArguments,
}

#[derive(Serialize)]
struct Output {
    perplexity: f64,
    /// The standard error of that, if the tokens' logprobs were independent.
    uncertainty: f64,
    /// Those that were scored.
    tokens: usize,
    chunks: usize,
}

pub fn run(arguments: Arguments, monitor: &dyn Monitor) -> Result<()> {
    let text = text_files::read(&arguments.file, "text")?;
    let input = arguments.plan.open_for(
        Purpose::Scoring { context: CONTEXT, slots: BATCH },
        arguments.device.device,
        monitor,
    )?;
    let (plan, tokenizer) = input.into_plan_and_tokenizer(monitor)?;
    let mut jobs = jobs(text.strip_suffix('\n').unwrap_or(&text), &tokenizer, plan.manifest().context as usize)?;
    jobs.truncate(arguments.chunks.map_or(usize::MAX, |count| count as usize));
    jobs.iter().try_for_each(|job| vttc_engine::validate(plan.manifest(), job))?;

    let mut dispatcher = Dispatcher::new(arguments.device.load(plan, monitor)?);
    let advance = monitor.progress("scoring", Amount::Work(jobs.iter().map(|job| job.given.len() as u64).sum()));
    // Kept apart, so that the order of the sum does not depend on the batch.
    let mut logprobs = vec![Vec::new(); jobs.len()];
    dispatcher.run(&jobs, monitor, None, |chunk, event| -> Result<_> {
        if let Event::Update(Update { token: Some(token), .. }) = event {
            logprobs[chunk].push(f64::from(token.logprob));
            advance(1);
        }
        Ok(ControlFlow::Continue(()))
    })?;
    drop(advance);

    let output = Output::of(&logprobs.concat(), jobs.len());
    let Output { perplexity, uncertainty, tokens, chunks } = output;
    let line = match arguments.json {
        true => serde_json::to_string(&output)?,
        false => format!("perplexity {perplexity:.4} ± {uncertainty:.4}, over {tokens} tokens in {chunks} chunks"),
    };
    Ok(writeln!(std::io::stdout(), "{line}")?)
}

/// One for each whole chunk. It scores the tokens after the middle one, so that each has half a chunk to go by.
fn jobs(text: &str, tokenizer: &Tokenizer, context: usize) -> Result<Vec<Job>> {
    ensure!(context >= 3, "a context of {context} leaves no token to score; give a --ctx of at least 3");
    let everything = 0..text.len();
    let ids = tokenizer.enclose(tokenizer.encode_bare(text.as_bytes(), std::slice::from_ref(&everything))?);
    let count = ids.len();
    ensure!(
        count >= context,
        "the text has {count} tokens, and a chunk has {context}; give more text, or a smaller --ctx"
    );
    let job = |chunk: &[u32]| {
        let (prompt, given) = chunk.split_at(context / 2 + 1);
        let mut job = Job::new(prompt.to_vec(), given.len());
        job.prompt[0] = tokenizer.start_token().unwrap_or(prompt[0]);
        job.given = given.to_vec();
        job
    };
    Ok(ids.chunks_exact(context).map(job).collect())
}

impl Output {
    fn of(logprobs: &[f64], chunks: usize) -> Output {
        let count = logprobs.len() as f64;
        let mean = logprobs.iter().sum::<f64>() / count;
        let variance = logprobs.iter().map(|logprob| (logprob - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0);
        let perplexity = (-mean).exp();
        Output { perplexity, uncertainty: perplexity * (variance / count).sqrt(), tokens: logprobs.len(), chunks }
    }
}
