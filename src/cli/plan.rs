//! The plan or the model that a command is given, and the options that each command gives a model by default.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use vttc_codegen_tt::{Context, DEFAULT_CONTEXT, MAX_CONTEXT, Options, Pool};
use vttc_engine::Monitor;

use super::arguments::CompileArguments;
use crate::compile::Compilation;
use crate::device::DeviceName;
use crate::open::Input;

const TALKING_CONTEXT: u32 = 32 << 10;

/// A plan, or a model with the options to compile it by.
#[derive(clap::Args)]
pub struct PlanArguments {
    /// A plan, a GGUF file, a safetensors folder or hf:OWNER/REPO[/FILE|:QUANT]
    #[arg(value_name = "PLAN|MODEL", help_heading = None)]
    pub path: PathBuf,
    #[command(flatten)]
    pub options: CompileArguments,
}

/// What a model gets where `--ctx` and `--batch` are not given. A context is lowered to its limit, or to what fits.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// What `vttc compile` would give it.
    Any,
    /// Only if neither is given: a long context, which these slots share if they fit.
    Talking {
        slots: u32,
    },
    Scoring {
        context: u32,
        slots: u32,
    },
    /// The usual context, or these positions if they are more.
    Timing {
        positions: u32,
    },
}

impl PlanArguments {
    /// Of an `hf:` model it fetches only the headers. The weights come when the plan is made.
    pub fn open(&self, monitor: &dyn Monitor) -> Result<Input> {
        self.open_for(Purpose::Any, DeviceName::Host, monitor)
    }

    /// The same for a device. A model gets as many chips as that names, unless `--chips` says otherwise.
    pub fn open_for(&self, purpose: Purpose, device: DeviceName, monitor: &dyn Monitor) -> Result<Input> {
        if vttc_plan::is_plan(&self.path) {
            let untouched = self.options == CompileArguments::default();
            ensure!(untouched, "{} is compiled already; compile options apply only to a model", self.path.display());
            return Input::of_plan(&self.path)?.for_device(device, monitor);
        }
        let asked = self.options.options();
        let chips = self.options.chips.or(device.chips()).unwrap_or(asked.chips);
        let options = self.completed(Options { chips, ..asked.for_compiler() }, purpose);
        let mut compilation = Compilation::new(&self.path, options, monitor)?;
        let has_spare_slots = matches!(purpose, Purpose::Talking { .. }) && options.slots > asked.batch;
        if has_spare_slots && !compilation.compiled.notes.memory.fits() {
            monitor.note(format_args!("{} slots do not fit; trying one", options.slots));
            compilation = compilation.with_options(Options { slots: 1, ..options })?;
        }
        Ok(Input::Model(Box::new(compilation.drafting(&asked, monitor)?)))
    }

    fn completed(&self, given: Options, purpose: Purpose) -> Options {
        let CompileArguments { ctx, batch, .. } = self.options;
        let at_most = |positions: u32| if ctx.is_some() { given.context } else { Context::AtMost(positions) };
        match purpose {
            Purpose::Talking { slots } if ctx.is_none() && batch.is_none() => {
                let pool = if given.pool == Pool::Whole { Pool::OneContext } else { given.pool };
                Options { context: at_most(TALKING_CONTEXT), slots, pool, ..given }
            }
            Purpose::Scoring { context, slots } => {
                Options { context: at_most(context), slots: batch.unwrap_or(slots), ..given }
            }
            Purpose::Timing { positions } if positions > DEFAULT_CONTEXT => {
                Options { context: at_most(positions.min(MAX_CONTEXT)), ..given }
            }
            _ => given,
        }
    }

    /// What no output may replace, given the result of [`PlanArguments::open`].
    pub fn files(&self, input: &Input) -> Vec<PathBuf> {
        match input {
            Input::Plan(_) => vec![self.path.clone()],
            Input::Model(compilation) => compilation.files(),
        }
    }
}
