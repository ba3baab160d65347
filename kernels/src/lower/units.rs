//! The configuration of the unpackers and the packer, and copying between L1 and Dst with them.
//!
//! Register numbers and fields are from ttsim's `data/bh/tensix_regs.json`. There are two sets of configuration:
//! `WORDS`, in force between steps, moves words unchanged; `NUMBERS` feeds the matrix unit and packs bf16.

use vttc_plan::activations::{Activations, RUN_ROWS};
use vttc_plan::lane::Packing;

use super::Word;
use super::core::{Core, EIGHTS, MATRIX, ONES, PACKER, PUSH, SCALAR_UNIT, SFPU, T0, T1, T2, UNPACKERS};
use crate::asm::tensix::*;
use crate::asm::{Alu, Condition, Reg};

pub const NUMBERS: u32 = 0;
pub const WORDS: u32 = 1;

/// Thread registers.
pub const CONFIGURATION_SET: u32 = 0;
pub const DST_OFFSET: u32 = 1;
const SRC_A_FROM_ADDRESS: u32 = 5;

/// Configuration registers.
const A_DESCRIPTOR: u32 = 64;
const A_FORMAT: u32 = 72;
pub const A_ADDRESS: u32 = 76;
pub const A_DESTINATION: u32 = 84;
const B_DESCRIPTOR: u32 = 112;
const B_DEPTH: u32 = 113;
const B_FORMAT: u32 = 120;
pub const B_ADDRESS: u32 = 124;
const PACK_ADDRESS: u32 = 69;
const PACK_ROW: u32 = 180;

/// Whose address counters an instruction sets.
pub const UNPACKER_A: u32 = 1;
pub const UNPACKER_B: u32 = 2;
const THE_PACKER: u32 = 4;
/// Two of an address's counters.
const Y: u32 = 1;
pub const Z: u32 = 2;

/// Which banks a matrix instruction gives back.
pub const RELEASE_A: u32 = 1;
pub const RELEASE_B: u32 = 2;

/// The ways in which a matrix instruction can step through SrcA and SrcB.
pub const NEXT_FACE: u32 = 1;
pub const NEXT_FACE_AND_SLICE: u32 = 2;
pub const NEXT_SLICE: u32 = 3;

pub const BF16: u32 = 5;
const BFP8: u32 = 6;
pub const BFP4: u32 = 7;
const INT32: u32 = 8;
pub const BFP2: u32 = 15;
const UNCOMPRESSED: u32 = 0x10;
const FULL_SPEED: u32 = 0x20;

/// The scalar unit's registers that carry values to the configuration. Their upper halves are zero between uses.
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
    // Unpacker A: a forced exponent of 254 for planes, or words straight to Dst, where Y counts rows.
    (50, [254, 0]), (56, [0, 64 << 16]), (57, [0, 4096]),
    (A_DESCRIPTOR, [UNCOMPRESSED | BFP4, UNCOMPRESSED | INT32]), (65, [0x1_0001; 2]),
    (A_FORMAT, [FULL_SPEED | BFP4, FULL_SPEED | INT32]), (73, [0x101, 0x11]),
    (A_DESTINATION, [64; 2]), (86, [1024; 2]), (92, [0; 2]),
    // Unpacker B: 1024 bf16 at a time. For BFP8, the output's Z counts runs.
    (B_DESCRIPTOR, [1024 << 16 | UNCOMPRESSED | BF16; 2]), (B_DEPTH, [0x1_0001; 2]), (119, [0; 2]),
    (B_FORMAT, [FULL_SPEED | BF16; 2]), (121, [1; 2]), (59, [16 * RUN_ROWS; 2]),
    (220, [0; 2]),
];

/// A value for a configuration register.
#[derive(Clone, Copy)]
pub enum Setting {
    Value(u32),
    /// An L1 address and a distance from it.
    Address(Word, u32),
}

/// What makes unpacker A read this format.
pub fn plane_format(format: u32) -> [(u32, Setting); 2] {
    [(A_DESCRIPTOR, Setting::Value(UNCOMPRESSED | format)), (A_FORMAT, Setting::Value(FULL_SPEED | format))]
}

