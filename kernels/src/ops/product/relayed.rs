//! A band's product with many rows, by a [`Relay`].

use vttc_plan::Product;
use vttc_plan::activations::OCTET;
use vttc_plan::lane::CELLS;
use vttc_plan::tile::TILE_COLUMNS;

use super::band::{Band, Source, tail};
use super::digits::{self, PrePass};
use super::rows::Rows;
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Statement};
use crate::lower::relay::Relay;

/// Work for TRISC0 while it would wait for TRISC1: a little after each tile, and the rest at the end of the band.
pub(super) type Meanwhile<'f> = [&'f dyn Fn(); 2];

pub struct Relayed<'b> {
    b: &'b Builder,
    relay: Relay,
    /// A relay uses all of Dst, so no cell is free for a spill.
    dst: Cells<'b>,
    staging: u32,
    /// The numbers of octets that have code of their own, ascending.
    sizes: Vec<u32>,
}

impl<'b> Relayed<'b> {
    pub(super) fn new(b: &'b Builder, relay: Relay) -> Relayed<'b> {
        Relayed {
            sizes: (2..relay.octets).step_by(2).chain([relay.octets]).collect(),
            ..Relayed::of_any_size(b, relay)
        }
    }

    /// With more code, for rows whose number changes from band to band. One octet takes as long as two.
    pub fn of_any_size(b: &'b Builder, relay: Relay) -> Relayed<'b> {
        let sizes = (2..relay.octets).chain([relay.octets]).collect();
        Relayed { b, relay, dst: b.cells(CELLS.into()), staging: b.scratch(512), sizes }
    }

    /// These cells hold nothing between tiles.
    fn pre_pass(&self, scratch: u32) -> PrePass<'b> {
        PrePass { builder: self.b, cells: self.dst.part(32, 96), scratch, safe: false }
    }

    /// Puts each tile's [`Relay::made_sheet`] in its place, for a band that lies whole at this address.
    pub fn pre_pass_band(&self, product: &Product, band_at: Scalar<'b>) {
        let (format, Some(distance)) = (self.relay.format, self.relay.made_sheet) else { return };
        let run = |index: Scalar<'b>, columns: usize| {
            let tile = index * format.tile_bytes(TILE_COLUMNS) + band_at;
            self.pre_pass(distance).define_beyond(tile, format, tile, columns);
        };
        let whole = product.columns as usize / TILE_COLUMNS;
        self.b.each(whole, |index| run(index, TILE_COLUMNS));
        if tail(product) > 0 {
            run(whole.scalar(self.b), tail(product));
        }
    }

    /// Multiplies one band by `count` rows, and leaves their totals at `to`. `meanwhile` runs once the weights and the
    /// activations are done with, while TRISC1 scales the last sums.
    pub fn band_from(
        &self,
        product: &'b Product,
        [count, to]: [Scalar<'b>; 2],
        from: Source<'_, 'b>,
        meanwhile: &dyn Fn(),
    ) {
        let rows = Rows::given(self.b, product, count, from.biases_at);
        self.band(&Band::from(self.b, product, &from), &rows, [&|| {}, meanwhile], to);
    }

    pub(super) fn band(&self, band: &Band<'_, 'b>, rows: &Rows<'b>, [little, rest]: Meanwhile, to: Scalar<'b>) {
        let Relayed { b, relay, dst, staging, .. } = *self;
        let totals = [0, 1].map(|group| dst.part(Relay::totals_cell(group), 4 * relay.octets as usize));
        totals.iter().for_each(|totals| totals.fill(0.0));
        let feed = |relay: Relay, tile: Scalar<'b>| {
            let operands = [tile, band.activations].map(|address| address.operand(b));
            b.add(Statement::RelayTile { relay, operands, staging });
        };
        let start = |relay: Relay, tiles: Scalar<'b>| b.add(Statement::StartRelay { relay, tiles: tiles.operand(b) });
        if relay.needs_pre_pass() && relay.made_sheet.is_none() {
            let pre_pass = self.pre_pass(b.scratch(digits::SCRATCH_BYTES / 4));
            band.each_tile(|tile, columns| {
                let digits = pre_pass.define(relay.format, tile, columns).digits;
                let mut sheets = digits.into_iter().flat_map(|digit| digit.sources);
                let relay = Relay { columns, sheets: [sheets.next(), sheets.next()], ..relay };
                self.with_fewest_octets(relay, rows.count, &|relay| {
                    start(relay, 1u32.scalar(b));
                    feed(relay, tile);
                });
                b.add(Statement::EndRelay);
                b.add(Statement::FinishRelay);
            });
            rest();
        } else {
            let relay = Relay { tail: tail(band.product), ..relay.of_tile(TILE_COLUMNS) };
            self.with_fewest_octets(relay, rows.count, &|relay| {
                start(relay, band.tiles);
                band.each_whole_tile(|tile| feed(relay, tile), if band.product.by_tile { &|| {} } else { little });
                if relay.tail > 0 {
                    band.take_tile(relay.tail, |tile| feed(relay.of_tile(relay.tail), tile));
                }
            });
            b.add(Statement::EndRelay);
            // TRISC1 is still scaling the last sums, so there is time for this.
            rest();
            b.add(Statement::FinishRelay);
        }
        rows.lay_out_many(&|group, quad, parity| totals[group].at(2 * quad + parity), dst.part(32, 64), to);
    }

    fn with_fewest_octets(&self, relay: Relay, rows: Scalar<'b>, run: &dyn Fn(Relay)) {
        let Relayed { b, ref sizes, .. } = *self;
        for (index, &octets) in sizes.iter().enumerate() {
            let run = || run(Relay { octets, ..relay });
            let if_they_fit =
                || if index + 1 < sizes.len() { b.when(rows.less(octets * OCTET + 1), run) } else { run() };
            if index > 0 { b.when(rows.at_least(sizes[index - 1] * OCTET + 1), if_they_fit) } else { if_they_fit() }
        }
    }
}
