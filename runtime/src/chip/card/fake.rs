//! A stand-in for tt-kmd and a card, below the system calls. It panics at whatever would hang a real one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use vttc_isa::tile::NCRISC_ENTRY_ON;
use zerocopy::IntoBytes;

use super::ioctl::*;
use super::system::{DeviceFile, HugePage, System};
use crate::chip::Tile;
use crate::chip::mapping::Words;

pub(super) const ALLOCATED_AT: u64 = 0x13FF_FFFF_FFF0_0000;
pub(super) const PINNED_AT: u64 = 0x13FF_FFFF_FFE0_0000;
const ARC: Tile = Tile { x: 8, y: 0 };
const TABLE: u64 = 0x1000_0100;
const VALUES: u64 = 0x1000_0400;
// Offsets for mmap; a window's id is added to the first two.
const UNCACHED: u64 = 0x1000;
const COMBINED: u64 = 0x2000;
const DMA_BUFFER: u64 = 0x3000;

#[derive(Clone, Copy)]
struct Window {
    size: u64,
    aim: Option<(Tile, u64)>,
    strict: bool,
}

/// The fields that tests see describe the machine, and what has been done to it.
#[derive(Default)]
pub(super) struct Machine {
    pub(super) devices: Vec<usize>,
    pub(super) forbidden: bool,
    pub(super) device_id: u16,
    pub(super) api_version: u32,
    pub(super) driver_version: [u8; 3],
    pub(super) ignores_exclusive: bool,
    pub(super) large_windows: usize,
    pub(super) fragmented: bool,
    pub(super) iommu: bool,
    pub(super) reads_ones: bool,
    pub(super) was_reset: bool,
    pub(super) refuses_power: bool,
    pub(super) table_pointer: u32,
    pub(super) tags: Vec<(u32, u32)>,
    /// The clock's readings at full power, in a loop.
    pub(super) clocks: Vec<u32>,
    pub(super) open_files: usize,
    pub(super) power: u16,
    pub(super) aims: usize,
    pub(super) large_stores: usize,
    /// By tile and address. Host memory is under the PCIe tile.
    pub(super) memory: HashMap<(Tile, u64), u32>,
    exclusive: bool,
    windows: Vec<Window>,
    /// Stores through any window. They land when their own tile is next read, the last one first.
    in_flight: Vec<((Tile, u64), u32)>,
    cleanup: Option<((Tile, u64), u32)>,
}

#[derive(Clone)]
pub(super) struct Fake(Arc<Mutex<Machine>>);

impl Fake {
    /// A healthy card with these masks of enabled columns and banks.
    pub(super) fn new(columns: u32, banks: u32) -> Fake {
        Fake(Arc::new(Mutex::new(Machine {
            devices: vec![0],
            device_id: 0xB140,
            api_version: 2,
            driver_version: [2, 10, 0],
            large_windows: 8,
            table_pointer: TABLE as u32,
            tags: vec![(11, 0x2F_8000), (14, 800), (28, 0x1302_0100), (34, columns), (36, banks), (40, 1)],
            clocks: vec![1350],
            ..Default::default()
        })))
    }

    pub(super) fn machine(&self) -> MutexGuard<'_, Machine> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Machine {
    fn tag(&self, wanted: u32) -> u32 {
        self.tags.iter().find(|(tag, _)| *tag == wanted).map_or(0, |(_, value)| *value)
    }

    /// Firmware moves fused-off columns to the largest x, and a fused-off bank to (18, 21 to 23).
    fn assert_reachable(&self, tile: Tile) {
        let (columns, banks) = (self.tag(34).count_ones() as u8, self.tag(36).count_ones());
        let (works, power) = match (tile.x, tile.y) {
            (1..=7, 2..=11) => (tile.x <= columns, POWER_TENSIX),
            (10..=16, 2..=11) => (tile.x - 2 <= columns, POWER_TENSIX),
            (18, 21..=23) => (banks == 8, POWER_DRAM_PHY),
            (17 | 18, 12..=23) => (true, POWER_DRAM_PHY),
            (20..=31, 25) => return assert!(self.tag(35) != 0, "an access to {tile:?} hangs the card"),
            _ => (false, 0),
        };
        assert!(works && self.power & power != 0, "an access to {tile:?} hangs the card");
    }