impl Core<'_> {
    pub fn set_thread(&mut self, register: u32, value: u32) {
        self.asm.tensix(SETC16.with([register, value]));
    }

    /// Sets how an address mode steps through SrcA and SrcB, and through Dst and the fidelity phases.
    pub fn set_mode(&mut self, mode: u32, sources: u32, dst: u32) {
        self.set_thread(12 + mode, sources);
        self.set_thread(28 + mode, dst);
    }

    pub fn select_numbers(&mut self) {
        self.settle(UNPACKERS | PACKER);
        self.set_thread(CONFIGURATION_SET, NUMBERS);
        self.set_thread(SRC_A_FROM_ADDRESS, 4);
    }

    pub fn select_words(&mut self) {
        self.settle(UNPACKERS | PACKER | MATRIX);
        self.set_thread(SRC_A_FROM_ADDRESS, 0);
        self.set_thread(CONFIGURATION_SET, WORDS);
    }

    /// Has unpacker B read a run of these activations at a time, or those of a lone token again.
    pub fn read_as(&mut self, activations: Option<Activations>) {
        let (width, depth, format) =
            activations.map_or((1024, 1, BF16), |all| (16 * RUN_ROWS * all.octets(), all.runs(), BFP8));
        self.select_numbers();
        let settings = [
            (B_DESCRIPTOR, width << 16 | UNCOMPRESSED | format),
            (B_DEPTH, depth << 16 | 1),
            (B_FORMAT, FULL_SPEED | format),
        ];
        self.configure(UNPACKERS, &settings.map(|(register, value)| (register, Setting::Value(value))));
        self.asm.tensix(SETADCXX.with([UNPACKER_B, 0, width - 1]));
        self.select_words();
    }

    /// Writes configuration registers once `units` are idle.
    pub fn configure(&mut self, units: u32, settings: &[(u32, Setting)]) {
        assert!(settings.len() <= CARRIERS as usize, "too many settings at once");
        for (gpr, (_, setting)) in (0..CARRIERS).zip(settings) {
            let carry = |value: u32| SETDMAREG.with([2 * gpr, value]);
            match *setting {
                Setting::Value(value) => {
                    self.asm.tensix(carry(value & 0xFFFF));
                    if value > 0xFFFF {
                        self.asm.tensix(SETDMAREG.with([2 * gpr + 1, value >> 16]));
                    }
                }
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
        for (gpr, (_, setting)) in (0..CARRIERS).zip(settings) {
            if let Setting::Value(0x1_0000..) = setting {
                self.asm.tensix(SETDMAREG.with([2 * gpr + 1, 0]));
            }
        }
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
                self.asm.tensix(SETADCXX.with([UNPACKER_A, 0, 16 * (rows - done).min(64) - 1]));
            }
            self.asm.tensix(UNPACR.with([0, step, step, 1, 0, 1]));
        }
        if step == 1 {
            self.asm.tensix(SETADCZW.with([UNPACKER_A, 0, 15]));
        }
        self.busy |= UNPACKERS;
        self.in_l1 |= UNPACKERS;
    }

    /// Fetches pieces from `offset` beyond an address. Each is its first row there, its rows, and its first row of Dst.
    pub fn scatter(&mut self, address: Word, offset: u32, pieces: impl Iterator<Item = (u32, u32, u32)>) {
        let settings = [(A_ADDRESS, Setting::Address(address, offset)), (A_DESTINATION, Setting::Value(64))];
        self.configure(UNPACKERS | MATRIX, &settings);
        for (first, rows, to) in pieces {
            self.asm.tensix(SETADCXX.with([UNPACKER_A, 16 * first, 16 * (first + rows) - 1]));
            self.asm.tensix(SETADC.with([UNPACKER_A, 1, Y, to]));
            self.asm.tensix(UNPACR.with([0, 0, 0, 1, 0, 1]));
        }
        self.asm.tensix(SETADC.with([UNPACKER_A, 1, Y, 0]));
        self.busy |= UNPACKERS;
        self.in_l1 |= UNPACKERS;
    }

    /// Packs rows as the configuration in force says, once `units` are idle.
    pub fn pack(&mut self, first_row: u32, rows: u32, address: Word, units: u32) {
        self.configure(units, &[(PACK_ADDRESS, Setting::Address(address, 0)), (PACK_ROW, Setting::Value(first_row))]);
        for done in (4..=rows).step_by(4) {
            self.asm.tensix(PACR.with([u32::from(done == rows)]));
        }
        self.asm.tensix(SETADCXY.with([THE_PACKER, 2]));
        self.busy |= PACKER;
        self.in_l1 |= PACKER;
    }

    pub fn flush(&mut self, first_row: u32, rows: u32, address: Word, packing: Packing) {
        const ALL: u32 = UNPACKERS | PACKER | MATRIX | SFPU;
        self.land_stores();
        if packing == Packing::Words {
            return self.pack(first_row, rows, address, ALL);
        }
        let pack_as = |core: &mut Core, format: u32, row_bytes: u32, exponent_lines: u32| {
            let settings = [
                (1, 0x60AA_0000 | format << 25),
                (12, row_bytes << 16),
                (68, exponent_lines << 16),
                (70, format << 8 | format << 4 | 1),
            ];
            core.configure(ALL, &settings.map(|(register, value)| (register, Setting::Value(value))));
        };
        self.settle(UNPACKERS | PACKER);
        self.set_thread(CONFIGURATION_SET, NUMBERS);
        if packing == Packing::Bfp8 {
            pack_as(self, BFP8, 16, rows / 16);
        }
        self.pack(first_row, rows, address, ALL);
        if packing == Packing::Bfp8 {
            pack_as(self, BF16, 32, 0);
        }
        self.settle(PACKER);
        self.set_thread(CONFIGURATION_SET, WORDS);
    }

    /// Puts Tensix into the state that every routine assumes.
    pub fn prepare_tensix(&mut self) {
        self.stop_gathering();
        // Gating Dst's clock is off in Tenstorrent's firmware.
        self.asm.constant(T0, 0xFFB1_2240);
        self.asm.store(Reg::ZERO, T0, 0);
        self.asm.constant(PUSH, 0xFFE4_0000);

        (0..).zip([0, 16, 16 | 8 << 8, 8 << 8]).for_each(|(mode, step)| self.set_mode(mode, step, 0));
        let modes = (0..8).map(|mode| (47 + mode, 0));
        // SrcA counts as bf16 whatever it was unpacked from, and the packer steps four rows at a time.
        for (register, value) in [(DST_OFFSET, 0), (2, 1), (3, 0), (SRC_A_FROM_ADDRESS, 0), (7, 0), (37, 4), (41, 0)]
            .into_iter()
            .chain(modes)
        {
            self.set_thread(register, value);
        }
        for gpr in 0..CARRIERS {
            self.asm.tensix(SETDMAREG.with([2 * gpr + 1, 0]));
        }
        for set in [NUMBERS, WORDS] {
            self.set_thread(CONFIGURATION_SET, set);
            for (register, values) in CONFIGURATION {
                self.configure(0, &[(register, Setting::Value(values[set as usize]))]);
            }
        }
        // One for each half of Dst.
        (0..2).for_each(|half| self.asm.tensix(SEMINIT.with([1, 1 << half])));
        let everyone = UNPACKER_A | UNPACKER_B | THE_PACKER;
        self.asm.tensix(SETADCXY.with([everyone, 15]));
        self.asm.tensix(SETADCZW.with([everyone, 0, 15]));
        self.asm.tensix(SETADCXX.with([UNPACKER_B, 0, 1023]));
        self.asm.tensix(SETADCXX.with([THE_PACKER, 0, 15]));
        self.asm.tensix(SETRWC.with([15]));
        self.sfpu(SFPENCC.with([3, 10]));
        self.sfpu(SFPCONFIG.with([15, 1]));

        for (address, word) in [(ONES, 0x1111_1111), (EIGHTS, 0x7F80_7F80)] {
            self.asm.constant(T0, address);
            self.asm.constant(T1, word);
            self.asm.constant(T2, address + 512);
            let top = self.asm.here();
            self.asm.store(T1, T0, 0);
            self.asm.add(T0, T0, 4);
            self.asm.branch(Condition::NotEqual, T0, T2, top);
        }
        self.stored = true;
        // The SFPU may not touch a row of Dst that is marked as undefined, so fill every row with something.
        for first_row in (0..512).step_by(8) {
            self.fetch(first_row, 8, Word::Known(ONES));
        }
        self.join();
    }
}
