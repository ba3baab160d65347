//! Reads a step's groups, as [`Mixture::groups`] does.

use std::mem::offset_of;

use vttc_plan::activations::OCTET;
use vttc_plan::experts::{BUNCH_GROUPS, Group, Mixture};

use super::GROUPS;
use crate::builder::{Builder, IntoScalar, Scalar};

#[derive(Clone, Copy)]
pub struct Steering<'b> {
    b: &'b Builder,
    mixture: Mixture,
    /// Where the route is, if there is no table.
    route_at: u32,
}

/// Some consecutive members, or groups.
#[derive(Clone, Copy)]
pub struct Members<'b> {
    pub first: Scalar<'b>,
    pub count: Scalar<'b>,
}

fn at_most<'b>(word: Scalar<'b>, most: impl IntoScalar<'b>) -> Scalar<'b> {
    (word & i32::MAX).min(most)
}

impl<'b> Steering<'b> {
    /// Without a table, it reads the route and waits for it.
    pub fn new(b: &'b Builder, mixture: Mixture) -> Steering<'b> {
        let route_at = b.scratch(mixture.route_bytes() as usize);
        if !mixture.has_table() {
            b.read(GROUPS, 0u32, 0u32, mixture.route_bytes(), route_at);
            b.wait();
        }
        Steering { b, mixture, route_at }
    }

    /// `chosen` if there is no table.
    fn count(self, offset: u32, most: u32) -> Scalar<'b> {
        let Steering { b, mixture, .. } = self;
        if mixture.has_table() { at_most(b.peek(GROUPS, offset), most) } else { mixture.chosen.scalar(b) }
    }

    pub fn group_count(self) -> Scalar<'b> {
        self.count(Mixture::GROUP_COUNT, self.mixture.most_groups())
    }

    pub fn octet_count(self) -> Scalar<'b> {
        self.count(Mixture::OCTET_COUNT, self.mixture.most_octets())
    }

    pub fn bunch_count(self) -> Scalar<'b> {
        self.count(Mixture::BUNCH_COUNT, self.mixture.most_bunches())
    }

    /// It may be asked of the bunch after the last, too.
    pub fn groups_before(self, bunch: Scalar<'b>) -> Scalar<'b> {
        at_most(self.b.peek(GROUPS, bunch * 4u32 + self.mixture.bunches_offset()), self.mixture.most_groups())
    }

    /// Its groups.
    pub fn bunch(self, bunch: Scalar<'b>) -> Members<'b> {
        let first = self.groups_before(bunch).min(self.mixture.most_groups() - 1);
        let end = self.groups_before(bunch + 1u32).max(first + 1u32);
        Members { first, count: (end - first).min(BUNCH_GROUPS) }
    }

    fn field(self, group: Scalar<'b>, offset: usize) -> Scalar<'b> {
        self.b.peek(GROUPS, group * size_of::<Group>() + (Mixture::GROUPS + offset as u32))
    }

    pub fn expert(self, group: Scalar<'b>) -> Scalar<'b> {
        let word = match self.mixture.has_table() {
            true => self.field(group, offset_of!(Group, expert)),
            false => self.b.load(group * 4u32 + self.route_at),
        };
        at_most(word, self.mixture.experts - 1)
    }

    /// It may be asked of the group after the last, too.
    pub fn octets_before(self, group: Scalar<'b>) -> Scalar<'b> {
        if self.mixture.has_table() { self.field(group, offset_of!(Group, octets)) } else { group }
    }

    /// Of a group in the table.
    pub fn size(self, group: Scalar<'b>) -> Scalar<'b> {
        at_most(self.field(group, offset_of!(Group, size)), self.mixture.group_size.min(self.mixture.choices()))
            .max(1u32)
    }

    pub fn members(self, group: Scalar<'b>) -> Members<'b> {
        let Steering { b, mixture, .. } = self;
        if !mixture.has_table() {
            return Members { first: group, count: 1u32.scalar(b) };
        }
        let count = self.size(group);
        let last_first = mixture.choices().scalar(b) - count;
        Members { first: at_most(self.field(group, offset_of!(Group, first)), last_first), count }
    }

    /// For one of all the groups' octets: its group, its index in that, and its members.
    pub fn octet(self, octet: Scalar<'b>) -> ([Scalar<'b>; 2], Members<'b>) {
        let Steering { b, mixture, .. } = self;
        if !mixture.has_table() {
            return ([octet, 0u32.scalar(b)], self.members(octet));
        }
        let group = at_most(b.peek(GROUPS, octet * 4u32 + mixture.octets_offset()), mixture.most_groups() - 1);
        let Members { first, count } = self.members(group);
        let index = at_most(octet - self.octets_before(group), (count - 1u32) / OCTET);
        let skipped = index * OCTET;
        ([group, index], Members { first: first + skipped, count: (count - skipped).min(OCTET) })
    }

    /// The choice at a place among the members.
    pub fn choice(self, place: Scalar<'b>) -> Scalar<'b> {
        let Steering { b, mixture, .. } = self;
        match mixture.has_table() {
            true => at_most(b.peek(GROUPS, place * 4u32 + mixture.members_offset()), mixture.choices() - 1),
            false => place,
        }
    }
}
