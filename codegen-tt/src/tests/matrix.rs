//! Lane programs that multiply on the matrix unit.

use vttc_kernels::Builder;
use vttc_plan::lane::{CELLS, DigitShape, Packing};
use vttc_testkit::Random;

use super::{ITEMS, Trial, assert_give, run};

/// Rows and depths. Between them they end both inside and at the end of a first, a second and a later bank of each source.
const SHAPES: [(usize, usize); 8] = [(8, 16), (8, 128), (16, 64), (24, 80), (32, 64), (56, 256), (64, 144), (456, 32)];

fn words(values: &[i32]) -> Vec<u32> {
    values.iter().map(|&value| (value as f32).to_bits()).collect()
}

/// Packs the upper halves, which are bf16.
fn halves(words: &[u32]) -> Vec<u32> {
    words.as_chunks().0.iter().map(|[low, high]| low >> 16 | high & 0xFFFF_0000).collect()
}

fn whole_numbers(random: &mut Random, count: usize, largest: usize) -> Vec<i32> {
    (0..count).map(|_| random.below(2 * largest + 1) as i32 - largest as i32).collect()
}

fn add_product(sums: &mut [i32], left: &[i32], right: &[i32]) {
    let rows = sums.len() / 16;
    for (index, sum) in sums.iter_mut().enumerate() {
        let term = |k: usize| left[(k / 16 * rows + index / 16) * 16 + k % 16] * right[16 * k + index % 16];
        *sum += (0..right.len() / 16).map(term).sum::<i32>();
    }
}

/// Doubles the sums, adds one product for each round up to the item's index, and takes away a temporary from before.
fn accumulating((rows, depth): (usize, usize)) -> (Trial, Vec<Vec<u32>>) {
    let mut random = Random::new((rows * depth) as u64);
    let start = whole_numbers(&mut random, 16 * rows, 1 << 20);
    let mut round =
        |_| [(rows * depth, 127), (depth * 16, 31)].map(|(count, most)| whole_numbers(&mut random, count, most));
    let rounds: Vec<[Vec<i32>; 2]> = (0..ITEMS).map(&mut round).collect();
    let expected = (1..=ITEMS as usize).map(|count| {
        let mut sums: Vec<i32> = start.iter().map(|sum| 2 * sum).collect();
        for [left, right] in &rounds[..count] {
            add_product(&mut sums, left, right);
            sums.iter_mut().for_each(|sum| *sum -= 6);
        }
        [words(&sums), words(&[5; 64])].concat()
    });
    let expected = expected.collect();
    let input = [words(&start), halves(&words(&rounds.concat().concat()))].concat();
    let body = move |b: &Builder, input: u32, output: u32| {
        // The cells on both sides must keep their values, and the sums would not be aligned right after these.
        let (before, sums, after) = (b.cells(2), b.matrix_cells(rows), b.cells(2));
        before.fill(2.0);
        after.fill(5.0);
        sums.fetch(input);
        sums.iter().for_each(|sum| sum.set(sum * before.at(1)));
        b.each(b.item() + 1u32, |round| {
            let left = round * (2 * (rows + 16) * depth) + (input + sums.bytes() as u32);
            let six = before.at(0) * 3.0;
            sums.matrix_mul_add(left, left + 2 * rows * depth, depth);
            sums.iter().for_each(|sum| sum.set(sum - six));
        });
        sums.flush(output);
        after.flush(output + sums.bytes() as u32);
    };
    (Trial { input, output_words: 16 * rows + 64, body: Box::new(body) }, expected)
}

#[test]
fn whole_numbers_are_multiplied_exactly() {
    assert_give(SHAPES.map(accumulating));
}

