//! The matrix unit, with bf16 or f16 sources and an f32 Dst, or with integers in both.

use super::unpack::{BF16, BFP4, F16, INT8};
use super::{Surroundings, Tensix, dst};
use crate::memory::DST_ROWS;
use crate::races::units::Unit;
use crate::{Refusal, field};

const SIGN: u32 = 1 << 31;
/// Far enough below any real exponent that a product with a zero counts for nothing.
const ZERO_EXPONENT: i16 = -1024;

/// Sixteen values, cut down to the bits that one fidelity phase multiplies.
#[derive(Clone, Copy)]
struct Operands {
    exponents: [i16; 16],
    digits: [f32; 16],
}

impl Operands {
    #[inline(always)]
    fn new(values: &[u16; 16], digits: impl Fn(u16) -> u16) -> Operands {
        let mut operands = Operands { exponents: [0; 16], digits: [0.0; 16] };
        for (column, &value) in values.iter().enumerate() {
            let exponent = (value >> 7 & 0xFF) as i16;
            operands.exponents[column] = if exponent == 0 { ZERO_EXPONENT } else { exponent };
            let magnitude = f32::from(digits(value & 0x7F | 0x80));
            operands.digits[column] = f32::from_bits(magnitude.to_bits() | u32::from(value & 0x8000) << 16);
        }
        operands
    }

    #[inline(always)]
    fn of_a(values: &[u16; 16], phase: u32) -> Operands {
        Operands::new(values, |digits| if phase & 1 != 0 { digits << 2 & 31 } else { digits >> 3 })
    }

    #[inline(always)]
    fn of_b(values: &[u16; 16], phase: u32) -> Operands {
        Operands::new(values, |digits| if phase & 2 != 0 { (digits & 1) << 6 } else { digits >> 1 })
    }
}

/// The same of an f16 in SrcA or in SrcB. Its exponent has no special value but zero.
fn of_half(value: u16, [is_b, is_low]: [bool; 2]) -> (i16, f32) {
    let (exponent, digits) = ((value >> 10 & 31) as i16, value & 0x3FF | 0x400);
    let digits = [[digits >> 6, digits >> 1 & 31], [digits >> 4, (digits & 15) << 3]][usize::from(is_b)];
    let magnitude = f32::from(digits[usize::from(is_low)]);
    (
        if exponent == 0 { ZERO_EXPONENT } else { exponent + 112 },
        if value & 0x8000 == 0 { magnitude } else { -magnitude },
    )
}

/// What a phase adds to the sum of two exponents.
fn bias(phase: u32) -> i16 {
    -127 - 5 * i16::from(phase & 1 != 0) - 7 * i16::from(phase & 2 != 0)
}

/// For each column, an exponent and digits.
type Products = [(i16, f32); 16];

fn products_of_bf16(a: &[u16; 16], b: &[u16; 16], phase: u32) -> Products {
    let (a, b) = (Operands::of_a(a, phase), Operands::of_b(b, phase));
    std::array::from_fn(|at| (a.exponents[at] + b.exponents[at] + bias(phase), a.digits[at] * b.digits[at]))
}

/// A zero still has an exponent here, to which Dst is aligned.
fn products_of_halves(a: &[u16; 16], b: &[u16; 16], phase: u32) -> Products {
    std::array::from_fn(|at| {
        let (a, b) = (of_half(a[at], [false, phase & 1 != 0]), of_half(b[at], [true, phase & 2 != 0]));
        let product = if a.0.min(b.0) < 0 { (2 * 112, 0.0) } else { (a.0 + b.0, a.1 * b.1) };
        (product.0 + bias(phase), product.1)
    })
}

/// For each column, the exponent of the largest of eight products, and their sum with each rounded to its last place.
fn sum_of_eight(a: &[Operands], b: &Operands, first: usize, bias: i16) -> ([i16; 16], [f32; 16]) {
    // Adding and taking away this rounds to a whole number. The nudge sends ties away from zero, and is too small to
    // carry anything else of 12 bits over a half.
    const ROUND: f32 = 12_582_912.0;
    const NUDGE: u32 = 1 << 2;
    let (mut largest, mut sums) = ([0; 16], [0.0; 16]);
    for (a, &exponent) in a[first..first + 8].iter().zip(&b.exponents[first..]) {
        largest.iter_mut().zip(a.exponents).for_each(|(largest, own)| *largest = (own + exponent + bias).max(*largest));
    }
    for (k, a) in a.iter().enumerate().skip(first).take(8) {
        for column in 0..16 {
            let below = (largest[column] - (a.exponents[column] + b.exponents[k] + bias)).min(30);
            let scale = f32::from_bits(u32::from((127 - below) as u16) << 23 | NUDGE);
            sums[column] += (a.digits[column] * b.digits[k] * scale + ROUND) - ROUND;
        }
    }
    (largest, sums)
}

