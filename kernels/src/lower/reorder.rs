//! Fills the clock that the SFPU would wait for a multiplication or an addition with an op from a little later on.

use vttc_plan::lane::VectorOp;

use super::expand::Item;

/// How far ahead to look. It spans one exponential, so that the next can run beside it.
const WINDOW: usize = 48;

fn is_slow(item: &Item) -> bool {
    use VectorOp::*;
    matches!(item, Item::Vector { op: Add | Sub | Mul | ExactMulAdd | FusedMulAdd, .. })
}

fn feeds(earlier: &Item, later: &Item) -> bool {
    earlier.writes().iter().any(|written| later.reads().contains(written))
}

pub fn must_precede(earlier: &Item, later: &Item) -> bool {
    feeds(earlier, later)
        || feeds(later, earlier)
        || earlier.writes().iter().any(|written| later.writes().contains(written))
}

pub fn hide_latency(items: &mut [Item]) {
    for next in 1..items.len() {
        let (last, rest) = (&items[next - 1], &items[next..]);
        if !is_slow(last) || !feeds(last, &rest[0]) {
            continue;
        }
        let reach = rest.iter().take(WINDOW).take_while(|item| matches!(item, Item::Vector { .. })).count();
        let is_free = |&index: &usize| {
            !feeds(last, &rest[index]) && !rest[..index].iter().any(|other| must_precede(other, &rest[index]))
        };
        if let Some(index) = (1..reach).find(is_free) {
            items[next..=next + index].rotate_right(1);
        }
    }
}