/// As attention would: the program packs both matrices itself, and the left one is the result of an earlier product.
#[test]
fn a_program_multiplies_what_it_has_just_packed_or_stored() {
    let mut random = Random::new(1);
    let (left, mut right) = (whole_numbers(&mut random, 8 * 16, 2), whole_numbers(&mut random, 16 * 16, 3));
    let input = words(&[&left[..], &right].concat());
    let (mut first, mut second) = (vec![0; 8 * 16], vec![0; 8 * 16]);
    add_product(&mut first, &left, &right);
    right[..2].copy_from_slice(&[31, -17]);
    add_product(&mut second, &first, &right);
    let body = |b: &Builder, input: u32, output: u32| {
        let (both, sums, left) = (b.cells(12), b.matrix_cells(8), b.scratch(24 * 32));
        let right = left + 8 * 32;
        both.fetch(input);
        both.flush_as(left, Packing::Bf16);
        sums.fill(0.0);
        sums.matrix_mul_add(left, right, 16);
        sums.flush_as(left, Packing::Bf16);
        sums.fill(0.0);
        b.store(right, halves(&words(&[31, -17]))[0]);
        sums.matrix_mul_add(left, right, 16);
        // This must wait until the unit has its operands.
        b.store(right, 0u32);
        sums.flush(output);
    };
    assert_give([(Trial { input, output_words: 8 * 16, body: Box::new(body) }, vec![words(&second); ITEMS as usize])]);
}

/// A product is at most 1000 * 255, and 64 of them stay below 2^24.
#[test]
fn wider_numbers_are_multiplied_exactly_as_digits() {
    const SIDE: usize = 64;
    let mut random = Random::new(2);
    let (left, right) = (whole_numbers(&mut random, SIDE * SIDE, 1000), whole_numbers(&mut random, SIDE * 16, 255));
    let mut expected = vec![0; SIDE * 16];
    add_product(&mut expected, &left, &right);
    let digits = |values: &[i32], base: i32| -> Vec<i32> {
        values.iter().map(|value| value / base * base).chain(values.iter().map(|value| value % base)).collect()
    };
    let input = halves(&words(&[digits(&left, 128), digits(&right, 32)].concat()));
    let body = |b: &Builder, input: u32, output: u32| {
        let (sums, [left_bytes, right_bytes]) = (b.matrix_cells(SIDE), [SIDE, 16].map(|side| (2 * SIDE * side) as u32));
        sums.fill(0.0);
        for (left, right) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            sums.matrix_mul_add(input + left * left_bytes, input + 2 * left_bytes + right * right_bytes, SIDE);
        }
        sums.flush(output);
    };
    let trial = Trial { input, output_words: SIDE * 16, body: Box::new(body) };
    assert_give([(trial, vec![words(&expected); ITEMS as usize])]);
}

/// The product replaces what was in the last cells of Dst.
fn of_digits(shape: DigitShape) -> (Trial, Vec<Vec<u32>>) {
    let DigitShape { rows, depth, columns, digits, transposes } = shape;
    let [rows, depth, columns] = [rows, depth, columns].map(usize::from);
    let mut random = Random::new((rows * 7 + depth * 3 + columns) as u64);
    let mut matrix = |faces: usize, digits: u8, largest: usize| {
        let whole = whole_numbers(&mut random, 256 * faces, if digits == 1 { 31 } else { largest });
        let cut = |face: &[i32]| -> Vec<i32> {
            let low = face.iter().map(|value| value % 32);
            face.iter().map(|value| value / 32 * 32).filter(|_| digits == 2).chain(low).collect()
        };
        let stored: Vec<i32> = whole.chunks(256).flat_map(cut).collect();
        (whole, halves(&words(&stored)))
    };
    let (left, left_words) = matrix(rows * depth, digits[0], 1000 / depth);
    let (right, right_words) = matrix(columns * depth, digits[1], 1000);
    let entry = |index: usize| -> i32 {
        let (face, row, column) = (index / 256, index / 16 % 16, index % 16);
        let term = |k: usize| {
            let within = if transposes { 16 * column + k % 16 } else { 16 * (k % 16) + column };
            left[256 * (face % rows * depth + k / 16) + 16 * row + k % 16]
                * right[256 * (face / rows * depth + k / 16) + within]
        };
        (0..16 * depth).map(term).sum()
    };
    let expected = words(&(0..256 * rows * columns).map(entry).collect::<Vec<_>>());
    let right_at = 4 * left_words.len() as u32;
    let body = move |b: &Builder, input: u32, output: u32| {
        let sums = b.cells(232).part(232 - 8 * rows * columns, 8 * rows * columns);
        sums.fill(7.0);
        sums.digit_product(shape, input, input + right_at);
        sums.flush(output);
    };
    let trial = Trial { input: [left_words, right_words].concat(), output_words: expected.len(), body: Box::new(body) };
    (trial, vec![expected; ITEMS as usize])
}

