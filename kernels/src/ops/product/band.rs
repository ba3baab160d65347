//! The program of an item: takes a band's tiles from the ring, multiplies them, and writes the totals.

use vttc_plan::Product;
use vttc_plan::activations::OCTET;
use vttc_plan::tile::{Format, TILE_COLUMNS};

use super::Argument;
use super::digits::{self, PrePass};
use super::one_tile::OneTile;
use super::relayed::Relayed;
use super::rows::Rows;
use crate::builder::{Builder, IntoScalar, Scalar, Statement};
use crate::lower::core::EIGHTS;
use crate::lower::relay::Relay;
use crate::{RING_SLACK, X};

/// In a relay TRISC0 waits for TRISC1 in each tile, for about as long as it takes to copy this many rows.
const ROWS_AFTER_A_TILE: u32 = 3;

fn format(product: &Product) -> &'static Format {
    Format::by_id(product.format).expect("a registered format")
}

pub(super) fn tail(product: &Product) -> usize {
    product.columns as usize % TILE_COLUMNS
}

pub fn relay(product: &Product, safe: bool) -> Option<Relay> {
    Relay::of(product, format(product)).filter(|_| !safe)
}

fn prepare_relay(b: &Builder, relay: Relay) {
    const FACE_BYTES: u32 = 512;
    /// Two bf16 that are what a code of -8 unpacks as.
    const MINUS_EIGHTS: u32 = 0xFF80_FF80;
    if relay.offset() >= 0 {
        return b.add(Statement::PrepareRelay(EIGHTS));
    }
    let face = b.scratch(FACE_BYTES as usize);
    b.each(FACE_BYTES / 16, |line| (0..4).for_each(|word| b.store(line * 16u32 + (face + 4 * word), MINUS_EIGHTS)));
    b.add(Statement::PrepareRelay(face));
}

pub(super) fn argument(b: &Builder, index: u8) -> Scalar<'_> {
    b.yielding(|to| Statement::Argument { to, index })
}

pub(super) fn own_argument(b: &Builder, which: Argument) -> Scalar<'_> {
    argument(b, b.operand_count() + which as u8)
}

/// An item's place in a row of the result, its first tile, and how many whole ones it has.
pub(super) fn extent<'b>(b: &'b Builder, product: &Product, item: Scalar<'b>) -> [Scalar<'b>; 3] {
    let tiles = own_argument(b, Argument::Tiles);
    if !product.by_tile {
        return [item, 0u32.scalar(b), tiles];
    }
    let (band, tile) = item.split(tiles);
    [tile * own_argument(b, Argument::Bands) + band, tile, 1u32.scalar(b)]
}

/// Gives `body` the address of the ring's next tile once this record of activations is there, and then gives the tile back.
pub(super) fn with_tile<'b>(
    b: &'b Builder,
    product: &Product,
    record: Scalar<'b>,
    columns: usize,
    body: impl FnOnce(Scalar<'b>),
) {
    let bytes = format(product).tile_bytes(columns) as u32;
    assert!(bytes <= RING_SLACK, "a tile that wraps around the ring must fit its slack");
    super::await_record(b, product, record);
    body(b.yielding(|to| Statement::TakeTile { to, bytes }));
    b.add(Statement::ReleaseTile { bytes });
}

