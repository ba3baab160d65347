//! One op with its checked inputs.

use std::borrow::Cow;
use std::ops::Range;

use super::{Inputs, attention, elementwise, product, reads_history, recurrent, rowwise};
use crate::infer::infer;
use crate::{Error, Graph, Heads, Op, Rowwise, Type, ValueId, Weights};

pub(crate) struct Call<'a> {
    pub op: &'a Op,
    /// The width of the result.
    pub width: usize,
    pub types: Vec<Type>,
    pub inputs: Inputs<'a>,
    graph: &'a Graph,
    operands: Vec<ValueId>,
    weights: &'a dyn Weights,
}

impl<'a> Call<'a> {
    pub fn new(
        graph: &'a Graph,
        value: ValueId,
        inputs: Inputs<'a>,
        weights: &'a dyn Weights,
    ) -> Result<Call<'a>, Error> {
        let node = &graph[value];
        let operands = graph.operands(value);
        let types = graph.types(&operands);
        let ty = infer(&node.op, &types)?;
        let call = Call { op: &node.op, width: ty.width(), types, inputs, graph, operands, weights };
        let is_computed = ty.has_rows() && !matches!(node.op, Op::Input { .. } | Op::Chips(_));
        let checked = if is_computed { call.check_inputs() } else { Err("it is not computed".into()) };
        checked.map_err(|problem| Error::Input(format!("{value} {:?}: {problem}", node.name)))?;
        Ok(call)
    }

    fn check_inputs(&self) -> Result<(), String> {
        let Inputs { spans, tokens, planes } = self.inputs;
        let rows: usize = spans.iter().map(Range::len).sum();
        let history: usize = spans.iter().map(|span| span.end).sum();
        let expected: Vec<usize> = (self.types.iter().enumerate())
            .filter(|(_, ty)| ty.has_rows())
            .map(|(operand, ty)| ty.width() * if reads_history(self.op, operand) { history } else { rows })
            .collect();
        let found: Vec<usize> = planes.iter().map(|plane| plane.len()).collect();
        if found != expected {
            return Err(format!("its inputs have {found:?} values and should have {expected:?}"));
        }
        if let [Type::Token, Type::Matrix { rows: vocabulary, .. }] = self.types[..] {
            if tokens.len() != rows {
                return Err(format!("there are {} tokens for {rows} positions", tokens.len()));
            }
            if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
                return Err(format!("token {token} is outside the vocabulary of {vocabulary}"));
            }
        }
        Ok(())
    }

    pub fn decode_rows(&self, operand: usize, rows: Range<usize>, out: &mut [f32]) {
        let mut weight = self.operands[operand];
        while self.graph[weight].op == Op::Dequant {
            weight = self.graph.operands(weight)[0];
        }
        self.weights.decode_rows(&self.graph[weight].name, rows, out);
    }

    /// All the numbers of an operand that is a plane or a small weight.
    pub fn operand(&self, operand: usize) -> Cow<'a, [f32]> {
        if let Type::Matrix { rows, columns, .. } = self.types[operand] {
            let mut decoded = vec![0.0; rows * columns];
            self.decode_rows(operand, 0..rows, &mut decoded);
            return decoded.into();
        }
        self.inputs.planes[self.types[..operand].iter().filter(|ty| ty.has_rows()).count()].into()
    }

    /// Each span, with the row at which its sequence starts in an operand that has the whole history.
    pub fn histories(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.inputs.spans.iter().scan(0, |next, span| Some((std::mem::replace(next, *next + span.end), span.clone())))
    }

    /// For each row of the result, the first row of its history and its position.
    pub fn rows(&self) -> Vec<(usize, usize)> {
        self.histories().flat_map(|(first, span)| span.map(move |position| (first, position))).collect()
    }

    pub fn evaluate(&self) -> Vec<f32> {
        match *self.op {
            Op::Token | Op::Input { .. } | Op::Weight { .. } | Op::Dequant | Op::Chips(_) => {
                unreachable!("`new` refuses values that are not computed")
            }
            Op::Gather | Op::PackedGather => self.gather(),
            Op::MatMul | Op::Product => self.product(),
            Op::Attention(shape) => attention::attend(self, &shape),
            Op::ConvSilu => recurrent::convolve(self, |term| term).into_iter().map(rowwise::silu).collect(),
            Op::DeltaRule(shape) | Op::DeltaChunks(shape) => recurrent::delta_rule(self, &shape),
            Op::StateSpace(shape) => super::state_space::evaluate(self, &shape),
            Op::Concat => self.concat(),
            Op::Store(_) => self.operand(0).into_owned(),
            Op::Experts(ref op) => super::experts::evaluate(self, op),
            Op::Elementwise(ref expression) | Op::Rowwise { kind: Rowwise::Elementwise(ref expression), .. } => {
                elementwise::evaluate(self, expression, |value: f32| value)
            }
            Op::RmsNorm { epsilon } | Op::Rowwise { kind: Rowwise::RmsNorm { epsilon }, .. } => {
                rowwise::rms_norm(&self.operand(0), &self.operand(1), epsilon)
            }
            Op::Rope { head_dim, rope } => {
                rowwise::heads(self, &Heads { rope: Some(rope), ..Heads::identity(head_dim) })
            }
            Op::Slice(slice) => rowwise::slice(&self.operand(0), slice),
            Op::Heads(op) => rowwise::heads(self, &op),
        }
    }

    fn concat(&self) -> Vec<f32> {
        let [x, y] = [0, 1].map(|operand| self.inputs.planes[operand].chunks(self.types[operand].width()));
        x.zip(y).flat_map(|(x, y)| [x, y].concat()).collect()
    }

    fn gather(&self) -> Vec<f32> {
        let mut out = vec![0.0; self.inputs.tokens.len() * self.width];
        for (row, &token) in out.chunks_mut(self.width).zip(self.inputs.tokens) {
            self.decode_rows(1, token as usize..token as usize + 1, row);
        }
        out
    }

    fn product(&self) -> Vec<f32> {
        let decode = |rows, out: &mut [f32]| self.decode_rows(1, rows, out);
        let sums = product::multiply(&self.operand(0), self.width, self.types[0].width(), &decode);
        if self.types.len() > 2 { rowwise::pairwise(&sums, &self.operand(2), |x, y| x + y) } else { sums }
    }
}