    fn read_arc(&mut self, address: u64) -> u32 {
        let last = self.tags.len() as u64 - 1;
        match address {
            0x8003_0434 => self.table_pointer,
            0x8003_0430 => VALUES as u32,
            _ if address == TABLE => 1,
            _ if address == TABLE + 4 => self.tags.len() as u32,
            // The values lie in the opposite order to their tags.
            TABLE..VALUES => {
                let entry = (address - TABLE - 8) / 4;
                self.tags[entry as usize].0 | ((last - entry) as u32) << 16
            }
            _ => match self.tags[(last - (address - VALUES) / 4) as usize] {
                (14, _) if self.power & POWER_TOP_CLOCK != 0 => {
                    self.clocks.rotate_left(1);
                    self.clocks[0]
                }
                (_, value) => value,
            },
        }
    }

    fn allocate_window(&mut self, request: &mut AllocateTlb) -> Result<()> {
        let taken = self.windows.iter().filter(|window| window.size == request.size).count();
        match request.size {
            0x20_0000 => {}
            0x1_0000_0000 if taken < self.large_windows => {}
            0x1_0000_0000 if self.large_windows > 0 => return Err(Errno::NOMEM),
            _ => return Err(Errno::INVAL),
        }
        let id = self.windows.len() as u64;
        self.windows.push(Window { size: request.size, aim: None, strict: false });
        (request.id, request.mmap_offset_uc, request.mmap_offset_wc) = (id as u32, UNCACHED + id, COMBINED + id);
        Ok(())
    }

    fn aim_window(&mut self, request: &mut ConfigureTlb) -> Result<()> {
        assert!(self.in_flight.is_empty(), "a window was aimed while stores were on their way");
        assert_eq!((request.noc, request.mcast), (0, 0));
        let window = &mut self.windows[request.id as usize];
        window.aim = Some((Tile { x: request.x_end as u8, y: request.y_end as u8 }, request.addr));
        window.strict = request.ordering == 1;
        self.aims += 1;
        accept(request.addr.is_multiple_of(window.size))
    }
}

impl System for Fake {
    fn devices(&self) -> Vec<usize> {
        self.machine().devices.clone()
    }

    fn open(&self, index: usize, flags: OFlags) -> Result<Box<dyn DeviceFile>> {
        let mut machine = self.machine();
        let exclusive = flags.contains(OFlags::EXCL) && !machine.ignores_exclusive;
        if !machine.devices.contains(&index) {
            return Err(Errno::NOENT);
        } else if machine.forbidden {
            return Err(Errno::ACCESS);
        } else if machine.exclusive || (exclusive && machine.open_files > 0) {
            assert!(flags.contains(OFlags::NONBLOCK), "this open waits for ever");
            return Err(Errno::AGAIN);
        }
        if !flags.contains(OFlags::APPEND) {
            machine.power |= !POWER_TOP_CLOCK;
        }
        machine.open_files += 1;
        machine.exclusive = exclusive;
        Ok(Box::new(File(self.clone())))
    }
}

struct File(Fake);

fn accept(valid: bool) -> Result<()> {
    if valid { Ok(()) } else { Err(Errno::INVAL) }
}

fn update<R: Request>(argument: &mut [u8], answer: impl FnOnce(&mut R) -> Result<()>) -> Result<()> {
    let mut request = R::read_from_bytes(argument).expect("the argument is the request's struct");
    answer(&mut request).map(|()| argument.copy_from_slice(request.as_bytes()))
}

impl DeviceFile for File {
    fn ioctl(&self, number: u32, argument: &mut [u8]) -> Result<()> {
        let machine = &mut *self.0.machine();
        match number {
            _ if machine.was_reset => Err(Errno::NODEV),
            GetDeviceInfo::NUMBER => update(argument, |info: &mut GetDeviceInfo| {
                (info.vendor_id, info.device_id, info.bus_dev_fn) = (0x1E52, machine.device_id, 0xC10A);
                accept(info.output_size == 20)
            }),
            GetDriverInfo::NUMBER => update(argument, |info: &mut GetDriverInfo| {
                (info.api_version, info.version) = (machine.api_version, machine.driver_version);
                accept(info.output_size == 12)
            }),
            AllocateDmaBuf::NUMBER if machine.fragmented => Err(Errno::NOMEM),
            AllocateDmaBuf::NUMBER => update(argument, |buffer: &mut AllocateDmaBuf| {
                (buffer.mapping_offset, buffer.noc_address) = (DMA_BUFFER, ALLOCATED_AT);
                accept(buffer.flags == DMA_BUF_NOC_DMA && buffer.requested_size == 1 << 20)
            }),
            PinPages::NUMBER => update(argument, |pages: &mut PinPages| {
                pages.noc_address = if pages.flags & PIN_NOC_TOP_DOWN != 0 { PINNED_AT } else { 4 << 58 };
                accept(machine.iommu && pages.output_size == 16 && pages.size == 1 << 20)
            }),
            AllocateTlb::NUMBER => update(argument, |request| machine.allocate_window(request)),
            ConfigureTlb::NUMBER => update(argument, |request| machine.aim_window(request)),
            SetNocCleanup::NUMBER => update(argument, |write: &mut SetNocCleanup| {
                accept(write.argsz == 32 && write.addr.is_multiple_of(4))?;
                let place = (Tile { x: write.x, y: write.y }, write.addr);
                machine.cleanup = (write.enabled == 1).then_some((place, write.data as u32));
                Ok(())
            }),
            SetPowerState::NUMBER => update(argument, |state: &mut SetPowerState| {
                accept(state.argsz == 40 && !machine.refuses_power)?;
                // Flags past the valid ones count as on.
                machine.power = (state.power_flags | !0 << (state.validity & 15)) & 15;
                Ok(())
            }),
            _ => Err(Errno::INVAL),
        }
    }

