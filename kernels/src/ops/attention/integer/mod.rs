//! Attention over the integer cache, on the matrix unit. [`vttc_plan::integer_attention`] defines its arithmetic.
//!
//! The queries of a KV head are numbered row by row, and those of one sequence are cut into *bundles* of 16. Each KV head
//! has some *ways*, and an item is one of them:
//! - With many rows, the bundles are dealt out to the ways, so that each has early and late ones. With a short window they
//!   all take equally long, and each way gets neighbours. An item takes its bundles through all their blocks together, and writes
//!   their results.
//! - With one row, the blocks are dealt out. An item writes a *partial* for each, and [`Merge`] adds those up.
//!
//! Either way the blocks are added in order, so the bits are the same.

mod blocks;
mod merge;
mod queries;
mod sums;

use std::mem::offset_of;

use vttc_ir::Attention;
use vttc_plan::activations::MAX_TOKENS;
use vttc_plan::integer_attention::{BLOCK, IntegerAttend, Output, SLICE, Side};
use vttc_plan::lane::{CELLS, Shortcut};
use vttc_plan::mailbox::Row;
use vttc_plan::{Target, abi};

pub use self::merge::Merge;
use super::{KEYS, PARTIALS, QUERIES, SINKS, VALUES};
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Statement};
use crate::lower::attend::{BUNDLE, FACES, TALLY_BYTES, WEIGHT_BYTES, control, row};
use crate::ops::common::cache::CacheLayout;
use crate::ops::common::limits;
use crate::ops::common::plane::Plane;
use crate::{Cost, Items, Kernel, Name, Operand, PromptStep, RESULT, Records, RowSet, Rows, Timing};

/// A record for each core, which its items work in. Scratch memory would be taken from every other stage too.
pub const ROOM: Name = Name("room");

/// The most room that an item of a narrow step takes, unless a single bundle needs more.
const NARROW_ROOM: usize = 480 << 10;
/// A wide step would rather have fewer rows than less room.
const LEAST_WIDE_ROOM: usize = 200 << 10;
/// A larger block has only one buffer.
const MOST_READ_AHEAD: usize = 104 << 10;
const _: () = assert!(MOST_READ_AHEAD <= abi::BLOCK_BYTES as usize);
/// The values of a head that a half of Dst has sums for.
const STRIP: usize = FACES * SLICE;
/// No context is longer, and the queries of this many positions can still be counted.
const LONGEST_WINDOW: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attend {
    pub op: Attention,
    pub keys: CacheLayout,
    pub values: CacheLayout,
    /// The most rows of a step.
    pub tokens: usize,
    pub cores: usize,
    /// Of a party. Each party reads all blocks again.
    most_bundles: usize,
}

impl Kernel for Attend {
    fn name(&self) -> String {
        "attend in integers".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let plane = || Records::plane(RowSet::All, self.width());
        let mut operands = vec![
            Operand::step(),
            if self.has_partials() { PARTIALS.written(self.partials()) } else { RESULT.written(plane()) },
            // A party reads all its queries before it writes their results.
            Operand { may_be_overwritten: !self.has_partials(), ..QUERIES.read(plane()) },
            KEYS.read(self.keys.records()).looked_up(),
            VALUES.read(self.values.records()).looked_up(),
            CacheLayout::page_table(),
        ];
        operands.extend(self.sinks().filter(|_| !self.has_partials()));
        operands.push(ROOM.written(Records::list(Room::new(self).bytes, self.cores)));
        operands
    }

    fn items(&self) -> Items {
        Items::per_step(self.op.kv_heads * self.ways())
    }

    fn limits(&self) -> Result<(), String> {
        let (head_dim, group) = (self.op.head_dim, self.group());
        limits::require(IntegerAttend::takes(head_dim, group) && self.op.options.latent.is_none(), || {
            format!("the integer cache cannot serve {group} query heads of {head_dim} for each KV head; try --kv f16")
        })
    }

