//! Tells a router's near-tie from a fault.
//!
//! Where two experts score almost alike, rounding may swap them, and all that follows then differs by far more than
//! rounding. So the reference is given the device's experts, as it is given the device's tokens, if they are a near-tie.

use std::collections::HashMap;

use serde::Serialize;
use vttc_ir::reference::experts::Router;
use vttc_ir::{ExpertOp, Op, ValueId};

use crate::arms::Run;
use crate::reference::Reference;

/// By the route's name and the position: the experts that the device chose.
pub type Choices = HashMap<(String, usize), Vec<usize>>;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Tally {
    /// One for each layer of experts at each position.
    pub routes: usize,
    /// The reference chose other experts, but would not if the device's scored higher by the band.
    pub near_ties: usize,
    pub divergences: usize,
}

pub struct Follower<'a> {
    reference: Reference<'a>,
    /// For each row of the reference: its run, and its position.
    rows: Vec<(usize, usize)>,
    runs: &'a [Run],
    /// In nats.
    band: f32,
    scores: HashMap<ValueId, Vec<f32>>,
    pub tally: Tally,
    /// For each run, the first position with a divergence.
    pub first_divergences: Vec<Option<usize>>,
}

impl<'a> Follower<'a> {
    /// The reference runs a sequence of each of these lengths, one for each run. `band` is in millinats.
    pub fn new(
        reference: Reference<'a>,
        runs: &'a [Run],
        lengths: impl Iterator<Item = usize>,
        band: f64,
    ) -> Follower<'a> {
        let rows = lengths.enumerate().flat_map(|(run, length)| (0..length).map(move |position| (run, position)));
        Follower {
            reference,
            rows: rows.collect(),
            runs,
            band: band as f32 / 1000.0,
            scores: HashMap::new(),
            tally: Tally::default(),
            first_divergences: vec![None; runs.len()],
        }
    }

    /// To be shown each of the reference's values.
    pub fn observe(&mut self, value: ValueId, rows: &mut [f32]) {
        let Reference { graph, weights, .. } = self.reference;
        if graph.users(value).any(|user| matches!(graph[user].op, Op::Experts(ExpertOp::Route(_)))) {
            self.scores.insert(value, rows.to_vec());
        }
        let Op::Experts(ExpertOp::Route(routing)) = graph[value].op else { return };
        let operands = graph.operands(value);
        let experts = graph[operands[0]].ty.width();
        let router = Router::new(routing, |operand| {
            let mut vector = vec![0.0; experts];
            weights.decode_rows(&graph[operands[operand]].name, 0..1, &mut vector);
            vector
        });
        let scores = self.scores.remove(&operands[0]).unwrap_or_default();
        let each = scores.chunks(experts).zip(rows.chunks_mut(2 * routing.chosen));
        for (&(run, position), (scores, route)) in self.rows.iter().zip(each) {
            let Some(chosen) = self.runs[run].choices.get(&(graph[value].name.clone(), position)) else { continue };
            let agrees_with_a_lead_of = |lead: f32| {
                let moved =
                    |(expert, score): (usize, &f32)| score + lead * if chosen.contains(&expert) { 0.5 } else { -0.5 };
                let ranking = router.ranking(&scores.iter().enumerate().map(moved).collect::<Vec<f32>>());
                ranking[..routing.chosen].iter().all(|expert| chosen.contains(expert))
            };
            self.tally.routes += 1;
            if agrees_with_a_lead_of(0.0) {
                continue;
            }
            if agrees_with_a_lead_of(self.band) {
                self.tally.near_ties += 1;
                route.copy_from_slice(&router.row(scores, chosen));
            } else {
                self.tally.divergences += 1;
                let first = &mut self.first_divergences[run];
                *first = Some(first.map_or(position, |first| first.min(position)));
            }
        }
    }
}
