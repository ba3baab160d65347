//! A lane program's use of the matrix unit.
//!
//! One MVMUL takes an octet of rows of the left matrix from SrcB, and a *face* of 16 rows of the right one from SrcA.
//! Both matrices lie in memory in the order of their use, so each unpacker just fills one bank after another.

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_plan::lane::MatrixShape;

use super::Word;
use super::core::Core;
use super::units::{NEXT_FACE_AND_SLICE, NEXT_SLICE, Setting, sheet_format};

const BANK_VALUES: u32 = 1024;
const FACE_VALUES: u32 = 256;
const OCTET_VALUES: u32 = 128;

/// One matrix on its way through the two banks of SrcA or of SrcB.
struct Feed {
    /// 0 for unpacker A, and 1 for B.
    unit: u32,
    values: u32,
    unpacked: u32,
    used: u32,
}

impl Feed {
    fn new(unit: u32, bytes: usize) -> Feed {
        Feed { unit, values: bytes as u32 / 2, unpacked: 0, used: 0 }
    }

    fn set_length(&self, core: &mut Core, values: u32) {
        core.asm.tensix(SETADCXX.with([1 << self.unit, 0, values - 1]));
    }

    /// Fills every bank that is free. Asking for one more would block the MVMUL that frees it.
    fn refill(&mut self, core: &mut Core) {
        while self.unpacked < self.values && self.unpacked / BANK_VALUES < self.used / BANK_VALUES + 2 {
            let length = (self.values - self.unpacked).min(BANK_VALUES);
            if self.unpacked == 0 || length < BANK_VALUES {
                self.set_length(core, length);
            }
            core.asm.tensix(UNPACR.with([self.unit, 0, 1, 1, 1, 1]));
            self.unpacked += length;
        }
    }

    /// Moves on by so many values, and tells whether that ends a bank.
    fn advance(&mut self, values: u32) -> bool {
        self.used += values;
        self.used.is_multiple_of(BANK_VALUES) || self.used == self.values
    }
}

/// Leaves the units idle, and configured as it found them.
pub fn mul_add(core: &mut Core, first_row: u32, shape: MatrixShape, [left, right]: [Word; 2]) {
    core.land_stores();
    core.select_numbers();
    let addresses = [(A_ADDRESS, Setting::Address(right, 0)), (B_ADDRESS, Setting::Address(left, 0))];
    core.configure(UNPACKERS | PACKER | MATRIX | SFPU, &[addresses, sheet_format(BF16)].concat());

    let (mut a, mut b) = (Feed::new(0, shape.right_bytes()), Feed::new(1, shape.left_bytes()));
    let (faces, octets) = (u32::from(shape.depth) / 16, u32::from(shape.rows) / 8);
    for octet in (0..faces).flat_map(|_| 0..octets) {
        a.refill(core);
        b.refill(core);
        let ends_face = octet + 1 == octets;
        let (frees_a, frees_b) = (ends_face && a.advance(FACE_VALUES), b.advance(OCTET_VALUES));
        let release = u32::from(frees_a) * RELEASE_A + u32::from(frees_b) * RELEASE_B;
        let mode = if ends_face { NEXT_FACE_AND_SLICE } else { NEXT_SLICE };
        core.asm.tensix(MVMUL.with([release, mode, first_row + 8 * octet]));
    }
    core.busy |= UNPACKERS | MATRIX;
    core.in_l1 |= UNPACKERS;

    core.asm.tensix(SETRWC.with([3]));
    core.configure(UNPACKERS, &sheet_format(BFP4));
    b.set_length(core, BANK_VALUES);
    core.asm.tensix(SETADCZW.with([UNPACKER_A | UNPACKER_B, 0, 15]));
    core.select_words();
}
