//! The commands of a product.

use std::ops::Range;

use vttc_ir::{Encoding, Op, Type, ValueId};
use vttc_kernels::layout::Role;
use vttc_kernels::ops::dense::Dense;
use vttc_kernels::ops::product::{ADDEND, Addend, Product, Split, WEIGHTS};
use vttc_kernels::ops::terms::{self, TERMS, Terms};
use vttc_kernels::{Kernel, Name, PromptStep, RESULT, RowSet, X};
use vttc_plan::tile::{BAND_ROWS, Format, TILE_COLUMNS};

use super::buffers::{Wish, weight_part};
use super::trace::Lowering;
use crate::fuse::gives_route;
use crate::schedule::BufferId;

/// Sharing out a matrix's last bands costs a stage, which takes about as long as this many tiles.
const STAGE_IN_TILES: usize = 10;

/// A product of block weights, before it is cut into commands.
pub(super) struct Blocks {
    pub value: ValueId,
    pub matrix: ValueId,
    pub product: Product,
    /// Its x, its result and its addend.
    pub bound: Vec<(Name, BufferId)>,
    /// The rows of the matrix that are stored band by band. The rest are stored tile by tile.
    pub whole: usize,
}

impl Lowering<'_> {
    pub(super) fn product(&mut self, value: ValueId) {
        // It may have gone with an earlier wide product of the same x.
        if self.holds[value.index()].is_some() || self.waits(value) {
            return;
        }
        match self.blocks(value) {
            None => self.dense(value, self.options().cores),
            Some(blocks) if self.is_wide() => self.wide_products(blocks),
            Some(blocks) => self.narrow_product(blocks),
        }
    }

    pub(super) fn addend(&self, operands: &[ValueId]) -> Addend {
        operands
            .get(2)
            .map_or(Addend::None, |&added| if self.is_weight(added) { Addend::Vector } else { Addend::Plane })
    }

    fn inputs_of_product(&mut self, operands: &[ValueId]) -> Vec<(Name, BufferId)> {
        let added = operands.get(2).map(|&added| (ADDEND, added));
        [(X, operands[0])].into_iter().chain(added).map(|(name, value)| (name, self.input(value))).collect()
    }

    fn matrix(&self, matrix: ValueId) -> (Encoding, usize, usize) {
        let Type::Matrix { encoding, rows, columns } = self.graph[matrix].ty else {
            unreachable!("the verifier saw a matrix")
        };
        (encoding, rows, columns)
    }

    /// It shares these cores with the other products of its x.
    fn dense_kernel(&self, value: ValueId, cores: u32) -> Dense {
        let (graph, operands) = (self.graph, self.graph.operands(value));
        let ((encoding, outputs, columns), addend, x) = (self.matrix(operands[1]), self.addend(&operands), operands[0]);
        let sharing = graph.users(x).filter(|&user| graph[user].op == Op::Product && graph.operands(user)[0] == x);
        // A router need not be in the stage of a shared expert's gate, whose one output would then have only one core.
        let sharing = sharing.filter(|&user| gives_route(graph, user) == gives_route(graph, value));
        let all_outputs: usize = sharing.map(|user| self.matrix(graph.operands(user)[1]).1).sum();
        let cores = (cores as usize * outputs / all_outputs).max(1);
        Dense { encoding, outputs, columns, tokens: self.tokens as usize, row_set: self.row_set, addend, cores }
    }

    /// With the other products of its x.
    pub(super) fn dense_clocks(&self, value: ValueId, step: PromptStep) -> f64 {
        let kernel = self.dense_kernel(value, step.cores);
        kernel.prompt_clocks(step) * f64::from(step.cores) / kernel.cores as f64
    }

    pub(super) fn dense(&mut self, value: ValueId, cores: u32) {
        let (operands, kernel) = (self.graph.operands(value), self.dense_kernel(value, cores));
        let (matrix, mut bound) = (operands[1], self.inputs_of_product(&operands));
        bound.push((RESULT, self.result(value, &kernel)));
        bound.push((WEIGHTS, self.buffers.weight(weight_part(self.graph, matrix, Role::Matrix, None), 1)));
        self.complete(value, kernel, &bound);
    }

    /// The whole product, if its weights are blocks.
    pub(super) fn of_blocks(&self, value: ValueId) -> Option<Product> {
        let (graph, operands) = (self.graph, self.graph.operands(value));
        let (encoding, outputs, columns) = self.matrix(operands[1]);
        let (Some(format), Type::Quantised { precision, .. }) = (Format::by_id(encoding as u32), graph[operands[0]].ty)
        else {
            return None;
        };
        let (tokens, row_set, addend) = (self.tokens_of(operands[0]), self.row_set, self.addend(&operands));
        let drafted = self.drafting.vocabulary.filter(|_| row_set == RowSet::Sampled);
        let outputs = drafted.map_or(outputs, |tokens| tokens / self.options().chips as usize);
        let (split, safe_codes) = (Split::Bands { width: outputs }, self.options().safe_codes);
        let may_be_folded = row_set == RowSet::All;
        Some(Product { format, outputs, columns, tokens, row_set, precision, addend, split, may_be_folded, safe_codes })
    }

    /// Gives such a product its result's buffer.
    pub(super) fn blocks(&mut self, value: ValueId) -> Option<Blocks> {
        let (graph, operands) = (self.graph, self.graph.operands(value));
        let product @ Product { outputs, addend, .. } = self.of_blocks(value)?;
        let (matrix, mut bound) = (operands[1], self.inputs_of_product(&operands));
        // The last user of a residual adds to it in place.
        let spent =
            operands.get(2).filter(|&&added| addend == Addend::Plane && graph.users(added).all(|user| user <= value));
        let result = match spent {
            Some(&residual) => self.take_over(value, residual),
            None => self.result(value, &product),
        };
        bound.push((RESULT, result));
        let may_share = spent.is_some() && graph.users(matrix).count() == 1;
        let whole = if may_share { rows_in_whole_bands(&product, self.options().cores as usize) } else { outputs };
        Some(Blocks { value, matrix, product, bound, whole })
    }

    /// The buffer of the rows that a product takes, from `first` on.
    pub(super) fn weights_of(&mut self, matrix: ValueId, first: usize, product: &Product) -> BufferId {
        let part = weight_part(self.graph, matrix, Role::Matrix, Some(first..first + product.outputs));
        self.buffers.weight(part, if product.split == Split::Tiles { product.tiles() } else { 1 })
    }

    fn narrow_product(&mut self, Blocks { value, matrix, product, mut bound, whole }: Blocks) {
        let [x, result] = [bound[0].1, bound[bound.len() - 1].1];
        if whole > 0 {
            let (first, completes) =
                (Product { outputs: whole, ..product }, (whole == product.outputs).then_some(value));
            // A drafter may take just the start of a buffer.
            let stored = if completes.is_some() { self.matrix(matrix).1 } else { whole };
            bound.push((WEIGHTS, self.weights_of(matrix, 0, &Product { outputs: stored, ..product })));
            self.push(self.graph[value].name.clone(), first, &bound, completes);
        }
        if whole < product.outputs {
            self.share_tiles(value, matrix, whole..product.outputs, product, [x, result]);
        }
    }

    fn take_over(&mut self, value: ValueId, residual: ValueId) -> BufferId {
        let buffer = self.input(residual);
        self.buffers.rename(buffer, "residual");
        self.holds[value.index()] = Some(buffer);
        buffer
    }

    /// Has every core compute some tiles' terms of these rows of the matrix, and a second command add them up.
    fn share_tiles(
        &mut self,
        value: ValueId,
        matrix: ValueId,
        rows: Range<usize>,
        product: Product,
        [x, result]: [BufferId; 2],
    ) {
        let (name, tiles) = (self.part_of(value, "terms"), product.tiles());
        let product = Product { outputs: rows.len(), addend: Addend::None, split: Split::Tiles, ..product };
        let weights = self.weights_of(matrix, rows.start, &product);
        let terms = self.temporary(&name, Wish::CoresIfAtAll, &product, RESULT);
        self.push(name, product, &[(WEIGHTS, weights), (X, x), (RESULT, terms)], None);

        let sum = Terms { first: rows.start, width: rows.end, tiles, tokens: self.tokens };
        self.push(self.part_of(value, "sum"), sum, &[(RESULT, result), (TERMS, terms)], Some(value));
    }
}

/// Each core takes one band at a time, so the bands go in rounds. If the last round has far fewer bands than there are
/// cores, most cores would wait, and its rows are better shared out tile by tile. Returns the rows before those.
fn rows_in_whole_bands(product: &Product, cores: usize) -> usize {
    let (rows, columns, tiles, round) = (product.outputs, product.columns, product.tiles(), cores * BAND_ROWS);
    let saved = tiles - (rows % round / BAND_ROWS * tiles).div_ceil(cores);
    let aligned = [rows, columns, round].iter().all(|size| size.is_multiple_of(TILE_COLUMNS));
    if aligned && saved > STAGE_IN_TILES && tiles <= terms::MAX_TILES { rows - rows % round } else { rows }
}
