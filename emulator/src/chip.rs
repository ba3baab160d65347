//! The emulator as the host sees it.

use vttc_isa::ethernet;
use vttc_runtime::chip::{Chip, ChipError, HOST_MEMORY_BYTES, Tile, Topology, Wiring};

use crate::fabric::{Inbox, free_span};
use crate::grid::{CoreId, Node, coordinate};
use crate::machine::{Event, Machine, Status, seated};
use crate::memory::{BANK_BYTES, L1_BYTES, span, word_at};
use crate::races::Space;
use crate::request::{FIRST_REGISTER, HOST_BASE, SHARED_BASE};
use crate::riscv::Core;
use crate::{Executed, Options, Probe, Refusal};

/// The most clocks that one `advance` covers. It ends sooner when a core writes to host memory.
pub(crate) const SLICE: u64 = 100_000;
/// Calls of `advance` that may find nothing to do, while cores wait for the host, before that is a deadlock.
const IDLE_CALLS: u32 = 2;
/// How long a run goes on after its first erratum, in search of other kinds.
const ERRATA_CLOCKS: u64 = 10_000_000;

/// A Blackhole with 120 Tensix tiles.
pub struct Emulator {
    topology: Topology,
    pub(crate) machine: Machine,
    pub(crate) wiring: Wiring,
    cores: Vec<Core>,
    probe: Probe,
    idle_calls: u32,
    first_erratum: Option<u64>,
    fault: Option<(Tile, String)>,
}

fn host_fault(tile: Tile, what: Refusal) -> ChipError {
    ChipError::Fault { tile: Some(tile), what: format!("the host, at tile ({},{}): {what}", tile.x, tile.y) }
}

impl Emulator {
    pub fn new(options: Options) -> Emulator {
        let topology = Topology::new(12, options.banks);
        let mut machine = Machine::new(Options { banks: topology.banks.len(), ..options });
        let cores = CoreId::all().map(|id| Core::new(id, &mut machine)).collect();
        Emulator {
            topology,
            machine,
            wiring: Wiring::default(),
            cores,
            probe: Probe::default(),
            idle_calls: 0,
            first_erratum: None,
            fault: None,
        }
    }

    pub fn probe(&self) -> Probe {
        self.probe.clone()
    }

    /// Makes a [`crate::Record`] whenever a TRISC0 stores to this word of its L1.
    pub fn watch(&mut self, l1_address: u32) -> Probe {
        self.machine.watched = Some(l1_address);
        self.probe()
    }

    /// In [`crate::Mode::TimingOnly`], has a tile's packer write random words, and not zeros, while the watched word has
    /// one of these values. That is for code whose time depends on what it has computed.
    pub fn pack_noise_during(&mut self, values: impl IntoIterator<Item = u32>) {
        self.machine.noisy = values.into_iter().collect();
    }

    /// The clocks that have passed.
    pub fn clocks(&self) -> u64 {
        self.machine.now
    }

    /// [`Chip::advance`], but for at most about this many clocks.
    pub fn advance_by(&mut self, clocks: u64) -> Result<u64, ChipError> {
        let mut deadlock = None;
        if self.fault.is_none() {
            if self.machine.earliest() != u64::MAX {
                let end = self.machine.now + clocks;
                self.run_while(|machine| machine.now < end);
                self.report();
            } else if self.idle_calls < IDLE_CALLS {
                self.idle_calls += 1;
            } else {
                // Unlike a fault, a deadlock is over once the host has reset the cores.
                deadlock = self.deadlock();
                // With every core finished, time must still pass for a host that waits on a deadline.
                self.machine.now += SLICE;
            }
        }
        self.outcome(deadlock)
    }

    /// When its next event is due. A chip that has failed has none.
    pub(crate) fn earliest(&self) -> u64 {
        if self.fault.is_some() { u64::MAX } else { self.machine.earliest() }
    }

    /// Returns whether the host should now have a look.
    pub(crate) fn run_while(&mut self, goes_on: impl Fn(&Machine) -> bool) -> bool {
        let refusal = self.run_slice(goes_on).err();
        self.fault = refusal.map(|(core, pc, what)| (coordinate(core.tile()), format!("{core} at pc {pc:#x}: {what}")));
        self.fault.is_some() || self.machine.host_has_news
    }

    pub(crate) fn report(&mut self) {
        self.report_errata();
        self.publish();
    }

    pub(crate) fn outcome(&self, deadlock: Option<(Tile, String)>) -> Result<u64, ChipError> {
        match self.fault.clone().or(deadlock) {
            Some((tile, what)) => Err(ChipError::Fault { tile: Some(tile), what }),
            None => Ok(self.machine.now),
        }
    }

