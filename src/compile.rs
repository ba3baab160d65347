//! A model on its way to a plan.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use vttc_codegen_tt::{Compiled, Context, MAX_DRAFTS, Memory, Options, Pool, Skipped, Source};
use vttc_engine::{Amount, Monitor};
use vttc_frontend::Model;
use vttc_ir::{CacheType, Precision};
use vttc_plan::{Plan, Target};
use vttc_text::printable;

use crate::download::{self, Download};
use crate::drafter::Drafter;
use crate::{CompileOptions, Draft, output, report};

/// The most drafts of a round, unless more or fewer are asked for. Those by lookup cost nothing to make.
const USUAL_DRAFTS: u32 = 3;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DoesNotFit(String);

pub struct Compilation {
    pub model: Arc<Model>,
    /// While there is one, the model's weights are blank.
    download: Option<Download>,
    drafter: Drafter,
    pub options: Options,
    pub compiled: Compiled,
}

fn compile(model: &Model, drafter: &Drafter, options: &Options) -> Result<Compiled> {
    let (module, skipped) = if options.drafts == 0 { &Drafter::Lookup } else { drafter }.module(model)?;
    let skipped = skipped.iter().map(|s| Skipped { name: s.name.clone(), bytes: s.bytes, reason: s.reason.clone() });
    let source = Source {
        name: &model.name,
        architecture: &model.architecture,
        module: &module,
        context_limit: model.context_limit,
        vocabulary: serde_json::to_vec(&model.vocabulary)?,
        skipped: skipped.collect(),
    };
    Ok(vttc_codegen_tt::compile(source, options)?)
}

impl Compilation {
    /// Reads only the model's header, and downloads no more than that. The result need not fit its card.
    pub fn new(path: &Path, options: Options, monitor: &dyn Monitor) -> Result<Compilation> {
        if let Some(name) = download::hub_name(path) {
            let (model, download) = download::open(name, monitor)?;
            return Compilation::of(model, download, options);
        }
        ensure!(
            !vttc_plan::is_plan(path),
            "{} is a plan already; give the model that it was compiled from",
            path.display()
        );
        Compilation::of(vttc_frontend::open(path)?, None, options)
    }

    pub fn of(model: Model, download: Option<Download>, options: Options) -> Result<Compilation> {
        let compiled = compile(&model, &Drafter::Lookup, &options)?;
        Ok(Compilation { model: Arc::new(model), download, drafter: Drafter::Lookup, options, compiled }.settled())
    }

    /// Tells the models their context. One that is shared with an earlier compilation knows it already.
    fn settled(mut self) -> Compilation {
        let small = if let Drafter::Model(small, _) = &mut self.drafter { Some(small) } else { None };
        for model in [&mut self.model].into_iter().chain(small).filter_map(Arc::get_mut) {
            model.settle_context(self.compiled.sections.manifest.context as usize);
        }
        self
    }

    /// The same with the drafts that are `asked` for.
    pub fn drafting(self, asked: &CompileOptions, monitor: &dyn Monitor) -> Result<Compilation> {
        let drafts = asked.drafts.unwrap_or(if asked.draft == Draft::Lookup { MAX_DRAFTS } else { USUAL_DRAFTS });
        // The compiler's own refusal would come too late: `Auto` takes any refusal to mean that there are no drafts.
        if !(1..=MAX_DRAFTS).contains(&drafts) {
            let problem = format!("the drafts must be from 1 to {MAX_DRAFTS}, not {drafts}");
            return Err(vttc_codegen_tt::Error::Options(problem).into());
        }
        let options = Options { drafts, ..self.options };
        let drafter = match &asked.draft {
            Draft::None => return Ok(self),
            Draft::Auto => return Ok(self.with_block_if_it_fits(options)),
            Draft::Mtp => Drafter::Block,
            Draft::Lookup => Drafter::Lookup,
            Draft::Model(path) => Drafter::open(path, &self.model, monitor)?,
        };
        Ok(Compilation { compiled: compile(&self.model, &drafter, &options)?, drafter, options, ..self }.settled())
    }

    fn with_block_if_it_fits(self, options: Options) -> Compilation {
        let (positions, memory) = (self.compiled.sections.manifest.context, &self.compiled.notes.memory);
        let options = Options { context: Context::Found { positions, largest: memory.largest_context }, ..options };
        let with_block = memory.fits().then(|| compile(&self.model, &Drafter::Block, &options).ok()).flatten();
        match with_block.filter(|compiled| compiled.notes.memory.fits()) {
            Some(compiled) => Compilation { compiled, drafter: Drafter::Block, options, ..self },
            None => self,
        }
    }

    /// Every file that it reads.
    pub fn files(&self) -> Vec<PathBuf> {
        [&*self.model].into_iter().chain(self.drafter.small_model()).flat_map(Model::files).cloned().collect()
    }

    #[cfg(feature = "cli")]
    pub fn with_options(self, options: Options) -> Result<Compilation> {
        Ok(Compilation { compiled: compile(&self.model, &self.drafter, &options)?, options, ..self }.settled())
    }

    /// The same with real weights, if these are still on the hub.
    pub fn downloaded(&self, monitor: &dyn Monitor) -> Result<Option<Compilation>> {
        if self.download.is_none() && self.drafter.is_downloaded() {
            return Ok(None);
        }
        let finished = self.download.as_ref().map(|download| download.finish(monitor)).transpose()?;
        let (model, drafter) = (finished.map_or(self.model.clone(), Arc::new), self.drafter.downloaded(monitor)?);
        let compiled = compile(&model, &drafter, &self.options)?;
        Ok(Some(Compilation { model, download: None, drafter, options: self.options, compiled }.settled()))
    }

