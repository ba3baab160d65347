//! TRISC0's part of a sweep: it configures every unit, starts TRISC1, and drives the unpackers and the matrix unit.

use vttc_isa::Alu;
use vttc_isa::configuration::*;
use vttc_isa::tensix::*;

use super::{FACES, Scoring, Sweep, TALLY_BYTES, Task, WEIGHT_BYTES, Weighing, finisher, packer, row, semaphore};
use crate::lower::Word;
use crate::lower::core::{Core, T0, T1, T2};
use crate::lower::units::Setting;

/// The address modes, through SrcA's four faces and SrcB's octets.
const NEXT_FACE: u32 = 4;
const NEXT_OCTET: u32 = 5;
const NEXT_PHASE: u32 = 6;
const REWIND: u32 = 7;
const MODES: [(u32, u32, u32); 4] =
    [(NEXT_FACE, 16, 0), (NEXT_OCTET, 0x80 | 8 << 8, 0), (NEXT_PHASE, 0x8080, 1 << 13), (REWIND, 0x8080, 1 << 15)];

const BANK_BYTES: u32 = 1024;
/// With these forced exponents, a byte of 1 stands for 1 and for 64.
const DIGIT_EXPONENTS: [u32; 2] = [133, 139];
const ALL_UNITS: u32 = UNPACKERS | PACKER | MATRIX | SFPU;

/// Where in the buffer unpacker A's lines start, and their bytes. Only 256 of them can be reached, by its Y counter.
fn right_lines(sweep: Sweep) -> (u32, u32) {
    match sweep.task {
        Task::Score(_) => (0, BANK_BYTES),
        Task::Weigh(it) => (it.values, BANK_BYTES / 2),
    }
}

/// The values in a bank of SrcB, and the banks of a bundle.
fn left_shape(sweep: Sweep) -> (u32, u32) {
    match sweep.task {
        Task::Score(_) => (512, sweep.slices + 1),
        Task::Weigh(_) => (256, FACES as u32),
    }
}

/// What a sweep sets in `NUMBERS` and in `WORDS`.
fn settings(sweep: Sweep) -> [Vec<(u32, u32)>; 2] {
    let (values, banks) = left_shape(sweep);
    let unpacking = |a: u32, flags: u32, b: u32| {
        vec![
            (A_DESCRIPTOR, UNCOMPRESSED | a),
            (A_FORMAT, FULL_SPEED | flags | a),
            (A_LINE, right_lines(sweep).1),
            (B_DESCRIPTOR, values << 16 | UNCOMPRESSED | b),
            (B_DEPTH, 1 << 16 | banks),
            (B_FORMAT, FULL_SPEED | b),
            (PACK_ROW, 0),
        ]
    };
    match sweep.task {
        Task::Score(Scoring { tallies, .. }) => {
            let packing = vec![
                (FORMATS, formats(F16)),
                (PACK_READS, 1 | ROUND_TO_F16),
                (PACK_FORMATS, pack_formats(F16) | NO_ZERO_FLAGS),
                (PACK_OUTPUT_STRIDE, WEIGHT_BYTES << 16),
                (A_EXPONENT, DIGIT_EXPONENTS[0]),
            ];
            let words = vec![(PACK_ADDRESS, tallies[0] / 16 - 1), (PACK_OUTPUT_STRIDE, TALLY_BYTES << 16)];
            [[unpacking(BFP8, TRANSPOSED, BF16), packing].concat(), words]
        }
        // The packer's Y counter goes from face to face, and its Z counter from query to query.
        Task::Weigh(Weighing { stride, adds, .. }) => {
            let packing = vec![
                (FORMATS, INTEGER_FORMATS),
                (PACK_ROW_BYTES, (16 * 64) << 16),
                (PACK_PLANE_BYTES, 64),
                (PACK_FORMATS, pack_formats(F32) | NO_ZERO_FLAGS),
                (PACK_ONTO, if adds { PACK_ADDS } else { 0 }),
                (PACK_OUTPUT_STRIDE, stride << 16),
            ];
            [[unpacking(INT8, 0, F16), packing].concat(), Vec::new()]
        }
    }
}

/// Applies the sweep's settings, or else puts back the usual values. Ends with `NUMBERS` in force.
fn configure(core: &mut Core, sweep: Sweep, restores: bool) {
    for (set, settings) in [NUMBERS, WORDS].into_iter().zip(settings(sweep)).rev() {
        let value_of = |(register, value): (u32, u32)| {
            let usual = VALUES.iter().find(|(known, _)| *known == register).map(|(_, values)| values[set as usize]);
            let chosen = if restores { usual } else { Some(value) };
            chosen.filter(|_| usual != Some(value)).map(|value| (register, Setting::Value(value)))
        };
        core.set_thread(CONFIGURATION_SET, set);
        let settings: Vec<_> = settings.into_iter().filter_map(value_of).collect();
        settings.chunks(4).for_each(|some| core.configure(0, some));
    }
    core.set_thread(SRC_B_STATED, u32::from(!restores && matches!(sweep.task, Task::Weigh(_))));
}

