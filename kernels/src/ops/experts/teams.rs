//! Gives each core the pieces whose weights lie in banks near it.
//!
//! NoC 0 carries a bank's data rightwards along its own row, which two banks may share. If every core read every bank,
//! those rows would hold DRAM to under four fifths of its rate (emulated). So the cores form *teams*, each with some
//! banks, in the order in which the streams have them: from the left, banks 4 and up, and then 1, 2, 3 and 0. Piece n
//! belongs to the team that has bank `n % banks`.

use vttc_plan::Target;

use crate::builder::{Builder, IntoScalar, Scalar};

/// The banks in the middle of the chip, which come last.
const MIDDLE_BANKS: u32 = 4;

/// The team of the core whose index is the item.
#[derive(Clone, Copy)]
pub struct Team<'b> {
    /// Of the chip, or 1 if all cores are one team.
    banks: u32,
    first_bank: Scalar<'b>,
    own_banks: Scalar<'b>,
    /// Its cores, and this one's place among them.
    pub size: Scalar<'b>,
    pub rank: Scalar<'b>,
}

impl<'b> Team<'b> {
    /// There is a team for each bank, or else one for the left banks and one for the middle ones.
    pub fn new(b: &'b Builder, cores: u32, banks: u32, one_bank_each: bool) -> Team<'b> {
        if cores < banks {
            let [first_bank, own_banks, size] = [0, 1, cores].map(|number| number.scalar(b));
            return Team { banks: 1, first_bank, own_banks, size, rank: b.item() };
        }
        let (row, column) = b.item().split(if cores.is_multiple_of(Target::COLUMNS) { Target::COLUMNS } else { cores });
        let from_left =
            if cores.is_multiple_of(Target::COLUMNS) { column * (cores / Target::COLUMNS) + row } else { column };
        let (place, left_banks) = (from_left * banks / cores, banks - MIDDLE_BANKS);
        let [first_place, first_bank, own_banks] = [(); 3].map(|()| b.variable(0u32));
        let set = |values: [Scalar<'b>; 3]| {
            [first_place, first_bank, own_banks]
                .into_iter()
                .zip(values)
                .for_each(|(variable, value)| variable.set(value))
        };
        if one_bank_each {
            set([place, place + MIDDLE_BANKS, 1u32.scalar(b)]);
            b.when(place.at_least(left_banks), || first_bank.set((place - left_banks + 1u32) % MIDDLE_BANKS));
        } else {
            set([0, MIDDLE_BANKS, left_banks].map(|number| number.scalar(b)));
            b.when(place.at_least(left_banks), || set([left_banks, 0, MIDDLE_BANKS].map(|number| number.scalar(b))));
        }
        let [first, end] = [first_place, first_place + own_banks].map(|place| (place * cores).div_ceil(banks));
        let own_banks = if one_bank_each { 1u32.scalar(b) } else { own_banks };
        Team { banks, first_bank, own_banks, size: end - first, rank: from_left - first }
    }

    /// How many of the pieces before this one are the team's.
    pub fn pieces_before(self, piece: Scalar<'b>) -> Scalar<'b> {
        let (rounds, bank) = piece.split(self.banks);
        rounds * self.own_banks + (bank - self.first_bank).max(0u32).min(self.own_banks)
    }

    /// The team's nth piece, as a group and a place in that.
    pub fn piece(self, nth: Scalar<'b>, bands: u32) -> (Scalar<'b>, Scalar<'b>) {
        let (rounds, bank) = nth.split(self.own_banks);
        (rounds * self.banks + bank + self.first_bank).split(bands)
    }

    /// The band that stands at a place of a group. They are rotated so that nearly all lie in their piece's bank.
    pub fn band(self, (group, place): (Scalar<'b>, Scalar<'b>), expert: Scalar<'b>, bands: u32) -> Scalar<'b> {
        if bands.is_multiple_of(self.banks) {
            return place;
        }
        (place + (group + expert * (self.banks - 1)) * (bands % self.banks) % self.banks) % bands
    }
}
