//! Models that are named `hf:…`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use vttc_engine::Monitor;

#[derive(Debug, thiserror::Error)]
#[error("cannot get {0}")]
pub struct DownloadFailed(String);

/// The model's local path, once its files are in the cache.
pub fn fetch(name: &str, monitor: &dyn Monitor) -> Result<PathBuf> {
    resolve(name, monitor).context(DownloadFailed(name.into()))
}

#[cfg(not(feature = "hub"))]
fn resolve(_: &str, _: &dyn Monitor) -> Result<PathBuf> {
    anyhow::bail!("this program was built without vttc's `hub` feature; turn that on, or give the model's path")
}

#[cfg(feature = "hub")]
fn resolve(name: &str, monitor: &dyn Monitor) -> Result<PathBuf> {
    struct Observer<'a>(&'a dyn Monitor);

    impl vttc_hub::Observer for Observer<'_> {
        fn note(&self, message: std::fmt::Arguments) {
            self.0.note(message);
        }

        fn transfer(&self, file: &str, bytes: u64) -> Box<dyn Fn(u64)> {
            self.0.progress(file, vttc_engine::Amount::Bytes(bytes))
        }
    }

    vttc_hub::resolve(name, &Observer(monitor))
}
