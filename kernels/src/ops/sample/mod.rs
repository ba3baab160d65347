//! Picks each sampled row's token, in two kernels.
//!
//! In [`Survey`], an item is one chunk of one row's logits, of which it finds the largest, that one's token, and the
//! chunk's total weight. In [`Choose`], an item is a row: it joins the chunks and fills in the row's event.
//!
//! That is all for a greedy row. For any other, [`Survey`] goes on to turn logits into *scores* by the biases,
//! the penalties and the mask, and to fill in a few [`Table`]s with a word for each *block* of 256 tokens. With those, [`Choose`] reads only the blocks
//! that matter.

mod choose;
mod draw;
mod ranking;
mod scores;
mod survey;

use std::mem::offset_of;

use vttc_plan::mailbox::{Request, Row, Sampling};
use vttc_plan::steering::{MASK_TOKENS, Steering};
use vttc_plan::tile::TILE_COLUMNS;

use super::scheduler::{self, HISTORY, REQUESTS};
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};
use crate::ops::common::plane::{self, Plane};
use crate::{Cost, Name, Operand, Records, RowSet, Rows, Timing};

pub use self::choose::Choose;
pub use self::survey::Survey;

pub const SUMMARIES: Name = Name("summaries");
pub const TABLES: Name = Name("tables");
/// Written only for rows that have biases, penalties or a mask. For the others, the logits are the scores.
pub const SCORES: Name = Name("scores");
pub const LOGITS: Name = Name("logits");
/// Each slot's mask and biases.
pub const STEERING: Name = Name("steering");

const MAX_VOCABULARY: usize = 1 << 20;
/// Most of the code is skipped in a greedy step, which takes no longer than this (fitted to the emulator).
const GREEDY_CLOCKS: f64 = 5000.0;
const CHUNK: usize = MASK_TOKENS;
const BLOCK: usize = TILE_COLUMNS;
const ABSENT: f32 = -1e30;
/// Keeps the distance to an absent logit finite when it is divided by the temperature.
const LEAST_TEMPERATURE: f32 = 1e-6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampler {
    pub vocabulary: usize,
    pub slots: u32,
    pub context: u32,
}

#[derive(Clone, Copy)]
enum Table {
    LargestLogit,
    LargestScore,
    /// At the row's temperature, with the block's largest score counting as 1.
    Weight,
    /// 1 if the row's mask had not arrived when the block was surveyed, and otherwise 0.
    Late,
}

const ALL_TABLES: [Table; 4] = [Table::LargestLogit, Table::LargestScore, Table::Weight, Table::Late];

impl Sampler {
    fn chunks(&self) -> usize {
        self.vocabulary.div_ceil(CHUNK)
    }

    fn blocks(&self) -> usize {
        self.vocabulary.div_ceil(BLOCK)
    }

    /// A row's summary is three arrays with a word for each chunk: its largest logit, its token and its weight.
    fn summary_bytes(&self) -> usize {
        3 * 128 * plane::cells_for(self.chunks())
    }

    /// The operands of both kernels. `used` says what the kernel does with those that pass from one to the other.
    fn operands(&self, used: fn(Name, Records) -> Operand) -> Vec<Operand> {
        let one_each = |bytes| Records::new(bytes, Rows::Of(RowSet::Sampled), 1);
        vec![
            Operand::step(),
            used(SUMMARIES, one_each(self.summary_bytes())),
            used(TABLES, one_each(ALL_TABLES.len() * self.table_bytes())),
            used(SCORES, Records::plane(RowSet::Sampled, self.vocabulary)),
            LOGITS.read(Records::plane(RowSet::Sampled, self.vocabulary)),
            REQUESTS.read(scheduler::requests(self.slots)).looked_up(),
            HISTORY.read(scheduler::history(self.slots, self.context)).looked_up(),
        ]
    }

    fn table_bytes(&self) -> usize {
        128 * plane::cells_for(self.blocks())
    }

    fn plane(&self, operand: Name) -> Plane {
        Plane { operand, width: self.vocabulary }
    }
}

fn greedy_cost(timing: Timing) -> Cost {
    Cost::each_item(timing.one_pass().min(GREEDY_CLOCKS))
}

