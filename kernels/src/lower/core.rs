//! TRISC0's registers and words, and the waits that keep it, the Tensix units and the streamer apart.
//!
//! The simulator needs none of these waits. A card needs them all.

use vttc_isa::tensix::{BLOCK_ALL, MATRIX, NOP, PACKER, SFPNOP, SFPU, STALLWAIT, Tensix, UNPACKERS};
use vttc_isa::tile::{GATHERING_OFF, SYNC_PAGE, THREAD_IDLE};
use vttc_isa::{Alu, Asm, Condition, Reg};
use vttc_plan::abi;

use super::Word;

pub const T0: Reg = Reg(2);
pub const T1: Reg = Reg(3);
pub const T2: Reg = Reg(4);
/// Initiator 1 of each NoC interface, from which an offset reaches initiator 0 and the counters too.
pub const NOC0: Reg = Reg(5);
pub const NOC1: Reg = Reg(6);
/// The address that feeds Tensix an instruction made at run time.
pub const PUSH: Reg = Reg(7);
/// What NoC 1's count of acknowledgements will be once every write has landed.
pub const ACKS: Reg = Reg(8);
/// The barriers that this core has arrived at.
pub const BARRIERS: Reg = Reg(9);
/// The current command's descriptor.
pub const COMMAND: Reg = Reg(10);
pub const ITEM: Reg = Reg(11);
/// The bytes of this step's stream that have been multiplied, and where in the ring the next ones are.
pub const TAKEN: Reg = Reg(12);
pub const CURSOR: Reg = Reg(13);

/// Where a command's descriptor has the address of its first operand.
pub const OPERANDS: i32 = 32;

/// The bytes of this step's stream that are in the ring, and that have left it.
pub const FILLED: i32 = abi::PRIVATE as i32;
pub const DRAINED: i32 = FILLED + 16;
/// Not zero: the streamer is to read this many bytes.
pub const WANTED: i32 = FILLED + 32;
/// Where an atomic's reply lands, unread.
pub const REPLY: i32 = FILLED + 48;
/// Stored to only so that other stores are pushed on.
pub const ECHO: i32 = FILLED + 64;
/// The address of the list of pieces from which the window was last filled.
pub const OVERLAY: i32 = FILLED + 68;
/// The address of this trace's words among the [`abi::STREAM_RANGES`].
pub const RANGES: i32 = FILLED + 72;
/// The index of this step's last command.
pub const TRACE_END: i32 = FILLED + 80;
/// The length of this step's ring in bytes, less its slack.
pub const RING_BYTES: i32 = FILLED + 84;
/// How many items the current command has, and how far apart those of a core are.
pub const ITEMS: i32 = FILLED + 88;
pub const ITEM_STRIDE: i32 = FILLED + 92;
/// What TRISC1 is to do, and what it took up last.
pub const HANDOFF: i32 = FILLED + 96;
pub const LAST_HANDOFF: i32 = FILLED + 112;
/// On the leader: the subroutine that goes on with a broadcast, or 0, and the bytes that it has yet to send.
pub const PUMP: i32 = FILLED + 108;
pub const UNSENT: i32 = FILLED + 100;
pub const UNSENT_END: i32 = FILLED + 104;
/// Three words in which that subroutine keeps registers.
pub const SAVED: i32 = FILLED + 116;
/// As [`HANDOFF`] and [`LAST_HANDOFF`], for TRISC2.
pub const PACKER_HANDOFF: i32 = abi::MORE_PRIVATE as i32;
pub const LAST_PACKER_HANDOFF: i32 = PACKER_HANDOFF + 16;
/// The blocks of a wide product that have landed. On the leader, two lines count how often a worker was done with each place.
pub const BLOCKS_LANDED: i32 = PACKER_HANDOFF + 32;
pub const PLACES_FINISHED: i32 = PACKER_HANDOFF + 48;
/// Where every ring ends, but for its slack.
pub const RING_END: i32 = PACKER_HANDOFF + 80;
/// How many [errands](super::errand) TRISC0 has given, and how many TRISC2 has taken up and done.
pub const ERRANDS_GIVEN: i32 = PACKER_HANDOFF + 84;
pub const ERRANDS_TAKEN: i32 = PACKER_HANDOFF + 96;
pub const ERRANDS_DONE: i32 = PACKER_HANDOFF + 112;
/// The registers that the last one takes along.
pub const ERRAND_INPUTS: i32 = 0x780;
const _: () = assert!(abi::LOADER_END <= ERRAND_INPUTS as u32);
/// Below this address, such a broadcast has landed. It is sent with the release, and so must share its line of L1.
pub const READABLE: i32 = abi::RELEASED as i32 + 4;
/// A sheet whose codes are all 1, and a face of bf16 that are what a code of 8 would be.
pub const ONES: u32 = 0x800;
pub const EIGHTS: u32 = ONES + 512;
/// Data ends here: the unpacker's address has then 16 bits, which one instruction sets.
pub const LOW_MEMORY_END: u32 = 1 << 20;

