//! NoC requests. DRAM is read on NoC 0; nearly everything else goes on NoC 1.
//!
//! Each kind of request has an initiator of the interface to itself, whose unchanging registers are set once. Offsets are
//! from the interface's initiator 1.

use vttc_isa::noc::{
    self, ATOMIC, CONTROL, DATA, DESTINATION, INCREMENT, INITIATOR_BYTES, LENGTH, MULTICAST, PCIE_TILE, READ, SEND,
    SOURCE, TAG, TILE, UPPER, WRITE,
};
use vttc_isa::{Alu, Asm, Condition, Label, Reg};
use vttc_plan::abi;
use vttc_plan::lane::{Inst, S};

use super::core::{ACKS, COMMAND, Core, ERRANDS_DONE, NOC0, NOC1, OPERANDS, REPLY, T0, T1, T2};
use super::expand::Item;
use super::{Word, errand};
use crate::builder::Statement;
use crate::{Reach, Shape};

const CLEAR_OUTSTANDING: i32 = noc::CLEAR_OUTSTANDING - INITIATOR_BYTES;
const OWN_TILE: i32 = noc::OWN_TILE - INITIATOR_BYTES;
pub const ACKNOWLEDGED: i32 = noc::ACKNOWLEDGED - INITIATOR_BYTES;
pub const OUTSTANDING: i32 = noc::OUTSTANDING - INITIATOR_BYTES;

/// The streamer has id 0 of NoC 0, and writes have id 0 of NoC 1.
const READ_ID: i32 = 2;

#[derive(Clone, Copy)]
pub struct Initiator {
    pub base: Reg,
    pub offset: i32,
}

const BANK_READS: Initiator = Initiator { base: NOC0, offset: 0 };
const CORE_READS: Initiator = Initiator { base: NOC1, offset: 0 };
pub const WRITES: Initiator = Initiator { base: NOC1, offset: -INITIATOR_BYTES };

impl Initiator {
    /// Initiator 2 or 3 of NoC 1, with its address in `base`.
    pub fn far(asm: &mut Asm, number: u32, base: Reg) -> Initiator {
        asm.constant(base, noc::initiator(1, number));
        Initiator { base, offset: 0 }
    }

    pub fn set(self, asm: &mut Asm, register: i32, value: Reg) {
        asm.store(value, self.base, self.offset + register);
    }

    /// Uses T0.
    pub fn set_to(self, asm: &mut Asm, register: i32, value: u32) {
        asm.constant(T0, value);
        self.set(asm, register, T0);
    }

    /// Waits, with T0, until the last request has left. Counters show a request only after this.
    pub fn await_free(self, asm: &mut Asm) {
        let top = asm.here();
        asm.load(T0, self.base, self.offset + SEND);
        asm.branch(Condition::NotEqual, T0, Reg::ZERO, top);
    }

    pub fn send(self, asm: &mut Asm) {
        self.set_to(asm, SEND, 1);
    }

    /// Sets the kind of request, with this tile at the `own` end. `interface` holds the address of initiator 1.
    pub fn prepare(self, asm: &mut Asm, interface: Reg, control: u32, own: i32, id: i32) {
        self.await_free(asm);
        asm.load(T0, interface, OWN_TILE);
        self.set(asm, own + TILE, T0);
        self.set(asm, SOURCE + UPPER, Reg::ZERO);
        self.set(asm, DESTINATION + UPPER, Reg::ZERO);
        self.set_to(asm, TAG, (id as u32) << 10);
        self.set_to(asm, CONTROL, control);
    }
}

