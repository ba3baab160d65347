//! The limits that several kernels have. Equal words let the scheduler report a broken one once.

use vttc_plan::lane::Attend;

pub fn head_size(size: usize) -> Result<(), String> {
    let most = Attend::MAX_HEAD;
    require(size.is_multiple_of(32) && size <= most, || {
        format!("its head size {size} is not a multiple of 32 up to {most}")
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
