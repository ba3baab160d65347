//! The host's twin of attention over the integer cache. It has items of its own: a block of a KV head for a lone row, or
//! else some rows of a KV head, which share the work of widening each block.

mod block;

use std::mem::offset_of;
use std::ops::Range;

use vttc_plan::Access;
use vttc_plan::integer_attention::*;
use vttc_plan::lane::VectorOp;
use vttc_plan::lane::functions::{Lanes, reciprocal};
use vttc_plan::mailbox::{PAGE_POSITIONS, Row, Step};
use vttc_plan::tile::TILE_COLUMNS;
use zerocopy::{IntoBytes, transmute};

use self::block::{Block, Tally, round_query, scale_query};
use super::memory::Memory;
use super::vectors::{Arithmetic, Vector, add, lanes, mul, row_sum};
use super::words::{BLOCK_LINES, Line, Pair, QUAD, Words};

/// The queries that an item should have.
const QUERIES: usize = 256;
/// With fewer KV heads than this, even a few rows are cut in two.
const FEWEST_ITEMS: usize = 8;
/// Those whose units, bases and shares are worked out together, one in each lane.
const LANES: usize = 32;

/// A command, and the memory that it runs on.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub op: &'a IntegerAttend,
    pub operands: &'a [Access],
    pub memory: &'a Memory,
}

/// The positions of a task's operands.
const STEP: usize = 0;
const CACHES: [(usize, Side); 2] = [(3, Side::Keys), (4, Side::Values)];
const PAGES: usize = 5;
const SINKS: usize = 6;

impl Task<'_> {
    fn field(self, row: usize, field: usize) -> Result<usize, String> {
        Ok(self.memory.row_field(&self.operands[STEP], row as u32, field)? as usize)
    }

    /// The positions that a row sees.
    fn seen(self, row: usize) -> Result<Range<usize>, String> {
        let end = self.field(row, offset_of!(Row, position))? + 1;
        if end > self.memory.manifest().context as usize {
            return Err("a row lies beyond the context".into());
        }
        Ok(self.op.window.map_or(0, |window| end.saturating_sub(window as usize))..end)
    }

    /// How many rows the step has, and how many an item takes. Few rows still make items for several threads.
    fn rows(self, most: u32) -> Result<[usize; 2], String> {
        let rows = self.memory.peek(&self.operands[STEP], offset_of!(Step, rows) as u32)?.clamp(1, most) as usize;
        let least = FEWEST_ITEMS.div_ceil(self.op.kv_heads.into());
        let parts = (rows * usize::from(self.op.group)).div_ceil(QUERIES).max(least.min(2));
        Ok([rows, rows.div_ceil(parts)])
    }

    pub fn items(self) -> Result<u32, String> {
        let each = match self.op.output {
            Output::Whole { rows, .. } => self.rows(rows).map(|[rows, each]| rows.div_ceil(each))?,
            Output::Partials { .. } => self.seen(0).map(|seen| seen.end.div_ceil(BLOCK) - seen.start / BLOCK)?,
        };
        Ok((each as u32).saturating_mul(self.op.kv_heads.into()))
    }

    /// The record of a KV head at a position of a row's sequence.
    fn record(self, row: usize, kv_head: usize, position: usize) -> Result<u32, String> {
        let (index, within) = (position / PAGE_POSITIONS as usize, position % PAGE_POSITIONS as usize);
        let page = match self.op.ring.map(|ring| ring as usize) {
            Some(ring) => self.field(row, offset_of!(Row, state_to))? * ring + index % ring,
            None => {
                let entry = self.field(row, offset_of!(Row, slot))? * self.op.pages as usize + index;
                self.memory.peek(&self.operands[PAGES], (entry as u32).wrapping_mul(4))? as usize
            }
        };
        let place = page.wrapping_mul(PAGE_POSITIONS as usize) + within;
        Ok((place / RECORD).wrapping_mul(self.op.kv_heads.into()).wrapping_add(kv_head) as u32)
    }

    /// Calls `copy` with the record, the offset and the values of each piece of a head in a plane.
    #[inline(always)]
    fn pieces(
        self,
        Query { row, head, .. }: &Query,
        mut copy: impl FnMut(u32, usize, Range<usize>) -> Result<(), String>,
    ) -> Result<(), String> {
        let head_dim = usize::from(self.op.head_dim);
        let records = (usize::from(self.op.kv_heads) * usize::from(self.op.group) * head_dim).div_ceil(TILE_COLUMNS);
        let mut done = 0;
        while done < head_dim {
            let column = head * head_dim + done;
            let length = (head_dim - done).min(TILE_COLUMNS - column % TILE_COLUMNS);
            copy((row * records + column / TILE_COLUMNS) as u32, column % TILE_COLUMNS * 4, done..done + length)?;
            done += length;
        }
        Ok(())
    }
}

#[derive(Clone)]
struct Query {
    row: usize,
    head: usize,
    seen: Range<usize>,
    total: [f32; 8],
}

