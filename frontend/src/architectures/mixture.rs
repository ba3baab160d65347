//! The settings of a mixture of experts.

use vttc_ir::elementwise::{X, Y};
use vttc_ir::{Routing, Scoring};

use super::Decoder;
use crate::limits;
use crate::tracer::{Mixture, Plane};

const EXPERTS: &str = "expert_count";
const WIDTH: &str = "expert_feed_forward_length";

impl<'a> Decoder<'a> {
    pub fn has_experts(&self) -> bool {
        self.settings.integer(EXPERTS, 0..=limits::EXPERTS).is_some_and(|experts| experts > 0)
    }

    /// The commonest kind: gated experts that are weighed by the softmax of the chosen scores, and no shared one.
    pub fn mixture(&self, block: usize) -> Mixture<'a> {
        let settings = self.settings;
        let experts = settings.count(EXPERTS, limits::EXPERTS);
        let groups = settings.integer("expert_group_count", 0..=limits::EXPERTS).unwrap_or(0);
        if groups > 1 && settings.integer("expert_group_used_count", 0..=limits::EXPERTS) != Some(groups) {
            settings.refuse("expert_group_count", "choosing among groups of experts is not supported");
        }
        let is_stated = settings.get(WIDTH).is_some_and(|width| width.integer() != Some(0));
        Mixture {
            experts,
            width: settings.count_at(if is_stated { WIDTH } else { "feed_forward_length" }, block, limits::WIDTH),
            routing: Routing::softmax(settings.count("expert_used_count", experts)),
            activation: X.then(self.activation()) * Y,
            shared_width: None,
            router_input: None,
            residual: None,
        }
    }

    /// Adds the block's feed-forward network of `h` to `x`, or its experts if the model has any.
    pub fn add_feed_forward(&self, h: Plane<'a>, x: Plane<'a>, block: usize) -> Plane<'a> {
        match self.has_experts() {
            true => h.mixture(Mixture { residual: Some(x), ..self.mixture(block) }),
            false => self.feed_forward(h, block).plus(x, "ffn_residual"),
        }
    }

    /// Adds to `x` what GLM and DeepSeek have: a dense network in the first blocks, and in the others experts whose routing
    /// the file describes, with a shared one.
    pub fn add_late_experts(&self, h: Plane<'a>, x: Plane<'a>, block: usize, usual: Scoring) -> Plane<'a> {
        let dense_blocks = self.settings.integer("leading_dense_block_count", 0..=limits::BLOCKS).unwrap_or(0);
        if !self.has_experts() || block < dense_blocks {
            return self.feed_forward(h, block).plus(x, "ffn_residual");
        }
        let mixture = self.mixture(block);
        let (routing, shared_width) = (self.stated_routing(&mixture, usual), self.shared_width(&mixture));
        h.mixture(Mixture { routing, shared_width, residual: Some(x), ..mixture })
    }

    /// The shared expert's width, or that of as many routed ones as it counts for. `None` if there is none.
    pub fn shared_width(&self, mixture: &Mixture) -> Option<usize> {
        let stated = self.settings.integer("expert_shared_feed_forward_length", 0..=limits::WIDTH);
        let counted = || self.settings.integer("expert_shared_count", 0..=limits::EXPERTS).map(|n| n * mixture.width);
        stated.filter(|&width| width > 0).or_else(counted).filter(|&width| width > 0)
    }

    /// The routing of an architecture whose files describe it. `usual` is for those that name no function.
    pub fn stated_routing(&self, mixture: &Mixture, usual: Scoring) -> Routing {
        let scoring = match self.settings.integer("expert_gating_func", 0..=2) {
            Some(1) => Scoring::Softmax,
            Some(2) => Scoring::Sigmoid,
            _ => usual,
        };
        let is_scale = |scale: &f32| *scale == 0.0 || scale.is_normal() && *scale > 0.0;
        let scale = self.settings.read("expert_weights_scale", "a positive number", |it| it.number().filter(is_scale));
        let normalised = self.settings.flag("expert_weights_norm").unwrap_or(false);
        Routing { scoring, normalised, scale: scale.filter(|&scale| scale > 0.0).unwrap_or(1.0), ..mixture.routing }
    }
}
