//! The shortcut for the delta rule in chunks. It takes one row at a time, where a core takes a whole chunk, and it needs no
//! digits: their sums are exact, so they are those of the rounded numbers.

use std::mem::offset_of;
use std::ops::Range;

use vttc_plan::Access;
use vttc_plan::lane::DeltaChunks;
use vttc_plan::lane::functions::{self, ROUNDER};
use vttc_plan::mailbox::{NO_STATE, Row, Step};
use vttc_plan::tile::TILE_COLUMNS;
use zerocopy::{FromBytes, FromZeros, IntoBytes, transmute, transmute_mut};

use super::backend::Backend;
use super::memory::Memory;
use super::vectors::{Arithmetic, add, lanes, larger, mul};

const CHUNK: usize = DeltaChunks::CHUNK;
const VALUES: usize = DeltaChunks::VALUES;
const MAX_HEAD: usize = DeltaChunks::MAX_HEAD;
const UNITS: f32 = DeltaChunks::UNITS;
/// A record has the state in groups of 16 values.
const GROUPS: usize = VALUES / 16;

type Values = [f32; VALUES];
type Key = [f32; MAX_HEAD];
/// A row for each key dimension. Only as many count as a head has.
type Group = [[f32; 16]; MAX_HEAD];

#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct Delta {
    /// At the chunk's start, and then as the products read it.
    state: [Group; GROUPS],
    rounded: [Group; GROUPS],
    /// The first has the decay in its even places. The others are the changes.
    tail: [Values; 1 + CHUNK],
    raw_keys: [Key; CHUNK],
    keys: [Key; CHUNK],
}

/// Applies one of [`functions`] to a number.
macro_rules! apply {
    ($backend:expr, $function:ident, $x:expr) => {
        f32::from_bits(functions::$function(&mut Arithmetic($backend), [f32::to_bits($x); 32])[0])
    };
}

/// An item's operands.
struct Item<'a> {
    op: &'a DeltaChunks,
    operands: &'a [Access; DeltaChunks::OPERANDS],
    memory: &'a Memory,
    index: usize,
}

impl Item<'_> {
    fn head_dim(&self) -> usize {
        self.op.head_dim.into()
    }

    fn values(&self) -> usize {
        self.op.values.into()
    }

    fn groups(&self) -> usize {
        self.values() / 16
    }

    fn count(&self) -> usize {
        usize::from(self.op.value_heads) * self.head_dim() / self.values()
    }

    fn field(&self, row: u32, field: usize) -> Result<u32, String> {
        self.memory.row_field(&self.operands[0], row, field)
    }

    /// The record and the offset of a column of a plane.
    fn place(row: u32, width: usize, column: usize) -> (u32, usize) {
        ((row as usize * width.div_ceil(TILE_COLUMNS) + column / TILE_COLUMNS) as u32, column % TILE_COLUMNS * 4)
    }

    fn read(&self, operand: usize, row: u32, [width, column]: [usize; 2], to: &mut [f32]) -> Result<(), String> {
        let (record, offset) = Self::place(row, width, column);
        self.memory.read(&self.operands[operand], record, offset, to.as_mut_bytes())
    }

    /// This head's entry in one of the operands that have one for each.
    fn gate(&self, operand: usize, row: u32) -> Result<f32, String> {
        let (mut gate, head) = ([0.0], self.index * self.values() / self.head_dim());
        self.read(operand, row, [self.op.value_heads.into(), head], &mut gate).map(|()| gate[0])
    }

    /// Reads or writes a part of a version.
    fn transfer(&self, writes: bool, version: u32, offset: usize, values: &mut [f32]) -> Result<(), String> {
        let (access, record) =
            (&self.operands[DeltaChunks::STATE], (version as usize * self.count() + self.index) as u32);
        match writes {
            true => self.memory.write(access, record, 4 * offset, values.as_bytes()),
            false => self.memory.read(access, record, 4 * offset, values.as_mut_bytes()),
        }
    }
}

impl Delta {
    pub fn boxed() -> Box<Delta> {
        Box::new(Delta::new_zeroed())
    }

    #[inline(always)]
    pub fn items(
        &mut self,
        backend: impl Backend,
        op: &DeltaChunks,
        operands: &[Access],
        memory: &Memory,
        items: Range<u32>,
    ) -> Result<(), String> {
        let operands = operands.first_chunk().ok_or("the delta rule lacks an operand")?;
        for index in items {
            self.item(backend, &Item { op, operands, memory, index: index as usize })?;
        }
        Ok(())
    }

    fn transfer_state(&mut self, item: &Item, writes: bool, version: u32) -> Result<(), String> {
        let length = item.head_dim();
        let mut groups = self.state[..item.groups()].iter_mut().enumerate();
        groups.try_for_each(|(at, group)| {
            item.transfer(writes, version, 16 * length * at, group[..length].as_flattened_mut())
        })
    }

