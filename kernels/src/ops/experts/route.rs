//! Chooses and weighs a row's experts. An item is a row.
//!
//! The SFPU makes a *key* of each score: a word that ranks as the score does. The RISC-V then holds a tournament of the
//! keys, in which each entry of a level is the greatest of eight below it.

use vttc_ir::{Routing, Scoring};
use vttc_plan::experts::{MAX_CHOSEN, MAX_EXPERTS, ROUTER, ROUTES_IN_RECORD};
use vttc_plan::tile::TILE_COLUMNS;

use super::{BIASES, Layer};
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};
use crate::ops::common::limits;
use crate::ops::common::plane::{self, Plane};
use crate::{Cost, Items, Kernel, Name, Operand, RESULT, Records, Timing, X};

/// What each expert's weight is multiplied by.
pub const SCALES: Name = Name("scales");

const RIVALS: usize = 8;
/// Below every key.
const BEATEN: i32 = i32::MIN;
/// The score of an expert that is not there.
const ABSENT: f32 = -1e30;
/// Of the tournament's loops (fitted to the emulator).
const CLOCKS_PER_EXPERT: f64 = 5.0;
const CLOCKS_PER_CHOICE: f64 = 250.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    pub layer: Layer,
    pub routing: Routing,
}

impl Kernel for Router {
    fn name(&self) -> String {
        ROUTER.into()
    }

    fn operands(&self) -> Vec<Operand> {
        let scores = Records::plane(self.layer.row_set, self.experts());
        let mut operands = vec![Operand::step(), RESULT.written(self.layer.routes()), X.read(scores)];
        operands.extend(self.routing.biased.then(|| BIASES.read(Records::vector(self.experts()))));
        operands.extend(self.routing.scaled.then(|| SCALES.read(Records::vector(self.experts()))));
        operands
    }

    fn items(&self) -> Items {
        Items::per_row(self.layer.row_set, 1)
    }

    fn limits(&self) -> Result<(), String> {
        limits::at_most(self.experts(), "experts", MAX_EXPERTS as usize)?;
        limits::at_most(self.routing.chosen, "experts for each token", MAX_CHOSEN as usize)
    }

    fn cost(&self, timing: Timing) -> Cost {
        let loops = CLOCKS_PER_EXPERT * self.experts() as f64 + CLOCKS_PER_CHOICE * self.routing.chosen as f64;
        Cost::each_item(timing.one_pass() + loops)
    }

    fn define(&self, b: &Builder) {
        let (Routing { chosen, biased, scaled, .. }, mixture) = (self.routing, self.layer.mixture);
        let biases_at = biased.then(|| self.read(b, BIASES, 0u32.scalar(b)));
        let scales_at = scaled.then(|| self.read(b, SCALES, 0u32.scalar(b)));
        b.await_inputs();
        let scores_at = self.read(b, X, b.item());
        b.wait();
        let [probabilities_at, keys_at] = self.weigh_all(b, scores_at, biases_at);

        let (weights, scales) = (b.cells(2), b.cells(2));
        let [indices_at, weights_at, own_scales_at] = [(); 3].map(|()| b.scratch(weights.bytes()));
        weights.fill(0.0);
        weights.flush(weights_at);
        let tournament = Tournament::new(b, keys_at, self.experts());
        b.each(chosen, |choice| {
            let (place, expert) = (choice * 4u32, tournament.take_winner());
            b.store(place + indices_at, expert);
            b.store(place + weights_at, b.load(expert * 4u32 + probabilities_at));
            scales_at.inspect(|&all| b.store(place + own_scales_at, b.load(expert * 4u32 + all)));
        });
        weights.fetch_rows(weights_at, chosen.div_ceil(16));
        scales_at.inspect(|_| scales.fetch_rows(own_scales_at, chosen.div_ceil(16)));
        let factor = match self.routing.normalised {
            true => sum(weights).max(Routing::LEAST_SUM).reciprocal() * self.routing.scale,
            false => b.constant(self.routing.scale),
        };
        for (weight, scale) in weights.iter().zip(scales.iter()) {
            weight.set(if scaled { weight * factor * scale } else { weight * factor });
        }
        weights.flush(weights_at);

        let (record, place) = b.item().split(ROUTES_IN_RECORD);
        let (offset, half) = (place * mixture.route_bytes(), mixture.weights_offset());
        b.write(RESULT, record, offset, half, indices_at);
        b.write(RESULT, record, offset + half, half, weights_at);
        b.wait();
    }
}