pub fn define<'b>(b: &'b Builder, product: &'b Product, safe: bool) {
    b.await_inputs();
    let rows = Rows::new(b, product, own_argument(b, Argument::RowRecords));
    if product.tokens == 1 {
        let band = Band::new(b, product, b.item());
        rows.read_addends(band.place, rows.all());
        return rows.write(band.place, rows.all(), band.for_one_token(safe, &rows));
    }

    // With many tokens, one call takes all the core's items. It can then write the results of one band, and read the
    // addends of the next, in time that it would otherwise spend waiting.
    let relay = relay(product, safe);
    b.add(Statement::ReadAs(Some(product.activations())));
    relay.inspect(|&relay| prepare_relay(b, relay));
    let buffers = [(); 2].map(|()| Rows::scratch(b, product));
    let (item, unwritten, staged) = (b.variable(b.item()), b.variable(-1), b.variable(buffers[0]));
    b.repeat(|| {
        let band = Band::new(b, product, item);
        let copied = b.variable(0u32);
        let copy_rows = |end: Scalar<'b>| {
            b.when(copied.less(end), || {
                b.when(unwritten.at_least(0u32), || {
                    rows.write(unwritten, [copied, end], staged ^ (buffers[0] ^ buffers[1]))
                });
                rows.read_addends(band.place, [copied, end]);
                copied.set(end);
            })
        };
        let copy_rest = || {
            // This frees the buffer of the band before the last.
            b.wait();
            copy_rows(rows.count);
        };
        match relay {
            Some(relay) => {
                let copy_few = || copy_rows((copied + ROWS_AFTER_A_TILE).min(rows.count));
                Relayed::new(b, relay).band(&band, &rows, [&copy_few, &copy_rest], staged)
            }
            None => {
                copy_rest();
                band.by_octet(safe, &rows, staged)
            }
        }
        unwritten.set(band.place);
        staged.set(staged ^ (buffers[0] ^ buffers[1]));
        item.set(b.yielding(|to| Statement::NextItem { to }));
        item.at_least(0u32)
    });
    rows.write(unwritten, rows.all(), staged ^ (buffers[0] ^ buffers[1]));
    b.add(Statement::ReadAs(None));
}

/// Where a band's operands are for a kernel that fetches them itself.
pub struct Source<'f, 'b> {
    pub activations_at: Scalar<'b>,
    /// If the product has an addend: the band's biases, twice.
    pub biases_at: Scalar<'b>,
    /// Takes the bytes of the next tile, and gives its address.
    pub next_tile: &'f dyn Fn(u32) -> Scalar<'b>,
}

/// Sets the core up for [`multiply_from`], which `body` may then call.
pub fn with_activations(b: &Builder, product: &Product, safe: bool, body: impl FnOnce()) {
    if product.tokens == 1 {
        return body();
    }
    b.add(Statement::ReadAs(Some(product.activations())));
    relay(product, safe).inspect(|&relay| prepare_relay(b, relay));
    body();
    b.add(Statement::ReadAs(None));
}

/// Multiplies one band by `count` rows, and returns the address of their totals.
pub fn multiply_from<'b>(
    b: &'b Builder,
    product: &'b Product,
    safe: bool,
    count: Scalar<'b>,
    from: Source<'_, 'b>,
) -> Scalar<'b> {
    let (band, rows) = (Band::from(b, product, &from), Rows::given(b, product, count, from.biases_at));
    if product.tokens == 1 {
        return band.for_one_token(safe, &rows);
    }
    let staged = Rows::scratch(b, product).scalar(b);
    match relay(product, safe) {
        Some(relay) => Relayed::new(b, relay).band(&band, &rows, [&|| {}, &|| {}], staged),
        None => band.by_octet(safe, &rows, staged),
    }
    staged
}

/// The tiles of an item.
pub(super) struct Band<'f, 'b> {
    b: &'b Builder,
    pub product: &'b Product,
    /// Its index within a row of the result.
    place: Scalar<'b>,
    /// The whole ones.
    pub tiles: Scalar<'b>,
    /// The next one's record.
    pub activations: Scalar<'b>,
    /// Without it, the tiles come through the ring.
    next_tile: Option<&'f dyn Fn(u32) -> Scalar<'b>>,
}

impl<'f, 'b> Band<'f, 'b> {
    pub fn from(b: &'b Builder, product: &'b Product, source: &Source<'f, 'b>) -> Self {
        let (tiles, activations) =
            ((product.columns as usize / TILE_COLUMNS).scalar(b), b.variable(source.activations_at));
        Band { b, product, place: 0u32.scalar(b), tiles, activations, next_tile: Some(source.next_tile) }
    }

