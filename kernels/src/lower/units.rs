//! The configuration of the unpackers and the packer, and copying between L1 and Dst with them.
//!
//! Register numbers and fields are from ttsim's `data/bh/tensix_regs.json`. There are two sets of configuration:
//! `WORDS`, in force between steps, moves words unchanged; `NUMBERS` feeds the matrix unit and packs bf16.

use super::Word;
use super::core::{Core, MATRIX, ONES, PACKER, PUSH, SCALAR_UNIT, SFPU, T0, T1, UNPACKERS};
use crate::asm::tensix::*;
use crate::asm::{Alu, Condition, Reg};

pub const NUMBERS: u32 = 0;
pub const WORDS: u32 = 1;

/// Thread registers.
pub const CONFIGURATION_SET: u32 = 0;
pub const SRC_A_FROM_ADDRESS: u32 = 5;

/// Configuration registers.
pub const A_DESCRIPTOR: u32 = 64;
pub const A_FORMAT: u32 = 72;
pub const A_ADDRESS: u32 = 76;
const A_DESTINATION: u32 = 84;
pub const B_ADDRESS: u32 = 124;
const PACK_ADDRESS: u32 = 69;
const PACK_ROW: u32 = 180;

/// Whose address counters an instruction sets.
pub const UNPACKER_A: u32 = 1;
pub const UNPACKER_B: u32 = 2;
const THE_PACKER: u32 = 4;

/// The ways in which a matrix instruction can step through SrcA and SrcB.
pub const NEXT_FACE: u32 = 1;
pub const NEXT_FACE_AND_SLICE: u32 = 2;
pub const NEXT_SLICE: u32 = 3;

const BF16: u32 = 5;
pub const BFP4: u32 = 7;
const INT32: u32 = 8;
pub const BFP2: u32 = 15;
pub const UNCOMPRESSED: u32 = 0x10;
pub const FULL_SPEED: u32 = 0x20;

/// The scalar unit's registers that carry values to the configuration. Their upper halves stay zero.
const CARRIERS: u32 = 4;

/// Every register that we rely on, in both sets unless the values differ. A card keeps what the last program left.
#[rustfmt::skip]
const CONFIGURATION: [(u32, [u32; 2]); 33] = [
    (0, [0; 2]),
    // bf16 sources, f32 in Dst, and the format that the packer starts from.
    (1, [0x60AA_0000 | BF16 << 25, 0x60AA_0000 | INT32 << 25]),
    (2, [0; 2]),
    // The packer: 64 bytes to a row, 32-bit reads, no edge masks, no conversions but the named one.
    (12, [32 << 16, 64 << 16]), (13, [0; 2]), (14, [0; 2]), (15, [0; 2]), (17, [0; 2]), (18, [1; 2]),
    (20, [0; 2]), (21, [0; 2]), (24, [0xFFFF; 2]), (28, [1 << 8; 2]), (68, [0; 2]),
    (70, [BF16 << 8 | BF16 << 4 | 1, INT32 << 8 | INT32 << 4 | 1]), (71, [0; 2]),
    // Unpacker A: a forced exponent of 254 for planes, or words straight to Dst.
    (50, [254, 0]), (56, [0; 2]), (57, [0, 4096]), (59, [0; 2]),
    (A_DESCRIPTOR, [UNCOMPRESSED | BFP4, UNCOMPRESSED | INT32]), (65, [0x1_0001; 2]),
    (A_FORMAT, [FULL_SPEED | BFP4, FULL_SPEED | INT32]), (73, [0x101, 0x11]),
    (A_DESTINATION, [64; 2]), (86, [1024; 2]), (92, [0; 2]),
    // Unpacker B: 1024 bf16 at a time.
    (112, [1024 << 16 | UNCOMPRESSED | BF16; 2]), (113, [0x1_0001; 2]), (119, [0; 2]),
    (120, [FULL_SPEED | BF16; 2]), (121, [1; 2]),
    (220, [0; 2]),
];

/// A value for a configuration register.
#[derive(Clone, Copy)]
pub enum Setting {
    Value(u32),
    /// An L1 address and a distance from it.
    Address(Word, u32),
}

