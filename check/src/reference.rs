//! The reference's graphs, and a pass over them that shows progress and can be interrupted.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use anyhow::{Context, Result};
use vttc_codegen_tt::Notes;
use vttc_engine::{Amount, Interrupted, Monitor};
use vttc_ir::{ExpertOp, Graph, Op, Type, ValueId, Weights};

use crate::BAD_NOTES;

#[derive(Clone, Copy)]
pub struct Reference<'a> {
    pub graph: &'a Graph,
    pub weights: &'a dyn Weights,
    pub monitor: &'a dyn Monitor,
}

/// The graph as the model gave it, and as it was scheduled.
pub fn graphs(notes: &Notes) -> Result<[Graph; 2]> {
    let graph = |entry: Option<&(String, String)>| parse(&entry.context(BAD_NOTES)?.1);
    Ok([graph(notes.graphs.first())?, graph(notes.graphs.last())?])
}

/// A graph of a plan's notes, which nothing has checked yet.
pub(crate) fn parse(text: &str) -> Result<Graph> {
    let graph: Graph = text.parse().context(BAD_NOTES)?;
    vttc_ir::verify(&graph).context(BAD_NOTES)?;
    Ok(graph)
}

impl Reference<'_> {
    pub fn vocabulary(&self) -> usize {
        self.graph.logits().map_or(0, |logits| self.graph[logits].ty.width())
    }

    /// The weights that a value's op multiplies by, which is where the time goes.
    pub fn work(&self, value: ValueId) -> u64 {
        match self.graph[value].op {
            Op::MatMul | Op::Product => match self.graph[self.graph.operands(value)[1]].ty {
                Type::Matrix { rows, columns, .. } => (rows * columns) as u64,
                _ => 0,
            },
            Op::Experts(ExpertOp::Product) => {
                (self.graph[value].ty.width() * self.graph[self.graph.operands(value)[1]].ty.width()) as u64
            }
            _ => 0,
        }
    }

    pub fn total_work(&self) -> u64 {
        self.graph.values().map(|value| self.work(value)).sum()
    }

    /// As [`vttc_ir::reference::run`].
    pub fn run(
        &self,
        sequences: &[&[u32]],
        logit_rows: &[usize],
        observe: &mut dyn FnMut(ValueId, &mut [f32]),
    ) -> Result<Vec<f32>> {
        let advance = self.monitor.progress("reference", Amount::Work(self.total_work()));
        let mut observe = |value, rows: &mut [f32]| {
            // The interpreter has no way to stop early, and a pass can take minutes.
            if let Err(interrupted) = self.monitor.check() {
                resume_unwind(Box::new(interrupted));
            }
            observe(value, rows);
            advance(self.work(value));
        };
        let pass = || vttc_ir::reference::run(self.graph, self.weights, sequences, Some(logit_rows), &mut observe);
        match catch_unwind(AssertUnwindSafe(pass)) {
            Ok(logits) => Ok(logits?),
            Err(cause) if cause.is::<Interrupted>() => Err(Interrupted.into()),
            Err(cause) => resume_unwind(cause),
        }
    }
}