    /// A short context has one block, and so one item for each KV head.
    fn cost(&self, timing: Timing) -> Cost {
        let bundles = self.group().div_ceil(BUNDLE) as f64;
        let item_clocks = ITEM_CLOCKS + bundles * (self.bundle_clocks() + self.edge_clocks()) + timing.dram_wait;
        Cost { item_clocks, busy_items: Some(self.op.kv_heads as u32) }
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        let (bundles, ways) = (self.bundles(step.rows as usize), self.ways());
        let (blocks, own) = (step.visible(self.window()) / BLOCK as f64 + 0.5, bundles.div_ceil(ways));
        let edges = (own * self.items_of_a_core(ways.min(bundles))) as f64 * self.edge_clocks();
        blocks * self.block_clocks(bundles, ways.min(bundles)) + edges
    }

    fn define(&self, b: &Builder) {
        let Attention { kv_heads, head_dim, options, .. } = self.op;
        b.offer(Shortcut::IntegerAttend(IntegerAttend {
            kv_heads: kv_heads as u16,
            group: self.group() as u16,
            head_dim: head_dim as u16,
            pages: self.keys.pages as u32,
            ring: self.keys.ring.map(|ring| ring as u32),
            window: self.window().map(|window| window as u32),
            query_factor: self.query_factor().to_bits(),
            output: match self.has_partials() {
                true => Output::Partials { records: self.partial_records() as u32 },
                false => Output::Whole { rows: self.tokens as u32, sinks: options.sinks },
            },
        }));
        let (way, kv_head) = b.item().split(kv_heads);
        let (room, dst) = (Room::new(self), b.cells(CELLS.into()));
        let item = Item { b, kernel: *self, room, notes: Notes::new(b, room.bundles), dst, kv_head };
        if self.has_partials() { item.lone_row(way) } else { item.many_rows(way) }
    }
}

/// Fitted to the emulator: what an item takes besides its bundles.
const ITEM_CLOCKS: f64 = 3000.0;
/// What a party takes for each block besides them, and the bytes that DRAM gives in a clock when all ways read the same records.
const PARTY_CLOCKS: f64 = 4000.0;
const SHARED_READ_RATE: f64 = 290.0;

impl Attend {
    /// `free` is what each core's L1 has left in a wide step.
    pub fn new(op: Attention, [keys, values]: [CacheLayout; 2], tokens: usize, cores: usize, free: usize) -> Attend {
        let attend = Attend { op, keys, values, tokens, cores, most_bundles: 1 };
        let budget = if attend.is_wide() { free.max(LEAST_WIDE_ROOM) } else { NARROW_ROOM };
        let Room { queries, bytes, .. } = Room::with_bundles(&attend, 1);
        let most_bundles = (budget.saturating_sub(queries) / (bytes - queries)).clamp(1, 2 * row::MOST_BUNDLES);
        Attend { most_bundles, ..attend }
    }

    /// Its buffers are then at the top of L1, where wide products have their blocks.
    fn is_wide(&self) -> bool {
        self.tokens > MAX_TOKENS as usize
    }

    /// Whether [`Merge`] must follow.
    pub fn has_partials(&self) -> bool {
        self.tokens == 1
    }

    /// The clocks of taking one bundle through one block. The SFPU sets the pace of scoring, or else the matrix unit.
    fn bundle_clocks(&self) -> f64 {
        let slices = (self.op.head_dim / SLICE) as f64;
        (350.0 * self.quads() as f64).max(100.0 * slices) + 80.0 * slices + 200.0
    }

    /// The clocks of rounding a bundle's queries, and of writing its results.
    fn edge_clocks(&self) -> f64 {
        6.5 * (self.quads() * self.op.head_dim) as f64
    }

    fn group(&self) -> usize {
        self.op.heads / self.op.kv_heads
    }

    fn width(&self) -> usize {
        self.op.heads * self.op.head_dim
    }

    /// A head's values take this many words in the room, so that each head starts a pair of cells.
    fn padded_head(&self) -> usize {
        self.op.head_dim.next_multiple_of(64)
    }

