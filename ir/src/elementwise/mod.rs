//! Arithmetic on each value of a plane, as an expression over one or two operands.
//!
//! An expression is built from a few primitives. Whatever gives those a meaning, as an [`Arithmetic`], can compute
//! any expression: the reference, its bound and the kernel each do. So a new [`Function`] needs only its definition.

mod functions;
mod text;

pub use functions::Function;

/// The first operand, and the second.
pub const X: Expression = Expression::Operand(0);
pub const Y: Expression = Expression::Operand(1);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Expression {
    Operand(usize),
    /// The bits of an f32, so that expressions can be compared and hashed.
    Constant(u32),
    Binary(Binary, Box<[Expression; 2]>),
    Sigmoid(Box<Expression>),
    /// The argument is computed once, however often the function's definition uses it.
    Call(Function, Box<Expression>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Binary {
    Add,
    Mul,
    Min,
    Max,
}

/// What the primitives do to some kind of value.
pub trait Arithmetic {
    type Value: Clone;

    fn constant(&self, value: f32) -> Self::Value;
    fn binary(&self, op: Binary, left: Self::Value, right: Self::Value) -> Self::Value;
    fn sigmoid(&self, x: Self::Value) -> Self::Value;
}

impl Expression {
    /// The most primitives in the expression of one op. It keeps that op's code small.
    pub const MAX_PRIMITIVES: usize = 32;

    pub fn binary(op: Binary, left: Expression, right: impl Into<Expression>) -> Expression {
        Expression::Binary(op, Box::new([left, right.into()]))
    }

    pub fn at_most(self, limit: impl Into<Expression>) -> Expression {
        Expression::binary(Binary::Min, self, limit)
    }

    pub fn at_least(self, limit: impl Into<Expression>) -> Expression {
        Expression::binary(Binary::Max, self, limit)
    }

    pub fn sigmoid(self) -> Expression {
        Expression::Sigmoid(Box::new(self))
    }

    pub fn then(self, function: Function) -> Expression {
        Expression::Call(function, Box::new(self))
    }

    /// # Panics
    /// If it reads an operand that is not given.
    pub fn evaluate<A: Arithmetic>(&self, arithmetic: &A, operands: &[A::Value]) -> A::Value {
        let evaluate = |part: &Expression| part.evaluate(arithmetic, operands);
        match self {
            Expression::Operand(index) => operands[*index].clone(),
            Expression::Constant(bits) => arithmetic.constant(f32::from_bits(*bits)),
            Expression::Binary(op, parts) => arithmetic.binary(*op, evaluate(&parts[0]), evaluate(&parts[1])),
            Expression::Sigmoid(x) => arithmetic.sigmoid(evaluate(x)),
            Expression::Call(function, x) => function.definition().evaluate(arithmetic, &[evaluate(x)]),
        }
    }

    /// The same expression with each operand replaced by the given one.
    pub fn substitute(&self, operands: &[Expression]) -> Expression {
        let substitute = |part: &Expression| part.substitute(operands);
        match self {
            Expression::Operand(index) => operands[*index].clone(),
            Expression::Constant(_) => self.clone(),
            Expression::Binary(op, parts) => Expression::binary(*op, substitute(&parts[0]), substitute(&parts[1])),
            Expression::Sigmoid(x) => substitute(x).sigmoid(),
            Expression::Call(function, x) => substitute(x).then(*function),
        }
    }

    /// Itself and all that it is made of, but not the definitions of its functions.
    pub(crate) fn parts(&self) -> Vec<&Expression> {
        let inner: &[Expression] = match self {
            Expression::Operand(_) | Expression::Constant(_) => &[],
            Expression::Binary(_, parts) => &parts[..],
            Expression::Sigmoid(x) | Expression::Call(_, x) => std::slice::from_ref(x),
        };
        [self].into_iter().chain(inner.iter().flat_map(Expression::parts)).collect()
    }

    pub fn reads(&self, operand: usize) -> bool {
        self.parts().contains(&&Expression::Operand(operand))
    }

    /// How many primitives it takes to compute.
    pub fn primitives(&self) -> usize {
        let count = |part: &Expression| match part {
            Expression::Operand(_) | Expression::Constant(_) => 0,
            Expression::Binary(..) | Expression::Sigmoid(_) => 1,
            Expression::Call(function, _) => function.definition().primitives(),
        };
        self.parts().into_iter().map(count).sum()
    }
}

impl From<f32> for Expression {
    fn from(value: f32) -> Expression {
        Expression::Constant(value.to_bits())
    }
}

impl<T: Into<Expression>> std::ops::Add<T> for Expression {
    type Output = Expression;

    fn add(self, other: T) -> Expression {
        Expression::binary(Binary::Add, self, other)
    }
}

impl<T: Into<Expression>> std::ops::Mul<T> for Expression {
    type Output = Expression;

    fn mul(self, other: T) -> Expression {
        Expression::binary(Binary::Mul, self, other)
    }
}
