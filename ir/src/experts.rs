//! The ops of a mixture of experts: feed-forward networks of one shape, of which each token goes through a few.

use crate::{Expression, Precision, Slice};

/// Each variant's comment starts with its operands. All have kernels, so fusion leaves them as they are.
#[derive(Clone, Debug, PartialEq)]
pub enum ExpertOp {
    /// (a score for each expert, the vector of biases if `biased`, the vector of scales if `scaled`): a route.
    Route(Routing),
    /// (x, y if the expression reads it, route): what each chosen expert's matrix multiplies. A plane goes to all of them.
    Dispatch { expression: Expression, quantise: Option<Precision> },
    /// (x, the experts' matrices one under the other, route, optional vector of their biases one after the other)
    Product,
    /// (x, route, optionally a plane and the one value whose sigmoid is its weight, optional plane to add): the sum of the
    /// chosen experts' values times their weights, and then of the planes, in that order.
    Combine,

    // These make a product with a matrix for each head, as if the heads were experts that every token chooses.
    /// (): the route to all of so many experts, in their order, each with the weight 1.
    RouteToAll { experts: usize },
    /// (x, route): a dispatch in which each choice takes the slice of its own run of the plane.
    Deal { slice: Slice, quantise: Option<Precision> },
    /// (x, route): a plane with the choices' values side by side.
    Join,
}

/// How scores choose and weigh experts. The highest come first, and a tie goes to the lower index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    pub chosen: usize,
    pub scoring: Scoring,
    /// Experts are ranked by their probability plus a bias, and not by their score. The bias is no part of a weight.
    pub biased: bool,
    /// The chosen probabilities are divided by their sum, or by [`Routing::LEAST_SUM`] if that is more.
    pub normalised: bool,
    /// Multiplies every weight.
    pub scale: f32,
    /// Each expert's weight is also multiplied by its entry of a vector.
    pub scaled: bool,
}

/// What makes probabilities of scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// Over all the experts.
    Softmax,
    Sigmoid,
}

impl Routing {
    /// 2^-14, as in llama.cpp.
    pub const LEAST_SUM: f32 = 1.0 / 16384.0;

    /// The weights are the softmax of the chosen scores alone.
    pub fn softmax(chosen: usize) -> Routing {
        Routing { chosen, scoring: Scoring::Softmax, biased: false, normalised: true, scale: 1.0, scaled: false }
    }
}

impl ExpertOp {
    pub fn mnemonic(&self) -> &'static str {
        match self {
            ExpertOp::Route(_) => "route",
            ExpertOp::Dispatch { .. } => "dispatch",
            ExpertOp::Product => "expert_product",
            ExpertOp::Combine => "combine",
            ExpertOp::RouteToAll { .. } => "route_to_all",
            ExpertOp::Deal { .. } => "deal",
            ExpertOp::Join => "join",
        }
    }
}
