//! The commands of wide products. Those that take the same x share a stage where they can, so that x is multicast once, and
//! each has some of the cores to itself.

use std::collections::BTreeSet;

use vttc_ir::{Op, ValueId};
use vttc_kernels::Name;
use vttc_kernels::ops::product::wide::{Feeders, Outcome, TOTALS, Wide};
use vttc_kernels::ops::product::{Addend, Product, Split, WEIGHTS};

use super::buffers::Wish;
use super::product::Blocks;
use super::stages::{self, Crew, Stage};
use super::trace::Lowering;
use crate::schedule::{BufferId, Memory};

/// What activations may take of each core's L1, beside a wide product's scratch memory and the head's ring.
const ACTIVATION_BYTES: u64 = 810 << 10;

const RECURRENT_SCRATCH: u32 = 60 << 10;

/// The rows of a matrix that lie in one buffer.
pub(super) struct Part {
    pub name: String,
    pub product: Product,
    pub outcome: Outcome,
    pub skipped_bands: u32,
    pub bound: Vec<(Name, BufferId)>,
    pub completes: Option<ValueId>,
}

fn products(parts: &[Part]) -> Vec<Product> {
    parts.iter().map(|part| part.product).collect()
}

impl Lowering<'_> {
    /// Lowers a product, and with it the later ones that need nothing but the same x.
    pub(super) fn wide_products(&mut self, first: Blocks) {
        let (graph, value) = (self.graph, first.value);
        let x = graph.operands(value)[0];
        self.dense_products_after(value);
        let is_ready = |&user: &ValueId| {
            user > value && graph[user].op == Op::Product && self.addend(&graph.operands(user)) != Addend::Plane
        };
        let mut others: Vec<ValueId> = graph
            .users(x)
            .filter(is_ready)
            .filter(|&user| self.holds[user.index()].is_none() && !self.goes_in_swaths(user))
            .collect();
        others.sort();
        others.retain(|&other| !self.waits(other));
        let all: Vec<Blocks> =
            [first].into_iter().chain(others.into_iter().filter_map(|other| self.blocks(other))).collect();
        let (cores, free) = (self.options().cores, self.free_bytes(value));
        let mut parts: Vec<Part> = all.into_iter().flat_map(|blocks| self.parts(blocks)).collect();
        let crews = Feeders::possible(cores).iter().map(|&feeders| Crew::whole(feeders, cores));
        for stage in stages::cut(&products(&parts), &crews.collect::<Vec<_>>(), free) {
            self.start_stage();
            self.push_parts(parts.drain(..stage.workers.len()).collect(), &stage);
        }
    }

    /// Those that follow at once go first, since their scratch memory would not fit beside the totals.
    fn dense_products_after(&mut self, value: ValueId) {
        let graph = self.graph;
        let next = graph.values().skip(value.index() + 1);
        for later in next.take_while(|&later| matches!(graph[later].op, Op::Product | Op::Weight { .. })) {
            let is_ready = |&operand: &ValueId| operand < value || self.is_weight(operand);
            if graph[later].op == Op::Product
                && self.of_blocks(later).is_none()
                && graph.operands(later).iter().all(is_ready)
            {
                self.product(later);
            }
        }
    }

    /// Adds it to the last stage, whose other commands have the cores before this one.
    pub(super) fn wide_product_from(&mut self, first_core: u32, blocks: Blocks) {
        // Such commands need more scratch memory than a product does.
        let (free, parts) = (self.free_bytes(blocks.value).saturating_sub(RECURRENT_SCRATCH), self.parts(blocks));
        let crew = Crew { first: first_core, ..Crew::whole(Feeders::Leader, self.options().cores) };
        let stage = stages::cut(&products(&parts), &[crew], free).pop().expect("a product has a stage");
        self.push_parts(parts, &stage);
    }

    /// What each core's L1 has left, beside the values that this one or a later one reads.
    pub(super) fn free_bytes(&mut self, now: ValueId) -> u32 {
        let (graph, cores) = (self.graph, self.options().cores);
        let alive = |value: ValueId| {
            let buffer = self.holds[value.index()].filter(|&buffer| self.buffers[buffer].memory == Memory::Cores)?;
            graph.users(value).any(|user| user >= now || self.is_waiting(user)).then_some(buffer)
        };
        let is_dead = |&value: &ValueId| value < now && !self.is_waiting(value) && alive(value).is_none();
        let dead = graph.values().skip(self.dead).take_while(is_dead).count();
        let buffers: BTreeSet<BufferId> = graph.values().skip(self.dead + dead).filter_map(alive).collect();
        let taken: u64 = buffers.into_iter().map(|buffer| self.buffers[buffer].share(cores)).sum();
        self.dead += dead;
        ACTIVATION_BYTES.saturating_sub(taken) as u32
    }

    /// The most that a stage can have.
    pub(super) fn workers(&self) -> u32 {
        Feeders::Leader.workers(self.options().cores)
    }

    fn parts(&mut self, Blocks { value, matrix, product, bound, whole }: Blocks) -> Vec<Part> {
        let (name, width) = (&self.graph[value].name, product.outputs);
        let stored =
            [(name.clone(), 0..whole, product.split), (self.part_of(value, "rest"), whole..width, Split::Tiles)];
        let parts = stored.into_iter().filter(|(_, rows, _)| !rows.is_empty()).map(|(name, rows, split)| {
            let product = Product { outputs: rows.len(), split, ..product };
            let bound = [&bound[..], &[(WEIGHTS, self.weights_of(matrix, rows.start, &product))]].concat();
            Part {
                name,
                product,
                outcome: Outcome::Plane { width, first_output: rows.start },
                skipped_bands: 0,
                bound,
                completes: (rows.end == width).then_some(value),
            }
        });
        parts.collect()
    }

    /// Returns the buffer of their totals, and their kernels.
    pub(super) fn push_parts(&mut self, parts: Vec<Part>, stage: &Stage) -> (BufferId, Vec<Wide>) {
        let Stage { crew: Crew { feeders, cores, .. }, lap_panels, rounds, room, .. } = *stage;
        let (all, mut totals, mut kernels) = (stage.crew.workers(), None, Vec::new());
        for (Part { name, product, outcome, skipped_bands, mut bound, completes }, workers) in
            parts.into_iter().zip(stage.workers.iter().cloned())
        {
            let fed = if workers.end == all.end { all.clone() } else { 0..0 };
            let wide = Wide { product, outcome, skipped_bands, feeders, workers, fed, lap_panels, rounds, room, cores };
            let buffer =
                totals.get_or_insert_with(|| self.temporary(&format!("{name}.totals"), Wish::EachCore, &wide, TOTALS));
            bound.push((TOTALS, *buffer));
            self.push(name, wide.clone(), &bound, completes);
            kernels.push(wide);
        }
        (totals.expect("a stage has a part"), kernels)
    }
}
