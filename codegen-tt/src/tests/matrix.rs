//! Lane programs that multiply on the matrix unit.

use vttc_kernels::Builder;
use vttc_plan::lane::{DigitShape, Packing};
use vttc_testkit::Random;

use super::{ITEMS, Trial, assert_give, run};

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

const ONE_FACE: DigitShape = DigitShape { rows: 1, depth: 1, columns: 1, digits: [1, 1], transposes: false };

/// As the delta rule does: the program packs both matrices itself, and the left one is the result of an earlier product.
#[test]
fn a_program_multiplies_what_it_has_just_packed_or_stored() {
    let product = |left: &[i32], right: &[i32]| -> Vec<i32> {
        (0..256).map(|index| (0..16).map(|k| left[index / 16 * 16 + k] * right[16 * k + index % 16]).sum()).collect()
    };
    let mut random = Random::new(1);
    let (left, mut right) = (whole_numbers(&mut random, 256, 2), whole_numbers(&mut random, 256, 3));
    let (input, first) = (words(&[&left[..], &right].concat()), product(&left, &right));
    right[..2].copy_from_slice(&[31, -17]);
    let body = |b: &Builder, input: u32, output: u32| {
        let (both, sums, left) = (b.cells(16), b.cells(8), b.scratch(2 * DigitShape::FACE_BYTES));
        let right = left + DigitShape::FACE_BYTES as u32;
        both.fetch(input);
        both.flush_as(left, Packing::Bf16);
        sums.digit_product(ONE_FACE, left, right);
        sums.flush_as(left, Packing::Bf16);
        b.store(right, halves(&words(&[31, -17]))[0]);
        sums.digit_product(ONE_FACE, left, right);
        // This must wait until the unit has its operands.
        b.store(right, 0u32);
        sums.flush(output);
    };
    let expected = vec![words(&product(&first, &right)); ITEMS as usize];
    assert_give([(Trial { input, output_words: 256, body: Box::new(body) }, expected)]);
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

fn multiply_at(distance: u32) {
    let body = move |b: &Builder, input: u32, _| b.cells(8).digit_product(ONE_FACE, input, input + distance);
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
