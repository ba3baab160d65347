//! What a tile's scales make of the sums of four tokens.

use std::arch::x86_64::*;

use vttc_plan::tile::Scales;
use zerocopy::transmute;

use super::{QUAD, Token};
use crate::host::product::{Block, Tile};

/// For each token, the sum over the spans of a value times its scale.
#[derive(Clone, Copy)]
pub struct Chains([[__m512; 2]; QUAD]);

impl Chains {
    /// Adding to -0 changes nothing, so they start as if with their first term.
    #[inline]
    #[target_feature(enable = "avx512f")]
    pub fn new() -> Chains {
        Chains([[_mm512_set1_ps(-0.0); 2]; QUAD])
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    pub fn plus(mut self, more: Chains) -> Chains {
        for (chain, more) in self.0.as_flattened_mut().iter_mut().zip(more.0.as_flattened()) {
            *chain = _mm512_add_ps(*chain, *more);
        }
        self
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    pub fn minus(mut self, less: Chains) -> Chains {
        for (chain, less) in self.0.as_flattened_mut().iter_mut().zip(less.0.as_flattened()) {
            *chain = _mm512_sub_ps(*chain, *less);
        }
        self
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    pub fn link(&mut self, values: [[__m512; 2]; QUAD], scales: &[f32; 32], fuses: bool) {
        let scales: [__m512; 2] = transmute!(*scales);
        let links = self.0.as_flattened_mut().iter_mut().zip(values.as_flattened()).enumerate();
        if fuses {
            for (index, (chain, value)) in links {
                *chain = _mm512_fmadd_ps(*value, scales[index % 2], *chain);
            }
        } else {
            for (index, (chain, value)) in links {
                *chain = _mm512_add_ps(_mm512_mul_ps(*value, scales[index % 2]), *chain);
            }
        }
    }
}

/// The last steps of [`Tile::add_terms`].
#[inline]
#[target_feature(enable = "avx512f")]
pub(super) fn finish(tile: &Tile, sums: Chains, quad: &[Token; QUAD], blocks: &[Block], totals: &mut [[f32; 32]]) {
    let mut minima = Chains::new();
    for (span, scales) in
        tile.scales.minima.iter().enumerate().take(tile.spans * usize::from(tile.format.has_minimum()))
    {
        let mut ones = [[_mm512_setzero_ps(); 2]; QUAD];
        for (ones, token) in ones.iter_mut().zip(quad) {
            *ones = [_mm512_set1_ps(token.ones[span]); 2];
        }
        minima.link(ones, scales, tile.fuses);
    }
    let [scale, minimum]: [[__m512; 2]; 2] = transmute!(tile.scales.outer);
    for (((total, block), sums), minima) in totals.iter_mut().zip(blocks).zip(sums.0).zip(minima.0) {
        let (unit, mut halves): (_, [__m512; 2]) = (_mm512_set1_ps(block.unit), transmute!(*total));
        for (at, half) in halves.iter_mut().enumerate() {
            let term = match tile.format.scales {
                Scales::Nested { minimum: false, .. } => _mm512_mul_ps(_mm512_mul_ps(scale[at], unit), sums[at]),
                Scales::Nested { .. } => {
                    let parts = [_mm512_mul_ps(sums[at], scale[at]), _mm512_mul_ps(minima[at], minimum[at])];
                    _mm512_mul_ps(_mm512_sub_ps(parts[0], parts[1]), unit)
                }
                _ => _mm512_mul_ps(_mm512_add_ps(sums[at], minima[at]), unit),
            };
            *half = _mm512_add_ps(*half, term);
        }
        *total = transmute!(halves);
    }
}
