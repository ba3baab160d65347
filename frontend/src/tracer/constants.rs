//! Small tensors that a tracer reads for itself, makes, or knows by another name.

use vttc_ir::{ValueId, blocks};

use super::{ROPE_DIVISORS, Tracer};
use crate::checkpoint::Tensor;

/// The RoPE divisors that take the place of the traced ones if the context is no longer than this.
pub struct ShortDivisors {
    pub context: usize,
    pub tensor: Tensor,
}

impl Tracer<'_> {
    /// A tensor that is used, but is no weight of the graph.
    fn consume(&self, name: String, rows: usize, columns: usize) -> Option<Tensor> {
        let tensor = self.tensor(&name, rows, columns);
        self.record.borrow_mut().weights.insert(name, None);
        tensor
    }

    /// The numbers of a vector of this block.
    fn numbers(&self, name: &str, length: usize) -> Option<Vec<f32>> {
        let name = self.scoped(name);
        let tensor = self.consume(name.clone(), 1, length)?;
        let mut values = vec![f32::NAN; length];
        if tensor.encoding.is_dense() {
            blocks::decode_row(tensor.encoding, &self.buffers[tensor.buffer][tensor.bytes], &mut values);
        }
        if values.iter().all(|value| value.is_finite()) {
            return Some(values);
        }
        self.refuse(format!("tensor `{name}` must hold finite numbers in F32, F16 or BF16"));
        None
    }

    /// A vector that no file holds. A name stands for the same values each time.
    fn computed(&self, name: String, values: &[f32]) -> Option<ValueId> {
        if !self.record.borrow().parts.contains_key(&name) {
            let record = &mut *self.record.borrow_mut();
            let (tensor, buffer) = Tensor::computed(&name, values, self.buffers.len() + record.computed.len());
            record.parts.insert(name.clone(), tensor);
            record.computed.push(buffer);
        }
        self.weight(name, 1, values.len())
    }

    /// The one number of a tensor of this block, for an expression to hold.
    pub fn scalar(&self, name: &str) -> Option<f32> {
        Some(self.numbers(name, 1)?[0])
    }

    /// A matrix of this block as a vector, row after row.
    pub(super) fn flattened(&self, name: &str, rows: usize, columns: usize) -> Option<ValueId> {
        let name = self.scoped(name);
        let Some(matrix) = self.tensor(&name, rows, columns) else {
            self.record.borrow_mut().weights.insert(name, None);
            return None;
        };
        self.record.borrow_mut().parts.insert(name.clone(), Tensor { shape: vec![rows * columns], ..matrix });
        self.weight(name, 1, rows * columns)
    }

    pub(super) fn ones(&self, length: usize) -> Option<ValueId> {
        self.computed(format!("ones_{length}"), &vec![1.0; length])
    }

    pub(super) fn scaled_vector(&self, name: &str, length: usize, factor: f32) -> Option<ValueId> {
        let values: Vec<f32> = self.numbers(name, length)?.iter().map(|value| value * factor).collect();
        self.computed(self.scoped(&format!("{name}_scaled")), &values)
    }

    /// LongRoPE has one set of divisors for contexts up to `short_context`, and one for longer ones.
    pub fn choose_divisors_later(&self, pairs: usize, short_context: usize) {
        let [long, short] = ["long", "short"].map(|kind| self.consume(format!("rope_factors_{kind}.weight"), 1, pairs));
        let Some((long, short)) = long.zip(short) else { return };
        if long.encoding != short.encoding {
            self.refuse("the tensors `rope_factors_long.weight` and `rope_factors_short.weight` differ in type".into());
        }
        let record = &mut *self.record.borrow_mut();
        record.parts.insert(ROPE_DIVISORS.into(), long);
        record.short_divisors = Some(ShortDivisors { context: short_context, tensor: short });
    }
}
