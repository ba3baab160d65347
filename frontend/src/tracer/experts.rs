//! Writes down a mixture of experts.

use std::collections::BTreeMap;

use vttc_ir::elementwise::X;
use vttc_ir::{ExpertOp, Expression, Op, Precision, Routing, Slice, ValueId};

use super::{Plane, Tracer};
use crate::checkpoint::Tensor;

/// The weights that are one matrix for each expert, all of one shape and encoding, wherever those lie in the files.
pub type Stacks = BTreeMap<String, Vec<Tensor>>;

/// A layer of experts. Biases are added wherever the file has them.
#[derive(Clone)]
pub struct Mixture<'a> {
    pub experts: usize,
    /// Of each expert's hidden values.
    pub width: usize,
    /// `biased` and `scaled` are set if the file has `exp_probs_b.bias` and `ffn_down_exps.scale`.
    pub routing: Routing,
    /// What an expert's last matrix multiplies: an expression of its gate `X` and its up `Y`. One that reads only `X` is
    /// for experts without a gate, and `X` is then the up.
    pub activation: Expression,
    /// Of a network with the same activation that every token goes through. `ffn_gate_inp_shexp` weighs it, if it is there.
    pub shared_width: Option<usize>,
    /// What the router reads, if not the experts' input.
    pub router_input: Option<Plane<'a>>,
    /// Is added to the result, which is quicker than an op of its own.
    pub residual: Option<Plane<'a>>,
}

impl<'a> Plane<'a> {
    /// Passes through a layer of experts.
    pub fn mixture(self, mixture: Mixture<'a>) -> Plane<'a> {
        let (tracer, &Mixture { experts, width, ref activation, .. }) = (self.tracer, &mixture);
        let route = mixture.router_input.unwrap_or(self).route(&mixture);
        let layer = Layer { tracer, experts, route };

        let names: &[&str] = if activation.reads(1) { &["ffn_gate", "ffn_up"] } else { &["ffn_up"] };
        // Matrices that take the same form of the input share it.
        let mut inputs = BTreeMap::new();
        let hidden = names.iter().map(|name| {
            let (weights, quantise) = layer.matrices(name, width, self.width);
            let label = if inputs.is_empty() { "ffn_exps_input" } else { "ffn_up_exps_input" };
            let x = *inputs.entry(quantise).or_insert_with(|| layer.dispatch(X, quantise, label, &[self.id]));
            layer.product(name, x, weights, width)
        });
        let hidden: Vec<Option<ValueId>> = hidden.collect();
        let (weights, quantise) = layer.matrices("ffn_down", self.width, width);
        let gated = layer.dispatch(activation.clone(), quantise, "ffn_exps_gated", &hidden);
        let mut operands = vec![layer.product("ffn_down", gated, weights, self.width), route];

        let shared = mixture.shared_width.map(|width| self.shared_expert(activation, width));
        match (shared, mixture.residual) {
            (Some(shared), residual) if tracer.has(&tracer.scoped("ffn_gate_inp_shexp.weight")) => {
                operands.extend([shared.id, self.linear("ffn_gate_inp_shexp", 1).id]);
                operands.extend(residual.map(|residual| residual.id));
            }
            (Some(shared), Some(residual)) => operands.push(shared.plus(residual, "ffn_shexp_residual").id),
            (shared, residual) => operands.extend(shared.or(residual).map(|plane| plane.id)),
        }
        let id = tracer.add(Op::Experts(ExpertOp::Combine), tracer.scoped("ffn_exps"), &operands);
        Plane { id, stem: "ffn_exps", ..self }
    }

    /// Multiplies a slice of each head by that head's own matrix of `NAME.weight`, which gives `rows` values.
    pub fn head_linear(self, name: &'static str, slice: Slice, rows: usize) -> Plane<'a> {
        let (tracer, experts) = (self.tracer, self.width / slice.stride);
        let route = tracer.once(Op::Experts(ExpertOp::RouteToAll { experts }), "all_heads");
        let (layer, tensor) = (Layer { tracer, experts, route }, tracer.scoped(&format!("{name}.weight")));
        let (weights, quantise) =
            layer.stacked(layer.matrices_of(&tensor, rows, slice.length), tensor, rows, slice.length);
        let add = |op, label: &str, operands: &[_]| tracer.add(Op::Experts(op), tracer.scoped(label), operands);
        let dealt = add(ExpertOp::Deal { slice, quantise }, &format!("{name}_input"), &[self.id, route]);
        let product = add(ExpertOp::Product, name, &[dealt, weights, route]);
        let id = add(ExpertOp::Join, &format!("{name}_joined"), &[product, route]);
        Plane { id, width: experts * rows, stem: name, ..self }
    }

    fn route(self, &Mixture { experts, routing, .. }: &Mixture) -> Option<ValueId> {
        let has = |name: &str| self.tracer.has(&self.tracer.scoped(name));
        // A scale comes before its expert's bias, so only without one is it a factor of the expert's weight.
        let (biased, scaled) = (has("exp_probs_b.bias"), has("ffn_down_exps.scale") && !has("ffn_down_exps.bias"));
        let names = [biased.then_some("exp_probs_b.bias"), scaled.then_some("ffn_down_exps.scale")];
        let vectors: Vec<_> = names.into_iter().flatten().map(|name| self.tracer.vector(name, experts)).collect();
        let op = Op::Experts(ExpertOp::Route(Routing { biased, scaled, ..routing }));
        self.linear("ffn_gate_inp", experts).then(op, "ffn_route", &vectors).id
    }

    fn shared_expert(self, activation: &Expression, width: usize) -> Plane<'a> {
        let gate = activation.reads(1).then(|| self.linear("ffn_gate_shexp", width));
        let (op, up) = (Op::Elementwise(activation.clone()), self.linear("ffn_up_shexp", width));
        let gated = gate.unwrap_or(up).then(op, "ffn_shexp_gated", gate.map(|_| up.id).as_slice());
        gated.linear("ffn_down_shexp", self.width)
    }
}

/// The routed experts of one block.
struct Layer<'a> {
    tracer: &'a Tracer<'a>,
    experts: usize,
    route: Option<ValueId>,
}

