//! An expression as text, with no spaces: `mul(silu(x0),min(x1,7.0))`.

use std::fmt::{Display, Formatter};
use std::str::FromStr;

use super::{Binary, Expression, Function};

const BINARY: [(Binary, &str); 4] =
    [(Binary::Add, "add"), (Binary::Mul, "mul"), (Binary::Min, "min"), (Binary::Max, "max")];

impl Display for Expression {
    fn fmt(&self, f: &mut Formatter<'_>) -> std::fmt::Result {
        match self {
            Expression::Operand(index) => write!(f, "x{index}"),
            Expression::Constant(bits) => write!(f, "{:?}", f32::from_bits(*bits)),
            Expression::Binary(op, parts) => {
                let (_, name) = BINARY.iter().find(|(known, _)| known == op).expect("every op is listed");
                write!(f, "{name}({},{})", parts[0], parts[1])
            }
            Expression::Sigmoid(x) => write!(f, "sigmoid({x})"),
            Expression::Call(function, x) => write!(f, "{}({x})", function.name()),
        }
    }
}

impl FromStr for Expression {
    type Err = ();

    fn from_str(mut text: &str) -> Result<Expression, ()> {
        take(&mut text, Expression::MAX_PRIMITIVES).filter(|_| text.is_empty()).ok_or(())
    }
}

/// Takes an expression with calls at most `depth` deep off the front of `text`.
fn take(text: &mut &str, depth: usize) -> Option<Expression> {
    let word;
    (word, *text) = text.split_at(text.find(['(', ',', ')']).unwrap_or(text.len()));
    if !text.starts_with('(') {
        return match word.strip_prefix('x') {
            Some(index) => index.parse().ok().map(Expression::Operand),
            None => word.parse::<f32>().ok().filter(|value| value.is_finite()).map(Expression::from),
        };
    }
    let mut argument_after = |mark: char| {
        *text = text.strip_prefix(mark)?;
        take(text, depth.checked_sub(1)?)
    };
    let first = argument_after('(')?;
    let call = match BINARY.iter().find(|(_, name)| *name == word) {
        Some(&(op, _)) => Expression::binary(op, first, argument_after(',')?),
        None if word == "sigmoid" => first.sigmoid(),
        None => first.then(Function::ALL.iter().find(|(_, name)| *name == word)?.0),
    };
    *text = text.strip_prefix(')')?;
    Some(call)
}
