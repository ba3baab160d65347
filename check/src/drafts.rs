//! Compares a drafter with its reference. A wrong drafter changes no answer, and would show only as slowness.

use anyhow::{Context, Result};
use serde::Serialize;
use vttc_codegen_tt::Drafts;
use vttc_engine::{Dispatcher, Event, Update};
use vttc_ir::reference::{Planes, run_given};
use vttc_ir::{Graph, Op, ValueId};
use vttc_plan::mailbox::{Row, port};
use vttc_plan::tile::TILE_COLUMNS;
use vttc_runtime::{Error, Job, Pause};

use crate::BAD_NOTES;
use crate::gate::likeliest;
use crate::reference::{self, Reference};

/// The model's reference runs again for these, so they are few.
const PROMPTS: usize = 4;

/// A draft, as the device made it.
#[derive(Clone, Serialize)]
pub struct Guess {
    /// Counted from 1.
    pub prompt: usize,
    /// That of the token guessed, and how many drafts of its round came before.
    pub position: usize,
    pub depth: usize,
    pub id: u32,
    pub logprob: f64,
}

#[derive(Serialize)]
pub struct Findings {
    pub passed: bool,
    /// In millinats, over the guesses.
    pub worst_gap: f64,
    pub worst_logprob_difference: f64,
    /// The first draft of every round, and all those of each prompt's longest.
    pub guesses: Vec<Guess>,
}

/// The drafter's graph, if it has one.
pub fn graph(drafts: &Drafts) -> Result<Option<Graph>> {
    drafts.graph.as_deref().map(reference::parse).transpose()
}

/// The likeliest token, and the log of the sum of all weights.
fn summary(logits: &[f32]) -> (usize, f64) {
    let best = likeliest(logits);
    let total: f64 = logits.iter().map(|&logit| f64::from(logit - logits[best]).exp()).sum();
    (best, f64::from(logits[best]) + total.ln())
}

/// Runs one job eagerly, and returns its tokens and every draft.
fn record(
    dispatcher: &mut Dispatcher,
    job: &Job,
    prompt: usize,
    drafts: &Drafts,
    model: Reference,
) -> Result<(Vec<u32>, Vec<Guess>)> {
    let (step, vocabulary) = (dispatcher.engine().plan().manifest().ports[port::STEP], drafts.vocabulary as usize);
    let (mut tokens, mut guesses, mut depth) = (job.prompt.clone(), Vec::new(), 0);
    let drafters_first = vttc_codegen_tt::first_drafter_command(dispatcher.engine().plan().manifest());
    let scheduling = dispatcher.engine().plan().manifest().scheduling_commands();
    let mut inspect = |pause: &mut Pause, _: &[Option<usize>]| -> Result<(), Error> {
        if (scheduling..drafters_first).contains(&pause.command) {
            depth = 0;
        }
        let Some(&(_, buffer)) = drafts.logits.iter().find(|&&(command, _)| command == pause.command) else {
            return Ok(());
        };
        let (step, mut logits) = (pause.read(step, 0)?, Vec::new());
        let row = |index: u32| Row::of_step(&step, index);
        let position = row(0).and_then(|first| row(first.sampled_row)).map_or(0, |row| row.position as usize + 1);
        for record in 0..vocabulary.div_ceil(TILE_COLUMNS) {
            logits.extend(
                pause.read(buffer, record as u32)?.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)),
            );
        }
        logits.resize(vocabulary, f32::NAN);
        let (id, log_total) = summary(&logits);
        guesses.push(Guess { prompt, position, depth, id: id as u32, logprob: f64::from(logits[id]) - log_total });
        depth += 1;
        Ok(())
    };
    dispatcher.set_eager(true);
    dispatcher.run(std::slice::from_ref(job), model.monitor, Some(&mut inspect), |_, event| {
        if let Event::Update(Update { token: Some(token), .. }) = event {
            tokens.push(token.id);
        }
        anyhow::Ok(std::ops::ControlFlow::Continue(()))
    })?;
    Ok((tokens, guesses))
}

