//! TRISC0's part of a relay: it starts the scaler, and drives the unpackers, the packer and the matrix unit.

use vttc_isa::configuration::*;
use vttc_isa::tensix::*;
use vttc_plan::activations::{OCTET, OCTET_UNITS_BYTES, RUN_ROWS};
use vttc_plan::tile::TILE_COLUMNS;

use super::semaphore;
use super::{HALF_ROWS, PART_ROWS, Relay, row, scaler};
use crate::builder::Source as Sheet;
use crate::lower::Word;
use crate::lower::core::Core;
use crate::lower::registers::{BITS, load_constant};
use crate::lower::units::*;
use crate::lower::vectors::LANE_INDEX;

/// A bank of SrcA has a face of each of two slices, the other group's between them, and then the face of eights.
const FACES: [u32; 2] = [0, 32];
const EIGHTS_FACE: u32 = 48;
/// How unpacker A reads a sheet: its format, and the exponent that it gives the codes.
type Reading = (u32, u32);
const USUAL: Reading = (BFP4, 254);
/// The sums of a sheet of 2 bits come out four times too large, and must count 16 times. One that is widened has no minus zero, so
/// it can take a higher exponent.
const STORED_PAIRS: Reading = (BFP2, 254);
const WIDENED_BITS: Reading = (BFP2, 255);
const SUBTRACT_FROM: u32 = 6;
/// The address modes that no other code relies on.
const FREE_MODES: std::ops::Range<u32> = 4..8;

/// Sends the scaler off for this many tiles.
pub fn start(core: &mut Core, relay: Relay, tiles: Word) {
    core.hand_off(tiles, |core| scaler::assemble(core, relay));
    core.asm.tensix(SETADCXX.with([UNPACKER_B, 0, 16 * RUN_ROWS * relay.octets - 1]));
}

/// Fills in [`row::BYTE_SHIFTS`], and leaves the face of eights at this address in both banks of SrcA.
pub fn prepare(core: &mut Core, eights_at: u32) {
    core.land_stores();
    // The first two rows have their byte in the lower half of a half-word, and the last two in the upper.
    for (from, left) in [(LANE_INDEX, -5i32), (0, 3)] {
        core.sfpu(SFPSHFT.with([0, from, left as u32 & 0xFFF, 5]));
    }
    for group in 0..2 {
        load_constant(core, 1, 24 - 16 * group);
        core.sfpu(SFPMOV.with([2, 0]));
        core.sfpu(SFPIADD.with([2, 1, SUBTRACT_FROM]));
        core.sfpu(SFPSTORE.with([2, BITS, HALF_ROWS * group + row::BYTE_SHIFTS]));
    }
    core.select_numbers();
    let eights = [
        (A_ADDRESS, Setting::Address(Word::Known(eights_at), 0)),
        (A_DESTINATION, Setting::Value(64 + 16 * EIGHTS_FACE)),
    ];
    core.configure(UNPACKERS, &[&eights[..], &sheet_format(BF16)].concat());
    core.asm.tensix(SETADCXX.with([UNPACKER_A, 0, 255]));
    (0..2).for_each(|_| core.asm.tensix(UNPACR.with([0, 0, 0, 1, 1, 1])));
    core.busy |= UNPACKERS;
    core.configure(UNPACKERS, &[&[(A_DESTINATION, Setting::Value(64))][..], &sheet_format(BFP4)].concat());
    (0..2).for_each(|_| core.asm.tensix(CLEARDVALID.with([RELEASE_A])));
    core.select_words();
}

/// Follows the last tile. There is nothing to clear, but the scaler's last leg waits for this like any other.
pub fn end(core: &mut Core) {
    core.asm.tensix(SEMPOST.with([semaphore::CLEARED]));
}

/// Waits until the scaler has given both halves back.
pub fn finish(core: &mut Core) {
    (0..2).for_each(|group| await_half(core, group));
}

fn await_half(core: &mut Core, group: u32) {
    core.asm.tensix(SEMWAIT.with([BLOCK_ALL, semaphore::of(group), WHILE_FULL]));
}

