//! Whether a store to L1 may still be on its way at each label. Where none can be, the code need not wait for one.

use std::collections::HashMap;

use vttc_isa::Label;
use vttc_plan::lane::Inst;

use super::core::Core;
use super::expand::Item;
use crate::builder::Statement;

pub struct Stores {
    /// For the top of each loop: whether the loop stores.
    loops: HashMap<Label, bool>,
    /// For the other labels: whether a branch so far brings a store along.
    skips: HashMap<Label, bool>,
}

impl Stores {
    pub fn of(items: &[Item]) -> Stores {
        let (mut stores, mut stores_before, mut loops) = (0, HashMap::new(), HashMap::new());
        for item in items {
            match item {
                Item::Other(Statement::Lane(Inst::Store { .. })) => stores += 1,
                Item::Label(label) => drop(stores_before.insert(*label, stores)),
                Item::Branch { target, .. } => {
                    loops.extend(stores_before.get(target).map(|&before| (*target, stores > before)))
                }
                _ => {}
            }
        }
        Stores { loops, skips: HashMap::new() }
    }

    /// Comes before a branch.
    pub fn leave(&mut self, core: &mut Core, target: Label) {
        match self.loops.get(&target) {
            Some(true) => {}
            Some(false) => core.land_stores(),
            None => *self.skips.entry(target).or_default() |= core.stored,
        }
    }

    /// Comes before a label.
    pub fn arrive(&mut self, core: &mut Core, label: Label) {
        self.leave(core, label);
        core.stored = self.loops.get(&label).copied().unwrap_or_else(|| self.skips[&label]);
    }
}
