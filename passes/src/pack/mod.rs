//! The memory planner's core: offsets for buffers whose lifetimes are known.
//!
//! Greedy placement goes first. Where it misses the target, an exact search takes over, on short windows of the
//! timeline and then on the whole. Budgets count units of work, never seconds, so the same input always gives the same offsets.

mod greedy;
mod search;
mod timeline;
mod windows;

use timeline::Buffer;

/// A buffer that lives from time `first` to time `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    pub first: usize,
    pub last: usize,
    pub size: u64,
}

/// Where each buffer goes. Buffers that live at the same time never share a byte.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packing {
    /// One per interval. Each is a sum of sizes, so sizes that are aligned give aligned offsets.
    pub offsets: Vec<u64>,
    /// The end of the highest buffer. It is `u64::MAX`, and the offsets mean nothing, if that overflows.
    pub height: u64,
    /// The most bytes alive at one time; no packing is lower.
    pub lower_bound: u64,
}

/// The work for each way of cutting the timeline, when the search would only save some bytes.
const QUICK_WORK: u64 = 40_000_000;
/// The work for the last try at a capacity, where a miss means a refusal.
const THOROUGH_WORK: u64 = 2_000_000_000;
/// Buffers per window, in the order tried. The last leaves the timeline whole.
const WINDOWS: [usize; 4] = [40, 16, 100, usize::MAX];

/// Places the buffers as low as a bounded effort allows.
///
/// Without a capacity the target is the lower bound, and the effort is a fraction of a second. With one, the first
/// packing that fits is returned, and the search may take seconds before it gives up; the caller compares `height`.
pub fn pack(intervals: &[Interval], capacity: Option<u64>) -> Packing {
    let (indices, buffers) = timeline::buffers(intervals);
    let lower_bound = timeline::peak(&buffers);
    let target = capacity.unwrap_or(lower_bound);
    let mut best = greedy::best(&buffers, target);
    if lower_bound <= target && height(&buffers, &best) <= search::MAX_HEIGHT {
        for window in WINDOWS {
            let to_beat = height(&buffers, &best);
            if to_beat > target {
                best = windows::improve(&buffers, window, target, to_beat, QUICK_WORK).unwrap_or(best);
            }
        }
        if capacity.is_some() && height(&buffers, &best) > target {
            best = search::fit(&buffers, target, THOROUGH_WORK).offsets.unwrap_or(best);
        }
    }
    let mut offsets = vec![0; intervals.len()];
    indices.iter().zip(&best).for_each(|(&index, &offset)| offsets[index] = offset);
    Packing { offsets, height: height(&buffers, &best), lower_bound }
}

fn height(buffers: &[Buffer], offsets: &[u64]) -> u64 {
    buffers.iter().zip(offsets).map(|(buffer, offset)| offset.saturating_add(buffer.size)).max().unwrap_or(0)
}
