//! A RISC-V's loads and stores.

use super::{Core, NO_LINE, Then};
use crate::grid::{CoreId, RiscV, coordinate};
use crate::machine::{Machine, SEND, Status};
use crate::memory::{L1_BYTES, word_at};
use crate::tensix::{Pushed, Surroundings};
use crate::{Record, Refusal, field};

const LOCAL_RAM: u32 = 0xFFB0_0000;
const TENSIX_REGISTERS: u32 = 0xFFE0_0000;
const TENSIX_PUSH: u32 = 0xFFE4_0000;
const TENSIX_SYNC: u32 = 0xFFE8_0004;
const SEMAPHORES: u32 = 0xFFE8_0020;
const CONFIGURATION: u32 = 0xFFEF_0000;
const INVALIDATE_CODE: u32 = CONFIGURATION + 4 * 185;
const GATHERING_OFF: u32 = 1 << 18;
/// How far one TRISC may run ahead of another that shares its Tensix units.
const SHARED_TENSIX_LEAD: u64 = 32;
/// How early a core may see a store to a word that nobody has slept on yet.
const UNPOLLED_LEAD: u64 = 200;

/// The NoC and the offset, if the address is that of a NoC register.
fn noc_register(address: u32) -> Option<(usize, u32)> {
    (address >> 17 == 0xFFB2_0000 >> 17).then_some((field(address, 16, 1) as usize, address & 0xFFFF))
}

impl Core {
    fn thread(&self) -> Result<usize, Refusal> {
        let Some(thread) = self.riscv.thread() else { refuse!("only a TRISC may drive Tensix") };
        Ok(thread)
    }

    fn local_offset(&self, address: u32) -> Option<usize> {
        Some(address.wrapping_sub(LOCAL_RAM) as usize).filter(|&offset| offset < self.local_ram.len())
    }

    fn await_tensix(&self, machine: &mut Machine) -> Then {
        machine.control(self.id).status = Status::AwaitingTensix;
        Then::Stop
    }

    #[inline(always)]
    pub(super) fn push(&mut self, machine: &mut Machine, word: u32) -> Result<Then, Refusal> {
        let thread = self.thread()?;
        let shared = machine.tiles[self.tile].runs_several_triscs();
        if shared && self.time.saturating_sub(SHARED_TENSIX_LEAD) > machine.earliest() {
            return Ok(Then::GiveWay);
        }
        let tile = &mut machine.tiles[self.tile];
        let Some(time) = tile.tensix.room(thread, self.time, &machine.parameters) else {
            return Ok(self.await_tensix(machine));
        };
        self.time = time;
        self.turn.forget();
        let arrival = time + machine.parameters.tensix_push;
        let gathering = self.csr & GATHERING_OFF == 0;
        let pushed = Pushed { word, arrival, core: self.id, pc: self.pc, gathering, is_abandoned: false };
        let mut surroundings = Surroundings {
            l1: &mut tile.l1,
            ports: &mut tile.ports,
            races: machine.races.as_deref_mut(),
            parameters: &machine.parameters,
        };
        tile.tensix.push(thread, pushed, &mut surroundings)?;
        if shared {
            machine.tensix_moved(self.tile, time);
        }
        Ok(Then::Next)
    }

    #[inline(always)]
    pub(super) fn load(&mut self, machine: &mut Machine, word: u32, address: u32) -> Result<Then, Refusal> {
        let function = field(word, 12, 3);
        let size = 1 << (function & 3);
        require!(address & (size - 1) == 0, "unaligned load of {size} bytes from {address:#x}");
        let (whole, latency) = if (address as usize) < L1_BYTES {
            let l1 = &machine.tiles[self.tile].l1;
            if let Some(races) = &mut machine.races {
                races.load(self.id, self.pc, address as usize..(address + size) as usize, l1, field(word, 7, 5))?;
            }
            self.turn.loads.add(address);
            let line = address / 16;
            let cached = std::mem::replace(&mut self.data_cache[line as usize % 4], line) == line;
            let latency = if cached { machine.parameters.near_load } else { machine.parameters.l1_load };
            (word_at(l1, address as usize & !3), latency)
        } else if let Some(offset) = self.local_offset(address) {
            (word_at(&self.local_ram, offset & !3), machine.parameters.near_load)
        } else {
            require!(size == 4, "registers take whole words, unlike this load from {address:#x}");
            return self.load_register(machine, word, address);
        };
        let value = whole >> (8 * (address & 3));
        let value = match function {
            0 => value as i8 as u32,
            1 => value as i16 as u32,
            4 => value & 0xFF,
            5 => value & 0xFFFF,
            _ => value,
        };
        self.result(word, value, latency);
        Ok(Then::Next)
    }

