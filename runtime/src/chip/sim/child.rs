//! The process in which ttsim runs.
//!
//! It is a fork without an exec, so that it needs no help from the program's `main`. Another thread may have held any
//! lock at the fork, so the child neither allocates nor loads anything: the parent prepares all that it uses. ttsim
//! itself only maps memory and prints, and the C library resets the lock of standard output in a child.

use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicPtr};

use libloading::Library;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::chip::HOST_MEMORY_BYTES;
use crate::chip::mapping::{Mapping, Words};

/// `count` bytes follow, and there is no answer.
pub(super) const WRITE: u16 = 0;
/// The answer is `count` bytes.
pub(super) const READ: u16 = 1;
/// The answer is one byte, after `count` clocks.
pub(super) const CLOCK: u16 = 2;
/// The most that one request moves.
pub(super) const MOST_BYTES: usize = 256 << 10;
/// The bus has each chip's host memory, and then that which all chips reach.
pub(super) const COMMON_MEMORY: usize = 4 * HOST_MEMORY_BYTES;
/// The parent shares all that, and after it a word with the `tile` of the request in progress.
pub(super) const ACCESSED_TILE: usize = COMMON_MEMORY + HOST_MEMORY_BYTES;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Request {
    pub(super) address: u64,
    pub(super) count: u32,
    pub(super) kind: u16,
    pub(super) tile: u16,
}

type ReadBytes = unsafe extern "C" fn(u64, *mut u8, u32);
type WriteBytes = unsafe extern "C" fn(u64, *const u8, u32);

/// The library, loaded but never started in the parent, so that each child gets it fresh.
pub(super) struct Ttsim {
    set_dma_callbacks: unsafe extern "C" fn(ReadBytes, WriteBytes),
    init: unsafe extern "C" fn(),
    read_config: unsafe extern "C" fn(u32, u32) -> u32,
    read: ReadBytes,
    write: WriteBytes,
    clock: unsafe extern "C" fn(u32),
    _library: Library,
}

impl Ttsim {
    pub(super) fn load(path: &Path) -> Result<Ttsim, String> {
        // A bare file name would be looked for on the system's library path.
        let path = std::path::absolute(path).map_err(|error| error.to_string())?;
        // SAFETY: the user named this file as ttsim, whose docs/libttsim_api.md gives these signatures.
        let load = || unsafe {
            let library = Library::new(&path)?;
            Ok(Ttsim {
                set_dma_callbacks: *library.get(b"libttsim_set_pci_dma_mem_callbacks")?,
                init: *library.get(b"libttsim_init")?,
                read_config: *library.get(b"libttsim_pci_config_rd32")?,
                read: *library.get(b"libttsim_pci_mem_rd_bytes")?,
                write: *library.get(b"libttsim_pci_mem_wr_bytes")?,
                clock: *library.get(b"libttsim_clock")?,
                _library: library,
            })
        };
        load().map_err(|error: libloading::Error| error.source().unwrap_or(&error).to_string())
    }
}

/// The child's id, until it has been waited for.
pub(super) struct Child(Option<libc::pid_t>);

impl Child {
    /// The child first sends the PCI ids of the last of so many chips as one word, and then serves requests until the link closes.
    pub(super) fn fork(
        ttsim: &Ttsim,
        chips: u32,
        link: UnixStream,
        output: &File,
        shared: &Mapping,
    ) -> io::Result<Child> {
        // A clone's descriptor is above the standard three, which the child replaces.
        let link = link.try_clone()?;
        let mut buffer = vec![0; MOST_BYTES];
        let parent = std::process::id().cast_signed();
        // SAFETY: the child takes no lock, and leaves by `_exit` without returning into the parent's code.
        unsafe {
            match libc::fork() {
                -1 => Err(io::Error::last_os_error()),
                0 => {
                    detach(parent, &link, output);
                    let _ = serve(ttsim, chips, &link, shared, &mut buffer);
                    libc::_exit(0)
                }
                id => Ok(Child(Some(id))),
            }
        }
    }

    /// Ends the child if it still runs, and says how it ended.
    pub(super) fn stop(&mut self) -> ExitStatus {
        let mut status = 0;
        if let Some(id) = self.0.take() {
            // SAFETY: the id is still our child's, since nothing has waited for it.
            unsafe {
                libc::kill(id, libc::SIGKILL);
                while libc::waitpid(id, &mut status, 0) < 0
                    && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
                {}
            }
        }
        ExitStatus::from_raw(status)
    }
}