#[test]
fn matrices_of_digits_are_multiplied_exactly() {
    let shape = |rows, depth, columns, digits, transposes| DigitShape { rows, depth, columns, digits, transposes };
    assert_give(
        [
            shape(1, 1, 1, [1, 1], false),
            shape(2, 8, 4, [2, 2], false),
            shape(2, 3, 1, [2, 2], true),
            shape(1, 1, 18, [1, 1], true),
            shape(7, 1, 3, [2, 1], false),
        ]
        .map(of_digits),
    );
}

/// The unit rounds as no plain computation does, so here the emulator and ttsim are the host's only judges.
#[test]
fn the_host_has_the_units_bits_for_any_operands() {
    const ROWS: usize = 2 * CELLS as usize;
    // The least exponent of the sums, that of the operands, and how many there are: ordinary numbers, those that are far
    // apart, results that underflow and that overflow, and any bits.
    let ranges = [(127, 125, 4), (115, 115, 30), (0, 56, 12), (244, 180, 12), (0, 0, 256)];
    let trials = ranges.map(|(least_sum, least_operand, spread)| {
        let mut random = Random::new(least_sum as u64 + spread as u64);
        let mut floats = |count: usize, least: usize| -> Vec<u32> {
            let float = |_| {
                let exponent = if random.below(8) == 0 { 0 } else { least + random.below(spread) };
                random.bits() as u32 & 0x807F_FFFF | (exponent as u32) << 23
            };
            (0..count).map(float).collect()
        };
        let input = [floats(16 * ROWS, least_sum), halves(&floats((ROWS + 16) * 32, least_operand))].concat();
        let body = |b: &Builder, input: u32, output: u32| {
            let sums = b.matrix_cells(ROWS);
            let left = input + sums.bytes() as u32;
            sums.fetch(input);
            sums.matrix_mul_add(left, left + 2 * 32 * ROWS as u32, 32);
            sums.flush(output);
        };
        Trial { input, output_words: 16 * ROWS, body: Box::new(body) }
    });
    let inputs: Vec<Vec<u32>> = trials.iter().map(|trial| trial.input.clone()).collect();
    for (input, outputs) in inputs.iter().zip(run(trials)) {
        let changed = input.iter().zip(&outputs[0]).filter(|(old, new)| old != new).count();
        assert!(changed > outputs[0].len() / 2, "only {changed} sums have changed");
    }
}

fn multiply_at(distance: u32) {
    let body = move |b: &Builder, input: u32, _| b.matrix_cells(8).matrix_mul_add(input, input + distance, 16);
    run([Trial { input: vec![0], output_words: 1, body: Box::new(body) }]);
}

#[test]
#[should_panic(expected = "which is not a multiple of 16")]
fn the_host_refuses_a_matrix_that_a_core_could_not_address() {
    multiply_at(8);
}

#[test]
#[should_panic(expected = "it reaches outside its scratch memory")]
fn the_host_refuses_a_matrix_that_ends_outside_scratch_memory() {
    multiply_at(2048 - 496);
}
