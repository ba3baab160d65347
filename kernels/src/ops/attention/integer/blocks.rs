//! Takes a party through the blocks of the cache: reads each, lays out what its positions need in Dst, and runs the sweeps.

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::integer_attention::{BLOCK, RECORD, SLICE, Side, key_unit, value_scale};
use vttc_plan::lane::functions::ROUNDER;

use super::{FACTORS_BYTES, Item, KEYS, Party, VALUES, position_of};
use crate::builder::{Cells, IntoScalar, Scalar, Statement, Vector};
use crate::lower::attend::{BUNDLE, HALF_ROWS, Scoring, Sweep, Task, Weighing, control, row};
use crate::lower::core::LOW_MEMORY_END;

/// A block in the first buffer or the second, and the range of the bundles that see any of it.
#[derive(Clone, Copy)]
struct Sweeps<'b> {
    item: Item<'b>,
    buffer: Scalar<'b>,
    bundles: [Scalar<'b>; 2],
}

impl<'b> Sweeps<'b> {
    /// `meanwhile` runs once, while TRISC1 is busy with the first bundle. It must not use Tensix.
    fn run(self, task: Task, meanwhile: Option<&dyn Fn()>) {
        let Sweeps { item: Item { b, kernel, room, .. }, buffer, bundles: [first, end] } = self;
        let (slices, quads) = ((kernel.op.head_dim / SLICE) as u32, kernel.quads() as u32);
        let (is_wide, buffer) = (kernel.is_wide(), self.item.buffer_at(buffer));
        let buffer = buffer - if is_wide { LOW_MEMORY_END } else { 0 };
        let sweep =
            Sweep { task, slices, quads, control: self.item.notes.control, weights: room.weights as u32, is_wide };
        b.add(Statement::StartSweep { sweep, addresses: [self.item.at(0), buffer].map(|address| address.operand(b)) });
        let bundle = b.variable(first);
        b.repeat(|| {
            b.when(bundle.less(end), || b.add(Statement::FeedSweep { sweep, bundle: bundle.operand(b) }));
            meanwhile.inspect(|work| b.when(bundle.equals(first), work));
            bundle.increase(1u32);
            bundle.less(end)
        });
        b.add(Statement::EndSweep(sweep));
    }

    /// Needs the bundles' shares in Dst.
    fn weigh(self, meanwhile: Option<&dyn Fn()>) {
        let Item { kernel, room, .. } = self.item;
        for (start, length) in kernel.strips() {
            self.run(
                Task::Weigh(Weighing {
                    values: (room.values + 16 * start) as u32,
                    faces: (length / SLICE) as u32,
                    sums: (room.sums + 4 * BUNDLE * start) as u32,
                    stride: room.sum_bytes as u32,
                    adds: !kernel.has_partials(),
                }),
                meanwhile.filter(|_| start == 0),
            );
        }
    }
}

