//! The SFPU's arithmetic on 32 lanes, in loops that the compiler vectorises.

use vttc_plan::lane::VectorOp::{self, *};
use vttc_plan::lane::functions::{self, Lanes};

use super::backend::{Backend, Row};

pub type Vector = [u32; 32];

#[inline(always)]
fn flushed<B: Backend>(x: f32) -> f32 {
    let bits = x.to_bits();
    f32::from_bits(if B::FLUSH && bits & 0x7F80_0000 == 0 { bits & 0x8000_0000 } else { bits })
}

#[inline(always)]
pub fn mul<B: Backend>(a: f32, b: f32) -> f32 {
    flushed::<B>(flushed::<B>(a) * flushed::<B>(b))
}

#[inline(always)]
pub fn add<B: Backend>(a: f32, b: f32) -> f32 {
    flushed::<B>(flushed::<B>(a) + flushed::<B>(b))
}

/// Sign and magnitude as an integer of the same order. It is its own inverse.
#[inline(always)]
fn ordered(x: u32) -> i32 {
    (x ^ ((x as i32 >> 31) as u32 >> 1)) as i32
}

/// As [`Max`] orders them.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    f32::from_bits(ordered(ordered(a.to_bits()).max(ordered(b.to_bits())) as u32) as u32)
}

/// Sets each lane of an array. A macro, since a closure would not be compiled with its caller's vector instructions.
macro_rules! lanes {
    ($count:expr, |$lane:ident| $value:expr) => {{
        let mut out = [Default::default(); $count];
        #[allow(clippy::needless_range_loop)]
        for $lane in 0..$count {
            out[$lane] = $value;
        }
        out
    }};
}
pub(super) use lanes;

/// The sum of a vector's row, as a core forms it.
#[inline(always)]
pub fn row_sum<B: Backend>(row: [f32; 8]) -> f32 {
    let halves: [f32; 4] = lanes!(4, |i| add::<B>(row[i], row[i + 4]));
    add::<B>(add::<B>(halves[0], halves[2]), add::<B>(halves[1], halves[3]))
}

/// Runs the body for each index below a constant of up to 16, with no loop left.
macro_rules! unrolled {
    ($count:expr, |$index:ident| $body:block) => {
        unrolled!(@ $count, $index, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@ $count:expr, $index:ident, $body:block, $($each:literal)*) => {
        $(if const { $each < $count } {
            let $index: usize = const { $each % $count };
            $body
        })*
    };
}
pub(super) use unrolled;

pub struct Arithmetic<B>(pub B);

impl<B: Backend> Lanes for Arithmetic<B> {
    type Value = Vector;

    #[inline(always)]
    fn word(&mut self, bits: u32) -> Vector {
        [bits; 32]
    }

    #[inline(always)]
    fn ternary(&mut self, op: VectorOp, a: Vector, b: Vector, c: Vector) -> Vector {
        let float = f32::from_bits;
        match op {
            Add => lanes!(32, |i| add::<B>(float(a[i]), float(b[i])).to_bits()),
            Sub => lanes!(32, |i| add::<B>(float(a[i]), -float(b[i])).to_bits()),
            Mul => lanes!(32, |i| mul::<B>(float(a[i]), float(b[i])).to_bits()),
            MulAdd | ExactMulAdd => {
                lanes!(32, |i| add::<B>(mul::<B>(float(a[i]), float(b[i])), float(c[i])).to_bits())
            }
            FusedMulAdd => lanes!(32, |i| float(a[i]).mul_add(float(b[i]), float(c[i])).to_bits()),
            Min => lanes!(32, |i| ordered(ordered(a[i]).min(ordered(b[i])) as u32) as u32),
            Max => lanes!(32, |i| larger(float(a[i]), float(b[i])).to_bits()),
            Greater => lanes!(32, |i| if ordered(a[i]) > ordered(b[i]) { u32::MAX } else { 0 }),
            And => lanes!(32, |i| a[i] & b[i]),
            Or => lanes!(32, |i| a[i] | b[i]),
            Xor => lanes!(32, |i| a[i] ^ b[i]),
            ShiftLeft(bits) => lanes!(32, |i| a[i].wrapping_shl(bits.into())),
            ShiftRight(bits) => lanes!(32, |i| a[i].wrapping_shr(bits.into())),
            ShiftRightSigned(bits) => lanes!(32, |i| (a[i] as i32).wrapping_shr(bits.into()) as u32),
            IntAdd => lanes!(32, |i| a[i].wrapping_add(b[i])),
            ToFloat => lanes!(32, |i| ((a[i] & 0x7FFF_FFFF) as i32 as f32).to_bits() | a[i] & 0x8000_0000),
            Rotate => zerocopy::transmute!(lanes!(4, |row| self.0.rotate(a.as_chunks().0[row])) as [Row; 4]),
            LaneIndex => lanes!(32, |i| 2 * i as u32),
            Copy | Exp | Reciprocal | ReciprocalRoot | RowSum | RowMax | HalfToFloat | Sigmoid => a,
        }
    }
}

/// Applies an op, whose `kind` is a constant that lacks only a shift's distance. Each arm loads only its own operands,
/// so that it compiles to a few instructions on registers.
#[inline(always)]
pub fn apply<B: Backend>(
    backend: B,
    kind: VectorOp,
    op: &VectorOp,
    file: &mut [Vector; vttc_plan::lane::VECTORS],
    [to, a, b, c]: [usize; 4],
) {
    let unit = &mut Arithmetic(backend);
    macro_rules! arms {
        ($($simple:ident)*; $($shift:ident)*) => {
            match kind {
                $($simple => file[to] = unit.ternary($simple, file[a], file[b], file[c]),)*
                $($shift(_) => if let $shift(bits) = *op {
                    file[to] = unit.unary($shift(bits), file[a])
                })*
                Exp => file[to] = functions::exp(unit, file[a]),
                Sigmoid => file[to] = functions::sigmoid(unit, file[a]),
                Reciprocal => file[to] = functions::reciprocal(unit, file[a]),
                ReciprocalRoot => file[to] = functions::reciprocal_root(unit, file[a]),
                RowSum => file[to] = functions::reduce_rows(unit, Add, file[a]),
                RowMax => file[to] = functions::reduce_rows(unit, Max, file[a]),
                HalfToFloat => file[to] = functions::half_to_float(unit, file[a]),
            }
        };
    }
    arms!(Copy Add Sub Mul MulAdd ExactMulAdd FusedMulAdd Min Max Greater And Or Xor IntAdd ToFloat Rotate LaneIndex;
        ShiftLeft ShiftRight ShiftRightSigned);
}
