//! What a plan holds for people and tools: its graphs, the compiler's decisions, and the map from ops to commands.
//!
//! Stored plans hold this as JSON, so a field that is added needs `#[serde(default)]`.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use vttc_ir::{Cut, Graph, Module, Op};
use vttc_kernels::layout::Role;
use vttc_kernels::{CacheLayout, Code, RESULT};
use vttc_passes::schedule::{Command, CommandId, Contents, WeightPart};
use vttc_passes::{Origin, Placement, PlaneDecision, Schedule};
use vttc_plan::tile::TILE_COLUMNS;
use vttc_plan::{BufferId, Target};

use crate::estimate::Time;
use crate::link;
use crate::manifest::buffer_id;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notes {
    pub name: String,
    pub architecture: String,
    pub context_limit: u32,
    pub precision: String,
    /// The graph's text after each pass. The last is the one that was scheduled, or split.
    pub graphs: Vec<(String, String)>,
    /// The graph that each of several chips runs.
    #[serde(default)]
    pub split: Option<String>,
    pub decisions: Vec<Decision>,
    pub skipped: Vec<Skipped>,
    pub tensors: Vec<Tensor>,
    /// For each command of each trace, the value of the model's graph that it completes.
    pub taps: Vec<Vec<Option<Tap>>>,
    pub routines: Vec<Routine>,
    /// For each command but the scheduler, the word of the code that says how many items it has.
    #[serde(default)]
    pub item_counts: Vec<usize>,
    pub memory: Memory,
    pub speed: Speed,
    #[serde(default)]
    pub drafts: Option<Drafts>,
}

/// How a plan drafts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drafts {
    /// `mtp`, `lookup` or `model`.
    pub source: String,
    /// The drafter's graph as it was traced.
    pub graph: Option<String>,
    /// The DRAM that only drafting uses.
    pub bytes: u64,
    /// How many of the first tokens can be drafted.
    pub vocabulary: u32,
    /// The commands after which the drafter's logits are whole, counted over all traces, and their buffers.
    pub logits: Vec<(usize, BufferId)>,
    /// Of a round with all its drafts, by the static cost model.
    pub estimated_round_s: f64,
}

impl Drafts {
    /// `typed` is what was scheduled.
    pub(crate) fn of(schedule: &Schedule, [traced, typed]: [&Module; 2], estimated_round_s: f64) -> Drafts {
        let graph = typed.drafter();
        let is_block = |graph: &Graph| graph.values().any(|value| matches!(graph[value].op, Op::Input { .. }));
        let commands = || schedule.drafter_traces().flat_map(|trace| schedule.commands_of(trace));
        let logits = commands().filter(|&id| schedule.commands[id].completes == graph.and_then(Graph::logits));
        let logits: Vec<_> = logits.filter_map(|id| Some((id, schedule.commands[id].buffer(RESULT)?))).collect();
        let whole = typed.main().logits().map_or(0, |logits| typed.main()[logits].ty.width());
        let drafted = logits.first().map(|&(id, _)| schedule.commands[id].kernel.operand(RESULT).records.per_row);

        let used = |ids: &mut dyn Iterator<Item = CommandId>| -> HashSet<_> {
            ids.flat_map(|id| &schedule.commands[id].accesses).map(|access| access.buffer).collect()
        };
        let models = used(&mut schedule.commands_of(schedule.decode()));
        let own =
            used(&mut commands()).into_iter().filter(|buffer| !models.contains(buffer)).chain(schedule.ports.lookup);
        let lasting = own.map(|id| &schedule.buffers[id]).filter(|buffer| buffer.contents != Contents::Activation);
        Drafts {
            source: graph.map_or("lookup", |graph| if is_block(graph) { "mtp" } else { "model" }).into(),
            graph: traced.drafter().map(Graph::to_string),
            bytes: lasting.map(|buffer| buffer.bytes() * u64::from(schedule.options.chips)).sum(),
            vocabulary: drafted.map_or(whole, |records| whole.min(records as usize * TILE_COLUMNS)) as u32,
            logits: logits.into_iter().map(|(id, buffer)| (id.into(), buffer_id(buffer))).collect(),
            estimated_round_s,
        }
    }
}

/// How a plane is stored, and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision {
    pub name: String,
    pub dtype: String,
    pub relative_error: f64,
    pub reason: String,
}

impl From<PlaneDecision> for Decision {
    fn from(PlaneDecision { name, dtype, relative_error, reason }: PlaneDecision) -> Decision {
        Decision { name, dtype, relative_error: relative_error.into(), reason }
    }
}

