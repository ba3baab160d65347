//! The layout of a paged key or value cache, and its conversions.
//!
//! A slot's page table gives a page for each 128 positions. A page is cut into *blocks* of 16 or 32 positions, and has a
//! record for each block and head. Records go to the banks in turn, so even a short context is spread over them.
//!
//! The cache of layers with a window is not in the pool. Each version of the state has a *ring* of pages for it, just long
//! enough for the window and a step, which the positions go round.
//!
//! A head that attention takes in *pieces* is stored as if each piece were a head.
//!
//! [`Side`] describes a record of the integer cache, which has 64 positions. Within a record of the other types:
//! - A position's values are packed into words: one f32, two 16-bit values or four bytes. The values of one word are 16
//!   dimensions apart, and a word is said to have that many `parts`.
//! - Words come in rows of 16. The record has the first row of every position, then the second row of every position, and
//!   so on. A vector fetched from it thus has the same 8 dimensions of 4 positions.
//! - Q8_0's f32 scales come last, 8 words for each position. A row of 16 words has those of position n of the block's
//!   first half, then those of position n of its second half.

use std::mem::offset_of;

use vttc_ir::{CacheType, Graph, Op, Type, ValueId};
use vttc_plan::integer_attention::{RECORD, Side};
use vttc_plan::lane::Attend;
use vttc_plan::lane::functions::ROUNDER;
use vttc_plan::mailbox::Row;

use super::plane::stack_rows;
use crate::builder::{Builder, Cells, Scalar, Vector};
use crate::ops::attention::is_wide;
use crate::{Name, Operand, Records, Route, Rows};

const HALF_BIAS: f32 = Attend::HALF_BIAS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheLayout {
    pub stored: CacheType,
    pub heads: usize,
    pub head_dim: usize,
    /// Pages of one slot.
    pub pages: usize,
    /// The pages of its ring, if it has one.
    pub ring: Option<usize>,
}

fn side_of(stored: CacheType) -> Option<Side> {
    match stored {
        CacheType::Int12 { .. } => Some(Side::Keys),
        CacheType::Int8 { .. } => Some(Side::Values),
        _ => None,
    }
}

const OWN_KERNELS: &str = "the integer cache has kernels of its own";

impl CacheLayout {
    pub const PAGE: usize = vttc_plan::mailbox::PAGE_POSITIONS as usize;
    /// The operand that has each slot's pages.
    pub const PAGES: Name = Name("pages");
    pub(crate) const MAX_PIECE: usize = 128;

    /// `None` unless the value is a cache. `rows` is the most that any step has.
    pub fn of(graph: &Graph, value: ValueId, context: u32, rows: u32) -> Option<CacheLayout> {
        let (Type::Cache { width, stored }, Op::Heads(op)) = (graph[value].ty, &graph[value].op) else { return None };
        let pages = (context as usize).div_ceil(Self::PAGE);
        let ring = Self::window(graph, value).map(|window| Self::ring_pages(window, rows)).filter(|&ring| ring < pages);
        let is_wide = graph.users(value).any(|user| matches!(graph[user].op, Op::Attention(shape) if is_wide(&shape)));
        let mut pieces = (32..=Self::MAX_PIECE).rev().step_by(32).filter(|_| is_wide && side_of(stored).is_none());
        let head_dim = pieces.find(|&piece| op.head_dim.is_multiple_of(piece)).unwrap_or(op.head_dim);
        Some(CacheLayout { stored, heads: width / head_dim, head_dim, pages, ring })
    }

    /// The most positions of a cache that a row attends to, if all its readers have a window.
    pub fn window(graph: &Graph, cache: ValueId) -> Option<usize> {
        let window = |user: ValueId| if let Op::Attention(op) = &graph[user].op { op.options.window } else { None };
        graph.users(cache).map(window).try_fold(1, |widest, window| Some(window?.max(widest)))
    }

    /// Those that a step's first row looks back to, and those that the step writes.
    pub fn ring_pages(window: usize, rows: u32) -> usize {
        (window - 1).div_ceil(Self::PAGE) + Self::step_pages(rows)
    }

    /// How many pages of a ring one step may write to. Full steps start at multiples of 16, and none of them need be cut short.
    pub fn step_pages(rows: u32) -> usize {
        (rows as usize + Self::PAGE - 16).div_ceil(Self::PAGE).max(2)
    }

    /// `None` unless it is the integer cache.
    pub fn side(&self) -> Option<Side> {
        side_of(self.stored)
    }

    /// The positions of a record. For the vector unit, as many as Dst holds in f32 beside attention's other vectors.
    pub fn block(&self) -> usize {
        match self.side() {
            Some(_) => RECORD,
            None if self.head_dim <= 128 => 32,
            None => 16,
        }
    }

    fn parts(&self) -> usize {
        match self.stored {
            CacheType::F32 => 1,
            CacheType::F16 | CacheType::Bf16 => 2,
            CacheType::Q8_0 | CacheType::Int12 { .. } | CacheType::Int8 { .. } => 4,
        }
    }

