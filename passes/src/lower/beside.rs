//! Products that run beside a recurrent op.
//!
//! Such an op takes a step's rows in order, so it has only as many items as it has heads or runs of channels. In a wide step that
//! can leave almost half the cores idle for long. A product that the op does not need then *waits* for it, and takes those cores.

use vttc_ir::{Op, ValueId};
use vttc_kernels::ops::product::Addend;
use vttc_kernels::{Kernel, PromptStep};

use super::trace::Lowering;

/// A product, and the op that it waits for.
#[derive(Clone, Copy)]
pub(super) struct Waiting {
    product: ValueId,
    op: ValueId,
}

impl Lowering<'_> {
    /// Whether a product is left to [`Lowering::run_beside`].
    pub(super) fn waits(&mut self, product: ValueId) -> bool {
        if !self.is_waiting(product) {
            let Some(op) = self.worth_waiting_for(product) else { return false };
            self.waiting.push(Waiting { product, op });
        }
        true
    }

    pub(super) fn is_waiting(&self, product: ValueId) -> bool {
        self.waiting.iter().any(|known| known.product == product)
    }

    fn worth_waiting_for(&self, product: ValueId) -> Option<ValueId> {
        let (graph, cores) = (self.graph, self.options().cores);
        let first_user = graph.users(product).min().filter(|_| self.is_wide())?;
        let mut between = graph.values().rev().skip_while(|&value| value >= first_user).take_while(|&it| it > product);
        let op = between.find(|&value| matches!(graph[value].op, Op::ConvSilu | Op::DeltaChunks(_)))?;
        let kernel: &dyn Kernel = match graph[op].op {
            Op::DeltaChunks(rule) => &self.delta_chunks(rule),
            _ => &self.conv(op),
        };
        // The leader may have to feed the product.
        let idle = self.workers().checked_sub(kernel.items().count).filter(|&idle| idle > 0)?;
        let step = PromptStep { rows: self.tokens, depth: 0, cores };
        let alone = match self.of_blocks(product) {
            // A stage has room for the blocks of only one x.
            Some(_) if self.waiting.iter().any(|it| it.op == op && self.of_blocks(it.product).is_some()) => {
                return None;
            }
            Some(blocks) => (blocks.addend == Addend::None).then(|| {
                f64::from(blocks.share(blocks.panels(), self.workers(), u32::MAX).clocks) * f64::from(blocks.blocks())
            })?,
            None => self.dense_clocks(product, step),
        };
        (alone * f64::from(cores) / f64::from(idle) < alone + kernel.prompt_clocks(step)).then_some(op)
    }

    /// Adds the products that wait for an op to its stage, whose first `busy` cores it takes.
    pub(super) fn run_beside(&mut self, op: ValueId, busy: u32) {
        let products: Vec<ValueId> = self.waiting.extract_if(.., |it| it.op == op).map(|it| it.product).collect();
        for product in products {
            match self.blocks(product) {
                Some(blocks) => self.wide_product_from(busy, blocks),
                None => self.dense(product, self.options().cores - busy),
            }
        }
    }
}
