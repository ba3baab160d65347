//! Finds `hf:` models on the Hugging Face hub, and brings them into the cache that Hugging Face's own tools use.
//!
//! [`find`] turns a name into a [`Model`] without fetching any weights. A model gives an [`Outline`], which has only its
//! headers, or is downloaded whole. The cache's layout, the variables and the retries follow `huggingface_hub` 2.8.

mod cache;
mod client;
mod digest;
mod file;
mod gguf_names;
mod model;
mod name;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;
mod transfer;

use anyhow::{Context, Result};

use crate::cache::Cache;
use crate::client::{Client, Unreachable};
pub use crate::model::{Model, Outline};
use crate::name::Name;
use crate::settings::Settings;
use crate::snapshot::Snapshot;

/// Hears what a person would want to know of a download.
pub trait Observer {
    fn note(&self, message: std::fmt::Arguments);

    /// Work on this many bytes begins. The result is called with each further count that is done.
    fn progress(&self, what: &str, bytes: u64) -> Box<dyn Fn(u64)>;
}

pub enum Found {
    Model(Box<Model>),
    /// The name was that of a repository of GGUF files. These are full names for [`find`], one for each model in it.
    Choices(Vec<String>),
}

/// Takes `hf:OWNER/REPO[@REVISION]`, with `/FILE` or `:QUANTISATION` after it for a GGUF file.
pub fn find(name: &str, observer: &dyn Observer) -> Result<Found> {
    let name = Name::parse(name)?;
    let settings = Settings::read(&|variable| std::env::var(variable).ok().filter(|value| !value.is_empty()))?;
    find_with(&name, &settings, observer)
}

fn find_with(name: &Name, settings: &Settings, observer: &dyn Observer) -> Result<Found> {
    let cache = Cache::new(&settings.cache, &name.repository);
    let commit = if name.is_pinned() { Some(name.revision.clone()) } else { cache.commit_of(&name.revision) };
    let cached = commit
        .context("it has not been downloaded")
        .and_then(|commit| Snapshot::cached(name, cache.clone(), commit).find(observer));
    let cached_path = match &cached {
        Ok(Found::Model(model)) => model.cached(),
        _ => None,
    };
    if settings.offline {
        return cached.context("HF_HUB_OFFLINE is set");
    }
    if cached_path.is_some() && name.is_pinned() {
        return cached;
    }

    // With a copy at hand, it is not worth waiting for a hub in trouble.
    let client = Client::new(settings, &name.repository);
    let asking = if cached_path.is_some() { client.without_retries() } else { client.clone() };
    match Snapshot::newest(name, cache, asking, observer).and_then(|snapshot| snapshot.find(observer)) {
        Ok(Found::Model(model)) => Ok(Found::Model(Box::new(model.ready(client, cached_path)))),
        Err(error) if error.is::<Unreachable>() && cached.is_ok() => {
            observer.note(format_args!("cannot reach {}, so only the cache is used", settings.endpoint));
            cached
        }
        found => found,
    }
}
