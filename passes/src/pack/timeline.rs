//! Time, reduced to sections: the moments at which a largest set of buffers is alive. Two buffers share a section
//! exactly when they are alive at the same time.

use std::ops::Range;

use super::Interval;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Buffer {
    /// It lives in the sections `start..end`.
    pub start: usize,
    pub end: usize,
    pub size: u64,
    /// How long it lives, which only guides the order of placement.
    pub duration: u64,
    /// The lowest offset that it may take.
    pub floor: u64,
}

impl Buffer {
    pub fn sections(&self) -> Range<usize> {
        self.start..self.end
    }

    pub fn meets(&self, other: &Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}

/// The intervals that hold any bytes, sorted by start as the rest of the planner expects, and the index of each.
pub fn buffers(intervals: &[Interval]) -> (Vec<usize>, Vec<Buffer>) {
    let last = |interval: &Interval| interval.last.max(interval.first);
    let occupied = || intervals.iter().enumerate().filter(|(_, interval)| interval.size > 0);
    let mut events: Vec<_> = occupied().flat_map(|(_, it)| [(it.first, false), (last(it), true)]).collect();
    events.sort_unstable();
    // A section is where a birth is followed by a death.
    let moments: Vec<usize> = events.windows(2).filter(|pair| !pair[0].1 && pair[1].1).map(|pair| pair[0].0).collect();
    let mut buffers: Vec<_> = occupied()
        .map(|(index, interval)| {
            let start = moments.partition_point(|&moment| moment < interval.first);
            let end = moments.partition_point(|&moment| moment <= last(interval));
            let duration = ((last(interval) - interval.first) as u64).saturating_add(1);
            (index, Buffer { start, end, size: interval.size, duration, floor: 0 })
        })
        .collect();
    buffers.sort_by_key(|&(_, buffer)| buffer.start);
    buffers.into_iter().unzip()
}

pub fn section_count(buffers: &[Buffer]) -> usize {
    buffers.iter().map(|buffer| buffer.end).max().unwrap_or(0)
}

/// For each of `count` sections, the sum of the weights whose range holds it.
pub fn totals(count: usize, weights: impl Iterator<Item = (Range<usize>, u64)>) -> Vec<u64> {
    let mut changes = vec![0i128; count + 1];
    for (range, weight) in weights {
        changes[range.start] += i128::from(weight);
        changes[range.end] -= i128::from(weight);
    }
    let running = changes[..count].iter().scan(0, |sum, change| {
        *sum += change;
        Some(u64::try_from(*sum).unwrap_or(u64::MAX))
    });
    running.collect()
}

/// The most bytes alive in one section.
pub fn peak(buffers: &[Buffer]) -> u64 {
    let sizes = buffers.iter().map(|buffer| (buffer.sections(), buffer.size));
    totals(section_count(buffers), sizes).into_iter().max().unwrap_or(0)
}

/// Splits `members`, which are in order of start, into the groups that share no section.
pub fn groups<'a>(buffers: &[Buffer], members: &'a [usize]) -> impl Iterator<Item = &'a [usize]> {
    let mut reach = 0;
    members.chunk_by(move |&earlier, &later| {
        reach = buffers[earlier].end.max(reach);
        buffers[later].start < reach
    })
}
