//! What the chips of a plan send each other.
//!
//! All chips run the same commands at the same addresses, each on its own share of the weights. An *exchange* is a command
//! that all take part in: each brings a share of some values, and each gets the whole. The plan does not say how the bytes
//! travel. The loader chooses that, and tells the cores through [`crate::abi::courier`].

use serde::{Deserialize, Serialize};

use crate::RowSetId;
use crate::activations::PANEL;
use crate::tile::TILE_COLUMNS;

/// The numbers of chips that a plan can have.
pub const CHIP_COUNTS: [u32; 3] = [1, 2, 4];

/// A message lies in a *box*. That ends with a line that starts with its serial number, the *flag*, and the bytes come just before.
pub const BOX_BYTES: u32 = 32 << 10;
pub const FLAG_BYTES: u32 = 64;
pub const MESSAGE_BYTES: u32 = BOX_BYTES - FLAG_BYTES;

/// A *courier* is a core that carries messages. So many of them take turns on a link, and they use at most so many links.
pub const CREW: u32 = 3;
pub const MAX_LINKS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Exchange {
    /// Chip 0 hands its first two operands, the step and the list of copies, to the others. The one item is the leader's.
    Step,
    /// Its operands are the step, the result and x. An item is a core.
    Rows(Gathering),
}

/// Each chip's row of x has `share` values. They are runs of `run` values, and the whole has one run of each chip in turn, up to
/// `width`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gathering {
    pub rows: RowSetId,
    pub form: Form,
    pub share: u32,
    pub run: u32,
    pub width: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Form {
    /// f32 values, in so many rows of records for each row of the step.
    Planes { choices: u32 },
    /// Quantised activations, with room for so many panels. Runs are whole records.
    Panels(u32),
    /// Each chip has looked a whole row up in its share of a table, whose rows go to the chips in runs of `run`. The result is
    /// that of the chip that holds the row's token.
    LookedUp,
}

impl Gathering {
    pub const RESULT: usize = 1;
    pub const X: usize = 2;

    /// The records in a row of x, and in one of the result.
    pub fn blocks(&self) -> [u32; 2] {
        [self.share, self.width].map(|values| values.div_ceil(TILE_COLUMNS as u32))
    }

    /// The rows of records that so many rows of the step fill. A panel counts as one.
    pub fn record_rows(&self, rows: u32) -> u32 {
        match self.form {
            Form::Planes { choices } => rows.saturating_mul(choices),
            Form::Panels(_) => rows.div_ceil(PANEL),
            Form::LookedUp => rows,
        }
    }

    /// The record that has a block of one of those rows, where a row has so many blocks.
    pub fn record(&self, row: u32, block: u32, blocks: u32) -> u32 {
        if let Form::Panels(panels) = self.form { block * panels + row } else { row * blocks + block }
    }

    /// The column of the whole that a chip has at this index. It is padding if it is not below the width.
    pub fn column(&self, [chip, chips]: [u32; 2], index: u32) -> u32 {
        (index / self.run * chips + chip) * self.run + index % self.run
    }
}
