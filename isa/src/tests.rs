//! Our RV32 words, as an independent decoder reads them.

use riscv_isa::{Instruction, Target};

use super::rv32::ALU;
use super::tensix::{MVMUL, SFPMAD};
use super::{Alu, Asm, Condition, Reg, assemble, disassemble};

const A: Reg = Reg(5);
const B: Reg = Reg(18);
const C: Reg = Reg(31);

fn decoded(body: impl FnOnce(&mut Asm)) -> Vec<Instruction> {
    let target: Target = "RV32IMZicsr_Zbb".parse().unwrap();
    assemble(body).into_iter().map(|word| riscv_isa::decode_full(word, &target)).collect()
}

fn text(body: impl FnOnce(&mut Asm)) -> Vec<String> {
    decoded(body).iter().map(Instruction::to_string).collect()
}

#[test]
fn each_operation_decodes_as_its_name() {
    for (op, _, _, name, with_immediate) in ALU {
        assert_eq!(name, format!("{op:?}").to_lowercase());
        assert_eq!(text(|asm| asm.alu(op, A, B, C)), [format!("{name} x5, x18, x31")]);
        if let Some(name) = with_immediate {
            assert_eq!(text(|asm| asm.alu_with(op, A, B, 21, C)), [format!("{name} x5, x18, 21")]);
        }
    }
}

#[test]
fn offsets_decode_to_their_ends() {
    for offset in [-2048, -1366, -1, 0, 1365, 2047] {
        let words = decoded(|asm| {
            asm.load(A, B, offset);
            asm.store(C, B, offset);
        });
        assert_eq!(words, [Instruction::LW { rd: 5, rs1: 18, offset }, Instruction::SW { rs1: 18, rs2: 31, offset }]);
    }
    assert_eq!(decoded(|asm| asm.jump_to(A, B)), [Instruction::JALR { rd: 5, rs1: 18, offset: 0 }]);
    assert_eq!(decoded(|asm| asm.set_csr_bits(B)), [Instruction::CSRRS { rd: 0, csr: 0x7C0, rs1: 18 }]);
    assert_eq!(text(|asm| asm.fence()), ["fence iorw, iorw"]);
}

#[test]
fn constants_come_out_whole() {
    for value in [0, 2047, 2048, 0x1000, 0x7FFF_FFFF, 0x8000_0000, 0xFFB2_0800, 0xFFFF_F7FF, 0xFFFF_F800] {
        let result = decoded(|asm| asm.constant(A, value)).into_iter().fold(0xBAD, |held: u32, word| match word {
            Instruction::LUI { rd: 5, imm } => imm << 12,
            Instruction::ADDI { rd: 5, rs1: 0, imm } => imm.cast_unsigned(),
            Instruction::ADDI { rd: 5, rs1: 5, imm } => held.wrapping_add_signed(imm),
            other => panic!("{other}"),
        });
        assert_eq!(result, value);
    }
}

#[test]
fn branches_reach_their_labels_however_far() {
    use Condition::*;
    let pairs = [(Equal, "beq", "bne"), (Less, "blt", "bge"), (Below, "bltu", "bgeu")];
    let both = pairs.into_iter().flat_map(|(test, name, other)| [(test, name, other), (test.opposite(), other, name)]);
    for (condition, name, opposite) in both {
        let forward = |gap: usize| {
            text(|asm| {
                let target = asm.label();
                asm.branch(condition, A, B, target);
                (0..gap).for_each(|_| asm.fence());
                asm.place(target);
            })
        };
        assert_eq!(forward(1022)[0], format!("{name} x5, x18, 4092"));
        assert_eq!(forward(1023)[..2], [format!("{opposite} x5, x18, 8"), "jal x0, 4096".into()]);
        let backward = |gap: usize| {
            let mut words = text(|asm| {
                let target = asm.here();
                (0..gap).for_each(|_| asm.fence());
                asm.branch(condition, A, B, target);
            });
            words.split_off(gap)
        };
        assert_eq!(backward(1024), [format!("{name} x5, x18, -4096")]);
        assert_eq!(backward(1025), [format!("{opposite} x5, x18, 8"), "jal x0, -4104".into()]);
    }
}

#[test]
fn a_routine_disassembles() {
    let words = assemble(|asm| {
        asm.constant(A, 0xFFB2_0800);
        let top = asm.here();
        asm.fence();
        asm.load(B, A, -8);
        asm.branch(Condition::Below, B, C, top);
        asm.alu_with(Alu::Mul, B, B, 12, C);
        asm.tensix(MVMUL.with([3, 1, 8]));
        asm.tensix(SFPMAD.with([1, 2, 3, 9, 0]));
        asm.store(B, A, 64);
        asm.jump_to(Reg::ZERO, Reg::RETURN);
    });
    let expected = "\
        100000  lui x5, 0xffb21\n\
        100004  addi x5, x5, -2048\n\
        100008  fence\n\
        10000c  lw x18, -8(x5)\n\
        100010  bltu x18, x31, 100008\n\
        100014  addi x31, x0, 12\n\
        100018  mul x18, x18, x31\n\
        10001c  mvmul release=3 step=1 row=8\n\
        100020  sfpmad d=1 a=2 b=3 c=9\n\
        100024  sw x18, 64(x5)\n\
        100028  jalr x0, 0(x1)\n";
    assert_eq!(disassemble(0x10_0000, &words), expected);
}
