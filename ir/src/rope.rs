//! The angles of RoPE, with the f32 arithmetic of ggml's `ggml_rope_cache_init`. `libm` gives every machine the same bits.

use std::f32::consts::TAU;

use crate::{Gain, Pairing, Rope, RopeScaling};

impl Rope {
    /// The cosine and sine of each pair at `position`. `divisors` has an entry for each pair.
    pub fn angles(&self, position: usize, divisors: Option<&[f32]>) -> Vec<(f32, f32)> {
        let ratio = libm::powf(self.base, -2.0 / self.rotary as f32);
        let (slowing, blended, magnitude) = match self.scaling {
            RopeScaling::None => (1.0, None, 1.0),
            RopeScaling::Linear { factor } => (1.0 / factor, None, 1.0),
            RopeScaling::Yarn { factor, original_context, beta_fast, beta_slow, magnitude } => {
                let first = self.pair_that_turns(beta_fast, original_context).floor().max(0.0);
                let last = self.pair_that_turns(beta_slow, original_context).ceil().min(self.rotary as f32 - 1.0);
                (1.0 / factor, Some((first, (last - first).max(0.001))), magnitude)
            }
        };
        let magnitude = match self.gain {
            Gain::None => magnitude,
            Gain::Constant(gain) => magnitude * gain,
            Gain::Stepped { rate, period } => magnitude * (1.0 + rate * libm::logf((1 + position / period) as f32)),
        };
        let undivided = std::iter::successors(Some(position as f32), |angle| Some(angle * ratio));
        let turn = |(pair, undivided): (usize, f32)| {
            let unscaled = undivided / divisors.map_or(1.0, |divisors| divisors[pair]);
            let kept = blended.map_or(0.0, |(first, span)| 1.0 - ((pair as f32 - first) / span).clamp(0.0, 1.0));
            let (sin, cos) = libm::sincosf(slowing * unscaled * (1.0 - kept) + unscaled * kept);
            (cos * magnitude, sin * magnitude)
        };
        undivided.take(self.rotary / 2).enumerate().map(turn).collect()
    }

    /// Where in a head the two values of a pair lie.
    pub fn places(&self, pair: usize) -> (usize, usize) {
        match self.pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + self.rotary / 2),
        }
    }

    /// The pair, as a real number, that makes `turns` full turns over `context` positions.
    fn pair_that_turns(&self, turns: f32, context: usize) -> f32 {
        self.rotary as f32 * libm::logf(context as f32 / (turns * TAU)) / (2.0 * libm::logf(self.base))
    }
}
