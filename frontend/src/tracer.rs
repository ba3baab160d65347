//! The handles with which an architecture is written down. A missing or misshapen tensor is noted and tracing goes
//! on, so a tracer has no error paths and one error names every offender.

mod constants;
mod drafts;
mod experts;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;

use vttc_ir::elementwise::{Function, X, Y};
use vttc_ir::{Attention, CacheType, DeltaRule, Expression, Graph, Op, Rope, Slice, StateSpace, ValueId};

pub use self::constants::ShortDivisors;
pub use self::experts::{Mixture, Stacks};
use crate::checkpoint::{Checkpoint, Tensor, Tensors};
use crate::files::Buffer;

pub struct Tracer<'a> {
    tensors: &'a Tensors,
    buffers: &'a [&'a [u8]],
    /// The block being traced, which prefixes names.
    block: Cell<Option<usize>>,
    record: RefCell<Record>,
}

#[derive(Default)]
pub struct Record {
    pub graph: Graph,
    /// Every tensor that was asked for.
    pub weights: BTreeMap<String, Option<ValueId>>,
    /// The parts of joined tensors, under the names that they have in a file that keeps them apart.
    pub parts: Tensors,
    pub stacks: Stacks,
    /// The bytes of the parts that no file holds. They follow the checkpoint's buffers.
    pub computed: Vec<Buffer>,
    pub short_divisors: Option<ShortDivisors>,
    pub problems: Vec<String>,
}

/// A value for each token.
#[derive(Clone, Copy)]
pub struct Plane<'a> {
    tracer: &'a Tracer<'a>,
    /// `None` downstream of a problem.
    id: Option<ValueId>,
    width: usize,
    /// The projection that it came from, after which later ops are labelled.
    stem: &'static str,
}

const EMBEDDING: &str = "token_embd.weight";
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";

impl<'a> Tracer<'a> {
    pub fn new(Checkpoint { tensors, buffers, .. }: &'a Checkpoint) -> Tracer<'a> {
        Tracer { tensors, buffers, block: Cell::new(None), record: RefCell::default() }
    }

    pub fn finish(&self) -> Record {
        self.record.take()
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.tensors.contains_key(tensor) || self.record.borrow().parts.contains_key(tensor)
    }

    /// Whether the block that is being traced has this tensor.
    pub fn block_has(&self, tensor: &str) -> bool {
        self.has(&self.scoped(tensor))
    }

    /// Each token's row of the table `NAME.weight`.
    pub fn embed(&'a self, name: &'static str, vocabulary: usize, width: usize) -> Plane<'a> {
        let token = self.once(Op::Token, "token");
        let table = self.dequantised(format!("{name}.weight"), name, vocabulary, width);
        Plane { tracer: self, id: self.add(Op::Gather, name.into(), &[token, table]), width, stem: name }
    }

    fn scoped(&self, name: &str) -> String {
        self.block.get().map_or_else(|| name.into(), |block| format!("blk.{block}.{name}"))
    }

    fn add(&self, op: Op, name: String, operands: &[Option<ValueId>]) -> Option<ValueId> {
        let operands = operands.iter().copied().collect::<Option<Vec<_>>>()?;
        let record = &mut *self.record.borrow_mut();
        record.graph.add(op, &name, &operands).map_err(|error| record.problems.push(error.to_string())).ok()
    }

    /// An op without operands, which all blocks share.
    fn once(&self, op: Op, name: &str) -> Option<ValueId> {
        let known = {
            let graph = &self.record.borrow().graph;
            graph.values().find(|&value| graph[value].op == op)
        };
        known.or_else(|| self.add(op, name.into(), &[]))
    }

    fn weight(&self, name: String, rows: usize, columns: usize) -> Option<ValueId> {
        if let Some(id) = self.record.borrow().weights.get(&name) {
            return *id;
        }
        let encoding = self.tensor(&name, rows, columns).map(|tensor| tensor.encoding);
        let id = encoding.and_then(|encoding| self.add(Op::Weight { encoding, rows, columns }, name.clone(), &[]));
        self.record.borrow_mut().weights.insert(name, id);
        id
    }

    fn refuse(&self, problem: String) {
        self.record.borrow_mut().problems.push(problem);
    }

    fn tensor(&self, name: &str, rows: usize, columns: usize) -> Option<Tensor> {
        let part = self.record.borrow().parts.get(name).cloned();
        match part.or_else(|| self.tensors.get(name).cloned()) {
            Some(tensor) if tensor.is_matrix(rows, columns) => return Some(tensor),
            Some(Tensor { shape, .. }) => {
                let expected = if rows == 1 { vec![columns] } else { vec![columns, rows] };
                self.refuse(format!("tensor `{name}` has the shape {shape:?}, but the settings imply {expected:?}"));
            }
            None => self.refuse(format!("tensor `{name}` is missing")),
        }
        None
    }