impl<'b> Item<'b> {
    /// So many cells from a row of a half on.
    pub(super) fn cells_at(self, half: usize, row: u32, count: usize) -> Cells<'b> {
        self.dst.part((HALF_ROWS as usize * half + row as usize) / 2, count)
    }

    /// Puts a vector at a row of each half that is in use.
    fn set_in_halves(self, row: u32, value: Vector<'b>) {
        (0..self.room.bundles.min(2)).for_each(|half| self.cells_at(half, row, 1).at(0).set(value));
    }

    fn fill_ones(self) {
        let (room, ones) = (self.room, self.dst.part(0, 8));
        ones.fill(0x0101_0101u32);
        (0..room.buffers).for_each(|n| ones.flush(self.buffer_at(n.scalar(self.b)) + room.ones));
    }

    /// `block` is a variable that starts at the first block, and goes on by `step`. `scored` must leave the shares of the range of
    /// bundles that it gets in Dst, and `weighed` ends a block.
    pub(super) fn blocks(
        self,
        party: Party<'b>,
        (block, step): (Scalar<'b>, usize),
        scored: impl FnOnce([Scalar<'b>; 2]),
        weighed: impl FnOnce(),
    ) {
        let Item { b, kernel, room, .. } = self;
        let last_query = (party.first + (party.bundles - 1u32) * party.stride + BUNDLE).min(party.queries) - 1u32;
        let end = position_of(b, party.row) + last_query / kernel.group() + 1u32;
        let buffer = if room.buffers == 2 { b.variable(0u32) } else { 0u32.scalar(b) };
        let other = || buffer ^ 1u32;
        // The last party's results may still be leaving from where the queries go.
        b.wait();
        self.read_queries(party);
        self.fill_ones();
        b.wait();
        // With one buffer, each side of the cache is read while the other is in use.
        let read = |sides: &[Side], block, buffer| self.read_block(party, sides, [block, end], buffer);
        let (both, is_lone) = ([Side::Keys, Side::Values], room.buffers == 1);
        read(if is_lone { &both[..1] } else { &both }, block, buffer);
        b.each(party.bundles, |bundle| self.round_queries(bundle));
        if !kernel.has_partials() {
            self.clear_sums(party);
        }
        self.set_patterns();
        b.repeat(|| {
            b.wait();
            let read_ahead =
                || if is_lone { read(&both[1..], block, buffer) } else { read(&both, block + step, other()) };
            let sweeps = Sweeps { item: self, buffer, bundles: self.tell_finisher(party, block) };
            self.spread_factors(buffer);
            sweeps.run(
                Task::Score(Scoring {
                    queries: room.queries as u32,
                    ones: room.ones as u32,
                    tallies: self.notes.tallies,
                    group: kernel.group() as u32,
                    stride: party.stride as u32,
                    window: kernel.window().map(|window| (window * kernel.group()) as u32),
                }),
                Some(&read_ahead),
            );
            scored(sweeps.bundles);
            if is_lone {
                b.wait();
            }
            sweeps.weigh(is_lone.then_some(&|| read(&both[..1], block + step, buffer)));
            weighed();
            block.increase(step);
            if !is_lone {
                buffer.set(other());
            }
            (block * BLOCK).less(end)
        });
    }

    /// Starts reading those of a block's records that have a position before `end`. Masks cover what the others leave. Scoring needs
    /// the values' scales too, so they come with the keys.
    fn read_block(self, party: Party<'b>, sides: &[Side], [block, end]: [Scalar<'b>; 2], buffer: Scalar<'b>) {
        let Item { b, kernel, room, kv_head, .. } = self;
        let start = block * BLOCK;
        b.each((end - start).max(0u32).min(BLOCK).div_ceil(RECORD), |index| {
            let record = kernel.keys.locate(b, party.row, [kv_head, index * RECORD + start]);
            let all = [(KEYS, Side::Keys, 0), (VALUES, Side::Values, room.values)];
            for (n, (operand, side, at)) in all.into_iter().enumerate() {
                let bytes = side.digit_bytes(kernel.op.head_dim);
                if sides.contains(&Side::Keys) {
                    let factors = self.factors_at(buffer) + (index + 2 * n) * Side::FACTOR_BYTES;
                    b.read(operand, record, bytes, Side::FACTOR_BYTES, factors);
                }
                if sides.contains(&side) {
                    let digits = self.buffer_at(buffer) + index * bytes + at;
                    for done in (0..bytes).step_by(MAX_BYTES as usize) {
                        b.read(operand, record, done, (bytes - done).min(MAX_BYTES as usize), digits + done);
                    }
                }
            }
        });
    }

    /// Fills in the words of [`control`], and returns the range of the bundles that see any of the block.
    fn tell_finisher(self, party: Party<'b>, block: Scalar<'b>) -> [Scalar<'b>; 2] {
        let Item { b, kernel, .. } = self;
        let distance = (position_of(b, party.row) - block * BLOCK) * kernel.group() + party.first;
        // How many bundles start before this distance.
        let before = |limit: i32| (limit.scalar(b) - distance).max(0u32).div_ceil(party.stride);
        let [first, end] = if kernel.has_partials() {
            [0u32.scalar(b), party.bundles]
        } else {
            let oldest = kernel.window().map(|window| ((window + BLOCK - 1) * kernel.group()) as i32);
            let end = oldest.map_or(party.bundles, |oldest| before(oldest).min(party.bundles));
            [before(1 - BUNDLE as i32).min(end), end]
        };
        let words = [(control::FIRST_BUNDLE, first), (control::END_BUNDLE, end), (control::DISTANCE, distance)];
        words.into_iter().for_each(|(offset, word)| b.store(self.notes.control + offset, word));
        [first, end]
    }

    /// A lane's distance grows with its query, and falls by a group with each position.
    pub(super) fn set_patterns(self) {
        let index = self.b.word_index();
        let (query, position) = ((index >> 4).to_float(), (index & 14u32).to_float());
        let sum = position.mul_add(-(self.kernel.group() as f32), query) + ROUNDER;
        let pattern = sum.int_add(ROUNDER.to_bits().wrapping_neg());
        self.set_in_halves(row::PATTERN, pattern);
        self.set_in_halves(row::PATTERN + 2, !pattern);
    }

    fn factors_at(self, buffer: Scalar<'b>) -> Scalar<'b> {
        buffer * FACTORS_BYTES + self.notes.factors
    }

    fn spread_factors(self, buffer: Scalar<'b>) {
        let (mut b, stored) = (self.b, self.cells_at(0, row::SUMS, 8));
        stored.fetch(self.factors_at(buffer));
        for index in 0..4 {
            let first_row = 64 * (index as u32 / 2) + 2 * (index as u32 % 2);
            let spread = |row: u32, by_face: Vector<'b>| {
                (0..).zip(by_face.spread()).for_each(|(face, it)| self.set_in_halves(first_row + 16 * face + row, it))
            };
            spread(row::UNITS, key_unit(&mut b, stored.at(index)));
            let [scale, logarithm] = value_scale(&mut b, stored.at(4 + index));
            spread(row::SCALES, scale);
            spread(row::LOGARITHMS, logarithm);
        }
    }
}
