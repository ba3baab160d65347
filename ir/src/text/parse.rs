//! Text to a graph.

use std::iter::from_fn;
use std::str::{Chars, FromStr};

use super::{Word, format1};
use crate::experts::{ExpertOp, Routing};
use crate::{
    Attention, AttentionOptions, ChipOp, DeltaRule, Encoding, Error, Gain, Graph, Heads, Module, Node, Op, Rope,
    RopeScaling, Rowwise, Slice, StateSpace, Type, ValueId,
};

/// What is wrong, without the line's number.
type Parsed<T> = Result<T, String>;

impl FromStr for Graph {
    type Err = Error;

    fn from_str(text: &str) -> Result<Graph, Error> {
        graph(lines(text))
    }
}

impl FromStr for Module {
    type Err = Error;

    fn from_str(text: &str) -> Result<Module, Error> {
        let mut lines = lines(text).peekable();
        let is_body = |(_, text): &(usize, &str)| !text.starts_with(HEADING);
        let mut module = Module::new(graph(from_fn(|| lines.next_if(is_body)))?);
        while let Some((_, heading)) = lines.next() {
            module.add(heading[HEADING.len()..].trim(), graph(from_fn(|| lines.next_if(is_body)))?);
        }
        Ok(module)
    }
}

const HEADING: &str = "graph ";

/// The lines that say something, with their numbers.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().map(str::trim)).filter(|(_, text)| !text.is_empty() && !text.starts_with('#'))
}

fn graph<'a>(lines: impl Iterator<Item = (usize, &'a str)>) -> Result<Graph, Error> {
    let (mut graph, mut values) = (Graph::default(), Vec::new());
    for (line, text) in lines {
        let syntax = |problem| Error::Syntax { line, problem };
        if let Some(output) = text.strip_prefix("output ") {
            let (name, label) = cut(output, '=').map_err(syntax)?;
            graph.add_output(name, earlier_value(label, &values).map_err(syntax)?);
        } else {
            let (node, operands) = node(text, &values).map_err(syntax)?;
            values.push(graph.push(node, &operands));
        }
    }
    Ok(graph)
}

fn earlier_value(label: &str, earlier: &[ValueId]) -> Parsed<ValueId> {
    let value = number_of(label.trim()).and_then(|number| earlier.get(number));
    value.copied().ok_or_else(|| format!("{:?} is not an earlier value", label.trim()))
}

fn cut(text: &str, mark: char) -> Parsed<(&str, &str)> {
    let (before, after) = text.split_once(mark).ok_or_else(|| format!("a `{mark}` is missing"))?;
    Ok((before.trim(), after))
}

fn node(line: &str, earlier: &[ValueId]) -> Parsed<(Node, Vec<ValueId>)> {
    let (rest, name) = cut(line, '"')?;
    let (label, rest) = cut(rest, '=')?;
    let (mnemonic, rest) = cut(rest, '(')?;
    let (operands, rest) = cut(rest, ')')?;
    let (attributes, ty) = cut(rest, ':')?;
    if number_of(label) != Some(earlier.len()) {
        return Err(format!("this value should be v{}, not {label:?}", earlier.len()));
    }
    let operands = operands.split_terminator(',').map(|label| earlier_value(label, earlier)).collect::<Parsed<_>>()?;
    let mut attributes = Attributes(attributes.split_whitespace().map(|pair| cut(pair, '=')).collect::<Parsed<_>>()?);
    let op = attributes.op(mnemonic)?;
    if let Some((key, _)) = attributes.0.first() {
        return Err(format!("{mnemonic} takes no further {key:?}"));
    }
    let ty = value_type(ty.trim()).ok_or_else(|| format!("{:?} is not a type", ty.trim()))?;
    Ok((Node { op, ty, name: unquote(name)? }, operands))
}

fn number_of(label: &str) -> Option<usize> {
    label.strip_prefix('v')?.parse().ok()
}

fn value_type(text: &str) -> Option<Type> {
    if text == "token" {
        return Some(Type::Token);
    }
    if let Some((chosen, part)) = text.rsplit_once('*') {
        let (width, precision) = match value_type(part)? {
            Type::Plane { width } => (width, None),
            Type::Quantised { width, precision } => (width, Some(precision)),
            _ => return None,
        };
        return Some(Type::Chosen { chosen: chosen.parse().ok()?, width, precision });
    }
    let (kind, shape) = text.strip_suffix(']')?.split_once('[')?;
    if let ("route", Some((chosen, experts))) = (kind, shape.split_once('/')) {
        return Some(Type::Route { experts: experts.parse().ok()?, chosen: chosen.parse().ok()? });
    }
    if let Some((rows, columns)) = shape.split_once('x') {
        let encoding = Encoding::from_name(kind)?;
        return Some(Type::Matrix { encoding, rows: rows.parse().ok()?, columns: columns.parse().ok()? });
    }
    let width = shape.parse().ok()?;
    Some(match kind.strip_prefix("cache.") {
        Some(stored) => Type::Cache { width, stored: Word::from_word(stored)? },
        None if kind == "f32" => Type::Plane { width },
        None => Type::Quantised { width, precision: Word::from_word(kind)? },
    })
}

