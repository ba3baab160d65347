//! The two ways in which a device generates: captured, on its own, and eager, pausing after each command.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vttc_runtime::{Engine, Error, Job, Pause};

use super::probe::Probe;
use crate::{interrupt, progress};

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
}

impl Run {
    /// Whether token `index` is the same in both, down to the bits of its logprob.
    pub fn agrees_at(&self, other: &Run, index: usize) -> bool {
        let token = |run: &Run| (run.ids.get(index).copied(), run.logprobs.get(index).map(|x| x.to_bits()));
        token(self) == token(other)
    }
}

/// Called after each command, with the index of the job in each slot.
pub type Watcher<'a> = dyn FnMut(&mut Pause, &[usize]) -> Result<(), Error> + 'a;

/// Keeps every slot busy. With a watcher the run is eager.
pub fn generate(engine: &mut Engine, jobs: &[Job], mut watcher: Option<&mut Watcher>) -> Result<Vec<Run>> {
    engine.set_eager(watcher.is_some());
    let total = jobs.iter().map(|job| job.max_tokens as u64).sum();
    let bar = progress::share(if watcher.is_some() { "eager" } else { "captured" }, total);
    let mut runs: Vec<Run> = jobs.iter().map(|job| Run { prompt_ids: job.prompt.clone(), ..Run::default() }).collect();
    let (mut in_slot, mut next) = (vec![0; engine.free_slots()], 0);
    while next < jobs.len() || !engine.is_idle() {
        interrupt::check()?;
        while next < jobs.len() && engine.free_slots() > 0 {
            in_slot[engine.submit(&jobs[next])?] = next;
            next += 1;
        }
        let updates =
            engine.poll_inspecting(&mut |pause| watcher.as_mut().map_or(Ok(()), |watch| watch(pause, &in_slot)))?;
        for update in updates {
            if let Some(token) = update.token {
                let run = &mut runs[in_slot[update.slot]];
                run.ids.push(token.id);
                run.logprobs.push(token.logprob);
                bar.inc(1);
            }
        }
    }
    Ok(runs)
}

/// The eager arm, with the logits of each token.
pub fn eager(engine: &mut Engine, jobs: &[Job], probe: &Probe) -> Result<Vec<Run>> {
    let mut logits = vec![Vec::new(); jobs.len()];
    let mut watcher = |pause: &mut Pause, in_slot: &[usize]| {
        if let Some(output) = probe.output(pause).filter(|output| output.value == probe.logits) {
            for place in probe.places(pause, &output)? {
                if let Some(&job) = in_slot.get(place.slot) {
                    logits[job].push(output.read(pause, place)?);
                }
            }
        }
        Ok(())
    };
    let runs = generate(engine, jobs, Some(&mut watcher))?;
    Ok(runs.into_iter().zip(logits).map(|(run, logits)| Run { logits, ..run }).collect())
}
