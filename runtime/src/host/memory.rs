//! The card's memories on the host. Constants are read in place from the plan, and what the card replicates is kept once.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use vttc_plan::mailbox::Row;
use vttc_plan::{Access, CheckedPlan, Command, Extent, Home, Manifest, Mode, Target, Word, abi};

use super::arena::Arena;
use crate::Error;
use crate::machine::Spot;

/// A little more than an L1, so that the same address of different cores falls in different cache sets.
const CORE_STRIDE: usize = Target::L1_BYTES as usize + 4096 + 1024;

/// Where a buffer's records are.
#[derive(Clone, Copy)]
struct View {
    /// In the plan's data if `constant`, else in the arena.
    start: usize,
    constant: bool,
    spread: u32,
    /// From one bank or core to the next.
    stride: usize,
    record_bytes: usize,
}

pub struct Memory {
    plan: Arc<CheckedPlan>,
    arena: Arena,
    /// Those of each chip in turn, and where the selected chip's start.
    views: Vec<View>,
    selected: AtomicUsize,
    /// Each command's trace, its phase, and its index in that.
    commands: Vec<[usize; 3]>,
}

impl Memory {
    pub fn new(plan: Arc<CheckedPlan>) -> Result<Memory, Error> {
        if plan.data().is_none() {
            return Err(Error::Host("the plan has no weights".into()));
        }
        let manifest = plan.manifest();
        let cores = abi::HOST_BUFFERS.end as usize;
        let banks = cores + manifest.cores() as usize * CORE_STRIDE;
        let written = manifest.buffers.iter().filter(|buffer| buffer.data.is_none() && buffer.home == Home::Banks);
        let ends = written.flat_map(|buffer| manifest.ranges(buffer)).map(|(_, start, bytes)| (start + bytes) as usize);
        let bank_stride = ends.max().unwrap_or(0);
        let chip_bytes = banks + manifest.target.banks() as usize * bank_stride;
        let buffers = (0..manifest.chips).flat_map(|chip| manifest.buffers.iter().map(move |buffer| (chip, buffer)));
        let views = buffers.map(|(chip, buffer)| {
            let (base, stride) = match buffer.home {
                Home::Host => (0, 0),
                Home::Leader | Home::Everywhere => (cores + manifest.leader() as usize * CORE_STRIDE, 0),
                Home::Cores => (cores, CORE_STRIDE),
                Home::Banks | Home::Streams { .. } => (banks, bank_stride),
            };
            let (record_bytes, spread) = (buffer.record_bytes as usize, manifest.spread(&buffer.home));
            let base = base + chip as usize * chip_bytes;
            match buffer.data_of(chip) {
                Some(start) => View { start: start as usize, constant: true, spread: 1, stride: 0, record_bytes },
                None => View { start: base + buffer.offset as usize, constant: false, spread, stride, record_bytes },
            }
        });
        let views = views.collect();
        let mut commands = Vec::new();
        for (trace, each) in manifest.traces.iter().enumerate() {
            for (phase, each) in each.phases.iter().enumerate() {
                commands.extend((0..each.commands.len()).map(|index| [trace, phase, index]));
            }
        }
        let bytes = manifest.chips as usize * chip_bytes;
        let arena = Arena::new(bytes)
            .map_err(|error| Error::Host(format!("no room for {bytes} bytes of device memory: {error}")))?;
        Ok(Memory { plan, arena, views, selected: AtomicUsize::new(0), commands })
    }

    /// Makes all accesses go to this chip's memories. No command may be running.
    pub fn select(&self, chip: usize) {
        self.selected.store(chip * self.manifest().buffers.len(), Relaxed);
    }

    pub fn manifest(&self) -> &Manifest {
        self.plan.manifest()
    }

    pub fn command(&self, index: usize) -> &Command {
        let [trace, phase, index] = self.commands[index];
        &self.manifest().traces[trace].phases[phase].commands[index]
    }

