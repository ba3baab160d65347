//! Packs several values into one vector, so that one costly op, such as an exponential, serves them all.
//!
//! A sum over a row leaves the same value in all eight lanes of that row. Packed, each such value keeps just one lane.

use crate::builder::{Builder, Cells, Vector};

/// For four or eight values. Value n has lane n of each row, and with four values lane `n + 4` too.
#[derive(Clone, Copy)]
pub struct Packed<'b> {
    /// For each distance d and each `last` below it, at `d - 1 + last`: the runs of d lanes that end at `last` modulo 2d.
    masks: Cells<'b>,
}

type Join<'b> = fn(Vector<'b>, Vector<'b>) -> Vector<'b>;

pub fn rotate(vector: Vector<'_>, distance: usize) -> Vector<'_> {
    (0..distance).fold(vector, |vector, _| vector.rotate())
}

impl<'b> Packed<'b> {
    pub fn new(b: &'b Builder, count: usize) -> Packed<'b> {
        let masks = b.cells(count - 1);
        for (index, mask) in masks.iter().enumerate() {
            let distance = 1 << (index + 1).ilog2();
            let last = index + 1 - distance;
            let past = (b.word_index() >> 1).int_add((2 * distance - 1 - last) as u32);
            mask.set((past << (31 - distance.ilog2() as usize)).shift_right_signed(31));
        }
        Packed { masks }
    }

    pub fn of_four(self) -> Packed<'b> {
        Packed { masks: self.masks.part(0, 3) }
    }

    /// In the mask's lanes these stay as they are, and elsewhere they change places.
    fn exchange(self, [a, b]: [Vector<'b>; 2], distance: usize, last: usize) -> [Vector<'b>; 2] {
        let differing = (a ^ b) & self.masks.at(distance - 1 + last);
        [b ^ differing, a ^ differing]
    }

    /// Each vector's [`Vector::row_sum`], to the bit, in its own lane.
    pub fn row_sums(self, vector: &dyn Fn(usize) -> Vector<'b>) -> Vector<'b> {
        self.add_up(vector, 1, 0)
    }

    /// The same for an op whose order makes no difference. Neighbours are joined first then, which takes fewer rotations.
    pub fn rows_by(self, op: Join<'b>, vector: &dyn Fn(usize) -> Vector<'b>) -> Vector<'b> {
        let count = self.masks.iter().count() + 1;
        let joined = self.join_neighbours(op, vector, 0, count);
        if count == 4 { op(joined, rotate(joined, 4)) } else { joined }
    }

    /// Of `count` vectors from `first` on, each over so many lanes.
    fn join_neighbours(
        self,
        op: Join<'b>,
        vector: &dyn Fn(usize) -> Vector<'b>,
        first: usize,
        count: usize,
    ) -> Vector<'b> {
        if count == 1 {
            return vector(first);
        }
        let distance = count / 2;
        let halves = [first, first + distance].map(|first| self.join_neighbours(op, vector, first, distance));
        let [own, others] = self.exchange(halves, distance, distance - 1);
        op(own, rotate(others, distance))
    }

    /// Of the vectors that are `last` modulo `distance`, each in the `distance` lanes that end at its own.
    fn add_up(self, vector: &dyn Fn(usize) -> Vector<'b>, distance: usize, last: usize) -> Vector<'b> {
        if distance > self.masks.iter().count() {
            let whole = vector(last);
            return if distance == 4 { whole + rotate(whole, 4) } else { whole };
        }
        let halves = [last, last + distance].map(|last| self.add_up(vector, 2 * distance, last));
        let [own, others] = self.exchange(halves, distance, last);
        own + rotate(others, distance)
    }

    /// Gives each value all the lanes of its rows again.
    pub fn unpack(self, packed: Vector<'b>, values: Cells<'b>) {
        let (count, distance) = (values.iter().count(), values.iter().count() / 2);
        if count == 1 {
            return values.at(0).set(packed);
        }
        let halves = self.exchange([packed, rotate(packed, distance)], distance, distance - 1);
        (0..2).for_each(|half| self.unpack(halves[half], values.part(half * distance, distance)));
    }
}
