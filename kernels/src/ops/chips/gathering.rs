//! The exchange that gives every chip the whole of some rows. An item is a core.
//!
//! The records of x, or *pieces* of them, are put into messages, which the couriers take in turn. Each gathers its message from the cores, sends it
//! round, and scatters those of the other chips to the result. TRISC2 does the scattering, so that it does not hold up the link.
//! Meanwhile the other cores copy the chip's own share.

use std::mem::offset_of;

use vttc_plan::abi::{self, courier as words};
use vttc_plan::activations::{Activations, PANEL};
use vttc_plan::exchange::{CREW, Exchange, Form, Gathering, MAX_LINKS, MESSAGE_BYTES};
use vttc_plan::mailbox::Row;
use vttc_plan::tile::{PLANE_RECORD_BYTES, TILE_COLUMNS};

use super::courier::{Courier, Hooks};
use super::{CHIP, chip_operand, planes};
use crate::builder::{Builder, IntoScalar, Scalar};
use crate::ops::common::quantise;
use crate::{Cost, Items, Kernel, Operand, PromptStep, RESULT, Records, RowSet, Timing, X};

const BLOCK: u32 = TILE_COLUMNS as u32;
/// Each is whole lines of 64 bytes.
const PANEL_PIECES: u32 = 5;
const _: () = assert!(abi::PANEL_BYTES.div_ceil(64).is_multiple_of(PANEL_PIECES));

/// Fitted to the emulator, for two links: what one hop takes, and what each KiB of a chip's share adds to it. A courier that is
/// alone on its link waits for each leg.
const HOP_CLOCKS: f64 = 3000.0;
const LONE_CLOCKS_PER_KIB: f64 = 75.0;
const CREW_CLOCKS_PER_KIB: f64 = 23.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AllGather {
    pub op: Gathering,
    pub row_set: RowSet,
    /// The most of a step.
    pub rows: u32,
    pub chips: u32,
    pub cores: u32,
}

impl Kernel for AllGather {
    fn name(&self) -> String {
        "exchange".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let [x, result] = [self.op.share, self.op.width].map(|width| self.records(width as usize));
        vec![Operand::step(), RESULT.written(result), X.read(x), chip_operand()]
    }

    fn items(&self) -> Items {
        Items::per_step(self.cores as usize)
    }

    fn as_exchange(&self) -> Option<Exchange> {
        Some(Exchange::Rows(self.op))
    }

    fn cost(&self, _: Timing) -> Cost {
        Cost { item_clocks: self.clocks(1), busy_items: Some(1) }
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        self.clocks(step.rows)
    }

    fn define(&self, b: &Builder) {
        let courier = Courier::new(b, self.chips);
        b.await_inputs();
        self.copy_own(b, courier.own);
        self.carry(b, &courier);
    }
}

impl AllGather {
    fn records(&self, width: usize) -> Records {
        match self.op.form {
            Form::Planes { choices } => planes(self.row_set, [self.rows, choices], width),
            Form::Panels(panels) => quantise::records(Activations { tokens: panels * PANEL, digits: 1 }, width),
            Form::LookedUp => Records::plane(self.row_set, width),
        }
    }

    fn record_bytes(&self) -> u32 {
        self.records(1).bytes.unwrap_or(PLANE_RECORD_BYTES)
    }

    /// A link idles after each message, and whole panels would leave a tenth of one empty.
    fn record_pieces(&self) -> u32 {
        if matches!(self.op.form, Form::Panels(_)) { PANEL_PIECES } else { 1 }
    }

    fn piece_bytes(&self) -> u32 {
        self.record_bytes() / self.record_pieces()
    }

    fn row_pieces(&self) -> u32 {
        self.op.blocks()[0] * self.record_pieces()
    }

