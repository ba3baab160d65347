//! An open `/dev/tenstorrent/N`, and what each of the driver's refusals means for the card's owner.

use std::fmt::Display;
use std::mem::offset_of;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::DEVICE_FOLDER;
use super::ioctl::{self, AllocateDmaBuf, GetDeviceInfo, GetDriverInfo, PinPages, Request, size_from};
use super::system::{DeviceFile, HugePage, System};
use crate::chip::pci::HostMemory;
use crate::chip::{ChipError, HOST_MEMORY_BYTES};

const TENSTORRENT: u16 = 0x1E52;
const BLACKHOLE: u16 = 0xB140;
const WORMHOLE: u16 = 0x401E;
const API_VERSION: u32 = 2;
/// The first with exclusive open.
const OLDEST_DRIVER: [u8; 3] = [2, 10, 0];
const GET_DRIVER: &str = "tt-kmd 2.10.0 or later from https://github.com/tenstorrent/tt-kmd";
/// A process that was just killed, or a monitor that takes a look, lets go within this time.
const BUSY_PATIENCE: Duration = Duration::from_secs(1);

/// With APPEND the open leaves the card's power alone. With NONBLOCK it fails where it would wait for another user.
const SHARED: OFlags = OFlags::RDWR.union(OFlags::CLOEXEC).union(OFlags::APPEND).union(OFlags::NONBLOCK);

pub(super) struct Driver {
    pub(super) file: Box<dyn DeviceFile>,
    pub(super) version: String,
    pub(super) pci_address: String,
    index: usize,
}

impl Driver {
    /// Beside other programs, for reading the telemetry.
    pub(super) fn open_shared(system: &dyn System, index: usize) -> Result<Driver, ChipError> {
        Driver::identify(system.open(index, SHARED).map_err(|errno| cannot_open(system, index, errno))?, index)
    }

    pub(super) fn open_exclusive(system: &dyn System, index: usize) -> Result<Driver, ChipError> {
        let start = Instant::now();
        let file = loop {
            match system.open(index, SHARED | OFlags::EXCL) {
                Err(Errno::AGAIN) if start.elapsed() < BUSY_PATIENCE => std::thread::sleep(Duration::from_millis(20)),
                result => break result.map_err(|errno| cannot_open(system, index, errno))?,
            }
        };
        let driver = Driver::identify(file, index)?;
        if system.open(index, SHARED).is_ok() {
            let version = &driver.version;
            return Err(driver.refuse(format!("driver {version} ignores an exclusive open. Install {GET_DRIVER}")));
        }
        Ok(driver)
    }

    fn identify(file: Box<dyn DeviceFile>, index: usize) -> Result<Driver, ChipError> {
        let mut driver = Driver { file, version: String::new(), pci_address: String::new(), index };
        let output_size = size_from::<GetDeviceInfo>(offset_of!(GetDeviceInfo, filled_size));
        let device = driver.demand(GetDeviceInfo { output_size, ..Default::default() })?;
        let (vendor, id, slot) = (device.vendor_id, device.device_id, device.bus_dev_fn);
        if (vendor, id) != (TENSTORRENT, BLACKHOLE) {
            let kind = if id == WORMHOLE { "a Wormhole card" } else { "not a Blackhole card" };
            return Err(driver.refuse(format!(
                "this is {kind} (PCI id {vendor:04x}:{id:04x}), and vttc runs only on a Blackhole p100 or p150. \
                 `vttc devices` lists the other devices"
            )));
        }
        driver.pci_address = format!("{:04x}:{:02x}:{:02x}.{}", device.pci_domain, slot >> 8, slot >> 3 & 31, slot & 7);

        let output_size = size_from::<GetDriverInfo>(offset_of!(GetDriverInfo, filled_size));
        let info = driver.demand(GetDriverInfo { output_size, ..Default::default() })?;
        // Drivers from before the version was reported leave it zero.
        let version = if info.version == [0; 3] { "of unknown version".into() } else { dotted(&info.version) };
        if info.api_version > API_VERSION {
            let api = info.api_version;
            return Err(driver.refuse(format!("driver {version} has interface {api}, newer than vttc's. Update vttc")));
        } else if info.version < OLDEST_DRIVER {
            return Err(driver.refuse(format!("driver {version} is too old. Install {GET_DRIVER}")));
        }
        Ok(Driver { version, ..driver })
    }

    pub(super) fn call<R: Request>(&self, mut request: R) -> Result<R, Errno> {
        self.file.ioctl(R::NUMBER, request.as_mut_bytes()).map(|()| request)
    }

    /// For a request that a healthy card and driver never refuse.
    pub(super) fn demand<R: Request>(&self, request: R) -> Result<R, ChipError> {
        self.call(request).map_err(|errno| self.failed(R::NAME, errno))
    }

