//! The configuration of the unpackers and the packer, and copying between L1 and Dst with them.
//!
//! Between lane instructions, the set of configuration in force is `WORDS`.

use vttc_isa::configuration::{self, *};
use vttc_isa::tensix::*;
use vttc_isa::tile::{DST_CLOCK_GATING, TENSIX_PUSH};
use vttc_isa::{Alu, Condition, Reg};
use vttc_plan::activations::{Activations, RUN_ROWS};
use vttc_plan::lane::Packing;

use super::Word;
use super::core::{Core, EIGHTS, LOW_MEMORY_END, ONES, PUSH, T0, T1, T2};
use super::relay::semaphore;
use super::wide::PACKED;

/// The ways in which a matrix instruction can move through SrcA and SrcB.
pub const NEXT_FACE: u32 = 1;
pub const NEXT_FACE_AND_SLICE: u32 = 2;
pub const NEXT_SLICE: u32 = 3;

/// The scalar unit's registers that carry values to the configuration. Their upper halves are zero between uses.
const CARRIERS: u32 = 4;

const _: () = assert!(B_RUN_ROWS == RUN_ROWS);

/// A value for a configuration register.
#[derive(Clone, Copy)]
pub enum Setting {
    Value(u32),
    /// An L1 address and a distance from it.
    Address(Word, u32),
    /// The same, counted from the end of low memory.
    HighAddress(Word, u32),
}

impl Setting {
    fn simplest(self) -> Setting {
        match self {
            Setting::Address(Word::Known(base), offset) => Setting::Value((base + offset) / 16 - 1),
            Setting::HighAddress(Word::Known(base), offset) => {
                Setting::Value((LOW_MEMORY_END + base + offset) / 16 - 1)
            }
            _ => self,
        }
    }
}

/// What makes unpacker A read this format.
pub fn sheet_format(format: u32) -> [(u32, Setting); 2] {
    unpack_a_as(format).map(|(register, value)| (register, Setting::Value(value)))
}

