//! The bound of an elementwise expression, carried through its primitives.

use super::{SIGMOID, gamma};
use crate::elementwise::Binary;
use crate::reference::elementwise::Number;

/// 2^-123. A device's sigmoid stops falling at e^-86, which is below this.
const LEAST_SIGMOID: f32 = f32::MIN_POSITIVE * 8.0;

/// The reference's value, and how far from it a device's may lie.
#[derive(Clone, Copy)]
pub(super) struct Uncertain {
    value: f32,
    pub error: f32,
}

impl From<f32> for Uncertain {
    fn from(value: f32) -> Uncertain {
        Uncertain { value, error: 0.0 }
    }
}

impl Number for Uncertain {
    fn binary(op: Binary, left: Uncertain, right: Uncertain) -> Uncertain {
        let value = f32::binary(op, left.value, right.value);
        let rounded = |carried: f32| carried + gamma(2) * (value.abs() + carried);
        let error = match op {
            Binary::Add => rounded(left.error + right.error),
            Binary::Mul => rounded(left.error * (right.value.abs() + right.error) + right.error * left.value.abs()),
            Binary::Min | Binary::Max => left.error.max(right.error),
        };
        Uncertain { value, error }
    }

    fn sigmoid(self) -> Uncertain {
        let value = self.value.sigmoid();
        // The slope of sigmoid is s(x)·s(-x), so near x it is at most the product of each factor's largest value.
        let carried = self.error * (self.value + self.error).sigmoid() * (self.error - self.value).sigmoid();
        Uncertain { value, error: carried + gamma(SIGMOID) * (value + carried) + LEAST_SIGMOID }
    }
}
