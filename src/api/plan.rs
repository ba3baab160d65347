use std::path::Path;

use anyhow::anyhow;
use vttc_engine::Silent;

use super::{CompileOptions, Device, Error, ErrorKind, Session};
use crate::Report;
use crate::open::Input;

/// A compiled model.
pub struct Plan(Input);

impl Plan {
    /// Compiles a GGUF file, a safetensors folder or `hf:OWNER/REPO[@REVISION][/FILE|:QUANTISATION]`.
    ///
    /// This reads only the model's header, and the result need not fit its card. The weights are downloaded and
    /// read by [`Plan::save`] and [`Plan::load`], so the model's files must not change until then.
    pub fn compile(model: impl AsRef<Path>, options: &CompileOptions) -> Result<Plan, Error> {
        let input = Input::of_model(model.as_ref(), options, &Silent);
        input.map(Plan).map_err(|cause| Error::new(ErrorKind::BadModel, cause))
    }

    /// Opens and checks a plan that was saved. Its file must not change while the plan or its session lives.
    pub fn open(path: impl AsRef<Path>) -> Result<Plan, Error> {
        Input::of_plan(path.as_ref()).map(Plan).map_err(|cause| Error::new(ErrorKind::BadPlan, cause))
    }

    /// What the plan needs of its card.
    pub fn report(&self) -> Result<Report<'_>, Error> {
        Report::new(&self.0).map_err(|cause| Error::new(ErrorKind::BadPlan, cause))
    }

    /// Writes a plan from [`Plan::compile`], if it fits its card. Whatever was at `path` stays until the plan is whole,
    /// and the model's own files are never replaced.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let saved = match &self.0 {
            Input::Model(compilation) => compilation.save(path.as_ref(), &Silent),
            Input::Plan(_) => Err(anyhow!("this plan was opened from a file; copy that file")),
        };
        saved.map_err(|cause| Error::new(ErrorKind::InvalidInput, cause))
    }

    /// Puts the plan on a device. One from [`Plan::compile`] is first written to a nameless file under `TMPDIR`. So
    /// is a plan of format 1 on its way to a card, since it must be upgraded.
    ///
    /// A plan's machine code is trusted: on a card, load only plans that you compiled or whose source you trust.
    pub fn load(self, device: Device) -> Result<Session, Error> {
        let at_fault = if matches!(self.0, Input::Plan(_)) { ErrorKind::BadPlan } else { ErrorKind::BadModel };
        let opened = self.0.for_device(device.name, &Silent).and_then(|input| input.into_plan_and_tokenizer(&Silent));
        let (plan, tokenizer) = opened.map_err(|cause| Error::new(at_fault, cause))?;
        Session::new(plan, tokenizer, &device, &Silent).map_err(|cause| Error::new(ErrorKind::InvalidInput, cause))
    }
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Plan").finish_non_exhaustive()
    }
}
