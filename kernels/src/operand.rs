//! How a kernel declares an operand: its name, the records that it touches, and what it does with them.

use std::mem::offset_of;
use std::ops::Range;

pub use vttc_plan::Mode;
use vttc_plan::RowSetId;
use vttc_plan::mailbox::Step;
use vttc_plan::tile::{PLANE_RECORD_BYTES, TILE_COLUMNS};

use crate::layout::Layout;

/// Programs and the scheduler refer to an operand by this, never by its position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name(pub &'static str);

/// What the scheduler has broadcast about the running step. It is every kernel's first operand.
pub const STEP: Name = Name("step");
/// Where a kernel puts what it computes.
pub const RESULT: Name = Name("result");
/// The values that it works on.
pub const X: Name = Name("x");

/// Some of a step's rows. Which ones is known only when the step runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowSet {
    All,
    /// Those that want logits: the last of a slot, and its drafts.
    Sampled,
}

impl RowSet {
    /// Its place among a plan's sets.
    pub fn id(self) -> RowSetId {
        match self {
            RowSet::All => RowSetId::ALL,
            RowSet::Sampled => RowSetId::SAMPLED,
        }
    }

    /// Where the step's record says how many rows the set has.
    pub fn count_offset(self) -> usize {
        match self {
            RowSet::All => offset_of!(Step, rows),
            RowSet::Sampled => offset_of!(Step, samples),
        }
    }
}

/// What a buffer has a row of records for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    Fixed(u32),
    Of(RowSet),
    /// Each position of the context.
    Positions,
    /// Each page of the KV cache.
    Pages,
    /// Each version of the state.
    Versions,
}

/// A buffer as a kernel sees it: rows of equally many records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Records {
    /// Of each record. `None` for a single record of words, whose length is the scheduler's to choose.
    pub bytes: Option<u32>,
    pub rows: Rows,
    pub per_row: u32,
    /// The records of each row that the kernel may touch.
    pub touched: Range<u32>,
}

impl Records {
    pub(crate) const WORDS: Records = Records { bytes: None, rows: Rows::Fixed(1), per_row: 1, touched: 0..1 };

    pub(crate) fn new(bytes: usize, rows: Rows, per_row: usize) -> Records {
        // A size that saturates is refused later, since it fits no card.
        let [bytes, per_row] = [bytes, per_row].map(|size| u32::try_from(size).unwrap_or(u32::MAX));
        Records { bytes: Some(bytes), rows, per_row, touched: 0..per_row }
    }

    /// `count` records that are not in rows.
    pub(crate) fn list(bytes: usize, count: usize) -> Records {
        Records::new(bytes, Rows::Fixed(1), count)
    }

    /// `width` f32 values for each row of a set.
    pub(crate) fn plane(rows: RowSet, width: usize) -> Records {
        Records { rows: Rows::Of(rows), ..Records::vector(width) }
    }

    /// `width` f32 values that all rows share.
    pub(crate) fn vector(width: usize) -> Records {
        Records::list(PLANE_RECORD_BYTES as usize, width.div_ceil(TILE_COLUMNS))
    }

    pub(crate) fn matrix(layout: &Layout) -> Records {
        Records::list(layout.record_bytes(), layout.records())
    }

    /// Of a plane, only the records that hold these columns.
    pub(crate) fn columns(self, columns: Range<usize>) -> Records {
        Records { touched: (columns.start / TILE_COLUMNS) as u32..columns.end.div_ceil(TILE_COLUMNS) as u32, ..self }
    }
}

/// How the records get to the core that uses them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The program copies them over the NoC, from wherever they are.
    Noc,
    /// The same, but reads from cores go on NoC 0, where they do not hold up the reader's multicasts.
    Aside,
    /// They must be in the core's own L1.
    Local,
    /// They come through the core's weight ring, one for each item.
    Ring,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operand {
    pub name: Name,
    pub mode: Mode,
    pub records: Records,
    pub route: Route,
    /// A step touches only a few of the records, and its data says which.
    pub is_looked_up: bool,
    /// The result may be put in the same buffer.
    pub may_be_overwritten: bool,
}

impl Name {
    fn used(self, mode: Mode, records: Records) -> Operand {
        Operand { name: self, mode, records, route: Route::Noc, is_looked_up: false, may_be_overwritten: false }
    }

    pub(crate) fn read(self, records: Records) -> Operand {
        self.used(Mode::Read, records)
    }

    pub(crate) fn written(self, records: Records) -> Operand {
        self.used(Mode::Write, records)
    }

    pub(crate) fn updated(self, records: Records) -> Operand {
        self.used(Mode::Update, records)
    }
}

impl Operand {
    pub(crate) fn step() -> Operand {
        STEP.read(Records::WORDS).by(Route::Local)
    }

    pub(crate) fn by(self, route: Route) -> Operand {
        Operand { route, ..self }
    }

    pub(crate) fn looked_up(self) -> Operand {
        Operand { is_looked_up: true, ..self }
    }

    pub fn reads(&self) -> bool {
        self.mode != Mode::Write
    }

    pub fn writes(&self) -> bool {
        self.mode != Mode::Read
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(self.0)
    }
}
