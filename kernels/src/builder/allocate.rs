//! Gives the builder's unlimited registers and temporaries their final numbers.

use std::collections::HashMap;

use vttc_plan::lane::{FIRST_CONSTANT, Inst, REGISTERS, S, SLOTS, V, VectorOp};

use super::{Step, VIRTUAL};

impl Step {
    fn scalars(&mut self) -> Vec<&mut S> {
        match self {
            Step::Argument { to, .. } | Step::TakeTile { to, .. } | Step::NextItem { to } => vec![to],
            Step::Multiply(multiply) => vec![&mut multiply.tile, &mut multiply.activations, &mut multiply.octet],
            Step::StartRelay { tiles: a, .. } | Step::AwaitBroadcast { end: a } => vec![a],
            Step::RelayTile { operands, .. } => operands.iter_mut().collect(),
            Step::ReleaseTile { .. } | Step::ReadAs(_) | Step::Pump | Step::PrepareRelay | Step::FinishRelay => vec![],
            Step::Lane(inst) => match inst {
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
            Step::Lane(Inst::Vector { to, a, b, c, .. }) => (vec![a, b, c], vec![to]),
            Step::Lane(Inst::Transpose { to, from }) => (from.iter_mut().collect(), to.iter_mut().collect()),
            Step::Lane(Inst::Splat { to, .. }) => (vec![], vec![to]),
            _ => (vec![], vec![]),
        }
    }

    pub fn target(&self) -> Option<usize> {
        match self {
            Step::Lane(Inst::Branch { target, .. }) => Some(*target as usize),
            _ => None,
        }
    }
}

/// Linear scan. A register that is set before a loop and used inside it lives to the loop's end.
pub(super) fn registers(steps: &mut [Step], name: &str) {
    let mut spans: Vec<(usize, usize)> = vec![(0, 0)];
    let mut index_of: HashMap<S, usize> = HashMap::from([(S(VIRTUAL), 0)]);
    for (position, step) in steps.iter_mut().enumerate() {
        for scalar in step.scalars().into_iter().filter(|scalar| scalar.0 >= VIRTUAL) {
            let index = *index_of.entry(*scalar).or_insert_with(|| {
                spans.push((position + 1, 0));
                spans.len() - 1
            });
            spans[index].1 = position + 1;
        }
        if let Some(top) = step.target().filter(|&top| top <= position) {
            spans.iter_mut().filter(|span| span.0 <= top && span.1 > top).for_each(|span| span.1 = position + 1);
        }
    }
    // A step reads before it writes, so its result may take the register of an operand that ends there.
    let mut busy_until = [0; REGISTERS as usize];
    let assigned: Vec<u16> = (spans.iter())
        .map(|&(first, last)| {
            let free = busy_until.iter().position(|&until| until <= first);
            let register = free.unwrap_or_else(|| panic!("{name} needs too many scalars at step {first}"));
            busy_until[register] = last;
            register as u16
        })
        .collect();
    for scalar in steps.iter_mut().flat_map(Step::scalars).filter(|scalar| scalar.0 >= VIRTUAL) {
        *scalar = S(assigned[index_of[scalar]]);
    }
}

/// Reuses temporaries, so that the host's working set stays small.
pub(super) fn temporaries(steps: &mut Vec<Step>, name: &str) {
    coalesce_copies(steps);
    let last_read = last_reads(steps);
    let targets: Vec<usize> = steps.iter().filter_map(Step::target).collect();
    let mut free: Vec<V> = (SLOTS..FIRST_CONSTANT).rev().map(V).collect();
    let mut live: HashMap<V, V> = HashMap::new();
    for (position, step) in steps.iter_mut().enumerate() {
        let joins = step.target().is_some() || targets.contains(&position);
        assert!(live.is_empty() || !joins, "{name} keeps a temporary across the branch at step {position}");
        let (reads, writes) = step.vectors();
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

fn last_reads(steps: &mut [Step]) -> HashMap<V, usize> {
    let reads = steps.iter_mut().enumerate().flat_map(|(at, step)| step.vectors().0.into_iter().map(move |v| (*v, at)));
    reads.collect()
}

/// Lets an op write straight to the slot that its result is copied to next.
fn coalesce_copies(steps: &mut Vec<Step>) {
    let last_read = last_reads(steps);
    let mut kept: Vec<Step> = Vec::with_capacity(steps.len());
    let mut moved_to = Vec::with_capacity(steps.len() + 1);
    // Where the vector ops that may still be redirected begin: none since has touched a slot but by such a copy.
    let mut open = 0;
    for (position, step) in steps.drain(..).enumerate() {
        moved_to.push(kept.len() as u32);
        if let Step::Lane(Inst::Vector { op: VectorOp::Copy, to, a, .. }) = step
            && a.0 >= VIRTUAL
            && last_read[&a] == position
            && redirect(&mut kept[open..], a, to)
        {
            continue;
        }
        if !matches!(step, Step::Lane(Inst::Vector { .. } | Inst::Transpose { .. } | Inst::Splat { .. })) {
            open = kept.len() + 1;
        }
        kept.push(step);
    }
    moved_to.push(kept.len() as u32);
    for step in &mut kept {
        if let Step::Lane(Inst::Branch { target, .. }) = step {
            *target = moved_to[*target as usize];
        }
    }
    *steps = kept;
}

/// Makes the recent op that yields `temporary` write `slot`, unless a later one touches either.
fn redirect(steps: &mut [Step], temporary: V, slot: V) -> bool {
    for step in steps.iter_mut().rev().take(8) {
        let (reads, mut writes) = step.vectors();
        let clobbers = writes.iter().any(|written| **written == slot);
        if let Some(written) = writes.iter_mut().find(|written| ***written == temporary).filter(|_| !clobbers) {
            **written = slot;
            return true;
        }
        if clobbers || reads.iter().any(|read| **read == slot || **read == temporary) {
            break;
        }
    }
    false
}
