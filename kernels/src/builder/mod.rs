//! Writes down a lane program as ordinary Rust runs, with operators for its scalars and vectors.

mod allocate;
mod scalar;
mod vector;

use std::cell::RefCell;
use std::collections::BTreeMap;

use vttc_plan::abi::SCRATCH;
use vttc_plan::activations::Activations;
use vttc_plan::lane::{CELLS, Inst, Program, REGISTERS, S, SCALARS, Shortcut, Test, Transfer, V};
use vttc_plan::mailbox::{Row, Step};

use crate::lower::attend::Sweep;
use crate::lower::look_up::LookUp;
use crate::lower::relay::Relay;
use crate::operand::{Name, Operand, RowSet, STEP};

pub use scalar::{Comparison, IntoScalar, Scalar};
pub use vector::{Cells, Vector};

/// Registers and temporaries are numbered from here until they are allocated.
const VIRTUAL: u16 = 0x1000;

#[derive(Clone, Debug)]
pub enum Statement {
    Lane(Inst),
    /// These two enclose a [`Builder::errand`], and mean nothing to the host.
    StartErrand,
    EndErrand,
    // The rest are for the product kernel, which has a host twin of its own and is never stored as a lane program.
    /// A word that the command holds: an operand's address, or one of the arguments after those.
    Argument {
        to: S,
        index: u8,
    },
    /// Waits until the next `bytes` of this core's stream are in L1, and gives their address.
    TakeTile {
        to: S,
        bytes: u32,
    },
    ReleaseTile {
        bytes: u32,
    },
    Multiply(Multiply),
    /// Prepares for multiplications that look their codes up, or for others again.
    LookUpAs(Option<LookUp>),
    /// Prepares for the activations of many tokens, or for those of one again.
    ReadAs(Option<Activations>),
    /// Waits for the activations of many tokens, which may still be on their way, up to this address.
    AwaitBroadcast {
        end: S,
    },
    /// Lets the leader send more of them.
    Pump,
    /// Takes the core's next item away from the walker, or gives -1.
    NextItem {
        to: S,
    },
    /// With the address of the face that adds the weights' offset.
    PrepareRelay(u32),
    /// From here to [`Statement::FinishRelay`], TRISC1 has the SFPU.
    StartRelay {
        relay: Relay,
        tiles: S,
    },
    /// The operands are the addresses of a tile and of its activations.
    RelayTile {
        relay: Relay,
        operands: [S; 2],
        staging: u32,
    },
    /// No more tiles follow.
    EndRelay,
    FinishRelay,
    // These are for attention over the integer cache, which has a twin too.
    /// The addresses are those of the item's room and of the block's buffer.
    StartSweep {
        sweep: Sweep,
        addresses: [S; 2],
    },
    FeedSweep {
        sweep: Sweep,
        bundle: S,
    },
    EndSweep(Sweep),
    /// For a dense product in a wide step, which has a twin too. The operands are the address of the rows, and their number.
    DenseRun {
        run: crate::lower::dense::Run,
        operands: [S; 2],
    },
    Wide(crate::lower::wide::Step),
    /// For an exchange, which has a twin too.
    Far(crate::lower::far::Step),
}

/// Forms the integer sums of some slices of a tile in Dst.
#[derive(Clone, Debug)]
pub struct Multiply {
    pub tile: S,
    pub activations: S,
    /// Which of them, if there are many tokens.
    pub octet: S,
    pub slices: std::ops::Range<usize>,
    pub tokens: u32,
    pub digits: u32,
    pub passes: Vec<Pass>,
    /// With this it makes its sheets itself, and no temporary may be alive.
    pub look_up: Option<LookUp>,
}

#[derive(Clone, Debug)]
pub struct Pass {
    pub source: Source,
    /// The Dst row for each slice in turn, and within a slice for each group of 16 outputs.
    pub rows: Vec<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Tile {
        offset: u32,
        bits: usize,
    },
    Scratch {
        address: u32,
        bits: usize,
    },
    /// One group of outputs whose weights are all 1.
    Ones,
}

/// A program with its registers allocated. `program.code` is empty; `statements` stands for it.
#[derive(Clone, Debug)]
pub struct Routine {
    pub statements: Vec<Statement>,
    pub program: Program,
}

impl Routine {
    /// What the host runs, if it is all of the lane language.
    pub fn lane_code(&self) -> Option<Vec<Inst>> {
        let mut statements = self.statements.clone();
        allocate::rewrite(&mut statements, Vec::new(), |_, statement, kept| {
            kept.extend(Some(statement).filter(|it| !matches!(it, Statement::StartErrand | Statement::EndErrand)))
        });
        statements.into_iter().map(|it| if let Statement::Lane(inst) = it { Some(inst) } else { None }).collect()
    }
}

#[derive(Default)]
struct State {
    statements: Vec<Statement>,
    program: Program,
    operands: Vec<Operand>,
    registers: u16,
    temporaries: u16,
    cells: u16,
}

