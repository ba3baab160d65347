//! Attention with heads that are too long for [`Attend`], or with latent queries.
//!
//! The caches hold such a head in pieces. A block's scores add up over the pieces, and each piece of the values is then
//! weighed as a head of its own would be.

use vttc_ir::Attention;
use vttc_plan::lane;

use super::softmax::{Head, Shared};
use super::{Attend, KEYS, LATENT_QUERIES, PARTIALS, QUERIES, VALUES, Visible};
use crate::builder::{Builder, Scalar};
use crate::ops::common::cache::{Block, CacheLayout};
use crate::ops::common::limits;
use crate::ops::common::packed::Packed;
use crate::ops::common::plane::{self, Plane};
use crate::{Cost, Items, Kernel, Name, Operand, PromptStep, Records, RowSet, Timing};

pub fn is_wide(op: &Attention) -> bool {
    op.head_dim > lane::Attend::MAX_HEAD || op.options.latent.is_some()
}

/// An item is one way of one query.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wide {
    /// Its cache is the keys'.
    pub whole: Attend,
    pub values: CacheLayout,
}

/// The keys or the values.
#[derive(Clone, Copy)]
struct Side {
    cache: Name,
    /// The queries that are multiplied by it.
    queries: Plane,
    /// Attention over one piece alone.
    piece: Attend,
    pieces: usize,
}

impl Side {
    fn block_bytes(&self) -> usize {
        self.pieces * self.piece.cache.record_bytes()
    }
}

impl Kernel for Wide {
    fn name(&self) -> String {
        "attend in pieces".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let mut operands = vec![Operand::step(), PARTIALS.written(self.whole.partials()), CacheLayout::page_table()];
        operands.extend(self.sides().map(|side| side.cache.read(side.piece.cache.records()).looked_up()));
        let queries = self.scored().into_iter().map(|side| side.queries);
        operands.extend(queries.map(|plane| plane.operand.read(Records::plane(RowSet::All, plane.width))));
        operands
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::All, self.whole.op.heads * self.whole.ways())
    }

    fn limits(&self) -> Result<(), String> {
        limits::wide_head_size(self.whole.op.head_dim).and(limits::wide_head_size(self.whole.op.value_dim()))
    }

    /// A short context fills only the first way.
    fn cost(&self, timing: Timing) -> Cost {
        let item_clocks = timing.one_pass() * self.sides()[1].pieces as f64 + 2.0 * timing.dram_wait;
        Cost { item_clocks, busy_items: Some(self.whole.op.heads as u32) }
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        self.whole.prompt_clocks(step)
    }

    fn define(&self, b: &Builder) {
        let heads = self.whole.op.heads;
        let (row, rest) = b.item().split(heads * self.whole.ways());
        let (way, head) = rest.split(heads);
        let Visible { first_block, end_block, .. } = self.whole.visible(b, row);
        let block = b.variable(first_block + way);
        b.await_inputs();
        b.when(block.less(end_block), || self.blocks(b, [row, head, way], block, end_block));
    }
}

impl Wide {
    fn sides(&self) -> [Side; 2] {
        let op = self.whole.op;
        let side = |cache, operand, size: usize, layout: CacheLayout| {
            let options = vttc_ir::AttentionOptions { latent: None, ..op.options };
            let piece =
                Attend { op: Attention { head_dim: layout.head_dim, options, ..op }, cache: layout, ..self.whole };
            Side { cache, queries: Plane { operand, width: op.heads * size }, piece, pieces: size / layout.head_dim }
        };
        [side(KEYS, QUERIES, op.head_dim, self.whole.cache), side(VALUES, LATENT_QUERIES, op.value_dim(), self.values)]
    }

    /// The sides that enter the scores.
    fn scored(&self) -> Vec<Side> {
        self.sides()[..1 + usize::from(self.whole.op.options.latent.is_some())].into()
    }

