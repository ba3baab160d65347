//! A model's files, of which some may be in the cache: their outline, and their download.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::Observer;
use crate::cache::{Cache, Unwritable, with_parent};
use crate::client::{Client, Unreachable};
use crate::file::ModelFile;
use crate::snapshot::Snapshot;

pub struct Model {
    snapshot: Snapshot,
    /// The GGUF file to open. A checkpoint is opened by its folder.
    entry: Option<String>,
    /// A checkpoint's settings and tokenizer.
    small: Vec<ModelFile>,
    weights: Vec<ModelFile>,
    /// A whole copy in the cache, of an earlier commit.
    earlier: Option<PathBuf>,
}

/// A folder that looks like the model's, except that its files of weights are blank after their headers. They take no
/// room on the disk. It goes when this is dropped.
pub struct Outline {
    /// Of the GGUF file, or of the checkpoint.
    pub path: PathBuf,
    /// What stands for the top of the repository.
    pub root: PathBuf,
    _folder: TempDir,
}

impl Model {
    pub(crate) fn new(
        snapshot: Snapshot,
        entry: Option<String>,
        small: Vec<ModelFile>,
        weights: Vec<ModelFile>,
    ) -> Model {
        Model { snapshot, entry, small, weights, earlier: None }
    }

    /// Sets the client to download with, and the copy to fall back on.
    pub(crate) fn ready(mut self, client: Client, earlier: Option<PathBuf>) -> Model {
        (self.snapshot.client, self.earlier) = (Some(client), earlier);
        if self.cached().is_some() {
            self.remember_commit();
        }
        self
    }

    /// `hf:OWNER/REPO[@REVISION]`.
    pub fn repository_name(&self) -> &str {
        &self.snapshot.name.stem
    }

    /// The weights come last, so that their presence in the cache shows that the small files are there.
    fn files(&self) -> impl Iterator<Item = &ModelFile> {
        self.small.iter().chain(&self.weights)
    }

    fn path_under(&self, root: PathBuf) -> PathBuf {
        self.entry.as_ref().map_or(root.clone(), |entry| root.join(entry))
    }

    /// The path to open, if nothing is left to download.
    pub fn cached(&self) -> Option<PathBuf> {
        let Snapshot { cache, commit, .. } = &self.snapshot;
        self.files().all(|file| file.remote.is_none()).then(|| self.path_under(cache.snapshot(commit)))
    }

    /// The size of all its files.
    pub fn bytes(&self) -> u64 {
        let stored = |file: &ModelFile| file.stored(&self.snapshot)?.metadata().ok().map(|metadata| metadata.len());
        let size = |file: &ModelFile| file.remote.as_ref().map(|remote| remote.size).or_else(|| stored(file));
        self.files().filter_map(size).fold(0, u64::saturating_add)
    }

    /// Fetches the small files, and of each other enough that `holds_header` accepts it. The cache is only read.
    pub fn outline(&mut self, holds_header: &dyn Fn(&[u8]) -> bool, observer: &dyn Observer) -> Result<Outline> {
        let snapshot = &self.snapshot;
        for file in self.small.iter_mut().filter(|file| file.stored(snapshot).is_none()) {
            file.contents(snapshot, observer)?;
        }
        for file in self.weights.iter_mut().filter(|file| file.stored(snapshot).is_none()) {
            let fetched = file.fetch_header(snapshot, holds_header, observer);
            fetched.or_else(|error| file.ensure_small_enough(snapshot).and(Err(error)))?;
        }
        let advice = || format!("cannot keep the model's headers in {}; set TMPDIR", std::env::temp_dir().display());
        self.write_outline().with_context(advice)
    }

    fn write_outline(&self) -> Result<Outline> {
        let folder = TempDir::with_prefix("vttc-")?;
        // A checkpoint takes its name from its place in the cache.
        let root = Cache::new(folder.path(), &self.snapshot.name.repository).snapshot(&self.snapshot.commit);
        for file in self.files() {
            let path = with_parent(root.join(&file.name))?;
            if let Some(stored) = file.stored(&self.snapshot) {
                std::os::unix::fs::symlink(std::path::absolute(stored)?, path)?;
            } else if let Some(remote) = &file.remote {
                let mut sparse = File::create(path)?;
                sparse.write_all(&file.start)?;
                sparse.set_len(remote.size)?;
            }
        }
        Ok(Outline { path: self.path_under(root.clone()), root, _folder: folder })
    }

    /// Brings every file into the cache, and returns the path to open.
    pub fn download(&self, observer: &dyn Observer) -> Result<PathBuf> {
        let snapshot = &self.snapshot;
        self.files().try_for_each(|file| file.ensure_small_enough(snapshot))?;
        for file in self.files() {
            let stored = file.store(snapshot, observer).with_context(|| format!("downloading {}", file.name));
            if let Err(error) = stored {
                return self.fall_back(error, observer);
            }
        }
        // Only now, so that an interrupted update leaves the earlier commit usable offline.
        self.remember_commit();
        Ok(self.path_under(snapshot.cache.snapshot(&snapshot.commit)))
    }

    /// The cache's earlier copy, if there is one and the failure is the network's or the cache's.
    pub fn fall_back(&self, error: anyhow::Error, observer: &dyn Observer) -> Result<PathBuf> {
        match &self.earlier {
            Some(earlier) if error.is::<Unreachable>() || error.is::<Unwritable>() => {
                observer.note(format_args!("using the cached copy, as the hub's newer one cannot be had: {error:#}"));
                Ok(earlier.clone())
            }
            _ => Err(error),
        }
    }

    /// A cache that cannot be written to does without.
    fn remember_commit(&self) {
        _ = self.snapshot.cache.set_commit(&self.snapshot.name.revision, &self.snapshot.commit);
    }
}
