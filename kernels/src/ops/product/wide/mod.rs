//! The product with many rows. A core [folds](super::folding) a tile once, and multiplies it by one panel after another.
//!
//! The work is a grid of [patches](vttc_plan::patches), and each *worker* takes a run of them, its *share*. It keeps their totals in
//! its L1, and takes them through one block of columns after another. A *feeder* multiplies nothing: it multicasts each block to the
//! workers, once for all products of the stage. Where L1 has no room for blocks of all panels, they go in two *laps*.

mod feed;
pub(super) mod prepare;
mod results;

use std::ops::Range;

use vttc_plan::abi;
use vttc_plan::activations::PANEL;
use vttc_plan::patches::{PATCH_BYTES, Patches, Team};
use vttc_plan::tile::BAND_ROWS;

use self::prepare::Preparer;
use super::folding::Folding;
use super::{Product, Split, WEIGHTS, addend_operand};
use crate::builder::{Builder, IntoScalar, Scalar};
pub use crate::lower::wide::Feeders;
use crate::lower::wide::Signal;
use crate::ops::common::quantise;
use crate::{Items, Kernel, Name, Operand, PromptStep, RESULT, Records, Route, X};

/// A record for each core, with room for the totals of its share, and then for the panels that the top of L1 has no room for.
pub const TOTALS: Name = Name("totals");
/// Of a patch's results, without a plane to add and with one.
const WRITING_CLOCKS: [u32; 2] = [750, 2600];

#[derive(Clone, Debug, PartialEq)]
pub struct Wide {
    /// With [`Split::Tiles`] the weights have a record for each tile, but the result has whole sums all the same.
    pub product: Product,
    pub outcome: Outcome,
    /// The bands of the weights that come before those that it takes.
    pub skipped_bands: u32,
    pub feeders: Feeders,
    /// They are numbered as the cores are, but without the feeders.
    pub workers: Range<u32>,
    /// In the last product of a stage, the workers of them all. The others have none, and leave the multicasts to it.
    pub fed: Range<u32>,
    /// The most of a lap.
    pub lap_panels: u32,
    /// How many shares each worker takes, one after the other.
    pub rounds: u32,
    /// The patches that a record of the totals holds.
    pub room: u32,
    pub cores: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// It fills a plane of this width, from this column on.
    Plane { width: usize, first_output: usize },
    /// The totals are its result. That takes one round and one lap, and the leader as the feeder.
    Totals,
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
    TeamBands,
    TeamWorkers,
}

fn argument(b: &Builder, which: Argument) -> Scalar<'_> {
    super::band::argument(b, b.operand_count() + which as u8)
}

/// What the two blocks of such a lap take beside the totals.
pub fn low_block_bytes(lap_panels: u32) -> u32 {
    2 * lap_panels.saturating_sub(abi::TOP_PANELS) * abi::PANEL_BYTES
}

/// How a step's panels are cut. Only the last lap may have fewer than `each`.
#[derive(Clone, Copy)]
struct Laps<'b> {
    panels: Scalar<'b>,
    each: Scalar<'b>,
    /// Those that this core takes.
    first: Scalar<'b>,
    count: Scalar<'b>,
}

impl<'b> Laps<'b> {
    fn new(b: &'b Builder, wide: &Wide, first: Scalar<'b>) -> Laps<'b> {
        let (panels, one) = (b.row_count(wide.product.row_set).div_ceil(PANEL), 1u32.scalar(b));
        if wide.feeders == Feeders::RowsByLap || wide.lap_panels == wide.product.panels() {
            return Laps { panels, each: panels.div_ceil(wide.feeders.laps_at_once()), first, count: one };
        }
        let count = panels.div_ceil(wide.lap_panels);
        Laps { panels, each: panels.div_ceil(count), first, count }
    }

    /// Of the nth share that this core takes.
    fn first_panel(self, nth: Scalar<'b>) -> Scalar<'b> {
        (nth % self.count + self.first) * self.each
    }
}

/// What the busiest worker has to do.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub team: Team,
    pub patches: u32,
    /// For each block.
    pub clocks: u32,
}

impl Product {
    pub fn panels(&self) -> u32 {
        self.tokens / PANEL
    }