    fn map(&self, offset: u64, _length: usize, registers: bool) -> Result<Box<dyn Words>> {
        let window = (offset != DMA_BUFFER).then_some(offset as usize % 0x1000);
        Ok(Box::new(View { fake: self.0.clone(), window, for_registers: registers && offset < COMBINED }))
    }

    fn map_anonymous(&self, _length: usize) -> Result<(Box<dyn Words>, u64)> {
        Ok((self.map(DMA_BUFFER, 0, false)?, 0x7000_0000))
    }

    fn map_huge_page(&self) -> Result<HugePage> {
        Ok(HugePage { words: self.map(DMA_BUFFER, 0, false)?, offset: 1 << 20, address: 0x7020_0000 })
    }
}

impl Drop for File {
    fn drop(&mut self) {
        let machine = &mut *self.0.machine();
        machine.open_files -= 1;
        if machine.open_files == 0 {
            machine.memory.extend(machine.cleanup.take());
            (machine.exclusive, machine.power) = (false, 0);
            machine.windows.clear();
        }
    }
}

/// A mapping of a window, or else of host memory.
struct View {
    fake: Fake,
    window: Option<usize>,
    /// Uncached, and accessed 32 bits at a time.
    for_registers: bool,
}

impl View {
    fn place(&self, machine: &Machine, offset: usize) -> (Tile, u64) {
        assert!(offset.is_multiple_of(4));
        let Some(window) = self.window.map(|id| machine.windows[id]) else { return (Tile::PCIE, offset as u64) };
        let (tile, base) = window.aim.expect("the window has been aimed");
        assert!((offset as u64) < window.size, "an access ran past its window");
        if tile != ARC {
            machine.assert_reachable(tile);
        }
        let address = base + offset as u64;
        assert!(address < 0xFF00_0000 || (self.for_registers && window.strict), "a register was treated as memory");
        (tile, address)
    }
}

impl Words for View {
    fn load(&self, offset: usize, bytes: &mut [u8]) {
        let machine = &mut *self.fake.machine();
        let tile = self.place(machine, offset).0;
        let landed: Vec<_> = machine.in_flight.extract_if(.., |((target, _), _)| *target == tile).collect();
        machine.memory.extend(landed.into_iter().rev());
        for (word, offset) in bytes.chunks_mut(4).zip((offset..).step_by(4)) {
            let value = match self.place(machine, offset) {
                (tile, _) if machine.reads_ones && tile != Tile::PCIE => u32::MAX,
                (ARC, address) => machine.read_arc(address),
                (_, address) if address == u64::from(NCRISC_ENTRY_ON) => panic!("ttsim cannot read this register"),
                place => *machine.memory.get(&place).unwrap_or(&0),
            };
            word.copy_from_slice(value.as_bytes());
        }
    }

    fn store(&self, offset: usize, bytes: &[u8]) {
        let machine = &mut *self.fake.machine();
        for (word, offset) in bytes.chunks(4).zip((offset..).step_by(4)) {
            let (place, value) = (self.place(machine, offset), u32::from_ne_bytes(word.try_into().unwrap()));
            assert!(place.1 != 0xFFB1_21B0 || value & 1 << 10 == 0, "a reset of the matrix unit can break it");
            let window = self.window.map(|id| machine.windows[id]);
            machine.large_stores += usize::from(window.is_some_and(|window| window.size == 1 << 32));
            let is_news = value != 0 || machine.memory.contains_key(&place);
            match window {
                Some(window) if is_news || !window.strict => machine.in_flight.push((place, value)),
                None if is_news => _ = machine.memory.insert(place, value),
                _ => {}
            }
        }
    }
}
