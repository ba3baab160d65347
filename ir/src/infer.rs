//! The type that each op gives, and what it asks of its operands.

use crate::{
    Attention, AttentionOptions, CacheType, ChipOp, DeltaRule, Encoding, Error, Expression, Gain, Heads, Op, Precision,
    Rope, RopeScaling, Rowwise, Slice, StateSpace, Type,
};

/// No model comes near this, and a product of two such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 28;

/// What is wrong, without the op's name.
type Checked<T = ()> = Result<T, String>;

macro_rules! require {
    ($condition:expr, $($problem:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($problem)+));
        }
    };
}

mod experts;

/// The type of `op` applied to `operands`.
pub fn infer(op: &Op, operands: &[Type]) -> Result<Type, Error> {
    result_type(op, operands).map_err(|problem| {
        let operands: Vec<String> = operands.iter().map(Type::to_string).collect();
        Error::Type(format!("{}({}): {problem}", op.mnemonic(), operands.join(", ")))
    })
}

fn result_type(op: &Op, operands: &[Type]) -> Checked<Type> {
    use Type::{Cache, Matrix, Plane, Token};
    for operand in operands {
        size("an operand's width", operand.width())?;
    }
    Ok(match (op, operands) {
        (Op::Token, []) => Token,
        (Op::Experts(op), _) => experts::result_type(op, operands)?,
        (Op::Chips(op), _) => across_chips(op, operands)?,
        (&Op::Input { width }, []) => size("the width", width).map(|()| Plane { width })?,
        (&Op::Weight { encoding, rows, columns }, []) => {
            size("rows", rows)?;
            size("columns", columns)?;
            let block = encoding.block_weights();
            require!(columns % block == 0, "{columns} columns are not whole {encoding} blocks of {block}");
            Matrix { encoding, rows, columns }
        }
        (&Op::Store(stored), &[Plane { width }]) => cache(width, width, stored)?,
        (
            Op::Attention(shape),
            &[Plane { width }, Cache { width: keys, .. }, Cache { width: values, .. }, ref others @ ..],
        ) => attention(shape, width, [keys, values], others)?,
        (Op::Concat, &[Plane { width: first }, Plane { width: second }]) => Plane { width: first + second },
        (Op::StateSpace(shape), &[joined, intervals, a, dt_bias, d]) => {
            same_plane(intervals, shape.heads)?;
            [a, dt_bias, d].into_iter().try_for_each(|found| vector(found, shape.heads))?;
            state_space(shape, joined)?
        }
        (Op::ConvSilu, &[Plane { width }, Matrix { rows, .. }, ref bias @ ..]) if bias.len() <= 1 => {
            bias.iter().try_for_each(|&found| vector(found, width))?;
            require!(rows == width, "the taps need a row for each of the {width} channels");
            Plane { width }
        }
        (Op::DeltaRule(shape) | Op::DeltaChunks(shape), &[Plane { width }, alpha, beta, a, dt_bias]) => {
            same_plane(alpha, shape.value_heads)?;
            same_plane(beta, shape.value_heads)?;
            vector(a, shape.value_heads)?;
            vector(dt_bias, shape.value_heads)?;
            delta_rule(shape, width)?
        }
        (Op::Dequant, &[Matrix { rows, columns, .. }]) => Matrix { encoding: Encoding::F32, rows, columns },
        (Op::Gather, &[Token, Matrix { encoding: Encoding::F32, columns, .. }])
        | (Op::PackedGather, &[Token, Matrix { columns, .. }]) => Plane { width: columns },
        (Op::MatMul, &[x @ Plane { .. }, matrix @ Matrix { encoding: Encoding::F32, .. }]) => product(x, matrix, &[])?,
        (Op::Product, &[x, matrix, ref addends @ ..]) => product(x, matrix, addends)?,
        (Op::Elementwise(expression), _) => Plane { width: elementwise(expression, operands)? },
        (&Op::RmsNorm { epsilon }, &[Plane { width }, weights]) => {
            heads(&Heads { norm: Some(epsilon), ..Heads::identity(weights.width()) }, width, &[weights])?
        }
        (&Op::Rope { head_dim, rope }, &[Plane { width }, ref divisors @ ..]) => {
            heads(&Heads { rope: Some(rope), ..Heads::identity(head_dim) }, width, divisors)?
        }
        (&Op::Slice(slice), &[Plane { width }]) => Plane { width: sliced(slice, width)? },
        (Op::Heads(op), &[Plane { width }, ref vectors @ ..]) => heads(op, width, vectors)?,
        (Op::Rowwise { kind, quantise }, _) => {
            let width = rowwise(kind, operands)?;
            quantise.map_or(Plane { width }, |precision| Type::Quantised { width, precision })
        }
        _ => return Err(WRONG_OPERANDS.into()),
    })
}

