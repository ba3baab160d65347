//! A lane program's use of the matrix unit.
//!
//! One MVMUL takes an octet of rows of the left matrix from SrcB, and a *face* of 16 rows of the right one from SrcA.
//! Both matrices lie in memory in the order of their use, so each unpacker just fills one bank after another.

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_plan::lane::MatrixShape;

use super::Word;
use super::core::Core;
use super::feed::{BANK_VALUES, FACE_VALUES, Feed};
use super::units::{NEXT_FACE_AND_SLICE, NEXT_SLICE, Setting, sheet_format};

const OCTET_VALUES: u32 = 128;

/// Leaves the units idle, and configured as it found them.
pub fn mul_add(core: &mut Core, first_row: u32, shape: MatrixShape, [left, right]: [Word; 2]) {
    core.land_stores();
    core.select_numbers();
    let addresses = [(A_ADDRESS, Setting::Address(right, 0)), (B_ADDRESS, Setting::Address(left, 0))];
    core.configure(UNPACKERS | PACKER | MATRIX | SFPU, &[addresses, sheet_format(BF16)].concat());

    let (faces, octets) = (u32::from(shape.depth) / 16, u32::from(shape.rows) / 8);
    let starts = |index: u32| [index / octets * FACE_VALUES, index * OCTET_VALUES];
    let [mut a, mut b] = [0, 1].map(|unit: usize| {
        Feed::new(unit as u32, starts(faces * octets)[unit], (0..faces * octets).map(|index| starts(index)[unit]))
    });
    for index in 0..faces * octets {
        a.refill(core);
        b.refill(core);
        let (octet, next) = (index % octets, (index + 1 < faces * octets).then(|| starts(index + 1)));
        let release = a.advance(next.map(|next| next[0])) | b.advance(next.map(|next| next[1]));
        let mode = if octet + 1 == octets { NEXT_FACE_AND_SLICE } else { NEXT_SLICE };
        core.asm.tensix(MVMUL.with([release, mode, first_row + 8 * octet]));
    }
    core.busy |= UNPACKERS | MATRIX;
    core.in_l1 |= UNPACKERS;

    core.asm.tensix(SETRWC.with([3]));
    core.configure(UNPACKERS, &sheet_format(BFP4));
    core.asm.tensix(SETADCXX.with([UNPACKER_B, 0, BANK_VALUES - 1]));
    core.asm.tensix(SETADCZW.with([UNPACKER_A | UNPACKER_B, 0, 15]));
    core.select_words();
}
