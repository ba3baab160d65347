//! Random weights with which every tensor moves the logits, and rounding does not.

use std::io::{self, Write};

use vttc_ir::{Encoding, blocks};

use crate::{Random, Tensor};

const LOGIT_SPREAD: f32 = 2.5;

/// Chooses each tensor's values from its name and shape.
#[derive(Clone, Copy)]
pub struct Filler {
    pub seed: u64,
    /// The depth of the model. Deep ones add less in each block, or they would be chaotic.
    pub blocks: usize,
}

impl Filler {
    pub fn data(&self, tensor: &Tensor) -> Vec<u8> {
        let mut random = Random::named(self.seed, &tensor.name);
        let (name, count) = (tensor.name.as_str(), tensor.shape.iter().product::<usize>());
        if tensor.shape.len() > 1 {
            return blocks::random_blocks(tensor.encoding(), random.bits(), count, self.spread(tensor));
        }
        assert_eq!(tensor.encoding(), Encoding::F32, "the vector {name} must be F32");
        let value = |index: usize| match name {
            // Mixed signs keep a tied head from always choosing the token that it was given.
            "output_norm.weight" => {
                [-1.0, 1.0][random.below(2)] * random.between(0.5, 1.5) * LOGIT_SPREAD / (count as f32).sqrt()
            }
            "rope_freqs.weight" => 1.0 + 7.0 * index as f32 / count as f32,
            _ if name.ends_with("norm.weight") => random.between(0.5, 1.5),
            _ if name.ends_with("ffn_gate_inp_shexp.weight") => random.between(-2.0, 2.0) / (count as f32).sqrt(),
            // Heads that remember from about one token to about fifty.
            _ if name.ends_with("ssm_a") => -1.0 / random.between(1.0, 7.0).powi(2),
            _ => random.between(-0.8, 0.8),
        };
        (0..count).map(value).flat_map(f32::to_le_bytes).collect()
    }

    /// Writes a tensor of any size at the speed of copying, by drawing runs of blocks from a small pool.
    pub fn stream(&self, tensor: &Tensor, out: &mut impl Write) -> io::Result<()> {
        const POOL_RUNS: usize = 1024;
        let (encoding, count) = (tensor.encoding(), tensor.shape.iter().product::<usize>());
        let run = 1 << count.trailing_zeros().min(8);
        if tensor.shape.len() == 1 || count <= POOL_RUNS * run {
            return out.write_all(&self.data(tensor));
        }
        let mut random = Random::named(self.seed, &tensor.name);
        let pool = blocks::random_blocks(encoding, random.bits(), POOL_RUNS * run, self.spread(tensor));
        let runs: Vec<&[u8]> = pool.chunks(encoding.row_bytes(run)).collect();
        (0..count / run).try_for_each(|_| out.write_all(runs[random.below(POOL_RUNS)]))
    }

    /// The standard deviation of a matrix's weights.
    fn spread(&self, tensor: &Tensor) -> f32 {
        if ["token_embd.weight", "output.weight"].contains(&tensor.name.as_str()) {
            return 1.0;
        }
        let depth = (4.0 / self.blocks as f32).min(1.0).sqrt();
        let gain = match tensor.name.split('.').nth(2) {
            Some("attn_output") => 0.7 * depth,
            Some("ffn_down" | "ffn_down_exps" | "ffn_down_shexp") => 0.6 * depth,
            // A sharp router gives little weight to the last expert, which rounding may swap for another.
            Some("ffn_gate_inp") => 2.0,
            Some("ssm_out") => 0.5 * depth,
            _ => 1.0,
        };
        gain / (tensor.shape[0] as f32).sqrt()
    }
}
