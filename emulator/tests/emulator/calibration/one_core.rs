//! Rows 13 to 21.

use vttc_emulator::RiscV::{Ncrisc, Trisc0, Trisc1, Trisc2};
use vttc_runtime::chip::Tile;

use super::{Figure, between, clocks, figure, microseconds, start};
use crate::asm::*;
use crate::rig::{DATA, tile};

const HOME: Tile = Tile { x: 1, y: 2 };
const MVMUL: u32 = 0x26;
const ELWMUL: u32 = 0x27;

fn with_operands(asm: &mut Asm) -> &mut Asm {
    asm.aim_at_sources(5, DATA, DATA).unpack(0, true).unpack(1, true)
}

/// The clocks from an idle Tensix, over the body, until it is idle again.
fn drained(setup: impl FnOnce(&mut Asm) -> &mut Asm, body: impl FnOnce(&mut Asm)) -> f64 {
    let mut asm = Asm::default();
    start(setup(asm.prepare_tensix()).sync());
    body(&mut asm);
    clocks([(HOME, Trisc0, asm.sync().clone())])
}

/// The clocks of one turn, in a long loop.
fn looped(setup: impl FnOnce(&mut Asm) -> &mut Asm, body: impl FnOnce(&mut Asm)) -> f64 {
    drained(setup, |asm| _ = asm.repeat(A, 200, body)) / 200.0
}

fn times(asm: &mut Asm, count: u32, body: impl Fn(&mut Asm, u32) -> &mut Asm) {
    (0..count).fold(asm, body);
}

fn matrix_rate() -> Vec<Figure> {
    let replayed = |opcode| {
        let turn = looped(
            |asm| {
                (0..32).fold(with_operands(asm).tensix(0x04, 32 << 4 | 1), |asm, block| asm.tensix(opcode, 8 * block))
            },
            |asm| _ = asm.tensix(0x04, 32 << 4),
        );
        turn / 32.0
    };
    vec![figure("Independent MVMULs, clocks each", 1.0, replayed(MVMUL)), figure("ELWMULs", 1.0, replayed(ELWMUL))]
}

fn dependent_sums() -> Vec<Figure> {
    let chain = |count| drained(with_operands, |asm| times(asm, count, |asm, _| asm.tensix(MVMUL, 0)));
    // The four phases of a block follow one another.
    let products = |blocks: u32| {
        let tile = |asm: &mut Asm| {
            asm.unpack(0, true).unpack(1, true);
            times(asm, 4 * blocks, |asm, step| {
                asm.tensix(MVMUL, if step == 4 * blocks - 1 { 3 << 22 } else { 0 } | (step / 4 % 8 * 8))
            });
        };
        microseconds(drained(|asm| asm.aim_at_sources(5, DATA, DATA), |asm| _ = asm.repeat(A, 64, tile)))
    };
    vec![
        figure("16 MVMULs on one block, clocks", 119.0, chain(16)),
        figure("16 of two phases", 216.0, chain(32)),
        figure("64 tile products of four phases, us", 15.0, products(16)),
        figure("64 of a single row", 4.8, products(4)),
    ]
}

fn vector_items(asm: &mut Asm, count: u32, row: u32) {
    times(asm, count, |asm, item| asm.vector_load(item % 4, row + 2 * item).mad(4 + item % 4, item % 4, 10, 9));
}

fn matrix_items(asm: &mut Asm, count: u32, row: u32) {
    times(asm, count, |asm, item| asm.tensix(ELWMUL, row + item % 8 * 8));
}

fn interleaving() -> Vec<Figure> {
    let alternating = |batch: u32, vector_row| {
        let turn = looped(with_operands, |asm| {
            for round in 0..8 / batch {
                matrix_items(asm, batch, 8 * round);
                vector_items(asm, batch, vector_row);
            }
        });
        turn / 8.0
    };
    // Thread 1 multiplies into a half of Dst and hands it to thread 2.
    let handed_over = |batch: u32| {
        let [mut setup, mut matrix, mut vector] = [(); 3].map(|()| Asm::default());
        with_operands(setup.prepare_tensix()).tensix(0xA3, 2 << 20 | 4).sync();
        start(matrix.repeat(A, 400, |_| {})).repeat(A, 200, |asm| {
            for row in [0, 256] {
                matrix_items(asm.tensix(0xA6, 0x1FF << 15 | 6), batch, row);
                asm.stall(MATRIX).tensix(0xA4, 4);
            }
        });
        start(vector.repeat(A, 400, |_| {})).repeat(A, 200, |asm| {
            for row in [0, 256] {
                vector_items(asm.tensix(0xA6, 0x1FF << 15 | 5), batch, row);
                asm.stall(VECTOR).tensix(0xA5, 4);
            }
        });
        let stamps = super::run([(HOME, Trisc0, setup), (HOME, Trisc1, matrix), (HOME, Trisc2, vector.sync().clone())]);
        (stamps[2][1] - stamps[2][0]) / f64::from(400 * batch)
    };
    vec![
        figure("ELWMUL and SFPU in turn, one half of Dst, clocks per item", 14.0, alternating(1, 64)),
        figure("Eight of each in turn", 4.375, alternating(8, 64)),
        figure("In opposite halves", 3.0, alternating(1, 256)),
        figure("Two threads, batches of 8", 3.26, handed_over(8)),
        figure("Batches of 32", 2.31, handed_over(32)),
    ]
}

