//! Lane programs: what one item of a command does, in a form that both a core and the host can run.
//!
//! A program has scalar registers, vectors of 32 words, and private scratch memory. It reaches buffers only through
//! its command's operands. A vector is four *rows* of eight lanes. In memory, 64 words are an even vector and the odd
//! one after it: word `16r + 2c + p` is lane `8r + c` of vector p.
//!
//! Float arithmetic is IEEE's, one rounding per multiply and per add, with subnormals flushed going in and out.

mod digits;
pub mod functions;
mod shortcuts;

use serde::{Deserialize, Serialize};

pub use self::digits::{DigitShape, FaceProduct};
pub use self::shortcuts::{Attend, DeltaChunks, Dense, Digits, Floats, Formula, Primitive, Rowwise, Shortcut, Terms};

/// Scalars below this are registers, and scalar 0 starts as the item's index. The rest are `Program::scalars`.
pub const REGISTERS: u16 = 18;
pub const SCALARS: usize = 4096;
/// Vectors below this are *cells*, which lie in Dst. Only cells keep their value across a branch.
pub const CELLS: u16 = 236;
/// Vectors from `CELLS` to this are temporaries. The rest are `Program::vectors`, the same word in every lane.
pub const FIRST_CONSTANT: u16 = 768;
pub const VECTORS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct S(pub u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct V(pub u16);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Program {
    pub name: String,
    pub code: Vec<Inst>,
    pub scalars: Vec<u32>,
    pub vectors: Vec<u32>,
    /// The end of the scratch memory that it uses.
    pub scratch_end: u32,
    pub shortcut: Option<Shortcut>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Inst {
    Vector {
        op: VectorOp,
        to: V,
        a: V,
        b: V,
        c: V,
    },
    /// Row j of `to[i]` becomes row i of `from[j]`.
    Transpose {
        to: [V; 4],
        from: [V; 4],
    },
    /// Puts a scalar in every lane.
    Splat {
        to: V,
        value: S,
    },
    Scalar {
        op: ScalarOp,
        to: S,
        a: S,
        b: S,
    },
    /// Continues at instruction `target` if the comparison holds. The end of the code is a target too.
    Branch {
        test: Test,
        a: S,
        b: S,
        target: u32,
    },
    /// Loads a word of scratch memory.
    Load {
        to: S,
        address: S,
    },
    Store {
        value: S,
        address: S,
    },
    /// Loads a word of an operand that lies in this core's L1.
    Peek {
        to: S,
        operand: u8,
        offset: S,
    },
    /// Starts copying part of a record to scratch memory.
    Read(Transfer),
    /// Starts copying scratch memory to part of a record.
    Write(Transfer),
    /// Waits for every `Read` and `Write` so far.
    Wait,
    /// Waits for the stage before. Until then a program may only read constants and the step.
    AwaitInputs,
    /// Copies rows of 16 words from scratch memory to the cells from `cell` on, which is even.
    Fetch {
        cell: V,
        rows: u16,
        address: S,
    },
    /// The reverse, for a multiple of four rows.
    Flush {
        cell: V,
        rows: u16,
        address: S,
        packing: Packing,
    },
    /// On the matrix unit, multiplies two matrices of digits in scratch memory, and leaves the exact product in the cells
    /// from `cell` on, which is a multiple of eight. See [`DigitShape`].
    DigitProduct {
        cell: V,
        shape: DigitShape,
        left: S,
        right: S,
    },
}

/// How values are stored. The narrow forms are only for values that they hold exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Packing {
    Words,
    Bf16,
    /// For a multiple of 16 rows: each row's largest exponent, then each value's sign and 7 bits below that exponent.
    Bfp8,
    /// Each word's sign and its low 7 bits. The bits between must be zero.
    Bytes,
}

impl Packing {
    pub fn row_bytes(self) -> usize {
        match self {
            Packing::Words => 64,
            Packing::Bf16 => 32,
            Packing::Bfp8 => 17,
            Packing::Bytes => 16,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Transfer {
    pub operand: u8,
    pub record: S,
    pub offset: S,
    /// At most 16384.
    pub bytes: S,
    /// Equal to `offset` modulo 16, or modulo 64 for a read from DRAM.
    pub scratch: S,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum VectorOp {
    Copy,
    Add,
    Sub,
    Mul,
    /// `a * b + c`, rounded twice.
    MulAdd,
    /// The same, where the product is known to be exact, so that a core may fuse the two.
    ExactMulAdd,
    /// `Min`, `Max` and `Greater` order words by sign and magnitude, with -0 below 0.
    Min,
    Max,
    /// All ones if `a > b`, else 0.
    Greater,
    And,
    Or,
    Xor,
    ShiftLeft(u8),
    ShiftRight(u8),
    ShiftRightSigned(u8),
    IntAdd,
    /// From sign and magnitude to f32.
    ToFloat,
    /// Lane c of each row moves to lane `(c + 1) % 8`.
    Rotate,
    /// Twice the lane's index.
    LaneIndex,
    /// These stand for the sequences in [`functions`].
    Exp,
    Reciprocal,
    ReciprocalRoot,
    RowSum,
    RowMax,
    HalfToFloat,
    Sigmoid,
    /// `a * b + c`, rounded once. Only for a product of at most half of a `c` beyond ±2^-100: there a core's is IEEE's.
    FusedMulAdd,
}

impl VectorOp {
    /// How many of `a`, `b` and `c` it reads.
    pub fn arity(self) -> usize {
        use VectorOp::*;
        match self {
            LaneIndex => 0,
            MulAdd | ExactMulAdd | FusedMulAdd => 3,
            Add | Sub | Mul | Min | Max | Greater | And | Or | Xor | IntAdd => 2,
            _ => 1,
        }
    }
}

/// On words, wrapping. `Div` and `Rem` are unsigned, `Min` and `Max` signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ScalarOp {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    Min,
    Max,
}

impl ScalarOp {
    #[inline(always)]
    pub fn apply(self, a: u32, b: u32) -> u32 {
        match self {
            ScalarOp::Add => a.wrapping_add(b),
            ScalarOp::Sub => a.wrapping_sub(b),
            ScalarOp::Mul => a.wrapping_mul(b),
            ScalarOp::Div => a.checked_div(b).unwrap_or(u32::MAX),
            ScalarOp::Rem => a.checked_rem(b).unwrap_or(a),
            ScalarOp::And => a & b,
            ScalarOp::Or => a | b,
            ScalarOp::Xor => a ^ b,
            ScalarOp::ShiftLeft => a.wrapping_shl(b),
            ScalarOp::ShiftRight => a.wrapping_shr(b),
            ScalarOp::Min => (a as i32).min(b as i32) as u32,
            ScalarOp::Max => (a as i32).max(b as i32) as u32,
        }
    }
}

/// Signed comparisons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Test {
    Equal,
    NotEqual,
    Less,
    AtLeast,
}

impl Test {
    #[inline(always)]
    pub fn holds(self, a: u32, b: u32) -> bool {
        let (is_equal, is_less) = (a == b, (a as i32) < b as i32);
        let plain = if matches!(self, Test::Equal | Test::NotEqual) { is_equal } else { is_less };
        plain == matches!(self, Test::Equal | Test::Less)
    }

    pub fn opposite(self) -> Test {
        match self {
            Test::Equal => Test::NotEqual,
            Test::NotEqual => Test::Equal,
            Test::Less => Test::AtLeast,
            Test::AtLeast => Test::Less,
        }
    }
}
