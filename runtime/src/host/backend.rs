//! The few steps that a processor's own vector instructions do far better than the compiler's.

use vttc_plan::lane::Floats;
use vttc_plan::lane::functions::half_to_float;
use vttc_plan::tile::Format;
use zerocopy::transmute;

use super::dense::DenseProduct;
use super::integer_attention::{IntegerAttention, Task};
use super::product::{Band, Multiplier, Slice, output_of, portable};
use super::vectors::{Arithmetic, Vector, add, lanes, mul, row_sum};

pub type Row = [u32; 8];

/// The provided methods are the definitions, and the portable path.
pub trait Backend: Copy {
    /// Whether subnormals must be flushed by hand, because the processor does not.
    const FLUSH: bool;

    fn band(self, multiplier: &mut Multiplier, format: &Format, band: &Band) {
        multiplier.band(self, format, band, 0, |tile, blocks, sums, totals| {
            portable::sums(tile, blocks, sums);
            tile.add_terms::<Self>(blocks, sums, totals);
        });
    }

    fn float_band(self, multiplier: &mut Multiplier, format: &Format, band: &Band) {
        multiplier.float_band(Portable, format, band);
    }

    /// Forms the running sums of a group of weights that are not quantised.
    fn dense_sums(self, product: &mut DenseProduct, floats: Floats, stored: &[u8]) {
        product.sum_in_eights(self, floats, stored);
    }

    fn attend(self, attention: &mut IntegerAttention, task: Task, items: std::ops::Range<u32>) -> Result<(), String> {
        attention.run(Portable, task, items)
    }

    /// Runs `work` as a function of its own, with this backend's instructions if it is inlined.
    fn apart<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    /// A hint that this memory will soon be read.
    fn prefetch(self, _address: usize) {}

    /// The whole numbers in a row of SrcB.
    fn slice(self, row: &[u16; 16]) -> Slice {
        let (shift, factor) = Slice::scale(row.iter().fold(0, |largest, half| (half & 0x7FFF).max(largest)));
        let bytes = row.map(|half| (f32::from_bits(u32::from(half) << 16) * factor) as i8);
        Slice { bytes, shift, sum: bytes.into_iter().map(i32::from).sum() }
    }

    /// The whole numbers in a row of BFP8.
    fn slice_of_codes(self, exponent: u8, codes: &[u8; 16]) -> Slice {
        let (shift, spare) = Slice::shift_and_spare(exponent);
        let bytes = codes.map(|code| ((code & 0x7F) >> spare) as i8 * if code < 0x80 { 1 } else { -1 });
        Slice { bytes, shift, sum: bytes.into_iter().map(i32::from).sum() }
    }

    /// One half-word of the scales of each of a band's rows, in the order of the product's lanes.
    fn by_lane(self, stored: &[u8; 64]) -> [u16; 32] {
        lanes!(32, |lane| u16::from_le_bytes(stored.as_chunks().0[output_of(lane) % 16 * 2 + output_of(lane) / 16]))
    }

    /// The same half-words, moved down by `shift` bits. What lies above them may be anything.
    fn shifted_by_lane(self, stored: &[u8; 64], shift: usize) -> Vector {
        self.by_lane(stored).map(|half| u32::from(half) >> shift)
    }

    /// A band's outputs, from the order of the product's lanes to their own.
    fn in_order(self, by_lane: &[f32; 32]) -> [f32; 32] {
        let mut outputs = [0.0; 32];
        by_lane.iter().enumerate().for_each(|(lane, value)| outputs[output_of(lane)] = *value);
        outputs
    }

    /// The values of finite f16s.
    fn floats(self, halves: &[u16; 32]) -> [f32; 32] {
        let words: Vector = half_to_float(&mut Arithmetic(self), halves.map(u32::from));
        transmute!(words)
    }

    #[inline(always)]
    fn add(self, a: [f32; 8], b: [f32; 8]) -> [f32; 8] {
        lanes!(8, |i| add::<Self>(a[i], b[i]))
    }

    /// `a * b + c`, rounded twice.
    #[inline(always)]
    fn mul_add(self, a: [f32; 8], b: [f32; 8], c: [f32; 8]) -> [f32; 8] {
        lanes!(8, |i| add::<Self>(mul::<Self>(a[i], b[i]), c[i]))
    }

    /// The same where the product is exact, so that it may be fused.
    #[inline(always)]
    fn exact_mul_add(self, a: [f32; 8], b: [f32; 8], c: [f32; 8]) -> [f32; 8] {
        self.mul_add(a, b, c)
    }

    /// The sum of each row, in the order of [`vttc_plan::lane::functions::reduce_rows`].
    fn row_sums(self, rows: [[f32; 8]; 4]) -> [f32; 4] {
        rows.map(row_sum::<Self>)
    }

    #[inline(always)]
    fn rotate(self, row: Row) -> Row {
        lanes!(8, |i| row[(i + 7) % 8])
    }

    /// The even and the odd ones of 16 words.
    #[inline(always)]
    fn split(self, row: &[u8; 64]) -> [Row; 2] {
        let words = row.as_chunks::<4>().0;
        [lanes!(8, |i| u32::from_le_bytes(words[2 * i])), lanes!(8, |i| u32::from_le_bytes(words[2 * i + 1]))]
    }

    /// The low halves of the even and of the odd ones of 16 words, and then their high halves.
    fn split_halves(self, row: &[u8; 64]) -> [u16; 32] {
        lanes!(32, |i| u16::from_le_bytes(row.as_chunks().0[i % 8 * 4 + i / 8 % 2 * 2 + i / 16]))
    }

    /// The 16 words whose even and odd ones these are.
    #[inline(always)]
    fn interleave(self, even: Row, odd: Row) -> [u32; 16] {
        lanes!(16, |i| if i % 2 == 0 { even[i / 2] } else { odd[i / 2] })
    }
}

#[derive(Clone, Copy)]
pub struct Portable;

impl Backend for Portable {
    const FLUSH: bool = true;
}