/// TRISC0 does this before it first wakes the streamer.
pub fn prepare(asm: &mut Asm) {
    asm.constant(NOC0, noc::initiator(0, 1));
    asm.constant(NOC1, noc::initiator(1, 1));
    // An earlier program's multicasts leave these counts at anything.
    asm.constant(T0, 0xFFFF);
    asm.store(T0, NOC0, CLEAR_OUTSTANDING);
    asm.store(T0, NOC1, CLEAR_OUTSTANDING);
    BANK_READS.prepare(asm, NOC0, READ, DESTINATION, READ_ID);
    CORE_READS.prepare(asm, NOC1, READ, DESTINATION, READ_ID);
    WRITES.prepare(asm, NOC1, WRITE, SOURCE, 0);
    prepare_for_host(asm);
    asm.load(ACKS, NOC1, ACKNOWLEDGED);
}

pub fn prepare_for_host(asm: &mut Asm) {
    let host = Initiator::far(asm, 3, T1);
    host.prepare(asm, NOC1, WRITE, SOURCE, 0);
    host.set_to(asm, DESTINATION + TILE, PCIE_TILE);
}

/// The initiator of NoC 1 for multicasts on the leader, and elsewhere for adding 1. Its address goes to `base`.
pub fn barrier_initiator(asm: &mut Asm, base: Reg) -> Initiator {
    Initiator::far(asm, 2, base)
}

/// Sets that one up for barriers. Uses T0, T1 and T2.
pub fn prepare_for_barriers(asm: &mut Asm, cores: u32) {
    let (leader, done) = (asm.label(), asm.label());
    branch_if_leader(asm, cores, leader);
    let initiator = barrier_initiator(asm, T1);
    initiator.prepare(asm, NOC1, ATOMIC, DESTINATION, 0);
    asm.load(T0, Reg::ZERO, abi::LEADER_TILE as i32);
    initiator.set(asm, SOURCE + TILE, T0);
    for (register, value) in [(SOURCE, abi::ARRIVED), (DESTINATION, REPLY as u32), (LENGTH, INCREMENT), (DATA, 1)] {
        initiator.set_to(asm, register, value);
    }
    asm.jump(done);
    asm.place(leader);
    asm.load(T2, Reg::ZERO, abi::BROADCAST_TILES as i32);
    prepare_for_multicasts(asm, T2);
    asm.place(done);
}

pub fn prepare_for_multicasts(asm: &mut Asm, corners: Reg) {
    let initiator = barrier_initiator(asm, T1);
    initiator.prepare(asm, NOC1, MULTICAST, SOURCE, 0);
    initiator.set(asm, DESTINATION + TILE, corners);
}

pub fn branch_if_leader(asm: &mut Asm, cores: u32, target: Label) {
    asm.load(T0, Reg::ZERO, abi::CORE_INDEX as i32);
    asm.constant(T1, cores - 1);
    asm.branch(Condition::Equal, T0, T1, target);
}

/// Which kinds of request a routine makes.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    bank_reads: bool,
    core_reads: bool,
    writes: bool,
    errands: bool,
}

impl Traffic {
    pub const WRITES: Traffic = Traffic { bank_reads: false, core_reads: false, writes: true, errands: false };

    pub fn of(statements: &[Statement], shapes: &[Shape]) -> Traffic {
        let mut traffic = Traffic::default();
        for statement in statements {
            match statement {
                Statement::Lane(Inst::Write(_)) => traffic.writes = true,
                Statement::Lane(Inst::Read(t)) if shapes[usize::from(t.operand)].reach.is_read_on_noc_0() => {
                    traffic.bank_reads = true
                }
                Statement::Lane(Inst::Read(_)) => traffic.core_reads = true,
                Statement::StartErrand => traffic.errands = true,
                _ => {}
            }
        }
        traffic
    }
}

pub fn wait(core: &mut Core, traffic: Traffic) {
    if traffic.errands {
        errand::await_all(core, ERRANDS_DONE);
    }
    let asm = &mut core.asm;
    for (used, initiator) in [(traffic.bank_reads, BANK_READS), (traffic.core_reads, CORE_READS)] {
        if used {
            initiator.await_free(asm);
            await_count(asm, initiator.base, OUTSTANDING + 4 * READ_ID, Reg::ZERO);
        }
    }
    if traffic.writes {
        await_acknowledgements(asm);
    }
    asm.fence();
}

