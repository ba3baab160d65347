//! Looks 4-bit codes up in a table with nothing but bit logic, 1024 codes to an instruction.

use std::collections::BTreeMap;

use crate::builder::{Builder, Cells, Vector};

/// Bit n of `INPUTS[i]` is bit i of n: the truth table of a code's bit.
const INPUTS: [u16; 4] = [0xAAAA, 0xCCCC, 0xF0F0, 0xFF00];

/// Calls `put` with the BFP4 codes of each value's low digit (0) and high digit (1), for each vector of codes.
pub fn look_up<'b>(b: &'b Builder, values: &[i8; 16], codes: Cells<'b>, put: &dyn Fn(usize, usize, Vector<'b>)) {
    let by_code = values.map(|value| {
        let high = (i32::from(value) + 8).div_euclid(16);
        [i32::from(value) - 16 * high, high].map(|digit| if digit < 0 { 8 | -digit & 7 } else { digit })
    });
    let digits = [0, 1].map(|digit| by_code.map(|digits| digits[digit]));
    for first in (0..codes.iter().count()).step_by(4) {
        let bits = exchange_bits(std::array::from_fn(|word| codes.at(first + word)));
        let constants = [(0, b.constant(0u32)), (u16::MAX, b.constant(u32::MAX))];
        let mut known: BTreeMap<u16, Vector<'b>> = INPUTS.into_iter().zip(bits).chain(constants).collect();
        for (digit, by_code) in digits.iter().enumerate() {
            let table = |bit: usize| (0..16).fold(0, |table, code| table | ((by_code[code] >> bit & 1) as u16) << code);
            let words = exchange_bits(std::array::from_fn(|bit| synthesise(table(bit), &mut known)));
            words.into_iter().enumerate().for_each(|(word, codes)| put(digit, first + word, codes));
            // Few enough must stay alive to fit the spill cells.
            known.retain(|table, _| INPUTS.contains(table) || matches!(*table, 0 | u16::MAX));
        }
    }
}

/// Bit i of each nibble of word j changes places with bit j of that nibble of word i.
fn exchange_bits(mut words: [Vector<'_>; 4]) -> [Vector<'_>; 4] {
    for (low, distance, mask) in [(0, 1, 0x5555_5555u32), (2, 1, 0x5555_5555), (0, 2, 0x3333_3333), (1, 2, 0x3333_3333)]
    {
        let differing = (words[low] >> distance ^ words[low + distance]) & mask;
        words[low + distance] = words[low + distance] ^ differing;
        words[low] = words[low] ^ differing << distance;
    }
    words
}

/// The vector with this truth table: one gate on two known ones if possible, else `f0 ^ x & (f0 ^ f1)` for an input x.
fn synthesise<'b>(table: u16, known: &mut BTreeMap<u16, Vector<'b>>) -> Vector<'b> {
    if let Some(vector) = known.get(&table) {
        return *vector;
    }
    let mut pairs = known.iter().flat_map(|a| known.iter().map(move |b| (a, b)));
    let direct = pairs.find_map(|((&s, &a), (&t, &b))| match table {
        _ if table == s & t => Some(a & b),
        _ if table == s | t => Some(a | b),
        _ if table == s ^ t => Some(a ^ b),
        _ => None,
    });
    let vector = direct.unwrap_or_else(|| {
        let halves = |input: usize| {
            let (low, high, distance) = (table & !INPUTS[input], table & INPUTS[input], 1 << input);
            (low | low << distance, high | high >> distance)
        };
        let input = (0..4).rev().find(|&input| halves(input).0 != halves(input).1).expect("constants are known");
        let (unset, set) = halves(input);
        let change = synthesise(unset ^ set, known) & known[&INPUTS[input]];
        change ^ synthesise(unset, known)
    });
    known.insert(table, vector);
    vector
}