/// A tensor of the model file that the plan does not hold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Skipped {
    pub name: String,
    pub bytes: u64,
    pub reason: String,
}

/// A tensor of the model file, or one of its two parts, and the buffer that holds that.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tensor {
    /// Its name in the model file. Format 1 has it only as the name of the buffer.
    #[serde(default)]
    pub name: Option<String>,
    pub buffer: BufferId,
    pub encoding: String,
    /// The rows and columns are then those of each chip's share.
    #[serde(default)]
    pub cut: Option<String>,
    pub first_row: usize,
    pub rows: usize,
    pub columns: usize,
    /// Whether it is stored as f32, to be used as a plane.
    pub plane: bool,
    /// Whether it is F16 or BF16 and stored in tiles.
    #[serde(default)]
    pub rounded: bool,
    /// With a cut, of all the shares, without padding and copies.
    pub file_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tap {
    /// Its index in the last graph.
    pub value: usize,
    pub buffer: BufferId,
    /// Each chip then has only its share.
    #[serde(default)]
    pub cut: Option<String>,
}

/// A range of the code section.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Routine {
    pub name: String,
    pub first_word: usize,
    pub words: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Memory {
    /// The end of what each bank holds.
    pub bank_heights: Vec<u64>,
    /// What activations take of each bank, and the least that they could.
    pub dram_workspace: u64,
    pub dram_lower_bound: u64,
    /// The same for each core.
    pub l1_workspace: u64,
    pub l1_lower_bound: u64,
    /// How many more bytes of L1 the plan would need.
    pub l1_shortfall: u64,
    /// The longest context that fits with the other options as they are, or 0.
    pub largest_context: u32,
}

impl Memory {
    pub(crate) fn of(placement: &Placement, code_bytes: u32, largest_context: u32) -> Memory {
        let mut bank_heights: Vec<u64> = placement.bank_heights.iter().map(|height| height.0).collect();
        bank_heights[link::store(placement).bank as usize] += u64::from(code_bytes);
        Memory {
            bank_heights,
            dram_workspace: placement.dram_workspace.bytes,
            dram_lower_bound: placement.dram_workspace.lower_bound,
            l1_workspace: placement.l1_workspace.bytes,
            l1_lower_bound: placement.l1_workspace.lower_bound,
            l1_shortfall: placement.l1_shortfall,
            largest_context,
        }
    }

    /// The bytes by which the banks overflow, together.
    pub fn dram_shortfall(&self) -> u64 {
        self.bank_heights.iter().fold(0, |sum, height| sum.saturating_add(height.saturating_sub(Target::BANK_BYTES)))
    }

    pub fn fits(&self) -> bool {
        self.dram_shortfall() == 0 && self.l1_shortfall == 0
    }
}

/// For decoding one sequence. The bytes are those of each chip.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Speed {
    /// The weights that a token reads, at their size in the model file.
    pub weight_bytes: u64,
    /// The recurrent state that it reads.
    pub state_bytes: u64,
    /// What each earlier position adds from the KV cache.
    pub bytes_per_position: u64,
    /// The same for the layers with a ring, and the widest of their windows.
    #[serde(default)]
    pub window_bytes_per_position: u64,
    #[serde(default)]
    pub window: u32,
    /// By the static cost model, at a short context.
    pub estimated_tokens_per_s: f64,
    /// The share of that time in which the chips exchange values, if Ethernet joins them.
    #[serde(default)]
    pub exchange_share: f64,
    /// The same for a prompt of the usual context, or of a shorter one. Format 1 lacks it.
    #[serde(default)]
    pub estimated_prompt: Option<Prompt>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Prompt {
    pub tokens: u32,
    pub seconds: f64,
}

