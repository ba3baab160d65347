//! Treats the SFPU's eight registers as a cache of a program's vectors, evicting the one that is read furthest ahead.

use std::collections::HashMap;

use vttc_isa::tensix::{SFPCONFIG, SFPLOAD, SFPLOADI, SFPMOV, SFPSTORE};
use vttc_plan::lane::{CELLS, FIRST_CONSTANT, V};

use super::core::Core;
use super::expand::Item;

pub const ZERO: u32 = 9;
pub const ONE: u32 = 10;
const SETTABLE: std::ops::Range<u32> = 11..15;
/// Loads and stores in this mode leave the bits as they are.
pub const BITS: u32 = 4;
/// All bits but the sign. Masking with these takes no register, nor does flipping every bit.
pub const MAGNITUDE: u32 = 0x7FFF_FFFF;
/// Dst's remaining cells take temporaries that are evicted.
const SPILLS: usize = 256 - CELLS as usize;

#[derive(Clone, Copy)]
struct Held {
    vector: V,
    /// Dst does not have this value.
    dirty: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    ReadAt(usize),
    /// No op reads it while it could stay in a register, but Dst must get it.
    Stored,
    Dead,
}

pub struct Registers {
    held: [Option<Held>; 8],
    spills: [Option<V>; SPILLS],
    /// A temporary has found no cell, so the code is wrong and must be thrown away.
    pub has_overflowed: bool,
    /// Bit n: register n must keep its contents until the current op has been issued.
    pinned: u8,
    constants: Vec<u32>,
    fixed: Vec<(u32, u32)>,
    /// For each vector, where it is used and whether that is a write. Reads come first.
    uses: HashMap<V, Vec<(usize, bool)>>,
    /// Where registers are emptied, and where only the cells in them are.
    joins: Vec<usize>,
    handovers: Vec<usize>,
    position: usize,
}

fn is_cell(vector: V) -> bool {
    vector.0 < CELLS
}

pub fn load_constant(core: &mut Core, to: u32, bits: u32) {
    match (bits >> 16, bits & 0xFFFF) {
        (high, 0) => core.sfpu(SFPLOADI.with([to, 0, high])),
        (0, low) => core.sfpu(SFPLOADI.with([to, 2, low])),
        (0xFFFF, low @ 0x8000..) => core.sfpu(SFPLOADI.with([to, 4, low])),
        (high, low) => {
            core.sfpu(SFPLOADI.with([to, 0, high]));
            core.sfpu(SFPLOADI.with([to, 10, low]));
        }
    }
}

impl Registers {
    /// Gives the most used constants the settable registers.
    pub fn new(items: &[Item], constants: Vec<u32>, core: &mut Core) -> Registers {
        let mut uses: HashMap<V, Vec<(usize, bool)>> = HashMap::new();
        for (position, item) in items.iter().enumerate() {
            for (vectors, writes) in [(item.reads(), false), (item.writes(), true)] {
                vectors.iter().for_each(|vector| uses.entry(*vector).or_default().push((position, writes)));
            }
        }
        let mut fixed = vec![(0, ZERO), (1f32.to_bits(), ONE)];
        let count = |index: usize| uses.get(&V(FIRST_CONSTANT + index as u16)).map_or(0, Vec::len);
        let mut popular: Vec<(usize, u32)> = (constants.iter().enumerate())
            .filter(|&(index, bits)| count(index) > 3 && fixed.iter().all(|(known, _)| known != bits))
            .filter(|(_, bits)| ![u32::MAX, MAGNITUDE].contains(bits))
            .map(|(index, &bits)| (count(index) * if bits >> 16 != 0 && bits << 16 != 0 { 2 } else { 1 }, bits))
            .collect();
        popular.sort_unstable_by(|a, b| b.cmp(a));
        fixed.extend(popular.into_iter().map(|(_, bits)| bits).zip(SETTABLE));
        let positions = |wanted: &dyn Fn(&Item) -> bool| (0..items.len()).filter(|&at| wanted(&items[at])).collect();
        let joins = |item: &Item| matches!(item, Item::Label(_) | Item::Branch { .. });
        let registers = Registers {
            held: [None; 8],
            spills: [None; SPILLS],
            has_overflowed: false,
            pinned: 0,
            constants,
            fixed,
            uses,
            joins: positions(&joins),
            handovers: positions(&|item| joins(item) || item.touches_cells()),
            position: 0,
        };
        registers.set_constants(core);
        registers
    }

    /// Uses register 0.
    pub fn set_constants(&self, core: &mut Core) {
        for &(bits, register) in self.fixed.iter().filter(|(_, register)| SETTABLE.contains(register)) {
            load_constant(core, 0, bits);
            core.sfpu(SFPCONFIG.with([register, 0]));
        }
    }

