//! An exact search for a packing within a capacity, after Moffitt, "MiniMalloc" (ASPLOS 2023).
//!
//! If anything fits, so does a packing in which every buffer rests on its floor or on another buffer. The search builds
//! those from the bottom up. It takes the buffer that can lie lowest and either puts it there or *defers* it, until
//! something is placed beneath it. Groups that no longer share a section are solved apart.

use std::cmp::Reverse;

use super::timeline::{self, Buffer};

/// Keeps the signed sums of the search far from overflow.
pub const MAX_HEIGHT: u64 = 1 << 60;
/// The search recurses once per buffer of a group.
const MAX_GROUP: usize = 2_000;
/// The work charged for a buffer at a node, beside one per section: about their ratio in time.
const STEPS_PER_VISIT: u64 = 24;

/// Among buffers that can lie equally low, the greatest key goes first. The second argument is the most bytes still to
/// be placed in any of the buffer's sections.
type Order = fn(&Buffer, u64) -> [u64; 3];

/// No order suits every problem, so they take turns with growing budgets.
const ORDERS: [Order; 3] = [
    |buffer, pressure| [buffer.duration, buffer.size, pressure],
    |buffer, pressure| [pressure, buffer.size.saturating_mul(buffer.duration), buffer.duration],
    |buffer, pressure| [pressure, buffer.duration, buffer.size],
];

pub struct Attempt {
    pub offsets: Option<Vec<u64>>,
    /// The work spent.
    pub work: u64,
}

/// Why a group was not placed.
enum Miss {
    Impossible,
    OutOfWork,
}

/// Looks for offsets within `capacity`, for about `budget` units of work at most.
pub fn fit(buffers: &[Buffer], capacity: u64, budget: u64) -> Attempt {
    let mut search = Search {
        buffers,
        capacity,
        order: ORDERS[0],
        work: 0,
        limit: 0,
        states: buffers.iter().map(|buffer| State { offset: buffer.floor, deferred: false }).collect(),
        trail: Vec::new(),
        room: vec![0; timeline::section_count(buffers)],
        by_offset: Vec::new(),
    };
    let all: Vec<usize> = (0..buffers.len()).collect();
    let fits = timeline::groups(buffers, &all).all(|group| search.take_turns(group, budget));
    Attempt { offsets: fits.then(|| search.states.iter().map(|state| state.offset).collect()), work: search.work }
}

#[derive(Clone, Copy)]
struct State {
    /// The lowest offset left to the buffer; once it is placed, its offset.
    offset: u64,
    /// It may not lie at `offset` itself.
    deferred: bool,
}

struct Search<'a> {
    buffers: &'a [Buffer],
    capacity: u64,
    order: Order,
    work: u64,
    limit: u64,
    states: Vec<State>,
    /// Earlier states, for backtracking.
    trail: Vec<(usize, State)>,
    /// Working memory of `may_fit`.
    room: Vec<i64>,
    by_offset: Vec<(Reverse<u64>, usize)>,
}

