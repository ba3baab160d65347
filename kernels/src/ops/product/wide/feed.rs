//! A feeder's part of a wide product: it gathers each block of the activations and multicasts it.
//!
//! Blocks take turns in two places of every core's L1. The workers count on their feeder how often they have finished with
//! each place, and it tells them how many blocks have landed.

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::{Target, abi};

use super::{Argument, Laps, Wide, argument};
use crate::X;
use crate::builder::{Builder, IntoScalar, Scalar, Statement};
use crate::lower::wide::{Feeders, Signal, Step};

/// What the leader takes to send a panel of a block: for its bytes, and for each core that it must hear from.
const LEADER_CLOCKS: [u32; 2] = [300, 6];
/// The same for the feeder of a row.
const ROW_CLOCKS: u32 = 650;

const _: () = assert!(abi::PANEL_BYTES <= MAX_BYTES, "a block has no more packets than panels");

impl Feeders {
    /// Only a plan for all cores knows in which rows they lie.
    pub fn possible(cores: u32) -> &'static [Feeders] {
        if cores == Target::CORES { &[Feeders::Leader, Feeders::Rows, Feeders::RowsByLap] } else { &[Feeders::Leader] }
    }

    /// How many cores have the same feeder, which is the last of them.
    pub(super) fn gang(self, cores: u32) -> u32 {
        if self == Feeders::Leader { cores } else { Target::COLUMNS }
    }

    pub fn laps_at_once(self) -> u32 {
        1 + u32::from(self == Feeders::RowsByLap)
    }

    /// Of a lap. A feeder multiplies nothing.
    pub fn workers(self, cores: u32) -> u32 {
        (cores - cores / self.gang(cores)) / self.laps_at_once()
    }

    pub fn block_clocks(self, panels: u32, cores: u32) -> u32 {
        panels * if self == Feeders::Leader { LEADER_CLOCKS[0] + LEADER_CLOCKS[1] * (cores - 1) } else { ROW_CLOCKS }
    }
}

impl Wide {
    pub(super) fn signal(&self, b: &Builder, signal: Signal) {
        b.add(Statement::Wide(Step::Signal(self.feeders, signal)));
    }

    /// The tile of a core of this one's gang.
    fn tile_in_gang<'b>(&self, b: &'b Builder, member: u32) -> Scalar<'b> {
        let gang = self.feeders.gang(self.cores);
        b.load(b.load(abi::CORE_INDEX) / gang * (4 * gang) + (abi::CORE_TILES + 4 * member))
    }

    pub(super) fn feeder_tile<'b>(&self, b: &'b Builder) -> Scalar<'b> {
        self.tile_in_gang(b, self.feeders.gang(self.cores) - 1)
    }

    /// `first_worker` is that of this feeder's gang.
    pub(super) fn feed<'b>(&self, b: &'b Builder, first_worker: Scalar<'b>, laps: Laps<'b>) {
        let [start, end] = [Argument::FirstFed, Argument::EndOfFed].map(|which| b.variable(argument(b, which)));
        // An eager run has a barrier after each product, so each must be fed by itself.
        b.when(b.load(abi::EAGER).differs(0u32), || {
            start.set(argument(b, Argument::FirstWorker));
            end.set(start + argument(b, Argument::Workers));
        });
        b.when(end.differs(0u32), || {
            let own_end = first_worker + (self.feeders.gang(self.cores) - 1);
            let workers = (end.min(own_end) - start.max(first_worker)).max(0u32);
            let (blocks, panels) = (argument(b, Argument::Rounds) * laps.count * self.product.blocks(), laps.each);
            let await_place = |count: Scalar<'b>| {
                let [place, times] = [count % 2u32, count / 2u32 * workers].map(|scalar| scalar.operand(b));
                self.signal(b, Signal::AwaitFinished { place, times });
            };
            b.await_inputs();
            // The start of the piece of a block that has this panel, the panel's index in it, and how many it has.
            let piece = |count: Scalar<'b>, panel: Scalar<'b>| {
                let ([top, low], (is_low, index)) = (self.places(b, count), panel.split(abi::TOP_PANELS));
                let top = top + abi::BLOCKS;
                [is_low * (low - top) + top, index, (panels - panel + index).min(abi::TOP_PANELS)]
            };
            let fetch = |count: Scalar<'b>, panel: Scalar<'b>| {
                let ((nth, block), [start, index, _]) = (count.split(self.product.blocks()), piece(count, panel));
                // A shorter last lap sends its last panel twice.
                let record = block * self.product.panels() + (laps.first_panel(nth) + panel).min(laps.panels - 1u32);
                b.read(X, record, 0u32, abi::PANEL_BYTES, index * abi::PANEL_BYTES + start);
            };
            b.each(panels, |panel| fetch(0u32.scalar(b), panel));
            if self.feeders != Feeders::Leader {
                self.signal(b, Signal::TakeRow((self.feeder_tile(b) << 12u32 | self.tile_in_gang(b, 0)).operand(b)));
            }
            b.each(blocks, |count| {
                b.wait();
                await_place(count);
                // The next block comes in a panel at a time, while a packet's path is reserved or its answers are awaited.
                b.each(panels, |panel| {
                    let [start, index, in_piece] = piece(count, panel);
                    let done = index * MAX_BYTES;
                    let bytes = (in_piece * abi::PANEL_BYTES - done).min(MAX_BYTES);
                    b.when(bytes.at_least(1u32), || {
                        let [address, bytes] = [done + start, bytes].map(|scalar| scalar.operand(b));
                        self.signal(b, Signal::Multicast { address, bytes });
                    });
                    b.when((count + 1u32).less(blocks), || fetch(count + 1u32, panel));
                });
                self.signal(b, Signal::Announce((count + 1u32).operand(b)));
            });
            await_place(blocks);
            await_place(blocks + 1u32);
            b.wait();
            self.signal(b, Signal::EndFeeding);
        });
    }
}
