//! One tile of the product: its integer sums, and the scale stage that adds them to the band's totals.
//!
//! A vector of Dst has only 8 of a band's 32 outputs to a row, so the outputs come in four *quarters*: the even ones of
//! group 0, the even ones of group 1, then the odd ones likewise. With one token, the four rows of a vector of sums are
//! four spans, and a transposition gives one vector per span with a quarter in each row. With eight tokens the rows are
//! tokens and stay so, and it is the scales that are spread out to match.

use vttc_plan::Product;
use vttc_plan::tile::{Format, Scales, TILE_COLUMNS};

use super::digits::{self, Digits};
use super::scales::ScaleReader;
use crate::builder::{Builder, IntoScalar, Multiply, Pass, Scalar, Slots, Source, Step, Vector};

pub struct Stage<'b> {
    b: &'b Builder,
    format: &'static Format,
    product: Product,
    /// For the pre-pass, then the sums and the spread scales.
    pub work: Slots<'b>,
    half_words: Slots<'b>,
    /// One vector, or one for each quarter of each four tokens.
    pub totals: Slots<'b>,
    /// Like the totals: the first half's sums of terms, and of minima.
    first_half: Slots<'b>,
    units: Slots<'b>,
}

/// Where the sums of one digit, or of the ones, lie.
#[derive(Clone, Copy)]
struct Sums<'b> {
    slots: Slots<'b>,
    /// 2 for a digit, and 1 for the ones.
    groups: usize,
}

/// Terms and minima so far.
#[derive(Clone, Copy, Default)]
struct Partial<'b>(Option<Vector<'b>>, Option<Vector<'b>>);

