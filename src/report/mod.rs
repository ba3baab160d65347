//! What a plan needs of its card. These structs are the shape of `vttc report --json`; sizes are bytes.

mod drafts;
mod experts;
mod html;
mod memory;
mod ranges;
mod shortage;
mod text;
mod weights;

use anyhow::{Result, ensure};
use serde::Serialize;
use vttc_codegen_tt::Notes;
use vttc_emulator::PESSIMISTIC_DRAM_BYTES_PER_SECOND;
use vttc_plan::{Manifest, Target};

use self::drafts::Drafts;
use self::experts::Experts;
use self::memory::{Bank, Dram, L1, Layer, Pool, Slot};
use self::ranges::Range;
pub(crate) use self::shortage::explain;
use self::weights::Weights;
use crate::open::Input;

/// What a plan needs of its card. It displays as the text of `vttc report`, and its JSON has every figure.
///
/// ```
/// use vttc::{CompileOptions, Context, Plan};
///
/// # let folder = tempfile::tempdir()?;
/// # let model = folder.path().join("model.gguf");
/// # vttc_testkit::Config::preset("llama-q4_k_m").gguf().write(&model)?;
/// let mut options = CompileOptions::default();
/// (options.context, options.batch) = (Context::Positions(1 << 20), 64);
/// let plan = Plan::compile(model, &options)?;
/// let report = plan.report()?;
/// assert!(!report.fits() && report.largest_context() < report.context());
/// println!("{report}");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Report<'a> {
    summary: Summary,
    buffers: Vec<Range<'a>>,
    manifest: &'a Manifest,
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    summary: &'a Summary,
    buffers: Vec<OnChip<&'a Range<'a>>>,
}

/// Every chip has the same layout.
#[derive(Serialize)]
struct OnChip<T> {
    chip: u32,
    #[serde(flatten)]
    part: T,
}

fn on_each_chip<T>(chips: u32, parts: impl Iterator<Item = T> + Clone) -> Vec<OnChip<T>> {
    (0..chips).flat_map(|chip| parts.clone().map(move |part| OnChip { chip, part })).collect()
}

/// Such as "a p150" or "2 p150 chips".
pub(crate) fn cards(manifest: &Manifest) -> String {
    let name = manifest.target.name();
    if manifest.chips == 1 { format!("a {name}") } else { format!("{} {name} chips", manifest.chips) }
}

#[derive(Serialize)]
struct Summary {
    fits: bool,
    /// Options, each of which would make it fit.
    remedies: Vec<String>,
    /// What is short and what to do, in words.
    #[serde(skip)]
    explanation: Option<String>,
    model: String,
    architecture: String,
    target: &'static str,
    #[serde(skip)]
    cards: String,
    chips: u32,
    /// Of each chip.
    cores: u32,
    precision: String,
    context: u32,
    /// With the other options as they are; 0 if none fits.
    largest_context: u32,
    context_limit: u32,
    slots: u32,
    /// The most tokens of a step, of prompts and of sequences together.
    rows: u32,
    per_slot: Slot,
    pool: Pool,
    /// Of all chips together, like the other sizes in DRAM.
    dram: Dram,
    per_chip: Bank,
    banks: Vec<OnChip<Bank>>,
    l1: L1,
    weights: Weights,
    layers: Vec<Layer>,
    skipped_bytes: u64,
    skipped: Vec<Skipped>,
    planes: Vec<Plane>,
    estimate: Estimate,
    drafts: Option<Drafts>,
    experts: Option<Experts>,
}

#[derive(Serialize)]
struct Skipped {
    name: String,
    bytes: u64,
    reason: String,
}

#[derive(Serialize)]
struct Plane {
    name: String,
    #[serde(rename = "type")]
    dtype: String,
    relative_error: f64,
    reason: String,
}

/// An estimated speed if DRAM gives only what the emulator's pessimistic parameters do.
pub fn pessimistic(tokens_per_s: f64) -> f64 {
    tokens_per_s * PESSIMISTIC_DRAM_BYTES_PER_SECOND / Target::P150.bandwidth()
}

/// For one sequence, at a short context unless the name says otherwise.
#[derive(Serialize)]
struct Estimate {
    decode_tokens_per_s: f64,
    pessimistic_decode_tokens_per_s: f64,
    roofline_tokens_per_s: f64,
    full_context_roofline_tokens_per_s: f64,
    /// The share of a token's time in which the chips exchange values, if Ethernet joins them.
    exchange_share: f64,
    /// These three are for a whole prompt. A plan of format 1 has none.
    prompt_tokens: Option<u32>,
    prefill_tokens_per_s: Option<f64>,
    first_token_s: Option<f64>,
}

