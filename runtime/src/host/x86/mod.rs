//! The AVX2 path: the same code compiled for wider registers, and a tile's integer sums by hand. Where there
//! is AVX-512, it takes over the products of several tokens, and those with weights that are not quantised.

mod avx512;
mod several;
#[cfg(test)]
mod tests;
mod tile;
mod unsigned;
mod words;

use std::arch::asm;
use std::arch::x86_64::*;
use std::hint::black_box;
use std::ops::Range;

use vttc_plan::lane::Floats;
use vttc_plan::tile::{FORMATS, Format};
use zerocopy::{transmute, transmute_mut};

use self::avx512::Avx512;
use self::unsigned::Unsigned;
use super::backend::{Backend, Row};
use super::dense::DenseProduct;
use super::integer_attention::{IntegerAttention, Task};
use super::product::{Band, FEW_TOKENS, Multiplier, Slice, SpanSums};
use super::vectors::Vector;
use super::worker::Worker;

/// MXCSR's bits that flush subnormal results and operands, as the chip does.
const FLUSH_SUBNORMALS: u32 = 0x8040;

/// Proof that the processor has AVX2, F16C and FMA.
#[derive(Clone, Copy)]
pub struct Avx2 {
    avx512: Option<Avx512>,
}

/// `work` must do its arithmetic where the compiler can neither fold it nor move it out: in a call that is never
/// inlined, or between two `black_box`es.
fn flushing<T>(work: impl FnOnce() -> T) -> T {
    let mut mode = 0u32;
    // SAFETY: the float mode changes only for such work, and is put back.
    unsafe {
        asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack));
        asm!("ldmxcsr [{}]", in(reg) &(mode | FLUSH_SUBNORMALS), options(nostack));
        let result = work();
        asm!("ldmxcsr [{}]", in(reg) &mode, options(nostack));
        result
    }
}

/// Whether `floats` widens a subnormal f16 while subnormals are flushed, as every processor does. QEMU 7.2 flushes it,
/// and so would lose small scales.
fn keeps_subnormal_halves(floats: impl FnOnce(&[u16; 32]) -> [f32; 32]) -> bool {
    flushing(|| black_box(floats(black_box(&[1; 32]))))[0] != 0.0
}

impl Avx2 {
    /// If the processor has the features, and they give the portable path's bits.
    pub fn detect() -> Option<Avx2> {
        Avx2::by_features().filter(|avx2| keeps_subnormal_halves(|halves| avx2.floats(halves)))
    }

    fn by_features() -> Option<Avx2> {
        let has_all =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") && is_x86_feature_detected!("fma");
        has_all.then(|| Avx2 { avx512: Avx512::detect() })
    }

