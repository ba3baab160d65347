//! Random programs must leave the same bytes as on ttsim 1.10.0.
//!
//! Each test holds a checksum of ttsim's bytes, so it still judges the emulator where ttsim is not installed.

use vttc_emulator::{Options, RiscV};
use vttc_runtime::chip::{open_simulator, simulator_path};

use crate::asm::*;
use crate::rig::{DATA, Rig, tile};

const OUTPUT: u32 = DATA + 0x4_0000;

struct Random(u64);

impl Random {
    fn word(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 32) as u32
    }

    fn below(&mut self, limit: u32) -> u32 {
        ((u64::from(self.word()) * u64::from(limit)) >> 32) as u32
    }

    fn pick(&mut self, values: &[u32]) -> u32 {
        values[self.below(values.len() as u32) as usize]
    }

    /// Mostly close to one another and short, so that sums cancel and tie; sometimes extreme.
    fn float(&mut self) -> u32 {
        let (any, near) = (self.below(256), 120 + self.below(14));
        let exponent = self.pick(&[0, 1, 64, 254, 255, any, any, near, near, near, near, near, near, 127, 127, 128]);
        self.word() & (1 << 31 | 0x7F_FFFF & u32::MAX << self.pick(&[0, 0, 0, 8, 12, 16, 20, 23])) | exponent << 23
    }
}

fn compare(program: &Asm, input: &[u32], output_words: usize, checksum: u32) {
    let run = |mut rig: Rig| {
        rig.load(tile(2, 3), RiscV::Trisc0, program);
        rig.write(tile(2, 3), DATA, input);
        rig.run().unwrap();
        rig.read(tile(2, 3), OUTPUT, output_words)
    };
    let emulated = run(Rig::emulated(Options::default()));
    if simulator_path().is_some() {
        let simulated = run(Rig::new(open_simulator(8).unwrap()));
        for (index, (ours, theirs)) in emulated.iter().zip(simulated).enumerate() {
            assert_eq!(*ours, theirs, "word {index}: {ours:#010x} here, {theirs:#010x} on ttsim");
        }
    } else {
        vttc_testkit::not_run_on("ttsim");
    }
    let sum = emulated.iter().fold(0u32, |sum, word| (sum ^ word).wrapping_mul(0x0100_0193).rotate_left(13));
    assert_eq!(sum, checksum);
}

#[test]
fn integer_instructions() {
    let (mut random, mut asm) = (Random(1), Asm::default());
    let groups =
        [(0, 0..8), (1, 0..8), (5, 4..8), (0x10, 2..3), (0x10, 4..5), (0x10, 6..7), (0x20, 0..1), (0x20, 4..8)];
    let mut with_registers: Vec<_> =
        groups.into_iter().flat_map(|(group, all)| all.map(move |one| (group, one))).collect();
    with_registers.extend([(0x30, 1), (0x30, 5)]);
    let unary = [(1, 0x600), (1, 0x601), (1, 0x602), (1, 0x604), (1, 0x605), (5, 0x287), (5, 0x698)];
    let keep = |asm: &mut Asm| {
        asm.sw(C, D, 0).addi(D, D, 4);
    };
    asm.li(D, OUTPUT).li(Reg(14), DATA).repeat(Reg(15), 200, |asm| {
        asm.lw(A, Reg(14), 0).lw(B, Reg(14), 4);
        with_registers.iter().for_each(|&(group, function)| keep(asm.registers(group, function, C, A, B)));
        keep(asm.registers(4, 4, C, A, ZERO));
        let shifts = [(1, 7), (5, 9), (5, 0x40B), (5, 0x60D)];
        for (function, value) in
            [0, 2, 3, 4, 6, 7].map(|function| (function, -77)).into_iter().chain(shifts).chain(unary)
        {
            keep(asm.immediate(0x13, function, C, A, value));
        }
        for (function, offset) in [(0, 3), (1, 2), (4, 1), (5, 6)] {
            keep(asm.immediate(0x03, function, C, Reg(14), offset));
        }
        for condition in [0, 1, 4, 5, 6, 7] {
            let after = asm.li(C, 1).here() + 2;
            keep(asm.branch(condition, A, B, after).li(C, 2));
        }
        asm.addi(Reg(14), Reg(14), 4);
    });
    let mut value = || {
        let any = random.word();
        random.pick(&[0, 1, u32::MAX, 1 << 31, any & 0xFF00_00FF, any, any, any])
    };
    compare(&asm, &Vec::from_iter((0..201).map(|_| value())), 200 * 58, 2_543_838_601);
}

