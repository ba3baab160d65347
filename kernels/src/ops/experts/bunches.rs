//! The product with experts in a wide trace. A piece is a band of one *bunch* of groups, which lies whole in L1 while they are
//! multiplied by it. So it is read, and goes through any pre-pass, once for up to 128 choices.
//!
//! The groups' activations lie at the top of L1, where other stages have the blocks of wide products. That has *places* for two
//! groups or more. If a bunch has more groups than that, every other band takes them backwards.

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::experts::BUNCH_GROUPS;
use vttc_plan::{Target, abi};

use super::BlockExperts;
use super::product::{BAND_BYTES, Load};
use super::steering::{Members, Steering};
use super::teams::Team;
use crate::X;
use crate::builder::{Builder, Scalar};
use crate::lower::core::LOW_MEMORY_END;
use crate::lower::relay::Relay;
use crate::ops::product::relayed::Relayed;
use crate::ops::product::{WEIGHTS, band};

const ROOM: u32 = Target::L1_BYTES - abi::BLOCKS;
/// For two bands, with the sheets that a pre-pass makes of them.
const MOST_WEIGHT_BYTES: u32 = 224 << 10;
/// To start a relay, and to lay out its totals.
const BAND_CLOCKS: u32 = 700;
/// A core's share of DRAM's rate gives it a byte in about so many 16ths of a clock.
const DRAM_SIXTEENTHS: u32 = 5;
/// Times are counted in so many clocks, so that their sums fit a word.
const TIME_UNIT: u32 = 64;
/// A group's results are written after the next group, and are known to have landed only at the end of a later piece.
const STAGING_BUFFERS: u32 = 2 * BUNCH_GROUPS;
/// A band's biases are read while those of the two bands before it are still needed.
const BIAS_BUFFERS: u32 = 4;

/// A piece, as the loop over its groups needs it.
#[derive(Clone, Copy)]
struct Piece<'b> {
    band: Scalar<'b>,
    /// The group that comes next, how many are left with it, and whether they go forwards (1) or backwards (-1).
    group: Scalar<'b>,
    left: Scalar<'b>,
    step: Scalar<'b>,
}

impl<'b> Piece<'b> {
    fn new(b: &'b Builder) -> Piece<'b> {
        let [band, group, left, step] = [(); 4].map(|()| b.variable(0u32));
        Piece { band, group, left, step }
    }

    fn set(self, Piece { band, group, left, step }: Piece<'b>) {
        [(self.band, band), (self.group, group), (self.left, left), (self.step, step)]
            .into_iter()
            .for_each(|(variable, value)| variable.set(value));
    }
}

/// The groups' activations in L1. Group n can only be in place `n % count`.
struct Places<'b> {
    b: &'b Builder,
    count: u32,
    tiles: u32,
    record_bytes: u32,
    /// The address of a word for each place: its group.
    holders: u32,
    /// Not zero if a read has started since the last wait.
    is_unsettled: Scalar<'b>,
}

impl<'b> Places<'b> {
    fn new(b: &'b Builder, tiles: u32, record_bytes: u32) -> Places<'b> {
        let count = (ROOM / (tiles * record_bytes)).min(2 * BUNCH_GROUPS);
        let holders = b.scratch(4 * count as usize);
        (0..count).for_each(|place| b.store(holders + 4 * place, -1));
        Places { b, count, tiles, record_bytes, holders, is_unsettled: b.variable(0u32) }
    }

    fn of(&self, group: Scalar<'b>) -> Scalar<'b> {
        group % self.count
    }

    fn address(&self, group: Scalar<'b>) -> Scalar<'b> {
        self.of(group) * (self.tiles * self.record_bytes) + abi::BLOCKS
    }

    /// Starts to read a group, unless it is there.
    fn bring(&self, group: Scalar<'b>) {
        let Places { b, tiles, record_bytes, .. } = *self;
        let holder = self.of(group) * 4u32 + self.holders;
        b.when(b.load(holder).differs(group), || {
            b.store(holder, group);
            self.is_unsettled.set(1u32);
            let (first, to) = (group * tiles, self.address(group));
            b.each(tiles, |tile| b.read(X, first + tile, 0u32, record_bytes, tile * record_bytes + to));
        });
    }
}

impl BlockExperts {
    /// `None` if the product does not go by bunches.
    pub(super) fn relay_for_bunches(&self) -> Option<Relay> {
        let relay = band::relay(&self.product.stored(), self.product.safe_codes)?;
        let fits = 2 * self.tiles() * relay.activations.record_bytes() <= ROOM
            && 2 * self.buffer_bytes(relay) <= MOST_WEIGHT_BYTES;
        let made_sheet = relay.needs_pre_pass().then(|| self.band_bytes());
        (fits && self.layer.mixture.has_bunches()).then_some(Relay { made_sheet, has_high_activations: true, ..relay })
    }

    fn band_bytes(&self) -> u32 {
        self.product.format.band_bytes(self.product.columns) as u32
    }

    fn buffer_bytes(&self, relay: Relay) -> u32 {
        self.band_bytes() * (1 + u32::from(relay.needs_pre_pass()))
    }

    /// What a band takes for each bunch, for each group and for each octet.
    pub(super) fn piece_clocks(&self, relay: Relay) -> [u32; 3] {
        let ([of_tile, of_octet], tiles) = (relay.tile_clocks(), self.tiles());
        let (of_group, of_octet) = (tiles * of_tile + BAND_CLOCKS, tiles * of_octet);
        // A band may have to wait for DRAM, if it has the usual number of rows.
        let [bunches, groups, octets] = self.likely_parts(self.layer.mixture.rows);
        let usual = (groups * f64::from(of_group) + octets * f64::from(of_octet)) / bunches;
        let waiting = (self.band_bytes() * DRAM_SIXTEENTHS / 16).saturating_sub(usual as u32);
        [(tiles * self.product.pre_pass_clocks()).max(waiting), of_group, of_octet]
    }

    pub(super) fn load_of_bunches<'b>(&self, steering: Steering<'b>, relay: Relay) -> Load<'b> {
        let [of_bunch, of_group, of_octet] = self.piece_clocks(relay).map(|clocks| clocks / TIME_UNIT);
        let time_before = Box::new(move |bunch: Scalar<'b>| {
            let groups = steering.groups_before(bunch);
            bunch * of_bunch + groups * of_group + steering.octets_before(groups) * of_octet
        });
        Load { count: steering.bunch_count(), most: self.layer.mixture.most_bunches(), time_before }
    }