// Only a child sets these.
static PARENT: AtomicI32 = AtomicI32::new(0);
static HOST_MEMORY: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());

/// Redirects the output, closes the parent's files, and leaves the terminal's signals to the parent.
///
/// # Safety
/// Only for a new child, which will use no descriptor but `link`.
unsafe fn detach(parent: libc::pid_t, link: &UnixStream, output: &File) {
    PARENT.store(parent, Relaxed);
    let keep = link.as_raw_fd().cast_unsigned();
    // SAFETY: these are bare system calls, and nothing will use what they close.
    unsafe {
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT] {
            libc::signal(signal, libc::SIG_IGN);
        }
        libc::signal(libc::SIGALRM, leave_if_orphaned as extern "C" fn(libc::c_int) as libc::sighandler_t);
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &none, ptr::null_mut());
        libc::alarm(1);

        libc::dup2(output.as_raw_fd(), 1);
        libc::dup2(1, 2);
        for (first, last) in [(0, 0), (3, keep - 1), (keep + 1, u32::MAX)] {
            if first <= last && libc::syscall(libc::SYS_close_range, first, last, 0) != 0 {
                // Linux before 5.9.
                for descriptor in first..=last.min(libc::sysconf(libc::_SC_OPEN_MAX) as u32) {
                    libc::close(descriptor.cast_signed());
                }
            }
        }
    }
}

/// A child that is stuck inside ttsim does not see the link close. The kernel's own signal for a parent's death will
/// not do: it comes when the *thread* that forked ends.
extern "C" fn leave_if_orphaned(_signal: libc::c_int) {
    // SAFETY: all three calls are allowed in a signal handler.
    unsafe {
        if libc::getppid() != PARENT.load(Relaxed) {
            libc::_exit(0);
        }
        libc::alarm(1);
    }
}

fn serve(ttsim: &Ttsim, chips: u32, mut link: &UnixStream, shared: &Mapping, buffer: &mut [u8]) -> io::Result<()> {
    HOST_MEMORY.store(shared.as_ptr(), Relaxed);
    // SAFETY: this is the order that ttsim asks for, on the only thread of the process.
    let ids = unsafe {
        (ttsim.set_dma_callbacks)(read_host, write_host);
        (ttsim.init)();
        (ttsim.read_config)((chips - 1) << 3, 0)
    };
    link.write_all(&ids.to_ne_bytes())?;
    let mut request = Request::new_zeroed();
    loop {
        link.read_exact(request.as_mut_bytes())?;
        shared.store(ACCESSED_TILE, &u32::from(request.tile).to_ne_bytes());
        if request.kind == CLOCK {
            // SAFETY: ttsim is running.
            unsafe { (ttsim.clock)(request.count) };
            link.write_all(&[0])?;
            continue;
        }
        let bytes = buffer.get_mut(..request.count as usize).ok_or(io::ErrorKind::InvalidData)?;
        if request.kind == WRITE {
            link.read_exact(bytes)?;
            // SAFETY: ttsim is running, and `bytes` has `count` bytes.
            unsafe { (ttsim.write)(request.address, bytes.as_ptr(), request.count) };
        } else {
            // SAFETY: as for a write.
            unsafe { (ttsim.read)(request.address, bytes.as_mut_ptr(), request.count) };
            link.write_all(bytes)?;
        }
    }
}

/// The host memory at a bus address. A core that misses it ends the process the way that ttsim's own checks do.
fn host_memory(address: u64, count: u32) -> *mut u8 {
    if address.saturating_add(count.into()) > ACCESSED_TILE as u64 {
        let mut line = io::Cursor::new([0; 160]);
        let _ = writeln!(line, "ERROR: a core accessed {count} bytes at bus address {address:#x}, outside host memory");
        // SAFETY: the cursor's position is within its array.
        unsafe {
            libc::write(1, line.get_ref().as_ptr().cast(), line.position() as usize);
            libc::_exit(1);
        }
    }
    HOST_MEMORY.load(Relaxed).wrapping_add(address as usize)
}

unsafe extern "C" fn read_host(address: u64, to: *mut u8, count: u32) {
    // SAFETY: ttsim's buffer has `count` bytes, and `host_memory` checks the other side.
    unsafe { ptr::copy_nonoverlapping(host_memory(address, count), to, count as usize) }
}

unsafe extern "C" fn write_host(address: u64, from: *const u8, count: u32) {
    // SAFETY: as in `read_host`.
    unsafe { ptr::copy_nonoverlapping(from, host_memory(address, count), count as usize) }
}