/// `text` is what follows the opening quote.
fn unquote(text: &str) -> Parsed<String> {
    let mut name = String::new();
    let mut characters = text.chars();
    loop {
        match characters.next().ok_or("the name has no closing quote")? {
            '"' if characters.as_str().is_empty() => return Ok(name),
            '"' => return Err("text follows the name".into()),
            '\\' => name.push(escaped(&mut characters).ok_or("the name has an unknown escape")?),
            character => name.push(character),
        }
    }
}

fn escaped(characters: &mut Chars<'_>) -> Option<char> {
    match characters.next()? {
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        '0' => Some('\0'),
        'u' => {
            let (digits, rest) = characters.as_str().strip_prefix('{')?.split_once('}')?;
            *characters = rest.chars();
            char::from_u32(u32::from_str_radix(digits, 16).ok()?)
        }
        character @ ('"' | '\'' | '\\') => Some(character),
        _ => None,
    }
}

fn literal<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

/// The `key=value` pairs that have not been used yet.
struct Attributes<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Attributes<'a> {
    fn optional<T>(&mut self, key: &str, read: impl Fn(&'a str) -> Option<T>) -> Parsed<Option<T>> {
        let Some(at) = self.0.iter().position(|(known, _)| *known == key) else { return Ok(None) };
        let (_, text) = self.0.remove(at);
        read(text).map(Some).ok_or_else(|| format!("{key} cannot be {text:?}"))
    }

    fn required<T>(&mut self, key: &str, read: impl Fn(&'a str) -> Option<T>) -> Parsed<T> {
        self.optional(key, read)?.ok_or_else(|| format!("{key} is missing"))
    }

    fn number<T: FromStr>(&mut self, key: &str) -> Parsed<T> {
        self.required(key, literal)
    }

    fn op(&mut self, mnemonic: &str) -> Parsed<Op> {
        use Op::{ConvSilu, Dequant, Gather, MatMul, PackedGather, Product, Token};
        Ok(match mnemonic {
            "concat" => Op::Concat,
            "input" => Op::Input { width: self.number("width")? },
            "weight" => Op::Weight {
                encoding: self.required("encoding", Encoding::from_name)?,
                rows: self.number("rows")?,
                columns: self.number("columns")?,
            },
            "weight_share" => Op::Chips(ChipOp::Weight {
                encoding: self.required("encoding", Encoding::from_name)?,
                rows: self.number("rows")?,
                columns: self.number("columns")?,
                cut: self.required("cut", literal)?,
            }),
            "all_gather" => Op::Chips(ChipOp::AllGather(self.required("cut", literal)?)),
            "own_share" => Op::Chips(ChipOp::OwnShare(self.required("cut", literal)?)),
            "look_up" => Op::Chips(ChipOp::LookUp(self.required("cut", literal)?)),
            "store" => Op::Store(self.required("as", Word::from_word)?),
            "attention" => Op::Attention(Attention {
                heads: self.number("heads")?,
                kv_heads: self.number("kv_heads")?,
                head_dim: self.number("head_dim")?,
                options: AttentionOptions {
                    scale: self.number("scale")?,
                    window: self.optional("window", literal)?,
                    sinks: self.optional("sinks", literal)?.unwrap_or(false),
                    latent: self.optional("latent", literal)?,
                    share_of: self
                        .optional("of_heads", literal)?
                        .zip(self.optional("of_kv_heads", literal)?)
                        .map(Into::into),
                },
            }),
            "delta_rule" => Op::DeltaRule(self.delta_rule()?),
            "delta_chunks" => Op::DeltaChunks(self.delta_rule()?),
            "rms_norm" => Op::RmsNorm { epsilon: self.number("epsilon")? },
            "rope" => Op::Rope { head_dim: self.number("head_dim")?, rope: self.rope()?.ok_or("rotary is missing")? },
            "elementwise" => Op::Elementwise(self.required("expression", literal)?),
            "slice" => Op::Slice(self.slice()?.ok_or("start is missing")?),
            "split" => {
                let head_dim = self.number("head_dim")?;
                Op::Slice(self.required("part", |part| format1::split(part, head_dim))?)
            }
            "rowwise" => Op::Rowwise { kind: self.rowwise()?, quantise: self.optional("quantise", Word::from_word)? },
            "heads" => Op::Heads(self.heads()?),
            "route" => Op::Experts(ExpertOp::Route(self.routing()?)),
            "dispatch" => Op::Experts(ExpertOp::Dispatch {
                expression: self.required("expression", literal)?,
                quantise: self.optional("quantise", Word::from_word)?,
            }),
            "expert_product" => Op::Experts(ExpertOp::Product),
            "route_to_all" => Op::Experts(ExpertOp::RouteToAll { experts: self.number("experts")? }),
            "deal" => Op::Experts(ExpertOp::Deal {
                slice: self.slice()?.ok_or("start is missing")?,
                quantise: self.optional("quantise", Word::from_word)?,
            }),
            "join" => Op::Experts(ExpertOp::Join),
            "state_space" => Op::StateSpace(StateSpace {
                heads: self.number("heads")?,
                head_dim: self.number("head_dim")?,
                groups: self.number("groups")?,
                state_dim: self.number("state_dim")?,
            }),
            "combine" => Op::Experts(ExpertOp::Combine),
            _ => [Token, ConvSilu, Dequant, Gather, MatMul, PackedGather, Product]
                .into_iter()
                .find(|op| op.mnemonic() == mnemonic)
                .or_else(|| format1::op(mnemonic).map(Op::Elementwise))
                .ok_or_else(|| format!("{mnemonic:?} is not an op"))?,
        })
    }

    fn routing(&mut self) -> Parsed<Routing> {
        let mut flag = |key| self.optional(key, literal).map(|flag| flag == Some(true));
        let (biased, normalised, scaled) = (flag("biased")?, flag("normalised")?, flag("scaled")?);
        let (chosen, scoring) = (self.number("chosen")?, self.required("scoring", Word::from_word)?);
        Ok(Routing { chosen, scoring, biased, normalised, scale: self.number("scale")?, scaled })
    }

    fn delta_rule(&mut self) -> Parsed<DeltaRule> {
        Ok(DeltaRule {
            key_heads: self.number("key_heads")?,
            value_heads: self.number("value_heads")?,
            grouped: self.optional("grouped", literal)?.unwrap_or(false),
            head_dim: self.number("head_dim")?,
            epsilon: self.number("epsilon")?,
        })
    }

    fn rowwise(&mut self) -> Parsed<Rowwise> {
        Ok(match self.required("kind", Some)? {
            "rms_norm" => Rowwise::RmsNorm { epsilon: self.number("epsilon")? },
            "elementwise" => Rowwise::Elementwise(self.required("expression", literal)?),
            other => {
                Rowwise::Elementwise(format1::rowwise_kind(other).ok_or_else(|| format!("kind cannot be {other:?}"))?)
            }
        })
    }

    fn heads(&mut self) -> Parsed<Heads> {
        let head_dim = self.number("head_dim")?;
        let slice = match self.slice()? {
            None => self.optional("split", |part| format1::split(part, head_dim))?,
            slice => slice,
        };
        let (norm, rope) = (self.optional("norm", literal)?, self.rope()?);
        Ok(Heads { head_dim, slice, norm, rope, store: self.optional("store", Word::from_word)? })
    }

    fn slice(&mut self) -> Parsed<Option<Slice>> {
        let Some(start) = self.optional("start", literal)? else { return Ok(None) };
        Ok(Some(Slice { start, length: self.number("length")?, stride: self.number("stride")? }))
    }

    fn rope(&mut self) -> Parsed<Option<Rope>> {
        let Some(rotary) = self.optional("rotary", literal)? else { return Ok(None) };
        let scaling = if let Some(factor) = self.optional("yarn", literal)? {
            RopeScaling::Yarn {
                factor,
                original_context: self.number("original_context")?,
                beta_fast: self.number("beta_fast")?,
                beta_slow: self.number("beta_slow")?,
                magnitude: self.number("magnitude")?,
            }
        } else {
            self.optional("linear", literal)?.map_or(RopeScaling::None, |factor| RopeScaling::Linear { factor })
        };
        let pairing = self.required("pairing", Word::from_word)?;
        let divided = self.optional("divided", literal)?.unwrap_or(false);
        let gain = match self.optional("gain_rate", literal)? {
            Some(rate) => Gain::Stepped { rate, period: self.number("gain_period")? },
            None => self.optional("gain", literal)?.map_or(Gain::None, Gain::Constant),
        };
        Ok(Some(Rope { rotary, pairing, base: self.number("base")?, divided, scaling, gain }))
    }
}