/// One octet after another of SrcB times the faces of a bank of SrcA, into the faces of sums from `first` on.
fn products(first: u32, faces: u32, octets: u32, release: u32, last_mode: u32) -> Vec<Tensix> {
    let places = (0..octets).flat_map(|octet| (0..faces).map(move |face| (octet, face)));
    let product = |(octet, face): (u32, u32)| {
        let (release, mode) = match (octet + 1 == octets, face + 1 == faces) {
            (_, false) => (0, NEXT_FACE),
            (false, true) => (0, NEXT_OCTET),
            (true, true) => (release, last_mode),
        };
        MVMUL.with([release, mode, row::SUMS + 16 * (first + face) + 8 * (octet % 2)])
    };
    places.map(product).collect()
}

/// For the first and the second four faces. The replay buffer has room for just these.
fn recorded(sweep: Sweep, bank: u32) -> Vec<Tensix> {
    match sweep.task {
        Task::Score(_) => products(4 * bank, 4, 4, RELEASE_A | RELEASE_B, REWIND),
        Task::Weigh(it) => products(4 * bank, it.faces.saturating_sub(4 * bank).min(4), 2, 0, NEXT_PHASE),
    }
}

/// From here to the [`end`], the other threads have the SFPU and the packer.
pub fn start(core: &mut Core, sweep: Sweep, [room, buffer]: [Word; 2]) {
    core.land_stores();
    core.settle(ALL_UNITS);
    let has_packer = sweep.faces_beside_packing().is_some();
    let for_packer = [semaphore::FED, semaphore::FINISHED, semaphore::PACKED].into_iter().filter(|_| has_packer);
    for_packer.chain([semaphore::TAKEN]).for_each(|which| core.asm.tensix(SEMINIT.with([2, which])));
    core.select_numbers();
    configure(core, sweep, false);
    let (left, packed) = match sweep.task {
        Task::Score(it) => (it.queries, sweep.weights),
        Task::Weigh(it) => (sweep.weights, it.sums),
    };
    let right = if sweep.is_wide { Setting::HighAddress } else { Setting::Address }(buffer, right_lines(sweep).0);
    let [left, packed] = [left, packed].map(|offset| Setting::Address(room, offset));
    core.configure(0, &[(A_ADDRESS, right), (B_ADDRESS, left), (PACK_ADDRESS, packed)]);
    // Both halves start as TRISC1's, for it to clear.
    (0..2).for_each(|_| core.asm.tensix(SEMPOST.with([semaphore::TAKEN])));
    core.hand_off(Word::Known(0), |core| finisher::assemble(core, sweep));
    if has_packer {
        packer::start(core, sweep);
    }

    MODES.into_iter().for_each(|(mode, sources, dst)| core.set_mode(mode, sources, dst));
    core.asm.tensix(SETADCXX.with([UNPACKER_A, 0, BANK_BYTES - 1]));
    core.asm.tensix(SETADCXX.with([UNPACKER_B, 0, left_shape(sweep).0 - 1]));
    for (bank, products) in (0..2).map(|bank| (bank, recorded(sweep, bank))).filter(|(_, it)| !it.is_empty()) {
        core.asm.tensix(REPLAY_FROM.with([16 * bank, products.len() as u32, 1]));
        products.into_iter().for_each(|product| core.asm.tensix(product));
    }
}

/// What the matrix unit does with one bank of SrcA.
struct Turn {
    /// Where the bank's bytes are from the first line on, and the exponent that they need if it is a new one.
    offset: u32,
    exponent: Option<u32>,
    /// The bank of SrcB, if the turn is the last to use it.
    left: Option<u32>,
    /// Which four faces of sums it adds to.
    bank: u32,
}

/// The sum with the keys' low digits is exact. The ones then round it to a multiple of 64 units, and from there on the sum
/// with the high digits is exact too.
fn scoring_turns(slices: u32, ones: u32) -> Vec<Turn> {
    let of_digit = |digit: u32| {
        (0..2).flat_map(move |bank| {
            (0..slices).map(move |slice| Turn {
                offset: BANK_BYTES * ((2 * bank + digit) * slices + slice),
                exponent: (bank + slice == 0).then_some(DIGIT_EXPONENTS[digit as usize]),
                left: Some(slice),
                bank,
            })
        })
    };
    let rounding = (0..2).map(|bank| Turn { offset: ones, exponent: None, left: Some(slices), bank });
    of_digit(0).chain(rounding).chain(of_digit(1)).collect()
}

