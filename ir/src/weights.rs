//! Where the numbers of a graph's weights come from.

use std::ops::Range;

pub trait Weights: Sync {
    /// Writes `rows` of the tensor `name` to `out` as f32, one after the other. A vector is one row.
    fn decode_rows(&self, name: &str, rows: Range<usize>, out: &mut [f32]);
}