    /// The block of a row's nth piece, and where in its record that piece starts.
    fn locate<'b>(&self, b: &'b Builder, index: Scalar<'b>) -> [Scalar<'b>; 2] {
        if self.record_pieces() == 1 {
            return [index, 0u32.scalar(b)];
        }
        let (block, piece) = index.split(self.record_pieces());
        [block, piece * self.piece_bytes()]
    }

    fn clocks(&self, rows: u32) -> f64 {
        let kib = f64::from(self.op.record_rows(rows) * self.op.blocks()[0]) * f64::from(self.record_bytes()) / 1024.0;
        let lone = kib.min(2.0 * f64::from(MESSAGE_BYTES >> 10));
        f64::from(self.chips - 1) * (HOP_CLOCKS + LONE_CLOCKS_PER_KIB * lone + CREW_CLOCKS_PER_KIB * (kib - lone))
    }

    /// The pieces of x that this step has filled. They are counted row by row.
    fn pieces<'b>(&self, b: &'b Builder) -> Scalar<'b> {
        let rows = b.row_count(self.row_set);
        let rows = match self.op.form {
            Form::Planes { choices } => rows * choices,
            Form::Panels(_) => rows.div_ceil(PANEL),
            Form::LookedUp => rows,
        };
        rows * self.row_pieces()
    }

    fn record<'b>(&self, row: Scalar<'b>, block: Scalar<'b>, blocks: u32) -> Scalar<'b> {
        if let Form::Panels(panels) = self.op.form { block * panels + row } else { row * blocks + block }
    }

    fn read<'b>(&self, b: &'b Builder, piece: Scalar<'b>, to: Scalar<'b>) {
        let (record, offset) = match self.op.form {
            Form::Panels(_) => {
                let (row, index) = piece.split(self.row_pieces());
                let [block, offset] = self.locate(b, index);
                (self.record(row, block, 0), offset)
            }
            _ => (piece, 0u32.scalar(b)),
        };
        b.read(X, record, offset, self.piece_bytes(), to);
    }

    /// As [`Gathering::column`], in units of so many values.
    fn column<'b>(&self, chip: Scalar<'b>, index: Scalar<'b>, unit: u32) -> Scalar<'b> {
        let run = self.op.run / unit;
        if self.op.run == self.op.share {
            return chip * run + index;
        }
        let (runs, within) = index.split(run);
        (runs * self.chips + chip) * run + within
    }

    /// Starts writing a piece of a chip's row to its place in the result.
    fn place<'b>(&self, b: &'b Builder, chip: Scalar<'b>, [row, piece]: [Scalar<'b>; 2], from: Scalar<'b>) {
        let (Gathering { form, share, run, width, .. }, [share_blocks, blocks]) = (self.op, self.op.blocks());
        let [block, offset] = self.locate(b, piece);
        let write_whole = |block| b.write(RESULT, self.record(row, block, blocks), offset, self.piece_bytes(), from);
        if form == Form::LookedUp {
            let holder = b.row_field(row, offset_of!(Row, token)) / run % self.chips;
            return b.when(holder.equals(chip), || write_whole(block));
        }
        if run.is_multiple_of(BLOCK) {
            let (block, has_padding) = (self.column(chip, block, BLOCK), share_blocks * self.chips > blocks);
            return if has_padding { b.when(block.less(blocks), || write_whole(block)) } else { write_whole(block) };
        }
        let index = b.variable(block * BLOCK);
        b.repeat(|| {
            let (column, end) = (self.column(chip, index, 1), (block * BLOCK + BLOCK).min(share));
            let run_end = if run == share { end } else { (index / run * run + run).min(end) };
            let count = (run_end - index).min(b.variable(BLOCK) - column % BLOCK);
            b.when(column.less(width), || {
                let (record, bytes) = (row * blocks + column / BLOCK, count.min(b.variable(width) - column) * 4u32);
                b.write(RESULT, record, column % BLOCK * 4u32, bytes, index % BLOCK * 4u32 + from);
            });
            index.increase(count);
            index.less(end)
        });
    }

    fn copy_own(&self, b: &Builder, at: u32) {
        let copiers = self.cores - (MAX_LINKS * CREW).min(self.cores / 2);
        let piece = b.variable((self.cores - 1).scalar(b) - b.load(words::RANK));
        b.when(piece.less(self.pieces(b).min(copiers)), || {
            b.repeat(|| {
                self.read(b, piece, at.scalar(b));
                let (row, index) = piece.split(self.row_pieces());
                b.wait();
                self.place(b, b.peek(CHIP, 0u32), [row, index], at.scalar(b));
                b.wait();
                piece.increase(copiers);
                piece.less(self.pieces(b))
            });
        });
    }

    fn carry<'b>(&self, b: &'b Builder, courier: &Courier<'b>) {
        let (most, pieces, links) = (MESSAGE_BYTES / self.piece_bytes(), self.pieces(b), b.load(words::LINKS));
        // A few records go sooner if nobody waits for a turn. Either way no message is empty.
        let couriers = b.variable(links.min(pieces));
        b.when((links * most.max(CREW)).less(pieces), || couriers.set(links * b.load(words::CREW)));
        let message = b.load(words::RANK);
        b.when(message.less(couriers), || {
            let (message, messages) = (b.variable(message), ((pieces - 1u32) / (couriers * most) + 1u32) * couriers);
            // A message's first piece, and how many it has.
            let extent = |message: Scalar<'b>| {
                let (least, longer) = self.pieces(b).split(messages);
                let count = least + (longer - message).min(1u32).max(0u32);
                (message * least + message.min(longer), count)
            };
            let gather = |(first, count): (Scalar<'b>, Scalar<'b>)| {
                b.each(count, |index| self.read(b, first + index, index * self.piece_bytes() + courier.own));
            };
            gather(extent(message));
            b.wait();
            let stage = || courier.stage(extent(message).1 * self.piece_bytes());
            stage();
            b.repeat(|| {
                let (first, count) = extent(message);
                let bytes = count * self.piece_bytes();
                message.increase(couriers);
                let hooks = Hooks {
                    refill: &|| b.when(message.less(messages), || gather(extent(message))),
                    restage: &|| b.when(message.less(messages), stage),
                    take: &|chip| {
                        b.errand(|| self.scatter(b, chip, first, [courier.other.scalar(b), bytes + courier.other]))
                    },
                };
                courier.circulate([bytes, (couriers - b.load(words::LINKS)).max(0u32)], hooks);
                message.less(messages)
            });
            courier.finish();
        });
    }

    /// For a chip's message that starts with this piece, and lies between these addresses.
    fn scatter<'b>(&self, b: &'b Builder, chip: Scalar<'b>, first: Scalar<'b>, [start, end]: [Scalar<'b>; 2]) {
        let (row, index) = first.split(self.row_pieces());
        let [row, index, from] = [row, index, start].map(|initial| b.variable(initial));
        b.repeat(|| {
            self.place(b, chip, [row, index], from);
            index.increase(1u32);
            b.when(index.equals(self.row_pieces()), || {
                index.set(0u32);
                row.increase(1u32);
            });
            from.increase(self.piece_bytes());
            from.less(end)
        });
    }
}
