//! A graph to text.

use std::fmt::{Display, Formatter, Result};

use super::Word;
use crate::{Attention, CacheType, DeltaRule, Graph, Heads, Op, Precision, Rope, RopeScaling, Rowwise, Type, ValueId};

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        for value in self.values() {
            let node = &self[value];
            let operands: Vec<String> = self.operands(value).iter().map(ValueId::to_string).collect();
            write!(f, "{value} = {}({})", node.op.mnemonic(), operands.join(", "))?;
            attributes(f, &node.op)?;
            writeln!(f, " : {} {:?}", node.ty, node.name)?;
        }
        Ok(())
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Type::Token => write!(f, "token"),
            Type::Matrix { encoding, rows, columns } => write!(f, "{encoding}[{rows}x{columns}]"),
            Type::Plane { width } => write!(f, "f32[{width}]"),
            Type::Quantised { width, precision } => write!(f, "{precision}[{width}]"),
            Type::Cache { width, stored } => write!(f, "cache.{stored}[{width}]"),
        }
    }
}

impl Display for CacheType {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.pad(self.word())
    }
}

impl Display for Precision {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.pad(self.word())
    }
}

fn optional(f: &mut Formatter<'_>, key: &str, value: Option<impl Display>) -> Result {
    value.map_or(Ok(()), |value| write!(f, " {key}={value}"))
}

fn attributes(f: &mut Formatter<'_>, op: &Op) -> Result {
    match *op {
        Op::Weight { encoding, rows, columns } => write!(f, " encoding={encoding} rows={rows} columns={columns}"),
        Op::Store(stored) => write!(f, " as={stored}"),
        Op::Attention(Attention { heads, kv_heads, head_dim, scale, window }) => {
            write!(f, " heads={heads} kv_heads={kv_heads} head_dim={head_dim} scale={scale:?}")?;
            optional(f, "window", window)
        }
        Op::DeltaRule(DeltaRule { key_heads, value_heads, head_dim, epsilon }) => {
            write!(f, " key_heads={key_heads} value_heads={value_heads} head_dim={head_dim} epsilon={epsilon:?}")
        }
        Op::RmsNorm { epsilon } => write!(f, " epsilon={epsilon:?}"),
        Op::Rope { head_dim, rope } => heads(f, Heads { rope: Some(rope), ..Heads::identity(head_dim) }),
        Op::Split { head_dim, part } => write!(f, " head_dim={head_dim} part={}", part.word()),
        Op::Rowwise { kind, quantise } => {
            match kind {
                Rowwise::Copy => write!(f, " kind=copy"),
                Rowwise::RmsNorm { epsilon } => write!(f, " kind=rms_norm epsilon={epsilon:?}"),
                Rowwise::SiluGate => write!(f, " kind=silu_gate"),
                Rowwise::SigmoidGate => write!(f, " kind=sigmoid_gate"),
                Rowwise::Add => write!(f, " kind=add"),
            }?;
            optional(f, "quantise", quantise)
        }
        Op::Heads(steps) => heads(f, steps),
        Op::Token | Op::ConvSilu | Op::Dequant | Op::Gather | Op::MatMul | Op::PackedGather | Op::Product => Ok(()),
        Op::Add | Op::Mul | Op::Silu | Op::Sigmoid => Ok(()),
    }
}

fn heads(f: &mut Formatter<'_>, steps: Heads) -> Result {
    write!(f, " head_dim={}", steps.head_dim)?;
    optional(f, "split", steps.split.map(Word::word))?;
    optional(f, "norm", steps.norm.map(|epsilon| format!("{epsilon:?}")))?;
    steps.rope.map_or(Ok(()), |rope| rotation(f, rope))?;
    optional(f, "store", steps.store)
}

fn rotation(f: &mut Formatter<'_>, rope: Rope) -> Result {
    write!(f, " rotary={} pairing={} base={:?}", rope.rotary, rope.pairing.word(), rope.base)?;
    optional(f, "divided", rope.divided.then_some(true))?;
    match rope.scaling {
        RopeScaling::None => Ok(()),
        RopeScaling::Linear { factor } => write!(f, " linear={factor:?}"),
        RopeScaling::Yarn { factor, original_context, beta_fast, beta_slow, magnitude } => {
            write!(f, " yarn={factor:?} original_context={original_context}")?;
            write!(f, " beta_fast={beta_fast:?} beta_slow={beta_slow:?} magnitude={magnitude:?}")
        }
    }
}
