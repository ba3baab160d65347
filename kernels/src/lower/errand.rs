//! An *errand* is a run of NoC requests that TRISC2 makes in TRISC0's place. A request takes a RISC-V over 30 clocks, in which
//! TRISC0 can then go on feeding the SFPU.
//!
//! One errand may wait while another runs. TRISC2 finishes each by waiting for its replies.

use std::collections::BTreeSet;

use vttc_isa::noc::{self, DESTINATION, SOURCE};
use vttc_isa::{Condition, Reg};
use vttc_plan::lane::{Inst, REGISTERS, S};

use super::core::*;
use super::expand::Item;
use super::noc::{Initiator, OUTSTANDING, await_count};
use super::register;
use crate::builder::Statement;
use crate::{Reach, Shape};

/// It is on NoC 0, where no other RISC-V uses it or the id.
pub const INITIATOR: Initiator = Initiator { base: NOC1, offset: 0 };
const NUMBER: u32 = 2;
const ID: i32 = 3;
/// On TRISC2: how many errands there have been, with this one.
const SERIAL: Reg = BARRIERS;

pub struct Errand<'i, 'r> {
    pub items: &'i [Item<'r>],
    writes: bool,
    /// The registers that it needs from TRISC0.
    inputs: Vec<Reg>,
}

impl<'i, 'r> Errand<'i, 'r> {
    /// The one that these items start with, if TRISC2 can run it. It must either read or write, and write only to cores. Nor may it
    /// have a spilled scalar, which TRISC0 could change meanwhile.
    pub fn of(items: &'i [Item<'r>], shapes: &[Shape]) -> Option<Errand<'i, 'r>> {
        let items = &items[..items.iter().position(|item| matches!(item, Item::Other(Statement::EndErrand)))?];
        let (mut directions, mut inputs, mut written) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for item in items {
            let (reads, write): (Vec<S>, _) = match *item {
                Item::Label(_) => continue,
                Item::Branch { a, b, .. } => (vec![a, b], None),
                Item::Other(statement) => {
                    let reach = |operand: u8| shapes[usize::from(operand)].reach;
                    match statement {
                        Statement::Lane(Inst::Scalar { .. } | Inst::Peek { .. }) | Statement::Argument { .. } => false,
                        Statement::Lane(Inst::Read(it)) if matches!(reach(it.operand), Reach::Cores | Reach::Banks) => {
                            directions.insert(false)
                        }
                        Statement::Lane(Inst::Write(it)) if reach(it.operand) == Reach::Cores => {
                            directions.insert(true)
                        }
                        _ => return None,
                    };
                    let mut statement = statement.clone();
                    let (reads, write) = statement.scalars();
                    (reads.into_iter().map(|scalar| *scalar).collect(), write.map(|scalar| scalar.0))
                }
                _ => return None,
            };
            inputs.extend(reads.iter().map(|it| it.0).filter(|it| *it < REGISTERS && !written.contains(it)));
            written.extend(write);
        }
        let inputs = inputs.into_iter().map(S).map(register).chain([COMMAND]).collect();
        (directions.len() == 1).then(|| Errand { items, writes: directions.contains(&true), inputs })
    }

    /// `requests` assembles its items.
    pub fn hand_off(&self, core: &mut Core, requests: impl FnOnce(&mut Core)) {
        let inputs = || self.inputs.iter().copied().zip((0..).step_by(4));
        core.await_tensix();
        await_all(core, ERRANDS_TAKEN);
        core.asm.add(T1, T1, 1);
        core.asm.store(T1, Reg::ZERO, ERRANDS_GIVEN);
        inputs().for_each(|(register, at)| core.asm.store(register, Reg::ZERO, ERRAND_INPUTS + at));
        core.stored = true;
        core.land_stores();
        core.asm.constant(T1, 0);
        core.hand_off_by(PACKER_HANDOFF, |core| {
            let asm = &mut core.asm;
            asm.fence();
            inputs().for_each(|(register, at)| asm.load(register, Reg::ZERO, ERRAND_INPUTS + at));
            asm.load(SERIAL, Reg::ZERO, ERRANDS_GIVEN);
            asm.constant(NOC0, noc::initiator(0, 1));
            asm.constant(INITIATOR.base, noc::initiator(0, NUMBER));
            let (control, own) = if self.writes { (noc::WRITE, SOURCE) } else { (noc::READ, DESTINATION) };
            INITIATOR.prepare(asm, NOC0, control, own, ID);
            asm.store(SERIAL, Reg::ZERO, ERRANDS_TAKEN);
            requests(core);
            let asm = &mut core.asm;
            INITIATOR.await_free(asm);
            await_count(asm, NOC0, OUTSTANDING + 4 * ID, Reg::ZERO);
            asm.store(SERIAL, Reg::ZERO, ERRANDS_DONE);
            asm.jump_to(Reg::ZERO, Reg::RETURN);
        });
    }
}

/// Waits until this word counts all errands so far. T1 then has their number.
pub fn await_all(core: &mut Core, count: i32) {
    core.asm.load(T1, Reg::ZERO, ERRANDS_GIVEN);
    core.spin_while(count, Condition::NotEqual, T1);
}