    pub fn run(self, worker: &mut Worker, command: usize, serial: u64, items: Range<u32>) -> Result<(), String> {
        // SAFETY: `self` proves all three features.
        flushing(|| unsafe { self.run_flushing(worker, command, serial, items) })
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,f16c,fma")]
    fn run_flushing(self, worker: &mut Worker, command: usize, serial: u64, items: Range<u32>) -> Result<(), String> {
        worker.run_with(self, command, serial, items)
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,f16c,fma")]
    fn with_features<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,f16c,fma")]
    fn band_of<const F: usize>(self, multiplier: &mut Multiplier, band: &Band) {
        let asks = tile::Kernel::<F>::ASKS;
        multiplier.band(self, const { &FORMATS[F] }, band, asks, |tile, blocks, sums, totals| match self.avx512 {
            Some(avx512) if totals.len() >= Avx512::LEAST_TOKENS => {
                avx512.add(&{ *tile }, const { &Unsigned::of(&FORMATS[F]) }, blocks, sums, totals)
            }
            _ if blocks.len() == totals.len() && totals.len() <= FEW_TOKENS => {
                tile::add::<F>(self, &{ *tile }, blocks, totals)
            }
            _ => {
                let unsigned = const { &Unsigned::of(&FORMATS[F]) };
                let run = several::run_of(unsigned, if blocks.len() > totals.len() { 2 } else { 1 });
                let room: &mut [[several::Outputs; 128]; size_of::<SpanSums>() >> 14] = transmute_mut!(sums);
                tile::expand::<F>(&{ *tile }, several::takes_words(run), &mut room[0]);
                several::add(&{ *tile }, run, (&room[0], unsigned.lowest), blocks, totals);
            }
        });
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn summed(bytes: __m128i, shift: u32) -> Slice {
    let [a, b]: [u64; 2] = transmute!(_mm_sad_epu8(_mm_xor_si128(bytes, _mm_set1_epi8(-128)), _mm_setzero_si128()));
    Slice { bytes: transmute!(bytes), shift, sum: (a + b) as i32 - 16 * 128 }
}

impl Backend for Avx2 {
    const FLUSH: bool = false;

    #[inline(always)]
    fn apart<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `self` proves all three features.
        unsafe { self.with_features(work) }
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        // SAFETY: a prefetch reads nothing, so any address will do.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
    }

    fn attend(self, attention: &mut IntegerAttention, task: Task, items: Range<u32>) -> Result<(), String> {
        self.attend_widest(attention, task, items)
    }

    fn float_band(self, multiplier: &mut Multiplier, format: &Format, band: &Band) {
        self.float_band_widest(multiplier, format, band)
    }

    #[inline(always)]
    fn band(self, multiplier: &mut Multiplier, format: &Format, band: &Band) {
        macro_rules! each_format {
            ($($index:literal)*) => {{
                const _: [usize; FORMATS.len()] = [$($index),*];
                $(if format.id == FORMATS[$index].id {
                    // SAFETY: `self` proves all three features.
                    unsafe { self.band_of::<$index>(multiplier, band) }
                })*
            }};
        }
        each_format!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17);
    }

    #[inline(always)]
    fn dense_sums(self, product: &mut DenseProduct, floats: Floats, stored: &[u8]) {
        match self.avx512 {
            Some(avx512) => avx512.dense_sums(product, floats, stored),
            None => product.sum_in_eights(self, floats, stored),
        }
    }

    #[inline(always)]
    fn add(self, a: [f32; 8], b: [f32; 8]) -> [f32; 8] {
        // SAFETY: `self` proves AVX2.
        transmute!(unsafe { _mm256_add_ps(transmute!(a), transmute!(b)) })
    }

    #[inline(always)]
    fn slice(self, row: &[u16; 16]) -> Slice {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let (halves, zero): (__m256i, _) = (transmute!(*row), _mm256_setzero_si256());
            // There is an instruction only for the least, so the magnitudes go in as their complements.
            let [first, second]: [__m128i; 2] = transmute!(_mm256_andnot_si256(halves, _mm256_set1_epi16(0x7FFF)));
            let (shift, factor) =
                Slice::scale(0x7FFF ^ _mm_cvtsi128_si32(_mm_minpos_epu16(_mm_min_epu16(first, second))) as u16);
            let (low, high) = (_mm256_unpacklo_epi16(zero, halves), _mm256_unpackhi_epi16(zero, halves));
            let low = _mm256_cvttps_epi32(_mm256_mul_ps(_mm256_castsi256_ps(low), _mm256_set1_ps(factor)));
            let high = _mm256_cvttps_epi32(_mm256_mul_ps(_mm256_castsi256_ps(high), _mm256_set1_ps(factor)));
            let [first, second]: [__m128i; 2] = transmute!(_mm256_packs_epi32(low, high));
            summed(_mm_packs_epi16(first, second), shift)
        }
    }

    #[inline(always)]
    fn slice_of_codes(self, exponent: u8, codes: &[u8; 16]) -> Slice {
        let ((shift, spare), codes) = (Slice::shift_and_spare(exponent), transmute!(*codes));
        // SAFETY: `self` proves AVX2.
        unsafe {
            let shifted = _mm_srl_epi16(codes, _mm_cvtsi32_si128(spare as i32));
            summed(_mm_sign_epi8(_mm_and_si128(shifted, _mm_set1_epi8(0x7F >> spare)), codes), shift)
        }
    }

    #[inline(always)]
    fn split_halves(self, row: &[u8; 64]) -> [u16; 32] {
        // In each 16 bytes, this brings the two halves of each kind together in one word.
        let pairs: [u8; 16] = [0, 1, 8, 9, 4, 5, 12, 13, 2, 3, 10, 11, 6, 7, 14, 15];
        // SAFETY: `self` proves AVX2.
        transmute!(unsafe {
            let ([first, second], pairs): ([__m256i; 2], _) = (transmute!(*row), transmute!([pairs; 2]));
            let (first, second) = (_mm256_shuffle_epi8(first, pairs), _mm256_shuffle_epi8(second, pairs));
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            [
                _mm256_permutevar8x32_epi32(_mm256_unpacklo_epi32(first, second), order),
                _mm256_permutevar8x32_epi32(_mm256_unpackhi_epi32(first, second), order),
            ]
        })
    }

    #[inline(always)]
    fn by_lane(self, stored: &[u8; 64]) -> [u16; 32] {
        let order: [u8; 16] = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15];
        // SAFETY: `self` proves AVX2.
        transmute!(unsafe {
            let ([first, second], order): ([__m256i; 2], _) = (transmute!(*stored), transmute!([order; 2]));
            let (first, second) = (_mm256_shuffle_epi8(first, order), _mm256_shuffle_epi8(second, order));
            [_mm256_unpacklo_epi16(first, second), _mm256_unpackhi_epi16(first, second)]
        })
    }

