//! A lone token's sums with a tile of IQ4 codes, in about half the time that a pre-pass and then a product would take.
//!
//! The values lie near two straight lines. So a weight is `16m + 116s - r - 120`, where s and m are the top bit and the other
//! bits of its code, and the *rest* r is from -8 to 7. Sheets of m and s take one mask each, and r takes a few gates, once four
//! vectors of codes have been turned into one for each bit.
//!
//! TRISC0 makes the sheets a *run* of 32 columns at a time, while the packer and the unpacker take the run before to SrcA.
//! TRISC1 multiplies whatever arrives there.

use std::array::from_fn;
use std::ops::Range;

use vttc_isa::Reg;
use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_plan::tile::{Format, code_value};

use super::Word;
use super::core::{Core, HANDOFF};
use super::registers::{BITS, load_constant};
use super::relay::semaphore;
use super::units::Setting;
use crate::builder::Pass;

/// For m, s and r: what the sheet's sums count, in halves. A lone top bit unpacks as -8.
pub const HALF_FACTORS: [i32; 3] = [32, -29, -2];
pub const OFFSET: i32 = -120;
/// Of Dst: the codes, and a run of each sheet.
pub const ROWS: u32 = (RUNS + SHEETS) * RUN_ROWS;

/// With the scaling of its sums (emulated).
pub const TILE_CLOCKS: f64 = 1280.0;

const RUNS: u32 = 8;
const SHEETS: u32 = 3;
/// A run of a sheet fills a bank of SrcA.
const RUN_ROWS: u32 = 8;
const BANK_BYTES: u32 = 64 * RUN_ROWS;
const MULTIPLIED: u32 = semaphore::of(0);

/// The settable registers.
const EVEN_BITS: (u32, u32) = (11, 0x5555_5555);
const EVEN_PAIRS: (u32, u32) = (12, 0x3333_3333);
const LOW_BITS: (u32, u32) = (13, 0x7777_7777);
const TOP_BITS: (u32, u32) = (14, 0x8888_8888);
const SPARE: u32 = 4;
const EXCHANGE_WORDS: u32 = 24;

/// The first register takes the result.
#[derive(Clone, Copy)]
enum Gate {
    Not(usize, usize),
    Copy(usize, usize),
    Xor(usize, usize),
    And(usize, usize, usize),
    Or(usize, usize, usize),
}

/// From the bits of the codes in registers 0 to 3, to those of the rests. A random search found none shorter.
#[rustfmt::skip]
const GATES: [Gate; 15] = {
    use Gate::*;
    [
        Not(6, 2), Or(4, 0, 6), Xor(6, 0), Or(7, 3, 6), And(4, 1, 4), Xor(6, 4), And(5, 0, 6), Xor(5, 3),
        Xor(3, 2), Xor(3, 4), Xor(7, 3), Xor(1, 7), Or(2, 1, 6), Or(0, 1, 5), Copy(1, 7),
    ]
};

impl Gate {
    fn apply(self, mut bits: [usize; 8]) -> [usize; 8] {
        match self {
            Gate::Not(to, a) => bits[to] = bits[a] ^ 1,
            Gate::Copy(to, a) => bits[to] = bits[a],
            Gate::Xor(to, a) => bits[to] ^= bits[a],
            Gate::And(to, a, b) => bits[to] = bits[a] & bits[b],
            Gate::Or(to, a, b) => bits[to] = bits[a] | bits[b],
        }
        bits
    }

    fn instruction(self) -> Tensix {
        match self {
            Gate::Not(to, a) => SFPNOT.with([to, a].map(|it| it as u32)),
            Gate::Copy(to, a) => SFPMOV.with([to, a].map(|it| it as u32)),
            Gate::Xor(to, a) => SFPXOR.with([to, a].map(|it| it as u32)),
            Gate::And(to, a, b) => SFPAND.with([to, a, b, 1].map(|it| it as u32)),
            Gate::Or(to, a, b) => SFPOR.with([to, a, b, 1].map(|it| it as u32)),
        }
    }
}

/// Whether the three sheets add up to this format's weights. They have minus zeros, and meet activations of one digit.
pub fn suits(format: &Format, digits: u32, safe_codes: bool) -> bool {
    let weight = |code: usize| {
        let bits = GATES.iter().fold(from_fn(|bit| code >> bit & 1), |bits, gate| gate.apply(bits));
        let sheets = [code & 7, code & 8, (0..4).map(|bit| bits[bit] << bit).sum()];
        sheets.into_iter().zip(HALF_FACTORS).map(|(code, factor)| code_value(4, code) * factor).sum::<i32>() / 2
            + OFFSET
    };
    digits == 1 && !safe_codes && matches!(format.sheets, [sheet] if sheet.values.map(i32::from) == from_fn(weight))
}

