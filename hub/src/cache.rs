//! A repository's folder in the cache: `blobs/ETAG`, links to those in `snapshots/COMMIT/`, and `refs/REVISION`.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::Observer;

/// Marks the failures that are the cache's own.
#[derive(Debug, thiserror::Error)]
#[error("cannot write to the cache in {}; HF_HOME can name another folder", .0.display())]
pub struct Unwritable(PathBuf);

#[derive(Clone)]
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

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// The files of a snapshot that have been downloaded, sorted.
    pub fn files(&self, commit: &str) -> Vec<String> {
        let root = self.snapshot(commit);
        let (mut folders, mut files) = (vec![root.clone()], Vec::new());
        while let Some(folder) = folders.pop() {
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                let path = entry.path();
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(path);
                } else if path.is_file() {
                    files.extend(path.strip_prefix(&root).ok().and_then(Path::to_str).map(String::from));
                }
            }
        }
        files.sort();
        files
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        fs::read_to_string(self.folder.join("refs").join(revision)).ok().map(|commit| commit.trim().into())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if revision != commit && self.commit_of(revision).as_deref() != Some(commit) {
            let path = with_parent(self.folder.join("refs").join(revision))?;
            let draft = path.with_file_name(format!(".draft.{}", std::process::id()));
            fs::write(&draft, commit)?;
            fs::rename(draft, path)?;
        }
        Ok(())
    }

    pub fn unwritable(&self) -> Unwritable {
        Unwritable(self.folder.clone())
    }

    /// Adds a file to a snapshot. Unless its blob is there, `complete` must append what an earlier try left out.
    pub fn store(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        observer: &dyn Observer,
        complete: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let _lock = self.lock(file, etag, observer).context(self.unwritable())?;
        let blob = self.blob(etag);
        if !blob.exists() {
            let path = with_parent(blob.with_added_extension("incomplete")).context(self.unwritable())?;
            let partial = File::options().create(true).read(true).append(true).open(&path);
            let mut partial = partial.context(self.unwritable())?;
            complete(&mut partial)?;
            partial.sync_all().and_then(|()| fs::rename(path, blob)).context(self.unwritable())?;
        }
        let target = format!("{}blobs/{etag}", "../".repeat(file.split('/').count() + 1));
        let link = with_parent(self.snapshot(commit).join(file)).context(self.unwritable())?;
        match std::os::unix::fs::symlink(target, &link) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && link.exists() => Ok(()),
            result => result.context(self.unwritable()),
        }
    }

    fn lock(&self, file: &str, etag: &str, observer: &dyn Observer) -> io::Result<File> {
        let lock = File::create(with_parent(self.locks.join(format!("{etag}.lock")))?)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            observer.note(format_args!("Waiting for another program that is downloading {file}"));
            lock.lock()?;
        }
        Ok(lock)
    }
}

pub fn with_parent(path: PathBuf) -> io::Result<PathBuf> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
}