    /// Of a wide product.
    pub fn blocks(&self) -> u32 {
        self.columns.div_ceil(self.format.tile_columns()) as u32
    }

    /// If the patches of so many panels are cut into so many shares. Each band that a share touches must be folded. So it may be quicker if
    /// each share has the same number of bands' worth and a part of only one more.
    pub fn share(&self, panels: u32, shares: u32, most_patches: u32) -> Share {
        let bands = self.bands() as u32;
        let own = (bands - 1) / shares;
        let workers = shares / (bands - own * shares);
        let [few, all] = [Team { bands: own * workers + 1, workers }, Team { bands, workers: shares }]
            .map(|team| self.share_in(team, panels));
        if few.clocks <= all.clocks && few.patches <= most_patches { few } else { all }
    }

    fn share_in(&self, team: Team, panels: u32) -> Share {
        let (folding, patches) = (Folding::of(self.format), (team.bands * panels).div_ceil(team.workers));
        let folds = team.bands / team.workers + (team.bands % team.workers).min(2);
        Share { team, patches, clocks: folds * folding.tile_clocks() + patches * folding.panel_clocks() }
    }
}

impl Kernel for Wide {
    fn name(&self) -> String {
        let laps = self.product.panels().div_ceil(self.lap_panels);
        format!("wide {} feeders={:?} laps={laps}", self.product.name(), self.feeders)
    }

    fn operands(&self) -> Vec<Operand> {
        let product = &self.product;
        let count = product.items().count;
        let first = self.skipped_bands * count / product.bands() as u32;
        let weights = Records::list(product.item_bytes(), (first + count) as usize);
        // The rows' feeders lie in one column, which all their reads would take on NoC 0.
        let route = if self.feeders == Feeders::Leader { Route::Aside } else { Route::Noc };
        let mut operands = vec![
            Operand::step(),
            WEIGHTS.read(Records { touched: first..first + count, ..weights }),
            X.read(quantise::records(product.stored().activations(), product.columns)).by(route),
        ];
        if let Some(plane) = self.plane() {
            operands.push(RESULT.written(plane.clone()));
            // Each patch of the addend is read before that patch of the result is written.
            let may_be_overwritten = product.addend == super::Addend::Plane;
            operands.extend(addend_operand(product.addend, plane).map(|it| Operand { may_be_overwritten, ..it }));
        }
        operands.push(TOTALS.written(self.totals()));
        operands
    }

    fn items(&self) -> Items {
        Items::per_step(self.cores as usize)
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        let (workers, all) = (self.workers.len() as u32, self.feeders.workers(self.cores));
        let at_once = self.feeders.laps_at_once();
        let laps = step.rows.div_ceil(self.lap_panels * PANEL).max(at_once);
        let (panels, adds) = (step.rows.div_ceil(laps * PANEL), self.product.addend == super::Addend::Plane);
        let (share, feeding) =
            (self.product.share_in(self.team(), panels), self.feeders.block_clocks(panels, self.cores));
        let writing = self.plane().map_or(0, |_| share.patches * WRITING_CLOCKS[usize::from(adds)]);
        let clocks =
            feeding + laps / at_once * self.rounds * (share.clocks.max(feeding) * self.product.blocks() + writing);
        // The other products of its stage have the other workers.
        f64::from(clocks) * f64::from(workers) / f64::from(all)
    }

    fn define(&self, b: &Builder) {
        let (core, at_once) = (b.load(abi::CORE_INDEX), self.feeders.laps_at_once());
        let (lap, core) = if at_once > 1 { core.split(self.cores / at_once) } else { (0u32.scalar(b), core) };
        let laps = Laps::new(b, self, lap);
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
        let Product { columns, safe_codes, .. } = self.product;
        let shape = (self.lap_panels, self.outcome == Outcome::Totals);
        format!("{} {columns} {safe_codes} {shape:?}", self.name())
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
            self.team().bands,
            self.team().workers,
        ]
    }

    fn as_wide_product(&self) -> Option<&Wide> {
        Some(self)
    }
}

