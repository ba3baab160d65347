//! A repository's folder in the cache: `blobs/ETAG`, links to those in `snapshots/COMMIT/`, and `refs/main`.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::Observer;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: &str) -> Cache {
        let name = format!("models--{}", repository.replace('/', "--"));
        Cache { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn main_commit(&self) -> Option<String> {
        fs::read_to_string(self.folder.join("refs/main")).ok().map(|commit| commit.trim().into())
    }

    pub fn set_main_commit(&self, commit: &str) -> Result<()> {
        if self.main_commit().as_deref() != Some(commit) {
            let draft = with_parent(self.folder.join(format!("refs/.main.{}", std::process::id())))?;
            fs::write(&draft, commit)?;
            fs::rename(draft, self.folder.join("refs/main"))?;
        }
        Ok(())
    }

    /// Adds a file to a snapshot. Unless its blob is there, `complete` must append what an earlier try left out.
    pub fn store(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        observer: &dyn Observer,
        complete: impl Fn(&mut File) -> Result<()>,
    ) -> Result<()> {
        let lock = File::create(with_parent(self.locks.join(format!("{etag}.lock")))?)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            observer.note(format_args!("Waiting for another program that is downloading {file}"));
            lock.lock()?;
        }
        let blob = with_parent(self.folder.join("blobs").join(etag))?;
        if !blob.exists() {
            let path = blob.with_added_extension("incomplete");
            let mut partial = File::options().create(true).append(true).open(&path)?;
            complete(&mut partial)?;
            partial.sync_all()?;
            fs::rename(path, blob)?;
        }
        let target = format!("{}blobs/{etag}", "../".repeat(file.split('/').count() + 1));
        let link = with_parent(self.snapshot(commit).join(file))?;
        match std::os::unix::fs::symlink(target, &link) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && link.exists() => Ok(()),
            result => result.with_context(|| format!("cannot make the link {}", link.display())),
        }
    }
}

fn with_parent(path: PathBuf) -> Result<PathBuf> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent).with_context(|| format!("cannot make the folder {}", parent.display()))?;
    }
    Ok(path)
}