    fn word_rows(&self) -> usize {
        (self.head_dim / 16).div_ceil(self.parts())
    }

    fn scales_offset(&self) -> usize {
        64 * self.word_rows() * self.block()
    }

    pub fn record_bytes(&self) -> usize {
        match self.side() {
            Some(side) => side.record_bytes(self.head_dim),
            None => self.scales_offset() + if self.stored == CacheType::Q8_0 { 32 * self.block() } else { 0 },
        }
    }

    pub fn records_in_page(&self) -> usize {
        self.heads * Self::PAGE / self.block()
    }

    /// The cache as an operand.
    pub(crate) fn records(&self) -> Records {
        let rows = if self.ring.is_some() { Rows::Versions } else { Rows::Pages };
        Records::new(self.record_bytes(), rows, self.ring.unwrap_or(1) * self.records_in_page())
    }

    /// The operand through which [`CacheLayout::place`] finds a page.
    pub(crate) fn page_table() -> Operand {
        Self::PAGES.read(Records::WORDS).by(Route::Local)
    }

    /// The record of a head at a [`CacheLayout::place`].
    pub fn record_of(&self, place: usize, head: usize) -> usize {
        place / self.block() * self.heads + head
    }

    /// The values that a record holds for a position.
    pub fn decode(&self, record: &[u8], position: usize, out: &mut [f32]) {
        if let Some(side) = self.side() {
            return side.decode(record, position, out);
        }
        let (block, position) = (self.block(), position % self.block());
        let word = |offset: usize| u32::from_le_bytes(record[offset..][..4].try_into().expect("four bytes"));
        for (dimension, out) in out.iter_mut().enumerate() {
            let (row, part) = (dimension / 16 / self.parts(), dimension / 16 % self.parts());
            let bits = word(64 * (row * block + position) + 4 * (dimension % 16)) >> (32 / self.parts() * part);
            *out = match self.stored {
                CacheType::Int12 { .. } | CacheType::Int8 { .. } => unreachable!("{OWN_KERNELS}"),
                CacheType::F32 => f32::from_bits(bits),
                CacheType::Bf16 => f32::from_bits(bits << 16),
                CacheType::F16 => f32::from_bits(((bits << 16) as i32 >> 3) as u32 & 0x8FFF_E000) * HALF_BIAS,
                CacheType::Q8_0 => {
                    let scales = self.scales_offset() + 64 * (position % (block / 2)) + 32 * (position / (block / 2));
                    (f32::from(bits as u8) - 128.0) * f32::from_bits(word(scales + 4 * (dimension / 32)))
                }
            };
        }
    }

    /// Where a position of a row's sequence is, among the positions of all pages.
    pub(crate) fn place<'b>(&self, b: &'b Builder, row: Scalar<'b>, position: Scalar<'b>) -> Scalar<'b> {
        let (index, within) = position.split(Self::PAGE);
        let page = match self.ring {
            Some(ring) => b.row_field(row, offset_of!(Row, state_to)) * ring + index % ring,
            None => b.peek(Self::PAGES, (b.row_field(row, offset_of!(Row, slot)) * self.pages + index) * 4u32),
        };
        page * Self::PAGE + within
    }

    /// [`CacheLayout::record_of`] on a core, for a position of a row's sequence.
    pub(crate) fn locate<'b>(&self, b: &'b Builder, row: Scalar<'b>, [head, position]: [Scalar<'b>; 2]) -> Scalar<'b> {
        self.place(b, row, position) / self.block() * self.heads + head
    }

    /// The scratch memory that storing a head takes: for its words, and then for its scales.
    pub(crate) fn staging_bytes(&self) -> usize {
        256 * (self.word_rows().div_ceil(4) + 1)
    }

    /// Writes a head, given as spread rows, to its place in a record.
    pub(crate) fn store<'b>(
        &self,
        b: &'b Builder,
        head: Cells<'b>,
        operand: Name,
        [record, position, staged]: [Scalar<'b>; 3],
    ) {
        let within = position % self.block();
        if self.stored == CacheType::Q8_0 {
            let (scales, staged) = (b.cells(2), staged + (self.staging_bytes() - 256));
            quantise(b, head, scales);
            scales.flush(staged);
            let (side, row) = within.split(self.block() / 2);
            b.write(operand, record, row * 64u32 + side * 32u32 + self.scales_offset(), 32u32, staged);
        }
        let words = b.cells(2 * self.word_rows().div_ceil(4));
        for run in 0..self.word_rows().div_ceil(4) {
            for part in 0..self.parts() {
                let stacked = stack_rows(b, head, std::array::from_fn(|row| (4 * run + row) * self.parts() + part));
                for (parity, values) in stacked.into_iter().enumerate() {
                    let (cell, bits) = (words.at(2 * run + parity), self.narrow(values) << (32 / self.parts() * part));
                    cell.set(if part == 0 { bits } else { bits | cell });
                }
            }
        }
        words.flush(staged);
        b.each(self.word_rows(), |row| {
            b.write(operand, record, (row * self.block() + within) * 64u32, 64u32, row * 64u32 + staged)
        });
    }

    /// The stored bits, at the low end of each lane.
    fn narrow<'b>(&self, values: Vector<'b>) -> Vector<'b> {
        let round_off =
            |x: Vector<'b>, bits: usize| x.int_add(x >> bits & 1u32).int_add((1u32 << (bits - 1)) - 1) >> bits;
        match self.stored {
            CacheType::Int12 { .. } | CacheType::Int8 { .. } => unreachable!("{OWN_KERNELS}"),
            CacheType::F32 | CacheType::Q8_0 => values,
            CacheType::Bf16 => round_off(values, 16),
            CacheType::F16 => round_off(values.abs().min(65504.0) * (1.0 / HALF_BIAS), 13) | values >> 31 << 15,
        }
    }

    /// What the vectors of [`Block::vector`] must be multiplied by.
    pub(crate) fn factor(&self) -> f32 {
        if self.stored == CacheType::F16 { HALF_BIAS } else { 1.0 }
    }
}