impl Search<'_> {
    fn take_turns(&mut self, group: &[usize], budget: u64) -> bool {
        // About the cost of placing every buffer twice.
        let mut allowance = group.len() as u64 * self.node_work(group);
        while group.len() <= MAX_GROUP && self.work < budget {
            for order in ORDERS {
                (self.order, self.limit) = (order, budget.min(self.work.saturating_add(allowance)));
                let mark = self.trail.len();
                match self.solve(group, &self.ranked(group)) {
                    Ok(()) => return true,
                    Err(Miss::Impossible) => return false,
                    Err(Miss::OutOfWork) => self.undo(mark),
                }
            }
            allowance = allowance.saturating_mul(2);
        }
        false
    }

    fn node_work(&self, group: &[usize]) -> u64 {
        group.iter().map(|&index| STEPS_PER_VISIT + self.buffers[index].sections().len() as u64).sum()
    }

    fn ranked(&self, group: &[usize]) -> Vec<usize> {
        let origin = self.buffers[group[0]].start;
        let span = |index: usize| self.buffers[index].start - origin..self.buffers[index].end - origin;
        let count = group.iter().map(|&index| span(index).end).max().unwrap_or(0);
        let totals = timeline::totals(count, group.iter().map(|&index| (span(index), self.buffers[index].size)));
        let mut ranked = group.to_vec();
        ranked.sort_by_cached_key(|&index| {
            let pressure = totals[span(index)].iter().copied().max().unwrap_or(0);
            Reverse((self.order)(&self.buffers[index], pressure))
        });
        ranked
    }

    /// Places a connected group, given in order of start and in order of preference. On a miss, the caller undoes.
    fn solve(&mut self, group: &[usize], ranked: &[usize]) -> Result<(), Miss> {
        let node_work = self.node_work(group);
        loop {
            if self.work >= self.limit {
                return Err(Miss::OutOfWork);
            }
            self.work += node_work;
            let free = ranked.iter().copied().filter(|&index| !self.states[index].deferred);
            let next = free.min_by_key(|&index| self.states[index].offset).ok_or(Miss::Impossible)?;
            if !self.may_fit(group, self.states[next].offset) {
                return Err(Miss::Impossible);
            }
            let mark = self.trail.len();
            match self.place(next, group, ranked) {
                Err(Miss::Impossible) => self.undo(mark),
                outcome => return outcome,
            }
            // A twin in the same place would fail in the same way.
            let shape = |buffer: &Buffer| (buffer.sections(), buffer.size, buffer.floor);
            for &index in group {
                if shape(&self.buffers[index]) == shape(&self.buffers[next]) {
                    self.set(index, State { deferred: true, ..self.states[index] });
                }
            }
        }
    }

    fn place(&mut self, placed: usize, group: &[usize], ranked: &[usize]) -> Result<(), Miss> {
        let without = |list: &[usize]| list.iter().copied().filter(|&index| index != placed).collect::<Vec<_>>();
        let (buffers, rest, top) = (self.buffers, without(group), self.top(placed));
        for &index in &rest {
            if buffers[index].meets(&buffers[placed]) && self.states[index].offset < top {
                self.set(index, State { offset: top, deferred: false });
            }
        }
        let mut parts: Vec<_> = timeline::groups(buffers, &rest).collect();
        if parts.len() == 1 {
            return self.solve(&rest, &without(ranked));
        }
        // A small part that fails does so before much is spent on a large one.
        parts.sort_by_key(|part| part.len());
        parts.into_iter().try_for_each(|part| self.solve(part, &self.ranked(part)))
    }

    /// False if this branch holds no packing, or none that another branch lacks. Nothing more goes below `level`.
    fn may_fit(&mut self, group: &[usize], level: u64) -> bool {
        // A buffer that fits wholly below the level could drop there, and that packing was tried before it was deferred.
        if group.iter().any(|&index| self.top(index) <= level) {
            return false;
        }
        // A deferred buffer will rest on one that is not.
        let free = group.iter().filter(|&&index| !self.states[index].deferred);
        let lowest_top = free.map(|&index| self.top(index)).min().unwrap_or(level);
        self.by_offset.clear();
        self.by_offset.extend(group.iter().map(|&index| {
            let State { offset, deferred } = self.states[index];
            (Reverse(if deferred { lowest_top.max(offset) } else { offset }), index)
        }));
        self.by_offset.sort_unstable_by_key(|&(offset, _)| offset);

        // In each section, the buffers that cannot lie below some offset must fit between it and the capacity.
        let end = group.iter().map(|&index| self.buffers[index].end).max().unwrap_or(0);
        self.room[self.buffers[group[0]].start..end].fill(self.capacity as i64);
        self.by_offset.iter().all(|&(Reverse(offset), index)| {
            let buffer = &self.buffers[index];
            // Gathering sign bits, rather than comparing, lets the loop use vector instructions.
            let signs = self.room[buffer.sections()].iter_mut().fold(0, |signs, room| {
                *room -= buffer.size as i64;
                signs | (*room - offset as i64)
            });
            signs >= 0
        })
    }

    fn top(&self, index: usize) -> u64 {
        self.states[index].offset + self.buffers[index].size
    }

    fn set(&mut self, index: usize, state: State) {
        self.trail.push((index, std::mem::replace(&mut self.states[index], state)));
    }

    fn undo(&mut self, mark: usize) {
        for (index, state) in self.trail.drain(mark..).rev() {
            self.states[index] = state;
        }
    }
}