/// Waits, with T0, until every write and multicast has landed.
pub fn await_acknowledgements(asm: &mut Asm) {
    await_count(asm, NOC1, ACKNOWLEDGED, ACKS);
}

pub fn await_count(asm: &mut Asm, interface: Reg, counter: i32, until: Reg) {
    let top = asm.here();
    asm.load(T0, interface, counter);
    asm.branch(Condition::NotEqual, T0, until, top);
}

/// Reads a number of bytes from a source in a bank to a destination in L1, and waits for them.
pub fn read_bank(core: &mut Core, bank: u32, [source, destination, bytes]: [Reg; 3]) {
    let asm = &mut core.asm;
    BANK_READS.await_free(asm);
    asm.load(T0, Reg::ZERO, (abi::BANK_READ_TILES + 4 * bank) as i32);
    for (register, value) in [(SOURCE + TILE, T0), (SOURCE, source), (DESTINATION, destination), (LENGTH, bytes)] {
        BANK_READS.set(asm, register, value);
    }
    BANK_READS.send(asm);
    wait(core, Traffic { bank_reads: true, ..Traffic::default() });
}

/// Aims the initiator for host memory at the offset in T2, and returns it.
pub fn aim_at_host(asm: &mut Asm) -> Initiator {
    let initiator = Initiator::far(asm, 3, T1);
    initiator.await_free(asm);
    asm.load(T0, Reg::ZERO, abi::HOST_ADDRESS as i32);
    asm.alu(Alu::Add, T2, T2, T0);
    initiator.set(asm, DESTINATION, T2);
    asm.alu(Alu::Sltu, T2, T2, T0);
    asm.load(T0, Reg::ZERO, abi::HOST_ADDRESS as i32 + 4);
    asm.alu(Alu::Add, T2, T2, T0);
    initiator.set(asm, DESTINATION + UPPER, T2);
    initiator
}

/// Whether a request goes to the same record as the last one, with nothing between them but arithmetic on other scalars.
fn repeats(before: &[Item], inst: &Inst) -> bool {
    let target = |inst: &Inst| match *inst {
        Inst::Read(t) => Some((false, t.operand, t.record)),
        Inst::Write(t) => Some((true, t.operand, t.record)),
        _ => None,
    };
    let Some(own @ (.., record)) = target(inst) else { return false };
    let is_harmless =
        |item: &&Item| matches!(item, Item::Other(Statement::Lane(Inst::Scalar { to, .. })) if *to != record);
    let last = before.iter().rev().find(|item| !is_harmless(item));
    matches!(last, Some(Item::Other(Statement::Lane(last))) if target(last) == Some(own))
}

/// The last of the items, by the `given` initiator or else by the usual one. A request that `repeats` finds its record's tile in
/// the initiator, and its address in T2.
pub fn transfer(core: &mut Core, items: &[Item], shapes: &[Shape], word: &dyn Fn(S) -> Word, given: Option<Initiator>) {
    let [before @ .., Item::Other(Statement::Lane(inst @ (Inst::Read(it) | Inst::Write(it))))] = items else {
        unreachable!("the last item is a request")
    };
    let (writes, repeats) = (matches!(inst, Inst::Write(_)), repeats(before, inst));
    let (operand, shape) = (it.operand, shapes[usize::from(it.operand)]);
    let [record, offset, bytes, scratch] = [it.record, it.offset, it.bytes, it.scratch].map(word);
    if writes {
        core.await_packer();
    } else {
        core.await_tensix();
    }
    core.land_stores();
    let (remote, local) = if writes { (DESTINATION, SOURCE) } else { (SOURCE, DESTINATION) };
    let mut initiator = given.unwrap_or(match (writes, shape.reach.is_read_on_noc_0()) {
        (true, _) => WRITES,
        (false, true) => BANK_READS,
        (false, false) => CORE_READS,
    });
    if shape.reach == Reach::Host {
        locate(core, None, operand, shape, record);
        core.alu(Alu::Add, T2, T2, offset);
        initiator = aim_at_host(&mut core.asm);
    } else {
        if repeats {
            initiator.await_free(&mut core.asm);
        } else {
            locate(core, Some(initiator), operand, shape, record);
            initiator.set(&mut core.asm, remote + TILE, T0);
        }
        let address = if matches!(offset, Word::Known(0)) { T2 } else { T0 };
        core.alu(Alu::Add, address, T2, offset);
        initiator.set(&mut core.asm, remote, address);
    }
    for (register, value) in [(local, scratch), (LENGTH, bytes)] {
        let value = core.in_register(value, T0);
        initiator.set(&mut core.asm, register, value);
    }
    initiator.send(&mut core.asm);
    if writes && given.is_none() {
        core.asm.add(ACKS, ACKS, 1);
    }
}

