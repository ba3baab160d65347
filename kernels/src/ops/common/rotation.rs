//! RoPE on a head that is held as spread rows. The angles are laid out as the head is: each pair's cosine and sine lie
//! where its two values do.

use vttc_ir::{Pairing, Rope};

use crate::builder::{Builder, Cells, Vector};

pub fn turn<'b>(b: &'b Builder, rope: &Rope, rows: Cells<'b>, angles: Cells<'b>) {
    if rope.pairing == Pairing::Halves && !rope.rotary.is_multiple_of(32) {
        return turn_across_rows(b, rope.rotary / 32, rows, angles);
    }
    // The two values of a pair are in the same lane of two cells.
    let pairs = rope.rotary / 16;
    for pair in 0..pairs {
        let places = match rope.pairing {
            Pairing::Adjacent => [2 * pair, 2 * pair + 1],
            Pairing::Halves => [pair, pair + pairs],
        };
        let values = places.map(|place| rows.at(place));
        let turned = turned(values, places.map(|place| angles.at(place)));
        values.into_iter().zip(turned).for_each(|(value, turned)| value.set(turned));
    }
}

fn turned<'b>([x, y]: [Vector<'b>; 2], [cosine, sine]: [Vector<'b>; 2]) -> [Vector<'b>; 2] {
    [x * cosine - y * sine, x * sine + y * cosine]
}

/// For halves that meet in the middle of the row `middle`. The second half is moved by four lanes to lie under the
/// first, and moved back after it has turned.
fn turn_across_rows<'b>(b: &'b Builder, middle: usize, rows: Cells<'b>, angles: Cells<'b>) {
    let late_lanes = (b.word_index() & 8u32).greater(0u32);
    // The late lanes of one row, and then the early lanes of another.
    let straddle = |before: Vector<'b>, after: Vector<'b>| {
        (0..4).fold(late_lanes.select(before, after), |vector, _| vector.rotate())
    };
    for parity in 0..2 {
        let at = |cells: Cells<'b>, row: usize| cells.at(2 * row.min(2 * middle) + parity);
        let pair = |cells, row| [at(cells, row), straddle(at(cells, middle + row), at(cells, middle + row + 1))];
        let results: Vec<_> = (0..=middle).map(|row| turned(pair(rows, row), pair(angles, row))).collect();
        (0..middle).for_each(|row| at(rows, row).set(results[row][0]));
        at(rows, middle).set(late_lanes.select(straddle(results[0][1], results[0][1]), results[middle][0]));
        (1..=middle).for_each(|row| at(rows, middle + row).set(straddle(results[row - 1][1], results[row][1])));
    }
}
