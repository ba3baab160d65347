//! A small graph with seeded random weights, and its plan.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use vttc_codegen_tt::{Compiled, Options, Source};
use vttc_ir::blocks::random_blocks;
use vttc_ir::{Encoding, Graph, Module, Op, ValueId};
use vttc_plan::{CheckedPlan, Plan};

pub struct Sketch {
    graph: Graph,
    token: ValueId,
    /// Each weight's standard deviation.
    spreads: Vec<(ValueId, f32)>,
}

impl Sketch {
    pub fn new() -> Sketch {
        let mut graph = Graph::default();
        let token = graph.add(Op::Token, "token", &[]).expect("a token needs no operands");
        Sketch { graph, token, spreads: Vec::new() }
    }

    pub fn op(&mut self, op: Op, operands: &[ValueId]) -> ValueId {
        let name = format!("{}_{}", op.mnemonic(), self.graph.value_count());
        self.graph.add(op, name, operands).expect("the self-test's graphs are well typed")
    }

    pub fn weight(&mut self, encoding: Encoding, rows: usize, columns: usize, spread: f32) -> ValueId {
        let weight = self.op(Op::Weight { encoding, rows, columns }, &[]);
        self.spreads.push((weight, spread));
        weight
    }

    pub fn vector(&mut self, width: usize, spread: f32) -> ValueId {
        self.weight(Encoding::F32, 1, width, spread)
    }

    /// The token's row of a table.
    pub fn gather(&mut self, table: ValueId) -> ValueId {
        let table = self.op(Op::Dequant, &[table]);
        self.op(Op::Gather, &[self.token, table])
    }

    pub fn multiply(&mut self, x: ValueId, matrix: ValueId) -> ValueId {
        let matrix = self.op(Op::Dequant, &[matrix]);
        self.op(Op::MatMul, &[x, matrix])
    }

    /// A product with a new matrix that keeps the size of the values.
    pub fn project(&mut self, x: ValueId, encoding: Encoding, rows: usize) -> ValueId {
        let columns = self.graph[x].ty.width();
        let matrix = self.weight(encoding, rows, columns, (columns as f32).sqrt().recip());
        self.multiply(x, matrix)
    }

    /// Normalises each run of `width` values.
    pub fn norm(&mut self, x: ValueId, width: usize) -> ValueId {
        let vector = self.vector(width, 1.0);
        self.op(Op::RmsNorm { epsilon: 1e-6 }, &[x, vector])
    }

    /// Ends the graph with a norm and the logits.
    pub fn with_head(mut self, x: ValueId, encoding: Encoding, vocabulary: usize) -> Sketch {
        let x = self.norm(x, self.graph[x].ty.width());
        self.project(x, encoding, vocabulary);
        self
    }

    pub fn compile(&self, options: &Options) -> Result<Compiled> {
        let (name, module) = ("self-test", &Module::new(self.graph.clone()));
        let source =
            Source { name, architecture: name, module, context_limit: 1, vocabulary: Vec::new(), skipped: Vec::new() };
        Ok(vttc_codegen_tt::compile(source, options)?)
    }

    pub fn plan(&self, compiled: &Compiled) -> Result<Arc<CheckedPlan>> {
        let mut tensors = HashMap::new();
        for &(weight, spread) in &self.spreads {
            if let Op::Weight { encoding, rows, columns } = self.graph[weight].op {
                let bytes = random_blocks(encoding, weight.index() as u64, rows * columns, spread);
                tensors.insert(self.graph[weight].name.as_str(), (encoding.row_bytes(columns), bytes));
            }
        }
        let rows = |name: &str, rows: std::ops::Range<usize>| {
            let (row_bytes, bytes) = &tensors[name];
            &bytes[rows.start * row_bytes..rows.end * row_bytes]
        };
        let file = tempfile::tempfile().context("cannot make a temporary file; set TMPDIR")?;
        compiled.write(&file, &rows, &|_| Ok(()))?;
        Ok(Arc::new(vttc_plan::check(Plan::map(&file)?)?))
    }
}