    /// Sets the settable registers again after TRISC1 has had the SFPU. The other registers must be empty.
    pub fn restore_constants(&self, core: &mut Core) {
        for &(bits, register) in self.fixed.iter().filter(|(_, register)| SETTABLE.contains(register)) {
            load_constant(core, 0, bits);
            core.sfpu(SFPCONFIG.with([register, 0]));
        }
    }

    pub fn begin(&mut self, position: usize) {
        (self.position, self.pinned) = (position, 0);
    }

    pub fn constant(&self, vector: V) -> Option<u32> {
        self.constants.get(usize::from(vector.0.checked_sub(FIRST_CONSTANT)?)).copied()
    }

    /// What becomes of a vector's present value, from the item at `from` on.
    fn fate(&self, vector: V, from: usize) -> Fate {
        let ends = if is_cell(vector) { &self.handovers } else { &self.joins };
        let end = ends.get(ends.partition_point(|&end| end < from)).copied().unwrap_or(usize::MAX);
        let uses = &self.uses[&vector];
        match uses.get(uses.partition_point(|&(position, _)| position < from)) {
            Some(&(position, false)) if position < end => Fate::ReadAt(position),
            Some(&(position, true)) if position < end => Fate::Dead,
            _ if is_cell(vector) => Fate::Stored,
            _ => Fate::Dead,
        }
    }

    /// Whether the value that the current op reads is needed afterwards in no form but what Dst has.
    fn ends_here(&self, held: Held) -> bool {
        let overwritten = self.uses[&held.vector].binary_search(&(self.position, true)).is_ok();
        match self.fate(held.vector, self.position + 1) {
            _ if overwritten => true,
            Fate::ReadAt(_) => false,
            Fate::Stored => !held.dirty,
            Fate::Dead => true,
        }
    }

    /// Whether a register that never changes holds it.
    pub fn is_fixed(&self, vector: V) -> bool {
        self.find(vector).is_some_and(|register| register >= 8)
    }

    fn find(&self, vector: V) -> Option<u32> {
        let fixed = self.constant(vector).and_then(|bits| self.fixed.iter().find(|(known, _)| *known == bits));
        let held = self.held.iter().position(|held| held.is_some_and(|held| held.vector == vector));
        fixed.map(|(_, register)| *register).or(held.map(|register| register as u32))
    }

    fn row(&mut self, vector: V) -> u32 {
        if is_cell(vector) {
            return 2 * u32::from(vector.0);
        }
        let spent = |spill: &Option<V>| spill.is_none_or(|other| self.fate(other, self.position) == Fate::Dead);
        let own = self.spills.iter().position(|spill| *spill == Some(vector));
        let spill = own.or_else(|| self.spills.iter().position(spent));
        self.has_overflowed |= spill.is_none();
        let spill = spill.unwrap_or(0);
        self.spills[spill] = Some(vector);
        2 * (u32::from(CELLS) + spill as u32)
    }

    fn save(&mut self, core: &mut Core, register: usize) {
        if let Some(Held { vector, dirty: true }) = self.held[register] {
            core.sfpu(SFPSTORE.with([register as u32, BITS, self.row(vector)]));
            self.held[register] = Some(Held { vector, dirty: false });
        }
    }

    fn evict(&mut self, core: &mut Core, register: usize) {
        if self.held[register].is_some_and(|held| self.fate(held.vector, self.position) != Fate::Dead) {
            self.save(core, register);
        }
        self.held[register] = None;
    }

    /// An empty register, pinned.
    pub fn spare(&mut self, core: &mut Core) -> u32 {
        let cost = |register: &usize| match self.held[*register]
            .map(|held| (self.fate(held.vector, self.position), held))
        {
            None | Some((Fate::Dead, _)) => (0, 0),
            Some((Fate::Stored, held)) => (1, usize::from(held.dirty) + usize::from(core.is_pending(*register as u32))),
            Some((Fate::ReadAt(position), _)) => (2, usize::MAX - position),
        };
        let register = (0..8).filter(|register| self.pinned >> register & 1 == 0).min_by_key(cost).expect("a register");
        self.evict(core, register);
        self.pinned |= 1 << register;
        register as u32
    }

    /// Puts a vector's value in a register, from wherever is nearest.
    fn copy_to(&mut self, core: &mut Core, to: u32, vector: V) {
        match (self.find(vector), self.constant(vector)) {
            (Some(from), _) => core.sfpu(SFPMOV.with([to, from])),
            (None, Some(bits)) => load_constant(core, to, bits),
            (None, None) => core.sfpu(SFPLOAD.with([to, BITS, self.row(vector)])),
        }
    }

