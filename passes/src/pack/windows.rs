//! Makes a long timeline cheap to search. It is cut where few buffers are alive, such as between layers, and the
//! buffers that cross a cut are fixed at the bottom. The windows between cuts are then independent, and equal windows
//! are solved once.

use std::collections::BTreeMap;

use super::timeline::{self, Buffer};
use super::{greedy, height, search};

/// How often the gap between the target and the height to beat is halved for a window that misses the target.
const BISECTIONS: usize = 6;
/// The work that each new window brings with it, per buffer: enough for an easy one, so that any length can be covered.
const STEPS_PER_BUFFER: u64 = 4_000;

/// Offsets lower than `to_beat` and as near to `target` as the work allows, from windows of about `window` buffers.
pub fn improve(buffers: &[Buffer], window: usize, mut target: u64, to_beat: u64, mut work: u64) -> Option<Vec<u64>> {
    let cuts = cuts(buffers, window);
    if cuts.is_empty() && window != usize::MAX {
        return None;
    }
    let crosses = |buffer: &Buffer| {
        cuts.get(cuts.partition_point(|&cut| cut <= buffer.start)).is_some_and(|&cut| cut < buffer.end)
    };
    let (crossing, inner): (Vec<_>, Vec<_>) = (0..buffers.len()).partition(|&index| crosses(&buffers[index]));

    let mut offsets = vec![0; buffers.len()];
    let mut floors = vec![0; timeline::section_count(buffers)];
    let fixed: Vec<Buffer> = crossing.iter().map(|&index| buffers[index]).collect();
    for (&index, offset) in crossing.iter().zip(greedy::first_fit(&fixed, greedy::LONGEST)) {
        offsets[index] = offset;
        let top = Some(offset.saturating_add(buffers[index].size)).filter(|&top| top < to_beat)?;
        floors[buffers[index].sections()].iter_mut().for_each(|floor| *floor = top.max(*floor));
        target = target.max(top);
    }

    let mut solved: BTreeMap<Vec<Buffer>, Vec<u64>> = BTreeMap::new();
    for group in timeline::groups(buffers, &inner) {
        let origin = buffers[group[0]].start;
        let shifted = group.iter().map(|&index| buffers[index]).map(|buffer| Buffer {
            start: buffer.start - origin,
            end: buffer.end - origin,
            floor: floors[buffer.sections()].iter().copied().max().unwrap_or(0),
            ..buffer
        });
        let shifted: Vec<Buffer> = shifted.collect();
        if !solved.contains_key(&shifted) {
            work += STEPS_PER_BUFFER * group.len() as u64;
            let found = lowest(&shifted, target, to_beat, &mut work)?;
            // No later window gains by going below this one.
            target = target.max(height(&shifted, &found));
            solved.insert(shifted.clone(), found);
        }
        group.iter().zip(&solved[&shifted]).for_each(|(&index, &offset)| offsets[index] = offset);
    }
    Some(offsets)
}

/// Sections before which to cut: after each `window` buffers, the least crossed among the starts of as many more.
fn cuts(buffers: &[Buffer], window: usize) -> Vec<usize> {
    let crossed = |weight: fn(&Buffer) -> u64| {
        let weights = buffers.iter().map(|buffer| (buffer.start + 1..buffer.end, weight(buffer)));
        timeline::totals(timeline::section_count(buffers), weights)
    };
    let (counts, bytes) = (crossed(|_| 1), crossed(|buffer| buffer.size));
    let (mut cuts, mut rest) = (Vec::new(), buffers);
    while let Some(candidates) = rest.get(window..window.saturating_mul(2)) {
        let later = candidates.iter().map(|buffer| buffer.start).filter(|&start| start > rest[0].start);
        match later.min_by_key(|&start| (counts[start], bytes[start])) {
            Some(cut) => {
                cuts.push(cut);
                rest = &rest[rest.partition_point(|buffer| buffer.start < cut)..];
            }
            None => rest = &rest[window..],
        }
    }
    cuts
}

/// Tries the target, and then bisects towards it.
fn lowest(buffers: &[Buffer], target: u64, mut to_beat: u64, work: &mut u64) -> Option<Vec<u64>> {
    let (mut best, mut missed, mut capacity) = (None, target, target);
    for _ in 0..=BISECTIONS {
        let attempt = search::fit(buffers, capacity, *work / 4);
        *work = work.saturating_sub(attempt.work);
        match attempt.offsets {
            Some(offsets) => (to_beat, best) = (height(buffers, &offsets), Some(offsets)),
            None => missed = capacity,
        }
        if to_beat <= missed + 1 {
            break;
        }
        capacity = missed.midpoint(to_beat);
    }
    best
}