impl Core<'_> {
    pub fn set_thread(&mut self, register: u32, value: u32) {
        self.asm.tensix(SETC16.with([register, value]));
    }

    /// Writes configuration registers once `units` are idle.
    pub fn configure(&mut self, units: u32, settings: &[(u32, Setting)]) {
        assert!(settings.len() <= CARRIERS as usize, "too many settings at once");
        for (gpr, (_, setting)) in (0..CARRIERS).zip(settings) {
            let carry = |value: u32| SETDMAREG.with([2 * gpr, value]);
            match *setting {
                Setting::Value(value) => self.asm.tensix(carry(value)),
                Setting::Address(Word::Known(base), offset) => self.asm.tensix(carry((base + offset) / 16 - 1)),
                Setting::Address(Word::In(base), offset) => {
                    self.asm.alu_with(Alu::Sll, T0, base, 4, T1);
                    self.asm.alu_with(Alu::Add, T0, T0, carry(offset / 16).word() - (1 << 8), T1);
                    self.asm.store(T0, PUSH, 0);
                }
            }
        }
        self.busy |= SCALAR_UNIT;
        self.settle(units | SCALAR_UNIT);
        for (gpr, (register, _)) in (0..CARRIERS).zip(settings) {
            self.asm.tensix(WRCFG.with([*register, gpr]));
        }
        self.asm.tensix(NOP.with([]));
    }

    pub fn fetch(&mut self, first_row: u32, rows: u32, address: Word) {
        self.land_stores();
        // Unpacker A counts its rows from -4.
        let settings =
            [(A_ADDRESS, Setting::Address(address, 0)), (A_DESTINATION, Setting::Value(64 + 16 * first_row))];
        self.configure(UNPACKERS | PACKER | MATRIX | SFPU, &settings);
        let step = u32::from(rows > 64);
        for done in (0..rows).step_by(64) {
            if done == 0 || rows - done < 64 {
                self.asm.tensix(SETADCXX.with([UNPACKER_A, 16 * (rows - done).min(64) - 1]));
            }
            self.asm.tensix(UNPACR.with([0, step, step, 1, 0, 1]));
        }
        if step == 1 {
            self.asm.tensix(SETADCZW.with([UNPACKER_A, 0, 15]));
        }
        self.busy |= UNPACKERS;
        self.in_l1 |= UNPACKERS;
    }

    pub fn flush(&mut self, first_row: u32, rows: u32, address: Word, bf16: bool) {
        self.land_stores();
        if bf16 {
            self.settle(UNPACKERS | PACKER);
            self.set_thread(CONFIGURATION_SET, NUMBERS);
        }
        let settings = [(PACK_ADDRESS, Setting::Address(address, 0)), (PACK_ROW, Setting::Value(first_row))];
        self.configure(UNPACKERS | PACKER | MATRIX | SFPU, &settings);
        for done in (4..=rows).step_by(4) {
            self.asm.tensix(PACR.with([u32::from(done == rows)]));
        }
        self.asm.tensix(SETADCXY.with([THE_PACKER, 2]));
        self.busy |= PACKER;
        self.in_l1 |= PACKER;
        if bf16 {
            self.settle(PACKER);
            self.set_thread(CONFIGURATION_SET, WORDS);
        }
    }

    /// Puts Tensix into the state that every routine assumes.
    pub fn prepare_tensix(&mut self) {
        // Fusing neighbouring Tensix words can corrupt them, and gating Dst's clock is off in Tenstorrent's firmware.
        self.asm.constant(T0, 1 << 18);
        self.asm.set_csr_bits(T0);
        self.asm.fence();
        self.asm.constant(T0, 0xFFB1_2240);
        self.asm.store(Reg::ZERO, T0, 0);
        self.asm.constant(PUSH, 0xFFE4_0000);

        let steps = [0, 16, 16 | 8 << 8, 8 << 8];
        let modes = (0..4).flat_map(|mode| [(12 + mode, steps[mode as usize]), (28 + mode, 0), (47 + mode, 0)]);
        // SrcA counts as bf16 whatever it was unpacked from, and the packer steps four rows at a time.
        for (register, value) in
            [(1, 0), (2, 1), (3, 0), (SRC_A_FROM_ADDRESS, 0), (7, 0), (37, 4), (41, 0)].into_iter().chain(modes)
        {
            self.set_thread(register, value);
        }
        for set in [NUMBERS, WORDS] {
            self.set_thread(CONFIGURATION_SET, set);
            for (register, values) in CONFIGURATION {
                self.asm.tensix(SETDMAREG.with([1, values[set as usize] >> 16]));
                self.configure(0, &[(register, Setting::Value(values[set as usize] & 0xFFFF))]);
            }
        }
        for gpr in 0..CARRIERS {
            self.asm.tensix(SETDMAREG.with([2 * gpr + 1, 0]));
        }
        let everyone = UNPACKER_A | UNPACKER_B | THE_PACKER;
        self.asm.tensix(SETADCXY.with([everyone, 15]));
        self.asm.tensix(SETADCZW.with([everyone, 0, 15]));
        self.asm.tensix(SETADCXX.with([UNPACKER_B, 1023]));
        self.asm.tensix(SETADCXX.with([THE_PACKER, 15]));
        self.asm.tensix(SETRWC.with([15]));
        self.sfpu(SFPENCC.with([3, 10]));
        self.sfpu(SFPCONFIG.with([15, 1]));

        self.asm.constant(T0, ONES);
        self.asm.constant(T1, 0x1111_1111);
        self.asm.constant(super::core::T2, ONES + 512);
        let top = self.asm.here();
        self.asm.store(T1, T0, 0);
        self.asm.add(T0, T0, 4);
        self.asm.branch(Condition::NotEqual, T0, super::core::T2, top);
        self.stored = true;
        // The SFPU may not touch a row of Dst that is marked as undefined, so fill every row with something.
        for first_row in (0..512).step_by(8) {
            self.fetch(first_row, 8, Word::Known(ONES));
        }
        self.join();
    }
}
