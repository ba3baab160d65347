//! Makes the table of a step's groups. In a narrow trace one item does it all. In a wide one the choices come [`SORTED`] in
//! lots: the first item lists the groups, and each of the others merges the members of some experts.

use std::mem::offset_of;

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::activations::OCTET;
use vttc_plan::experts::{BUNCH_GROUPS, Group, Mixture};

use super::sort::{self, AT_ONCE, LOT_ROWS, SORTED, Sorter};
use super::{GROUPS, Layer, ROUTES};
use crate::builder::{Builder, IntoScalar, Scalar};
use crate::{Items, Kernel, Operand, PromptStep};

/// With more, each would spend longer on reading the lots than on merging.
const MOST_MERGERS: u32 = 32;
/// Of the first item in a wide trace, with the sorting before it (fitted to the emulator).
const CLOCKS_PER_EXPERT: f64 = 250.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grouping(pub Layer);

impl Kernel for Grouping {
    fn name(&self) -> String {
        "grouping".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let mixture = self.0.mixture;
        let source =
            if mixture.has_bunches() { SORTED.read(sort::lots(mixture)) } else { ROUTES.read(self.0.routes()) };
        vec![Operand::step(), GROUPS.written(self.0.table()), source]
    }

    fn items(&self) -> Items {
        Items::per_step(1 + if self.0.mixture.has_bunches() { self.mergers() as usize } else { 0 })
    }

    fn prompt_clocks(&self, _: PromptStep) -> f64 {
        CLOCKS_PER_EXPERT * f64::from(self.0.mixture.experts)
    }

    fn define(&self, b: &Builder) {
        let (mixture, rows) = (self.0.mixture, b.row_count(self.0.row_set));
        let table_at = b.scratch(mixture.table_bytes() as usize);
        b.await_inputs();
        if mixture.has_bunches() {
            let lots = Lots::read(b, mixture, rows);
            b.when(b.item().equals(0u32), || self.list_groups_of_lots(b, &lots, table_at));
            b.when(b.item().differs(0u32), || self.merge(b, &lots, table_at));
        } else {
            let (sorter, members_at) =
                (Sorter::count(b, mixture, 0u32.scalar(b), rows), table_at + mixture.members_offset());
            self.list_groups(b, table_at, &|expert, members| sorter.reserve(expert, members * 4u32 + members_at));
            sorter.place();
            write(b, table_at, [0, mixture.table_bytes()].map(|offset| offset.scalar(b)));
        }
        b.wait();
    }
}

/// Writes the table from one offset up to another.
fn write<'b>(b: &'b Builder, table_at: u32, [start, end]: [Scalar<'b>; 2]) {
    let offset = b.variable(start);
    b.when(offset.less(end), || {
        b.repeat(|| {
            let stop = ((offset | (MAX_BYTES - 1)) + 1u32).min(end);
            b.write(GROUPS, 0u32, offset, stop - offset, offset + table_at);
            offset.set(stop);
            offset.less(end)
        })
    });
}

/// The step's lots, in scratch memory.
struct Lots<'b> {
    b: &'b Builder,
    at: u32,
    bytes: u32,
    count: Scalar<'b>,
}

impl<'b> Lots<'b> {
    fn read(b: &'b Builder, mixture: Mixture, rows: Scalar<'b>) -> Lots<'b> {
        let (bytes, count) = (sort::lot_bytes(mixture), rows.div_ceil(LOT_ROWS));
        let at = b.scratch((bytes * mixture.rows.div_ceil(LOT_ROWS)) as usize);
        b.each(count, |lot| b.read(SORTED, lot, 0u32, bytes, lot * bytes + at));
        b.wait();
        Lots { b, at, bytes, count }
    }

    /// Gives `body` each lot's address plus `offset`. There is at least one.
    fn each(&self, offset: Scalar<'b>, body: impl FnOnce(Scalar<'b>)) {
        let at = self.b.variable(offset + self.at);
        let end = self.count * self.bytes + at;
        self.b.repeat(|| {
            body(at);
            at.increase(self.bytes);
            at.less(end)
        });
    }

    /// For N experts from this one on, four times the choices of all experts before.
    fn starts<const N: usize>(&self, expert: Scalar<'b>) -> [Scalar<'b>; N] {
        let sums = [(); N].map(|()| self.b.variable(0u32));
        self.each(expert * 4u32, |at| {
            let own: [Scalar; N] = std::array::from_fn(|nth| self.b.load(at + 4 * nth));
            sums.into_iter().zip(own).for_each(|(sum, own)| sum.increase(own));
        });
        sums
    }
}