impl Speed {
    pub(crate) fn of(schedule: &Schedule, step: Time) -> Speed {
        let accesses = schedule.commands_of(schedule.decode()).flat_map(|id| &schedule.commands[id].accesses);
        let read: HashSet<_> = accesses.filter(|it| !it.operand.is_looked_up).map(|access| access.buffer).collect();
        let weights = read.into_iter().filter_map(|id| match &schedule.buffers[id].contents {
            Contents::Weight(part) => Some(file_bytes(part)),
            _ => None,
        });
        let chosen = schedule.commands_of(schedule.decode()).map(|id| chosen_bytes(schedule, &schedule.commands[id]));
        let accesses = schedule.commands_of(schedule.decode()).flat_map(|id| &schedule.commands[id].accesses);
        let used: HashSet<_> = accesses.map(|access| access.buffer).collect();
        let all = |contents: Contents| {
            used.iter()
                .map(|&id| &schedule.buffers[id])
                .filter(|buffer| buffer.contents == contents)
                .map(|it| it.bytes())
                .sum::<u64>()
        };
        let (options, page) = (schedule.options, CacheLayout::PAGE as u64);
        let (mut window_bytes_per_position, mut window) = (0, 0);
        for buffer in &schedule.buffers {
            let Contents::Window(own) = buffer.contents else { continue };
            let ring = CacheLayout::ring_pages(own as usize, options.most_rows()) as u64;
            window_bytes_per_position += buffer.bytes() / (u64::from(options.versions()) * ring * page);
            window = own.max(window);
        }
        let tokens = options.context.min(crate::DEFAULT_CONTEXT);
        Speed {
            estimated_prompt: Some(Prompt { tokens, seconds: schedule.prompt_seconds(tokens) }),
            weight_bytes: weights.sum::<u64>() + chosen.sum::<u64>(),
            state_bytes: all(Contents::State) / u64::from(options.versions()),
            bytes_per_position: all(Contents::KvCache) / (u64::from(options.pool_pages()) * page),
            window_bytes_per_position,
            window,
            estimated_tokens_per_s: 1.0 / step.seconds,
            exchange_share: step.exchange_seconds / step.seconds,
        }
    }

    /// The card's bandwidth over the bytes that a token must read.
    pub fn roofline_tokens_per_s(&self, target: Target, position: u32) -> f64 {
        let cache_bytes = self.bytes_per_position as f64 * f64::from(position)
            + self.window_bytes_per_position as f64 * f64::from(position.min(self.window));
        target.bandwidth() / (self.weight_bytes as f64 + self.state_bytes as f64 + cache_bytes)
    }
}

/// What a command reads of the experts for one row, at their size in the model file.
pub(crate) fn chosen_bytes(schedule: &Schedule, command: &Command) -> u64 {
    let Some(mixture) = command.kernel.reads_experts() else { return 0 };
    let all = command.accesses.iter().map(|access| match &schedule.buffers[access.buffer].contents {
        Contents::Weight(part) => file_bytes(part),
        _ => 0,
    });
    all.sum::<u64>() / u64::from(mixture.experts) * u64::from(mixture.chosen)
}

fn file_bytes(WeightPart { layout, .. }: &WeightPart) -> u64 {
    (layout.rows * layout.encoding.row_bytes(layout.columns)) as u64
}

pub(crate) fn tensors(schedule: &Schedule) -> Vec<Tensor> {
    let tensors = schedule.buffers.iter_enumerated().filter_map(|(id, buffer)| {
        let Contents::Weight(part @ WeightPart { tensor, cut, layout, first_row }) = &buffer.contents else {
            return None;
        };
        Some(Tensor {
            name: Some(tensor.clone()),
            buffer: buffer_id(id),
            encoding: layout.encoding.name().into(),
            cut: cut.as_ref().map(Cut::to_string),
            first_row: *first_row,
            rows: layout.rows,
            columns: layout.columns,
            plane: layout.role() == Role::Plane,
            rounded: layout.role() == Role::Rounded,
            file_bytes: cut
                .as_ref()
                .map_or(file_bytes(part), |cut| file_bytes(part) * cut.width as u64 / cut.share() as u64),
        })
    });
    tensors.collect()
}

pub(crate) fn taps(schedule: &Schedule, origins: &[Option<Origin>]) -> Vec<Vec<Option<Tap>>> {
    let tap = |command: &Command| {
        let (value, cut) = origins.get(command.completes?.index())?.as_ref()?;
        Some(Tap {
            value: value.index(),
            buffer: buffer_id(command.buffer(RESULT)?),
            cut: cut.as_ref().map(Cut::to_string),
        })
    };
    let of_trace = |trace| {
        let taps = schedule.commands_of(trace).map(|id| tap(&schedule.commands[id]));
        taps.map(|tap| tap.filter(|_| !schedule.traces[trace].is_drafters)).collect()
    };
    schedule.traces.keys().map(of_trace).collect()
}

pub(crate) fn routines(code: &Code) -> Vec<Routine> {
    let routines = code.routines.iter().cloned();
    routines.map(|(name, words)| Routine { name, first_word: words.start, words: words.len() }).collect()
}
