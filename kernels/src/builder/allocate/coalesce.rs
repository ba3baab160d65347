//! Lets an op write straight to the cell that its result is copied to next.

use std::collections::HashSet;

use vttc_plan::lane::{Inst, V, VectorOp};

use super::{last_reads, rewrite};
use crate::builder::{Statement, VIRTUAL};

pub fn copies(statements: &mut Vec<Statement>) {
    let last_read = last_reads(statements);
    let targets: HashSet<usize> = statements.iter().filter_map(Statement::target).collect();
    // Where the vector ops that may still be redirected begin: none since has touched a cell but by such a copy.
    let mut open = 0;
    rewrite(statements, Vec::new(), |position, statement, kept| {
        if targets.contains(&position) {
            open = kept.len();
        }
        if let Statement::Lane(Inst::Vector { op: VectorOp::Copy, to, a, .. }) = statement
            && a.0 >= VIRTUAL
            && last_read[&a] == position
            && redirect(&mut kept[open..], a, to)
        {
            return;
        }
        if !matches!(statement, Statement::Lane(Inst::Vector { .. } | Inst::Transpose { .. } | Inst::Splat { .. })) {
            open = kept.len() + 1;
        }
        kept.push(statement);
    });
}

/// Makes the recent op that yields `temporary` write `cell`, unless a later one touches either.
fn redirect(statements: &mut [Statement], temporary: V, cell: V) -> bool {
    for statement in statements.iter_mut().rev().take(8) {
        let (reads, mut writes) = statement.vectors();
        let clobbers = writes.iter().any(|written| **written == cell);
        if let Some(written) = writes.iter_mut().find(|written| ***written == temporary).filter(|_| !clobbers) {
            **written = cell;
            return true;
        }
        if clobbers || reads.iter().any(|read| **read == cell || **read == temporary) {
            break;
        }
    }
    false
}