impl Grouping {
    fn mergers(&self) -> u32 {
        self.0.mixture.experts.min(MOST_MERGERS)
    }

    fn merge<'b>(&self, b: &'b Builder, lots: &Lots<'b>, table_at: u32) {
        let mixture = self.0.mixture;
        let [first, end] = [b.item() - 1u32, b.item()].map(|merger| merger * mixture.experts / self.mergers());
        let start = lots.starts::<1>(first)[0] + mixture.members_offset();
        let to = b.variable(start + table_at);
        b.each(end - first, |nth| {
            let entry = (first + nth) * 4u32;
            lots.each(entry, |at| {
                let choices_at = at - entry + sort::choices_offset(mixture);
                let [from, stop] = [b.load(at), b.load(at + 4u32)].map(|offset| offset + choices_at);
                b.when(from.less(stop), || {
                    b.repeat(|| {
                        b.store(to, b.load(from));
                        [from, to].into_iter().for_each(|address| address.increase(4u32));
                        from.less(stop)
                    })
                });
            });
        });
        write(b, table_at, [start, to - table_at]);
    }

    fn list_groups_of_lots<'b>(&self, b: &'b Builder, lots: &Lots<'b>, table_at: u32) {
        let mixture = self.0.mixture;
        let starts_at = b.scratch(sort::choices_offset(mixture) as usize);
        b.each((mixture.experts + 1).div_ceil(AT_ONCE as u32), |nth| {
            let (starts, to) = (lots.starts::<AT_ONCE>(nth * AT_ONCE), nth * (4 * AT_ONCE) + starts_at);
            starts.into_iter().enumerate().for_each(|(index, start)| b.store(to + 4 * index, start));
        });
        self.list_groups(b, table_at, &|expert, members| b.load(expert * 4u32 + (starts_at + 4)) / 4u32 - members);
        write(b, table_at, [0, mixture.members_offset()].map(|offset| offset.scalar(b)));
    }

    /// `choices_of` takes an expert, and how many choices those before it have.
    fn list_groups<'b>(
        &self,
        b: &'b Builder,
        table_at: u32,
        choices_of: &dyn Fn(Scalar<'b>, Scalar<'b>) -> Scalar<'b>,
    ) {
        let (mixture, most) = (self.0.mixture, self.0.mixture.group_size);
        let [groups, octets, bunches, members] = [(); 4].map(|()| b.variable(0u32));
        let entry = || groups * size_of::<Group>() + (table_at + Mixture::GROUPS);
        let start_bunch = || b.store(bunches * 4u32 + (table_at + mixture.bunches_offset()), groups);
        b.each(mixture.experts, |expert| {
            let left = choices_of(expert, members);
            b.when(left.at_least(1u32), || {
                let first_group = b.variable(groups);
                b.repeat(|| {
                    let (size, entry) = (b.variable(left), entry());
                    // A group of one octet takes almost as long as one of three, so an expert's are made alike.
                    b.when(left.at_least(most + 1), || {
                        let parts = left.div_ceil(most);
                        size.set(left.div_ceil(OCTET).div_ceil(parts) * OCTET);
                    });
                    if mixture.has_bunches() {
                        b.when(((groups - first_group) % BUNCH_GROUPS).equals(0u32), || {
                            start_bunch();
                            bunches.increase(1u32);
                        });
                    }
                    b.store(entry + offset_of!(Group, expert), expert);
                    b.store(entry + offset_of!(Group, first), members);
                    b.store(entry + offset_of!(Group, size), size);
                    b.store(entry + offset_of!(Group, octets), octets);
                    let list = octets * 4u32 + (table_at + mixture.octets_offset());
                    b.store(list, groups);
                    (1..most / OCTET)
                        .for_each(|nth| b.when(size.at_least(nth * OCTET + 1), || b.store(list + 4 * nth, groups)));
                    octets.increase(size.div_ceil(OCTET));
                    groups.increase(1u32);
                    members.increase(size);
                    left.set(left - size);
                    left.at_least(1u32)
                });
            });
        });
        b.store(entry() + offset_of!(Group, octets), octets);
        if mixture.has_bunches() {
            start_bunch();
        }
        b.store(table_at + Mixture::GROUP_COUNT, groups);
        b.store(table_at + Mixture::OCTET_COUNT, octets);
        b.store(table_at + Mixture::BUNCH_COUNT, bunches);
    }
}