    fn new(b: &'b Builder, product: &'b Product, item: Scalar<'b>) -> Self {
        let ([place, first, tiles], x) = (extent(b, product, item), argument(b, b.position_of(X)));
        let activations = if product.by_tile { first * product.activations().record_bytes() + x } else { x };
        Band { b, product, place, tiles, activations, next_tile: None }
    }

    /// Gives `body` the next tile's address, and then gives the tile back.
    pub fn take_tile(&self, columns: usize, body: impl FnOnce(Scalar<'b>)) {
        match self.next_tile {
            Some(next_tile) => body(next_tile(format(self.product).tile_bytes(columns) as u32)),
            None => with_tile(self.b, self.product, self.activations, columns, body),
        }
    }

    /// Calls `after` once each tile is given back.
    pub fn each_whole_tile(&self, body: impl FnOnce(Scalar<'b>), after: &dyn Fn()) {
        self.b.each(self.tiles, |_| {
            self.take_tile(TILE_COLUMNS, body);
            after();
            self.activations.increase(self.product.activations().record_bytes());
        });
    }

    /// Gives `body` each tile's address and columns.
    pub fn each_tile(&self, body: impl Fn(Scalar<'b>, usize)) {
        self.each_whole_tile(|tile| body(tile, TILE_COLUMNS), &|| {});
        if let columns @ 1.. = tail(self.product) {
            self.take_tile(columns, |tile| body(tile, columns));
        }
    }

    fn prepare(&self, safe: bool) -> (OneTile<'b>, PrePass<'b>) {
        let one_tile = OneTile::new(self.b, format(self.product), self.product);
        let pre_pass =
            PrePass { builder: self.b, cells: one_tile.work, scratch: self.b.scratch(digits::SCRATCH_BYTES), safe };
        (one_tile, pre_pass)
    }

    /// Returns the address of the totals.
    fn for_one_token(&self, safe: bool, rows: &Rows<'b>) -> Scalar<'b> {
        let (one_tile, pre_pass) = self.prepare(safe);
        one_tile.totals.fill(0.0);
        let look_up = one_tile.look_up(&pre_pass);
        look_up.inspect(|_| self.b.add(Statement::LookUpAs(look_up)));
        self.each_tile(|tile, columns| {
            let look_up = look_up.filter(|_| columns == TILE_COLUMNS);
            one_tile.one_token(&pre_pass, look_up, [tile, self.activations], columns)
        });
        look_up.inspect(|_| self.b.add(Statement::LookUpAs(None)));
        // This also frees the results of the band before.
        self.b.wait();
        let staged = Rows::scratch(self.b, self.product).scalar(self.b);
        rows.lay_out_one(one_tile.totals.at(0), one_tile.work, staged);
        staged
    }

    /// On one thread, for any format. The totals wait in scratch memory between tiles.
    fn by_octet(&self, safe: bool, rows: &Rows<'b>, to: Scalar<'b>) {
        let (b, (one_tile, pre_pass)) = (self.b, self.prepare(safe));
        let (all, bytes) = (self.product.activations().octets() as usize, one_tile.totals.bytes());
        let (kept, octets) = (b.scratch(all * bytes), rows.count.div_ceil(OCTET));
        one_tile.totals.fill(0.0);
        b.each(octets, |octet| one_tile.totals.flush(octet * bytes + kept));
        let multiply = |tile: Scalar<'b>, columns: usize| {
            let digits = pre_pass.define(format(self.product), tile, columns);
            b.each(octets, |octet| {
                b.add(Statement::Pump);
                one_tile.totals.fetch(octet * bytes + kept);
                one_tile.octet(&digits, tile, [self.activations, octet], columns);
                one_tile.totals.flush(octet * bytes + kept);
            });
        };
        self.each_tile(multiply);
        let totals = one_tile.work.part(0, 8 * all);
        totals.fetch(kept);
        rows.lay_out_many(
            &|group, quad, parity| totals.at(4 * quad + 2 * parity + group),
            one_tile.work.part(32, 64),
            to,
        );
    }
}