    pub(super) fn failed(&self, what: &str, errno: Errno) -> ChipError {
        self.refuse(match errno {
            Errno::NODEV => "the card was reset or removed. Once `tt-smi` shows it again, run again".into(),
            _ => format!("the driver refused {what}: {errno}. `sudo dmesg` may say why"),
        })
    }

    pub(super) fn refuse(&self, why: impl Display) -> ChipError {
        unavailable(self.index, why)
    }

    /// The driver's own memory needs no IOMMU but must be contiguous; pinned pages are the other way round.
    ///
    /// Both get the top of the NoC's range for the host. Cores that outlive a killed process then write to an address
    /// that no machine has, and not to physical address 0.
    pub(super) fn host_memory(&self) -> Result<HostMemory, ChipError> {
        let (requested_size, flags) = (HOST_MEMORY_BYTES as u32, ioctl::DMA_BUF_NOC_DMA);
        let allocating = match self.call(AllocateDmaBuf { requested_size, flags, ..Default::default() }) {
            Ok(buffer) => {
                let words = self.file.map(buffer.mapping_offset, HOST_MEMORY_BYTES, false);
                let words = words.map_err(|errno| self.failed("to map host memory", errno))?;
                return Ok(HostMemory { words, noc_address: buffer.noc_address });
            }
            Err(errno) => errno,
        };
        let pinned = self.file.map_anonymous(HOST_MEMORY_BYTES);
        let pinned = pinned.and_then(|(words, address)| Ok(HostMemory { words, noc_address: self.pin(address)? }));
        pinned.map_err(|errno| match errno {
            Errno::INVAL => self.refuse(format!(
                "the driver could not allocate 1 MiB of contiguous host memory ({allocating}), and with no IOMMU the \
                 card cannot use scattered pages. Free some memory or reboot; or turn the IOMMU on in the BIOS and \
                 take `iommu=pt` and `iommu=off` off the kernel's command line"
            )),
            _ => self.failed(PinPages::NAME, errno),
        })
    }

    /// Returns where the card's cores find the pages.
    fn pin(&self, virtual_address: u64) -> Result<u64, Errno> {
        let pages = self.call(PinPages {
            output_size: size_from::<PinPages>(offset_of!(PinPages, physical_address)),
            flags: ioctl::PIN_NOC_DMA | ioctl::PIN_NOC_TOP_DOWN,
            virtual_address,
            size: HOST_MEMORY_BYTES as u64,
            ..Default::default()
        })?;
        Ok(pages.noc_address)
    }

    /// The same for memory that other cards pin too. The driver's own memory cannot be shared.
    pub(super) fn pin_shared(&self, page: &HugePage) -> Result<u64, ChipError> {
        self.pin(page.address).map_err(|errno| match errno {
            Errno::INVAL => self.refuse(
                "the cards cannot share host memory, since the system has no IOMMU and gave no huge page. Write `madvise` to \
                 /sys/kernel/mm/transparent_hugepage/enabled, or turn the IOMMU on, or join the cards by cable",
            ),
            _ => self.failed(PinPages::NAME, errno),
        })
    }
}

pub(super) fn dotted(version: &[u8]) -> String {
    version.iter().map(u8::to_string).collect::<Vec<_>>().join(".")
}

fn unavailable(index: usize, why: impl Display) -> ChipError {
    ChipError::Unavailable(format!("tt:{index}: {why}"))
}

fn cannot_open(system: &dyn System, index: usize, errno: Errno) -> ChipError {
    let path = format!("{DEVICE_FOLDER}/{index}");
    let cards: Vec<String> = system.devices().iter().map(|index| format!("tt:{index}")).collect();
    let why = match errno {
        Errno::NOENT if cards.is_empty() => format!(
            "there is no {path}: the driver is not loaded, or found no card. Check that `lspci -d 1e52:` shows the \
             card, install {GET_DRIVER}, and run `sudo modprobe tenstorrent`. In a container, pass {DEVICE_FOLDER} in"
        ),
        Errno::NOENT => format!("there is no such card. This machine has {}", cards.join(", ")),
        Errno::ACCESS | Errno::PERM => format!(
            "no permission to open {path}. Install tt-kmd's udev-50-tenstorrent.rules, or run `sudo chmod a+rw {path}`"
        ),
        Errno::AGAIN | Errno::BUSY => format!(
            "the card is busy: another process has it open, perhaps a monitor such as tt-smi. \
             `cat /proc/driver/tenstorrent/{index}/pids` shows which; end it or choose another card"
        ),
        _ => format!("cannot open {path}: {errno}. Reload the driver; `sudo dmesg` may say why"),
    };
    unavailable(index, why)
}
