//! The syntax of `hf:` names.

use anyhow::{Context, Result};
use percent_encoding::percent_decode_str;

#[derive(Clone)]
pub struct Name {
    /// `OWNER/REPO`.
    pub repository: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    pub choice: Choice,
    /// As it was written, up to the choice.
    pub stem: String,
}

#[derive(Clone)]
pub enum Choice {
    /// A safetensors checkpoint, if the repository is one.
    Nothing,
    File(String),
    Quantisation(String),
}

impl Name {
    pub fn parse(text: &str) -> Result<Name> {
        parse(text.trim_end_matches('/')).with_context(|| {
            format!("`{text}` is not of the form hf:OWNER/REPO[@REVISION], with /FILE or :QUANTISATION after it or not")
        })
    }

    /// Whether the revision is a commit's full hash, whose files never change.
    pub fn is_pinned(&self) -> bool {
        self.revision.len() == 40 && self.revision.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
    }
}

fn parse(text: &str) -> Option<Name> {
    let path = text.strip_prefix("hf://").or(text.strip_prefix("hf:"))?;
    let (owner, rest) = path.split_once('/')?;
    let (repository, rest) = rest.split_at(rest.find(['@', ':', '/']).unwrap_or(rest.len()));
    let (revision, rest) = rest.strip_prefix('@').map_or(("main", rest), split_revision);
    let revision = percent_decode_str(revision).decode_utf8().ok()?;
    let choice = match rest.split_at_checked(1) {
        None => Choice::Nothing,
        Some((":", tag)) if !tag.is_empty() => Choice::Quantisation(tag.into()),
        Some(("/", file)) if stays_inside(file) => Choice::File(file.into()),
        Some(_) => return None,
    };
    let is_word =
        |word: &str| stays_inside(word) && word.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c));
    (is_word(owner) && is_word(repository) && stays_inside(&revision)).then(|| Name {
        repository: format!("{owner}/{repository}"),
        revision: revision.into(),
        choice,
        stem: text[..text.len() - rest.len()].into(),
    })
}

/// A slash in a revision is written `%2F`, except in the hub's own `refs/pr/N` and `refs/convert/NAME`.
fn split_revision(text: &str) -> (&str, &str) {
    let start = ["refs/pr/", "refs/convert/"].iter().find(|prefix| text.starts_with(**prefix)).map_or(0, |p| p.len());
    text.split_at(text[start..].find([':', '/']).map_or(text.len(), |length| start + length))
}

/// Whether a relative path cannot leave the folder that it is joined to.
pub fn stays_inside(path: &str) -> bool {
    path.split('/').all(|piece| !["", ".", ".."].contains(&piece))
}
