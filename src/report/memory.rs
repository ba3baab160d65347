//! Sums of bytes: by kind, bank, layer and slot.

use serde::Serialize;
use vttc_codegen_tt::Memory;
use vttc_plan::{Buffer, Kind, Manifest, Target};

use super::ranges::{Range, Space, Use};
use super::{groups, total};

/// `total` is the sum of the fields from `weights` to `padding`.
#[derive(Clone, Copy, Serialize)]
pub struct Bank {
    pub capacity: u64,
    pub total: u64,
    pub weights: u64,
    pub kv_cache: u64,
    pub state: u64,
    pub activations: u64,
    /// Constants that the compiler made: the RoPE angles and the stored code.
    pub tables: u64,
    pub padding: u64,
}

#[derive(Serialize)]
pub struct Dram {
    #[serde(flatten)]
    pub sum: Bank,
    pub activations_lower_bound: u64,
    /// By how much the banks overflow, together.
    pub shortfall: u64,
}

/// Of each core. `total` is the sum of the fields from `scratch` to `code`. The code has a part of L1 to itself, and the
/// rest must fit into the other part.
#[derive(Serialize)]
pub struct L1 {
    pub capacity: u64,
    pub total: u64,
    pub scratch: u64,
    /// Tables and the scheduler's state.
    pub control: u64,
    pub activations: u64,
    pub ring: u64,
    pub code: u64,
    pub code_capacity: u64,
    pub activations_lower_bound: u64,
    pub shortfall: u64,
}

/// What each sequence that can run at once costs in DRAM.
#[derive(Serialize)]
pub struct Slot {
    pub total: u64,
    pub kv_cache: u64,
    pub state: u64,
    pub kv_cache_per_position: u64,
}

/// The KV cache that all slots share, and the checkpoints of their state.
#[derive(Serialize)]
pub struct Pool {
    /// In a plan of format 1, each slot has its own part.
    pub shared: bool,
    pub positions: u64,
    pub pages: u32,
    pub page_positions: u32,
    pub bytes: u64,
    /// The versions of the state beyond one for each slot, and what they take together.
    pub checkpoints: u32,
    pub checkpoint_bytes: u64,
}

#[derive(Serialize)]
pub struct Layer {
    pub name: String,
    pub weights: u64,
    pub kv_cache: u64,
    pub state: u64,
}

fn bytes(ranges: &[Range], space: Space, kinds: &[Use]) -> u64 {
    total(ranges.iter().filter(|range| range.space == space && kinds.contains(&range.kind)).map(|range| range.size))
}

pub fn banks(ranges: &[Range], memory: &Memory) -> Vec<Bank> {
    let bank = |(bank, &height): (u32, &u64)| {
        let [weights, kv_cache, state, tables] =
            [&[Use::Weight][..], &[Use::KvCache], &[Use::State, Use::Control], &[Use::Table, Use::Code]]
                .map(|kinds| bytes(ranges, Space::Bank(bank), kinds));
        let activations = memory.dram_workspace;
        let padding = height.saturating_sub(total([weights, kv_cache, state, activations, tables]));
        Bank { capacity: Target::BANK_BYTES, total: height, weights, kv_cache, state, activations, tables, padding }
    };
    (0..).zip(&memory.bank_heights).map(bank).collect()
}

impl Dram {
    /// For so many chips that each have these banks.
    pub fn of(banks: &[Bank], memory: &Memory, chips: u32) -> Dram {
        let all = |field: fn(&Bank) -> u64| total(banks.iter().map(field)).saturating_mul(chips.into());
        let sum = Bank {
            capacity: all(|bank| bank.capacity),
            total: all(|bank| bank.total),
            weights: all(|bank| bank.weights),
            kv_cache: all(|bank| bank.kv_cache),
            state: all(|bank| bank.state),
            activations: all(|bank| bank.activations),
            tables: all(|bank| bank.tables),
            padding: all(|bank| bank.padding),
        };
        let activations_lower_bound = memory.dram_lower_bound.saturating_mul(banks.len() as u64 * u64::from(chips));
        Dram { sum, activations_lower_bound, shortfall: memory.dram_shortfall().saturating_mul(chips.into()) }
    }
}

