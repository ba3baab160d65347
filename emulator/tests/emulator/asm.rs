//! Just enough of an assembler. T0 and T1 belong to its macros.

use vttc_runtime::chip::Tile;

#[derive(Clone, Copy)]
pub struct Reg(pub u32);

pub const ZERO: Reg = Reg(0);
pub const T0: Reg = Reg(5);
pub const T1: Reg = Reg(6);
pub const A: Reg = Reg(10);
pub const B: Reg = Reg(11);
pub const C: Reg = Reg(12);
pub const D: Reg = Reg(13);

pub const EQ: u32 = 0;
pub const NE: u32 = 1;
pub const LT: u32 = 4;

pub const NOC0: u32 = 0xFFB2_0000;
pub const NOC1: u32 = 0xFFB3_0000;
pub const ATOMIC_REPLIES: u32 = 0x200;
pub const ACKS: u32 = 0x204;
pub const READ_REPLIES: u32 = 0x208;
pub const OUTSTANDING: u32 = 0x240;
pub const CLOCK: u32 = 0xFFB1_21F0;

pub const SCALAR: u32 = 0x1;
pub const UNPACKERS: u32 = 0x6;
pub const PACKER: u32 = 0x8;
pub const MATRIX: u32 = 0x10;
pub const VECTOR: u32 = 0x800;

/// The values of a NoC request's registers, by offset.
#[derive(Clone, Copy)]
pub struct Request(pub [(u32, u32); 10]);

impl Request {
    fn new(control: u32, target: (u32, u32), back: (u32, u32), length: u32) -> Request {
        let [target_low, target_tile, back_low, back_tile] = [(0, target.1), (8, target.0), (12, back.1), (20, back.0)];
        Request([
            target_low,
            (4, 0),
            target_tile,
            back_low,
            (16, 0),
            back_tile,
            (24, 0),
            (28, control),
            (32, length),
            (40, 1),
        ])
    }

    pub fn read(from: Tile, address: u32, own: Tile, to: u32, length: u32) -> Request {
        Request::new(0x2090, (from.bits(), address), (own.bits(), to), length)
    }

    pub fn write(own: Tile, from: u32, to: Tile, address: u32, length: u32) -> Request {
        Request::new(0x2092, (own.bits(), from), (to.bits(), address), length)
    }

    pub fn multicast(own: Tile, from: u32, corners: [Tile; 2], address: u32, length: u32) -> Request {
        Request::new(0x81B2, (own.bits(), from), (corners[0].bits() << 12 | corners[1].bits(), address), length)
    }

    pub fn increment(own: Tile, reply: u32, to: Tile, address: u32) -> Request {
        Request::new(0x2091, (to.bits(), address), (own.bits(), reply), 0x107C)
    }

    pub fn set(own: Tile, to: Tile, register: u32, value: u32) -> Request {
        Request::new(0x209A, (to.bits(), register), (own.bits(), 0), 15).with(40, value)
    }

    pub fn with(mut self, offset: u32, value: u32) -> Request {
        self.0.iter_mut().filter(|register| register.0 == offset).for_each(|register| register.1 = value);
        self
    }

    pub fn id(self, id: u32) -> Request {
        self.with(24, id << 10)
    }
}

#[derive(Clone, Default)]
pub struct Asm(pub Vec<u32>);

impl Asm {
    pub fn word(&mut self, word: u32) -> &mut Asm {
        self.0.push(word);
        self
    }

    pub fn here(&self) -> usize {
        self.0.len()
    }

    pub fn immediate(&mut self, opcode: u32, function: u32, to: Reg, from: Reg, value: i32) -> &mut Asm {
        self.word((value as u32) << 20 | from.0 << 15 | function << 12 | to.0 << 7 | opcode)
    }

    pub fn registers(&mut self, group: u32, function: u32, to: Reg, a: Reg, b: Reg) -> &mut Asm {
        self.immediate(0x33, function, to, a, (group << 5 | b.0) as i32)
    }

    pub fn addi(&mut self, to: Reg, from: Reg, value: i32) -> &mut Asm {
        self.immediate(0x13, 0, to, from, value)
    }