    /// `block` is a variable that starts at the way's first block, and `end` is past its last.
    fn blocks<'b>(&self, b: &'b Builder, [row, query, way]: [Scalar<'b>; 3], block: Scalar<'b>, end: Scalar<'b>) {
        let (whole, [keys, values], scored) = (&self.whole, self.sides(), self.scored());
        let is_latent = whole.op.options.latent.is_some();
        let (widest, head) =
            (CacheLayout { head_dim: CacheLayout::MAX_PIECE, ..self.values }, Head::new(b, &values.piece));
        let (quads, taken) = (widest.block() / 4, b.variable(0u32));
        let (masks, given) = (b.cells(quads), b.cells(plane::cells_for(widest.head_dim)));
        let (packed, work) = (Packed::new(b, quads), b.cells(widest.head_dim / 8));
        let shared = Shared { b, cached: Block::new(b, widest), packed, work, taken };
        let shared_for = |side: Side| Shared { cached: shared.cached.reused_for(side.piece.cache), ..shared };

        // Values that do not enter the scores are read later, in the place of the keys.
        let keys_at = b.scratch(keys.block_bytes());
        let values_at = if is_latent { b.scratch(values.block_bytes()) } else { keys_at };
        let (heads_at, partial_at) =
            (b.scratch(values.pieces * head.all.bytes()), b.scratch(whole.partial_bytes() + 128));
        let start_reading = |side: Side, to: u32| {
            let layout = side.piece.cache;
            b.each(side.pieces, |piece| {
                let record =
                    layout.locate(b, row, [query / whole.group() * side.pieces + piece, block * layout.block()]);
                b.read(side.cache, record, 0u32, layout.record_bytes(), piece * layout.record_bytes() + to);
            });
        };
        let read_query = |side: &Side| {
            let size = side.pieces * side.piece.op.head_dim;
            let at = b.scratch(4 * size + 128);
            side.queries.read(b, row, query * size, size, at);
            at
        };
        let queries_at: Vec<u32> = scored.iter().map(read_query).collect();

        b.repeat(|| {
            scored.iter().zip([keys_at, values_at]).for_each(|(&side, to)| start_reading(side, to));
            let (is_there, lane_row) = (whole.presence(b, row, block), b.word_index() >> 4);
            masks.iter().zip(0u32..).for_each(|(mask, quad)| mask.set(is_there(lane_row.int_add(4 * quad))));
            head.weights.fill(0.0);
            b.wait();
            for ((&side, cached_at), &query_at) in scored.iter().zip([keys_at, values_at]).zip(&queries_at) {
                let (shared, size) = (shared_for(side), side.piece.op.head_dim);
                let given = given.part(0, plane::cells_for(size));
                b.each(side.pieces, |piece| {
                    shared.cached.fetch(b, piece * side.piece.cache.record_bytes() + cached_at, masks);
                    plane::fetch_values(given, piece * (4 * size) + query_at, size);
                    side.piece.multiply(&shared, given, head.weights, true);
                });
            }
            if !is_latent {
                start_reading(values, values_at);
            }
            whole.soften(&shared, head, row, block);
            // Every piece gets them now, since joining one piece's rows overwrites a part of the state.
            b.each(values.pieces, |piece| head.flush_weights(piece * head.all.bytes() + heads_at));
            b.wait();
            b.each(values.pieces, |piece| {
                let (shared, at) = (shared_for(values), piece * head.all.bytes() + heads_at);
                shared.cached.fetch(b, piece * values.piece.cache.record_bytes() + values_at, masks);
                values.piece.weigh(&shared, head, at);
                let goes_on = (block + whole.ways()).less(end);
                b.when(goes_on, || head.flush_sums(at));
                b.when(goes_on.opposite(), || {
                    let size = values.piece.op.head_dim;
                    let partial = work.part(0, 2 + plane::cells_for(size));
                    values.piece.join_rows(b, head, partial);
                    partial.part(0, 2).flush(partial_at);
                    partial.part(2, plane::cells_for(size)).flush(piece * (4 * size) + (partial_at + 256));
                });
            });
            block.increase(whole.ways());
            taken.increase(1u32);
            block.less(end)
        });
        b.write(PARTIALS, (row * whole.op.heads + query) * whole.ways() + way, 0u32, whole.partial_bytes(), partial_at);
        b.wait();
    }
}
