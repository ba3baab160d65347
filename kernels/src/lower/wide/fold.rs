//! The elementwise multiplications that fold two slices.
//!
//! Each digit is made in rows of Dst of its own, from the weights w and from R, which rounds to a multiple of a grid. Two digits
//! are `R(w)` and `R(-w) + w`. R is the addition and subtraction of a large number, to which Dst is aligned with ties away from
//! zero. Where two digits must round alike, a half is added first, which leaves no ties.

use super::Tile;
use crate::builder::Source;
use crate::ops::product::folding::{FOLD_ROW, Folding};

/// Rows of SrcA, after the two faces of codes. The offsets follow.
pub const PLUS_ONE: u32 = 32;
const MINUS_ONE: u32 = 40;
/// The rows of SrcB are eight apart, since only those can be broadcast. These follow the four of multipliers.
pub const FIRST_ROUNDER: u32 = 32;
const LAST_ROUNDER: u32 = 40;
const HALF: u32 = 48;

/// The rows of SrcA, SrcB and Dst that a matrix instruction takes.
pub type Rows = [u32; 3];

/// What is done with one bank of each source.
pub struct Pass {
    /// The first or the second of the turn.
    pub slice: u32,
    pub source: Source,
    pub multiplier: usize,
    pub products: Vec<Rows>,
}

/// Something that is added to a whole face of both groups.
#[derive(Clone, Copy)]
enum Addition {
    /// The codes, or the constant in this row, times the multipliers in this place.
    Scaled {
        constant: Option<u32>,
        place: u32,
    },
    Constants([u32; 2]),
}

/// A digit is made in up to two rounds. Each adds the weights or takes them off, and then adds some constants.
struct Round {
    is_negative: bool,
    constants: Vec<[u32; 2]>,
}

fn rounds(folding: &Folding) -> Vec<Vec<Round>> {
    let round = |is_negative: bool, half: Option<u32>, rounder: Option<u32>| {
        let rounding = rounder.into_iter().flat_map(|rounder| [[PLUS_ONE, rounder], [MINUS_ONE, rounder]]);
        Round { is_negative, constants: half.map(|one| [one, HALF]).into_iter().chain(rounding).collect() }
    };
    let (first, last, plain) = (Some(FIRST_ROUNDER), Some(LAST_ROUNDER), || round(false, None, None));
    match folding.digits() {
        1 => vec![vec![plain()]],
        2 => vec![vec![round(false, None, first)], vec![round(true, None, first), plain()]],
        _ => vec![
            vec![round(false, None, first)],
            vec![round(true, None, first), round(false, Some(PLUS_ONE), last)],
            vec![round(true, Some(MINUS_ONE), last), plain()],
        ],
    }
}

/// Two additions to the same rows must be some clocks apart, so the faces take turns, the one with most to do first.
fn interleave(folding: &Folding, slice: u32, mut by_face: Vec<Vec<Addition>>) -> Vec<Rows> {
    let (mut products, mut latest) = (Vec::new(), None);
    loop {
        let waiting = (0..by_face.len()).filter(|&face| !by_face[face].is_empty());
        let Some(face) = waiting.max_by_key(|&face| (Some(face) != latest, by_face[face].len())) else {
            return products;
        };
        let addition = by_face[face].remove(0);
        for (group, octet) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let [a, b] = match addition {
                Addition::Scaled { constant, place } => {
                    [constant.unwrap_or(16 * group + 8 * octet), 16 * place + 8 * group]
                }
                Addition::Constants(rows) => rows,
            };
            products.push([a, b, FOLD_ROW + 16 * ((2 * slice + group) * folding.faces() + face as u32) + 8 * octet]);
        }
        latest = Some(face);
    }
}

/// The first round goes through the sheets, and the second back again. So the last sheet is unpacked only once.
pub fn passes(tile: &Tile) -> Vec<Pass> {
    let (folding, rounds) = (tile.folding, rounds(tile.folding));
    let of_term =
        |term: usize| tile.sources[folding.terms[term].digit].iter().enumerate().map(move |(nth, &it)| (term, nth, it));
    let sheets: Vec<(usize, usize, Source)> = (0..folding.terms.len()).flat_map(of_term).collect();
    let additions = |sheet: usize, round: &Round, ends: bool| {
        let ((term, nth, _), place) = (sheets[sheet], folding.place_of(round.is_negative));
        let offsets = (0..).zip(&folding.offsets).filter(|(_, offset)| (offset.1, 0) == (term, nth));
        let rows = [None].into_iter().chain(offsets.map(|(index, _)| Some(MINUS_ONE + 8 * (1 + index))));
        let constants = round.constants.iter().filter(|_| ends).map(|&rows| Addition::Constants(rows));
        rows.map(|constant| Addition::Scaled { constant, place }).chain(constants).collect::<Vec<_>>()
    };
    let (last, has_second_round) = (sheets.len() - 1, folding.digits() > 1);
    let visits = (0..=last).map(|sheet| (sheet, [true, sheet == last]));
    let visits = visits.chain((0..last).rev().filter(|_| has_second_round).map(|sheet| (sheet, [false, true])));

    let mut passes = Vec::new();
    let mut both_slices = |source: Source, multiplier: usize, by_face: Vec<Vec<Addition>>| {
        passes.extend([0, 1].map(|slice| Pass {
            slice,
            source,
            multiplier,
            products: interleave(folding, slice, by_face.clone()),
        }));
    };
    for (sheet, in_round) in visits {
        let of_digit = |rounds: &Vec<Round>| {
            let own = rounds.iter().enumerate().filter(|(index, _)| in_round[*index]);
            own.flat_map(|(index, round)| additions(sheet, round, sheet == [last, 0][index])).collect()
        };
        let (term, _, source) = sheets[sheet];
        both_slices(source, folding.terms[term].multiplier, rounds.iter().map(of_digit).collect());
    }
    if folding.has_floor() {
        let mut by_face = vec![Vec::new(); rounds.len()];
        by_face.push(vec![Addition::Scaled { constant: Some(PLUS_ONE), place: 0 }]);
        // It needs no codes, so it takes those that the unpacker is set up for.
        both_slices(sheets[if has_second_round { 0 } else { last }].2, folding.multipliers.len(), by_face);
    }
    passes
}
