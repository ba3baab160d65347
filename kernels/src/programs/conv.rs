//! A causal convolution of each channel, then SiLU. An item is 256 channels of every row.
//!
//! Operands: the step, the result, x, the taps, and the state: for each copy and item, the last inputs, oldest first.

use vttc_plan::tile::TILE_COLUMNS;

use super::plane::Plane;
use super::recurrence::Recurrence;
use crate::builder::{Builder, Vector};

const STATE: u8 = 4;

pub fn record(b: &Builder, channels: usize, taps: usize) {
    let [result, x, tap_plane] = [1, 2, 3].map(|operand| Plane { operand, width: channels });
    let start = b.item() * TILE_COLUMNS;
    let (weights, inputs, out) = (b.slots(8 * taps), b.slots(8 * taps), b.slots(8));
    let (weights_at, inputs_at, out_at) = (b.scratch(1024 * taps), b.scratch(1024 * taps), b.scratch(1024));
    let (past, past_bytes) = (8 * (taps - 1), 1024 * (taps - 1));

    (0..taps).for_each(|tap| tap_plane.read(b, tap, start, TILE_COLUMNS, weights_at + 1024 * tap as u32));
    b.await_inputs();
    b.wait();
    weights.fetch(weights_at);
    let recurrence = Recurrence {
        clear: &|| {
            inputs.part(0, past).fill(0.0);
            inputs.part(0, past).flush(inputs_at);
        },
        read: &|copy| b.read(STATE, copy * x.records() + b.item(), 0u32, past_bytes, inputs_at),
        advance: &|row| {
            x.read(b, row, start, TILE_COLUMNS, inputs_at + past_bytes as u32);
            b.wait();
            inputs.fetch(inputs_at);
            let convolved = |index: usize| {
                let terms = (0..taps).map(|tap| (inputs.at(8 * tap + index), weights.at(8 * tap + index)));
                terms.fold(None, |sum, (input, weight)| input.times_onto(weight, sum)).expect("a tap")
            };
            for pair in [0, 2, 4, 6].map(|first| [first, first + 1]) {
                pair.into_iter()
                    .zip(Vector::silus(pair.map(convolved)))
                    .for_each(|(index, value)| out.at(index).set(value));
            }
            inputs.part(8, past).flush(inputs_at);
            out.flush(out_at);
            result.write(b, row, start, TILE_COLUMNS, out_at);
        },
        write: &|copy| b.write(STATE, copy * x.records() + b.item(), 0u32, past_bytes, inputs_at),
    };
    recurrence.record(b);
}