/// Adds two sums of products to an f32 as the matrix unit does, which is not as IEEE does.
fn accumulate(old: u32, sums: [(i16, f32); 2]) -> u32 {
    let old_exponent = field(old, 23, 8) as i32;
    let top = old_exponent.max(sums[0].0.into()).max(sums[1].0.into());
    // Ties go up here, but away from zero for the old value.
    let align = |value: i64, exponent: i32| {
        let shift = (top - exponent).min(40);
        (2 * value + (1 << shift)) >> (shift + 1)
    };
    let kept = if old_exponent == 0 { 0 } else { align((old & 0x7F_FFFF | 0x80_0000).into(), old_exponent) };
    let mut total = if old & SIGN == 0 { kept } else { -kept };
    for (exponent, sum) in sums.into_iter().filter(|&(exponent, _)| exponent > 0) {
        total += align((sum as i64) << 13, exponent.into());
    }
    if total == 0 {
        return 0;
    }
    let magnitude = total.unsigned_abs() as u32;
    let excess = 8 - magnitude.leading_zeros() as i32;
    let digits = if excess > 0 { (magnitude + (1 << (excess - 1))) >> excess } else { magnitude << -excess };
    let sign = if total < 0 { SIGN } else { 0 };
    match top + excess + (digits >> 24) as i32 {
        ..=0 => 0,
        255.. => sign | 0x7F80_0000,
        exponent => sign | (exponent as u32) << 23 | digits & 0x7F_FFFF,
    }
}

/// What adding nothing does to a word.
fn tidy(old: u32) -> u32 {
    match field(old, 23, 8) {
        0 => 0,
        255 => old & 0xFF80_0000,
        _ => old,
    }
}

impl Tensix {
    pub(super) fn matrix_instruction(
        &mut self,
        index: usize,
        word: u32,
        around: &Surroundings,
    ) -> Result<bool, Refusal> {
        let rows = &mut self.threads[index].rows;
        let steps = [(0, 6, 63), (1, 10, 63), (2, 14, 1023)];
        match word >> 24 {
            0x10 => self.clear_dst(index, word, around)?,
            0x36 => {
                require!(field(word, 22, 2) != 0, "a CLEARDVALID must name a bank");
                self.release(index, word, 0, self.threads[index].time)?;
            }
            0x37 => {
                require!(field(word, 18, 2) & !word == 0, "SETRWC returns a counter that it does not select");
                for (which, low, mask) in steps.into_iter().filter(|(which, ..)| word >> which & 1 != 0) {
                    match word >> (18 + which) & 1 {
                        0 => rows[which].set(field(word, low, 4)),
                        _ => rows[which].add_to_mark(field(word, low, 4), mask),
                    }
                }
                if word & 8 != 0 {
                    rows[3].set(0);
                }
                self.release_unless_disabled(index, word, self.threads[index].time)?;
            }
            0x38 => {
                for (which, low, mask) in steps {
                    match word >> (18 + which) & 1 {
                        0 => rows[which].add(field(word, low, 4), mask),
                        _ => rows[which].add_to_mark(field(word, low, 4), mask),
                    }
                }
            }
            _ => return self.multiply(index, word, around),
        }
        Ok(true)
    }

    fn clear_dst(&mut self, index: usize, word: u32, around: &Surroundings) -> Result<(), Refusal> {
        let (thread, place) = (&mut self.threads[index], field(word, 0, 10) as usize);
        let rows = match field(word, 17, 4) {
            0b0110 => {
                let in_upper_half = thread.dst_row(0)? & 768 != 0 && self.configuration.of(thread)?.get(220)? & 8 == 0;
                let base = thread.dst_row(0)?;
                require!((base + place >= 256) == (base >= 256), "this ZEROACC's row number changes its half of Dst");
                thread.apply_address_mode(field(word, 14, 3), true)?;
                dst::rows(16 * place + if in_upper_half { 256 } else { 0 }, 16)?
            }
            0b1000 | 0b1010 => dst::rows(256 * place, 256)?,
            0b1100 | 0b1110 => dst::rows(place, DST_ROWS)?,
            _ => refuse!("ZEROACC must clear 16 rows of 32-bit Dst, a half, or all: a card clears single rows wrongly"),
        };
        if let Some(hazards) = &mut self.hazards {
            let issued = hazards.issue(index, Unit::Matrix);
            hazards.clear_dst(issued, rows.clone())?;
        }
        self.dst.clear(rows);
        let start = self.enter(index, Unit::Matrix, 0);
        self.occupy(index, Unit::Matrix, start + 1, start + around.parameters.matrix_latency);
        Ok(())
    }

