//! Asks for a thread's weights before it needs them, as a core's streamer does.
//!
//! A thread's shares of all products lie back to back in its *stream*. Memory serves one core a quarter faster from several
//! places at once than from one (measured), so each *window* of a share is asked for along four *tracks*.

use std::ops::Range;

use vttc_plan::Work;

use crate::host::backend::Backend;
use crate::host::memory::Memory;
use crate::host::threads::Place;

pub const TRACKS: usize = 4;
const LINE_BYTES: usize = 64;
const WINDOW_BYTES: usize = 64 << 10;
/// A window's first track is used up in a quarter of the time that it takes to ask for it. With this lead it is still in time.
const LEAD_BYTES: usize = WINDOW_BYTES / 8 * 7;

struct Share {
    command: usize,
    /// Where it starts in the stream.
    position: usize,
    addresses: Range<usize>,
}

#[derive(Default)]
pub struct ReadAhead {
    shares: Vec<Share>,
    /// The share that is being multiplied.
    current: usize,
    /// How much of the stream has been asked for, and the share in which that ends.
    asked: usize,
    furthest: usize,
}

/// What is asked for while one tile is multiplied.
#[derive(Clone, Copy)]
pub struct Ahead {
    address: usize,
    /// From one track to the next, and from one ask to the next.
    stride: usize,
    step: usize,
}

impl Ahead {
    /// The lead beyond a tile's end, where just what follows it is asked for: outside the stream, and for many tokens,
    /// whose arithmetic takes longer than memory does.
    pub const NEARBY_BYTES: usize = 2048;

    /// Asks for a line of each track.
    #[inline(always)]
    pub fn ask(&mut self, backend: impl Backend) {
        for track in 0..TRACKS {
            backend.prefetch(self.address + track * self.stride);
        }
        self.address += self.step;
    }

    /// Whether so many asks cover a tile, with enough to spare for catching up.
    #[allow(dead_code, reason = "only a backend that prefetches calls it")]
    pub const fn covers(asks: usize, tile_bytes: usize) -> bool {
        asks * TRACKS * LINE_BYTES >= tile_bytes + tile_bytes / 8
    }
}

impl ReadAhead {
    pub fn new(memory: &Memory, place: Place) -> ReadAhead {
        let (mut shares, mut position) = (Vec::new(), 0);
        for (command, each) in memory.commands().enumerate() {
            let (Work::Product(product), items) = (each.work, place.share(each.items)) else { continue };
            let Some(operands) = product.operands(&each.operands).filter(|_| !items.is_empty()) else { continue };
            let Ok(weights) = memory.constants(operands.weights, items.start, items.len() as u32) else { continue };
            let start = weights.as_ptr().addr();
            shares.push(Share { command, position, addresses: start..start + weights.len() });
            position += weights.len();
        }
        ReadAhead { shares, ..ReadAhead::default() }
    }

    pub fn enter(&mut self, command: usize) {
        self.current = self.shares.partition_point(|share| share.command < command);
    }

    /// For a tile during which `Ahead::ask` is called so many times. One that is not in the stream, such as an expert's, asks for
    /// what follows it, in one track.
    #[inline(always)]
    pub fn during(&mut self, tile: &[u8], asks: usize) -> Ahead {
        let address = tile.as_ptr().addr();
        let nearby = || Ahead {
            address: address + tile.len() + Ahead::NEARBY_BYTES,
            stride: LINE_BYTES,
            step: tile.len().div_ceil(asks),
        };
        let Some(own) = self.shares.get(self.current).filter(|own| own.addresses.contains(&address)) else {
            return nearby();
        };
        let used = own.position + address - own.addresses.start + tile.len();
        if !(used..=used + 2 * LEAD_BYTES).contains(&self.asked) {
            (self.asked, self.furthest) = (used, self.current);
        }
        loop {
            let Some(Share { position, addresses, .. }) = self.shares.get(self.furthest) else { return nearby() };
            let within = self.asked - position;
            if within >= addresses.len() {
                self.furthest += 1;
                continue;
            }
            let (start, done) = (within / WINDOW_BYTES * WINDOW_BYTES, within % WINDOW_BYTES);
            let window = (addresses.len() - start).min(WINDOW_BYTES);
            let most = (TRACKS * LINE_BYTES * asks).min(tile.len() + tile.len() / 4).min(window - done);
            let bytes = (used + LEAD_BYTES).saturating_sub(self.asked).min(most);
            self.asked += bytes;
            let (stride, step) = (window / TRACKS, bytes.div_ceil(TRACKS * asks));
            return Ahead { address: addresses.start + start + done / TRACKS, stride, step };
        }
    }
}
