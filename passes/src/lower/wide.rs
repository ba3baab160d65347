//! The commands of wide products. Those that take the same x share a stage where they can, so that x is multicast once, and
//! each has some of the cores to itself.

use std::ops::Range;

use vttc_ir::{Op, ValueId};
use vttc_kernels::Name;
use vttc_kernels::ops::product::wide::{Feeders, Share, TOTALS, Wide};
use vttc_kernels::ops::product::{Addend, Product, Split, WEIGHTS};

use super::buffers::Wish;
use super::product::Blocks;
use super::trace::Lowering;
use crate::schedule::BufferId;

/// A worker has room for the totals of four whole bands. Beside large results it is three, since another round costs less than
/// a narrower step would.
pub(super) const MOST_PATCHES: [u32; 2] = [48, 36];
/// In each core's L1.
const LARGE_RESULTS: usize = 256 << 10;
/// Little else is alive beside a gate's two products. So with results up to this size, a worker has room for five bands.
const ROOMY_GATE: (usize, u32) = (320 << 10, 55);

/// The rows of a matrix that lie in one buffer.
pub(super) struct Part {
    pub name: String,
    pub load: Load,
    pub first_output: usize,
    pub skipped_bands: u32,
    pub width: usize,
    pub bound: Vec<(Name, BufferId)>,
    pub completes: Option<ValueId>,
}

/// What decides how many workers a part needs.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub product: Product,
    pub most_patches: u32,
}

impl Load {
    fn share(&self, shares: u32) -> Share {
        self.product.share(self.product.lap_panels(), shares, self.most_patches)
    }
}

/// Gives each next worker to the part that would finish last.
fn deal(parts: &[Load], workers: u32) -> Vec<u32> {
    let (mut own, mut clocks) = (vec![1; parts.len()], Vec::from_iter(parts.iter().map(|it| it.share(1).clocks)));
    for _ in parts.len() as u32..workers {
        let slowest = (0..parts.len()).max_by_key(|&part| clocks[part]).expect("a stage has a part");
        own[slowest] += 1;
        clocks[slowest] = parts[slowest].share(own[slowest]).clocks;
    }
    own
}

/// The clocks of a block, if the totals of these parts fit side by side.
pub(super) fn in_one_stage(parts: &[Load], workers: u32) -> Option<u32> {
    let own = (parts.len() as u32 <= workers).then(|| deal(parts, workers))?;
    parts.iter().zip(own).try_fold(0, |clocks, (part, own)| {
        Some(part.share(own)).filter(|it| it.patches <= part.most_patches).map(|it| it.clocks.max(clocks))
    })
}

fn loads(parts: &[Part]) -> Vec<Load> {
    parts.iter().map(|part| part.load).collect()
}

impl Lowering<'_> {
    /// Lowers a product, and with it the later ones that need nothing but the same x.
    pub(super) fn wide_products(&mut self, first: Blocks) {
        let (graph, value) = (self.graph, first.value);
        let x = graph.operands(value)[0];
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
        let result_bytes: usize = all.iter().map(|it| 4 * it.product.outputs * it.product.tokens as usize).sum();
        let result_bytes = result_bytes / self.options().cores as usize;
        let is_gate = matches!(&all[..], [a, b] if self.only_user(a.value).is_some_and(|user| self.only_user(b.value) == Some(user)));
        let most_patches = match is_gate && result_bytes <= ROOMY_GATE.0 {
            true => ROOMY_GATE.1,
            false => MOST_PATCHES[usize::from(result_bytes > LARGE_RESULTS)],
        };
        let mut parts: Vec<Part> = all.into_iter().flat_map(|blocks| self.parts(blocks, most_patches)).collect();

        while !parts.is_empty() {
            let fits = |&count: &usize| in_one_stage(&loads(&parts[..count]), self.workers()).is_some();
            let count = (2..=parts.len()).rev().find(fits).unwrap_or(1);
            self.stage_of(parts.drain(..count).collect());
        }
    }

    /// Adds it to the last stage, whose other commands have the cores before this one.
    pub(super) fn wide_product_from(&mut self, first_core: u32, blocks: Blocks) {
        let parts = self.parts(blocks, MOST_PATCHES[1]);
        self.push_parts(parts, Feeders::Leader, first_core..self.workers());
    }

    /// The most that a stage can have.
    pub(super) fn workers(&self) -> u32 {
        Feeders::Leader.workers(self.options().cores)
    }

    fn parts(&mut self, Blocks { value, matrix, product, bound, whole }: Blocks, most_patches: u32) -> Vec<Part> {
        let (name, width) = (&self.graph[value].name, product.outputs);
        let stored =
            [(name.clone(), 0..whole, product.split), (self.part_of(value, "rest"), whole..width, Split::Tiles)];
        let parts = stored.into_iter().filter(|(_, rows, _)| !rows.is_empty()).map(|(name, rows, split)| {
            let product = Product { outputs: rows.len(), split, ..product };
            let bound = [&bound[..], &[(WEIGHTS, self.weights_of(matrix, rows.start, &product))]].concat();
            Part {
                name,
                load: Load { product, most_patches },
                first_output: rows.start,
                skipped_bands: 0,
                width,
                bound,
                completes: (rows.end == width).then_some(value),
            }
        });
        parts.collect()
    }

    pub(super) fn stage_of(&mut self, parts: Vec<Part>) {
        let (cores, panels) = (self.options().cores, parts[0].load.product.lap_panels());
        let clocks = |feeders: &Feeders| {
            let multiplying = in_one_stage(&loads(&parts), feeders.workers(cores));
            multiplying.map_or(u32::MAX, |clocks| clocks.max(feeders.block_clocks(panels, cores)))
        };
        let feeders = Feeders::possible(cores).iter().copied().min_by_key(clocks).expect("the leader can always feed");
        self.start_stage();
        self.push_parts(parts, feeders, 0..feeders.workers(cores));
    }

    fn push_parts(&mut self, parts: Vec<Part>, feeders: Feeders, workers: Range<u32>) {
        let (cores, own) = (self.options().cores, deal(&loads(&parts), workers.len() as u32));
        let room = |rounds: u32| {
            parts.iter().zip(&own).map(|(part, own)| part.load.share(own * rounds).patches).fold(0, u32::max)
        };
        let rounds = (1..).find(|&rounds| room(rounds) <= parts[0].load.most_patches).expect("one patch fits");
        let (room, mut next, mut totals) = (room(rounds), workers.start, None);
        for (Part { name, load, first_output, skipped_bands, width, mut bound, completes }, own) in
            parts.into_iter().zip(own)
        {
            let first = next;
            next += own;
            let fed = if next == workers.end { workers.clone() } else { 0..0 };
            let (product, workers) = (load.product, first..next);
            let wide = Wide { product, width, first_output, skipped_bands, feeders, workers, fed, rounds, room, cores };
            let buffer =
                totals.get_or_insert_with(|| self.temporary(&format!("{name}.totals"), Wish::EachCore, &wide, TOTALS));
            bound.push((TOTALS, *buffer));
            self.push(name, wide, &bound, completes);
        }
    }
}