/// A random SFPU instruction, and its fields.
fn vector_instruction(random: &mut Random) -> (u32, u32) {
    let (d, c, b, a) = (random.below(8) << 4, random.below(15) << 8, random.below(15) << 12, random.below(8) << 16);
    let (small, half) = ((random.below(80).wrapping_sub(40) & 0xFFF) << 12, random.float() >> 16);
    match random.below(26) {
        0 => (0x71, d << 16 | random.pick(&[0, 1, 2, 4, 8, 10]) << 16 | half),
        1 | 2 => (random.pick(&[0x74, 0x75]), half << 8 | d),
        3 => (0x76, small | c | d | random.below(2)),
        4 => (0x79, small | c | d | random.pick(&[4, 5, 6])),
        5 => (0x7A, small | c | d | random.pick(&[1, 3, 5, 7])),
        6 => (0x7A, c | d | random.pick(&[0, 2])),
        7 => (0x7C, c | d | random.below(3)),
        8 => (random.pick(&[0x7E, 0x7F, 0x80, 0x8D, 0x89]), c | d),
        9 => (random.pick(&[0x7E, 0x7F]), b | c | d | 1),
        10 => (0x89, random.below(2) << 12 | c | d | 1),
        11 => (0x90, c | d | random.pick(&[0, 3])),
        12 => (0x92, c | d | random.pick(&[0, 1, 9])),
        13 => (0x94, c | d | random.pick(&[3, 4])),
        14 => (0x8C, 0),
        15 => (random.pick(&[0x96, 0x97]), c | d | 8),
        16 => (0x98, a | b | 9 << 8 | d | random.below(2)),
        _ => (0x84, a | b | c | d | random.below(4)),
    }
}

#[test]
fn vector_instructions() {
    let (mut random, mut asm) = (Random(2), Asm::default());
    asm.prepare_tensix().tensix(0x71, 0x3FC0).tensix(0x91, 12 << 4).setting(29, 2);
    for round in 0..16 {
        asm.aim_at_dst(DATA + 4096 * round, 0, 1024).unpack(0, false).stall(UNPACKERS);
        for batch in 0..28 {
            (0..8).fold(&mut asm, |asm, register| asm.vector_load(register, 2 * random.below(32)));
            for _ in 0..6 {
                let (opcode, fields) = vector_instruction(&mut random);
                asm.tensix(opcode, fields);
            }
            asm.tensix(0x37, 4);
            for register in 0..8 {
                asm.tensix(0x72, register << 20 | random.pick(&[3, 4]) << 16 | 1 << 13 | (64 + 16 * batch));
            }
            asm.tensix(0x37, 4);
        }
        let format = if round % 4 == 3 { 5 } else { 8 };
        asm.stall(VECTOR).aim_packer(format, 64, OUTPUT + 448 * 64 * round).pack(448).stall(PACKER).sync();
    }
    compare(&asm, &Vec::from_iter((0..16 * 1024).map(|_| random.float())), 16 * 448 * 16, 1_805_370_224);
}