    fn transfer_tail(&mut self, item: &Item, writes: bool, version: u32, tokens: usize) -> Result<(), String> {
        let length = item.head_dim();
        item.transfer(writes, version, item.values() * length, self.tail[..=tokens].as_flattened_mut())?;
        let mut keys = self.raw_keys[..tokens].iter_mut().enumerate();
        keys.try_for_each(|(at, key)| {
            item.transfer(writes, version, (item.values() + at) * length + VALUES * CHUNK, &mut key[..length])
        })
    }

    #[inline(always)]
    fn item(&mut self, backend: impl Backend, item: &Item) -> Result<(), String> {
        let (rows, length) = (item.memory.peek(&item.operands[0], offset_of!(Step, rows) as u32)?, item.head_dim());
        // The version that this is the state of, and the one that has the state of the chunk's start.
        let (mut held, mut home, mut is_rounded) = (NO_STATE, NO_STATE, false);
        for row in 0..rows {
            let position = item.field(row, offset_of!(Row, position))?;
            let (from, place) = (item.field(row, offset_of!(Row, state_from))?, position as usize % CHUNK);
            if position == 0 {
                self.state.zero();
                (home, is_rounded) = (NO_STATE, false);
            } else if from != held {
                self.transfer_state(item, false, from)?;
                self.transfer_tail(item, false, from, place)?;
                for (key, raw) in self.keys.iter_mut().zip(&self.raw_keys[..place]) {
                    *key = whole_key(backend, item.op, raw);
                }
                (home, is_rounded) = (from, false);
            }
            if !std::mem::replace(&mut is_rounded, true) {
                for (rounded, state) in self.rounded.iter_mut().zip(&self.state[..item.groups()]) {
                    round_columns(backend, &mut rounded[..length], &state[..length]);
                }
            }
            self.advance(backend, item, row, place)?;
            if place + 1 == CHUNK {
                self.fold(backend, length, item.groups());
                (home, is_rounded) = (NO_STATE, false);
            }
            held = item.field(row, offset_of!(Row, state_to))?;
            if held == NO_STATE || row + 1 < rows && item.field(row + 1, offset_of!(Row, state_to))? == held {
                continue;
            }
            if std::mem::replace(&mut home, held) != held {
                self.transfer_state(item, true, held)?;
            }
            if place + 1 < CHUNK {
                self.transfer_tail(item, true, held, place + 1)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn advance<B: Backend>(&mut self, backend: B, item: &Item, row: u32, place: usize) -> Result<(), String> {
        let (length, key_width) = (item.head_dim(), usize::from(item.op.key_heads) * item.head_dim());
        let (first, value_width) = (item.index * item.values(), item.count() * item.values());
        let (width, query_at) =
            (2 * key_width + value_width, first / length / usize::from(item.op.run) * length % key_width);
        let (mut query, mut values) = ([0.0; MAX_HEAD], [0.0; VALUES]);
        item.read(2, row, [width, query_at], &mut query[..length])?;
        item.read(2, row, [width, key_width + query_at], &mut self.raw_keys[place][..length])?;
        item.read(2, row, [width, 2 * key_width + first], &mut values[..item.values()])?;
        let interval = apply!(backend, softplus, add::<B>(item.gate(3, row)?, item.gate(6, 0)?));
        let decay = apply!(backend, exp, mul::<B>(interval, item.gate(5, 0)?));
        let beta = mul::<B>(apply!(backend, sigmoid, item.gate(4, row)?), 1.0 / UNITS);
        let probes = [whole_key(backend, item.op, &self.raw_keys[place]), whole_key(backend, item.op, &query)];
        self.keys[place] = probes[0];

        let [decays, changes @ ..] = &mut self.tail;
        let since = mul::<B>(if place == 0 { 1.0 } else { decays[0] }, decay);
        *decays = lanes!(VALUES, |i| if i % 2 == 0 { since } else { 1.0 });
        let mut sums = recall(backend, &self.rounded[..item.groups()], &probes, length);
        for sums in &mut sums {
            *sums = lanes!(VALUES, |i| mul::<B>(sums[i], since));
        }
        for (change, key) in changes.iter_mut().zip(&self.keys[..place]) {
            *change =
                lanes!(VALUES, |i| f32::from_bits(mul::<B>(change[i], decay).to_bits() & DeltaChunks::LEADING_BITS));
            for (sums, probe) in sums.iter_mut().zip(&probes) {
                let likeness = likeness(backend, probe, key);
                *sums = lanes!(VALUES, |i| add::<B>(mul::<B>(change[i], likeness), sums[i]));
            }
        }
        changes[place] = lanes!(VALUES, |i| mul::<B>(add::<B>(values[i], -mul::<B>(sums[0][i], 1.0 / UNITS)), beta));
        let (own, scale) = (likeness(backend, &probes[1], &probes[0]), 1.0 / (UNITS * (length as f32).sqrt()));
        let result: Values =
            lanes!(VALUES, |i| mul::<B>(add::<B>(mul::<B>(changes[place][i], own), sums[1][i]), scale));
        let (record, offset) = Item::place(row, value_width, first);
        item.memory.write(&item.operands[DeltaChunks::RESULT], record, offset, result[..item.values()].as_bytes())
    }

    #[inline(always)]
    fn fold<B: Backend>(&mut self, backend: B, length: usize, groups: usize) {
        let [decays, changes @ ..] = &self.tail;
        let mut rounded = [[0.0; VALUES]; CHUNK];
        round_columns(backend, &mut rounded, changes);
        for dimension in 0..length {
            let mut added = [[0.0; 8]; VALUES / 8];
            for (key, change) in self.keys.iter().zip(&rounded) {
                let change = change.as_chunks().0;
                added = lanes!(VALUES / 8, |at| backend.exact_mul_add([key[dimension]; 8], change[at], added[at]));
            }
            let added: [[f32; 16]; GROUPS] = transmute!(added);
            for (group, added) in self.state[..groups].iter_mut().zip(added) {
                group[dimension] = lanes!(16, |i| add::<B>(mul::<B>(group[dimension][i], decays[0]), added[i]));
            }
        }
    }
}

/// A key or a query, scaled to its length and rounded. It has zeros after its end.
#[inline(always)]
fn whole_key<B: Backend>(backend: B, op: &DeltaChunks, raw: &Key) -> Key {
    let (raw, mut squares) = (&raw.as_chunks::<16>().0[..usize::from(op.head_dim) / 16], [0.0; 16]);
    for face in raw {
        squares = lanes!(16, |i| add::<B>(mul::<B>(face[i], face[i]), squares[i]));
    }
    let square = backend.row_sums([lanes!(8, |i| add::<B>(squares[2 * i], squares[2 * i + 1])); 4])[0];
    let factor = mul::<B>(apply!(backend, reciprocal_root, larger(square, f32::from_bits(op.least_square))), UNITS);
    let mut key = [0.0; MAX_HEAD];
    let faces: &mut [[f32; 16]; MAX_HEAD / 16] = transmute_mut!(&mut key);
    for (whole, face) in faces.iter_mut().zip(raw) {
        *whole = lanes!(16, |i| (mul::<B>(face[i], factor) + ROUNDER) - ROUNDER);
    }
    key
}

/// Rounds each column to whole numbers of its own unit.
#[inline(always)]
fn round_columns<B: Backend, const N: usize>(_: B, rounded: &mut [[f32; N]], rows: &[[f32; N]]) {
    let mut maxima = [DeltaChunks::LEAST_MAXIMUM.to_bits(); N];
    for row in rows {
        maxima.iter_mut().zip(row).for_each(|(maximum, entry)| *maximum = entry.abs().to_bits().max(*maximum));
    }
    let power = |maximum: u32| f32::from_bits((f32::from_bits(maximum) * (1024.0 / UNITS)).to_bits() & 0x7F80_0000);
    let rounders: [f32; N] = lanes!(N, |i| power(maxima[i]) * (ROUNDER / 512.0));
    for (rounded, row) in rounded.iter_mut().zip(rows) {
        *rounded = lanes!(N, |i| add::<B>(row[i], rounders[i]) - rounders[i]);
    }
}

/// The products of a key and of a query with the state.
#[inline(always)]
fn recall(backend: impl Backend, state: &[Group], probes: &[Key; 2], length: usize) -> [Values; 2] {
    let mut products = [[[[0.0; 8]; 4]; 2]; 2];
    for (half, [first, second]) in state.as_chunks().0.iter().enumerate() {
        let mut sums = [[[0.0; 8]; 4]; 2];
        for (dimension, (first, second)) in first[..length].iter().zip(second).enumerate() {
            let row: [[f32; 8]; 4] = transmute!([*first, *second]);
            sums = lanes!(2, |which| lanes!(4, |at| {
                backend.exact_mul_add([probes[which][dimension]; 8], row[at], sums[which][at])
            }));
        }
        [products[0][half], products[1][half]] = sums;
    }
    transmute!(products)
}

/// The product of two whole keys, rounded to a bf16.
#[inline(always)]
fn likeness(backend: impl Backend, a: &Key, b: &Key) -> f32 {
    let mut sums = [[0.0; 8]; 4];
    for (a, b) in a.as_chunks::<32>().0.iter().zip(b.as_chunks::<32>().0) {
        sums = lanes!(4, |at| backend.exact_mul_add(a.as_chunks().0[at], b.as_chunks().0[at], sums[at]));
    }
    let [first, second, third, fourth] = backend.row_sums(sums);
    f32::from_bits(((first + second) + (third + fourth)).to_bits().wrapping_add(0x8000) & 0xFFFF_0000)
}