/// Replaces spread rows by bytes with 128 added, and puts each 32 values' scale in both halves of the first row.
fn quantise<'b>(b: &'b Builder, head: Cells<'b>, scales: Cells<'b>) {
    scales.fill(0.0);
    for index in 0..head.iter().count() / 4 {
        let run = head.part(4 * index, 4);
        let maximum = run.iter().map(Vector::abs).reduce(Vector::max).expect("four vectors").row_max().max(1e-30);
        let own_lane = b.constant(1u32).greater(b.word_index() & 6u32 ^ (index as u32 & 6));
        scales.at(index % 2).set((maximum * (1.0 / 127.0)) & own_lane | scales.at(index % 2));
        let inverse = maximum.reciprocal() * 127.0;
        run.iter().for_each(|values| values.set(values.mul_add(inverse, ROUNDER + 128.0) & 0xFFu32));
    }
}

/// A record as f32 in Dst.
#[derive(Clone, Copy)]
pub(crate) struct Block<'b> {
    layout: CacheLayout,
    values: Cells<'b>,
    scales: Cells<'b>,
}

impl<'b> Block<'b> {
    pub fn new(b: &'b Builder, layout: CacheLayout) -> Block<'b> {
        let values = b.cells(layout.parts() * layout.word_rows() * layout.block() / 2);
        Block { layout, values, scales: b.cells(layout.block() / 4) }
    }

    /// The same cells, for records that are no larger.
    pub fn reused_for(self, layout: CacheLayout) -> Block<'b> {
        Block { layout, ..self }
    }

    /// For positions `4 * quad` to `4 * quad + 3`: the vector that matches cell `index` of a head's spread rows.
    pub fn vector(&self, quad: usize, index: usize) -> Vector<'b> {
        let (layout, row) = (&self.layout, index / 2);
        let place = row % layout.parts() * layout.word_rows() + row / layout.parts();
        self.values.at((place * layout.block() / 4 + quad) * 2 + index % 2)
    }

    /// Fetches a record and widens it in place. Positions outside `masks` may hold anything, and become zero.
    pub fn fetch(&self, b: &'b Builder, address: Scalar<'b>, masks: Cells<'b>) {
        let (layout, quads) = (&self.layout, self.layout.block() / 4);
        self.values.part(0, layout.word_rows() * 2 * quads).fetch(address);
        if layout.stored == CacheType::Q8_0 {
            self.scales.fetch(address + layout.scales_offset());
        }
        for quad in 0..quads {
            let mask = match layout.stored {
                CacheType::F16 => masks.at(quad) & 0x8FFF_E000u32,
                CacheType::Bf16 => masks.at(quad) & 0xFFFF_0000u32,
                _ => masks.at(quad),
            };
            // A word's own cell takes its first part, so that goes last.
            for run in (0..layout.head_dim / 32).rev() {
                let scale = (layout.stored == CacheType::Q8_0).then(|| {
                    let place = (run as u32 & 6) + 8 * (2 * quad / quads) as u32;
                    let own_lane = b.constant(1u32).greater(b.word_index() & 14u32 ^ place);
                    (self.scales.at(quad % (quads / 2) * 2 + run % 2) & own_lane & mask).row_max()
                });
                for (parity, row) in [(0, 2 * run + 1), (0, 2 * run), (1, 2 * run + 1), (1, 2 * run)] {
                    let part = row % layout.parts();
                    let word = self.vector(quad, 2 * (row - part) + parity);
                    let value = match (layout.stored, scale) {
                        (_, Some(scale)) => ((word >> (8 * part) & 0xFFu32).to_float() - 128.0) * scale,
                        (CacheType::F16, _) => (word << (16 - 16 * part)).shift_right_signed(3),
                        (CacheType::Bf16, _) => word << (16 - 16 * part),
                        _ => word,
                    };
                    self.vector(quad, 2 * row + parity).set(value & mask);
                }
            }
        }
    }
}
