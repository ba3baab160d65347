//! The product with experts in a wide trace. A piece is a band of one *pair* of groups, which lies whole in L1 while both are
//! multiplied by it. So it is read, and goes through any pre-pass, once for up to 64 choices.
//!
//! The pair's activations lie at the top of L1, where other stages have the blocks of wide products.

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::{Target, abi};

use super::BlockExperts;
use super::product::{BAND_BYTES, BANDS_IN_RECORD, Load};
use super::steering::{Members, Steering};
use super::teams::Team;
use crate::builder::{Builder, Scalar};
use crate::lower::core::LOW_MEMORY_END;
use crate::lower::relay::Relay;
use crate::ops::product::relayed::Relayed;
use crate::ops::product::{WEIGHTS, band};
use crate::{RESULT, X};

/// For two bands, with the sheets that a pre-pass makes of them.
const MOST_WEIGHT_BYTES: u32 = 224 << 10;
/// To start a relay, and to lay out its totals.
const BAND_CLOCKS: u32 = 1100;
/// What an octet adds to that.
const OCTET_CLOCKS: u32 = 150;
/// A core's share of DRAM's rate gives it a byte in about so many 16ths of a clock.
const DRAM_SIXTEENTHS: u32 = 5;
/// Times are counted in so many clocks, so that their sums fit a word.
const TIME_UNIT: u32 = 128;
/// A group's results are written during the next group, and are known to have landed only at the start of a later piece.
const STAGING_BUFFERS: u32 = 4;

/// The results of the last band that are still in scratch memory.
struct Unwritten<'b> {
    /// Among the members.
    first: Scalar<'b>,
    count: Scalar<'b>,
    /// Within a row of the result.
    record: Scalar<'b>,
    offset: Scalar<'b>,
    from: Scalar<'b>,
}

impl BlockExperts {
    /// `None` if the product does not go by pairs.
    pub(super) fn relay_for_pairs(&self) -> Option<Relay> {
        let relay = band::relay(&self.product.stored(), self.product.safe_codes)?;
        let fits = 2 * self.tiles() * relay.activations.record_bytes() <= Target::L1_BYTES - abi::BLOCKS
            && 2 * self.buffer_bytes(relay) <= MOST_WEIGHT_BYTES;
        let made_sheet = relay.needs_pre_pass().then(|| self.band_bytes());
        (fits && self.layer.mixture.has_pairs()).then_some(Relay { made_sheet, has_high_activations: true, ..relay })
    }

    fn band_bytes(&self) -> u32 {
        self.product.format.band_bytes(self.product.columns) as u32
    }

    fn buffer_bytes(&self, relay: Relay) -> u32 {
        self.band_bytes() * (1 + u32::from(relay.needs_pre_pass()))
    }

    /// What a band takes for each pair, for each group and for each octet.
    pub(super) fn piece_clocks(&self, relay: Relay) -> [u32; 3] {
        let ([of_tile, of_octet], tiles) = (relay.tile_clocks(), self.tiles());
        let (of_group, of_octet) = (tiles * of_tile + BAND_CLOCKS, tiles * of_octet + OCTET_CLOCKS);
        // A lone group of two octets may have to wait for the next band.
        let waiting = (self.band_bytes() * DRAM_SIXTEENTHS / 16).saturating_sub(of_group + 2 * of_octet);
        [(tiles * self.product.pre_pass_clocks()).max(waiting), of_group, of_octet]
    }