#[derive(Default)]
pub struct IntegerAttention {
    queries: Vec<Query>,
    /// For each query, up to a multiple of four: its whole numbers, and its values and then its sums.
    pairs: Vec<Pair>,
    floats: Vec<f32>,
    units: Vec<[f32; LANES]>,
    bases: Vec<Vector>,
    block: Box<Block>,
    record: Vec<u8>,
    weights: Vec<Pair>,
    sums: Vec<Line>,
}

impl IntegerAttention {
    #[inline(always)]
    pub fn run(&mut self, words: impl Words, task: Task, items: Range<u32>) -> Result<(), String> {
        let kv_heads = usize::from(task.op.kv_heads);
        for item in items.map(|item| item as usize) {
            let (part, kv_head) = (item / kv_heads, item % kv_heads);
            let rows = match task.op.output {
                Output::Whole { rows, .. } => {
                    task.rows(rows).map(|[rows, each]| part * each..rows.min((part + 1) * each))?
                }
                Output::Partials { .. } => 0..1,
            };
            let mut first = rows.start;
            while first < rows.end {
                let (slot, mut end) = (task.field(first, offset_of!(Row, slot))?, first + 1);
                while end < rows.end && task.field(end, offset_of!(Row, slot))? == slot {
                    end += 1;
                }
                self.sequence(words, task, kv_head, first..end, part)?;
                first = end;
            }
        }
        Ok(())
    }

    /// Takes rows of one sequence through all their blocks, or a lone row through its block number `part`.
    #[inline(always)]
    fn sequence(
        &mut self,
        words: impl Words,
        task: Task,
        kv_head: usize,
        rows: Range<usize>,
        part: usize,
    ) -> Result<(), String> {
        let (first_block, end) = (task.seen(rows.start)?.start / BLOCK, task.seen(rows.end - 1)?.end);
        self.start(words, task, kv_head, rows.clone())?;
        let blocks = match task.op.output {
            Output::Whole { .. } => first_block..end.div_ceil(BLOCK),
            Output::Partials { .. } => first_block + part..first_block + part + 1,
        };
        for start in blocks.map(|block| block * BLOCK) {
            for half in (0..BLOCK / RECORD).filter(|half| start + half * RECORD < end) {
                let record = task.record(rows.start, kv_head, start + half * RECORD)?;
                for (operand, side) in CACHES {
                    let bytes = side.record_bytes(task.op.head_dim.into());
                    self.record.resize(self.record.len().max(bytes), 0);
                    task.memory.read(&task.operands[operand], record, 0, &mut self.record[..bytes])?;
                    self.block.take(words, side, half, &self.record[..bytes]);
                }
            }
            for index in 0..self.bases.len() {
                self.attend(words, task, index, start, part)?;
            }
        }
        match task.op.output {
            Output::Whole { sinks, .. } => self.finish(words, task, sinks),
            Output::Partials { .. } => Ok(()),
        }
    }

    #[inline(always)]
    fn start<W: Words>(&mut self, words: W, task: Task, kv_head: usize, rows: Range<usize>) -> Result<(), String> {
        let (group, head_dim) = (usize::from(task.op.group), usize::from(task.op.head_dim));
        self.queries.clear();
        for row in rows {
            let seen = task.seen(row)?;
            let heads = kv_head * group..(kv_head + 1) * group;
            self.queries.extend(heads.map(|head| Query { row, head, seen: seen.clone(), total: [0.0; 8] }));
        }
        let count = self.queries.len();
        self.pairs.resize(count.next_multiple_of(QUAD) * head_dim / 2, 0);
        self.floats.resize(count * head_dim, 0.0);
        self.weights.resize(LANES * BLOCK / 2, 0);
        self.sums.resize(QUAD * head_dim / 16, Line::default());
        self.units.clear();
        for (index, queries) in self.queries.chunks(LANES).enumerate() {
            let (floats, mut squares) = (&mut self.floats[index * LANES * head_dim..], [0f32; LANES]);
            for ((query, values), squares) in queries.iter().zip(floats.chunks_mut(head_dim)).zip(&mut squares) {
                task.pieces(query, |record, offset, piece| {
                    task.memory.read(
                        &task.operands[IntegerAttend::QUERIES],
                        record,
                        offset,
                        values[piece].as_mut_bytes(),
                    )
                })?;
                *squares = scale_query::<W::Backend>(values, f32::from_bits(task.op.query_factor));
            }
            self.units.push(transmute!(query_unit(&mut Arithmetic(words.backend()), transmute!(squares), head_dim)));
        }
        let wholes = self.pairs.chunks_mut(head_dim / 2).zip(self.units.as_flattened());
        for (values, (pairs, &unit)) in self.floats.chunks(head_dim).zip(wholes) {
            round_query(values, unit, pairs);
        }
        self.floats.fill(0.0);
        self.bases.clear();
        self.bases.resize(self.units.len(), [NO_BASE.to_bits(); LANES]);
        Ok(())
    }

