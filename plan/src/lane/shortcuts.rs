//! The lane programs for which a host may have quicker code.

use serde::{Deserialize, Serialize};

use crate::Addend;
use crate::activations::{Activations, MAX_ROWS, MAX_TOKENS};
use crate::integer_attention::IntegerAttend;
use crate::patches::Patches;

/// What a program computes, for a host that has quicker code with the same bits. The program stays the definition, so
/// a runtime may ignore this. Other arithmetic needs another variant.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Shortcut {
    Attend(Attend),
    Dense(Dense),
    IntegerAttend(IntegerAttend),
    DeltaChunks(DeltaChunks),
    Rowwise(Rowwise),
    Terms(Terms),
}

impl Shortcut {
    /// Whether the program has no code that a host could run, so that this must not be ignored.
    pub fn is_twin(&self) -> bool {
        matches!(self, Shortcut::IntegerAttend(_)) || matches!(self, Shortcut::Dense(op) if op.tokens > MAX_TOKENS)
    }

    pub(crate) fn is_sound(&self) -> bool {
        match self {
            Shortcut::Attend(op) => op.is_sound(),
            Shortcut::Dense(op) => op.is_sound(),
            Shortcut::DeltaChunks(op) => op.is_sound(),
            Shortcut::IntegerAttend(op) => op.is_sound(),
            Shortcut::Rowwise(op) => op.is_sound(),
            Shortcut::Terms(op) => op.is_sound(),
        }
    }

    /// How many operands it has, and the one that it writes. It reads the others.
    pub(crate) fn operands(&self) -> (usize, usize) {
        match self {
            Shortcut::IntegerAttend(op) => (op.operands(), IntegerAttend::OUTPUT),
            Shortcut::DeltaChunks(_) => (DeltaChunks::OPERANDS, DeltaChunks::RESULT),
            Shortcut::Terms(_) => (Terms::OPERANDS, Terms::RESULT),
            Shortcut::Attend(_) => (Attend::OPERANDS, Attend::PARTIALS),
            Shortcut::Dense(op) => (Dense::ADDEND + usize::from(op.addend != Addend::None), Dense::RESULT),
            Shortcut::Rowwise(op) => (Rowwise::SECOND + usize::from(op.second != Addend::None), Rowwise::RESULT),
        }
    }
}

/// The first of attention's two commands, over an f16 cache with no window. Its operands are the step, the partials,
/// the queries, the keys, the values and the page table.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attend {
    pub kv_heads: u16,
    /// Query heads for each KV head.
    pub group: u16,
    pub head_dim: u16,
    /// Positions in a record of the cache.
    pub block: u16,
    /// Positions in a page.
    pub page: u16,
    /// Pages of one slot.
    pub pages: u32,
    /// How many softmaxes a KV head's blocks are dealt out to.
    pub ways: u16,
    /// The bits of the f32 that queries are multiplied by.
    pub query_factor: u32,
}

impl Attend {
    pub const OPERANDS: usize = 6;
    /// The one that it writes.
    pub const PARTIALS: usize = 1;
    pub const MAX_GROUP: usize = 64;
    pub const MAX_HEAD: usize = 256;
    /// The score of a position that is not there.
    pub const ABSENT: f32 = -1e30;
    /// An f16 moved into the fields of an f32 is this many times too small.
    pub const HALF_BIAS: f32 = f32::from_bits((127 + 112) << 23);

    fn is_sound(&self) -> bool {
        (1..=Self::MAX_GROUP).contains(&self.group.into())
            && (32..=Self::MAX_HEAD).contains(&self.head_dim.into())
            && self.head_dim.is_multiple_of(32)
            && [16, 32].contains(&self.block)
            && self.page.is_multiple_of(self.block)
            && ![self.kv_heads, self.page, self.ways].contains(&0)
    }
}

/// The product with weights that are not quantised.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dense {
    pub weights: Floats,
    pub outputs: u32,
    pub columns: u32,
    /// The most rows, and the offset in the step of the word that says how many there are.
    pub tokens: u32,
    pub row_count: u32,
    pub addend: Addend,
}

impl Dense {
    /// The positions of its operands.
    pub const STEP: usize = 0;
    pub const RESULT: usize = 1;
    pub const X: usize = 2;
    pub const WEIGHTS: usize = 3;
    pub const ADDEND: usize = 4;
    /// The outputs whose weights are in one record.
    pub const GROUP: usize = 8;

    pub fn groups(&self) -> u32 {
        self.outputs.div_ceil(Self::GROUP as u32)
    }

    fn is_sound(&self) -> bool {
        (1..=MAX_ROWS).contains(&self.tokens)
            && [self.outputs, self.columns].iter().all(|size| (1..=1 << 24).contains(size))
            && self.columns.is_multiple_of(32)
    }
}

