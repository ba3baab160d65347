//! The SFPU instruction for each simple vector op.

use vttc_isa::Alu;
use vttc_isa::tensix::*;
use vttc_plan::lane::{V, VectorOp};

use super::Word;
use super::core::{Core, PUSH, T0, T1};
use super::expand::Item;
use super::registers::{MAGNITUDE, ONE, Registers, ZERO, load_constant};

/// The constant register that holds twice each lane's index.
pub const LANE_INDEX: u32 = 15;
pub const NEGATE_ADDEND: u32 = 2;
/// What a swap leaves in its first register.
const KEEP_SMALLER: u32 = 1;
pub const KEEP_LARGER: u32 = 9;

pub struct Vectors(Registers);

impl Vectors {
    pub fn new(items: &[Item], constants: Vec<u32>, core: &mut Core) -> Vectors {
        Vectors(Registers::new(items, constants, core))
    }

    pub fn forget_cells(&mut self, core: &mut Core) {
        self.0.forget_cells(core);
    }

    pub fn restore_constants(&self, core: &mut Core) {
        self.0.restore_constants(core);
    }

    pub fn has_overflowed(&self) -> bool {
        self.0.has_overflowed
    }

    pub fn forget_all(&mut self, core: &mut Core) {
        self.0.forget_all(core);
    }

    /// After another thread has had the SFPU.
    pub fn take_back(&mut self, core: &mut Core) {
        self.0.forget_all(core);
        self.0.set_constants(core);
    }

    pub fn op(&mut self, core: &mut Core, position: usize, op: VectorOp, to: V, from: [V; 3]) {
        use VectorOp::*;
        self.0.begin(position);
        if let Some(result) = self.with_immediate(core, op, from) {
            return self.0.define(result, to);
        }
        let result = match op {
            Copy => return self.0.copy(core, to, from[0]),
            Xor | IntAdd | Greater | Min | Max => self.in_place(core, op, from[0], from[1]),
            _ => {
                let mut read = [ZERO; 3];
                for (register, vector) in read.iter_mut().zip(&from[..op.arity()]) {
                    *register = self.0.read(core, *vector);
                }
                let result = self.0.result(core);
                three_address(core, op, result, read);
                result
            }
        };
        self.0.define(result, to);
    }

    /// The ops that have an instruction of their own for a certain constant.
    fn with_immediate(&mut self, core: &mut Core, op: VectorOp, [a, b, _]: [V; 3]) -> Option<u32> {
        let bits = self.0.constant(b)?;
        let unary: fn(u32, u32) -> Tensix = match (op, bits) {
            (VectorOp::Xor, u32::MAX) => |d, c| SFPNOT.with([d, c]),
            (VectorOp::Xor, 0x8000_0000) => |d, c| SFPMOV_NEGATED.with([d, c, 1]),
            (VectorOp::And, MAGNITUDE) => |d, c| SFPSETSGN_TO.with([d, c, 0, 1]),
            (VectorOp::Add, _) if bits << 16 == 0 && !self.0.is_fixed(b) && self.0.is_spent(a) => {
                let d = self.0.take(core, a);
                core.slow(SFPADDI.with([d, bits >> 16]), d, [d; 3]);
                return Some(d);
            }
            _ => return None,
        };
        let c = self.0.read(core, a);
        let d = self.0.result(core);
        core.sfpu(unary(d, c));
        Some(d)
    }

