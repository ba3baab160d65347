//! The product of two matrices of digits. Nothing in it rounds, so the digits are joined first and any order will do.

use vttc_plan::lane::DigitShape;
use zerocopy::transmute;

use super::backend::Backend;
use super::vectors::{Vector, lanes};

/// Each row has its even columns and then its odd ones, as a pair of cells wants them.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Face([[[f32; 8]; 2]; 16]);

#[derive(Default)]
pub struct DigitProduct {
    left: Vec<Face>,
    right: Vec<Face>,
}

#[inline(always)]
fn join(faces: &mut Vec<Face>, stored: &[u8], digits: u8) {
    let entries = stored.chunks_exact(usize::from(digits) * DigitShape::FACE_BYTES);
    faces.clear();
    faces.resize(entries.len(), Face::default());
    for (face, digits) in faces.iter_mut().zip(entries) {
        for digit in digits.as_chunks::<{ DigitShape::FACE_BYTES }>().0 {
            for ([even, odd], row) in face.0.iter_mut().zip(digit.as_chunks::<32>().0) {
                let pairs: [u32; 8] = transmute!(*row);
                *even = lanes!(8, |i| even[i] + f32::from_bits(pairs[i] << 16));
                *odd = lanes!(8, |i| odd[i] + f32::from_bits(pairs[i] & 0xFFFF_0000));
            }
        }
    }
}

impl Face {
    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> f32 {
        self.0[row][column % 2][column / 2]
    }

    #[inline(always)]
    fn transposed(&self) -> Face {
        Face(lanes!(16, |row| lanes!(2, |parity| lanes!(8, |i| self.at(2 * i + parity, row)))))
    }
}

impl DigitProduct {
    /// `left` and `right` have the lengths that the shape gives.
    #[inline(always)]
    pub fn multiply(
        &mut self,
        backend: impl Backend,
        cells: &mut [Vector],
        shape: DigitShape,
        left: &[u8],
        right: &[u8],
    ) {
        join(&mut self.left, left, shape.digits[0]);
        join(&mut self.right, right, shape.digits[1]);
        for face in self.right.iter_mut().filter(|_| shape.transposes) {
            *face = face.transposed();
        }
        let mut pairs = cells.as_chunks_mut::<2>().0.iter_mut();
        for right in self.right.chunks(shape.depth.into()) {
            for left in self.left.chunks(shape.depth.into()) {
                for (first, pair) in [0, 4, 8, 12].into_iter().zip(&mut pairs) {
                    let mut sums = [[[0f32; 8]; 4]; 2];
                    for (left, right) in left.iter().zip(right) {
                        for (column, right) in right.0.iter().enumerate() {
                            sums = lanes!(2, |parity| lanes!(4, |row| {
                                backend.exact_mul_add(
                                    [left.at(first + row, column); 8],
                                    right[parity],
                                    sums[parity][row],
                                )
                            }));
                        }
                    }
                    *pair = transmute!(sums);
                }
            }
        }
    }
}
