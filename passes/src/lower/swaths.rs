//! A wide step's gate, some columns at a time.
//!
//! The two products of a feed-forward layer would be its largest planes. Instead a stage takes the same columns of both, a *swath*,
//! and the next one quantises the expression from their totals. That saves L1, and the time to write the planes.

use std::collections::HashMap;

use vttc_ir::{Op, Rowwise as Kind, ValueId};
use vttc_kernels::ops::product::wide::{Feeders, Outcome};
use vttc_kernels::ops::product::{Addend, Product, Split, WEIGHTS};
use vttc_kernels::ops::rowwise::{Rowwise, SECOND};
use vttc_kernels::ops::swath::Swath;
use vttc_kernels::{RESULT, X};
use vttc_plan::tile::{BAND_ROWS, TILE_COLUMNS};

use super::stages::{Crew, Stage, patches_in};
use super::trace::Lowering;
use super::wide::Part;

/// For the barrier and the first reads of its expression.
const GATE_CLOCKS: u64 = 6000;

/// A worker always gets room for so many.
const LEAST_PATCHES: u32 = 44;

/// If no swath can be this wide, there are so few workers that rounds waste less.
const USEFUL_WIDTH: usize = 4 * TILE_COLUMNS;

/// The widths of the swaths that have been found for two products and a number of patches, since the layers repeat them.
pub(super) type KnownSwaths = HashMap<([vttc_plan::Product; 2], u32), Vec<usize>>;

fn cut_to(products: [Product; 2], width: usize) -> [Product; 2] {
    products.map(|whole| Product { outputs: width, split: Split::Bands { width }, ..whole })
}

/// `None` unless the totals of such a swath fit all at once.
fn stage(products: [Product; 2], width: usize, cores: u32, most_patches: u32) -> Option<Stage> {
    let crew = Crew::whole(Feeders::Leader, cores);
    Stage::new(&cut_to(products, width), crew, products[0].panels(), most_patches).filter(|stage| stage.rounds == 1)
}

/// The quickest way to cut them.
fn widths(products: [Product; 2], cores: u32, most_patches: u32) -> Vec<usize> {
    let (outputs, step) = (products[0].outputs, TILE_COLUMNS);
    let clocks = |width| Some((width, stage(products, width, cores, most_patches)?.clocks + GATE_CLOCKS));
    let each: Vec<(usize, u64)> = (step..=outputs).step_by(step).map_while(clocks).collect();
    // For so many steps of columns: the least clocks, and the last swath's width.
    let mut best = vec![(0, 0)];
    for end in (step..=outputs).step_by(step) {
        let ways =
            each.iter().filter(|it| it.0 <= end).map(|&(width, clocks)| (best[(end - width) / step].0 + clocks, width));
        best.push(ways.min().expect("the narrowest swath fits"));
    }
    let ends = std::iter::successors(Some(outputs), |&end| Some(end - best[end / step].1).filter(|&start| start > 0));
    ends.map(|end| best[end / step].1).collect()
}

impl Lowering<'_> {
    /// The products of a value that is made in swaths.
    pub(super) fn products_in_swaths(&self, value: ValueId) -> Option<[Product; 2]> {
        let graph = self.graph;
        let is_gate = matches!(graph[value].op, Op::Rowwise { kind: Kind::Elementwise(_), quantise: Some(_) });
        let operands =
            <[ValueId; 2]>::try_from(&graph.operands(value)[..]).ok().filter(|_| is_gate && self.is_wide())?;
        let product = |operand: ValueId| {
            let is_own = graph[operand].op == Op::Product && self.only_user(operand).is_some();
            is_own.then(|| self.of_blocks(operand))?.filter(|it| it.addend == Addend::None)
        };
        let products = [product(operands[0])?, product(operands[1])?];
        let [xs, outputs] = [operands.map(|it| graph.operands(it)[0].index()), products.map(|it| it.outputs)];
        let useful = || stage(products, USEFUL_WIDTH.min(outputs[0]), self.options().cores, LEAST_PATCHES);
        let can_be_cut = xs[0] == xs[1] && operands[0] != operands[1] && outputs[0].is_multiple_of(TILE_COLUMNS);
        (can_be_cut && useful().is_some()).then_some(products)
    }

    /// Whether a product is left to the swaths of its user.
    pub(super) fn goes_in_swaths(&self, product: ValueId) -> bool {
        self.only_user(product).is_some_and(|user| self.products_in_swaths(user).is_some())
    }

    pub(super) fn swaths(&mut self, value: ValueId, gate: Rowwise, products: [Product; 2]) {
        let (graph, cores, result) = (self.graph, self.options().cores, self.result(value, &gate));
        let first = graph.operands(value).iter().copied().min().expect("a gate has operands");
        let most_patches = patches_in(self.free_bytes(first), products[0].panels()).max(LEAST_PATCHES);
        let known = self.known_swaths.entry((products.map(|product| product.stored()), most_patches));
        let (widths, mut first_column) = (known.or_insert_with(|| widths(products, cores, most_patches)).clone(), 0);
        for (index, width) in widths.into_iter().enumerate() {
            let parts = cut_to(products, width).into_iter().enumerate().map(|(nth, product)| {
                let whole = graph.operands(value)[nth];
                let (name, operands) = (self.part_of(whole, &index.to_string()), graph.operands(whole));
                let bound =
                    vec![(X, self.input(operands[0])), (WEIGHTS, self.weights_of(operands[1], 0, &products[nth]))];
                let skipped_bands = (first_column / BAND_ROWS) as u32;
                Part { name, product, outcome: Outcome::Totals, skipped_bands, bound, completes: None }
            });
            let (parts, stage) =
                (parts.collect(), stage(products, width, cores, most_patches).expect("it was found to fit"));
            self.start_stage();
            let (buffer, kernels) = self.push_parts(parts, &stage);
            let totals = [0, 1].map(|nth| (kernels[nth].totals(), kernels[nth].patches()));
            let swath = Swath { own: Rowwise { width, ..gate.clone() }, first_column, width: gate.width, totals };
            first_column += width;
            let bound = [(RESULT, result), (X, buffer), (SECOND, buffer)];
            self.push(self.part_of(value, &index.to_string()), swath, &bound, None);
        }
    }
}