/// Feeds one tile. `staging` is scratch memory for a face of bf16.
pub fn tile(core: &mut Core, relay: Relay, [tile, activations]: [Word; 2], staging: u32) {
    let mut feeder = Feeder { core, relay, tile, activations, staging, modes: Vec::new(), aim: None, reading: USUAL };
    let legs: Vec<(usize, u32)> = (0..relay.legs()).flat_map(|leg| [(leg, 0), (leg, 1)]).collect();
    // Unpacking to Dst cannot overlap with the matrix unit, so it goes at the ends of the tile, while the scaler is in
    // a last leg, which is long. That leg must not read what the second half gets early, and with minima or float
    // scales it would.
    feeder.open(0, 0);
    if relay.has_float_scales() || relay.format.has_minimum() {
        feeder.fetch_all_scales(0);
        feeder.fetch_units(0);
        feeder.stretch(&legs[..1]);
        feeder.hand_over(0);
        feeder.open(0, 1);
        feeder.fetch_all_scales(1);
        feeder.stretch(&legs[1..]);
    } else {
        feeder.fetch_scales(&[(0, 0), (0, 1), (0, 2), (1, 1), (1, 2)]);
        feeder.fetch_units(0);
        feeder.stretch(&legs);
        feeder.fetch_scales(&[(1, 0), (1, row::LATE_WORDS)]);
    }
    feeder.fetch_units(1);
    feeder.core.settle(UNPACKERS);
    feeder.hand_over(1);
    core.asm.tensix(SETADCZW.with([UNPACKER_B, 0, 15]));
}

/// Where a matrix instruction reads: the rows of SrcA and of SrcB, and the fidelity phase.
type Place = [u32; 3];

/// What the matrix unit does with one bank of each source: for each octet, these places and rows of Dst.
struct Turn {
    leg: usize,
    aim: Aim,
    products: Vec<(Place, u32)>,
    repeats: usize,
}

/// What the unpackers read next.
#[derive(Clone, Copy, PartialEq)]
struct Aim {
    source: Source,
    group: u32,
    run: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Sheet(usize),
    Minima,
}

struct Feeder<'c, 'a> {
    core: &'c mut Core<'a>,
    relay: Relay,
    tile: Word,
    activations: Word,
    staging: u32,
    /// The strides that the free address modes take, and when each was last used.
    modes: Vec<(Place, usize)>,
    aim: Option<Aim>,
    /// What unpacker A is set up for.
    reading: Reading,
}

impl Feeder<'_, '_> {
    fn hand_over(&mut self, group: u32) {
        self.core.settle(MATRIX);
        self.core.asm.tensix(SEMPOST.with([semaphore::of(group)]));
        // With many legs the RISC-V has no time to do this after each.
        if group == 1 || self.relay.legs() <= 2 {
            self.core.pump();
        }
    }

    /// Each of `words` is a group and an index of [`row::words`].
    fn fetch_scales(&mut self, words: &[(u32, usize)]) {
        let pieces = words.iter().flat_map(|&(group, index)| {
            let (first_row, runs) = (HALF_ROWS * group + row::words(index), self.relay.word_runs()[index.min(2)]);
            (0..).zip(runs).map(move |(nth, &(first, count))| (first, count, first_row + nth * count))
        });
        self.core.scatter(Setting::Address(self.tile, self.relay.format.scales_offset(TILE_COLUMNS) as u32), pieces);
    }

    fn fetch_all_scales(&mut self, group: u32) {
        if !self.relay.has_float_scales() {
            return self.fetch_scales(&[(group, 0), (group, 1), (group, 2)]);
        }
        let Relay { format, columns, .. } = self.relay;
        let count = format.half_words(columns) as u32;
        let piece =
            |index: u32| (4 * index, (count - 4 * index).min(4), HALF_ROWS * group + row::words(index as usize));
        let scales = Setting::Address(self.tile, format.scales_offset(columns) as u32);
        self.core.scatter(scales, (0..count.div_ceil(4)).map(piece));
    }

    fn fetch_units(&mut self, group: u32) {
        let piece = |octet: u32| (octet * OCTET_UNITS_BYTES / 64, 4, HALF_ROWS * group + row::UNITS + OCTET * octet);
        self.core
            .scatter(self.in_activations(self.relay.activations.unit_offset(0)), (0..self.relay.octets).map(piece));
    }

    fn in_activations(&self, offset: u32) -> Setting {
        match self.relay.has_high_activations {
            true => Setting::HighAddress(self.activations, offset),
            false => Setting::Address(self.activations, offset),
        }
    }

    /// Multiplies legs, with each unpacker a bank ahead. The caller opens the first's half and hands over the last's.
    fn stretch(&mut self, legs: &[(usize, u32)]) {
        let mut turns: Vec<Turn> = Vec::new();
        for &(leg, group) in legs {
            let latest = turns.last().map(|turn| turn.aim).or(self.aim);
            turns.extend(self.turns(leg, group, latest.map(|aim| aim.source)));
        }
        self.core.select_numbers();
        turns.iter().take(2).for_each(|turn| self.unpack(turn.aim));
        for (index, turn) in turns.iter().enumerate() {
            if index == 0 || turns[index - 1].aim.group != turn.aim.group {
                self.fill_spare_rows(turn.leg, turn.aim.group);
            }
            self.multiply(turn);
            turns.get(index + 2).inspect(|later| self.unpack(later.aim));
            if let Some(next) = turns.get(index + 1).filter(|next| next.aim.group != turn.aim.group) {
                self.hand_over(turn.aim.group);
                self.open(next.leg, next.aim.group);
            }
        }
        if legs.last() == Some(&(self.relay.legs() - 1, 1)) && self.reading != USUAL {
            let settings = self.read_as(USUAL);
            self.core.configure(UNPACKERS, &settings);
        }
        self.core.asm.tensix(SETADCZW.with([UNPACKER_A, 0, 15]));
        self.core.select_words();
    }

