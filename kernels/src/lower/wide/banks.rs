//! What fills the banks of SrcA and SrcB in a panel's turn, and what the matrix unit does with each filling.

use std::ops::Range;

use vttc_plan::activations::{Activations, OCTET, RUN_ROWS, SUMS_SLICE, UNITS_SLICE};

use super::{Product, Tile};

/// The second slice of a bank of SrcB starts here.
pub const SECOND_SLICE: u32 = 32;
const BANK_FACES: usize = 4;

pub struct Bank {
    pub faces: Range<u32>,
    /// One or two lines of the activations: slices of a panel, or else runs.
    pub lines: Vec<u32>,
    pub products: Vec<Product>,
}

/// A face, the row of SrcB that meets it for the first octet, and the row of Dst for that.
type Use = [u32; 3];

impl Tile {
    /// Of the turn whose first group this is.
    pub(super) fn banks(&self, group: u32) -> Vec<Bank> {
        let (folding, slices) = (&self.folding, self.columns as u32 / 16);
        if let Some(layout) = folding.narrow {
            return self.banks_of_runs(layout);
        }
        let uses = |slice: u32, b: u32| {
            let faces = (0..folding.groups).flat_map(|own| (0..folding.faces()).map(move |nth| (own, nth)));
            faces.map(move |(own, nth)| {
                let accumulator = folding.accumulator(slice, u32::from(nth == folding.digits()));
                [folding.face(slice, group + own) + nth, b, folding.row(accumulator, own)]
            })
        };
        let mut banks: Vec<Bank> = if folding.format.is_float() {
            let all =
                (0..2).flat_map(|group| (0..slices).flat_map(move |slice| [0, 1].map(|digit| (group, slice, digit))));
            all.map(|(group, slice, digit)| {
                self.bank(vec![8 * digit + slice], self.uses_of_floats([slice, group, digit], 0))
            })
            .collect()
        } else if folding.by_span() {
            let pairs = (0..slices).step_by(2);
            pairs.map(|at| self.bank(vec![at, at + 1], uses(at, 0).chain(uses(at + 1, SECOND_SLICE)))).collect()
        } else {
            (0..slices).map(|slice| self.bank(vec![slice], uses(slice, 0))).collect()
        };
        let minima = (0..2 * folding.groups).map(|nth| [1 + 2 * group + nth, 0, folding.row(folding.legs, nth / 2)]);
        banks.extend(folding.takes_sums().then(|| self.bank(vec![SUMS_SLICE], minima)));

        // Dst is cleared 16 rows at a time, and all of those must be written.
        let units = (0..folding.tokens).step_by(OCTET as usize).map(|row| (row, folding.units_row() + row));
        let end = banks.iter().flat_map(|bank| &bank.products).fold(0, |end, it| end.max(it.dst + OCTET));
        let spare = [folding.units_row() + folding.tokens, end].into_iter().filter(|row| row % 16 != 0);
        let products = units.chain(spare.map(|row| (0, row))).map(|(b, dst)| Product { a: 0, b, dst, phase: 0 });
        banks.push(Bank { faces: 0..1, lines: vec![UNITS_SLICE], products: products.collect() });
        banks
    }

    /// The three large products of two digits go to one accumulator, and the three small ones to the other. Each sum is then exact.
    fn uses_of_floats(&self, [slice, group, digit]: [u32; 3], b: u32) -> impl Iterator<Item = Use> {
        let folding = &self.folding;
        (0..3).map(move |nth| [folding.face(slice, group) + nth, b, folding.row(u32::from(nth + digit >= 2), group)])
    }

    /// A run is two slices. A lone token has each slice of it a row further down, and only that row counts.
    fn banks_of_runs(&self, layout: Activations) -> Vec<Bank> {
        let mut banks = Vec::new();
        for (run, digit) in (0..self.fold_turns()).flat_map(|run| [(run, 0), (run, 1)]) {
            let line = if layout.tokens == 1 { 8 * RUN_ROWS * digit + (RUN_ROWS + 1) * run } else { 8 * digit + run };
            let uses = (0..4).flat_map(|nth| self.uses_of_floats([2 * run + nth / 2, nth % 2, digit], nth / 2 * OCTET));
            let uses: Vec<Use> = uses.collect();
            banks.extend(uses.chunks(BANK_FACES).map(|uses| self.bank(vec![line], uses.iter().copied())));
        }
        banks
    }

    /// The faces must follow one another.
    fn bank(&self, lines: Vec<u32>, uses: impl Iterator<Item = Use>) -> Bank {
        let (uses, stride) = (Vec::from_iter(uses), if self.folding.narrow.is_some() { RUN_ROWS } else { OCTET });
        let faces = uses[0][0]..uses[0][0] + uses.len() as u32;
        assert!(faces.clone().eq(uses.iter().map(|it| it[0])) && faces.len() <= BANK_FACES);
        let products = (0..).zip(uses).flat_map(|(face, [_, b, dst])| {
            let octets = 0..self.folding.tokens / OCTET;
            octets.map(move |octet| Product { a: 16 * face, b: b + stride * octet, dst: dst + OCTET * octet, phase: 0 })
        });
        Bank { faces, lines, products: products.collect() }
    }
}
