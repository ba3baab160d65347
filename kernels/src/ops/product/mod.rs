//! The one product kernel for every block format. An item is a band of 32 rows, which comes through the ring.
//!
//! The matrix unit gives the exact integer sum S of each span's weights times activations, and the sum B of its
//! activations alone. A tile then adds up `S * scale`, and `B * minimum`, span by span, in f32. The relay and the host's
//! twin follow the same order, so for one token or many, on a chip or the host, the bits agree. Whole-number scales give
//! an exact sum in each leg, so the [`wide`] product may apply them to the weights instead.

pub(super) mod band;
mod digits;
mod floats;
pub(crate) mod folding;
mod logic;
mod one_tile;
pub(super) mod relayed;
mod rows;
pub(crate) mod scales;
pub mod wide;

use vttc_ir::{Encoding, Precision};
pub use vttc_plan::Addend;
use vttc_plan::tile::{BAND_ROWS, Format, TILE_COLUMNS};

use crate::builder::{Builder, IntoScalar, Scalar, Statement};
use crate::lower::core::READABLE;
use crate::lower::look_up;
use crate::ops::common::quantise;
use crate::{Cost, Items, Kernel, Name, Operand, PromptStep, RESULT, Records, Route, RowSet, Rows, Timing, X};

pub const WEIGHTS: Name = Name("weights");
pub const ADDEND: Name = Name("addend");

/// The words of the routine that are outside its loop over tiles.
const FRAME_WORDS: f64 = 60.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Product {
    pub format: &'static Format,
    /// The rows of the matrix that it multiplies.
    pub outputs: usize,
    pub columns: usize,
    /// The rows that x has room for.
    pub tokens: u32,
    pub row_set: RowSet,
    pub precision: Precision,
    pub addend: Addend,
    pub split: Split,
    /// Whether a wide step would fold its weights. It must then add up a tile as that would.
    pub may_be_folded: bool,
    /// Do without the minus-zero codes.
    pub safe_codes: bool,
}

/// The words that a command gives the routine after its operands, so that one routine serves many shapes.
enum Argument {
    /// The whole tiles in a band.
    Tiles,
    /// The records in a row of the result.
    RowRecords,
    /// Only if an item is a tile.
    Bands,
}

/// What an item is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Split {
    /// A band. The product fills the first `outputs` columns of a result that is `width` wide.
    Bands { width: usize },
    /// One tile of a band. The result holds what each tile adds to each output, for [`super::terms`] to sum.
    Tiles,
}

impl Product {
    /// Roughly, for so many rows.
    pub(crate) fn tile_clocks(&self, rows: u32) -> f64 {
        if self.format.is_float() {
            return floats::tile_clocks(rows);
        }
        let [whole, per_octet] = match band::relay(&self.stored(), self.safe_codes) {
            Some(relay) => relay.tile_clocks(),
            None => [400, 1000 * self.stored().digits],
        };
        f64::from(whole + self.pre_pass_clocks() + per_octet * rows.div_ceil(8))
    }

    /// For one row, in a routine that has so many words outside its loop over tiles.
    pub(crate) fn lone_tile_clocks(&self, timing: Timing, frame_words: f64) -> f64 {
        if look_up::suits(self.format, self.stored().digits, self.safe_codes) {
            return look_up::TILE_CLOCKS;
        }
        // A last tile that is not whole has its own copy of the code.
        let copies = if self.columns > TILE_COLUMNS && !self.columns.is_multiple_of(TILE_COLUMNS) { 2.0 } else { 1.0 };
        (timing.words - frame_words) / copies * timing.clocks_per_word
    }

    pub(crate) fn pre_pass_clocks(&self) -> u32 {
        digits::pre_pass_clocks(self.format)
    }

    /// The form in which a plan stores it, and by which the host's twin goes.
    pub fn stored(&self) -> vttc_plan::Product {
        vttc_plan::Product {
            format: self.format.id,
            columns: self.columns as u32,
            tokens: self.tokens,
            digits: quantise::digits(self.precision),
            legs: if self.precision == Precision::Balanced && self.may_be_folded {
                folding::Folding::of(self.format).legs
            } else {
                1
            },
            rows: self.row_set.id(),
            addend: self.addend,
            row_records: self.result().per_row,
            by_tile: self.split == Split::Tiles,
        }
    }

    /// A number that grows with the time of an item, to compare with another product's. The time goes roughly by the
    /// bytes, and is about four times as long without the relay (emulated).
    pub fn relative_cost(&self) -> u64 {
        self.item_bytes() as u64 * if band::relay(&self.stored(), self.safe_codes).is_some() { 1 } else { 4 }
    }

