//! The AVX2 path: the same code compiled for wider registers, and a tile's integer sums by hand.

mod tile;

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::Range;

use zerocopy::transmute;

use super::backend::{Backend, Row};
use super::product::{Block, Planes, SpanSums};
use super::worker::Worker;

/// MXCSR's bits that flush subnormal results and operands, as the chip does.
const FLUSH_SUBNORMALS: u32 = 0x8040;

/// Proof that the processor has AVX2.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Avx2> {
        is_x86_feature_detected!("avx2").then_some(Avx2(()))
    }

    pub fn run(self, worker: &mut Worker, command: usize, serial: u64, items: Range<u32>) -> Result<(), String> {
        let mut mode = 0u32;
        // SAFETY: `self` proves AVX2. The float mode changes for one call that is never inlined, and is put back. That
        // call does arithmetic only on a plan's data, so the compiler has folded nothing that the mode would alter.
        unsafe {
            asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack));
            asm!("ldmxcsr [{}]", in(reg) &(mode | FLUSH_SUBNORMALS), options(nostack));
            let result = self.run_flushing(worker, command, serial, items);
            asm!("ldmxcsr [{}]", in(reg) &mode, options(nostack));
            result
        }
    }

    #[inline(never)]
    #[target_feature(enable = "avx2")]
    fn run_flushing(self, worker: &mut Worker, command: usize, serial: u64, items: Range<u32>) -> Result<(), String> {
        worker.run_with(self, command, serial, items)
    }
}

impl Backend for Avx2 {
    const FLUSH: bool = false;

    #[inline(always)]
    fn tile(self, planes: &Planes, tokens: &[Block], sums: &mut SpanSums) {
        // SAFETY: `self` proves AVX2.
        unsafe { tile::sums(planes, tokens, sums) }
    }

    #[inline(always)]
    fn prefetch(self, bytes: &[u8], ahead: usize) {
        // SAFETY: `self` proves AVX2.
        unsafe { tile::prefetch(bytes, ahead) }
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
