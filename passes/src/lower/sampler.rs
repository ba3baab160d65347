//! The commands that turn logits into tokens.

use vttc_ir::{Graph, ValueId};
use vttc_kernels::ops::sample::{Choose, LOGITS, SCORES, STEERING, SUMMARIES, Sampler, Survey, TABLES};
use vttc_kernels::ops::scheduler::{CHOICES, HISTORY, REQUESTS};

use super::buffers::Wish;
use super::trace::Lowering;
use crate::schedule::{BufferId, Contents, ScheduleOptions};

pub(super) fn survey(graph: &Graph, &ScheduleOptions { slots, context, .. }: &ScheduleOptions) -> Survey {
    let logits = graph.logits().expect("the logits are the only output");
    Survey(Sampler { vocabulary: graph[logits].ty.width(), slots, context })
}

impl Lowering<'_> {
    pub(super) fn sampler(&mut self, logits: ValueId, choices: BufferId) {
        let Survey(mut sampler) = survey(self.graph, self.options());
        sampler.vocabulary = self.drafting.vocabulary.unwrap_or(sampler.vocabulary);
        let survey = Survey(sampler);
        // A drafter's rows are never steered, but the size of the operand goes by the vocabulary.
        let steering = match self.drafting.vocabulary {
            Some(_) => self.buffers.kept((logits, true), "draft masks", Contents::Control, &survey, STEERING),
            None => self.ports.steering,
        };
        let shared = [
            (SUMMARIES, self.temporary("summaries", Wish::Cores, &survey, SUMMARIES)),
            // Greedy rows use neither of these, so they take no L1 from the weights.
            (TABLES, self.temporary("block tables", Wish::Dram, &survey, TABLES)),
            (SCORES, self.temporary("scores", Wish::Dram, &survey, SCORES)),
            (LOGITS, self.input(logits)),
            (REQUESTS, self.ports.requests),
            (HISTORY, self.ports.history),
        ];
        self.push_on_first_chip("survey", survey, &[&shared[..], &[(STEERING, steering)]].concat());
        self.push_on_first_chip("choose", Choose(sampler), &[&shared[..], &[(CHOICES, choices)]].concat());
    }
}
