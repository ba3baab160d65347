//! First fit, in a few orders. The cost grows with the pairs of buffers that meet, not with all pairs.

use std::cmp::Reverse;

use super::height;
use super::timeline::{Buffer, section_count};

/// Buffers with a greater key are placed first.
type Order = fn(&Buffer) -> (u64, u64);

const LARGEST: Order = |buffer| (buffer.size, buffer.duration);
pub const LONGEST: Order = |buffer| (buffer.duration, buffer.size);
const GREATEST_AREA: Order = |buffer| (buffer.size.saturating_mul(buffer.duration), buffer.size);

/// The offsets of the first order that reaches the target, or else of the lowest.
pub fn best(buffers: &[Buffer], target: u64) -> Vec<u64> {
    let mut best = first_fit(buffers, LARGEST);
    for order in [LONGEST, GREATEST_AREA] {
        if height(buffers, &best) > target {
            best = std::cmp::min_by_key(best, first_fit(buffers, order), |offsets| height(buffers, offsets));
        }
    }
    best
}

pub fn first_fit(buffers: &[Buffer], order: Order) -> Vec<u64> {
    let mut offsets = vec![0; buffers.len()];
    // Buffers that are always alive lose nothing by lying at the bottom, and need no list of neighbours there.
    let always = 0..section_count(buffers);
    let (permanent, mut passing): (Vec<_>, Vec<_>) =
        (0..buffers.len()).partition(|&index| buffers[index].sections() == always);
    let mut base = 0u64;
    for index in permanent {
        offsets[index] = base;
        base = base.saturating_add(buffers[index].size);
    }

    let key = |index: usize| (Reverse(order(&buffers[index])), index);
    let mut placed_before = vec![Vec::new(); buffers.len()];
    for (position, &one) in passing.iter().enumerate() {
        for &other in passing[position + 1..].iter().take_while(|&&other| buffers[other].meets(&buffers[one])) {
            let (first, second) = if key(one) < key(other) { (one, other) } else { (other, one) };
            placed_before[second].push(first);
        }
    }
    passing.sort_unstable_by_key(|&index| key(index));
    for index in passing {
        let neighbours = &mut placed_before[index];
        neighbours.sort_unstable_by_key(|&other| offsets[other]);
        let mut offset = base;
        for &other in neighbours.iter() {
            if offsets[other] >= offset.saturating_add(buffers[index].size) {
                break;
            }
            offset = offset.max(offsets[other].saturating_add(buffers[other].size));
        }
        offsets[index] = offset;
    }
    offsets
}
