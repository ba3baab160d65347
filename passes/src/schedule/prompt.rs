//! The static cost model of a prompt.

use vttc_kernels::PromptStep;
use vttc_plan::Target;

use super::{Contents, Schedule};

const STAGE_CLOCKS: f64 = 6000.0;

impl Schedule {
    /// Of a step of the widest trace, without its head.
    pub fn step_clocks(&self, rows: u32, depth: u32) -> f64 {
        let (step, trace) = (PromptStep { rows, depth, cores: self.options.cores }, &self.traces[self.widest()]);
        let stages = trace.phases.iter().map(|&phase| &self.phases[phase]).filter(|phase| phase.needs.is_none());
        let stages = stages.flat_map(|phase| &phase.stages);
        stages
            .map(|stage| stage.iter().fold(STAGE_CLOCKS, |sum, &id| sum + self.commands[id].kernel.prompt_clocks(step)))
            .sum()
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