    /// Takes the `index`th 32 queries through the block, which starts at this position.
    #[inline(always)]
    fn attend<W: Words>(
        &mut self,
        words: W,
        task: Task,
        index: usize,
        start: usize,
        part: usize,
    ) -> Result<(), String> {
        let (head_dim, first) = (usize::from(task.op.head_dim), index * LANES);
        let count = (self.queries.len() - first).min(LANES);
        let queries = &mut self.queries[first..first + count];
        if queries[count - 1].seen.end <= start || queries[0].seen.start >= start + BLOCK {
            return Ok(());
        }
        let (mut lifts, mut totals) = ([NO_BASE; LANES], [[0.0; 8]; LANES]);
        let mut scores = [[Line::default(); BLOCK_LINES]; QUAD];
        for (lane, query) in queries.iter().enumerate() {
            if lane % QUAD == 0 {
                let left = &self.pairs[(first + lane) * head_dim / 2..][..QUAD * head_dim / 2];
                words.multiply_first(count - lane, left, &self.block.keys, scores.as_flattened_mut());
            }
            let seen = [query.seen.start, query.seen.end].map(|edge| edge as i32 - start as i32);
            let weights = &mut self.weights[lane * BLOCK / 2..][..BLOCK / 2];
            let Tally { lift, total } =
                self.block.softmax(&scores[lane % QUAD], self.units[index][lane], seen, weights);
            (lifts[lane], totals[lane]) = (lift, total);
        }

        let (mut olds, mut news) = ([1f32; LANES], [1f32; LANES]);
        if let Output::Whole { .. } = task.op.output {
            let (unit, base, lifts) = (&mut Arithmetic(words.backend()), self.bases[index], transmute!(lifts));
            let moved = rebase(unit, base, lifts);
            (olds, news) = (transmute!(shrink(unit, base, moved)), transmute!(share(unit, lifts, moved[1])));
            self.bases[index] = moved[1];
        }
        for (lane, query) in queries.iter_mut().enumerate() {
            if lane % QUAD == 0 {
                words.multiply_first(
                    count - lane,
                    &self.weights[lane * BLOCK / 2..][..QUAD * BLOCK / 2],
                    &self.block.values,
                    &mut self.sums,
                );
            }
            let join = |sum: f32, more: f32| {
                add::<W::Backend>(mul::<W::Backend>(more, news[lane]), mul::<W::Backend>(sum, olds[lane]))
            };
            query.total = lanes!(8, |i| join(query.total[i], totals[lane][i]));
            let sums = &mut self.floats[(first + lane) * head_dim..][..head_dim];
            for (sums, more) in sums.as_chunks_mut::<16>().0.iter_mut().zip(&self.sums[lane % QUAD * head_dim / 16..]) {
                *sums = lanes!(16, |i| join(sums[i], more.0[i] as f32));
            }
            if let Output::Partials { records } = task.op.output {
                let (partials, place) = (&task.operands[IntegerAttend::OUTPUT], part % Output::RECORD_BLOCKS);
                let record = query.head * records as usize + part / Output::RECORD_BLOCKS;
                let tally: [[f32; 2]; 8] = lanes!(8, |i| [lifts[lane], totals[lane][i]]);
                task.memory.write(
                    partials,
                    record as u32,
                    Output::SUMS + 4 * place * head_dim.next_multiple_of(64),
                    sums.as_bytes(),
                )?;
                task.memory.write(partials, record as u32, 64 * place, tally.as_bytes())?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn finish<W: Words>(&mut self, words: W, task: Task, has_sinks: bool) -> Result<(), String> {
        let (head_dim, unit) = (usize::from(task.op.head_dim), &mut Arithmetic(words.backend()));
        let parts = self.queries.chunks(LANES).zip(self.floats.chunks_mut(LANES * head_dim)).zip(&self.bases);
        for ((queries, floats), &bases) in parts {
            let (mut totals, mut sinks): (Vector, Vector) = ([1f32.to_bits(); LANES], [0; LANES]);
            for (lane, query) in queries.iter().enumerate() {
                totals[lane] = row_sum::<W::Backend>(query.total).to_bits();
                if has_sinks {
                    sinks[lane] = task.memory.peek(&task.operands[SINKS], 4 * query.head as u32)?;
                }
            }
            if has_sinks {
                let weights = sink_weight(unit, sinks, bases);
                totals = unit.binary(VectorOp::Add, totals, weights);
            }
            let inverses: [f32; LANES] = transmute!(reciprocal(unit, totals));
            for ((query, sums), inverse) in queries.iter().zip(floats.chunks_mut(head_dim)).zip(inverses) {
                for sum in sums.iter_mut() {
                    *sum = add::<W::Backend>(mul::<W::Backend>(*sum, inverse), 0.0);
                }
                task.pieces(query, |record, offset, piece| {
                    task.memory.write(&task.operands[IntegerAttend::OUTPUT], record, offset, sums[piece].as_bytes())
                })?;
            }
        }
        Ok(())
    }
}