    /// If the file has the tensor `joined.suffix`, makes each `part.suffix` stand for its share of it. `cut` gives
    /// the share with some of the outputs.
    fn separate(
        &self,
        joined: &str,
        parts: &[(&str, usize)],
        suffix: &str,
        [rows, columns]: [usize; 2],
        cut: impl Fn(&Tensor, Range<usize>) -> Option<Tensor>,
    ) {
        let joined = self.scoped(&format!("{joined}.{suffix}"));
        if !self.has(&joined) {
            return;
        }
        let whole = self.tensor(&joined, rows, columns);
        let mut start = 0;
        for (name, width) in parts {
            let name = self.scoped(&format!("{name}.{suffix}"));
            if self.has(&name) {
                self.refuse(format!("tensor `{name}` is there twice: alone, and as a part of `{joined}`"));
            }
            let part = whole.as_ref().and_then(|whole| cut(whole, start..start + width));
            if whole.is_some() && part.is_none() {
                self.refuse(format!("tensor `{joined}` has a block that lies partly in `{name}`; store it as F32"));
            }
            let record = &mut *self.record.borrow_mut();
            match part {
                Some(part) => _ = record.parts.insert(name, part),
                // Its fault has been named, so it is not reported as missing too.
                None => _ = record.weights.insert(name, None),
            }
            start += width;
        }
        self.record.borrow_mut().weights.insert(joined, None);
    }

    fn vector(&self, name: &str, length: usize) -> Option<ValueId> {
        self.weight(self.scoped(name), 1, length)
    }

    fn dequantised(&self, tensor: String, label: &str, rows: usize, columns: usize) -> Option<ValueId> {
        let weight = self.weight(tensor, rows, columns);
        self.add(Op::Dequant, self.scoped(&format!("{label}_dequant")), &[weight])
    }
}

