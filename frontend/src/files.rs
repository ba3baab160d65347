//! Mapping files, and recognising what people end up with in place of a model.

use std::fs::File;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use crate::Error;

pub struct Buffer {
    pub path: PathBuf,
    bytes: Box<dyn Deref<Target = [u8]> + Send + Sync>,
}

impl Buffer {
    pub fn map(path: &Path) -> Result<Buffer, Error> {
        let io = |source| Error::Io { path: path.into(), source };
        // Asked first, because opening a pipe would wait for a writer.
        if !path.metadata().map_err(io)?.is_file() {
            return Err(Error::not_a_model(path, "not a regular file; save the model to disk first"));
        }
        let file = File::open(path).map_err(io)?;
        // SAFETY: the mapping is only read, as plain bytes. As with any mapped file, nobody may change the file
        // while it is open.
        let mapping = unsafe { Mmap::map(&file) }.map_err(io)?;
        Ok(Buffer { path: path.into(), bytes: Box::new(mapping) })
    }

    pub fn in_memory(name: &str, bytes: Vec<u8>) -> Buffer {
        Buffer { path: name.into(), bytes: Box::new(bytes) }
    }

    /// Refuses the usual remains of a download that went wrong.
    pub fn refuse_failed_download(&self) -> Result<(), Error> {
        let start = self[..self.len().min(256)].to_ascii_lowercase();
        let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start).trim_ascii_start();
        let what = if self.is_empty() {
            "empty; download it again"
        } else if text.starts_with(b"version https://git-lfs") {
            "a Git LFS pointer, not the file itself; run `git lfs pull`, or download the file directly"
        } else if ["<!doctype", "<html", "<head", "<?xml"].iter().any(|tag| text.starts_with(tag.as_bytes())) {
            "an HTML page, not a model; the link probably led to an error, a login or a preview"
        } else if start.iter().all(|byte| *byte == 0) {
            "blank at its start, like a download that has not finished; finish it, or fetch it again"
        } else {
            return Ok(());
        };
        Err(Error::not_a_model(&self.path, what))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}