fn sum(cells: Cells<'_>) -> Vector<'_> {
    cells.iter().reduce(|a, b| a + b).expect("there are cells").column_sum().row_sum()
}

impl Router {
    fn experts(&self) -> usize {
        self.layer.mixture.experts as usize
    }

    /// Starts reading a value for each expert, and returns where to.
    fn read<'b>(&self, b: &'b Builder, operand: Name, row: Scalar<'b>) -> u32 {
        let plane = Plane { operand, width: self.experts() };
        let at = b.scratch(1024 * plane.records());
        (0..plane.records())
            .for_each(|run| plane.read(b, row, run * TILE_COLUMNS, TILE_COLUMNS, at + 1024 * run as u32));
        at
    }

    /// Returns where each expert's probability and key then are.
    fn weigh_all(&self, b: &Builder, scores_at: u32, biases_at: Option<u32>) -> [u32; 2] {
        let count = plane::cells_for(self.experts());
        let (keys, probabilities, biases) = (b.cells(count), b.cells(count), b.cells(count));
        keys.fetch(scores_at);
        biases_at.inspect(|&at| biases.fetch(at));
        for index in (count - 2..count).filter(|_| !self.experts().is_multiple_of(64)) {
            let expert = b.word_index().int_add((index / 2 * 64 + index % 2) as u32);
            keys.at(index).set(b.constant(self.experts() as u32).greater(expert).select(keys.at(index), ABSENT));
        }
        let is_softmax = self.routing.scoring == Scoring::Softmax;
        let highest =
            is_softmax.then(|| keys.iter().reduce(Vector::max).expect("there are experts").column_max().row_max());
        for first in (0..count).step_by(2) {
            let scores = [keys.at(first), keys.at(first + 1)];
            let pair = match highest {
                Some(highest) => scores.map(|score| score - highest).map(Vector::exp),
                None => Vector::sigmoids(scores),
            };
            (0..2).for_each(|parity| probabilities.at(first + parity).set(pair[parity]));
        }
        if is_softmax {
            let inverse = sum(probabilities).reciprocal();
            probabilities.iter().for_each(|power| power.set(power * inverse));
        }
        for (index, key) in keys.iter().enumerate() {
            // Adding zero makes one number of -0 and 0.
            let number = if self.routing.biased { probabilities.at(index) + biases.at(index) } else { key + 0.0 };
            let number = number.max(f32::MIN);
            key.set(number ^ (number.shift_right_signed(31) >> 1));
        }
        [probabilities, keys].map(|cells| {
            let at = b.scratch(cells.bytes());
            cells.flush(at);
            at
        })
    }
}

struct Tournament<'b> {
    b: &'b Builder,
    /// Their addresses, from the keys' to that of the single winner.
    levels: Vec<u32>,
}

impl<'b> Tournament<'b> {
    /// The keys have room up to a multiple of eight.
    fn new(b: &'b Builder, keys_at: u32, mut count: usize) -> Tournament<'b> {
        let mut tournament = Tournament { b, levels: vec![keys_at] };
        while count > 1 {
            let below = tournament.levels[tournament.levels.len() - 1];
            (count..count.next_multiple_of(RIVALS)).for_each(|unused| b.store(below + 4 * unused as u32, BEATEN));
            count = count.div_ceil(RIVALS);
            tournament.levels.push(b.scratch(4 * count.next_multiple_of(RIVALS)));
            b.each(count, |entry| tournament.play(tournament.levels.len() - 1, entry));
        }
        tournament
    }

    /// Sets an entry of a level.
    fn play(&self, level: usize, entry: Scalar<'b>) {
        let first = entry * (4 * RIVALS) + self.levels[level - 1];
        let rivals: [Scalar; RIVALS] = std::array::from_fn(|rival| self.b.load(first + 4 * rival));
        self.b.store(
            entry * 4u32 + self.levels[level],
            rivals.into_iter().reduce(Scalar::max).expect("there are rivals"),
        );
    }

    /// The first expert with the greatest key, which then drops out.
    fn take_winner(&self) -> Scalar<'b> {
        let (b, (&top, lower)) = (self.b, self.levels.split_last().expect("the keys are a level"));
        let best = b.load(top);
        let winner = lower.iter().rev().fold(0u32.scalar(b), |entry, &level| {
            let at = b.variable(entry * (4 * RIVALS) + (level - 4));
            b.repeat(|| {
                at.increase(4u32);
                b.load(at).differs(best)
            });
            (at - level) / 4u32
        });
        b.store(winner * 4u32 + self.levels[0], BEATEN);
        (1..self.levels.len()).for_each(|level| self.play(level, winner / RIVALS.pow(level as u32)));
        winner
    }
}
