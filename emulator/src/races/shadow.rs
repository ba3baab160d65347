//! For every byte, the last write and the reads since.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::{Access, Moment};

#[derive(Clone, Default)]
pub(super) struct History {
    end: usize,
    pub write: Option<Arc<Access>>,
    /// When a RISC-V first saw the written value, which proves that it has landed.
    pub seen: Option<Moment>,
    pub reads: Vec<Arc<Access>>,
}

/// Runs of bytes that share a history, by their start.
#[derive(Default)]
pub(super) struct Shadow(BTreeMap<usize, History>);

impl Shadow {
    /// Makes a run start at `at`. Once there is any, the runs cover all addresses.
    fn cut(&mut self, at: usize) {
        if self.0.is_empty() {
            self.0.insert(0, History { end: usize::MAX, ..History::default() });
        }
        if let Some((&start, run)) = self.0.range_mut(..=at).next_back()
            && start < at
        {
            let rest = run.clone();
            run.end = at;
            self.0.insert(at, rest);
        }
    }

    pub fn runs(&mut self, bytes: Range<usize>) -> impl Iterator<Item = (&usize, &mut History)> {
        if self.0.get(&bytes.start).is_none_or(|run| run.end != bytes.end) {
            self.cut(bytes.start);
            self.cut(bytes.end);
        }
        self.0.range_mut(bytes)
    }

    pub fn overwrite(&mut self, bytes: Range<usize>, write: Arc<Access>) {
        if bytes.is_empty() {
            return;
        }
        let inner: Vec<usize> = self.runs(bytes.clone()).skip(1).map(|(&start, _)| start).collect();
        for start in inner {
            self.0.remove(&start);
        }
        self.0.insert(bytes.start, History { end: bytes.end, write: Some(write), seen: None, reads: Vec::new() });
    }
}
