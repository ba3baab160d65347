//! A causal convolution of each channel, then SiLU. An item is 256 channels of every row.

use vttc_plan::tile::TILE_COLUMNS;

use crate::builder::{Builder, Vector};
use crate::ops::common::limits;
use crate::ops::common::plane::Plane;
use crate::ops::common::recurrence::Recurrence;
use crate::{Items, Kernel, Name, Operand, RESULT, Records, RowSet, Rows, X};

pub const TAPS: Name = Name("taps");
/// For each version and item, the last inputs, oldest first.
pub const STATE: Name = Name("state");

const MAX_TAPS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conv {
    pub channels: usize,
    pub taps: usize,
}

impl Kernel for Conv {
    fn name(&self) -> String {
        "conv".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let Conv { channels, taps } = *self;
        let state = Records::new(4 * TILE_COLUMNS * (taps - 1), Rows::Versions, channels.div_ceil(TILE_COLUMNS));
        vec![
            Operand::step(),
            RESULT.written(Records::plane(RowSet::All, channels)),
            X.read(Records::plane(RowSet::All, channels)),
            TAPS.read(Records { rows: Rows::Fixed(taps as u32), ..Records::vector(channels) }),
            STATE.updated(state).looked_up(),
        ]
    }

    fn items(&self) -> Items {
        Items::per_step(self.channels.div_ceil(TILE_COLUMNS))
    }

    fn limits(&self) -> Result<(), String> {
        let taps = self.taps;
        limits::require((2..=MAX_TAPS).contains(&taps), || format!("it has {taps} taps, not 2 to {MAX_TAPS}"))
    }

    fn define(&self, b: &Builder) {
        define(b, self.channels, self.taps);
    }
}

fn define(b: &Builder, channels: usize, taps: usize) {
    let [result, x, tap_plane] = [RESULT, X, TAPS].map(|operand| Plane { operand, width: channels });
    let start = b.item() * TILE_COLUMNS;
    let (weights, inputs, out) = (b.cells(8 * taps), b.cells(8 * taps), b.cells(8));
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
        read: &|version| b.read(STATE, version * x.records() + b.item(), 0u32, past_bytes, inputs_at),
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
        write: &|version| b.write(STATE, version * x.records() + b.item(), 0u32, past_bytes, inputs_at),
    };
    recurrence.define(b);
}
