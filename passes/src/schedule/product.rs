//! The commands of a product.

use std::ops::Range;

use vttc_ir::{Type, ValueId};
use vttc_kernels::registry::{Method, method};
use vttc_kernels::{Kernel, dense, rowwise, terms};
use vttc_plan::tile::{BAND_ROWS, PLANE_RECORD_BYTES, TILE_COLUMNS};
use vttc_plan::{Access, Addend, Per, Product};

use super::ops::{Lowering, records};

/// Sharing out a matrix's last bands costs a stage, which takes about as long as this many tiles.
const STAGE_IN_TILES: usize = 10;

impl Lowering<'_> {
    pub(super) fn product(&mut self, value: ValueId, operands: &[ValueId]) {
        let (graph, name) = (self.graph, self.graph[value].name.clone());
        let Type::Matrix { encoding, rows, columns } = graph[operands[1]].ty else {
            unreachable!("the verifier saw a matrix")
        };
        let (x, extra, samples) = (self.input(operands[0]), operands.get(2).copied(), self.in_head);
        let addend =
            extra.map_or(Addend::None, |extra| self.holds[extra.index()].map_or(Addend::Vector, |_| Addend::Plane));
        let extra_access = extra.map(|extra| self.input(extra));

        let (Some(Method::Tiles(format)), Type::Quantised { precision, .. }) =
            (method(encoding), graph[operands[0]].ty)
        else {
            let kernel = dense::Dense { encoding, rows, columns, tokens: self.rows as usize, samples, addend };
            let accesses = [self.output(value), x, self.matrix(operands[1])].into_iter().chain(extra_access).collect();
            return self.push(name, Kernel::DenseProduct(kernel), accesses, (kernel.items(), Per::Step), Some(value));
        };
        // The last user of a residual adds to it in place.
        let spent = extra.filter(|&extra| addend == Addend::Plane && graph.users(extra).all(|user| user <= value));
        let result = match spent.and(extra_access) {
            Some(access) => {
                self.holds[value.index()] = Some(access.buffer);
                self.buffers.all[access.buffer.0 as usize].name = "residual".into();
                Access { writes: true, ..access }
            }
            None => self.output(value),
        };
        let (tokens, digits, row_records) = (self.rows, rowwise::digits(precision), records(rows));
        let product = Product {
            format: format.id,
            columns: columns as u32,
            tokens,
            digits,
            samples,
            addend,
            row_records,
            by_tile: false,
        };
        let may_share = spent.is_some() && graph.users(operands[1]).count() == 1;
        let whole = if may_share { rows_in_whole_bands(rows, columns, self.options.cores as usize) } else { rows };
        if whole > 0 {
            let weights = self.buffers.rows_of(graph, operands[1], 0..whole, false);
            let accesses = [self.buffers.whole(weights, false), x, result].into_iter().chain(extra_access).collect();
            let kernel = Kernel::Product { product, safe: self.options.safe_codes };
            self.push(name, kernel, accesses, (whole.div_ceil(BAND_ROWS), Per::Step), (whole == rows).then_some(value));
        }
        if whole < rows {
            self.share_tiles(value, operands[1], whole..rows, product, [x, result]);
        }
    }

    /// Has every core compute some tiles' terms of these rows, and a second command add them up.
    fn share_tiles(
        &mut self,
        value: ValueId,
        matrix: ValueId,
        rows: Range<usize>,
        product: Product,
        [x, result]: [Access; 2],
    ) {
        let (name, tiles) = (&self.graph[value].name, product.columns as usize / TILE_COLUMNS);
        let product =
            Product { addend: Addend::None, row_records: records(tiles * rows.len()), by_tile: true, ..product };
        let weights = self.buffers.rows_of(self.graph, matrix, rows.clone(), true);
        let terms =
            self.buffers.spread_lone(&format!("{name}.terms"), PLANE_RECORD_BYTES, self.rows * product.row_records);
        let accesses = vec![self.buffers.whole(weights, false), x, self.buffers.whole(terms, true)];
        let kernel = Kernel::Product { product, safe: self.options.safe_codes };
        self.push(format!("{name}.terms"), kernel, accesses, (tiles * rows.len() / BAND_ROWS, Per::Step), None);

        let kernel = terms::Terms { first: rows.start, width: rows.end, tiles, tokens: self.rows };
        let accesses = vec![result, self.buffers.whole(terms, false)];
        self.push(format!("{name}.sum"), Kernel::Terms(kernel), accesses, (kernel.items(), Per::Row), Some(value));
    }
}

/// Cores take bands in rounds, and a last round that is far from full leaves most of them idle. Its rows are better
/// shared out tile by tile. Returns the rows before those.
fn rows_in_whole_bands(rows: usize, columns: usize, cores: usize) -> usize {
    let (tiles, round) = (columns / TILE_COLUMNS, cores * BAND_ROWS);
    let saved = tiles - (rows % round / BAND_ROWS * tiles).div_ceil(cores);
    let aligned = [rows, columns, round].iter().all(|size| size.is_multiple_of(TILE_COLUMNS));
    if aligned && saved > STAGE_IN_TILES && tiles <= terms::MAX_TILES { rows - rows % round } else { rows }
}
