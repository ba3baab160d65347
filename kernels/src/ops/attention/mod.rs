//! Attention over the paged KV cache, in two kernels.
//!
//! The cache holds positions in blocks of 16 or 32. So that many cores can work on one KV head, its blocks are split
//! into a fixed number of *ways*: with w ways, way n has blocks n, n + w, n + 2w and so on.
//!
//! [`Attend`] computes a softmax over the blocks of one way, and writes it out as a *partial*: the largest score, the
//! total weight, and the weighted sum of the values. [`Merge`] joins the partials of each query head, in the order of
//! the ways. The order of every sum is thus fixed, and which core does what changes no bit.
//!
//! A *query* is one query head of one row. Those of a KV head are numbered row by row, and an item of [`Attend`] takes a
//! run of them, so that the rows of a prompt share the work of reading a block.
//!
//! [`Wide`] takes the place of [`Attend`] where a block's keys or values do not fit Dst at once.

mod blocks;
pub mod integer;
mod merge;
mod softmax;
mod wide;

use std::mem::offset_of;

use vttc_ir::{Attention, CacheType};
use vttc_plan::Target;
use vttc_plan::lane::{self, Shortcut};
use vttc_plan::mailbox::Row;

pub use self::merge::Merge;
use self::softmax::Head;
pub use self::wide::{Wide, is_wide};
use crate::builder::{Builder, IntoScalar, Scalar};
use crate::ops::common::cache::CacheLayout;
use crate::ops::common::{limits, plane};
use crate::{Cost, Items, Kernel, Name, Operand, PromptStep, Records, RowSet, Rows, Timing};

pub const QUERIES: Name = Name("queries");
pub const KEYS: Name = Name("keys");
pub const VALUES: Name = Name("values");
pub const LATENT_QUERIES: Name = Name("latent queries");
pub const SINKS: Name = Name("sinks");
pub const PARTIALS: Name = Name("partials");

/// Of a prompt, for each query head and each value of a key that it meets.
const CLOCKS_PER_VALUE: f64 = 0.4;
/// More ways cost more in merging than they save.
const MAX_WAYS: usize = 32;
/// For the records of an item's queries.
const SCRATCH_BYTES: usize = 40 << 10;

/// An item is one way of one KV head, for a run of queries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attend {
    pub op: Attention,
    pub cache: CacheLayout,
    /// The most rows of a step.
    pub tokens: usize,
}

impl Kernel for Attend {
    fn name(&self) -> String {
        "attend".into()
    }

    fn operands(&self) -> Vec<Operand> {
        vec![
            Operand::step(),
            PARTIALS.written(self.partials()),
            QUERIES.read(Records::plane(RowSet::All, self.op.heads * self.op.head_dim)),
            KEYS.read(self.cache.records()).looked_up(),
            VALUES.read(self.cache.records()).looked_up(),
            CacheLayout::page_table(),
        ]
    }

    fn items(&self) -> Items {
        Items::per_step(self.op.kv_heads * self.ways() * self.most_runs())
    }

    fn limits(&self) -> Result<(), String> {
        limits::wide_head_size(self.op.head_dim)?;
        limits::at_most(self.group(), "query heads for each KV head", lane::Attend::MAX_GROUP)
    }

    /// A short context fills only the first way. The cache is converted once, and the rest runs for each query head.
    fn cost(&self, timing: Timing) -> Cost {
        let item_clocks = timing.one_pass() * (0.3 + 0.7 * self.group() as f64) + timing.dram_wait;
        Cost { item_clocks, busy_items: Some(self.op.kv_heads as u32) }
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        let values = (self.op.heads * self.op.head_dim) as f64 * step.visible(self.op.options.window);
        step.shared(CLOCKS_PER_VALUE * values * f64::from(step.rows), self.items().count)
    }

    fn define(&self, b: &Builder) {
        self.offer_shortcut(b);
        self.one_item(b);
    }
}

/// The positions that a row attends to, and the blocks that hold them. The ends are exclusive.
struct Visible<'b> {
    start: Scalar<'b>,
    end: Scalar<'b>,
    first_block: Scalar<'b>,
    end_block: Scalar<'b>,
}

impl Attend {
    /// It fixes the order of the sums, so it must not depend on the number of cores or chips that a plan uses.
    fn ways(&self) -> usize {
        let [heads, kv_heads] = self.op.options.share_of.unwrap_or([self.op.heads, self.op.kv_heads]);
        let items = if is_wide(&self.op) { heads } else { kv_heads };
        (Target::CORES as usize / items).clamp(1, MAX_WAYS)
    }

    /// A partial starts with 64 words, in which the largest score and the total weight alternate. The weighted sum of
    /// the values follows.
    fn partial_bytes(&self) -> usize {
        256 + 128 * plane::cells_for(self.op.value_dim())
    }

    fn visible<'b>(&self, b: &'b Builder, row: Scalar<'b>) -> Visible<'b> {
        let end = b.row_field(row, offset_of!(Row, position)) + 1u32;
        let start = self.op.options.window.map_or(0u32.scalar(b), |window| (end - window.min(1 << 30)).max(0u32));
        let block = self.cache.block();
        Visible { start, end, first_block: start / block, end_block: end.div_ceil(block) }
    }

    /// The query heads of each KV head.
    fn group(&self) -> usize {
        self.op.heads / self.op.kv_heads
    }

    /// The most queries of an item. Runs are short enough to give each core one even if only the first way has blocks,
    /// but never shorter than a row's queries.
    fn longest_run(&self) -> usize {
        let room = SCRATCH_BYTES / (128 * Head::lengths(self).iter().sum::<usize>());
        (self.tokens * self.group()).div_ceil(self.ways()).min(room).max(self.group())
    }

    fn most_runs(&self) -> usize {
        (self.tokens * self.group()).div_ceil(self.longest_run())
    }

    fn partials(&self) -> Records {
        Records::new(self.partial_bytes(), Rows::Of(RowSet::All), self.op.heads * self.ways())
    }

    fn query_factor(&self) -> f32 {
        self.op.options.scale * self.cache.factor()
    }

    fn offer_shortcut(&self, b: &Builder) {
        if self.cache.stored == CacheType::F16 && self.op.options.window.is_none() {
            b.offer(Shortcut::Attend(lane::Attend {
                kv_heads: self.op.kv_heads as u16,
                group: self.group() as u16,
                head_dim: self.op.head_dim as u16,
                block: self.cache.block() as u16,
                page: CacheLayout::PAGE as u16,
                pages: self.cache.pages as u32,
                ways: self.ways() as u16,
                query_factor: self.query_factor().to_bits(),
            }));
        }
    }
}