    /// Waits for a half, and makes it ready for a leg.
    fn open(&mut self, leg: usize, group: u32) {
        let (half, has_minima) = (HALF_ROWS * group, self.has_minima(leg));
        if has_minima {
            self.core.aim_packer(half + row::MINIMA, Word::Known(self.staging), PACKER);
        }
        await_half(self.core, group);
        if has_minima {
            self.core.pack(16);
        }
        for part in self.parts(leg, group) {
            if part == half + row::MINIMA {
                self.core.settle(PACKER);
            }
            // Dst is cleared 16 rows at a time.
            (0..self.relay.octets.div_ceil(2))
                .for_each(|pair| self.core.asm.tensix(ZEROACC.with([1, 1, part / 16 + pair])));
        }
        self.core.busy |= MATRIX;
        self.core.settle(MATRIX);
        self.core.asm.tensix(SEMPOST.with([semaphore::CLEARED]));
    }

    fn has_minima(&self, leg: usize) -> bool {
        leg + 1 == self.relay.legs() && self.relay.format.has_minimum()
    }

    /// The first rows of those that a leg's products go to.
    fn parts(&self, leg: usize, group: u32) -> Vec<u32> {
        let sums =
            (0..self.relay.spans_in(leg) * self.relay.sums_in_span() as u32).map(|sum| row::SUMS + PART_ROWS * sum);
        sums.chain(self.has_minima(leg).then_some(row::MINIMA)).map(|row| HALF_ROWS * group + row).collect()
    }

    /// An odd number of octets leaves eight rows of each part cleared, and so undefined for the SFPU. Any product mends that.
    fn fill_spare_rows(&mut self, leg: usize, group: u32) {
        for part in self.parts(leg, group).into_iter().filter(|_| self.relay.octets % 2 == 1) {
            self.core.asm.tensix(MVMUL.with([0, 0, part + OCTET * self.relay.octets]));
        }
    }

    /// A leg starts with the sheet that the unpacker is set up for from the `latest` turn.
    fn turns(&self, leg: usize, group: u32, latest: Option<Source>) -> Vec<Turn> {
        let (format, half) = (self.relay.format, HALF_ROWS * group);
        let [first_run, runs] = [(self.relay.leg_spans() * leg) as u32, self.relay.spans_in(leg)]
            .map(|spans| spans * format.span as u32 / 32);
        let mut sheets: Vec<usize> = (0..self.relay.sheets.iter().flatten().count()).collect();
        sheets.sort_by_key(|&sheet| latest != Some(Source::Sheet(sheet)));
        let turn = |sheet: usize, index: u32| {
            let (in_span, span) =
                (self.relay.sums_in_span() as u32, |slice: u32| (32 * index + 16 * slice) / format.span as u32);
            let sums = |slice: u32| half + row::SUMS + (span(slice) * in_span + sheet as u32 % in_span) * PART_ROWS;
            let slices = |faces: [u32; 2]| [0, 1].map(|slice| ([faces[slice as usize], OCTET * slice, 0], sums(slice)));
            let (products, repeats) = match sheet {
                0 if self.relay.offset() != 0 => ([slices(FACES), slices([EIGHTS_FACE; 2])].concat(), 1),
                _ => match self.sheet(sheet).1 {
                    STORED_PAIRS => (slices(FACES).into(), 4),
                    WIDENED_BITS => (slices(FACES).into(), 2),
                    _ => (slices(FACES).into(), 1),
                },
            };
            Turn { leg, aim: Aim { source: Source::Sheet(sheet), group, run: first_run + index }, products, repeats }
        };
        let mut turns: Vec<Turn> =
            sheets.iter().flat_map(|&sheet| (0..runs).map(move |index| turn(sheet, index))).collect();
        if self.has_minima(leg) {
            // A minimum has one bit more than a phase takes.
            let places = [0, 1].into_iter().flat_map(|phase| [[0, 0, phase], [0, OCTET, phase]]);
            let products = places.map(|place| (place, half + row::MINIMA)).collect();
            turns.push(Turn { leg, aim: Aim { source: Source::Minima, group, run: 8 }, products, repeats: 1 });
        }
        turns
    }