    /// The whole ones of a band.
    pub fn tiles(&self) -> usize {
        self.columns / self.format.tile_columns()
    }

    fn item_columns(&self) -> usize {
        if self.split == Split::Tiles { self.format.tile_columns() } else { self.columns }
    }

    fn item_bytes(&self) -> usize {
        self.format.band_bytes(self.item_columns())
    }

    fn bands(&self) -> usize {
        self.outputs.div_ceil(BAND_ROWS)
    }

    fn result(&self) -> Records {
        match self.split {
            Split::Bands { width } => Records::plane(self.row_set, width).columns(0..self.outputs),
            Split::Tiles => Records::plane(self.row_set, self.tiles() * self.outputs),
        }
    }
}

/// The operand that is added to a product's `result`, if there is one.
pub(super) fn addend_operand(addend: Addend, result: Records) -> Option<Operand> {
    match addend {
        Addend::None => None,
        Addend::Plane => Some(ADDEND.read(result)),
        Addend::Vector => Some(ADDEND.read(Records { rows: Rows::Fixed(1), ..result })),
    }
}

/// Waits until the activations at this address have come. The routines for many tokens keep the leader's pump going themselves.
fn await_record<'b>(b: &'b Builder, product: &vttc_plan::Product, record: Scalar<'b>) {
    let layout = product.activations();
    let wait = || b.add(Statement::AwaitBroadcast { end: (record + layout.record_bytes()).operand(b) });
    if layout.tokens > 1 {
        wait();
    } else if quantise::is_pumped(layout, product.columns as usize) {
        // The word is all ones once everything has come.
        b.when(b.load(READABLE).at_least(0u32), || {
            b.add(Statement::Pump);
            wait();
        });
    }
}

impl Kernel for Product {
    /// Tells apart the products that need routines of their own.
    fn name(&self) -> String {
        let encoding = Encoding::from_id(self.format.id).map_or("?", Encoding::name);
        let vttc_plan::Product { tokens, digits, addend, by_tile, .. } = self.stored();
        let (tail, samples) = (self.columns % self.format.tile_columns(), self.row_set == RowSet::Sampled);
        format!(
            "{encoding} product tokens={tokens} digits={digits} tail={tail} samples={samples} addend={addend:?} by_tile={by_tile}"
        )
    }

    fn operands(&self) -> Vec<Operand> {
        let mut operands = vec![
            Operand::step(),
            WEIGHTS.read(Records::list(self.item_bytes(), self.items().count as usize)).by(Route::Ring),
            X.read(quantise::records(self.stored().activations(), self.columns)).by(Route::Local),
            RESULT.written(self.result()),
        ];
        // Each band of the addend is read before that band of the result is written.
        let may_be_overwritten = self.addend == Addend::Plane;
        operands.extend(addend_operand(self.addend, self.result()).map(|it| Operand { may_be_overwritten, ..it }));
        operands
    }

    fn items(&self) -> Items {
        Items::per_step(self.bands() * (self.columns / self.item_columns()))
    }

    fn cost(&self, timing: Timing) -> Cost {
        let tiles = self.item_columns().div_ceil(self.format.tile_columns()) as f64;
        if self.format.is_float() {
            return Cost::each_item((tiles + 0.5) * floats::tile_clocks(1));
        }
        Cost::each_item(tiles * self.lone_tile_clocks(timing, FRAME_WORDS) + FRAME_WORDS * timing.clocks_per_word)
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        let tiles = self.bands() * self.columns.div_ceil(self.format.tile_columns());
        step.shared(tiles as f64 * self.tile_clocks(step.rows), self.items().count)
    }

    fn define(&self, b: &Builder) {
        if self.format.is_float() { floats::define(b, self) } else { band::define(b, &self.stored(), self.safe_codes) }
    }

    fn routine_key(&self) -> String {
        format!(
            "{} {} {}",
            self.name(),
            self.safe_codes,
            quantise::is_pumped(self.stored().activations(), self.columns)
        )
    }

    fn arguments(&self) -> Vec<u32> {
        let mut words = vec![0; 2 + usize::from(self.split == Split::Tiles)];
        words[Argument::Tiles as usize] = self.tiles() as u32;
        words[Argument::RowRecords as usize] = self.result().per_row;
        if self.split == Split::Tiles {
            words[Argument::Bands as usize] = self.bands() as u32;
        }
        words
    }

    fn as_product(&self) -> Option<&Product> {
        Some(self)
    }
}
