//! Rewrites a routine in terms of ops that are one SFPU instruction each, and of labels.

use std::ops::Range;

use vttc_isa::{Asm, Label};
use vttc_plan::lane::functions::{self, Lanes};
use vttc_plan::lane::{CELLS, FIRST_CONSTANT, Inst, S, Test, V, VECTORS, VectorOp};

use super::reorder::must_precede;
use crate::builder::{Routine, Statement, intern};

/// Values are named from here on. That leaves room for the constants that expansions add to a full pool.
const FIRST_NAME: u16 = VECTORS as u16 + 256;

pub enum Item<'r> {
    Vector {
        op: VectorOp,
        to: V,
        from: [V; 3],
    },
    /// Of four vectors or, as the instruction does two groups at once, of eight.
    Transpose {
        to: Vec<V>,
        from: Vec<V>,
    },
    Splat {
        to: V,
        value: S,
    },
    Label(Label),
    Branch {
        test: Test,
        a: S,
        b: S,
        target: Label,
    },
    Other(&'r Statement),
}

impl Item<'_> {
    pub fn reads(&self) -> &[V] {
        match self {
            Item::Vector { op, from, .. } => &from[..op.arity()],
            Item::Transpose { from, .. } => from,
            _ => &[],
        }
    }

    pub fn writes(&self) -> &[V] {
        match self {
            Item::Vector { to, .. } | Item::Splat { to, .. } => std::slice::from_ref(to),
            Item::Transpose { to, .. } => to,
            _ => &[],
        }
    }

    /// Whether another unit reads or writes Dst here.
    pub fn touches_cells(&self) -> bool {
        matches!(
            self,
            Item::Other(
                Statement::Multiply(_)
                    | Statement::DenseRun { .. }
                    | Statement::StartRelay { .. }
                    | Statement::StartSweep { .. }
                    | Statement::Wide(_)
                    | Statement::Lane(Inst::Fetch { .. } | Inst::Flush { .. } | Inst::DigitProduct { .. })
            )
        )
    }
}

struct Expander<'r> {
    items: Vec<Item<'r>>,
    constants: Vec<u32>,
    /// The name that each of the routine's temporaries has now. Each value gets a new one, so that ops can be reordered.
    names: Vec<V>,
    named: u16,
    /// The last op, and the items that it became, unless it already runs beside the one before.
    latest: Option<(VectorOp, Range<usize>)>,
}

impl Lanes for Expander<'_> {
    type Value = V;

    fn word(&mut self, bits: u32) -> V {
        V(FIRST_CONSTANT + intern(&mut self.constants, bits))
    }

    fn ternary(&mut self, op: VectorOp, a: V, b: V, c: V) -> V {
        if op == VectorOp::MulAdd {
            let product = self.binary(VectorOp::Mul, a, b);
            return self.binary(VectorOp::Add, product, c);
        }
        let to = self.fresh();
        self.items.push(Item::Vector { op, to, from: [a, b, c] });
        to
    }
}

impl Expander<'_> {
    /// Names come round again only long after their values have died.
    fn fresh(&mut self) -> V {
        self.named = (self.named + 1) % (u16::MAX - FIRST_NAME);
        V(FIRST_NAME + self.named)
    }

    fn read(&self, vector: V) -> V {
        self.names[usize::from(vector.0)]
    }

    fn write(&mut self, vector: V) -> V {
        if vector.0 >= CELLS {
            self.names[usize::from(vector.0)] = self.fresh();
        }
        self.read(vector)
    }

    fn vector(&mut self, op: VectorOp, result: V, from: [V; 3]) {
        let [a, b, c] = from.map(|vector| self.read(vector));
        let start = self.items.len();
        match op {
            VectorOp::Exp => functions::exp(self, a),
            VectorOp::Sigmoid => functions::sigmoid(self, a),
            VectorOp::Reciprocal => functions::reciprocal(self, a),
            VectorOp::ReciprocalRoot => functions::reciprocal_root(self, a),
            VectorOp::RowSum => functions::reduce_rows(self, VectorOp::Add, a),
            VectorOp::RowMax => functions::reduce_rows(self, VectorOp::Max, a),
            VectorOp::HalfToFloat => functions::half_to_float(self, a),
            _ => self.ternary(op, a, b, c),
        };
        let result = self.write(result);
        if let Some(Item::Vector { to, .. }) = self.items.last_mut() {
            *to = result;
        }
        match self.latest.take() {
            Some((twin, items)) if twin == op && items.end == start => self.interleave(items),
            _ if matches!(op, VectorOp::Exp | VectorOp::Sigmoid | VectorOp::Reciprocal) => {
                self.latest = Some((op, start..self.items.len()))
            }
            _ => {}
        }
    }

    /// Deals the items of an op out between those of its twin before it, unless one needs the other to be done.
    fn interleave(&mut self, first: Range<usize>) {
        let (earlier, later) = self.items[first.start..].split_at(first.len());
        if earlier.iter().any(|earlier| later.iter().any(|later| must_precede(earlier, later))) {
            return;
        }
        let (later, earlier) = (self.items.split_off(first.end), self.items.split_off(first.start));
        self.items.extend(earlier.into_iter().zip(later).flat_map(<[Item; 2]>::from));
    }

    fn transpose(&mut self, to: [V; 4], from: [V; 4]) {
        let from = from.map(|vector| self.read(vector));
        let to = to.map(|vector| self.write(vector));
        if let Some(Item::Transpose { to: first_to, from: first_from }) = self.items.last_mut()
            && first_to.len() == 4
            && from.iter().all(|source| !first_to.contains(source))
        {
            first_to.extend(to);
            return first_from.extend(from);
        }
        self.items.push(Item::Transpose { to: to.into(), from: from.into() });
    }
}

/// Also returns the vector constants, with those that the expansions added.
pub fn expand<'r>(routine: &'r Routine, asm: &mut Asm) -> (Vec<Item<'r>>, Vec<u32>) {
    let mut labels: Vec<Option<Label>> = vec![None; routine.statements.len() + 1];
    for target in routine.statements.iter().filter_map(Statement::target) {
        labels[target].get_or_insert_with(|| asm.label());
    }
    let names = (0..VECTORS as u16).map(V).collect();
    let mut expander =
        Expander { items: Vec::new(), constants: routine.program.vectors.clone(), names, named: 0, latest: None };
    for (statement, label) in routine.statements.iter().zip(&labels) {
        expander.items.extend(label.map(Item::Label));
        match *statement {
            Statement::Lane(Inst::Vector { op, to, a, b, c }) => expander.vector(op, to, [a, b, c]),
            Statement::Lane(Inst::Transpose { to, from }) => expander.transpose(to, from),
            Statement::Lane(Inst::Splat { to, value }) => {
                let to = expander.write(to);
                expander.items.push(Item::Splat { to, value });
            }
            Statement::Lane(Inst::Branch { test, a, b, target }) => {
                let target = labels[target as usize].expect("each target has a label");
                expander.items.push(Item::Branch { test, a, b, target });
            }
            _ => expander.items.push(Item::Other(statement)),
        }
    }
    expander.items.extend(labels[routine.statements.len()].map(Item::Label));
    (expander.items, expander.constants)
}
