//! The product with experts of a block format. Its arithmetic is that of [`Product`].
//!
//! The work comes in *pieces*, each a band of one group's expert. An item takes a run of them, so that it reads few groups'
//! activations. It reads the weights itself, a *chunk* of some tiles ahead.

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::experts::{ExpertProduct, Mixture};
use vttc_plan::tile::{BAND_ROWS, TILE_COLUMNS};

use super::steering::Steering;
use super::{BIASES, Layer};
use crate::builder::{Builder, IntoScalar, Scalar, Statement};
use crate::ops::common::limits;
use crate::ops::product::{Addend, Product, WEIGHTS, band};
use crate::{Cost, Items, Kernel, Operand, RESULT, Records, Timing, X};

/// Of a band's outputs for one choice.
const BAND_BYTES: u32 = 4 * BAND_ROWS as u32;
const BANDS_IN_RECORD: usize = TILE_COLUMNS / BAND_ROWS;
/// The words of the routine that are outside its loop over tiles.
const FRAME_WORDS: f64 = 200.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockExperts {
    pub layer: Layer,
    /// Of one group and one expert. Its addend is a vector if the experts have biases.
    pub product: Product,
    /// See [`ExpertProduct::starts_early`].
    pub starts_early: bool,
    /// Less than the shares. It moves the odd pieces to other items than those of a product in the same stage.
    pub stagger: u32,
}

impl Kernel for BlockExperts {
    fn name(&self) -> String {
        format!("experts' {}", self.product.name())
    }

    fn operands(&self) -> Vec<Operand> {
        let (layer, Product { outputs, columns, precision, .. }) = (self.layer, self.product);
        let weights = Records::list(self.band_bytes() as usize, (layer.mixture.experts * self.bands()) as usize);
        let mut operands = vec![
            Operand::step(),
            WEIGHTS.read(weights).looked_up(),
            X.read(layer.for_each_group(columns, precision)),
            RESULT.written(layer.for_each_choice(outputs)),
            layer.groups_operand(),
        ];
        operands.extend(self.is_biased().then(|| layer.biases(outputs)));
        operands
    }

    fn items(&self) -> Items {
        Items::per_step(self.layer.shares as usize)
    }

    fn limits(&self) -> Result<(), String> {
        limits::whole_vectors(self.product.outputs)
    }

    fn cost(&self, timing: Timing) -> Cost {
        let (columns, Timing { words, clocks_per_word, .. }) = (self.product.columns, timing);
        let pieces = f64::from(self.layer.mixture.chosen * self.bands()) / f64::from(self.layer.shares);
        let copies = if columns > TILE_COLUMNS && !columns.is_multiple_of(TILE_COLUMNS) { 2.0 } else { 1.0 };
        let band = (words - FRAME_WORDS) / copies * columns.div_ceil(TILE_COLUMNS) as f64 + FRAME_WORDS;
        Cost::each_item(pieces.max(1.0) * band * clocks_per_word)
    }

    fn define(&self, b: &Builder) {
        if !self.starts_early {
            b.await_inputs();
        }
        let steering = Steering::new(b, self.layer.mixture);
        let stagger = b.yielding(|to| Statement::Argument { to, index: b.operand_count() });
        let [first, end] = [b.item(), b.item() + 1u32].map(|share| self.first_piece(b, steering, share, stagger));
        b.when(first.less(end), || self.pieces(b, steering, b.variable(first), end));
        b.wait();
    }

    fn routine_key(&self) -> String {
        format!("{:?}", BlockExperts { stagger: 0, ..*self })
    }

    fn arguments(&self) -> Vec<u32> {
        vec![self.stagger]
    }

    fn reads_experts(&self) -> Option<Mixture> {
        Some(self.layer.mixture)
    }

    fn as_expert_product(&self) -> Option<ExpertProduct> {
        let BlockExperts { layer, product, starts_early, .. } = *self;
        Some(ExpertProduct { mixture: layer.mixture, product: product.stored(), bands: self.bands(), starts_early })
    }
}

impl BlockExperts {
    fn bands(&self) -> u32 {
        (self.product.outputs / BAND_ROWS) as u32
    }

    fn band_bytes(&self) -> u32 {
        self.product.format.band_bytes(self.product.columns) as u32
    }

    fn is_biased(&self) -> bool {
        self.product.addend != Addend::None
    }

