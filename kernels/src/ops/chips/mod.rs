//! The kernels of a plan for several chips; [`vttc_plan::exchange`] has its terms.

mod courier;
mod first;
mod gathering;
mod own_share;

pub use self::first::{HandOver, OnFirstChip};
pub use self::gathering::AllGather;
pub use self::own_share::OwnShare;
use crate::{Name, Operand, Records, Route, RowSet, Rows};

/// A constant whose first word is the chip's place in the ring.
pub const CHIP: Name = Name("chip");

fn chip_operand() -> Operand {
    CHIP.read(Records::list(64, 1)).by(Route::Local)
}

/// `width` f32 values for each row of a set, or for each of its choices in a trace of so many rows.
fn planes(set: RowSet, [rows, choices]: [u32; 2], width: usize) -> Records {
    Records { rows: if choices == 1 { Rows::Of(set) } else { Rows::Fixed(rows * choices) }, ..Records::vector(width) }
}
