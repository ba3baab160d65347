//! Lowers a traced model to a plan: runs the passes, builds and links the kernels, and writes the weight images.

mod constants;
mod estimate;
mod fit;
mod link;
mod manifest;
mod notes;
mod stored;
#[cfg(test)]
mod tests;
mod upgrade;

use std::io::{Seek, Write};
use std::ops::Range;

use vttc_ir::{CacheType, Module, Precision};
use vttc_kernels::registry;
use vttc_passes::{FuseOptions, Origin, PlaneOptions, ScheduleOptions};
use vttc_plan::activations::MAX_TOKENS;
use vttc_plan::{PlanWriter, Sections, Target};

use self::constants::Tensors;
use self::fit::Fitted;

pub use fit::Placed;
pub use notes::{Decision, Drafts, Memory, Notes, Routine, Skipped, Speed, Tap, Tensor};
pub use stored::StoredWeights;
pub use upgrade::Upgrade;
pub use vttc_passes::schedule::Pool;
pub use vttc_plan::exchange::CHIP_COUNTS;
pub use vttc_plan::mailbox::MAX_DRAFTS;

pub const DEFAULT_CONTEXT: u32 = 4096;
pub const MAX_CONTEXT: u32 = 1 << 22;
pub const MAX_SLOTS: u32 = 64;
pub const MAX_POOL: u32 = MAX_SLOTS * MAX_CONTEXT;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Context {
    /// [`DEFAULT_CONTEXT`], or the model's limit if that is smaller.
    #[default]
    Default,
    /// The largest that fits, up to the model's limit.
    Largest,
    /// The same, up to this many positions.
    AtMost(u32),
    /// As an earlier compilation found them, which spares the search.
    Found {
        positions: u32,
        largest: u32,
    },
    Positions(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    pub target: Target,
    pub chips: u32,
    pub context: Context,
    pub slots: u32,
    pub pool: Pool,
    /// The most of a round, or 0. They come from the module's drafter, or by lookup if it has none.
    pub drafts: u32,
    pub cores: u32,
    pub cache: Option<CacheType>,
    pub precision: Precision,
    /// Do without the minus-zero codes of BFP4 and BFP2.
    pub safe_codes: bool,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            target: Target::default(),
            chips: 1,
            context: Context::Default,
            slots: 1,
            pool: Pool::default(),
            drafts: 0,
            cores: Target::CORES,
            cache: None,
            precision: Precision::default(),
            safe_codes: false,
        }
    }
}

/// What the compiler needs of a model, besides its weights.
pub struct Source<'a> {
    pub name: &'a str,
    pub architecture: &'a str,
    pub module: &'a Module,
    pub context_limit: usize,
    /// Goes into the plan unread.
    pub vocabulary: Vec<u8>,
    pub skipped: Vec<Skipped>,
}

