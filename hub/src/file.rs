//! One file of a model: its start in memory, or all of it in the cache.

use std::fs;
use std::io::{Cursor, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use crate::client::Remote;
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

pub struct ModelFile {
    pub name: String,
    /// `None` if the cache's snapshot has it.
    pub remote: Option<Remote>,
    /// As much of it as has come into memory. A download goes on from there.
    pub start: Vec<u8>,
}

impl ModelFile {
    pub fn new(name: &str, remote: Option<Remote>) -> ModelFile {
        ModelFile { name: name.into(), remote, start: Vec::new() }
    }

    /// Where the cache has it, perhaps from another commit.
    pub fn stored(&self, snapshot: &Snapshot) -> Option<PathBuf> {
        match &self.remote {
            None => Some(snapshot.cache.snapshot(&snapshot.commit).join(&self.name)),
            Some(remote) => Some(snapshot.cache.blob(&remote.etag)).filter(|blob| blob.exists()),
        }
    }

    pub fn ensure_small_enough(&self, snapshot: &Snapshot) -> Result<()> {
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

    pub fn fetch_header(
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

    pub fn store(&self, snapshot: &Snapshot, observer: &dyn Observer) -> Result<()> {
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
