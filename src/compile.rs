//! A model on its way to a plan.

use std::fs::File;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use vttc_codegen_tt::{Compiled, Context, Options, Skipped, Source};
use vttc_engine::{Amount, Monitor};
use vttc_frontend::Model;
use vttc_ir::{CacheType, Precision};
use vttc_plan::{Plan, Target};

use crate::download::{self, Download};
use crate::output;
use crate::units::{gigabytes, printable};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DoesNotFit(String);

pub struct Compilation {
    pub model: Model,
    /// While there is one, the model's weights are blank.
    download: Option<Download>,
    pub options: Options,
    pub compiled: Compiled,
}

fn compile(model: &Model, options: &Options) -> Result<Compiled> {
    let skipped =
        model.skipped.iter().map(|s| Skipped { name: s.name.clone(), bytes: s.bytes, reason: s.reason.clone() });
    let source = Source {
        name: &model.name,
        architecture: &model.architecture,
        module: &model.module,
        context_limit: model.context_limit,
        vocabulary: serde_json::to_vec(&model.vocabulary)?,
        skipped: skipped.collect(),
    };
    Ok(vttc_codegen_tt::compile(source, options)?)
}

/// What to do about a model that does not fit, given [`Compilation::remedies`].
pub fn way_out(remedies: &[String]) -> String {
    match remedies {
        [] => "No setting alone makes it fit; use a smaller model or quantisation".into(),
        _ => format!("It fits with {}", remedies.join(", or with ")),
    }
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
        let compiled = compile(&model, &options)?;
        Ok(Compilation { model, download, options, compiled })
    }

    /// The same with real weights, if these are still on the hub.
    pub fn downloaded(&self, monitor: &dyn Monitor) -> Result<Option<Compilation>> {
        let finish = |download: &Download| Compilation::of(download.finish(monitor)?, None, self.options);
        self.download.as_ref().map(finish).transpose()
    }

    /// The options with which a model that does not fit would.
    pub fn remedies(&self) -> Vec<String> {
        let options = self.options;
        let others = [
            (options.slots > 1, "--batch 1", Options { slots: 1, ..options }),
            (options.cache != Some(CacheType::Q8_0), "--kv q8_0", Options { cache: Some(CacheType::Q8_0), ..options }),
            (
                options.precision == Precision::Exact,
                "--precision balanced",
                Options { precision: Precision::Balanced, ..options },
            ),
            (options.target == Target::P100, "--target p150", Options { target: Target::P150, ..options }),
            (options.cores < Target::CORES, "--cores 120", Options { cores: Target::CORES, ..options }),
        ];
        let fits = |options: &Options| {
            let options = Options { context: Context::Positions(self.compiled.sections.manifest.context), ..*options };
            compile(&self.model, &options).is_ok_and(|compiled| compiled.notes.memory.fits())
        };
        let shorter = Some(self.compiled.notes.memory.largest_context).filter(|&context| context > 0);
        let others = others
            .iter()
            .filter(|(differs, _, options)| *differs && fits(options))
            .map(|(_, flag, _)| flag.to_string());
        shorter.map(|context| format!("--ctx {context}")).into_iter().chain(others).collect()
    }

    pub fn ensure_fits(&self) -> Result<()> {
        let (memory, target) = (&self.compiled.notes.memory, self.options.target);
        if memory.fits() {
            return Ok(());
        }
        let shortfall = match memory.dram_shortfall() {
            0 => format!("each core would need {} more bytes of L1", memory.l1_shortfall),
            bytes => format!(
                "it needs {} of DRAM, and its banks overflow by {} (the card has {})",
                gigabytes(memory.bank_heights.iter().sum()),
                gigabytes(bytes),
                gigabytes(Target::BANK_BYTES * u64::from(target.banks()))
            ),
        };
        let way_out = way_out(&self.remedies());
        Err(DoesNotFit(format!("the model does not fit a {}: {shortfall}. {way_out}", target.name())).into())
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
            .model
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
        self.compiled.write(file, &|name, rows| self.model.rows(name, rows), &progress)?;
        Ok(())
    }

    /// Whatever was at `path` stays until the plan is whole.
    pub fn save(&self, path: &Path, monitor: &dyn Monitor) -> Result<()> {
        self.ensure_fits()?;
        if let Some(whole) = self.downloaded(monitor)? {
            return whole.save(path, monitor);
        }
        output::replace(path, self.model.files(), monitor, |file| self.write(file, monitor))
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
