//! Why a model cannot be opened.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use vttc_text::printable_lines;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}", path.display())]
    Io { path: PathBuf, source: std::io::Error },
    /// Something other than a model, and what to do about it.
    #[error("{} is {what}", path.display())]
    NotAModel { path: PathBuf, what: String },
    #[error("{} is cut off after {length} bytes, {place}; finish the download, or fetch it again", path.display())]
    CutOff { path: PathBuf, length: usize, place: String },
    #[error("{} is one of several files, and these are missing:{}", path.display(), list(missing))]
    MissingParts { path: PathBuf, missing: Vec<String> },
    /// The file breaks its format's rules.
    #[error("{} is damaged:{}", path.display(), list(problems))]
    Damaged { path: PathBuf, problems: Vec<String> },
    /// The file is well formed, but does not describe a model that vttc can compute.
    #[error("cannot use {}:{}", path.display(), list(problems))]
    Unusable { path: PathBuf, problems: Vec<String> },
}

impl Error {
    pub(crate) fn not_a_model(path: &Path, what: impl Into<String>) -> Error {
        Error::NotAModel { path: path.into(), what: what.into() }
    }

    /// For a file of `length` bytes, given where each of its tensors ends.
    pub(crate) fn cut_off_in_tensors<'a>(
        path: &Path,
        length: usize,
        ends: impl Iterator<Item = (usize, &'a str)>,
    ) -> Error {
        let incomplete: BTreeSet<_> = ends.filter(|&(end, _)| end > length).collect();
        let place = match incomplete.first().zip(incomplete.last()) {
            Some(((_, first), (needed, _))) => {
                format!("where it needs {needed} and tensor {} is not whole", quoted(first))
            }
            None => "inside its tensors".into(),
        };
        Error::CutOff { path: path.into(), length, place }
    }

    pub(crate) fn damaged(path: &Path, problem: impl Into<String>) -> Error {
        Error::Damaged { path: path.into(), problems: vec![problem.into()] }
    }
}

/// Other people's parsers quote a file as it is.
fn list(items: &[String]) -> String {
    printable_lines(&match items {
        [only] => format!(" {only}"),
        _ => items.iter().flat_map(|item| ["\n  - ", item]).collect(),
    })
}

/// Text from a file, made fit for a terminal.
pub(crate) fn quoted(text: &str) -> String {
    const SHOWN: usize = 100;
    let mut escaped = text.escape_debug();
    let shown: String = escaped.by_ref().take(SHOWN).collect();
    format!("`{shown}{}`", if escaped.next().is_some() { "…" } else { "" })
}