    fn unpack(&mut self, aim: Aim) {
        let Aim { source, group, run } = aim;
        if self.aim.is_none_or(|known| known.source != source) {
            self.set_source(source);
        }
        if self.aim != Some(aim) {
            let (first, last) = if source == Source::Minima { (0, 255) } else { (256 * group, 256 * group + 767) };
            self.core.asm.tensix(SETADCXX.with([UNPACKER_A, first, last]));
            self.core.asm.tensix(SETADC.with([UNPACKER_A | UNPACKER_B, 0, Z, run]));
        }
        if source == Source::Minima {
            self.core.asm.tensix(SETADCZW.with([UNPACKER_A, 0, 15]));
        }
        (0..2).for_each(|unit| self.core.asm.tensix(UNPACR.with([unit, 0, 1, 1, 1, 1])));
        self.core.busy |= UNPACKERS;
        self.core.in_l1 |= UNPACKERS;
        self.aim = Some(Aim { run: run + 1, ..aim });
    }

    fn sheet(&self, index: usize) -> (Setting, Reading) {
        let (address, bits) = match self.relay.sheets[index] {
            Some(Sheet::Tile { offset, bits }) => (Setting::Address(self.tile, offset), bits),
            Some(Sheet::Scratch { address, bits }) => (Setting::Address(Word::Known(address), 0), bits),
            _ => unreachable!("a turn takes a sheet of weights"),
        };
        match (bits, self.relay.needs_pre_pass()) {
            (2, true) => (address, WIDENED_BITS),
            (2, false) => (address, STORED_PAIRS),
            _ => (address, USUAL),
        }
    }

    /// The settings that must change.
    fn read_as(&mut self, (format, exponent): Reading) -> Vec<(u32, Setting)> {
        let before = std::mem::replace(&mut self.reading, (format, exponent));
        let format = sheet_format(format).into_iter().filter(|_| format != before.0);
        format.chain((exponent != before.1).then_some((A_EXPONENT, Setting::Value(exponent)))).collect()
    }

    fn set_source(&mut self, source: Source) {
        let (address, reading) = match source {
            Source::Sheet(index) => self.sheet(index),
            Source::Minima => (Setting::Address(Word::Known(self.staging), 0), (BF16, self.reading.1)),
        };
        let mut settings = vec![(A_ADDRESS, address)];
        settings.extend(self.aim.is_none().then_some((B_ADDRESS, self.in_activations(0))));
        settings.extend(self.read_as(reading));
        self.core.configure(UNPACKERS | PACKER, &settings);
    }

    /// Starts and ends with all counters at zero.
    fn multiply(&mut self, turn: &Turn) {
        let each = |&([a, b, phase], row): &(Place, u32)| {
            (0..self.relay.octets).map(move |octet| ([a, b + RUN_ROWS * octet, phase], row + OCTET * octet))
        };
        let products: Vec<(Place, u32)> = turn.products.iter().flat_map(each).collect();
        let fields = products.iter().enumerate().map(|(index, &(place, row))| {
            let next = products[(index + 1) % products.len()].0;
            (self.mode(std::array::from_fn(|at| next[at].wrapping_sub(place[at]) % [64, 64, 4][at])), row)
        });
        let fields: Vec<(u32, u32)> = fields.collect();
        let (count, (last_mode, last_row)) = (fields.len(), fields[fields.len() - 1]);
        let asm = &mut self.core.asm;
        if turn.repeats > 1 {
            asm.tensix(REPLAY.with([count as u32, 3]));
        }
        let spelled_out = if turn.repeats > 1 { count } else { count - 1 };
        fields[..spelled_out].iter().for_each(|&(mode, row)| asm.tensix(MVMUL.with([0, mode, row])));
        (2..=turn.repeats)
            .for_each(|nth| asm.tensix(REPLAY.with([(count - usize::from(nth == turn.repeats)) as u32, 0])));
        asm.tensix(MVMUL.with([RELEASE_A | RELEASE_B, last_mode, last_row]));
        self.core.busy |= MATRIX;
    }

    /// An address mode that takes this stride, in place of the one that was used least recently.
    fn mode(&mut self, stride: Place) -> u32 {
        let now = self.modes.iter().map(|(_, used)| used + 1).max().unwrap_or(0);
        let index = self.modes.iter().position(|(known, _)| *known == stride).unwrap_or_else(|| {
            if self.modes.len() < FREE_MODES.len() {
                self.modes.push((stride, now));
            }
            let is_new = |index: &usize| self.modes[*index].0 == stride;
            let index =
                (0..self.modes.len()).min_by_key(|index| (!is_new(index), self.modes[*index].1)).expect("a mode");
            self.core.set_mode(FREE_MODES.start + index as u32, stride[0] | stride[1] << 8, stride[2] << 13);
            index
        });
        self.modes[index] = (stride, now);
        FREE_MODES.start + index as u32
    }
}
