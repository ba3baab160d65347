//! The system calls that reach the driver. Tests put a fake in their place.

use std::ffi::c_void;
use std::os::fd::OwnedFd;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::ioctl::{Ioctl, IoctlOutput, Opcode};

use super::DEVICE_FOLDER;
use crate::chip::mapping::{Mapping, Words};

pub(super) trait System {
    /// The N of each `/dev/tenstorrent/N`.
    fn devices(&self) -> Vec<usize>;

    fn open(&self, index: usize, flags: OFlags) -> Result<Box<dyn DeviceFile>>;
}

pub(super) trait DeviceFile: Send {
    /// `argument` is the whole struct of request `number`.
    fn ioctl(&self, number: u32, argument: &mut [u8]) -> Result<()>;

    /// `registers` asks for accesses of 32 bits and no more.
    fn map(&self, offset: u64, length: usize, registers: bool) -> Result<Box<dyn Words>>;

    /// Fresh pages for the driver to pin, and their address.
    fn map_anonymous(&self, length: usize) -> Result<(Box<dyn Words>, u64)>;

    /// The same in a huge page, if the system gives one.
    fn map_huge_page(&self) -> Result<HugePage>;
}

pub(super) struct HugePage {
    pub(super) words: Box<dyn Words>,
    /// Where the page starts in those, and in the process.
    pub(super) offset: usize,
    pub(super) address: u64,
}

const HUGE_PAGE_BYTES: usize = 2 << 20;

pub(super) struct Linux;

impl System for Linux {
    fn devices(&self) -> Vec<usize> {
        let entries = std::fs::read_dir(DEVICE_FOLDER).into_iter().flatten().flatten();
        let mut indices: Vec<usize> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        indices.sort_unstable();
        indices
    }

    fn open(&self, index: usize, flags: OFlags) -> Result<Box<dyn DeviceFile>> {
        Ok(Box::new(rustix::fs::open(format!("{DEVICE_FOLDER}/{index}"), flags, Mode::empty())?))
    }
}

impl DeviceFile for OwnedFd {
    fn ioctl(&self, number: u32, argument: &mut [u8]) -> Result<()> {
        // SAFETY: the driver touches no more than the request's struct, and any bytes are a valid one.
        rustix::io::retry_on_intr(|| unsafe { rustix::ioctl::ioctl(self, Update { number, argument }) })
    }

    fn map(&self, offset: u64, length: usize, registers: bool) -> Result<Box<dyn Words>> {
        let map = keep_from_children(MmapOptions::new().offset(offset).len(length).map_raw(self))?;
        Ok(Box::new(if registers { Mapping::registers(map) } else { Mapping::memory(map) }))
    }

    fn map_anonymous(&self, length: usize) -> Result<(Box<dyn Words>, u64)> {
        let mapping = Mapping::memory(keep_from_children(MmapOptions::new().len(length).map_anon().map(Into::into))?);
        let address = mapping.as_ptr().expose_provenance() as u64;
        Ok((Box::new(mapping), address))
    }

    /// Twice the size holds a whole page wherever it starts.
    fn map_huge_page(&self) -> Result<HugePage> {
        let map = keep_from_children(MmapOptions::new().len(2 * HUGE_PAGE_BYTES).map_anon().map(Into::into))?;
        // Small pages do as well behind an IOMMU, and the driver says if they do not.
        _ = map.advise(Advice::HugePage);
        let start = map.as_ptr().expose_provenance();
        let address = start.next_multiple_of(HUGE_PAGE_BYTES);
        Ok(HugePage { words: Box::new(Mapping::memory(map)), offset: address - start, address: address as u64 })
    }
}

/// A simulator's process would otherwise hold the card open through the mapping.
fn keep_from_children(map: std::io::Result<MmapRaw>) -> Result<MmapRaw> {
    map.and_then(|map| map.advise(Advice::DontFork).map(|()| map))
        .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::INVAL))
}

struct Update<'a> {
    number: u32,
    argument: &'a mut [u8],
}

// SAFETY: the pointer is to bytes that are borrowed for the call, and there is no other output.
unsafe impl Ioctl for Update<'_> {
    type Output = ();
    const IS_MUTATING: bool = true;

    fn opcode(&self) -> Opcode {
        self.number as Opcode
    }

    fn as_ptr(&mut self) -> *mut c_void {
        self.argument.as_mut_ptr().cast()
    }

    unsafe fn output_from_ptr(_status: IoctlOutput, _argument: *mut c_void) -> Result<()> {
        Ok(())
    }
}
