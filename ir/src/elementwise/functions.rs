//! The named functions of one value.

use super::{Expression, X};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Function {
    Silu,
}

impl Function {
    /// With their names in the text form. Stored plans use those, so a name keeps its meaning.
    pub const ALL: &[(Function, &str)] = &[(Function::Silu, "silu")];

    pub fn name(self) -> &'static str {
        Function::ALL.iter().find(|(function, _)| *function == self).expect("every function is listed").1
    }

    pub fn definition(self) -> Expression {
        match self {
            Function::Silu => X * X.sigmoid(),
        }
    }
}