    /// The first piece of a share, such that all shares take about as long.
    fn first_piece<'b>(
        &self,
        b: &'b Builder,
        steering: Steering<'b>,
        share: Scalar<'b>,
        stagger: Scalar<'b>,
    ) -> Scalar<'b> {
        let (bands, shares, groups) = (self.bands(), self.layer.shares, steering.group_count());
        let part_of = |total: Scalar<'b>| {
            let (each, odd) = total.split(shares);
            share * each + (share * odd + stagger) / shares
        };
        if !self.layer.mixture.has_table() {
            return part_of(groups * bands);
        }
        // A relay mostly waits for DRAM, which takes as long for any group. Otherwise the time goes by the octets.
        let is_relay = band::relay(&self.product.stored(), self.product.safe_codes).is_some();
        let [of_group, of_octet] = if is_relay { [6u32, 1] } else { [1, 2] };
        let time_before = |group: Scalar<'b>| group * of_group + steering.octets_before(group) * of_octet;
        let start = part_of(time_before(groups) * bands);
        let (group, step) = (b.variable(0u32), b.variable(1u32 << self.layer.mixture.most_groups().ilog2()));
        b.repeat(|| {
            let later = (group + step).min(groups - 1u32).max(0u32);
            b.when(start.at_least(time_before(later) * bands), || group.set(later));
            step.set(step / 2u32);
            step.at_least(1u32)
        });
        let before = time_before(group);
        let band = (start - before * bands) / (time_before(group + 1u32) - before);
        (group * bands + band).max(0u32).min(groups * bands)
    }

    fn pieces<'b>(&self, b: &'b Builder, steering: Steering<'b>, piece: Scalar<'b>, end: Scalar<'b>) {
        let (product, safe) = (self.product.stored(), self.product.safe_codes);
        let record_of = |piece: Scalar<'b>| {
            let (group, band) = piece.split(self.bands());
            steering.expert(group) * self.bands() + band
        };
        let weights = Chunks::start(b, self, record_of(piece));
        if self.starts_early {
            b.await_inputs();
        }
        let (record_bytes, tiles) = (product.activations().record_bytes(), self.product.columns.div_ceil(TILE_COLUMNS));
        let (activations_at, biases_at) =
            (b.scratch(tiles * record_bytes as usize), b.scratch(2 * BAND_BYTES as usize));
        let held = b.variable(-1);
        band::with_activations(b, &product, safe, || {
            b.repeat(|| {
                let (group, own) = b.variable(piece).split(self.bands());
                b.when(group.differs(held), || {
                    held.set(group);
                    b.each(tiles, |tile| {
                        for done in (0..record_bytes).step_by(MAX_BYTES as usize) {
                            let to = tile * record_bytes + (activations_at + done);
                            b.read(X, group * tiles + tile, done, (record_bytes - done).min(MAX_BYTES), to);
                        }
                    });
                });
                if self.is_biased() {
                    let (record, place) = weights.record.split(BANDS_IN_RECORD);
                    (0..2).for_each(|copy| {
                        b.read(BIASES, record, place * BAND_BYTES, BAND_BYTES, biases_at + copy * BAND_BYTES)
                    });
                }
                piece.increase(1u32);
                weights.following.set(-1);
                b.when(piece.less(end), || weights.following.set(record_of(piece)));

                // Taking the first tile waits for those reads, and for the writes of the piece before.
                let members = steering.members(group);
                let source = band::Source { activations_at, biases_at, next_tile: &|bytes| weights.take(bytes) };
                let staged = band::multiply_from(b, &product, safe, members.count, source);
                let (record, place) = own.split(BANDS_IN_RECORD);
                let offset = place * BAND_BYTES;
                b.each(members.count, |row| {
                    let record = steering.choice(members.first + row) * product.row_records + record;
                    b.write(RESULT, record, offset, BAND_BYTES, row * BAND_BYTES + staged);
                });
                piece.less(end)
            })
        });
    }
}

/// Two buffers for chunks: one is multiplied while the other fills.
#[derive(Clone, Copy)]
struct Chunks<'b> {
    b: &'b Builder,
    chunk_bytes: u32,
    band_bytes: u32,
    /// Takes either buffer's address to the other's.
    flip: u32,
    /// The buffer that is filling, and the record and the offset that it is read from.
    filling: Scalar<'b>,
    record: Scalar<'b>,
    offset: Scalar<'b>,
    /// The record of the band after that, or -1.
    following: Scalar<'b>,
    /// What is left in the other buffer.
    tile: Scalar<'b>,
    end: Scalar<'b>,
}

impl<'b> Chunks<'b> {
    fn start(b: &'b Builder, kernel: &BlockExperts, record: Scalar<'b>) -> Chunks<'b> {
        let (tile_bytes, band_bytes) = (kernel.product.format.tile_bytes(TILE_COLUMNS) as u32, kernel.band_bytes());
        let chunk_bytes = if band_bytes <= MAX_BYTES { band_bytes } else { MAX_BYTES / tile_bytes * tile_bytes };
        let [first, second] = [(); 2].map(|()| b.scratch(chunk_bytes as usize));
        let [offset, following, tile, end] = [(); 4].map(|()| b.variable(0u32));
        let (filling, record) = (b.variable(first), b.variable(record));
        let chunks =
            Chunks { b, chunk_bytes, band_bytes, flip: first ^ second, filling, record, offset, following, tile, end };
        chunks.read();
        chunks
    }

    /// Of the chunk that is filling.
    fn bytes(self) -> Scalar<'b> {
        (self.band_bytes.scalar(self.b) - self.offset).min(self.chunk_bytes)
    }

    fn read(self) {
        self.b.read(WEIGHTS, self.record, self.offset, self.bytes(), self.filling);
    }

    /// The address of the next tile. The one before must be done with.
    fn take(self, bytes: u32) -> Scalar<'b> {
        let Chunks { b, filling, record, offset, tile, end, .. } = self;
        b.when(tile.at_least(end), || {
            tile.set(filling);
            end.set(filling + self.bytes());
            filling.set(filling ^ self.flip);
            offset.increase(self.chunk_bytes);
            b.when(offset.at_least(self.band_bytes), || {
                offset.set(0u32);
                record.set(self.following);
            });
            b.wait();
            b.when(record.at_least(0u32), || self.read());
        });
        let taken = b.variable(tile);
        tile.increase(bytes);
        taken
    }
}
