//! What the host knows of the device's caches, so that a prompt takes up what earlier ones have left there.

mod checkpoints;
mod fixed;
mod pages;
mod pool;

use vttc_plan::Manifest;

pub use self::fixed::Fixed;
pub use self::pool::{Pool, PoolUsage, Refusal};

pub enum Cache {
    Pool(Pool),
    Fixed(Fixed),
}

/// What a job asks of the cache.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    /// Its prompt, and all that it has generated if it was set aside.
    pub tokens: &'a [u32],
    /// The most positions that it may come to feed.
    pub positions: usize,
    /// These three are as in [`crate::Job`].
    pub reuse: bool,
    pub checkpoint: usize,
    pub skip: usize,
}

impl<'a> Wanted<'a> {
    /// The last token is fed in any case, for its logits.
    fn reusable(&self) -> &'a [u32] {
        &self.tokens[..if self.reuse && self.skip == 0 { self.tokens.len() - 1 } else { 0 }]
    }
}

impl Cache {
    pub fn new(manifest: &Manifest) -> Cache {
        match manifest.pool_pages {
            Some(pages) => Cache::Pool(Pool::new(manifest.slots, pages, manifest.state_versions)),
            None => Cache::Fixed(Fixed::new(manifest)),
        }
    }

    /// Hears which tokens the device has fed in a slot, and whether the job has left it.
    pub fn note(&mut self, slot: usize, fed: &[u32], has_left: bool) {
        match self {
            Cache::Pool(pool) if has_left => pool.release(slot, fed),
            Cache::Pool(pool) => pool.note(slot, fed),
            Cache::Fixed(fixed) => fixed.note(slot, fed),
        }
    }
}

fn common_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
