//! Runs a prompt again, eagerly, and keeps what each op gave on the way to one token.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use vttc_engine::{Dispatcher, Monitor};
use vttc_ir::reference::reads_history;
use vttc_ir::{Graph, ValueId};
use vttc_runtime::{Error, Job, Pause};

use crate::arms::{self, Run};
use crate::gate::{Gate, Scored};
use crate::probe::Probe;

/// 512 MiB of f32. Of a sequence that would take more, the last positions are kept.
const MAX_VALUES: usize = 1 << 27;

/// A value's rows, for the positions from `first` to the end of the sequence.
#[derive(Clone, Default)]
pub struct Rows {
    pub first: usize,
    pub values: Vec<f32>,
}

pub struct Recording {
    /// What was fed.
    pub tokens: Vec<u32>,
    /// What the device then chose.
    pub chosen: u32,
    /// The first position at which the ops can be judged.
    pub start: usize,
    /// For each value of the graph.
    pub rows: Vec<Rows>,
    fleeting: HashSet<ValueId>,
}

impl Recording {
    /// The position from which on every step held an op's operands and its result whole.
    pub fn in_view_from(&self, graph: &Graph, value: ValueId) -> usize {
        let fleeting = graph.operands(value).into_iter().chain([value]).filter(|it| self.fleeting.contains(it));
        fleeting.map(|value| self.rows[value.index()].first).fold(self.start, usize::max)
    }

    /// A value's rows from a position to the last.
    pub fn since(&self, graph: &Graph, value: ValueId, position: usize) -> Result<&[f32]> {
        let (rows, width) = (&self.rows[value.index()], graph[value].ty.width());
        let whole = rows.values.len() == self.tokens.len().saturating_sub(rows.first) * width;
        let skipped = position.checked_sub(rows.first).filter(|_| whole);
        let values = skipped.and_then(|skipped| rows.values.get(skipped * width..));
        values.with_context(|| format!("the device did not give {} once for each position", graph[value].name))
    }
}

pub struct Recorder<'a> {
    probe: &'a Probe,
    job: usize,
    positions: std::ops::Range<usize>,
    /// For each value, whether an op reads all of its positions.
    whole: Vec<bool>,
    rows: Vec<Rows>,
    /// The position after each value's last row.
    ends: Vec<usize>,
}

impl<'a> Recorder<'a> {
    /// Records the first `length` positions of one job.
    pub fn new(graph: &Graph, probe: &'a Probe, job: usize, length: usize) -> Recorder<'a> {
        let (mut whole, mut width) = (vec![false; graph.value_count()], 0);
        for value in graph.values() {
            let operands = graph.operands(value);
            width += if operands.is_empty() { 0 } else { graph[value].ty.width() };
            for (index, operand) in operands.into_iter().enumerate() {
                whole[operand.index()] |= reads_history(&graph[value].op, index);
            }
        }
        let positions = length.saturating_sub((MAX_VALUES / width.max(1)).max(1))..length;
        let (rows, ends) = (vec![Rows::default(); graph.value_count()], vec![0; graph.value_count()]);
        Recorder { probe, job, positions, whole, rows, ends }
    }

    pub fn watch(&mut self, pause: &mut Pause, in_slot: &[Option<usize>]) -> Result<(), Error> {
        let Some(output) = self.probe.output(pause) else { return Ok(()) };
        let index = output.value.index();
        let wanted = if self.whole[index] { 0 } else { self.positions.start }..self.positions.end;
        for place in self.probe.places(pause, &output)? {
            if in_slot.get(place.slot) == Some(&Some(self.job)) && wanted.contains(&place.position) {
                let rows = &mut self.rows[index];
                let follows_gap = std::mem::replace(&mut self.ends[index], place.position + 1) < place.position;
                if rows.values.is_empty() || follows_gap && self.probe.fleeting.contains(&output.value) {
                    *rows = Rows { first: place.position, values: Vec::new() };
                }
                rows.values.extend(output.read(pause, place)?);
            }
        }
        Ok(())
    }

    pub fn finish(mut self, run: &Run) -> Result<Recording> {
        let mut tokens = [&run.prompt_ids[..], &run.ids].concat();
        ensure!(tokens.len() > self.positions.end, "the device stopped early when the prompt was run again");
        tokens.truncate(self.positions.end + 1);
        let chosen = tokens.pop().expect("its length was checked");
        let fleeting = self.probe.fleeting.clone();
        for value in fleeting.iter().filter(|value| self.ends[value.index()] < tokens.len()) {
            self.rows[value.index()] = Rows { first: tokens.len(), values: Vec::new() };
        }
        Ok(Recording { tokens, chosen, start: self.positions.start, rows: self.rows, fleeting })
    }
}

/// The token to bisect at, as a run and an index of its ids.
pub fn choose(gate: &Gate) -> (&Scored, usize) {
    let divergent = gate.runs.iter().chain(&gate.eager_runs).filter_map(|run| {
        let mut tokens = run.gaps.iter().zip(&run.run.logprobs);
        let misrouted = run.misrouted.map(|position| (position + 1).saturating_sub(run.run.prompt_ids.len()));
        let beyond = tokens.position(|(&gap, logprob)| gap > gate.band || !logprob.is_finite());
        Some((run, beyond.into_iter().chain(misrouted).min()?))
    });
    let disputed = gate.eager_runs.iter().filter_map(|eager| {
        let captured = &gate.runs[eager.prompt - 1];
        Some((captured, (0..captured.gaps.len()).find(|&index| !captured.run.agrees_at(&eager.run, index))?))
    });
    // With nothing wrong, the last token of the least accurate run shows the most.
    let least_accurate = || {
        let worst = |run: &Scored| run.differences().fold(0.0, f64::max);
        let run = gate.runs.iter().max_by(|a, b| worst(a).total_cmp(&worst(b))).expect("the gate has a run");
        (run, run.gaps.len().saturating_sub(1))
    };
    let index = |&(_, index): &(&Scored, usize)| index;
    divergent.min_by_key(index).or_else(|| disputed.min_by_key(index)).unwrap_or_else(least_accurate)
}

/// Also says whether the device gave the same bits as before. `reload` loads the plan anew.
pub fn replay(
    dispatcher: Dispatcher,
    reload: impl FnOnce() -> Result<Dispatcher>,
    jobs: &[Job],
    (graph, probe): (&Graph, &Probe),
    (target, index): (&Scored, usize),
    monitor: &dyn Monitor,
) -> Result<(Recording, bool)> {
    let ran_beside_others = dispatcher.slots() > 1 && jobs.len() > 1;
    let record = |mut dispatcher: Dispatcher, jobs: &[Job], job: usize| -> Result<(Recording, bool)> {
        let mut recorder = Recorder::new(graph, probe, job, target.run.prompt_ids.len() + index);
        let runs =
            arms::generate(&mut dispatcher, jobs, Some(&mut |pause, in_slot| recorder.watch(pause, in_slot)), monitor)?;
        Ok((recorder.finish(&runs[job])?, (0..=index).all(|token| runs[job].agrees_at(&target.run, token))))
    };
    match record(dispatcher, &[Job::new(target.run.prompt_ids.clone(), index + 1)], 0)? {
        // The fault may show only beside other sequences. The plan is loaded anew so that each job gets the same slot
        // and rows as in the first run.
        (_, false) if ran_beside_others => record(reload()?, jobs, target.prompt - 1),
        alone => Ok(alone),
    }
}
