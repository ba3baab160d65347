//! The few steps that a processor's own vector instructions do far better than the compiler's.

use super::product::{Block, Planes, SpanSums, portable};
use super::vectors::lanes;

pub type Row = [u32; 8];

/// The provided methods are the definitions, and the portable path.
pub trait Backend: Copy {
    /// Whether subnormals must be flushed by hand, because the processor does not.
    const FLUSH: bool;

    fn tile(self, planes: &Planes, tokens: &[Block], sums: &mut SpanSums) {
        portable::tile(planes, tokens, sums);
    }

    /// Asks for these bytes to be brought into the cache.
    fn prefetch(self, _bytes: &[u8], _ahead: usize) {}

    #[inline(always)]
    fn rotate(self, row: Row) -> Row {
        lanes!(8, |i| row[(i + 7) % 8])
    }

    /// The 16 words whose even and odd ones these are.
    #[inline(always)]
    fn interleave(self, even: Row, odd: Row) -> [u32; 16] {
        lanes!(16, |i| if i % 2 == 0 { even[i / 2] } else { odd[i / 2] })
    }
}

#[derive(Clone, Copy)]
pub struct Portable;

impl Backend for Portable {
    const FLUSH: bool = true;
}
