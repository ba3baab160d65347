//! The elementwise multiplications that fold two slices.
//!
//! Each digit is made in rows of Dst of its own, from the weights w and from R, which rounds to a multiple of a grid. Two digits
//! are `R(w)` and `R(-w) + w`. R is the addition and subtraction of a large number, to which Dst is aligned with ties away from
//! zero. Where two digits must round alike, a half is added first, which leaves no ties.
//!
//! Floats go to SrcB, which takes all their bits in two phases. They are no whole numbers, so a third R rounds their last digit,
//! and far less than a half breaks their ties.

use vttc_isa::tensix::{RELEASE_A, RELEASE_B};
use vttc_plan::tile::Scales;

use super::{Product, Tile};
use crate::builder::Source;
use crate::ops::product::folding::{FOLD_ROW, Folding};

/// Rows of SrcA, after the two faces of codes. The offsets follow.
pub const PLUS_ONE: u32 = 32;
const MINUS_ONE: u32 = 40;
/// The rows of SrcB are eight apart, since only those can be broadcast. These follow the four of multipliers.
pub const FIRST_ROUNDER: u32 = 32;
const LAST_ROUNDER: u32 = 40;
const HALF: u32 = 48;

/// For floats, SrcA has only constants: what scales them, what the rounders in SrcB need to be large enough, and two nudges.
mod for_floats {
    pub const MINUS_SCALE: u32 = 0;
    pub const PLUS_SCALE: u32 = 8;
    pub const PLUS_LARGE: u32 = 16;
    pub const MINUS_LARGE: u32 = 24;
    pub const PLUS_NUDGE: u32 = 32;
    pub const MINUS_NUDGE: u32 = 40;
    pub const LAST_NUDGE: u32 = 48;
    /// In SrcB, after the three rounders.
    pub const SMALL: u32 = 56;
}

/// How many of the [`constants`] of floats go to SrcA. The others go to SrcB.
pub const FLOAT_CONSTANTS_IN_A: u32 = 7;

/// As bf16, or as the format's own floats.
pub fn constants(folding: &Folding) -> Vec<u16> {
    let Scales::Floats { fraction_bits, shift } = folding.format.scales else {
        let values = [1.0, -1.0].into_iter().chain(folding.offsets.iter().map(|offset| offset.0)).chain([1.0; 2]);
        return values.take(4).map(|value| (f32::to_bits(value) >> 16) as u16 + (125 << 7)).collect();
    };
    // The matrix unit has no infinity, so an f16 can be 2^16.
    let (scale, large, small) = (0.5f32.powi(shift as i32) * folding.lift, 65536.0, 1.0 / 16.0);
    let [nudge, last_nudge] = [1.0 / 512.0, 1.0 / 8192.0].map(|nudge| nudge * folding.lift / small);
    let rounders = [1024.0, 32.0, 1.0].map(|grid| 1.5 * (1 << 23) as f32 * grid * folding.lift / large);
    let values = [-scale, scale, large, -large, nudge, -nudge, last_nudge].into_iter().chain(rounders).chain([small]);
    let rebias = (127 - ((1 << (14 - fraction_bits)) - 1)) << 23;
    let narrow = |bits: u32| (bits >> 16 & 0x8000 | ((bits & 0x7FFF_FFFF) - rebias) >> (23 - fraction_bits)) as u16;
    values.map(|value| narrow(value.to_bits())).collect()
}

/// What is done with one bank of each source.
pub(super) struct Pass {
    /// The first or the second of the turn.
    pub slice: u32,
    pub source: Source,
    pub multiplier: usize,
    pub products: Vec<Product>,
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
    /// The upper or the lower bits of the floats, times the constant in this row.
    Floats {
        constant: u32,
        phase: u32,
    },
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
fn interleave(folding: &Folding, slice: u32, mut by_face: Vec<Vec<Addition>>) -> Vec<Product> {
    let (mut products, mut latest) = (Vec::<Product>::new(), None);
    loop {
        let waiting = (0..by_face.len()).filter(|&face| !by_face[face].is_empty());
        let Some(face) = waiting.max_by_key(|&face| (Some(face) != latest, by_face[face].len())) else {
            products.last_mut().expect("a pass has products").release = RELEASE_A | RELEASE_B;
            return products;
        };
        let addition = by_face[face].remove(0);
        for (group, octet) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let own = 16 * group + 8 * octet;
            let (a, b, phase) = match addition {
                Addition::Scaled { constant, place } => (constant.unwrap_or(own), 16 * place + 8 * group, 0),
                Addition::Constants([a, b]) => (a, b, 0),
                Addition::Floats { constant, phase } => (constant, own, phase),
            };
            let face = folding.face(slice, group) - folding.leading_faces() + face as u32;
            products.push(Product { a, b, dst: FOLD_ROW + 16 * face + 8 * octet, phase, release: 0 });
        }
        latest = Some(face);
    }
}

/// The first digit need only be near the weight, so it is made of the upper bits alone.
fn passes_of_floats(folding: &Folding) -> Vec<Pass> {
    use for_floats::*;
    let upper = |constant: u32| vec![Addition::Floats { constant, phase: 0 }];
    let whole = |constant: u32| [0, 2].map(|phase| Addition::Floats { constant, phase }).to_vec();
    let nudge = |constant: u32| vec![Addition::Constants([constant, SMALL])];
    let round =
        |nth: u32| [PLUS_LARGE, MINUS_LARGE].map(|a| Addition::Constants([a, FIRST_ROUNDER + 8 * nth])).to_vec();
    let by_face = vec![
        [upper(PLUS_SCALE), round(0)].concat(),
        [upper(MINUS_SCALE), round(0), whole(PLUS_SCALE), nudge(PLUS_NUDGE), round(1)].concat(),
        [whole(MINUS_SCALE), nudge(MINUS_NUDGE), round(1), whole(PLUS_SCALE), nudge(LAST_NUDGE), round(2)].concat(),
    ];
    let source = Source::Tile { offset: 0, bits: 16 };
    (0..2)
        .map(|slice| Pass { slice, source, multiplier: 0, products: interleave(folding, slice, by_face.clone()) })
        .collect()
}

/// The first round goes through the sheets, and the second back again. So the last sheet is unpacked only once.
pub(super) fn passes(tile: &Tile) -> Vec<Pass> {
    let (folding, rounds) = (&*tile.folding, rounds(&tile.folding));
    if folding.format.is_float() {
        return passes_of_floats(folding);
    }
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