    pub fn lw(&mut self, to: Reg, base: Reg, offset: u32) -> &mut Asm {
        self.immediate(0x03, 2, to, base, offset as i32)
    }

    pub fn sw(&mut self, from: Reg, base: Reg, offset: u32) -> &mut Asm {
        self.immediate(0x23, 2, Reg(offset & 31), base, (offset & !31 | from.0) as i32)
    }

    pub fn fence(&mut self) -> &mut Asm {
        self.word(0x0FF0_000F)
    }

    pub fn li(&mut self, to: Reg, value: u32) -> &mut Asm {
        match (value.wrapping_add(0x800) & !0xFFF, value as i32) {
            (0, low) => self.addi(to, ZERO, low),
            (high, _) if high == value => self.word(high | to.0 << 7 | 0x37),
            (high, low) => self.word(high | to.0 << 7 | 0x37).addi(to, to, low),
        }
    }

    pub fn load(&mut self, to: Reg, address: u32) -> &mut Asm {
        self.li(T0, address).lw(to, T0, 0)
    }

    pub fn store(&mut self, address: u32, from: Reg) -> &mut Asm {
        self.li(T0, address).sw(from, T0, 0)
    }

    pub fn set(&mut self, address: u32, value: u32) -> &mut Asm {
        self.li(T1, value).store(address, T1)
    }

    /// Loads a word and uses it.
    pub fn load_back(&mut self, address: u32) -> &mut Asm {
        self.load(T1, address).addi(T1, T1, 0)
    }

    pub fn branch(&mut self, condition: u32, a: Reg, b: Reg, target: usize) -> &mut Asm {
        let offset = 4 * (target as i32 - self.here() as i32);
        assert!((-4096..4096).contains(&offset));
        let offset = offset as u32;
        let high = (offset >> 12 & 1) << 11 | (offset >> 5 & 63) << 5;
        self.immediate(0x63, condition, Reg(offset & 30 | offset >> 11 & 1), a, (high | b.0) as i32)
    }

    pub fn repeat(&mut self, counter: Reg, times: u32, body: impl FnOnce(&mut Asm)) -> &mut Asm {
        let top = self.li(counter, times).here();
        body(self);
        self.addi(counter, counter, -1).branch(NE, counter, ZERO, top)
    }

    /// Spins while the word compares so with the register.
    pub fn poll(&mut self, address: u32, condition: u32, other: Reg) -> &mut Asm {
        let top = self.li(T0, address).here();
        if address >> 31 == 0 {
            self.fence();
        }
        self.lw(T1, T0, 0).branch(condition, T1, other, top)
    }

    /// Fills in an initiator, sends, and waits until the initiator is free.
    pub fn send(&mut self, initiator: u32, request: Request) -> &mut Asm {
        self.resend(initiator, &request.0)
    }

    /// Fills in an initiator without sending.
    pub fn prepare(&mut self, initiator: u32, request: Request) -> &mut Asm {
        request.0.into_iter().fold(self.li(T0, initiator), |asm, (offset, value)| asm.li(T1, value).sw(T1, T0, offset))
    }

    pub fn resend(&mut self, initiator: u32, changes: &[(u32, u32)]) -> &mut Asm {
        self.li(T0, initiator);
        for &(offset, value) in changes.iter().chain(&[(0x40, 1)]) {
            self.li(T1, value).sw(T1, T0, offset);
        }
        let top = self.here();
        self.lw(T1, T0, 0x40).branch(NE, T1, ZERO, top)
    }

    /// Sends, and waits for that many replies on a counter.
    pub fn complete(&mut self, noc: u32, request: Request, counter: u32, replies: i32) -> &mut Asm {
        self.load(D, noc + counter).addi(D, D, replies).send(noc, request).poll(noc + counter, NE, D)
    }

    pub fn tensix(&mut self, opcode: u32, fields: u32) -> &mut Asm {
        self.word((opcode << 24 | fields).rotate_left(2))
    }

    pub fn stall(&mut self, units: u32) -> &mut Asm {
        self.tensix(0xA2, 0x1FF << 15 | units)
    }