#[derive(Clone, Copy, Debug)]
pub struct LookUp {
    /// The first of its [`ROWS`], in the half of Dst that has no sums.
    pub row: u32,
    /// Takes a bank of ones, and then each run's sheets.
    pub scratch: u32,
    /// It also fetches the tile's scales: to this row, and so many rows.
    pub scales: [u32; 2],
}

impl LookUp {
    /// Configures the units for a band's whole tiles, which must follow one another.
    pub fn begin(self, core: &mut Core) {
        let row = (PACK_ROW, Setting::Value(self.made(0)));
        core.configure(PACKER, &[row]);
        core.select_numbers();
        pack_as(core, INT32, 64);
        core.configure(UNPACKERS, &[row, (A_ADDRESS, Setting::Address(Word::Known(self.scratch), 0))]);
        core.select_words();
    }

    /// Undoes what other code would not expect of that.
    pub fn end(core: &mut Core) {
        core.select_numbers();
        pack_as(core, BF16, 32);
        core.select_words();
    }

    /// `passes` are for the sheets and the ones, whose sums must have been cleared. It takes all the SFPU's registers, and
    /// [`LookUp::go_on`] must follow.
    pub fn start(self, core: &mut Core, passes: &[Pass], [tile, activations]: [Word; 2]) {
        core.land_stores();
        core.scatter(Setting::Address(tile, 0), [(0, RUN_ROWS, self.row)].into_iter());
        core.fetch_beside(RUNS * RUN_ROWS, self.scales[1], self.scales[0]);
        // The SFPU need not wait for these.
        core.busy &= !UNPACKERS;
        for (register, bits) in [EVEN_BITS, EVEN_PAIRS, LOW_BITS, TOP_BITS] {
            load_constant(core, 0, bits);
            core.sfpu(SFPCONFIG.with([register, 0]));
        }
        load_constant(core, 0, 0x1111_1111);
        (0..4).for_each(|vector| core.sfpu(SFPSTORE.with([0, BITS, self.made(0) + 2 * vector])));
        core.busy |= UNPACKERS;
        core.settle(UNPACKERS);
        core.fetch_beside(RUN_ROWS, (RUNS - 1) * RUN_ROWS, self.row + RUN_ROWS);
        for run in 0..RUNS {
            self.make(core, run);
            if run == 0 {
                core.count_for_handoff(Word::Known(0), 1);
                core.hand_off_by(HANDOFF, |core| multiply(core, passes));
                core.end_fetches_beside();
                core.select_numbers();
                core.configure(UNPACKERS, &[(B_ADDRESS, Setting::Address(activations, 0))]);
                core.asm.tensix(SETADCXX.with([UNPACKER_A, 0, 1023]));
            }
            if run < 2 {
                unpack(core, 1);
            }
            unpack(core, 0);
            (0..4).for_each(|vector| core.sfpu(SFPSTORE.with([vector, BITS, self.made(0) + 2 * vector])));
        }
        unpack(core, 0);
        core.aim_packer(self.made(0), Word::Known(self.packed(RUNS)), SFPU);
        core.pack(RUN_ROWS);
        unpack(core, 0);
        // The SFPU may go on with other rows.
        core.busy = SFPU;
        core.in_l1 |= UNPACKERS;
    }

    /// Gives the unpacker the last sheet. [`LookUp::finish`] must follow, as late as it can.
    pub fn go_on(core: &mut Core) {
        core.busy = PACKER;
        core.settle(PACKER);
        unpack(core, 0);
    }

    /// Ends with the sums in Dst.
    pub fn finish(core: &mut Core) {
        core.busy = UNPACKERS;
        core.asm.tensix(SETADCZW.with([UNPACKER_A | UNPACKER_B, 0, 15]));
        core.select_words();
        core.asm.tensix(SEMWAIT.with([BLOCK_ALL, MULTIPLIED, WHILE_ZERO]));
        core.asm.tensix(SEMGET.with([MULTIPLIED]));
    }

    /// The rows for r of the run before, and then for m and s.
    fn made(self, sheet: u32) -> u32 {
        self.row + (RUNS + sheet) * RUN_ROWS
    }

    /// Where they go.
    fn packed(self, run: u32) -> u32 {
        self.scratch + run * SHEETS * BANK_BYTES
    }

