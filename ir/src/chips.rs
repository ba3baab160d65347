//! The ops of a graph that is one chip's part of a model, and the cuts by which the chips share a value.
//!
//! Every chip runs the same graph, on weights of its own. These ops only copy, so they have no reference and no bound.

use std::fmt::{Display, Formatter};
use std::ops::Range;

use crate::Encoding;

/// Each variant's comment starts with its operands.
#[derive(Clone, Debug, PartialEq)]
pub enum ChipOp {
    /// (): the chip's share of the tensor that the node names, in that share's shape. A vector is cut by its values, and any
    /// other tensor by its rows.
    Weight { encoding: Encoding, rows: usize, columns: usize, cut: Cut },
    /// (share): the whole, on every chip.
    AllGather(Cut),
    /// (whole): the chip's share of it.
    OwnShare(Cut),
    /// (token, share of a table): the token's row, from the chip that holds it.
    LookUp(Cut),
}

/// How `width` values or rows are cut into equal *shares*, one for each chip. The parts lie side by side, in the whole
/// and in a share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cut {
    pub width: usize,
    pub parts: Vec<Part>,
}

/// Some runs of `stride` values. Of each run, every chip takes the next `length`. What lies past the end of the run or of
/// the whole is padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    pub runs: usize,
    pub stride: usize,
    pub length: usize,
    /// So many neighbouring chips take the same values.
    pub copies: usize,
}

/// No model comes near these, and a sum of products of such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 28;
const MAX_PARTS: usize = 8;

impl ChipOp {
    pub fn mnemonic(&self) -> &'static str {
        match self {
            ChipOp::Weight { .. } => "weight_share",
            ChipOp::AllGather(_) => "all_gather",
            ChipOp::OwnShare(_) => "own_share",
            ChipOp::LookUp(_) => "look_up",
        }
    }

    pub fn cut(&self) -> &Cut {
        let (ChipOp::Weight { cut, .. } | ChipOp::AllGather(cut) | ChipOp::OwnShare(cut) | ChipOp::LookUp(cut)) = self;
        cut
    }
}

impl Cut {
    /// The cut of a whole that is just these parts.
    pub fn of(parts: impl IntoIterator<Item = Part>) -> Cut {
        let parts = Vec::from_iter(parts);
        Cut { width: parts.iter().map(|part| part.runs * part.stride).sum(), parts }
    }

    /// The width of a share, with its padding.
    pub fn share(&self) -> usize {
        self.parts.iter().map(|part| part.runs * part.length).sum()
    }

    /// Whether each value is on one of so many chips.
    pub fn suits(&self, chips: usize) -> bool {
        self.parts.iter().all(|part| chips / part.copies * part.length >= part.stride)
    }

    /// Each part, with its start in a share and in the whole.
    pub fn placed_parts(&self) -> impl Iterator<Item = (Part, [usize; 2])> + '_ {
        self.parts.iter().scan([0, 0], |starts, &part| {
            let next = [starts[0] + part.runs * part.length, starts[1] + part.runs * part.stride];
            Some((part, std::mem::replace(starts, next)))
        })
    }

    /// Which value of the whole a chip has at this index, unless that is padding.
    pub fn source(&self, chip: usize, index: usize) -> Option<usize> {
        let (part, [start, whole_start]) = self.placed_parts().take_while(|(_, starts)| starts[0] <= index).last()?;
        let (run, within) = ((index - start) / part.length, (index - start) % part.length);
        let offset = chip / part.copies * part.length + within;
        Some(whole_start + run * part.stride + offset).filter(|&at| offset < part.stride && at < self.width)
    }

    /// The first chip that has a value of the whole, and the indices in its share from that value to the end of its run.
    pub fn holder(&self, value: usize) -> (usize, Range<usize>) {
        let parts = self.placed_parts().take_while(|(_, starts)| starts[1] <= value);
        let (part, [start, whole_start]) = parts.last().expect("a cut has a part");
        let (run, offset) = ((value - whole_start) / part.stride, (value - whole_start) % part.stride);
        let (first, within) = (start + run * part.length + offset % part.length, offset % part.length);
        let count = (part.length - within).min(part.stride - offset);
        (offset / part.length * part.copies, first..first + count)
    }

    /// Puts the chips' shares together.
    pub fn join<T: Copy>(&self, shares: &[Vec<T>]) -> Vec<T> {
        let value = |value: usize| {
            let (chip, indices) = self.holder(value);
            shares[chip][indices.start]
        };
        (0..self.width).map(value).collect()
    }
}

/// `6144@3x2048/1024/1`: the width, then each part's runs, stride, length and copies.
impl Display for Cut {
    fn fmt(&self, f: &mut Formatter<'_>) -> std::fmt::Result {
        let part = |Part { runs, stride, length, copies }: &Part| format!("{runs}x{stride}/{length}/{copies}");
        write!(f, "{}@{}", self.width, self.parts.iter().map(part).collect::<Vec<_>>().join("+"))
    }
}

impl std::str::FromStr for Cut {
    type Err = ();

    fn from_str(text: &str) -> Result<Cut, ()> {
        let size = |text: &str| text.parse().ok().filter(|size| (1..=MAX_SIZE).contains(size)).ok_or(());
        let part = |text: &str| match text.split(['x', '/']).map(size).collect::<Result<Vec<usize>, ()>>()?[..] {
            [runs, stride, length, copies] => Ok(Part { runs, stride, length, copies }),
            _ => Err(()),
        };
        let (width, parts) = text.split_once('@').ok_or(())?;
        let parts: Vec<Part> = parts.split('+').map(part).collect::<Result<_, ()>>()?;
        let (width, whole) = (size(width)?, (parts.len() <= MAX_PARTS).then(|| Cut::of(parts)).ok_or(())?);
        (width <= whole.width && whole.share() <= MAX_SIZE).then_some(Cut { width, ..whole }).ok_or(())
    }
}
