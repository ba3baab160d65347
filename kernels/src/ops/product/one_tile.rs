//! One tile of the product on one thread: its integer sums, and the scaling that adds them to the band's totals.
//!
//! A vector of Dst has only 8 of a band's 32 outputs to a row, so the outputs come in four *quarters*: the even ones of
//! group 0, the even ones of group 1, then the odd ones likewise. With one token, the four rows of a vector of sums are
//! four spans, and a transposition gives one vector per span with a quarter in each row. With eight tokens the rows are
//! tokens and stay so, and it is the scales that are spread out to match.

use std::array::from_fn;

use vttc_plan::Product;
use vttc_plan::activations::OCTET_UNITS_BYTES;
use vttc_plan::tile::{Format, Scales, TILE_COLUMNS};

use super::digits::{self, Digits, PrePass};
use super::scales::{self, ScaleReader};
use crate::builder::{Builder, Cells, IntoScalar, Multiply, Pass, Scalar, Source, Statement, Vector};
use crate::lower::look_up::{self, LookUp};

pub struct OneTile<'b> {
    b: &'b Builder,
    format: &'static Format,
    product: Product,
    /// For the pre-pass, then the sums and the factors.
    pub work: Cells<'b>,
    /// The scales and minima of some spans, as f32: one vector each, or four if they are spread.
    factors: Cells<'b>,
    half_words: Cells<'b>,
    /// One vector, or one for each quarter of each four tokens.
    pub totals: Cells<'b>,
    /// Like the totals: the sums of terms after the first half, and then those of minima or else the next leg's start.
    first_half: Cells<'b>,
    units: Cells<'b>,
}

/// Where the sums of one digit, or of the ones, lie.
#[derive(Clone, Copy)]
struct Sums<'b> {
    cells: Cells<'b>,
    /// 2 for a digit, and 1 for the ones.
    groups: usize,
}

/// Terms and minima so far, for N vectors of outputs.
#[derive(Clone, Copy, Default)]
struct Partial<'b, const N: usize>(Option<[Vector<'b>; N]>, Option<[Vector<'b>; N]>);

/// The SFPU and the matrix unit hold each other up in one half of Dst, and the sums are in the first.
const SECOND_HALF_OF_DST: usize = 128;

fn add<'b, const N: usize>(a: [Vector<'b>; N], b: [Vector<'b>; N]) -> [Vector<'b>; N] {
    from_fn(|index| a[index] + b[index])
}

fn multiply<'b, const N: usize>(a: [Vector<'b>; N], b: [Vector<'b>; N]) -> [Vector<'b>; N] {
    from_fn(|index| a[index] * b[index])
}

