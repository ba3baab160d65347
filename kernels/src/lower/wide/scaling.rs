//! What the SFPU makes of a turn's sums, in the order of the one-token kernel. A *quad* is four tokens of one group.

use vttc_isa::configuration::CLEAR_COUNTER;
use vttc_isa::tensix::*;
use vttc_plan::activations::FROM_DIGIT;
use vttc_plan::tile::Scales;

use super::Tile;
use super::packer::LastHalf;
use crate::lower::core::Core;
use crate::lower::registers::{BITS, ONE};
use crate::lower::vectors::{self, NEGATE_ADDEND, multiplication};
use crate::ops::product::folding::{Folding, QUAD_PACKING_CLOCKS};

/// The address modes that move on to the next quad or span, and back to the first.
const NEXT: u32 = 1;
const FIRST: u32 = 2;

fn load(to: u32, row: u32) -> Tensix {
    SFPLOAD.with([to, BITS, row % 1024])
}

fn add(to: u32, more: u32) -> Tensix {
    vectors::sum(to, to, more)
}

fn emit(core: &mut Core, words: impl IntoIterator<Item = Tensix>) {
    words.into_iter().for_each(|word| core.asm.tensix(word));
}

fn run_and_record(core: &mut Core, words: &[Tensix]) {
    core.asm.tensix(REPLAY.with([words.len() as u32, 3]));
    emit(core, words.iter().copied());
}

fn span_rows(folding: &Folding) -> u32 {
    folding.tokens * folding.kinds()
}

pub fn set_modes(core: &mut Core, folding: &Folding) {
    core.set_mode(NEXT, 0, if folding.by_span() { span_rows(folding) } else { 4 });
    core.set_mode(FIRST, 0, CLEAR_COUNTER);
}

/// Registers 4 and 5 hold d for the even and the odd outputs, and 6 and 7 dmin.
pub fn whole_tile(core: &mut Core, folding: &Folding, last_half: &mut LastHalf) {
    let quads = folding.tokens / 4;
    for group in 0..folding.groups {
        let factor = |index: u32| load(4 + index, folding.factor_row(group, index / 2) + 2 * (index % 2));
        emit(core, (0..2 * folding.kinds()).map(factor));
        let (terms, row) = (terms_of_a_quad(folding, group), folding.row(0, group));
        let (length, middle) = (terms.len() as u32, terms.len() as u32 / 2 + 1);
        for quad in 0..quads {
            last_half.go_on(core);
            if quad == 0 {
                run_and_record(core, &terms);
            } else if length + 3 >= 2 * QUAD_PACKING_CLOCKS {
                core.asm.tensix(REPLAY.with([middle, 0]));
                last_half.pack_one(core);
                core.asm.tensix(REPLAY_FROM.with([middle, length - middle, 0]));
            } else {
                core.asm.tensix(REPLAY.with([length, 0]));
            }
            last_half.before_store(core);
            let mode = if quad + 1 == quads { FIRST } else { NEXT };
            emit(core, [SFPSTORE.with([0, BITS, row]), SFPSTORE_AND_STEP.with([1, BITS, mode, row + 2])]);
        }
    }
}

/// Leaves the even and the odd terms of four tokens in registers 0 and 1. No result is needed right after it is made.
fn terms_of_a_quad(folding: &Folding, group: u32) -> Vec<Tensix> {
    let both = |to: u32, accumulator: u32| {
        [0, 1].map(|parity| load(to + parity, folding.row(accumulator, group) + 2 * parity))
    };
    let mut code = both(0, 0).to_vec();
    if folding.sums() == 2 {
        code.extend(both(2, 1).into_iter().chain([add(0, 2), add(1, 3)]));
    }
    if folding.format.is_float() {
        let to_whole = if folding.narrow.is_some() { FROM_DIGIT } else { 1.0 } / folding.lift;
        code.extend([0, 1].map(|sum| SFPMULI.with([sum, to_whole.to_bits() >> 16])));
    }
    if folding.format.has_minimum() {
        code.extend(both(2, folding.sums()).into_iter().chain((0..4).map(|sum| multiplication(sum, sum, 4 + sum))));
        code.extend([0, 1].map(|sum| SFPMAD.with([sum, sum, ONE, 2 + sum, NEGATE_ADDEND])));
        code.extend([load(2, folding.units_row()), multiplication(0, 0, 2), multiplication(1, 1, 2)]);
    } else {
        code.extend([load(3, folding.units_row()), multiplication(2, 4, 3), multiplication(3, 5, 3)]);
        code.extend([multiplication(0, 2, 0), multiplication(1, 3, 1)]);
    }
    code
}

