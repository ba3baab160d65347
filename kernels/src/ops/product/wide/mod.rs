//! The product with many rows. A core [folds](super::folding) a tile once, and multiplies it by one panel after another.
//!
//! The work is a grid of *patches*, each one band of one panel. They are numbered band by band, and each *worker* takes a
//! run of them, its *share*. It keeps their totals in its L1, and takes them through one block of columns after another. A
//! *feeder* multiplies nothing: it multicasts each block to the workers, once for all products of the stage. A block has
//! room for only so many panels, and more go in a second *lap*.

mod feed;
pub(super) mod prepare;
mod results;

use std::ops::Range;

use vttc_plan::abi;
use vttc_plan::activations::{LAP_PANELS, PANEL};
use vttc_plan::tile::BAND_ROWS;

use self::prepare::Preparer;
use super::folding::Folding;
use super::{Product, Split, WEIGHTS, addend_operand};
use crate::builder::{Builder, IntoScalar, Scalar};
pub use crate::lower::wide::Feeders;
use crate::lower::wide::Signal;
use crate::ops::common::quantise;
use crate::{Items, Kernel, Name, Operand, PromptStep, RESULT, Records, Route, X};

/// A record for each core, with room for the totals of its share.
pub const TOTALS: Name = Name("totals");
pub const PATCH_BYTES: u32 = 4 * PANEL * BAND_ROWS as u32;
/// Of a patch's results, without a plane to add and with one.
const WRITING_CLOCKS: [u32; 2] = [750, 2600];

#[derive(Clone, Debug, PartialEq)]
pub struct Wide {
    /// With [`Split::Tiles`] the weights have a record for each tile, but the result has whole sums all the same.
    pub product: Product,
    /// The result's width, and the first of its columns that this fills.
    pub width: usize,
    pub first_output: usize,
    /// The bands of the weights that come before those that it takes.
    pub skipped_bands: u32,
    pub feeders: Feeders,
    /// They are numbered as the cores are, but without the feeders.
    pub workers: Range<u32>,
    /// In the last product of a stage, the workers of them all. The others have none, and leave the multicasts to it.
    pub fed: Range<u32>,
    /// How many shares each worker takes, one after the other.
    pub rounds: u32,
    /// The patches that a record of the totals holds.
    pub room: u32,
    pub cores: u32,
}

enum Argument {
    Bands,
    FirstBand,
    SkippedBands,
    RowRecords,
    FirstWorker,
    Workers,
    FirstFed,
    EndOfFed,
    Rounds,
    Room,
}

fn argument(b: &Builder, which: Argument) -> Scalar<'_> {
    super::band::argument(b, b.operand_count() + which as u8)
}

/// How a step's panels are cut. Only the last lap may have fewer than `each`.
#[derive(Clone, Copy)]
struct Laps<'b> {
    panels: Scalar<'b>,
    count: Scalar<'b>,
    each: Scalar<'b>,
}

impl<'b> Laps<'b> {
    fn new(b: &'b Builder, product: &Product) -> Laps<'b> {
        let panels = (b.row_count(product.row_set) + (PANEL - 1)) / PANEL;
        if product.tokens <= LAP_PANELS * PANEL {
            return Laps { panels, count: 1u32.scalar(b), each: panels };
        }
        let count = (panels + (LAP_PANELS - 1)) / LAP_PANELS;
        Laps { panels, count, each: (panels + count - 1u32) / count }
    }
}

/// What the busiest worker has to do.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub patches: u32,
    /// For each block.
    pub clocks: u32,
}

impl Product {
    /// The most that a lap has.
    pub fn lap_panels(&self) -> u32 {
        (self.tokens / PANEL).min(LAP_PANELS)
    }

    /// Roughly what all its rows take so many workers.
    pub fn wide_clocks(&self, workers: u32) -> f64 {
        let (laps, tiles) =
            (self.tokens.div_ceil(LAP_PANELS * PANEL), self.columns.div_ceil(self.format.tile_columns()));
        f64::from(laps * self.share(self.lap_panels(), workers, u32::MAX).clocks) * tiles as f64
    }

    /// If its patches are cut into so many shares. Each band that a share touches must be folded. So if it is quicker, the shares
    /// form *teams*, in which each has the same number of bands' worth and a part of one more. A team of one has whole bands.
    pub fn share(&self, panels: u32, shares: u32, most_patches: u32) -> Share {
        let (folding, bands) = (Folding::of(self.format), self.bands() as u32);
        let share = |folds: u32, patches: u32| Share {
            patches,
            clocks: folds * folding.tile_clocks() + patches * folding.panel_clocks(),
        };
        let own = (bands - 1) / shares;
        let teamed = share(own + 1, own * panels + panels.div_ceil(shares / (bands - own * shares)));
        let cut = share(bands / shares + 2 - u32::from(panels == 1), (bands * panels).div_ceil(shares));
        if teamed.clocks <= cut.clocks && teamed.patches <= most_patches { teamed } else { cut }
    }
}

