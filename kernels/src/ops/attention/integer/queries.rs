//! Reads a party's queries, and rounds them to the digits that the matrix unit takes.

use vttc_plan::integer_attention::{SLICE, query_unit, two_to};
use vttc_plan::lane::Packing;
use vttc_plan::lane::functions::ROUNDER;
use vttc_plan::tile::TILE_COLUMNS;

use super::{Item, Party, QUERIES, STRIP};
use crate::builder::{Cells, Scalar};
use crate::lower::attend::BUNDLE;
use crate::ops::common::plane::{self, Plane};
use crate::{Name, RESULT};

/// A slice has the high digits of a bundle's queries, and then the low ones.
const SLICE_CELLS: usize = BUNDLE;
const DIGIT_BASE: f32 = 128.0;

impl<'b> Item<'b> {
    /// Starts copying a bundle between the place of its sums and a plane: from the queries, or to the result.
    pub(super) fn copy_bundle(self, party: Party<'b>, bundle: Scalar<'b>, operand: Name) {
        let Item { b, kernel, kv_head, .. } = self;
        let (group, head_dim, plane) = (kernel.group(), kernel.op.head_dim, Plane { operand, width: kernel.width() });
        // Neighbouring heads of a row go in one piece, where they are neighbours in the room too.
        let together = if [64, STRIP].contains(&head_dim) { TILE_COLUMNS / head_dim } else { 1 };
        let together = together.min(1 << group.trailing_zeros());
        let first = party.first + bundle * party.stride;
        let at = self.sums_at(bundle, 0);
        b.each((party.queries - first).min(BUNDLE) / together, |piece| {
            let (row, head) = (piece * together + first).split(group);
            let (row, column) = (row + party.row, (kv_head * group + head) * head_dim);
            for (start, length) in kernel.strips() {
                let local = piece * (4 * together * length.next_multiple_of(64)) + at + 4 * BUNDLE * start;
                let (unit, length) = ((together * head_dim) | (together * length), together * length);
                match operand {
                    RESULT => plane.write_to_multiple(b, [row, column + start], unit, length, local),
                    _ => plane.read_from_multiple(b, [row, column + start], unit, length, local),
                }
            }
        });
    }

    /// The rest of a short bundle may hold anything, which stays in its own rows.
    pub(super) fn read_queries(self, party: Party<'b>) {
        self.b.each(party.bundles, |bundle| {
            self.copy_bundle(party, bundle, QUERIES);
            // Other heads come in so many pieces that the count of outstanding reads, which has 8 bits, could wrap.
            if !TILE_COLUMNS.is_multiple_of(self.kernel.op.head_dim) {
                self.b.wait();
            }
        });
    }

    /// Fetches a strip of a bundle from the place of its sums, and returns its cells. They have one query after another.
    pub(super) fn fetch_strip(self, bundle: Scalar<'b>, (start, length): (usize, usize)) -> (Cells<'b>, Scalar<'b>) {
        let cells = self.dst.part(0, 4 * self.kernel.quads() * plane::cells_for(length));
        let at = self.sums_at(bundle, start);
        cells.fetch(at);
        (cells, at)
    }

    pub(super) fn round_queries(self, bundle: Scalar<'b>) {
        let Item { mut b, kernel, room, dst, .. } = self;
        let (quads, is_whole) = (0..kernel.quads(), kernel.strips().count() == 1);
        let (digits, squares, units) = (dst.part(64, 9 * SLICE_CELLS), dst.part(208, 8), dst.part(216, 4));
        let high = |quad: usize, index: usize| digits.at(index / 2 * SLICE_CELLS + 2 * quad + index % 2);
        let low = |quad: usize, index: usize| high(quad + BUNDLE / 4, index);
        // Leaves a strip where its high digits go, with a row for each query, and may add up its squares.
        let arrange = |strip @ (start, length): (usize, usize), adds: bool| {
            let (cells, each) = (self.fetch_strip(bundle, strip).0, plane::cells_for(length));
            for (quad, parity) in quads.clone().flat_map(|quad| [(quad, 0), (quad, 1)]) {
                let mut sum = (start > 0).then(|| squares.at(2 * quad + parity));
                for run in 0..each / 2 {
                    let heads = std::array::from_fn(|query| cells.at((4 * quad + query) * each + 2 * run + parity));
                    for (slice, values) in (4 * run..length / SLICE).zip(b.transpose(heads)) {
                        let values = values * kernel.query_factor();
                        high(quad, 2 * slice + parity).set(values);
                        sum = if adds { values.times_onto(values, sum) } else { None };
                    }
                }
                sum.into_iter().for_each(|sum| squares.at(2 * quad + parity).set(sum));
            }
        };
        kernel.strips().for_each(|strip| arrange(strip, true));
        for quad in quads.clone() {
            let sum = (squares.at(2 * quad) + squares.at(2 * quad + 1)).row_sum();
            units.at(quad).set(query_unit(&mut b, sum, kernel.op.head_dim));
        }

        for strip @ (start, length) in kernel.strips() {
            let (slices, is_last) = (length / SLICE, start + length == kernel.op.head_dim);
            if !is_whole {
                arrange(strip, false);
            }
            for quad in quads.clone() {
                let [fine, coarse] = [ROUNDER, DIGIT_BASE * ROUNDER].map(|rounder| units.at(quad) * rounder);
                for index in 0..2 * slices {
                    let value = high(quad, index);
                    let (whole, top) = ((value + fine) - fine, (value + coarse) - coarse);
                    low(quad, index).set(whole - top);
                    value.set(top);
                }
                // Times ones, the first row adds half a unit, so that no sum is a tie. The second adds nothing, but the
                // matrix unit aligns the sum to its large products, and so rounds it to 64 units.
                if is_last {
                    (0..2).for_each(|parity| high(quad, 2 * slices + parity).set(units.at(quad) * two_to(-5)));
                    low(quad, 2 * slices).set(units.at(quad) * two_to(29));
                    low(quad, 2 * slices + 1).set(units.at(quad) * -two_to(29));
                }
            }
            let at = bundle * room.query_bytes + self.at(room.queries + 1024 * (start / SLICE));
            digits.part(0, (slices + usize::from(is_last)) * SLICE_CELLS).flush_as(at, Packing::Bf16);
        }
    }
}