fn vector_rates() -> Vec<Figure> {
    let each = |instruction: fn(u32) -> (u32, u32)| {
        looped(|asm| asm, |asm| times(asm, 64, |asm, index| asm.tensix(instruction(index).0, instruction(index).1)))
            / 64.0
    };
    vec![
        figure("SFPLOAD and SFPSTORE, clocks each", 1.0, each(|index| (0x70 + index % 2 * 2, 3 << 16))),
        figure(
            "Move, integer add, cast, transpose",
            1.0,
            each(|index| [(0x7C, 0), (0x79, 4), (0x90, 0), (0x8C, 0)][index as usize % 4]),
        ),
        figure("Independent MADs", 1.0, each(|index| (0x84, 0xAA900 | (index % 8) << 4))),
        figure("Dependent MADs", 2.0, each(|_| (0x84, 0))),
        figure("Swap and lane shuffle", 2.0, each(|index| [(0x92, 0x101), (0x94, 0x233)][index as usize % 2])),
    ]
}

fn unpacking() -> Vec<Figure> {
    let three_tiles = looped(
        |asm| asm.aim_at_sources(5, DATA, DATA),
        |asm| _ = asm.unpack(0, false).unpack(1, false).unpack(0, false),
    );
    let to_dst = |words| drained(|asm| asm.aim_at_dst(DATA, 0, words), |asm| _ = asm.unpack(0, false));
    vec![
        figure("Unpacking three bf16 tiles, clocks", 37.5, three_tiles),
        figure("128 words to Dst", 48.0, to_dst(128)),
        figure("1024 words to Dst", 127.0, to_dst(1024)),
    ]
}

fn packing() -> Vec<Figure> {
    let by_fours = drained(|asm| asm.aim_packer(5, 0, DATA), |asm| _ = asm.pack(32));
    let by_ones = drained(
        |asm| asm.aim_packer(5, 0, DATA),
        |asm| times(asm, 32, |asm, row| asm.tensix(0x41, 0x100 | (row / 31))),
    );
    vec![
        figure("Packing 512 values, four rows at a time, clocks", 41.0, by_fours),
        figure("One row at a time", 65.0, by_ones),
    ]
}

fn riscv() -> Vec<Figure> {
    // The source's loop has a test, a count and a jump, which it takes away from each figure.
    let turn = |body: fn(&mut Asm)| {
        let mut asm = Asm::default();
        times(&mut asm, 8, |asm, line| asm.set(DATA + 16 * line, DATA + 16 * ((line + 1) % 8)));
        start(asm.li(B, DATA).li(C, 3).li(D, 7)).repeat(A, 2000, |asm| {
            body(asm);
            asm.addi(T1, T1, 1);
        });
        clocks([(HOME, Ncrisc, asm)]) / 2000.0 - 3.0
    };
    vec![
        figure("RISC-V ALU, clocks each", 1.0, turn(|asm| times(asm, 8, |asm, _| asm.addi(C, C, 1))) / 8.0),
        figure("Predicted branch", 1.0, turn(|asm| _ = asm.branch(EQ, C, ZERO, 0))),
        figure("L1 store", 1.0, turn(|asm| times(asm, 4, |asm, word| asm.sw(C, B, 256 + 4 * word))) / 4.0),
        figure("Dependent multiply", 1.75, turn(|asm| times(asm, 4, |asm, _| asm.registers(1, 0, C, C, D))) / 4.0),
        figure("Divide", 6.0, turn(|asm| _ = asm.registers(1, 5, C, C, D))),
        figure("Fence", 4.0, turn(|asm| _ = asm.fence())),
        figure("Dependent L1 load", 5.0, turn(|asm| _ = asm.lw(B, B, 0))),
    ]
}

fn supply() -> Vec<Figure> {
    const WORDS: u32 = 11_600;
    let straight = drained(|asm| asm, |asm| times(asm, WORDS, |asm, _| asm.tensix(0x8F, 0)));
    // Four loads and then four pushes, from a list of SFPNOPs.
    let pushed = drained(
        |asm| {
            asm.li(B, DATA).li(C, 0x8F << 24).repeat(A, WORDS, |asm| _ = asm.sw(C, B, 0).addi(B, B, 4));
            asm.li(B, DATA).li(C, 0xFFE4_0000)
        },
        |asm| {
            asm.repeat(A, WORDS / 4, |asm| {
                times(asm, 4, |asm, word| asm.lw(Reg(24 + word), B, 4 * word));
                times(asm.addi(B, B, 16), 4, |asm, word| asm.sw(Reg(24 + word), C, 0));
            });
        },
    );
    let mut reads = Asm::default();
    start(&mut reads).repeat(A, 100, |asm| _ = asm.send(NOC0, Request::read(tile(17, 14), 0, HOME, DATA, 64)));
    vec![
        figure("Straight-line Tensix code, clocks each", 1.19, straight / f64::from(WORDS)),
        figure("Pushed by a loop", 3.31, pushed / f64::from(WORDS)),
        between("A bare read request", [90.0, 106.0], clocks([(HOME, Ncrisc, reads)]) / 100.0),
    ]
}

pub(super) fn rows() -> Vec<(u32, Vec<Figure>)> {
    let rows =
        [matrix_rate(), dependent_sums(), interleaving(), vector_rates(), unpacking(), packing(), riscv(), supply()];
    (13..=17).chain(19..).zip(rows).collect()
}
