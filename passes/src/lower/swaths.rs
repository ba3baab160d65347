//! A wide step's gate, some columns at a time.
//!
//! The two products of a feed-forward layer are its largest planes. Where their totals do not fit one stage anyway, each stage takes
//! the same columns of both, a *swath*, and the expression quantises those at once. Whole planes would cost a step many of its rows.

use vttc_ir::{Op, Rowwise as Kind, ValueId};
use vttc_kernels::ops::product::{Addend, Product, Split, WEIGHTS};
use vttc_kernels::ops::rowwise::{Rowwise, SECOND};
use vttc_kernels::ops::swath::Swath;
use vttc_kernels::{RESULT, X};
use vttc_plan::tile::{BAND_ROWS, TILE_COLUMNS};

use super::buffers::Wish;
use super::trace::Lowering;
use super::wide::{Load, MOST_PATCHES, Part, in_one_stage};

/// What a swath takes besides its blocks: the first multicasts and two barriers.
const SWATH_CLOCKS: u32 = 16_000;

/// If no swath can be this wide, there are so few workers that rounds waste less.
const USEFUL_WIDTH: usize = 4 * TILE_COLUMNS;

/// The widths of the swaths that have been found for two products, since the layers repeat them.
pub(super) type KnownSwaths = Vec<([Product; 2], Vec<usize>)>;

fn loads(products: [Product; 2], width: usize) -> [Load; 2] {
    products.map(|whole| Load {
        product: Product { outputs: width, split: Split::Bands { width }, ..whole },
        most_patches: MOST_PATCHES[0],
    })
}

/// The quickest way to cut them.
fn widths(products: [Product; 2], workers: u32) -> Vec<usize> {
    let (Product { outputs, columns, format, .. }, step) = (products[0], TILE_COLUMNS);
    let blocks = columns.div_ceil(format.tile_columns()) as u64;
    let each = (step..outputs)
        .step_by(step)
        .filter_map(|width| Some((width, in_one_stage(&loads(products, width), workers)?)));
    let each: Vec<(usize, u64)> =
        each.map(|(width, clocks)| (width, u64::from(clocks) * blocks + u64::from(SWATH_CLOCKS))).collect();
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
        let fits = |width: usize| in_one_stage(&loads(products, width), self.workers()).is_some();
        let can_be_cut = xs[0] == xs[1] && operands[0] != operands[1] && outputs[0].is_multiple_of(TILE_COLUMNS);
        (can_be_cut && !fits(outputs[0]) && fits(USEFUL_WIDTH)).then_some(products)
    }

    /// Whether a product is left to the swaths of its user.
    pub(super) fn goes_in_swaths(&self, product: ValueId) -> bool {
        self.only_user(product).is_some_and(|user| self.products_in_swaths(user).is_some())
    }

    pub(super) fn swaths(&mut self, value: ValueId, gate: Rowwise, products: [Product; 2]) {
        let known = self.known_swaths.iter().position(|known| known.0 == products).unwrap_or_else(|| {
            self.known_swaths.push((products, widths(products, self.workers())));
            self.known_swaths.len() - 1
        });
        let widths = self.known_swaths[known].1.clone();
        let (graph, result, mut first_column) = (self.graph, self.result(value, &gate), 0);
        for (index, width) in widths.into_iter().enumerate() {
            let (mut parts, mut bound) = (Vec::new(), vec![(RESULT, result)]);
            for (nth, (operand, load)) in [X, SECOND].into_iter().zip(loads(products, width)).enumerate() {
                let product = graph.operands(value)[nth];
                let (name, operands) = (self.part_of(product, &index.to_string()), graph.operands(product));
                let plane = self.temporary(&name, Wish::Cores, &load.product, RESULT);
                let weights = self.weights_of(operands[1], 0, &products[nth]);
                bound.push((operand, plane));
                let bound = vec![(X, self.input(operands[0])), (RESULT, plane), (WEIGHTS, weights)];
                let skipped_bands = (first_column / BAND_ROWS) as u32;
                parts.push(Part { name, load, first_output: 0, skipped_bands, width, bound, completes: None });
            }
            self.stage_of(parts);
            let swath = Swath { own: Rowwise { width, ..gate.clone() }, first_column, width: gate.width };
            first_column += width;
            self.push(self.part_of(value, &index.to_string()), swath, &bound, None);
        }
    }
}