    #[inline(always)]
    fn release_unless_disabled(&mut self, index: usize, word: u32, time: u64) -> Result<(), Refusal> {
        if field(word, 22, 2) == 0 {
            Ok(())
        } else {
            self.release(index, word, self.threads[index].settings.get(7)?, time)
        }
    }

    /// Moves on to the other banks, and gives those that are not `kept` back to the unpackers.
    fn release(&mut self, index: usize, word: u32, kept: u32, time: u64) -> Result<(), Refusal> {
        for (which, source) in self.sources.iter_mut().enumerate().filter(|(which, _)| word >> (22 + which) & 1 != 0) {
            let bank = source.matrix_bank;
            if kept >> which & 1 == 0 {
                require!(source.with_matrix_unit[bank], "the matrix unit releases a bank of Src that it does not hold");
                if let Some(hazards) = &self.hazards {
                    let arrived = hazards.finished[index].includes(&hazards.banks[which][bank]);
                    require!(arrived, "race: a bank of Src is released with no wait for the unpacker that fills it");
                }
                source.with_matrix_unit[bank] = false;
                source.handed_over[bank] = time.max(source.handed_over[bank]) + 1;
            }
            source.matrix_bank ^= 1;
        }
        Ok(())
    }

    /// MVMUL, GAPOOL and ELWMUL, and for its time alone ELWADD.
    fn multiply(&mut self, index: usize, word: u32, around: &Surroundings) -> Result<bool, Refusal> {
        if !self.sources.iter().all(|source| source.with_matrix_unit[source.matrix_bank]) {
            return Ok(false);
        }
        let (count, mode) = match word >> 24 {
            0x26 => (8, field(word, 14, 3)),
            0x34 if word & 1 << 19 != 0 => (4, field(word, 15, 3)),
            0x27 if word & 0x28_0000 == 0 => (8, field(word, 14, 3)),
            0x27 | 0x28 if !self.arithmetic => (8, field(word, 14, 3)),
            _ => refuse!("the arithmetic of the Tensix instruction {word:#010x} is not modelled"),
        };
        let thread = &self.threads[index];
        let state = self.configuration.of(thread)?;
        let formats = state.expect(1, 0x2000_0000, 0x2000_0000)?;
        let takes_integers = formats >> 31 != 0;
        state.expect(0, 0x10, 0)?;
        state.expect(2, 1, 0)?;
        let takes_halves = word >> 24 == 0x27 && self.sources.iter().all(|it| it.formats[it.matrix_bank] == F16);
        for (which, source) in self.sources.iter().enumerate() {
            let stated = thread.settings.get(2 + which)? & 1 != 0;
            let format =
                if stated { field(formats, 17 + 4 * which as u32, 4) } else { source.formats[source.matrix_bank] };
            if takes_halves && !takes_integers && format == F16 {
                continue;
            }
            let is_known = if takes_integers { format == INT8 } else { matches!(format, 0 | BF16..=BFP4) };
            require!(is_known, "the matrix unit cannot take format {format}");
            let held = source.formats[source.matrix_bank];
            require!(matches!(held, F16 | INT8) == takes_integers, "format {held} read as {format} is not modelled");
        }
        let (a_row, b_row) = (thread.rows[0].get("SrcA row")? as usize, thread.rows[1].get("SrcB row")? as usize);
        let (rows, phase) = (dst::rows(thread.dst_row(word)?, count)?, thread.rows[3].get("fidelity phase")?);
        let (is_elementwise, a_rows) = if word >> 24 == 0x27 { (true, 8) } else { (false, 16) };
        require!(
            a_row % a_rows == 0 && b_row % 8 == 0 && (rows.start | word as usize) & (count - 1) == 0,
            "rows {a_row} of SrcA, {b_row} of SrcB and {} of Dst must be multiples of {a_rows}, 8 and {count}",
            rows.start
        );
        if let (Some(hazards), Some(races)) = (&mut self.hazards, &around.races) {
            require!(races.rules.full_power, "the matrix unit gives wrong results unless the chip is at full power");
            require!(!self.dst_may_be_gated, "Dst's clock may be gated: write 0 to 0xffb12240 first");
            for (which, source) in self.sources.iter().enumerate() {
                hazards.finished[index].learn(&hazards.banks[which][source.matrix_bank]);
            }
            let issued = hazards.issue(index, Unit::Matrix);
            hazards.use_state(issued, state.id)?;
            hazards.use_dst(issued, rows.clone(), true)?;
        }
        if self.arithmetic && takes_integers {
            self.add_integer_products(a_row, b_row, rows.clone(), phase);
        } else if self.arithmetic && is_elementwise {
            let products = if takes_halves { products_of_halves } else { products_of_bf16 };
            self.add_elementwise([a_row, b_row], rows.clone(), word & 1 << 20 != 0, |a, b| products(a, b, phase));
        } else if self.arithmetic {
            self.add_products(a_row, b_row, rows.clone(), phase);
        }

        let (parameters, block, half) = (around.parameters, rows.start / 8, rows.start / 256);
        let arrived = self.sources.iter().map(|source| source.handed_over[source.matrix_bank]).fold(0, u64::max);
        let earliest =
            arrived.max(self.dst.block_ready[block]).max(self.dst.last_vector[half] + parameters.dst_turnaround);
        let start = self.enter(index, Unit::Matrix, earliest);
        (self.dst.block_ready[block], self.dst.last_matrix[half]) = (start + parameters.matrix_latency, start);
        self.occupy(index, Unit::Matrix, start + 1, start + parameters.matrix_latency);
        self.threads[index].apply_address_mode(mode, true)?;
        self.release_unless_disabled(index, word, start)?;
        Ok(true)
    }