impl Core<'_> {
    /// How the first address modes move through SrcA, and in the upper byte through SrcB.
    pub const STRIDES: [u32; 4] = [0, 16, 16 | 8 << 8, 8 << 8];

    pub fn set_thread(&mut self, register: u32, value: u32) {
        self.asm.tensix(SETC16.with([register, value]));
    }

    /// Sets how an address mode moves through SrcA and SrcB, and through Dst and the fidelity phases.
    pub fn set_mode(&mut self, mode: u32, sources: u32, dst: u32) {
        self.set_thread(SOURCE_MODES + mode, sources);
        self.set_thread(DST_MODES + mode, dst);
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
        let settings = &Vec::from_iter(settings.iter().map(|&(register, setting)| (register, setting.simplest())));
        for (gpr, (_, setting)) in (0..CARRIERS).zip(settings) {
            let carry = |value: u32| SETDMAREG.with([2 * gpr, value]);
            if let Setting::HighAddress(..) = setting {
                self.asm.tensix(SETDMAREG.with([2 * gpr + 1, 1]));
            }
            match *setting {
                Setting::Value(value) => {
                    self.asm.tensix(carry(value & 0xFFFF));
                    if value > 0xFFFF {
                        self.asm.tensix(SETDMAREG.with([2 * gpr + 1, value >> 16]));
                    }
                }
                Setting::Address(base, offset) | Setting::HighAddress(base, offset) => {
                    let base = self.in_register(base, T0);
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
            if let Setting::Value(0x1_0000..) | Setting::HighAddress(..) = setting {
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
        let stride = u32::from(rows > 64);
        for done in (0..rows).step_by(64) {
            if done == 0 || rows - done < 64 {
                self.asm.tensix(SETADCXX.with([UNPACKER_A, 0, 16 * (rows - done).min(64) - 1]));
            }
            self.asm.tensix(UNPACR.with([0, stride, stride, 1, 0, 1]));
        }
        if stride == 1 {
            self.asm.tensix(SETADCZW.with([UNPACKER_A, 0, 15]));
        }
        self.busy |= UNPACKERS;
        self.in_l1 |= UNPACKERS;
    }

    /// Fetches pieces from an address. Each is its first row there, its rows, and its first row of Dst.
    pub fn scatter(&mut self, address: Setting, pieces: impl Iterator<Item = (u32, u32, u32)>) {
        let settings = [(A_ADDRESS, address), (A_DESTINATION, Setting::Value(64))];
        self.configure(UNPACKERS | MATRIX, &settings);
        pieces.for_each(|(first, rows, to)| self.fetch_piece(first, rows, to));
        self.end_pieces();
    }

    /// After [`Core::scatter`], fetches one more piece while the SFPU goes on with other rows. It must lie within 64 aligned rows
    /// there. The caller waits for it, and at last calls [`Core::end_fetches_beside`].
    pub fn fetch_beside(&mut self, first: u32, rows: u32, to: u32) {
        self.asm.tensix(SETADC.with([UNPACKER_A, 0, Z, first / 64]));
        self.fetch_piece(first % 64, rows, to);
    }

    pub fn end_fetches_beside(&mut self) {
        self.asm.tensix(SETADC.with([UNPACKER_A, 0, Z, 0]));
        self.end_pieces();
    }

    fn fetch_piece(&mut self, first: u32, rows: u32, to: u32) {
        self.asm.tensix(SETADCXX.with([UNPACKER_A, 16 * first, 16 * (first + rows) - 1]));
        self.asm.tensix(SETADC.with([UNPACKER_A, 1, Y, to]));
        self.asm.tensix(UNPACR.with([0, 0, 0, 1, 0, 1]));
    }

    fn end_pieces(&mut self) {
        self.asm.tensix(SETADC.with([UNPACKER_A, 1, Y, 0]));
        self.busy |= UNPACKERS;
        self.in_l1 |= UNPACKERS;
    }

    /// Says where the next [`Core::pack`] reads and writes, once `units` are idle.
    pub fn aim_packer(&mut self, first_row: u32, address: Word, units: u32) {
        self.configure(units, &[(PACK_ADDRESS, Setting::Address(address, 0)), (PACK_ROW, Setting::Value(first_row))]);
    }

    /// Packs rows as the configuration in force says.
    pub fn pack(&mut self, rows: u32) {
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
            self.aim_packer(first_row, address, ALL);
            return self.pack(rows);
        }
        let pack_as = |core: &mut Core, format: u32, row_bytes: u32, exponent_lines: u32| {
            let settings = [
                (FORMATS, formats(format)),
                (PACK_ROW_BYTES, row_bytes << 16),
                (PACK_EXPONENT_LINES, exponent_lines << 16),
                (PACK_FORMATS, pack_formats(format)),
            ];
            core.configure(ALL, &settings.map(|(register, value)| (register, Setting::Value(value))));
        };
        self.settle(UNPACKERS | PACKER);
        self.set_thread(CONFIGURATION_SET, NUMBERS);
        match packing {
            Packing::Bfp8 => pack_as(self, BFP8, 16, rows / 16),
            Packing::Bytes => pack_as(self, INT8, 16, 0),
            _ => {}
        }
        self.aim_packer(first_row, address, ALL);
        self.pack(rows);
        if packing != Packing::Bf16 {
            pack_as(self, BF16, 32, 0);
        }
        self.settle(PACKER);
        self.set_thread(CONFIGURATION_SET, WORDS);
    }

    /// Puts Tensix into the state that every routine assumes.
    pub fn prepare_tensix(&mut self) {
        self.stop_gathering();
        self.asm.constant(T0, DST_CLOCK_GATING);
        self.asm.store(Reg::ZERO, T0, 0);
        self.asm.constant(PUSH, TENSIX_PUSH);

        (0..).zip(Self::STRIDES).for_each(|(mode, stride)| self.set_mode(mode, stride, 0));
        thread_values().for_each(|(register, value)| self.set_thread(register, value));
        for gpr in 0..CARRIERS {
            self.asm.tensix(SETDMAREG.with([2 * gpr + 1, 0]));
        }
        for set in [NUMBERS, WORDS] {
            self.set_thread(CONFIGURATION_SET, set);
            for (register, values) in configuration::VALUES {
                self.configure(0, &[(register, Setting::Value(values[set as usize]))]);
            }
        }
        for (most, which) in [(1, semaphore::of(0)), (1, semaphore::of(1)), (2, semaphore::CLEARED), (4, PACKED)] {
            self.asm.tensix(SEMINIT.with([most, which]));
        }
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