#[test]
fn matrix_instructions() {
    let (mut random, mut asm) = (Random(3), Asm::default());
    let mut input: Vec<u32> = (0..1024).map(|_| random.float()).collect();
    asm.prepare_tensix().configure(59, 32).setting(13, 16 | 8 << 8).setting(29, 0).setting(14, 0).setting(30, 1 << 13);
    for round in 0..48 {
        let (address, format) = (DATA + 4 * input.len() as u32, random.pick(&[5, 6, 7, 7, 15]));
        let (exponent, spread) = (random.pick(&[254, 254, 127, 3]), random.pick(&[1, 4, 16, 256]));
        let base = if exponent == 254 { 0 } else { 120 };
        input.extend((0..512).map(|_| random.float() >> 16 | random.float() & 0xFFFF_0000));
        for _ in 0..64 {
            let empty = random.below(4) == 0;
            let mut value =
                || if empty { 0 } else { random.word() & 0x807F | ((base + random.below(spread)) % 256) << 7 };
            input.extend((0..8).map(|_| value() | value() << 16));
        }
        asm.aim_at_dst(DATA, 0, 1024).unpack(0, false).stall(UNPACKERS);
        asm.tensix(0x10, 0b0110 << 17 | random.below(4)).vector_store(10, 2 * random.below(32)).stall(VECTOR);
        asm.aim_at_sources(format, address, address + 2048).configure(50, exponent).unpack(0, true).unpack(1, false);
        // One row of SrcB again, placed by the Z counter, which then steps on.
        asm.count(2, 16).tensix(0x50, 2 << 21 | 6 << 18 | random.below(60)).tensix(0x42, 1 << 23 | 3 << 19 | 0x81);
        asm.unpack(1, true).tensix(0x54, 2 << 21 | 15).tensix(0x37, 15);
        for step in 0..12 {
            let (mode, release) = (random.pick(&[0, 1, 1, 1, 2]), if step == 11 { 3 << 22 } else { 0 });
            match random.below(2) {
                0 => asm.tensix(0x26, release | mode << 14 | (8 * random.below(8))),
                _ => asm.tensix(0x34, release | 1 << 19 | mode << 15 | (4 * random.below(16))),
            };
        }
        asm.stall(MATRIX).aim_packer(8, 0, OUTPUT + 4096 * round).pack(64).stall(PACKER).sync();
    }
    compare(&asm, &input, 48 * 1024, 2_819_829_886);
}

/// Packs random rows, each with an exponent of its own, and multiplies by them.
#[test]
fn rows_of_bfp8() {
    let (mut random, mut asm) = (Random(4), Asm::default());
    let near_one = |random: &mut Random| random.word() & 0x807F_FFFF | (120 + random.below(8)) << 23;
    let mut input: Vec<u32> =
        (0..512).map(|_| near_one(&mut random) >> 16 | near_one(&mut random) & 0xFFFF_0000).collect();
    asm.prepare_tensix().setting(13, 8 << 8).setting(29, 0);
    for round in 0..16 {
        let (address, packed) = (DATA + 4 * input.len() as u32, OUTPUT + 8192 * round);
        input.extend((0..1024).map(|_| if round % 2 == 0 { random.float() } else { near_one(&mut random) }));
        asm.aim_at_dst(address, 0, 1024).unpack(0, false).stall(UNPACKERS);
        asm.aim_packer(6, 0, packed).configure_all(&[(12, 16 << 16), (68, 4 << 16)]).pack(64).stall(PACKER);
        asm.configure_all(&[(68, 0), (112, 1024 << 16 | 0x16), (113, 0x1_0001), (120, 0x26)]);
        asm.aim_at_sources(5, DATA, packed).unpack(0, true).unpack(1, true).tensix(0x37, 15);
        for octet in 0..8 {
            asm.tensix(0x26, if octet == 7 { 3 << 22 } else { 0 } | 1 << 14 | (8 * octet));
        }
        asm.stall(MATRIX).aim_packer(8, 0, packed + 4096).pack(64).stall(PACKER).sync();
    }
    compare(&asm, &input, 16 * 2048, 3_542_696_127);
}