pub struct Builder(RefCell<State>);

/// A constant's place in a program's pool, which it joins if it is new.
pub fn intern(pool: &mut Vec<u32>, word: u32) -> u16 {
    let index = pool.iter().position(|&known| known == word).unwrap_or_else(|| {
        pool.push(word);
        pool.len() - 1
    });
    index as u16
}

fn scalar_constant(program: &mut Program, word: u32) -> S {
    let (index, most) = (intern(&mut program.scalars, word), SCALARS as u16 - REGISTERS);
    assert!(index < most, "{} has more than {most} scalar constants; compute some of them in a loop", program.name);
    S(REGISTERS + index)
}

/// Adds to a program's scratch memory, and returns the address.
fn reserve(program: &mut Program, bytes: usize) -> u32 {
    let end = &mut program.scratch_end;
    std::mem::replace(end, *end + bytes.next_multiple_of(64) as u32)
}

/// The number of the next scalar or temporary, after `count` of them.
fn next_virtual(count: &mut u16, program: &Program) -> u16 {
    let number = VIRTUAL.checked_add(*count);
    *count += 1;
    number.unwrap_or_else(|| panic!("{} is too long for a core; use a loop", program.name))
}

impl Builder {
    pub(crate) fn new(name: &str, operands: Vec<Operand>) -> Builder {
        let program = Program { name: name.into(), scratch_end: SCRATCH, ..Program::default() };
        Builder(RefCell::new(State { program, operands, registers: 1, ..State::default() }))
    }

    /// `can_lower` tells whether a core has room for a routine's temporaries. If it has not, more are spilled.
    pub(crate) fn finish(self, can_lower: impl FnOnce(&Routine) -> bool) -> Routine {
        let State { statements, program, cells, .. } = self.0.into_inner();
        allocate::allocate(Routine { statements, program }, cells, can_lower)
    }

    pub(crate) fn add(&self, statement: Statement) {
        self.0.borrow_mut().statements.push(statement);
    }

    /// Says what the program computes, for a host that knows a quicker way.
    pub fn offer(&self, shortcut: Shortcut) {
        self.0.borrow_mut().program.shortcut = Some(shortcut);
    }

    fn emit(&self, inst: Inst) {
        self.add(Statement::Lane(inst));
    }

    /// Reserves scratch memory, aligned for any transfer.
    pub fn scratch(&self, bytes: usize) -> u32 {
        reserve(&mut self.0.borrow_mut().program, bytes)
    }

