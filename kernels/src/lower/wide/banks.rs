//! What fills the banks of SrcA and SrcB in a panel's turn, and what the matrix unit does with them.
//!
//! A refill takes longer than the products of three faces. So SrcA always gets as many faces as it holds, whichever slices they
//! are of, and each source changes banks by itself.

use std::ops::Range;

use vttc_isa::tensix::{RELEASE_A, RELEASE_B};
use vttc_plan::activations::{Activations, OCTET, RUN_ROWS, SUMS_SLICE, UNITS_SLICE};

use super::{Product, Tile};
use crate::ops::product::folding::BANK_FACES;

/// The second slice of a bank of SrcB starts here.
pub const SECOND_SLICE: u32 = 32;

pub enum Filling {
    Faces(Range<u32>),
    /// One or two lines of the activations: slices of a panel, or else runs.
    Lines(Vec<u32>),
}

/// One face, and the lines that it meets.
struct Use {
    face: u32,
    lines: Vec<u32>,
    /// Of SrcB and of Dst, for each product.
    rows: Vec<[u32; 2]>,
}

pub struct Turn {
    /// In the order in which their banks come free.
    pub fillings: Vec<Filling>,
    /// Face by face.
    pub products: Vec<Vec<Product>>,
}

impl Turn {
    fn new(uses: &[Use]) -> Turn {
        let in_a: Vec<&[Use]> =
            uses.chunk_by(|a, b| a.face + 1 == b.face).flat_map(|run| run.chunks(BANK_FACES as usize)).collect();
        let in_b: Vec<&[Use]> = uses.chunk_by(|a, b| a.lines == b.lines).collect();
        let of_face = |(place, it): (u32, &Use)| {
            it.rows.iter().map(|&[b, dst]| Product { a: 16 * place, b, dst, phase: 0, release: 0 }).collect()
        };
        let mut products: Vec<Vec<Product>> = in_a.iter().flat_map(|bank| (0..).zip(*bank)).map(of_face).collect();
        let mut fillings = Vec::new();
        for (release, banks) in [(RELEASE_A, in_a), (RELEASE_B, in_b)] {
            // After how many faces each bank is free. The first two are from the turn before.
            let mut free = vec![-2, -1];
            for bank in banks {
                let end = free[free.len() - 1].max(0) + bank.len() as i32;
                products[end as usize - 1].last_mut().expect("a face has products").release |= release;
                let filling = match release {
                    RELEASE_A => Filling::Faces(bank[0].face..bank[0].face + bank.len() as u32),
                    _ => Filling::Lines(bank[0].lines.clone()),
                };
                fillings.push((free[free.len() - 2], filling));
                free.push(end);
            }
        }
        fillings.sort_by_key(|(free, _)| *free);
        Turn { fillings: fillings.into_iter().map(|(_, filling)| filling).collect(), products }
    }
}

impl Tile {
    /// The one whose first group this is.
    pub(super) fn turn(&self, group: u32) -> Turn {
        let (folding, slices) = (&self.folding, self.columns as u32 / 16);
        if let Some(layout) = folding.narrow {
            return Turn::new(&self.uses_of_runs(layout));
        }
        let of_slice = |slice: u32| {
            let faces = (0..folding.groups).flat_map(|own| (0..folding.faces()).map(move |nth| (own, nth)));
            faces.map(move |(own, nth)| {
                let dst = folding.row(folding.accumulator(slice, nth), own);
                let (lines, b) = match folding.by_span() {
                    true => (vec![slice & !1, slice | 1], slice % 2 * SECOND_SLICE),
                    false => (vec![slice], 0),
                };
                self.meeting(folding.face(slice, group + own) + nth, lines, [b, dst])
            })
        };
        let mut uses: Vec<Use> = if folding.format.is_float() {
            let all = (0..2).flat_map(|digit| (0..2 * slices).map(move |nth| [nth / 2, nth % 2, digit]));
            all.flat_map(|at @ [slice, _, digit]| self.uses_of_floats(at, 8 * digit + slice, 0)).collect()
        } else {
            (0..slices).flat_map(of_slice).collect()
        };
        let minima = (0..2 * folding.groups).filter(|_| folding.takes_sums());
        uses.extend(
            minima.map(|nth| {
                self.meeting(1 + 2 * group + nth, vec![SUMS_SLICE], [0, folding.row(folding.sums(), nth / 2)])
            }),
        );

        // Dst is cleared 16 rows at a time, and all of those must be written.
        let end = uses.iter().flat_map(|it| &it.rows).fold(0, |end, [_, dst]| end.max(dst + OCTET));
        let mut units = self.meeting(0, vec![UNITS_SLICE], [0, folding.units_row()]);
        let spare = [folding.units_row() + folding.tokens, end].into_iter().filter(|row| row % 16 != 0);
        units.rows.extend(spare.map(|row| [0, row]));
        uses.push(units);
        Turn::new(&uses)
    }

    /// The rows are those of the first octet.
    fn meeting(&self, face: u32, lines: Vec<u32>, [b, dst]: [u32; 2]) -> Use {
        let stride = if self.folding.narrow.is_some() { RUN_ROWS } else { OCTET };
        let rows = (0..self.folding.tokens / OCTET).map(|octet| [b + stride * octet, dst + OCTET * octet]);
        Use { face, lines, rows: rows.collect() }
    }

    /// The three large products of two digits go to one accumulator, and the three small ones to the other. Each sum is then exact.
    fn uses_of_floats(&self, [slice, group, digit]: [u32; 3], line: u32, b: u32) -> impl Iterator<Item = Use> {
        (0..3).map(move |nth| {
            let dst = self.folding.row(u32::from(nth + digit >= 2), group);
            self.meeting(self.folding.face(slice, group) + nth, vec![line], [b, dst])
        })
    }

    /// A run is two slices. A lone token has each slice of it a row further down, and only that row counts.
    fn uses_of_runs(&self, layout: Activations) -> Vec<Use> {
        let of_run = |(run, digit): (u32, u32)| {
            let line = if layout.tokens == 1 { 8 * RUN_ROWS * digit + (RUN_ROWS + 1) * run } else { 8 * digit + run };
            (0..4).flat_map(move |nth| self.uses_of_floats([2 * run + nth / 2, nth % 2, digit], line, nth / 2 * OCTET))
        };
        (0..self.fold_turns()).flat_map(|run| [(run, 0), (run, 1)]).flat_map(of_run).collect()
    }
}
