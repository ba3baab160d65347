//! A small model's mixtures of experts.

use crate::Value;

/// They take the place of every block's feed-forward network, and each is as wide as that.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Experts {
    pub count: usize,
    pub chosen: usize,
    /// The width of a shared expert with a gate, as Qwen3.5 has.
    pub shared: Option<usize>,
    /// Each expert's gate and up matrices are in one tensor.
    pub joined: bool,
    /// The router and each matrix have a bias.
    pub biased: bool,
}

impl Experts {
    pub fn new(chosen: usize, count: usize) -> Experts {
        Experts { count, chosen, ..Experts::default() }
    }

    pub(crate) fn settings(self, width: usize) -> Vec<(&'static str, Value)> {
        let counts = [("expert_count", self.count), ("expert_used_count", self.chosen)];
        let shared = self.shared.map(|shared| ("expert_shared_feed_forward_length", shared));
        let all = counts.into_iter().chain([("expert_feed_forward_length", width)]).chain(shared);
        all.map(|(key, value)| (key, value.into())).collect()
    }

    pub(crate) fn shapes(self, hidden: usize, width: usize) -> Vec<(&'static str, Vec<usize>)> {
        let count = self.count;
        let mut shapes =
            vec![("ffn_gate_inp.weight", vec![hidden, count]), ("ffn_down_exps.weight", vec![width, hidden, count])];
        match self.joined {
            true => shapes.push(("ffn_gate_up_exps.weight", vec![hidden, 2 * width, count])),
            false => {
                shapes.extend(["ffn_gate_exps.weight", "ffn_up_exps.weight"].map(|it| (it, vec![hidden, width, count])))
            }
        }
        if self.biased {
            shapes.extend(["ffn_gate_exps.bias", "ffn_up_exps.bias"].map(|name| (name, vec![width, count])));
            shapes.extend([("ffn_down_exps.bias", vec![hidden, count]), ("ffn_gate_inp.bias", vec![count])]);
        }
        if let Some(shared) = self.shared {
            shapes.extend(["ffn_gate_shexp.weight", "ffn_up_shexp.weight"].map(|name| (name, vec![hidden, shared])));
            shapes
                .extend([("ffn_down_shexp.weight", vec![shared, hidden]), ("ffn_gate_inp_shexp.weight", vec![hidden])]);
        }
        shapes
    }
}
