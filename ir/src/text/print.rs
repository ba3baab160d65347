//! A graph to text.

use std::fmt::{Display, Formatter, Result};

use super::Word;
use crate::experts::{ExpertOp, Routing};
use crate::{
    Attention, AttentionOptions, CacheType, ChipOp, DeltaRule, Gain, Graph, Heads, Module, Op, Precision, Rope,
    RopeScaling, Rowwise, Slice, StateSpace, Type, ValueId,
};

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        for value in self.values() {
            let node = &self[value];
            let operands: Vec<String> = self.operands(value).iter().map(ValueId::to_string).collect();
            write!(f, "{value} = {}({})", node.op.mnemonic(), operands.join(", "))?;
            attributes(f, &node.op)?;
            writeln!(f, " : {} {:?}", node.ty, node.name)?;
        }
        match self.outputs()[..] {
            [(Graph::LOGITS, logits)] if logits.index() + 1 == self.value_count() => Ok(()),
            ref outputs => outputs.iter().try_for_each(|(name, value)| writeln!(f, "output {name} = {value}")),
        }
    }
}

impl Display for Module {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{}", self.main())?;
        self.graphs().skip(1).try_for_each(|(name, graph)| write!(f, "\ngraph {name}\n{graph}"))
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Type::Token => write!(f, "token"),
            Type::Route { experts, chosen } => write!(f, "route[{chosen}/{experts}]"),
            Type::Chosen { chosen, .. } => write!(f, "{chosen}*{}", self.of_one_expert()),
            Type::Matrix { encoding, rows, columns } => write!(f, "{encoding}[{rows}x{columns}]"),
            Type::Plane { width } => write!(f, "f32[{width}]"),
            Type::Quantised { width, precision } => write!(f, "{precision}[{width}]"),
            Type::Cache { width, stored } => write!(f, "cache.{stored}[{width}]"),
        }
    }
}

impl Display for CacheType {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            CacheType::Int12 { head_dim } => f.pad(&format!("int12/{head_dim}")),
            CacheType::Int8 { head_dim } => f.pad(&format!("int8/{head_dim}")),
            _ => f.pad(self.word()),
        }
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
        Op::Experts(ref op) => experts(f, op),
        Op::Attention(Attention { heads, kv_heads, head_dim, options }) => {
            let AttentionOptions { scale, window, sinks, latent, share_of } = options;
            write!(f, " heads={heads} kv_heads={kv_heads} head_dim={head_dim} scale={scale:?}")?;
            optional(f, "window", window)?;
            optional(f, "sinks", sinks.then_some(true))?;
            optional(f, "latent", latent)?;
            optional(f, "of_heads", share_of.map(|[heads, _]| heads))?;
            optional(f, "of_kv_heads", share_of.map(|[_, kv_heads]| kv_heads))
        }
        Op::DeltaRule(rule) | Op::DeltaChunks(rule) => {
            let DeltaRule { key_heads, value_heads, grouped, head_dim, epsilon } = rule;
            write!(f, " key_heads={key_heads} value_heads={value_heads} head_dim={head_dim} epsilon={epsilon:?}")?;
            optional(f, "grouped", grouped.then_some(true))
        }
        Op::StateSpace(StateSpace { heads, head_dim, groups, state_dim }) => {
            write!(f, " heads={heads} head_dim={head_dim} groups={groups} state_dim={state_dim}")
        }
        Op::RmsNorm { epsilon } => write!(f, " epsilon={epsilon:?}"),
        Op::Rope { head_dim, rope } => heads(f, Heads { rope: Some(rope), ..Heads::identity(head_dim) }),
        Op::Concat => Ok(()),
        Op::Chips(ChipOp::Weight { encoding, rows, columns, ref cut }) => {
            attributes(f, &Op::Weight { encoding, rows, columns }).and_then(|()| write!(f, " cut={cut}"))
        }
        Op::Chips(ref op) => write!(f, " cut={}", op.cut()),
        Op::Input { width } => write!(f, " width={width}"),
        Op::Elementwise(ref expression) => write!(f, " expression={expression}"),
        Op::Slice(range) => slice(f, range),
        Op::Rowwise { ref kind, quantise } => {
            match kind {
                Rowwise::RmsNorm { epsilon } => write!(f, " kind=rms_norm epsilon={epsilon:?}"),
                Rowwise::Elementwise(expression) => write!(f, " kind=elementwise expression={expression}"),
            }?;
            optional(f, "quantise", quantise)
        }
        Op::Heads(op) => heads(f, op),
        Op::Token | Op::ConvSilu | Op::Dequant | Op::Gather | Op::MatMul | Op::PackedGather | Op::Product => Ok(()),
    }
}

fn slice(f: &mut Formatter<'_>, Slice { start, length, stride }: Slice) -> Result {
    write!(f, " start={start} length={length} stride={stride}")
}

fn heads(f: &mut Formatter<'_>, op: Heads) -> Result {
    write!(f, " head_dim={}", op.head_dim)?;
    op.slice.map_or(Ok(()), |range| slice(f, range))?;
    optional(f, "norm", op.norm.map(|epsilon| format!("{epsilon:?}")))?;
    op.rope.map_or(Ok(()), |rope| rotation(f, rope))?;
    optional(f, "store", op.store)
}

fn rotation(f: &mut Formatter<'_>, rope: Rope) -> Result {
    write!(f, " rotary={} pairing={} base={:?}", rope.rotary, rope.pairing.word(), rope.base)?;
    optional(f, "divided", rope.divided.then_some(true))?;
    match rope.gain {
        Gain::None => {}
        Gain::Constant(gain) => write!(f, " gain={gain:?}")?,
        Gain::Stepped { rate, period } => write!(f, " gain_rate={rate:?} gain_period={period}")?,
    }
    match rope.scaling {
        RopeScaling::None => Ok(()),
        RopeScaling::Linear { factor } => write!(f, " linear={factor:?}"),
        RopeScaling::Yarn { factor, original_context, beta_fast, beta_slow, magnitude } => {
            write!(f, " yarn={factor:?} original_context={original_context}")?;
            write!(f, " beta_fast={beta_fast:?} beta_slow={beta_slow:?} magnitude={magnitude:?}")
        }
    }
}

fn experts(f: &mut Formatter<'_>, op: &ExpertOp) -> Result {
    match *op {
        ExpertOp::Route(Routing { chosen, scoring, biased, normalised, scale, scaled }) => {
            write!(f, " chosen={chosen} scoring={} scale={scale:?}", scoring.word())?;
            let flags = [("biased", biased), ("normalised", normalised), ("scaled", scaled)];
            flags.into_iter().try_for_each(|(key, is_set)| optional(f, key, is_set.then_some(true)))
        }
        ExpertOp::Dispatch { ref expression, quantise } => {
            write!(f, " expression={expression}")?;
            optional(f, "quantise", quantise)
        }
        ExpertOp::RouteToAll { experts } => write!(f, " experts={experts}"),
        ExpertOp::Deal { slice: range, quantise } => slice(f, range).and_then(|()| optional(f, "quantise", quantise)),
        ExpertOp::Product | ExpertOp::Combine | ExpertOp::Join => Ok(()),
    }
}
