//! Moves a file's bytes, and goes on where a connection was cut.

use std::io::{self, Read};
use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use ureq::http::StatusCode;

use crate::Observer;
use crate::client::{Client, Remote, Unreachable, header};

pub struct Transfer<'a> {
    pub client: &'a Client,
    pub file: &'a str,
    pub remote: &'a Remote,
    pub observer: &'a dyn Observer,
}

type Sink<'a> = dyn FnMut(&[u8]) -> Result<()> + 'a;

impl Transfer<'_> {
    /// Gives `sink` these bytes in order, each once. A try that gains some does not count against the retries.
    pub fn copy(&self, mut left: Range<u64>, sink: &mut Sink) -> Result<()> {
        while !left.is_empty() {
            self.client.retrying(self.observer, || {
                let before = left.start;
                match self.try_once(&mut left, sink) {
                    Err(error) if left.start > before && error.is::<Unreachable>() => Ok(()),
                    result => result,
                }
            })?;
        }
        Ok(())
    }

    fn try_once(&self, left: &mut Range<u64>, sink: &mut Sink) -> Result<()> {
        let Remote { commit, size, .. } = self.remote;
        let range = match (left.start, left.end == *size) {
            (0, true) => None,
            (start, true) => Some(format!("bytes={start}-")),
            (start, false) => Some(format!("bytes={start}-{}", left.end - 1)),
        };
        let response = self.client.get(commit, self.file, range.as_deref())?;
        let is_part = response.status() == StatusCode::PARTIAL_CONTENT;
        let sent = header(&response, "content-range").unwrap_or_default();
        ensure!(!is_part || sent.starts_with(&format!("bytes {}-", left.start)), "the server sent the wrong part");

        let mut body = response.into_body().into_reader();
        // A server may ignore the range, and send the whole file.
        let unwanted = if is_part { 0 } else { left.start };
        io::copy(&mut body.by_ref().take(unwanted), &mut io::sink()).context(self.client.cut())?;
        let mut buffer = vec![0; 1 << 18];
        while !left.is_empty() {
            let wanted = (left.end - left.start).min(buffer.len() as u64) as usize;
            let count = body.read(&mut buffer[..wanted]).with_context(|| self.client.cut())?;
            if count == 0 {
                return Err(anyhow!("it sent only {} of {size} bytes", left.start).context(self.client.cut()));
            }
            sink(&buffer[..count])?;
            left.start += count as u64;
        }
        Ok(())
    }
}
