//! What egg knows of each class of equal terms. Above all that is the type, so a rule that changes one fails at once.

use std::collections::HashMap;

use egg::{Analysis, DidMerge, EGraph, Id};
use vttc_ir::elementwise::{X, Y};
use vttc_ir::{Expression, Graph, Precision, Type, ValueId, infer};

use super::terms::{Applied, Term, applied};

pub type Terms = EGraph<Term, Facts>;

#[derive(Clone, Debug, PartialEq)]
pub enum Fact {
    Value(Type),
    Label(ValueId),
    Expression(Expression),
    /// `none`, `plane`, `integers` or `fine`.
    Word,
}

impl Fact {
    pub fn ty(&self) -> Option<Type> {
        if let Fact::Value(ty) = *self { Some(ty) } else { None }
    }

    pub fn label(&self) -> Option<ValueId> {
        if let Fact::Label(value) = *self { Some(value) } else { None }
    }

    pub fn expression(&self) -> Option<&Expression> {
        if let Fact::Expression(expression) = self { Some(expression) } else { None }
    }
}

#[derive(Default)]
pub struct Facts {
    /// The graph before fusion, which labels refer to.
    pub plain: Graph,
    pub precision: Precision,
    values: Vec<ValueId>,
    classes: HashMap<ValueId, Id>,
}

impl Facts {
    pub fn new(plain: &Graph, precision: Precision) -> Facts {
        Facts { plain: plain.clone(), precision, values: plain.values().collect(), classes: HashMap::new() }
    }

    pub fn set_class(&mut self, value: ValueId, class: Id) {
        self.classes.insert(value, class);
    }

    pub fn class(&self, value: ValueId) -> Id {
        self.classes[&value]
    }

    /// The classes of a plain node's operands.
    pub fn operands(&self, value: ValueId) -> Vec<Id> {
        self.plain.operands(value).into_iter().map(|operand| self.class(operand)).collect()
    }
}

/// `outer`, with `inner` as its first operand.
pub fn as_first(outer: &Expression, inner: &Expression) -> Expression {
    outer.substitute(&[inner.clone(), Y])
}

/// `outer`, with `inner` of the second operand in place of that operand.
pub fn as_second(outer: &Expression, inner: &Expression) -> Expression {
    outer.substitute(&[X, inner.substitute(&[Y])])
}

impl Analysis<Term> for Facts {
    type Data = Fact;

    fn make(terms: &mut Terms, term: &Term, _: Id) -> Fact {
        let expression = |class: Id| terms[class].data.expression().expect("the rules compose only expressions");
        match *term {
            Term::Plane | Term::Integers | Term::Fine | Term::Absent => Fact::Word,
            Term::Label(index) => Fact::Label(terms.analysis.values[index]),
            Term::Expression(ref expression) => Fact::Expression(expression.clone()),
            Term::AsFirst([outer, inner]) => Fact::Expression(as_first(expression(outer), expression(inner))),
            Term::AsSecond([outer, inner]) => Fact::Expression(as_second(expression(outer), expression(inner))),
            _ => {
                let Applied { op, operands, .. } = applied(terms, term).expect("the rules make only terms of ops");
                let types: Vec<Type> = operands.iter().filter_map(|&operand| terms[operand].data.ty()).collect();
                Fact::Value(infer(&op, &types).unwrap_or_else(|error| panic!("a rule made an ill-typed op: {error}")))
            }
        }
    }

    fn merge(&mut self, kept: &mut Fact, merged: Fact) -> DidMerge {
        assert_eq!(*kept, merged, "a rule changed a type");
        DidMerge(false, false)
    }

    /// Makes one class of an expression, in whichever order it was composed.
    fn modify(terms: &mut Terms, class: Id) {
        if let Fact::Expression(expression) = terms[class].data.clone() {
            let whole = terms.add(Term::Expression(expression));
            terms.union(class, whole);
        }
    }
}
