//! In a wide step, a norm that only a short expression reads is left to that. Gemma adds such norms to its residual.

use vttc_ir::elementwise::{X, Y};
use vttc_ir::{Op, Rowwise as Kind, ValueId};
use vttc_kernels::RESULT;
use vttc_kernels::ops::rowwise::{AfterNorm, PLANE};

use super::trace::Lowering;

/// The kernel has 16 copies of the expression.
const MOST_PRIMITIVES: usize = 4;

impl Lowering<'_> {
    /// Which of a value's operands is such a norm.
    pub(super) fn norm_within(&self, value: ValueId) -> Option<usize> {
        let graph = self.graph;
        let is_short = matches!(&graph[value].op, Op::Rowwise { kind: Kind::Elementwise(it), quantise: None }
            if it.primitives() <= MOST_PRIMITIVES);
        let operands = Some(value).filter(|_| is_short && self.is_wide()).map(|it| graph.operands(it))?;
        let has_two_planes = matches!(operands[..], [x, y] if x != y && !self.is_weight(x) && !self.is_weight(y));
        let is_own_norm = |&operand: &ValueId| {
            matches!(graph[operand].op, Op::Rowwise { kind: Kind::RmsNorm { .. }, quantise: None })
                && self.only_user(operand).is_some()
                && !self.goes_with_exchange(operand)
        };
        operands.iter().position(is_own_norm).filter(|_| has_two_planes && !self.goes_with_exchange(value))
    }

    pub(super) fn goes_with_expression(&self, norm: ValueId) -> bool {
        self.only_user(norm).and_then(|user| Some(self.graph.operands(user)[self.norm_within(user)?])) == Some(norm)
    }

    pub(super) fn after_norm(&mut self, value: ValueId, nth: usize) {
        let (graph, operands) = (self.graph, self.graph.operands(value));
        let (Op::Rowwise { kind: Kind::Elementwise(expression), .. }, Op::Rowwise { kind, .. }) =
            (&graph[value].op, &graph[operands[nth]].op)
        else {
            unreachable!("it has a norm within")
        };
        let norm = self.rowwise_kernel(operands[nth], kind.clone(), None);
        let mut bound = self.rowwise_inputs(operands[nth], &norm);
        let kernel = AfterNorm { norm, expression: expression.substitute(&if nth == 0 { [X, Y] } else { [Y, X] }) };
        bound.extend([(PLANE, self.input(operands[1 - nth])), (RESULT, self.result(value, &kernel))]);
        self.complete(value, kernel, &bound);
    }
}