    /// Reserves cells, starting at an even one.
    pub fn cells(&self, count: usize) -> Cells<'_> {
        let mut state = self.0.borrow_mut();
        let first = state.cells;
        let (name, end) = (&state.program.name, usize::from(first) + count.next_multiple_of(2));
        assert!(
            end <= CELLS.into(),
            "{name} reserves {end} cells, and there are {CELLS}; reuse some, or work in parts"
        );
        state.cells = end as u16;
        Cells::new(self, first, count)
    }

    fn temporary(&self) -> V {
        let State { temporaries, program, .. } = &mut *self.0.borrow_mut();
        V(next_virtual(temporaries, program))
    }

    fn register(&self) -> S {
        let State { registers, program, .. } = &mut *self.0.borrow_mut();
        S(next_virtual(registers, program))
    }

    /// Adds a statement that yields a scalar.
    pub(crate) fn yielding(&self, statement: impl FnOnce(S) -> Statement) -> Scalar<'_> {
        let to = self.register();
        self.add(statement(to));
        Scalar::register(self, to)
    }

    pub fn item(&self) -> Scalar<'_> {
        Scalar::register(self, S(VIRTUAL))
    }

    pub fn load<'b>(&'b self, address: impl IntoScalar<'b>) -> Scalar<'b> {
        let address = address.operand(self);
        self.yielding(|to| Statement::Lane(Inst::Load { to, address }))
    }

    pub fn store<'b>(&'b self, address: impl IntoScalar<'b>, value: impl IntoScalar<'b>) {
        self.emit(Inst::Store { value: value.operand(self), address: address.operand(self) });
    }

    pub fn operand_count(&self) -> u8 {
        self.0.borrow().operands.len() as u8
    }

    /// An operand's position in the kernel's declaration.
    pub fn position_of(&self, name: Name) -> u8 {
        let state = self.0.borrow();
        let position = state.operands.iter().position(|operand| operand.name == name);
        position.unwrap_or_else(|| panic!("{} declares no operand `{name}`", state.program.name)) as u8
    }

    pub fn peek<'b>(&'b self, operand: Name, offset: impl IntoScalar<'b>) -> Scalar<'b> {
        let (operand, offset) = (self.position_of(operand), offset.operand(self));
        self.yielding(|to| Statement::Lane(Inst::Peek { to, operand, offset }))
    }

    /// How many rows of this step are in a set.
    pub fn row_count(&self, rows: RowSet) -> Scalar<'_> {
        self.peek(STEP, rows.count_offset())
    }

    /// The word at `field` of a [`Row`] of this step.
    pub fn row_field<'b>(&'b self, row: Scalar<'b>, field: usize) -> Scalar<'b> {
        self.peek(STEP, row * size_of::<Row>() + (size_of::<Step>() + field))
    }

    fn transfer<'b>(&'b self, operand: Name, [record, offset, bytes, scratch]: [Scalar<'b>; 4]) -> Transfer {
        let [record, offset, bytes, scratch] = [record, offset, bytes, scratch].map(|scalar| scalar.operand(self));
        Transfer { operand: self.position_of(operand), record, offset, bytes, scratch }
    }

    pub fn read<'b>(
        &'b self,
        operand: Name,
        record: impl IntoScalar<'b>,
        offset: impl IntoScalar<'b>,
        bytes: impl IntoScalar<'b>,
        to: impl IntoScalar<'b>,
    ) {
        let fields = [record.scalar(self), offset.scalar(self), bytes.scalar(self), to.scalar(self)];
        self.emit(Inst::Read(self.transfer(operand, fields)));
    }

    pub fn write<'b>(
        &'b self,
        operand: Name,
        record: impl IntoScalar<'b>,
        offset: impl IntoScalar<'b>,
        bytes: impl IntoScalar<'b>,
        from: impl IntoScalar<'b>,
    ) {
        let fields = [record.scalar(self), offset.scalar(self), bytes.scalar(self), from.scalar(self)];
        self.emit(Inst::Write(self.transfer(operand, fields)));
    }

    /// Starts reads, or else writes, that another RISC-V may make while this one goes on. `requests` must not set a variable from
    /// outside, and the routine must [wait](Builder::wait) before it ends. It is worth it for six requests or more.
    pub fn errand(&self, requests: impl FnOnce()) {
        let (start, own) = (self.position() as usize, VIRTUAL + self.0.borrow().registers);
        requests();
        let mut statements = self.0.borrow_mut().statements.split_off(start);
        // It gets copies of the scalars from outside. Those live too briefly to be spilled.
        let mut copies = BTreeMap::new();
        for (reads, write) in statements.iter_mut().map(Statement::scalars) {
            assert!(write.is_none_or(|scalar| scalar.0 >= own), "an errand sets a variable from outside");
            for scalar in reads.into_iter().filter(|scalar| (VIRTUAL..own).contains(&scalar.0)) {
                let copy = || self.variable(Scalar::register(self, *scalar)).operand(self);
                *scalar = *copies.entry(scalar.0).or_insert_with(copy);
            }
        }
        self.add(Statement::StartErrand);
        let moved = self.position() - start as u32;
        for mut statement in statements {
            if let Statement::Lane(Inst::Branch { target, .. }) = &mut statement {
                *target += moved;
            }
            self.add(statement);
        }
        self.add(Statement::EndErrand);
    }

    pub fn wait(&self) {
        self.emit(Inst::Wait);
    }

    pub fn await_inputs(&self) {
        self.emit(Inst::AwaitInputs);
    }

    fn position(&self) -> u32 {
        self.0.borrow().statements.len() as u32
    }

    fn branch(&self, Comparison { test, a, b }: Comparison<'_>, target: u32) {
        self.emit(Inst::Branch { test, a: a.operand(self), b: b.operand(self), target });
    }

    /// Branches over whatever `body` adds, if the comparison holds.
    fn skip_if(&self, comparison: Comparison<'_>, body: impl FnOnce()) {
        let branch = self.position() as usize;
        self.branch(comparison, 0);
        body();
        let after = self.position();
        if let Statement::Lane(Inst::Branch { target, .. }) = &mut self.0.borrow_mut().statements[branch] {
            *target = after;
        }
    }

    pub fn when(&self, comparison: Comparison<'_>, body: impl FnOnce()) {
        match comparison.known() {
            Some(true) => body(),
            Some(false) => {}
            None => self.skip_if(comparison.opposite(), body),
        }
    }

    /// Runs `body`, and again for as long as the comparison that it returns holds.
    pub fn repeat<'b>(&'b self, body: impl FnOnce() -> Comparison<'b>) {
        let top = self.position();
        self.branch(body(), top);
    }

    /// Runs `body` for each index below `count`.
    pub fn each<'b>(&'b self, count: impl IntoScalar<'b>, body: impl FnOnce(Scalar<'b>)) {
        let count = count.scalar(self);
        if count.known() == Some(1) {
            return body(0u32.scalar(self));
        }
        self.when(Comparison { test: Test::Less, a: 0u32.scalar(self), b: count }, || {
            let index = self.variable(0u32);
            self.repeat(|| {
                body(index);
                index.increase(1u32);
                index.less(count)
            });
        });
    }
}
