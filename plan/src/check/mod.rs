//! The plan checker. It shares no logic with the memory planner, and ignores the lifetimes that the planner recorded.
//!
//! A plan that passes has these properties:
//! - its names are short and printable, and it has no more parts than can be checked quickly;
//! - its ports, its sets of rows, its page table and its recurrent state have the shapes that the runtime expects;
//! - every buffer lies inside its memory, and every constant inside the file;
//! - buffers that outlive a step overlap nothing, and no buffer overlaps code, scratch memory or its trace's weight ring;
//! - each access lies inside its buffer, and no command writes a constant;
//! - a command reads each word that steers it, so the rules on reads cover those too;
//! - each record that is read of an activation was written in an earlier stage, and has not been overwritten since,
//!   whichever phases are skipped;
//! - the commands of a stage do not write records that another of them reads or writes;
//! - the segments that a phase takes of each stream are exactly the bands that its products take, in that order;
//! - a product of experts has a record for every band of every expert, and for every group and choice that a step can have;
//! - all chips run the same steps, and so meet at every exchange, which fills all of its result from shares that are there;
//! - lane programs name only registers, operands and targets that exist, and use each operand as its command says.
//!
//! Addresses that a lane program computes are checked by the host device as it runs. Machine code is not examined.

mod commands;
mod exchange;
mod experts;
mod flow;
mod limits;
mod memory;
mod product;
mod program;
mod shapes;
mod streams;

use crate::{Access, Error, Extent, Manifest, Mode, Plan, Sections, Word};

/// A hostile plan could otherwise fill memory with them.
const MAX_VIOLATIONS: usize = 10_000;

/// Everything that is wrong with a plan.
#[derive(Debug, thiserror::Error)]
pub enum Violations {
    #[error(transparent)]
    File(#[from] Error),
    #[error("the plan is not safe to run; compile it again:\n  {}", summary(.0))]
    Rules(Vec<String>),
}

fn summary(violations: &[String]) -> String {
    const SHOWN: usize = 40;
    let mut lines = violations[..violations.len().min(SHOWN)].to_vec();
    if violations.len() > SHOWN {
        let at_least = if violations.len() >= MAX_VIOLATIONS { "at least " } else { "" };
        lines.push(format!("and {at_least}{} more", violations.len() - SHOWN));
    }
    lines.join("\n  ")
}

/// A plan that devices accept.
pub struct CheckedPlan(Plan);

impl std::ops::Deref for CheckedPlan {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.0
    }
}

pub fn check(plan: Plan) -> Result<CheckedPlan, Violations> {
    violations(&plan.sections, plan.data().map(|data| data.len() as u64))?;
    plan.verify_data()?;
    Ok(CheckedPlan(plan))
}

/// Applies the rules without reading the constants, of which there are `data_bytes` if the plan has them.
pub fn violations(sections: &Sections, data_bytes: Option<u64>) -> Result<(), Violations> {
    let manifest = &sections.manifest;
    type Rules<'a> = &'a dyn Fn(&Manifest, &mut Vec<String>);
    // Each group of rules relies on those before it.
    let groups: [Rules; 7] = [
        &limits::check,
        &|manifest, found| shapes::check(manifest, data_bytes, found),
        &|manifest, found| memory::placement(manifest, sections.code.len(), found),
        &commands::check,
        &exchange::lockstep,
        &streams::check,
        &flow::check,
    ];
    let mut found = Vec::new();
    for group in groups {
        group(manifest, &mut found);
        if !found.is_empty() {
            return Err(Violations::Rules(found));
        }
    }
    Ok(())
}

/// Whether a word is one that all cores can look at.
fn is_shared(manifest: &Manifest, word: Word) -> bool {
    manifest.buffers.get(word.buffer.0 as usize).is_some_and(|buffer| {
        buffer.home == crate::Home::Everywhere && word.offset.is_multiple_of(4) && word.offset < buffer.record_bytes
    })
}

/// Whether an access has this mode, records of this size, and all those that are `wanted`.
fn touches(manifest: &Manifest, access: &Access, mode: Mode, record_bytes: usize, wanted: Extent) -> bool {
    let has_records = manifest.buffer(access.buffer).record_bytes as usize == record_bytes;
    access.mode == mode && has_records && flow::covers(&mut [access.extent], wanted)
}

/// Records a violation unless the condition holds.
macro_rules! require {
    ($found:expr, $condition:expr, $($message:tt)+) => {
        if !$condition && $found.len() < $crate::check::MAX_VIOLATIONS {
            $found.push(format!($($message)+));
        }
    };
}
use require;