    /// The ops that overwrite an operand.
    fn in_place(&mut self, core: &mut Core, op: VectorOp, a: V, b: V) -> u32 {
        if matches!(op, VectorOp::Min | VectorOp::Max) {
            assert_ne!(a, b, "a vector is compared with itself");
            // A swap leaves a fixed register as it is.
            let d = self.0.take(core, a);
            let c = if self.0.is_fixed(b) { self.0.read(core, b) } else { self.0.take(core, b) };
            core.hasty(SFPSWAP.with([d, c, if op == VectorOp::Min { KEEP_SMALLER } else { KEEP_LARGER }]), &[d, c]);
            return d;
        }
        let (kept, lost) = if op != VectorOp::Greater && !self.0.is_spent(a) { (a, b) } else { (b, a) };
        let c = self.0.read(core, kept);
        let d = self.0.take(core, lost);
        match op {
            VectorOp::Xor => core.sfpu(SFPXOR.with([d, c])),
            VectorOp::IntAdd => core.hasty(SFPIADD.with([d, c, 4]), &[d]),
            _ => core.hasty(SFPGT.with([d, c, 8]), &[d, c]),
        }
        d
    }

    pub fn transpose(&mut self, core: &mut Core, position: usize, to: &[V], from: &[V]) {
        self.0.begin(position);
        self.0.arrange(core, from);
        core.sfpu(SFPTRANSP.with([]));
        for (register, vector) in to.iter().enumerate() {
            self.0.define(register as u32, *vector);
        }
    }

    pub fn splat(&mut self, core: &mut Core, position: usize, to: V, value: Word) {
        self.0.begin(position);
        let register = self.0.spare(core);
        match value {
            Word::Known(bits) => load_constant(core, register, bits),
            Word::In(value) => {
                core.enter_sfpu();
                // The first instruction takes the upper half. The exclusive or then clears that half for the second.
                let asm = &mut core.asm;
                asm.alu_with(Alu::Srl, T0, value, 16, T1);
                asm.constant(T1, SFPLOADI.with([register, 0, 0]).word());
                asm.alu(Alu::Or, T1, T1, T0);
                asm.store(T1, PUSH, 0);
                asm.alu_with(Alu::Sll, T0, T0, 16, T1);
                asm.alu(Alu::Xor, T0, T0, value);
                asm.alu_with(Alu::Or, T0, T0, SFPLOADI.with([register, 10, 0]).word(), T1);
                asm.store(T0, PUSH, 0);
            }
        }
        self.0.define(register, to);
    }
}

/// Adding -0 leaves the sign of a zero product alone.
pub fn multiplication(to: u32, a: u32, b: u32) -> Tensix {
    SFPMAD.with([to, a, b, ZERO, NEGATE_ADDEND])
}

pub fn sum(to: u32, a: u32, b: u32) -> Tensix {
    SFPMAD.with([to, a, ONE, b, 0])
}

fn three_address(core: &mut Core, op: VectorOp, d: u32, [a, b, c]: [u32; 3]) {
    use VectorOp::*;
    let right = |bits: u8| u32::from(bits).wrapping_neg() & 0xFFF;
    match op {
        Add => core.slow(sum(d, a, b), d, [a, b, c]),
        Sub => core.slow(SFPMAD.with([d, a, ONE, b, NEGATE_ADDEND]), d, [a, b, c]),
        Mul => core.slow(multiplication(d, a, b), d, [a, b, c]),
        ExactMulAdd | FusedMulAdd => core.slow(SFPMAD.with([d, a, b, c, 0]), d, [a, b, c]),
        And => core.hasty(SFPAND.with([d, a, b, 1]), &[a, b]),
        Or => core.hasty(SFPOR.with([d, a, b, 1]), &[a, b]),
        ShiftLeft(bits) => core.hasty(SFPSHFT.with([d, a, bits.into(), 5]), &[a, d]),
        ShiftRight(bits) => core.hasty(SFPSHFT.with([d, a, right(bits), 5]), &[a, d]),
        ShiftRightSigned(bits) => core.hasty(SFPSHFT.with([d, a, right(bits), 7]), &[a, d]),
        ToFloat => core.sfpu(SFPCAST.with([d, a])),
        LaneIndex => core.sfpu(SFPMOV.with([d, LANE_INDEX])),
        Rotate => core.hasty(SFPSHFT2.with([d, a, 3]), &[a]),
        _ => unreachable!("{op:?} was expanded or works in place"),
    }
}
