//! A tile, and what its scales make of its integer sums.

use vttc_plan::tile::{Format, Scales};
use zerocopy::{FromBytes, IntoBytes};

use super::activations::Block;
use super::scales::TileScales;
use super::{Ahead, MAX_DIGITS, MAX_TOKENS};
use crate::host::backend::Backend;
use crate::host::vectors::{add, lanes, mul};

/// For each block and span, each output's sum of weights times activations.
#[derive(FromBytes, IntoBytes)]
#[repr(C, align(64))]
pub struct SpanSums(pub [[[i32; 32]; 16]; MAX_TOKENS * MAX_DIGITS]);

#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub format: &'a Format,
    #[allow(dead_code, reason = "only a backend that prefetches reads it")]
    pub stored: &'a [u8],
    #[allow(dead_code, reason = "only a backend that prefetches reads it")]
    pub ahead: Ahead,
    /// Its sheets, widened to 2 or 4 bits.
    pub codes: [&'a [u8]; 2],
    pub scales: &'a TileScales,
    pub columns: usize,
    pub spans: usize,
    pub legs: usize,
    /// See [`Format::fuses`].
    pub fuses: bool,
}

/// The sum over some spans of a value for each lane times its scale.
macro_rules! chain {
    ($tile:expr, $scales:expr, $spans:expr, |$span:ident, $lane:ident| $value:expr) => {{
        // Adding to -0 changes nothing, so this starts as if with its first term.
        let (mut chain, spans) = ([-0f32; 32], $spans.start..$spans.end.min(16));
        if $tile.fuses {
            for $span in spans {
                chain = lanes!(32, |$lane| f32::mul_add($value, $scales[$span][$lane], chain[$lane]));
            }
        } else {
            for $span in spans {
                chain = lanes!(32, |$lane| add::<B>(mul::<B>($value, $scales[$span][$lane]), chain[$lane]));
            }
        }
        chain
    }};
}

impl Tile<'_> {
    /// The spans of a leg.
    #[inline(always)]
    pub fn leg(&self, leg: usize) -> std::ops::Range<usize> {
        let each = self.spans >> (self.legs / 2);
        leg * each..(leg + 1) * each
    }

    /// Adds a leg to the sum of those before it. With more than two, what an addition rounds off goes into the next leg, so that the
    /// whole is rounded once. Both start as -0.
    #[inline(always)]
    pub fn add_leg<T: Copy>(
        &self,
        [sum, error]: &mut [T; 2],
        leg: T,
        add: impl Fn(T, T) -> T,
        sub: impl Fn(T, T) -> T,
    ) {
        if self.legs <= 2 {
            return *sum = add(*sum, leg);
        }
        let (before, leg) = (*sum, add(leg, *error));
        *sum = add(before, leg);
        *error = add(sub(before, *sum), leg);
    }

    /// Adds the tile's term to each token's totals.
    #[inline(always)]
    pub fn add_terms<B: Backend>(&self, blocks: &[Block], sums: &mut SpanSums, totals: &mut [[f32; 32]]) {
        let ((blocks, low), (sums, low_sums)) = (blocks.split_at(totals.len()), sums.0.split_at_mut(totals.len()));
        for (token, ((total, block), sums)) in totals.iter_mut().zip(blocks).zip(sums).enumerate() {
            if !low.is_empty() {
                for (sum, low) in sums[..self.spans].as_flattened_mut().iter_mut().zip(low_sums[token].as_flattened()) {
                    *sum = sum.wrapping_add(*low);
                }
            }
            let mut legs = [[-0.0; 32]; 2];
            for leg in 0..self.legs {
                self.add_leg(
                    &mut legs,
                    chain!(self, self.scales.spans, self.leg(leg), |span, i| sums[span][i] as f32),
                    #[inline(always)]
                    |a, b| lanes!(32, |i| add::<B>(a[i], b[i])),
                    #[inline(always)]
                    |a, b| lanes!(32, |i| add::<B>(a[i], -b[i])),
                );
            }
            self.add_term::<B>(&legs[0], &block.ones(low.get(token)), block.unit, total);
        }
    }

    /// Adds one token's term, given the chain of its sums times their scales, and the sums of its activations alone.
    #[inline(always)]
    pub fn add_term<B: Backend>(&self, chain: &[f32; 32], ones: &[f32; 16], unit: f32, total: &mut [f32; 32]) {
        let spans = 0..if self.format.has_minimum() { self.spans } else { 0 };
        let minima = chain!(self, self.scales.minima, spans, |span, i| ones[span]);
        let [scale, minimum] = &self.scales.outer;
        macro_rules! add_to_total {
            (|$i:ident| $term:expr) => {
                for $i in 0..32 {
                    total[$i] = add::<B>(total[$i], $term);
                }
            };
        }
        match self.format.scales {
            Scales::Nested { minimum: false, .. } => add_to_total!(|i| mul::<B>(mul::<B>(scale[i], unit), chain[i])),
            Scales::Nested { .. } => {
                add_to_total!(|i| mul::<B>(
                    add::<B>(mul::<B>(chain[i], scale[i]), -mul::<B>(minima[i], minimum[i])),
                    unit
                ))
            }
            _ => add_to_total!(|i| mul::<B>(add::<B>(chain[i], minima[i]), unit)),
        }
    }
}
