//! How each format is *folded*: its weights are multiplied by their whole-number scales, if it has such, and cut into digits
//! that the matrix unit takes exactly. A wide product does that once for a tile, and then multiplies all its panels.
//!
//! The matrix unit and the SFPU take *turns* on the two halves of Dst. A half holds first the factors that the SFPU needs,
//! then the tokens' units, then the *accumulators*.

use std::sync::LazyLock;

use vttc_plan::activations::{Activations, MOST_IN_64, OCTET, PANEL};
use vttc_plan::tile::{FLOATS, FORMATS, Format, Scales, TILE_COLUMNS};

use super::digits;

pub const HALF_ROWS: u32 = 256;
/// Where in a half the digits are made.
pub const FOLD_ROW: u32 = 64;
/// What a bank of SrcA holds.
pub const BANK_FACES: u32 = 4;
/// What the packer takes to add four rows to the totals.
pub const QUAD_PACKING_CLOCKS: u32 = 8;
/// From the release of a bank of SrcA and one of SrcB until the matrix unit has them again.
const REFILL_CLOCKS: u32 = 28;
/// The largest digit that SrcA takes in one fidelity phase.
const LARGEST_DIGIT: i32 = 31;
/// The largest constant that fits SrcA beside the codes, which are 2^125 times too large.
const LARGEST_CONSTANT: f32 = 8.0;

#[derive(Clone, Debug)]
pub struct Folding {
    pub format: &'static Format,
    /// Each digit but the last is a multiple of one of these.
    pub grids: &'static [u32],
    /// With whole-number scales: the equal parts of a tile within which a sum is exact, in any order. Floats count as having two.
    pub legs: u32,
    /// A weight is the sum of these, with the `offsets`.
    pub terms: Vec<Term>,
    /// The powers of two that terms multiply a scale by. They include the `lift`.
    pub multipliers: Vec<f32>,
    /// Constants, each with the term whose multiplier it meets.
    pub offsets: Vec<(f32, usize)>,
    /// Folded weights are this many times too large, so that no multiplier is subnormal.
    pub lift: f32,
    /// The groups of 16 outputs, and the tokens, of a turn.
    pub groups: u32,
    pub tokens: u32,
    /// Floats are folded for any number of rows. With few, the activations do not come in panels.
    pub narrow: Option<Activations>,
}

/// The codes of one of the format's [`digits::Digits`], times a multiplier.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    pub digit: usize,
    pub multiplier: usize,
}

/// The largest magnitude, in units of the power of two that divides all the values.
fn reach(values: &[i32]) -> i32 {
    let largest = values.iter().fold(0, |largest, value| value.abs().max(largest));
    largest >> values.iter().fold(1 << 30, |all, value| all | value).trailing_zeros()
}

/// The values of each digit.
fn cut(weights: &[i32], grids: &[u32]) -> Vec<Vec<i32>> {
    let nearest = |weight: i32, grid: u32| (weight as f32 / grid as f32).round() as i32 * grid as i32;
    let grids: Vec<u32> = [1 << 30].iter().chain(grids).chain(&[1]).copied().collect();
    let digit =
        |pair: &[u32]| weights.iter().map(|&weight| nearest(weight, pair[1]) - nearest(weight, pair[0])).collect();
    grids.windows(2).map(digit).collect()
}

fn offsets(offset: f32, terms: &[Term], multipliers: &[f32]) -> Vec<(f32, usize)> {
    let five_bits = |value: f32| f32::from_bits((value.to_bits() + (1 << 18)) & !((1 << 19) - 1));
    let (mut rest, mut offsets) = (offset, Vec::new());
    while rest != 0.0 {
        let each = terms.iter().map(|term| multipliers[term.multiplier]).enumerate().map(|(term, multiplier)| {
            let constant = five_bits(rest / multiplier).clamp(-LARGEST_CONSTANT, LARGEST_CONSTANT);
            (rest - constant * multiplier, (constant, term))
        });
        let (left, piece) = each.min_by(|a, b| a.0.abs().total_cmp(&b.0.abs())).expect("a format has a term");
        offsets.push(piece);
        rest = left;
    }
    offsets
}

