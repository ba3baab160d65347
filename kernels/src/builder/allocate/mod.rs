//! Gives the builder's unlimited scalars and temporaries their final numbers.
//!
//! Those that find no room are *spilled*: kept in cells or in scratch memory. Ordinary instructions move them there and
//! back, so the host runs the same program as a core.

mod coalesce;
mod scalars;
mod scan;
mod temporaries;

use std::collections::HashMap;

use vttc_plan::lane::{Inst, S, V};

use super::{Routine, Statement};

/// The lowering has room for this many live temporaries whatever the ops are. Its 20 cells must also hold a statement's
/// spilled operands, and what two interleaved functions such as `exp` keep.
const FEW_TEMPORARIES: usize = 8;

/// The program has reserved the first `cells`. `can_lower` tells whether a core has room for a routine's temporaries.
pub fn allocate(mut routine: Routine, cells: u16, can_lower: impl FnOnce(&Routine) -> bool) -> Routine {
    scalars::allocate(&mut routine);
    coalesce::copies(&mut routine.statements);
    let mut roomy = routine.clone();
    if temporaries::allocate(&mut roomy, cells, temporaries::MOST) <= FEW_TEMPORARIES || can_lower(&roomy) {
        return roomy;
    }
    temporaries::allocate(&mut routine, cells, FEW_TEMPORARIES);
    routine
}

/// Replaces each statement with whatever `replace` appends, given its position. A branch to it then goes to the first of
/// those, and never to the `prologue`.
pub(super) fn rewrite(
    statements: &mut Vec<Statement>,
    prologue: Vec<Statement>,
    mut replace: impl FnMut(usize, Statement, &mut Vec<Statement>),
) {
    let mut moved_to = Vec::with_capacity(statements.len() + 1);
    for (position, statement) in std::mem::replace(statements, prologue).into_iter().enumerate() {
        moved_to.push(statements.len() as u32);
        replace(position, statement, statements);
    }
    moved_to.push(statements.len() as u32);
    for statement in statements {
        if let Statement::Lane(Inst::Branch { target, .. }) = statement {
            *target = moved_to[*target as usize];
        }
    }
}

fn last_reads(statements: &mut [Statement]) -> HashMap<V, usize> {
    let reads = statements
        .iter_mut()
        .enumerate()
        .flat_map(|(at, statement)| statement.vectors().0.into_iter().map(move |v| (*v, at)));
    reads.collect()
}

impl Statement {
    /// The scalars that it reads, and the one that it writes.
    pub fn scalars(&mut self) -> (Vec<&mut S>, Option<&mut S>) {
        match self {
            Statement::Argument { to, .. } | Statement::TakeTile { to, .. } | Statement::NextItem { to } => {
                (vec![], Some(to))
            }
            Statement::Multiply(it) => (vec![&mut it.tile, &mut it.activations, &mut it.octet], None),
            Statement::StartRelay { tiles: a, .. } | Statement::AwaitBroadcast { end: a } => (vec![a], None),
            Statement::StartSweep { addresses, .. } => (addresses.iter_mut().collect(), None),
            Statement::FeedSweep { bundle, .. } => (vec![bundle], None),
            Statement::EndSweep(_) => (vec![], None),
            Statement::Wide(step) => (step.scalars(), None),
            Statement::Far(step) => (step.scalars(), None),
            Statement::RelayTile { operands, .. } | Statement::DenseRun { operands, .. } => {
                (operands.iter_mut().collect(), None)
            }
            Statement::ReleaseTile { .. }
            | Statement::LookUpAs(_)
            | Statement::ReadAs(_)
            | Statement::Pump
            | Statement::StartErrand
            | Statement::EndErrand
            | Statement::PrepareRelay(_)
            | Statement::EndRelay
            | Statement::FinishRelay => (vec![], None),
            Statement::Lane(inst) => match inst {
                Inst::Scalar { to, a, b, .. } => (vec![a, b], Some(to)),
                Inst::Branch { a, b, .. } | Inst::Store { value: a, address: b } => (vec![a, b], None),
                Inst::DigitProduct { left, right, .. } => (vec![left, right], None),
                Inst::Load { to, address: a } | Inst::Peek { to, offset: a, .. } => (vec![a], Some(to)),
                Inst::Read(t) | Inst::Write(t) => {
                    (vec![&mut t.record, &mut t.offset, &mut t.bytes, &mut t.scratch], None)
                }
                Inst::Splat { value: a, .. } | Inst::Fetch { address: a, .. } | Inst::Flush { address: a, .. } => {
                    (vec![a], None)
                }
                Inst::Vector { .. } | Inst::Transpose { .. } | Inst::Wait | Inst::AwaitInputs => (vec![], None),
            },
        }
    }

    /// The vectors that it reads, and those that it writes.
    fn vectors(&mut self) -> (Vec<&mut V>, Vec<&mut V>) {
        match self {
            Statement::Lane(Inst::Vector { to, a, b, c, .. }) => (vec![a, b, c], vec![to]),
            Statement::Lane(Inst::Transpose { to, from }) => (from.iter_mut().collect(), to.iter_mut().collect()),
            Statement::Lane(Inst::Splat { to, .. }) => (vec![], vec![to]),
            _ => (vec![], vec![]),
        }
    }

    pub fn target(&self) -> Option<usize> {
        match self {
            Statement::Lane(Inst::Branch { target, .. }) => Some(*target as usize),
            _ => None,
        }
    }
}
