//! The records that steer a mixture of experts.
//!
//! Each row of a step makes `chosen` *choices*, and choice j of row r has the number `r * chosen + j`. The experts' f32
//! values have a row of records for each choice. A row's *route* has the index of each choice's expert, and in its second
//! half their f32 weights.
//!
//! A *group* is some choices of one expert, which are multiplied together. Quantised activations have a row of records
//! for each group. In a trace of one row, each choice is a group. In a wide trace, each expert's groups are taken four at a
//! time, as *bunches*, and its last bunch may have fewer. Any trace of several rows makes a *table* of its groups:
//!
//! | Words | Hold |
//! |---|---|
//! | 4 | How many groups there are, how many octets they fill, and how many bunches they make |
//! | 4 for each group, and for one more | A [`Group`] |
//! | 1 for each octet | Its group |
//! | 1 for each bunch, and for one more | Its first group |
//! | 1 for each choice | The *members*: the choices in the order of their groups |

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Product;
use crate::activations::{MAX_TOKENS, OCTET};

pub const MAX_EXPERTS: u32 = 1024;
pub const MAX_CHOSEN: u32 = 32;
pub const BUNCH_GROUPS: u32 = 4;
/// The rows whose routes share a record.
pub const ROUTES_IN_RECORD: u32 = 16;
/// The name of the programs that make routes.
pub const ROUTER: &str = "router";

/// The sizes of a layer of experts in one trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mixture {
    pub experts: u32,
    pub chosen: u32,
    /// The most rows of a step.
    pub rows: u32,
    /// The most choices in a group: 1 if there is one row, and else whole octets.
    pub group_size: u32,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Group {
    pub expert: u32,
    /// Its first place among the members.
    pub first: u32,
    pub size: u32,
    /// Of the groups before it.
    pub octets: u32,
}

impl Mixture {
    /// Offsets in the table.
    pub const GROUP_COUNT: u32 = 0;
    pub const OCTET_COUNT: u32 = 4;
    pub const BUNCH_COUNT: u32 = 8;
    pub const GROUPS: u32 = 16;

    pub fn has_table(self) -> bool {
        self.group_size > 1
    }

    pub fn has_bunches(self) -> bool {
        self.has_table() && self.rows > MAX_TOKENS
    }

    pub fn choices(self) -> u32 {
        self.rows * self.chosen
    }

    /// The most parts of up to `size` that the choices are cut into. Each expert has at most one that is not full.
    fn most_parts(self, size: u32) -> u32 {
        let by_expert = self.experts * self.rows.div_ceil(size);
        self.choices().min((self.choices() + self.experts * (size - 1)) / size).min(by_expert)
    }

    pub fn most_groups(self) -> u32 {
        self.most_parts(self.group_size)
    }

    pub fn most_octets(self) -> u32 {
        self.most_parts(self.group_size.min(OCTET))
    }

    pub fn most_bunches(self) -> u32 {
        self.most_parts(BUNCH_GROUPS * self.group_size)
    }

    /// Where the table has each octet's group.
    pub fn octets_offset(self) -> u32 {
        Self::GROUPS + (self.most_groups() + 1) * size_of::<Group>() as u32
    }

    pub fn bunches_offset(self) -> u32 {
        self.octets_offset() + 4 * self.most_octets()
    }

    pub fn members_offset(self) -> u32 {
        self.bunches_offset() + if self.has_bunches() { 4 * (self.most_bunches() + 1) } else { 0 }
    }

    pub fn table_bytes(self) -> u32 {
        (self.members_offset() + 4 * self.choices()).next_multiple_of(64)
    }

    /// Where a route has its weights.
    pub fn weights_offset(self) -> u32 {
        4 * self.chosen.next_multiple_of(8)
    }

    pub fn route_bytes(self) -> u32 {
        2 * self.weights_offset()
    }

    pub fn routes_record_bytes(self) -> u32 {
        self.route_bytes() * self.rows.min(ROUTES_IN_RECORD)
    }

    /// Of the record that gives a product its groups: the table, or the only route.
    pub fn steering_bytes(self) -> u32 {
        if self.has_table() { self.table_bytes() } else { self.route_bytes() }
    }

    /// Each group's expert and choices, given that record. As on a chip, a word that is too large counts as the largest
    /// that there can be, so nothing leads outside a buffer.
    pub fn groups(self, record: &[u8]) -> Vec<(u32, Vec<u32>)> {
        let word = |offset: u32, most: u32| {
            let bytes = record.get(offset as usize..).and_then(|rest| rest.first_chunk());
            bytes.map_or(0, |bytes| at_most(u32::from_le_bytes(*bytes), most))
        };
        if !self.has_table() {
            return (0..self.chosen).map(|choice| (word(4 * choice, self.experts - 1), vec![choice])).collect();
        }
        let group = |index: u32| {
            let field =
                |offset: usize, most| word(Self::GROUPS + index * size_of::<Group>() as u32 + offset as u32, most);
            let size = field(std::mem::offset_of!(Group, size), self.group_size.min(self.choices())).max(1);
            let first = field(std::mem::offset_of!(Group, first), self.choices() - size);
            let members =
                (first..first + size).map(|place| word(self.members_offset() + 4 * place, self.choices() - 1));
            (field(std::mem::offset_of!(Group, expert), self.experts - 1), members.collect())
        };
        (0..word(Self::GROUP_COUNT, self.most_groups())).map(group).collect()
    }
}

/// A core compares with signs, so it drops the top bit first.
fn at_most(word: u32, most: u32) -> u32 {
    (word & i32::MAX as u32).min(most)
}

/// Multiplies each group by its expert's matrix. An item is a core's share of all the groups' bands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExpertProduct {
    pub mixture: Mixture,
    /// Of one group and one expert. Its addend is a vector with every expert's biases, or none.
    pub product: Product,
    /// Of one expert. Band n of expert e is record `e * bands + n` of the weights.
    pub bands: u32,
    /// It looks at its groups, and starts to read their weights, while the stage before it is still running.
    pub starts_early: bool,
}

impl ExpertProduct {
    /// The positions of its operands, after the step.
    pub const WEIGHTS: usize = 1;
    pub const X: usize = 2;
    pub const RESULT: usize = 3;
    pub const GROUPS: usize = 4;
    pub const BIASES: usize = 5;
}
