//! Gives the builder's unlimited registers and temporaries their final numbers.

use std::collections::HashMap;

use vttc_plan::lane::{CELLS, FIRST_CONSTANT, Inst, REGISTERS, S, V, VectorOp};

use super::{Statement, VIRTUAL};

impl Statement {
    fn scalars(&mut self) -> Vec<&mut S> {
        match self {
            Statement::Argument { to, .. } | Statement::TakeTile { to, .. } | Statement::NextItem { to } => vec![to],
            Statement::Multiply(multiply) => vec![&mut multiply.tile, &mut multiply.activations, &mut multiply.octet],
            Statement::StartRelay { tiles: a, .. } | Statement::AwaitBroadcast { end: a } => vec![a],
            Statement::RelayTile { operands, .. } => operands.iter_mut().collect(),
            Statement::ReleaseTile { .. }
            | Statement::ReadAs(_)
            | Statement::Pump
            | Statement::PrepareRelay
            | Statement::FinishRelay => vec![],
            Statement::Lane(inst) => match inst {
                Inst::Scalar { to, a, b, .. } => vec![a, b, to],
                Inst::Branch { a, b, .. } | Inst::Store { value: a, address: b } => vec![a, b],
                Inst::Load { to, address: a } | Inst::Peek { to, offset: a, .. } => vec![a, to],
                Inst::Read(t) | Inst::Write(t) => vec![&mut t.record, &mut t.offset, &mut t.bytes, &mut t.scratch],
                Inst::Splat { value: a, .. } | Inst::Fetch { address: a, .. } | Inst::Flush { address: a, .. } => {
                    vec![a]
                }
                Inst::Vector { .. } | Inst::Transpose { .. } | Inst::Wait | Inst::AwaitInputs => vec![],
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

/// Linear scan. A register that is set before a loop and used inside it lives to the loop's end.
pub(super) fn registers(statements: &mut [Statement], name: &str) {
    let mut spans: Vec<(usize, usize)> = vec![(0, 0)];
    let mut index_of: HashMap<S, usize> = HashMap::from([(S(VIRTUAL), 0)]);
    for (position, statement) in statements.iter_mut().enumerate() {
        for scalar in statement.scalars().into_iter().filter(|scalar| scalar.0 >= VIRTUAL) {
            let index = *index_of.entry(*scalar).or_insert_with(|| {
                spans.push((position + 1, 0));
                spans.len() - 1
            });
            spans[index].1 = position + 1;
        }
        if let Some(top) = statement.target().filter(|&top| top <= position) {
            spans.iter_mut().filter(|span| span.0 <= top && span.1 > top).for_each(|span| span.1 = position + 1);
        }
    }
    // A statement reads before it writes, so its result may take the register of an operand that ends there.
    let mut busy_until = [0; REGISTERS as usize];
    let assigned: Vec<u16> = (spans.iter())
        .map(|&(first, last)| {
            let free = busy_until.iter().position(|&until| until <= first);
            let register = free.unwrap_or_else(|| panic!("{name} needs too many scalars at statement {first}"));
            busy_until[register] = last;
            register as u16
        })
        .collect();
    for scalar in statements.iter_mut().flat_map(Statement::scalars).filter(|scalar| scalar.0 >= VIRTUAL) {
        *scalar = S(assigned[index_of[scalar]]);
    }
}

/// Reuses temporaries, so that the host's working set stays small.
pub(super) fn temporaries(statements: &mut Vec<Statement>, name: &str) {
    coalesce_copies(statements);
    let last_read = last_reads(statements);
    let targets: Vec<usize> = statements.iter().filter_map(Statement::target).collect();
    let mut free: Vec<V> = (CELLS..FIRST_CONSTANT).rev().map(V).collect();
    let mut live: HashMap<V, V> = HashMap::new();
    for (position, statement) in statements.iter_mut().enumerate() {
        let joins = statement.target().is_some() || targets.contains(&position);
        assert!(live.is_empty() || !joins, "{name} keeps a temporary across the branch at statement {position}");
        let (reads, writes) = statement.vectors();
        let mut touched = Vec::new();
        for vector in reads.into_iter().filter(|vector| vector.0 >= VIRTUAL) {
            touched.push(*vector);
            *vector = live[vector];
        }
        for vector in writes.into_iter().filter(|vector| vector.0 >= VIRTUAL) {
            touched.push(*vector);
            *vector = *live.entry(*vector).or_insert_with(|| free.pop().expect("enough temporaries"));
        }
        let dead = touched.into_iter().filter(|vector| last_read.get(vector).is_none_or(|&last| last == position));
        free.extend(dead.filter_map(|vector| live.remove(&vector)));
    }
}

fn last_reads(statements: &mut [Statement]) -> HashMap<V, usize> {
    let reads = statements
        .iter_mut()
        .enumerate()
        .flat_map(|(at, statement)| statement.vectors().0.into_iter().map(move |v| (*v, at)));
    reads.collect()
}

/// Lets an op write straight to the cell that its result is copied to next.
fn coalesce_copies(statements: &mut Vec<Statement>) {
    let last_read = last_reads(statements);
    let mut kept: Vec<Statement> = Vec::with_capacity(statements.len());
    let mut moved_to = Vec::with_capacity(statements.len() + 1);
    // Where the vector ops that may still be redirected begin: none since has touched a cell but by such a copy.
    let mut open = 0;
    for (position, statement) in statements.drain(..).enumerate() {
        moved_to.push(kept.len() as u32);
        if let Statement::Lane(Inst::Vector { op: VectorOp::Copy, to, a, .. }) = statement
            && a.0 >= VIRTUAL
            && last_read[&a] == position
            && redirect(&mut kept[open..], a, to)
        {
            continue;
        }
        if !matches!(statement, Statement::Lane(Inst::Vector { .. } | Inst::Transpose { .. } | Inst::Splat { .. })) {
            open = kept.len() + 1;
        }
        kept.push(statement);
    }
    moved_to.push(kept.len() as u32);
    for statement in &mut kept {
        if let Statement::Lane(Inst::Branch { target, .. }) = statement {
            *target = moved_to[*target as usize];
        }
    }
    *statements = kept;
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