impl<'b> OneTile<'b> {
    pub fn new(b: &'b Builder, format: &'static Format, product: &Product) -> OneTile<'b> {
        let vectors = if product.tokens == 1 { 1 } else { 8 };
        let kinds = 1 + usize::from(format.has_minimum());
        let spans = 128 / format.span;
        let sums_end = (spans * (8 * digits::digit_count(format) + 4)).max(SECOND_HALF_OF_DST);
        let work = b.cells((sums_end + 4 * spans * kinds).max(digits::CELLS));
        OneTile {
            b,
            format,
            product: *product,
            work,
            factors: work.part(sums_end, 4 * spans * kinds),
            half_words: b.cells(format.half_words(TILE_COLUMNS)),
            totals: b.cells(vectors),
            first_half: b.cells(vectors * if product.legs > 2 { 2 } else { kinds }),
            units: b.cells(2),
        }
    }

    /// The cells that take the tile's scales.
    fn stored_scales(&self, columns: usize) -> Cells<'b> {
        self.factors.part(0, 2 * self.format.half_words(columns).div_ceil(4))
    }

    fn fetch_scales(&self, tile: Scalar<'b>, columns: usize) -> Cells<'b> {
        let stored = self.stored_scales(columns);
        stored.fetch_rows(tile + self.format.scales_offset(columns), self.format.half_words(columns));
        stored
    }

    /// `None` if a lone token's whole tiles take the pre-pass instead.
    pub fn look_up(&self, pre_pass: &PrePass<'b>) -> Option<LookUp> {
        look_up::suits(self.format, self.product.digits, pre_pass.safe).then(|| LookUp {
            row: self.b.cells(look_up::ROWS as usize / 2).row().into(),
            scratch: pre_pass.scratch,
            scales: [self.stored_scales(TILE_COLUMNS).row().into(), self.format.half_words(TILE_COLUMNS) as u32],
        })
    }

    pub fn one_token(
        &self,
        pre_pass: &PrePass<'b>,
        look_up: Option<LookUp>,
        [tile, activations]: [Scalar<'b>; 2],
        columns: usize,
    ) {
        let (b, stored) = (self.b, self.stored_scales(columns));
        let digits = look_up.map_or_else(|| pre_pass.define(self.format, tile, columns), Digits::looked_up);
        if look_up.is_none() {
            self.fetch_scales(tile, columns);
        }
        let unit = b.load(activations + self.product.activations().unit_offset(0));
        // What follows a multiplication and needs no sums runs beside it.
        let sums = self.multiply(&digits, [tile, activations, 0u32.scalar(b)], 0..columns / 16, look_up);
        scales::split_half_words(self.b, stored, self.half_words.part(0, self.format.half_words(columns)));
        self.scale_one(&digits, &sums, unit, columns);
    }

    pub fn octet(&self, digits: &Digits, tile: Scalar<'b>, [activations, octet]: [Scalar<'b>; 2], columns: usize) {
        let stored = self.fetch_scales(tile, columns);
        self.units.fetch(octet * OCTET_UNITS_BYTES + activations + self.product.activations().unit_offset(0));
        for half in 0..columns.div_ceil(128) {
            let slices = 8 * half..(columns / 16).min(8 * half + 8);
            let sums = self.multiply(digits, [tile, activations, octet], slices, None);
            if half == 0 {
                scales::split_half_words(self.b, stored, self.half_words.part(0, self.format.half_words(columns)));
            }
            self.scale_octet(digits, &sums, half, columns);
        }
    }

    fn spans_in_half(&self, half: usize, columns: usize) -> Vec<usize> {
        (128 * half / self.format.span..columns.min(128 * half + 128) / self.format.span).collect()
    }

    /// The first of the cells where the matrix unit adds up a slice, within its [`Sums`].
    fn place(&self, slice: usize, group: usize, groups: usize) -> usize {
        let per_32 = 32 / self.format.span;
        match self.product.tokens {
            // Neighbouring instructions go to different blocks of eight rows, which would stall each other otherwise.
            1 => 4 * (slice % per_32 * groups + group) + 2 * (slice / 8),
            _ => 4 * (slice % 8 * per_32 / 2 * groups + group),
        }
    }

    /// Returns the sums of each digit, then those of the ones if they are needed.
    fn multiply(
        &self,
        digits: &Digits,
        operands: [Scalar<'b>; 3],
        slices: std::ops::Range<usize>,
        look_up: Option<LookUp>,
    ) -> Vec<Sums<'b>> {
        let ones = (digits.offset != 0 || self.format.has_minimum()).then(|| (vec![Source::Ones], 1));
        let per_group = 32 / self.format.span * if self.product.tokens == 1 { 4 } else { 16 };
        let (mut passes, mut all) = (Vec::new(), Vec::new());
        for (sources, groups) in digits.digits.iter().map(|digit| (digit.sources.clone(), 2)).chain(ones) {
            let cells = self.work.part(2 * per_group * all.len(), groups * per_group);
            let places =
                slices.clone().flat_map(|slice| (0..groups).map(move |group| self.place(slice, group, groups)));
            let rows: Vec<u16> = places.map(|place| cells.row() + 2 * place as u16).collect();
            passes.extend(sources.into_iter().map(|source| Pass { source, rows: rows.clone() }));
            all.push(Sums { cells, groups });
        }
        let Product { tokens, digits, .. } = self.product;
        let [tile, activations, octet] = operands.map(|scalar| scalar.operand(self.b));
        self.b.add(Statement::Multiply(Multiply { tile, activations, octet, slices, tokens, digits, passes, look_up }));
        all
    }

    /// The vector of a quarter's sums that `slice` went to. `tokens` picks the second four.
    fn vector(&self, sums: Sums<'b>, slice: usize, quarter: usize, tokens: usize) -> Vector<'b> {
        let (group, parity) = if sums.groups == 1 { (0, 0) } else { (quarter % 2, quarter / 2) };
        sums.cells.at(self.place(slice, group, sums.groups) + 2 * tokens + parity)
    }

    /// Joins the digits' sums into S. Small factors go first, so that only the last addition can round.
    fn join(&self, digits: &Digits, sums: &[Sums<'b>], slice: usize, quarter: usize, tokens: usize) -> Vector<'b> {
        let sheets = digits.digits.iter().map(|digit| (digit.factor, digit.unit));
        let terms: Vec<(i32, f32, Vector)> = (sheets.chain([(digits.offset, 1.0)]).zip(sums))
            .map(|((factor, unit), sums)| (factor, unit, self.vector(*sums, slice, quarter, tokens)))
            .collect();
        let add_up = |part: &dyn Fn(i32) -> i32| {
            let mut terms: Vec<_> = terms.iter().map(|&(factor, unit, sum)| (part(factor), unit, sum)).collect();
            terms.sort_by_key(|term| term.0.abs());
            terms.into_iter().filter(|term| term.0 != 0).fold(None, |total, (factor, unit, sum)| {
                let factor = factor as f32 * unit;
                Some(match total {
                    None if factor == 1.0 => sum,
                    _ => sum.exact_mul_add(factor, total.unwrap_or(self.b.constant(0.0))),
                })
            })
        };
        // With 15-bit activations, a large factor that is no power of two would make its product inexact.
        let awkward = self.product.digits == 2 && terms.iter().any(|term| term.0.abs() > 16);
        let joined = match awkward {
            true => add_up(&|f| f.div_euclid(16))
                .zip(add_up(&|f| f.rem_euclid(16)))
                .map(|(high, low)| high.exact_mul_add(16.0, low)),
            false => add_up(&|factor| factor),
        };
        joined.expect("a format has a digit")
    }

    /// Adds `sums * scale` to partial sums.
    fn accumulate<const N: usize>(
        &self,
        partial: Option<[Vector<'b>; N]>,
        sums: [Vector<'b>; N],
        scale: Vector<'b>,
    ) -> Option<[Vector<'b>; N]> {
        // A lone digit is bounded, so whole-number scales give exact products.
        let is_exact = self.product.digits == 1 && matches!(self.format.scales, Scales::Nested { .. });
        if let Some(partial) = partial.filter(|_| is_exact || self.format.fuses(self.product.digits)) {
            return Some(from_fn(|index| sums[index].exact_mul_add(scale, partial[index])));
        }
        let terms = sums.map(|sum| sum * scale);
        Some(partial.map_or(terms, |partial| add(terms, partial)))
    }

    /// Adds a span's `sums * scale` to the open `leg`, and the leg to the `terms` if the span ends it. What that rounds off starts
    /// the next leg, so that the whole is rounded once.
    fn add_span<const N: usize>(
        &self,
        [terms, leg]: [&mut Option<[Vector<'b>; N]>; 2],
        span: usize,
        sums: [Vector<'b>; N],
        scale: Vector<'b>,
    ) {
        if self.product.legs == 1 {
            return *terms = self.accumulate(*terms, sums, scale);
        }
        *leg = self.accumulate(*leg, sums, scale);
        let end = (span + 1) * self.format.span;
        let Some(ended) = leg.take_if(|_| end.is_multiple_of(TILE_COLUMNS / self.product.legs as usize)) else {
            return;
        };
        let Some(before) = terms.replace(ended) else { return };
        let sum = *terms.insert(add(before, ended));
        *leg = (end < TILE_COLUMNS).then(|| add(from_fn(|index| before[index] - sum[index]), ended));
    }

    /// Adds a tile's sums to the totals. `outer` has a nested format's d and dmin.
    fn finish<const N: usize>(
        &self,
        totals: [Vector<'b>; N],
        Partial(terms, minima): Partial<'b, N>,
        units: [Vector<'b>; N],
        outer: &[Vector<'b>],
    ) {
        let terms = terms.expect("a tile has a span");
        let terms = match (outer, minima) {
            ([scale, minimum], Some(minima)) => {
                let (terms, minima) = (multiply(terms, [*scale; N]), multiply(minima, [*minimum; N]));
                multiply(from_fn(|index| terms[index] - minima[index]), units)
            }
            ([scale, ..], _) => multiply(multiply([*scale; N], units), terms),
            ([], minima) => multiply(minima.map_or(terms, |minima| add(terms, minima)), units),
        };
        totals.into_iter().zip(terms).for_each(|(total, term)| total.set(total + term));
    }

    /// Puts the scales of these spans in the factors, and their minima after them.
    fn decode(&self, scales: &ScaleReader<'_, 'b>, spans: &[usize]) {
        let minima = spans.iter().filter(|_| self.format.has_minimum()).map(|&span| scales.minimum(span));
        let mut values = spans.iter().map(|&span| scales.scale(span)).chain(minima);
        let mut cells = self.factors.iter();
        // One instruction spreads two.
        while let pair @ [_, ..] = &values.by_ref().take(2).collect::<Vec<_>>()[..] {
            let spread = || pair.iter().copied().flat_map(Vector::spread).collect();
            let vectors = if self.product.tokens == 1 { pair.to_vec() } else { spread() };
            vectors.into_iter().zip(&mut cells).for_each(|(vector, cell)| cell.set(vector));
        }
    }

    fn outer(&self, scales: &ScaleReader<'_, 'b>) -> Vec<Vector<'b>> {
        let minimum = (scales.is_nested() && self.format.has_minimum()).then(|| scales.outer_minimum());
        scales.is_nested().then(|| scales.outer_scale()).into_iter().chain(minimum).collect()
    }

    fn scale_one(&self, digits: &Digits, sums: &[Sums<'b>], unit: Scalar<'b>, columns: usize) {
        let scales = ScaleReader { format: self.format, half_word: &|index| self.half_words.at(index) };
        let all: Vec<usize> = (0..columns / self.format.span).collect();
        self.decode(&scales, &all);
        let outer = self.outer(&scales);
        let (mut partial, mut leg, per_32) = (Partial::default(), None, 32 / self.format.span);
        for half in 0..columns.div_ceil(128) {
            let first_slices = 8 * half..8 * half + per_32;
            let joined = |slice: usize| from_fn(|quarter| self.join(digits, sums, slice, quarter, 0));
            let by_span: Vec<_> = first_slices.clone().map(|slice| self.b.transpose(joined(slice))).collect();
            let spans = self.spans_in_half(half, columns);
            let row = |vectors: &[[Vector<'b>; 4]], span: usize| [vectors[span % per_32][span / per_32 % 4]];
            for &span in &spans {
                self.add_span([&mut partial.0, &mut leg], span, row(&by_span, span), self.factors.at(span));
            }
            if self.format.has_minimum() {
                let ones: Vec<_> =
                    first_slices.map(|slice| self.vector(sums[sums.len() - 1], slice, 0, 0).spread()).collect();
                for &span in &spans {
                    partial.1 = self.accumulate(partial.1, row(&ones, span), self.factors.at(all.len() + span));
                }
            }
        }
        self.finish([self.totals.at(0)], partial, [self.b.splat(unit)], &outer);
    }

    fn scale_octet(&self, digits: &Digits, sums: &[Sums<'b>], half: usize, columns: usize) {
        let scales = ScaleReader { format: self.format, half_word: &|index| self.half_words.at(index) };
        let spans = self.spans_in_half(half, columns);
        self.decode(&scales, &spans);
        let is_last = 128 * (half + 1) >= columns;
        let outer: Vec<[Vector; 4]> =
            if is_last { self.outer(&scales).into_iter().map(Vector::spread).collect() } else { Vec::new() };
        for quarter in 0..4 {
            let of_quarter = |cells: Cells<'b>, first: usize| [0, 4].map(|tokens| cells.at(first + tokens + quarter));
            let minima = self.format.has_minimum().then(|| of_quarter(self.first_half, 8));
            let kept = Partial(Some(of_quarter(self.first_half, 0)), minima);
            let mut partial = if half == 0 { Partial::default() } else { kept };
            let kept_leg = (self.product.legs > 2).then(|| of_quarter(self.first_half, 8));
            let mut leg = kept_leg.filter(|_| half > 0);
            for (index, &span) in spans.iter().enumerate() {
                let slice = span * self.format.span / 16;
                let factor = |index: usize| self.factors.at(4 * index + quarter);
                // In this order, eight registers are enough.
                if self.format.has_minimum() {
                    let ones = from_fn(|tokens| self.vector(sums[sums.len() - 1], slice, 0, tokens));
                    partial.1 = self.accumulate(partial.1, ones, factor(spans.len() + index));
                }
                let joined = from_fn(|tokens| self.join(digits, sums, slice, quarter, tokens));
                self.add_span([&mut partial.0, &mut leg], span, joined, factor(index));
            }
            if is_last {
                let outer: Vec<Vector> = outer.iter().map(|quarters| quarters[quarter]).collect();
                self.finish(of_quarter(self.totals, 0), partial, [self.units.at(0), self.units.at(1)], &outer);
            } else {
                let flat = |Partial(terms, minima), leg| [terms, minima, leg].into_iter().flatten().flatten();
                flat(kept, kept_leg).zip(flat(partial, leg)).for_each(|(cell, sum)| cell.set(sum));
            }
        }
    }
}