/// Gives rows of a tensor as ggml encodes them.
pub type Rows<'a> = dyn Fn(&str, Range<usize>) -> &'a [u8] + Sync + 'a;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Options(String),
    #[error(transparent)]
    Fuse(#[from] vttc_passes::FuseError),
    #[error("the graph is not valid after the pass `{pass}`: {violations}")]
    Invalid { pass: &'static str, violations: String },
    #[error(transparent)]
    Shapes(#[from] vttc_passes::ShapeError),
    #[error("the graph's schedule is not valid: {0}")]
    Schedule(#[from] vttc_passes::schedule::Violations),
    #[error("the compiler made a plan that its checker refuses, which is a bug in vttc: {0}")]
    Unsound(#[from] vttc_plan::Violations),
    #[error("these tensors have NaN or infinite scales or values; download or convert the model again:\n  {}", .0.join("\n  "))]
    NotFinite(Vec<String>),
    #[error("the plan's notes {0}, so it cannot be upgraded; compile the model again")]
    Notes(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// A plan but for its constants. It may not fit its card; see [`Memory::fits`].
pub struct Compiled {
    pub sections: Sections,
    pub notes: Notes,
    pub placed: Placed,
}

/// Among all of a plan's commands. Those before it are the scheduler's and the model's.
pub fn first_drafter_command(manifest: &vttc_plan::Manifest) -> usize {
    let traces = manifest.traces.iter().take_while(|trace| !trace.name.starts_with("draft"));
    traces.map(|trace| trace.commands().count()).sum()
}

fn verified(module: Module, pass: &'static str) -> Result<Module, Error> {
    vttc_ir::verify_module(&module)
        .map_err(|violations| Error::Invalid { pass, violations: violations.to_string() })?;
    Ok(module)
}

/// The module that each chip runs, and what each value of its main graph is of the model's.
fn for_each_chip(whole: &Module, chips: u32) -> Result<(Module, Vec<Option<Origin>>), Error> {
    if chips == 1 {
        return Ok((whole.clone(), whole.main().values().map(|value| Some((value, None))).collect()));
    }
    let mut origins = Vec::new();
    let module = whole.try_map(|graph| {
        vttc_passes::split(graph, chips as usize).map(|split| {
            origins.push(split.origins);
            split.graph
        })
    });
    let module = module.map_err(|error| Error::Invalid { pass: "split", violations: error.to_string() })?;
    Ok((verified(module, "split")?, origins.swap_remove(0)))
}

/// Looks at no weight, so it takes a moment whatever the model's size.
pub fn compile(source: Source, options: &Options) -> Result<Compiled, Error> {
    let Options { target, chips, slots, pool, drafts, cores, cache, precision, safe_codes, .. } = *options;
    let limit = source.context_limit.clamp(1, MAX_CONTEXT as usize) as u32;
    let pooled = if let Pool::Positions(positions) = pool { positions } else { MAX_POOL };
    let longest = limit.min(pooled);
    let asked = match options.context {
        Context::Positions(positions) | Context::Found { positions, .. } => positions,
        Context::AtMost(positions) => positions.min(longest),
        Context::Default | Context::Largest => DEFAULT_CONTEXT.min(longest),
    };
    for (what, value, most) in [
        ("cores", cores, Target::CORES),
        ("batch", slots, MAX_SLOTS),
        ("pool", pooled, MAX_POOL),
        ("context", asked, MAX_CONTEXT),
    ] {
        if !(1..=most).contains(&value) {
            return Err(Error::Options(format!("the {what} must be from 1 to {most}, not {value}")));
        }
    }
    if !CHIP_COUNTS.contains(&chips) {
        return Err(Error::Options(format!("a plan is for 1, 2 or 4 chips, not {chips}")));
    }
    if drafts > MAX_DRAFTS {
        return Err(Error::Options(format!("the drafts must be from 1 to {MAX_DRAFTS}, not {drafts}")));
    }
    if pooled < asked {
        let problem = format!("a pool of {pooled} cannot hold one context of {asked}; raise --pool, or lower --ctx");
        return Err(Error::Options(problem));
    }

    let traced = verified(source.module.clone(), "trace")?;
    let fusion = FuseOptions { precision, has_kernel: registry::has_kernel };
    let fused = verified(traced.try_map(|graph| vttc_passes::fuse(graph, &fusion))?, "fuse")?;
    let mut decisions = Vec::new();
    let typed = fused.try_map(|graph| {
        let (typed, own) = vttc_passes::select_plane_types(graph, &PlaneOptions { precision, cache });
        decisions.extend(own);
        Ok::<_, Error>(typed)
    });
    let typed = verified(typed?, "plane-types")?;
    if let Some((name, _)) = typed.graphs().skip(1).find(|(name, _)| drafts == 0 || *name != Module::DRAFTER) {
        return Err(Error::Options(format!("a plan holds only a model's main graph, and this one also has `{name}`")));
    }

    let (scheduled, origins) = for_each_chip(&typed, chips)?;

    let fit = |context: u32| {
        let (rows, panels, packs_wide_rows) = (MAX_TOKENS, fit::useful_panels(typed.main(), cores, chips), false);
        let asked = ScheduleOptions {
            target,
            chips,
            cores,
            context,
            slots,
            pool,
            drafts,
            rows,
            panels,
            safe_codes,
            packs_wide_rows,
        };
        match options.context {
            Context::Found { largest, .. } => {
                Ok(Fitted { largest_context: largest, ..fit::fit(&scheduled, asked, 0)? })
            }
            _ => fit::fit(&scheduled, asked, longest),
        }
    };
    let is_better = |largest: u32| match options.context {
        Context::Largest => largest != asked,
        Context::AtMost(_) => largest < asked,
        Context::Default | Context::Positions(_) | Context::Found { .. } => false,
    };
    let Fitted { placed, routines, code, largest_context } = match fit(asked)? {
        // Starting over makes the very plan that this number would.
        Fitted { largest_context: largest @ 1.., .. } if is_better(largest) => fit(largest)?,
        fitted => fitted,
    };

    let (schedule, estimate) = (&placed.schedule, estimate::decoding(&placed, &routines, &code));
    let notes = Notes {
        name: source.name.into(),
        architecture: source.architecture.into(),
        context_limit: limit,
        precision: precision.to_string(),
        graphs: [("trace", &traced), ("fuse", &fused), ("plane-types", &typed)]
            .map(|(pass, module)| (pass.into(), module.main().to_string()))
            .into(),
        decisions: decisions.into_iter().map(Decision::from).collect(),
        skipped: source.skipped,
        tensors: notes::tensors(schedule),
        taps: notes::taps(schedule, &origins),
        split: (chips > 1).then(|| scheduled.main().to_string()),
        memory: Memory::of(&placed.placement, code.bytes(), largest_context),
        speed: Speed::of(schedule, estimate),
        routines: notes::routines(&code),
        item_counts: code.item_counts.clone(),
        drafts: (drafts > 0)
            .then(|| Drafts::of(schedule, [&traced, &scheduled], estimate::round_seconds(&placed, &routines, &code))),
    };
    let json = serde_json::to_vec(&notes).map_err(std::io::Error::other)?;
    let logits = typed.main().logits().expect("the logits are the only output");
    let sections = Sections {
        manifest: manifest::manifest(&placed, &routines, &code, typed.main()[logits].ty.width()),
        code: code.words.iter().flat_map(|word| word.to_le_bytes()).collect(),
        vocabulary: source.vocabulary,
        notes: json,
    };
    if notes.memory.fits() {
        vttc_plan::violations(&sections, None)?;
    }
    Ok(Compiled { sections, notes, placed })
}

impl Compiled {
    pub fn data_bytes(&self) -> u64 {
        let schedule = &self.placed.schedule;
        schedule.buffers.iter().map(|buffer| schedule.stored_bytes(buffer)).sum()
    }

    /// Streams the plan out, repacking the weights on the way. `progress` gets each further run of bytes, and an error
    /// from it ends the writing.
    pub fn write<W: Write + Seek + Send>(
        &self,
        out: W,
        rows: &Rows,
        progress: &(dyn Fn(u64) -> std::io::Result<()> + Sync),
    ) -> Result<W, Error> {
        self.write_from(out, Tensors::Model(rows), progress)
    }

    fn write_from<W: Write + Seek + Send>(
        &self,
        out: W,
        tensors: Tensors,
        progress: &(dyn Fn(u64) -> std::io::Result<()> + Sync),
    ) -> Result<W, Error> {
        let mut writer = PlanWriter::new(out, &self.sections)?;
        constants::write(&self.placed.schedule, &self.sections.manifest, tensors, &mut |bytes| {
            writer.write_all(bytes).and_then(|()| progress(bytes.len() as u64))
        })?;
        Ok(writer.finish()?)
    }
}
