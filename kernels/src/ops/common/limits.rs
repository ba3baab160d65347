//! The limits that several kernels have. Equal words let the scheduler report a broken one once.

use vttc_ir::Slice;
use vttc_plan::lane::Attend;

/// As many values as Dst holds beside their angles and their norm's weights.
const MAX_WIDE_HEAD: usize = 512;

pub fn head_size(size: usize) -> Result<(), String> {
    head_size_up_to(size, Attend::MAX_HEAD)
}

/// For the kernels that take a long head in pieces.
pub fn wide_head_size(size: usize) -> Result<(), String> {
    head_size_up_to(size, MAX_WIDE_HEAD)
}

fn head_size_up_to(size: usize, most: usize) -> Result<(), String> {
    require(size.is_multiple_of(32) && size <= most, || {
        format!("its head size {size} is not a multiple of 32 up to {most}")
    })
}

pub fn slice(Slice { start, stride, .. }: Slice) -> Result<(), String> {
    require((start | stride).is_multiple_of(32), || {
        format!("it takes a slice from {start} of each {stride} values; both must be multiples of 32")
    })
}

pub fn whole_vectors(width: usize) -> Result<(), String> {
    require(width.is_multiple_of(32), || format!("its width {width} is not a multiple of 32"))
}

pub fn at_most(count: usize, what: &str, limit: usize) -> Result<(), String> {
    require(count <= limit, || format!("it has {count} {what}; the limit is {limit}"))
}

pub fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem()) }
}
