//! Writes a file whole or not at all.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use vttc_engine::Monitor;

/// Whatever was at `path` stays until `write` has succeeded. A symbolic link is followed, and a file keeps its mode and,
/// if the user may give it one, its owner. Refuses to replace one of the `inputs`.
pub fn replace(
    path: &Path,
    inputs: &[PathBuf],
    monitor: &dyn Monitor,
    write: impl FnOnce(&File) -> Result<()>,
) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    let is_input = identity(path).is_some_and(|own| inputs.iter().any(|input| identity(input) == Some(own)));
    ensure!(!is_input, "{} is the input itself; give the output another name", path.display());
    ensure!(!path.exists() || path.is_file(), "{} is not a regular file; give the output a file name", path.display());
    monitor.defer_interrupts();
    let written = follow_links(path).and_then(|target| write_and_rename(&target, write));
    written.with_context(|| format!("{} was not written", path.display()))
}

/// [`replace`] for contents that are at hand.
#[cfg(feature = "cli")]
pub fn replace_with(path: &Path, inputs: &[PathBuf], monitor: &dyn Monitor, contents: impl AsRef<[u8]>) -> Result<()> {
    replace(path, inputs, monitor, |mut file| Ok(std::io::Write::write_all(&mut file, contents.as_ref())?))
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Unlike `canonicalize`, it also follows a link whose target is yet to be made.
fn follow_links(path: &Path) -> Result<PathBuf> {
    const MOST_LINKS: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let Ok(target) = path.read_link() else { return Ok(path) };
        path = folder_of(&path).join(target);
    }
    bail!("its symbolic links go round in a circle")
}

fn write_and_rename(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let folder = folder_of(path);
    let mut names = tempfile::Builder::new();
    names.prefix(".vttc-").suffix(".part");
    let old = path.metadata().ok();
    let fill = |file: &File| {
        if let Some(old) = &old {
            // Only root may set the owner, and some file systems have neither owners nor modes.
            _ = fchown(file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(file, None, Some(old.gid())));
            _ = file.set_permissions(old.permissions());
        }
        write(file).and_then(|()| Ok(file.sync_data()?))
    };
    let written = match unnamed_file(folder) {
        Some((file, handle)) => {
            fill(&file)?;
            let link = |name: &Path| Ok(rustix::fs::linkat(CWD, &handle, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
            names.make_in(folder, link)?.into_temp_path()
        }
        None => {
            let file = names
                .permissions(PermissionsExt::from_mode(old.as_ref().map_or(0o666, MetadataExt::mode)))
                .tempfile_in(folder)?;
            fill(file.as_file())?;
            file.into_temp_path()
        }
    };
    Ok(written.persist(path).map_err(|failure| failure.error)?)
}

/// A file that even `kill -9` does not leave behind, and the path by which it can be given a name. Not every file
/// system has them.
fn unnamed_file(folder: &Path) -> Option<(File, PathBuf)> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666)).ok()?);
    let handle = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    handle.exists().then_some((file, handle))
}
