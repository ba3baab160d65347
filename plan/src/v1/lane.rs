//! Lane programs as format 1 stores them.

use serde::Deserialize;

use super::{convert, stored_enum};
use crate::lane::{self as model, S, V};

#[derive(Deserialize)]
pub struct Program {
    name: String,
    code: Vec<Inst>,
    scalars: Vec<u32>,
    vectors: Vec<u32>,
    scratch_end: u32,
    shortcut: Option<Shortcut>,
}

#[derive(Deserialize)]
enum Shortcut {
    Attend { kv_heads: u16, group: u16, head_dim: u16, block: u16, page: u16, pages: u32, ways: u16, query_factor: u32 },
}

/// Each `u16` but `rows` is the index of a scalar or a vector.
#[derive(Deserialize)]
enum Inst {
    Vector { op: VectorOp, to: u16, a: u16, b: u16, c: u16 },
    Transpose { to: [u16; 4], from: [u16; 4] },
    Splat { to: u16, value: u16 },
    Scalar { op: ScalarOp, to: u16, a: u16, b: u16 },
    Branch { test: Test, a: u16, b: u16, target: u32 },
    Load { to: u16, address: u16 },
    Store { value: u16, address: u16 },
    Peek { to: u16, operand: u8, offset: u16 },
    Read(Transfer),
    Write(Transfer),
    Wait,
    AwaitInputs,
    Fetch { cell: u16, rows: u16, address: u16 },
    Flush { cell: u16, rows: u16, address: u16, packing: Packing },
}

#[derive(Deserialize)]
struct Transfer {
    operand: u8,
    record: u16,
    offset: u16,
    bytes: u16,
    scratch: u16,
}

stored_enum!(Packing as model::Packing: Words, Bf16, Bfp8);
stored_enum!(Test as model::Test: Equal, NotEqual, Less, AtLeast);
stored_enum!(ScalarOp as model::ScalarOp: Add, Sub, Mul, Div, Rem, And, Or, Xor, ShiftLeft, ShiftRight, Min, Max);
stored_enum!(VectorOp as model::VectorOp: Copy, Add, Sub, Mul, MulAdd, ExactMulAdd, Min, Max, Greater, And, Or, Xor,
    ShiftLeft(bits: u8), ShiftRight(bits: u8), ShiftRightSigned(bits: u8), IntAdd, ToFloat, Rotate, LaneIndex, Exp,
    Reciprocal, ReciprocalRoot, RowSum, RowMax, HalfToFloat);

impl From<Program> for model::Program {
    fn from(Program { name, code, scalars, vectors, scratch_end, shortcut }: Program) -> Self {
        Self { name, code: convert(code), scalars, vectors, scratch_end, shortcut: shortcut.map(Into::into) }
    }
}

impl From<Shortcut> for model::Shortcut {
    fn from(Shortcut::Attend { kv_heads, group, head_dim, block, page, pages, ways, query_factor }: Shortcut) -> Self {
        Self::Attend(model::Attend { kv_heads, group, head_dim, block, page, pages, ways, query_factor })
    }
}

impl From<Inst> for model::Inst {
    fn from(stored: Inst) -> Self {
        match stored {
            Inst::Vector { op, to, a, b, c } => Self::Vector { op: op.into(), to: V(to), a: V(a), b: V(b), c: V(c) },
            Inst::Transpose { to, from } => Self::Transpose { to: to.map(V), from: from.map(V) },
            Inst::Splat { to, value } => Self::Splat { to: V(to), value: S(value) },
            Inst::Scalar { op, to, a, b } => Self::Scalar { op: op.into(), to: S(to), a: S(a), b: S(b) },
            Inst::Branch { test, a, b, target } => Self::Branch { test: test.into(), a: S(a), b: S(b), target },
            Inst::Load { to, address } => Self::Load { to: S(to), address: S(address) },
            Inst::Store { value, address } => Self::Store { value: S(value), address: S(address) },
            Inst::Peek { to, operand, offset } => Self::Peek { to: S(to), operand, offset: S(offset) },
            Inst::Read(transfer) => Self::Read(transfer.into()),
            Inst::Write(transfer) => Self::Write(transfer.into()),
            Inst::Wait => Self::Wait,
            Inst::AwaitInputs => Self::AwaitInputs,
            Inst::Fetch { cell, rows, address } => Self::Fetch { cell: V(cell), rows, address: S(address) },
            Inst::Flush { cell, rows, address, packing } => {
                Self::Flush { cell: V(cell), rows, address: S(address), packing: packing.into() }
            }
        }
    }
}

impl From<Transfer> for model::Transfer {
    fn from(Transfer { operand, record, offset, bytes, scratch }: Transfer) -> Self {
        Self { operand, record: S(record), offset: S(offset), bytes: S(bytes), scratch: S(scratch) }
    }
}
