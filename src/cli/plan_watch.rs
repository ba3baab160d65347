//! Notices when a served plan's file is written over, as `cp` does.
//!
//! The host device computes from the mapped file. New contents would give wrong text, and a read past the end of a file
//! that has been cut short raises SIGBUS. A plan that is replaced by renaming is another file, and does no harm.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use vttc_serve::PlanCheck;

// A signal's handler can reach only statics.
/// The addresses of the mapped weights, from the start of their first page.
static WEIGHTS: OnceLock<Range<usize>> = OnceLock::new();
static UNREADABLE: AtomicBool = AtomicBool::new(false);

pub struct PlanWatch {
    path: PathBuf,
    file: File,
    stamp: (u64, SystemTime),
}

/// The kernel sets the time before it changes any byte.
fn stamp(file: &File) -> io::Result<(u64, SystemTime)> {
    let metadata = file.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}

impl PlanWatch {
    pub fn new(path: &Path) -> io::Result<PlanWatch> {
        let file = File::open(path)?;
        Ok(PlanWatch { path: path.into(), stamp: stamp(&file)?, file })
    }

    /// `weights` must stay mapped until the process ends. Only one plan can be watched.
    pub fn start(self, weights: &[u8]) -> io::Result<PlanCheck> {
        let Range { start, end } = weights.as_ptr_range();
        WEIGHTS.get_or_init(|| start.addr() - start.addr() % rustix::param::page_size()..end.addr());
        // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` asks for.
        let failed = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            (action.sa_sigaction, action.sa_flags) = (on_bus_error as *const () as usize, libc::SA_SIGINFO);
            libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut()) != 0
        };
        if failed {
            return Err(io::Error::last_os_error());
        }
        Ok(Box::new(move || {
            let is_intact = !UNREADABLE.load(Ordering::SeqCst) && stamp(&self.file).is_ok_and(|now| now == self.stamp);
            let advice = "to replace a plan that is in use, rename the new file over it, as `mv` does";
            (!is_intact).then(|| {
                format!("{} has changed or become unreadable while it was served ({advice})", self.path.display())
            })
        }))
    }
}

/// Puts zeros in place of the weights, so that the step can end and its result be thrown away. A fault anywhere else
/// happens again on return, and then ends the process as usual.
extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, which for this signal has an address.
    let address = unsafe { (*info).si_addr() }.addr();
    let mended = WEIGHTS.get().filter(|weights| weights.contains(&address)).is_some_and(|weights| {
        UNREADABLE.store(true, Ordering::SeqCst);
        let (start, flags) = (weights.start as *mut c_void, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
        // SAFETY: these pages all belong to the plan's mapping, which is only read, as plain bytes.
        unsafe { libc::mmap(start, weights.len(), libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
    });
    if !mended {
        // SAFETY: restoring the default is allowed in a handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}