impl L1 {
    /// All but the code.
    pub fn data(&self) -> u64 {
        self.total.saturating_sub(self.code)
    }

    pub fn data_capacity(&self) -> u64 {
        self.capacity - self.code_capacity
    }

    /// The code starts at `code_base`.
    pub fn of(ranges: &[Range], memory: &Memory, code_base: u32) -> L1 {
        let [scratch, code] = [Use::Scratch, Use::Code].map(|kind| bytes(ranges, Space::L1, &[kind]));
        // The trace with the most activations has the shortest ring.
        let ring = ranges.iter().filter(|range| range.kind == Use::Ring).map(|range| range.size).min().unwrap_or(0);
        let control = bytes(ranges, Space::L1, &[Use::Control, Use::Table, Use::State, Use::Weight, Use::KvCache]);
        L1 {
            capacity: Target::L1_BYTES.into(),
            total: total([scratch, control, memory.l1_workspace, ring, code]),
            scratch,
            control,
            activations: memory.l1_workspace,
            ring,
            code,
            code_capacity: Target::L1_BYTES.saturating_sub(code_base).into(),
            activations_lower_bound: memory.l1_lower_bound,
            shortfall: memory.l1_shortfall,
        }
    }
}

impl Slot {
    pub fn of(dram: &Dram, slots: u32, kv_cache_per_position: u64) -> Slot {
        let [kv_cache, state] = [dram.sum.kv_cache, dram.sum.state].map(|bytes| bytes / u64::from(slots));
        Slot { total: total([kv_cache, state]), kv_cache, state, kv_cache_per_position }
    }
}

pub fn on_all_chips(manifest: &Manifest, buffer: &Buffer) -> u64 {
    buffer.bytes().saturating_mul(manifest.chips.into())
}

impl Pool {
    pub fn of(manifest: &Manifest) -> Pool {
        let bytes = |kind| {
            total(manifest.buffers.iter().filter(|buffer| buffer.kind == kind).map(|it| on_all_chips(manifest, it)))
        };
        let (pages, page_positions) = (manifest.pages(), manifest.page_positions());
        let checkpoints = manifest.state_versions.saturating_sub(manifest.slots);
        Pool {
            shared: manifest.pool_pages.is_some(),
            positions: u64::from(pages) * u64::from(page_positions),
            pages,
            page_positions,
            bytes: bytes(Kind::KvCache),
            checkpoints,
            checkpoint_bytes: bytes(Kind::State) / u64::from(manifest.state_versions.max(1)) * u64::from(checkpoints),
        }
    }
}

/// `blk.3` of `blk.3.attn_q.weight`, and `output` of `output.weight`.
fn layer_of(name: &str) -> &str {
    let parts = if name.starts_with("blk.") { 2 } else { 1 };
    name.match_indices('.').nth(parts - 1).map_or(name, |(end, _)| &name[..end])
}

pub fn layers(manifest: &Manifest) -> Vec<Layer> {
    let kept =
        manifest.buffers.iter().filter(|buffer| matches!(buffer.kind, Kind::Weight | Kind::KvCache | Kind::State));
    let layer = |(name, buffers): (&str, Vec<&Buffer>)| {
        let bytes =
            |kind| total(buffers.iter().filter(|buffer| buffer.kind == kind).map(|it| on_all_chips(manifest, it)));
        let [weights, kv_cache, state] = [Kind::Weight, Kind::KvCache, Kind::State].map(bytes);
        Layer { name: name.into(), weights, kv_cache, state }
    };
    groups(kept, |&buffer| layer_of(&buffer.name)).into_iter().map(layer).collect()
}
