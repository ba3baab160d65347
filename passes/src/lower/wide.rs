//! The commands of wide products. Those that take the same x share a stage where they can, so that x is multicast once, and
//! each has some of the cores to itself.

use vttc_ir::{Op, ValueId};
use vttc_kernels::Name;
use vttc_kernels::ops::product::wide::{Share, TOTALS, Wide};
use vttc_kernels::ops::product::{Addend, Product, Split, WEIGHTS};
use vttc_plan::activations::PANEL;

use super::buffers::Wish;
use super::product::Blocks;
use super::trace::Lowering;
use crate::schedule::BufferId;

/// A worker has room for the totals of four whole bands. Beside large results it is three, since another round costs less than
/// a narrower step would.
const MOST_PATCHES: [u32; 2] = [48, 36];
/// In each core's L1.
const LARGE_RESULTS: usize = 512 << 10;

/// The rows of a matrix that lie in one buffer.
struct Part {
    name: String,
    product: Product,
    first_output: usize,
    width: usize,
    bound: Vec<(Name, BufferId)>,
    completes: Option<ValueId>,
    most_patches: u32,
}

impl Part {
    fn share(&self, shares: u32) -> Share {
        self.product.share(self.product.tokens / PANEL, shares, self.most_patches)
    }

    fn fits(&self, shares: u32) -> bool {
        self.share(shares).patches <= self.most_patches
    }
}

/// Gives each next worker to the part that would finish last.
fn deal(parts: &[Part], workers: u32) -> Vec<u32> {
    let mut own = vec![1; parts.len()];
    for _ in parts.len() as u32..workers {
        let slowest = (0..parts.len()).max_by_key(|&part| parts[part].share(own[part]).clocks);
        own[slowest.expect("a stage has a part")] += 1;
    }
    own
}

/// Whether the totals of these parts fit side by side.
fn fit_one_stage(parts: &[Part], workers: u32) -> bool {
    parts.len() as u32 <= workers && parts.iter().zip(deal(parts, workers)).all(|(part, own)| part.fits(own))
}

impl Lowering<'_> {
    /// Lowers a product, and with it the later ones that need nothing but the same x.
    pub(super) fn wide_products(&mut self, first: Blocks) {
        let (graph, value) = (self.graph, first.value);
        let x = graph.operands(value)[0];
        let is_ready = |&user: &ValueId| {
            user > value && graph[user].op == Op::Product && self.addend(&graph.operands(user)) != Addend::Plane
        };
        let mut others: Vec<ValueId> =
            graph.users(x).filter(is_ready).filter(|user| self.holds[user.index()].is_none()).collect();
        others.sort();
        let all: Vec<Blocks> =
            [first].into_iter().chain(others.into_iter().filter_map(|other| self.blocks(other))).collect();
        let result_bytes: usize = all.iter().map(|it| 4 * it.product.outputs * it.product.tokens as usize).sum();
        let most_patches = MOST_PATCHES[usize::from(result_bytes / self.options().cores as usize > LARGE_RESULTS)];
        let mut parts: Vec<Part> = all.into_iter().flat_map(|blocks| self.parts(blocks, most_patches)).collect();

        // The leader only multicasts.
        let workers = self.options().cores - 1;
        while !parts.is_empty() {
            let count = (2..=parts.len()).rev().find(|&count| fit_one_stage(&parts[..count], workers)).unwrap_or(1);
            self.stage_of(parts.drain(..count).collect(), workers);
        }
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
                product,
                first_output: rows.start,
                width,
                bound,
                completes: (rows.end == width).then_some(value),
                most_patches,
            }
        });
        parts.collect()
    }

    fn stage_of(&mut self, parts: Vec<Part>, workers: u32) {
        let (own, cores) = (deal(&parts, workers), self.options().cores);
        let room =
            |rounds: u32| parts.iter().zip(&own).map(|(part, own)| part.share(own * rounds).patches).fold(0, u32::max);
        let rounds = (1..).find(|&rounds| room(rounds) <= parts[0].most_patches).expect("one patch fits");
        let (room, mut next, mut totals) = (room(rounds), 0, None);
        self.start_stage();
        for (Part { name, product, first_output, width, mut bound, completes, .. }, own) in parts.into_iter().zip(own) {
            let first = next;
            next += own;
            let fed = if next == workers { workers } else { 0 };
            let wide = Wide { product, width, first_output, workers: first..next, fed, rounds, room, cores };
            let buffer =
                totals.get_or_insert_with(|| self.temporary(&format!("{name}.totals"), Wish::EachCore, &wide, TOTALS));
            bound.push((TOTALS, *buffer));
            self.push(name, wide, &bound, completes);
        }
    }
}