    pub(super) fn pieces_of_bunches<'b>(
        &self,
        b: &'b Builder,
        relay: Relay,
        steering: Steering<'b>,
        team: Team<'b>,
        [piece, end]: [Scalar<'b>; 2],
    ) {
        let (product, bands) = (self.product.stored(), self.bands());
        let buffers = [(); 2].map(|()| b.scratch(self.buffer_bytes(relay) as usize));
        let [staged_bytes, biases_bytes] = [BAND_BYTES * product.tokens, 2 * BAND_BYTES];
        let [staged_at, biases_at] =
            [STAGING_BUFFERS * staged_bytes, BIAS_BUFFERS * biases_bytes].map(|bytes| b.scratch(bytes as usize));
        let staged = |turn: Scalar<'b>| turn % STAGING_BUFFERS * staged_bytes + staged_at;
        let biases = |piece: Scalar<'b>| piece % BIAS_BUFFERS * biases_bytes + biases_at;
        let buffer = |piece: Scalar<'b>| piece % 2u32 * (buffers[1] - buffers[0]) + buffers[0];
        let places = Places::new(b, self.tiles(), relay.activations.record_bytes());

        // `piece` is the next one, which is being read.
        let [own, next] = [(); 2].map(|()| Piece::new(b));
        let read_next = || {
            let place @ (bunch, _) = team.piece(piece, bands);
            let Members { first, count } = steering.bunch(bunch);
            let expert = steering.expert(first);
            let band = team.band(place, expert, bands);
            let backwards = (count - places.count).max(0u32).min(piece % 2u32);
            next.set(Piece {
                band,
                group: backwards * (count - 1u32) + first,
                left: count,
                step: backwards * -2 + 1u32,
            });
            let (record, to) = (expert * bands + band, buffer(piece));
            self.read_biases(b, record, biases(piece));
            for done in (0..self.band_bytes()).step_by(MAX_BYTES as usize) {
                b.read(WEIGHTS, record, done, (self.band_bytes() - done).min(MAX_BYTES), to + done);
            }
        };
        let (is_new, rows) = (b.variable(0u32), b.variable(0u32));
        // Sets `rows` to 0 if no group is left.
        let prepare_group = || {
            rows.set(0u32);
            is_new.set(own.left.min(1u32) ^ 1u32);
            b.when((own.left + end).differs(piece), || {
                b.when(is_new.differs(0u32), || {
                    own.set(next);
                    piece.increase(1u32);
                });
                places.bring(own.group);
                b.when((places.is_unsettled | is_new).differs(0u32), || b.wait());
                places.is_unsettled.set(0u32);
                b.when((end - piece).min(is_new).differs(0u32), read_next);
                let following = b.variable(own.group + own.step);
                b.when(own.left.equals(1u32), || following.set(next.group));
                b.when(places.of(following).differs(places.of(own.group)), || places.bring(following));
                rows.set(steering.size(own.group));
            });
        };
        read_next();
        if self.starts_early {
            b.await_inputs();
        }
        prepare_group();

        let [unwritten_group, unwritten_band, turn] = [(); 3].map(|()| b.variable(-1));
        let write =
            || b.errand(|| self.write(b, steering, steering.members(unwritten_group), unwritten_band, staged(turn)));
        // TRISC0 would otherwise only wait at the end of a group.
        let go_on = || {
            let done = [own.group, own.band].map(|variable| b.variable(variable));
            own.group.increase(own.step);
            own.left.increase(-1);
            prepare_group();
            // Only now, or the wait for the next band would be one for these writes too.
            b.when(turn.at_least(0u32), write);
            unwritten_group.set(done[0]);
            unwritten_band.set(done[1]);
            turn.increase(1u32);
        };
        let relayed = Relayed::of_any_size(b, relay);
        band::with_activations(b, &product, false, || {
            b.repeat(|| {
                let tile = b.variable(buffer(piece - 1u32));
                if relay.made_sheet.is_some() {
                    b.when(is_new.differs(0u32), || relayed.pre_pass_band(&product, tile));
                }
                let next_tile = |bytes: u32| {
                    let taken = b.variable(tile);
                    tile.increase(bytes);
                    taken
                };
                let activations_at = places.address(own.group) - LOW_MEMORY_END;
                let source = band::Source { activations_at, biases_at: biases(piece - 1u32), next_tile: &next_tile };
                relayed.band_from(&product, [rows, staged(turn + 1u32)], source, &go_on);
                rows.differs(0u32)
            })
        });
        write();
    }
}
