//! The commands that turn logits into tokens.

use vttc_ir::ValueId;
use vttc_kernels::ops::sample::{Choose, LOGITS, SCORES, SUMMARIES, Sampler, Survey, TABLES};
use vttc_kernels::ops::scheduler::{CHOICES, HISTORY, REQUESTS};

use super::buffers::Wish;
use super::trace::Lowering;
use crate::schedule::{BufferId, ScheduleOptions};

impl Lowering<'_> {
    pub(super) fn sampler(&mut self, logits: ValueId, choices: BufferId) {
        let ScheduleOptions { slots, context, .. } = *self.options();
        let sampler = Sampler { vocabulary: self.width(logits), slots, context };
        let survey = Survey(sampler);
        let shared = [
            (SUMMARIES, self.temporary("summaries", Wish::Cores, &survey, SUMMARIES)),
            // Greedy rows use neither of these, so they take no L1 from the weights.
            (TABLES, self.temporary("block tables", Wish::Dram, &survey, TABLES)),
            (SCORES, self.temporary("scores", Wish::Dram, &survey, SCORES)),
            (LOGITS, self.input(logits)),
            (REQUESTS, self.ports.requests),
        ];
        self.push("survey".into(), survey, &[&shared[..], &[(HISTORY, self.ports.history)]].concat(), None);
        self.push("choose".into(), Choose(sampler), &[&shared[..], &[(CHOICES, choices)]].concat(), None);
    }
}
