//! What becomes of the blocks' totals and sums: they are added up into results, or written out as partials.

use vttc_plan::integer_attention::{NO_BASE, Output, rebase, share, shrink, sink_weight};

use super::{Item, PARTIALS, Party, part_of};
use crate::RESULT;
use crate::builder::{Cells, IntoScalar, Scalar, Vector};
use crate::lower::attend::{BUNDLE, HALF_ROWS, row};
use crate::ops::common::plane;

/// Those of a bundle's tally or state: for each four queries, a lift and a total.
const PAIRS: usize = BUNDLE / 2;

impl<'b> Item<'b> {
    /// Where a sweep that weighs finds a bundle's shares, in the even cells.
    pub(super) fn shares(self, bundle: usize) -> Cells<'b> {
        self.cells_at(bundle % 2, (bundle / 2 * BUNDLE) as u32, PAIRS)
    }

    pub(super) fn clear_sums(self, party: Party<'b>) {
        let Item { b, kernel, dst, .. } = self;
        let (zeros, state) = (dst.part(0, BUNDLE * plane::cells_for(kernel.op.head_dim.min(128))), dst.part(64, PAIRS));
        zeros.fill(0.0);
        state.iter().enumerate().for_each(|(index, cell)| cell.set([NO_BASE, 0.0][index % 2]));
        b.each(party.bundles, |bundle| {
            for (start, length) in kernel.strips() {
                zeros.part(0, BUNDLE * plane::cells_for(length)).flush(self.sums_at(bundle, start));
            }
            state.flush(part_of(self.notes.states, bundle));
        });
    }

    /// Adds the block's totals to those so far, and leaves the bundles' shares in Dst.
    pub(super) fn tally(self, [first, end]: [Scalar<'b>; 2]) {
        let Item { mut b, room, .. } = self;
        let halves = 0..room.bundles.min(2);
        let in_half = |half: usize, row: u32| self.cells_at(half, row, (room.bundles - half).div_ceil(2) * PAIRS);
        let (stale, stale_at) = (self.cells_at(0, HALF_ROWS - 4, 2), b.scratch(256));
        // The first try stands, unless a base has moved that has sums behind it. Then those are mended, and it is redone.
        let tries = b.variable(0u32);
        b.repeat(|| {
            for half in halves.clone() {
                in_half(half, 0).fetch(self.notes.tallies[half]);
                in_half(half, row::SUMS).fetch(self.notes.states[half]);
            }
            stale.at(0).set(0u32);
            for bundle in 0..room.bundles {
                let state = in_half(bundle % 2, row::SUMS).part(bundle / 2 * PAIRS, PAIRS);
                let (tally, mut any) = (self.shares(bundle), stale.at(0));
                // Both are negative for a bundle in the range.
                let is_in = (first - (bundle + 1)) & (bundle.scalar(b) - end);
                b.when(is_in.less(0u32), || {
                    for pair in (0..2 * self.kernel.quads()).step_by(2) {
                        let (base, total) = (state.at(pair), state.at(pair + 1));
                        let [moves, moved] = rebase(&mut b, base, tally.at(pair));
                        any = b.constant(NO_BASE).greater(base) & moves | any;
                        let share = share(&mut b, tally.at(pair), moved);
                        total.set(tally.at(pair + 1).mul_add(share, total));
                        tally.at(pair).set(share);
                        base.set(moved);
                    }
                    stale.at(0).set(any);
                });
            }
            stale.flush(stale_at);
            // Only a whole mask counts, since an emulator that keeps just the time may pack noise.
            let gaps = (0..4).map(|row| (b.load(stale_at + 64 * row) + 1u32) & i32::MAX);
            let is_stale = (gaps.reduce(Scalar::min).expect("four rows") | tries).equals(0u32);
            b.when(is_stale, || b.each(end - first, |index| self.mend(first + index)));
            tries.increase(1u32);
            is_stale
        });
        halves.for_each(|half| in_half(half, row::SUMS).flush(self.notes.states[half]));
    }

    /// Moves a bundle's bases where the block asks for that, and shrinks their totals and sums to match.
    fn mend(self, bundle: Scalar<'b>) {
        let Item { mut b, dst, .. } = self;
        let (tally, state) = (dst.part(64, PAIRS), dst.part(64 + PAIRS, PAIRS));
        tally.fetch(part_of(self.notes.tallies, bundle));
        state.fetch(part_of(self.notes.states, bundle));
        for pair in (0..2 * self.kernel.quads()).step_by(2) {
            let moved = rebase(&mut b, state.at(pair), tally.at(pair));
            tally.at(pair).set(shrink(&mut b, state.at(pair), moved));
            state.at(pair + 1).set(state.at(pair + 1) * tally.at(pair));
            state.at(pair).set(moved[1]);
        }
        state.flush(part_of(self.notes.states, bundle));
        self.scale_sums(bundle, tally);
        // The sums have passed through the patterns' cells.
        self.set_patterns();
    }

    /// Multiplies each query's sums by its row of the even cells of `factors`. No zero stays negative.
    fn scale_sums(self, bundle: Scalar<'b>, factors: Cells<'b>) {
        for strip in self.kernel.strips() {
            let ((cells, at), each) = (self.fetch_strip(bundle, strip), plane::cells_for(strip.1));
            for quad in 0..self.kernel.quads() {
                for (query, factor) in (4 * quad..).zip(factors.at(2 * quad).spread()) {
                    cells.part(query * each, each).iter().for_each(|sum| sum.set(sum.mul_add(factor, 0.0)));
                }
            }
            cells.flush(at);
        }
    }

    /// `sinks` is the address of all heads' sinks.
    pub(super) fn write_results(self, party: Party<'b>, sinks: Option<u32>) {
        let Item { mut b, kernel, dst, kv_head, .. } = self;
        let state = dst.part(64, PAIRS);
        b.each(party.bundles, |bundle| {
            state.fetch(part_of(self.notes.states, bundle));
            for quad in 0..kernel.quads() {
                let mut total = state.at(2 * quad + 1).row_sum();
                if let Some(sinks) = sinks {
                    let first = party.first + bundle * party.stride + 4 * quad;
                    let sinks: [Vector; 4] = std::array::from_fn(|query| {
                        let head = kv_head * kernel.group() + (first + query) % kernel.group();
                        b.splat(b.load(head * 4u32 + sinks))
                    });
                    let sinks = b.stack(sinks);
                    total = total + sink_weight(&mut b, sinks, state.at(2 * quad));
                }
                state.at(2 * quad).set(total.reciprocal());
            }
            self.scale_sums(bundle, state);
            self.copy_bundle(party, bundle, RESULT);
        });
    }

    /// `block` is counted from the first that the row sees.
    pub(super) fn write_partials(self, block: Scalar<'b>) {
        let Item { b, kernel, kv_head, .. } = self;
        let (record, place) = block.split(Output::RECORD_BLOCKS);
        b.each(kernel.group(), |head| {
            let (bundle, query) = head.split(BUNDLE);
            let record = (kv_head * kernel.group() + head) * kernel.partial_records() + record;
            for (start, length) in kernel.strips() {
                let first = self.sums_at(bundle, start);
                let offset = place * (4 * kernel.padded_head()) + (Output::SUMS + 4 * start);
                b.write(PARTIALS, record, offset, 4 * length, query * (4 * length.next_multiple_of(64)) + first);
            }
            b.write(PARTIALS, record, place * 64u32, 64u32, query * 64u32 + part_of(self.notes.tallies, bundle));
        });
    }
}
