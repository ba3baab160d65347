//! Opens what a command was given, which may be a plan or a model.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use vttc_codegen_tt::Notes;
use vttc_engine::Monitor;
use vttc_plan::{CheckedPlan, Plan, Sections};
use vttc_text::{Tokenizer, Vocabulary};

use crate::compile::Compilation;
use crate::device::DeviceName;
use crate::{CompileOptions, upgrade};

pub enum Input {
    /// Its manifest has passed the checker's rules.
    Plan(Box<Plan>),
    Model(Box<Compilation>),
}

impl Input {
    pub fn of_model(path: &Path, options: &CompileOptions, monitor: &dyn Monitor) -> Result<Input> {
        Ok(Input::Model(Box::new(Compilation::new(path, options.for_compiler(), monitor)?.drafting(options, monitor)?)))
    }

    pub fn of_plan(path: &Path) -> Result<Input> {
        let name = || path.display().to_string();
        let plan = Plan::open(path).with_context(name)?;
        vttc_plan::violations(&plan.sections, plan.data().map(|data| data.len() as u64)).with_context(name)?;
        Ok(Input::Plan(Box::new(plan)))
    }

    /// Downloads a model's weights, if they are still on the hub.
    pub fn with_weights(self, monitor: &dyn Monitor) -> Result<Input> {
        let whole = if let Input::Model(compilation) = &self { compilation.downloaded(monitor)? } else { None };
        Ok(whole.map_or(self, |whole| Input::Model(Box::new(whole))))
    }

    /// The same, but a model that does not fit is refused first.
    pub fn runnable(self, monitor: &dyn Monitor) -> Result<Input> {
        if let Input::Model(compilation) = &self {
            compilation.ensure_fits()?;
        }
        self.with_weights(monitor)
    }

    /// Upgrades a plan that could hang this device.
    pub fn for_device(self, device: DeviceName, monitor: &dyn Monitor) -> Result<Input> {
        match self {
            Input::Plan(plan) if matches!(device, DeviceName::Card(_)) && !plan.is_safe_on_cards() => {
                Ok(Input::Plan(Box::new(upgrade::in_passing(&vttc_plan::check(*plan)?, monitor)?)))
            }
            other => Ok(other),
        }
    }

    pub fn sections(&self) -> &Sections {
        match self {
            Input::Plan(plan) => &plan.sections,
            Input::Model(compilation) => &compilation.compiled.sections,
        }
    }

    pub fn notes(&self) -> Result<Cow<'_, Notes>> {
        match self {
            Input::Plan(plan) => {
                Ok(Cow::Owned(serde_json::from_slice(&plan.sections.notes).context("the plan's notes are malformed")?))
            }
            Input::Model(compilation) => Ok(Cow::Borrowed(&compilation.compiled.notes)),
        }
    }

    pub fn into_plan(self, monitor: &dyn Monitor) -> Result<Arc<CheckedPlan>> {
        let plan = match self {
            Input::Plan(plan) => *plan,
            Input::Model(compilation) => compilation.to_plan(monitor)?,
        };
        Ok(Arc::new(vttc_plan::check(plan)?))
    }

    /// Builds the tokenizer while the weights are written and checked.
    pub fn into_plan_and_tokenizer(self, monitor: &dyn Monitor) -> Result<(Arc<CheckedPlan>, Tokenizer)> {
        let input = self.runnable(monitor)?;
        let json = input.sections().vocabulary.clone();
        let builder = std::thread::spawn(move || -> Result<Tokenizer> {
            Ok(Tokenizer::new(
                serde_json::from_slice::<Vocabulary>(&json).context("the plan's vocabulary is malformed")?,
            )?)
        });
        let plan = input.into_plan(monitor)?;
        Ok((plan, builder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?))
    }
}
