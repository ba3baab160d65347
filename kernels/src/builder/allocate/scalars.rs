//! Gives each scalar a register, or else a word of scratch memory.

use vttc_plan::lane::{Inst, REGISTERS, S};

use super::{rewrite, scan};
use crate::builder::{Routine, Statement, VIRTUAL, reserve, scalar_constant};

/// In a program that spills, the registers from here on carry one statement's spilled operands. It has four at most.
const FIRST_CARRIER: u16 = REGISTERS - 4;

pub fn allocate(Routine { statements, program }: &mut Routine) {
    let spans = scan::spans(statements, Some(VIRTUAL), |statement| {
        let (reads, write) = statement.scalars();
        reads.into_iter().chain(write).map(|scalar| scalar.0).collect()
    });
    let (registers, spilled) = match scan::deal(&spans, REGISTERS.into()) {
        (registers, spilled) if spilled.is_empty() => (registers, spilled),
        _ => scan::deal(&spans, FIRST_CARRIER.into()),
    };
    let (words, _) = scan::deal(&spilled, usize::MAX);
    let start = reserve(program, words.values().max().map_or(0, |&last| 4 * (usize::from(last) + 1)));
    let mut address_of =
        |scalar: S| words.get(&scalar.0).map(|&word| scalar_constant(program, start + 4 * u32::from(word)));
    let register_of = |scalar: S| if scalar.0 >= VIRTUAL { S(registers[&scalar.0]) } else { scalar };

    // The item arrives in register 0.
    let save_item = address_of(S(VIRTUAL)).map(|address| Statement::Lane(Inst::Store { value: S(0), address }));
    rewrite(statements, save_item.into_iter().collect(), |_, mut statement, out| {
        let (reads, write) = statement.scalars();
        for (scalar, carrier) in reads.into_iter().zip((FIRST_CARRIER..).map(S)) {
            let load = address_of(*scalar).map(|address| Statement::Lane(Inst::Load { to: carrier, address }));
            *scalar = if load.is_some() { carrier } else { register_of(*scalar) };
            out.extend(load);
        }
        let store = write.and_then(|scalar| {
            let (address, carrier) = (address_of(*scalar), S(FIRST_CARRIER));
            *scalar = if address.is_some() { carrier } else { register_of(*scalar) };
            address.map(|address| Statement::Lane(Inst::Store { value: carrier, address }))
        });
        out.push(statement);
        out.extend(store);
    });
}