    /// The phases take the upper 3 or the lower 5 of SrcA's 8 bits, and the upper 6 or the lower 4 of SrcB's 10. Dst has a
    /// sign and a magnitude, which saturates.
    fn add_integer_products(&mut self, a_row: usize, b_row: usize, rows: std::ops::Range<usize>, phase: u32) {
        let [a, b] = [0, 1].map(|which| &self.sources[which].banks[self.sources[which].matrix_bank]);
        let is_hostile = self.hazards.is_some();
        let number = |value: u16, bits: u16| {
            // A card's result is unknown with any other exponent than 16, which ttsim ignores. Rows that nobody uses may have one.
            let is_zero = value & 0x7C00 == 0 || is_hostile && value & 0x7C00 != 16 << 10;
            let magnitude = if is_zero { 0 } else { i32::from(value & bits) };
            if value & 0x8000 == 0 { magnitude } else { -magnitude }
        };
        let (a_bits, b_bits) = (if phase & 1 != 0 { 0x1F } else { 0xE0 }, if phase & 2 != 0 { 0xF } else { 0x3F0 });
        let a: [[i32; 16]; 16] = std::array::from_fn(|k| a[a_row + k].map(|value| number(value, a_bits)));
        for (row, b) in rows.zip(&b[b_row..]) {
            let mut sums = [0; 16];
            for (a, b) in a.iter().zip(b.map(|value| number(value, b_bits))) {
                sums.iter_mut().zip(a).for_each(|(sum, a)| *sum += a * b);
            }
            let old = *self.dst.row(row);
            *self.dst.row_to_write(row) = std::array::from_fn(|column| {
                let magnitude = (old[column] & !SIGN) as i32;
                let total = if old[column] & SIGN == 0 { magnitude } else { -magnitude }.saturating_add(sums[column]);
                total as u32 & SIGN | total.unsigned_abs().min(!SIGN)
            });
        }
    }

    fn add_elementwise(
        &mut self,
        [a_row, b_row]: [usize; 2],
        rows: std::ops::Range<usize>,
        broadcasts: bool,
        products: impl Fn(&[u16; 16], &[u16; 16]) -> Products,
    ) {
        let [a, b] = [0, 1].map(|which| &self.sources[which].banks[self.sources[which].matrix_bank]);
        for (index, row) in rows.enumerate() {
            let (products, old) =
                (products(&a[a_row + index], &b[b_row + if broadcasts { 0 } else { index }]), *self.dst.row(row));
            *self.dst.row_to_write(row) = std::array::from_fn(|at| accumulate(old[at], [products[at], (0, 0.0)]));
        }
    }

    fn add_products(&mut self, a_row: usize, b_row: usize, rows: std::ops::Range<usize>, phase: u32) {
        let [a, b] = [0, 1].map(|which| &self.sources[which].banks[self.sources[which].matrix_bank]);
        let a: [Operands; 16] = std::array::from_fn(|k| Operands::of_a(&a[a_row + k], phase));
        for (row, b) in rows.zip(&b[b_row..]) {
            let mut words = *self.dst.row(row);
            if b.iter().fold(0, |all, value| all | value) & 0x7F80 == 0 {
                words = words.map(tidy);
            } else {
                let b = Operands::of_b(b, phase);
                let halves = [0, 8].map(|first| sum_of_eight(&a, &b, first, bias(phase)));
                for (column, word) in words.iter_mut().enumerate() {
                    *word = accumulate(*word, [0, 1].map(|half| (halves[half].0[column], halves[half].1[column])));
                }
            }
            *self.dst.row_to_write(row) = words;
        }
    }
}
