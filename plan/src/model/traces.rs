//! What a step runs, and on which of its rows.

use std::mem::offset_of;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{BufferId, Command, Word};
use crate::mailbox::{Row, Step};

/// The program of a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub name: String,
    /// The most rows that its step has.
    pub rows: u32,
    pub phases: Vec<Phase>,
    /// Where the weight ring starts while it runs.
    pub ring: u32,
}

impl Trace {
    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        self.phases.iter().flat_map(|phase| &phase.commands)
    }
}

/// Commands that run, or are skipped, together. The last has a barrier.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    /// It is skipped if this set is empty when its turn comes.
    pub needs: Option<RowSetId>,
    /// The segments of every core's stream that its products take.
    pub segments: Range<u32>,
    pub commands: Vec<Command>,
}

impl Phase {
    pub fn stages(&self) -> impl Iterator<Item = &[Command]> {
        self.commands.split_inclusive(|command| command.barrier)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RowSetId(pub u32);

impl RowSetId {
    /// The places of the [`RowSet::of_the_step`].
    pub const ALL: RowSetId = RowSetId(0);
    pub const SAMPLED: RowSetId = RowSetId(1);
}

/// Some of a step's rows. Which ones is data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowSet {
    pub name: String,
    /// The most that it holds, in any trace.
    pub most: u32,
    pub count: Word,
    /// Without a list, the set is the step's first rows.
    pub members: Option<Members>,
}

/// The index of a set's nth row is the word at `offset + n * stride`, in the record that has the set's count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    pub offset: u32,
    pub stride: u32,
}

impl RowSet {
    /// The sets that the scheduler puts in the `step` buffer: all rows, and those that want logits.
    pub fn of_the_step(step: BufferId, most_rows: u32, most_samples: u32) -> Vec<RowSet> {
        let word = |offset: usize| Word { buffer: step, offset: offset as u32 };
        let offset = (Row::offset(0) + offset_of!(Row, sampled_row)) as u32;
        vec![
            RowSet { name: "row".into(), most: most_rows, count: word(offset_of!(Step, rows)), members: None },
            RowSet {
                name: "sample".into(),
                most: most_rows.min(most_samples),
                count: word(offset_of!(Step, samples)),
                members: Some(Members { offset, stride: size_of::<Row>() as u32 }),
            },
        ]
    }

    /// Its rows, given the record that holds its count. `None` if the record makes no sense.
    pub fn rows(&self, record: &[u8]) -> Option<Vec<u32>> {
        let word = |offset: usize| Some(u32::from_le_bytes(*record.get(offset..)?.first_chunk()?));
        let count = word(self.count.offset as usize).filter(|&count| count <= self.most)?;
        let member = |n: u32| match self.members {
            Some(Members { offset, stride }) => word(offset as usize + n as usize * stride as usize),
            None => Some(n),
        };
        (0..count).map(member).collect()
    }
}
