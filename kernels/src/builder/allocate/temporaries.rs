//! Numbers the vector temporaries. One that lives across a branch, or is one too many, gets a cell that the program has
//! not reserved, or else a place in scratch memory.

use std::collections::HashMap;

use vttc_plan::lane::{CELLS, FIRST_CONSTANT, Inst, Packing, S, V, VectorOp};

use super::scan::{self, Span};
use super::{last_reads, rewrite};
use crate::builder::{Routine, Statement, VIRTUAL, reserve, scalar_constant};

/// The last six temporaries are for spilling. Four carry a statement's operands from memory, and its results back.
const FIRST_CARRIER: u16 = FIRST_CONSTANT - 6;
/// Memory is reached only through a pair of cells. The first pair is borrowed, and these keep its values meanwhile.
const KEEPERS: [V; 2] = [V(FIRST_CARRIER + 4), V(FIRST_CARRIER + 5)];
const PAIR_ROWS: u16 = 4;

/// How many the language can have live. A statement's four results are numbered while its operands still are.
pub const MOST: usize = (FIRST_CARRIER - CELLS) as usize - 4;

/// Spills until at most `most` are live at once, and returns how many numbers those take.
pub fn allocate(routine: &mut Routine, cells: u16, most: usize) -> usize {
    let statements = &mut routine.statements;
    let spans = scan::spans(statements, None, |statement| {
        let (reads, writes) = statement.vectors();
        reads.into_iter().chain(writes).map(|vector| vector.0).collect()
    });
    let branches = statements.iter().enumerate().filter_map(|(at, statement)| Some([at, statement.target()?]));
    let joins: Vec<usize> = branches.flatten().collect();
    let (mut spilled, local): (Vec<Span>, Vec<Span>) =
        spans.into_iter().partition(|span| joins.iter().any(|join| (span.first..span.last).contains(join)));
    spilled.extend(scan::deal(&local, most).1);
    // Two results of one statement can share a place if the first is never read, so keep them in order.
    spilled.sort_by_key(|span| (span.first, span.value));
    spill(routine, cells, &spilled);
    number(&mut routine.statements)
}

fn spill(Routine { statements, program }: &mut Routine, first_free: u16, spilled: &[Span]) {
    let (cells, in_memory) = scan::deal(spilled, (CELLS - first_free).into());
    let (places, _) = scan::deal(&in_memory, usize::MAX);
    let place_bytes = Packing::Words.row_bytes() * usize::from(PAIR_ROWS);
    let start = reserve(program, places.values().max().map_or(0, |&last| place_bytes * (usize::from(last) + 1)));
    let mut address_of = |vector: V| {
        places.get(&vector.0).map(|&place| scalar_constant(program, start + place_bytes as u32 * u32::from(place)))
    };
    let in_cell = |vector: V| cells.get(&vector.0).map_or(vector, |cell| V(first_free + cell));

    rewrite(statements, Vec::new(), |_, mut statement, out| {
        let (reads, writes) = statement.vectors();
        let (mut loaded, mut stores) = (HashMap::new(), Vec::new());
        for (vector, carrier) in reads.into_iter().zip((FIRST_CARRIER..).map(V)) {
            *vector = address_of(*vector).map_or(in_cell(*vector), |address| {
                *loaded.entry(address).or_insert_with(|| {
                    out.extend(load(carrier, address));
                    carrier
                })
            });
        }
        for (vector, carrier) in writes.into_iter().zip((FIRST_CARRIER..).map(V)) {
            *vector = address_of(*vector).map_or(in_cell(*vector), |address| {
                stores.extend(store(carrier, address));
                carrier
            });
        }
        out.push(statement);
        out.extend(stores);
    });
}

fn copy(to: V, from: V) -> Inst {
    Inst::Vector { op: VectorOp::Copy, to, a: from, b: from, c: from }
}

fn load(to: V, address: S) -> [Statement; 6] {
    let ([even, odd], fetch) = (KEEPERS, Inst::Fetch { cell: V(0), rows: PAIR_ROWS, address });
    [copy(even, V(0)), copy(odd, V(1)), fetch, copy(to, V(0)), copy(V(0), even), copy(V(1), odd)].map(Statement::Lane)
}

fn store(from: V, address: S) -> [Statement; 4] {
    let flush = Inst::Flush { cell: V(0), rows: PAIR_ROWS, address, packing: Packing::Words };
    [copy(KEEPERS[0], V(0)), copy(V(0), from), flush, copy(V(0), KEEPERS[0])].map(Statement::Lane)
}

/// Reuses numbers, so that the host's working set stays small. Returns how many it took.
fn number(statements: &mut [Statement]) -> usize {
    let last_read = last_reads(statements);
    let (mut free, mut live, mut taken) = (Vec::new(), HashMap::<V, V>::new(), 0);
    for (position, statement) in statements.iter_mut().enumerate() {
        let (reads, writes) = statement.vectors();
        let mut touched = Vec::new();
        for vector in reads.into_iter().filter(|vector| vector.0 >= VIRTUAL) {
            touched.push(*vector);
            *vector = live[vector];
        }
        for vector in writes.into_iter().filter(|vector| vector.0 >= VIRTUAL) {
            let number = free.pop().unwrap_or_else(|| {
                taken += 1;
                V(CELLS + taken - 1)
            });
            touched.push(*vector);
            live.insert(std::mem::replace(vector, number), number);
        }
        let dead = touched.into_iter().filter(|vector| last_read.get(vector).is_none_or(|&last| last == position));
        free.extend(dead.filter_map(|vector| live.remove(&vector)));
    }
    taken.into()
}
