//! Commands, and the records that they touch.

use serde::{Deserialize, Serialize};

use super::{BufferId, RowSetId};
use crate::activations::Activations;
use crate::patches::Patches;

/// One op, as independent items that are dealt out to the cores in turn. Those of a product go where its weights are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub name: String,
    pub work: Work,
    pub operands: Vec<Access>,
    pub items: u32,
    /// There are `items` for each row of this set, or else for the whole step.
    pub per_row: Option<RowSetId>,
    pub first_core: u32,
    /// Where the scratch memory of its code ends. Activations that are alive at other times may lie below that.
    pub scratch_end: u32,
    /// Whether all cores finish before any goes on. The commands between two barriers are a *stage*.
    pub barrier: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub buffer: BufferId,
    pub mode: Mode,
    pub extent: Extent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    Read,
    Write,
    /// Reads, then writes.
    Update,
}

impl Access {
    pub fn reads(&self) -> bool {
        self.mode != Mode::Write
    }

    pub fn writes(&self) -> bool {
        self.mode != Mode::Read
    }
}

/// The records that a command may touch. The buffer is taken as rows of `stride` records, and in each of its first
/// `rows` rows these are the `count` records from `first` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub rows: u32,
    pub stride: u32,
    pub first: u32,
    pub count: u32,
}

impl Extent {
    /// A buffer's first records.
    pub fn leading(records: u32) -> Extent {
        Extent { rows: 1, stride: records, first: 0, count: records }
    }

    /// The records up to the end of its last row.
    #[inline(always)]
    pub fn span(self) -> u64 {
        u64::from(self.rows) * u64::from(self.stride)
    }

    #[inline(always)]
    pub fn has_gaps(self) -> bool {
        self.count != self.stride
    }

    #[inline(always)]
    pub fn contains(self, record: u32) -> bool {
        u64::from(record) < self.span()
            && (!self.has_gaps() || (record % self.stride).wrapping_sub(self.first) < self.count)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    /// Runs this one of the plan's lane programs for each item.
    Lanes(u32),
    /// An item is a band of weights. It has [`ProductOperands`].
    Product(Product),
    WideProduct(WideProduct),
    ExpertProduct(crate::experts::ExpertProduct),
    Exchange(crate::exchange::Exchange),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Product {
    /// The id of a [`crate::tile::Format`].
    pub format: u32,
    pub columns: u32,
    /// 1, 8, 16 or 32, or for a wide product whole panels.
    pub tokens: u32,
    /// 1 for 8-bit activations, 2 for 15-bit ones.
    pub digits: u32,
    /// A tile's scaled sums are added up in 1, 2 or 4 equal *legs*. Two or four are each exact, and their sum is rounded once.
    pub legs: u32,
    /// The rows that it serves.
    pub rows: RowSetId,
    pub addend: Addend,
    /// The records in a row of the result and of the addend.
    pub row_records: u32,
    /// An item is then one tile, and the weights have a record for each. What tile t adds to band n of the b bands
    /// goes to band `t * b + n` of the result.
    pub by_tile: bool,
}

/// A product with activations that come in panels. It reads its weights by their addresses, and not through the rings.
/// An item is a core. Its last operand has a record for each core, in which that core keeps its totals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WideProduct {
    /// Here `by_tile` says only that the weights have a record for each tile.
    pub product: Product,
    /// The bands of the result that it fills.
    pub first_band: u32,
    pub bands: u32,
    /// The bands of the weights that come before those that it takes.
    pub skipped_bands: u32,
    /// If there are these, it writes no plane: the totals are its result, and its last operand.
    pub patches: Option<Patches>,
}

impl Work {
    /// The product of one matrix, wide or not.
    pub fn product(&self) -> Option<Product> {
        match *self {
            Work::Product(product) | Work::WideProduct(WideProduct { product, .. }) => Some(product),
            _ => None,
        }
    }
}

impl Product {
    pub fn activations(&self) -> Activations {
        Activations { tokens: self.tokens, digits: self.digits }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Addend {
    None,
    Plane,
    /// The same row for every token.
    Vector,
}

/// A product's operands, in their order. Further ones may follow, for the words that steer it.
#[derive(Clone, Copy)]
pub struct ProductOperands<'a> {
    pub step: &'a Access,
    pub weights: &'a Access,
    pub x: &'a Access,
    pub result: &'a Access,
    pub addend: Option<&'a Access>,
}

impl Product {
    /// `None` if there are too few.
    pub fn operands<'a>(&self, operands: &'a [Access]) -> Option<ProductOperands<'a>> {
        let [step, weights, x, result, rest @ ..] = operands else { return None };
        let addend = if self.addend == Addend::None { None } else { Some(rest.first()?) };
        Some(ProductOperands { step, weights, x, result, addend })
    }
}
