//! One RISC-V: RV32IM with Zba and Zbb, in order, with a scoreboard for its time.

mod alu;
mod bus;
mod polling;

use crate::grid::{CoreId, RiscV};
use crate::machine::{Machine, Status};
use crate::memory::{L1_BYTES, word_at};
use crate::{Parameters, Refusal, field};

/// How far a core that meets nobody may run ahead before the others get a turn.
const LONGEST_RUN: u64 = 20_000;
const CODE_LINE_BYTES: u32 = 16;
const NO_LINE: u32 = u32::MAX;
const CONFIGURATION_CSR: u32 = 0x7C0;

/// What the core does after an instruction.
enum Then {
    Next,
    /// Tries the same instruction again when the earlier events are done.
    GiveWay,
    /// Leaves it to the core's status to say what wakes it.
    Stop,
}

pub(crate) struct Core {
    pub id: CoreId,
    tile: usize,
    riscv: RiscV,
    pub pc: u32,
    registers: [u32; 32],
    /// When each register's value is there.
    ready: [u64; 32],
    /// When the next instruction can issue.
    time: u64,
    pub executed: u64,
    csr: u32,
    local_ram: Vec<u8>,
    code_line: u32,
    code_cache: Vec<u32>,
    /// Hundredths of a clock that fetching has cost, and that are not in `time` yet.
    fetch_debt: u64,
    data_cache: [u32; 4],
    /// The line of L1 that was last stored to, and when.
    last_store: (u32, u64),
    /// Two-bit counters.
    predictions: [u8; 64],
    turn: polling::Turn,
    started: u64,
    waiting_on_dram: u64,
    waiting_on_others: u64,
}

impl Core {
    pub fn new(id: CoreId, machine: &mut Machine) -> Core {
        let (parameters, riscv) = (&machine.parameters, id.riscv());
        let (ram_bytes, cache_bytes) = match riscv.thread() {
            Some(_) => (4096, parameters.trisc_code_cache_bytes),
            None => (8192, parameters.mover_code_cache_bytes),
        };
        let (mut registers, mut local_ram) = ([0; 32], vec![0; ram_bytes]);
        if let Some(junk) = &mut machine.junk {
            registers[1..].fill_with(|| junk.word());
            junk.fill(&mut local_ram);
        }
        Core {
            id,
            tile: id.tile(),
            riscv,
            pc: 0,
            registers,
            ready: [0; 32],
            time: 0,
            executed: 0,
            csr: 0,
            local_ram,
            code_line: NO_LINE,
            code_cache: vec![NO_LINE; cache_bytes as usize / CODE_LINE_BYTES as usize],
            fetch_debt: 0,
            data_cache: [NO_LINE; 4],
            last_store: (NO_LINE, 0),
            predictions: [2; 64],
            turn: polling::Turn::default(),
            started: 0,
            waiting_on_dram: 0,
            waiting_on_others: 0,
        }
    }

    /// Runs until the core has to wait or give way.
    pub fn run(&mut self, machine: &mut Machine) -> Result<(), Refusal> {
        match std::mem::replace(&mut machine.control(self.id).status, Status::Running) {
            Status::Starting { pc } => self.start(machine, pc),
            Status::Woken { by_dram } => self.wake(machine, by_dram),
            _ => self.time = self.time.max(machine.now),
        }
        self.forget_stale_code(machine);
        loop {
            if self.pc / CODE_LINE_BYTES != self.code_line {
                if self.time > machine.now + LONGEST_RUN {
                    break;
                }
                self.fetch_line(machine)?;
            }
            let word = word_at(&machine.tiles[self.tile].l1, self.pc as usize);
            if let Some(races) = &mut machine.races {
                races.execute(self.id, self.pc, word)?;
            }
            let then = if word & 3 == 3 { self.execute(machine, word)? } else { self.inline_tensix(machine, word)? };
            match then {
                Then::Next => self.executed += 1,
                Then::GiveWay => break,
                Then::Stop => return Ok(()),
            }
        }
        machine.schedule_core(self.time, self.id);
        Ok(())
    }

    fn forget_stale_code(&mut self, machine: &mut Machine) {
        if std::mem::take(&mut machine.control(self.id).has_stale_code) {
            self.code_cache.fill(NO_LINE);
        }
    }

    fn start(&mut self, machine: &mut Machine, pc: u32) {
        machine.tiles[self.tile].l1();
        (self.pc, self.time, self.started) = (pc, machine.now, machine.now);
        (self.waiting_on_dram, self.waiting_on_others, self.csr) = (0, 0, 0);
        (self.code_line, self.data_cache, self.ready) = (NO_LINE, [NO_LINE; 4], [0; 32]);
        self.code_cache.fill(NO_LINE);
        self.turn.forget();
    }

    #[inline(always)]
    fn fetch_line(&mut self, machine: &Machine) -> Result<(), Refusal> {
        require!((self.pc as usize) < L1_BYTES && self.pc.is_multiple_of(4), "the pc is not that of a word of L1");
        let line = self.pc / CODE_LINE_BYTES;
        let set = line as usize & (self.code_cache.len() - 1);
        if std::mem::replace(&mut self.code_cache[set], line) != line {
            let follows = line == self.code_line.wrapping_add(1);
            let Parameters { clocks_per_100_prefetched_lines, code_miss, .. } = machine.parameters;
            self.fetch_debt += if follows { clocks_per_100_prefetched_lines } else { 100 * code_miss };
            (self.time, self.fetch_debt) = (self.time + self.fetch_debt / 100, self.fetch_debt % 100);
        }
        self.code_line = line;
        Ok(())
    }