fn across_chips(op: &ChipOp, operands: &[Type]) -> Checked<Type> {
    let (share, whole) = (op.cut().share(), op.cut().width);
    let resized =
        |found: Type, from: usize, width: usize| match same_plane(found.of_one_expert(), from).and(Ok(found))? {
            Type::Chosen { chosen, .. } => Ok(Type::Chosen { chosen, width, precision: None }),
            _ => Ok(Type::Plane { width }),
        };
    match (op, operands) {
        (&ChipOp::Weight { encoding, rows, columns, .. }, []) => {
            require!(rows == share || (rows, columns) == (1, share), "the cut gives shares of {share}");
            result_type(&Op::Weight { encoding, rows, columns }, &[])
        }
        (ChipOp::AllGather(_), &[found]) => resized(found, share, whole),
        (ChipOp::OwnShare(_), &[found]) => resized(found, whole, share),
        (ChipOp::LookUp(_), &[Type::Token, Type::Matrix { rows, columns, .. }]) if rows == share => {
            Ok(Type::Plane { width: columns })
        }
        _ => Err(WRONG_OPERANDS.into()),
    }
}

const WRONG_OPERANDS: &str = "the op does not take operands of this number or kind";

fn size(what: &str, size: usize) -> Checked {
    require!((1..=MAX_SIZE).contains(&size), "{what} is {size}, outside 1..={MAX_SIZE}");
    Ok(())
}

fn positive(what: &str, value: f32) -> Checked {
    require!(value.is_finite() && value > 0.0, "{what} is {value}, and must be finite and above 0");
    Ok(())
}

fn same_plane(found: Type, width: usize) -> Checked<Type> {
    require!(found == Type::Plane { width }, "{found} should be a plane of {width}");
    Ok(found)
}

fn vector(found: Type, length: usize) -> Checked {
    let fits = matches!(found, Type::Matrix { rows: 1, columns, .. } if columns == length);
    require!(fits, "{found} should be a vector of {length}");
    Ok(())
}

fn plane_or_vector(found: Type, width: usize) -> Checked {
    match found {
        Type::Matrix { .. } => vector(found, width),
        _ => same_plane(found, width).map(drop),
    }
}

fn cache(width: usize, run: usize, stored: CacheType) -> Checked<Type> {
    require!(stored != CacheType::Q8_0 || run.is_multiple_of(32), "a q8_0 cache needs a multiple of 32, not {run}");
    if let CacheType::Int12 { head_dim } | CacheType::Int8 { head_dim } = stored {
        require!(head_dim > 0 && usize::from(head_dim) == run, "an {stored} cache cannot hold heads of {run}");
    }
    Ok(Type::Cache { width, stored })
}

fn product(x: Type, matrix: Type, addends: &[Type]) -> Checked<Type> {
    let (Type::Matrix { encoding, rows, columns }, [] | [_]) = (matrix, addends) else {
        return Err(WRONG_OPERANDS.into());
    };
    if let Type::Quantised { width, precision: Precision::Fine } = x {
        require!(encoding.is_16_bit() && width == columns, "{width} fine values need as many F16 or BF16 columns");
    } else if encoding.is_dense() {
        same_plane(x, columns)?;
    } else {
        let fits = matches!(x, Type::Quantised { width, .. } if width == columns);
        require!(fits, "{encoding} weights need {columns} quantised values");
    }
    addends.iter().try_for_each(|&found| plane_or_vector(found, rows))?;
    Ok(Type::Plane { width: rows })
}

fn rowwise(kind: &Rowwise, operands: &[Type]) -> Checked<usize> {
    match (kind, operands) {
        (&Rowwise::RmsNorm { epsilon }, &[Type::Plane { width }, weights]) => {
            positive("epsilon", epsilon).and(vector(weights, width)).map(|()| width)
        }
        (Rowwise::Elementwise(expression), _) => elementwise(expression, operands),
        _ => Err(WRONG_OPERANDS.into()),
    }
}

fn elementwise(expression: &Expression, operands: &[Type]) -> Checked<usize> {
    let (&[Type::Plane { width }] | &[Type::Plane { width }, _]) = operands else { return Err(WRONG_OPERANDS.into()) };
    let (primitives, most) = (expression.primitives(), Expression::MAX_PRIMITIVES);
    require!(primitives <= most, "the expression has {primitives} primitives, and the limit is {most}");
    for part in expression.parts() {
        match *part {
            Expression::Operand(index) if index >= operands.len() => return Err(format!("{part} is not given")),
            Expression::Constant(bits) if !f32::from_bits(bits).is_finite() => {
                return Err(format!("{part} is not finite"));
            }
            _ => {}
        }
    }
    require!((0..operands.len()).all(|operand| expression.reads(operand)), "the expression must read each operand");
    operands[1..].iter().try_for_each(|&second| plane_or_vector(second, width)).map(|()| width)
}

