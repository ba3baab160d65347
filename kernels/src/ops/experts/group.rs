//! Makes the table of a step's groups, by a counting sort of its choices. It has one item.

use std::mem::offset_of;

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::activations::OCTET;
use vttc_plan::experts::{Group, Mixture, ROUTES_IN_RECORD};

use super::{GROUPS, Layer, ROUTES};
use crate::builder::{Builder, Scalar};
use crate::{Items, Kernel, Operand};

/// A row's experts all differ, so the loads for several can wait for L1 together.
const AT_ONCE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grouping(pub Layer);

impl Kernel for Grouping {
    fn name(&self) -> String {
        "grouping".into()
    }

    fn operands(&self) -> Vec<Operand> {
        vec![Operand::step(), GROUPS.written(self.0.table()), ROUTES.read(self.0.routes())]
    }

    fn items(&self) -> Items {
        Items::per_step(1)
    }

    fn define(&self, b: &Builder) {
        let (mixture, rows) = (self.0.mixture, b.row_count(self.0.row_set));
        let (record_bytes, table_bytes) = (mixture.routes_record_bytes(), mixture.table_bytes());
        let routes_at = b.scratch((record_bytes * mixture.rows.div_ceil(ROUTES_IN_RECORD)) as usize);
        // For each expert: how many choices it has, and later the address of its next member.
        let (tallies_at, table_at) = (b.scratch(4 * mixture.experts as usize), b.scratch(table_bytes as usize));
        b.await_inputs();
        b.each((rows + (ROUTES_IN_RECORD - 1)) / ROUTES_IN_RECORD, |record| {
            b.read(ROUTES, record, 0u32, record_bytes, record * record_bytes + routes_at)
        });
        b.each(mixture.experts, |expert| b.store(expert * 4u32 + tallies_at, 0u32));
        b.wait();

        self.each_choice(b, rows, [routes_at, tallies_at], &|_, count| count + 1u32);
        self.list_groups(b, tallies_at, table_at);
        self.each_choice(b, rows, [routes_at, tallies_at], &|choice, member| {
            b.store(member, choice());
            member + 4u32
        });
        for done in (0..table_bytes).step_by(MAX_BYTES as usize) {
            b.write(GROUPS, 0u32, done, (table_bytes - done).min(MAX_BYTES), table_at + done);
        }
        b.wait();
    }
}

/// Takes a way to get a choice's number, and its expert's tally. It gives the new tally.
type Tally<'f, 'b> = &'f dyn Fn(&dyn Fn() -> Scalar<'b>, Scalar<'b>) -> Scalar<'b>;

impl Grouping {
    fn each_choice<'b>(
        &self,
        b: &'b Builder,
        rows: Scalar<'b>,
        [routes_at, tallies_at]: [u32; 2],
        tally: Tally<'_, 'b>,
    ) {
        let mixture = self.0.mixture;
        b.each(rows, |row| {
            let (route, first) = (row * mixture.route_bytes() + routes_at, row * mixture.chosen);
            for choices in Vec::from_iter(0..mixture.chosen).chunks(AT_ONCE) {
                let experts: Vec<Scalar> = choices.iter().map(|choice| b.load(route + 4 * choice)).collect();
                let addresses: Vec<Scalar> = experts.into_iter().map(|expert| (expert << 2u32) + tallies_at).collect();
                let tallies: Vec<Scalar> = addresses.iter().map(|&address| b.load(address)).collect();
                for ((&choice, address), known) in choices.iter().zip(addresses).zip(tallies) {
                    b.store(address, tally(&|| first + choice, known));
                }
            }
        });
    }

    fn list_groups(&self, b: &Builder, tallies_at: u32, table_at: u32) {
        let mixture = self.0.mixture;
        let [groups, octets, members] = [(); 3].map(|()| b.variable(0u32));
        let entry = || groups * size_of::<Group>() + (table_at + Mixture::GROUPS);
        b.each(mixture.experts, |expert| {
            let tally = expert * 4u32 + tallies_at;
            let left = b.load(tally);
            b.when(left.at_least(1u32), || {
                b.store(tally, members * 4u32 + (table_at + mixture.members_offset()));
                b.repeat(|| {
                    let (size, entry) = (left.min(mixture.group_size), entry());
                    b.store(entry + offset_of!(Group, expert), expert);
                    b.store(entry + offset_of!(Group, first), members);
                    b.store(entry + offset_of!(Group, size), size);
                    b.store(entry + offset_of!(Group, octets), octets);
                    b.each((size + (OCTET - 1)) / OCTET, |_| {
                        b.store(octets * 4u32 + (table_at + mixture.octets_offset()), groups);
                        octets.increase(1u32);
                    });
                    groups.increase(1u32);
                    members.increase(size);
                    left.set(left - size);
                    left.at_least(1u32)
                });
            });
        });
        b.store(entry() + offset_of!(Group, octets), octets);
        b.store(table_at + Mixture::GROUP_COUNT, groups);
        b.store(table_at + Mixture::OCTET_COUNT, octets);
    }
}
