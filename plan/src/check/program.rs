//! Rules about lane programs.

use super::require;
use crate::lane::{
    CELLS, FIRST_CONSTANT, Inst, Packing, Program, REGISTERS, S, SCALARS, Shortcut, Transfer, V, VECTORS, VectorOp,
};
use crate::mailbox::port;
use crate::{Command, Home, Manifest};

/// What a program does with each operand.
#[derive(Default)]
pub(super) struct Uses(Vec<Use>);

#[derive(Clone, Copy, Default)]
struct Use {
    reads: bool,
    writes: bool,
    peeks: bool,
    /// Before `AwaitInputs`.
    early: bool,
}

pub(super) fn check(manifest: &Manifest, program: &Program, found: &mut Vec<String>) -> Uses {
    let name = &program.name;
    let scalars = usize::from(REGISTERS) + program.scalars.len();
    let vectors = usize::from(FIRST_CONSTANT) + program.vectors.len();
    require!(found, scalars <= SCALARS && vectors <= VECTORS, "program {name} has too many constants");
    require!(found, program.scratch_end <= manifest.image.scratch_end, "program {name} uses too much scratch memory");
    let sound = program.shortcut.as_ref().is_none_or(Shortcut::is_sound);
    require!(found, sound, "program {name} has a shortcut for an impossible shape");
    let scalars_exist = |list: &[S]| list.iter().all(|s| usize::from(s.0) < scalars);
    let vectors_exist = |list: &[V]| list.iter().all(|v| usize::from(v.0) < vectors);
    let in_cells = |cell: V, rows: u16| {
        cell.0.is_multiple_of(2) && u32::from(cell.0) * 2 + u32::from(rows) <= u32::from(CELLS) * 2
    };
    let transfer = |t: &Transfer| scalars_exist(&[t.record, t.offset, t.bytes, t.scratch]);

    let mut uses = Uses::default();
    if let Some((operands, written)) = program.shortcut.as_ref().map(Shortcut::operands) {
        // The host goes by the shortcut, whatever the code says.
        uses.0.resize(operands, Use { reads: true, ..Use::default() });
        uses.0[written] = Use { writes: true, ..Use::default() };
        if let Some(Shortcut::DeltaChunks(_)) = program.shortcut {
            uses.0[crate::lane::DeltaChunks::STATE].writes = true;
        }
        uses.0[written].reads = matches!(program.shortcut, Some(Shortcut::Terms(_)));
    }
    let mut early = true;
    for (index, inst) in program.code.iter().enumerate() {
        let valid = match *inst {
            Inst::Vector { op, to, a, b, c } => {
                let far = matches!(
                    op,
                    VectorOp::ShiftLeft(32..) | VectorOp::ShiftRight(32..) | VectorOp::ShiftRightSigned(32..)
                );
                !far && to.0 < FIRST_CONSTANT && vectors_exist(&[a, b, c])
            }
            Inst::Transpose { to, from } => to.iter().all(|v| v.0 < FIRST_CONSTANT) && vectors_exist(&from),
            Inst::Splat { to, value } => to.0 < FIRST_CONSTANT && scalars_exist(&[value]),
            Inst::Scalar { to, a, b, .. } => to.0 < REGISTERS && scalars_exist(&[a, b]),
            Inst::Branch { a, b, target, .. } => {
                !early && scalars_exist(&[a, b]) && target as usize <= program.code.len()
            }
            Inst::Load { to, address: from } | Inst::Peek { to, offset: from, .. } => {
                to.0 < REGISTERS && scalars_exist(&[from])
            }
            Inst::Store { value, address } => scalars_exist(&[value, address]),
            Inst::Read(t) | Inst::Write(t) => transfer(&t),
            Inst::Wait | Inst::AwaitInputs => true,
            Inst::Fetch { cell, rows, address } => in_cells(cell, rows) && scalars_exist(&[address]),
            Inst::Flush { cell, rows, address, packing } => {
                let multiple = if packing == Packing::Bfp8 { 16 } else { 4 };
                in_cells(cell, rows) && rows.is_multiple_of(multiple) && scalars_exist(&[address])
            }
            Inst::DigitProduct { cell, shape, left, right } => shape.fits_at(cell) && scalars_exist(&[left, right]),
        };
        require!(found, valid, "instruction {index} of program {name} is out of range");
        early &= *inst != Inst::AwaitInputs;
        if let Inst::Peek { operand, .. }
        | Inst::Read(Transfer { operand, .. })
        | Inst::Write(Transfer { operand, .. }) = *inst
        {
            uses.0.resize(uses.0.len().max(usize::from(operand) + 1), Use::default());
            let entry = &mut uses.0[usize::from(operand)];
            entry.reads |= !matches!(inst, Inst::Write(_));
            entry.writes |= matches!(inst, Inst::Write(_));
            entry.peeks |= matches!(inst, Inst::Peek { .. });
            entry.early |= early;
        }
    }
    uses
}

impl Uses {
    pub(super) fn check(&self, manifest: &Manifest, command: &Command, found: &mut Vec<String>) {
        let name = &command.name;
        require!(
            found,
            self.0.len() <= command.operands.len(),
            "command {name} lacks an operand that its program uses"
        );
        for (used, access) in self.0.iter().zip(&command.operands) {
            let buffer = manifest.buffer(access.buffer);
            require!(found, !used.writes || access.writes(), "command {name} writes {} without saying so", buffer.name);
            require!(found, !used.reads || access.reads(), "command {name} reads {} without saying so", buffer.name);
            let on_leader = command.items == 1 && command.first_core == manifest.leader() && command.per_row.is_none();
            let local = buffer.home == Home::Everywhere || buffer.home == Home::Leader && on_leader;
            require!(found, !used.peeks || local, "command {name} looks for {} in the wrong core", buffer.name);
            let settled = !used.writes && (buffer.data.is_some() || access.buffer == manifest.ports[port::STEP]);
            require!(
                found,
                !used.early || settled,
                "command {name} touches {} before its inputs are ready",
                buffer.name
            );
        }
    }
}