    #[inline(always)]
    fn in_order(self, by_lane: &[f32; 32]) -> [f32; 32] {
        let [even_low, even_high, odd_low, odd_high]: [__m256i; 4] = transmute!(*by_lane);
        // SAFETY: `self` proves AVX2.
        transmute!(unsafe {
            let low = [_mm256_unpacklo_epi32(even_low, odd_low), _mm256_unpackhi_epi32(even_low, odd_low)];
            let high = [_mm256_unpacklo_epi32(even_high, odd_high), _mm256_unpackhi_epi32(even_high, odd_high)];
            // Each of these has four outputs in a row from each group.
            let (a, b) = (_mm256_unpacklo_epi64(low[0], low[1]), _mm256_unpacklo_epi64(high[0], high[1]));
            let (c, d) = (_mm256_unpackhi_epi64(low[0], low[1]), _mm256_unpackhi_epi64(high[0], high[1]));
            [
                _mm256_permute2x128_si256::<0x20>(a, b),
                _mm256_permute2x128_si256::<0x20>(c, d),
                _mm256_permute2x128_si256::<0x31>(a, b),
                _mm256_permute2x128_si256::<0x31>(c, d),
            ]
        })
    }

    #[inline(always)]
    fn shifted_by_lane(self, stored: &[u8; 64], shift: usize) -> Vector {
        let shift = shift as i32;
        // SAFETY: `self` proves AVX2.
        unsafe {
            let shifts = _mm256_set_m128i(_mm_set1_epi32(shift + 16), _mm_set1_epi32(shift));
            let mut parts = [_mm256_setzero_si256(); 4];
            for (part, shifted) in parts.iter_mut().enumerate() {
                *shifted = _mm256_srlv_epi32(tile::words_by_lane(stored, part), shifts);
            }
            transmute!(parts)
        }
    }

    #[inline(always)]
    fn floats(self, halves: &[u16; 32]) -> [f32; 32] {
        let [a, b, c, d]: [__m128i; 4] = transmute!(*halves);
        // SAFETY: `self` proves F16C.
        transmute!(unsafe { [_mm256_cvtph_ps(a), _mm256_cvtph_ps(b), _mm256_cvtph_ps(c), _mm256_cvtph_ps(d)] })
    }

    #[inline(always)]
    fn mul_add(self, a: [f32; 8], b: [f32; 8], c: [f32; 8]) -> [f32; 8] {
        // SAFETY: `self` proves AVX2.
        transmute!(unsafe { _mm256_add_ps(_mm256_mul_ps(transmute!(a), transmute!(b)), transmute!(c)) })
    }

    #[inline(always)]
    fn exact_mul_add(self, a: [f32; 8], b: [f32; 8], c: [f32; 8]) -> [f32; 8] {
        // SAFETY: `self` proves FMA.
        transmute!(unsafe { _mm256_fmadd_ps(transmute!(a), transmute!(b), transmute!(c)) })
    }

    #[inline(always)]
    fn row_sums(self, rows: [[f32; 8]; 4]) -> [f32; 4] {
        let [[a, e], [b, f], [c, g], [d, h]]: [[__m128; 2]; 4] = transmute!(rows);
        // SAFETY: `self` proves AVX2.
        transmute!(unsafe {
            let (a, b, c, d) = (_mm_add_ps(a, e), _mm_add_ps(b, f), _mm_add_ps(c, g), _mm_add_ps(d, h));
            let first = _mm_add_ps(_mm_movelh_ps(a, b), _mm_movehl_ps(b, a));
            let second = _mm_add_ps(_mm_movelh_ps(c, d), _mm_movehl_ps(d, c));
            _mm_add_ps(_mm_shuffle_ps::<0x88>(first, second), _mm_shuffle_ps::<0xDD>(first, second))
        })
    }

    #[inline(always)]
    fn split(self, row: &[u8; 64]) -> [Row; 2] {
        let [a, b, c, d]: [__m128; 4] = transmute!(*row);
        // SAFETY: `self` proves AVX2.
        transmute!(unsafe {
            let (first, second) = (_mm256_set_m128(c, a), _mm256_set_m128(d, b));
            [_mm256_shuffle_ps::<0x88>(first, second), _mm256_shuffle_ps::<0xDD>(first, second)]
        })
    }

    #[inline(always)]
    fn rotate(self, row: Row) -> Row {
        // SAFETY: `self` proves AVX2.
        transmute!(unsafe { _mm256_permutevar8x32_epi32(transmute!(row), _mm256_setr_epi32(7, 0, 1, 2, 3, 4, 5, 6)) })
    }

    #[inline(always)]
    fn interleave(self, even: Row, odd: Row) -> [u32; 16] {
        // SAFETY: `self` proves AVX2.
        transmute!(unsafe {
            let (even, odd) = (transmute!(even), transmute!(odd));
            let (low, high) = (_mm256_unpacklo_epi32(even, odd), _mm256_unpackhi_epi32(even, odd));
            [_mm256_permute2x128_si256::<0x20>(low, high), _mm256_permute2x128_si256::<0x31>(low, high)]
        })
    }
}
