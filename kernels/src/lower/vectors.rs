//! The SFPU instruction for each simple vector op.

use vttc_isa::Alu;
use vttc_isa::tensix::*;
use vttc_plan::lane::{V, VectorOp};

use super::Word;
use super::core::{Core, PUSH, T0, T1};
use super::expand::Item;
use super::registers::{ONE, Registers, ZERO, load_constant};

/// The constant register that holds twice each lane's index.
pub const LANE_INDEX: u32 = 15;
pub const NEGATE_ADDEND: u32 = 2;

pub struct Vectors(Registers);

impl Vectors {
    pub fn new(items: &[Item], constants: Vec<u32>, core: &mut Core) -> Vectors {
        Vectors(Registers::new(items, constants, core))
    }

    pub fn forget_cells(&mut self, core: &mut Core) {
        self.0.forget_cells(core);
    }

    pub fn has_overflowed(&self) -> bool {
        self.0.has_overflowed
    }

    pub fn forget_all(&mut self, core: &mut Core) {
        self.0.forget_all(core);
    }

    pub fn op(&mut self, core: &mut Core, position: usize, op: VectorOp, to: V, from: [V; 3]) {
        use VectorOp::*;
        self.0.begin(position);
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

    /// The ops that overwrite an operand.
    fn in_place(&mut self, core: &mut Core, op: VectorOp, a: V, b: V) -> u32 {
        if matches!(op, VectorOp::Min | VectorOp::Max) {
            assert_ne!(a, b, "a vector is compared with itself");
            let (smaller, larger) = (self.0.take(core, a), self.0.take(core, b));
            core.hasty(SFPSWAP.with([smaller, larger, 1]), &[smaller, larger]);
            core.sfpu(SFPNOP.with([]));
            return if op == VectorOp::Min { smaller } else { larger };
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

fn three_address(core: &mut Core, op: VectorOp, d: u32, [a, b, c]: [u32; 3]) {
    use VectorOp::*;
    let right = |bits: u8| u32::from(bits).wrapping_neg() & 0xFFF;
    match op {
        Add => core.slow(SFPMAD.with([d, a, ONE, b, 0]), d, [a, b, c]),
        Sub => core.slow(SFPMAD.with([d, a, ONE, b, NEGATE_ADDEND]), d, [a, b, c]),
        // Adding -0 leaves the sign of a zero product alone.
        Mul => core.slow(SFPMAD.with([d, a, b, ZERO, NEGATE_ADDEND]), d, [a, b, c]),
        ExactMulAdd => core.slow(SFPMAD.with([d, a, b, c, 0]), d, [a, b, c]),
        And => core.hasty(SFPAND.with([d, a, b, 1]), &[a, b]),
        Or => core.hasty(SFPOR.with([d, a, b, 1]), &[a, b]),
        ShiftLeft(bits) => core.hasty(SFPSHFT.with([d, a, bits.into(), 5]), &[a, d]),
        ShiftRight(bits) => core.hasty(SFPSHFT.with([d, a, right(bits), 5]), &[a, d]),
        ShiftRightSigned(bits) => core.hasty(SFPSHFT.with([d, a, right(bits), 7]), &[a, d]),
        ToFloat => core.sfpu(SFPCAST.with([d, a])),
        LaneIndex => core.sfpu(SFPMOV.with([d, LANE_INDEX])),
        Rotate => {
            core.hasty(SFPSHFT2.with([d, a, 3]), &[a]);
            core.sfpu(SFPNOP.with([]));
        }
        _ => unreachable!("{op:?} was expanded or works in place"),
    }
}
