//! Models that are named `hf:…`. Their headers come first, and their weights only once they are needed.

#[cfg(feature = "hub")]
mod hub;
#[cfg(not(feature = "hub"))]
mod no_hub;

use std::path::Path;

#[cfg(feature = "hub")]
pub use self::hub::*;
#[cfg(not(feature = "hub"))]
pub use self::no_hub::*;

#[derive(Debug, thiserror::Error)]
#[error("cannot get {0}")]
pub struct DownloadFailed(String);

pub fn hub_name(model: &Path) -> Option<&str> {
    model.to_str().filter(|name| name.starts_with("hf:"))
}
