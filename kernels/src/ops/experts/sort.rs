//! Sorts choices by their experts, by counting. In a wide trace one core would take too long over all of them, so each item
//! of [`Sorting`] takes one *lot* of rows, and [`super::Grouping`] merges the lots.

use vttc_plan::experts::{Mixture, ROUTES_IN_RECORD};

use super::{Layer, ROUTES};
use crate::builder::{Builder, Scalar};
use crate::{Items, Kernel, Name, Operand, Records};

/// A record for each lot. For each expert and for one more, it has four times the number of choices of the experts before. At
/// [`choices_offset`] follow the choices in that order.
pub const SORTED: Name = Name("sorted");

pub(super) const LOT_ROWS: u32 = 2 * ROUTES_IN_RECORD;
/// A row's experts all differ, so the loads for several can wait for L1 together.
pub(super) const AT_ONCE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sorting(pub Layer);

pub(super) fn choices_offset(mixture: Mixture) -> u32 {
    4 * (mixture.experts + 1).next_multiple_of(AT_ONCE as u32)
}

pub(super) fn lot_bytes(mixture: Mixture) -> u32 {
    (choices_offset(mixture) + 4 * LOT_ROWS * mixture.chosen).next_multiple_of(64)
}

pub(super) fn lots(mixture: Mixture) -> Records {
    Records::list(lot_bytes(mixture) as usize, mixture.rows.div_ceil(LOT_ROWS) as usize)
}

impl Kernel for Sorting {
    fn name(&self) -> String {
        "sorting".into()
    }

    fn operands(&self) -> Vec<Operand> {
        vec![Operand::step(), SORTED.written(lots(self.0.mixture)), ROUTES.read(self.0.routes())]
    }

    fn items(&self) -> Items {
        Items::per_step(self.0.mixture.rows.div_ceil(LOT_ROWS) as usize)
    }

    fn define(&self, b: &Builder) {
        let (mixture, first_row) = (self.0.mixture, b.item() * LOT_ROWS);
        let (rows, lot_at) = (b.row_count(self.0.row_set) - first_row, b.scratch(lot_bytes(mixture) as usize));
        b.await_inputs();
        b.when(rows.at_least(1u32), || {
            let (sorter, before) = (Sorter::count(b, mixture, first_row, rows.min(LOT_ROWS)), b.variable(0u32));
            b.each(mixture.experts, |expert| {
                b.store(expert * 4u32 + lot_at, before);
                before.increase(sorter.reserve(expert, before + (lot_at + choices_offset(mixture))) * 4u32);
            });
            b.store(lot_at + 4 * mixture.experts, before);
            sorter.place();
            b.write(SORTED, b.item(), 0u32, lot_bytes(mixture), lot_at);
        });
        b.wait();
    }
}

/// For the choices of up to a lot of rows.
pub(super) struct Sorter<'b> {
    b: &'b Builder,
    mixture: Mixture,
    first_row: Scalar<'b>,
    rows: Scalar<'b>,
    routes_at: u32,
    /// For each expert: how many choices it has, and later the address of its next one.
    tallies_at: u32,
}

/// Takes a way to get a choice's number, and its expert's tally. It gives the new tally.
type Tally<'f, 'b> = &'f dyn Fn(&dyn Fn() -> Scalar<'b>, Scalar<'b>) -> Scalar<'b>;

impl<'b> Sorter<'b> {
    /// Reads the rows' routes, and counts each expert's choices.
    pub fn count(b: &'b Builder, mixture: Mixture, first_row: Scalar<'b>, rows: Scalar<'b>) -> Sorter<'b> {
        let record_bytes = mixture.routes_record_bytes();
        let routes_at = b.scratch((record_bytes * LOT_ROWS / ROUTES_IN_RECORD) as usize);
        let tallies_at = b.scratch(4 * mixture.experts as usize);
        b.each(rows.div_ceil(ROUTES_IN_RECORD), |nth| {
            b.read(ROUTES, first_row / ROUTES_IN_RECORD + nth, 0u32, record_bytes, nth * record_bytes + routes_at)
        });
        b.each(mixture.experts, |expert| b.store(expert * 4u32 + tallies_at, 0u32));
        b.wait();
        let sorter = Sorter { b, mixture, first_row, rows, routes_at, tallies_at };
        sorter.each_choice(&|_, count| count + 1u32);
        sorter
    }

    /// Says from which address on an expert's choices are to lie, and returns how many there are.
    pub fn reserve(&self, expert: Scalar<'b>, address: Scalar<'b>) -> Scalar<'b> {
        let tally = expert * 4u32 + self.tallies_at;
        let count = self.b.load(tally);
        self.b.store(tally, address);
        count
    }

    /// Every expert must have its address.
    pub fn place(&self) {
        self.each_choice(&|choice, address| {
            self.b.store(address, choice());
            address + 4u32
        });
    }

    fn each_choice(&self, tally: Tally<'_, 'b>) {
        let Sorter { b, mixture, first_row, rows, routes_at, tallies_at } = *self;
        b.each(rows, |row| {
            let (route, first) = (row * mixture.route_bytes() + routes_at, (first_row + row) * mixture.chosen);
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
}