    /// The start and the length of each part of a head that is taken at once.
    fn strips(&self) -> impl Iterator<Item = (usize, usize)> + Clone + use<> {
        let head_dim = self.op.head_dim;
        (0..head_dim).step_by(STRIP).map(move |start| (start, STRIP.min(head_dim - start)))
    }

    fn window(&self) -> Option<usize> {
        self.op.options.window.filter(|&window| window < LONGEST_WINDOW)
    }

    /// Neighbouring bundles see the same blocks, so that a party of them reads fewer.
    fn deals_runs(&self) -> bool {
        self.is_wide() && self.window().is_some_and(|window| window <= 2 * self.tokens)
    }

    fn query_factor(&self) -> f32 {
        self.op.options.scale * std::f32::consts::LOG2_E
    }

    /// Of a KV head.
    fn bundles(&self, rows: usize) -> usize {
        (rows * self.group()).div_ceil(BUNDLE)
    }

    /// Every way reads all blocks, so in a wide step fewer ways can be quicker.
    fn ways(&self) -> usize {
        let most = (Target::CORES as usize / self.op.kv_heads).max(1);
        let least = if self.is_wide() { most.div_ceil(3) } else { most };
        let clocks = |ways: &usize| self.block_clocks(self.bundles(self.tokens), *ways) as u64;
        (least..=most).rev().min_by_key(clocks).expect("there is a way")
    }

    fn items_of_a_core(&self, ways: usize) -> usize {
        (ways * self.op.kv_heads).div_ceil(self.cores)
    }

    /// The clocks of taking so many bundles of each KV head through one block.
    fn block_clocks(&self, bundles: usize, ways: usize) -> f64 {
        let (own, room) = (bundles.div_ceil(ways), Room::with_bundles(self, 1));
        let parties = own.div_ceil(self.most_bundles);
        let each = own as f64 * self.bundle_clocks() + parties as f64 * PARTY_CLOCKS;
        let computing = each * self.items_of_a_core(ways) as f64;
        let reading = (parties * ways * self.op.kv_heads * room.buffer_bytes) as f64 / SHARED_READ_RATE;
        computing.max(reading)
    }

    /// The fours of a bundle's queries that can be there.
    fn quads(&self) -> usize {
        if self.tokens * self.group() <= BUNDLE / 2 { 2 } else { 4 }
    }

    /// Of one head: enough for all the blocks that a row can see.
    fn partial_records(&self) -> usize {
        let all = self.keys.pages * CacheLayout::PAGE / BLOCK;
        self.window().map_or(all, |window| all.min((window - 1).div_ceil(BLOCK) + 1)).div_ceil(Output::RECORD_BLOCKS)
    }

    fn partial_bytes(&self) -> usize {
        Output::SUMS + 4 * Output::RECORD_BLOCKS * self.padded_head()
    }

    fn partials(&self) -> Records {
        Records::new(self.partial_bytes(), Rows::Of(RowSet::All), self.op.heads * self.partial_records())
    }

    fn sinks(&self) -> Option<Operand> {
        self.op.options.sinks.then(|| SINKS.read(Records::vector(self.op.heads)))
    }

    /// Starts reading the sinks, if there are any, and returns their address.
    fn read_sinks(&self, b: &Builder) -> Option<u32> {
        self.op.options.sinks.then(|| {
            let (heads, at) = (self.op.heads, b.scratch(4 * self.op.heads));
            Plane { operand: SINKS, width: heads }.read(b, 0u32, 0u32, heads.next_multiple_of(16), at);
            at
        })
    }

    /// The first block that a query at this position sees.
    fn first_block<'b>(&self, b: &'b Builder, position: Scalar<'b>) -> Scalar<'b> {
        self.window().map_or(0u32.scalar(b), |window| (position - (window - 1)).max(0u32) / BLOCK)
    }
}

fn position_of<'b>(b: &'b Builder, row: Scalar<'b>) -> Scalar<'b> {
    b.row_field(row, offset_of!(Row, position))
}