fn weighing_turns(slices: u32, Weighing { faces, .. }: Weighing) -> Vec<Turn> {
    let banks = faces.div_ceil(4);
    let turn = |run: u32, bank: u32| Turn {
        offset: 256 * (run * slices + 4 * bank),
        exponent: None,
        left: (bank + 1 == banks).then_some(run),
        bank,
    };
    (0..FACES as u32).flat_map(|run| (0..banks).map(move |bank| turn(run, bank))).collect()
}

/// Hands the matrix unit a bank of `step` lines from this one on. `next` is what the unpacker's Y counter holds.
fn unpack(core: &mut Core, unit: u32, [line, step]: [u32; 2], next: &mut Option<u32>) {
    if next.replace(line + step) != Some(line) {
        core.asm.tensix(SETADC.with([1 << unit, 0, Y, line]));
    }
    core.asm.tensix(UNPACR_LINES.with([unit, step, 1, 1, 1]));
    core.busy |= UNPACKERS;
}

pub fn feed(core: &mut Core, sweep: Sweep, bundle: Word) {
    let bundle = core.in_register(bundle, T2);
    core.push_with(SETADC.with([UNPACKER_B, 0, Z, 0]), bundle);
    core.asm.alu_with(Alu::And, T0, bundle, 1, T1);
    core.asm.alu_with(Alu::Sll, T0, T0, 8, T1);
    core.push_with(SETC16.with([DST_OFFSET, 0]), T0);

    let turns = match sweep.task {
        Task::Score(it) => scoring_turns(sweep.slices, it.ones),
        Task::Weigh(it) => weighing_turns(sweep.slices, it),
    };
    let (mut rights, mut lefts) = (turns.iter(), turns.iter().filter_map(|turn| turn.left));
    let [mut next_right, mut next_left] = [None; 2];
    // Each unpacker keeps both of its banks full.
    let mut refill = |core: &mut Core, also_left: bool| {
        if let Some(turn) = rights.next() {
            if let Some(exponent) = turn.exponent {
                core.configure(UNPACKERS, &[(A_EXPONENT, Setting::Value(exponent))]);
            }
            unpack(core, 0, [turn.offset, BANK_BYTES].map(|bytes| bytes / right_lines(sweep).1), &mut next_right);
        }
        if also_left && let Some(line) = lefts.next() {
            unpack(core, 1, [line, 1], &mut next_left);
        }
    };
    (0..2).for_each(|_| refill(core, true));
    core.asm.tensix(SEMWAIT.with([BLOCK_ALL, semaphore::TAKEN, WHILE_FULL]));
    for turn in &turns {
        let count = recorded(sweep, turn.bank).len() as u32;
        let replay = |core: &mut Core, count: u32| core.asm.tensix(REPLAY_FROM.with([16 * turn.bank, count, 0]));
        if let Task::Weigh(_) = sweep.task {
            // Integers take four phases.
            [count, count, count, count - 1].into_iter().for_each(|count| replay(core, count));
            let release = RELEASE_A + RELEASE_B * u32::from(turn.left.is_some());
            core.asm.tensix(products(4 * turn.bank, count / 2, 2, release, REWIND)[count as usize - 1]);
        } else {
            replay(core, count);
        }
        refill(core, turn.left.is_some());
    }
    core.busy |= MATRIX;
    core.settle(UNPACKERS | MATRIX);
    core.asm.tensix(SEMPOST.with([semaphore::TAKEN]));
    sweep.faces_beside_packing().inspect(|_| core.asm.tensix(SEMPOST.with([semaphore::FED])));
}

pub fn end(core: &mut Core, sweep: Sweep) {
    // A wait can only be for one free half, so take that, and wait for the other.
    core.asm.tensix(SEMWAIT.with([BLOCK_ALL, semaphore::TAKEN, WHILE_FULL]));
    core.asm.tensix(SEMPOST.with([semaphore::TAKEN]));
    core.set_thread(DST_OFFSET, 0);
    core.asm.tensix(SETADCXY.with([UNPACKER_A | UNPACKER_B, 15]));
    core.asm.tensix(SETADCZW.with([UNPACKER_B, 0, 15]));
    core.asm.tensix(SETADCXX.with([UNPACKER_B, 0, 1023]));
    core.asm.tensix(SEMWAIT.with([BLOCK_ALL, semaphore::TAKEN, WHILE_FULL]));
    core.asm.tensix(SEMGET.with([semaphore::TAKEN]));
    configure(core, sweep, true);
    core.select_words();
    core.in_l1 |= UNPACKERS | PACKER;
}