/// What the slot of a sampled row has asked for.
#[derive(Clone, Copy)]
struct Wishes<'b> {
    b: &'b Builder,
    sample: Scalar<'b>,
    request: u32,
}

impl<'b> Wishes<'b> {
    /// Runs `body` unless the row is plainly greedy.
    fn if_any(b: &'b Builder, sample: Scalar<'b>, body: impl FnOnce(Wishes<'b>)) {
        let end = Steering::OFFSET + size_of::<Steering>();
        let wishes = Wishes { b, sample, request: b.scratch(end) };
        b.when(b.row_field(sample, offset_of!(Row, needs)).differs(0u32), || {
            // The words before these are the host's to change at any time.
            let start = offset_of!(Request, prompt_end);
            let record = wishes.row(offset_of!(Row, slot)) + 1u32;
            b.read(REQUESTS, record, start, end - start, wishes.request + start as u32);
            b.wait();
            body(wishes);
        });
    }

    /// Not zero if the row has any of these needs.
    fn needs(self, needs: u32) -> Scalar<'b> {
        self.request(offset_of!(Request, needs)) & needs
    }

    fn row(self, field: usize) -> Scalar<'b> {
        self.b.row_field(self.b.row_field(self.sample, offset_of!(Row, sampled_row)), field)
    }

    fn request(self, field: usize) -> Scalar<'b> {
        self.b.load(self.request + field as u32)
    }

    /// A field of the [`Steering`].
    fn steering(self, field: usize) -> Scalar<'b> {
        self.request(Steering::OFFSET + field)
    }

    /// Of the history, before this row's token.
    fn length(self) -> Scalar<'b> {
        self.row(offset_of!(Row, position)) + 1u32
    }

    /// A field of the [`Sampling`].
    fn word(self, field: usize) -> Scalar<'b> {
        self.request(offset_of!(Request, sampling) + field)
    }

    fn number(self, field: usize) -> Vector<'b> {
        self.b.splat(self.word(field))
    }

    fn temperature(self) -> Vector<'b> {
        self.number(offset_of!(Sampling, temperature)).max(LEAST_TEMPERATURE)
    }
}

/// Brings a word from each of two vectors into scalars.
#[derive(Clone, Copy)]
struct Bridge<'b> {
    b: &'b Builder,
    cells: Cells<'b>,
    at: u32,
}

impl<'b> Bridge<'b> {
    fn new(b: &'b Builder) -> Bridge<'b> {
        let cells = b.cells(2);
        Bridge { b, cells, at: b.scratch(cells.bytes()) }
    }

    fn pair(self, vectors: [Vector<'b>; 2]) -> [Scalar<'b>; 2] {
        self.cells.iter().zip(vectors).for_each(|(cell, vector)| cell.set(vector));
        self.cells.flush(self.at);
        [0, 4].map(|offset| self.b.load(self.at + offset))
    }

    fn one(self, vector: Vector<'b>) -> Scalar<'b> {
        self.cells.at(0).set(vector);
        self.cells.flush(self.at);
        self.b.load(self.at)
    }
}

fn largest<'b>(values: impl Iterator<Item = Vector<'b>>) -> Vector<'b> {
    values.reduce(Vector::max).expect("a value").column_max().row_max()
}

fn total<'b>(values: impl Iterator<Item = Vector<'b>>) -> Vector<'b> {
    values.reduce(|a, b| a + b).expect("a value").column_sum().row_sum()
}

/// Each cell, with the place that each of its lanes has in memory.
fn indexed<'b>(b: &'b Builder, cells: Cells<'b>) -> impl Iterator<Item = (Vector<'b>, Vector<'b>)> {
    cells.iter().enumerate().scan(b.word_index(), |index, (cell, value)| {
        if cell > 0 {
            *index = index.int_add(if cell % 2 == 1 { 1u32 } else { 63 });
        }
        Some((*index, value))
    })
}

/// Makes the values from `count` on absent.
fn blank_from<'b>(b: &'b Builder, values: Cells<'b>, count: impl IntoScalar<'b>) {
    let count = b.splat(count);
    indexed(b, values).for_each(|(index, value)| value.set(count.greater(index).select(value, ABSENT)));
}