/// The parts of a core's record of [`ROOM`], by their offsets.
#[derive(Clone, Copy)]
struct Room {
    /// The most bundles that an item takes at once.
    bundles: usize,
    /// In a narrow step the buffers come first. Each has a block's key digits, its values and four faces of ones.
    buffers: usize,
    buffer_bytes: usize,
    values: usize,
    ones: usize,
    /// Each bundle has its part of these; see [`crate::lower::attend`].
    queries: usize,
    query_bytes: usize,
    weights: usize,
    /// For each strip, for each query. The queries lie here first, as they are read.
    sums: usize,
    sum_bytes: usize,
    bytes: usize,
}

impl Room {
    fn new(kernel: &Attend) -> Room {
        let all = kernel.bundles(kernel.tokens);
        if kernel.has_partials() {
            return Room::with_bundles(kernel, all);
        }
        let wanted = all.div_ceil(kernel.ways());
        Room::with_bundles(kernel, wanted.div_ceil(wanted.div_ceil(kernel.most_bundles)))
    }

    fn with_bundles(kernel: &Attend, bundles: usize) -> Room {
        let head_dim = kernel.op.head_dim;
        let values = 2 * Side::Keys.digit_bytes(head_dim);
        let ones = values + 2 * Side::Values.digit_bytes(head_dim);
        let buffer_bytes = ones + 1024;
        let buffers = if buffer_bytes <= MOST_READ_AHEAD { 2 } else { 1 };
        let (query_bytes, sum_bytes) = (1024 * (head_dim / SLICE + 1), 4 * BUNDLE * kernel.padded_head());
        let queries = if kernel.is_wide() { 0 } else { buffers * buffer_bytes };
        let each = query_bytes + sum_bytes + WEIGHT_BYTES as usize;
        let weights = queries + bundles * query_bytes;
        let (sums, bytes) = (weights + bundles * WEIGHT_BYTES as usize, queries + bundles * each);
        Room { bundles, buffers, buffer_bytes, values, ones, queries, query_bytes, weights, sums, sum_bytes, bytes }
    }
}

const FACTORS_BYTES: usize = 4 * Side::FACTOR_BYTES;

/// An item's scratch memory.
#[derive(Clone, Copy)]
struct Notes {
    /// For the even bundles and for the odd ones: the last block's lifts and totals, and the bases and totals so far.
    tallies: [u32; 2],
    states: [u32; 2],
    control: u32,
    /// For each buffer, its block's units and then its scales.
    factors: u32,
}

impl Notes {
    fn new(b: &Builder, bundles: usize) -> Notes {
        let by_parity = || [(); 2].map(|()| b.scratch(bundles.div_ceil(2) * TALLY_BYTES as usize));
        Notes {
            tallies: by_parity(),
            states: by_parity(),
            control: b.scratch(control::BYTES),
            factors: b.scratch(2 * FACTORS_BYTES),
        }
    }
}

/// Where a bundle's part of the tallies or of the states is.
fn part_of<'b>([even, odd]: [u32; 2], bundle: Scalar<'b>) -> Scalar<'b> {
    (bundle & 1u32) * (odd - even) + bundle / 2u32 * TALLY_BYTES + even
}

#[derive(Clone, Copy)]
struct Item<'b> {
    b: &'b Builder,
    kernel: Attend,
    room: Room,
    notes: Notes,
    /// All cells. Each part of the program lays them out anew.
    dst: Cells<'b>,
    kv_head: Scalar<'b>,
}

/// Bundles of one sequence that go through its blocks together.
#[derive(Clone, Copy)]
struct Party<'b> {
    /// The sequence's first row of the step, and how many queries it has.
    row: Scalar<'b>,
    queries: Scalar<'b>,
    /// The first query of the first bundle, and the queries from there to the next bundle's.
    first: Scalar<'b>,
    stride: usize,
    bundles: Scalar<'b>,
}

