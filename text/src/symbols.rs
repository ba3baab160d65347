//! Ids by their text.
//!
//! Building a large tokenizer takes a million look-ups, and most of that time goes on cache misses. To have fewer, the
//! texts are stored back to back, and the hash table holds only ids.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

/// Byte strings, numbered in the order of their arrival.
pub(crate) struct Strings {
    bytes: Vec<u8>,
    /// A last entry closes the list.
    starts: Vec<usize>,
}

impl Strings {
    pub fn new() -> Self {
        Self { bytes: Vec::new(), starts: vec![0] }
    }

    /// Adds what `write` appends, and returns its number.
    pub fn push_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> u32 {
        write(&mut self.bytes);
        self.starts.push(self.bytes.len());
        self.starts.len() as u32 - 2
    }

    /// Empty if there is no such string.
    #[inline]
    pub fn get(&self, id: u32) -> &[u8] {
        match self.starts.get(id as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }
}

pub(crate) struct Symbols {
    texts: Strings,
    ids: HashTable<u32>,
    hasher: RandomState,
}

impl Symbols {
    pub fn with_capacity(count: usize) -> Self {
        Self { texts: Strings::new(), ids: HashTable::with_capacity(count), hasher: RandomState::default() }
    }

    /// Gives a text the next id, which takes the place of any earlier one.
    pub fn push(&mut self, text: &[u8]) -> u32 {
        let id = self.texts.push_with(|bytes| bytes.extend_from_slice(text));
        let Self { texts, ids, hasher } = self;
        ids.entry(hasher.hash_one(text), |&id| texts.get(id) == text, |&id| hasher.hash_one(texts.get(id))).insert(id);
        id
    }

    /// Leaves the next id out.
    pub fn skip(&mut self) {
        self.texts.push_with(|_| {});
    }

    #[inline]
    pub fn get(&self, text: &[u8]) -> Option<u32> {
        self.ids.find(self.hasher.hash_one(text), |&id| self.texts.get(id) == text).copied()
    }
}
