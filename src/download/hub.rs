//! Joins the hub's client to the frontend.

use anyhow::{Context, Result, anyhow};
use vttc_engine::{Amount, Monitor};
use vttc_frontend::Model;
use vttc_hub::Found;

use super::DownloadFailed;

/// The name was that of a repository of GGUF files. It holds the name of each.
#[derive(Debug, thiserror::Error)]
#[error("it holds GGUF files; choose one of\n  {}", .0.join("\n  "))]
pub struct NoChoiceMade(pub Vec<String>);

/// Weights that are still on the hub.
pub struct Download {
    name: String,
    model: Box<vttc_hub::Model>,
}

struct Observer<'a>(&'a dyn Monitor);

impl vttc_hub::Observer for Observer<'_> {
    fn note(&self, message: std::fmt::Arguments) {
        self.0.note(message);
    }

    fn progress(&self, what: &str, bytes: u64) -> Box<dyn Fn(u64)> {
        self.0.progress(what, Amount::Bytes(bytes))
    }
}

/// If a download comes with the model, the model's weights are blank.
pub fn open(name: &str, monitor: &dyn Monitor) -> Result<(Model, Option<Download>)> {
    Download::find(name, monitor)?.open(monitor)
}

impl Download {
    pub fn find(name: &str, monitor: &dyn Monitor) -> Result<Download> {
        let model = vttc_hub::find(name, &Observer(monitor)).and_then(|found| match found {
            Found::Model(model) => Ok(model),
            Found::Choices(names) => Err(NoChoiceMade(names).into()),
        });
        Ok(Download { name: name.into(), model: model.context(DownloadFailed(name.into()))? })
    }

    #[cfg(feature = "cli")]
    pub fn bytes(&self) -> u64 {
        self.model.bytes()
    }

    /// See [`open`].
    pub fn open(mut self, monitor: &dyn Monitor) -> Result<(Model, Option<Download>)> {
        if let Some(path) = self.model.cached() {
            return Ok((vttc_frontend::open(&path)?, None));
        }
        let outline = match self.model.outline(&vttc_frontend::holds_header, &Observer(monitor)) {
            Ok(outline) => outline,
            Err(error) => {
                let earlier = self.model.fall_back(error, &Observer(monitor)).context(DownloadFailed(self.name))?;
                return Ok((vttc_frontend::open(&earlier)?, None));
            }
        };
        // The outline is about to go, so a refusal names the repository in its place.
        let model = vttc_frontend::open(&outline.path).map_err(|error| {
            anyhow!(
                format!("{:#}", anyhow!(error)).replace(&*outline.root.to_string_lossy(), self.model.repository_name())
            )
        })?;
        Ok((model, Some(self)))
    }

    /// The model with its weights.
    pub fn finish(&self, monitor: &dyn Monitor) -> Result<Model> {
        let path = self.model.download(&Observer(monitor)).context(DownloadFailed(self.name.clone()))?;
        Ok(vttc_frontend::open(&path)?)
    }
}