    pub(super) fn load_of_pairs<'b>(&self, steering: Steering<'b>, relay: Relay) -> Load<'b> {
        let [of_pair, of_group, of_octet] = self.piece_clocks(relay).map(|clocks| clocks / TIME_UNIT);
        let time_before = Box::new(move |pair: Scalar<'b>| {
            let groups = steering.groups_before(pair);
            pair * of_pair + groups * of_group + steering.octets_before(groups) * of_octet
        });
        Load { count: steering.pair_count(), most: self.layer.mixture.most_pairs(), time_before }
    }

    pub(super) fn pieces_of_pairs<'b>(
        &self,
        b: &'b Builder,
        relay: Relay,
        steering: Steering<'b>,
        team: Team<'b>,
        [piece, end]: [Scalar<'b>; 2],
    ) {
        let (product, bands) = (self.product.stored(), self.bands());
        let buffers = [(); 2].map(|()| b.scratch(self.buffer_bytes(relay) as usize));
        let [filling, record, pair] = [buffers[0], 0, 0].map(|initial| b.variable(initial));
        let read_band = || {
            let place @ (nth, _) = team.piece(piece, bands);
            let expert = steering.expert(steering.pair(nth).first);
            pair.set(nth);
            record.set(expert * bands + team.band(place, expert, bands));
            for done in (0..self.band_bytes()).step_by(MAX_BYTES as usize) {
                b.read(WEIGHTS, record, done, (self.band_bytes() - done).min(MAX_BYTES), filling + done);
            }
        };
        read_band();
        if self.starts_early {
            b.await_inputs();
        }
        let (staged_bytes, record_bytes) = (BAND_BYTES * product.tokens, relay.activations.record_bytes());
        let [staged_at, biases_at] =
            [STAGING_BUFFERS * staged_bytes, 2 * BAND_BYTES].map(|bytes| b.scratch(bytes as usize));
        let (relayed, unwritten) = (Relayed::of_any_size(b, relay), Unwritten::new(b));
        let write = || unwritten.write(b, steering, product.row_records);
        let (held, turn) = (b.variable(-1), b.variable(0u32));
        band::with_activations(b, &product, false, || {
            b.repeat(|| {
                let (groups, own, band_at) = (steering.pair(pair), b.variable(record % bands), b.variable(filling));
                b.when(held.differs(pair), || {
                    held.set(pair);
                    b.each(groups.count * self.tiles(), |nth| {
                        b.read(
                            X,
                            groups.first * self.tiles() + nth,
                            0u32,
                            record_bytes,
                            nth * record_bytes + abi::BLOCKS,
                        )
                    });
                });
                self.read_biases(b, record, biases_at);
                b.wait();
                piece.increase(1u32);
                filling.set(filling ^ (buffers[0] ^ buffers[1]));
                b.when(piece.less(end), read_band);

                relayed.pre_pass_band(&product, band_at);
                b.each(groups.count, |nth| {
                    let (members, tile) = (steering.members(groups.first + nth), b.variable(band_at));
                    let next_tile = |bytes: u32| {
                        let taken = b.variable(tile);
                        tile.increase(bytes);
                        taken
                    };
                    let activations_at = nth * (self.tiles() * record_bytes) + (abi::BLOCKS - LOW_MEMORY_END);
                    let source = band::Source { activations_at, biases_at, next_tile: &next_tile };
                    let staged = turn % STAGING_BUFFERS * staged_bytes + staged_at;
                    // Only now, or the wait for this band would be one for those writes too.
                    write();
                    relayed.band_from(&product, [members.count, staged], source);
                    unwritten.set(members, own, staged);
                    turn.increase(1u32);
                });
                piece.less(end)
            })
        });
        write();
    }
}

impl<'b> Unwritten<'b> {
    fn new(b: &'b Builder) -> Unwritten<'b> {
        let [first, count, record, offset, from] = [(); 5].map(|()| b.variable(0u32));
        Unwritten { first, count, record, offset, from }
    }

    fn set(&self, members: Members<'b>, band: Scalar<'b>, from: Scalar<'b>) {
        let (record, place) = band.split(BANDS_IN_RECORD);
        self.first.set(members.first);
        self.count.set(members.count);
        self.record.set(record);
        self.offset.set(place * BAND_BYTES);
        self.from.set(from);
    }

    fn write(&self, b: &'b Builder, steering: Steering<'b>, row_records: u32) {
        let Unwritten { first, count, record, offset, from } = *self;
        b.errand(|| {
            b.each(count, |row| {
                let record = steering.choice(first + row) * row_records + record;
                b.write(RESULT, record, offset, BAND_BYTES, row * BAND_BYTES + from);
            })
        });
    }
}