impl Kernel for Wide {
    fn name(&self) -> String {
        format!("wide {}", self.product.name())
    }

    fn operands(&self) -> Vec<Operand> {
        let product = &self.product;
        let (result, count) = (self.result(), product.items().count);
        let first = self.skipped_bands * count / product.bands() as u32;
        let weights = Records::list(product.item_bytes(), (first + count) as usize);
        // The rows' feeders lie in one column, which all their reads would take on NoC 0.
        let route = if self.feeders == Feeders::Rows { Route::Noc } else { Route::Aside };
        let mut operands = vec![
            Operand::step(),
            WEIGHTS.read(Records { touched: first..first + count, ..weights }),
            X.read(quantise::records(product.stored().activations(), product.columns)).by(route),
            RESULT.written(result.clone()),
        ];
        // Each patch of the addend is read before that patch of the result is written.
        let may_be_overwritten = product.addend == super::Addend::Plane;
        operands.extend(addend_operand(product.addend, result).map(|it| Operand { may_be_overwritten, ..it }));
        let totals = Records::list((self.room * PATCH_BYTES) as usize, self.cores as usize);
        let core = |worker: u32| worker + worker / (self.feeders.gang(self.cores) - 1);
        let touched = core(self.workers.start)..core(self.workers.end - 1) + 1;
        operands.push(TOTALS.written(Records { touched, ..totals }));
        operands
    }

    fn items(&self) -> Items {
        Items::per_step(self.cores as usize)
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        let workers = self.workers.len() as u32;
        let laps = step.rows.div_ceil(LAP_PANELS * PANEL);
        let (panels, all) = (step.rows.div_ceil(laps * PANEL), self.feeders.workers(self.cores));
        let share = self.product.share(panels, workers * self.rounds, self.room);
        let writing = share.patches * WRITING_CLOCKS[usize::from(self.product.addend == super::Addend::Plane)];
        let feeding = self.feeders.block_clocks(panels, self.cores);
        let clocks = feeding + laps * self.rounds * (share.clocks.max(feeding) * self.tiles() + writing);
        // The other products of its stage have the other workers.
        f64::from(clocks) * f64::from(workers) / f64::from(all)
    }

    fn define(&self, b: &Builder) {
        let (core, laps) = (b.load(abi::CORE_INDEX), Laps::new(b, &self.product));
        let size = self.feeders.gang(self.cores);
        let (gang, member) = core.split(size);
        b.when(member.equals(size - 1), || self.feed(b, gang * (size - 1), laps));
        b.when(member.less(size - 1), || {
            let worker = core - gang - argument(b, Argument::FirstWorker);
            b.when(worker.at_least(0u32), || {
                b.when(worker.less(argument(b, Argument::Workers)), || self.work(b, worker, laps));
            });
        });
    }

    fn routine_key(&self) -> String {
        format!("{} {} {} {:?}", self.name(), self.product.columns, self.product.safe_codes, self.feeders)
    }

    fn arguments(&self) -> Vec<u32> {
        let (wide, Range { start, end }) = (self.stored(), self.workers.clone());
        vec![
            wide.bands,
            wide.first_band,
            wide.skipped_bands,
            wide.product.row_records,
            start,
            end - start,
            self.fed.start,
            self.fed.end,
            self.rounds,
            self.room,
        ]
    }

    fn as_wide_product(&self) -> Option<&Wide> {
        Some(self)
    }
}

impl Wide {
    pub fn stored(&self) -> vttc_plan::WideProduct {
        vttc_plan::WideProduct {
            product: vttc_plan::Product { row_records: self.result().per_row, ..self.product.stored() },
            first_band: (self.first_output / BAND_ROWS) as u32,
            bands: self.product.bands() as u32,
            skipped_bands: self.skipped_bands,
        }
    }

    /// The blocks that a feeder sends for it, in each lap.
    pub fn blocks(&self) -> u32 {
        self.rounds * self.tiles()
    }

    fn tiles(&self) -> u32 {
        self.product.columns.div_ceil(self.product.format.tile_columns()) as u32
    }

    fn result(&self) -> Records {
        let columns = self.first_output..self.first_output + self.product.outputs;
        Records::plane(self.product.row_set, self.width).columns(columns)
    }