/// The delta rule in chunks. Its operands are the step, the result, the joined heads, α, β, the rates, the biases and the
/// state. A record of the state has the state of the chunk's start, then its decay since and each token's change, and then
/// each token's key.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeltaChunks {
    pub key_heads: u16,
    pub value_heads: u16,
    /// So many value heads in a row take the same key head.
    pub run: u16,
    pub head_dim: u16,
    /// The value dimensions of an item: [`DeltaChunks::VALUES`], or half as many.
    pub values: u16,
    /// The bits of the f32 that a key's squared length is raised to.
    pub least_square: u32,
}

impl DeltaChunks {
    pub const OPERANDS: usize = 8;
    pub const RESULT: usize = 1;
    /// It writes this one as well as reading it.
    pub const STATE: usize = 7;
    pub const CHUNK: usize = 16;
    /// The most value dimensions of an item. A tail always has room for so many.
    pub const VALUES: usize = 64;
    pub const MAX_HEAD: usize = 128;
    /// The length of a key, and the most units in an entry of the state.
    pub const UNITS: f32 = 1000.0;
    /// A column of the state whose entries are all smaller has the unit of this.
    pub const LEAST_MAXIMUM: f32 = f32::from_bits((127 - 60) << 23);
    /// Leaves 16 bits of a change, whose product with a bf16 is then exact.
    pub const LEADING_BITS: u32 = 0xFFFF_FF00;

    fn is_sound(&self) -> bool {
        let has_groups = [Self::VALUES / 2, Self::VALUES].contains(&self.values.into());
        has_groups
            && self.key_heads > 0
            && self.run > 0
            && [Self::VALUES, Self::MAX_HEAD].contains(&self.head_dim.into())
    }
}

/// A norm or an expression, whose result may be quantised. Of such a result the shortcut writes only the digits and the units,
/// since only a core's product reads the rest.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rowwise {
    pub width: u32,
    /// The most rows.
    pub tokens: u32,
    /// Whether it takes only the rows that want logits.
    pub is_sampled: bool,
    /// The form of the second operand.
    pub second: Addend,
    pub formula: Formula,
    pub digits: Option<Digits>,
    /// A quantised result starts after so many times 256 columns of its operand.
    pub first_block: u32,
    /// If there are these, its two operands are not planes, but what wide products have left.
    pub patches: Option<[Patches; 2]>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Formula {
    /// An RMS norm, with the bits of its epsilon, times the second operand.
    Norm { epsilon: u32 },
    /// Values 0 and 1 are the operands, and each primitive gives the next.
    Expression { primitives: Vec<Primitive>, result: u8 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Primitive {
    Constant(u32),
    Add([u8; 2]),
    Mul([u8; 2]),
    Min([u8; 2]),
    Max([u8; 2]),
    Sigmoid(u8),
}

/// The narrow types of activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Digits {
    Balanced,
    Exact,
    Fine,
}

impl Rowwise {
    /// The positions of its operands.
    pub const STEP: usize = 0;
    pub const RESULT: usize = 1;
    pub const X: usize = 2;
    pub const SECOND: usize = 3;

    pub fn activations(&self, digits: Digits) -> Activations {
        Activations { tokens: self.tokens, digits: if digits == Digits::Balanced { 1 } else { 2 } }
    }

    fn is_sound(&self) -> bool {
        let is_computable = match &self.formula {
            Formula::Norm { .. } => true,
            Formula::Expression { primitives, result } => {
                let is_ordered = |(count, primitive): (usize, &Primitive)| match *primitive {
                    Primitive::Constant(_) => true,
                    Primitive::Sigmoid(x) => usize::from(x) < count,
                    Primitive::Add([a, b])
                    | Primitive::Mul([a, b])
                    | Primitive::Min([a, b])
                    | Primitive::Max([a, b]) => usize::from(a.max(b)) < count,
                };
                (usize::from(*result) + 1..=256).contains(&(2 + primitives.len()))
                    && (2..).zip(primitives).all(is_ordered)
            }
        };
        is_computable
            && (1..=MAX_ROWS).contains(&self.tokens)
            && (1..=1 << 24).contains(&self.width)
            && self.first_block <= 1 << 16
            && self.patches.is_none_or(|both| both.into_iter().all(Patches::is_sound) && self.width < 1 << 21)
            && self.digits.is_none_or(|digits| self.activations(digits).is_known())
    }
}

/// Adds up the terms of the command before, which is a product by tile, and adds them to the residual. A host may then let that
/// product take whole bands, and leave their totals as the first tile's terms. Its operands are the step, the residual and the terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Terms {
    /// In each row of the residual, the records from `first` up to `end` are added to.
    pub first: u16,
    pub end: u16,
    pub tiles: u16,
    /// The most rows.
    pub tokens: u16,
}

impl Terms {
    pub const OPERANDS: usize = 3;
    pub const STEP: usize = 0;
    /// It reads this one as well as writing it.
    pub const RESULT: usize = 1;
    pub const TERMS: usize = 2;

    fn is_sound(&self) -> bool {
        self.first < self.end && (1..=MAX_ROWS).contains(&self.tokens.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Floats {
    F32,
    F16,
    Bf16,
}

impl Floats {
    pub fn bytes(self) -> usize {
        if self == Floats::F32 { 4 } else { 2 }
    }
}