    /// The changes to the options, each of which would make a model that does not fit do so.
    pub fn remedies(&self) -> Vec<String> {
        let given = Options { context: Context::Positions(self.compiled.sections.manifest.context), ..self.options };
        let default = Options { context: given.context, chips: given.chips, ..Options::default() };
        let mut changes = vec![
            ("--batch 1", Options { slots: 1, ..given }),
            ("--kv q8_0", Options { cache: Some(CacheType::Q8_0), ..given }),
            ("without --kv", Options { cache: None, ..given }),
            ("--precision balanced", Options { precision: Precision::Balanced, ..given }),
            ("without --no-minus-zero", Options { safe_codes: false, ..given }),
            ("--target p150", Options { target: Target::P150, ..given }),
            ("--draft none", Options { drafts: 0, ..given }),
            ("--cores 120", Options { cores: Target::CORES, ..given }),
        ];
        let more_chips = [("--chips 2", 2), ("--chips 4", 4)].into_iter().filter(|&(_, chips)| chips > given.chips);
        let fewest = more_chips.map(|(change, chips)| (change, Options { chips, ..given })).find(|(_, options)| {
            compile(&self.model, &self.drafter, options).is_ok_and(|compiled| compiled.notes.memory.fits())
        });
        if matches!(given.pool, Pool::Positions(_)) {
            changes.push(("without --pool", Options { pool: Pool::Whole, ..given }));
        }
        let one_context = format!("--pool {}", self.compiled.sections.manifest.context);
        if given.slots > 1 {
            changes.push((&one_context, Options { pool: Pool::OneContext, ..given }));
        }
        changes.retain(|(_, options)| *options != given);
        let memory =
            |options: &Options| compile(&self.model, &self.drafter, options).ok().map(|compiled| compiled.notes.memory);
        let shorter =
            |memory: &Memory| (memory.largest_context > 0).then(|| format!("--ctx {}", memory.largest_context));
        let fitting = changes.iter().filter(|(_, options)| memory(options).is_some_and(|memory| memory.fits()));
        let remedies: Vec<String> = shorter(&self.compiled.notes.memory)
            .into_iter()
            .chain(fitting.map(|(change, _)| change.to_string()))
            .chain(fewest.map(|(change, _)| change.into()))
            .collect();
        if !remedies.is_empty() || given == default {
            return remedies;
        }
        // No one change is enough, but undoing all may be.
        let all = memory(&default).and_then(|memory| match memory.fits() {
            true => Some("without any option but --ctx".into()),
            false => shorter(&memory).map(|context| format!("{context} and no other option")),
        });
        all.into_iter().collect()
    }

    pub fn ensure_fits(&self) -> Result<()> {
        let Compiled { sections, notes, .. } = &self.compiled;
        if notes.memory.fits() {
            return Ok(());
        }
        let explanation = report::explain(sections, &notes.memory, &self.remedies());
        Err(DoesNotFit(format!("the model does not fit {}: {explanation}", report::cards(&sections.manifest))).into())
    }

    fn warn(&self, monitor: &dyn Monitor) {
        let (context, limit) = (self.compiled.sections.manifest.context as usize, self.model.context_limit);
        if context > limit {
            monitor.note(format_args!(
                "warning: the context of {context} is longer than the {limit} that the model was trained for"
            ));
        }
        self.model.warnings.iter().for_each(|warning| monitor.note(format_args!("warning: {warning}")));
        let skipped: Vec<String> = self
            .compiled
            .notes
            .skipped
            .iter()
            .map(|skipped| format!("{} ({})", printable(&skipped.name), skipped.reason))
            .collect();
        match skipped.as_slice() {
            [] => {}
            [first, _, _, _, ..] => monitor
                .note(format_args!("left out {} tensors, such as {first}; `vttc report` lists them", skipped.len())),
            few => monitor.note(format_args!("left out {}", few.join(", "))),
        }
    }

    fn write(&self, file: &File, monitor: &dyn Monitor) -> Result<()> {
        self.warn(monitor);
        let advance = monitor.progress("compiling", Amount::Bytes(self.compiled.data_bytes()));
        let progress = |bytes: u64| {
            advance(bytes);
            monitor.check().map_err(std::io::Error::other)
        };
        self.compiled.write(file, &|name, rows| self.drafter.rows(&self.model, name, rows), &progress)?;
        Ok(())
    }

    /// Whatever was at `path` stays until the plan is whole.
    pub fn save(&self, path: &Path, monitor: &dyn Monitor) -> Result<()> {
        self.ensure_fits()?;
        if let Some(whole) = self.downloaded(monitor)? {
            return whole.save(path, monitor);
        }
        output::replace(path, &self.files(), monitor, |file| self.write(file, monitor))
    }

    /// The whole plan, in a file that has no name and goes when the process does.
    pub fn to_plan(&self, monitor: &dyn Monitor) -> Result<Plan> {
        self.ensure_fits()?;
        if let Some(whole) = self.downloaded(monitor)? {
            return whole.to_plan(monitor);
        }
        monitor.defer_interrupts();
        let advice =
            || format!("cannot keep the plan in {}; set TMPDIR, or use `vttc compile`", std::env::temp_dir().display());
        let file = tempfile::tempfile().with_context(advice)?;
        self.write(&file, monitor).map_err(|error| match error.downcast_ref() {
            Some(vttc_codegen_tt::Error::Io(io)) if io.raw_os_error().is_some() => error.context(advice()),
            _ => error,
        })?;
        Ok(Plan::map(&file)?)
    }
}