/// T2 becomes a record's address, and T0 its tile. Meanwhile it waits until the initiator is free.
fn locate(core: &mut Core, initiator: Option<Initiator>, operand: u8, shape: Shape, record: Word) {
    let asm = &mut core.asm;
    // The initiator's answer takes long, so the division goes between asking whether it is free and looking at that.
    let ask = asm.here();
    if let Some(initiator) = initiator {
        asm.load(T0, initiator.base, initiator.offset + SEND);
    }
    divide(asm, record, shape.spread, shape.reach != Reach::Host && shape.reach != Reach::Leader);
    if initiator.is_some() {
        asm.branch(Condition::NotEqual, T0, Reg::ZERO, ask);
    }
    let writes = initiator.is_some_and(|initiator| initiator.offset == WRITES.offset);
    match shape.reach {
        Reach::Banks => asm.load(T0, T1, if writes { abi::BANK_WRITE_TILES } else { abi::BANK_READ_TILES } as i32),
        Reach::Cores | Reach::CoresAside => asm.load(T0, T1, abi::CORE_TILES as i32),
        Reach::Leader => asm.load(T0, Reg::ZERO, abi::LEADER_TILE as i32),
        Reach::Streams => asm.alu(Alu::Add, T0, T1, T1),
        Reach::Host => {}
    }
    asm.alu_with(Alu::Mul, T2, T2, shape.record_bytes, T1);
    asm.load(T1, COMMAND, OPERANDS + 4 * i32::from(operand));
    if shape.reach == Reach::Streams {
        // The command points to a table with each turn's address, and four times its core's index.
        asm.alu(Alu::Add, T1, T1, T0);
        asm.load(T0, T1, 4);
        asm.load(T1, T1, 0);
        asm.load(T0, T0, abi::STREAM_TILES as i32);
    }
    asm.alu(Alu::Add, T2, T2, T1);
}

/// T2 becomes a record's index within its bank or core, and T1, if wanted, four times the index of that bank or core.
fn divide(asm: &mut Asm, record: Word, spread: u32, wants_turn: bool) {
    let record = match record {
        Word::In(record) => record,
        Word::Known(record) => {
            return [(T2, record / spread), (T1, record % spread * 4)]
                .into_iter()
                .for_each(|(to, value)| asm.constant(to, value));
        }
    };
    if spread.is_power_of_two() {
        asm.alu_with(Alu::Srl, T2, record, spread.ilog2(), T1);
    } else {
        // This is exact below 2^32 / spread, and no memory has room for more records.
        asm.alu_with(Alu::Mulhu, T2, record, u32::MAX / spread + 1, T1);
    }
    if wants_turn {
        asm.alu_with(Alu::Mul, T1, T2, spread, T1);
        asm.alu(Alu::Sub, T1, record, T1);
        asm.alu_with(Alu::Sll, T1, T1, 2, T0);
    }
}