    /// A register that holds the vector, pinned.
    pub fn read(&mut self, core: &mut Core, vector: V) -> u32 {
        let register = self.find(vector).unwrap_or_else(|| {
            let register = self.spare(core);
            self.copy_to(core, register, vector);
            self.held[register as usize] = Some(Held { vector, dirty: false });
            register
        });
        self.pinned |= 1u8.checked_shl(register).unwrap_or(0);
        register
    }

    /// Whether [`Registers::take`] would need no copy.
    pub fn is_spent(&self, vector: V) -> bool {
        match self.find(vector) {
            Some(register) => {
                self.held.get(register as usize).is_some_and(|held| held.is_some_and(|held| self.ends_here(held)))
            }
            None => true,
        }
    }

    /// A pinned register with the vector's value, which the op may destroy. Read its other operands first.
    pub fn take(&mut self, core: &mut Core, vector: V) -> u32 {
        if let Some(register) =
            self.find(vector).filter(|register| self.is_spent(vector) && self.pinned >> register & 1 == 0)
        {
            self.held[register as usize] = None;
            self.pinned |= 1 << register;
            return register;
        }
        let register = self.spare(core);
        self.copy_to(core, register, vector);
        register
    }

    /// A register for the result of an op that has read its operands and may overwrite one.
    pub fn result(&mut self, core: &mut Core) -> u32 {
        let spent = (0..8).find(|&register| {
            self.pinned >> register & 1 == 1 && self.held[register].is_some_and(|held| self.ends_here(held))
        });
        spent.map_or_else(|| self.spare(core), |register| register as u32)
    }

    fn invalidate(&mut self, vector: V) {
        self.held
            .iter_mut()
            .filter(|held| held.is_some_and(|held| held.vector == vector))
            .for_each(|held| *held = None);
        self.spills.iter_mut().filter(|spill| **spill == Some(vector)).for_each(|spill| *spill = None);
    }

    pub fn define(&mut self, register: u32, vector: V) {
        self.invalidate(vector);
        self.held[register as usize] = Some(Held { vector, dirty: true });
    }

    pub fn copy(&mut self, core: &mut Core, to: V, from: V) {
        // A store cannot take the last three settable constants.
        let storable = self.find(from).is_none_or(|register| register < 12);
        if is_cell(to) && storable && (self.constant(from).is_some() || !self.is_spent(from)) {
            let register = self.read(core, from);
            core.sfpu(SFPSTORE.with([register, BITS, self.row(to)]));
            return self.invalidate(to);
        }
        let register = self.take(core, from);
        self.define(register, to);
    }

    /// Puts these vectors in the first registers. Everything else leaves, as a transposition disturbs all eight.
    pub fn arrange(&mut self, core: &mut Core, wanted: &[V]) {
        for register in 0..8 {
            if self.held[register].is_some_and(|held| !self.ends_here(held)) {
                self.save(core, register);
            }
        }
        let mut pending: Vec<usize> = (0..wanted.len()).collect();
        loop {
            pending.retain(|&to| self.held[to].is_none_or(|held| held.vector != wanted[to]));
            let Some(&first) = pending.first() else { break };
            let is_sole_copy = |to: usize| {
                self.held[to].is_some_and(|held| {
                    let copies = self.held.iter().flatten().filter(|other| other.vector == held.vector).count();
                    copies == 1 && pending.iter().any(|&other| wanted[other] == held.vector)
                })
            };
            let free = pending.iter().copied().find(|&to| !is_sole_copy(to));
            let to = free.unwrap_or(first);
            if free.is_none() {
                // The moves form a cycle, which a trip through Dst breaks.
                self.save(core, to);
            }
            let dirty = self.held.iter().flatten().any(|held| held.vector == wanted[to] && held.dirty);
            self.held[to] = None;
            self.copy_to(core, to as u32, wanted[to]);
            self.held[to] = Some(Held { vector: wanted[to], dirty });
        }
        self.held = [None; 8];
    }

    /// Gives Dst the cells that it lacks, and keeps only temporaries and constants.
    pub fn forget_cells(&mut self, core: &mut Core) {
        for register in 0..8 {
            if self.held[register].is_some_and(|held| is_cell(held.vector)) {
                self.save(core, register);
                self.held[register] = None;
            }
        }
    }

    pub fn forget_all(&mut self, core: &mut Core) {
        self.forget_cells(core);
        (self.held, self.spills) = ([None; 8], [None; SPILLS]);
    }
}
