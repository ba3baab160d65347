//! The words that a polling loop waits on.

use std::fmt;
use std::ops::Range;

/// The addresses loaded in one turn of a loop.
#[derive(Clone, Copy, Default)]
pub(crate) struct Watched {
    addresses: [u32; 8],
    count: usize,
}

impl Watched {
    #[inline(always)]
    pub fn add(&mut self, address: u32) {
        self.addresses[self.count % 8] = address;
        self.count += 1;
    }

    pub fn all(&self) -> Option<&[u32]> {
        self.addresses.get(..self.count)
    }

    pub fn touches(&self, range: &Range<usize>) -> bool {
        let words = range.start & !3..range.end;
        self.addresses.iter().take(self.count).any(|&address| words.contains(&(address as usize & !3)))
    }
}

impl fmt::Display for Watched {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let words: Vec<_> = self.addresses.iter().take(self.count).map(|address| format!("{address:#x}")).collect();
        if words.is_empty() { f.write_str("nothing") } else { f.write_str(&words.join(" and ")) }
    }
}