/// The width that is left.
fn sliced(Slice { start, length, stride }: Slice, width: usize) -> Checked<usize> {
    size("the slice's length", length)?;
    size("the slice's stride", stride)?;
    require!(start.saturating_add(length) <= stride, "{length} values from {start} do not lie in a run of {stride}");
    require!(width.is_multiple_of(stride), "{width} values are not whole runs of {stride}");
    Ok(width / stride * length)
}

fn heads(op: &Heads, width: usize, vectors: &[Type]) -> Checked<Type> {
    size("head_dim", op.head_dim)?;
    let run = op.slice.map_or(width, |slice| slice.length);
    require!(run.is_multiple_of(op.head_dim), "{run} values are not whole heads of {}", op.head_dim);
    let width = op.slice.map_or(Ok(width), |slice| sliced(slice, width))?;
    let mut lengths = Vec::new();
    if let Some(epsilon) = op.norm {
        positive("epsilon", epsilon)?;
        lengths.push(op.head_dim);
    }
    if let Some(rope) = &op.rope {
        rotation(rope, op.head_dim)?;
        lengths.extend(rope.divided.then_some(rope.rotary / 2));
    }
    require!(vectors.len() == lengths.len(), "{WRONG_OPERANDS}");
    vectors.iter().zip(lengths).try_for_each(|(&found, length)| vector(found, length))?;
    match op.store {
        Some(stored) => cache(width, op.head_dim, stored),
        None => Ok(Type::Plane { width }),
    }
}

fn rotation(rope: &Rope, head_dim: usize) -> Checked {
    let rotary = rope.rotary;
    require!(rotary.is_multiple_of(2) && (2..=head_dim).contains(&rotary), "{rotary} of {head_dim} values cannot turn");
    positive("the RoPE base", rope.base)?;
    match rope.gain {
        Gain::None => {}
        Gain::Constant(gain) => positive("the RoPE gain", gain)?,
        Gain::Stepped { rate, period } => positive("the gain's rate", rate).and(size("the gain's period", period))?,
    }
    match rope.scaling {
        RopeScaling::None => Ok(()),
        RopeScaling::Linear { factor } => positive("the RoPE factor", factor),
        RopeScaling::Yarn { factor, original_context, beta_fast, beta_slow, magnitude } => {
            size("the original context", original_context)?;
            positive("the RoPE factor", factor)?;
            positive("beta_fast", beta_fast)?;
            positive("beta_slow", beta_slow)?;
            positive("the RoPE magnitude", magnitude)
        }
    }
}

fn attention(shape: &Attention, width: usize, caches: [usize; 2], others: &[Type]) -> Checked<Type> {
    let Attention { heads, kv_heads, head_dim, options: AttentionOptions { scale, window, sinks, latent, .. } } =
        *shape;
    let value_dim = shape.value_dim();
    size("the values' head size", value_dim)?;
    size("heads", heads)?;
    size("kv_heads", kv_heads)?;
    shape.options.share_of.into_iter().flatten().try_for_each(|count| size("the whole's heads", count))?;
    size("head_dim", head_dim)?;
    positive("the scale", scale)?;
    require!(window != Some(0), "the window must hold the query's own position");
    require!(heads % kv_heads == 0, "{kv_heads} KV heads do not divide {heads} heads");
    require!(width == heads * head_dim, "the queries should be {heads} heads of {head_dim}");
    for (width, size) in caches.into_iter().zip([head_dim, value_dim]) {
        require!(width == kv_heads * size, "a cache should hold {kv_heads} heads of {size}");
    }
    require!(others.len() == usize::from(latent.is_some()) + usize::from(sinks), "{WRONG_OPERANDS}");
    if latent.is_some() {
        same_plane(others[0], heads * value_dim)?;
    }
    if sinks {
        vector(others[others.len() - 1], heads)?;
    }
    Ok(Type::Plane { width: heads * value_dim })
}

fn delta_rule(shape: &DeltaRule, width: usize) -> Checked<Type> {
    let DeltaRule { key_heads, value_heads, head_dim, epsilon, .. } = *shape;
    size("key_heads", key_heads)?;
    size("value_heads", value_heads)?;
    size("head_dim", head_dim)?;
    positive("epsilon", epsilon)?;
    require!(value_heads % key_heads == 0, "{key_heads} key heads do not divide {value_heads} value heads");
    let joined = 2 * key_heads + value_heads;
    require!(width == joined * head_dim, "q, k and v should be {joined} heads of {head_dim}");
    Ok(Type::Plane { width: value_heads * head_dim })
}

fn state_space(shape: &StateSpace, joined: Type) -> Checked<Type> {
    let StateSpace { heads, head_dim, groups, state_dim } = *shape;
    size("head_dim", head_dim)?;
    size("groups", groups)?;
    size("state_dim", state_dim)?;
    require!(heads % groups == 0, "{groups} groups do not divide {heads} heads");
    same_plane(joined, shape.joined_width())?;
    Ok(Type::Plane { width: heads * head_dim })
}