    pub fn setting(&mut self, register: u32, value: u32) -> &mut Asm {
        self.tensix(0xB2, register << 16 | value)
    }

    pub fn configure(&mut self, register: u32, value: u32) -> &mut Asm {
        self.tensix(0x45, (value & 0xFFFF) << 8).tensix(0x45, value >> 16 << 8 | 1);
        self.stall(SCALAR).tensix(0xB0, register).tensix(0x02, 0)
    }

    pub fn configure_all(&mut self, values: &[(u32, u32)]) -> &mut Asm {
        values.iter().fold(self, |asm, &(register, value)| asm.configure(register, value))
    }

    pub fn sync(&mut self) -> &mut Asm {
        self.li(T0, 0xFFE8_0004).sw(ZERO, T0, 0).lw(T1, T0, 0).addi(T1, T1, 0)
    }

    /// Sets all that the other macros rely on.
    pub fn prepare_tensix(&mut self) -> &mut Asm {
        self.li(T1, 1 << 18).immediate(0x73, 2, ZERO, T1, 0x7C0).set(0xFFB1_2240, 0).tensix(0x8A, 0x300A);
        for register in [0, 1, 3, 7, 12, 28, 41] {
            self.setting(register, 0);
        }
        self.setting(2, 1).setting(37, 4).tensix(0x37, 15).tensix(0x51, 7 << 21 | 15).tensix(0x54, 7 << 21 | 15);
        self.configure_all(&[0, 2, 17, 20, 68, 71, 92].map(|register| (register, 0)));
        self.configure_all(&[
            (1, 0x60AA_0000),
            (18, 1),
            (24, 0xFFFF),
            (28, 0x100),
            (50, 254),
            (112, 0x15),
            (120, 0x25),
            (121, 1),
        ])
    }

    /// How many values the units move at a time: 1 and 2 are the unpackers, and 4 the packer.
    pub fn count(&mut self, units: u32, values: u32) -> &mut Asm {
        self.tensix(0x5E, units << 21 | (values - 1) << 10)
    }

    pub fn aim_at_dst(&mut self, address: u32, first_row: u32, words: u32) -> &mut Asm {
        self.configure_all(&[(64, 0x18), (72, 0x28), (73, 0x11), (76, address / 16 - 1), (84, 64 + 16 * first_row)]);
        self.setting(5, 0).count(1, words)
    }

    pub fn aim_at_sources(&mut self, format: u32, a: u32, b: u32) -> &mut Asm {
        self.configure_all(&[(64, 0x10 | format), (72, 0x20 | format), (73, 0x101), (84, 64)]);
        self.configure_all(&[(76, a / 16 - 1), (124, b / 16 - 1)]).setting(5, 4).count(3, 1024)
    }

    pub fn unpack(&mut self, unpacker: u32, hands_over: bool) -> &mut Asm {
        self.tensix(0x42, unpacker << 23 | u32::from(hands_over) << 6 | 0x81)
    }

    /// Format 8 is raw words, and 5 is bf16.
    pub fn aim_packer(&mut self, format: u32, first_row: u32, address: u32) -> &mut Asm {
        self.configure_all(&[(1, 0x60AA_0000 | format << 25), (70, (format * 0x110) | 1), (69, address / 16 - 1)]);
        self.configure_all(&[(12, if format == 5 { 32 << 16 } else { 64 << 16 }), (180, first_row)]);
        self.count(4, 16).tensix(0x51, 4 << 21 | 2)
    }

    pub fn pack(&mut self, rows: u32) -> &mut Asm {
        (1..=rows / 4).fold(self, |asm, block| asm.tensix(0x41, u32::from(block == rows / 4)))
    }

    pub fn vector_load(&mut self, register: u32, address: u32) -> &mut Asm {
        self.tensix(0x70, register << 20 | 4 << 16 | address)
    }

    pub fn vector_store(&mut self, register: u32, address: u32) -> &mut Asm {
        self.tensix(0x72, register << 20 | 4 << 16 | address)
    }

    pub fn mad(&mut self, d: u32, a: u32, b: u32, c: u32) -> &mut Asm {
        self.tensix(0x84, a << 16 | b << 12 | c << 8 | d << 4)
    }
}