pub struct Core<'a> {
    pub asm: Asm<'a>,
    /// The units that may still be working.
    pub busy: u32,
    /// The units that may still be reading or writing L1, as far as the RISC-V knows.
    pub in_l1: u32,
    /// Whether a store to L1 may not have landed.
    pub stored: bool,
    /// The SFPU register that the last instruction takes two clocks to write.
    pending: Option<u32>,
    /// How many slow instructions have had to wait for that.
    pub stalls: usize,
}

impl<'a> Core<'a> {
    pub fn new(asm: Asm<'a>) -> Core<'a> {
        Core { asm, busy: SFPU, in_l1: 0, stored: false, pending: None, stalls: 0 }
    }

    pub fn in_register(&mut self, word: Word, spare: Reg) -> Reg {
        match word {
            Word::In(register) => register,
            Word::Known(0) => Reg::ZERO,
            Word::Known(value) => {
                self.asm.constant(spare, value);
                spare
            }
        }
    }

    /// A register and an offset that reach an address.
    pub fn addressed(&mut self, address: Word, spare: Reg) -> (Reg, i32) {
        let Word::Known(address) = address else { return (self.in_register(address, spare), 0) };
        let offset = (address as i32) << 20 >> 20;
        (self.in_register(Word::Known(address.wrapping_sub(offset as u32)), spare), offset)
    }

    /// May use T1.
    pub fn alu(&mut self, op: Alu, to: Reg, a: Reg, b: Word) {
        match b {
            Word::In(b) => self.asm.alu(op, to, a, b),
            Word::Known(0) if op == Alu::Add && to == a => {}
            Word::Known(value) => self.asm.alu_with(op, to, a, value, T1),
        }
    }

    /// Issues an instruction with a register added to its lowest field. Uses T0 and T1.
    pub fn push_with(&mut self, instruction: Tensix, added: Reg) {
        self.asm.alu_with(Alu::Add, T0, added, instruction.word(), T1);
        self.asm.store(T0, PUSH, 0);
    }

    /// Holds back the Tensix instructions after this until those units are idle.
    pub fn settle(&mut self, units: u32) {
        if self.busy & units != 0 {
            self.asm.tensix(STALLWAIT.with([BLOCK_ALL, self.busy & units]));
            self.busy &= !units;
        }
    }

    pub fn enter_sfpu(&mut self) {
        self.settle(UNPACKERS | PACKER | MATRIX);
        self.busy |= SFPU;
        self.pending = None;
    }

    pub fn sfpu(&mut self, instruction: Tensix) {
        self.enter_sfpu();
        self.asm.tensix(instruction);
    }

    /// An instruction whose result takes two clocks.
    pub fn slow(&mut self, instruction: Tensix, result: u32, reads: [u32; 3]) {
        self.stalls += usize::from(self.pending.is_some_and(|pending| reads.contains(&pending)));
        self.sfpu(instruction);
        self.pending = Some(result);
    }

    /// An instruction that the chip fails to hold back for a slow result in these registers.
    pub fn hasty(&mut self, instruction: Tensix, reads: &[u32]) {
        if self.pending.is_some_and(|pending| reads.contains(&pending)) {
            self.sfpu(SFPNOP.with([]));
        }
        self.sfpu(instruction);
    }

    pub fn is_pending(&self, register: u32) -> bool {
        self.pending == Some(register)
    }

    /// Holds the RISC-V until Tensix is done with L1.
    pub fn await_tensix(&mut self) {
        if self.in_l1 == 0 {
            return;
        }
        self.settle(self.in_l1);
        // A wait with no instruction behind it does not keep the thread from counting as idle.
        self.asm.tensix(NOP.with([]));
        self.asm.constant(T0, SYNC_PAGE);
        self.asm.store(Reg::ZERO, T0, THREAD_IDLE);
        self.load_and_use(T0, THREAD_IDLE);
        if self.in_l1 & PACKER != 0 {
            self.asm.fence();
        }
        self.in_l1 = 0;
    }

    pub fn await_packer(&mut self) {
        if self.in_l1 & PACKER != 0 {
            self.await_tensix();
        }
    }

    /// The RISC-V may fuse neighbouring Tensix words, which can corrupt them.
    pub fn stop_gathering(&mut self) {
        self.asm.constant(T0, GATHERING_OFF);
        self.asm.set_csr_bits(T0);
        self.asm.fence();
    }

    /// Later instructions wait for a load only if one uses its result.
    pub fn load_and_use(&mut self, base: Reg, offset: i32) {
        self.asm.load(T0, base, offset);
        self.asm.alu_with(Alu::And, T0, T0, 0, T1);
    }

    /// Makes sure that stores to L1 have landed. A store to the NoC or to Tensix could pass them otherwise.
    pub fn land_stores(&mut self) {
        if std::mem::take(&mut self.stored) {
            self.asm.store(Reg::ZERO, Reg::ZERO, ECHO);
            self.load_and_use(Reg::ZERO, ECHO);
        }
    }

    /// Brings the units into the state that every branch target assumes.
    pub fn join(&mut self) {
        self.await_tensix();
        self.settle(UNPACKERS | PACKER | MATRIX);
        self.busy = SFPU;
    }

    /// Spins, with T0, for as long as the condition holds between a word at the bottom of L1 and a register.
    pub fn spin_while(&mut self, address: i32, condition: Condition, other: Reg) {
        let top = self.asm.here();
        self.asm.fence();
        self.asm.load(T0, Reg::ZERO, address);
        self.asm.branch(condition, T0, other, top);
    }

    /// Has TRISC1 run a routine, and gives it a count.
    pub fn hand_off(&mut self, count: Word, routine: impl FnOnce(&mut Self)) {
        self.join();
        // TRISC1 must not start before this thread is done with the SFPU.
        self.in_l1 = SFPU;
        self.await_tensix();
        self.busy = SFPU;
        self.count_for_handoff(count, 1);
        self.hand_off_by(HANDOFF, routine);
    }

    /// Puts a multiple of a count into T1, as a handoff's word has it.
    pub fn count_for_handoff(&mut self, count: Word, factor: u32) {
        let count = self.in_register(count, T1);
        self.asm.alu_with(Alu::Mul, T1, count, factor << 21, T0);
    }

    /// Hands a routine, and the count in T1, to the thread that watches this word. Its code lies here, and TRISC0 jumps over it.
    pub fn hand_off_by(&mut self, word: i32, routine: impl FnOnce(&mut Self)) {
        let (after, state) = (self.asm.label(), (self.busy, self.in_l1));
        self.asm.load(T0, Reg::ZERO, word);
        self.asm.jump_and_link(T2, after);
        routine(self);
        self.asm.place(after);
        (self.busy, self.in_l1) = state;
        self.asm.alu(Alu::Or, T2, T2, T1);
        self.asm.alu_with(Alu::And, T0, T0, 1, T0);
        self.asm.alu_with(Alu::Xor, T0, T0, 1, T0);
        self.asm.alu(Alu::Or, T2, T2, T0);
        self.asm.store(T2, Reg::ZERO, word);
    }

    pub fn await_release(&mut self) {
        self.spin_while(abi::RELEASED as i32, Condition::NotEqual, BARRIERS);
        // What was broadcast before the release may be in the cache in its old state.
        self.asm.fence();
    }

    pub fn next_item(&mut self, to: Reg) {
        self.asm.load(T1, Reg::ZERO, ITEM_STRIDE);
        self.asm.load(T0, Reg::ZERO, ITEMS);
        self.asm.alu(Alu::Add, ITEM, ITEM, T1);
        self.asm.add(to, ITEM, 0);
        self.asm.when(Condition::AtLeast, ITEM, T0, |asm| asm.constant(to, u32::MAX));
    }

    /// Lets the leader go on with a broadcast.
    pub fn pump(&mut self) {
        self.asm.load(T0, Reg::ZERO, PUMP);
        self.asm.when(Condition::NotEqual, T0, Reg::ZERO, |asm| asm.jump_to(T2, T0));
    }

    /// Waits until a broadcast has got beyond this address.
    pub fn await_broadcast(&mut self, end: Reg) {
        let (top, done) = (self.asm.here(), self.asm.label());
        self.asm.fence();
        self.asm.load(T0, Reg::ZERO, READABLE);
        self.asm.branch(Condition::NotBelow, T0, end, done);
        self.pump();
        self.asm.jump(top);
        self.asm.place(done);
    }

    pub fn take_tile(&mut self, to: Reg, bytes: u32) {
        self.asm.alu_with(Alu::Add, TAKEN, TAKEN, bytes, T1);
        self.spin_while(FILLED, Condition::Below, TAKEN);
        self.asm.add(to, CURSOR, 0);
    }

    pub fn release_tile(&mut self, bytes: u32) {
        self.await_tensix();
        self.asm.store(TAKEN, Reg::ZERO, DRAINED);
        self.asm.alu_with(Alu::Add, CURSOR, CURSOR, bytes, T1);
        self.asm.load(T0, Reg::ZERO, RING_END);
        self.asm.when(Condition::NotBelow, CURSOR, T0, |asm| {
            asm.load(T0, Reg::ZERO, RING_BYTES);
            asm.alu(Alu::Sub, CURSOR, CURSOR, T0);
        });
    }
}
