//! Brings experts' bands from DRAM, a *chunk* of some tiles at a time. One chunk is multiplied while the next is read.

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::tile::{Format, TILE_COLUMNS};

use crate::builder::{Builder, IntoScalar, Scalar};
use crate::ops::product::WEIGHTS;

#[derive(Clone, Copy)]
pub struct Chunks<'b> {
    b: &'b Builder,
    chunk_bytes: u32,
    band_bytes: u32,
    /// Takes the address of either of two buffers to the other's.
    flip: u32,
    /// The buffer that is filling, and the record and the offset that it is read from.
    filling: Scalar<'b>,
    pub record: Scalar<'b>,
    offset: Scalar<'b>,
    /// The record of the band after that, or -1. It must be set before a band's first tile is taken.
    pub following: Scalar<'b>,
    /// What is left in the other buffer.
    tile: Scalar<'b>,
    end: Scalar<'b>,
}

impl<'b> Chunks<'b> {
    /// Starts to read this record.
    pub fn start(b: &'b Builder, format: &Format, columns: usize, record: Scalar<'b>) -> Chunks<'b> {
        let (tile_bytes, band_bytes) = (format.tile_bytes(TILE_COLUMNS) as u32, format.band_bytes(columns) as u32);
        let chunk_bytes = if band_bytes <= MAX_BYTES { band_bytes } else { MAX_BYTES / tile_bytes * tile_bytes };
        let [first, second] = [(); 2].map(|()| b.scratch(chunk_bytes as usize));
        let [offset, following, tile, end] = [(); 4].map(|()| b.variable(0u32));
        let (filling, record, flip) = (b.variable(first), b.variable(record), first ^ second);
        let chunks = Chunks { b, chunk_bytes, band_bytes, flip, filling, record, offset, following, tile, end };
        chunks.read();
        chunks
    }

    /// The address of the next tile. The one before must be done with.
    pub fn take(self, bytes: u32) -> Scalar<'b> {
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

    /// Of the chunk that is filling.
    fn bytes(self) -> Scalar<'b> {
        (self.band_bytes.scalar(self.b) - self.offset).min(self.chunk_bytes)
    }

    fn read(self) {
        self.b.read(WEIGHTS, self.record, self.offset, self.bytes(), self.filling);
    }
}
