//! The shared resources that NoC requests wait for. They hold times, and no data.

mod dram;
mod interface;
mod links;

pub(crate) use dram::DramQueues;
pub(crate) use interface::Interface;
pub(crate) use links::{LinkId, Links};

/// Takes a resource for `duration` from `time` or as soon after as it is free, and returns the start.
pub(crate) fn take(free_at: &mut u64, time: u64, duration: u64) -> u64 {
    let start = time.max(*free_at);
    *free_at = start + duration;
    start
}