impl<'b> Stage<'b> {
    pub fn new(b: &'b Builder, format: &'static Format, product: &Product) -> Stage<'b> {
        let vectors = if product.tokens == 1 { 1 } else { 8 };
        let kinds = 1 + usize::from(format.has_minimum());
        let spans = 128 / format.span;
        let wide = spans * (8 * digits::digit_count(format) + 4 + 4 * kinds);
        Stage {
            b,
            format,
            product: *product,
            work: b.slots(wide.max(digits::SLOTS)),
            half_words: b.slots(format.half_words(TILE_COLUMNS)),
            totals: b.slots(vectors),
            first_half: b.slots(vectors * kinds),
            units: b.slots(4),
        }
    }

    pub fn record(
        &self,
        digits: &Digits,
        tile: Scalar<'b>,
        activations: Scalar<'b>,
        units: Scalar<'b>,
        columns: usize,
    ) {
        self.split_half_words(tile, columns);
        let half_word = |index: usize| self.half_words.at(index);
        let scales = ScaleReader { format: self.format, half_word: &half_word };
        let multiply = |slices: std::ops::Range<usize>| self.multiply(digits, tile, activations, slices);
        if self.product.tokens == 1 {
            let unit = self.b.load(units);
            let sums = multiply(0..columns / 16);
            return self.one_token(digits, &sums, &scales, unit, columns);
        }
        self.units.fetch(units);
        for half in 0..columns.div_ceil(128) {
            let sums = multiply(8 * half..(columns / 16).min(8 * half + 8));
            self.eight_tokens(digits, &sums, &scales, half, columns);
        }
    }

    /// Gives each half-word of the scales a vector with a quarter in each row.
    fn split_half_words(&self, tile: Scalar<'b>, columns: usize) {
        let count = self.format.half_words(columns);
        let stored = self.work.part(0, 2 * count.div_ceil(4));
        stored.fetch_rows(tile + self.format.scales_offset(columns), count);
        let quarters = |run: usize| [0, 1].map(|parity| stored.at(2 * run + parity)).map(|both| [both, both >> 16]);
        for first in (0..count.div_ceil(4)).step_by(2) {
            let runs: Vec<_> = (first..count.div_ceil(4).min(first + 2)).map(quarters).collect();
            let split: Vec<Vector> =
                runs.into_iter().flat_map(|[[a, b], [c, d]]| self.b.transpose([a, b, c, d])).collect();
            (4 * first..count).zip(split).for_each(|(index, vector)| self.half_words.at(index).set(vector));
        }
    }

    /// The first of the slots where the matrix unit adds up a slice, within its [`Sums`].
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
        tile: Scalar<'b>,
        activations: Scalar<'b>,
        slices: std::ops::Range<usize>,
    ) -> Vec<Sums<'b>> {
        let ones = (digits.offset != 0 || self.format.has_minimum()).then(|| (vec![Source::Ones], 1));
        let per_group = 32 / self.format.span * if self.product.tokens == 1 { 4 } else { 16 };
        let (mut passes, mut all) = (Vec::new(), Vec::new());
        for (sources, groups) in digits.digits.iter().map(|digit| (digit.sources.clone(), 2)).chain(ones) {
            let slots = self.work.part(2 * per_group * all.len(), groups * per_group);
            let places =
                slices.clone().flat_map(|slice| (0..groups).map(move |group| self.place(slice, group, groups)));
            let rows: Vec<u16> = places.map(|place| slots.row() + 2 * place as u16).collect();
            passes.extend(sources.into_iter().map(|source| Pass { source, rows: rows.clone() }));
            all.push(Sums { slots, groups });
        }
        let Product { tokens, digits, .. } = self.product;
        let (tile, activations) = (tile.operand(self.b), activations.operand(self.b));
        self.b.step(Step::Multiply(Multiply { tile, activations, slices, tokens, digits, passes }));
        all
    }

    /// The vector of a quarter's sums that `slice` went to. `tokens` picks the second four.
    fn vector(&self, sums: Sums<'b>, slice: usize, quarter: usize, tokens: usize) -> Vector<'b> {
        let (group, parity) = if sums.groups == 1 { (0, 0) } else { (quarter % 2, quarter / 2) };
        sums.slots.at(self.place(slice, group, sums.groups) + 2 * tokens + parity)
    }

    /// Joins the digits' sums into S. Small factors go first, so that only the last step can round.
    fn join(&self, digits: &Digits, sums: &[Sums<'b>], slice: usize, quarter: usize, tokens: usize) -> Vector<'b> {
        // The sums of a plane of 2 bits come out four times too large.
        let planes = digits.digits.iter().map(|digit| (digit.factor, if digit.bits == 2 { 0.25 } else { 1.0 }));
        let terms: Vec<(i32, f32, Vector)> = (planes.chain([(digits.offset, 1.0)]).zip(sums))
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

    /// Adds `sum * scale` to a partial sum, in one instruction if weights up to `weight` keep the product exact.
    fn accumulate(
        &self,
        partial: Option<Vector<'b>>,
        sum: Vector<'b>,
        scale: Vector<'b>,
        weight: i64,
    ) -> Option<Vector<'b>> {
        let largest_sum = weight * self.format.span as i64 * if self.product.digits == 1 { 1016 } else { 16256 };
        let exact = match self.format.scales {
            Scales::Nested { bits, step, .. } => (largest_sum * i64::from(step)) << bits <= 1 << 24,
            _ => false,
        };
        partial
            .filter(|_| exact)
            .map(|partial| sum.exact_mul_add(scale, partial))
            .or_else(|| sum.times_onto(scale, partial))
    }

    fn largest_weight(&self) -> i64 {
        let largest = |values: &[i8]| values.iter().map(|value| i64::from(*value).abs()).max().unwrap_or(0);
        self.format.planes.iter().map(|plane| largest(&plane.values)).sum()
    }

    /// Adds a tile's halves to a total. `outer` has a nested format's d and dmin.
    fn finish(&self, total: Vector<'b>, halves: &[Partial<'b>], unit: Vector<'b>, outer: &[Vector<'b>]) {
        let terms = halves.iter().filter_map(|half| half.0).reduce(|a, b| a + b).expect("a tile has a span");
        let minima = halves.iter().filter_map(|half| half.1).reduce(|a, b| a + b);
        let term = match (outer, minima) {
            ([scale, minimum], Some(minima)) => *scale * unit * terms - *minimum * unit * minima,
            ([scale, ..], _) => *scale * unit * terms,
            ([], minima) => minima.map_or(terms, |minima| terms + minima) * unit,
        };
        total.set(total + term);
    }

    fn outer(&self, scales: &ScaleReader<'_, 'b>) -> Vec<Vector<'b>> {
        let minimum = (scales.is_nested() && self.format.has_minimum()).then(|| scales.outer_minimum());
        scales.is_nested().then(|| scales.outer_scale()).into_iter().chain(minimum).collect()
    }

    fn one_token(
        &self,
        digits: &Digits,
        sums: &[Sums<'b>],
        scales: &ScaleReader<'_, 'b>,
        unit: Scalar<'b>,
        columns: usize,
    ) {
        let mut halves = Vec::new();
        for half in 0..columns.div_ceil(128) {
            let mut partial = Partial::default();
            let spans: Vec<usize> = self.format.spans_in_half(half, columns).collect();
            for spans in spans.chunks(spans.len() * self.format.span / 32) {
                let slice = spans[0] * self.format.span / 16;
                let joined = std::array::from_fn(|quarter| self.join(digits, sums, slice, quarter, 0));
                let by_span = self.b.transpose(joined);
                let ones = self.format.has_minimum().then(|| self.vector(sums[sums.len() - 1], slice, 0, 0).spread());
                for (row, &span) in spans.iter().enumerate() {
                    partial.0 = self.accumulate(partial.0, by_span[row], scales.scale(span), self.largest_weight());
                    if let Some(ones) = ones {
                        partial.1 = self.accumulate(partial.1, ones[row], scales.minimum(span), 1);
                    }
                }
            }
            halves.push(partial);
        }
        let outer = self.outer(scales);
        self.finish(self.totals.at(0), &halves, self.b.splat(unit), &outer);
    }

    fn eight_tokens(
        &self,
        digits: &Digits,
        sums: &[Sums<'b>],
        scales: &ScaleReader<'_, 'b>,
        half: usize,
        columns: usize,
    ) {
        let spans: Vec<usize> = self.format.spans_in_half(half, columns).collect();
        let (per_half, kinds) = (128 / self.format.span, 1 + usize::from(self.format.has_minimum()));
        let spread = self.work.part(per_half * (8 * digits.digits.len() + 4), 4 * per_half * kinds);
        let wanted = spans
            .iter()
            .map(|&span| (span, false))
            .chain(spans.iter().map(|&span| (span, true)).filter(|_| kinds == 2));
        let wanted: Vec<(usize, bool)> = wanted.collect();
        for (pair, wanted) in wanted.chunks(2).enumerate() {
            let values: Vec<Vector> =
                wanted.iter().map(|&(span, min)| if min { scales.minimum(span) } else { scales.scale(span) }).collect();
            let quarters: Vec<Vector> = values.into_iter().flat_map(Vector::spread).collect();
            quarters.into_iter().enumerate().for_each(|(index, quarter)| spread.at(8 * pair + index).set(quarter));
        }

        let is_last = 128 * (half + 1) >= columns;
        let outer: Vec<[Vector; 4]> =
            if is_last { self.outer(scales).into_iter().map(Vector::spread).collect() } else { Vec::new() };
        for quarter in 0..4 {
            let mut partials = [Partial::default(); 2];
            for (index, &span) in spans.iter().enumerate() {
                let slice = span * self.format.span / 16;
                let joined = [0, 1].map(|tokens| self.join(digits, sums, slice, quarter, tokens));
                for (tokens, partial) in partials.iter_mut().enumerate() {
                    partial.0 = self.accumulate(
                        partial.0,
                        joined[tokens],
                        spread.at(4 * index + quarter),
                        self.largest_weight(),
                    );
                    if kinds == 2 {
                        let ones = self.vector(sums[sums.len() - 1], slice, 0, tokens);
                        partial.1 = self.accumulate(partial.1, ones, spread.at(4 * (spans.len() + index) + quarter), 1);
                    }
                }
            }
            for (tokens, partial) in partials.into_iter().enumerate() {
                let index = 4 * tokens + quarter;
                let kept =
                    Partial(Some(self.first_half.at(index)), (kinds == 2).then(|| self.first_half.at(8 + index)));
                if is_last {
                    let outer: Vec<Vector> = outer.iter().map(|quarters| quarters[quarter]).collect();
                    self.finish(self.totals.at(index), &[kept, partial][1 - half..], self.units.at(2 * tokens), &outer);
                } else {
                    kept.0
                        .zip(partial.0)
                        .into_iter()
                        .chain(kept.1.zip(partial.1))
                        .for_each(|(slot, sum)| slot.set(sum));
                }
            }
        }
    }

    /// Gives each token two slots, whose first two rows are its 32 outputs in order.
    pub fn arrange_by_token(&self, out: Slots<'b>) {
        if self.product.tokens == 1 {
            let [.., third, fourth] = self.totals.at(0).spread();
            out.at(1).set(self.b.stack([third, fourth, third, fourth]));
            return out.at(0).set(self.totals.at(0));
        }
        for tokens in 0..2 {
            let quarter = |index: usize| self.totals.at(4 * tokens + index);
            let by_token = [0, 2].map(|even| self.b.transpose([0, 1, 0, 1].map(|group| quarter(even + group))));
            for (parity, vectors) in by_token.into_iter().enumerate() {
                (0..4).for_each(|token| out.at(2 * (4 * tokens + token) + parity).set(vectors[token]));
            }
        }
    }
}