impl<'b> Item<'b> {
    /// The address of a part of the room.
    fn at(self, offset: usize) -> Scalar<'b> {
        let index = self.b.position_of(ROOM);
        self.b.yielding(|to| Statement::Argument { to, index }) + offset
    }

    /// The address of the first or the second buffer.
    fn buffer_at(self, buffer: Scalar<'b>) -> Scalar<'b> {
        buffer * self.room.buffer_bytes + if self.kernel.is_wide() { abi::BLOCKS.scalar(self.b) } else { self.at(0) }
    }

    /// The address of a bundle's sums for the strip that starts at this value of a head.
    fn sums_at(self, bundle: Scalar<'b>, start: usize) -> Scalar<'b> {
        bundle * self.room.sum_bytes + self.at(self.room.sums + 4 * BUNDLE * start)
    }

    fn lone_row(self, way: Scalar<'b>) {
        let Item { b, kernel, room, .. } = self;
        let [row, queries, bundles] = [0, kernel.group(), room.bundles].map(|number| number.scalar(b));
        let position = position_of(b, row);
        let first_block = kernel.first_block(b, position);
        let block = b.variable(first_block + way);
        b.when((block * BLOCK).less(position + 1u32), || {
            b.await_inputs();
            let party = Party { row, queries, first: row, stride: BUNDLE, bundles };
            let share_alike = |_| (0..room.bundles).for_each(|bundle| self.shares(bundle).fill(1.0));
            self.blocks(party, (block, kernel.ways()), share_alike, || self.write_partials(block - first_block));
            b.wait();
        });
    }

    fn many_rows(self, way: Scalar<'b>) {
        let Item { b, kernel, room, .. } = self;
        let (ways, sinks) = (kernel.ways(), kernel.read_sinks(b));
        b.await_inputs();
        // The deal goes on from one sequence to the next. This is the next bundle of it, or run of bundles, that falls to this way.
        let (row, turn, in_runs) = (b.variable(0u32), b.variable(way), kernel.deals_runs());
        b.repeat(|| {
            let rows = self.rows_of_sequence(row);
            let queries = rows * kernel.group();
            let all = queries.div_ceil(BUNDLE);
            let run = if in_runs { all.div_ceil(all.div_ceil(ways * room.bundles) * ways) } else { 1u32.scalar(b) };
            let turns = all.div_ceil(run);
            b.when(turn.less(turns), || {
                b.repeat(|| {
                    let (bundles, stride) = match in_runs {
                        true => ((all - turn * run).min(run), BUNDLE),
                        false => ((all - turn).div_ceil(ways).min(room.bundles), BUNDLE * ways),
                    };
                    let party = Party { row, queries, first: turn * run * BUNDLE, stride, bundles };
                    let block = b.variable(kernel.first_block(b, position_of(b, row) + party.first / kernel.group()));
                    self.blocks(party, (block, 1), |bundles| self.tally(bundles), || {});
                    self.write_results(party, sinks);
                    turn.increase(if in_runs { ways.scalar(b) } else { bundles * ways });
                    turn.less(turns)
                })
            });
            turn.set(turn - turns);
            row.increase(rows);
            row.less(b.row_count(RowSet::All))
        });
        b.wait();
    }

    /// How many rows from this one on are of its sequence, whose rows all follow one another.
    fn rows_of_sequence(self, row: Scalar<'b>) -> Scalar<'b> {
        let b = self.b;
        let slot = |row: Scalar<'b>| b.row_field(row, offset_of!(Row, slot));
        let (own, known, most) = (slot(row), b.variable(1u32), b.variable(b.row_count(RowSet::All) - row));
        // Most sequences have one row or all the rest, so those are tried before any halving.
        b.when(slot(row + most - 1u32).equals(own), || known.set(most));
        let tried = b.variable(2u32);
        b.when(known.less(most), || {
            b.repeat(|| {
                let found = slot(row + tried - 1u32);
                b.when(found.equals(own), || known.set(tried));
                b.when(found.differs(own), || most.set(tried - 1u32));
                tried.set((known + most + 1u32) / 2u32);
                known.less(most)
            })
        });
        known
    }
}
