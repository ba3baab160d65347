//! The named functions of one value.

use super::{Expression, X};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Function {
    Silu,
    /// The approximation by tanh that Gemma uses, not the exact GELU.
    GeluTanh,
}

impl Function {
    /// With their names in the text form. Stored plans use those, so a name keeps its meaning.
    pub const ALL: &[(Function, &str)] = &[(Function::Silu, "silu"), (Function::GeluTanh, "gelu_tanh")];

    pub fn name(self) -> &'static str {
        Function::ALL.iter().find(|(function, _)| *function == self).expect("every function is listed").1
    }

    pub fn definition(self) -> Expression {
        match self {
            Function::Silu => X * X.sigmoid(),
            Function::GeluTanh => {
                // It is x/2 · (1 + tanh z), with z = √(2/π) · (x + 0.044715 x³). As (1 + tanh z)/2 is sigmoid(2z), it
                // can be computed without the sum that cancels for negative x.
                let twice_root = 2.0 * std::f64::consts::FRAC_2_PI.sqrt();
                X * (X * (X * X * (twice_root * 0.044715) as f32 + twice_root as f32)).sigmoid()
            }
        }
    }
}
