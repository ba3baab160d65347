//! The shape of a product of two matrices whose entries are cut into digits.

use serde::{Deserialize, Serialize};

use super::{CELLS, V};

/// Sizes count *faces*: 16 rows of 16 values. In scratch memory a face is bf16, and starts at a multiple of 16 bytes.
///
/// An entry of a matrix is the sum of its digits, and each digit has a face of its own. The left matrix lies by row, then
/// by depth, then by digit. The right one lies by column, then by depth, then by digit. The product's faces lie by
/// column, then by row.
///
/// The program must see to it that nothing rounds. Each left digit is a whole number up to 127 times its place value, and
/// each right digit one up to 31. The magnitudes of an entry's terms add up to less than 2^24 of their least place. The
/// devices may differ in entries that break this, but in no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DigitShape {
    pub rows: u8,
    pub depth: u8,
    pub columns: u8,
    /// Of a left entry, and of a right one: 1 or 2.
    pub digits: [u8; 2],
    /// Each right face is transposed on its way in.
    pub transposes: bool,
}

/// Two faces to multiply, and the one that their product is added to, each by its index.
#[derive(Clone, Copy)]
pub struct FaceProduct {
    pub left: usize,
    pub right: usize,
    pub sum: usize,
}

impl DigitShape {
    pub const FACE_BYTES: usize = 512;
    pub const FACE_CELLS: usize = 8;
    pub const MAX_DEPTH: u8 = 16;

    /// Whether the unit takes it, with the product from this cell on.
    pub fn fits_at(self, cell: V) -> bool {
        let (first, cells) = (usize::from(cell.0), Self::FACE_CELLS * self.sum_faces());
        first.is_multiple_of(Self::FACE_CELLS)
            && (1..=usize::from(CELLS).saturating_sub(first)).contains(&cells)
            && (1..=Self::MAX_DEPTH).contains(&self.depth)
            && self.digits.iter().all(|digits| (1..=2).contains(digits))
    }

    pub fn sum_faces(self) -> usize {
        usize::from(self.rows) * usize::from(self.columns)
    }

    /// Of the left matrix and of the right one.
    pub fn faces(self) -> [usize; 2] {
        [(self.rows, self.digits[0]), (self.columns, self.digits[1])]
            .map(|(side, digits)| usize::from(side) * usize::from(self.depth) * usize::from(digits))
    }

    /// All of them. Neighbours go to different sums where they can.
    pub fn products(self) -> impl Iterator<Item = FaceProduct> {
        let [rows, depth, columns, left_digits, right_digits] =
            [self.rows, self.depth, self.columns, self.digits[0], self.digits[1]].map(usize::from);
        (0..depth * right_digits * left_digits * self.sum_faces()).map(move |index| {
            let (term, sum) = (index / (rows * columns), index % (rows * columns));
            let (pair, left_digit) = (term / left_digits, term % left_digits);
            FaceProduct {
                left: (sum % rows * depth + pair / right_digits) * left_digits + left_digit,
                right: sum / rows * depth * right_digits + pair,
                sum,
            }
        })
    }
}
