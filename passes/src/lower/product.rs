//! The commands of a product.

use std::ops::Range;

use vttc_ir::{Type, ValueId};
use vttc_kernels::layout::Role;
use vttc_kernels::ops::dense::Dense;
use vttc_kernels::ops::product::{ADDEND, Addend, Product, Split, WEIGHTS};
use vttc_kernels::ops::terms::{self, TERMS, Terms};
use vttc_kernels::registry::{Method, method};
use vttc_kernels::{RESULT, X};
use vttc_plan::tile::{BAND_ROWS, TILE_COLUMNS};

use super::buffers::{Wish, weight_part};
use super::trace::Lowering;
use crate::schedule::BufferId;

/// Sharing out a matrix's last bands costs a stage, which takes about as long as this many tiles.
const STAGE_IN_TILES: usize = 10;

impl Lowering<'_> {
    pub(super) fn product(&mut self, value: ValueId, operands: &[ValueId]) {
        let (graph, matrix, added) = (self.graph, operands[1], operands.get(2).copied());
        let Type::Matrix { encoding, rows: outputs, columns } = graph[matrix].ty else {
            unreachable!("the verifier saw a matrix")
        };
        let addend =
            added.map_or(Addend::None, |added| if self.is_weight(added) { Addend::Vector } else { Addend::Plane });
        let (x, tokens, row_set) = (self.input(operands[0]), self.tokens_of(operands[0]), self.row_set);
        let mut bound = vec![(X, x)];
        bound.extend(added.map(|added| (ADDEND, self.input(added))));

        let (Some(Method::Tiles(format)), Type::Quantised { precision, .. }) =
            (method(encoding), graph[operands[0]].ty)
        else {
            let cores = self.options().cores as usize;
            let kernel = Dense { encoding, outputs, columns, tokens: tokens as usize, row_set, addend, cores };
            bound.push((RESULT, self.result(value, &kernel)));
            bound.push((WEIGHTS, self.buffers.weight(matrix, weight_part(graph, matrix, Role::Matrix, None), 1)));
            return self.complete(value, kernel, &bound);
        };
        let (split, safe_codes) = (Split::Bands { width: outputs }, self.options().safe_codes);
        let product = Product { format, outputs, columns, tokens, row_set, precision, addend, split, safe_codes };

        // The last user of a residual adds to it in place.
        let spent = added.filter(|&added| addend == Addend::Plane && graph.users(added).all(|user| user <= value));
        let result = match spent {
            Some(residual) => self.take_over(value, residual),
            None => self.result(value, &product),
        };
        let may_share = spent.is_some() && graph.users(matrix).count() == 1;
        let whole =
            if may_share { rows_in_whole_bands(outputs, columns, self.options().cores as usize) } else { outputs };
        if whole > 0 {
            let weights = self.buffers.weight(matrix, weight_part(graph, matrix, Role::Matrix, Some(0..whole)), 1);
            bound.extend([(WEIGHTS, weights), (RESULT, result)]);
            let completes = (whole == outputs).then_some(value);
            self.push(graph[value].name.clone(), Product { outputs: whole, ..product }, &bound, completes);
        }
        if whole < outputs {
            self.share_tiles(value, matrix, whole..outputs, product, [x, result]);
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
        let (name, tiles) = (self.part_of(value, "terms"), product.columns / TILE_COLUMNS);
        let product = Product { outputs: rows.len(), addend: Addend::None, split: Split::Tiles, ..product };
        let weights =
            self.buffers.weight(matrix, weight_part(self.graph, matrix, Role::Matrix, Some(rows.clone())), tiles);
        let terms = self.temporary(&name, Wish::CoresIfAtAll, &product, RESULT);
        self.push(name, product, &[(WEIGHTS, weights), (X, x), (RESULT, terms)], None);

        let sum = Terms { first: rows.start, width: rows.end, tiles, tokens: self.tokens };
        self.push(self.part_of(value, "sum"), sum, &[(RESULT, result), (TERMS, terms)], Some(value));
    }
}

/// Each core takes one band at a time, so the bands go in rounds. If the last round has far fewer bands than there are
/// cores, most cores would wait, and its rows are better shared out tile by tile. Returns the rows before those.
fn rows_in_whole_bands(rows: usize, columns: usize, cores: usize) -> usize {
    let (tiles, round) = (columns / TILE_COLUMNS, cores * BAND_ROWS);
    let saved = tiles - (rows % round / BAND_ROWS * tiles).div_ceil(cores);
    let aligned = [rows, columns, round].iter().all(|size| size.is_multiple_of(TILE_COLUMNS));
    if aligned && saved > STAGE_IN_TILES && tiles <= terms::MAX_TILES { rows - rows % round } else { rows }
}