/// The value that a graph's head multiplies.
fn hidden(graph: &Graph) -> Option<ValueId> {
    graph.values().rfind(|&value| graph[value].op == Op::MatMul).map(|head| graph.operands(head)[0])
}

/// `model` has the model's graph, and the weights of both.
pub fn compare(
    dispatcher: &mut Dispatcher,
    jobs: &[Job],
    (drafts, drafter): (&Drafts, &Graph),
    model: Reference,
    band: f64,
) -> Result<Findings> {
    let mut findings = Findings { passed: true, worst_gap: 0.0, worst_logprob_difference: 0.0, guesses: Vec::new() };
    let (own_hidden, models_hidden) = hidden(drafter).zip(hidden(model.graph)).context(BAD_NOTES)?;
    let (width, vocabulary) = (drafter[own_hidden].ty.width(), drafts.vocabulary as usize);
    anyhow::ensure!((1..=model.vocabulary()).contains(&vocabulary), BAD_NOTES);
    for (prompt, job) in (1..).zip(jobs.iter().take(PROMPTS)) {
        let (mut tokens, guesses) = record(dispatcher, job, prompt, drafts, model)?;
        anyhow::ensure!(
            guesses.iter().all(|it| (1..=tokens.len()).contains(&it.position.wrapping_sub(it.depth))),
            BAD_NOTES
        );
        let Some(deepest) = (0..guesses.len()).max_by_key(|&index| guesses[index].depth) else { continue };
        let mut previous = vec![0.0; width];
        if drafts.source == "mtp" {
            model.run(&[&tokens], &[0], &mut |value, rows| {
                previous.extend(rows.iter().filter(|_| value == models_hidden))
            })?;
        }
        // Returns the drafter's own hidden values at the last position.
        let mut judge = |tokens: &[u32], previous: &[f32], guesses: &[Guess]| -> Result<Vec<f32>> {
            model.monitor.check()?;
            let given =
                Planes::from([(Graph::PREVIOUS.into(), previous.iter().copied().take(tokens.len() * width).collect())]);
            let (rows, mut last) = (Vec::from_iter(guesses.iter().map(|guess| guess.position - 1)), Vec::new());
            let logits = run_given(drafter, model.weights, &[tokens], &given, Some(&rows), &mut |value, rows| {
                last.extend(rows[rows.len().saturating_sub(width)..].iter().filter(|_| value == own_hidden))
            })?;
            guesses
                .iter()
                .zip(logits.chunks(model.vocabulary()))
                .for_each(|(guess, logits)| findings.add(guess, &logits[..vocabulary], band));
            Ok(last)
        };
        judge(&tokens, &previous, &Vec::from_iter(guesses.iter().filter(|guess| guess.depth == 0).cloned()))?;

        let round = &guesses[deepest - guesses[deepest].depth..=deepest];
        tokens.truncate(round[0].position);
        previous.truncate(tokens.len() * width);
        for guess in round {
            let unjudged = if guess.depth == 0 { &[] } else { std::slice::from_ref(guess) };
            previous.extend(judge(&tokens, &previous, unjudged)?);
            tokens.push(guess.id);
        }
    }
    Ok(findings)
}

impl Findings {
    fn add(&mut self, guess: &Guess, logits: &[f32], band: f64) {
        let ((best, log_total), own) = (summary(logits), f64::from(logits[guess.id as usize]));
        let [gap, difference] =
            [f64::from(logits[best]) - own, (own - log_total - guess.logprob).abs()].map(|nats| 1000.0 * nats);
        self.passed &= gap <= band && difference.is_finite();
        self.worst_gap = self.worst_gap.max(gap);
        self.worst_logprob_difference = self.worst_logprob_difference.max(difference);
        self.guesses.push(guess.clone());
    }
}
