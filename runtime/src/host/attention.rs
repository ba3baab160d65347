//! The shortcut for attention's lane program, whose evaluation would take half of a small model's time. Each sum is
//! formed in that program's order: four softmaxes, each over every fourth position, which are joined at the end.

use std::mem::offset_of;
use std::ops::Range;

use vttc_plan::Access;
use vttc_plan::activations::MAX_ROWS;
use vttc_plan::lane::functions::{Lanes, exp};
use vttc_plan::lane::{Attend, VectorOp};
use vttc_plan::mailbox::{Row, Step};
use vttc_plan::tile::TILE_COLUMNS;
use zerocopy::{IntoBytes, transmute};

use super::backend::Backend;
use super::memory::Memory;
use super::vectors::{Arithmetic, Vector, add, lanes, larger, mul};

/// 32 dimensions of a head. A key's and a query's are the even and the odd ones of each 16, and a value's in order.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Run([f32; 32]);

const MAX_RUNS: usize = Attend::MAX_HEAD / 32;
const MAX_BLOCK: usize = 32;

#[derive(Clone, Default)]
struct Head {
    query: [Run; MAX_RUNS],
    sums: [[Run; 4]; MAX_RUNS],
    largest: [f32; 4],
    total: [f32; 4],
    /// What the last block shrank the earlier weights by.
    shrink: [f32; 4],
    weights: [f32; MAX_BLOCK],
}

#[derive(Default)]
pub struct Attention {
    heads: Vec<Head>,
    /// A block of keys or values.
    cached: Box<[[Run; MAX_BLOCK]; MAX_RUNS]>,
    record: Vec<u8>,
}

/// One way of one KV head of one row.
struct Item {
    row: u32,
    kv_head: u32,
    way: u32,
    /// The position after the last that the row sees.
    end: u32,
}

fn row_count(memory: &Memory, step: &Access) -> Result<u32, String> {
    Ok(memory.peek(step, offset_of!(Step, rows) as u32)?.clamp(1, MAX_ROWS))
}

/// The position after the last that a row sees.
fn row_end(memory: &Memory, step: &Access, row: u32) -> Result<u32, String> {
    Ok(memory.row_field(step, row, offset_of!(Row, position))?.saturating_add(1))
}

/// The shortcut has items of its own: one for each way that has a block, each row and each KV head.
pub fn live_items(op: &Attend, step: &Access, memory: &Memory) -> Result<u32, String> {
    let rows = row_count(memory, step)?;
    let end = (0..rows).try_fold(0, |end, row| row_end(memory, step, row).map(|next| next.max(end)))?;
    Ok(end.div_ceil(op.block.into()).min(op.ways.into()).saturating_mul(rows).saturating_mul(op.kv_heads.into()))
}

