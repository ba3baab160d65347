//! The sequences that stand for exp and the like, against f64.

use vttc_ir::Encoding;
use vttc_ir::blocks::decode_row;
use vttc_plan::lane::VectorOp::{self, *};
use vttc_plan::lane::functions::{Lanes, exp, half_to_float, reciprocal, reciprocal_root, sigmoid};

/// One lane, as the lane language defines it.
struct Lane;

fn flushed(x: f32) -> f32 {
    if x.is_subnormal() { 0f32.copysign(x) } else { x }
}

impl Lanes for Lane {
    type Value = u32;

    fn word(&mut self, bits: u32) -> u32 {
        bits
    }

    fn ternary(&mut self, op: VectorOp, a: u32, b: u32, c: u32) -> u32 {
        let [x, y, z] = [a, b, c].map(|bits| flushed(f32::from_bits(bits)));
        let float = |result: f32| flushed(result).to_bits();
        let order = |a: &u32, b: &u32| f32::from_bits(*a).total_cmp(&f32::from_bits(*b));
        match op {
            Add => float(x + y),
            Sub => float(x - y),
            Mul => float(x * y),
            MulAdd => float(flushed(x * y) + z),
            ExactMulAdd => {
                assert_eq!(f64::from(x * y), f64::from(x) * f64::from(y), "a core may fuse only an exact product");
                float(x * y + z)
            }
            FusedMulAdd => {
                assert!((x * y).abs() <= z.abs() / 2.0, "a core rounds once only if the addend is twice the product");
                float(x.mul_add(y, z))
            }
            Min => std::cmp::min_by(a, b, order),
            Max => std::cmp::max_by(a, b, order),
            And => a & b,
            Or => a | b,
            Xor => a ^ b,
            IntAdd => a.wrapping_add(b),
            ShiftLeft(bits) => a << bits,
            ShiftRight(bits) => a >> bits,
            _ => panic!("no function uses {op:?}"),
        }
    }
}

/// Every 1,021st f32 from `low` to `high`, and both ends.
fn between(low: f32, high: f32) -> impl Iterator<Item = f32> {
    (low.to_bits()..high.to_bits()).step_by(1021).map(f32::from_bits).chain([high])
}

fn assert_within(ulps: f64, ours: fn(&mut Lane, u32) -> u32, exact: fn(f64) -> f64, inputs: impl Iterator<Item = f32>) {
    for x in inputs {
        let (found, exact) = (f32::from_bits(ours(&mut Lane, x.to_bits())), exact(x.into()));
        let ulp = f64::from_bits(exact.to_bits() & 0x7FF << 52) * f64::from(f32::EPSILON);
        assert!((f64::from(found) - exact).abs() <= ulps * ulp, "at {x:e}: {found:e}, not {exact:e}");
    }
}

#[test]
fn exp_is_within_4_ulp_and_clamps_its_argument() {
    assert_within(4.0, exp, f64::exp, between(0.0, 88.0).chain(between(-0.0, -86.0)));
    assert_within(4.0, exp, |x| x.clamp(-86.0, 88.0).exp(), [f32::NEG_INFINITY, -100.0, 89.0, f32::MAX].into_iter());
}

/// The bounds allow it 15 roundings, and an ulp is at most two.
#[test]
fn the_sigmoid_is_within_7_ulp_and_clamps_its_argument() {
    let exact = |x: f64| 1.0 / (1.0 + (-x.clamp(-86.0, 86.0)).exp());
    let beyond = [f32::NEG_INFINITY, -100.0, 89.0, f32::MAX];
    assert_within(7.0, sigmoid, exact, between(0.0, 86.0).chain(between(-0.0, -86.0)).chain(beyond));
}

#[test]
fn the_reciprocal_is_within_3_ulp() {
    assert_within(3.0, reciprocal, f64::recip, between(2f32.powi(-125), 2f32.powi(125)));
}

/// The least binade is left out, since half of such a number is flushed.
#[test]
fn the_reciprocal_root_is_within_3_ulp() {
    assert_within(3.0, reciprocal_root, |x| x.sqrt().recip(), between(2f32.powi(-125), f32::MAX));
}

#[test]
fn every_finite_half_is_exact_whatever_the_upper_bits() {
    for half in (0..=u16::MAX).filter(|half| half & 0x7C00 != 0x7C00) {
        let mut exact = [0.0];
        decode_row(Encoding::F16, &half.to_le_bytes(), &mut exact);
        for upper in [0, 0xFFFF_0000] {
            assert_eq!(half_to_float(&mut Lane, upper | u32::from(half)), exact[0].to_bits(), "{half:#x}");
        }
    }
}
