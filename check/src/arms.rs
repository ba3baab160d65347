//! The two ways in which the check has a device generate, which it calls arms. In the *captured* arm the device runs
//! on its own. In the *eager* arm it pauses after each command, so that its results can be read.

use std::ops::ControlFlow;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vttc_engine::{Amount, Dispatcher, Event, Inspector, Monitor, Update};
use vttc_runtime::{Job, Pause};

use crate::probe::Probe;
use crate::routing::Choices;

/// A prompt and what followed it, as in a RUN.json.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Run {
    pub prompt_ids: Vec<u32>,
    pub ids: Vec<u32>,
    #[serde(default)]
    pub logprobs: Vec<f32>,
    /// For each token, if they were read.
    #[serde(skip)]
    pub logits: Vec<Vec<f32>>,
    #[serde(skip)]
    pub choices: Choices,
}

impl Run {
    /// Whether token `index` is the same in both, down to the bits of its logprob.
    pub fn agrees_at(&self, other: &Run, index: usize) -> bool {
        let token = |run: &Run| (run.ids.get(index).copied(), run.logprobs.get(index).map(|x| x.to_bits()));
        token(self) == token(other)
    }
}

/// With an inspector the run is eager. It knows each job by its index.
pub fn generate(
    dispatcher: &mut Dispatcher,
    jobs: &[Job],
    inspector: Option<&mut Inspector>,
    monitor: &dyn Monitor,
) -> Result<Vec<Run>> {
    dispatcher.set_eager(inspector.is_some());
    let total = Amount::Work(jobs.iter().map(|job| job.max_tokens as u64).sum());
    let advance = monitor.progress(if inspector.is_some() { "eager" } else { "captured" }, total);
    let mut runs: Vec<Run> = jobs.iter().map(|job| Run { prompt_ids: job.prompt.clone(), ..Run::default() }).collect();
    // An inspector wants each position once, so the two arms also show that drafts change nothing.
    let mut jobs = jobs.to_vec();
    jobs.iter_mut().filter(|_| inspector.is_some()).for_each(|job| job.drafting = vttc_plan::mailbox::drafting::OFF);
    dispatcher.run(&jobs, monitor, inspector, |index, event| {
        if let Event::Update(Update { token: Some(token), .. }) = event {
            runs[index].ids.push(token.id);
            runs[index].logprobs.push(token.logprob);
            advance(1);
        }
        anyhow::Ok(ControlFlow::Continue(()))
    })?;
    Ok(runs)
}

/// The eager arm, with the logits of each token and the experts of each position.
pub fn eager(dispatcher: &mut Dispatcher, jobs: &[Job], probe: &Probe, monitor: &dyn Monitor) -> Result<Vec<Run>> {
    let mut seen = vec![Run::default(); jobs.len()];
    let mut inspector = |pause: &mut Pause, in_slot: &[Option<usize>]| {
        let Some(output) = probe.output(pause) else { return Ok(()) };
        let route = probe.routes.get(&output.value);
        if route.is_none() && output.value != probe.logits {
            return Ok(());
        }
        for place in probe.places(pause, &output)? {
            let Some(&Some(job)) = in_slot.get(place.slot) else { continue };
            let row = output.read(pause, place)?;
            match route {
                Some(name) => {
                    let experts = row[..row.len() / 2].iter().map(|&index| index as usize).collect();
                    seen[job].choices.insert((name.clone(), place.position), experts);
                }
                None => seen[job].logits.push(row),
            }
        }
        Ok(())
    };
    let runs = generate(dispatcher, jobs, Some(&mut inspector), monitor)?;
    Ok(runs.into_iter().zip(seen).map(|(run, Run { logits, choices, .. })| Run { logits, choices, ..run }).collect())
}
