//! A model's files, of which some may be in the cache: their outline, and their download.

use std::fs::{self, File};
use std::io::{Cursor, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::cache::{Cache, Unwritable, with_parent};
use crate::client::{Client, Remote, Unreachable};
use crate::snapshot::Snapshot;
use crate::transfer::Transfer;
use crate::{Observer, digest};

/// The hub serves larger files only through its own protocol, Xet.
const MOST_HTTP_BYTES: u64 = 50_000_000_000;
/// The most that is kept in memory of one file: a header, or a file that holds no weights.
const MOST_HEADER_BYTES: u64 = 64 << 20;
/// A header's length is not known ahead, so it comes in pieces that grow from the first size to the second.
const HEADER_PIECE_BYTES: [u64; 2] = [64 << 10, 4 << 20];
const DAMAGED: &str = "it arrived twice with another hash than the hub gives for it, and was not kept; \
    check the proxy or mirror, and try again";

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

pub(crate) struct ModelFile {
    name: String,
    /// `None` if the cache's snapshot has it.
    remote: Option<Remote>,
    /// As much of it as has come into memory. A download goes on from there.
    start: Vec<u8>,
}

impl ModelFile {
    pub fn new(name: &str, remote: Option<Remote>) -> ModelFile {
        ModelFile { name: name.into(), remote, start: Vec::new() }
    }

    /// Where the cache has it, perhaps from another commit.
    fn stored(&self, snapshot: &Snapshot) -> Option<PathBuf> {
        match &self.remote {
            None => Some(snapshot.cache.snapshot(&snapshot.commit).join(&self.name)),
            Some(remote) => Some(snapshot.cache.blob(&remote.etag)).filter(|blob| blob.exists()),
        }
    }

    fn ensure_small_enough(&self, snapshot: &Snapshot) -> Result<()> {
        let Some(remote) = self.remote.as_ref().filter(|_| self.stored(snapshot).is_none()) else { return Ok(()) };
        ensure!(
            remote.size <= MOST_HTTP_BYTES,
            "{file} has {} GB, and the hub serves at most {} GB over plain HTTP; fetch it into the cache with \
             `hf download {} {file} --revision {}`, and try again",
            remote.size.div_ceil(1_000_000_000),
            MOST_HTTP_BYTES / 1_000_000_000,
            snapshot.name.repository,
            snapshot.name.revision,
            file = self.name
        );
        Ok(())
    }

    /// Makes `start` this long.
    fn fetch_start(&mut self, length: u64, snapshot: &Snapshot, observer: &dyn Observer) -> Result<()> {
        let (Some(client), Some(remote)) = (&snapshot.client, &self.remote) else { return Ok(()) };
        let wanted = self.start.len() as u64..length;
        let advance = observer.progress(&self.name, wanted.end - wanted.start);
        let copied = Transfer { client, file: &self.name, remote, observer }.copy(wanted, &mut |bytes| {
            self.start.extend_from_slice(bytes);
            advance(bytes.len() as u64);
            Ok(())
        });
        copied.with_context(|| format!("reading {}", self.name))
    }

    fn fetch_header(
        &mut self,
        snapshot: &Snapshot,
        holds_header: &dyn Fn(&[u8]) -> bool,
        observer: &dyn Observer,
    ) -> Result<()> {
        let most = self.remote.as_ref().map_or(0, |remote| remote.size.min(MOST_HEADER_BYTES));
        while let have = self.start.len() as u64
            && have < most
            && (have == 0 || !holds_header(&self.start))
        {
            let [first, largest] = HEADER_PIECE_BYTES;
            self.fetch_start(most.min(have + (3 * have).clamp(first, largest)), snapshot, observer)?;
        }
        Ok(())
    }

    /// All of a small file.
    pub fn contents(&mut self, snapshot: &Snapshot, observer: &dyn Observer) -> Result<Vec<u8>> {
        let Some(Remote { etag, size, .. }) = self.remote.clone().filter(|_| self.stored(snapshot).is_none()) else {
            let path = self.stored(snapshot).unwrap_or_default();
            return fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
        };
        ensure!(size <= MOST_HEADER_BYTES, "{} has {size} bytes, which is far more than such a file has", self.name);
        for _ in 0..2 {
            self.fetch_start(size, snapshot, observer)?;
            if digest::matches(&etag, size, Cursor::new(&self.start), &|_| {})? {
                return Ok(self.start.clone());
            }
            self.start.clear();
        }
        bail!("reading {}: {DAMAGED}", self.name)
    }

    fn store(&self, snapshot: &Snapshot, observer: &dyn Observer) -> Result<()> {
        let (Some(client), Some(remote)) = (&snapshot.client, &self.remote) else { return Ok(()) };
        let (cache, transfer) = (&snapshot.cache, Transfer { client, file: &self.name, remote, observer });
        cache.store(&snapshot.commit, &self.name, &remote.etag, observer, |partial| {
            if partial.metadata()?.len() == 0 {
                partial.write_all(&self.start).context(cache.unwritable())?;
            }
            for _ in 0..2 {
                let have = partial.metadata()?.len();
                let advance = observer.progress(&self.name, remote.size.saturating_sub(have));
                transfer.copy(have..remote.size, &mut |bytes| {
                    advance(bytes.len() as u64);
                    partial.write_all(bytes).with_context(|| cache.unwritable())
                })?;
                drop(advance);
                let advance = observer.progress(&format!("checking {}", self.name), remote.size);
                if have <= remote.size && digest::matches(&remote.etag, remote.size, &*partial, &advance)? {
                    return Ok(());
                }
                partial.set_len(0).context(cache.unwritable())?;
            }
            bail!(DAMAGED)
        })
    }
}