    fn load_register(&mut self, machine: &mut Machine, word: u32, address: u32) -> Result<Then, Refusal> {
        let mut answered = self.time;
        let value = if let Some((noc, offset)) = noc_register(address) {
            if offset & 0x200 != 0 {
                if self.is_ahead(machine) {
                    return Ok(Then::GiveWay);
                }
                self.turn.loads.add(address);
            }
            machine.read_noc_register(self.id, noc, offset, &mut answered)?
        } else if address == TENSIX_SYNC {
            let Some(idle) = machine.tiles[self.tile].tensix.drain(self.thread()?) else {
                return Ok(self.await_tensix(machine));
            };
            answered = answered.max(idle);
            if let Some(races) = &mut machine.races {
                races.tensix_drained(
                    self.id,
                    field(word, 7, 5),
                    machine.tiles[self.tile].tensix.finished(self.thread()?),
                );
            }
            0
        } else if address == CONFIGURATION {
            self.thread()?;
            if let Some(races) = &mut machine.races {
                races.configuration_loaded(self.id, field(word, 7, 5));
            }
            machine.tiles[self.tile].tensix.first_configuration_word()
        } else if address & !0xFF == TENSIX_REGISTERS {
            machine.tiles[self.tile].tensix.read_register(self.thread()?, field(address, 2, 6) as usize)
        } else {
            self.turn.forget();
            machine.read_tile_register(self.tile, address, self.time)?
        };
        // Loads from registers are answered in order, so the core gets no further than its next one.
        self.time = answered;
        self.result(word, value, machine.parameters.register_load);
        Ok(Then::Next)
    }

    #[inline(always)]
    pub(super) fn store(
        &mut self,
        machine: &mut Machine,
        address: u32,
        size: u32,
        value: u32,
    ) -> Result<Then, Refusal> {
        require!(address & (size - 1) == 0, "unaligned store of {size} bytes to {address:#x}");
        if address == TENSIX_PUSH && size == 4 {
            return self.push(machine, value);
        }
        if (address as usize) < L1_BYTES {
            return self.store_l1(machine, address, size, value);
        }
        if let Some(offset) = self.local_offset(address) {
            put(&mut self.local_ram[offset..offset + size as usize], value);
        } else if size != 4 {
            refuse!("registers take whole words, unlike this store to {address:#x}");
        } else if let Some((noc, offset)) = noc_register(address) {
            if offset & 0x7FF == SEND && self.is_ahead(machine) {
                return Ok(Then::GiveWay);
            }
            machine.write_noc_register(self.id, self.pc, noc, offset, value, self.time)?;
        } else if address & !0xFF == TENSIX_REGISTERS {
            machine.tiles[self.tile].tensix.write_register(self.thread()?, field(address, 2, 6) as usize, value)?;
        } else if address == INVALIDATE_CODE {
            self.invalidate_code(machine, value)?;
        } else if address == TENSIX_SYNC {
            self.thread()?;
        } else if address & !0x1F == SEMAPHORES {
            self.thread()?;
            let (tile, races) = (&mut machine.tiles[self.tile], machine.races.as_deref_mut());
            let mut surroundings =
                Surroundings { l1: &mut tile.l1, ports: &mut tile.ports, races, parameters: &machine.parameters };
            tile.tensix.step_semaphore(field(address, 2, 3) as usize, value, &mut surroundings)?;
            machine.tensix_moved(self.tile, self.time);
        } else {
            let life = machine.control(self.id).life;
            machine.write_tile_register(self.tile, address, value, self.time)?;
            if machine.control(self.id).life != life {
                return Ok(Then::Stop);
            }
        }
        self.turn.forget();
        Ok(Then::Next)
    }

    fn invalidate_code(&mut self, machine: &mut Machine, mask: u32) -> Result<(), Refusal> {
        require!(self.riscv != RiscV::Ncrisc, "NCRISC cannot reach the configuration registers");
        for riscv in RiscV::ALL.into_iter().filter(|&riscv| mask >> riscv as u32 & 1 != 0) {
            machine.control(CoreId::new(self.tile, riscv)).has_stale_code = true;
        }
        if let Some(races) = &mut machine.races {
            races.invalidate_code(self.id, mask);
        }
        self.forget_stale_code(machine);
        Ok(())
    }

    fn store_l1(&mut self, machine: &mut Machine, address: u32, size: u32, value: u32) -> Result<Then, Refusal> {
        let polled = machine.tiles[self.tile].may_be_polled(address);
        if self.time.saturating_sub(if polled { 0 } else { UNPOLLED_LEAD }) > machine.earliest() {
            return Ok(Then::GiveWay);
        }
        let (range, line) = (address as usize..(address + size) as usize, address / 16);
        if let Some(races) = &mut machine.races {
            races.store(self.id, self.pc, range.clone())?;
        }
        if line != self.last_store.0 {
            self.time = self.time.max(self.last_store.1 + machine.parameters.scattered_store);
            self.last_store = (line, self.time);
        }
        if self.data_cache[line as usize % 4] == line {
            self.data_cache[line as usize % 4] = NO_LINE;
        }
        let tile = &mut machine.tiles[self.tile];
        put(&mut tile.l1[range.clone()], value);
        tile.changes += 1;
        if polled {
            machine.changed(self.tile, range, self.time, self.riscv == RiscV::Ncrisc);
        }
        if machine.watched == Some(address) && self.riscv == RiscV::Trisc0 {
            let seed = u64::from(value) << 32 | self.tile as u64;
            machine.tiles[self.tile].tensix.noise =
                machine.noisy.contains(&value).then(|| crate::memory::Junk(seed).fork());
            machine.records.push(Record {
                tile: coordinate(self.tile),
                clock: self.time,
                value,
                computing: self.time - self.started - self.waiting_on_dram - self.waiting_on_others,
                waiting_on_dram: self.waiting_on_dram,
                waiting_on_others: self.waiting_on_others,
            });
        }
        self.turn.forget();
        Ok(Then::Next)
    }
}

fn put(bytes: &mut [u8], value: u32) {
    bytes.iter_mut().zip(value.to_le_bytes()).for_each(|(byte, new)| *byte = new);
}
