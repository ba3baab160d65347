//! Takes a matrix of bf16 through the two banks of SrcA or of SrcB.

use vttc_isa::tensix::*;

use super::core::Core;

/// A *part* of a matrix is what fills a bank.
pub const BANK_VALUES: u32 = 1024;
pub const FACE_VALUES: u32 = 256;

pub struct Feed {
    /// 0 for unpacker A, and 1 for B.
    unit: u32,
    values: u32,
    /// Which part each filling of a bank holds.
    parts: Vec<u32>,
    unpacked: usize,
    released: usize,
    /// The part that the unpacker would take next, and how many values of it.
    next: (u32, u32),
}

impl Feed {
    /// `used` has a value's index for each use of the matrix, in their order.
    pub fn new(unit: u32, values: u32, used: impl Iterator<Item = u32>) -> Feed {
        let mut parts: Vec<u32> = used.map(|value| value / BANK_VALUES).collect();
        parts.dedup();
        Feed { unit, values, parts, unpacked: 0, released: 0, next: (0, 0) }
    }

    /// Fills every bank that is free. Asking for one more would block the MVMUL that frees it.
    pub fn refill(&mut self, core: &mut Core) {
        while let Some(&part) = self.parts.get(self.unpacked).filter(|_| self.unpacked < self.released + 2) {
            let values = (self.values - BANK_VALUES * part).min(BANK_VALUES);
            if part != self.next.0 {
                core.asm.tensix(SETADC.with([1 << self.unit, 0, Z, part]));
            }
            if values != self.next.1 {
                core.asm.tensix(SETADCXX.with([1 << self.unit, 0, values - 1]));
            }
            core.asm.tensix(UNPACR.with([self.unit, 0, 1, 1, 1, 1]));
            (self.unpacked, self.next) = (self.unpacked + 1, (part + 1, values));
        }
    }

    /// Goes on to the value that is used next, if there is one. Gives the bit that releases the bank if that ends it.
    pub fn advance(&mut self, next: Option<u32>) -> u32 {
        let ends = next.is_none_or(|next| next / BANK_VALUES != self.parts[self.released]);
        self.released += usize::from(ends);
        u32::from(ends) * [RELEASE_A, RELEASE_B][self.unit as usize]
    }
}
