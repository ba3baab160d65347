//! The loop that both tokenizers share: join the two neighbours whose merge has the lowest rank, and the leftmost two
//! on a tie, until no merge applies.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;

/// Callers cut longer input, so that positions fit in 32 bits.
pub(crate) const MAX_RUN_BYTES: usize = 1 << 30;

/// Up to this many symbols, a plain heap is the quickest queue.
const SHORT_RUN: usize = 256;

/// What two neighbours become. Lower ranks go first.
#[derive(Clone, Copy)]
pub(crate) struct Join {
    pub rank: u32,
    pub id: u32,
}

const NO_JOIN: Join = Join { rank: u32::MAX, id: 0 };

/// A symbol, stored at the position of its first part.
struct Symbol {
    id: u32,
    previous: u32,
    next: u32,
    with_next: Join,
}

/// Working memory, kept from word to word.
#[derive(Default)]
pub(crate) struct Merger {
    symbols: Vec<Symbol>,
    queue: Queue,
}

impl Merger {
    /// `join` gets two ids and the positions that they cover; `emit` gets each final id and its first position.
    pub fn merge(
        &mut self,
        ids: impl Iterator<Item = u32>,
        join: impl Fn(u32, u32, Range<usize>) -> Option<Join>,
        mut emit: impl FnMut(u32, usize),
    ) {
        self.symbols.clear();
        self.symbols.extend(ids.zip(0u32..).map(|(id, at)| Symbol {
            id,
            previous: at.saturating_sub(1),
            next: at + 1,
            with_next: NO_JOIN,
        }));
        let count = self.symbols.len();
        self.queue.open_rank = if count <= SHORT_RUN { u32::MAX } else { 0 };
        (0..count).for_each(|at| self.propose(at, &join));
        while let Some((rank, at)) = self.queue.pop() {
            let left = at as usize;
            let Symbol { previous, next, with_next, .. } = self.symbols[left];
            if with_next.rank != rank {
                continue;
            }
            let right = &mut self.symbols[next as usize];
            right.with_next = NO_JOIN;
            let after = right.next;
            self.symbols[left] = Symbol { id: with_next.id, previous, next: after, with_next: NO_JOIN };
            if let Some(after) = self.symbols.get_mut(after as usize) {
                after.previous = at;
            }
            if left > 0 {
                self.propose(previous as usize, &join);
            }
            self.propose(left, &join);
        }
        let mut at = 0;
        while let Some(symbol) = self.symbols.get(at) {
            emit(symbol.id, at);
            at = symbol.next as usize;
        }
    }

    fn propose(&mut self, at: usize, join: &impl Fn(u32, u32, Range<usize>) -> Option<Join>) {
        let left = &self.symbols[at];
        let right = self.symbols.get(left.next as usize);
        let found = right.and_then(|right| join(left.id, right.id, at..right.next as usize));
        self.symbols[at].with_next = found.unwrap_or(NO_JOIN);
        if let Some(found) = found {
            self.queue.push(found.rank, at as u32);
        }
    }
}

/// Yields (rank, position) in order. A heap of millions of pairs would miss the cache at every level, so pairs wait in
/// one list per rank, and only those that arrive too late for their list go through the heap.
#[derive(Default)]
struct Queue {
    waiting: BTreeMap<u32, Vec<u32>>,
    open_rank: u32,
    /// The positions of `open_rank`, the leftmost last.
    open: Vec<u32>,
    late: BinaryHeap<Reverse<(u32, u32)>>,
}

impl Queue {
    fn push(&mut self, rank: u32, at: u32) {
        if rank > self.open_rank {
            self.waiting.entry(rank).or_default().push(at);
        } else {
            self.late.push(Reverse((rank, at)));
        }
    }

    fn pop(&mut self) -> Option<(u32, u32)> {
        if self.open.is_empty() && self.late.is_empty() {
            (self.open_rank, self.open) = self.waiting.pop_first()?;
            // The list is a few ascending runs, which the stable sort merely merges.
            self.open.sort();
            self.open.reverse();
        }
        match self.open.last().map(|&at| (self.open_rank, at)) {
            Some(first) if self.late.peek().is_none_or(|late| first < late.0) => self.open.pop().map(|_| first),
            _ => self.late.pop().map(|late| late.0),
        }
    }
}
