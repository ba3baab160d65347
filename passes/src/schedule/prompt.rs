//! The static cost model of a prompt.

use vttc_kernels::PromptStep;
use vttc_kernels::ops::scheduler::Pace;
use vttc_plan::Target;
use vttc_plan::activations::PANEL;

use super::{CommandId, Contents, Schedule};

const STAGE_CLOCKS: f64 = 6000.0;
/// A prompt may hold a decoding sequence up for 250 ms. The rest of that is for the head, and for this model's error.
const PACED_SECONDS: f64 = 0.21;
/// A [`Pace`] counts in so many clocks.
const PACE_UNIT: f64 = 64.0;

impl Schedule {
    /// Of a step of the widest trace, without its head.
    fn step_clocks(&self, rows: u32, depth: u32) -> f64 {
        let (step, trace) = (PromptStep { rows, depth, cores: self.options.cores }, &self.traces[self.widest()]);
        let stages = trace.phases.iter().map(|&phase| &self.phases[phase]).filter(|phase| phase.needs.is_none());
        let stages = stages.flat_map(|phase| &phase.stages);
        stages.map(|stage| STAGE_CLOCKS + self.stage_clocks(stage, step)).sum()
    }

    /// What follows a recurrent op in its stage has the cores that it leaves idle.
    fn stage_clocks(&self, stage: &[CommandId], step: PromptStep) -> f64 {
        let (first, clocks) =
            (&self.commands[stage[0]], |id: &CommandId| self.commands[*id].kernel.prompt_clocks(step));
        let (own, others) = (clocks(&stage[0]), stage[1..].iter().map(clocks).sum::<f64>());
        let is_recurrent = first.accesses.iter().any(|access| self.buffers[access.buffer].contents == Contents::State);
        match step.cores.checked_sub(first.items().count).filter(|&idle| is_recurrent && idle > 0) {
            Some(idle) => own.max(others * f64::from(step.cores) / f64::from(idle)),
            None => own + others,
        }
    }

    /// Takes a step's time to be a straight line in its rows, and a row's in its depth.
    pub(crate) fn pace(&self) -> Option<Pace> {
        let (rows, context, allowed) =
            (self.options.most_rows(), self.options.context, PACED_SECONDS * Target::CLOCK_HZ);
        if self.options.slots == 1 || rows <= PANEL || self.step_clocks(rows, context) <= allowed {
            return None;
        }
        let [narrow, full, deep] =
            [(PANEL, 0), (rows, 0), (rows, context)].map(|(rows, depth)| self.step_clocks(rows, depth));
        let row = (full - narrow) / f64::from(rows - PANEL);
        let per_depth = (deep - full) / f64::from(rows) / f64::from(context) * 1024.0;
        let [budget, row, per_depth] = [allowed - (narrow - row * f64::from(PANEL)), row, per_depth]
            .map(|clocks| (clocks / PACE_UNIT).ceil() as u32);
        Some(Pace { budget, row: row.max(1), per_depth })
    }

    /// Until the first token, which takes the time to read the head's weights.
    pub fn prompt_seconds(&self, tokens: u32) -> f64 {
        let rows = self.options.most_rows();
        let steps = (0..tokens).step_by(rows as usize).map(|depth| self.step_clocks(rows.min(tokens - depth), depth));
        let heads = self.traces[self.decode()]
            .phases
            .iter()
            .map(|&phase| &self.phases[phase])
            .filter(|phase| phase.needs.is_some());
        let accesses =
            heads.flat_map(|phase| phase.stages.iter().flatten()).flat_map(|&id| &self.commands[id].accesses);
        let weights =
            accesses.map(|access| &self.buffers[access.buffer]).filter(|it| matches!(it.contents, Contents::Weight(_)));
        steps.sum::<f64>() / Target::CLOCK_HZ
            + weights.map(|it| it.bytes()).sum::<u64>() as f64 / self.options.target.bandwidth()
    }
}
