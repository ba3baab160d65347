//! Models in several files, named `NAME-00001-of-00003.gguf` and so on.

use std::path::{Path, PathBuf};

use crate::metadata::Metadata;
use crate::{Error, limits};

/// Which part a file says it is, from 0, and of how many.
pub fn position(path: &Path, metadata: &Metadata) -> Result<(usize, usize), Error> {
    let read = |key| metadata.get(key).map_or(Some(0), |value| value.integer::<usize>());
    match (read("split.no"), read("split.count")) {
        (_, Some(0)) => Ok((0, 1)),
        (Some(index), Some(count)) if index < count && count <= limits::PARTS => Ok((index, count)),
        _ => Err(Error::damaged(
            path,
            format!("`split.no` must be below `split.count`, and that at most {}", limits::PARTS),
        )),
    }
}

/// The paths of all parts, given that of part `index`.
pub fn siblings(path: &Path, index: usize, count: usize) -> Result<Vec<PathBuf>, Error> {
    let suffix = |index: usize| format!("-{:05}-of-{count:05}.gguf", index + 1);
    let named_after = |path: &Path| {
        let stem = path.file_name()?.to_str()?.strip_suffix(&suffix(index))?;
        Some((0..count).map(|part| path.with_file_name(format!("{stem}{}", suffix(part)))).collect::<Vec<_>>())
    };
    // The parts may be links in one folder, as in a download cache, or `path` a lone link to one of them.
    let mut candidates: Vec<_> =
        [Some(path.into()), path.canonicalize().ok()].iter().flatten().filter_map(|path| named_after(path)).collect();
    if let Some(complete) = candidates.iter().position(|parts| parts.iter().all(|part| part.exists())) {
        return Ok(candidates.swap_remove(complete));
    }
    Err(match candidates.first() {
        Some(parts) => Error::MissingParts {
            path: path.into(),
            missing: parts.iter().filter(|part| !part.exists()).map(|part| part.display().to_string()).collect(),
        },
        None => Error::not_a_model(
            path,
            format!("part {} of {count}; to find the others, its name must end in {}", index + 1, suffix(index)),
        ),
    })
}