/// As a fold does, it adds products of very different sizes to the same rows.
#[test]
fn elementwise_products() {
    let (mut random, mut asm, mut input) = (Random(6), Asm::default(), Vec::new());
    asm.prepare_tensix().setting(13, 8 | 8 << 8).setting(29, 0).setting(14, 0).setting(30, 0);
    for round in 0..16 {
        let (address, spread) = (DATA + 4 * input.len() as u32, random.pick(&[1, 8, 28]));
        let mut value = || random.word() & 0x807F | (110 + random.below(spread)) << 7;
        input.extend((0..1024).map(|_| value() | value() << 16));
        (0..4).for_each(|rows| _ = asm.tensix(0x10, 0b0110 << 17 | rows));
        asm.aim_at_sources(5, address, address + 2048);
        asm.unpack(0, true).unpack(1, true).tensix(0x37, 15);
        for step in 0..40 {
            let (release, broadcast) = (if step == 39 { 3 << 22 } else { 0 }, random.pick(&[0, 2 << 19]));
            asm.tensix(0x27, release | broadcast | random.pick(&[1, 2]) << 14 | (step % 8 * 8));
        }
        asm.stall(MATRIX).aim_packer(8, 0, OUTPUT + 4096 * round).pack(64).stall(PACKER).sync();
    }
    compare(&asm, &input, 16 * 1024, 831_005_484);
}

/// Packs weights as f16 and values as bytes, multiplies them as integers, and adds a row at a time to what L1 has.
#[test]
fn integer_products_and_their_formats() {
    let (mut random, mut asm) = (Random(5), Asm::default());
    let mut input = Vec::new();
    asm.prepare_tensix().setting(3, 1).setting(13, 16 | 8 << 8).setting(29, 1 << 13).setting(38, 3);
    for round in 0..12 {
        let (address, weights) = (DATA + 4 * input.len() as u32, OUTPUT + 16384 * round);
        let [values, sums, floats] = [2048, 4096, 8192].map(|offset| weights + offset);
        input.extend((0..1024).map(|_| if round % 3 == 0 { random.float() } else { 0x4480_0000 | random.word() >> 9 }));
        input.extend((0..1024).map(|_| random.word() & 0x8000_00FF));
        asm.aim_at_dst(address, 0, 1024).unpack(0, false).stall(UNPACKERS);
        asm.aim_at_dst(address + 4096, 64, 1024).unpack(0, false).stall(UNPACKERS);
        asm.aim_packer(1, 0, weights).configure_all(&[(12, 32 << 16), (18, 9)]).pack(64).stall(PACKER).configure(18, 1);
        asm.aim_packer(14, 64, values).configure(12, 16 << 16).pack(64).stall(PACKER);

        // The numbers of the first 64 rows, with their exponents changed, are added to themselves in another order.
        for (opcode, fields) in
            [(0x70, 4 << 16), (0x70, 1 << 20 | 4 << 16 | 2), (0x82, 1 << 8 | 2), (0x82, 9 << 12 | 0x11)]
        {
            asm.tensix(opcode, fields);
        }
        asm.vector_store(0, 4).vector_store(1, 6).stall(VECTOR).aim_packer(0, 0, floats).pack(64).stall(PACKER);
        asm.aim_packer(0, 0, floats).configure_all(&[(70, 5), (71, 1 << 19)]);
        (0..20).fold(&mut asm, |asm, row| asm.tensix(0x41, 1 << 15 | 1 << 8 | u32::from(row == 19)));
        asm.stall(PACKER).configure_all(&[(71, 0), (1, 0xE1DC_0000), (112, 0x11), (120, 0x21)]);

        asm.aim_at_sources(14, values, weights).configure(72, 0x2E | (round & 1) << 8);
        asm.unpack(0, true).unpack(1, true).tensix(0x37, 15);
        for step in 0..21 {
            let release = if step == 20 { 3 << 22 } else { 0 };
            asm.tensix(0x26, release | 1 << 14 | (64 + 8 * random.below(8)));
        }
        asm.stall(MATRIX).aim_packer(8, 64, sums).pack(64).stall(PACKER).sync();
    }
    compare(&asm, &input, 12 * 4096, 3_482_843_604);
}
