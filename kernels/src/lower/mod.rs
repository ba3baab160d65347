//! Turns a routine into the machine code of TRISC0, which drives the NoC and every Tensix unit itself.

pub mod attend;
pub mod core;
pub mod dense;
mod digits;
mod errand;
mod expand;
pub mod far;
mod feed;
pub mod look_up;
mod matrix;
pub mod noc;
mod registers;
pub mod relay;
mod reorder;
mod stores;
pub mod units;
mod vectors;
pub mod wide;

use bumpalo::Bump;
use vttc_isa::{Alu, Asm, Condition, Label, Reg};
use vttc_plan::lane::{Inst, Program, REGISTERS, S, ScalarOp, Test};

use self::core::{COMMAND, Core, OPERANDS, T0, T1};
use self::errand::Errand;
use self::expand::Item;
use self::look_up::LookUp;
use self::matrix::Background;
use self::relay::feeder;
use self::stores::Stores;
use self::vectors::Vectors;
use crate::Shape;
use crate::builder::{Routine, Statement};

/// A scalar as an instruction can take it.
#[derive(Clone, Copy)]
pub enum Word {
    In(Reg),
    Known(u32),
}

/// Lane register n is this RISC-V register plus n.
pub const FIRST_LANE_REGISTER: u8 = 32 - REGISTERS as u8;

fn register(scalar: S) -> Reg {
    Reg(FIRST_LANE_REGISTER + scalar.0 as u8)
}

fn word(program: &Program, scalar: S) -> Word {
    match scalar.0.checked_sub(REGISTERS) {
        Some(index) => Word::Known(program.scalars[usize::from(index)]),
        None => Word::In(register(scalar)),
    }
}

/// The routine takes its item in the first lane register and returns with Tensix done with L1.
pub fn lower(routine: &Routine, shapes: &[Shape], arena: &Bump) -> Vec<u32> {
    // Reordering saves stalls but keeps more values alive, and whether that pays differs from routine to routine.
    let tries = [false, true].map(|reordered| lower_as(routine, shapes, arena, reordered));
    let best = tries.into_iter().flatten().min_by_key(|(words, stalls)| 3 * words.len() + 2 * stalls);
    best.expect("the builder has spilled until there is room").0
}

/// Whether the SFPU's registers and the last cells of Dst can hold the routine's temporaries.
pub fn has_room(routine: &Routine, shapes: &[Shape]) -> bool {
    lower_as(routine, shapes, &Bump::new(), false).is_some()
}

/// Also returns how often the SFPU waits for its last result. `None` if too many temporaries are live at once.
fn lower_as(routine: &Routine, shapes: &[Shape], arena: &Bump, reordered: bool) -> Option<(Vec<u32>, usize)> {
    let mut core = Core::new(Asm::new(arena));
    let (mut items, constants) = expand::expand(routine, &mut core.asm);
    if reordered {
        reorder::hide_latency(&mut items);
    }
    let mut vectors = Vectors::new(&items, constants, &mut core);
    let traffic = noc::Traffic::of(&routine.statements, shapes);
    let mut stores = Stores::of(&items);
    let word = |scalar: S| word(&routine.program, scalar);

    let mut background = Background::default();
    let mut remaining = items.iter().enumerate();
    while let Some((position, item)) = remaining.next() {
        background.advance(&mut core);
        match item {
            Item::Vector { op, to, from } => vectors.op(&mut core, position, *op, *to, *from),
            Item::Transpose { to, from } => vectors.transpose(&mut core, position, to, from),
            Item::Label(label) => {
                vectors.forget_all(&mut core);
                core.join();
                stores.arrive(&mut core, *label);
                core.asm.place(*label);
            }
            Item::Branch { test, a, b, target } => {
                vectors.forget_all(&mut core);
                core.join();
                stores.leave(&mut core, *target);
                branch(&mut core, *test, [*a, *b].map(word), *target);
            }
            Item::Splat { to, value } => vectors.splat(&mut core, position, *to, word(*value)),
            Item::Other(Statement::Multiply(multiply)) => {
                vectors.forget_cells(&mut core);
                let operands = [multiply.tile, multiply.activations, multiply.octet].map(word);
                background = Background::start(&mut core, multiply, operands, &items[position + 1..]);
                if multiply.look_up.is_some() {
                    vectors.take_back(&mut core);
                }
            }
            Item::Other(Statement::DenseRun { run, operands }) => {
                vectors.forget_all(&mut core);
                run.lower(&mut core, operands.map(word));
            }
            Item::Other(Statement::Lane(Inst::Read(_) | Inst::Write(_))) => {
                noc::transfer(&mut core, &items[..=position], shapes, &word, None)
            }
            Item::Other(Statement::StartErrand) => {
                if let Some(errand) = Errand::of(&items[position + 1..], shapes) {
                    errand.hand_off(&mut core, |core| run_errand(core, errand.items, shapes, &word));
                    remaining.nth(errand.items.len());
                }
            }
            Item::Other(Statement::EndErrand) => {}
            Item::Other(Statement::Wide(step)) => {
                // A tile leaves nothing in the SFPU's registers.
                vectors.forget_all(&mut core);
                step.lower(&mut core, &word);
            }
            Item::Other(statement) => {
                if item.touches_cells() {
                    vectors.forget_cells(&mut core);
                }
                other(&mut core, statement, &word, traffic);
                if let Statement::EndSweep(attend::Sweep { task: attend::Task::Score(_), .. }) = statement {
                    vectors.restore_constants(&mut core);
                }
                if matches!(statement, Statement::FinishRelay) {
                    vectors.take_back(&mut core);
                }
            }
        }
        if vectors.has_overflowed() {
            return None;
        }
    }
    core.join();
    core.asm.jump_to(Reg::ZERO, Reg::RETURN);
    Some((core.asm.finish(), core.stalls))
}