    #[inline(always)]
    fn inline_tensix(&mut self, machine: &mut Machine, word: u32) -> Result<Then, Refusal> {
        require!(word != 0, "the instruction is a zero word");
        let then = self.push(machine, word.rotate_right(2))?;
        Ok(self.retire(then))
    }

    #[inline(always)]
    fn retire(&mut self, then: Then) -> Then {
        if let Then::Next = then {
            self.pc += 4;
            self.time += 1;
        }
        then
    }

    /// Waits for the register named at bit `low` of the instruction.
    #[inline(always)]
    fn operand(&mut self, word: u32, low: u32) -> u32 {
        let register = field(word, low, 5) as usize;
        self.time = self.time.max(self.ready[register]);
        self.registers[register]
    }

    #[inline(always)]
    fn result(&mut self, word: u32, value: u32, latency: u64) {
        let register = field(word, 7, 5) as usize;
        if register != 0 {
            self.registers[register] = value;
            self.ready[register] = self.time + latency;
        }
    }

    fn is_ahead(&self, machine: &Machine) -> bool {
        self.time > machine.earliest()
    }

    #[inline(always)]
    fn execute(&mut self, machine: &mut Machine, word: u32) -> Result<Then, Refusal> {
        let (function, immediate) = (field(word, 12, 3), (word as i32 >> 20) as u32);
        let unknown = || crate::refusal(format_args!("unknown RISC-V instruction {word:#010x}"));
        match word & 0x7F {
            0x37 => self.result(word, word & !0xFFF, 1),
            0x17 => self.result(word, self.pc.wrapping_add(word & !0xFFF), 1),
            0x13 => {
                let value = alu::with_immediate(function, self.operand(word, 15), immediate).ok_or_else(unknown)?;
                self.result(word, value, 1);
            }
            0x33 => {
                let (a, b) = (self.operand(word, 15), self.operand(word, 20));
                let value = alu::with_registers(word >> 25, function, a, b, field(word, 20, 5)).ok_or_else(unknown)?;
                let multiplies = word >> 25 == 1;
                if multiplies && function >= 4 {
                    let quotient_bits = b.leading_zeros().saturating_sub(a.leading_zeros()) + 2;
                    self.time += machine.parameters.shortest_divide.max(quotient_bits.into()) - 1;
                }
                self.result(word, value, if multiplies && function < 4 { machine.parameters.multiply } else { 1 });
            }
            0x03 if matches!(function, 0..=2 | 4 | 5) => {
                let address = self.operand(word, 15).wrapping_add(immediate);
                let then = self.load(machine, word, address)?;
                return Ok(self.retire(then));
            }
            0x23 if function <= 2 => {
                let address = self.operand(word, 15).wrapping_add(immediate & !31 | field(word, 7, 5));
                let value = self.operand(word, 20);
                let then = self.store(machine, address, 1 << function, value)?;
                return Ok(self.retire(then));
            }
            0x63 => {
                let (a, b) = (self.operand(word, 15), self.operand(word, 20));
                let taken = alu::compare(function, a, b).ok_or_else(unknown)?;
                let counter = &mut self.predictions[self.pc as usize >> 2 & 63];
                if taken != (*counter >= 2) {
                    self.time += machine.parameters.misprediction - 1;
                }
                *counter = if taken { (*counter + 1).min(3) } else { counter.saturating_sub(1) };
                if taken {
                    return self.jump(machine, self.pc.wrapping_add(alu::branch_offset(word)));
                }
            }
            0x6F if word == 0x6F => {
                machine.control(self.id).status = Status::Finished;
                return Ok(Then::Stop);
            }
            0x6F => {
                self.result(word, self.pc + 4, 1);
                return self.jump(machine, self.pc.wrapping_add(alu::jump_offset(word)));
            }
            0x67 if function == 0 => {
                let target = self.operand(word, 15).wrapping_add(immediate) & !1;
                self.result(word, self.pc + 4, 1);
                self.time += machine.parameters.misprediction - 1;
                return self.jump(machine, target);
            }
            0x0F if matches!(word, 0x0FF0_000F | 0x0330_000F | 0x0310_000F | 0x0230_000F) => {
                if self.is_ahead(machine) {
                    return Ok(Then::GiveWay);
                }
                self.data_cache = [NO_LINE; 4];
                self.time += machine.parameters.fence - 1;
                if let Some(races) = &mut machine.races {
                    races.fence(self.id);
                }
            }
            0x73 if word >> 20 == CONFIGURATION_CSR && matches!(function, 1..=3) => {
                let (old, operand) = (self.csr, self.operand(word, 15));
                self.csr = [operand, old | operand, old & !operand][function as usize - 1];
                self.result(word, old, 1);
            }
            _ => return Err(unknown()),
        }
        Ok(self.retire(Then::Next))
    }

    fn jump(&mut self, machine: &mut Machine, target: u32) -> Result<Then, Refusal> {
        require!(target.is_multiple_of(4), "jump to the unaligned address {target:#x}");
        let backwards = target <= self.pc;
        self.pc = target;
        self.time += 1;
        Ok(if backwards && self.falls_asleep(machine) {
            Then::Stop
        } else if self.time > machine.now + LONGEST_RUN {
            self.executed += 1;
            Then::GiveWay
        } else {
            Then::Next
        })
    }
}