impl Attention {
    #[inline(always)]
    pub fn items(
        &mut self,
        backend: impl Backend,
        op: &Attend,
        operands: &[Access],
        memory: &Memory,
        items: Range<u32>,
    ) -> Result<(), String> {
        let operands: &[Access; Attend::OPERANDS] = operands.try_into().map_err(|_| "attention takes six operands")?;
        let (rows, kv_heads) = (row_count(memory, &operands[0])?, u32::from(op.kv_heads));
        for item in items {
            let (way, row, kv_head) = (item / kv_heads / rows, item / kv_heads % rows, item % kv_heads);
            let end = row_end(memory, &operands[0], row)?;
            if way < end.div_ceil(op.block.into()) {
                self.one_way(backend, op, operands, memory, Item { row, kv_head, way, end })?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn one_way(
        &mut self,
        backend: impl Backend,
        op: &Attend,
        [step, partials, queries, keys, values, pages]: &[Access; Attend::OPERANDS],
        memory: &Memory,
        Item { row, kv_head, way, end }: Item,
    ) -> Result<(), String> {
        let [kv_heads, group, head_dim, block, page, ways] =
            [op.kv_heads, op.group, op.head_dim, op.block, op.page, op.ways].map(usize::from);
        let (row_index, kv_head, runs) = (row as usize, kv_head as usize, head_dim / 32);
        self.heads.resize_with(group, Head::default);
        self.record.resize(2 * head_dim * block, 0);
        let first_record = row_index * (kv_heads * group * head_dim).div_ceil(TILE_COLUMNS);
        for (index, head) in (kv_head * group..).zip(&mut self.heads) {
            for run in 0..runs {
                let (start, mut bytes) = (index * head_dim + 32 * run, [[0u8; 64]; 2]);
                let record = (first_record + start / TILE_COLUMNS) as u32;
                memory.read(queries, record, start % TILE_COLUMNS * 4, bytes.as_flattened_mut())?;
                head.start(backend, run, &bytes, f32::from_bits(op.query_factor));
            }
        }

        let first_page = memory.row_field(step, row, offset_of!(Row, slot))?.wrapping_mul(op.pages);
        for first in (way as usize * block..end as usize).step_by(ways * block) {
            let number = memory.peek(pages, first_page.wrapping_add((first / page) as u32).wrapping_mul(4))? as usize;
            let record = ((number * page + first % page) / block * kv_heads + kv_head) as u32;
            let present = (end as usize - first).min(block);
            memory.read(keys, record, 0, &mut self.record)?;
            for (run, rows) in self.cached.iter_mut().zip(self.record.as_chunks().0.chunks_exact(block)) {
                for (key, words) in run.iter_mut().zip(&rows[..present]) {
                    *key = widen(transmute!(backend.split(words)));
                }
            }
            for head in &mut self.heads {
                head.score(backend, &self.cached[..runs], present, block);
            }
            memory.read(values, record, 0, &mut self.record)?;
            for (run, rows) in self.cached.iter_mut().zip(self.record.as_chunks::<64>().0.chunks_exact(block)) {
                for (value, words) in run.iter_mut().zip(&rows[..present]) {
                    *value = widen(transmute!(*words));
                }
            }
            for head in &mut self.heads {
                head.weigh(backend, &self.cached[..runs], present, block);
            }
        }

        let mut partial = [Run::default(); 2 + MAX_RUNS];
        for (index, head) in ((row_index * kv_heads + kv_head) * group..).zip(&self.heads) {
            head.join(backend, &mut partial[..2 + runs]);
            let record = index.wrapping_mul(ways).wrapping_add(way as usize) as u32;
            for (at, run) in partial[..2 + runs.next_multiple_of(2)].iter().enumerate() {
                memory.write(partials, record, 128 * at, run.0.as_bytes())?;
            }
        }
        Ok(())
    }
}

/// The low halves of 16 words, then the high ones, each moved into the fields of an f32.
#[inline(always)]
fn widen(words: [u32; 16]) -> Run {
    let moved = |word: u32| f32::from_bits((word as i32 >> 3) as u32 & 0x8FFF_E000);
    let halves: [[f32; 16]; 2] = [lanes!(16, |i| moved(words[i] << 16)), lanes!(16, |i| moved(words[i]))];
    Run(transmute!(halves))
}

/// e to the power of each `a - b`.
#[inline(always)]
fn exp_of_difference(backend: impl Backend, a: [f32; 32], b: [f32; 32]) -> [f32; 32] {
    let unit = &mut Arithmetic(backend);
    let difference: Vector = unit.binary(VectorOp::Sub, transmute!(a), transmute!(b));
    transmute!(exp(unit, difference))
}

impl Head {
    #[inline(always)]
    fn start<B: Backend>(&mut self, backend: B, run: usize, query: &[[u8; 64]; 2], factor: f32) {
        let query: [f32; 32] = transmute!([backend.split(&query[0]), backend.split(&query[1])]);
        self.query[run] = Run(lanes!(32, |i| mul::<B>(query[i], factor)));
        (self.sums[run], self.largest, self.total) = (Default::default(), [Attend::ABSENT; 4], [0.0; 4]);
    }

    #[inline(always)]
    fn score<B: Backend>(&mut self, backend: B, keys: &[[Run; MAX_BLOCK]], present: usize, block: usize) {
        let mut scores = [Attend::ABSENT; MAX_BLOCK];
        for (quad, scores) in scores.as_chunks_mut::<4>().0.iter_mut().enumerate().take(present.div_ceil(4)) {
            // Adding to -0 changes nothing, so these start as if with their first term.
            let mut dots = [[-0f32; 8]; 4];
            for (keys, query) in keys.iter().zip(&self.query) {
                let keys = &keys.as_chunks::<4>().0[quad];
                for (part, query) in query.0.as_chunks::<8>().0.iter().enumerate() {
                    for (dot, key) in dots.iter_mut().zip(keys) {
                        *dot = backend.mul_add(key.0.as_chunks().0[part], *query, *dot);
                    }
                }
            }
            let sums = backend.row_sums(dots);
            *scores = lanes!(4, |i| if 4 * quad + i < present { add::<B>(sums[i], 0.0) } else { Attend::ABSENT });
        }
        let mut largest = self.largest;
        for scores in scores[..block].as_chunks::<4>().0 {
            largest = lanes!(4, |i| larger(largest[i], scores[i]));
        }
        let shrink = exp_of_difference(backend, transmute!([self.largest; 8]), transmute!([largest; 8]));
        let values = exp_of_difference(backend, scores, transmute!([largest; 8]));
        let values: [f32; 32] = lanes!(32, |i| if (i as u32) < present as u32 { values[i] } else { 0.0 });
        (self.largest, self.shrink) = (largest, shrink.as_chunks().0[0]);
        let mut total: [f32; 4] = lanes!(4, |i| mul::<B>(self.total[i], self.shrink[i]));
        for values in values.as_chunks::<4>().0 {
            total = lanes!(4, |i| add::<B>(total[i], values[i]));
        }
        (self.total, self.weights) = (total, lanes!(32, |i| mul::<B>(values[i], Attend::HALF_BIAS)));
    }

    #[inline(always)]
    fn weigh<B: Backend>(&mut self, _: B, values: &[[Run; MAX_BLOCK]], present: usize, block: usize) {
        for (sums, values) in self.sums.iter_mut().zip(values) {
            for (softmax, sums) in sums.iter_mut().enumerate() {
                let mut sum: [f32; 32] = lanes!(32, |i| mul::<B>(sums.0[i], self.shrink[softmax]));
                let mut position = softmax;
                while position < present.min(MAX_BLOCK) {
                    let (value, weight) = (&values[position].0, self.weights[position]);
                    sum = lanes!(32, |i| add::<B>(mul::<B>(value[i], weight), sum[i]));
                    position += 4;
                }
                // A position that is not there adds 0, which still turns -0 into 0.
                let absent = if position < block { 0.0 } else { -0.0 };
                sums.0 = lanes!(32, |i| add::<B>(sum[i], absent));
            }
        }
    }

    /// The largest score and the total weight in alternate words of 64, then the weighted values.
    #[inline(always)]
    fn join<B: Backend>(&self, backend: B, partial: &mut [Run]) {
        let largest = self.largest.into_iter().reduce(larger).unwrap_or_default();
        let shares = exp_of_difference(backend, transmute!([self.largest; 8]), [largest; 32]);
        macro_rules! joined {
            (|$softmax:ident| $value:expr) => {{
                let [a, b, c, d]: [f32; 4] = lanes!(4, |$softmax| mul::<B>($value, shares[$softmax]));
                add::<B>(add::<B>(a, b), add::<B>(c, d))
            }};
        }
        let (state, values) = partial.split_at_mut(2);
        state.fill(Run(transmute!([[largest, joined!(|softmax| self.total[softmax])]; 16])));
        for (values, sums) in values.iter_mut().zip(&self.sums) {
            values.0 = lanes!(32, |i| joined!(|softmax| sums[softmax].0[i]));
        }
    }
}
