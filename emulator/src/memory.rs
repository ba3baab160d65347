//! L1, sparse DRAM, and the junk that fills them in the hostile mode.

use std::collections::HashMap;
use std::ops::Range;

use crate::Refusal;

pub(crate) const L1_BYTES: usize = 1536 * 1024;
/// A card keeps the last 16 MiB of each bank for itself.
pub(crate) const BANK_BYTES: usize = 4080 << 20;
/// Of 16 words each.
pub(crate) const DST_ROWS: usize = 512;
const PAGE: usize = 4096;

/// The bytes of an access to a memory called `name` of `size` bytes.
pub(crate) fn span(name: &str, size: usize, address: u64, length: usize) -> Result<Range<usize>, Refusal> {
    let fits = address.checked_add(length as u64).is_some_and(|end| end <= size as u64);
    require!(fits, "{length} bytes at {address:#x} lie outside {name}, which ends at {size:#x}");
    Ok(address as usize..address as usize + length)
}

#[inline(always)]
pub(crate) fn word_at(bytes: &[u8], at: usize) -> u32 {
    let mut word = [0; 4];
    word.copy_from_slice(&bytes[at..at + 4]);
    u32::from_le_bytes(word)
}

/// SplitMix64.
#[derive(Clone, Copy)]
pub(crate) struct Junk(pub u64);

impl Junk {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ mixed >> 31
    }

    pub fn word(&mut self) -> u32 {
        self.next() as u32
    }

    pub fn fork(&mut self) -> Junk {
        Junk(self.next())
    }

    pub fn fill(&mut self, bytes: &mut [u8]) {
        bytes.as_chunks_mut().0.iter_mut().for_each(|chunk| *chunk = self.next().to_le_bytes());
    }
}

/// One bank. Pages that were never written take no room.
pub(crate) struct Bank {
    pages: HashMap<usize, Box<[u8; PAGE]>>,
    junk: Option<Junk>,
}

fn fresh_page(junk: Option<Junk>, page: usize) -> Box<[u8; PAGE]> {
    let mut bytes = Box::new([0; PAGE]);
    if let Some(Junk(seed)) = junk {
        Junk(seed ^ page as u64).fork().fill(&mut bytes[..]);
    }
    bytes
}

/// Cuts an access at page ends, into the page, the bytes within it, and the bytes within the access.
fn pieces(address: usize, length: usize) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
    (address / PAGE..(address + length).div_ceil(PAGE)).map(move |page| {
        let base = page * PAGE;
        let (start, end) = (address.max(base), (address + length).min(base + PAGE));
        (page, start - base..end - base, start - address..end - address)
    })
}

impl Bank {
    pub fn new(junk: Option<Junk>) -> Bank {
        Bank { pages: HashMap::new(), junk }
    }

    pub fn read(&self, address: usize, bytes: &mut [u8]) {
        for (page, inside, part) in pieces(address, bytes.len()) {
            match self.pages.get(&page) {
                Some(stored) => bytes[part].copy_from_slice(&stored[inside]),
                None if self.junk.is_none() => bytes[part].fill(0),
                None => bytes[part].copy_from_slice(&fresh_page(self.junk, page)[inside]),
            }
        }
    }

    pub fn write(&mut self, address: usize, bytes: &[u8]) {
        for (page, inside, part) in pieces(address, bytes.len()) {
            self.pages.entry(page).or_insert_with(|| fresh_page(self.junk, page))[inside].copy_from_slice(&bytes[part]);
        }
    }
}