    /// The first patch and the end of one of the shares, by the rule of [`Product::share`].
    fn patches<'b>(&self, b: &'b Builder, share: Scalar<'b>, panels: Scalar<'b>) -> [Scalar<'b>; 2] {
        let (folding, bands) = (Folding::of(self.product.format), argument(b, Argument::Bands));
        let shares = argument(b, Argument::Workers) * argument(b, Argument::Rounds);
        let clocks =
            |folds: Scalar<'b>, patches: Scalar<'b>| folds * folding.tile_clocks() + patches * folding.panel_clocks();
        let own = (bands - 1u32) / shares;
        let team = shares / (bands - own * shares);
        let (teamed, all) = (own * panels + (panels + team - 1u32) / team, bands * panels);
        let cut = clocks(bands / shares + panels.min(2u32), (all + shares - 1u32) / shares);
        let (patches, among) = (b.variable(all), b.variable(shares));
        b.when(cut.at_least(clocks(own + 1u32, teamed)), || {
            b.when(argument(b, Argument::Room).at_least(teamed), || {
                patches.set((own * team + 1u32) * panels);
                among.set(team);
            });
        });
        [share, share + 1u32].map(|share| (share * patches / among).min(all))
    }

    fn work<'b>(&self, b: &'b Builder, worker: Scalar<'b>, laps: Laps<'b>) {
        let totals = super::band::argument(b, b.position_of(TOTALS));
        let preparer = Preparer::new(b, &self.product);
        preparer.begin();
        b.each(argument(b, Argument::Rounds) * laps.count, |nth| {
            let (round, lap) = nth.split(laps.count);
            let first_panel = lap * laps.each;
            let panels = (laps.panels - first_panel).min(laps.each);
            let [start, end] = self.patches(b, round * argument(b, Argument::Workers) + worker, panels);
            // The totals' memory may be another buffer's until the stage before has ended.
            b.await_inputs();
            results::clear(b, preparer.dst, totals, end - start);
            preparer.run(|| self.multiply(b, &preparer, [start, end, panels, totals], nth * self.tiles()));
            results::write(b, self, preparer.dst, [start, end, panels, totals], first_panel);
            b.wait();
        });
        preparer.end();
    }

    /// Takes a share through all blocks, and reads each tile while it works on the one before.
    fn multiply<'b>(&self, b: &'b Builder, preparer: &Preparer<'b>, share: [Scalar<'b>; 4], blocks_before: Scalar<'b>) {
        let ([start, end, panels, totals], Product { format, columns, split, .. }) = (share, self.product);
        let (width, tile_bytes) = (format.tile_columns(), format.tile_bytes(format.tile_columns()) as u32);
        let buffers = [(); 2].map(|()| b.scratch(tile_bytes as usize));
        let read = |band: Scalar<'b>, block: Scalar<'b>, to: Scalar<'b>| {
            let band = band + argument(b, Argument::SkippedBands);
            match split {
                Split::Tiles => b.read(WEIGHTS, band * self.tiles() + block, 0u32, tile_bytes, to),
                Split::Bands { .. } => {
                    let offset = block * tile_bytes;
                    b.read(WEIGHTS, band, offset, (format.band_bytes(columns).scalar(b) - offset).min(tile_bytes), to)
                }
            }
        };
        let (first_band, tile) = (start / panels, b.variable(buffers[0]));
        b.when(start.less(end), || read(first_band, 0u32.scalar(b), tile));
        b.each(self.tiles(), |block| {
            let count = blocks_before + block;
            self.signal(b, Signal::AwaitBlocks((count + 1u32).operand(b)));
            let (band, patch) = (b.variable(first_band), b.variable(start));
            b.when(start.less(end), || {
                b.repeat(|| {
                    let (stop, other) = (((band + 1u32) * panels).min(end), tile ^ (buffers[0] ^ buffers[1]));
                    let (next_band, next_block) = (b.variable(band + 1u32), b.variable(block));
                    b.when(stop.equals(end), || {
                        next_band.set(first_band);
                        next_block.increase(1u32);
                    });
                    b.wait();
                    b.when(next_block.less(self.tiles()), || read(next_band, next_block, other));
                    let places = [tile, (patch - start) * PATCH_BYTES + totals, count % 2u32 * abi::BLOCK_BYTES];
                    let own = [patch - band * panels, stop - patch];
                    let (whole, tail) = (columns / width, columns % width);
                    match (whole, tail) {
                        (_, 0) => preparer.tile(width, places, own),
                        (0, _) => preparer.tile(tail, places, own),
                        _ => {
                            b.when(block.less(whole), || preparer.tile(width, places, own));
                            b.when(block.equals(whole), || preparer.tile(tail, places, own));
                        }
                    }
                    tile.set(other);
                    band.increase(1u32);
                    patch.set(stop);
                    patch.less(end)
                })
            });
            let [feeder, place] = [self.feeder_tile(b), count % 2u32].map(|scalar| scalar.operand(b));
            self.signal(b, Signal::Finished { feeder, place });
        });
    }
}