impl<'a> Plane<'a> {
    fn then(self, op: Op, label: &str, others: &[Option<ValueId>]) -> Plane<'a> {
        let operands = [&[self.id], others].concat();
        Plane { id: self.tracer.add(op, self.tracer.scoped(label), &operands), ..self }
    }

    fn then_suffixed(self, op: Op, suffix: &str, others: &[Option<ValueId>]) -> Plane<'a> {
        self.then(op, &format!("{}_{suffix}", self.stem), others)
    }

    /// Passes through `count` blocks. Inside `block`, names are those after `blk.N.`.
    pub fn blocks(self, count: usize, block: impl Fn(Plane<'a>, usize) -> Plane<'a>) -> Plane<'a> {
        let result = (0..count).fold(self, |x, index| {
            self.tracer.block.set(Some(index));
            block(x, index)
        });
        self.tracer.block.set(None);
        result
    }

    /// Multiplies by `NAME.weight`, and adds `NAME.bias` if there is one.
    pub fn linear(self, name: &'static str, width: usize) -> Plane<'a> {
        self.project(self.tracer.scoped(&format!("{name}.weight")), name, width)
    }

    /// Declares that a file may hold the weights or the biases of several projections of this plane, given by name
    /// and width, one after another in the tensor `joined`. [`Plane::linear`] then finds each under its own name.
    pub fn may_join(self, joined: &str, parts: &[(&str, usize)]) {
        let total = parts.iter().map(|(_, width)| width).sum();
        self.tracer.separate(joined, parts, "weight", [total, self.width], |whole, rows| Some(whole.rows(rows)));
        self.tracer.separate(joined, parts, "bias", [1, total], Tensor::values);
    }

    /// The output head. A model without one uses its embedding table. Any `finish`, an expression of the product, comes
    /// before the bias, which may be what suppresses tokens.
    pub fn logits(self, vocabulary: usize, finish: Option<Expression>) -> Plane<'a> {
        let head = if self.tracer.has("output.weight") { "output.weight" } else { EMBEDDING };
        let product = self.product(head.into(), "output", vocabulary);
        finish.map_or(product, |finish| product.map(finish, "output_scaled")).biased()
    }

    fn project(self, tensor: String, stem: &'static str, width: usize) -> Plane<'a> {
        self.product(tensor, stem, width).biased()
    }

    fn product(self, tensor: String, stem: &'static str, width: usize) -> Plane<'a> {
        let matrix = self.tracer.dequantised(tensor, stem, width, self.width);
        Plane { width, stem, ..self.then(Op::MatMul, stem, &[matrix]) }
    }

    fn biased(self) -> Plane<'a> {
        let bias = format!("{}.bias", self.stem);
        if self.tracer.block_has(&bias) {
            self.then_suffixed(Op::Elementwise(X + Y), "biased", &[self.tracer.vector(&bias, self.width)])
        } else {
            self
        }
    }

    pub fn rms_norm(self, name: &str, epsilon: f32) -> Plane<'a> {
        self.head_norm(name, self.width, epsilon)
    }

    /// An RMS norm of each head, all with the same weights.
    pub fn head_norm(self, name: &str, head_dim: usize, epsilon: f32) -> Plane<'a> {
        self.then(Op::RmsNorm { epsilon }, name, &[self.tracer.vector(&format!("{name}.weight"), head_dim)])
    }

    /// An RMS norm of each head that has no weights.
    pub fn bare_norm(self, label: &str, head_dim: usize, epsilon: f32) -> Plane<'a> {
        self.then(Op::RmsNorm { epsilon }, label, &[self.tracer.ones(head_dim)])
    }

    /// An RMS norm whose weights are those of the tensor `name`, times `factor`.
    pub fn scaled_norm(self, name: &str, factor: f32, epsilon: f32) -> Plane<'a> {
        self.then(
            Op::RmsNorm { epsilon },
            &format!("{name}_norm").replace('.', "_"),
            &[self.tracer.scaled_vector(name, self.width, factor)],
        )
    }

    pub fn rope(self, head_dim: usize, rope: Rope) -> Plane<'a> {
        let divisors = rope.divided.then(|| self.tracer.weight(ROPE_DIVISORS.into(), 1, rope.rotary / 2));
        self.then_suffixed(Op::Rope { head_dim, rope }, "rope", divisors.as_slice())
    }

    /// Some of the values, labelled with `suffix`.
    pub fn slice(self, slice: Slice, suffix: &str) -> Plane<'a> {
        Plane { width: self.width / slice.stride * slice.length, ..self.then_suffixed(Op::Slice(slice), suffix, &[]) }
    }

    /// Caches `keys` and `values`, and attends to them with these queries.
    pub fn attend(self, keys: Plane, values: Plane, attention: Attention) -> Plane<'a> {
        self.attend_to([keys.cached(), values.cached()], None, attention)
    }

    pub fn cached(self) -> Plane<'a> {
        self.then_suffixed(Op::Store(CacheType::F32), "cache", &[])
    }

    /// Attends to [`Plane::cached`] keys and values, which may be an earlier block's.
    pub fn attend_to(self, caches: [Plane; 2], latent_queries: Option<Plane>, attention: Attention) -> Plane<'a> {
        let mut operands: Vec<_> = caches.into_iter().chain(latent_queries).map(|plane| plane.id).collect();
        operands.extend(attention.options.sinks.then(|| self.tracer.vector("attn_sinks.weight", attention.heads)));
        let width = attention.heads * attention.value_dim();
        Plane { width, ..self.then(Op::Attention(attention), "attention", &operands) }
    }

    /// The same values, after which later ops are labelled differently.
    pub fn called(self, stem: &'static str) -> Plane<'a> {
        Plane { stem, ..self }
    }

    pub fn conv_silu(self, name: &str, taps: usize) -> Plane<'a> {
        let taps = self.tracer.weight(self.tracer.scoped(&format!("{name}.weight")), self.width, taps);
        let bias = format!("{name}.bias");
        let bias = self.tracer.block_has(&bias).then(|| self.tracer.vector(&bias, self.width));
        self.then(Op::ConvSilu, name, &[&[taps], bias.as_slice()].concat())
    }

    /// Mamba-2 over these joined values, inputs and outputs of the state.
    pub fn state_space(self, intervals: Plane, op: StateSpace) -> Plane<'a> {
        let [a, d] = ["ssm_a", "ssm_d"].map(|name| self.tracer.flattened(name, op.heads, 1));
        let dt_bias = self.tracer.vector("ssm_dt.bias", op.heads);
        let output = self.then(Op::StateSpace(op), "state_space", &[intervals.id, a, dt_bias, d]);
        Plane { width: op.heads * op.head_dim, ..output }
    }

    /// An RMS norm of each of so many equal parts, which have their own weights.
    pub fn group_norm(self, name: &str, groups: usize, epsilon: f32) -> Plane<'a> {
        let weights = self.tracer.flattened(&format!("{name}.weight"), groups, self.width / groups);
        let normed = self.bare_norm(&format!("{name}_bare"), self.width / groups, epsilon);
        normed.then(Op::Elementwise(X * Y), name, &[weights])
    }

    /// The gated delta rule over these joined q, k and v heads.
    pub fn delta_rule(self, alpha: Plane, beta: Plane, rule: DeltaRule) -> Plane<'a> {
        let [a, dt_bias] = ["ssm_a", "ssm_dt.bias"].map(|name| self.tracer.vector(name, rule.value_heads));
        let output = self.then(Op::DeltaRule(rule), "delta_rule", &[alpha.id, beta.id, a, dt_bias]);
        Plane { width: rule.value_heads * rule.head_dim, ..output }
    }

    pub fn apply(self, function: Function) -> Plane<'a> {
        self.then_suffixed(Op::Elementwise(X.then(function)), function.name(), &[])
    }

    pub fn sigmoid(self) -> Plane<'a> {
        self.then_suffixed(Op::Elementwise(X.sigmoid()), "sigmoid", &[])
    }

    pub fn map(self, expression: Expression, label: &str) -> Plane<'a> {
        self.then(Op::Elementwise(expression), label, &[])
    }

    /// An expression of this plane and another.
    pub fn combine(self, expression: Expression, other: Plane, label: &str) -> Plane<'a> {
        self.then(Op::Elementwise(expression), label, &[other.id])
    }

    pub fn times(self, other: Plane, label: &str) -> Plane<'a> {
        self.then(Op::Elementwise(X * Y), label, &[other.id])
    }

    pub fn plus(self, other: Plane, label: &str) -> Plane<'a> {
        self.then(Op::Elementwise(X + Y), label, &[other.id])
    }
}
