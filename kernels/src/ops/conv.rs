//! A causal convolution of each channel, then SiLU. An item is some channels of every row.

use crate::builder::{Builder, Scalar, Vector};
use crate::ops::common::limits;
use crate::ops::common::plane::Plane;
use crate::ops::common::runs::{NO_VERSION, Runs};
use crate::{Cost, Items, Kernel, Name, Operand, PromptStep, RESULT, Records, RowSet, Rows, Timing, X};

pub const TAPS: Name = Name("taps");
pub const BIASES: Name = Name("biases");
/// For each version and item, the last inputs, oldest first.
pub const STATE: Name = Name("state");

const MAX_TAPS: usize = 8;
/// Of an item: the first if each item then has a core to itself. Each row costs an item a read and a write.
const CHANNELS: [usize; 2] = [64, 128];
/// Of the rows that are in Dst at a time.
const RUN_VALUES: usize = 1024;
/// In a prompt (emulated).
const CLOCKS_PER_VALUE: f64 = 2.6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conv {
    pub channels: usize,
    pub taps: usize,
    pub biased: bool,
    pub cores: usize,
}

impl Conv {
    fn item_channels(&self) -> usize {
        CHANNELS[usize::from(self.channels > CHANNELS[0] * self.cores)]
    }

    fn item_count(&self) -> usize {
        self.channels.div_ceil(self.item_channels())
    }
}

impl Kernel for Conv {
    fn name(&self) -> String {
        "conv".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let Conv { channels, taps, biased, .. } = *self;
        let state = Records::new(4 * self.item_channels() * (taps - 1), Rows::Versions, self.item_count());
        let mut operands = vec![
            Operand::step(),
            RESULT.written(Records::plane(RowSet::All, channels)),
            X.read(Records::plane(RowSet::All, channels)),
            TAPS.read(Records { rows: Rows::Fixed(taps as u32), ..Records::vector(channels) }),
            STATE.updated(state).looked_up(),
        ];
        operands.extend(biased.then(|| BIASES.read(Records::vector(channels))));
        operands
    }

    fn items(&self) -> Items {
        Items::per_step(self.item_count())
    }

    fn limits(&self) -> Result<(), String> {
        let taps = self.taps;
        limits::require((2..=MAX_TAPS).contains(&taps), || format!("it has {taps} taps, not 2 to {MAX_TAPS}"))
    }

    fn cost(&self, timing: Timing) -> Cost {
        Cost::each_item(timing.one_pass() / 4.0 + timing.dram_wait)
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        CLOCKS_PER_VALUE * self.item_channels() as f64 * f64::from(step.rows * self.items().count.div_ceil(step.cores))
    }

    fn define(&self, b: &Builder) {
        define(b, *self);
    }
}

fn define<'b>(b: &'b Builder, kernel @ Conv { channels, taps, biased, .. }: Conv) {
    let own = kernel.item_channels();
    let (row_cells, row_bytes, run_rows) = (own / 32, 4 * own, RUN_VALUES / own);
    let [result, x, tap_plane] = [RESULT, X, TAPS].map(|operand| Plane { operand, width: channels });
    let (start, past) = (b.item() * own, taps - 1);
    let [weights, inputs, kept, out] =
        [taps + usize::from(biased), past + run_rows, past, run_rows].map(|rows| b.cells(row_cells * rows));
    let [weights_at, inputs_at, out_at] = [weights, inputs, out].map(|cells| b.scratch(cells.bytes()));
    let record = |version: Scalar<'b>| b.item() + version * kernel.item_count();

    (0..taps).for_each(|tap| tap_plane.read(b, tap, start, own, weights_at + (row_bytes * tap) as u32));
    if biased {
        Plane { operand: BIASES, width: channels }.read(b, 0u32, start, own, weights_at + (row_bytes * taps) as u32);
    }
    b.await_inputs();
    let runs = Runs {
        period: run_rows as u32,
        read_row: &|[row, index, _]| {
            x.read(b, row, start, own, index * row_bytes + (inputs_at + kept.bytes() as u32));
        },
        load: &|version, _| {
            b.when(version.equals(NO_VERSION), || {
                kept.fill(0.0);
                kept.flush(inputs_at);
            });
            b.when(version.differs(NO_VERSION), || b.read(STATE, record(version), 0u32, kept.bytes(), inputs_at));
            b.wait();
            weights.fetch(weights_at);
        },
        work: &|run, read_next| {
            inputs.fetch(inputs_at);
            kept.fetch(run.rows * row_bytes + inputs_at);
            kept.flush(inputs_at);
            b.when(run.kept_in.differs(NO_VERSION), || {
                b.write(STATE, record(run.kept_in), 0u32, kept.bytes(), inputs_at)
            });
            read_next();
            let convolved = |index: usize| {
                let term = |tap| (inputs.at(row_cells * tap + index), weights.at(row_cells * tap + index % row_cells));
                let bias = biased.then(|| weights.at(row_cells * taps + index % row_cells));
                (0..taps).map(term).fold(bias, |sum, (input, weight)| input.times_onto(weight, sum)).expect("a tap")
            };
            for row in 0..run_rows {
                b.when(run.rows.at_least(row + 1), || {
                    for pair in (0..row_cells).step_by(2).map(|first| [0, 1].map(|at| row_cells * row + first + at)) {
                        let values = Vector::silus(pair.map(convolved));
                        pair.into_iter().zip(values).for_each(|(index, value)| out.at(index).set(value));
                    }
                });
            }
            b.wait();
            out.flush(out_at);
            b.errand(|| {
                b.each(run.rows, |index| result.write(b, run.first_row + index, start, own, index * row_bytes + out_at))
            });
        },
    };
    runs.define(b);
}