impl Folding {
    pub fn of(format: &Format) -> &'static Folding {
        static ALL: LazyLock<Vec<Folding>> =
            LazyLock::new(|| FORMATS.iter().map(Folding::new).chain(FLOATS.iter().map(Folding::of_floats)).collect());
        ALL.iter().find(|folding| folding.format.id == format.id).expect("a registered format")
    }

    /// For the rows that these activations have room for.
    pub fn for_rows(&self, activations: Activations) -> Folding {
        let narrow = Some(activations).filter(|it| !it.has_panels());
        Folding { tokens: narrow.map_or(self.tokens, |it| it.tokens.max(OCTET)), narrow, ..self.clone() }
    }

    /// A larger lift would need a rounder beyond what two f16 multiply to, and a smaller one would lose narrow activations.
    fn of_floats(format: &'static Format) -> Folding {
        let (terms, multipliers, offsets) = (Vec::new(), Vec::new(), Vec::new());
        Folding {
            format,
            grids: &[1024, 32],
            legs: 2,
            terms,
            multipliers,
            offsets,
            lift: 0.5,
            groups: 2,
            tokens: PANEL,
            narrow: None,
        }
    }

    fn new(format: &'static Format) -> Folding {
        let scales: Vec<i32> = match format.scales {
            Scales::Nested { bits, factor, bias, .. } => {
                (0..1 << bits).map(|field| field * i32::from(factor) + i32::from(bias)).collect()
            }
            _ => vec![1],
        };
        let weights: Vec<i32> =
            digits::weights(format).iter().flat_map(|weight| scales.iter().map(move |scale| weight * scale)).collect();
        let fits = |grids: &&[u32]| cut(&weights, grids).iter().all(|digit| reach(digit) <= LARGEST_DIGIT);
        let grids = [&[][..], &[32], &[64], &[1024, 32]].into_iter().find(fits).expect("three digits hold any weight");
        // The first digit is added before the others, and may be larger than its weight.
        let largest = reach(&[&weights[..], &cut(&weights, grids)[0]].concat()) as u32;
        let legs = (4 * MOST_IN_64 * largest).div_ceil(1 << 24).next_power_of_two();

        let (factors, offset) = digits::shape(format);
        let (mut terms, mut multipliers) = (Vec::new(), Vec::new());
        for (digit, (factor, bits)) in factors.into_iter().enumerate() {
            // The codes of a sheet of 2 bits are four times too large.
            let unit = if bits == 2 { 0.25 } else { 1.0 };
            for power in (0..8).rev().map(|bit| factor & 1 << bit).filter(|&power| power != 0) {
                let value = power as f32 * unit;
                multipliers.extend(Some(value).filter(|value| !multipliers.contains(value)));
                terms.extend(
                    multipliers.iter().position(|&known| known == value).map(|multiplier| Term { digit, multiplier }),
                );
            }
        }
        let offsets = offsets(offset as f32, &terms, &multipliers);
        let lift = if multipliers.iter().any(|&multiplier| multiplier < 0.5) { 4.0 } else { 1.0 };
        multipliers.iter_mut().for_each(|multiplier| *multiplier *= lift);

        let mut folding =
            Folding { format, grids, legs, terms, multipliers, offsets, lift, groups: 1, tokens: PANEL, narrow: None };
        let shapes = if folding.is_nested() { [(2, PANEL), (1, PANEL)] } else { [(1, PANEL / 2), (1, OCTET)] };
        for shape in shapes {
            (folding.groups, folding.tokens) = shape;
            if folding.row(folding.accumulators(), 0) <= HALF_ROWS {
                return folding;
            }
        }
        unreachable!("format {} has no turn that fits a half of Dst", format.id)
    }

    pub fn is_nested(&self) -> bool {
        matches!(self.format.scales, Scales::Nested { .. })
    }

    /// Whether each 32 columns have a float scale, and so a sum of their own.
    pub fn by_span(&self) -> bool {
        !self.is_nested() && !self.format.is_float()
    }

    /// The first face of a slice and a group. Those that a bank of SrcA takes lie together.
    pub fn face(&self, slice: u32, group: u32) -> u32 {
        let index = if self.by_span() { slice / 2 * 4 + 2 * group + slice % 2 } else { 2 * slice + group };
        self.leading_faces() + index * self.faces()
    }

    pub fn digits(&self) -> u32 {
        self.grids.len() as u32 + 1
    }

    /// Whether the minima meet the activations' sums, in a slice of their own.
    pub fn takes_sums(&self) -> bool {
        self.format.has_minimum() && self.is_nested() && self.format.span == 32
    }

    /// Other minima meet the activations themselves, through a *floor*: one more face beside the digits. It holds whole-number
    /// minima, or else ones.
    pub fn has_floor(&self) -> bool {
        self.format.has_minimum() && !self.takes_sums()
    }

    /// For each slice and group.
    pub fn faces(&self) -> u32 {
        self.digits() + u32::from(self.has_floor())
    }

    /// The faces before the first slice's: one that spreads the units, then two digits of each group's minima.
    pub fn leading_faces(&self) -> u32 {
        1 + 4 * u32::from(self.takes_sums())
    }

    /// 1, or 2 with minima.
    pub fn kinds(&self) -> u32 {
        1 + u32::from(self.format.has_minimum())
    }

    pub fn spans(&self) -> u32 {
        (TILE_COLUMNS / self.format.span) as u32
    }

    /// Where one sum over a tile would not be exact there are two, for the large and for the small products of digits.
    pub fn sums(&self) -> u32 {
        self.legs.min(2)
    }

    fn accumulators(&self) -> u32 {
        if self.by_span() { self.spans() * self.kinds() } else { self.sums() + self.kinds() - 1 }
    }

    /// The one that takes this one of a slice's faces.
    pub fn accumulator(&self, slice: u32, face: u32) -> u32 {
        match (self.is_nested(), face == self.digits()) {
            (true, false) => face.min(self.sums() - 1),
            (true, true) => self.sums(),
            (false, is_floor) => slice / 2 * self.kinds() + u32::from(is_floor),
        }
    }

    /// Where a half has a scale, or with `kind` 1 a minimum, four times over. `index` is a group of the turn, or with float
    /// scales a span.
    pub fn factor_row(&self, index: u32, kind: u32) -> u32 {
        4 * (index * self.kinds() + kind)
    }

    pub fn units_row(&self) -> u32 {
        self.factor_row(if self.by_span() { self.spans() } else { 2 }, 0).next_multiple_of(16)
    }

    /// Where a half has an accumulator's first token, for a group of the turn. The terms end up in accumulator 0.
    pub fn row(&self, accumulator: u32, group: u32) -> u32 {
        self.units_row() + self.tokens.next_multiple_of(16) + (accumulator * self.groups + group) * self.tokens
    }

    pub fn turns_in_a_panel(&self) -> u32 {
        if self.narrow.is_some() { 1 } else { PANEL / self.tokens * (2 / self.groups) }
    }

    /// The table of multipliers has a row for each span, or four equal ones.
    pub fn table_spans(&self) -> u32 {
        if self.is_nested() { self.spans() } else { 4 }
    }

    /// Where the table has a multiplier's first span. The floor's come after the last. A fold starts with place 0.
    pub fn table_row(&self, multiplier: usize, place: u32, group: u32) -> u32 {
        (4 * multiplier as u32 + 2 * place + group) * self.table_spans()
    }

    /// Which of a multiplier's two places has it with this sign.
    pub fn place_of(&self, is_negative: bool) -> u32 {
        u32::from(is_negative == self.grids.is_empty())
    }

    pub fn table_rows(&self) -> u32 {
        self.table_row(self.multipliers.len(), u32::from(self.has_floor()), 0)
    }

    /// The clocks of a tile without any panel (fitted to the emulator).
    pub fn tile_clocks(&self) -> u32 {
        let terms = (self.terms.len() + self.offsets.len()) as u32;
        if self.format.is_float() {
            return 1450;
        }
        let multiplications = 64 * (terms * (2 * self.digits() - 1) + 4 * (self.digits() - 1));
        830 + multiplications * 3 / 2 + digits::pre_pass_clocks(self.format)
    }

    /// The runs of four rows that a turn leaves its terms in.
    pub fn quads(&self) -> u32 {
        self.groups * self.tokens / 4
    }

    /// For how long a turn's half is with the matrix unit, with the SFPU and with the packer.
    fn turn_clocks(&self) -> [u32; 3] {
        // How many faces it takes, and how many of them before a source changes banks.
        let (all, faces) = match (self.format.is_float(), self.by_span()) {
            (true, _) => (32 * self.faces(), BANK_FACES),
            (_, true) => (16 * self.faces(), 2 * self.faces()),
            _ => {
                let of_slice = self.groups * self.faces();
                (16 * of_slice + 2 * self.groups * u32::from(self.takes_sums()), of_slice.min(BANK_FACES))
            }
        };
        // The other bank's products must cover a refill.
        let products = faces * self.tokens / OCTET;
        let multiplying = all / faces * products.max((products + REFILL_CLOCKS) / 2);
        let per_quad =
            if self.by_span() { 7 * self.accumulators() + 2 } else { 4 * self.sums() + 6 * self.kinds() - 1 };
        [multiplying + 40, self.quads() * per_quad + 40, self.quads() * QUAD_PACKING_CLOCKS + 20]
    }

    /// Whether the other half is free by the time that the matrix unit is done with a turn.
    pub fn is_bound_by_matrix_unit(&self) -> bool {
        let [multiplying, scaling, packing] = self.turn_clocks();
        self.narrow.is_some() || scaling + packing <= multiplying
    }

    /// How many of a turn's quads are still to be packed when the other half is ready to be scaled.
    pub fn late_quads(&self) -> u32 {
        let [multiplying, scaling, packing] = self.turn_clocks();
        let late = (scaling + packing).saturating_sub(multiplying + 30) / (2 * QUAD_PACKING_CLOCKS);
        if self.narrow.is_some() { 0 } else { late.min(self.quads()) }
    }

    /// What each panel adds to [`Folding::tile_clocks`].
    pub fn panel_clocks(&self) -> u32 {
        let [multiplying, scaling, packing] = self.turn_clocks();
        self.turns_in_a_panel() * multiplying.max(scaling).max((multiplying + scaling + packing) / 2)
    }
}