/// The even or the odd outputs of some quads, on their way through the spans. The first registers hold their sums, and then those
/// of their minima. The next hold terms, and the last the span's factors.
struct Round<'t> {
    tile: &'t Tile,
    first_row: u32,
    quads: u32,
    parity: u32,
}

impl Round<'_> {
    fn sums(&self) -> u32 {
        self.quads * self.tile.folding.kinds()
    }

    fn factor(&self, kind: u32) -> u32 {
        self.sums() + self.quads + kind
    }

    /// Dst's counter has the span's first row.
    fn load_factors(&self, core: &mut Core, span: u32) {
        let folding = &self.tile.folding;
        let row = |kind: u32| (folding.factor_row(span, kind) + self.parity).wrapping_sub(span * span_rows(folding));
        emit(core, (0..folding.kinds()).map(|kind| load(self.factor(kind), row(kind))));
    }

    /// Ends by moving Dst's counter in this mode.
    fn terms(&self, is_first: bool, mode: u32) -> Vec<Tensix> {
        let (folding, mut code) = (&self.tile.folding, Vec::new());
        // A power of two rounds nothing.
        let fuses = !is_first && folding.format.scales == Scales::Exponents;
        for kind in 0..folding.kinds() {
            let (quads, factor) = (0..self.quads, self.factor(kind));
            let sum = |quad: u32| kind * self.quads + quad;
            let term = |quad: u32| if is_first { sum(quad) } else { self.sums() + quad };
            code.extend(quads.clone().map(|quad| {
                let (row, mode) =
                    (folding.row(kind, 0) + self.first_row + 4 * quad, u32::from(sum(quad) + 1 == self.sums()) * mode);
                SFPLOAD_AND_STEP.with([term(quad), BITS, mode, row + self.parity])
            }));
            if fuses {
                code.extend(quads.map(|quad| SFPMAD.with([sum(quad), term(quad), factor, sum(quad), 0])));
                continue;
            }
            code.extend(quads.clone().map(|quad| multiplication(term(quad), term(quad), factor)));
            code.extend(quads.filter(|_| !is_first).map(|quad| add(sum(quad), term(quad))));
        }
        code
    }

    /// Leaves the finished terms in the first registers.
    fn run(&self, core: &mut Core, last_half: &mut LastHalf) {
        let (spans, repeated) = (self.tile.columns as u32 / 32, self.terms(false, NEXT));
        for span in 0..spans {
            last_half.go_on(core);
            self.load_factors(core, span);
            match span {
                _ if span + 1 == spans => emit(core, self.terms(span == 0, FIRST)),
                0 => emit(core, self.terms(true, NEXT)),
                1 => run_and_record(core, &repeated),
                _ => core.asm.tensix(REPLAY.with([repeated.len() as u32, 0])),
            }
        }
        let (units, quads) = (self.tile.folding.units_row() + self.first_row, 0..self.quads);
        emit(core, (self.quads..self.sums()).map(|minima| add(minima - self.quads, minima)));
        emit(core, quads.clone().map(|quad| load(self.sums() + quad, units + 4 * quad)));
        emit(core, quads.map(|quad| multiplication(quad, quad, self.sums() + quad)));
    }
}

pub fn spans(core: &mut Core, tile: &Tile, last_half: &mut LastHalf) {
    const MOST_QUADS: u32 = 3;
    let (folding, quads) = (&tile.folding, MOST_QUADS.min(tile.folding.tokens / 4));
    for (first_row, parity) in (0..folding.tokens).step_by(4 * quads as usize).flat_map(|row| [(row, 0), (row, 2)]) {
        Round { tile, first_row, quads, parity }.run(core, last_half);
        last_half.before_store(core);
        let row = folding.row(0, 0) + first_row + parity;
        emit(core, (0..quads).map(|quad| SFPSTORE.with([quad, BITS, row + 4 * quad])));
    }
}