impl Layer<'_> {
    fn dispatch(
        &self,
        expression: Expression,
        quantise: Option<Precision>,
        label: &str,
        values: &[Option<ValueId>],
    ) -> Option<ValueId> {
        let op = Op::Experts(ExpertOp::Dispatch { expression, quantise });
        self.tracer.add(op, self.tracer.scoped(label), &[values, &[self.route]].concat())
    }

    fn product(&self, stem: &str, x: Option<ValueId>, weights: Option<ValueId>, rows: usize) -> Option<ValueId> {
        let (tracer, mut operands) = (self.tracer, vec![x, weights, self.route]);
        let name = tracer.scoped(&format!("{stem}_exps.bias"));
        if tracer.has(&name) {
            let whole = self.of_shape(&name, &[rows, self.experts]);
            operands.push(whole.and_then(|whole| {
                let vector = Tensor { shape: vec![rows * self.experts], ..whole };
                tracer.record.borrow_mut().parts.insert(name.clone(), vector);
                tracer.weight(name, 1, rows * self.experts)
            }));
        }
        tracer.add(Op::Experts(ExpertOp::Product), tracer.scoped(&format!("{stem}_exps")), &operands)
    }

    /// The experts' matrices as one weight, and whether they take integers. Plane-type selection sets the precision.
    fn matrices(&self, stem: &str, rows: usize, columns: usize) -> (Option<ValueId>, Option<Precision>) {
        let name = self.tracer.scoped(&format!("{stem}_exps.weight"));
        self.stacked(self.stack(stem, &name, rows, columns), name, rows, columns)
    }

    fn matrices_of(&self, name: &str, rows: usize, columns: usize) -> Option<Vec<Tensor>> {
        let whole = self.source(name, &[columns, rows, self.experts])?;
        Some((0..self.experts).map(|expert| whole.rows(expert * rows..(expert + 1) * rows)).collect())
    }

    fn stacked(
        &self,
        stack: Option<Vec<Tensor>>,
        name: String,
        rows: usize,
        columns: usize,
    ) -> (Option<ValueId>, Option<Precision>) {
        let (tracer, Some(stack)) = (self.tracer, stack) else { return (None, None) };
        let encoding = stack[0].encoding;
        if stack.iter().any(|matrix| matrix.encoding != encoding) {
            tracer.refuse(format!("the experts of `{name}` are not all of one type; quantise the model again"));
        }
        let id = tracer.add(Op::Weight { encoding, rows: rows * self.experts, columns }, name.clone(), &[]);
        let record = &mut *tracer.record.borrow_mut();
        record.weights.insert(name.clone(), id);
        record.stacks.insert(name, stack);
        (id, (!encoding.is_dense()).then(Precision::default))
    }

    /// A file has them in one tensor, or together with the other half of a joined one, or in a tensor each.
    fn stack(&self, stem: &str, name: &str, rows: usize, columns: usize) -> Option<Vec<Tensor>> {
        let (tracer, joined) = (self.tracer, self.tracer.scoped("ffn_gate_up_exps.weight"));
        let alone = |expert: usize| tracer.scoped(&format!("{stem}.{expert}.weight"));
        let half = ["ffn_gate", "ffn_up"].iter().position(|&part| part == stem).filter(|_| tracer.has(&joined));
        if half.is_none() && !tracer.has(name) && tracer.has(&alone(0)) {
            return (0..self.experts).map(|expert| self.source(&alone(expert), &[columns, rows])).collect();
        }
        if half.is_some() && tracer.has(name) {
            tracer.refuse(format!("tensor `{name}` is there twice: alone, and as a part of `{joined}`"));
        }
        if half.is_some() && tracer.has(&tracer.scoped("ffn_gate_up_exps.bias")) {
            tracer.refuse(format!("a bias on the joined tensor `{joined}` is not supported; convert it unjoined"));
        }
        let (name, first, stride) = half.map_or((name, 0, rows), |half| (&joined, half * rows, 2 * rows));
        let whole = self.source(name, &[columns, stride, self.experts])?;
        Some((0..self.experts).map(|expert| expert * stride + first).map(|row| whole.rows(row..row + rows)).collect())
    }

    /// A tensor that is read under another name.
    fn source(&self, name: &str, expected: &[usize]) -> Option<Tensor> {
        self.tracer.record.borrow_mut().weights.insert(name.into(), None);
        self.of_shape(name, expected)
    }

    fn of_shape(&self, name: &str, expected: &[usize]) -> Option<Tensor> {
        let tracer = self.tracer;
        let length = |shape: &[usize], dimension: usize| shape.get(dimension).copied().unwrap_or(1);
        let has_shape =
            |shape: &[usize]| (0..crate::limits::DIMENSIONS).all(|at| length(shape, at) == length(expected, at));
        match tracer.tensors.get(name) {
            Some(tensor) if has_shape(&tensor.shape) => return Some(tensor.clone()),
            Some(Tensor { shape, .. }) => {
                tracer.refuse(format!("tensor `{name}` has the shape {shape:?}, but the settings imply {expected:?}"))
            }
            None => tracer.refuse(format!("tensor `{name}` is missing")),
        }
        None
    }
}