impl Wide {
    pub fn stored(&self) -> vttc_plan::WideProduct {
        let (stored, plane) = (self.product.stored(), self.plane());
        vttc_plan::WideProduct {
            product: vttc_plan::Product { row_records: plane.map_or(stored.row_records, |it| it.per_row), ..stored },
            first_band: match self.outcome {
                Outcome::Plane { first_output, .. } => (first_output / BAND_ROWS) as u32,
                Outcome::Totals => 0,
            },
            bands: self.product.bands() as u32,
            skipped_bands: self.skipped_bands,
            patches: (self.outcome == Outcome::Totals).then(|| self.patches()),
        }
    }

    fn team(&self) -> Team {
        self.product.share(self.lap_panels, self.workers.len() as u32 * self.rounds, self.room).team
    }

    /// For [`Outcome::Totals`].
    pub fn patches(&self) -> Patches {
        Patches { first_record: self.workers.start, team: self.team(), run: Folding::of(self.product.format).tokens }
    }

    /// Where two laps go at once, the second's records mirror these.
    pub fn totals(&self) -> Records {
        let bytes = self.room * PATCH_BYTES + low_block_bytes(self.lap_panels);
        let core = |worker: u32| worker + worker / (self.feeders.gang(self.cores) - 1);
        let touched = core(self.workers.start)..core(self.workers.end - 1) + 1;
        Records { touched, ..Records::list(bytes as usize, self.cores as usize) }
    }

    fn plane(&self) -> Option<Records> {
        let Outcome::Plane { width, first_output } = self.outcome else { return None };
        Some(Records::plane(self.product.row_set, width).columns(first_output..first_output + self.product.outputs))
    }

    /// Where the block with this number starts, as an offset from [`abi::BLOCKS`], and the address of its further panels.
    fn places<'b>(&self, b: &'b Builder, count: Scalar<'b>) -> [Scalar<'b>; 2] {
        let top = count % 2u32 * abi::BLOCK_BYTES;
        if self.lap_panels <= abi::TOP_PANELS {
            return [top, 0u32.scalar(b)];
        }
        let low = argument(b, Argument::Room) * PATCH_BYTES + super::band::argument(b, b.position_of(TOTALS));
        [top, count % 2u32 * (low_block_bytes(self.lap_panels) / 2) + low]
    }

    fn work<'b>(&self, b: &'b Builder, worker: Scalar<'b>, laps: Laps<'b>) {
        let totals = super::band::argument(b, b.position_of(TOTALS));
        let preparer = Preparer::new(b, &self.product);
        preparer.begin();
        b.each(argument(b, Argument::Rounds) * laps.count, |nth| {
            let (round, first_panel) = (nth / laps.count, laps.first_panel(nth));
            let panels = (laps.panels - first_panel).min(laps.each);
            let share = round * argument(b, Argument::Workers) + worker;
            let (of_team, all) = (argument(b, Argument::TeamBands) * panels, argument(b, Argument::Bands) * panels);
            let [start, end] =
                [share, share + 1u32].map(|share| (share * of_team / argument(b, Argument::TeamWorkers)).min(all));
            // The totals' memory may be another buffer's until the stage before has ended.
            b.await_inputs();
            results::clear(b, preparer.dst, totals, end - start);
            preparer.run(|| self.multiply(b, &preparer, [start, end, panels, totals], nth * self.product.blocks()));
            if self.outcome != Outcome::Totals {
                results::write(b, self, preparer.dst, [start, end, panels, totals], first_panel);
            }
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
                Split::Tiles => b.read(WEIGHTS, band * self.product.blocks() + block, 0u32, tile_bytes, to),
                Split::Bands { .. } => {
                    let offset = block * tile_bytes;
                    b.read(WEIGHTS, band, offset, (format.band_bytes(columns).scalar(b) - offset).min(tile_bytes), to)
                }
            }
        };
        let (first_band, tile) = (start / panels, b.variable(buffers[0]));
        b.when(start.less(end), || read(first_band, 0u32.scalar(b), tile));
        b.each(self.product.blocks(), |block| {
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
                    b.when(next_block.less(self.product.blocks()), || read(next_band, next_block, other));
                    let [top, low] = self.places(b, count);
                    let places = [tile, (patch - start) * PATCH_BYTES + totals, top, low];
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