    /// Makes the errata a fault once a program has ended or failed, or has run on for long enough.
    fn report_errata(&mut self) {
        let Machine { races: Some(races), tiles, now, .. } = &self.machine else { return };
        let Some(core) = races.errata.first_core() else { return };
        let has_ended = tiles.iter().flat_map(|tile| &tile.controls).any(|it| matches!(it.status, Status::Finished));
        let is_due = has_ended || now - *self.first_erratum.get_or_insert(*now) >= ERRATA_CLOCKS;
        match &mut self.fault {
            Some((_, what)) => *what = format!("{what}; and {}", races.errata),
            None => self.fault = is_due.then(|| (coordinate(core.tile()), races.errata.to_string())),
        }
    }

    fn run_slice(&mut self, goes_on: impl Fn(&Machine) -> bool) -> Result<(), (CoreId, u32, Refusal)> {
        let machine = &mut self.machine;
        machine.host_has_news = false;
        while goes_on(machine) && !machine.host_has_news {
            match machine.next_event() {
                None => break,
                Some(Event::Packet(packet)) => machine.move_packet(packet)?,
                Some(Event::Link { tile, core }) => {
                    machine.deliver_on_link(tile.into()).map_err(|what| (core, 0, what))?
                }
                Some(Event::Run { core, life }) if life == machine.control(core).life => {
                    let state = &mut self.cores[core.index()];
                    state.run(machine).map_err(|what| (core, state.pc, what))?;
                }
                Some(Event::Run { .. }) => {}
            }
        }
        Ok(())
    }

    /// Lists the waits that nothing can end, one for each place in the code.
    fn deadlock(&mut self) -> Option<(Tile, String)> {
        let mut groups: Vec<(CoreId, u32, String, usize)> = Vec::new();
        for id in CoreId::all() {
            let core = &self.cores[id.index()];
            let wait = match &self.machine.control(id).status {
                Status::Polling(words) => format!("polls {words}"),
                Status::AwaitingTensix => "waits for its Tensix thread, which is blocked".to_owned(),
                _ => continue,
            };
            match groups.iter_mut().find(|group| group.0.riscv() == id.riscv() && group.1 == core.pc) {
                Some(group) => group.3 += 1,
                None => groups.push((id, core.pc, wait, 0)),
            }
        }
        groups.sort_by_key(|group| group.3);
        let lines = groups.iter().map(|(id, pc, wait, others)| match others {
            0 => format!("{id} at pc {pc:#x} {wait}"),
            _ => format!("{id} at pc {pc:#x} {wait}, as do {others} more"),
        });
        let what = format!("deadlock: {}", lines.collect::<Vec<_>>().join("; "));
        groups.first().map(|group| (coordinate(group.0.tile()), what))
    }

    fn publish(&mut self) {
        let mut readings = self.probe.readings();
        readings.records.append(&mut self.machine.records);
        readings.executed.clear();
        readings.executed.extend(self.cores.iter().filter(|core| core.executed > 0).map(|core| Executed {
            tile: coordinate(core.id.tile()),
            riscv: core.id.riscv(),
            instructions: core.executed,
        }));
    }

    fn store(&mut self, tile: Tile, address: u64, bytes: &[u8]) -> Result<(), Refusal> {
        let machine = &mut self.machine;
        match Node::at(tile, machine.banks.len())? {
            Node::Tensix(tile) if address >= FIRST_REGISTER => {
                for (index, address) in register_addresses(address, bytes.len())?.enumerate() {
                    machine.write_tile_register(tile, address, word_at(bytes, 4 * index), machine.now)?;
                }
            }
            Node::Tensix(tile) => {
                let range = span("L1", L1_BYTES, address, bytes.len())?;
                if let Some(races) = &mut machine.races {
                    races.host_write(Space::L1(tile), range.clone());
                }
                // A host that keeps writing the same word must not hide a deadlock.
                let target = &mut machine.tiles[tile].l1()[range.clone()];
                if target == bytes {
                    return Ok(());
                }
                target.copy_from_slice(bytes);
                machine.changed(tile, range, machine.now, false);
            }
            Node::Dram { bank, port } => {
                let range = span("a DRAM bank", BANK_BYTES, address, bytes.len())?;
                machine.banks[bank].write(range.start, bytes);
                if let Some(races) = &mut machine.races {
                    races.host_write(Space::Dram(bank), range);
                    races.rules.use_port(bank, port, 0)?;
                }
            }
            node @ Node::Ethernet(_) => {
                let seat = seated(&mut machine.seat)?;
                let mut fabric = seat.fabric();
                let l1 = fabric.memory(seat.chip, node);
                l1.bytes[free_span(address, bytes.len())?].copy_from_slice(bytes);
                l1.inbox = Inbox::default();
            }
            Node::Host | Node::Shared => refuse!("host memory is reached through `write_host`"),
        }
        self.idle_calls = 0;
        Ok(())
    }

