//! Byte-level BPE, as in GPT-2: tokens spell each byte as a visible character, and merge by rank.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::merge::{Join, MAX_RUN_BYTES, Merger};
use crate::pre_tokenizer::PreTokenizer;
use crate::symbols::Symbols;
use crate::vocabulary::halves;

/// The character that spells each byte. Invisible bytes take the code points from 256 up, in order.
const SPELLING: [char; 256] = {
    let (mut table, mut spare, mut byte) = (['\0'; 256], 256, 0);
    while byte < 256 {
        let visible = matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF);
        table[byte as usize] = char::from_u32(if visible { byte } else { spare }).unwrap();
        spare += !visible as u32;
        byte += 1;
    }
    table
};

/// The inverse of `SPELLING`, by code point.
const SPELLED: [Option<u8>; 512] = {
    let (mut table, mut byte) = ([None; 512], 0);
    while byte < 256 {
        table[SPELLING[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    table
};

/// Appends the bytes that a token spells. A character that spells no byte stands for itself.
pub(crate) fn unspell(token: &str, bytes: &mut Vec<u8>) {
    for character in token.chars() {
        match SPELLED.get(character as usize) {
            Some(&Some(byte)) => bytes.push(byte),
            _ => bytes.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
}

/// The merges in order of rank. To keep the hash table small, it holds only indices into this list.
pub(crate) struct Joins {
    /// Each a pair of ids, and the id that they become.
    merges: Vec<((u32, u32), u32)>,
    ranks: HashTable<u32>,
    hasher: RandomState,
}

impl Joins {
    pub fn new(merges: Vec<((u32, u32), u32)>) -> Self {
        let (mut ranks, hasher) = (HashTable::with_capacity(merges.len()), RandomState::default());
        let pair_of = |rank: &u32| merges[*rank as usize].0;
        for (&(pair, _), rank) in merges.iter().zip(0..) {
            let rehash = |rank: &u32| hasher.hash_one(pair_of(rank));
            ranks.entry(hasher.hash_one(pair), |rank| pair_of(rank) == pair, rehash).or_insert(rank);
        }
        Self { merges, ranks, hasher }
    }

    #[inline]
    pub fn get(&self, pair: (u32, u32)) -> Option<Join> {
        let &rank = self.ranks.find(self.hasher.hash_one(pair), |&rank| self.merges[rank as usize].0 == pair)?;
        Some(Join { rank, id: self.merges[rank as usize].1 })
    }
}

pub(crate) struct ByteLevel {
    pre: &'static PreTokenizer,
    /// Tokens, and after them the symbols that merges name but the vocabulary lacks.
    ids: Symbols,
    token_count: u32,
    /// The tokens that stand in for each such symbol: as in llama.cpp, those of its ASCII characters.
    stand_ins: Vec<Vec<u32>>,
    byte_ids: [u32; 256],
    joins: Joins,
}

impl ByteLevel {
    pub fn new(pre: &'static PreTokenizer, ids: Symbols, token_count: u32, merges: &[String]) -> Self {
        let joins = Joins::new(Vec::new());
        let mut this = Self { pre, ids, token_count, stand_ins: Vec::new(), byte_ids: [0; 256], joins };
        this.byte_ids = SPELLING.map(|character| this.intern(character.encode_utf8(&mut [0; 4]).as_bytes()));
        let (mut joined, mut numbered) = (Vec::new(), Vec::with_capacity(merges.len()));
        for (left, right) in merges.iter().filter_map(|merge| halves(merge)) {
            joined.clear();
            joined.extend_from_slice(left);
            joined.extend_from_slice(right);
            numbered.push(((this.intern(left), this.intern(right)), this.intern(&joined)));
        }
        this.joins = Joins::new(numbered);
        this
    }

    fn token(&self, text: &[u8]) -> Option<u32> {
        self.ids.get(text).filter(|&id| id < self.token_count)
    }

    fn intern(&mut self, symbol: &[u8]) -> u32 {
        if let Some(id) = self.ids.get(symbol) {
            return id;
        }
        self.stand_ins.push(symbol.iter().filter_map(|&byte| self.token(&[byte])).collect());
        self.ids.push(symbol)
    }

    pub fn encode(&self, text: &[u8], merger: &mut Merger, out: &mut Vec<u32>) {
        let mut spelled = String::new();
        self.pre.split(text, |word| {
            if self.pre.whole_words {
                spelled.clear();
                spelled.extend(word.iter().map(|&byte| SPELLING[byte as usize]));
                if let Some(id) = self.token(spelled.as_bytes()) {
                    return out.push(id);
                }
            }
            for run in word.chunks(MAX_RUN_BYTES) {
                merger.merge(
                    run.iter().map(|&byte| self.byte_ids[byte as usize]),
                    |left, right, _| self.joins.get((left, right)),
                    |id, _| match id.checked_sub(self.token_count) {
                        None => out.push(id),
                        Some(missing) => out.extend(&self.stand_ins[missing as usize]),
                    },
                );
            }
        });
    }
}