    pub fn command_after(&self, index: usize) -> Option<&Command> {
        (index + 1 < self.commands.len()).then(|| self.command(index + 1))
    }

    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        (0..self.commands.len()).map(|index| self.command(index))
    }

    #[inline(always)]
    fn locate(&self, access: &Access, record: u32, offset: usize, bytes: usize) -> Result<(bool, usize), String> {
        let view = &self.views[self.selected.load(Relaxed) + access.buffer.0 as usize];
        if !access.extent.contains(record) || offset > view.record_bytes || bytes > view.record_bytes - offset {
            return Err(self.outside(access, record, offset, bytes));
        }
        let (within, turn) = if view.spread == 1 { (record, 0) } else { (record / view.spread, record % view.spread) };
        Ok((view.constant, view.start + turn as usize * view.stride + within as usize * view.record_bytes + offset))
    }

    #[cold]
    fn outside(&self, access: &Access, record: u32, offset: usize, bytes: usize) -> String {
        let name = &self.manifest().buffer(access.buffer).name;
        format!("it reaches outside {name}, for {bytes} bytes at {offset} of record {record}")
    }

    /// A record of a constant.
    pub fn constant(&self, access: &Access, record: u32) -> Result<&[u8], String> {
        self.constants(access, record, 1)
    }

    /// At least one record of a constant, from `first` on.
    #[inline]
    pub fn constants(&self, access: &Access, first: u32, count: u32) -> Result<&[u8], String> {
        let bytes = self.views[access.buffer.0 as usize].record_bytes;
        let (_, last) = self.locate(access, first + count - 1, 0, bytes)?;
        match self.locate(access, first, 0, bytes)? {
            (true, start) => Ok(&self.plan.data().unwrap_or_default()[start..last + bytes]),
            (false, _) => Err("its weights are not a constant".into()),
        }
    }

    #[inline(always)]
    pub fn read(&self, access: &Access, record: u32, offset: usize, to: &mut [u8]) -> Result<(), String> {
        match self.locate(access, record, offset, to.len())? {
            (true, start) => to.copy_from_slice(&self.plan.data().unwrap_or_default()[start..start + to.len()]),
            (false, start) => self.arena.read(start, to),
        }
        Ok(())
    }

    #[inline(always)]
    pub fn write(&self, access: &Access, record: u32, offset: usize, from: &[u8]) -> Result<(), String> {
        match self.locate(access, record, offset, from.len())? {
            (true, _) => return Err("a constant cannot be written".into()),
            (false, start) => self.arena.write(start, from),
        }
        Ok(())
    }

    /// The word at an offset into all of a local buffer's records.
    #[inline(always)]
    pub fn peek(&self, access: &Access, offset: u32) -> Result<u32, String> {
        let (record_bytes, mut word) = (self.views[access.buffer.0 as usize].record_bytes as u32, [0; 4]);
        let (record, offset) =
            if offset < record_bytes { (0, offset) } else { (offset / record_bytes, offset % record_bytes) };
        self.read(access, record, offset as usize, &mut word)?;
        Ok(u32::from_le_bytes(word))
    }

    /// A word of one of the step's rows, by its offset in a [`Row`].
    #[inline(always)]
    pub fn row_field(&self, step: &Access, row: u32, field: usize) -> Result<u32, String> {
        self.peek(step, (Row::offset(row as usize) + field) as u32)
    }

    fn whole(&self, spot: Spot) -> Access {
        let extent = Extent::leading(self.manifest().buffer(spot.buffer).records);
        Access { buffer: spot.buffer, mode: Mode::Update, extent }
    }

    pub fn word(&self, Word { buffer, offset }: Word) -> Result<u32, String> {
        self.peek(&self.whole(Spot { buffer, record: 0, offset: 0 }), offset)
    }

    pub fn read_spot(&self, spot: Spot, to: &mut [u8]) -> Result<(), String> {
        self.read(&self.whole(spot), spot.record, spot.offset, to)
    }

    pub fn write_spot(&self, spot: Spot, from: &[u8]) -> Result<(), String> {
        self.write(&self.whole(spot), spot.record, spot.offset, from)
    }
}