impl<'a> Report<'a> {
    pub(crate) fn new(input: &'a Input) -> Result<Report<'a>> {
        let (sections, notes) = (input.sections(), input.notes()?);
        let manifest = &sections.manifest;
        let buffers = ranges::list(sections);
        ensure!(agree(manifest, &notes, &buffers), "the plan's notes do not match its buffers; compile it again");

        let (fits, speed, target) = (notes.memory.fits(), notes.speed, manifest.target);
        let banks = memory::banks(&buffers, &notes.memory);
        let (chips, dram) = (manifest.chips, Dram::of(&banks, &notes.memory, manifest.chips));
        let on_all = |bytes: u64| bytes.saturating_mul(chips.into());
        let skipped =
            notes.skipped.iter().map(|s| Skipped { name: s.name.clone(), bytes: s.bytes, reason: s.reason.clone() });
        let planes = notes.decisions.iter().map(|decision| Plane {
            name: decision.name.clone(),
            dtype: decision.dtype.clone(),
            relative_error: decision.relative_error,
            reason: decision.reason.clone(),
        });
        let remedies = match input {
            Input::Model(compilation) if !fits => compilation.remedies(),
            _ => Vec::new(),
        };
        let summary = Summary {
            fits,
            explanation: (!fits).then(|| explain(sections, &notes.memory, &remedies)),
            remedies,
            model: notes.name.clone(),
            architecture: notes.architecture.clone(),
            target: target.name(),
            cards: cards(manifest),
            chips,
            cores: manifest.cores(),
            precision: notes.precision.clone(),
            context: manifest.context,
            largest_context: notes.memory.largest_context,
            context_limit: notes.context_limit,
            slots: manifest.slots,
            rows: manifest.most_rows(),
            per_slot: Slot::of(&dram, manifest.slots, on_all(speed.bytes_per_position)),
            pool: Pool::of(manifest),
            dram,
            per_chip: Dram::of(&banks, &notes.memory, 1).sum,
            banks: on_each_chip(chips, banks.iter().copied()),
            l1: L1::of(&buffers, &notes.memory, manifest.image.base),
            weights: Weights::of(manifest, &notes.tensors, on_all(speed.weight_bytes)),
            layers: memory::layers(manifest),
            skipped_bytes: total(notes.skipped.iter().map(|skipped| skipped.bytes)),
            skipped: skipped.collect(),
            planes: planes.collect(),
            drafts: notes.drafts.as_ref().map(|drafts| Drafts::of(drafts, manifest.drafts)),
            experts: Experts::of(manifest),
            estimate: Estimate {
                decode_tokens_per_s: speed.estimated_tokens_per_s,
                pessimistic_decode_tokens_per_s: pessimistic(speed.estimated_tokens_per_s),
                roofline_tokens_per_s: speed.roofline_tokens_per_s(target, 0),
                full_context_roofline_tokens_per_s: speed.roofline_tokens_per_s(target, manifest.context),
                exchange_share: speed.exchange_share,
                prompt_tokens: speed.estimated_prompt.map(|prompt| prompt.tokens),
                prefill_tokens_per_s: speed.estimated_prompt.map(|prompt| f64::from(prompt.tokens) / prompt.seconds),
                first_token_s: speed.estimated_prompt.map(|prompt| prompt.seconds),
            },
        };
        Ok(Report { summary, buffers, manifest })
    }

    /// Whether the plan fits its card.
    pub fn fits(&self) -> bool {
        self.summary.fits
    }

    /// What it takes of the card's DRAM, over all banks of all chips.
    pub fn dram_bytes(&self) -> u64 {
        self.summary.dram.sum.total
    }

    /// The positions that each sequence has.
    pub fn context(&self) -> u32 {
        self.summary.context
    }

    /// The longest context that fits with the other options as they are, up to the model's limit; 0 if none does.
    pub fn largest_context(&self) -> u32 {
        self.summary.largest_context
    }

    /// The names of the model's tensors that the plan leaves out.
    pub fn skipped_tensors(&self) -> impl Iterator<Item = &str> {
        self.summary.skipped.iter().map(|skipped| skipped.name.as_str())
    }

    /// What `vttc report --json` prints.
    pub fn to_json(&self) -> String {
        let buffers = on_each_chip(self.summary.chips, self.buffers.iter());
        serde_json::to_string(&Json { summary: &self.summary, buffers }).expect("a report is plain data")
    }
}

impl std::fmt::Debug for Report<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Report").field("model", &self.summary.model).finish_non_exhaustive()
    }
}

/// The checker vouches for a stored plan's manifest, but not for its notes or lifetimes.
fn agree(manifest: &Manifest, notes: &Notes, ranges: &[Range]) -> bool {
    let heights = &notes.memory.bank_heights;
    let under_height = |range: &Range| match range.space {
        ranges::Space::Bank(bank) => heights.get(bank as usize).is_some_and(|&height| range.end() <= height),
        ranges::Space::L1 => true,
    };
    let mut lifetimes = manifest.buffers.iter().filter_map(|buffer| buffer.lifetime);
    let commands = |trace: u32| manifest.traces.get(trace as usize).map_or(0, |trace| trace.commands().count());
    heights.len() == manifest.target.banks() as usize
        && ranges.iter().all(under_height)
        && heights.iter().all(|&height| notes.memory.dram_workspace <= height)
        && notes.memory.l1_lower_bound <= notes.memory.l1_workspace
        && notes.memory.dram_lower_bound <= notes.memory.dram_workspace
        && lifetimes.all(|life| life.first <= life.last && (life.last as usize) < commands(life.trace))
        && notes.tensors.iter().all(|tensor| (tensor.buffer.0 as usize) < manifest.buffers.len())
}

/// A sum that figures from a hostile plan cannot overflow.
fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

/// The items that share a key, in the order in which the keys first appear.
fn groups<T, K: std::hash::Hash + Eq + Clone>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    let mut places = std::collections::HashMap::new();
    let mut groups: Vec<(K, Vec<T>)> = Vec::new();
    for item in items {
        let place = *places.entry(key(&item)).or_insert_with_key(|key| {
            groups.push((key.clone(), Vec::new()));
            groups.len() - 1
        });
        groups[place].1.push(item);
    }
    groups
}
