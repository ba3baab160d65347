//! A product of two matrices of digits, on the matrix unit.
//!
//! A bank of SrcA takes four faces of the right matrix, and a bank of SrcB four of the left one. Each bank of the right
//! matrix is unpacked once, and meets in turn the banks of the left one that it needs.

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_plan::lane::{DigitShape, FaceProduct};

use super::Word;
use super::core::Core;
use super::feed::{BANK_VALUES, FACE_VALUES, Feed};
use super::units::{Setting, sheet_format};

const BANK_FACES: usize = 4;
const BANK_ROWS: u32 = 64;
/// The address modes below this keep the strides that every routine assumes.
const FIRST_FREE_MODE: usize = 4;

/// The strides through SrcA and SrcB that each address mode has.
struct Modes {
    strides: [Option<u32>; 8],
    set: usize,
}

impl Modes {
    fn with(&mut self, core: &mut Core, stride: u32) -> u32 {
        let mode = self.strides.iter().position(|&known| known == Some(stride)).unwrap_or_else(|| {
            let mode = FIRST_FREE_MODE + self.set % (self.strides.len() - FIRST_FREE_MODE);
            core.set_mode(mode as u32, stride, 0);
            (self.strides[mode], self.set) = (Some(stride), self.set + 1);
            mode
        });
        mode as u32
    }
}

/// Leaves the units idle, and configured as it found them.
pub fn multiply(core: &mut Core, first_row: u32, shape: DigitShape, [left, right]: [Word; 2]) {
    let mut products: Vec<FaceProduct> = shape.products().collect();
    products.sort_by_key(|product| (product.right / BANK_FACES, product.left / BANK_FACES));
    let (start, [left_faces, right_faces]) = (|face: usize| face as u32 * FACE_VALUES, shape.faces());
    let mut a = Feed::new(0, start(right_faces), products.iter().map(|product| start(product.right)));
    let mut b = Feed::new(1, start(left_faces), products.iter().map(|product| start(product.left)));

    core.land_stores();
    core.select_numbers();
    let format = FULL_SPEED | BF16 | if shape.transposes { TRANSPOSED } else { 0 };
    let settings = [
        (A_ADDRESS, Setting::Address(right, 0)),
        (B_ADDRESS, Setting::Address(left, 0)),
        (A_DESCRIPTOR, Setting::Value(UNCOMPRESSED | BF16)),
        (A_FORMAT, Setting::Value(format)),
    ];
    core.configure(UNPACKERS | PACKER | MATRIX | SFPU, &settings);
    a.refill(core);
    b.refill(core);
    (0..shape.sum_faces() as u32).for_each(|face| core.asm.tensix(ZEROACC.with([1, 1, first_row / 16 + face])));

    let mut modes = Modes { strides: std::array::from_fn(|mode| Core::STRIDES.get(mode).copied()), set: 0 };
    for (index, product) in products.iter().enumerate() {
        let (next, row) = (products.get(index + 1), first_row + 16 * product.sum as u32);
        let (next_left, next_right) = (next.map(|next| next.left), next.map(|next| next.right));
        let mode = modes.with(core, 8 << 8);
        core.asm.tensix(MVMUL.with([0, mode, row]));
        // The counters wrap around, and end at zero.
        let stride = |from: u32, to: Option<usize>| (16 * to.unwrap_or(0) as u32).wrapping_sub(from) % BANK_ROWS;
        let strides = [stride(16 * product.right as u32, next_right), stride(16 * product.left as u32 + 8, next_left)];
        let mode = modes.with(core, strides[0] | strides[1] << 8);
        let release = a.advance(next_right.map(start)) | b.advance(next_left.map(start));
        core.asm.tensix(MVMUL.with([release, mode, row + 8]));
        a.refill(core);
        b.refill(core);
    }
    core.busy |= UNPACKERS | MATRIX;
    core.in_l1 |= UNPACKERS;

    core.configure(UNPACKERS, &sheet_format(BFP4));
    core.asm.tensix(SETADCXX.with([UNPACKER_B, 0, BANK_VALUES - 1]));
    core.asm.tensix(SETADCZW.with([UNPACKER_A | UNPACKER_B, 0, 15]));
    core.select_words();
}