fn branch(core: &mut Core, test: Test, [a, b]: [Word; 2], target: Label) {
    let (a, b) = (core.in_register(a, T0), core.in_register(b, T1));
    core.asm.branch(condition(test), a, b, target);
}

fn run_errand(core: &mut Core, items: &[Item], shapes: &[Shape], word: &dyn Fn(S) -> Word) {
    for (position, item) in items.iter().enumerate() {
        match *item {
            Item::Label(label) => core.asm.place(label),
            Item::Branch { test, a, b, target } => branch(core, test, [a, b].map(word), target),
            Item::Other(Statement::Lane(Inst::Read(_) | Inst::Write(_))) => {
                noc::transfer(core, &items[..=position], shapes, word, Some(errand::INITIATOR))
            }
            Item::Other(statement) => other(core, statement, word, noc::Traffic::default()),
            _ => unreachable!("an errand has no vectors"),
        }
    }
}

fn other(core: &mut Core, statement: &Statement, word: &dyn Fn(S) -> Word, traffic: noc::Traffic) {
    match statement {
        Statement::Argument { to, index } => core.asm.load(register(*to), COMMAND, OPERANDS + 4 * i32::from(*index)),
        Statement::TakeTile { to, bytes } => core.take_tile(register(*to), *bytes),
        Statement::ReleaseTile { bytes } => core.release_tile(*bytes),
        Statement::LookUpAs(Some(look_up)) => look_up.begin(core),
        Statement::LookUpAs(None) => LookUp::end(core),
        Statement::ReadAs(activations) => core.read_as(*activations),
        Statement::AwaitBroadcast { end } => core.await_broadcast(register(*end)),
        Statement::Pump => core.pump(),
        Statement::Far(step) => step.lower(core, word),
        Statement::NextItem { to } => core.next_item(register(*to)),
        Statement::PrepareRelay(eights_at) => feeder::prepare(core, *eights_at),
        Statement::StartRelay { relay, tiles } => feeder::start(core, *relay, word(*tiles)),
        Statement::RelayTile { relay, operands, staging } => feeder::tile(core, *relay, operands.map(word), *staging),
        Statement::EndRelay => feeder::end(core),
        Statement::FinishRelay => feeder::finish(core),
        Statement::StartSweep { sweep, addresses } => attend::feeder::start(core, *sweep, addresses.map(word)),
        Statement::FeedSweep { sweep, bundle } => attend::feeder::feed(core, *sweep, word(*bundle)),
        Statement::EndSweep(sweep) => attend::feeder::end(core, *sweep),
        Statement::StartErrand | Statement::EndErrand => unreachable!("these depend on the items between them"),
        Statement::Multiply(_) | Statement::DenseRun { .. } | Statement::Wide(_) => {
            unreachable!("these need the vectors' registers")
        }
        Statement::Lane(inst) => match *inst {
            Inst::Scalar { op, to, a, b } => {
                let a = core.in_register(word(a), T0);
                core.alu(alu(op), register(to), a, word(b));
            }
            Inst::Load { to, address } => {
                core.await_packer();
                let (base, offset) = core.addressed(word(address), T0);
                core.asm.load(register(to), base, offset);
            }
            Inst::Store { value, address } => {
                core.await_tensix();
                let (value, (base, offset)) = (core.in_register(word(value), T0), core.addressed(word(address), T1));
                core.asm.store(value, base, offset);
                core.stored = true;
            }
            Inst::Peek { to, operand, offset } => {
                core.asm.load(T0, COMMAND, OPERANDS + 4 * i32::from(operand));
                core.alu(Alu::Add, T0, T0, word(offset));
                core.asm.load(register(to), T0, 0);
            }
            Inst::Wait => noc::wait(core, traffic),
            Inst::AwaitInputs => core.await_release(),
            Inst::Fetch { cell, rows, address } => core.fetch(2 * u32::from(cell.0), rows.into(), word(address)),
            Inst::Flush { cell, rows, address, packing } => {
                core.flush(2 * u32::from(cell.0), rows.into(), word(address), packing)
            }
            Inst::DigitProduct { cell, shape, left, right } => {
                digits::multiply(core, 2 * u32::from(cell.0), shape, [left, right].map(word))
            }
            Inst::Vector { .. }
            | Inst::Transpose { .. }
            | Inst::Splat { .. }
            | Inst::Branch { .. }
            | Inst::Read(_)
            | Inst::Write(_) => {
                unreachable!("these depend on the items around them")
            }
        },
    }
}

fn condition(test: Test) -> Condition {
    match test {
        Test::Equal => Condition::Equal,
        Test::NotEqual => Condition::NotEqual,
        Test::Less => Condition::Less,
        Test::AtLeast => Condition::AtLeast,
    }
}

fn alu(op: ScalarOp) -> Alu {
    match op {
        ScalarOp::Add => Alu::Add,
        ScalarOp::Sub => Alu::Sub,
        ScalarOp::Mul => Alu::Mul,
        ScalarOp::Div => Alu::Divu,
        ScalarOp::Rem => Alu::Remu,
        ScalarOp::And => Alu::And,
        ScalarOp::Or => Alu::Or,
        ScalarOp::Xor => Alu::Xor,
        ScalarOp::ShiftLeft => Alu::Sll,
        ScalarOp::ShiftRight => Alu::Srl,
        ScalarOp::Min => Alu::Min,
        ScalarOp::Max => Alu::Max,
    }
}
