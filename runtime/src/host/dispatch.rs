//! Finds an instruction's code by testing bits, and not through a table of jumps.
//!
//! Where Spectre is mitigated, as in many virtual machines, every jump through a table is mispredicted. That costs
//! 9 ns, against 2 ns for these tests (measured), and is far more than most instructions take themselves.

use std::mem::discriminant;

use vttc_plan::lane::{Inst, Program, ScalarOp, VectorOp};

#[rustfmt::skip]
pub const VECTOR_OPS: [VectorOp; 27] = {
    use VectorOp::*;
    [
        Copy, Add, Sub, Mul, MulAdd, ExactMulAdd, Min, Max, Greater, And, Or, Xor, ShiftLeft(0), ShiftRight(0),
        ShiftRightSigned(0), IntAdd, ToFloat, Rotate, LaneIndex, Exp, Reciprocal, ReciprocalRoot, RowSum, RowMax,
        HalfToFloat, Sigmoid, FusedMulAdd,
    ]
};

pub const SCALAR_OPS: [ScalarOp; 12] = {
    use ScalarOp::*;
    [Add, Sub, Mul, Div, Rem, And, Or, Xor, ShiftLeft, ShiftRight, Min, Max]
};

/// Each group of instructions has a bit, and few enough members that the compiler tells them apart by comparing.
pub mod group {
    pub const VECTOR: u8 = 1;
    pub const SCALAR: u8 = 2;
    pub const BRANCH: u8 = 4;
    pub const TRANSFER: u8 = 8;
    pub const SHUFFLE: u8 = 16;
    pub const CELLS: u8 = 32;
    pub const WORD: u8 = 64;
    pub const MATRIX: u8 = 128;
}

#[derive(Clone, Copy)]
pub struct Decoded {
    pub inst: Inst,
    pub group: u8,
    /// Into [`VECTOR_OPS`] or [`SCALAR_OPS`].
    pub index: u8,
}

pub fn decode(program: &Program) -> Vec<Decoded> {
    fn index_of<T>(ops: &[T], op: T) -> u8 {
        ops.iter().position(|each| discriminant(each) == discriminant(&op)).expect("every op is listed") as u8
    }
    let decoded = program.code.iter().map(|&inst| {
        let (group, index) = match inst {
            Inst::Vector { op, .. } => (group::VECTOR, index_of(&VECTOR_OPS, op)),
            Inst::Scalar { op, .. } => (group::SCALAR, index_of(&SCALAR_OPS, op)),
            Inst::Branch { .. } => (group::BRANCH, 0),
            Inst::Read(_) | Inst::Write(_) => (group::TRANSFER, 0),
            Inst::Transpose { .. } | Inst::Splat { .. } => (group::SHUFFLE, 0),
            Inst::Fetch { .. } | Inst::Flush { .. } => (group::CELLS, 0),
            Inst::Load { .. } | Inst::Store { .. } | Inst::Peek { .. } => (group::WORD, 0),
            Inst::DigitProduct { .. } => (group::MATRIX, 0),
            Inst::Wait | Inst::AwaitInputs => (0, 0),
        };
        Decoded { inst, group, index }
    });
    decoded.collect()
}

/// Runs the body with `table[index]` as a constant. The list has the bits of an index, from the highest.
macro_rules! with_constant {
    ($table:ident[$index:expr], $bits:tt, |$entry:ident| $body:expr) => {
        with_constant!($table[$index], 0, $bits, |$entry| $body)
    };
    ($table:ident[$index:expr], $known:expr, [$bit:literal $($rest:literal)*], |$entry:ident| $body:expr) => {
        if $known + $bit >= $table.len() || $index & $bit == 0 {
            with_constant!($table[$index], $known, [$($rest)*], |$entry| $body)
        } else {
            with_constant!($table[$index], $known + $bit, [$($rest)*], |$entry| $body)
        }
    };
    ($table:ident[$index:expr], $known:expr, [], |$entry:ident| $body:expr) => {{
        let $entry = const { $table[$known % $table.len()] };
        $body
    }};
}
pub(super) use with_constant;