    fn load(&mut self, tile: Tile, address: u64, bytes: &mut [u8]) -> Result<(), Refusal> {
        let machine = &mut self.machine;
        match Node::at(tile, machine.banks.len())? {
            Node::Tensix(tile) if address >= FIRST_REGISTER => {
                for (address, word) in register_addresses(address, bytes.len())?.zip(bytes.as_chunks_mut().0) {
                    *word = machine.read_tile_register(tile, address, machine.now)?.to_le_bytes();
                }
            }
            Node::Tensix(tile) => {
                let range = span("L1", L1_BYTES, address, bytes.len())?;
                bytes.copy_from_slice(&machine.tiles[tile].l1()[range.clone()]);
                if let Some(races) = &mut machine.races {
                    races.host_read(tile, range);
                }
            }
            Node::Dram { bank, .. } => {
                machine.banks[bank].read(span("a DRAM bank", BANK_BYTES, address, bytes.len())?.start, bytes);
            }
            // Only the firmware's RISC-V runs, and the queues are as it leaves them.
            Node::Ethernet(_) if bytes.len() == 4 && ethernet::STATE_REGISTERS.map(u64::from).contains(&address) => {
                let mode = ethernet::RELIABLE_MODE.into_iter().find(|&(register, _)| address == register.into());
                bytes.copy_from_slice(&mode.map_or(0x4_7000, |(_, bit)| bit).to_le_bytes())
            }
            node @ Node::Ethernet(_) => {
                let (seat, range) =
                    (seated(&mut machine.seat)?, span("L1", ethernet::L1_BYTES as usize, address, bytes.len())?);
                bytes.copy_from_slice(&seat.fabric().memory(seat.chip, node).bytes[range]);
            }
            Node::Host | Node::Shared => refuse!("host memory is reached through `read_host`"),
        }
        Ok(())
    }
}

fn register_addresses(address: u64, length: usize) -> Result<impl Iterator<Item = u32>, Refusal> {
    require!(address >= FIRST_REGISTER + 0x2000, "a RISC-V's local RAM at {address:#x} is not safe to reach by NoC");
    require!(address.is_multiple_of(4) && length.is_multiple_of(4), "registers take whole, aligned words");
    Ok(span("a tile's registers", u32::MAX as usize, address, length)?.step_by(4).map(|address| address as u32))
}

impl Chip for Emulator {
    fn topology(&self) -> &Topology {
        &self.topology
    }

    fn write(&mut self, tile: Tile, address: u64, bytes: &[u8]) -> Result<(), ChipError> {
        self.store(tile, address, bytes).map_err(|what| host_fault(tile, what))
    }

    fn read(&mut self, tile: Tile, address: u64, bytes: &mut [u8]) -> Result<(), ChipError> {
        self.load(tile, address, bytes).map_err(|what| host_fault(tile, what))
    }

    fn host_address(&self) -> u64 {
        HOST_BASE
    }

    fn read_host(&mut self, offset: usize, bytes: &mut [u8]) -> Result<(), ChipError> {
        let range = span("host memory", HOST_MEMORY_BYTES, offset as u64, bytes.len());
        bytes.copy_from_slice(&self.machine.host[range.map_err(|what| host_fault(Tile::PCIE, what))?]);
        Ok(())
    }

    fn write_host(&mut self, offset: usize, bytes: &[u8]) -> Result<(), ChipError> {
        self.idle_calls = 0;
        let range = span("host memory", HOST_MEMORY_BYTES, offset as u64, bytes.len());
        self.machine.host[range.map_err(|what| host_fault(Tile::PCIE, what))?].copy_from_slice(bytes);
        Ok(())
    }

    fn advance(&mut self) -> Result<u64, ChipError> {
        self.advance_by(SLICE)
    }

    fn wiring(&self) -> Wiring {
        self.wiring
    }

    fn shared_memory(&mut self) -> Result<u64, ChipError> {
        let seat = seated(&mut self.machine.seat).map_err(|what| host_fault(Tile::PCIE, what))?;
        let shared = &mut seat.fabric().shared;
        shared.bytes.fill(0);
        shared.inbox = Inbox::default();
        Ok(SHARED_BASE)
    }

    fn set_busy(&mut self, busy: bool) -> Result<(), ChipError> {
        if let Some(races) = &mut self.machine.races {
            races.rules.full_power = busy;
        }
        Ok(())
    }
}