    /// Packs a run's m and s, and leaves its r in the registers. Meanwhile the m and s of the run before go to SrcA.
    fn make(self, core: &mut Core, run: u32) {
        let (is_first, starts_second_half) = (run == 0, run == RUNS / 2 + 1);
        for vector in 0..4 {
            core.sfpu(SFPLOAD.with([vector, BITS, self.row + RUN_ROWS * run + 2 * vector]));
            for (sheet, (mask, _)) in (1..).zip([LOW_BITS, TOP_BITS]) {
                core.sfpu(SFPAND.with([SPARE, vector, mask, 1]));
                core.sfpu(SFPSTORE.with([SPARE, BITS, self.made(sheet) + 2 * vector]));
            }
            if vector == 1 && starts_second_half {
                core.asm.tensix(SETADC.with([UNPACKER_A, 0, Z, 0]));
                unpack(core, 0);
                core.asm.tensix(SETADC.with([UNPACKER_A, 0, Z, 1 + SHEETS * RUNS / 2]));
            } else if vector == 1 && !is_first {
                unpack(core, 0);
            }
        }
        core.asm.tensix(SETDMAREG.with([0, self.packed(run) / 16 - 1]));
        core.asm.tensix(STALLWAIT.with([BLOCK_CONFIGURATION, SCALAR_UNIT | SFPU]));
        exchange_bits(core, is_first, 0..EXCHANGE_WORDS);
        if !is_first {
            unpack(core, 0);
        }
        core.asm.tensix(WRCFG.with([PACK_ADDRESS, 0]));
        core.sfpu(GATES[0].instruction());
        // The SFPU keeps out of Dst during the packer's run.
        for gates in GATES[1..].chunks(3) {
            core.asm.tensix(PACR.with([0]));
            gates.iter().for_each(|gate| core.sfpu(gate.instruction()));
        }
        if starts_second_half {
            unpack(core, 0);
        }
        core.pack(4);
        exchange_bits(core, false, 0..EXCHANGE_WORDS - 6);
        // The next UNPACR comes before any store.
        core.asm.tensix(STALLWAIT.with([BLOCK_UNPACKERS | BLOCK_CONFIGURATION, PACKER]));
        core.busy &= !PACKER;
        exchange_bits(core, false, EXCHANGE_WORDS - 6..EXCHANGE_WORDS);
    }
}

/// Hands an unpacker's next 1024 values to the matrix unit. The SFPU need not wait for that.
fn unpack(core: &mut Core, unit: u32) {
    core.asm.tensix(UNPACR.with([unit, 0, 1, 1, 1, 1]));
}

fn pack_as(core: &mut Core, format: u32, row_bytes: u32) {
    let settings =
        [(FORMATS, formats(format)), (PACK_ROW_BYTES, row_bytes << 16), (PACK_FORMATS, pack_formats(format))];
    core.configure(PACKER, &settings.map(|(register, value)| (register, Setting::Value(value))));
}

/// Bit i of each nibble of register j changes places with bit j of that nibble of register i.
fn exchange_bits(core: &mut Core, records: bool, words: Range<u32>) {
    let pairs = [(0, 1, EVEN_BITS), (2, 1, EVEN_BITS), (0, 2, EVEN_PAIRS), (1, 2, EVEN_PAIRS)];
    let code = pairs.map(|(low, distance, (mask, _)): (u32, u32, _)| {
        [
            SFPSHFT.with([SPARE, low, distance.wrapping_neg() & 0xFFF, 5]),
            SFPXOR.with([SPARE, low + distance]),
            SFPAND.with([SPARE, SPARE, mask, 1]),
            SFPXOR.with([low + distance, SPARE]),
            SFPSHFT.with([SPARE, SPARE, distance, 5]),
            SFPXOR.with([low, SPARE]),
        ]
    });
    core.asm.tensix(REPLAY_FROM.with([words.start, words.len() as u32, if records { 3 } else { 0 }]));
    code.as_flattened().iter().filter(|_| records).for_each(|&instruction| core.asm.tensix(instruction));
}

/// TRISC1's routine. A bank of SrcB has eight slices, which meet the ones and then four runs.
fn multiply(core: &mut Core, passes: &[Pass]) {
    let [next_face, next_face_and_slice, next_sheet, next_slice] = [4, 5, 6, 7];
    (4..).zip([16, 16 | 8 << 8, 16 | 56 << 8, 8 << 8]).for_each(|(mode, stride)| core.set_mode(mode, stride, 0));
    let (ones, sheets) = passes.split_last().expect("the ones are a pass");
    let mut add = |release: u32, mode: u32, row: u16| core.asm.tensix(GAPOOL.with([release, 1, mode, row.into()]));
    for run in 0..RUNS as usize {
        for slice in (0..8).filter(|_| run % 4 == 0) {
            add(u32::from(slice == 7) * RELEASE_A, next_slice, ones.rows[2 * run + slice]);
        }
        for (index, sheet) in sheets.iter().enumerate() {
            let (rows, is_last) = (&sheet.rows[4 * run..], index + 1 == sheets.len());
            [next_face, next_face_and_slice, next_face]
                .into_iter()
                .zip(rows)
                .for_each(|(mode, &row)| add(0, mode, row));
            let release = RELEASE_A + u32::from(is_last && run % 4 == 3) * RELEASE_B;
            add(release, if is_last { next_face_and_slice } else { next_sheet }, rows[3]);
        }
    }
    core.asm.tensix(STALLWAIT.with([BLOCK_ALL, MATRIX]));
    core.asm.tensix(SEMPOST.with([MULTIPLIED]));
    core.asm.jump_to(Reg::ZERO, Reg::RETURN);
}
