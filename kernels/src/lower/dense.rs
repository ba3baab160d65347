//! The inner loop of a [dense product](crate::ops::dense) in a wide step. It takes two rows and two outputs at a time, so that a
//! product needs only one load, and it fetches the next two rows meanwhile.

use vttc_isa::Condition;
use vttc_isa::configuration::CLEAR_COUNTER;
use vttc_isa::tensix::*;

use super::Word;
use super::core::{Core, T0, T1};
use super::registers::BITS;
use super::units::Setting;
use super::vectors::{multiplication, sum};
use crate::layout::GROUP_ROWS;

/// Of Dst, for 256 values.
const RUN_ROWS: u32 = 16;
const VECTORS: u32 = RUN_ROWS / 2;
/// Address modes.
const NEXT_VECTOR: u32 = 4;
const FIRST_VECTOR: u32 = 5;

/// Adds the products of 256 columns to the sums of some rows. The fields are rows of Dst.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub weights: [u32; GROUP_ROWS],
    /// Room for four rows' values.
    pub values: u32,
    /// A vector for each output of each row.
    pub sums: u32,
    pub most_rows: u32,
}

impl Run {
    pub fn lower(self, core: &mut Core, [values_at, rows]: [Word; 2]) {
        core.set_mode(NEXT_VECTOR, 0, 2);
        core.set_mode(FIRST_VECTOR, 0, CLEAR_COUNTER);
        core.land_stores();
        core.settle(SFPU | PACKER);
        core.scatter(Setting::Address(values_at, 0), [(0, 2 * RUN_ROWS, self.values)].into_iter());
        let (done, values) = (core.asm.label(), |row: u32| self.values + row % 4 * RUN_ROWS);
        for row in (0..self.most_rows).step_by(2) {
            core.busy |= UNPACKERS;
            core.settle(UNPACKERS | SFPU);
            core.fetch_beside((row + 2) % self.most_rows * RUN_ROWS, 2 * RUN_ROWS, values(row + 2));
            for (output, weights) in (0..).step_by(2).zip(self.weights.as_chunks().0) {
                let sums = [[0, 0], [0, 1], [1, 0], [1, 1]]
                    .map(|[down, across]| self.sums + 2 * ((row + down) * GROUP_ROWS as u32 + output + across));
                two_by_two(core, *weights, [row, row + 1].map(values), sums);
            }
            let (rows, taken) = (core.in_register(rows, T0), core.in_register(Word::Known(row + 2), T1));
            core.asm.branch(Condition::AtLeast, taken, rows, done);
        }
        core.asm.place(done);
        core.end_fetches_beside();
    }
}

/// The sums are in the first four registers. No instruction needs the result of the one before it.
fn two_by_two(core: &mut Core, weights: [u32; 2], values: [u32; 2], sums: [u32; 4]) {
    let [first_weight, second_weight, value, spare] = [4, 5, 6, 7];
    let one_vector = [
        SFPLOAD.with([first_weight, BITS, weights[0]]),
        SFPLOAD.with([second_weight, BITS, weights[1]]),
        SFPLOAD.with([value, BITS, values[0]]),
        multiplication(spare, first_weight, value),
        multiplication(value, second_weight, value),
        sum(0, spare, 0),
        SFPLOAD_AND_STEP.with([spare, BITS, NEXT_VECTOR, values[1]]),
        sum(1, value, 1),
        multiplication(first_weight, first_weight, spare),
        multiplication(second_weight, second_weight, spare),
        sum(2, first_weight, 2),
        sum(3, second_weight, 3),
    ];
    (0..).zip(sums).for_each(|(register, row)| core.sfpu(SFPLOAD.with([register, BITS, row])));
    core.asm.tensix(REPLAY.with([one_vector.len() as u32, 3]));
    one_vector.into_iter().for_each(|instruction| core.sfpu(instruction));
    (1..VECTORS).for_each(|_| core.asm.tensix(REPLAY.with([one_vector.len() as u32, 0])));
    for (register, row) in (0..).zip(sums) {
        let mode = if register == 3 { FIRST_VECTOR } else { 0 };
        core.sfpu(SFPSTORE_AND_STEP.with([register, BITS, mode, row - RUN_ROWS]));
    }
}
