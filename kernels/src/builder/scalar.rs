//! Scalars: words in a RISC-V's registers.

use vttc_plan::lane::{Inst, S, ScalarOp, Test};

use super::{Builder, Statement, scalar_constant};

#[derive(Clone, Copy)]
pub struct Scalar<'b> {
    builder: &'b Builder,
    value: Value,
}

#[derive(Clone, Copy)]
enum Value {
    Known(u32),
    Register(S),
}

pub trait IntoScalar<'b>: Sized {
    fn scalar(self, builder: &'b Builder) -> Scalar<'b>;

    fn operand(self, builder: &'b Builder) -> S {
        match self.scalar(builder).value {
            Value::Register(register) => register,
            Value::Known(word) => scalar_constant(&mut builder.0.borrow_mut().program, word),
        }
    }
}

impl<'b> IntoScalar<'b> for Scalar<'b> {
    fn scalar(self, _: &'b Builder) -> Scalar<'b> {
        self
    }
}

macro_rules! known_scalars {
    ($($number:ty),*) => {$(
        impl<'b> IntoScalar<'b> for $number {
            fn scalar(self, builder: &'b Builder) -> Scalar<'b> {
                Scalar { builder, value: Value::Known(self as u32) }
            }
        }
    )*};
}
known_scalars!(u32, i32, usize);

#[derive(Clone, Copy)]
pub struct Comparison<'b> {
    pub(super) test: Test,
    pub(super) a: Scalar<'b>,
    pub(super) b: Scalar<'b>,
}

impl Comparison<'_> {
    pub(super) fn known(self) -> Option<bool> {
        Some(self.test.holds(self.a.known()?, self.b.known()?))
    }

    pub fn opposite(self) -> Self {
        Comparison { test: self.test.opposite(), ..self }
    }
}

impl Builder {
    /// A scalar of its own, which may be [`Scalar::set`].
    pub fn variable<'b>(&'b self, initial: impl IntoScalar<'b>) -> Scalar<'b> {
        let variable = Scalar::register(self, self.register());
        variable.set(initial);
        variable
    }
}

impl<'b> Scalar<'b> {
    pub(super) fn register(builder: &'b Builder, register: S) -> Scalar<'b> {
        Scalar { builder, value: Value::Register(register) }
    }

    pub fn known(self) -> Option<u32> {
        match self.value {
            Value::Known(word) => Some(word),
            Value::Register(_) => None,
        }
    }

    fn assign(self, op: ScalarOp, a: impl IntoScalar<'b>, b: impl IntoScalar<'b>) {
        assert!(self.known().is_none(), "a constant cannot be set");
        let builder = self.builder;
        builder.emit(Inst::Scalar { op, to: self.operand(builder), a: a.operand(builder), b: b.operand(builder) });
    }

    pub fn set(self, value: impl IntoScalar<'b>) {
        self.assign(ScalarOp::Add, value, 0u32);
    }

    pub fn increase(self, amount: impl IntoScalar<'b>) {
        self.assign(ScalarOp::Add, self, amount);
    }

    /// An op that changes nothing returns its operand itself, so copy a variable with [`Builder::variable`].
    fn apply(self, op: ScalarOp, other: impl IntoScalar<'b>) -> Scalar<'b> {
        use ScalarOp::*;
        let (builder, other) = (self.builder, other.scalar(self.builder));
        match (op, self.known(), other.known()) {
            (_, Some(a), Some(b)) => op.apply(a, b).scalar(builder),
            (Add | Mul | And | Or | Xor, Some(_), None) => other.apply(op, self),
            (Add | Sub | Or | Xor | ShiftLeft | ShiftRight, _, Some(0)) | (Mul | Div, _, Some(1)) => self,
            (Mul | And, _, Some(0)) | (Rem, _, Some(1)) => 0u32.scalar(builder),
            (Mul, _, Some(b)) if b.is_power_of_two() => self.apply(ShiftLeft, b.ilog2()),
            (Div, _, Some(b)) if b.is_power_of_two() => self.apply(ShiftRight, b.ilog2()),
            (Rem, _, Some(b)) if b.is_power_of_two() => self.apply(And, b - 1),
            _ => {
                let (a, b) = (self.operand(builder), other.operand(builder));
                builder.yielding(|to| Statement::Lane(Inst::Scalar { op, to, a, b }))
            }
        }
    }

    pub fn min(self, other: impl IntoScalar<'b>) -> Scalar<'b> {
        self.apply(ScalarOp::Min, other)
    }

    pub fn max(self, other: impl IntoScalar<'b>) -> Scalar<'b> {
        self.apply(ScalarOp::Max, other)
    }

    pub fn div_ceil(self, divisor: impl IntoScalar<'b>) -> Scalar<'b> {
        let divisor = divisor.scalar(self.builder);
        (self + (divisor - 1u32)) / divisor
    }

    /// The quotient and the remainder.
    pub fn split(self, divisor: impl IntoScalar<'b>) -> (Scalar<'b>, Scalar<'b>) {
        let divisor = divisor.scalar(self.builder);
        let quotient = self / divisor;
        let cheap = divisor.known().is_some_and(u32::is_power_of_two);
        (quotient, if cheap { self % divisor } else { self - quotient * divisor })
    }

    fn compare(self, test: Test, other: impl IntoScalar<'b>) -> Comparison<'b> {
        Comparison { test, a: self, b: other.scalar(self.builder) }
    }

    pub fn equals(self, other: impl IntoScalar<'b>) -> Comparison<'b> {
        self.compare(Test::Equal, other)
    }

    pub fn differs(self, other: impl IntoScalar<'b>) -> Comparison<'b> {
        self.compare(Test::NotEqual, other)
    }

    pub fn less(self, other: impl IntoScalar<'b>) -> Comparison<'b> {
        self.compare(Test::Less, other)
    }

    pub fn at_least(self, other: impl IntoScalar<'b>) -> Comparison<'b> {
        self.compare(Test::AtLeast, other)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        impl<'b, T: IntoScalar<'b>> std::ops::$name<T> for Scalar<'b> {
            type Output = Scalar<'b>;

            fn $method(self, other: T) -> Scalar<'b> {
                self.apply(ScalarOp::$op, other)
            }
        }
    )*};
}
operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRight);
