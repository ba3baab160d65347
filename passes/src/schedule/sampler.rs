//! The commands that turn logits into tokens.

use vttc_ir::ValueId;
use vttc_kernels::Kernel;
use vttc_kernels::sample::Sampler;
use vttc_plan::tile::PLANE_RECORD_BYTES;
use vttc_plan::{BufferId, Home, Kind, Per};

use super::ops::Lowering;

impl Lowering<'_> {
    pub(super) fn sampler(&mut self, logits: ValueId, results: BufferId) {
        let sampler = Sampler { vocabulary: self.graph[logits].ty.width(), context: self.options.context };
        let (rows, ports) = (self.rows.min(self.options.slots), self.ports);
        let summaries = self.buffers.spread("summaries", sampler.summary_bytes() as u32, rows);
        // Greedy rows use neither of these, so they take no L1 from the weights.
        let mut in_dram = |name, bytes, records| self.buffers.add(name, Kind::Activation, Home::Banks, bytes, records);
        let tables = in_dram("block tables", sampler.tables_bytes() as u32, rows);
        let scores = in_dram("scores", PLANE_RECORD_BYTES, rows * sampler.blocks() as u32);
        let logits = self.input(logits);

        for (name, kernel, items, surveys, own) in [
            ("survey", Kernel::Survey(sampler), sampler.chunks(), true, ports.history),
            ("choose", Kernel::Choose(sampler), 1, false, results),
        ] {
            let mut accesses = [summaries, tables, scores].map(|buffer| self.buffers.whole(buffer, surveys)).to_vec();
            accesses.extend([logits, self.buffers.whole(ports.requests, false), self.buffers.whole(own, !surveys)]);
            self.push(name.into(), kernel, accesses, (items, Per::Sample), None);
        }
    }
}
