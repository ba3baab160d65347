//! Encodings of the RV32IM and Zbb instructions that we use, from the RISC-V unprivileged specification.

use super::Asm;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reg(pub u8);

impl Reg {
    pub const ZERO: Reg = Reg(0);
    pub const RETURN: Reg = Reg(1);
}

/// The discriminant is funct3.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Equal = 0,
    NotEqual = 1,
    Less = 4,
    AtLeast = 5,
    Below = 6,
    NotBelow = 7,
}

impl Condition {
    pub fn opposite(self) -> Condition {
        match self {
            Condition::Equal => Condition::NotEqual,
            Condition::NotEqual => Condition::Equal,
            Condition::Less => Condition::AtLeast,
            Condition::AtLeast => Condition::Less,
            Condition::Below => Condition::NotBelow,
            Condition::NotBelow => Condition::Below,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alu {
    Add,
    Sub,
    Sll,
    Sltu,
    Xor,
    Srl,
    Or,
    And,
    Mul,
    Mulhu,
    Divu,
    Remu,
    Min,
    Minu,
    Max,
}

/// Each operation with its funct7, its funct3, its name, and the name of its form with an immediate.
pub(super) const ALU: [(Alu, u32, u32, &str, Option<&str>); 15] = [
    (Alu::Add, 0x00, 0, "add", Some("addi")),
    (Alu::Sub, 0x20, 0, "sub", None),
    (Alu::Sll, 0x00, 1, "sll", Some("slli")),
    (Alu::Sltu, 0x00, 3, "sltu", Some("sltiu")),
    (Alu::Xor, 0x00, 4, "xor", Some("xori")),
    (Alu::Srl, 0x00, 5, "srl", Some("srli")),
    (Alu::Or, 0x00, 6, "or", Some("ori")),
    (Alu::And, 0x00, 7, "and", Some("andi")),
    (Alu::Mul, 0x01, 0, "mul", None),
    (Alu::Mulhu, 0x01, 3, "mulhu", None),
    (Alu::Divu, 0x01, 5, "divu", None),
    (Alu::Remu, 0x01, 7, "remu", None),
    (Alu::Min, 0x05, 4, "min", None),
    (Alu::Minu, 0x05, 5, "minu", None),
    (Alu::Max, 0x05, 6, "max", None),
];

pub(super) const FENCE: u32 = 0x0FF0_000F;

fn fits(value: i32, bits: u32) -> bool {
    (-(1 << (bits - 1))..1 << (bits - 1)).contains(&value)
}

/// A truncated field could hang a card, so this is checked in release builds too.
fn signed(value: i32, bits: u32) -> u32 {
    assert!(fits(value, bits), "{value} does not fit {bits} bits");
    value as u32
}

/// `imm[11:0] rs1 funct3 rd opcode`
fn i_type(opcode: u32, funct3: u32, to: Reg, a: Reg, immediate: i32) -> u32 {
    signed(immediate, 12) << 20 | u32::from(a.0) << 15 | funct3 << 12 | u32::from(to.0) << 7 | opcode
}

/// `imm[12|10:5] rs2 rs1 funct3 imm[4:1|11] opcode`
pub(super) fn branch(condition: Condition, a: Reg, b: Reg, distance: i32) -> u32 {
    let d = signed(distance, 13);
    let scattered = (d >> 12 & 1) << 31 | (d >> 5 & 63) << 25 | (d >> 1 & 15) << 8 | (d >> 11 & 1) << 7;
    scattered | u32::from(b.0) << 20 | u32::from(a.0) << 15 | (condition as u32) << 12 | 0x63
}

/// `imm[20|10:1|11|19:12] rd opcode`
pub(super) fn jump(link: Reg, distance: i32) -> u32 {
    let d = signed(distance, 21);
    (d >> 20 & 1) << 31 | (d >> 1 & 0x3FF) << 21 | (d >> 11 & 1) << 20 | d & 0xF_F000 | u32::from(link.0) << 7 | 0x6F
}

impl Asm<'_> {
    pub fn alu(&mut self, op: Alu, to: Reg, a: Reg, b: Reg) {
        let (_, funct7, funct3, ..) = ALU[op as usize];
        let registers = u32::from(b.0) << 20 | u32::from(a.0) << 15 | u32::from(to.0) << 7;
        self.word(funct7 << 25 | funct3 << 12 | registers | 0x33);
    }

    /// `to = a op value`, by way of `spare` if the value does not fit an immediate.
    pub fn alu_with(&mut self, op: Alu, to: Reg, a: Reg, value: u32, spare: Reg) {
        let (op, value) = match op {
            Alu::Sub => (Alu::Add, value.wrapping_neg()),
            Alu::Sll | Alu::Srl => (op, value & 31),
            Alu::Mul if value.is_power_of_two() => (Alu::Sll, value.ilog2()),
            Alu::Divu if value.is_power_of_two() => (Alu::Srl, value.ilog2()),
            Alu::Remu if value.is_power_of_two() => (Alu::And, value - 1),
            _ => (op, value),
        };
        match ALU[op as usize] {
            (_, _, funct3, _, Some(_)) if fits(value as i32, 12) => {
                self.word(i_type(0x13, funct3, to, a, value as i32))
            }
            _ => {
                assert_ne!(a, spare, "the spare register holds an operand");
                self.constant(spare, value);
                self.alu(op, to, a, spare);
            }
        }
    }

    pub fn add(&mut self, to: Reg, a: Reg, immediate: i32) {
        self.word(i_type(0x13, 0, to, a, immediate));
    }

    pub fn constant(&mut self, to: Reg, value: u32) {
        let low = (value as i32) << 20 >> 20;
        if fits(value as i32, 12) {
            return self.add(to, Reg::ZERO, low);
        }
        self.word(value.wrapping_sub(low as u32) | u32::from(to.0) << 7 | 0x37);
        if low != 0 {
            self.add(to, to, low);
        }
    }

    pub fn load(&mut self, to: Reg, base: Reg, offset: i32) {
        self.word(i_type(0x03, 2, to, base, offset));
    }

    /// `imm[11:5] rs2 rs1 funct3 imm[4:0] opcode`
    pub fn store(&mut self, value: Reg, base: Reg, offset: i32) {
        let d = signed(offset, 12);
        self.word((d >> 5) << 25 | u32::from(value.0) << 20 | u32::from(base.0) << 15 | 2 << 12 | (d & 31) << 7 | 0x23);
    }

    pub fn jump_to(&mut self, link: Reg, address: Reg) {
        self.word(i_type(0x67, 0, link, address, 0));
    }

    /// Empties this core's data cache, which is not coherent.
    pub fn fence(&mut self) {
        self.word(FENCE);
    }

    /// Sets bits of the cores' one configuration CSR.
    pub fn set_csr_bits(&mut self, bits: Reg) {
        self.word(i_type(0x73, 2, Reg::ZERO, bits, 0x7C0));
    }
}
